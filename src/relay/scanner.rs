//! Turns a stretch of the source's rows into messages.

use super::parts::Relay;
use crate::error::Result;
use crate::message::{Key, Message, Priority, Row};
use crate::source::Scan;

/// A larger message is rejected.
const LARGEST_MESSAGE: usize = 1 << 20;
/// The first statement asks for no more rows than this, since their size is not known yet.
const FIRST_PAGE: usize = 256;
/// While rows are being skipped, each statement asks for more of them, up to this many.
const MOST_ROWS_WHILE_SKIPPING: usize = 10_000;

/// How much a read may take.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReadLimit {
    pub rows: usize,
    pub bytes: usize,
}

impl ReadLimit {
    /// The most that one poll takes.
    pub const CYCLE: Self = Self {
        rows: 5000,
        bytes: 4 << 20,
    };

    pub fn with_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }
}

/// Which rows a read is for.
#[derive(Clone, Copy)]
pub(crate) struct ReadRequest<'a> {
    pub limit: ReadLimit,
    /// `None` takes rows of any priority.
    pub priority: Option<Priority>,
    /// The read ends with this key.
    pub through: Option<&'a Key>,
    /// The rows for these routes stay in the table, so that one outage does not fill the queue.
    pub skipped_routes: &'a [usize],
    /// Whether to take the last rows, and not the first.
    pub from_end: bool,
    /// Whether to take rows that may not be sent at this hour, as a search or a cancel does.
    pub ignores_window: bool,
}

impl ReadRequest<'_> {
    pub fn new(limit: ReadLimit, priority: Option<Priority>) -> Self {
        Self {
            limit,
            priority,
            through: None,
            skipped_routes: &[],
            from_end: false,
            ignores_window: false,
        }
    }

    pub fn with_rows(self, rows: usize) -> Self {
        Self {
            limit: self.limit.with_rows(rows),
            ..self
        }
    }
}

pub(crate) struct ReadPage {
    pub messages: Vec<Message>,
    /// The key after which the next page starts, unless the stretch has ended.
    pub more_after: Option<Key>,
}

#[derive(Default)]
pub(super) struct Scanner {
    /// The average size of the last rows read. It keeps a page of large rows from being fetched and
    /// mostly thrown away.
    row_size: Option<usize>,
    /// Why some waiting rows could not be queued.
    pub stranded: Option<String>,
}

impl Scanner {
    /// Reads the rows that follow `after` until the request's limit is reached.
    pub fn scan(
        &mut self,
        relay: &Relay,
        after: Option<Key>,
        request: ReadRequest<'_>,
        is_held: &dyn Fn(&Key) -> bool,
    ) -> Result<ReadPage> {
        let limit = request.limit;
        // Only a look at every row shows that none is stranded any longer.
        let mut saw_no_stranded_row = limit.rows > 0
            && after.is_none()
            && request.through.is_none()
            && request.priority != Some(Priority::Urgent)
            && !request.from_end;
        let outside_window = !request.ignores_window && relay.settings.is_outside_window();
        let mut page = ReadPage {
            messages: Vec::new(),
            more_after: after,
        };
        let mut size = 0;
        let mut skipped = 0;
        while page.messages.len() < limit.rows && size < limit.bytes {
            let before = page.messages.len();
            let bytes = limit.bytes - size;
            let fitting = self.row_size.map_or(FIRST_PAGE, |size| bytes / size + 1);
            let rows = fitting
                .min(limit.rows - before)
                .max(skipped.min(MOST_ROWS_WHILE_SKIPPING));
            let mut found = relay.source.read(&Scan {
                after: page.more_after.as_ref(),
                through: request.through,
                rows,
                bytes,
                urgent: request.priority.map(|wanted| wanted == Priority::Urgent),
                outside_window,
                from_end: request.from_end,
                is_held,
            })?;
            if let Some(reason) = found.stranded {
                saw_no_stranded_row = false;
                self.note_stranded(relay, reason);
            }
            self.note_row_size(&found.rows);
            let payloads = relay.source.expand(&mut found.rows, bytes)?;
            let cut_after = add_rows(relay, found.rows, payloads, request, &mut page.messages);
            let added = &page.messages[before..];
            size += added.iter().map(Message::size).sum::<usize>();
            skipped += rows.saturating_sub(added.len());
            page.more_after = cut_after.or(found.more_after);
            // The scan ends early, so that a long backlog for skipped routes does not keep the
            // master from its other work. The next poll goes on from `more_after`.
            let has_skipped_enough =
                !request.skipped_routes.is_empty() && skipped >= MOST_ROWS_WHILE_SKIPPING;
            if page.more_after.is_none() || has_skipped_enough {
                break;
            }
        }
        if saw_no_stranded_row && page.more_after.is_none() {
            self.stranded = None;
        }
        Ok(page)
    }

    fn note_stranded(&mut self, relay: &Relay, reason: String) {
        if self.stranded.as_ref() != Some(&reason) {
            log::error!("{}: {reason}", relay.settings.name);
            self.stranded = Some(reason);
        }
    }

    fn note_row_size(&mut self, rows: &[Row]) {
        let total: usize = rows.iter().map(|row| row.payload.len()).sum();
        if let Some(average) = total.checked_div(rows.len()) {
            self.row_size = Some(average + 1);
        }
    }
}

/// Adds the messages of `rows`. If it has to leave some rows, it returns the last key that it took.
fn add_rows(
    relay: &Relay,
    rows: Vec<Row>,
    payloads: Option<Vec<Vec<Box<str>>>>,
    request: ReadRequest<'_>,
    messages: &mut Vec<Message>,
) -> Option<Key> {
    let mut payloads = payloads.map(Vec::into_iter);
    let mut rows = rows.into_iter();
    let is_skipped = |message: &Message| {
        let route = relay.router.first_route(message);
        request.skipped_routes.contains(&route)
    };
    while let Some(row) = rows.next() {
        let key = row.key.clone();
        let first = messages.len();
        add_messages(row, payloads.as_mut().and_then(Iterator::next), messages);
        if !request.skipped_routes.is_empty() && messages[first..].iter().all(is_skipped) {
            messages.truncate(first);
        }
        // A source may have expanded only the first few rows.
        let is_last_expanded = payloads.as_ref().is_some_and(|rest| rest.len() == 0);
        if rows.len() > 0 && (is_last_expanded || messages.len() >= request.limit.rows) {
            return Some(key);
        }
    }
    None
}

/// A row that cannot be sent is one message, so that it ends once.
fn add_messages(mut row: Row, payloads: Option<Vec<Box<str>>>, messages: &mut Vec<Message>) {
    let sizes = payloads.iter().flatten().map(|payload| payload.len());
    let size = sizes.fold(row.payload.len(), usize::max);
    if size > LARGEST_MESSAGE {
        row.defect = Some(format!("the row is {size} bytes, over the limit of 1 MiB").into());
    }
    match payloads {
        Some(payloads) if row.defect.is_none() => {
            messages.extend(payloads.into_iter().map(|payload| Message {
                own_payload: Some(payload),
                ..Message::new(row.clone())
            }));
        }
        _ => messages.push(Message::new(row)),
    }
}

/// Returns the messages that the waiting rows would make, at any hour and whether or not they are
/// queued. This is for looking at rows, and holds no key.
pub(crate) fn waiting_messages(relay: &Relay) -> impl Iterator<Item = Result<Message>> {
    let mut scanner = Scanner::default();
    let mut page = Vec::new().into_iter();
    let mut after = None;
    let mut has_more = true;
    // Most callers want only the first few, so the pages start small.
    let mut rows = 8;
    std::iter::from_fn(move || {
        while page.len() == 0 && std::mem::take(&mut has_more) {
            rows = ReadLimit::CYCLE.rows.min(rows * 4);
            let request = ReadRequest {
                ignores_window: true,
                ..ReadRequest::new(ReadLimit::CYCLE.with_rows(rows), None)
            };
            match scanner.scan(relay, after.take(), request, &|_| false) {
                Ok(next) => {
                    page = next.messages.into_iter();
                    after = next.more_after;
                    has_more = after.is_some();
                }
                Err(error) => return Some(Err(error)),
            }
        }
        page.next().map(Ok)
    })
}
