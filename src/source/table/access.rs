//! What keeps rows from being settled although the grants allow it: a read-only database, and row security.

use std::path::Path;

use nix::unistd::{AccessFlags, access};

use super::Table;
use super::catalogue::POSTGRES_TABLE;
use crate::config::ConfigLocation;
use crate::db::{Connection, DatabaseUrl, Dialect, Sql, sql};
use crate::error::{Error, Result};

/// A policy of PostgreSQL's row security that applies to this user.
struct Policy {
    /// `r`, `w` or `d` for SELECT, UPDATE or DELETE, and `*` for all.
    command: String,
    is_permissive: bool,
    /// Empty for a policy that only checks new values.
    condition: String,
}

/// The condition for the rows that `policies` let a command see. `None` if none lets it see any.
fn visible_to(command: &str, policies: &[Policy]) -> Option<String> {
    let conditions = |is_permissive: bool| -> Vec<String> {
        let applies = |policy: &&Policy| {
            policy.is_permissive == is_permissive
                && [command, "*"].contains(&policy.command.as_str())
                && !policy.condition.is_empty()
        };
        policies
            .iter()
            .filter(applies)
            .map(|policy| format!("({})", policy.condition))
            .collect()
    };
    let (permissive, mut all) = (conditions(true), conditions(false));
    all.push(format!("({})", permissive.join(" OR ")));
    (!permissive.is_empty()).then(|| format!("({})", all.join(" AND ")))
}

/// The file is not opened here, since closing it would drop SQLite's locks on it.
fn can_write_sqlite(file: &Path) -> bool {
    let can_write = |path: &Path| access(path, AccessFlags::W_OK).is_ok();
    // A write needs a journal beside the file, which is either there already or has to be made.
    let has_journal = ["-wal", "-journal"]
        .iter()
        .any(|end| can_write(format!("{}{end}", file.display()).as_ref()));
    can_write(file) && (has_journal || file.parent().is_some_and(can_write))
}

impl Table {
    /// The statement that settles a row.
    fn verb(&self) -> &'static str {
        if self.mark.is_some() {
            "UPDATE"
        } else {
            "DELETE"
        }
    }

    /// Fails if the database takes no writes from this user. That may pass, as after a failover.
    pub(super) fn require_writable(&self, location: &ConfigLocation) -> Result<()> {
        if !self.is_read_only()? {
            return Ok(());
        }
        let fix = match self.shape.dialect {
            Dialect::Sqlite => "Let this user write the file and its folder",
            _ => "Name the primary server, and a user who may write to it",
        };
        let (location, url) = (location.child("url"), &self.settings.url);
        Err(Error::Unavailable(format!(
            "{location}: {url} is read-only, so rows that are sent would stay. {fix}"
        )))
    }

    fn is_read_only(&self) -> Result<bool> {
        match &self.settings.url {
            DatabaseUrl::Sqlite(file) => Ok(!can_write_sqlite(&file.canonicalize()?)),
            DatabaseUrl::Postgres(_) => {
                let query = Sql::raw("SELECT current_setting('transaction_read_only') = 'on'");
                Ok(self.db.run(|connection| connection.number(&query))? == 1)
            }
            DatabaseUrl::Mysql(_) => {
                // A server with `read_only` on is refused when pitcher connects.
                let query = Sql::raw(
                    "SHOW VARIABLES WHERE Value <> 'OFF' AND Variable_name IN \
                     ('innodb_read_only', 'tx_read_only', 'transaction_read_only')",
                );
                Ok(!self
                    .db
                    .run(|connection| connection.all(&query, |_| Ok(())))?
                    .is_empty())
            }
        }
    }

    /// The condition for the rows that row security lets this user settle, if it may hide some that it shows.
    /// Fails if it lets this user read none, or settle none.
    pub(super) fn read_row_security(&self, location: &ConfigLocation) -> Result<Option<String>> {
        if self.shape.dialect != Dialect::Postgres {
            return Ok(None);
        }
        let Some(policies) = self.db.run(|connection| self.policies(connection))? else {
            return Ok(None);
        };
        let require = |command: &str, verb: &str| {
            visible_to(command, &policies).ok_or_else(|| {
                location.child("table").error(format!(
                    "`{}` has row-level security, and no policy lets this user {verb} any row. \
                     Add one, as in CREATE POLICY pitcher ON {} TO the_user USING (true)",
                    self.shape.name, self.shape.quoted
                ))
            })
        };
        let readable = require("r", "SELECT")?;
        let removable = require(if self.mark.is_some() { "w" } else { "d" }, self.verb())?;
        Ok((removable != readable).then_some(removable))
    }

    /// `None` if row security does not apply to this user.
    fn policies(&self, connection: &mut Connection) -> Result<Option<Vec<Policy>>> {
        let (schema, name) = (&self.shape.schema, &self.shape.name);
        if connection.number(&sql!(
            format!("SELECT row_security_active({POSTGRES_TABLE})"),
            schema,
            name
        ))? == 0
        {
            return Ok(None);
        }
        let query = sql!(
            format!(
                "SELECT polcmd::text, polpermissive, pg_get_expr(polqual, polrelid) FROM pg_policy \
                 WHERE polrelid = {POSTGRES_TABLE} AND EXISTS (SELECT 1 FROM unnest(polroles) role \
                 WHERE CASE WHEN role = 0 THEN true ELSE pg_has_role(role, 'USAGE') END) ORDER BY oid"
            ),
            schema,
            name
        );
        let policies = connection.all(&query, |row| {
            Ok(Policy {
                command: row.text(0),
                is_permissive: row.int(1)? == 1,
                condition: row.text(2),
            })
        })?;
        Ok(Some(policies))
    }

    /// Says so if row security would keep a waiting row from being settled. Such a row is not read.
    pub(super) fn hidden_by_policy(&self, connection: &mut Connection) -> Result<Option<String>> {
        let Some(removable) = &self.removable else {
            return Ok(None);
        };
        let is_hidden = self.any_row(
            connection,
            self.waiting()
                .push(&format!(" AND {removable} IS NOT TRUE")),
        )?;
        Ok(is_hidden.then(|| {
            format!(
                "row-level security hides some waiting rows from {}, so they are not sent. \
                 Widen the policy and restart, or leave them out with `where`",
                self.verb()
            )
        }))
    }
}
