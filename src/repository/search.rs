//! Finding results.

use uuid::Uuid;

use super::Repository;
use super::result::{first_id_at, read_id};
use crate::db::{Dialect, Sql};
use crate::error::Result;

#[derive(Debug, Default)]
pub(crate) struct ResultFilter<'a> {
    pub id: Option<Uuid>,
    pub key: Option<&'a str>,
    pub status: Option<&'a str>,
    /// A LIKE pattern.
    pub payload: Option<String>,
    pub read_since_ms: u64,
}

#[derive(Debug)]
pub(crate) struct StoredResult {
    pub id: Uuid,
    pub key: String,
    pub status: String,
    pub response: String,
    pub receipt: String,
    pub payload: String,
}

impl Repository {
    /// Up to `limit` results with an id below `before`, the newest first.
    pub(crate) fn results(
        &self,
        job: &str,
        filter: &ResultFilter<'_>,
        before: Uuid,
        limit: usize,
    ) -> Result<Vec<StoredResult>> {
        let id = if self.db.dialect() == Dialect::Postgres { "message_id::text AS id" } else { "message_id" };
        let mut query = Sql::raw(format!(
            "SELECT {id}, source_key, status, response, COALESCE(receipt, ''), payload FROM pitcher_result"
        ));
        query.push(" WHERE job_name = ").bind(job).push(" AND message_id < ").bind(before);
        match filter.id {
            Some(id) => query.push(" AND message_id = ").bind(id),
            None => query.push(" AND message_id >= ").bind(first_id_at(filter.read_since_ms)),
        };
        for (test, value) in [
            ("source_key = ", filter.key),
            ("status = ", filter.status),
            ("payload LIKE ", filter.payload.as_deref()),
        ] {
            value.inspect(|value| _ = query.push(" AND ").push(test).bind(*value));
        }
        query.push(" ORDER BY message_id DESC LIMIT ").bind(limit);
        let query = query.replanned();
        self.db.run(|connection| {
            connection.all(&query, |row| {
                let id = read_id(row, 0)?;
                let [key, status, response, receipt, payload] =
                    [1, 2, 3, 4, 5].map(|column| row.text(column));
                Ok(StoredResult { id, key, status, response, receipt, payload })
            })
        })
    }
}
