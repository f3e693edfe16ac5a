//! The indexes over a queue's entries. All of this needs the lock.

use super::WaiterState;
use super::WaiterState::*;
use super::memory::{Flow, FlowName, OrderedWord, Queue, QueueEntry, Register};
use super::order::{self, Candidate, Standing, Turn};
use std::num::NonZero;

/// In the place of a limit, for the flow that only counts how many are called to a key's slots.
const CALLED: u64 = u64::MAX;

impl<'m> Queue<'m> {
    pub(super) fn called(&self, key: u64) -> u64 {
        self.find((key, CALLED, 0))
            .map_or(0, |flow| flow.held().get())
    }

    /// The first flow with a waiter, from this key and limit on.
    pub(super) fn first_in_order(&self, key: u64, limit: u64) -> Option<Flow<'m>> {
        self.flow(
            self.by_standing()
                .first_from((key, limit, Standing::default()))?,
        )
    }

    pub(super) fn first_of_each_limit(&self, key: u64) -> impl Iterator<Item = Flow<'m>> {
        let first_under = move |limit| {
            self.first_in_order(key, limit)
                .filter(|flow| flow.name().0 == key)
        };
        std::iter::successors(first_under(0), move |flow| first_under(flow.name().1 + 1))
    }

    pub(super) fn limit_of(&self, flow: Flow<'m>) -> u64 {
        NonZero::new(flow.name().1).map_or(self.limit(), NonZero::get)
    }

    /// Who gets one of the key's slots while so many are `taken`.
    pub(super) fn next(&self, key: u64, taken: u64) -> Option<QueueEntry<'m>> {
        let candidate = |flow: Flow<'m>| {
            let oldest = self.entry(self.by_age().first_from((flow.place.get().into(), 0))?)?;
            Some(Candidate {
                tag: oldest,
                identity: flow.name().2,
                limit: self.limit_of(flow),
                standing: flow.standing(),
                ticket: oldest.waiter().ticket,
            })
        };
        order::next(self.first_of_each_limit(key).filter_map(candidate), taken)
    }

    /// Among equally long flows, the newcomer's own gives way.
    pub(super) fn newest_of_longest(&self, newcomer: QueueEntry<'m>) -> Option<QueueEntry<'m>> {
        let flows = [
            self.flow(self.by_length().last_to(u64::MAX)?)?,
            self.flow_of(newcomer)?,
        ];
        let longest = flows.into_iter().max_by_key(|flow| flow.waiting().get())?;
        self.entry(
            self.by_age()
                .last_to((longest.place.get().into(), u64::MAX))?,
        )
    }

    pub(super) fn link(&self, entry: QueueEntry<'m>) {
        let Some((_, state)) = entry.owned() else {
            return;
        };
        let waiter = entry.waiter();
        let name = (
            waiter.key,
            waiter.limit.map_or(0, NonZero::get),
            waiter.identity,
        );
        let flow = if matches!(state, Displaced | Absent) {
            None
        } else {
            self.find_or_add(name)
        };
        entry.flow().set_place(flow.map(|flow| flow.place));
        self.change_flow_of(entry, |flow| {
            flow.weight().set(waiter.weight);
            if state == Waiting && flow.waiting().get() == 0 {
                flow.set_turn(self.new_turn(flow));
            }
            self.count(entry, flow, 1);
        });
    }

    pub(super) fn unlink(&self, entry: QueueEntry<'m>) {
        self.news().remove(entry.place);
        self.change_flow_of(entry, |flow| self.count(entry, flow, -1));
    }

    /// Takes an entry that waits or is called to another of those states, or out of its line.
    pub(super) fn relink(&self, entry: QueueEntry<'m>, state: WaiterState) {
        self.news().remove(entry.place);
        self.change_flow_of(entry, |flow| {
            self.count(entry, flow, -1);
            entry.set_state(state);
            self.count(entry, flow, 1);
            if state == Called {
                self.word(Register::Clock)
                    .set(self.word(Register::Clock).get().max(flow.due()));
                flow.set_turn(self.new_turn(flow));
            } else if state == Waiting {
                // It has lost the slot that it was called to, and goes before its equals.
                flow.set_turn(Turn::default());
            } else {
                entry.flow().set(0);
            }
        });
    }

    fn new_turn(&self, flow: Flow<'m>) -> Turn {
        self.word(Register::Ticket).add(1);
        Turn::after(
            self.word(Register::Clock).get(),
            flow.weight().get(),
            self.word(Register::Ticket).get(),
        )
    }

    /// Adds the entry to the counts of its state, or takes it off.
    fn count(&self, entry: QueueEntry<'m>, flow: Flow<'m>, change: i64) {
        let words = match entry.owned() {
            Some((_, Waiting)) => {
                if change > 0 {
                    self.by_age().insert(entry.place)
                } else {
                    self.by_age().remove(entry.place)
                }
                [flow.waiting(), self.word(Register::Waiting)]
            }
            Some((_, Called)) => {
                if let Some(called) = self.find_or_add((flow.name().0, CALLED, 0)) {
                    self.change_flow(called, |called| called.held().add(change));
                }
                [flow.held(), self.word(Register::Called)]
            }
            Some((_, Holding)) => [flow.held(), self.word(Register::Holding)],
            Some((_, Displaced | Absent)) | None => return,
        };
        for word in words {
            word.add(change);
        }
    }

    pub(super) fn find(&self, name: FlowName) -> Option<Flow<'m>> {
        self.flow(self.by_name().first_from(name)?)
            .filter(|flow| flow.name() == name)
    }

    fn find_or_add(&self, name: FlowName) -> Option<Flow<'m>> {
        self.find(name).or_else(|| {
            let flow = self.new_flow(name)?;
            self.by_name().insert(flow.place);
            Some(flow)
        })
    }

    fn flow_of(&self, entry: QueueEntry<'m>) -> Option<Flow<'m>> {
        self.flow(entry.flow().place()?)
    }

    fn change_flow_of(&self, entry: QueueEntry<'m>, change: impl FnOnce(Flow<'m>)) {
        if let Some(flow) = self.flow_of(entry) {
            self.change_flow(flow, change);
        }
    }

    /// Keeps it in its places in the trees, and frees it once it is empty.
    fn change_flow(&self, flow: Flow<'m>, change: impl FnOnce(Flow<'m>)) {
        if flow.waiting().get() > 0 {
            self.by_standing().remove(flow.place);
            self.by_length().remove(flow.place);
        }
        change(flow);
        if flow.waiting().get() > 0 {
            self.by_standing().insert(flow.place);
            self.by_length().insert(flow.place);
        } else if flow.held().get() == 0 {
            self.by_name().remove(flow.place);
            self.free_flow(flow);
        }
    }
}
