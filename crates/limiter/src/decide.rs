//! All or nothing: lock every claim, check every claim, and only then charge them.

#[cfg(all(test, not(feature = "loom")))]
mod deaths;
#[cfg(all(test, feature = "loom"))]
pub(crate) mod races;

use crate::abuse::AbuseCheck;
use crate::claim::{Claim, Outcome, Reading};
use crate::clock::Clock;
use crate::lock::{self, Process};
use crate::rule::Rule;
use crate::table::{Group, OnFull, Slot, Table, share_id};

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
    for claim in locked.0.iter_mut() {
        let group = claim.table.group(claim.id);
        if !std::ptr::eq(held, group.lock()) {
            lock::acquire(group.lock(), process);
            claim.lock = Some(group.lock());
            held = group.lock();
        }
        check(claim, group.advance_to(clock), process);
        if claim.is_refused() {
            verdict.note_refusal(claim.dry_run);
        }
    }
    if !verdict.refused && locked.0.iter().any(Claim::lacks_room) {
        verdict = find_room(locked.0, verdict, process);
    }
    for claim in locked.0.iter_mut() {
        if verdict.admits(claim.dry_run) {
            charge(claim, clock, process);
        }
    }
    verdict
}

/// A rule, with what [`decide_known`] needs of it worked out ahead.
#[derive(Clone, Copy)]
pub struct Prepared<'c> {
    pub rule: Rule<'c>,
    /// The most that a key may have spent for a cost of 1 to pass without a delay.
    most_spent: u64,
}

impl<'c> Prepared<'c> {
    /// `None` if nothing can pass so.
    pub fn new(rule: Rule<'c>) -> Option<Self> {
        let undelayed = match rule {
            Rule::Rate(bucket) => bucket.undelayed.min(bucket.capacity),
            _ => rule.capacity(),
        };
        let most_spent = undelayed.checked_sub(rule.unit())?;
        Some(Self { rule, most_spent })
    }
}

/// A table, a rule and an id.
pub type Known<'a> = (&'a Table<'a>, &'a Prepared<'a>, u64);

/// A shorter way to what [`decide`] nearly always finds, for up to four costs of 1 on different
/// tables without plans. It fills in the readings, and charges only if all pass without a delay,
/// which it says. `None` if some key's counter needs more than a charge, as a new one does.
#[inline(always)]
pub fn decide_known<const N: usize>(
    claims: &[Known<'_>; N],
    readings: &mut [Reading; N],
    clock: Clock,
    process: Process,
) -> Option<bool> {
    const { assert!(N <= 4) };
    // Written out, because the compiler would not unroll the loop.
    let checked = [
        check_known(claims.first(), clock, process)?,
        check_known(claims.get(1), clock, process)?,
        check_known(claims.get(2), clock, process)?,
        check_known(claims.get(3), clock, process)?,
    ];
    let mut passes = true;
    for index in 0..N {
        readings[index] = checked[index].as_ref()?.reading;
        passes &= readings[index].spent <= claims[index].1.most_spent;
    }
    if passes {
        for it in checked[..N].iter().flatten() {
            it.slot.set_state(it.charged);
            it.group.count_pass();
        }
    }
    Some(passes)
}

struct Checked<'a> {
    _lock: lock::Guard<'a>,
    group: Group<'a>,
    slot: Slot<'a>,
    reading: Reading,
    charged: u64,
}

/// `Some(None)` for no claim.
#[inline(always)]
fn check_known<'a>(
    claim: Option<&Known<'a>>,
    clock: Clock,
    process: Process,
) -> Option<Option<Checked<'a>>> {
    let Some(&(table, prepared, id)) = claim else {
        return Some(None);
    };
    let group = table.group(id);
    let bucket = table.first_bucket(id);
    let _lock = lock::lock(group.lock(), process);
    let slot = table.find_from(bucket, id)?;
    let step = table.step_known(slot.state(), &prepared.rule, group.advance_to(clock))?;
    Some(Some(Checked {
        _lock,
        group,
        slot,
        reading: step.reading,
        charged: step.charged,
    }))
}

/// Gives the claim its reading, and its outcome if it is refused. Needs the lock.
#[inline]
fn check<T>(claim: &mut Claim<'_, T>, clock: Clock, process: Process) {
    let Claim {
        table, rule, id, ..
    } = *claim;
    let now = table.time(clock);
    let counter = table.counter(id, rule, now);
    let units = claim.cost.saturating_mul(rule.unit());
    let step = table.step(counter.state, rule, units, now);
    claim.slot = counter.slot;
    claim.state = step.uncharged;
    claim.next_state = step.charged;
    claim.reading = step.reading;
    claim.reading.spent += counter.besides;
    // A reload has changed the limit, or the date was set back. The wait that a refusal tells must
    // hold.
    if let Some(slot) = counter.slot
        && step.uncharged != counter.state
    {
        table.write(slot, id, step.uncharged);
    }
    if claim.holds_slot() {
        claim.share = table.find(share_id(id, process.id));
    }
    if let Some(abuse) = claim.abuse {
        abuse.find_new_values(id, claim.reading);
        let cost = claim.cost;
        claim.count_new_values();
        if claim.cost != cost {
            claim.step_again();
        }
    }
    if !claim.fits() {
        claim.outcome = Outcome::Exceeded;
        if let Some(end) = counter.carried_until.or_else(|| fits_at(claim)) {
            claim.reading.window_end = end;
        }
        if counter.is_upgrade {
            table.store_if_free(id, counter.state, now);
        }
    } else if let Some(hold) = claim.hold {
        hold.others.set(hold.held_here(id, process));
        if !claim.hold_fits() && !claim.dry_run {
            claim.outcome = Outcome::Held;
        }
    }
    if claim.abuse.is_some() {
        claim.meet_ban(clock.wall, process);
    }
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
    #[inline(always)]
    fn drop(&mut self) {
        for claim in self.0.iter_mut() {
            if let Some(word) = claim.lock.take() {
                lock::release(word);
            }
        }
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
                claims[index].slot = Some(latest);
                claims[index].state = latest.state();
                claims[index].evicts = false;
                claims[index].step_again();
            }
        }
        let needs_share = matches!(rule, Rule::Concurrency(_));
        if needs_share && claims[index].share.is_none() {
            claims[index].share =
                vacancy(claims, share_id(id, process.id)).map(|vacancy| vacancy.slot);
        }
        if claims[index].lacks_room() {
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
fn charge<T>(claim: &mut Claim<'_, T>, clock: Clock, process: Process) {
    claim.outcome = Outcome::Charged;
    let Claim {
        table, id, reading, ..
    } = *claim;
    if let Some(abuse) = claim.abuse {
        abuse.mark_values(id, reading, claim.cost > 0, process);
    }
    let Some(slot) = claim.slot.filter(|_| claim.cost > 0) else {
        if let Some(hold) = claim.hold {
            hold.take(id, clock, process);
        }
        return;
    };
    if let Some(share) = claim.share {
        claim.cost = table.grow_share(share, id, process.id, claim.cost);
        claim.next_state = claim.state.saturating_add(claim.cost);
    }
    if claim.evicts {
        table.evict(slot, reading.now);
    }
    table.write(slot, id, claim.next_state);
}

/// Changes what a charged claim costs, and leaves its hold. A cost of 0 gives it back, and frees a concurrency slot. A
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
    let slot = if table.slides() {
        table.part_that_ends(id, claim.reading.window_end, now)
    } else {
        table.counter(id, rule, now).slot
    };
    let units = claim.give_back_values(units, now, process);
    if let Some(slot) = slot.filter(|_| units > 0) {
        table.write(
            slot,
            id,
            table.state_less(slot.state(), rule, claim.reading, units, now),
        );
    }
}
