//! A reload that gives a zone a store, or takes it away, loses no count and doubles none.

use crate::memory::SharedTable;
use crate::nginx::{self, Cycle};
use limit_id_limiter::table::Table;
use std::sync::atomic::Ordering::Relaxed;

/// The zone's own table holds what the store has not been told.
pub(super) const STORED: u64 = 1;
/// Its own table holds all counts, and the other the part of them that the store has.
const LEFT: u64 = 2;

/// A zone that has a store, or has had one since nginx started.
pub(super) struct Move {
    pub own: SharedTable,
    pub seen: SharedTable,
    pub has_store: bool,
}

impl Move {
    /// Not before the configuration is accepted, because the running one shares the tables.
    pub fn make(&self, cycle: Cycle<'_>) {
        let (Some(own), Some(seen)) = (self.own.get(cycle), self.seen.get(cycle)) else {
            return;
        };
        match (
            own.standing
                .swap(if self.has_store { STORED } else { LEFT }, Relaxed),
            self.has_store,
        ) {
            (STORED, false) => {
                merge(&own.table, &seen.table, u64::saturating_sub);
                merge(&seen.table, &own.table, u64::saturating_add);
            }
            (LEFT, true) => merge(&seen.table, &own.table, u64::saturating_sub),
            _ => {}
        }
    }
}

fn merge(from: &Table<'_>, into: &Table<'_>, combine: fn(u64, u64) -> u64) {
    let clock = nginx::clock();
    let process = nginx::process();
    for (id, entry) in from.entries(clock) {
        into.merge(id, entry, combine, clock, process);
    }
}
