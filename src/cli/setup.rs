//! `init`, `check` and `run-job --dry-run`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use chrono::Utc;
use ureq::http::Request;

use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::Pitcher;
use crate::logs::one_line;
use crate::secret;

/// Words in a column's name, the setting that they suggest, and what it does.
const GUESSES: [(&[&str], &str, &str); 3] = [
    (
        &["stat", "flag"],
        "where = \"COLUMN = 0\"",
        "send only these rows; `mark` updates them instead of deleting",
    ),
    (
        &["send_at", "senddate", "send_date", "send_time", "reserve", "request_time"],
        "send_at = \"COLUMN\"",
        "not before this time",
    ),
    (&["expire"], "expires_at = \"COLUMN\"", "not after this time"),
];
const RECIPIENT_WORDS: [&str; 5] = ["phone", "mobile", "recipient", "receiver", "dest"];

pub(super) fn init(file: &Path, source: &str, table: &str, gateway: &str) -> Result<()> {
    let quoted = |text: &str| serde_json::Value::from(text.replace("${", "$${")).to_string();
    let config = |gateway: &str, job: &str, source: &str| {
        format!(
            "[gateways.main]\nurl = {gateway}\n\n[jobs.pitch]\ngateway = \"main\"\n{job}\n[jobs.pitch.source]\nurl = {source}\ntable = {}\n",
            quoted(table)
        )
    };
    let trial = Config::parse(&config(&quoted(gateway), "", &quoted(source)), file)?;
    let preview = Pitcher::new(trial).preview("pitch", 0)?;
    let column = |words: &[&str]| {
        preview.columns.iter().find(|name| words.iter().any(|word| name.to_lowercase().contains(word)))
    };

    let mut variables = Vec::new();
    let mut without_secrets = |url: &str, variable: &'static str| match has_secret(url) {
        true => {
            variables.push(variable);
            format!("\"${{{variable}}}\"")
        }
        false => quoted(url),
    };
    let recipient =
        column(&RECIPIENT_WORDS).map(|name| format!("recipient = {}\n", quoted(name))).unwrap_or_default();
    let mut text =
        config(&without_secrets(gateway, "GATEWAY_URL"), &recipient, &without_secrets(source, "SOURCE_URL"));
    text += &format!(
        "# Each row is sent as JSON and then deleted. Its columns: {}\n",
        one_line(&preview.columns.join(", "))
    );
    for (words, line, meaning) in GUESSES {
        text.extend(
            column(words).map(|name| format!("# {}  # {meaning}\n", line.replace("COLUMN", &one_line(name)))),
        );
    }
    let cannot = |error| Error::Usage(format!("{}: {error}. Name a new file with --config", file.display()));
    File::create_new(file).map_err(cannot)?.write_all(text.as_bytes())?;
    say(&format!(
        "Wrote {}. As it stands, it would send and delete {} rows.",
        file.display(),
        preview.backlog
    ));
    variables.iter().for_each(|variable| {
        say(&format!("Set {variable}: that URL holds a secret, so it is not in the file."))
    });
    say("Next: pitcher check, and pitcher run-job pitch --dry-run");
    Ok(())
}

fn has_secret(url: &str) -> bool {
    let url = url::Url::parse(url.trim().trim_start_matches("jdbc:"));
    url.is_ok_and(|url| {
        url.password().is_some() || url.query_pairs().any(|(name, _)| secret::is_credential(&name))
    })
}

/// Goes on after a fault, so that one run shows them all.
pub(super) fn check(pitcher: &Pitcher) -> Result<()> {
    let (config, mut first_error) = (pitcher.config(), None);
    let mut tick = |subject: &str, result: Result<String>| {
        let line = result.as_ref().map_or_else(
            |error| format!("FAIL  {subject}: {error}"),
            |note| format!("ok    {subject}: {note}"),
        );
        say(&one_line(&secret::mask(&line)));
        first_error = first_error.take().or(result.err());
    };
    tick("config", Ok(format!("{} job(s)", config.job_names().count())));
    tick("repository", pitcher.repository().map(|_| config.repository.url.to_string()));
    for job in config.jobs.keys() {
        let preview = pitcher.preview(job, 1);
        let backlog = preview
            .as_ref()
            .map(|preview| format!("its table, key and grants will do, and {} row(s) wait", preview.backlog));
        tick(job, backlog.map_err(Error::clone));
        for (key, request) in preview.into_iter().flat_map(|preview| preview.requests) {
            tick(
                job,
                request
                    .map(|_| format!("row {key} makes a request"))
                    .map_err(|cause| Error::Failed(format!("row {key}: {cause}"))),
            );
        }
    }
    let relays = config.jobs.values().map(|job| (&job.name, &job.schedule, job.timezone.get()));
    for (job, schedule, zone) in
        relays.chain(config.flows.values().map(|job| (&job.name, &job.schedule, job.timezone.get())))
    {
        let Some(schedule) = schedule else { continue };
        let fires =
            std::iter::successors(Some(Utc::now()), |time| schedule.next_after(*time, zone)).skip(1).take(3);
        tick(
            job,
            Ok(format!(
                "it fires at {}",
                Vec::from_iter(fires.map(|time| time.with_timezone(&zone).to_string())).join(", ")
            )),
        );
    }
    first_error.map_or(Ok(()), Err)
}

pub(super) fn dry_run(pitcher: &Pitcher, job: &str) -> Result<()> {
    const MESSAGES: usize = 10;
    if pitcher.config().flows.contains_key(job) {
        return Err(Error::Usage(format!("`{job}` is a job of steps, and only a relay has a dry run")));
    }
    let preview = pitcher.preview(job, MESSAGES)?;
    for (key, request) in &preview.requests {
        let lines = request.as_ref().map_or_else(|cause| vec![format!("no request: {cause}")], lines_of);
        [format!("# row {key}")].iter().chain(&lines).for_each(|line| say(&one_line(&secret::mask(line))));
        say("");
    }
    say(&format!("{job}: {} row(s) wait. Nothing was sent.", preview.backlog));
    Ok(())
}

fn lines_of(request: &Request<Vec<u8>>) -> Vec<String> {
    // A credential may be encoded or signed by now, so that its text alone would not find it.
    let shown = |name: &str, value: &str| {
        if secret::is_credential(name) && name != "idempotency-key" {
            "***".to_owned()
        } else {
            secret::mask(value).into_owned()
        }
    };
    let pairs = |form: &[u8]| {
        Vec::from_iter(
            url::form_urlencoded::parse(form).map(|(name, value)| format!("{name}={}", shown(&name, &value))),
        )
        .join("&")
    };
    let (uri, headers) = (request.uri(), request.headers());
    let host =
        uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
    let query = uri.query().map(|query| format!("?{}", pairs(query.as_bytes()))).unwrap_or_default();
    let mut lines = vec![format!(
        "{} {}://{host}{}{query}",
        request.method(),
        uri.scheme_str().unwrap_or_default(),
        uri.path()
    )];
    lines.extend(headers.iter().map(|(name, value)| {
        format!("{name}: {}", shown(name.as_str(), &String::from_utf8_lossy(value.as_bytes())))
    }));
    let is_form = headers
        .get("content-type")
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/x-www-form"));
    lines.push(if is_form {
        pairs(request.body())
    } else {
        String::from_utf8_lossy(request.body()).into_owned()
    });
    lines
}
