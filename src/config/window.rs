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
        if let Some((opens, closes)) = text.split_once(['-', '~', '–'])
            && let (Some(opens), Some(closes)) = (time(opens), time(closes))
            && opens != closes
        {
            return Ok(Self { opens, closes });
        }
        Err("expected two different times, as in \"08:00-20:50\"")
    }
}

/// Whether a job may send at some time, and when that changes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WindowState {
    /// The job has no window.
    AlwaysOpen,
    OpenUntil(DateTime<Utc>),
    ClosedUntil(DateTime<Utc>),
}

impl WindowState {
    pub fn is_open(self) -> bool {
        !matches!(self, Self::ClosedUntil(_))
    }
}

impl Window {
    /// Returns whether the window is open at `now`, and until when.
    pub fn at(self, now: DateTime<Utc>, zone: Tz) -> WindowState {
        let next = |time| {
            moments_around(now, time, zone)
                .find(|time| *time > now)
                .unwrap_or(now)
        };
        let opens = next(self.opens);
        let closes = next(self.closes);
        if closes < opens {
            WindowState::OpenUntil(closes)
        } else {
            WindowState::ClosedUntil(opens)
        }
    }

    /// Returns when the window last opened, at or before `now`. It may have closed since.
    pub fn last_opened(self, now: DateTime<Utc>, zone: Tz) -> DateTime<Utc> {
        moments_around(now, self.opens, zone)
            .take_while(|time| *time <= now)
            .last()
            .unwrap_or(now)
    }
}

/// Returns the moments at which the clock shows `time`, from two days before `now` to two days
/// after. On a day when a change of the clocks skips `time`, the end of the gap is taken.
fn moments_around(
    now: DateTime<Utc>,
    time: NaiveTime,
    zone: Tz,
) -> impl Iterator<Item = DateTime<Utc>> {
    let today = now.with_timezone(&zone).date_naive().and_time(time);
    (-2..=2).filter_map(move |days| {
        let wall = today + TimeDelta::days(days);
        let moment = zone
            .from_local_datetime(&wall)
            .earliest()
            .or_else(|| GapInfo::new(&wall, &zone)?.end);
        Some(moment?.to_utc())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_includes_its_start_and_may_cross_midnight() {
        let utc = |time: &str| {
            format!("2025-01-{time}:00+09:00")
                .parse::<DateTime<Utc>>()
                .unwrap()
        };
        let at = |window: &str, now| {
            Window::try_from(window.to_owned())
                .unwrap()
                .at(utc(now), chrono_tz::Asia::Seoul)
        };
        assert_eq!(
            at("08:00-20:50", "01T08:00"),
            WindowState::OpenUntil(utc("01T20:50"))
        );
        assert_eq!(
            at("08:00-20:50", "01T20:50"),
            WindowState::ClosedUntil(utc("02T08:00"))
        );
        assert_eq!(
            at("22:00 ~ 06:00", "01T23:00"),
            WindowState::OpenUntil(utc("02T06:00"))
        );
        assert_eq!(
            at("09:00-24:00", "01T08:59"),
            WindowState::ClosedUntil(utc("01T09:00"))
        );
    }

    #[test]
    fn a_window_last_opened_today_or_yesterday() {
        let utc = |time: &str| {
            format!("2025-01-{time}:00+09:00")
                .parse::<DateTime<Utc>>()
                .unwrap()
        };
        let window = Window::try_from("22:00-06:00".to_owned()).unwrap();
        for (now, opened) in [
            ("02T22:00", "02T22:00"),
            ("02T01:00", "01T22:00"),
            ("02T21:59", "01T22:00"),
        ] {
            assert_eq!(
                window.last_opened(utc(now), chrono_tz::Asia::Seoul),
                utc(opened)
            );
        }
    }
}
