//! `init`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::terminal::say;
use crate::admin::Admin;
use crate::app::Pitcher;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::logs::one_line;
use crate::secret;
use crate::source::Source;

/// Words in a column's name, the setting that they suggest, and what it does.
const GUESSES: [(&[&str], &str, &str); 4] = [
    (
        &["stat", "flag"],
        "where = \"COLUMN = 0\"",
        "send only these rows; `mark` updates them instead of deleting",
    ),
    (
        &[
            "send_at",
            "senddate",
            "send_date",
            "send_time",
            "reserve",
            "request_time",
        ],
        "send_at = \"COLUMN\"",
        "not before this time",
    ),
    (
        &["expire"],
        "expires_at = \"COLUMN\"",
        "not after this time",
    ),
    (
        &["creat", "reg_d", "regd", "insert", "request_d", "req_d"],
        "created_at = \"COLUMN\"",
        "tells `status` how long a row has waited",
    ),
];
const RECIPIENT_WORDS: [&str; 5] = ["phone", "mobile", "recipient", "receiver", "dest"];

pub(super) fn write(file: &Path, source: &str, table: &str, gateway: &str) -> Result<()> {
    let quoted = |text: &str| serde_json::Value::from(text.replace("${", "$${")).to_string();
    let config = |gateway: &str, job: &str, source: &str| {
        format!(
            "[gateways.main]\nurl = {gateway}\n\n[jobs.pitch]\ngateway = \"main\"\n{job}\n[jobs.pitch.source]\nurl = {source}\ntable = {}\n",
            quoted(table)
        )
    };
    let trial = Config::parse(&config(&quoted(gateway), "", &quoted(source)), file)?;
    let found = Admin::new(&Pitcher::new(trial).resources).table("pitch")?;
    let columns = found.columns();
    let column = |words: &[&str]| {
        columns
            .iter()
            .find(|name| words.iter().any(|word| name.to_lowercase().contains(word)))
    };

    let mut variables = Vec::new();
    let mut without_secrets = |url: &str, variable: &'static str| match has_secret(url) {
        true => {
            variables.push(variable);
            format!("\"${{{variable}}}\"")
        }
        false => quoted(url),
    };
    let recipient = column(&RECIPIENT_WORDS)
        .map(|name| format!("recipient = {}\n", quoted(name)))
        .unwrap_or_default();
    let mut text = config(
        &without_secrets(gateway, "GATEWAY_URL"),
        &recipient,
        &without_secrets(source, "SOURCE_URL"),
    );
    text += &format!(
        "# Each row is sent as JSON and then deleted. Its columns: {}\n",
        one_line(&columns.join(", "))
    );
    text += &format!(
        "# key = {}  # the default\n",
        serde_json::Value::from(found.key_names())
    );
    for (words, line, meaning) in GUESSES {
        text.extend(column(words).map(|name| {
            format!(
                "# {}  # {meaning}\n",
                line.replace("COLUMN", &one_line(name))
            )
        }));
    }
    let cannot = |error| {
        Error::Usage(format!(
            "{}: {error}. Name a new file with --config",
            file.display()
        ))
    };
    File::create_new(file)
        .map_err(cannot)?
        .write_all(text.as_bytes())?;
    say(&format!(
        "Wrote {}. As it stands, it would send and delete {} rows.",
        file.display(),
        found.count()?
    ));
    variables.iter().for_each(|variable| {
        say(&format!(
            "Set {variable}: that URL holds a secret, so it is not in the file."
        ))
    });
    say("Next: pitcher check, and pitcher run-job pitch --dry-run");
    Ok(())
}

fn has_secret(url: &str) -> bool {
    let url = url::Url::parse(url.trim().trim_start_matches("jdbc:"));
    url.is_ok_and(|url| {
        url.password().is_some()
            || url
                .query_pairs()
                .any(|(name, _)| secret::is_credential(&name))
    })
}
