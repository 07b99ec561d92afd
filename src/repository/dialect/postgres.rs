//! The repository on PostgreSQL.

use std::time::Duration;

use chrono::NaiveDateTime;

use super::interface::{
    Flavour, MIGRATION_IDLE_LIMIT, RepositoryDialect, delete_through_subquery, ids_from_sequences,
};
use super::needs::{Need, RESTORE, read_only, require_grants};
use crate::db::{Connection, Sql, Value, row_struct, sql};
use crate::error::{Error, Result};

pub(super) struct PostgresRepository;

impl RepositoryDialect for PostgresRepository {
    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../migrations/postgres/0001_queue_and_results.sql"),
            include_str!("../../../migrations/postgres/0002_brake_and_replay_limits.sql"),
        ]
    }

    fn spring_batch_script(&self, _: Flavour) -> String {
        include_str!("../../../migrations/postgres/spring_batch.sql").to_owned()
    }

    fn flavour(&self, _: &mut Connection) -> Result<Flavour> {
        Ok(Flavour::Postgres)
    }

    fn catalogue_query(&self, names: &str) -> String {
        format!(
            "SELECT relname::text AS name, relkind::text AS kind FROM pg_class \
             WHERE pg_table_is_visible(oid) AND relname IN {names}"
        )
    }

    fn with_migration_lock(
        &self,
        connection: &mut Connection,
        work: &mut dyn FnMut(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        connection.transaction(MIGRATION_IDLE_LIMIT, |connection| {
            connection.script("SELECT pg_advisory_xact_lock(hashtext('pitcher_schema'))")?;
            work(connection)
        })
    }

    fn next_ids(
        &self,
        connection: &mut Connection,
        counters: &[&str],
        _has_sequences: bool,
        _idle_limit: Duration,
    ) -> Result<Vec<i64>> {
        ids_from_sequences(connection, counters, |name| format!("nextval('{name}')"))
    }

    fn counter_need(&self, counter: &'static str, _has_sequences: bool) -> Need {
        Need {
            object: counter,
            privilege: "USAGE",
            statement: String::new(),
        }
    }

    fn check_needs(&self, connection: &mut Connection, needs: &[Need]) -> Result<()> {
        let answers: Vec<PrivilegeRow> = connection.rows(&Sql::raw(privilege_query(needs)))?;
        let needs_where = |test: fn(&PrivilegeRow) -> bool| -> Vec<&Need> {
            needs
                .iter()
                .zip(&answers)
                .filter(|(_, answer)| test(answer))
                .map(|(need, _)| need)
                .collect()
        };
        if answers.iter().any(|answer| answer.is_read_only) {
            return Err(read_only("default_transaction_read_only"));
        }
        if let Some(need) = needs_where(|answer| answer.is_missing).first() {
            return Err(Error::Usage(format!(
                "{} does not exist. {RESTORE}",
                need.object
            )));
        }
        require_grants(&needs_where(|answer| !answer.is_granted))?;
        let mut secured: Vec<_> = needs_where(|answer| answer.hides_rows)
            .iter()
            .map(|need| need.object)
            .collect();
        secured.dedup();
        if !secured.is_empty() {
            return Err(Error::Usage(format!(
                "row security may hide or refuse rows of {}. Disable it there, or give this user one policy \
             `FOR ALL USING (true)` and no restrictive one",
                secured.join(", ")
            )));
        }
        Ok(())
    }

    fn lock_existing_lease(&self) -> &'static str {
        "ON CONFLICT (job_name) DO UPDATE SET epoch = pitcher_lease.epoch"
    }

    fn share_lock(&self) -> &'static str {
        "FOR SHARE"
    }

    fn share_lock_unless_locked(&self, _: &mut Connection) -> Result<&'static str> {
        Ok("FOR SHARE SKIP LOCKED")
    }

    fn update_lock_unless_locked(&self) -> &'static str {
        "FOR UPDATE SKIP LOCKED"
    }

    fn delete_limited(&self, table: &str, key: &str, rows: &Sql<'_>) -> Sql<'static> {
        delete_through_subquery(table, key, rows)
    }

    fn newest_of_job<'a>(&self, job: &'a str, id: &str) -> Sql<'a> {
        sql!(
            format!("JOB_NAME BETWEEN ? AND ? ORDER BY JOB_NAME DESC, {id} DESC"),
            job,
            job
        )
    }

    fn integer_division(&self) -> &'static str {
        "/"
    }

    fn time_value(&self, time: NaiveDateTime) -> Value<'static> {
        Value::WallClock(time.and_utc().timestamp_micros())
    }
}

row_struct! {
    /// What the catalogue says about one need.
    struct PrivilegeRow {
        is_read_only: bool,
        is_missing: bool,
        is_granted: bool,
        hides_rows: bool,
    }
}

/// Returns a query that has a [`PrivilegeRow`] for each of `needs`, in their order.
fn privilege_query(needs: &[Need]) -> String {
    let values: Vec<_> = (needs.iter().enumerate())
        .map(|(place, need)| {
            format!(
                "({place}, to_regclass('{}')::oid, '{}')",
                need.object, need.privilege
            )
        })
        .collect();
    // Row security is harmless only under a policy that lets this user do everything with every
    // row.
    let policies = "SELECT FROM pg_policy WHERE polrelid = object AND EXISTS \
        (SELECT FROM unnest(polroles) AS r WHERE CASE r WHEN 0 THEN true ELSE pg_has_role(r, 'USAGE') END)";
    format!(
        "SELECT current_setting('transaction_read_only') = 'on' AS is_read_only, \
           object IS NULL AS is_missing, \
           CASE privilege WHEN 'USAGE' THEN has_sequence_privilege(object, 'USAGE, UPDATE') \
             ELSE has_table_privilege(object, privilege) END AS is_granted, \
           CASE WHEN row_security_active(object) THEN EXISTS ({policies} AND NOT polpermissive) \
             OR NOT EXISTS ({policies} AND polcmd = '*' AND pg_get_expr(polqual, polrelid) = 'true' \
               AND COALESCE(pg_get_expr(polwithcheck, polrelid), 'true') = 'true') END AS hides_rows \
         FROM (VALUES {}) AS needs (place, object, privilege) ORDER BY place",
        values.join(", ")
    )
}
