//! One worker's side of the limits that a fleet shares.

mod batch;
mod carry;
mod claim;
mod decision;
mod lease;
mod refusals;
mod script;
mod slots;

pub use claim::StoredClaim;
pub use decision::{Decision, MAX_ROUND_TRIPS};

use crate::{Call, CallError, Link, Value};
use claim::{Shape, StoredKey};
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::rule::{Kind, Unit};
use limit_id_limiter::table::Entry;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How often [`Limits::tick`] is to be called, in milliseconds.
pub const TICK: u64 = 250;

#[derive(Clone)]
pub struct ZoneSpec {
    /// An index among the link's stores.
    pub store: usize,
    pub name: String,
    pub kind: Kind,
    pub unit: Unit,
    pub leases: bool,
    pub slides: bool,
}

pub struct StoredLimits {
    link: Link,
    zones: Vec<ZoneSpec>,
    clock: fn() -> Clock,
    last_token: Cell<u64>,
    /// By store.
    batches: RefCell<BTreeMap<usize, batch::Batch>>,
    flush_soon: Box<dyn Fn()>,
    started: Instant,
    /// By store, the most that its time has been ahead of the milliseconds since `started`.
    clock_leads: RefCell<BTreeMap<usize, u64>>,
    carries: RefCell<carry::Carries>,
    refusals: RefCell<refusals::Refusals>,
    slots: RefCell<slots::Slots>,
    leases: RefCell<lease::Leases>,
    /// The lease whose waiting requests are being resumed.
    resuming: Cell<Option<lease::LeaseKey>>,
}

impl StoredLimits {
    /// `flush_soon` must have [`Limits::flush`] called before the event loop next waits.
    pub fn new(
        link: Link,
        zones: Vec<ZoneSpec>,
        clock: fn() -> Clock,
        flush_soon: impl Fn() + 'static,
    ) -> std::io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            link,
            zones,
            clock,
            last_token: Cell::new(
                getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))?,
            ),
            batches: RefCell::default(),
            flush_soon: Box::new(flush_soon),
            started: Instant::now(),
            clock_leads: RefCell::default(),
            carries: RefCell::default(),
            refusals: RefCell::default(),
            slots: RefCell::default(),
            leases: RefCell::default(),
            resuming: Cell::new(None),
        }))
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Changes what a charged claim costs, like the limiter's `amend`. Does not wait for the store.
    pub fn amend(self: &Rc<Self>, claim: &StoredClaim, cost: u64) {
        if claim.outcome != Outcome::Charged || cost == claim.cost {
            return;
        }
        self.refusals.borrow_mut().forget(claim.key);
        if claim.terms.shape == Shape::Concurrency {
            if cost == 0 {
                self.release_slot(claim);
            }
        } else if cost > claim.cost {
            self.tell(
                claim.key,
                script::overdraw(claim, cost - claim.cost, &self.zones),
            );
        } else if !self.give_back_to_lease(claim, claim.cost - cost) {
            self.tell(
                claim.key,
                script::give_back(claim, claim.cost - cost, &self.zones),
            );
        }
    }

    /// What a key has spent, leases included. Unless this fails, `on_reply` runs later.
    pub fn look_up(
        &self,
        zone: usize,
        id: u64,
        on_reply: impl FnOnce(Result<Option<Entry>, CallError>) + 'static,
    ) -> Result<(), CallError> {
        let key = StoredKey { zone, id };
        let kind = self.zones[zone].kind;
        let read = move |reply| script::read_entry(reply, kind);
        self.run(key, script::look_up(key, &self.zones), move |reply| {
            on_reply(reply.and_then(read))
        })
    }

    /// Forgets what a key has spent, unless the `deadline` has passed on the store's clock. Answers
    /// with that clock's time. Follow it with [`Limits::forget_refusals`].
    pub fn forgive(
        &self,
        zone: usize,
        id: u64,
        deadline: u64,
        on_reply: impl FnOnce(Result<u64, CallError>) + 'static,
    ) -> Result<(), CallError> {
        let key = StoredKey { zone, id };
        let read = |reply| Ok(crate::from_redis_value(reply)?);
        self.run(
            key,
            script::forgive(key, deadline, &self.zones),
            move |reply| on_reply(reply.and_then(read)),
        )
    }

    /// Has the store asked again about every key.
    pub fn forget_refusals(&self) {
        self.refusals.borrow_mut().forget_all();
        self.forget_dry_leases();
    }

    pub fn tick(self: &Rc<Self>) {
        self.refusals.borrow_mut().sweep(self.now());
        self.tend_leases();
        self.tend_slots();
        self.carry_again();
    }

    /// Hands back every lease and slot. Blocks, for a process that is exiting.
    pub fn stop(self: &Rc<Self>, patience: Duration) {
        // Calls under way may yet bring both.
        self.link.drain(patience);
        self.return_all_leases();
        self.release_all_slots();
        self.link.drain(patience);
    }

    fn now(&self) -> u64 {
        (self.clock)().steady
    }

    /// Counting on from a random start makes it unique in the fleet.
    fn token(&self) -> u64 {
        self.last_token.update(|token| token.wrapping_add(1));
        self.last_token.get()
    }

    fn is_down(&self, key: StoredKey) -> bool {
        self.link.is_down(self.zones[key.zone].store)
    }

    fn run(
        &self,
        key: StoredKey,
        call: Call,
        on_reply: impl FnOnce(Result<Value, CallError>) + 'static,
    ) -> Result<(), CallError> {
        self.link.run(self.zones[key.zone].store, call, on_reply)
    }

    /// For a call that nobody waits for. The link's observer hears of a failure.
    fn tell(&self, key: StoredKey, call: Call) {
        let _ = self.run(key, call, drop);
    }
}
