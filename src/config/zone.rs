//! The time zone of a schedule, a sending window or a source.

use std::sync::LazyLock;

use chrono_tz::Tz;
use serde::Deserialize;

use super::location::ConfigLocation;

/// A named time zone. The default is the machine's.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Zone(Option<Tz>);

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let unknown = |_| format!("`{name}` is not a time zone. Use a name such as \"Asia/Seoul\"");
        name.parse().map(|zone| Self(Some(zone))).map_err(unknown)
    }
}

/// This is the machine's zone, or else the reason why it has no name.
static MACHINE: LazyLock<Result<Tz, String>> = LazyLock::new(|| {
    let variable = std::env::var("TZ")
        .ok()
        .filter(|value| !value.ends_with("/etc/localtime"));
    match variable {
        // The C library takes both of these as UTC.
        Some(value) if value.is_empty() => Ok(Tz::UTC),
        None if std::fs::symlink_metadata("/etc/localtime").is_err() => Ok(Tz::UTC),
        Some(value) => {
            let name = value
                .rsplit("zoneinfo/")
                .next()
                .unwrap_or_default()
                .trim_start_matches(':');
            name.parse()
                .map_err(|_| format!("TZ is `{value}`, which is not a zone's name"))
        }
        None => {
            let name = iana_time_zone::get_timezone()
                .ok()
                .and_then(|name| name.parse().ok());
            name.ok_or_else(|| "this machine's time zone has no name that pitcher knows".to_owned())
        }
    }
});

impl Zone {
    /// Fails unless the zone is known. A job that goes by the clock is checked with this first,
    /// because [`Self::get`] silently takes an unknown zone as UTC.
    pub fn require(self, job: &ConfigLocation) -> crate::error::Result<()> {
        if self.0.is_none()
            && let Err(cause) = &*MACHINE
        {
            return Err(job.error(format!(
                "{cause}. Give the job a `timezone`, such as \"Asia/Seoul\""
            )));
        }
        Ok(())
    }

    pub fn get(self) -> Tz {
        self.0.unwrap_or_else(|| MACHINE.clone().unwrap_or(Tz::UTC))
    }
}
