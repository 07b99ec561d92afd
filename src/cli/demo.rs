//! `demo`: the real code path, on a scratch SQLite table and a loopback gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::{fs, thread};

use axum::Router;
use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::terminal::say_verbatim as say;
use super::{history, run};
use crate::app::Pitcher;
use crate::config::Config;
use crate::db::{Connection, DatabaseUrl, Role};
use crate::error::{Error, Result};
use crate::job::Summary;
use crate::repository::{ExecutionFilter, Parameters};
use crate::server;

const CONFIG: &str = r#"[gateways.main]
url = "http://ADDRESS/send"
concurrency = 4

[jobs.pitch]
gateway = "main"

[jobs.pitch.source]
url = "sqlite:app.db"
table = "send_request"
"#;

pub(super) fn run(folder: Option<PathBuf>) -> Result<()> {
    let folder = scratch(folder)?;
    let gateway = FakeGateway::start(0)?;
    let file = folder.join("pitcher.toml");
    fs::write(&file, CONFIG.replace("ADDRESS", &gateway.address))?;
    fs::write(folder.join("app.db"), "")?;
    let mut app = Connection::open(
        &DatabaseUrl::Sqlite(folder.join("app.db")),
        Role::Source(None),
    )?;
    app.script(
        "CREATE TABLE send_request (id INTEGER PRIMARY KEY AUTOINCREMENT, phone TEXT, msg TEXT)",
    )?;
    let mut insert = |count: u32| {
        app.script(&format!(
            "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) \
             INSERT INTO send_request (phone, msg) \
             SELECT CASE i WHEN 1234 THEN '' ELSE printf('0100000%04d', i) END, printf('Your code is %06d', i * 7919 % 1000000) FROM n"
        ))
    };
    // Each command gets a new `Pitcher`, as it would get a new process.
    let command = |line: &str, work: &dyn Fn(&Pitcher) -> Result<Summary>| {
        say(&format!("   $ pitcher {line}"));
        let result = run::with_progress(&mut Pitcher::new(Config::load(&file)?), work);
        if let Ok(summary) = &result {
            say(&format!("   {summary}"));
        }
        if let Err(error) = result.and_then(Summary::into_result) {
            say(&format!("   error: {error} (exit {})", error.exit_code()));
        }
        Ok::<_, Error>(())
    };
    let notices = Parameters::new(["batch=notices".parse()?])?;

    say(
        "1. An application inserts 3,000 rows. One has no phone number, so the gateway rejects it.",
    );
    insert(3000)?;
    command("run-job pitch", &|pitcher| {
        pitcher.run_job("pitch", &Parameters::default())
    })?;

    say(
        "\n2. It inserts 1,000 more, and the gateway goes down after 400. The rest stay in the table.",
    );
    insert(1000)?;
    gateway.counts.allowance.store(400, Ordering::SeqCst);
    command("run-job pitch batch=notices", &|pitcher| {
        pitcher.run_job("pitch", &notices)
    })?;

    say("\n3. The gateway is back. The restart sends only what was not sent.");
    gateway.counts.allowance.store(i64::MAX, Ordering::SeqCst);
    command("restart-failed", &|pitcher| pitcher.restart_failed("pitch"))?;

    say("\n4. A finished run never runs again.");
    command("run-job pitch batch=notices", &|pitcher| {
        pitcher.run_job("pitch", &notices)
    })?;

    say("\n5. Every run is in Spring Batch's tables.\n   $ pitcher executions");
    let executions = Pitcher::new(Config::load(&file)?)
        .repository()?
        .executions(&ExecutionFilter::default())?;
    for line in history::overview(&executions).lines() {
        say(&format!("   {line}"));
    }

    let left = app.number(&crate::db::sql!("SELECT COUNT(*) FROM send_request"))?;
    let accepted = gateway.counts.accepted.load(Ordering::SeqCst);
    let folder = folder.display();
    say(&format!(
        "\nThe gateway accepted {accepted} messages, and {left} rows are left. To go on from here:\n   \
         cd {folder}\n   \
         pitcher demo --dir . --gateway &   # or put your own gateway's url in pitcher.toml\n   \
         sqlite3 app.db \"INSERT INTO send_request (phone, msg) VALUES ('01000000001', 'Hello')\"\n   \
         pitcher run-job pitch"
    ));
    Ok(())
}

pub(super) fn serve_gateway(folder: &Path) -> Result<()> {
    let config = Config::load(folder.join("pitcher.toml"))?;
    let port = config
        .gateways
        .values()
        .find_map(|gateway| gateway.url.fixed.port());
    let port = port
        .ok_or_else(|| Error::Usage("this config does not name the demo's gateway".to_owned()))?;
    say(&format!(
        "The demo's gateway listens on {}",
        FakeGateway::start(port)?.address
    ));
    loop {
        thread::park();
    }
}

/// Returns an empty folder to work in: `folder`, or else a new temporary one.
fn scratch(folder: Option<PathBuf>) -> Result<PathBuf> {
    let Some(folder) = folder else {
        return Ok(tempfile::Builder::new()
            .prefix("pitcher-demo-")
            .tempdir()?
            .keep());
    };
    fs::create_dir_all(&folder)?;
    match fs::read_dir(&folder)?.next() {
        Some(_) => Err(Error::Usage(format!(
            "{} is not empty. Name a new folder",
            folder.display()
        ))),
        None => Ok(std::path::absolute(folder)?),
    }
}

/// The cap on the fake gateway's connections. It is far above the demo's `concurrency`, so it never
/// slows the demo.
const MOST_CONNECTIONS: usize = 128;

struct FakeGateway {
    address: String,
    counts: Arc<FakeGatewayCounts>,
}

struct FakeGatewayCounts {
    /// How many more messages it takes before it goes down.
    allowance: AtomicI64,
    accepted: AtomicU64,
}

impl FakeGateway {
    fn start(port: u16) -> Result<Self> {
        let counts = Arc::new(FakeGatewayCounts {
            allowance: AtomicI64::new(i64::MAX),
            accepted: AtomicU64::new(0),
        });
        let shared = counts.clone();
        let routes =
            Router::new().fallback(move |body: Bytes| std::future::ready(shared.answer(&body)));
        Ok(Self {
            address: server::listen(([127, 0, 0, 1], port).into(), routes, MOST_CONNECTIONS)?
                .to_string(),
            counts,
        })
    }
}

impl FakeGatewayCounts {
    fn answer(&self, body: &[u8]) -> Response {
        let row: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        if self.allowance.fetch_sub(1, Ordering::SeqCst) <= 0 {
            (
                StatusCode::SERVICE_UNAVAILABLE,
                [("retry-after", "60")],
                r#"{"error":"maintenance"}"#,
            )
                .into_response()
        } else if row["phone"].as_str().is_none_or(str::is_empty) {
            (StatusCode::BAD_REQUEST, r#"{"error":"no phone number"}"#).into_response()
        } else {
            self.accepted.fetch_add(1, Ordering::SeqCst);
            r#"{"code":"0000"}"#.into_response()
        }
    }
}
