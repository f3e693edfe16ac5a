//! One worker's side of the limits that a fleet shares.

mod batch;
mod claim;
mod decision;
mod lease;
mod mail;
mod owed;
mod refusals;
mod script;
mod slots;
mod turns;
mod warnings;

pub use claim::StoredClaim;
pub use decision::{Decision, MAX_ROUND_TRIPS};
pub use owed::Owed;
pub(crate) use script::SCRIPT;
pub use turns::{Contender, Wish};

use crate::{Call, Link, Outbox, Result, Roster, Value};
use claim::{Shape, StoredKey};
use limit_id_limiter::{
    abuse::Ban,
    claim::Outcome,
    clock::Clock,
    lock::Process,
    rule::{Kind, Unit},
    table::Entry,
};
use std::cell::{Cell, OnceCell, RefCell};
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
    pub has_plans: bool,
    pub ban: Option<Ban>,
    /// Whether some line has `forgive=`.
    pub has_forgive: bool,
}

impl ZoneSpec {
    fn holds_slots(&self) -> bool {
        self.kind == Kind::Concurrency || self.unit.is_metered()
    }

    /// Stands for the zone in shared memory and in state files, where its index would not last.
    fn number(&self) -> u64 {
        let bytes = self
            .name
            .bytes()
            .chain(self.kind.name_in(self.unit).bytes());
        // FNV-1a
        bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }
}

/// What a node's workers share for one store.
#[derive(Clone, Copy)]
pub struct NodeMemory<'m> {
    pub outbox: Outbox<'m>,
    pub roster: Roster<'m>,
}

/// A worker's way to the memory of its node.
pub trait Node {
    fn lend(&self, store: usize, work: &mut dyn FnMut(NodeMemory<'_>, Process));

    /// Adds to what a zone owes its store. False if it has no such table.
    fn keep(&self, zone: usize, owed: Owed, id: u64, entry: Entry) -> bool;
}

pub struct StoredLimits {
    link: Link,
    zones: Vec<ZoneSpec>,
    zone_numbers: Vec<u64>,
    node: OnceCell<Box<dyn Node>>,
    clock: fn() -> Clock,
    last_token: Cell<u64>,
    /// By store.
    batches: RefCell<BTreeMap<usize, batch::Batch>>,
    flush_soon: Box<dyn Fn()>,
    started: Instant,
    /// By store, how far its time is at least ahead of the milliseconds since `started`.
    clock_leads: RefCell<BTreeMap<usize, u64>>,
    /// By store.
    mail: Vec<RefCell<mail::Mail>>,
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
            mail: (0..link.store_count())
                .map(|_| RefCell::default())
                .collect(),
            zone_numbers: zones.iter().map(ZoneSpec::number).collect(),
            node: OnceCell::new(),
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
            refusals: RefCell::default(),
            slots: RefCell::default(),
            leases: RefCell::default(),
            resuming: Cell::new(None),
        }))
    }

    /// Without this, nothing that fails is sent again.
    pub fn join(&self, node: impl Node + 'static) {
        let _ = self.node.set(Box::new(node));
    }

    fn with_memory<R>(
        &self,
        store: usize,
        work: impl FnOnce(NodeMemory<'_>, Process) -> R,
    ) -> Option<R> {
        let (mut work, mut result) = (Some(work), None);
        self.node.get()?.lend(store, &mut |memory, process| {
            result = work.take().map(|work| work(memory, process));
        });
        result
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Changes what a charged claim costs, like the limiter's `amend`. It lands once, also if
    /// the store is down now.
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
            self.charge(claim, cost - claim.cost);
        } else if !self.give_back_to_lease(claim, claim.cost - cost) {
            self.give_back(claim, claim.cost - cost);
        }
    }

    /// Undoes all that a decision has given the claim.
    fn take_back(self: &Rc<Self>, claim: &StoredClaim) {
        self.amend(claim, 0);
        if claim.outcome == Outcome::Charged {
            self.release_hold(claim);
        }
    }

    /// After any charge that replaces it.
    pub fn release_hold(self: &Rc<Self>, claim: &StoredClaim) {
        if claim.hold.is_some() && claim.takes_slot() {
            self.release_slot(claim);
        }
    }

    /// What a key has spent, leases included, and what it holds. Unless this fails, `on_reply` runs later.
    pub fn look_up(
        self: &Rc<Self>,
        zone: usize,
        id: u64,
        on_reply: impl FnOnce(Result<(Option<Entry>, u64)>) + 'static,
    ) -> Result<()> {
        let key = StoredKey { zone, id };
        self.send_letters_about(key);
        let kind = self.zones[zone].kind;
        let read = move |reply| script::read_entry(reply, kind);
        self.run(key, script::look_up(key, &self.zones), move |reply| {
            on_reply(reply.and_then(read))
        })
    }

    /// As [`Self::look_up`], with each of the key's counters.
    pub fn read_counters(
        self: &Rc<Self>,
        zone: usize,
        id: u64,
        on_reply: impl FnOnce(Result<Vec<Entry>>) + 'static,
    ) -> Result<()> {
        let (key, kind) = (StoredKey { zone, id }, self.zones[zone].kind);
        self.send_letters_about(key);
        self.run(key, script::counters(key, &self.zones), move |reply| {
            on_reply(reply.and_then(|reply| script::read_counters(reply, kind)))
        })
    }

    /// Forgets what a key has spent, unless the `deadline` has passed on the store's clock. Answers
    /// with that clock's time. Follow it with [`Limits::forget_refusals`].
    pub fn forgive(
        self: &Rc<Self>,
        zone: usize,
        id: u64,
        deadline: u64,
        on_reply: impl FnOnce(Result<u64>) + 'static,
    ) -> Result<()> {
        let key = StoredKey { zone, id };
        self.send_letters_about(key);
        let read = |reply| Ok(crate::from_redis_value(reply)?);
        self.run(
            key,
            script::forgive(key, u64::MAX, deadline, &self.zones),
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
        self.tend_mail();
    }

    /// Hands back every lease and slot. Blocks, for a process that is exiting.
    pub fn stop(self: &Rc<Self>, patience: Duration) {
        // Calls under way may yet bring both.
        self.link.drain(patience);
        self.return_all_leases();
        self.release_all_slots();
        self.tend_mail();
        self.link.drain(patience);
        (0..self.mail.len()).for_each(|store| self.delete_spent_marks(store));
        self.link.drain(patience / 5);
        self.end_all_leases();
        self.leave_mail();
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
        self.link.is_down_for(self.zones[key.zone].store, key.id)
    }

    fn run(
        &self,
        key: StoredKey,
        call: Call,
        on_reply: impl FnOnce(Result<Value>) + 'static,
    ) -> Result<()> {
        self.link.run(self.zones[key.zone].store, call, on_reply)
    }
}
