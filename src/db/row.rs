//! A result row in terms that are the same for every database.

use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::pin::pin;

use diesel::QueryResult;
use futures_util::{Stream, StreamExt};

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cell<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Real(f64),
    /// Text, blobs, and what a driver gives as text: times in ISO 8601, and numbers beyond `i64`.
    /// Only the catalogue can tell which, and text is not always valid UTF-8.
    Text(&'a [u8]),
    /// A value that the database itself calls binary.
    Blob(&'a [u8]),
}

enum Slot {
    Fixed(Cell<'static>),
    Text(Range<usize>),
    Blob(Range<usize>),
}

/// The cells of one row. Its buffers serve every row of a result.
#[derive(Default)]
pub(crate) struct Record {
    slots: Vec<Slot>,
    bytes: Vec<u8>,
    /// The columns' names, where the caller asked for them.
    pub(super) names: Option<Vec<String>>,
}

impl Record {
    pub(super) fn clear(&mut self) {
        self.slots.clear();
        self.bytes.clear();
    }

    pub(super) fn push(&mut self, cell: Cell<'_>) {
        let mut copy = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        self.slots.push(match cell {
            Cell::Null => Slot::Fixed(Cell::Null),
            Cell::Bool(flag) => Slot::Fixed(Cell::Bool(flag)),
            Cell::Int(number) => Slot::Fixed(Cell::Int(number)),
            Cell::Real(number) => Slot::Fixed(Cell::Real(number)),
            Cell::Text(bytes) => Slot::Text(copy(bytes)),
            Cell::Blob(bytes) => Slot::Blob(copy(bytes)),
        });
    }

    pub(super) fn push_text(&mut self, text: fmt::Arguments<'_>) {
        let start = self.bytes.len();
        self.bytes.write_fmt(text).expect("writing to memory");
        self.slots.push(Slot::Text(start..self.bytes.len()));
    }

    /// Widens through its decimal digits, so that 0.1 does not become 0.10000000149.
    pub(super) fn push_single(&mut self, number: f32) {
        self.push(Cell::Real(
            number.to_string().parse().unwrap_or(number.into()),
        ));
    }

    pub(super) fn note_name(&mut self, name: Option<&str>) {
        if let Some(names) = &mut self.names {
            names.push(name.unwrap_or_default().to_owned());
        }
    }

    pub fn width(&self) -> usize {
        self.slots.len()
    }

    pub fn cell(&self, column: usize) -> Cell<'_> {
        match &self.slots[column] {
            Slot::Fixed(cell) => *cell,
            Slot::Text(range) => Cell::Text(&self.bytes[range.clone()]),
            Slot::Blob(range) => Cell::Blob(&self.bytes[range.clone()]),
        }
    }

    pub fn optional_int(&self, column: usize) -> Result<Option<i64>> {
        let number = match self.cell(column) {
            Cell::Null => return Ok(None),
            Cell::Bool(flag) => Some(flag.into()),
            Cell::Int(number) => Some(number),
            // MySQL gives a sum as a decimal.
            _ => self.text(column).parse().ok(),
        };
        number
            .map(Some)
            .ok_or_else(|| Error::Failed(format!("column {column} is not an integer")))
    }

    /// NULL reads as zero.
    pub fn int(&self, column: usize) -> Result<i64> {
        Ok(self.optional_int(column)?.unwrap_or_default())
    }

    /// NULL reads as empty.
    pub fn bytes(&self, column: usize) -> &[u8] {
        match self.cell(column) {
            Cell::Text(bytes) | Cell::Blob(bytes) => bytes,
            _ => &[],
        }
    }

    /// NULL reads as empty.
    pub fn text(&self, column: usize) -> String {
        String::from_utf8_lossy(self.bytes(column)).into_owned()
    }
}

/// Decodes each row of a server's result into `record` as it arrives, and visits it.
pub(super) async fn visit_rows<R>(
    rows: impl Future<Output = QueryResult<impl Stream<Item = QueryResult<R>>>>,
    decode: impl Fn(&R, &mut Record),
    record: &mut Record,
    visit: &mut dyn FnMut(&Record),
) -> QueryResult<()> {
    let mut rows = pin!(rows.await?);
    while let Some(row) = rows.next().await {
        record.clear();
        decode(&row?, record);
        visit(record);
    }
    Ok(())
}
