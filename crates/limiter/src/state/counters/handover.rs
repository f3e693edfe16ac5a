//! Counts on their way to a successor: the table of a resized zone, or that of a new master.
//!
//! Draining workers go on counting in the old table. Beside it stands another, with all that the
//! successor has been given. What they differ by is passed on, and so lands once however often
//! that is done.

use super::{Counts, Standing, encode};
use crate::clock::Clock;
use crate::lock::{Process, Word};
use crate::state::{Courier, Handover, Output, Persistent, Successor, Transfer};
use crate::table::{Entry, Table};
use std::cell::RefCell;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

/// What has happened to one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Refund(u64, Entry),
    Charge(u64, Entry),
}

pub struct TableHandover<'a> {
    pub counts: Counts<'a>,
    /// Like the table, and empty until there is a successor.
    pub given: &'a Table<'a>,
    pub successor: &'a Word,
}

impl Counts<'_> {
    /// Fills this table, which is new, from the one that it replaces.
    pub fn succeed(&self, old: &TableHandover<'_>, clock: Clock, process: Process) {
        clear(old.given, clock, process);
        let is_moved = old.is_moved();
        for (id, entry) in old.counts.copy_or_take(clock, process) {
            self.put(id, entry, old.counts.table.slides(), clock, process);
            if !is_moved {
                old.given.put(id, entry, clock, process);
            }
        }
        if let Some(standing) = self.standing {
            standing.store(old.counts.standing() as u64, SeqCst);
        }
        old.set_successor(Successor::NewMemory);
    }

    /// What workers are taking out for a store must not be in two tables, or both would send it.
    fn copy_or_take(
        &self,
        clock: Clock,
        process: Process,
    ) -> Box<dyn Iterator<Item = (u64, Entry)> + '_> {
        if self.standing() == Standing::Stored {
            Box::new(take_all(self.table, clock, process))
        } else {
            Box::new(self.table.entries(clock))
        }
    }

    /// What another table has counted in the place of this one.
    pub fn apply(&self, changes: &[Change], clock: Clock, process: Process) {
        for &change in changes {
            let (id, entry, combine): (_, _, fn(u64, u64) -> u64) = match change {
                Change::Refund(id, entry) => (id, entry, u64::saturating_sub),
                Change::Charge(id, entry) if self.holds_marks => (id, entry, u64::max),
                Change::Charge(id, entry) => (id, entry, u64::saturating_add),
            };
            self.table.merge(id, entry, combine, clock, process);
            if let Some(doubts) = self.doubts {
                doubts.doubt(id, clock, process);
            }
        }
    }

    /// What turns `earlier` into this table. Refunds come first, so that they make room.
    fn changes_since(&self, earlier: &Table<'_>, clock: Clock) -> Vec<Change> {
        let amount_in = |table: &Table<'_>, id, entry: Entry| {
            let same = table
                .entries_of(id, clock)
                .filter(|it| it.is_of_plan(entry));
            same.map(Entry::amount).max().unwrap_or(0)
        };
        let refunds = earlier.entries(clock).filter_map(|(id, entry)| {
            let less = entry
                .amount()
                .saturating_sub(amount_in(self.table, id, entry));
            // A mark that is renewed is only put in its own place.
            let is_renewed = self.holds_marks && self.table.get(id, clock).is_some();
            (less > 0 && !is_renewed).then(|| Change::Refund(id, entry.with_amount(less)))
        });
        let charges = self.table.entries(clock).filter_map(|(id, entry)| {
            let more = entry.amount().saturating_sub(amount_in(earlier, id, entry));
            let amount = if self.holds_marks {
                entry.amount()
            } else {
                more
            };
            (more > 0).then(|| Change::Charge(id, entry.with_amount(amount)))
        });
        refunds.chain(charges).collect()
    }
}

impl TableHandover<'_> {
    fn is_moved(&self) -> bool {
        self.counts.standing() == Standing::Stored
    }
}

impl Handover for TableHandover<'_> {
    fn contents(&self) -> &dyn Persistent {
        &self.counts
    }

    fn successor_word(&self) -> &Word {
        self.successor
    }

    fn save_for_successor(&self, clock: Clock, process: Process, save: Transfer<'_>) -> bool {
        for (id, entry) in self.counts.copy_or_take(clock, process) {
            self.given.put(id, entry, clock, process);
        }
        let mut copy = Counts::of(self.given);
        copy.standing = self.counts.standing;
        let is_saved = save(&copy);
        if self.is_moved() || !is_saved {
            for (id, entry) in take_all(self.given, clock, process) {
                if self.is_moved() && !is_saved {
                    self.counts
                        .apply(&[Change::Charge(id, entry)], clock, process);
                }
            }
        }
        is_saved
    }

    fn note_given(&self, clock: Clock, process: Process, load: Transfer<'_>) -> bool {
        let is_loaded = load(&Counts::of(self.given));
        if is_loaded && self.is_moved() {
            for (id, entry) in take_all(self.given, clock, process) {
                self.counts
                    .apply(&[Change::Refund(id, entry)], clock, process);
            }
        }
        is_loaded
    }

    fn pass_on(&self, clock: Clock, process: Process, send: Courier<'_>) -> io::Result<()> {
        let mut send = |changes: &[Change]| match changes {
            [] => Ok(()),
            _ => send(&|output| write_changes(changes, output)),
        };
        if self.is_moved() {
            let taken = take_all(self.counts.table, clock, process);
            let changes = Vec::from_iter(taken.map(|(id, entry)| Change::Charge(id, entry)));
            send(&changes).inspect_err(|_| self.counts.apply(&changes, clock, process))?;
            self.counts.note_passed_on(&changes, clock, process);
            return Ok(());
        }
        let changes = self.counts.changes_since(self.given, clock);
        send(&changes)?;
        Counts::of(self.given)
            .with_marks(self.counts.holds_marks)
            .apply(&changes, clock, process);
        Ok(())
    }

    /// What the new master has counted is added to what was counted here meanwhile.
    fn take_back(&self, clock: Clock, process: Process, load: Transfer<'_>) {
        self.given.with_scratch(|table| {
            let theirs = Counts::of(table).with_marks(self.counts.holds_marks);
            if load(&theirs) {
                self.counts
                    .apply(&theirs.changes_since(self.given, clock), clock, process);
            }
        });
        clear(self.given, clock, process);
    }
}

/// Two blocks of keys: refunds, and then charges.
fn write_changes(changes: &[Change], output: Output<'_>) -> io::Result<()> {
    let mut blocks = [Vec::new(), Vec::new()];
    for &change in changes {
        match change {
            Change::Refund(id, entry) => blocks[0].extend(encode(id, entry)),
            Change::Charge(id, entry) => blocks[1].extend(encode(id, entry)),
        }
    }
    blocks
        .iter()
        .try_for_each(|keys| output(keys.as_flattened().as_flattened()))
}

fn take_all<'t>(
    table: &'t Table<'t>,
    clock: Clock,
    process: Process,
) -> impl Iterator<Item = (u64, Entry)> {
    let buckets = if table.usage().live == 0 {
        0
    } else {
        table.bucket_count()
    };
    (0..buckets).flat_map(move |bucket| {
        let taken = RefCell::new(Vec::new());
        table.take_from(bucket..bucket + 1, clock, process, |it| {
            taken.borrow_mut().push((it.id, it.entry));
            true
        });
        taken.into_inner()
    })
}

fn clear(table: &Table<'_>, clock: Clock, process: Process) {
    take_all(table, clock, process).for_each(drop);
}
