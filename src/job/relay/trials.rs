//! While the brake is engaged, a master reads a few rows now and then to find one that is accepted.

use std::time::{Duration, Instant};

use super::cycles::CyclePlan;
use crate::backoff::Backoff;
use crate::error::Result;
use crate::message::Priority;
use crate::relay::{ReadLimit, ReadRequest, RelayContext};
use crate::repository::Origin;

const BETWEEN_TRIALS: Backoff = Backoff {
    first: Duration::from_millis(500),
    most: Duration::from_millis(2500),
};
/// This is for trials whose one message ends if it fails.
const BETWEEN_COSTLY_TRIALS: Backoff = Backoff {
    first: Duration::from_secs(1),
    most: Duration::from_secs(30),
};

/// The trials since the brake engaged.
#[derive(Default)]
pub(super) struct Trials {
    count: u32,
    next_at: Option<Instant>,
}

impl Trials {
    /// A one-shot command makes one trial, and a daemon one after another.
    pub fn is_due(&self, is_daemon: bool) -> bool {
        self.next_at
            .is_none_or(|at| is_daemon && at <= Instant::now())
    }

    /// Reads the rows of the next trial. The urgent ones and the others each get a cycle.
    pub fn plan(&mut self, context: &RelayContext<'_>) -> Result<Vec<CyclePlan>> {
        let RelayContext { relay, lease, .. } = *context;
        let brake = &context.brake;
        let rows = brake.trial_size(relay.is_ordered());
        let gap = match rows {
            1 => BETWEEN_COSTLY_TRIALS,
            _ => BETWEEN_TRIALS,
        };
        self.count += 1;
        self.next_at = Some(Instant::now() + gap.after(self.count));

        // The routes that the brake leaves alone are polled as usual.
        let mut skipped_routes = Vec::new();
        if relay.can_skip_routes() {
            let routes = 0..relay.router.routes.len();
            skipped_routes.extend(routes.filter(|route| !brake.is_engaged_for(*route)));
        }
        let mut plans = Vec::new();
        let Some(mut reader) = context.reader.try_lock() else {
            return Ok(plans);
        };
        for (priority, origin) in [
            (Priority::Urgent, Origin::Urgent),
            (Priority::Normal, Origin::Poll),
        ] {
            let has_such_rows = priority == Priority::Normal || relay.source.has_urgent();
            if !has_such_rows || !context.control.may_send(priority) {
                continue;
            }
            let request = ReadRequest {
                skipped_routes: &skipped_routes,
                ..ReadRequest::new(ReadLimit::CYCLE.with_rows(rows), Some(priority))
            };
            // With `ordered`, only the first row may go. Urgent rows are few, and need no sweep
            // either.
            let sweeps = priority == Priority::Normal && !relay.is_ordered();
            let after = if sweeps { brake.trial_cursor() } else { None };
            let page = reader.read_trial(relay, lease, after, request)?;
            if sweeps {
                brake.set_trial_cursor(page.more_after.as_ref());
            }
            plans.extend(CyclePlan::of_messages(context, origin, page.messages)?);
        }
        Ok(plans)
    }
}
