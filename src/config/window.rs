//! The hours in which a job may send.

use chrono::{DateTime, NaiveTime, TimeDelta, TimeZone, Utc};
use chrono_tz::{GapInfo, Tz};
use serde::Deserialize;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Window {
    opens: NaiveTime,
    closes: NaiveTime,
}

impl TryFrom<String> for Window {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let time = |text: &str| text.trim().replace("24:00", "00:00").parse().ok();
        let window = text
            .split_once(['-', '~', '–'])
            .and_then(|(opens, closes)| Some(Self { opens: time(opens)?, closes: time(closes)? }));
        window
            .filter(|window| window.opens != window.closes)
            .ok_or("expected two different times, as in \"08:00-20:50\"")
    }
}

impl Window {
    /// `Ok` with when it closes if it is open, and `Err` with when it opens if it is not.
    pub fn at(self, now: DateTime<Utc>, zone: Tz) -> Result<DateTime<Utc>, DateTime<Utc>> {
        let next = |time: NaiveTime| {
            let today = now.with_timezone(&zone).date_naive().and_time(time);
            let days = (0..3).map(|days| today + TimeDelta::days(days));
            let mut times = days.filter_map(|wall| {
                zone.from_local_datetime(&wall).earliest().or_else(|| GapInfo::new(&wall, &zone)?.end)
            });
            times.find(|time| *time > now).map_or(now, |time| time.to_utc())
        };
        let (opens, closes) = (next(self.opens), next(self.closes));
        if closes < opens { Ok(closes) } else { Err(opens) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_includes_its_start_and_may_cross_midnight() {
        let utc = |time: &str| format!("2025-01-{time}:00+09:00").parse::<DateTime<Utc>>().unwrap();
        let at = |window: &str, now| {
            Window::try_from(window.to_owned()).unwrap().at(utc(now), chrono_tz::Asia::Seoul)
        };
        assert_eq!(at("08:00-20:50", "01T08:00"), Ok(utc("01T20:50")));
        assert_eq!(at("08:00-20:50", "01T20:50"), Err(utc("02T08:00")));
        assert_eq!(at("22:00 ~ 06:00", "01T23:00"), Ok(utc("02T06:00")));
        assert_eq!(at("09:00-24:00", "01T08:59"), Err(utc("01T09:00")));
    }
}
