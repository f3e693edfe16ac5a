//! Slots of a zone that a reload has resized. Its draining workers know only the table that was
//! replaced, so until they have gone each slot is taken there too, and must fit both.

use super::{Driver, charge};
use crate::claim::Claim;
use limit_id_limiter::{
    claim::{self, Outcome},
    decide::{self, Verdict},
    table::Table,
};

/// A concurrency table of an earlier configuration.
#[derive(Clone, Copy)]
pub struct Replaced<'r> {
    pub table: &'r Table<'r>,
    /// Whether a worker is left that knows no later one.
    pub is_in_use: bool,
}

/// For claims that have just been decided. One that does not fit a replaced table is refused.
#[inline]
pub fn take_slots<'r>(driver: impl Driver<'r>, claims: &mut [Claim<'r>], verdict: &mut Verdict) {
    let before = *verdict;
    for claim in claims.iter_mut() {
        if !claim.holds_slot() || claim.outcome != Outcome::Charged {
            continue;
        }
        // Whether or not it fits, so that giving a claim back is the same in all tables.
        let Some(taken) = take(driver, claim, claim.cost) else {
            continue;
        };
        claim.reading.spent = claim.reading.spent.max(taken);
        if claim.needs > 0 && taken + claim.needs > claim.rule.capacity() {
            let cost = claim.cost;
            charge::amend(driver, claim, 0);
            claim.cost = cost;
            claim.outcome = Outcome::Exceeded;
            verdict.note_refusal(claim.dry_run);
        }
    }
    if *verdict != before {
        charge::give_back(driver, claims, |claim| !verdict.admits(claim.dry_run));
    }
}

/// Gives the most that any replaced table had in flight before.
fn take<'r>(driver: impl Driver<'r>, claim: &Claim<'r>, cost: u64) -> Option<u64> {
    let take_in = |replaced: Replaced<'r>| {
        let mut twin = [claim::Claim::new(
            (),
            replaced.table,
            claim.rule,
            claim.id,
            cost,
        )];
        twin[0].needs = 0;
        decide::decide(&mut twin, driver.clock(), driver.process());
        twin[0].reading.spent
    };
    let tables = driver.replaced_tables(&claim.tag.limit.zone);
    tables.filter(|it| it.is_in_use).map(take_in).max()
}

/// Before a charged slot gets this cost.
#[inline]
pub fn amend_slot<'r>(driver: impl Driver<'r>, claim: &Claim<'r>, cost: u64) {
    if cost > claim.cost {
        take(driver, claim, cost - claim.cost);
        return;
    }
    // Also in those that this worker is done with, because a later one may still read them.
    for Replaced { table, .. } in driver.replaced_tables(&claim.tag.limit.zone) {
        table.release(claim.id, claim.cost - cost, driver.process());
    }
}
