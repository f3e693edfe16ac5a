//! A stage's claims on zones with `store=`: taking the store's answers, and doing without them.
//!
//! The node keeps its own copy of what the store has charged, to go on from there in an outage:
//! counts in the table `seen`, and slots in the zone's own. What it counts alone also goes into
//! `unsent`, from where the driver sends it ahead of any later call about that key.

use super::{Driver, OnError, holds};
use crate::claim::{ChargedTo, Claim};
use crate::config::Zone;
use limit_id_limiter::{
    abuse::{follow_ban, hand_over_ban},
    claim::{Outcome, Reading, StoreAnswer},
    decide::{self, Verdict},
    lock::Word,
    table::Table,
};
use std::sync::atomic::Ordering::SeqCst;

/// A stage's stored claims follow its local ones.
#[inline]
pub fn local_count(claims: &[Claim<'_>]) -> usize {
    let is_local = |claim: &Claim<'_>| claim.tag.limit.zone.store.is_none();
    claims.iter().rposition(is_local).map_or(0, |last| last + 1)
}

#[inline]
pub fn split<'c, 'r>(claims: &'c mut [Claim<'r>]) -> (&'c mut [Claim<'r>], &'c mut [Claim<'r>]) {
    claims.split_at_mut(local_count(claims))
}

/// Changes whenever this node counts a key alone, and is odd while it does. So a worker can tell
/// whether the store's answer to it may lack what another has admitted meanwhile.
///
/// The word's upper half counts the answers that have found the node's copy too high.
struct Stamp<'r>(Option<&'r Word>);

impl<'r> Stamp<'r> {
    fn of(driver: impl Driver<'r>, claim: &Claim<'r>) -> Self {
        Self(driver.stamp(&claim.tag.limit.zone, claim.id))
    }

    fn read(&self) -> u32 {
        self.0.map_or(0, |word| word.load(SeqCst) as u32)
    }

    fn corrections(&self) -> u16 {
        self.0.map_or(0, |word| (word.load(SeqCst) >> 32) as u16)
    }

    /// False if there has been another since there were so many, which may be the later answer.
    fn note_correction(&self, known: u16) -> bool {
        let is_first = self.corrections() == known;
        if let Some(word) = self.0.filter(|_| is_first) {
            word.fetch_add(1 << 32, SeqCst);
        }
        is_first
    }

    fn advance(&self, is_counting: bool) {
        let next = |old: u64| Some((old | 1).wrapping_add(1 + u64::from(is_counting)));
        if let Some(word) = self.0 {
            let _ = word.fetch_update(SeqCst, SeqCst, next);
        }
    }
}

/// Just before the store is asked.
pub fn prepare<'r>(driver: impl Driver<'r>, stored: &mut [Claim<'r>]) {
    for claim in stored {
        // One from before the zone had a store.
        hand_over_own_ban(driver, claim);
        if let Some((seen, _)) = driver.seen_and_unsent(&claim.tag.limit.zone) {
            let stamp = Stamp::of(driver, claim);
            claim.tag.charged_to = ChargedTo::Asking {
                stamp: stamp.read(),
                corrections: stamp.corrections(),
                seen: seen.spent(claim, driver.clock(), driver.process()),
            };
        }
    }
}

fn hand_over_own_ban<'r>(driver: impl Driver<'r>, claim: &Claim<'r>) {
    if let Some((_, bans)) = claim.abuse.and_then(|abuse| abuse.ban)
        && let Some(until) = hand_over_ban(bans, claim.id, driver.clock().wall, driver.process())
    {
        driver.ban_in_store(claim, until);
    }
}

/// Gives each claim its reading and outcome, and adds them to the verdict. Returns the zone that
/// must answer 503, because it got no answer under `on_error=deny`.
pub fn apply<'r>(
    driver: impl Driver<'r>,
    stored: &mut [Claim<'r>],
    answers: &[Option<StoreAnswer>],
    verdict: &mut Verdict,
) -> Option<&'r Zone> {
    let mut for_this_node = Vec::new();
    let mut unavailable = None;
    for (index, claim) in stored.iter_mut().enumerate() {
        if let Some(Some(answer)) = answers.get(index) {
            take_answer(driver, claim, answer);
            if claim.is_refused() {
                verdict.note_refusal(claim.dry_run);
            }
            continue;
        }
        // It stays uncharged, and out of the headers, unless this node decides it.
        claim.reading = Reading::default();
        let zone = &*claim.tag.limit.zone;
        match driver.on_error(zone) {
            OnError::Local => for_this_node.push(index),
            OnError::Deny if !claim.dry_run => unavailable = unavailable.or(Some(zone)),
            OnError::Deny | OnError::Allow => claim.tag.charged_to = ChargedTo::Nowhere,
        }
    }
    // A refusal tells the caller more than a 503 would.
    if verdict.refused {
        return None;
    }
    if unavailable.is_none() && !for_this_node.is_empty() {
        decide_on_this_node(driver, stored, &for_this_node, verdict);
    }
    unavailable
}

fn take_answer<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>, answer: &StoreAnswer) {
    let (clock, process) = (driver.clock(), driver.process());
    let asked = claim.tag.charged_to;
    claim.take_answer(answer);
    claim.tag.charged_to = ChargedTo::Store {
        receipt: answer.receipt,
    };
    if !claim.has_reading() {
        return;
    }
    let mut fits_here = Ok(());
    if let ChargedTo::Asking {
        seen: before,
        stamp,
        corrections,
    } = asked
        && let Some((seen, _)) = driver.seen_and_unsent(&claim.tag.limit.zone)
    {
        let now = Stamp::of(driver, claim);
        let may_correct = || now.note_correction(corrections);
        let has_missed = || stamp % 2 == 1 || now.read() != stamp;
        fits_here = seen.follow(claim, before, may_correct, has_missed, clock, process);
    } else if claim.holds_slot() && claim.outcome == Outcome::Charged {
        fits_here = claim.hold_here(clock, process);
    }
    if let Some(hold) = claim.hold.filter(|_| claim.outcome == Outcome::Charged) {
        // After an outage the store may not know of them yet.
        hold.others
            .update(|it| it.max(hold.held_here(claim.id, process)));
        hold.take(claim.id, clock, process);
        if !claim.hold_fits() && !claim.dry_run {
            holds::release(driver, claim);
            claim.outcome = Outcome::Held;
        }
    }
    // The store has not yet heard of all that this node has admitted.
    if let Err(spent) = fits_here {
        driver.amend_in_store(claim, 0);
        holds::release(driver, claim);
        claim.reading.spent = spent;
        claim.outcome = Outcome::Exceeded;
    }
    claim.follow_values(clock.wall, process);
    if let Some((_, bans)) = claim.abuse.and_then(|abuse| abuse.ban) {
        follow_ban(bans, claim.id, answer.banned_until, clock.wall, process);
    }
    if answer.banned_until > 0 {
        claim.note_ban(answer.banned_until, claim.reading.now);
    }
}

#[cold]
fn decide_on_this_node<'r>(
    driver: impl Driver<'r>,
    stored: &mut [Claim<'r>],
    indexes: &[usize],
    verdict: &mut Verdict,
) {
    let (clock, process) = (driver.clock(), driver.process());
    let mut claims: Vec<_> = indexes.iter().map(|&index| stored[index]).collect();
    for claim in &mut claims {
        claim.tag.charged_to = ChargedTo::Fallback;
        if let Some((seen, unsent)) = driver.seen_and_unsent(&claim.tag.limit.zone) {
            // Those from before the zone had a store, or from a state file.
            for entry in unsent.entries_of(claim.id, clock) {
                seen.put(claim.id, entry, clock, process);
            }
            claim.table = seen;
            Stamp::of(driver, claim).advance(true);
        }
    }
    decide::decide(&mut claims, clock, process);
    for (&index, mut claim) in indexes.iter().zip(claims) {
        let is_charged = claim.outcome == Outcome::Charged;
        if let Some((_, unsent)) = driver.seen_and_unsent(&claim.tag.limit.zone) {
            if is_charged {
                send_later(driver, &mut claim, unsent);
            }
            Stamp::of(driver, &claim).advance(false);
        }
        let has_hold = claim.hold.is_some_and(|it| it.amount.get() > 0);
        if is_charged
            && (claim.holds_slot() && claim.cost > 0 || has_hold)
            && let Some(receipt) = driver.hold_in_store(&claim)
        {
            claim.tag.charged_to = ChargedTo::Store { receipt };
        }
        if claim.is_refused() {
            verdict.note_refusal(claim.dry_run);
            hand_over_own_ban(driver, &claim);
        }
        stored[index] = claim;
    }
}

/// For a claim that this node has just charged alone.
fn send_later<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>, unsent: &Table<'_>) {
    if claim.has_marked_values() && driver.charge_values_in_store(claim) {
        claim.tag.charged_to = ChargedTo::Store { receipt: 0 };
    } else {
        unsent.add(claim, claim.cost, driver.clock(), driver.process());
    }
}

/// Changes the cost of a charged claim in the store and in the node's copies.
pub fn amend<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>, cost: u64) {
    let (clock, process) = (driver.clock(), driver.process());
    let tables = driver.seen_and_unsent(&claim.tag.limit.zone);
    let old = *claim;
    if claim.tag.charged_to != ChargedTo::Fallback {
        driver.amend_in_store(claim, cost);
        match tables {
            Some((seen, _)) if cost > old.cost && claim.has_values() => {
                // Only those that are still new count.
                let mut here = old;
                here.table = seen;
                decide::amend(&mut here, cost, clock, process);
            }
            Some((seen, _)) if cost > old.cost => seen.add(claim, cost - old.cost, clock, process),
            Some((seen, _)) => {
                // Its reading is by the store's clock.
                let units = old.refundable(old.cost - cost, clock.wall);
                let units = old.give_back_values(units, clock.wall, process);
                seen.subtract(claim, units, clock, process);
            }
            None if cost == 0 => claim.release_here(clock, process),
            None => {}
        }
        claim.cost = cost;
        return;
    }
    decide::amend(claim, cost, clock, process);
    let Some((seen, unsent)) = tables else { return };
    if old.cost == 0 {
        return send_later(driver, claim, unsent);
    }
    if claim.cost > old.cost {
        unsent.add(claim, claim.cost - old.cost, clock, process);
        return;
    }
    let units = seen.refundable(&old, old.cost - claim.cost, clock);
    if let Some(sent) = unsent.subtract(claim, units, clock, process) {
        driver.subtract_in_store(claim, sent);
    }
}
