//! A model of a store: one table. What is sent to it while it is down lands when it is back.

use super::{Call, MASTER, count_in, words};
use limit_id_limiter::claim::StoreAnswer;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::decide;
use limit_id_limiter::rule::Kind;
use limit_id_limiter::state::Change;
use limit_id_limiter::table::{Entry, OnFull, Table};
use limit_id_policy::admission::Driver;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;

pub struct Store {
    table: Table<'static>,
    is_down: Cell<bool>,
    waiting: RefCell<Vec<Change>>,
    /// Refunds that have overtaken their charges, by id.
    early: RefCell<HashMap<u64, u64>>,
}

impl Store {
    pub fn new() -> Self {
        Self {
            table: Table::new(words(2000), Kind::Quota, OnFull::Refuse).unwrap(),
            is_down: Cell::new(false),
            waiting: RefCell::default(),
            early: RefCell::default(),
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.get()
    }

    pub fn toggle(&self, clock: Clock) {
        if !self.is_down.replace(true) {
            return;
        }
        self.recover(clock);
    }

    pub fn recover(&self, clock: Clock) {
        self.is_down.set(false);
        for change in self.waiting.take() {
            let (Change::Charge(id, Entry::Quota { count, end })
            | Change::Refund(id, Entry::Quota { count, end })) = change
            else {
                unreachable!("the zone is a quota");
            };
            let mut early = self.early.borrow_mut();
            let (early, mut spent) = (early.entry(id).or_default(), self.count(id, clock));
            match change {
                Change::Charge(..) => spent += count,
                Change::Refund(..) => *early += count,
            }
            (spent, *early) = (spent.saturating_sub(*early), early.saturating_sub(spent));
            self.table.merge(
                id,
                Entry::Quota { count: spent, end },
                |_, new| new,
                clock,
                MASTER,
            );
        }
    }

    pub fn send(&self, change: Change, clock: Clock) {
        self.waiting.borrow_mut().push(change);
        if !self.is_down() {
            self.recover(clock);
        }
    }

    pub fn decide(&'static self, call: Call) -> Vec<Option<StoreAnswer>> {
        if self.is_down() {
            return Vec::new();
        }
        let mut claims = call.admitted().stored_claims().unwrap().0.to_vec();
        claims
            .iter_mut()
            .for_each(|claim| claim.table = &self.table);
        decide(&mut claims, call.clock(), MASTER);
        Vec::from_iter(
            claims
                .iter()
                .map(|claim| Some(crate::driver::answer_to(claim))),
        )
    }

    pub fn forgive(&self, id: u64) {
        self.table.remove(id, MASTER);
        self.early.borrow_mut().remove(&id);
    }

    pub fn refunded_early(&self, id: u64) -> u64 {
        self.early.borrow().get(&id).copied().unwrap_or(0)
    }

    pub fn counters(&self, id: u64, clock: Clock) -> Vec<Entry> {
        self.table.entries_of(id, clock).collect()
    }

    pub fn count(&self, id: u64, clock: Clock) -> u64 {
        count_in(&self.table, id, clock)
    }
}
