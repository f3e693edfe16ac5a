//! The requests that wait for a concurrency zone's slots, in shared memory.
//!
//! A queue hands out turns, not slots. A waiter that is called still goes through
//! [`decide`](crate::decide), so the table alone keeps the limit, and nothing that goes wrong here
//! can pass it.
//!
//! The entries are the truth, and each changes its state with one write. All else is an index,
//! which the next holder of the lock builds again if a worker was killed while it held that.

mod absence;
mod dry_run;
mod flows;
mod memory;
pub mod order;
#[cfg(all(test, feature = "loom"))]
mod races;
#[cfg(all(test, not(feature = "loom")))]
mod tests;
mod tree;
mod waits;

pub use absence::ROLL_CALL_MILLISECONDS;
pub use dry_run::{DryRunQueue, Run};
pub use memory::Queue;
pub use waits::{BOUNDS, Ending, QueueReport, Waits};

use crate::lock::{self, Guard, Process};
use WaiterState::*;
use memory::{OrderedWord, QueueEntry, Register};
use std::collections::BTreeSet;
use std::num::NonZero;

/// Names an entry until its request leaves.
pub type EntryId = NonZero<u32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaiterState {
    Waiting = 1,
    /// A slot is kept free for it.
    Called,
    /// It has a slot, which counts against its identity.
    Holding,
    /// The queue was full, and it must go.
    Displaced,
    /// Its worker has not answered a call. It waits again, in its old place, once that runs.
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiter {
    /// The id whose slots it waits for.
    pub key: u64,
    /// `None` for the zone's, which a reload may change while it waits.
    pub limit: Option<NonZero<u64>>,
    /// The id of `fair=`.
    pub identity: u64,
    pub weight: u64,
    /// From [`Locked::ticket`], of this queue or another.
    pub ticket: u64,
}

/// A queue while its lock is held.
pub struct Locked<'q, 'm> {
    queue: &'q Queue<'m>,
    worker: u32,
    /// The workers that have new [`Locked::take_news`].
    to_wake: Vec<u32>,
    _guard: Guard<'m>,
}

impl<'m> Queue<'m> {
    /// Gives the result of `work`, and the workers to wake.
    pub fn with<R>(
        &self,
        process: Process,
        work: impl FnOnce(&mut Locked<'_, 'm>) -> R,
    ) -> (R, Vec<u32>) {
        let _guard = lock::lock(self.word(Register::Lock), process);
        let mut locked = Locked {
            queue: self,
            worker: process.id,
            to_wake: Vec::new(),
            _guard,
        };
        match self.word(Register::IsChanging).get() {
            0 => self.word(Register::IsChanging).set(1),
            _ => locked.rebuild(),
        }
        let result = work(&mut locked);
        self.word(Register::IsActive)
            .set(self.depth() | self.word(Register::Called).get());
        self.word(Register::IsChanging).set(0);
        (result, locked.to_wake)
    }

    /// Whether nobody waits or is called. One who has just freed a slot and finds this leaves no
    /// waiter behind, provided that a newcomer reads the table under its lock after joining.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.word(Register::IsActive).get() == 0
    }

    pub fn depth(&self) -> u64 {
        self.word(Register::Waiting).get()
    }

    /// The zone's limit under the newest configuration.
    pub fn limit(&self) -> u64 {
        self.word(Register::Limit).get()
    }

    pub fn set_limit(&self, limit: u64) {
        self.word(Register::Limit).set(limit);
    }

    /// Whether no worker has swept for so long. It then falls to this one.
    pub fn take_sweep(&self, now: u64, interval: u64) -> bool {
        let swept_at = self.word(Register::SweptAt);
        let is_due = swept_at.get().abs_diff(now) >= interval;
        if is_due {
            swept_at.set(now);
        }
        is_due
    }

    /// Drops the entries of workers that have died. `is_starting` says that any with this one's id
    /// are such.
    pub fn drop_the_dead(&self, process: Process, is_starting: bool) -> Vec<u32> {
        if is_starting {
            lock::release_if_abandoned(self.word(Register::Lock), process);
        }
        let owners = || {
            self.entries()
                .filter_map(|entry| Some((entry, entry.owned()?.0)))
        };
        let mut dead: BTreeSet<_> = owners().map(|(_, owner)| owner).collect();
        dead.retain(|&owner| is_starting && owner == process.id || process.has_outlived(owner));
        if dead.is_empty() && self.word(Register::IsChanging).get() == 0 {
            return Vec::new();
        }
        let drop_them = |locked: &mut Locked<'_, 'm>| {
            for (entry, _) in owners().filter(|(_, owner)| dead.contains(owner)) {
                locked.remove(entry);
            }
        };
        self.with(process, drop_them).1
    }
}

impl<'m> Locked<'_, 'm> {
    /// Later than any before it. It follows the clock, so that it keeps its meaning in another
    /// queue.
    pub fn ticket(&mut self, now: u64) -> u64 {
        let latest = self.queue.word(Register::Ticket);
        latest.set((latest.get() + 1).max(now << 20));
        latest.get()
    }

    /// Whether anybody waits for this key's slots, or is called to one.
    pub fn has_line(&self, key: u64) -> bool {
        self.next_line(key) == Some(key) || self.queue.called(key) > 0
    }

    /// How many wait under the zone's limit without `fair=`, or are called.
    pub fn line_length(&self, key: u64) -> u64 {
        let flow = self.queue.find((key, 0, 0));
        flow.map_or(0, |flow| flow.waiting().get() + flow.held().get())
    }

    /// The lowest key from this one on that anybody waits for.
    pub fn next_line(&self, key: u64) -> Option<u64> {
        self.queue.first_in_order(key, 0).map(|flow| flow.name().0)
    }

    /// Of those who wait for this key's slots.
    pub fn highest_limit(&self, key: u64) -> Option<u64> {
        let flows = self.queue.first_of_each_limit(key);
        flows.map(|flow| self.queue.limit_of(flow)).max()
    }

    /// `None` if the memory is full.
    pub fn join(&mut self, waiter: Waiter) -> Option<EntryId> {
        self.queue.word(Register::IsActive).set(1);
        self.add(waiter, Waiting)
    }

    /// Notes that a request has taken a slot, unless that would leave no room for so many waiters.
    pub fn hold(&mut self, waiter: Waiter, max_queue: u64) -> Option<EntryId> {
        if self.queue.word(Register::Holding).get() + max_queue >= self.queue.capacity() {
            return None;
        }
        self.add(waiter, Holding)
    }

    pub fn state(&self, place: EntryId) -> WaiterState {
        self.own(place).map_or(Displaced, |(_, state)| state)
    }

    /// Calls a waiter to each of the key's slots that is neither in flight nor kept for another.
    pub fn call(&mut self, key: u64, in_flight: u64) {
        while let Some(entry) = self.queue.next(key, in_flight + self.queue.called(key))
            && self.queue.has_spare_flow()
        {
            self.change(entry, Called);
        }
    }

    /// For one that was called and found no slot. It goes before its equals.
    pub fn put_back(&mut self, place: EntryId) {
        if let Some((entry, Called)) = self.own(place) {
            self.change(entry, Waiting);
        }
    }

    /// If a `newcomer` waits past `max_queue`, displaces the newest request of the identity with
    /// most waiting.
    pub fn trim(&mut self, newcomer: EntryId, max_queue: u64) {
        if let Some((newcomer, Waiting)) = self.own(newcomer)
            && self.queue.depth() > max_queue
            && let Some(entry) = self.queue.newest_of_longest(newcomer)
        {
            self.change(entry, Displaced);
        }
    }

    pub fn leave(&mut self, place: EntryId) {
        if let Some((entry, _)) = self.own(place) {
            self.remove(entry);
        }
    }

    /// This worker's waiters that were called, displaced or found absent since it last asked, oldest
    /// first.
    pub fn take_news(&mut self) -> Vec<EntryId> {
        let news = self.queue.news();
        let next = || {
            let entry = self.queue.entry(news.first_from((self.worker, 0))?)?;
            if entry.owned()?.0 != self.worker {
                return None;
            }
            news.remove(entry.place);
            if let Some((_, Absent)) = entry.owned() {
                entry.set_state(Waiting);
                self.queue.link(entry);
            }
            Some(entry.place)
        };
        std::iter::from_fn(next).collect()
    }

    fn own(&self, place: EntryId) -> Option<(QueueEntry<'m>, WaiterState)> {
        let entry = self.queue.entry(place)?;
        entry
            .owned()
            .filter(|&(owner, _)| owner == self.worker)
            .map(|(_, state)| (entry, state))
    }

    fn add(&mut self, waiter: Waiter, state: WaiterState) -> Option<EntryId> {
        if !self.queue.has_spare_flow() {
            return None;
        }
        let entry = self.queue.new_entry()?;
        entry.fill(waiter, self.worker, state);
        self.link(entry);
        Some(entry.place)
    }

    fn remove(&mut self, entry: QueueEntry<'m>) {
        self.queue.unlink(entry);
        self.queue.free_entry(entry);
    }

    fn change(&mut self, entry: QueueEntry<'m>, state: WaiterState) {
        self.queue.relink(entry, state);
        self.tell_owner(entry);
    }

    fn link(&mut self, entry: QueueEntry<'m>) {
        self.queue.link(entry);
        self.tell_owner(entry);
    }

    fn tell_owner(&mut self, entry: QueueEntry<'m>) {
        if let Some((owner, state)) = entry.owned()
            && !matches!(state, Waiting | Holding)
        {
            self.queue.news().insert(entry.place);
            if !self.to_wake.contains(&owner) {
                self.to_wake.push(owner);
            }
        }
    }

    fn rebuild(&mut self) {
        self.queue.clear_indexes();
        let (mut taken, free): (Vec<_>, Vec<_>) = self
            .queue
            .entries()
            .partition(|entry| entry.owned().is_some());
        for entry in free {
            self.queue.free_entry(entry);
        }
        taken.sort_by_key(|entry| entry.waiter().ticket);
        for entry in taken {
            self.link(entry);
        }
    }
}
