//! One thread that does the same work for many members at once, so that the number of threads and
//! statements does not grow with the number of jobs.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::Result;

/// Something that is served together with the others of its type.
pub(crate) trait RosterMember: Send + Sync + Sized + 'static {
    const THREAD_NAME: &'static str;

    /// Returns how long the thread waits before its first round.
    fn interval(&self) -> Duration;

    /// Does the work for `members`, of which there is at least one. Returns how long to pause.
    fn serve_all(members: &[Arc<Self>]) -> Duration;
}

/// The members of one type. The list is empty if and only if no thread serves it.
type Roster<T> = Mutex<Vec<Weak<T>>>;

/// A roster for each type of member. A member leaves when it is dropped, and a roster's thread runs
/// only while it has members.
#[derive(Default)]
pub(crate) struct Rosters(Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>);

impl Rosters {
    pub fn enrol<T: RosterMember>(&self, member: &Arc<T>) -> Result<()> {
        let roster = (self.0.lock().entry(TypeId::of::<T>()))
            .or_insert_with(|| Arc::new(Roster::<T>::default()))
            .clone();
        let roster: Arc<Roster<T>> = roster.downcast().expect("it is filed under its type");
        let mut members = roster.lock();
        if members.is_empty() {
            let (roster, interval) = (roster.clone(), member.interval());
            thread::Builder::new()
                .name(T::THREAD_NAME.to_owned())
                .spawn(move || keep_making_rounds(&roster, interval))?;
        }
        members.push(Arc::downgrade(member));
        Ok(())
    }
}

fn keep_making_rounds<T: RosterMember>(roster: &Roster<T>, interval: Duration) {
    let mut pause = interval;
    loop {
        thread::sleep(pause);
        let mut members = roster.lock();
        let present: Vec<_> = members.iter().filter_map(Weak::upgrade).collect();
        *members = present.iter().map(Arc::downgrade).collect();
        drop(members);
        if present.is_empty() {
            return;
        }
        // A panic ends only its round, since every member depends on the next one.
        pause = catch_unwind(AssertUnwindSafe(|| T::serve_all(&present))).unwrap_or(interval);
    }
}
