//! Sending a request's claims to their stores.

use super::Zone;
use crate::keyval::{self, KeyvalZone};
use crate::nginx::{self, Request, Stop, Waker};
use crate::store::{self, StoredZone};
use crate::task;
use limit_id_limiter::claim::StoreAnswer;
use limit_id_limiter::clock::SECOND;
use limit_id_policy::{
    admission::Admission,
    claim::{ChargedTo, Claim},
    identify::{Copied, Lookup},
};
use limit_id_store::{Decision, MAX_ROUND_TRIPS, StoredClaim, StoredLimits};
use std::cell::Cell;
use std::rc::Rc;

/// Dropping it before its answers are taken gives back the slots and holds that it took.
pub struct StoreCall {
    decision: Decision,
    /// Only met if the store's thread does not even time its calls out.
    deadline: u64,
}

fn zone_of<'r>(request: Request<'r>, claim: &Claim<'_>) -> Option<&'r StoredZone> {
    Zone::of(request, &claim.tag.limit.zone).stored.as_deref()
}

impl StoreCall {
    /// The claims may be of several stores. `None` if this worker can use none.
    pub fn send(request: Request<'_>, admission: &Admission<'_>) -> Option<Self> {
        let (claims, verdict) = admission.stored_claims()?;
        let limits = store::limits().ok()?;
        let clock = nginx::clock();
        let mut stored = Vec::with_capacity(claims.len());
        let mut timeout = 0;
        for claim in claims.iter() {
            let zone = zone_of(request, claim)?;
            if zone.store.has_new_pardon(request.cycle()) {
                limits.forget_refusals();
            }
            zone.carry(request.cycle(), &limits, claim.id);
            let mut sent = StoredClaim::new(zone.index, claim, clock);
            sent.is_provisional |= claim.tag.limit.is_metered();
            sent.must_ask = claim.tag.limit.queue.is_some() || claim.tag.limit.only_reads;
            if sent.must_ask && !claim.dry_run {
                let queue = Zone::of(request, &claim.tag.limit.zone).queue.as_ref();
                sent.contender = queue.map(|queue| queue.contender(request.cycle(), claim.id));
            }
            stored.push(sent);
            timeout = timeout.max(zone.store.timeout);
        }
        Some(Self {
            decision: limits.decide(stored, verdict),
            deadline: clock.steady + MAX_ROUND_TRIPS * timeout + SECOND,
        })
    }

    /// `None` while they are still to come.
    pub fn answers(&self) -> Option<Vec<Option<StoreAnswer>>> {
        match self.decision.take() {
            Some(claims) => Some(claims.iter().map(StoredClaim::answer).collect()),
            None if nginx::clock().steady >= self.deadline => {
                self.decision.give_up();
                Some(Vec::new())
            }
            None => None,
        }
    }

    pub fn wake_when_done(&self, waker: Waker) -> Stop {
        self.decision.when_done(move || waker.wake());
        Stop::wait(self.deadline.saturating_sub(nginx::clock().steady))
    }
}

/// This worker's link to the stores, and the index by which that knows the claim's zone.
pub fn link_of(request: Request<'_>, claim: &Claim<'_>) -> Option<(Rc<StoredLimits>, usize)> {
    Some((store::limits().ok()?, zone_of(request, claim)?.index))
}

/// Changes the cost of a claim that a store has charged.
pub fn amend(request: Request<'_>, claim: &Claim<'_>, cost: u64) {
    if let ChargedTo::Store { receipt } = claim.tag.charged_to
        && let Some((limits, zone)) = link_of(request, claim)
    {
        let mut stored = StoredClaim::new(zone, claim, nginx::clock());
        stored.receipt = receipt;
        limits.amend(&stored, cost);
        if cost < claim.cost {
            note_refund(request, claim);
        }
    }
}

pub fn note_refund(request: Request<'_>, claim: &Claim<'_>) {
    if let Some(zone) = zone_of(request, claim) {
        zone.note_refund(request.cycle(), claim.id);
    }
}

pub fn copy_of<'r>(request: Request<'r>, copied: Copied<'_>) -> Option<&'r Rc<KeyvalZone>> {
    match copied {
        Copied::Overrides(zone) => Zone::of(request, zone).overrides.as_ref(),
        Copied::Confirmed(key) => keyval::confirmed(request.cycle(), key),
    }
}

/// Fetches a request's keys into the node's copy. It holds whether the store has answered, once
/// that is known.
pub struct LookupCall(Rc<Cell<Option<bool>>>);

impl LookupCall {
    /// With the wait for its reply. `None` if it has failed at once.
    pub fn send(request: Request<'_>, lookup: &Lookup<'_>, waker: Waker) -> Option<(Self, Stop)> {
        let copy = Rc::clone(copy_of(request, lookup.of)?);
        let wait = Stop::wait(copy.timeout() + SECOND);
        let call = Self(Rc::default());
        let (ids, result) = (lookup.ids.to_vec(), Rc::downgrade(&call.0));
        task::spawn(async move {
            let is_answered = copy.fetch_keys(&ids).await.is_ok();
            if let Some(result) = result.upgrade() {
                result.set(Some(is_answered));
                waker.wake();
            }
        });
        call.0.get().is_none().then_some((call, wait))
    }

    pub fn is_answered(&self) -> bool {
        self.0.get() == Some(true)
    }
}
