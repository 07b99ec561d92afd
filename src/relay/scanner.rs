//! Turning a stretch of the source's rows into messages.

use super::parts::Relay;
use crate::error::Result;
use crate::message::{Key, Message, Row};
use crate::source::Scan;

/// A larger message is rejected.
const LARGEST_MESSAGE: usize = 1 << 20;

/// How much a read may take.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReadLimit {
    pub rows: usize,
    pub bytes: usize,
}

/// What a read is after.
#[derive(Clone, Copy)]
pub(crate) struct ReadRequest<'a> {
    pub room: ReadLimit,
    /// Only the urgent rows, only the others, or any.
    pub urgent: Option<bool>,
    pub through: Option<&'a Key>,
    /// The outlets whose messages are passed over, so that their outage fills no queue.
    pub not_for: &'a [usize],
    /// The last rows, and not the first.
    pub from_end: bool,
}

#[derive(Default)]
pub(crate) struct Scanner {
    /// Of the last rows read. It keeps a page of large rows from being mostly thrown away.
    row_size: Option<usize>,
    /// Why some waiting rows could not be queued.
    pub stranded: Option<String>,
    ignores_window: bool,
}

impl Scanner {
    /// Fills `messages` up to the room. Returns where to go on, unless the stretch has ended.
    pub fn scan(
        &mut self,
        relay: &Relay,
        mut after: Option<Key>,
        want: ReadRequest<'_>,
        is_held: &dyn Fn(&Key) -> bool,
        messages: &mut Vec<Message>,
    ) -> Result<Option<Key>> {
        const FIRST_PAGE: usize = 256;
        let ReadRequest {
            room,
            urgent,
            through,
            not_for,
            from_end,
        } = want;
        if room.rows == 0 {
            return Ok(after);
        }
        // Only a look at every row shows that none is stranded any longer.
        let mut is_all_clear =
            after.is_none() && through.is_none() && urgent != Some(true) && !from_end;
        let outside_window = !self.ignores_window && relay.settings.is_outside_window();
        let (mut size, mut passed_over) = (messages.iter().map(Message::size).sum::<usize>(), 0);
        while messages.len() < room.rows && size < room.bytes {
            let (wanted, bytes) = (room.rows - messages.len(), room.bytes - size);
            let fitting = self
                .row_size
                .map_or(FIRST_PAGE, |row_size| bytes / row_size + 1);
            // Doubling gets past a long run of rows that are not for now in few statements.
            let rows = wanted.min(fitting).max(passed_over.min(10_000));
            let scan = Scan {
                after: after.as_ref(),
                through,
                rows,
                bytes,
                urgent,
                outside_window,
                from_end,
                is_held,
            };
            let mut page = relay.source.read(&scan)?;
            is_all_clear &= page.stranded.is_none();
            if page.stranded.is_some() && page.stranded != self.stranded {
                log::error!(
                    "{}: {}",
                    relay.settings.name,
                    page.stranded.as_deref().unwrap_or_default()
                );
                self.stranded = page.stranded;
            }
            let (found, before) = (page.rows.len(), messages.len());
            if let Some(average) = page
                .rows
                .iter()
                .map(|row| row.payload.len())
                .sum::<usize>()
                .checked_div(found)
            {
                self.row_size = Some(average + 1);
            }
            let mut payloads = relay
                .source
                .expand(&mut page.rows, bytes)?
                .map(Vec::into_iter);
            let mut rows_left = page.rows.into_iter();
            while let Some(row) = rows_left.next() {
                let first = messages.len();
                let is_last =
                    rows_left.len() > 0 && payloads.as_ref().is_some_and(|rest| rest.len() <= 1);
                after = Some(row.key.clone());
                add_messages(row, payloads.as_mut().and_then(Iterator::next), messages);
                let goes_nowhere =
                    |message: &Message| not_for.contains(&relay.outlets.entrance(message));
                if !not_for.is_empty() && messages[first..].iter().all(goes_nowhere) {
                    messages.truncate(first);
                }
                size += messages[first..].iter().map(Message::size).sum::<usize>();
                if is_last || rows_left.len() > 0 && messages.len() >= room.rows {
                    page.more_after = after.take();
                    break;
                }
            }
            passed_over += rows.saturating_sub(messages.len() - before);
            after = page.more_after;
            if after.is_none() {
                break;
            }
        }
        if is_all_clear && after.is_none() {
            self.stranded = None;
        }
        Ok(after)
    }
}

/// Pages of the messages that the waiting rows would make. It holds no key, and minds no window.
pub(crate) struct Waiting {
    relay: Relay,
    scanner: Scanner,
    urgent: Option<bool>,
    through: Option<Key>,
    /// Where the next page starts, if there is one.
    next: Option<Option<Key>>,
    rows: usize,
}

impl Waiting {
    pub fn new(relay: Relay, urgent: Option<bool>, through: Option<Key>) -> Self {
        let scanner = Scanner {
            ignores_window: true,
            ..Scanner::default()
        };
        Self {
            relay,
            scanner,
            urgent,
            through,
            next: Some(None),
            rows: 0,
        }
    }

    pub fn messages(relay: Relay) -> impl Iterator<Item = Result<Message>> {
        Self::new(relay, None, None).flat_map(|page| match page {
            Ok(page) => page.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }
}

impl Iterator for Waiting {
    type Item = Result<Vec<Message>>;

    fn next(&mut self) -> Option<Self::Item> {
        // Most callers want only the first few.
        self.rows = (self.rows * 4).clamp(32, 5000);
        let room = ReadLimit {
            rows: self.rows,
            bytes: 4 << 20,
        };
        let (want, mut page) = (
            ReadRequest {
                room,
                urgent: self.urgent,
                through: self.through.as_ref(),
                not_for: &[],
                from_end: false,
            },
            Vec::new(),
        );
        Some(
            self.scanner
                .scan(&self.relay, self.next.take()?, want, &|_| false, &mut page)
                .map(|after| {
                    self.next = after.map(Some);
                    page
                }),
        )
    }
}

/// A row that cannot be sent is one message, so that it ends once.
fn add_messages(mut row: Row, payloads: Option<Vec<Box<str>>>, messages: &mut Vec<Message>) {
    let sizes = payloads.iter().flatten().map(|payload| payload.len());
    let size = sizes.fold(row.payload.len(), usize::max);
    if size > LARGEST_MESSAGE {
        row.defect = Some(format!("the row is {size} bytes, over the limit of 1 MiB").into());
    }
    match payloads.filter(|_| row.defect.is_none()) {
        Some(payloads) => messages.extend(payloads.into_iter().map(|payload| Message {
            own_payload: Some(payload),
            ..Message::new(row.clone())
        })),
        None => messages.push(Message::new(row)),
    }
}
