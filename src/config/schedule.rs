//! When a schedule fires.
//!
//! As in Vixie cron, a schedule for fixed hours follows the wall clock: it fires once in an hour
//! that repeats, and right after an hour that is skipped. One for every hour follows real time.

use std::sync::LazyLock;

use chrono::{DateTime, NaiveDateTime, Offset, SubsecRound, TimeDelta, TimeZone, Utc};
use chrono_tz::{GapInfo, Tz};
use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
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

/// The machine's zone, or else why it has no name.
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
    /// Fails unless the zone is known. A job calls this if it goes by the clock, and only then calls [`Self::get`].
    pub fn require(self, job: &ConfigLocation) -> crate::error::Result<()> {
        match self.0.is_none().then(|| MACHINE.as_ref().err()).flatten() {
            Some(cause) => Err(job.error(format!(
                "{cause}. Give the job a `timezone`, such as \"Asia/Seoul\""
            ))),
            None => Ok(()),
        }
    }

    pub fn get(self) -> Tz {
        self.0.unwrap_or_else(|| MACHINE.clone().unwrap_or(Tz::UTC))
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Schedule {
    cron: Cron,
    every_hour: bool,
}

impl TryFrom<String> for Schedule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const DIALECT: &str = "A schedule has five fields as in crontab, or six with seconds first";
        let fields: Vec<&str> = text.split_whitespace().collect();
        let (hour, day, weekday) = match fields[..] {
            [_, hour, day, _, weekday] | [_, _, hour, day, _, weekday] => (hour, day, weekday),
            ["@hourly"] => ("*", "*", "*"),
            _ => ("", "*", "*"),
        };
        if day == "?" && weekday.contains(|digit: char| digit.is_ascii_digit()) {
            return Err(
                "Quartz counts Sunday as 1 and crontab as 0. Name the days, as in MON-FRI".into(),
            );
        }
        let cron = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            // crontab takes either day field, unless one of them starts with `*`.
            .dom_and_dow(day.starts_with(['*', '?']) || weekday.starts_with(['*', '?']))
            .build()
            .parse(&text)
            .map_err(|cause| format!("{cause} {DIALECT}"))?;
        let schedule = Self {
            cron,
            every_hour: hour.starts_with('*'),
        };
        match schedule.next_after(Utc::now(), Tz::UTC) {
            Some(_) => Ok(schedule),
            None => Err("this schedule never fires. Check its day and month".to_owned()),
        }
    }
}

impl Schedule {
    /// The first fire that is later than `time`.
    pub fn next_after(&self, time: DateTime<Utc>, zone: Tz) -> Option<DateTime<Utc>> {
        let time = time.trunc_subsecs(0);
        let offset_at = |time: DateTime<Utc>| time.with_timezone(&zone).offset().fix();
        let after_gap = |wall| GapInfo::new(&wall, &zone).filter(|_| !self.every_hour)?.end;
        let by_wall_clock = std::iter::successors(
            self.next_on_wall(time.with_timezone(&zone).naive_local()),
            |wall| self.next_on_wall(*wall),
        )
        .filter_map(|wall| {
            zone.from_local_datetime(&wall)
                .earliest()
                .or_else(|| after_gap(wall))
        })
        .map(|fire| fire.to_utc())
        .find(|fire| *fire > time)?;
        if !self.every_hour {
            return Some(by_wall_clock);
        }
        // The second pass through a repeated hour, which runs on the offset that follows it.
        let later = offset_at(time + TimeDelta::hours(2));
        let in_real_time = std::iter::successors(Some(time), |after| {
            let wall = self.next_on_wall(after.with_timezone(&later).naive_local())?;
            Some(wall.and_utc() - later)
        })
        .skip(1)
        .take_while(|fire| *fire < by_wall_clock)
        .find(|fire| offset_at(*fire) == later);
        Some(in_real_time.unwrap_or(by_wall_clock))
    }

    /// The next three fires, for people to read.
    pub fn upcoming(&self, now: DateTime<Utc>, zone: Tz) -> String {
        let fires = std::iter::successors(self.next_after(now, zone), |time| {
            self.next_after(*time, zone)
        });
        Vec::from_iter(
            fires
                .take(3)
                .map(|fire| fire.with_timezone(&zone).to_string()),
        )
        .join(", ")
    }

    /// The last fire that is later than `time` and not later than `now`.
    pub fn last_between(
        &self,
        time: DateTime<Utc>,
        now: DateTime<Utc>,
        zone: Tz,
    ) -> Option<DateTime<Utc>> {
        let fires_after = |time| self.next_after(time, zone).filter(|fire| *fire <= now);
        let (mut last, mut high) = (fires_after(time)?, now);
        // Bisects, since years of a fire a second may lie between.
        while let Some(next) = fires_after(last) {
            let middle = last + (high - last) / 2;
            match fires_after(middle) {
                Some(fire) => last = fire,
                None => (last, high) = (next, middle),
            }
        }
        Some(last)
    }

    fn next_on_wall(&self, wall: NaiveDateTime) -> Option<NaiveDateTime> {
        Some(
            self.cron
                .find_next_occurrence(&wall.and_utc(), false)
                .ok()?
                .naive_utc(),
        )
    }
}

#[cfg(test)]
mod tests {
    use chrono::{Datelike, Weekday};
    use chrono_tz::Europe::Berlin;

    use super::*;

    fn fires(schedule: &str, from: &str, zone: Tz) -> impl Iterator<Item = DateTime<Utc>> {
        let schedule = Schedule::try_from(schedule.to_owned()).unwrap();
        let next = move |time: &DateTime<Utc>| schedule.next_after(*time, zone);
        std::iter::successors(Some(from.parse().unwrap()), next).skip(1)
    }

    fn first(count: usize, schedule: &str, from: &str, zone: Tz) -> Vec<String> {
        fires(schedule, from, zone)
            .take(count)
            .map(|fire| fire.format("%m-%d %T").to_string())
            .collect()
    }

    #[test]
    fn s1_a_frequent_schedule_has_no_gap_when_the_clocks_change() {
        for night in ["2025-03-29T23:30:00Z", "2025-10-25T23:30:00Z"] {
            for (schedule, seconds, count) in
                [("*/10 * * * * *", 10, 1200), ("15 * * * *", 3600, 6)]
            {
                let fires: Vec<_> = fires(schedule, night, Berlin).take(count).collect();
                assert!(
                    fires
                        .windows(2)
                        .all(|pair| (pair[1] - pair[0]).num_seconds() == seconds)
                );
            }
        }
    }

    #[test]
    fn s1_a_daily_schedule_fires_once_a_day_when_the_clocks_change() {
        let spring = first(3, "30 2 * * *", "2025-03-28T12:00:00Z", Berlin);
        assert_eq!(
            spring,
            ["03-29 01:30:00", "03-30 01:00:00", "03-31 00:30:00"]
        );
        let autumn = first(3, "30 2 * * *", "2025-10-24T12:00:00Z", Berlin);
        assert_eq!(
            autumn,
            ["10-25 00:30:00", "10-26 00:30:00", "10-27 01:30:00"]
        );
    }

    #[test]
    fn s3_the_last_missed_fire_is_the_one_that_stepping_finds() {
        let mut random = fastrand::Rng::with_seed(3);
        for text in ["* * * * * *", "*/7 * * * *", "30 2 * * *", "0 9 * * 1-5"] {
            let schedule = Schedule::try_from(text.to_owned()).unwrap();
            for _ in 0..20 {
                let from = "2025-10-25T23:00:00Z";
                let longest = if text.len() == 11 && text.starts_with("* ") {
                    300
                } else {
                    400_000
                };
                let start: DateTime<Utc> = from.parse().unwrap();
                let now = start + TimeDelta::seconds(random.i64(0..longest));
                let stepped = fires(text, from, Berlin)
                    .take_while(|fire| *fire <= now)
                    .last();
                assert_eq!(schedule.last_between(start, now, Berlin), stepped);
            }
        }
    }

    #[test]
    fn s4_five_fields_start_with_minutes_and_six_with_seconds() {
        let second = |schedule| first(2, schedule, "2025-01-01T00:00:00Z", Tz::UTC).remove(1);
        assert_eq!(second("*/2 * * * *"), "01-01 00:04:00");
        assert_eq!(second("0 */2 * * * *"), "01-01 00:04:00");
        assert_eq!(second("0/10 * * * * ?"), "01-01 00:00:20");
        for wrong in [
            "* * * *",
            "0 0 0 * * * 2030",
            "0 0 9 ? * 2-6",
            "0 0 30 2 *",
            "61 * * * *",
        ] {
            assert!(Schedule::try_from(wrong.to_owned()).is_err(), "{wrong}");
        }
    }

    #[test]
    fn s5_days_are_numbered_and_combined_as_in_crontab() {
        let day = |field: &str| {
            let fire = fires(&format!("0 9 * * {field}"), "2025-01-01T00:00:00Z", Tz::UTC).next();
            fire.unwrap().weekday()
        };
        for number in 0..=7 {
            assert_eq!(day(&number.to_string()).num_days_from_sunday(), number % 7);
        }
        assert_eq!(day("SUN"), Weekday::Sun);
        let either = first(3, "0 0 13 * FRI", "2025-01-01T00:00:00Z", Tz::UTC);
        assert_eq!(
            either,
            ["01-03 00:00:00", "01-10 00:00:00", "01-13 00:00:00"]
        );
        let both = first(2, "0 0 */2 * FRI", "2025-01-01T00:00:00Z", Tz::UTC);
        assert_eq!(both, ["01-03 00:00:00", "01-17 00:00:00"]);
    }
}
