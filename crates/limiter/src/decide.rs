//! All or nothing: lock every claim, check every claim, and only then charge them.

#[cfg(all(test, not(feature = "loom")))]
mod deaths;
#[cfg(all(test, feature = "loom"))]
pub(crate) mod races;

use crate::abuse::AbuseCheck;
use crate::claim::{Claim, Outcome};
use crate::clock::Clock;
use crate::lock::{self, Process};
use crate::rule::Rule;
use crate::table::{Counter, OnFull, Slot, share_id};

/// Which claims were refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub refused: bool,
    pub refused_in_dry_run: bool,
}

impl Verdict {
    pub const REFUSED: Self = Self {
        refused: true,
        refused_in_dry_run: false,
    };

    #[inline]
    pub fn note_refusal(&mut self, dry_run: bool) {
        self.refused_in_dry_run |= dry_run;
        self.refused |= !dry_run;
    }

    /// Whether a claim that fits is charged.
    #[inline]
    pub fn admits(self, dry_run: bool) -> bool {
        !(self.refused || dry_run && self.refused_in_dry_run)
    }
}

/// Decides the claims together and leaves each its reading and outcome.
///
/// The order of the claims is the order of the locks. So every process must list tables in the same
/// order, and a table's claims by rising id, each id once.
#[inline]
pub fn decide<T>(claims: &mut [Claim<'_, T>], clock: Clock, process: Process) -> Verdict {
    let locked = Locked(claims);
    let mut verdict = Verdict::default();
    let mut held = std::ptr::null();
    let mut needs_room = false;
    for claim in locked.0.iter_mut() {
        let group = claim.table.group(claim.id);
        if !std::ptr::eq(held, group.lock()) {
            lock::acquire(group.lock(), process);
            (claim.lock, held) = (Some(group.lock()), group.lock());
        }
        let clock = group.advance_to(clock);
        let now = claim.table.time(clock);
        let Counter {
            slot,
            state,
            besides,
            carried_until,
            is_upgrade,
        } = claim.table.counter(claim.id, claim.rule, now);
        let step = claim.table.step(state, claim.rule, 0, now);
        (claim.slot, claim.state, claim.reading) = (slot, step.uncharged, step.reading);
        claim.reading.spent += besides;
        // A reload has changed the limit, or the date was set back. The wait that a refusal tells
        // must hold.
        if let Some(slot) = slot.filter(|_| step.uncharged != state) {
            claim.table.write(slot, claim.id, step.uncharged);
        }
        if let Rule::Concurrency(_) = claim.rule {
            claim.share = claim.table.find(share_id(claim.id, process.id));
            needs_room |= claim.share.is_none();
        }
        needs_room |= slot.is_none();
        if let Some(abuse) = claim.abuse {
            abuse.find_new_values(claim.id, claim.reading);
            claim.count_new_values();
        }
        if !claim.fits() {
            claim.outcome = Outcome::Exceeded;
            claim.reading.window_end = carried_until
                .or_else(|| fits_at(claim))
                .unwrap_or(claim.reading.window_end);
            if is_upgrade {
                claim.table.store_if_free(claim.id, state, now);
            }
            verdict.note_refusal(claim.dry_run);
        }
        if claim.abuse.is_some() && claim.meet_ban(clock.wall, process) {
            verdict.note_refusal(claim.dry_run);
        }
    }
    if needs_room && !verdict.refused {
        verdict = find_room(locked.0, verdict, process);
    }
    for claim in locked
        .0
        .iter_mut()
        .filter(|claim| verdict.admits(claim.dry_run))
    {
        charge(claim, process);
    }
    verdict
}

/// As [`decide`], but charges nothing.
pub fn look<T>(claims: &mut [Claim<'_, T>], clock: Clock, process: Process) -> Verdict {
    for claim in claims.iter_mut() {
        claim.cost = 0;
    }
    let verdict = decide(claims, clock, process);
    for claim in claims {
        claim.cost = claim.needs;
    }
    verdict
}

/// In a sliding window.
#[inline]
fn fits_at<T>(claim: &Claim<'_, T>) -> Option<u64> {
    let (Rule::Quota(quota), true) = (claim.rule, claim.table.slides()) else {
        return None;
    };
    claim.table.freed_at(
        claim.id,
        quota,
        claim.spent_with(claim.needs) - quota.limit,
        claim.reading.now,
    )
}

/// Releases the claims' locks on every path.
struct Locked<'s, 'a, T>(&'s mut [Claim<'a, T>]);

impl<T> Drop for Locked<'_, '_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0
            .iter_mut()
            .filter_map(|claim| claim.lock.take())
            .for_each(lock::release);
    }
}

/// Picks slots for new keys, without writing to them: a refusal must leave no trace.
#[cold]
fn find_room<'a, T>(
    claims: &mut [Claim<'a, T>],
    mut verdict: Verdict,
    process: Process,
) -> Verdict {
    for index in 0..claims.len() {
        let Claim {
            table,
            rule,
            id,
            cost,
            needs,
            dry_run,
            reading,
            ..
        } = claims[index];
        // A cost that comes later would find no room, and be lost.
        if cost == 0 && !(needs > 0 && table.on_full() == OnFull::Refuse)
            || !verdict.admits(dry_run)
        {
            continue;
        }
        let vacancy = |claims: &[Claim<'a, T>], id: u64| {
            let promised = |slot: Slot<'a>| {
                claims
                    .iter()
                    .any(|claim| claim.slot == Some(slot) || claim.share == Some(slot))
            };
            table.vacancy(id, reading.now, promised)
        };
        if claims[index].slot.is_none() {
            let found = vacancy(claims, id);
            claims[index].slot = found.map(|vacancy| vacancy.slot);
            claims[index].evicts = found.is_some_and(|vacancy| vacancy.spent > 0.0);
            let is_crowded = found.is_none_or(|vacancy| vacancy.spent > 0.0);
            if let Some(latest) = is_crowded
                .then(|| table.latest_part(id, None, reading.now))
                .flatten()
            {
                (
                    claims[index].slot,
                    claims[index].state,
                    claims[index].evicts,
                ) = (Some(latest), latest.state(), false);
            }
        }
        let needs_share = matches!(rule, Rule::Concurrency(_));
        if needs_share && claims[index].share.is_none() {
            claims[index].share =
                vacancy(claims, share_id(id, process.id)).map(|vacancy| vacancy.slot);
        }
        if claims[index].slot.is_none() || needs_share && claims[index].share.is_none() {
            claims[index].outcome = Outcome::Full;
            verdict.note_refusal(dry_run);
        }
    }
    if verdict != Verdict::default() {
        claims
            .iter_mut()
            .for_each(|claim| claim.evicts &= verdict.admits(claim.dry_run));
    }
    verdict
}

#[inline]
fn charge<T>(claim: &mut Claim<'_, T>, process: Process) {
    claim.outcome = Outcome::Charged;
    claim
        .abuse
        .inspect(|abuse| abuse.mark_values(claim.id, claim.reading, claim.cost > 0, process));
    let Some(slot) = claim.slot.filter(|_| claim.cost > 0) else {
        return;
    };
    if let Some(share) = claim.share {
        claim.cost = claim
            .table
            .grow_share(share, claim.id, process.id, claim.cost);
    }
    if claim.evicts {
        claim.table.evict(slot, claim.reading.now);
    }
    let Claim {
        table,
        rule,
        id,
        cost,
        reading,
        state,
        ..
    } = *claim;
    table.write(
        slot,
        id,
        table
            .step(state, rule, cost.saturating_mul(rule.unit()), reading.now)
            .charged,
    );
}

/// Changes what a charged claim costs. A cost of 0 gives it back, and frees a concurrency slot. A
/// higher one is charged whatever the limit, unless the table has no room for the key.
pub fn amend<T>(claim: &mut Claim<'_, T>, cost: u64, clock: Clock, process: Process) {
    if claim.outcome != Outcome::Charged {
        return;
    }
    if cost > claim.cost {
        overdraw(claim, cost - claim.cost, clock, process);
    } else if cost < claim.cost {
        give_back(claim, claim.cost - cost, clock, process);
        claim.cost = cost;
    }
}

fn overdraw<T>(claim: &mut Claim<'_, T>, cost: u64, clock: Clock, process: Process) {
    let abuse = claim.abuse.map(|abuse| AbuseCheck {
        values: abuse.values,
        ..AbuseCheck::default()
    });
    let mut claims = [Claim {
        needs: 0,
        abuse: abuse.as_ref(),
        ..Claim::new((), claim.table, claim.rule, claim.id, cost)
    }];
    if decide(&mut claims, clock, process).refused {
        return;
    }
    let [overdraft] = claims;
    if claim.cost == 0 {
        claim.reading = overdraft.reading;
    }
    claim.cost += overdraft.cost;
    claim.share = overdraft
        .share
        .and_then(|_| claim.table.find(share_id(claim.id, process.id)));
}

fn give_back<T>(claim: &Claim<'_, T>, cost: u64, clock: Clock, process: Process) {
    let Claim {
        table, rule, id, ..
    } = *claim;
    let group = table.group(id);
    let _guard = lock::lock(group.lock(), process);
    if let Some(share) = claim.share {
        let total = claim
            .slot
            .filter(|slot| slot.id() == id)
            .or_else(|| table.find(id));
        return table.release_share(share, total, id, process.id, cost);
    }
    let now = table.time(group.advance_to(clock));
    let units = claim.refundable(cost, now);
    let slot = match table.slides() {
        true => table.part_that_ends(id, claim.reading.window_end, now),
        false => table.counter(id, rule, now).slot,
    };
    let units = claim
        .abuse
        .filter(|_| units > 0)
        .and_then(|it| it.unmark_values(id, now, process))
        .unwrap_or(units);
    if let Some(slot) = slot.filter(|_| units > 0) {
        table.write(
            slot,
            id,
            table.state_less(slot.state(), rule, claim.reading, units, now),
        );
    }
}
