//! Other jobs of the config that read the same table.
//!
//! A row goes to the first job that it waits for, so a later job leaves out the rows of an earlier one.
//! Jobs that mark different columns share their rows instead.

use std::os::unix::fs::MetadataExt;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::expansion::Expansion;
use super::mark::Mark;
use super::schema::{TableSchema, locate};
use super::{Table, enclosed};
use crate::config::{Neighbour, Relation, SourceSettings};
use crate::db::{Connection, DatabaseUrl, Role, Sql};
use crate::error::{Error, Result};

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Neighbours {
    earlier: Vec<EarlierJob>,
    /// The columns that the jobs which share this job's rows mark.
    pub marked_columns: Vec<String>,
    /// Whether an earlier job shares exactly this job's rows, and so holds the claim on them.
    pub has_earlier_twin: bool,
    /// The jobs whose database was away or whose settings are wrong, with when that was last so.
    undecided: Vec<Neighbour>,
    asked_at: Option<Instant>,
    /// The thread that asks their databases again, so that one which is silent does not hold this job up.
    asking: Option<JoinHandle<Vec<Whereabouts>>>,
}

/// Which table a neighbour reads.
enum Whereabouts {
    /// Its settings are spelt as this job's are.
    Here,
    /// It has this [`identity`].
    Table(String),
    Unknown,
}

fn whereabouts(own: &SourceSettings, neighbours: &[Neighbour]) -> Vec<Whereabouts> {
    let ask = |Neighbour { source: other, .. }: &Neighbour| {
        if own.url == other.url && own.table == other.table {
            return Whereabouts::Here;
        }
        let found = Connection::open(&other.url, Role::Source(None))
            .and_then(|mut connection| identity(&mut connection, &other.url, &other.table));
        found
            .ok()
            .flatten()
            .map_or(Whereabouts::Unknown, Whereabouts::Table)
    };
    neighbours.iter().map(ask).collect()
}

#[derive(Clone)]
struct EarlierJob {
    name: String,
    /// The condition for the rows that wait for it, now or at their `send_at`.
    waiting: Sql<'static>,
    /// The same, with the rows that it has marked unless this job asks for those.
    owned: Sql<'static>,
    /// Whether the two `where`s alone show that the jobs overlap.
    surely_overlaps: bool,
}

impl Neighbours {
    /// Appends the conditions that leave out the rows of earlier jobs.
    pub fn leave_out(&self, condition: &mut Sql<'static>) {
        for job in &self.earlier {
            condition
                .push(" AND (")
                .append(&job.owned)
                .push(") IS NOT TRUE");
        }
    }
}

impl Table {
    /// Finds out which of the jobs that name a table like this one do read this one.
    pub(super) fn meet_neighbours(&self) -> Result<()> {
        self.neighbours.write().undecided = self.settings.neighbours.clone();
        self.meet_all(whereabouts(&self.settings, &self.settings.neighbours))
    }

    /// A job that cannot start sends nothing and must not stop this one, but it may start later.
    pub(super) fn meet_undecided_neighbours(&self) -> Result<()> {
        let mut known = self.neighbours.write();
        if let Some(asking) = known.asking.take_if(|asking| asking.is_finished()) {
            drop(known);
            return self.meet_all(asking.join().unwrap_or_default());
        }
        let is_due = known
            .asked_at
            .is_none_or(|at| at.elapsed() > ASK_AGAIN_AFTER);
        if is_due && !known.undecided.is_empty() && known.asking.is_none() {
            let (own, undecided) = (self.settings.clone(), known.undecided.clone());
            known.asking = Some(thread::spawn(move || whereabouts(&own, &undecided)));
        }
        Ok(())
    }

    /// `found` has an entry for each undecided neighbour.
    fn meet_all(&self, found: Vec<Whereabouts>) -> Result<()> {
        let undecided = self.neighbours.read().undecided.clone();
        for (neighbour, whereabouts) in undecided.iter().zip(found) {
            let own = || {
                self.db.run(|connection| {
                    identity(connection, &self.settings.url, &self.settings.table)
                })
            };
            let is_decided = match whereabouts {
                Whereabouts::Unknown => false,
                Whereabouts::Table(other) if own()?.as_ref() != Some(&other) => true,
                Whereabouts::Here | Whereabouts::Table(_) => self.meet(neighbour)?,
            };
            if is_decided {
                if self.neighbours.read().asked_at.is_some() {
                    log::info!(
                        "{}: it now knows which rows are job `{}`'s",
                        self.job.name,
                        neighbour.job
                    );
                }
                self.neighbours
                    .write()
                    .undecided
                    .retain(|other| other.job != neighbour.job);
            }
        }
        self.neighbours.write().asked_at = Some(Instant::now());
        Ok(())
    }

    /// Takes note of a job on this table. Returns false if its settings are wrong.
    fn meet(&self, neighbour: &Neighbour) -> Result<bool> {
        let is_twin = neighbour.is_earlier && self.settings.asks_for_same_rows(&neighbour.source);
        match neighbour.relation {
            Relation::SharesRows => {
                let marked = neighbour
                    .source
                    .marked_columns()
                    .filter_map(|name| self.shape.find(name));
                let mut known = self.neighbours.write();
                known
                    .marked_columns
                    .extend(marked.map(|column| column.name.clone()));
                known.has_earlier_twin |= is_twin;
            }
            Relation::Competes if is_twin => {
                return Err(neighbour.same_rows_error(&self.job.location));
            }
            Relation::Competes => match self.earlier_job(neighbour) {
                Ok(job) => self.neighbours.write().earlier.push(job),
                // The same user fails in the same way, so that job does not start.
                Err(Error::Usage(_)) if neighbour.source.url == self.settings.url => {
                    return Ok(false);
                }
                Err(error) => {
                    let (own, other) = (&self.job.name, &neighbour.job);
                    return Err(error.about(&format!(
                        "job `{own}` cannot tell which rows are job `{other}`'s"
                    )));
                }
            },
        }
        Ok(true)
    }

    fn earlier_job(&self, neighbour: &Neighbour) -> Result<EarlierJob> {
        let (mut settings, location) = (
            (*neighbour.source).clone(),
            neighbour.location.child("source"),
        );
        settings.table.clone_from(&self.settings.table);
        let shape = TableSchema::read(&self.db, &settings, &location)?;
        let expansion = Expansion::open(&self.db, &shape, &settings, &location)?;
        let mark = Mark::new(
            &settings,
            self.job.region,
            &shape,
            &expansion.columns(&shape),
            &location.child("mark"),
        )?;

        let mut terms = vec![
            settings
                .filter
                .as_deref()
                .map_or("1 = 1".to_owned(), enclosed),
        ];
        terms.extend(expansion.condition(&shape));
        let asked_for = Sql::raw(terms.join(" AND "));
        let (mut waiting, mut owned) = (asked_for.clone(), asked_for);
        if let Some(unmarked) = mark.and_then(|mark| mark.unmarked) {
            waiting.push(" AND ").append(&unmarked);
            if self.settings.asks_about_mark_of(&settings) {
                owned = waiting.clone();
            } else if settings.asks_about_mark_of(&settings) {
                // Its mark takes a row out of its own `where`, and this job would then take the row as new.
                owned.push(" OR NOT (").append(&unmarked).push(")");
            }
        }
        self.try_condition(
            &location.child("where"),
            Sql::raw("(").append(&owned).push(")"),
        )?;
        let surely_overlaps = self.settings.surely_overlaps(&settings);
        Ok(EarlierJob {
            name: neighbour.job.clone(),
            waiting,
            owned,
            surely_overlaps,
        })
    }

    /// A warning for each earlier job that takes rows which this job asks for too.
    pub(super) fn overlaps(&self, connection: &mut Connection) -> Result<Vec<String>> {
        let (earlier, mut warnings) = (self.neighbours.read().earlier.clone(), Vec::new());
        for job in earlier {
            if job.surely_overlaps
                || self.any_row(
                    connection,
                    self.asked_for().push(" AND ").append(&job.waiting),
                )?
            {
                warnings.push(format!(
                    "its rows overlap with those of job `{0}`. Only `{0}` sends the rows that wait for both. \
                     Leave them out with `where`",
                    job.name
                ));
            }
        }
        Ok(warnings)
    }
}

/// Text that is the same for one table, by whatever address and name it is reached. `None` if it is missing.
fn identity(connection: &mut Connection, url: &DatabaseUrl, table: &str) -> Result<Option<String>> {
    // Copies of a server have its names and ids, but did not start at the same moment.
    let query = match url {
        DatabaseUrl::Sqlite(file) => {
            let file = fs::metadata(file)?;
            format!("SELECT '{} {}'", file.dev(), file.ino())
        }
        DatabaseUrl::Postgres(_) => {
            "SELECT extract(epoch FROM pg_postmaster_start_time()) || ' ' || current_database()"
                .to_owned()
        }
        // The upper bits of UUID_SHORT are the server's id and the time of its start.
        DatabaseUrl::Mysql(_) => {
            "SELECT CONCAT_WS(' ', @@hostname, @@port, @@datadir, UUID_SHORT() >> 24)".to_owned()
        }
    };
    let database = connection
        .first(&Sql::raw(query), |row| Ok(row.text(0)))?
        .unwrap_or_default();
    Ok(locate(connection, table)?
        .ok()
        .map(|(schema, name)| format!("{database} {schema}.{name}")))
}
