//! A stage's claims on zones with `store=`: taking the store's answers, and doing without them.

use super::{Driver, OnError, Watch};
use crate::claim::{ChargedTo, Claim};
use crate::config::Zone;
use limit_id_limiter::abuse::follow_ban;
use limit_id_limiter::claim::{Outcome, Reading, StoreAnswer};
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::{self, Verdict};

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

/// A ban that this node started during an outage, which the store does not know.
pub fn meets_own_ban(stored: &mut [Claim<'_>], clock: Clock) -> bool {
    stored
        .iter_mut()
        .any(|claim| !claim.dry_run && claim.meet_own_ban(clock.wall))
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
            OnError::Deny | OnError::Allow => {}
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

/// The node also keeps what the store said, to go on from there in an outage.
fn take_answer<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>, answer: &StoreAnswer) {
    let (clock, process) = (driver.clock(), driver.process());
    claim.take_answer(answer);
    claim.tag.charged_to = ChargedTo::Store {
        receipt: answer.receipt,
    };
    if claim.has_reading() {
        if let Some((seen, _)) = driver.seen_and_unsent(&claim.tag.limit.zone) {
            seen.follow(claim, clock, process);
        }
        if let Some((_, bans)) = claim.abuse.and_then(|abuse| abuse.ban) {
            follow_ban(bans, claim.id, answer.banned_until, clock.wall, process);
        }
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
        }
    }
    // Watching the end takes no memory, so it cannot fail.
    let _ = driver.watch(Watch {
        end: true,
        ..Watch::default()
    });
    decide::decide(&mut claims, clock, process);
    for (&index, claim) in indexes.iter().zip(claims) {
        if claim.is_refused() {
            verdict.note_refusal(claim.dry_run);
        }
        stored[index] = claim;
    }
}

/// Keeps for the store what this node has charged in its place, now that the cost is final.
#[inline]
pub fn keep_unsent<'r>(driver: impl Driver<'r>, claims: &[Claim<'r>]) {
    for claim in claims {
        if claim.tag.charged_to == ChargedTo::Fallback
            && claim.outcome == Outcome::Charged
            && let Some((_, unsent)) = driver.seen_and_unsent(&claim.tag.limit.zone)
        {
            unsent.add(claim, driver.clock(), driver.process());
        }
    }
}
