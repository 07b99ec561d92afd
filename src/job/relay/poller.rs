//! Goes through the table for one priority, and reads the rows of one cycle at a time.
//!
//! All routes share one cursor while they keep up. A slow route that has enough messages waiting
//! gets a copy of that cursor, and reads on from there at its own pace until the end of the table.
//! So it does not slow the other routes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::backpressure::Capacity;
use super::cycles::{CyclePlan, NewWork};
use super::poll_cost::PollCost;
use crate::db;
use crate::error::Result;
use crate::message::{Key, Priority};
use crate::relay::{PollCursor, ReadLimit, ReadRequest, RelayContext};
use crate::repository::Origin;

pub(super) struct Poller {
    priority: Priority,
    /// With no interval, it goes through the table only once.
    interval: Option<Duration>,
    cursor: PollCursor,
    /// When the shared cursor moves next. It is `None` once a single pass has reached its end.
    due_at: Option<Instant>,
    /// The routes that have a cursor of their own.
    lagging: BTreeMap<usize, PollCursor>,
    /// Whether the last poll used a cursor of `lagging`. Those and the shared cursor take turns, so
    /// that neither starves.
    lagging_went_last: bool,
    cost: PollCost,
}

impl Poller {
    pub fn new(priority: Priority, interval: Option<Duration>) -> Self {
        Self {
            priority,
            interval,
            cursor: PollCursor::default(),
            due_at: Some(Instant::now()),
            lagging: BTreeMap::new(),
            lagging_went_last: false,
            cost: PollCost::default(),
        }
    }

    /// Returns `None` once a single pass is over.
    pub fn due_at(&self, now: Instant) -> Option<Instant> {
        if self.lagging.is_empty() {
            self.due_at
        } else {
            Some(now)
        }
    }

    /// Notes that rows may have arrived.
    pub fn wake(&mut self) {
        self.due_at = Some(self.cost.next_allowed_at(Instant::now()));
    }

    pub fn poll(
        &mut self,
        context: &RelayContext<'_>,
        capacity: &Capacity,
        through: Option<&Key>,
    ) -> Result<NewWork> {
        for route in &capacity.busy_routes {
            self.lagging
                .entry(*route)
                .or_insert_with(|| self.cursor.clone());
        }
        self.lagging
            .retain(|route, _| !capacity.skipped_routes.contains(route));
        let started = Instant::now();
        let waited_before = db::time_waited_for_pools();
        let is_due = self.due_at.is_some_and(|at| at <= started);
        let lagging_route = self
            .lagging
            .keys()
            .copied()
            .find(|route| !capacity.busy_routes.contains(route))
            .filter(|_| !(is_due && self.lagging_went_last));
        self.lagging_went_last = lagging_route.is_some();
        if lagging_route.is_none() && !is_due {
            return Ok(NewWork::Nothing);
        }

        let is_read = |route: &usize| match lagging_route {
            Some(only) => *route == only,
            None => !self.lagging.contains_key(route) && !capacity.skipped_routes.contains(route),
        };
        let (read_routes, skipped_routes): (Vec<_>, Vec<_>) =
            (0..context.relay.router.routes.len()).partition(is_read);
        if read_routes.is_empty() {
            self.end_pass(started);
            return Ok(NewWork::Nothing);
        }
        let limit = ReadLimit::CYCLE.with_rows(capacity.rows_for(&read_routes));
        let request = ReadRequest {
            through,
            skipped_routes: &skipped_routes,
            ..ReadRequest::new(limit, Some(self.priority))
        };
        let cursor = match lagging_route {
            Some(route) => self.lagging.entry(route).or_default(),
            None => &mut self.cursor,
        };
        // A cycle that reads the whole table has the reader for as long as that takes.
        let Some(mut reader) = context.reader.try_lock() else {
            return Ok(NewWork::QueueFull);
        };
        let Some(page) = reader.poll(context.relay, context.lease, cursor, request, started)?
        else {
            return Ok(NewWork::QueueFull);
        };
        context.lease.node().note_stranded(reader.stranded());

        let is_at_end = page.more_after.is_none();
        match lagging_route {
            Some(route) if is_at_end => drop(self.lagging.remove(&route)),
            Some(_) => {}
            None => {
                let waited = db::time_waited_for_pools() - waited_before;
                let took = started.elapsed().saturating_sub(waited);
                self.cost.add(took, page.messages.len() >= limit.rows);
                if is_at_end {
                    self.end_pass(started);
                    if skipped_routes.is_empty() {
                        self.cost.advise_once(context.relay);
                    }
                }
            }
        }
        let origin = match self.priority {
            Priority::Urgent => Origin::Urgent,
            Priority::Normal => Origin::Poll,
        };
        Ok(CyclePlan::of_messages(context, origin, page.messages)?.into())
    }

    fn end_pass(&mut self, last_poll_at: Instant) {
        self.cursor = PollCursor::default();
        self.due_at = self.interval.map(|interval| {
            self.cost.end_pass(interval, Instant::now());
            self.cost.next_allowed_at(last_poll_at + interval)
        });
    }
}
