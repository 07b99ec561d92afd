mod browser;
mod certificates;
mod database;
mod gateway;
mod proxy;
mod server;
mod world;

use std::time::{Duration, Instant};

pub use browser::Browser;
pub use certificates::certificates;
pub use database::{Db, Kind};
pub use gateway::{Answer, Gateway, Request};
pub use nix::sys::signal::Signal;
pub use proxy::{Mode, Proxy};
pub use server::Server;
pub use world::{Process, World, peak_megabytes};

/// Makes a test for each database of each function that takes a `Kind`.
macro_rules! on_every_database {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn sqlite() {
                super::$test(crate::support::Kind::Sqlite);
            }
            on_servers!(@tests $test);
        }
    )*};
}

macro_rules! on_servers {
    (@tests $test:ident) => {
        #[test]
        #[ignore = "needs PostgreSQL: run scripts/test"]
        fn postgres() {
            super::$test(crate::support::Kind::Postgres);
        }
        #[test]
        #[ignore = "needs MariaDB: run scripts/test"]
        fn mariadb() {
            super::$test(crate::support::Kind::Mariadb);
        }
        #[test]
        #[ignore = "needs MySQL: run scripts/test"]
        fn mysql() {
            super::$test(crate::support::Kind::Mysql);
        }
    };
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_servers!(@tests $test);
        }
    )*};
}

/// Waits for `condition`. The limit is generous: it only turns a hang into a failure.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < Duration::from_secs(120),
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(5).max(started.elapsed() / 50));
    }
}

/// Returns a client that uses no proxy, and takes no status as an error.
pub fn agent() -> ureq::Agent {
    ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .build()
        .into()
}

pub fn sleep_ms(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

/// A flag or a number that a test shares with its gateway.
#[derive(Clone, Default)]
pub struct Dial(std::sync::Arc<std::sync::atomic::AtomicI64>);

impl Dial {
    pub fn at(value: i64) -> Self {
        Self(std::sync::Arc::new(value.into()))
    }

    pub fn get(&self) -> i64 {
        self.0.load(std::sync::atomic::Ordering::SeqCst)
    }

    pub fn set(&self, value: i64) {
        self.0.store(value, std::sync::atomic::Ordering::SeqCst);
    }

    /// Returns the new value.
    pub fn add(&self, change: i64) -> i64 {
        self.0
            .fetch_add(change, std::sync::atomic::Ordering::SeqCst)
            + change
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in: {text}");
    }
}

/// Fails if `log` has a warning or an error. On a busy machine any poll can be slow, so the warning
/// about that does not count.
#[track_caller]
pub fn assert_no_trouble(log: &str) {
    let is_trouble = |line: &str| {
        line.contains("ERROR") || line.contains("WARN") && !line.contains("a poll takes")
    };
    assert!(!log.lines().any(is_trouble), "{log}");
}
