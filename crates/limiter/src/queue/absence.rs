//! A worker that is stopped or stuck must not keep slots free for its waiters.
//!
//! Each worker marks the time on its own entries that are called. Another that finds a mark too old
//! takes all that worker's waiters out of their lines, so that they cost one delay and not one each.

use super::memory::{OrderedWord, Queue, QueueEntry, Register};
use super::{Locked, WaiterState};
use crate::lock::Process;
use std::collections::BTreeSet;

/// How often each worker is to run [`Queue::call_the_roll`].
pub const ROLL_CALL_MILLISECONDS: u64 = 100;
/// A worker that is only slow loses no more than a few turns by this.
const PATIENCE: i64 = 500;

fn called_worker(entry: QueueEntry<'_>) -> Option<u32> {
    let (worker, state) = entry.owned()?;
    (state == WaiterState::Called).then_some(worker)
}

impl<'m> Queue<'m> {
    /// Gives the workers to wake.
    pub fn call_the_roll(&self, now: u64, process: Process) -> Vec<u32> {
        if self.word(Register::Called).get() == 0 {
            return Vec::new();
        }
        // Without the lock, because there may be many entries.
        let is_called = |entry: &QueueEntry<'_>| called_worker(*entry).is_some();
        let called: Vec<_> = self.entries().filter(is_called).collect();
        let check = |locked: &mut Locked<'_, 'm>| {
            let mut absent = BTreeSet::new();
            for entry in called {
                match (called_worker(entry), entry.since_mark(now)) {
                    (None, _) => {}
                    (Some(worker), Some(age)) if worker != process.id => {
                        absent.extend((age > PATIENCE).then_some(worker));
                    }
                    _ => entry.mark(now),
                }
            }
            if !absent.is_empty() {
                locked.pass_over(&absent);
            }
        };
        self.with(process, check).1
    }
}

impl Locked<'_, '_> {
    fn pass_over(&mut self, workers: &BTreeSet<u32>) {
        for entry in self.queue.entries() {
            if let Some((worker, WaiterState::Waiting | WaiterState::Called)) = entry.owned()
                && workers.contains(&worker)
            {
                self.change(entry, WaiterState::Absent);
            }
        }
    }
}
