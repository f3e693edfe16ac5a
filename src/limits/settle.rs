//! From the response to the final cost: refunds, `settle=` and freed slots.

use super::ctx::Ctx;
use super::{Limits, Zone, calls, stored, usage, waiting};
use crate::llm;
use crate::nginx::{self, Interest, OutOfMemory, Request, ResponseEvent, Source};
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::decide;
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{Block, Limit, Stage};
use limit_id_policy::identify::{counted_cost, names_one_account};
use limit_id_policy::settle::{Duties, Occasion, cost_so_far, final_cost, is_cancelled};

/// Before anything is charged, so that it is sure to be settled.
#[inline(always)]
pub fn arrange<'r>(
    request: Request<'r>,
    ctx: &Ctx<'r>,
    block: &'r Block,
    stage: Stage,
) -> Result<(), OutOfMemory> {
    ctx.settings.set(Some(&block.settings));
    let Duties {
        adds_headers,
        needs_status,
        acts_at_end,
        meters,
    } = block.duties(stage);
    if meters {
        llm::watch(request, calls::on_bill)?;
    }
    if adds_headers {
        request.observe::<Limits>(Interest::Filter)?;
    }
    if needs_status {
        request.observe::<Limits>(Interest::Outcome)?;
    }
    if acts_at_end {
        request.observe::<Limits>(Interest::Logged)
    } else {
        Ok(())
    }
}

#[inline]
pub fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
    let Some(ctx) = request.ctx::<Limits>() else {
        return;
    };
    match (event, ctx.answer.get()) {
        // Before the client sees the status, so that its next request finds the refund made.
        (ResponseEvent::Outcome(outcome), None) => {
            cancel(request, ctx, Occasion::Answered(outcome.status));
            count_and_forgive(request, ctx, outcome);
        }
        (ResponseEvent::End, _) => waiting::abandon(request, ctx),
        (ResponseEvent::Done, None) if Ctx::of(request).is_ok() => {
            cancel(request, ctx, Occasion::Ended);
            settle(request, ctx, cost_so_far);
        }
        (ResponseEvent::Logged, _) if !request.brief::<Limits>().is_empty() => {
            free_slots_of_brief(request)
        }
        (ResponseEvent::Logged, None) => {
            cancel(request, ctx, Occasion::Ended);
            settle(request, ctx, final_cost);
            calls::count_call(request, ctx);
        }
        // A refusal has given back all that it should.
        _ => {}
    }
    if matches!(event, ResponseEvent::Logged) && ctx.is_counted_alone.get() {
        ctx.with_claims(|claims| stored::note_unsent(request, claims));
    }
    let is_reported = |claim: &Claim<'_>| claim.tag.limit.zone.report_size.is_some();
    if matches!(event, ResponseEvent::Logged)
        && ctx.with_claims(|claims| claims.iter().any(is_reported))
    {
        usage::note(request, ctx);
    }
}

#[inline]
fn free_slots_of_brief(request: Request<'_>) {
    for claim in request
        .brief::<Limits>()
        .iter()
        .filter(|claim| claim.holds_slot())
    {
        let mut slot = claim.claim(());
        decide::amend(&mut slot, 0, nginx::clock(), nginx::process());
        if let Some(queue) = claim
            .limit
            .tag
            .queue
            .as_ref()
            .filter(|queue| !queue.is_idle(request.cycle()))
        {
            queue.hand_on(request.cycle(), slot.id, None);
        }
    }
    request.drop_brief();
}

fn count_and_forgive<'r>(request: Request<'r>, ctx: &Ctx<'r>, outcome: nginx::Outcome) {
    for index in 0..ctx.claim_count() {
        let (limit, id) = ctx.with_claims(|claims| (claims[index].tag.limit, claims[index].id));
        if limit.count.has(outcome.status) {
            let cost = counted_cost(request, limit);
            ctx.with_claims(|claims| amend(request, &mut claims[index], cost));
        }
        let is_fresh = || request.source() == Source::Application && !outcome.is_cached;
        let is_alone = |claims: &mut [Claim<'r>]| {
            claims
                .iter()
                .filter(|it| std::ptr::eq(it.tag.limit, limit))
                .count()
                == 1
        };
        if limit.forgive.has(outcome.status)
            && is_fresh()
            && ctx.with_claims(is_alone)
            && names_one_account(request, &limit.zone)
        {
            let zone = Zone::of(request, &limit.zone);
            zone.forgive(request.cycle(), id);
            // The store's own line and metric tell of a failure.
            zone.stored
                .iter()
                .for_each(|stored| _ = stored.forgive(id, u64::MAX, drop));
            ctx.with_claims(|claims| claims[index].outcome = Outcome::Uncharged);
        }
    }
}

/// Before another upstream takes the place of one whose answer may have named the cost.
pub fn settle_so_far<'r>(request: Request<'r>, ctx: &Ctx<'r>) {
    if request.has_had_upstream() {
        settle(request, ctx, cost_so_far);
    }
}

#[inline]
fn settle<'r>(
    request: Request<'r>,
    ctx: &Ctx<'r>,
    read_cost: impl Fn(Request<'r>, &Limit) -> Option<u64>,
) {
    if ctx.with_claims(|claims| claims.iter().all(|claim| claim.tag.limit.settle.is_none())) {
        return;
    }
    // A variable is read with the claims in place, in case it depends on them.
    for index in 0..ctx.claim_count() {
        let Some(cost) = read_cost(request, ctx.with_claims(|claims| claims[index].tag.limit))
        else {
            continue;
        };
        ctx.with_claims(|claims| {
            let claim = &mut claims[index];
            let least = if std::mem::replace(&mut claim.tag.is_settled, true) {
                claim.cost
            } else {
                0
            };
            amend(request, claim, cost.max(least));
        });
    }
}

#[inline]
pub fn cancel(request: Request<'_>, ctx: &Ctx<'_>, occasion: Occasion) {
    cancel_from(request, ctx, 0, |claim| is_cancelled(claim, occasion));
}

/// Takes back for good the charges of those claims from the `start`th on that are `chosen`.
#[inline]
pub fn cancel_from(
    request: Request<'_>,
    ctx: &Ctx<'_>,
    start: usize,
    mut chosen: impl FnMut(&Claim<'_>) -> bool,
) {
    ctx.with_claims(|claims| {
        for claim in claims[start..]
            .iter_mut()
            .filter(|claim| claim.outcome == Outcome::Charged && chosen(claim))
        {
            let cost = claim.cost;
            amend(request, claim, 0);
            (claim.cost, claim.outcome) = (cost, Outcome::Uncharged);
            waiting::hand_on(request, claim);
        }
    });
}

pub fn amend(request: Request<'_>, claim: &mut Claim<'_>, cost: u64) {
    match claim.tag.receipt {
        _ if claim.outcome != Outcome::Charged || claim.cost == cost => {}
        0 => decide::amend(claim, cost, nginx::clock(), nginx::process()),
        _ => stored::amend(request, claim, cost),
    }
}
