//! The two tables of a zone that has a store, or has had one: its own, and that of what was seen.
//!
//! Draining workers may have a store where their successor has none, or the reverse. So the own
//! table passes on what no store has been told, and the other only what one has. The successor
//! puts each where its own [`Standing`] wants it.

use super::{Change, Counts, TableHandover};
use crate::clock::Clock;
use crate::lock::{Process, Word};
use crate::state::{Handover, Successor};
use crate::table::{Table, Taken};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

/// What a zone's own table holds, given what the zone has had to do with a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Only what no store has been told.
    Unsent = 0,
    /// The same, and workers are taking it out for the store.
    Stored = 1,
    /// All counts. The table of what was seen holds the part of them that a store has.
    Left = 2,
}

impl Standing {
    pub fn of(word: &Word) -> Self {
        match word.load(Relaxed) {
            1 => Self::Stored,
            2 => Self::Left,
            _ => Self::Unsent,
        }
    }
}

/// The other of the two tables.
pub enum Partner<'a> {
    Own(Counts<'a>),
    Seen {
        seen: TableHandover<'a>,
        /// Gets a refund whose charge has left the own table for the store.
        refund_in_store: Box<dyn Fn(Taken) + 'a>,
    },
}

impl Counts<'_> {
    /// A zone's own table, once a configuration has given it a store or taken that away. No count is
    /// lost, and none goes to the store twice. `seen` is what the node knows of the store's counts.
    pub fn set_store(&self, seen: &Table<'_>, has_store: bool, clock: Clock, process: Process) {
        let merge = |from: &Table<'_>, into: &Table<'_>, combine: fn(u64, u64) -> u64| {
            for (id, entry) in from.entries(clock) {
                into.merge(id, entry, combine, clock, process);
            }
        };
        let had_left = self.standing() == Standing::Left;
        if had_left && has_store {
            merge(seen, self.table, u64::saturating_sub);
            merge(self.table, seen, u64::saturating_add);
        }
        if let Some(standing) = self.standing {
            let now = if has_store {
                Standing::Stored
            } else {
                Standing::Left
            };
            standing.store(now as u64, Relaxed);
        }
        if !had_left && !has_store {
            merge(self.table, seen, u64::saturating_sub);
            merge(seen, self.table, u64::saturating_add);
        }
    }

    /// What draining workers have passed on for this table.
    pub(super) fn apply_with_partner(&self, changes: &[Change], clock: Clock, process: Process) {
        match self.partner.as_deref() {
            Some(Partner::Own(own)) if own.standing() == Standing::Left => {
                self.apply(changes, clock, process);
                own.apply(changes, clock, process);
            }
            Some(Partner::Seen {
                seen,
                refund_in_store,
            }) if self.standing() != Standing::Left => {
                seen.counts.apply(changes, clock, process);
                for &change in changes {
                    if let Some(rest) = self.apply_what_is_here(change, clock, process) {
                        refund_in_store(rest);
                    }
                }
            }
            _ => self.apply(changes, clock, process),
        }
    }

    /// Gives the part of a refund that found no count.
    fn apply_what_is_here(&self, change: Change, clock: Clock, process: Process) -> Option<Taken> {
        let Change::Refund(id, entry) = change else {
            self.apply(&[change], clock, process);
            return None;
        };
        let rest = Cell::new(0);
        let subtract = |count: u64, refund: u64| {
            rest.set(refund.saturating_sub(count));
            count.saturating_sub(refund)
        };
        self.table.merge(id, entry, subtract, clock, process);
        (rest.get() > 0).then(|| Taken {
            id,
            entry: entry.with_amount(rest.get()),
            period: 0,
        })
    }

    /// What was counted alone is also among what was seen, which must not pass it on again.
    pub(super) fn note_passed_on(&self, unsent: &[Change], clock: Clock, process: Process) {
        if let Some(Partner::Seen { seen, .. }) = self.partner.as_deref()
            && seen.successor() != Successor::None
        {
            Counts::of(seen.given).apply(unsent, clock, process);
        }
    }
}
