//! Which open instance to restart next.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::error::Result;
use crate::repository::{Instance, Lease, OpenInstance, Origin, instance};

/// How long a daemon rests an instance that keeps failing.
const REST: Backoff = Backoff {
    first: Duration::from_millis(500),
    most: Duration::from_secs(30),
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RestartPolicy {
    None,
    /// Each once, whether due or not, the oldest first.
    All,
    /// Each that is due, once.
    Due,
    /// Each whenever it is due.
    Always,
}

pub(crate) struct Restarts {
    policy: RestartPolicy,
    /// Later instances may wait for earlier ones, which must then get their turn first.
    ordered: bool,
    /// While the others are halted.
    pub only_urgent: bool,
    waiting: Vec<(Instant, OpenInstance)>,
    /// How often each open instance has failed here in a row, and when it may run again.
    rests: HashMap<i64, (u32, Instant)>,
}

impl Restarts {
    pub fn load(lease: &Lease, policy: RestartPolicy, ordered: bool) -> Result<Self> {
        let mut restarts = Self {
            policy,
            ordered,
            only_urgent: false,
            waiting: Vec::new(),
            rests: HashMap::new(),
        };
        restarts.start_over(lease, |_| false)?;
        Ok(restarts)
    }

    fn reload(&mut self, lease: &Lease, wanted: impl Fn(i64) -> bool) -> Result<()> {
        let mut open = instance::all_open(lease.repository(), lease.job())?;
        // Taking turns keeps one that can never finish from starving the rest.
        if self.policy != RestartPolicy::All {
            open.sort_by_key(|open| open.due_in_ms);
        }
        let now = Instant::now();
        for open in open.into_iter().filter(|open| wanted(open.instance.id)) {
            let delay = if self.policy == RestartPolicy::All {
                0
            } else {
                open.due_in_ms.max(0) as u64
            };
            let rested = self
                .rests
                .get(&open.instance.id)
                .map_or(now, |(_, until)| *until);
            self.waiting
                .push((rested.max(now + Duration::from_millis(delay)), open));
        }
        Ok(())
    }

    /// Notes how an execution ended. One that failed in an outage rests only briefly.
    pub fn ended(
        &mut self,
        lease: &Lease,
        instance_id: i64,
        completed: bool,
        outage: bool,
    ) -> Result<()> {
        let earlier = self
            .rests
            .remove(&instance_id)
            .map_or(0, |(failures, _)| failures);
        if completed || self.policy != RestartPolicy::Always {
            return Ok(());
        }
        let failures = if outage { 1 } else { earlier + 1 };
        self.rests.insert(
            instance_id,
            (failures, Instant::now() + REST.after(failures)),
        );
        self.reload(lease, |id| id == instance_id)
    }

    /// Looks again at which instances are open.
    pub fn start_over(&mut self, lease: &Lease, is_running: impl Fn(i64) -> bool) -> Result<()> {
        self.waiting.clear();
        if self.policy == RestartPolicy::None {
            Ok(())
        } else {
            self.reload(lease, |id| !is_running(id))
        }
    }

    /// Makes all that wait due now, and counts them.
    pub fn hurry(&mut self) -> usize {
        self.waiting
            .iter_mut()
            .for_each(|(due, _)| *due = Instant::now());
        self.waiting.len()
    }

    fn allowed(&self) -> impl Iterator<Item = (usize, &(Instant, OpenInstance))> {
        let waiting = self.waiting.iter().enumerate();
        waiting.filter(|(_, (_, open))| !self.only_urgent || open.instance.origin == Origin::Urgent)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.allowed().map(|(_, (due, _))| *due).min()
    }

    pub fn is_due(&self) -> bool {
        self.next_due().is_some_and(|due| due <= Instant::now())
    }

    /// One that has yet to read the table waits until the others have made room in the queue.
    pub fn take_due(&mut self, others_running: bool) -> Option<Instance> {
        let needs_room = |open: &OpenInstance| !open.has_read;
        let due = self
            .allowed()
            .filter(|(_, (due, _))| *due <= Instant::now());
        if self.ordered {
            let (place, _) = due.min_by_key(|(_, (_, open))| open.instance.id)?;
            return Some(self.waiting.remove(place).1.instance);
        }
        let (place, (_, open)) = due.min_by_key(|(_, (_, open))| needs_room(open))?;
        (!needs_room(open) || !others_running).then(|| self.waiting.remove(place).1.instance)
    }

    /// How many wait because they failed, and not for a sending window.
    pub fn failed(&self) -> usize {
        self.waiting
            .iter()
            .filter(|(_, open)| open.instance.failures > 0 || open.due_in_ms <= 0)
            .count()
    }
}
