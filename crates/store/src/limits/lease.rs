//! Allowance that this worker has taken ahead for a busy key.

use super::claim::{StoredClaim, StoredKey, StoredRule};
use super::decision::Deciding;
use super::script::{self, Renewal};
use super::{StoredLimits, TICK};
use crate::Result;
use limit_id_limiter::{
    claim::{Outcome, Reading},
    clock::SECOND,
};
use std::collections::HashMap;
use std::rc::Rc;

const MAX_LEASES: usize = 4000;
/// Below so many recent requests, a lease would cost more round trips than it saves.
const BUSY: u64 = 8;
/// A block is handed back at the first tick after this age, and never used past a second.
const RETURN_AFTER: u64 = SECOND - 2 * TICK;
/// How long a key that ran dry is left to refill before it is asked for again.
const MAX_PAUSE: u64 = 100;

/// Each plan and `burst` has a lease of its own.
pub(super) type LeaseKey = (StoredKey, StoredRule);
pub(super) type Leases = HashMap<LeaseKey, Lease>;

pub(super) struct Lease {
    holder: u64,
    /// The latest claim.
    claim: StoredClaim,
    /// Recent requests and their cost. Each tick halves both.
    requests: u64,
    demand: u64,
    /// The store's last answer, and when it was asked for.
    reading: Reading,
    granted: u64,
    asked_at: u64,
    /// It gave less than waiting requests needed.
    ran_dry: bool,
    /// What has been taken of `granted`, and not reported.
    used: u64,
    /// Changes with each report, after which a charge can only be given back in the store.
    receipt: u64,
    /// The one that is under way.
    renewing: Option<Renewal>,
    waiting: Vec<(Rc<Deciding>, u64)>,
}

impl Lease {
    fn new(claim: StoredClaim, holder: u64) -> Self {
        Self {
            holder,
            claim,
            requests: 0,
            demand: 0,
            reading: Reading::default(),
            granted: 0,
            asked_at: 0,
            ran_dry: false,
            used: 0,
            receipt: holder,
            renewing: None,
            waiting: Vec::new(),
        }
    }

    /// The store's reading `age` later, with what has been used here. `None` once the block has run
    /// out of time.
    fn reading(&self, age: u64) -> Option<Reading> {
        let spent = self
            .reading
            .spent
            .saturating_add(self.claim.terms.units(self.used));
        self.claim
            .terms
            .aged(
                Reading {
                    spent,
                    ..self.reading
                },
                age,
            )
            .filter(|_| age < SECOND)
    }

    fn balance(&self) -> u64 {
        self.renewing
            .map_or(self.granted, |renewal| renewal.kept)
            .saturating_sub(self.used)
    }

    /// Charges or refuses the claim, if the lease can tell.
    fn answer(&mut self, claim: &mut StoredClaim, now: u64) {
        let age = now.saturating_sub(self.asked_at);
        let Some(reading) = self.reading(age) else {
            return;
        };
        if self.balance() >= claim.cost.max(claim.needs) {
            self.used += claim.cost;
            claim.reading = reading;
            claim.outcome = Outcome::Charged;
            claim.receipt = self.receipt;
        } else if self.ran_dry && self.renewing.is_none() {
            // Refilling at most half of a bucket, so that the pause loses none of the rate.
            let pause = (claim.terms.capacity / 2)
                .checked_div(claim.terms.drain())
                .unwrap_or(0)
                .min(MAX_PAUSE);
            let spent = self
                .reading(if age < pause { 0 } else { age })
                .map_or(0, |reading| reading.spent);
            if !claim.fits(Reading { spent, ..reading }) {
                claim.reading = Reading { spent, ..reading };
                claim.outcome = Outcome::Exceeded;
            }
        }
    }

    fn wants_more(&self) -> bool {
        let runs_low = self.granted >= BUSY && self.balance() < self.granted / 2 && !self.ran_dry;
        self.renewing.is_none() && (runs_low || !self.waiting.is_empty())
    }

    /// Reports what was used, and asks for `wanted`.
    fn report(&mut self, wanted: u64, token: u64, now: u64) -> Renewal {
        let is_valid = self.reading(now.saturating_sub(self.asked_at)).is_some();
        let kept = if is_valid {
            self.balance().min(wanted)
        } else {
            0
        };
        let needed = self
            .waiting
            .iter()
            .fold(0u64, |sum, (_, needs)| sum.saturating_add(*needs));
        self.reading.spent = self
            .reading
            .spent
            .saturating_add(self.claim.terms.units(self.used));
        self.receipt = token;
        *self.renewing.insert(Renewal {
            token,
            held: self.granted,
            window_end: self.reading.window_end,
            used: std::mem::take(&mut self.used),
            kept,
            needed,
            wanted,
        })
    }

    fn accept(&mut self, (reading, granted): (Reading, u64), needed: u64, asked_at: u64) {
        if reading.window_end != self.reading.window_end && self.reading.window_end <= reading.now {
            self.used = 0;
        }
        self.reading = reading;
        self.granted = granted;
        self.asked_at = asked_at;
        self.ran_dry = granted < needed;
        self.renewing = None;
    }
}

impl StoredLimits {
    /// Counts the claim toward its key's demand.
    pub(super) fn note_demand(&self, claim: &StoredClaim) {
        let mut leases = self.leases.borrow_mut();
        let key = (claim.key, claim.terms);
        if leases.len() < MAX_LEASES || leases.contains_key(&key) {
            let lease = leases
                .entry(key)
                .or_insert_with(|| Lease::new(claim.clone(), self.token()));
            lease.claim = claim.clone();
            lease.requests += 1;
            lease.demand = lease.demand.saturating_add(claim.cost.max(claim.needs));
        }
    }

    /// Answers the claim from its lease if that can, and says whether the key is busy enough to
    /// have one.
    pub(super) fn answer_from_lease(self: &Rc<Self>, claim: &mut StoredClaim) -> bool {
        let key = (claim.key, claim.terms);
        let Some((is_busy, wants_more)) = self.leases.borrow_mut().get_mut(&key).map(|lease| {
            lease.answer(claim, self.now());
            (lease.requests >= BUSY, lease.wants_more())
        }) else {
            return false;
        };
        if wants_more {
            self.renew_if_low(key);
        }
        is_busy
    }

    /// Has the decision go on once the claim's lease has been renewed.
    pub(super) fn wait_for_lease(self: &Rc<Self>, claim: &StoredClaim, deciding: &Rc<Deciding>) {
        let key = (claim.key, claim.terms);
        if let Some(lease) = self.leases.borrow_mut().get_mut(&key) {
            lease
                .waiting
                .push((Rc::clone(deciding), claim.cost.max(claim.needs)));
        }
        self.renew_if_low(key);
    }

    /// Puts `cost` of a charge back, unless the store has been told of it.
    pub(super) fn give_back_to_lease(&self, claim: &StoredClaim, cost: u64) -> bool {
        let mut leases = self.leases.borrow_mut();
        if let Some(lease) = leases.get_mut(&(claim.key, claim.terms))
            && lease.receipt == claim.receipt
        {
            lease.used = lease.used.saturating_sub(cost);
            return true;
        }
        false
    }

    fn renew_if_low(self: &Rc<Self>, key: LeaseKey) {
        let wanted = self
            .leases
            .borrow()
            .get(&key)
            .filter(|lease| lease.wants_more())
            .map(|lease| lease.demand);
        if let Some(wanted) = wanted.filter(|_| self.resuming.get() != Some(key)) {
            self.renew(key, wanted.max(1));
        }
    }

    fn renew(self: &Rc<Self>, key: LeaseKey, wanted: u64) {
        let now = self.now();
        let mut leases = self.leases.borrow_mut();
        let Some(lease) = leases.get_mut(&key) else {
            return;
        };
        let renewal = lease.report(wanted, self.token(), now);
        let call = script::lease(lease.holder, renewal, &lease.claim, &self.zones);
        let limits = Rc::clone(self);
        drop(leases);
        let on_reply = move |reply: Result<_, _>| {
            limits.renewed(key, reply.and_then(script::read_lease), renewal, now)
        };
        if let Err(failure) = self.run(key.0, call, on_reply) {
            self.renewed(key, Err(failure), renewal, now);
        }
    }

    fn renewed(
        self: &Rc<Self>,
        key: LeaseKey,
        reply: Result<(Reading, u64)>,
        asked: Renewal,
        at: u64,
    ) {
        let mut leases = self.leases.borrow_mut();
        let Some(lease) = leases.get_mut(&key) else {
            return;
        };
        let waiting = std::mem::take(&mut lease.waiting);
        match &reply {
            Ok(grant) => {
                lease.accept(*grant, asked.needed, at);
                drop(leases);
                let mark = script::renewal_mark(key.0, asked.token, &self.zones);
                self.drop_mark(self.zones[key.0.zone].store, mark);
            }
            Err(failure) => {
                let ended = leases.remove(&key);
                drop(leases);
                if let Some(lease) = ended.filter(|it| it.granted > 0 || failure.may_have_run()) {
                    self.end_lease(&lease);
                }
            }
        }
        // Those that must wait again share the next renewal.
        let outer = self.resuming.replace(Some(key));
        for (deciding, _) in waiting {
            if reply.is_err() {
                deciding.fail(key.0);
            }
            self.advance(&deciding);
        }
        self.resuming.set(outer);
        self.renew_if_low(key);
    }

    /// For one whose renewal has no reply. The store would take all of its block for used.
    fn end_lease(self: &Rc<Self>, lease: &Lease) {
        let Some(renewal) = lease.renewing else {
            return;
        };
        let unused = lease.granted.saturating_sub(renewal.used + lease.used);
        let call = script::end_lease(lease.holder, renewal, unused, &lease.claim, &self.zones);
        self.tell(lease.claim.key, &call);
    }

    /// For a process that is exiting.
    pub(super) fn end_all_leases(self: &Rc<Self>) {
        for lease in self.leases.take().values() {
            self.end_lease(lease);
        }
    }

    /// Hands back the blocks that are `min_age` old, and forgets idle keys.
    fn return_leases(self: &Rc<Self>, min_age: u64) {
        let now = self.now();
        let mut due = Vec::new();
        self.leases.borrow_mut().retain(|&key, lease| {
            if lease.granted > 0
                && lease.renewing.is_none()
                && now.saturating_sub(lease.asked_at) >= min_age
            {
                due.push(key);
            }
            lease.requests /= 2;
            lease.demand /= 2;
            lease.requests > 0 || lease.granted > 0 || lease.renewing.is_some()
        });
        for key in due {
            self.renew(key, 0);
        }
    }

    pub(super) fn tend_leases(self: &Rc<Self>) {
        self.return_leases(RETURN_AFTER);
    }

    pub(super) fn return_all_leases(self: &Rc<Self>) {
        self.return_leases(0);
    }

    /// Has keys that ran dry asked for again.
    pub(super) fn forget_dry_leases(&self) {
        for lease in self.leases.borrow_mut().values_mut() {
            lease.ran_dry = false;
        }
    }
}
