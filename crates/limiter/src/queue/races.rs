//! Workers that race for a queue and its table. Run by `scripts/loom`.

use super::{EntryId, Queue, Waiter, WaiterState};
use crate::claim::Claim;
use crate::decide::races::{NOW, Zone, race, worker};
use crate::decide::{amend, decide};
use crate::lock::{Process, Word};
use crate::rule::{Kind, Rule};

const KEY: u64 = 1;
const ONE_SLOT: Rule<'static> = Rule::Concurrency(1);

struct Queued(Zone, Vec<Word>);

impl Queued {
    fn new() -> Self {
        let queued = Self(
            Zone::new(Kind::Concurrency),
            std::iter::repeat_with(Word::default)
                .take(Queue::words_for(0))
                .collect(),
        );
        queued.queue().set_limit(1);
        queued
    }

    fn queue(&self) -> Queue<'_> {
        Queue::new(&self.1).unwrap()
    }

    fn join(&self, process: Process) -> EntryId {
        let join = |locked: &mut super::Locked<'_, '_>| {
            let ticket = locked.ticket(0);
            let place = locked
                .join(Waiter {
                    key: KEY,
                    limit: None,
                    identity: 0,
                    weight: 1,
                    ticket,
                })
                .unwrap();
            locked.call(KEY, self.0.table().in_flight(KEY, process));
            place
        };
        self.queue().with(process, join).0
    }

    fn hand_on(&self, process: Process, leaving: Option<EntryId>) {
        self.queue().with(process, |locked| {
            if let Some(place) = leaving {
                locked.leave(place);
            }
            locked.call(KEY, self.0.table().in_flight(KEY, process));
        });
    }

    fn is_called(&self, process: Process, place: u32) -> bool {
        self.queue()
            .with(process, |locked| locked.state(EntryId::new(place).unwrap()))
            .0
            == WaiterState::Called
    }

    /// Takes the slot and frees it again.
    fn pass_through(&self, process: Process) {
        let table = self.0.table();
        let mut claims = [Claim::new((), &table, &ONE_SLOT, KEY, 1)];
        decide(&mut claims, NOW, process);
        amend(&mut claims[0], 0, NOW, process);
        if !self.queue().is_idle() {
            self.hand_on(process, None);
        }
    }
}

#[test]
fn a_slot_that_is_freed_as_a_waiter_joins_reaches_it() {
    let work = |queued: &Queued, process: Process| {
        if process.id == 1 {
            queued.pass_through(process)
        } else {
            _ = queued.join(process)
        }
        true
    };
    race(2, Queued::new, work, |queued, _| {
        assert!(queued.is_called(worker(2), 1))
    });
}

#[test]
fn a_turn_that_comes_as_its_waiter_leaves_goes_to_the_next() {
    let set_up = || {
        let queued = Queued::new();
        queued.queue().set_limit(0);
        [2, 3]
            .into_iter()
            .for_each(|id| _ = queued.join(worker(id)));
        queued.queue().set_limit(1);
        queued
    };
    let work = |queued: &Queued, process: Process| {
        queued.hand_on(process, EntryId::new(1).filter(|_| process.id == 2));
        true
    };
    race(2, set_up, work, |queued, _| {
        assert!(queued.is_called(worker(3), 2))
    });
}
