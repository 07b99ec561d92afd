//! Reading executions back.

use std::collections::HashMap;

use chrono::{DateTime, Local, NaiveDateTime};

use super::execution::{BatchStatus, Context, Counters, JobExecution, Run, StepExecution};
use super::parameters::{Parameter, Parameters};
use super::{Repository, context};
use crate::db::{Cell, Connection, Dialect, Record, Sql, for_ids, sql};
use crate::error::Result;

/// Which executions to list.
#[derive(Debug, Clone, Default)]
pub struct ExecutionFilter {
    /// Only this execution.
    pub id: Option<i64>,
    /// Only those of this instance.
    pub instance_id: Option<i64>,
    /// Only those of this job.
    pub job: Option<String>,
    /// Only those with this status.
    pub status: Option<BatchStatus>,
    /// Only the newest so many.
    pub limit: Option<usize>,
}

/// What [`read_run`] reads, from the execution `e` and its context `c`.
const RUN_COLUMNS: &str = "e.STATUS, e.START_TIME, e.END_TIME, e.EXIT_MESSAGE, COALESCE(c.SERIALIZED_CONTEXT, c.SHORT_CONTEXT)";

/// With a join, a planner may start from all of a job's instances.
const JOB_NAME: &str =
    "(SELECT i.JOB_NAME FROM BATCH_JOB_INSTANCE i WHERE i.JOB_INSTANCE_ID = e.JOB_INSTANCE_ID)";

/// The instances that the newest executions of a job are among, so that finding those of a quiet job
/// does not go through all of a busy one's. Any status but `COMPLETED` is rare, and has an index.
fn newest_instances(repository: &Repository, filter: &ExecutionFilter) -> Result<Option<Vec<i64>>> {
    let (Some(job), Some(limit @ ..=1000), None, None | Some(BatchStatus::Completed)) = (
        &filter.job,
        filter.limit,
        filter.id.or(filter.instance_id),
        filter.status,
    ) else {
        return Ok(None);
    };
    let finished = if filter.status.is_some() {
        "AND finished_ms + 0 > 0"
    } else {
        ""
    };
    let mut ids = vec![0];
    for (rows, id) in [
        (
            "BATCH_JOB_INSTANCE WHERE 1 = 1".to_owned(),
            "JOB_INSTANCE_ID",
        ),
        (
            format!("pitcher_instance WHERE 1 = 1 {finished}"),
            "job_execution_id",
        ),
    ] {
        // Each spelling is the one that keeps its planner on the index of name and id.
        let query = sql!(format!("SELECT JOB_INSTANCE_ID FROM {rows} AND JOB_NAME "));
        let query = match repository.db.dialect() {
            Dialect::Postgres => query.and(
                "BETWEEN ? AND ? ORDER BY JOB_NAME DESC,",
                [job.into(), job.into()],
            ),
            _ => query.and("= ? ORDER BY", [job.into()]),
        };
        let query = query
            .and(&format!(" {id} DESC LIMIT ?"), [limit.into()])
            .replanned();
        ids.extend(
            repository
                .db
                .run(|connection| connection.all(&query, |row| row.int(0)))?,
        );
    }
    Ok(Some(ids))
}

/// One execution with its steps and parameters.
pub(crate) fn execution(repository: &Repository, id: i64) -> Result<Option<JobExecution>> {
    Ok(repository
        .executions(&ExecutionFilter {
            id: Some(id),
            ..ExecutionFilter::default()
        })?
        .pop())
}

/// The executions that `filter` lets through, the newest first.
pub(super) fn executions(
    repository: &Repository,
    filter: &ExecutionFilter,
) -> Result<Vec<JobExecution>> {
    let mut query = sql!(format!(
        "SELECT {RUN_COLUMNS}, e.JOB_EXECUTION_ID, e.JOB_INSTANCE_ID, {JOB_NAME} FROM BATCH_JOB_EXECUTION e \
             LEFT JOIN BATCH_JOB_EXECUTION_CONTEXT c ON c.JOB_EXECUTION_ID = e.JOB_EXECUTION_ID \
             WHERE 1 = 1"
    ));
    let instances = newest_instances(repository, filter)?;
    // A few instances have few executions. An expression keeps the planner off the indexes of all.
    let (status, id) = match instances.is_some() || filter.instance_id.is_some() {
        true => ("UPPER(e.STATUS)", "e.JOB_EXECUTION_ID + 0"),
        false => ("e.STATUS", "e.JOB_EXECUTION_ID"),
    };
    let conditions = [
        ("e.JOB_EXECUTION_ID", filter.id.map(Into::into)),
        ("e.JOB_INSTANCE_ID", filter.instance_id.map(Into::into)),
        (JOB_NAME, filter.job.as_ref().map(Into::into)),
        (status, filter.status.map(|status| status.name().into())),
    ];
    for (column, value) in conditions.into_iter().filter(|(_, value)| value.is_some()) {
        query = query.and(&format!(" AND {column} = ?"), value);
    }
    if let Some(ids) = &instances {
        query
            .push(" AND e.JOB_INSTANCE_ID IN ")
            .list(ids.iter().copied());
    }
    query.push(&format!(" ORDER BY {id} DESC"));
    if let Some(limit) = filter.limit {
        query.push(" LIMIT ").bind(limit);
    }
    let query = query.replanned();
    repository.db.run(|connection| {
        let mut executions = connection.all(&query, |row| {
            Ok(JobExecution {
                run: read_run(row),
                id: row.int(5)?,
                instance_id: row.int(6)?,
                job: row.text(7),
                parameters: Parameters::default(),
                steps: Vec::new(),
            })
        })?;
        let ids: Vec<i64> = executions.iter().map(|execution| execution.id).collect();
        let mut steps = read_steps(connection, &ids)?;
        let mut parameters = read_parameters(connection, &ids)?;
        for execution in &mut executions {
            execution.steps = steps.remove(&execution.id).unwrap_or_default();
            execution.steps.sort_by_key(|step| step.id);
            execution.parameters =
                Parameters::new(parameters.remove(&execution.id).unwrap_or_default())?;
        }
        Ok(executions)
    })
}

fn read_steps(
    connection: &mut Connection,
    ids: &[i64],
) -> Result<HashMap<i64, Vec<StepExecution>>> {
    let query = format!(
        "SELECT {RUN_COLUMNS}, e.JOB_EXECUTION_ID, e.STEP_EXECUTION_ID, e.STEP_NAME, e.READ_COUNT, \
         e.WRITE_COUNT, e.FILTER_COUNT, e.READ_SKIP_COUNT + e.PROCESS_SKIP_COUNT + e.WRITE_SKIP_COUNT, \
         e.COMMIT_COUNT FROM BATCH_STEP_EXECUTION e \
         LEFT JOIN BATCH_STEP_EXECUTION_CONTEXT c ON c.STEP_EXECUTION_ID = e.STEP_EXECUTION_ID"
    );
    by_execution(connection, &query, ids, |row| {
        let count = |column| row.int(column).map(|count| count as usize);
        let counters = Counters {
            read: count(8)?,
            write: count(9)?,
            filter: count(10)?,
            skip: count(11)?,
            commit: count(12)?,
        };
        let step = StepExecution {
            run: read_run(row),
            id: row.int(6)?,
            name: row.text(7),
            counters,
        };
        Ok((row.int(5)?, step))
    })
}

fn read_parameters(
    connection: &mut Connection,
    ids: &[i64],
) -> Result<HashMap<i64, Vec<Parameter>>> {
    let query = "SELECT JOB_EXECUTION_ID, PARAMETER_NAME, PARAMETER_VALUE, PARAMETER_TYPE, IDENTIFYING \
                 FROM BATCH_JOB_EXECUTION_PARAMS e";
    by_execution(connection, query, ids, |row| {
        let (name, value, class) = (row.text(1), row.text(2), row.text(3));
        Ok((
            row.int(0)?,
            Parameter {
                name,
                value,
                class,
                identifying: row.bytes(4) == b"Y",
            },
        ))
    })
}

fn by_execution<T>(
    connection: &mut Connection,
    query: &str,
    ids: &[i64],
    convert: impl Fn(&Record) -> Result<(i64, T)>,
) -> Result<HashMap<i64, Vec<T>>> {
    let mut groups: HashMap<i64, Vec<T>> = HashMap::new();
    for query in for_ids(&format!("{query} WHERE e.JOB_EXECUTION_ID"), ids) {
        for (id, item) in connection.all(&query, &convert)? {
            groups.entry(id).or_default().push(item);
        }
    }
    Ok(groups)
}

fn read_run(row: &Record) -> Run {
    let status = BatchStatus::parse(&row.text(0));
    let (as_read, context) = context::read(row.bytes(4));
    Run {
        status,
        start_time: read_time(row, 1),
        end_time: read_time(row, 2),
        exit_message: row.text(3),
        context,
        as_read,
        stored: Some(status),
        stored_context: Context::new(),
    }
}

fn read_time(row: &Record, column: usize) -> Option<NaiveDateTime> {
    match row.cell(column) {
        Cell::Int(millis) => Some(
            DateTime::from_timestamp_millis(millis)?
                .with_timezone(&Local)
                .naive_local(),
        ),
        _ => row.text(column).parse().ok(),
    }
}
