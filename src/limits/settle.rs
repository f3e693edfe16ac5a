//! From the response to the final cost: refunds, `settle=` and freed slots.

use super::ctx::Ctx;
use super::{Limits, stored};
use crate::nginx::{self, Interest, OutOfMemory, Request, ResponseEvent};
use limit_id_engine::claim::Outcome;
use limit_id_engine::decide;
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{Block, Stage};
use limit_id_policy::settle::{Duties, Occasion, final_cost, is_cancelled};

/// Before anything is charged, so that it is sure to be settled.
#[inline(always)]
pub fn arrange<'r>(request: Request<'r>, ctx: &Ctx<'r>, block: &'r Block, stage: Stage) -> Result<(), OutOfMemory> {
    ctx.settings.set(Some(&block.settings));
    let Duties { adds_headers, refunds, acts_at_end } = block.duties(stage);
    if adds_headers {
        request.observe::<Limits>(Interest::Filter)?;
    }
    if refunds {
        request.observe::<Limits>(Interest::Head)?;
    }
    if acts_at_end { request.observe::<Limits>(Interest::Logged) } else { Ok(()) }
}

#[inline]
pub fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
    let Some(ctx) = request.ctx::<Limits>() else { return };
    match (event, ctx.answer.get()) {
        // Before the client sees the status, so that its next request finds the refund made.
        (ResponseEvent::Head, None) => cancel(request, ctx, Occasion::Answered(request.status())),
        (ResponseEvent::Logged, None) => finish(request, ctx),
        // A refusal has given back all that it should.
        _ => {}
    }
}

/// Also for a client that left before any response.
fn finish<'r>(request: Request<'r>, ctx: &Ctx<'r>) {
    let (answered, mut has_final_costs) = (Occasion::Answered(request.status()), false);
    cancel_from(request, ctx, 0, |claim| {
        has_final_costs |= claim.tag.limit.settle.is_some();
        is_cancelled(claim, Occasion::Ended) || is_cancelled(claim, answered)
    });
    // A variable is read with the claims in place, in case it depends on them.
    for index in (0..ctx.claim_count()).take_while(|_| has_final_costs) {
        if let Some(cost) = final_cost(request, ctx.with_claims(|claims| claims[index].tag.limit)) {
            ctx.with_claims(|claims| amend(request, &mut claims[index], cost));
        }
    }
}

#[inline]
pub fn cancel(request: Request<'_>, ctx: &Ctx<'_>, occasion: Occasion) {
    cancel_from(request, ctx, 0, |claim| is_cancelled(claim, occasion));
}

/// Takes back for good the charges of those claims from the `start`th on that are `chosen`.
#[inline]
pub fn cancel_from(request: Request<'_>, ctx: &Ctx<'_>, start: usize, mut chosen: impl FnMut(&Claim<'_>) -> bool) {
    ctx.with_claims(|claims| {
        for claim in claims[start..].iter_mut().filter(|claim| claim.outcome == Outcome::Charged && chosen(claim)) {
            let cost = claim.cost;
            amend(request, claim, 0);
            (claim.cost, claim.outcome) = (cost, Outcome::Uncharged);
        }
    });
}

fn amend(request: Request<'_>, claim: &mut Claim<'_>, cost: u64) {
    match claim.tag.receipt {
        _ if claim.outcome != Outcome::Charged || claim.cost == cost => {}
        0 => decide::amend(claim, cost, nginx::clock(), nginx::process()),
        _ => stored::amend(request, claim, cost),
    }
}
