//! The log on standard error, and the daily files of `[logs] dir`.

mod daily;
mod traffic;

use std::io;
use std::io::Write;

use log::LevelFilter;

use self::daily::DailyFile;
pub(crate) use self::traffic::Traffic;
use crate::config::LogSettings;
use crate::error::Result;
use crate::privacy;

/// These libraries log whole requests and statements, whatever `RUST_LOG` asks for.
const CAPPED: [&str; 7] = [
    "lapin",
    "redis",
    "ureq",
    "ureq_proto",
    "tokio_postgres",
    "mysql_async",
    "rustls",
];

/// Sets up env_logger. `console` gets each line, as does the main log file if there is one.
pub(crate) fn init(settings: &LogSettings, admin: impl Fn(&[u8]) + Send + 'static) -> Result<()> {
    let file = DailyFile::open(settings, "pitcher", "log")?;
    let mut builder = env_logger::Builder::from_env(
        env_logger::Env::new().default_filter_or("warn,pitcher=info"),
    );
    builder
        .target(env_logger::Target::Pipe(Box::new(Tee { admin, file })))
        .format(|out, record| {
            let library = record.target().split("::").next().unwrap_or_default();
            if CAPPED.contains(&library)
                && (record.level() > LevelFilter::Warn || library == "lapin")
            {
                return Ok(());
            }
            let time = chrono::Local::now().format("%Y-%m-%dT%H:%M:%S%.3f%:z");
            writeln!(
                out,
                "{time} {:<5} {}",
                record.level(),
                one_line(&privacy::clean(&record.args().to_string()))
            )
        });
    // A program that embeds the commands may have a logger of its own.
    let _ = builder.try_init();
    Ok(())
}

/// Text from a row or a server cannot forge a line or steer a terminal.
pub(crate) fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line
}

struct Tee<F> {
    admin: F,
    file: Option<DailyFile>,
}

impl<F: Fn(&[u8])> Write for Tee<F> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        (self.admin)(line);
        if let Some(file) = &mut self.file {
            file.append(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
