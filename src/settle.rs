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

/// Takes a charge back for good.
pub fn cancel(charge: &mut Charge<'_>) {
    if charge.outcome == Outcome::Charged {
        let cost = charge.cost;
        amend(charge, 0);
        (charge.cost, charge.outcome) = (cost, Outcome::Uncharged);
    }
}

/// After a refusal, earlier stages keep only their rate charges, which paid for work already done.
#[inline]
pub fn after_refusal(context: &Context<'_>) {
    context.with_charges(|charges| {
        charges
            .iter_mut()
            .filter(|charge| charge.outcome == Outcome::Charged && charge.rule.kind() != Kind::Rate)
            .for_each(cancel);
    });
}

/// Before the client sees the status, so that its next request finds the refund made.
pub fn refund(request: Request<'_>, context: &Context<'_>) {
    let status = request.status();
    context
        .with_charges(|charges| charges.iter_mut().filter(|charge| charge.tag.limit.refunds(status)).for_each(cancel));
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
    context.with_charges(|charges| {
        charges.iter_mut().filter(|charge| charge.rule.kind() == Kind::Concurrency).for_each(cancel)
    });
}
