//! A call to a model is charged when it ends. Until then it holds the most that it may use.
//!
//! A call that is [`Outcome::Held`] has what it needs at the least, but its whole hold does not fit.
//! It is first fitted to what is unspent. If other calls' holds still keep it out, it waits in the
//! zone's queue, where the first in a key's line tries again whenever a hold ends.

use super::{Driver, charge, queue};
use crate::claim::{ChargedTo, Claim};
use crate::identify::ModelCall;
use limit_id_limiter::claim::{Outcome, Wait};
use limit_id_limiter::hold::Hold;

/// Whether a refused stage has met nothing but holds. A call that has waited for them also waits for
/// their charges to clear, if that happens in the milliseconds that it has left.
pub fn is_only_held(claims: &[Claim<'_>], time_left: Option<u64>) -> bool {
    let clears_in_time = |claim: &Claim<'_>| {
        claim.hold.is_some() && time_left.is_some_and(|it| claim.wait() < Wait::Milliseconds(it))
    };
    let mut refused = claims.iter().filter(|it| it.is_refused() && !it.dry_run);
    refused.all(|claim| match claim.outcome {
        Outcome::Exceeded => clears_in_time(claim),
        outcome => outcome == Outcome::Held,
    })
}

/// For a call that waits in a draining worker. One whose zone was replaced would miss what the new
/// workers have charged, so it is refused as held, and its retry goes to them.
pub fn refuse_if_replaced<'r>(driver: impl Driver<'r>, claims: &mut [Claim<'r>]) -> bool {
    let is_replaced = |it: &&mut Claim<'r>| {
        it.hold.is_some() && it.tag.place.is_some() && driver.is_replaced(&it.tag.limit.zone)
    };
    let refused = claims.iter_mut().find(is_replaced);
    refused.map(|claim| claim.outcome = Outcome::Held).is_some()
}

/// Makes the holds as small as what is unspent asks for. Whether all that were read fit now.
pub fn fit(call: &ModelCall<'_>, claims: &mut [Claim<'_>]) -> bool {
    let is_read = |claim: &Claim<'_>| claim.has_reading() && !claim.dry_run;
    let read = claims.iter().filter(|claim| is_read(claim));
    let cap = lowest_cap(call, read, Claim::unspent);
    let mut all_fit = true;
    for claim in claims {
        call.size_hold(claim, cap, is_read(claim).then(|| claim.unspent()));
        if is_read(claim) && claim.is_refused() {
            if claim.outcome == Outcome::Held && claim.hold_fits() {
                claim.outcome = Outcome::Uncharged;
            } else {
                all_fit = false;
            }
        }
    }
    all_fit
}

/// Makes them whole again after a wait, in which a window may have ended.
pub fn restore(call: &ModelCall<'_>, claims: &mut [Claim<'_>]) {
    for claim in claims {
        call.size_hold(claim, None, None);
    }
}

/// For a stage that has passed: the cap that its holds pay for, if that is below the call's.
pub fn fitted_cap(call: &ModelCall<'_>, claims: &[Claim<'_>]) -> Option<u64> {
    let amount = |claim: &Claim<'_>| claim.hold.map_or(0, |hold| hold.amount.get());
    lowest_cap(call, claims.iter().filter(|it| !it.dry_run), amount)
}

fn lowest_cap<'c, 'r: 'c>(
    call: &ModelCall<'_>,
    claims: impl Iterator<Item = &'c Claim<'r>>,
    budget: impl Fn(&Claim<'r>) -> u64,
) -> Option<u64> {
    claims
        .filter_map(|claim| call.cap_within(claim, budget(claim)))
        .min()
}

/// For a stage that has passed.
pub fn note_taken<'r>(driver: impl Driver<'r>, claims: &mut [Claim<'r>]) {
    for claim in claims {
        let Some(hold) = claim.hold else { continue };
        // A dry run would have been fitted too, and then waited only for others.
        if claim.dry_run && hold.is_taken() && hold.others.get() > 0 {
            claim.tag.has_waited = !claim.hold_fits();
        }
        if hold.is_lost() {
            let fault = "too many calls are running to note what this one holds";
            driver.fault(Some(&claim.tag.limit.zone), format_args!("{fault}"));
        }
    }
}

/// The location that refuses a call may not be its first. It then pays only for the tries that timed
/// out before.
#[cold]
pub fn end_for_refusal<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>) {
    let taken = claim.hold.filter(|hold| hold.is_taken());
    let cost = |hold: &Hold<'_>| driver.cost_of_timeouts(&claim.tag.limit.zone, hold.amount.get());
    match taken.map_or(0, cost) {
        0 => charge::give_back(driver, std::slice::from_mut(claim), |_| true),
        cost => replace_by_charge(driver, claim, cost),
    }
}

/// The hold ends last, so that no other call can miss both.
pub fn replace_by_charge<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>, cost: u64) {
    charge::amend(driver, claim, cost);
    driver.hold_until_passed_on(claim);
    release(driver, claim);
}

/// Lets the claim's hold go, if it has one, and calls the next waiter.
#[inline]
pub fn release<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>) {
    if let Some(hold) = claim.hold.filter(|hold| hold.is_taken()) {
        hold.release(claim.id, driver.process());
        if let ChargedTo::Store { receipt } = claim.tag.charged_to {
            driver.release_in_store(claim, receipt);
        }
        queue::call_next(driver, claim);
    }
}
