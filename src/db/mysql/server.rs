//! What a connection needs to know about the MySQL or MariaDB server that it has reached.

use diesel_async::{AsyncConnectionCore, AsyncMysqlConnection};
use futures_util::TryStreamExt;

use super::values::decode;
use crate::db::errors::classify_by_sqlstate;
use crate::db::record::Record;
use crate::db::sql::Sql;
use crate::error::{Error, Result};

pub(super) struct ServerFacts {
    /// This differs between servers, and between the starts of one server.
    pub identity: String,
    pub is_mariadb: bool,
    /// Whether its binary log has statements and not rows.
    pub logs_statements: bool,
}

impl ServerFacts {
    pub async fn read(connection: &mut AsyncMysqlConnection) -> Result<Self> {
        // The upper bits of UUID_SHORT are the server's id and the time at which it started.
        let query = Sql::raw(
            "SELECT CONCAT_WS(' ', @@hostname, @@port, UUID_SHORT() >> 24), VERSION() LIKE '%MariaDB%', \
             @@log_bin AND @@binlog_format = 'STATEMENT'",
        );
        let mut record = Record::default();
        let rows = connection
            .load(&query)
            .await
            .map_err(classify_by_sqlstate)?;
        let rows: Vec<_> = rows.try_collect().await.map_err(classify_by_sqlstate)?;
        let Some(row) = rows.first() else {
            return Err(Error::Unavailable(
                "the server answered a SELECT with no row".to_owned(),
            ));
        };
        decode(row, &mut record).map_err(classify_by_sqlstate)?;
        Ok(Self {
            identity: record.text(0),
            is_mariadb: matches!(record.int(1), Ok(1)),
            logs_statements: matches!(record.int(2), Ok(1)),
        })
    }
}
