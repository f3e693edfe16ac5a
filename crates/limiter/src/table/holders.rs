//! Who holds a concurrency table's slots, so that a dead worker's come back.
//!
//! Beside a key's total, each worker keeps its own share in a second slot of the same group. A
//! share grows before the total and shrinks after it, so a total can only be wrong while a dead
//! worker has a share in it. Then the total is counted again from the shares of the living.

use super::{Slot, Table};
use crate::lock::{Process, lock};
use crate::rule::Kind;

const SHARE: u64 = 1 << 63;
/// That leaves 23 for the worker, and no system has larger process ids.
const COUNT_BITS: u32 = 40;
/// Above any limit, so that only an overdraft is cut short.
const MAX_SHARE: u64 = (1 << COUNT_BITS) - 1;

pub(super) fn is_share(state: u64) -> bool {
    state & SHARE != 0
}

fn holder_of(share: u64) -> u32 {
    ((share & !SHARE) >> COUNT_BITS) as u32
}

fn count_of(share: u64) -> u64 {
    share & MAX_SHARE
}

#[inline]
fn held_in(slot: Slot<'_>, id: u64, worker: u32) -> u64 {
    if slot.id() == share_id(id, worker) {
        count_of(slot.state())
    } else {
        0
    }
}

/// Turns a key's id into that of a worker's share of it, and back. The bits that pick the group
/// stay.
pub(crate) fn share_id(id: u64, worker: u32) -> u64 {
    id ^ u64::from(worker.wrapping_mul(0x9e37_79b1))
}

impl<'m> Table<'m> {
    /// Adds `cost` to a worker's share, which is in `slot` or is to go there. Returns how much of
    /// it the share could hold, which is what the total must gain. Needs the lock.
    #[inline]
    pub(crate) fn grow_share(&self, slot: Slot<'m>, id: u64, worker: u32, cost: u64) -> u64 {
        let held = held_in(slot, id, worker);
        let cost = cost.min(MAX_SHARE - held);
        self.set_share(slot, id, worker, held + cost);
        cost
    }

    /// Takes `cost` off a key's `total` and the worker's share in `slot`. Needs the lock.
    #[inline]
    pub(crate) fn release_share(
        &self,
        slot: Slot<'m>,
        total: Option<Slot<'m>>,
        id: u64,
        worker: u32,
        cost: u64,
    ) {
        let held = held_in(slot, id, worker);
        // The slot may be another's by now, if the share was reclaimed.
        if held == 0 {
            return;
        }
        let cost = cost.min(held);
        if let Some(total) = total {
            self.write(total, id, total.state().saturating_sub(cost));
        }
        self.set_share(slot, id, worker, held - cost);
    }

    #[inline]
    fn set_share(&self, slot: Slot<'m>, id: u64, worker: u32, count: u64) {
        let state = if count == 0 {
            0
        } else {
            SHARE | u64::from(worker) << COUNT_BITS | count
        };
        self.write(slot, share_id(id, worker), state);
    }

    /// Takes the lock, so that whoever frees a slot later sees all that this process wrote before.
    pub fn in_flight(&self, id: u64, process: Process) -> u64 {
        let _guard = lock(self.group(id).lock(), process);
        self.find(id).map_or(0, Slot::state)
    }

    /// Frees so much of what this worker holds of a key's slots.
    pub fn release(&self, id: u64, cost: u64, process: Process) {
        let _guard = lock(self.group(id).lock(), process);
        if let Some(share) = self.find(share_id(id, process.id)) {
            self.release_share(share, self.find(id), id, process.id, cost);
        }
    }

    /// Those that have joined a concurrency table, and are not known to have died.
    pub fn workers(&self) -> impl Iterator<Item = u32> {
        self.dictionary.entries().map(|(_, worker)| worker as u32)
    }

    /// Announces a worker before its first request, and clears what earlier ones left behind.
    pub fn join(&self, process: Process) {
        self.release_abandoned_locks(process);
        if self.kind == Kind::Concurrency {
            // Whatever bears this id now belongs to an earlier process.
            self.reclaim_from(process, |worker| {
                worker == process.id || process.has_outlived(worker)
            });
            self.dictionary.intern(process.id.into());
        }
    }

    /// Gives back the slots of workers that have died. Walks the table only when one has.
    pub fn reclaim(&self, process: Process) {
        if self.kind == Kind::Concurrency {
            self.reclaim_from(process, |worker| process.has_outlived(worker));
        }
    }

    fn reclaim_from(&self, process: Process, is_dead: impl Fn(u32) -> bool) {
        let dead: Vec<(usize, u64)> = self
            .dictionary
            .entries()
            .filter(|&(_, worker)| is_dead(worker as u32))
            .collect();
        if dead.is_empty() {
            return;
        }
        let has_died = |worker: u32| dead.iter().any(|&(_, dead)| dead == u64::from(worker));
        let is_orphan = |state: u64| is_share(state) && has_died(holder_of(state));
        for slot in self.slots().filter(|slot| is_orphan(slot.state())) {
            let _guard = lock(self.group(slot.id()).lock(), process);
            let state = slot.state();
            if is_orphan(state) {
                self.recount(share_id(slot.id(), holder_of(state)), has_died);
                self.write(slot, slot.id(), 0);
            }
        }
        for &(index, worker) in &dead {
            self.dictionary.remove(index, worker);
        }
    }

    fn recount(&self, id: u64, has_died: impl Fn(u32) -> bool) {
        let living = self.workers().filter(|&worker| !has_died(worker));
        let total = living
            .filter_map(|worker| self.find(share_id(id, worker)))
            .map(|share| count_of(share.state()))
            .sum();
        if let Some(slot) = self.find(id) {
            self.write(slot, id, total);
        }
    }
}
