//! When a schedule fires.
//!
//! As in Vixie cron, a schedule for fixed hours follows the wall clock: it fires once in an hour
//! that repeats, and right after an hour that is skipped. One for every hour follows real time.

use chrono::{DateTime, NaiveDateTime, Offset, SubsecRound, TimeDelta, TimeZone, Utc};
use chrono_tz::{GapInfo, Tz};
use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use serde::Deserialize;

/// What becomes of a fire whose time passed while no node was up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Misfire {
    #[default]
    Once,
    Skip,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Schedule {
    cron: Cron,
    fires_every_hour: bool,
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
            fires_every_hour: hour.starts_with('*'),
        };
        match schedule.next_after(Utc::now(), Tz::UTC) {
            Some(_) => Ok(schedule),
            None => Err("this schedule never fires. Check its day and month".to_owned()),
        }
    }
}

impl Schedule {
    /// Returns the first fire that is later than `time`.
    pub fn next_after(&self, time: DateTime<Utc>, zone: Tz) -> Option<DateTime<Utc>> {
        let time = time.trunc_subsecs(0);
        let by_wall_clock = self.next_by_wall_clock(time, zone)?;
        if self.fires_every_hour
            && let Some(fire) = self.next_in_repeated_hour(time, by_wall_clock, zone)
        {
            return Some(fire);
        }
        Some(by_wall_clock)
    }

    /// Returns the next fire, counting only the first pass through an hour that repeats.
    fn next_by_wall_clock(&self, time: DateTime<Utc>, zone: Tz) -> Option<DateTime<Utc>> {
        let mut wall = time.with_timezone(&zone).naive_local();
        loop {
            wall = self.next_on_wall(wall)?;
            let mut fire = zone.from_local_datetime(&wall).earliest();
            if fire.is_none() && !self.fires_every_hour {
                // The clocks skip this time, so the fire comes right after the gap.
                fire = GapInfo::new(&wall, &zone).and_then(|gap| gap.end);
            }
            if let Some(fire) = fire
                && fire > time
            {
                return Some(fire.to_utc());
            }
        }
    }

    /// Returns the first fire between `time` and `limit` in the second pass through an hour that
    /// repeats. That pass has the offset that the zone has after the change.
    fn next_in_repeated_hour(
        &self,
        time: DateTime<Utc>,
        limit: DateTime<Utc>,
        zone: Tz,
    ) -> Option<DateTime<Utc>> {
        let offset_at = |time: DateTime<Utc>| time.with_timezone(&zone).offset().fix();
        let later_offset = offset_at(time + TimeDelta::hours(2));
        let mut wall = time.with_timezone(&later_offset).naive_local();
        loop {
            wall = self.next_on_wall(wall)?;
            let fire = wall.and_utc() - later_offset;
            if fire >= limit {
                return None;
            }
            if offset_at(fire) == later_offset {
                return Some(fire);
            }
        }
    }

    /// Returns the next three fires, for people to read.
    pub fn upcoming(&self, now: DateTime<Utc>, zone: Tz) -> String {
        let fires = std::iter::successors(self.next_after(now, zone), |time| {
            self.next_after(*time, zone)
        });
        let shown = fires
            .take(3)
            .map(|fire| fire.with_timezone(&zone).to_string());
        Vec::from_iter(shown).join(", ")
    }

    /// Returns the last fire that is later than `time` and not later than `now`.
    pub fn last_between(
        &self,
        time: DateTime<Utc>,
        now: DateTime<Utc>,
        zone: Tz,
    ) -> Option<DateTime<Utc>> {
        let fires_after = |time| self.next_after(time, zone).filter(|fire| *fire <= now);
        let mut last = fires_after(time)?;
        let mut high = now;
        // This bisects instead of stepping, because the gap may be years and a schedule may fire
        // every second.
        while let Some(next) = fires_after(last) {
            let middle = last + (high - last) / 2;
            match fires_after(middle) {
                Some(fire) => last = fire,
                None => {
                    last = next;
                    high = middle;
                }
            }
        }
        Some(last)
    }

    /// Returns the next time on a wall clock that the schedule matches, without regard to any zone.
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
