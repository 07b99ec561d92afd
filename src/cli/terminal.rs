//! Printing and asking. Results go to standard output; logs, progress and questions to standard error.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::ProgressBar;

use crate::error::{Error, Result};
use crate::logs::one_line;
use crate::privacy;

/// Log lines go round the progress bar. It is hidden unless a run shows it.
pub(super) static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Output {
    pub fn print<T: serde::Serialize + ?Sized>(self, value: &T, text: impl FnOnce(&T) -> String) {
        if !self.json {
            return say(&text(value));
        }
        let mut json = serde_json::to_value(value).expect("plain data");
        privacy::clean_json(&mut json);
        say_verbatim(&format!("{json:#}"));
    }
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Consent {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// Fails unless the operator agrees to `plan`.
    pub fn to(self, plan: &str) -> Result<()> {
        let question = if self.yes { "\n" } else { " Go on? [y/N] " };
        let _ = write!(std::io::stderr(), "This will {}.{question}", one_line(plan));
        let answer = if self.yes {
            Some("y".to_owned())
        } else {
            std::io::stdin().lines().next().transpose()?
        };
        match answer.unwrap_or_default().trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Error::Usage(
                "nothing was changed. Answer y, or add --yes".to_owned(),
            )),
        }
    }
}

pub(super) fn say(text: &str) {
    say_verbatim(&privacy::clean(text));
}

/// For a script, or a text that is already as it may leave. A closed pipe, as after `| head`, is no reason to fail.
pub(super) fn say_verbatim(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub(super) fn complain(error: &Error) {
    let _ = writeln!(
        std::io::stderr(),
        "error: {}",
        one_line(&privacy::clean(&error.to_string()))
    );
}

pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(
        rows.into_iter()
            .map(|row| row.map(|cell| one_line(&privacy::clean(&cell)))),
    );
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// To the second.
pub(super) fn age(age: Duration) -> String {
    humantime::format_duration(Duration::from_secs(age.as_secs())).to_string()
}
