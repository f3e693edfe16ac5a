//! Changing what a claim costs after it was charged.

use super::claims::Claims;
use super::{Driver, holds, queue, replaced, store};
use crate::claim::{ChargedTo, Claim, Role};
use crate::config::Limit;
use crate::identify::{counted_cost, names_one_account};
use limit_id_limiter::{claim::Outcome, decide, rule::Kind};
use std::cell::RefCell;

/// All but a rate of requests. That has paid for work that is already done.
#[inline]
pub fn is_refunded_on_refusal(claim: &Claim<'_>) -> bool {
    claim.rule.kind() != Kind::Rate || claim.tag.limit.is_metered()
}

pub fn amend<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>, cost: u64) {
    if claim.outcome != Outcome::Charged || claim.cost == cost {
        if claim.tag.charged_to == ChargedTo::Nowhere {
            claim.cost = cost;
        }
        return;
    }
    if claim.holds_slot() {
        replaced::amend_slot(driver, claim, cost);
    }
    if claim.tag.charged_to == ChargedTo::Zone {
        decide::amend(claim, cost, driver.clock(), driver.process());
    } else {
        store::amend(driver, claim, cost);
    }
}

/// Takes back the charges of the `chosen` claims for good. A slot goes to the next waiter.
#[inline]
pub fn give_back<'r>(
    driver: impl Driver<'r>,
    claims: &mut [Claim<'r>],
    chosen: impl Fn(&Claim<'r>) -> bool,
) {
    for claim in claims {
        if claim.outcome == Outcome::Charged && chosen(claim) {
            // The headers still tell what it would have cost.
            let cost = claim.cost;
            amend(driver, claim, 0);
            claim.cost = cost;
            claim.outcome = Outcome::Uncharged;
            // One that waits for holds keeps its place while it tries again.
            if claim.hold.is_some() {
                holds::release(driver, claim);
            } else {
                queue::hand_on(driver, claim);
            }
        }
    }
}

/// `settle=`. Its variable may be made of ours, so the claims are not borrowed while it is read.
#[inline]
pub fn settle<'r, D: Driver<'r>>(
    driver: D,
    claims: &RefCell<Claims<'r>>,
    read_cost: impl Fn(D, &Limit) -> Option<u64>,
) {
    let last = claims
        .borrow()
        .iter()
        .rposition(|it| it.tag.limit.settle.is_some());
    for index in 0..last.map_or(0, |last| last + 1) {
        let limit = claims.borrow()[index].tag.limit;
        let Some(cost) = read_cost(driver, limit) else {
            continue;
        };
        let claim = &mut claims.borrow_mut()[index];
        let least = if claim.tag.is_settled { claim.cost } else { 0 };
        claim.tag.is_settled = true;
        amend(driver, claim, cost.max(least));
    }
}

/// `refund=`, `count=` and `forgive=`, for the limits that are `chosen`.
pub fn follow_status<'r>(
    driver: impl Driver<'r>,
    claims: &RefCell<Claims<'r>>,
    status: u16,
    is_fresh: bool,
    chosen: impl Fn(&Limit) -> bool,
) {
    give_back(driver, &mut claims.borrow_mut(), |claim| {
        claim.tag.limit.refund.has(status) && chosen(claim.tag.limit)
    });
    let count = claims.borrow().len();
    for index in 0..count {
        let limit = claims.borrow()[index].tag.limit;
        if !chosen(limit) {
            continue;
        }
        if limit.refund.has(status) {
            // For one that is charged nowhere. Any other has been given back above.
            amend(driver, &mut claims.borrow_mut()[index], 0);
        }
        if limit.count.has(status) {
            let cost = counted_cost(driver, limit);
            amend(driver, &mut claims.borrow_mut()[index], cost);
        }
        if !is_fresh || !limit.forgive.has(status) {
            continue;
        }
        // With several values, one good password would clear them all.
        let is_of_limit = |claim: &&Claim<'r>| {
            std::ptr::eq(claim.tag.limit, limit) && !matches!(claim.tag.role(), Role::Apart)
        };
        let values = claims.borrow().iter().filter(is_of_limit).count();
        if values == 1 && names_one_account(driver, &limit.zone) {
            let claim = &mut claims.borrow_mut()[index];
            driver.forgive(&limit.zone, claim.id);
            holds::release(driver, claim);
            claim.outcome = Outcome::Uncharged;
        }
    }
}
