//! From the response to the final cost: refunds, settlements and freed slots.

use crate::context::{Charge, Context};
use crate::nginx::{self, Request};
use crate::store;
use limit_id_engine::claim::Outcome;
use limit_id_engine::decide;
use limit_id_engine::rule::{Kind, MAX_COUNT};

fn amend(charge: &mut Charge<'_>, cost: u64) {
    if charge.outcome == Outcome::Charged && charge.cost != cost {
        if charge.tag.receipt.is_local() {
            decide::amend(charge, cost, nginx::clock(), nginx::process());
        } else {
            store::amend(charge, cost);
            charge.cost = cost;
        }
    }
}

/// Takes back for good those of the charges from the `start`th on that are `chosen`.
#[inline]
pub fn cancel_from(context: &Context<'_>, start: usize, chosen: impl Fn(&Charge<'_>) -> bool) {
    context.with_charges(|charges| {
        for charge in charges[start..].iter_mut().filter(|charge| charge.outcome == Outcome::Charged && chosen(charge))
        {
            let cost = charge.cost;
            amend(charge, 0);
            (charge.cost, charge.outcome) = (cost, Outcome::Uncharged);
        }
    });
}

/// After a refusal, earlier stages keep only their rate charges, which paid for work already done.
#[inline]
pub fn after_refusal(context: &Context<'_>) {
    cancel_from(context, 0, |charge| charge.rule.kind() != Kind::Rate);
}

/// Before the client sees the status, so that its next request finds the refund made.
pub fn refund(request: Request<'_>, context: &Context<'_>) {
    cancel_from(context, 0, |charge| charge.tag.limit.refunds(request.status()));
}

/// As the request is logged: also for a client that left before any response.
pub fn finish(request: Request<'_>, context: &Context<'_>) {
    if context.answer.get().is_some() {
        return;
    }
    refund(request, context);
    // A variable is read with the charges in place, in case it depends on them.
    for index in 0..context.with_charges(|charges| charges.len()) {
        let settle = context.with_charges(|charges| charges[index].tag.limit.settle);
        if let Some(cost) = settle.and_then(|variable| final_cost(request.variable(variable))) {
            context.with_charges(|charges| amend(&mut charges[index], cost));
        }
    }
}

/// A fraction is rounded up, and a cost past the largest is the largest.
fn final_cost(text: &[u8]) -> Option<u64> {
    let cost: f64 = str::from_utf8(text).ok()?.trim().parse().ok()?;
    (cost.is_finite() && cost >= 0.0).then(|| (cost.ceil() as u64).min(MAX_COUNT))
}

pub fn free_slots(context: &Context<'_>) {
    cancel_from(context, 0, |charge| charge.rule.kind() == Kind::Concurrency);
}
