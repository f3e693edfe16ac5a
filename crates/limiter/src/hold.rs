//! What running requests may still spend of a rate or quota.
//!
//! A hold is no charge. It is kept as slots are, in a concurrency table beside the zone's, so it is
//! never saved and ends with its worker. It is taken under the lock of its key's counter, and let go
//! after the charge that replaces it. So no decision can miss both.

use crate::claim::Claim;
use crate::clock::Clock;
use crate::decide::decide;
use crate::lock::Process;
use crate::rule::{MAX_COUNT, Rule};
use crate::table::Table;
use std::cell::Cell;

/// Of one claim. Amounts are costs, not the rule's units.
pub struct Hold<'a> {
    table: &'a Table<'a>,
    /// It may change until the hold is taken.
    pub amount: Cell<u64>,
    /// What the key's other requests held when the claim was decided.
    pub others: Cell<u64>,
    /// From then until it is released: how much of it the table has.
    taken: Cell<Option<u64>>,
}

impl<'a> Hold<'a> {
    pub fn new(table: &'a Table<'a>, amount: u64) -> Self {
        Self {
            table,
            amount: Cell::new(amount),
            others: Cell::new(0),
            taken: Cell::new(None),
        }
    }

    pub fn is_taken(&self) -> bool {
        self.taken.get().is_some()
    }

    /// Whether the table had no room for it.
    pub fn is_lost(&self) -> bool {
        self.taken.get().is_some_and(|it| it < self.amount.get())
    }

    /// What the key's requests on this node hold.
    pub fn held_here(&self, id: u64, process: Process) -> u64 {
        self.table.in_flight(id, process)
    }

    #[cold]
    pub fn take(&self, id: u64, clock: Clock, process: Process) {
        let no_limit = Rule::Concurrency(MAX_COUNT);
        let mut slot = [Claim::new((), self.table, &no_limit, id, self.amount.get())];
        slot[0].needs = 0;
        let has_room = !decide(&mut slot, clock, process).refused;
        self.taken
            .set(Some(if has_room { slot[0].cost } else { 0 }));
    }

    pub fn release(&self, id: u64, process: Process) {
        if let Some(taken @ 1..) = self.taken.take() {
            self.table.release(id, taken, process);
        }
    }

    /// With its own, while that is taken.
    pub(crate) fn total(&self) -> u64 {
        self.others.get()
            + if self.is_taken() {
                self.amount.get()
            } else {
                0
            }
    }
}

impl<T> Claim<'_, T> {
    /// What the reading leaves of the limit, were nothing held.
    pub fn unspent(&self) -> u64 {
        self.rule.capacity().saturating_sub(self.reading.spent) / self.rule.unit()
    }

    /// Whether its hold fits into that, beside the others.
    pub fn hold_fits(&self) -> bool {
        let fits = |hold: &Hold<'_>| hold.others.get() + hold.amount.get() <= self.unspent();
        self.needs == 0 || self.hold.is_none_or(fits)
    }
}
