//! Job instances, and which of them are pitcher's and still open.

use std::time::Duration;

use super::Repository;
use super::execution::{BatchStatus, JobExecution, now};
use super::lease::Lease;
use super::parameters::Parameters;
use super::record::{Writes, time_value};
use crate::db::{Connection, Dialect, Record, Sql, sql};
use crate::error::{Error, Result};

/// Why an instance exists.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Poll,
    /// A poll for the urgent rows.
    Urgent,
    Replay,
    Schedule,
    /// Someone named its parameters.
    User,
}

impl Origin {
    pub(super) const ALL: [Self; 5] = [
        Self::Poll,
        Self::Urgent,
        Self::Replay,
        Self::Schedule,
        Self::User,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Poll => "poll",
            Self::Urgent => "urgent",
            Self::Replay => "replay",
            Self::Schedule => "schedule",
            Self::User => "user",
        }
    }

    fn parse(name: &str) -> Self {
        Self::ALL
            .into_iter()
            .find(|origin| origin.name() == name)
            .unwrap_or(Self::User)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Instance {
    pub id: i64,
    pub origin: Origin,
    /// Whether it still lacks its row.
    pub is_new: bool,
    /// How often it has failed for a reason other than an outage.
    pub failures: u32,
    /// Whether workers run it, so that it outlives whoever launched it.
    pub handed_over: bool,
}

/// When an instance that did not complete is worth another try.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Retry {
    pub failures: u32,
    pub after: Duration,
}

/// An instance that has failed, stopped or crashed.
#[derive(Debug, Clone)]
pub(crate) struct OpenInstance {
    pub instance: Instance,
    /// By the database's clock. It is negative once due.
    pub due_in_ms: i64,
    /// Whether its `read` step has completed.
    pub has_read: bool,
    /// Whether its `dispatch` step has.
    pub has_dispatched: bool,
}

/// The instance of `parameters`, or else one whose parameters differ only in their types.
pub(crate) fn find(
    repository: &Repository,
    job: &str,
    parameters: &Parameters,
) -> Result<Option<Instance>> {
    let spring = repository.schema.spring;
    let mut query = sql!(
        "SELECT i.JOB_INSTANCE_ID, p.origin, p.failures FROM BATCH_JOB_INSTANCE i \
             LEFT JOIN pitcher_instance p ON p.job_instance_id = i.JOB_INSTANCE_ID \
             WHERE i.JOB_NAME = ? AND i.JOB_KEY IN ",
        job,
    );
    query.list(
        parameters
            .in_every_type()
            .iter()
            .map(|typed| typed.job_key(spring)),
    );
    let query = query.and(
        " ORDER BY i.JOB_KEY = ? DESC, i.JOB_INSTANCE_ID",
        [parameters.job_key(spring).into()],
    );
    repository
        .db
        .run(|connection| connection.first(&query, read_instance))
}

/// The `run.id` that `job` was last launched with, or zero.
pub(crate) fn last_run_id(repository: &Repository, job: &str) -> Result<i64> {
    let query = sql!(
        "SELECT v.PARAMETER_VALUE FROM pitcher_instance p \
             JOIN BATCH_JOB_EXECUTION_PARAMS v ON v.JOB_EXECUTION_ID = p.job_execution_id \
             WHERE p.job_name = ? AND v.PARAMETER_NAME = 'run.id' ORDER BY p.job_instance_id DESC LIMIT 1",
        job
    );
    Ok(repository
        .db
        .run(|connection| connection.first(&query, |row| Ok(row.text(0).parse().unwrap_or(0))))?
        .unwrap_or(0))
}

/// The instance of an execution, which must not have finished.
pub(crate) fn open_of_execution(
    repository: &Repository,
    job: &str,
    execution_id: i64,
) -> Result<OpenInstance> {
    let instance_id = id_of_execution(repository, execution_id)?;
    let open = all_open(repository, job)?
        .into_iter()
        .find(|open| open.instance.id == instance_id);
    open.ok_or_else(|| {
        Error::AlreadyComplete(format!(
            "the instance of execution {execution_id} has finished"
        ))
    })
}

pub(crate) fn id_of_execution(repository: &Repository, execution_id: i64) -> Result<i64> {
    let query = sql!(
        "SELECT JOB_INSTANCE_ID FROM BATCH_JOB_EXECUTION WHERE JOB_EXECUTION_ID = ?",
        execution_id
    );
    repository.db.run(|connection| connection.number(&query))
}

pub(crate) fn origin(repository: &Repository, instance_id: i64) -> Result<Origin> {
    let query = sql!(
        "SELECT origin FROM pitcher_instance WHERE job_instance_id = ?",
        instance_id
    );
    let name = repository
        .db
        .run(|connection| connection.first(&query, |row| Ok(row.text(0))))?;
    Ok(Origin::parse(&name.unwrap_or_default()))
}

/// The oldest first.
pub(crate) fn all_open(repository: &Repository, job: &str) -> Result<Vec<OpenInstance>> {
    let query = sql!(
        format!(
            "SELECT job_instance_id, origin, failures, retry_ms - {}, \
                 (SELECT COUNT(*) FROM BATCH_JOB_EXECUTION e \
                  JOIN BATCH_STEP_EXECUTION s ON s.JOB_EXECUTION_ID = e.JOB_EXECUTION_ID \
                  WHERE e.JOB_INSTANCE_ID = p.job_instance_id AND s.STEP_NAME IN ('read', 'dispatch') \
                  AND s.STATUS = 'COMPLETED') FROM pitcher_instance p \
                 WHERE {OPEN} ORDER BY job_instance_id",
            repository.db.dialect().now_millis()
        ),
        job
    );
    repository.db.run(|connection| {
        connection.all(&query, |row| {
            Ok(OpenInstance {
                instance: read_instance(row)?,
                due_in_ms: row.int(3)?,
                has_read: row.int(4)? > 0,
                has_dispatched: row.int(4)? > 1,
            })
        })
    })
}

/// Names every origin, so that the index on these three columns is used.
pub(super) const OPEN: &str = "job_name = ? AND origin IN ('poll', 'urgent', 'replay', 'schedule', 'user') AND finished_ms IS NULL";

fn read_instance(row: &Record) -> Result<Instance> {
    let (id, origin, failures) = (row.int(0)?, Origin::parse(&row.text(1)), row.int(2)? as u32);
    Ok(Instance {
        id,
        origin,
        is_new: false,
        failures,
        handed_over: false,
    })
}

/// Makes `execution` the one that pitcher runs for `instance`.
pub(super) fn attach_execution(
    lease: &Lease,
    instance: &Instance,
    execution: &JobExecution,
    writes: &mut Writes,
) {
    let (id, job) = (instance.id, lease.job());
    writes.push(match instance.is_new {
        true => {
            let key = execution
                .parameters
                .job_key(lease.repository().schema.spring);
            sql!(
                "INSERT INTO BATCH_JOB_INSTANCE VALUES (?, 0, ?, ?)",
                id,
                job,
                key
            )
        }
        false => sql!("DELETE FROM pitcher_instance WHERE job_instance_id = ?", id),
    });
    writes.push(sql!(
            "INSERT INTO pitcher_instance \
             (job_instance_id, job_name, origin, job_execution_id, handed_over, failures, retry_ms) \
             VALUES (?, ?, ?, ?, ?, ?, 0)",
            id,
            job,
            instance.origin.name(),
            execution.id,
            u32::from(instance.handed_over),
            instance.failures,
        ));
}

/// Takes an instance that another program finished or abandoned off the open list.
pub(crate) fn forget(lease: &Lease, instance_id: i64) -> Result<()> {
    let dialect = lease.repository().db.dialect();
    lease.commit(&Writes(vec![close(
        dialect,
        instance_id,
        BatchStatus::Completed,
        Retry::default(),
    )]))
}

pub(super) fn close(dialect: Dialect, id: i64, status: BatchStatus, retry: Retry) -> Sql<'static> {
    let now = dialect.now_millis();
    let update = match status {
        BatchStatus::Completed | BatchStatus::Abandoned => {
            sql!(format!("UPDATE pitcher_instance SET finished_ms = {now}"))
        }
        _ => sql!(
            format!("UPDATE pitcher_instance SET failures = ?, retry_ms = {now} + ?"),
            retry.failures,
            retry.after.as_millis() as i64,
        ),
    };
    update.and(" WHERE job_instance_id = ?", [id.into()])
}

/// The exit message of an execution that crashed.
pub(crate) const CRASHED: &str = "its process died or lost its lease";

/// Fails what an earlier master of `job` left running, and counts the executions.
pub(super) fn fail_abandoned_runs(connection: &mut Connection, job: &str) -> Result<usize> {
    let query = sql!(
        format!("SELECT job_execution_id FROM pitcher_instance WHERE {OPEN} AND handed_over = 0"),
        job
    );
    let time = time_value(connection.dialect(), Some(now()));
    let mut failed = 0;
    for id in connection.all(&query, |row| row.int(0))? {
        let mut fail = |table: &str| {
            let update = format!(
                "UPDATE {table} SET STATUS = 'FAILED', EXIT_CODE = 'FAILED', EXIT_MESSAGE = ?, \
                 END_TIME = ?, LAST_UPDATED = ?, VERSION = VERSION + 1 \
                 WHERE JOB_EXECUTION_ID = ? AND STATUS IN ('STARTING', 'STARTED', 'STOPPING')"
            );
            connection.execute(&sql!(update, CRASHED, time.clone(), time.clone(), id))
        };
        fail("BATCH_STEP_EXECUTION")?;
        failed += fail("BATCH_JOB_EXECUTION")?;
    }
    Ok(failed)
}
