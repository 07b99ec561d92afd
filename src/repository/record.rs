//! Writing executions to Spring Batch's tables.

use std::sync::Arc;

use chrono::{Local, NaiveDateTime};

use super::execution::{BatchStatus, JobExecution, Run, StepExecution, now};
use super::instance::{Instance, Retry};
use super::lease::Lease;
use super::ticket::Ticket;
use super::watch::Watched;
use super::{Repository, context, instance, watch};
use crate::db::{Dialect, Sql, Value, sql};
use crate::error::Result;

/// Statements that are ready to be committed together.
#[derive(Default)]
pub(crate) struct Writes(pub(super) Vec<Sql<'static>>);

impl Writes {
    pub(super) fn push(&mut self, statement: Sql<'_>) {
        self.0.push(statement.into_owned());
    }
}

/// Commits `writes` with whatever has changed in `execution` and its steps.
pub(crate) fn execution(
    lease: &Lease,
    instance: &Instance,
    execution: &mut JobExecution,
    retry: Retry,
    writes: Writes,
) -> Result<()> {
    let mut recorder = Recorder {
        dialect: lease.repository().db.dialect(),
        writes,
    };
    if execution.run.stored.is_none() {
        instance::attach_execution(lease, instance, execution, &mut recorder.writes);
    }
    recorder.changes(execution, retry);
    lease.commit(&recorder.writes)?;
    stored(
        execution
            .steps
            .iter_mut()
            .map(|step| &mut step.run)
            .chain([&mut execution.run]),
    );
    Ok(())
}

/// Writes one step as it is now.
pub(crate) fn step(lease: &Lease, execution_id: i64, step: &mut StepExecution) -> Result<()> {
    let mut recorder = Recorder {
        dialect: lease.repository().db.dialect(),
        writes: Writes::default(),
    };
    recorder.step(execution_id, step);
    lease.commit(&recorder.writes)?;
    stored([&mut step.run]);
    Ok(())
}

pub(crate) fn ticket_inserts(
    repository: &Repository,
    job: &str,
    tickets: impl IntoIterator<Item = Ticket>,
) -> Writes {
    Writes(
        tickets
            .into_iter()
            .map(|ticket| ticket.insert(repository.db.dialect(), job))
            .collect(),
    )
}

/// Asks a running execution to stop, as Spring Batch does. False if it is not running.
pub(crate) fn request_stop(repository: &Repository, execution_id: i64) -> Result<bool> {
    let update = sql!(
        "UPDATE BATCH_JOB_EXECUTION SET STATUS = 'STOPPING', VERSION = VERSION + 1 \
             WHERE JOB_EXECUTION_ID = ? AND STATUS IN ('STARTING', 'STARTED', 'STOPPING')",
        execution_id
    );
    Ok(repository
        .db
        .run(|connection| connection.execute(&update))?
        > 0)
}

/// Whether a stop of `execution` was asked for. Spring Batch 6 asks by writing `STOPPED` at once.
pub(crate) fn watch_stop(repository: &Repository, execution: &JobExecution) -> Arc<Watched<bool>> {
    let query = sql!(
        "SELECT COUNT(*) FROM BATCH_JOB_EXECUTION WHERE JOB_EXECUTION_ID = ? AND STATUS IN ('STOPPING', 'STOPPED')",
        execution.id
    );
    watch::start(
        repository,
        execution.run.status != BatchStatus::Started,
        move |connection| Ok(connection.number(&query)? > 0),
        || (),
    )
}

pub(crate) fn version_of(repository: &Repository, execution_id: i64) -> Result<i64> {
    let query = sql!(
        "SELECT VERSION FROM BATCH_JOB_EXECUTION WHERE JOB_EXECUTION_ID = ?",
        execution_id
    );
    repository.db.run(|connection| connection.number(&query))
}

/// As [`Lease::record`], for an execution that no single process holds. Of all who read it at
/// `version`, only the first succeeds.
pub(crate) fn execution_if_version(
    repository: &Repository,
    version: i64,
    execution: &JobExecution,
    retry: Retry,
    writes: Writes,
) -> Result<bool> {
    let mut recorder = Recorder {
        dialect: repository.db.dialect(),
        writes,
    };
    recorder.changes(execution, retry);
    let guard = sql!(
        "UPDATE BATCH_JOB_EXECUTION SET VERSION = VERSION + 1 WHERE JOB_EXECUTION_ID = ? AND VERSION = ?",
        execution.id,
        version
    );
    repository.db.run(|connection| {
        connection.transaction(repository.lease, |connection| {
            match connection.execute(&guard)? {
                0 => Ok(false),
                _ => connection.execute_all(&recorder.writes.0).map(|()| true),
            }
        })
    })
}

fn stored<'a>(runs: impl IntoIterator<Item = &'a mut Run>) {
    for run in runs {
        (run.stored, run.stored_context) = (Some(run.status), run.context.clone());
    }
}

struct Recorder {
    dialect: Dialect,
    writes: Writes,
}

type Columns<'a> = Vec<(&'static str, Value<'a>)>;

impl Recorder {
    fn changes(&mut self, execution: &JobExecution, retry: Retry) {
        if !execution.run.is_stored() {
            self.job(execution);
        }
        for step in execution.steps.iter().filter(|step| !step.run.is_stored()) {
            self.step(execution.id, step);
        }
        if !execution.run.status.is_running() {
            self.writes.push(instance::close(
                self.dialect,
                execution.instance_id,
                execution.run.status,
                retry,
            ));
        }
    }

    fn job(&mut self, job: &JobExecution) {
        self.run(
            "JOB",
            job.id,
            &job.run,
            vec![("JOB_INSTANCE_ID", job.instance_id.into())],
            Vec::new(),
        );
        for parameter in job
            .parameters
            .as_slice()
            .iter()
            .filter(|_| job.run.stored.is_none())
        {
            self.writes.push(sql!(
                "INSERT INTO BATCH_JOB_EXECUTION_PARAMS VALUES (?, ?, ?, ?, ?)",
                job.id,
                &parameter.name,
                &parameter.class,
                &parameter.value,
                if parameter.identifying { "Y" } else { "N" },
            ));
        }
    }

    fn step(&mut self, job_id: i64, step: &StepExecution) {
        let identity = vec![
            ("STEP_NAME", (&step.name).into()),
            ("JOB_EXECUTION_ID", job_id.into()),
        ];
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
        self.run(
            "STEP",
            step.id,
            &step.run,
            identity,
            counters.map(|(name, count)| (name, count.into())).to_vec(),
        );
    }

    /// Inserts or updates a row of `BATCH_<kind>_EXECUTION`. `identity` never changes, `state` does.
    fn run<'a>(
        &mut self,
        kind: &str,
        id: i64,
        run: &'a Run,
        identity: Columns<'a>,
        mut state: Columns<'a>,
    ) {
        let (table, key) = (
            format!("BATCH_{kind}_EXECUTION"),
            format!("{kind}_EXECUTION_ID"),
        );
        let time = |time| time_value(self.dialect, time);
        let exit_code = match (run.status.is_running(), kind) {
            (true, "STEP") => "EXECUTING",
            (true, _) => "UNKNOWN",
            (false, _) => run.status.name(),
        };
        state.extend([
            ("STATUS", run.status.name().into()),
            ("EXIT_CODE", exit_code.into()),
            ("EXIT_MESSAGE", (&run.exit_message).into()),
            ("START_TIME", time(run.start_time)),
            ("END_TIME", time(run.end_time)),
            ("LAST_UPDATED", time(Some(now()))),
        ]);
        if run.stored.is_none() {
            let new = [
                (key.as_str(), id.into()),
                ("VERSION", Value::Int(0)),
                ("CREATE_TIME", time(run.start_time)),
            ];
            self.writes.push(Sql::insert(
                &table,
                new.into_iter().chain(identity).chain(state),
            ));
        } else {
            let mut update = Sql::raw(format!("UPDATE {table} SET VERSION = VERSION + 1"));
            for (column, value) in state {
                update.push(", ").push(column).push(" = ").bind(value);
            }
            self.writes
                .push(update.and(&format!(" WHERE {key} = ?"), [id.into()]));
        }
        // A missing context row reads as empty, so one that never gets content is never written.
        if run.context != run.stored_context {
            if run.stored.is_some() {
                self.writes.push(sql!(
                    format!("DELETE FROM {table}_CONTEXT WHERE {key} = ?"),
                    id
                ));
            }
            let (short, long) = context::columns(&run.context, &run.as_read);
            self.writes.push(sql!(
                format!("INSERT INTO {table}_CONTEXT VALUES (?, ?, ?)"),
                id,
                short,
                long
            ));
        }
    }
}

/// On SQLite, Spring Batch's driver keeps times as milliseconds since 1970.
pub(super) fn time_value(dialect: Dialect, time: Option<NaiveDateTime>) -> Value<'static> {
    match (dialect, time) {
        (_, None) => Value::Null,
        (Dialect::Sqlite, Some(time)) => time
            .and_local_timezone(Local)
            .earliest()
            .map(|time| time.timestamp_millis())
            .into(),
        (_, Some(time)) => Value::WallClock(time.and_utc().timestamp_micros()),
    }
}
