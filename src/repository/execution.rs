//! Job and step executions, and writing them to Spring Batch's tables.

use chrono::{Local, NaiveDateTime, SubsecRound};
use serde::Serialize;

use super::{Instance, Lease, Parameters, Retry};
use crate::db::{Connection, Dialect, Sql, Value, Values, sql};
use crate::error::Result;
use crate::secret;

/// Spring Batch's statuses, from the mildest to the most severe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
pub enum BatchStatus {
    /// It ran to its end.
    Completed,
    /// It is about to run.
    Starting,
    /// It is running.
    Started,
    /// It is running, and was asked to stop.
    Stopping,
    /// It stopped on request, and can be restarted.
    Stopped,
    /// It failed or crashed, and can be restarted.
    Failed,
    /// It was given up, and is never restarted.
    Abandoned,
    /// Its state was lost.
    Unknown,
}

impl BatchStatus {
    /// The name in the tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "COMPLETED",
            Self::Starting => "STARTING",
            Self::Started => "STARTED",
            Self::Stopping => "STOPPING",
            Self::Stopped => "STOPPED",
            Self::Failed => "FAILED",
            Self::Abandoned => "ABANDONED",
            Self::Unknown => "UNKNOWN",
        }
    }

    pub(crate) fn is_running(self) -> bool {
        matches!(self, Self::Starting | Self::Started | Self::Stopping)
    }

    pub(super) fn parse(name: &str) -> Self {
        clap::ValueEnum::from_str(name, true).unwrap_or(Self::Unknown)
    }
}

/// What an execution remembers. A restart begins with what the last try left here.
pub type Context = serde_json::Map<String, serde_json::Value>;

/// What a step did, in Spring Batch's terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Counters {
    /// Items taken on.
    pub read: usize,
    /// Items done.
    pub write: usize,
    /// Items that needed nothing.
    pub filter: usize,
    /// Items given up as wrong.
    pub skip: usize,
    /// Transactions committed.
    pub commit: usize,
}

/// How far an execution has come.
#[derive(Debug, Clone, Serialize)]
pub struct Run {
    /// Its status.
    pub status: BatchStatus,
    /// When it started, in local time.
    pub start_time: Option<NaiveDateTime>,
    /// When it ended, in local time.
    pub end_time: Option<NaiveDateTime>,
    /// Why it did not complete.
    pub exit_message: String,
    /// What it remembers.
    pub context: Context,
    /// The status in the tables, if it has a row yet.
    #[serde(skip)]
    pub(super) stored: Option<BatchStatus>,
    #[serde(skip)]
    pub(super) stored_context: Context,
}

impl Run {
    pub(crate) fn start(context: Context) -> Self {
        Self {
            status: BatchStatus::Started,
            start_time: Some(now()),
            end_time: None,
            exit_message: String::new(),
            context,
            stored: None,
            stored_context: Context::new(),
        }
    }

    pub(crate) fn end(&mut self, status: BatchStatus, message: &str) {
        self.exit_message = cut(&secret::mask(message).replace('\0', ""), SHORT_TEXT).to_owned();
        (self.status, self.end_time) = (status, Some(now()));
    }

    fn is_stored(&self) -> bool {
        self.stored == Some(self.status)
    }
}

/// One try at one step.
#[derive(Debug, Clone, Serialize)]
pub struct StepExecution {
    /// Its `STEP_EXECUTION_ID`.
    pub id: i64,
    /// The step's name.
    pub name: String,
    /// How far it has come.
    #[serde(flatten)]
    pub run: Run,
    /// What it did.
    pub counters: Counters,
}

/// One try at one job instance.
#[derive(Debug, Clone, Serialize)]
pub struct JobExecution {
    /// Its `JOB_EXECUTION_ID`.
    pub id: i64,
    /// Its `JOB_INSTANCE_ID`.
    pub instance_id: i64,
    /// The job's name.
    pub job: String,
    /// What it was launched with.
    pub parameters: Parameters,
    /// How far it has come.
    #[serde(flatten)]
    pub run: Run,
    /// The steps that it ran, in order.
    pub steps: Vec<StepExecution>,
}

impl Lease {
    /// Writes whatever has changed in `execution` and its steps, in one transaction.
    pub(crate) fn record(
        &self,
        instance: &Instance,
        execution: &mut JobExecution,
        retry: Retry,
    ) -> Result<()> {
        self.write(|connection| {
            if execution.run.stored.is_none() {
                self.insert_instance(connection, instance, execution)?;
            }
            if !execution.run.is_stored() {
                save_job(connection, execution)?;
            }
            for step in execution.steps.iter().filter(|step| !step.run.is_stored()) {
                save_step(connection, execution.id, step)?;
            }
            match execution.run.status {
                status if status.is_running() => Ok(()),
                status => super::instance::close(connection, instance.id, status, retry),
            }
        })?;
        let steps = execution.steps.iter_mut().map(|step| &mut step.run);
        for run in steps.chain([&mut execution.run]).filter(|run| !run.is_stored()) {
            (run.stored, run.stored_context) = (Some(run.status), run.context.clone());
        }
        Ok(())
    }
}

fn save_job(connection: &mut Connection, job: &JobExecution) -> Result<()> {
    let identity = vec![("JOB_INSTANCE_ID", job.instance_id.into())];
    save(connection, "JOB", job.id, &job.run, identity, Vec::new())?;
    let parameters = job.parameters.as_slice().iter();
    if job.run.stored.is_some() {
        return Ok(());
    }
    connection.insert_all(
        "BATCH_JOB_EXECUTION_PARAMS",
        vec![
            ("JOB_EXECUTION_ID", Values::same(job.id)),
            ("PARAMETER_NAME", Values::each(parameters.clone().map(|one| &one.name))),
            ("PARAMETER_TYPE", Values::each(parameters.clone().map(|one| &one.class))),
            ("PARAMETER_VALUE", Values::each(parameters.clone().map(|one| &one.value))),
            ("IDENTIFYING", Values::each(parameters.map(|one| if one.identifying { "Y" } else { "N" }))),
        ],
    )
}

fn save_step(connection: &mut Connection, job_id: i64, step: &StepExecution) -> Result<()> {
    let identity = vec![("STEP_NAME", (&step.name).into()), ("JOB_EXECUTION_ID", job_id.into())];
    let counters = [
        ("COMMIT_COUNT", step.counters.commit),
        ("READ_COUNT", step.counters.read),
        ("FILTER_COUNT", step.counters.filter),
        ("WRITE_COUNT", step.counters.write),
        ("WRITE_SKIP_COUNT", step.counters.skip),
        ("READ_SKIP_COUNT", 0),
        ("PROCESS_SKIP_COUNT", 0),
        ("ROLLBACK_COUNT", 0),
    ];
    let counters = counters.map(|(column, count)| (column, count.into())).to_vec();
    save(connection, "STEP", step.id, &step.run, identity, counters)
}

/// Inserts or updates a row of `BATCH_<kind>_EXECUTION`. `identity` never changes, `state` does.
fn save<'a>(
    connection: &mut Connection,
    kind: &str,
    id: i64,
    run: &'a Run,
    identity: Vec<(&str, Value<'a>)>,
    mut state: Vec<(&str, Value<'a>)>,
) -> Result<()> {
    let (table, key) = (format!("BATCH_{kind}_EXECUTION"), format!("{kind}_EXECUTION_ID"));
    let time = |time| time_value(connection.dialect(), time);
    let exit_code = match (run.status.is_running(), kind) {
        (true, "STEP") => "EXECUTING",
        (true, _) => "UNKNOWN",
        (false, _) => run.status.name(),
    };
    state.extend([
        ("STATUS", run.status.name().into()),
        ("EXIT_CODE", exit_code.into()),
        ("EXIT_MESSAGE", (&run.exit_message).into()),
        ("END_TIME", time(run.end_time)),
        ("LAST_UPDATED", time(Some(now()))),
    ]);
    if run.stored.is_none() {
        let started = time(run.start_time);
        let new = [
            (key.as_str(), id.into()),
            ("VERSION", Value::Int(0)),
            ("CREATE_TIME", started.clone()),
            ("START_TIME", started),
        ];
        let row = new.into_iter().chain(identity).chain(state);
        connection.insert_all(&table, row.map(|(name, value)| (name, Values::Same(value))).collect())?;
    } else {
        let mut update = Sql::raw(format!("UPDATE {table} SET VERSION = VERSION + 1"));
        for (column, value) in state {
            update.push(", ").push(column).push(" = ").bind(value);
        }
        connection.execute(&update.and(&format!(" WHERE {key} = ?"), [id.into()]))?;
    }
    // A missing context row reads as empty, so one that never gets content is never written.
    if run.context == run.stored_context {
        return Ok(());
    }
    let json = serde_json::Value::from_iter(run.context.iter().map(|(name, value)| (name, typed(value))));
    let json = json.to_string();
    let (short, long) = match cut(&json, SHORT_TEXT).len() == json.len() {
        true => (json.clone(), None),
        false => (format!("{} ...", cut(&json, SHORT_TEXT - 8)), Some(json.as_str())),
    };
    if run.stored.is_some() {
        connection.execute(&sql!(format!("DELETE FROM {table}_CONTEXT WHERE {key} = ?"), id))?;
    }
    connection.execute(&sql!(format!("INSERT INTO {table}_CONTEXT VALUES (?, ?, ?)"), id, short, long))?;
    Ok(())
}

/// Spring Batch's JSON contexts name the class of whatever is not a string, int, double or boolean.
fn typed(value: &serde_json::Value) -> serde_json::Value {
    use serde_json::{Value as Json, json};
    match value {
        Json::Number(_) if value.as_i64().is_some_and(|number| i32::try_from(number).is_err()) => {
            json!(["java.lang.Long", value])
        }
        Json::Array(items) => json!(["java.util.ArrayList", Json::from_iter(items.iter().map(typed))]),
        Json::Object(entries) => {
            let entries = entries.iter().map(|(name, value)| (name, typed(value)));
            json!(["java.util.LinkedHashMap", Json::from_iter(entries)])
        }
        plain => plain.clone(),
    }
}

/// The length of Spring Batch's short text columns, in UTF-16 units.
const SHORT_TEXT: usize = 2500;

fn cut(text: &str, mut units: usize) -> &str {
    let end = text
        .char_indices()
        .find(|(_, character)| units.checked_sub(character.len_utf16()).map(|left| units = left).is_none());
    &text[..end.map_or(text.len(), |(offset, _)| offset)]
}

/// Spring Batch writes the local wall clock.
pub(super) fn now() -> NaiveDateTime {
    Local::now().naive_local().trunc_subsecs(6)
}

/// On SQLite, Spring Batch's driver keeps times as milliseconds since 1970.
pub(super) fn time_value(dialect: Dialect, time: Option<NaiveDateTime>) -> Value<'static> {
    match (dialect, time) {
        (_, None) => Value::Null,
        (Dialect::Sqlite, Some(time)) => {
            time.and_local_timezone(Local).earliest().map(|time| time.timestamp_millis()).into()
        }
        (_, Some(time)) => Value::WallClock(time.and_utc().timestamp_micros()),
    }
}
