//! A zone that gains or loses its store loses no count and doubles none.

use crate::memory::SharedTable;
use crate::nginx::{self, Cycle};
use limit_id_limiter::state::Standing;
use std::sync::atomic::Ordering::Relaxed;

/// A zone that has a store, or has counts from one.
pub(super) struct Move {
    pub own: SharedTable,
    pub seen: SharedTable,
    pub doubts: SharedTable,
    pub has_store: bool,
}

impl Move {
    /// Not before the configuration is accepted, because the running one shares the tables.
    pub fn make(&self, cycle: Cycle<'_>) {
        if let Some(doubts) = self.doubts.get(cycle) {
            // Workers take keys out of it, so a successor gets no copy of them.
            doubts.standing.store(Standing::Stored as u64, Relaxed);
        }
        if let (Some(own), Some(seen)) = (self.own.get(cycle), self.seen.get(cycle)) {
            own.counts().set_store(
                &seen.table,
                self.has_store,
                nginx::clock(),
                nginx::process(),
            );
        }
    }
}
