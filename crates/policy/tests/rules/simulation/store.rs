//! A model of a store: one table. What is sent to it while it is down lands when it is back.

use super::node::Worker;
use super::{Call, MASTER, count_in, words};
use limit_id_limiter::claim::{Outcome, StoreAnswer};
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::decide;
use limit_id_limiter::rule::Kind;
use limit_id_limiter::state::Change;
use limit_id_limiter::table::{Entry, OnFull, Table};
use limit_id_policy::admission::Driver;
use limit_id_policy::claim::Claim;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;

pub struct Store {
    table: Table<'static>,
    is_down: Cell<bool>,
    waiting: RefCell<Vec<Change>>,
    /// Refunds that have overtaken their charges, by id.
    early: RefCell<HashMap<u64, u64>>,
    /// By receipt, and `None` once released. They are as they will be when it is back.
    holds: RefCell<Vec<Option<StoredHold>>>,
}

struct StoredHold {
    id: u64,
    amount: u64,
    worker: &'static Worker,
}

impl Store {
    pub fn new() -> Self {
        Self {
            table: Table::new(words(2000), Kind::Quota, OnFull::Refuse).unwrap(),
            is_down: Cell::new(false),
            waiting: RefCell::default(),
            early: RefCell::default(),
            holds: RefCell::default(),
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
        let asked = call.admitted().stored_claims().unwrap().0[0];
        let mut claims = [asked];
        (claims[0].table, claims[0].hold) = (&self.table, None);
        decide(&mut claims, call.clock(), MASTER);
        let mut answer = crate::driver::answer_to(&claims[0]);
        if let Some(hold) = asked.hold.filter(|_| answer.outcome == Outcome::Charged) {
            answer.held = self.held(asked.id);
            if answer.held + hold.amount.get() > claims[0].unspent() {
                answer.outcome = Outcome::Held;
            } else {
                answer.receipt = self.hold(&asked, call.worker);
            }
        }
        vec![Some(answer)]
    }

    /// Gives its receipt.
    pub fn hold(&self, claim: &Claim<'_>, worker: &'static Worker) -> u64 {
        let (id, amount) = (claim.id, claim.hold.unwrap().amount.get());
        let mut holds = self.holds.borrow_mut();
        holds.push(Some(StoredHold { id, amount, worker }));
        holds.len() as u64 - 1
    }

    /// The holds that are chosen by their receipts and workers.
    pub fn release(&self, is_chosen: impl Fn(u64, &Worker) -> bool) {
        for (hold, receipt) in self.holds.borrow_mut().iter_mut().zip(0..) {
            hold.take_if(|hold| is_chosen(receipt, hold.worker));
        }
    }

    pub fn held(&self, id: u64) -> u64 {
        let holds = self.holds.borrow();
        holds
            .iter()
            .flatten()
            .filter(|it| it.id == id)
            .map(|it| it.amount)
            .sum()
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
