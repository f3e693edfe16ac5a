//! A request's stored claims: asking, waiting, and `on_error` for those that get no answer.

use super::{OnError, Stored};
use crate::config::Zone;
use crate::context::Charge;
use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::claim::Reading;
use limit_id_engine::clock::SECOND;
use limit_id_engine::decide::{self, Verdict};
use limit_id_store::{Ask, Decision, MAX_ROUND_TRIPS};
use std::cell::Cell;

/// Where a charge was made. The default is the zone's local table.
#[derive(Clone, Copy, Default)]
pub struct Receipt(u64);

impl Receipt {
    pub fn is_local(self) -> bool {
        self.0 == 0
    }
}

/// In a request's `Context`.
#[derive(Default)]
pub struct Waiting<'r>(Cell<Option<&'r Pending>>);

/// Dropped with the request, which releases the slots of a decision that nobody took.
struct Pending {
    decision: Cell<Option<Decision>>,
    /// Only met if the store's thread does not even time its calls out.
    deadline: u64,
}

#[derive(Clone, Copy)]
pub enum Progress {
    /// `decide` is called again with the same claims once the request is woken, or after so many milliseconds.
    Waiting(u64),
    /// Every claim has its reading and outcome. One that was never asked, or passes under
    /// `on_error=allow`, keeps `reading.now == 0` and `Outcome::Uncharged`.
    Decided(Verdict),
    /// The store of this enforced zone is down with `on_error=deny`.
    Denied(&'static Zone),
}

fn stored(claim: &Charge<'_>) -> Option<Stored> {
    claim.tag.limit.zone.stored
}

/// Decides a stage's stored claims, which may be of several stores, by zone name and then id. `verdict`
/// is that of the local claims, which are reserved. The result includes it, and the caller gives back
/// the charges that it does not admit.
pub fn decide<'r>(
    request: Request<'r>,
    waiting: &Waiting<'r>,
    claims: &mut [Charge<'r>],
    verdict: Verdict,
) -> Progress {
    let pending = waiting.0.take();
    let decision = pending.map_or_else(|| ask(claims, verdict), |pending| pending.decision.take());
    let answers = decision.as_ref().and_then(Decision::take);
    if answers.is_none()
        && let Some(decision) = decision
    {
        let now = nginx::clock().steady;
        let deadline = pending.map_or_else(|| now + patience(claims), |pending| pending.deadline);
        if now < deadline && wait(request, waiting, decision, deadline).is_ok() {
            return Progress::Waiting(deadline - now);
        }
    }
    conclude(claims, &answers.unwrap_or_default(), verdict)
}

fn ask(claims: &[Charge<'_>], verdict: Verdict) -> Option<Decision> {
    let (limits, clock) = (stored(claims.first()?)?.store.limits().ok()?, nginx::clock());
    let mut asks = Vec::with_capacity(claims.len());
    for claim in claims {
        let Stored { store, index } = stored(claim)?;
        if store.health.has_new_pardon() {
            limits.forget_refusals();
        }
        asks.push(Ask::new(index, claim, clock));
    }
    Some(limits.decide(asks, verdict))
}

fn patience(claims: &[Charge<'_>]) -> u64 {
    let longest = claims.iter().filter_map(stored).map(|stored| stored.store.timeout).max();
    MAX_ROUND_TRIPS * longest.unwrap_or(0) + SECOND
}

fn wait<'r>(request: Request<'r>, waiting: &Waiting<'r>, decision: Decision, deadline: u64) -> Result<(), OutOfMemory> {
    let waker = request.waker()?;
    decision.when_done(move || waker.wake());
    waiting.0.set(Some(request.pool().keep(Pending { decision: Cell::new(Some(decision)), deadline })?));
    Ok(())
}

/// A claim without an answer has failed.
fn conclude(claims: &mut [Charge<'_>], answers: &[Ask], mut verdict: Verdict) -> Progress {
    let (mut on_this_node, mut denied) = (Vec::new(), None);
    for (index, claim) in claims.iter_mut().enumerate() {
        if let Some(answer) = answers.get(index).filter(|answer| !answer.failed) {
            (claim.reading, claim.outcome) = (answer.reading, answer.outcome);
            claim.tag.receipt = Receipt(answer.receipt.max(1));
            if claim.is_refused() {
                verdict.note_refusal(claim.dry_run);
            }
            continue;
        }
        claim.reading = Reading::default();
        match stored(claim).and_then(|stored| stored.store.on_error) {
            None | Some(OnError::Local) => on_this_node.push(index),
            Some(OnError::Deny) if !claim.dry_run => denied = denied.or(Some(claim.tag.limit.zone)),
            Some(OnError::Deny | OnError::Allow) => {}
        }
    }
    // A refusal tells the caller more than a 503 would.
    if let Some(zone) = denied.filter(|_| !verdict.refused) {
        return Progress::Denied(zone);
    }
    if !on_this_node.is_empty() && !verdict.refused {
        decide_on_this_node(claims, &on_this_node, &mut verdict);
    }
    Progress::Decided(verdict)
}

#[cold]
fn decide_on_this_node(claims: &mut [Charge<'_>], indices: &[usize], verdict: &mut Verdict) {
    let mut local: Vec<Charge<'_>> = indices.iter().map(|&index| claims[index]).collect();
    decide::decide(&mut local, nginx::clock(), nginx::process());
    for (&index, claim) in indices.iter().zip(local) {
        if claim.is_refused() {
            verdict.note_refusal(claim.dry_run);
        }
        claims[index] = claim;
    }
}

/// Changes what a charge with a store's receipt costs, from `charge.cost`.
pub fn amend(charge: &Charge<'_>, cost: u64) {
    let Some(Stored { store, index }) = stored(charge) else { return };
    if let Ok(limits) = store.limits() {
        let mut ask = Ask::new(index, charge, nginx::clock());
        ask.receipt = charge.tag.receipt.0;
        limits.amend(&ask, cost);
    }
}
