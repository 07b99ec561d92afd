//! What the error numbers of MySQL and MariaDB mean.

use diesel::QueryResult;
use diesel::result::DatabaseErrorInformation;
use diesel_async::{AsyncConnectionCore, AsyncMysqlConnection, SimpleAsyncConnection};
use mysql_async::{DriverError, IoError};

use super::values::decode;
use crate::db::errors::{Cause, refused_login};
use crate::db::reactor::visit_rows;
use crate::db::record::Record;
use crate::db::sql::Sql;
use crate::error::{Error, with_causes};
use crate::tls;

/// This expression is true on a replica or a demoted primary. Newer MariaDB has words where the
/// others have 0 and 1.
pub(super) const IS_READ_ONLY: &str = "(CONCAT(@@global.read_only) NOT IN ('0', 'OFF') OR CONCAT(@@global.innodb_read_only) NOT IN ('0', 'OFF'))";

/// The SQLSTATE of most errors, which says nothing about them.
const GENERAL_ERROR: &str = "HY000";

/// Returns a refused login as a failure, and anything that may pass as an outage.
pub(super) fn connection_failure(error: &mysql_async::Error) -> Error {
    /// These errors end by themselves, although they have the SQLSTATE of a refused login.
    const TOO_MANY_CONNECTIONS: [u16; 2] = [1203, 1226];
    /// These lack that SQLSTATE: a host that is not allowed, a missing plugin (two), an expired
    /// password (two), a locked account (one for each server), and a server that demands TLS.
    const REFUSALS: [u16; 8] = [1130, 1251, 1524, 1820, 1862, 3118, 4151, 3159];
    let text = with_causes(error).replace("Input/output error: ", "");
    match error {
        mysql_async::Error::Server(server)
            if REFUSALS.contains(&server.code)
                || refused_login(&server.state) && !TOO_MANY_CONNECTIONS.contains(&server.code) =>
        {
            Error::Failed(server.message.clone())
        }
        mysql_async::Error::Driver(
            DriverError::NoClientSslFlagFromServer
            | DriverError::UnknownAuthPlugin { .. }
            | DriverError::CleartextPluginDisabled
            | DriverError::MysqlOldPasswordDisabled,
        ) => Error::Failed(text),
        _ if is_tls_refusal(error) => Error::Failed(text),
        _ => Error::Unavailable(text),
    }
}

pub(super) fn is_tls_refusal(error: &mysql_async::Error) -> bool {
    matches!(error, mysql_async::Error::Io(IoError::Tls(_))) || tls::is_refusal(error)
}

/// Returns why the last statement on `connection` failed.
pub(super) async fn cause(
    connection: &mut AsyncMysqlConnection,
    details: &dyn DatabaseErrorInformation,
) -> Cause {
    match details.sqlstate().map(|state| state.to_string()).as_deref() {
        // The error is the driver's own. It was no outage if the connection still works.
        None => match connection.batch_execute("DO 0").await {
            Ok(()) => Cause::Other,
            Err(_) => Cause::Outage,
        },
        Some(GENERAL_ERROR) => match Diagnostics::read(connection, details.message()).await {
            Ok(diagnostics) => diagnostics.cause(),
            // A server that merely lacks GET DIAGNOSTICS still answers.
            Err(_) if connection.batch_execute("DO 0").await.is_ok() => Cause::Other,
            Err(_) => Cause::Outage,
        },
        Some(state) => Cause::of_sqlstate(state),
    }
}

/// What the server remembers of the last error. diesel drops the error's number, so it is asked for
/// again.
#[derive(Default)]
struct Diagnostics {
    number: i64,
    is_mariadb: bool,
    is_read_only: bool,
}

impl Diagnostics {
    /// The error is one of a list of conditions, with warnings before it and notes after it.
    /// Any other statement clears the list, so its first few and its last are copied at once.
    async fn read(connection: &mut AsyncMysqlConnection, message: &str) -> QueryResult<Self> {
        const CONDITIONS: [&str; 9] = ["@pitcher_count", "1", "2", "3", "4", "5", "6", "7", "8"];
        let mut copy = "GET DIAGNOSTICS @pitcher_count = NUMBER".to_owned();
        let mut query = format!("SELECT VERSION() LIKE '%MariaDB%', {IS_READ_ONLY}");
        for (slot, condition) in CONDITIONS.iter().enumerate() {
            let (number, text) = (
                format!("@pitcher_number{slot}"),
                format!("@pitcher_text{slot}"),
            );
            copy += &format!(
                "; GET DIAGNOSTICS CONDITION {condition} {number} = MYSQL_ERRNO, {text} = MESSAGE_TEXT"
            );
            query += &format!(
                ", CAST({number} AS SIGNED), IF({condition} <= @pitcher_count, {text}, NULL)"
            );
        }
        connection.batch_execute(&copy).await?;
        let mut diagnostics = Self::default();
        let mut visit = |row: &Record| {
            let int = |column| row.int(column).unwrap_or_default();
            let mut number_columns = (2..row.width()).step_by(2);
            let column = number_columns
                .find(|column| row.text(column + 1) == message)
                .unwrap_or(2);
            diagnostics = Self {
                number: int(column),
                is_mariadb: int(0) == 1,
                is_read_only: int(1) == 1,
            };
        };
        visit_rows(
            connection.load(&Sql::raw(query)),
            decode,
            &mut Record::default(),
            &mut visit,
        )
        .await?;
        Ok(diagnostics)
    }

    /// The two servers give different meanings to the numbers above 4000.
    fn cause(&self) -> Cause {
        match self.number {
            // The disk, the memory, a table or the lock table is full, or a write to the disk
            // failed.
            1021 | 1026 | 1030 | 1041 | 1114 | 1135 | 1206 | 1637 => Cause::Outage,
            // A lock was not granted in time.
            1205 | 3058 | 3572 => Cause::Locked,
            // A table changed under the statement.
            1412 | 1615 => Cause::Outage,
            // The server is read-only, offline, or cut off from its replication group.
            1836 | 3032 | 3100 => Cause::Outage,
            // One of the server's options forbids the statement, and only `read_only` is expected
            // to pass.
            1290 if self.is_read_only => Cause::Outage,
            // A text does not fit a character set or a collation, or a value does not fit its
            // column.
            1267 | 1270 | 1271 | 1300 | 1366 | 1411 | 1977 | 3854 | 3988 => Cause::BadValue,
            // A text is not JSON. MySQL says that with a SQLSTATE.
            4035..=4040 if self.is_mariadb => Cause::BadValue,
            _ => Cause::Other,
        }
    }
}
