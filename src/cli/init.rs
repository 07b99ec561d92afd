//! `init`, which writes a first config from a real table.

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

/// A setting that is suggested for a column with one of `words` in its name.
struct Suggestion {
    words: &'static [&'static str],
    setting: &'static str,
    meaning: &'static str,
}

const SUGGESTIONS: [Suggestion; 4] = [
    Suggestion {
        words: &["stat", "flag"],
        setting: "where = \"COLUMN = 0\"",
        meaning: "send only these rows; `mark` updates them instead of deleting",
    },
    Suggestion {
        words: &[
            "send_at",
            "senddate",
            "send_date",
            "send_time",
            "reserve",
            "request_time",
        ],
        setting: "send_at = \"COLUMN\"",
        meaning: "not before this time",
    },
    Suggestion {
        words: &["expire"],
        setting: "expires_at = \"COLUMN\"",
        meaning: "not after this time",
    },
    Suggestion {
        words: &["creat", "reg_d", "regd", "insert", "request_d", "req_d"],
        setting: "created_at = \"COLUMN\"",
        meaning: "tells `status` how long a row has waited",
    },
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
    let draft = Config::parse(&config(&quoted(gateway), "", &quoted(source)), file)?;
    let found = Admin::new(&Pitcher::new(draft).resources).table("pitch")?;
    let columns = found.columns();
    let column = |words: &[&str]| {
        columns
            .iter()
            .find(|name| words.iter().any(|word| name.to_lowercase().contains(word)))
    };

    let mut variables = Vec::new();
    let mut without_secrets = |url: &str, variable: &'static str| {
        if !has_secret(url) {
            return quoted(url);
        }
        variables.push(variable);
        format!("\"${{{variable}}}\"")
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
    for suggestion in SUGGESTIONS {
        if let Some(name) = column(suggestion.words) {
            let setting = suggestion.setting.replace("COLUMN", &one_line(name));
            text += &format!("# {setting}  # {}\n", suggestion.meaning);
        }
    }
    let cannot_create = |error| {
        Error::Usage(format!(
            "{}: {error}. Name a new file with --config",
            file.display()
        ))
    };
    File::create_new(file)
        .map_err(cannot_create)?
        .write_all(text.as_bytes())?;
    say(&format!(
        "Wrote {}. As it stands, it would send and delete {} rows.",
        file.display(),
        found.count()?
    ));
    for variable in variables {
        say(&format!(
            "Set {variable}: that URL holds a secret, so it is not in the file."
        ));
    }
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
