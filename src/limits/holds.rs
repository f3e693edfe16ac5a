//! The table of a zone's holds. Old and new workers share it, also where they count apart.

use crate::memory::SharedTable;
use crate::nginx::{self, Cycle};
use limit_id_limiter::{clock::SECOND, hold::Hold};
use std::cell::RefCell;
use std::collections::VecDeque;

/// Long enough for a draining worker to pass a charge on, and for its successor to take that in.
/// One that exits sooner waits for both.
const PASSED_ON_WITHIN: u64 = 7 * SECOND;

pub struct Holds {
    pub table: SharedTable,
    /// Each with when it ends, its key and its amount.
    for_charges: RefCell<VecDeque<(u64, u64, u64)>>,
}

impl Holds {
    pub fn new(table: SharedTable) -> Self {
        let for_charges = RefCell::default();
        Self { table, for_charges }
    }

    /// On this node.
    pub fn of(&self, id: u64) -> u64 {
        let held = self
            .table
            .with(|it| it.table.in_flight(id, nginx::process()));
        held.unwrap_or(0)
    }

    /// Holds what was charged in memory that has been replaced, or the new workers could spend it again.
    pub fn keep_for_charge(&self, cycle: Cycle<'_>, id: u64, charge: u64) {
        let Some(memory) = self.table.get(cycle) else {
            return;
        };
        let hold = Hold::new(&memory.table, charge);
        hold.take(id, nginx::clock(), nginx::process());
        if !hold.is_lost() {
            let end = nginx::clock().steady + PASSED_ON_WITHIN;
            self.for_charges.borrow_mut().push_back((end, id, charge));
        }
    }

    pub fn on_tick(&self) {
        let mut kept = self.for_charges.borrow_mut();
        let ended = kept.partition_point(|&(end, ..)| end <= nginx::clock().steady);
        for (_, id, charge) in kept.drain(..ended) {
            self.table
                .with(|it| it.table.release(id, charge, nginx::process()));
        }
    }
}
