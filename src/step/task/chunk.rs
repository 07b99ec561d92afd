//! A step that reads, processes and writes items in chunks, and restarts from its last commit.

use super::run::{Step, StepRun};
use crate::error::{Error, Result};
use crate::repository::Context;

/// Where a [`Chunked`] step gets its items.
pub trait ItemReader {
    /// The type of the items that it reads.
    type Item;

    /// Returns the next item, or `None` at the end. An error skips one item, so the reader must
    /// move past that item before it returns the error.
    fn read(&mut self) -> Result<Option<Self::Item>>;

    /// Notes in `context` how far it has read, so that a restart can open it at that position.
    fn save(&self, context: &mut Context);
}

/// A chunk-oriented step.
///
/// Its position is committed after each chunk is written. A crash between the two writes that
/// chunk again, so make the writer safe to repeat.
///
/// ```no_run
#[doc = include_str!("../../../examples/import_payments.rs")]
/// ```
pub struct Chunked<Open, Process, Write> {
    open: Open,
    process: Process,
    write: Write,
    commit_interval: usize,
    skip_limit: usize,
}

impl<Open, Process, Write> Chunked<Open, Process, Write> {
    /// `open` makes the reader from the saved context. `process` may filter an item out with
    /// `None`, and its error skips that item. An error of `write` fails the step.
    pub fn new<Reader: ItemReader, Output>(open: Open, process: Process, write: Write) -> Self
    where
        Open: Fn(&Context) -> Result<Reader>,
        Process: Fn(Reader::Item) -> Result<Option<Output>>,
        Write: Fn(&[Output]) -> Result<()>,
    {
        Self {
            open,
            process,
            write,
            commit_interval: 100,
            skip_limit: 0,
        }
    }

    /// Sets how many items make a chunk. The default is 100.
    pub fn commit_interval(self, items: usize) -> Self {
        Self {
            commit_interval: items.max(1),
            ..self
        }
    }

    /// Sets how many items one execution may skip. The default is none.
    pub fn skip_limit(self, skip_limit: usize) -> Self {
        Self { skip_limit, ..self }
    }
}

impl<Reader: ItemReader, Output, Open, Process, Write> Step for Chunked<Open, Process, Write>
where
    Open: Fn(&Context) -> Result<Reader> + Send + Sync,
    Process: Fn(Reader::Item) -> Result<Option<Output>> + Send + Sync,
    Write: Fn(&[Output]) -> Result<()> + Send + Sync,
{
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        let mut reader = (self.open)(run.context())?;
        loop {
            let mut outputs = Vec::new();
            let mut taken = 0;
            while taken < self.commit_interval {
                let Some(item) = reader.read().transpose() else {
                    break;
                };
                taken += 1;
                let counters = run.counters();
                counters.read += usize::from(item.is_ok());
                match item.and_then(&self.process) {
                    Ok(Some(output)) => outputs.push(output),
                    Ok(None) => counters.filter += 1,
                    // Only `Failed` skips an item. A server that is away is no fault of the item.
                    Err(Error::Failed(_)) if counters.skip < self.skip_limit => counters.skip += 1,
                    Err(error) => return Err(error),
                }
            }
            if taken == 0 {
                return Ok(());
            }
            run.check()?;
            (self.write)(&outputs)?;
            run.counters().write += outputs.len();
            reader.save(run.context());
            run.checkpoint()?;
        }
    }
}
