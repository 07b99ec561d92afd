//! The other jobs of the config that read the same table.
//!
//! A row goes to the first job that it waits for, so a later job leaves out the rows of an earlier
//! one. Jobs that mark different columns share their rows instead.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::dialect;
use super::fan_out::FanOut;
use super::remove::Mark;
use super::schema::{TableLookup, TableSchema, find_table};
use super::user_sql::enclosed;
use crate::config::{JobSettings, Neighbour, Relation, SourceSettings};
use crate::db::{Borrower, Connection, Database, Sql};
use crate::error::{Error, Result};
use crate::stop::Stop;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// One job's view of the other jobs on its table.
pub(crate) struct Neighbours {
    db: Database,
    schema: Arc<TableSchema>,
    job: JobSettings,
    settings: SourceSettings,
    known: RwLock<KnownNeighbours>,
}

#[derive(Default)]
struct KnownNeighbours {
    earlier: Vec<EarlierJob>,
    /// The columns that are marked by the jobs which share this job's rows.
    marked_columns: Vec<String>,
    /// Whether an earlier job shares exactly this job's rows, and so has the claim on them.
    has_earlier_with_same_rows: bool,
    /// The jobs whose database was away, or whose settings are wrong.
    undecided: Vec<Neighbour>,
    /// When the undecided jobs' databases were last asked.
    asked_at: Option<Instant>,
    /// The thread that asks those databases again, so that a silent one does not delay this job.
    asking: Option<JoinHandle<Vec<NeighbourTable>>>,
}

/// A job that comes before this one in the config, and takes the rows that wait for both.
#[derive(Clone)]
struct EarlierJob {
    name: String,
    /// The condition for the rows that wait for it, at once or at their `send_at`.
    waiting: Sql<'static>,
    /// The condition, in brackets, for the rows that this job must leave to it. These are the
    /// waiting ones, and also those that it has marked, unless this job asks for those.
    owned: Sql<'static>,
    /// Whether the two `where` settings alone show that the jobs overlap.
    surely_overlaps: bool,
}

/// Which table a neighbour reads.
enum NeighbourTable {
    /// Its `url` and `table` are spelt as this job's are.
    Same,
    /// Its table has this [`table_identity`].
    Identified(String),
    /// Its database is away, or has no such table.
    Unknown,
}

impl Neighbours {
    /// Returns a view that knows no other job until [`Self::discover`] is called.
    pub fn new(
        db: &Database,
        schema: &Arc<TableSchema>,
        job: &JobSettings,
        settings: &SourceSettings,
    ) -> Self {
        Self {
            db: db.clone(),
            schema: Arc::clone(schema),
            job: job.clone(),
            settings: settings.clone(),
            known: RwLock::default(),
        }
    }

    /// Finds out which of the jobs that name a table like this one do read this one.
    pub fn discover(&self) -> Result<()> {
        self.known.write().undecided = self.settings.neighbours.clone();
        self.decide(identify_tables(&self.settings, &self.settings.neighbours))
    }

    /// Asks again about the jobs that were left undecided, without waiting for the answer. A job
    /// that cannot start sends nothing and must not stop this one, but it may start later.
    pub fn retry_undecided(&self) -> Result<()> {
        let mut known = self.known.write();
        if let Some(asking) = known.asking.take_if(|asking| asking.is_finished()) {
            drop(known);
            return self.decide(asking.join().unwrap_or_default());
        }
        let is_due = known
            .asked_at
            .is_none_or(|at| at.elapsed() > ASK_AGAIN_AFTER);
        if is_due && !known.undecided.is_empty() && known.asking.is_none() {
            let own = self.settings.clone();
            let undecided = known.undecided.clone();
            known.asking = Some(thread::spawn(move || identify_tables(&own, &undecided)));
        }
        Ok(())
    }

    /// Appends the conditions that leave out the rows of earlier jobs.
    pub fn leave_out_their_rows(&self, condition: &mut Sql<'static>) {
        for job in &self.known.read().earlier {
            let is_not_owned = self.schema.dialect.is_not_true(job.owned.clone());
            condition.push(" AND ").append(&is_not_owned);
        }
    }

    /// Returns the columns that other jobs mark in this job's rows.
    pub fn marked_columns(&self) -> Vec<String> {
        self.known.read().marked_columns.clone()
    }

    /// Returns whether an earlier job shares exactly this job's rows.
    pub fn has_earlier_with_same_rows(&self) -> bool {
        self.known.read().has_earlier_with_same_rows
    }

    /// Returns a warning for each earlier job that takes rows which meet `asked_for`, this job's
    /// own condition.
    pub fn overlap_warnings(
        &self,
        connection: &mut Connection,
        asked_for: &Sql<'static>,
    ) -> Result<Vec<String>> {
        let earlier = self.known.read().earlier.clone();
        let mut warnings = Vec::new();
        for job in earlier {
            let mut waits_for_both = asked_for.clone();
            waits_for_both.push(" AND ").append(&job.waiting);
            if job.surely_overlaps || self.schema.any_row(connection, &waits_for_both)? {
                warnings.push(format!(
                    "its rows overlap with those of job `{0}`. Only `{0}` sends the rows that wait for both. \
                     Leave them out with `where`",
                    job.name
                ));
            }
        }
        Ok(warnings)
    }

    /// Takes note of the undecided jobs whose table is known. `tables` has an entry for each.
    fn decide(&self, tables: Vec<NeighbourTable>) -> Result<()> {
        let undecided = self.known.read().undecided.clone();
        for (neighbour, table) in undecided.iter().zip(tables) {
            let is_decided = match table {
                NeighbourTable::Unknown => false,
                NeighbourTable::Identified(identity) if !self.is_own_table(&identity)? => true,
                NeighbourTable::Same | NeighbourTable::Identified(_) => self.add(neighbour)?,
            };
            if !is_decided {
                continue;
            }
            if self.known.read().asked_at.is_some() {
                log::info!(
                    "{}: it now knows which rows are job `{}`'s",
                    self.job.name,
                    neighbour.job
                );
            }
            self.known
                .write()
                .undecided
                .retain(|other| other.job != neighbour.job);
        }
        self.known.write().asked_at = Some(Instant::now());
        Ok(())
    }

    fn is_own_table(&self, identity: &str) -> Result<bool> {
        let own = self
            .db
            .run(|connection| table_identity(connection, &self.settings))?;
        Ok(own.as_deref() == Some(identity))
    }

    /// Takes note of a job on this table. Returns false if that job's settings are wrong.
    fn add(&self, neighbour: &Neighbour) -> Result<bool> {
        let is_earlier_with_same_rows =
            neighbour.is_earlier && self.settings.asks_for_same_rows(&neighbour.source);
        match neighbour.relation {
            Relation::SharesRows => {
                let mut known = self.known.write();
                for name in neighbour.source.marked_columns() {
                    if let Some(column) = self.schema.find(name) {
                        known.marked_columns.push(column.name.clone());
                    }
                }
                known.has_earlier_with_same_rows |= is_earlier_with_same_rows;
            }
            Relation::Competes if is_earlier_with_same_rows => {
                return Err(neighbour.same_rows_error(&self.job.location));
            }
            Relation::Competes => match self.read_earlier_job(neighbour) {
                Ok(job) => self.known.write().earlier.push(job),
                // That job logs in as the same user, so it fails in the same way and cannot start.
                Err(Error::Usage(_)) if neighbour.source.url == self.settings.url => {
                    return Ok(false);
                }
                Err(error) => {
                    return Err(error.about(&format!(
                        "job `{}` cannot tell which rows are job `{}`'s",
                        self.job.name, neighbour.job
                    )));
                }
            },
        }
        Ok(true)
    }

    /// Builds a neighbour's conditions from its settings, through this job's own connection.
    fn read_earlier_job(&self, neighbour: &Neighbour) -> Result<EarlierJob> {
        let location = neighbour.location.child("source");
        let mut settings = (*neighbour.source).clone();
        settings.table.clone_from(&self.settings.table);
        let schema = TableSchema::read(&self.db, &settings, &location)?;
        let fan_out = FanOut::open(&self.db, &schema, &settings, &location)?;
        let mark = Mark::new(
            &settings,
            self.job.region,
            &schema,
            &fan_out.message_columns(&schema),
            &location.child("mark"),
        )?;

        let mut asked_for = Sql::raw(
            settings
                .filter
                .as_deref()
                .map_or("1 = 1".to_owned(), enclosed),
        );
        if let Some(is_selected) = fan_out.is_selected(&schema) {
            asked_for.push(" AND ").push(&is_selected);
        }
        let mut waiting = asked_for.clone();
        let mut owned = Sql::raw("(");
        owned.append(&asked_for);
        if let Some(unmarked) = mark.and_then(|mark| mark.unmarked) {
            waiting.push(" AND ").append(&unmarked);
            if self.settings.asks_about_mark_of(&settings) {
                owned.push(" AND ").append(&unmarked);
            } else if settings.asks_about_mark_of(&settings) {
                // Its mark takes a row out of its own `where`, and this job would then take the
                // row as new.
                owned.push(" OR NOT (").append(&unmarked).push(")");
            }
        }
        owned.push(")");
        self.schema
            .check_condition(&self.db, &owned, &location.child("where"))?;
        Ok(EarlierJob {
            name: neighbour.job.clone(),
            waiting,
            owned,
            surely_overlaps: self.settings.surely_overlaps(&settings),
        })
    }
}

/// Returns which table each of `neighbours` reads. It connects to their databases, and may block.
fn identify_tables(own: &SourceSettings, neighbours: &[Neighbour]) -> Vec<NeighbourTable> {
    neighbours
        .iter()
        .map(|neighbour| identify_table(own, &neighbour.source))
        .collect()
}

fn identify_table(own: &SourceSettings, other: &SourceSettings) -> NeighbourTable {
    if own.url == other.url && own.table == other.table {
        return NeighbourTable::Same;
    }
    let db = Database::for_user_sql(&other.url, Borrower::new_for_other_work(), &Stop::default());
    match db.run_once(|connection| table_identity(connection, other)) {
        Ok(Some(identity)) => NeighbourTable::Identified(identity),
        Ok(None) | Err(_) => NeighbourTable::Unknown,
    }
}

/// Returns text that is the same for one table, by whatever address and name it is reached, or
/// `None` if the table is missing.
fn table_identity(
    connection: &mut Connection,
    settings: &SourceSettings,
) -> Result<Option<String>> {
    let dialect = dialect::for_url(&settings.url);
    let database = dialect.database_identity(connection)?;
    Ok(match find_table(connection, &*dialect, &settings.table)? {
        TableLookup::Found(table) => Some(format!("{database} {}.{}", table.schema, table.name)),
        TableLookup::Missing { .. } => None,
    })
}
