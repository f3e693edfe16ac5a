//! Keys whose copy on this node may be off, until the store is asked.
//!
//! After a resize or a binary upgrade, old and new workers each have a copy. The new one may learn of
//! a change twice: from the store, and when the old workers pass it on.

use super::StoredZone;
use crate::memory::SharedTable;
use crate::nginx::{self, Cycle, with_cycle};
use limit_id_store::{CallError, StoredLimits};
use std::cell::Cell;
use std::rc::Rc;

const CALLS_A_TICK: usize = 250;

pub(super) struct Doubts {
    pub table: SharedTable,
    pub next_bucket: Cell<usize>,
}

impl StoredZone {
    /// For a refund. If that cancels a charge, a draining worker has no change to pass on, though the
    /// store may have told its successor of the charge.
    pub fn note_refund(&self, cycle: Cycle<'_>, id: u64) {
        let doubts = self.doubts.as_ref().and_then(|it| it.table.get(cycle));
        if let Some(doubts) = doubts.filter(|it| it.has_successor()) {
            doubts.table.doubt(id, nginx::clock(), nginx::process());
        }
    }

    pub(super) fn clear_some_doubts(self: &Rc<Self>, cycle: Cycle<'_>, limits: &Rc<StoredLimits>) {
        let Some(doubts) = &self.doubts else { return };
        let Some(memory) = doubts.table.get(cycle).filter(|it| !it.has_successor()) else {
            return;
        };
        let mut calls = 0;
        self.sweep(&memory.table, &doubts.next_bucket, limits, |id| {
            memory.table.remove(id, nginx::process());
            if self.read_again(cycle, limits, id).is_err() {
                memory.table.doubt(id, nginx::clock(), nginx::process());
            }
            calls += 1;
            calls < CALLS_A_TICK
        });
    }

    fn read_again(
        self: &Rc<Self>,
        cycle: Cycle<'_>,
        limits: &Rc<StoredLimits>,
        id: u64,
    ) -> Result<(), CallError> {
        self.carry(cycle, limits, id);
        let (seen, _) = self.tables(cycle).ok_or(CallError::Down)?;
        let (zone, digest) = (Rc::clone(self), seen.digest(id));
        limits.read_counters(self.index, id, move |counters| {
            with_cycle(|cycle| {
                let (clock, process) = (nginx::clock(), nginx::process());
                let (seen, _) = zone.tables(cycle)?;
                if !counters.is_ok_and(|it| seen.correct(id, digest, &it, clock, process)) {
                    let doubts = zone.doubts.as_ref()?.table.get(cycle)?;
                    doubts.table.doubt(id, clock, process);
                }
                Some(())
            });
        })
    }
}
