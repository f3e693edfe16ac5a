//! A request's dealings with the queues of its stage, for slots or for other calls' holds to end.
//! It waits in one at a time, and holds no slot of any other meanwhile.
//! A dry run never waits, so these functions pass over its claims.

use super::{Action, Driver, Watch, charge};
use crate::claim::{ChargedTo, Claim};
use crate::config::{Queueing, Zone, ZoneKey};
use limit_id_limiter::{
    claim::{Outcome, Reading, Wait},
    clock::Clock,
    queue::{Ending, Locked, Run, Waiter, WaiterState},
    rule::Rule,
};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZero;

/// A request that needs two busy zones could go back and forth between them for ever. After so many
/// moves it keeps its turn in one while it waits in the other.
const MAX_MOVES: u8 = 2;

/// Of one key, on one node.
const MAX_WAITING_FOR_HOLDS: u64 = 16;

#[derive(Clone, Copy)]
pub struct Waiting {
    since: u64,
    /// From the first queue that it has joined, and 0 before.
    ticket: u64,
    /// From one queue to another.
    moves: u8,
    /// [`steering`], as it was when it first waited.
    steering: Option<u32>,
}

/// A digest of the overrides, blocks and credit that the claims' keys have.
fn steering<'r>(driver: impl Driver<'r>, claims: &[Claim<'r>]) -> u32 {
    let mut hasher = DefaultHasher::new();
    for claim in claims {
        if let Some(given) = driver
            .overrides(zone_of(claim))
            .and_then(|it| it.of(claim.id))
            && (given.credit.amount > 0 || given.replacement.is_some())
        {
            (given.credit, given.replacement.map(|it| it.bytes)).hash(&mut hasher);
        }
    }
    hasher.finish() as u32
}

/// The claims that may have to wait, each with its index.
fn enforced<'c, 'r>(
    claims: &'c mut [Claim<'r>],
) -> impl Iterator<Item = (usize, &'c mut Claim<'r>)> {
    claims.iter_mut().enumerate().filter(|(_, it)| !it.dry_run)
}

fn zone_of<'r>(claim: &Claim<'r>) -> &'r Zone {
    &claim.tag.limit.zone
}

fn params_of<'r>(claim: &Claim<'r>) -> Option<&'r Queueing> {
    claim.tag.limit.queue.as_ref()
}

/// Whether its limit is the zone's own, which a reload may change while it waits.
fn follows_zone(claim: &Claim<'_>) -> bool {
    params_of(claim).is_some_and(|it| it.follows_zone) && claim.tag.steered.is_none()
}

fn is_idle<'r>(driver: impl Driver<'r>, zone: &Zone) -> bool {
    driver.queue(zone).is_none_or(|(queue, _)| queue.is_idle())
}

fn state_of<'r>(driver: impl Driver<'r>, claim: &Claim<'r>) -> WaiterState {
    let state = |place| driver.with_queue(zone_of(claim), None, |queue| queue.state(place));
    claim
        .tag
        .place
        .and_then(state)
        .unwrap_or(WaiterState::Displaced)
}

impl Waiting {
    pub fn since(clock: Clock) -> Self {
        Self {
            since: clock.steady,
            ticket: 0,
            moves: 0,
            steering: None,
        }
    }

    /// As it first waits.
    pub fn note_steering<'r>(&mut self, driver: impl Driver<'r>, all: &[Claim<'r>]) {
        self.steering.get_or_insert_with(|| steering(driver, all));
    }

    /// Whether an operator has steered one of the request's keys since then.
    pub fn was_steered<'r>(&self, driver: impl Driver<'r>, all: &[Claim<'r>]) -> bool {
        self.steering != Some(steering(driver, all))
    }

    pub fn time_left(&self, time: u64, clock: Clock) -> u64 {
        (self.since + time).saturating_sub(clock.steady)
    }

    /// Joins each queue where others wait for the same slots. Gives the index of the first claim
    /// whose turn has not come.
    pub fn first_without_turn<'r>(
        &mut self,
        driver: impl Driver<'r>,
        claims: &mut [Claim<'r>],
    ) -> Option<usize> {
        for (index, claim) in enforced(claims) {
            if claim.tag.place.is_some() && state_of(driver, claim) != WaiterState::Called {
                return Some(index);
            }
        }
        for (index, claim) in enforced(claims) {
            let zone = zone_of(claim);
            // A call whose hold fits passes at once.
            if claim.tag.place.is_some() || params_of(claim).is_none() || claim.rule.capacity() == 0
            {
                continue;
            }
            let has_line = !is_idle(driver, zone)
                && driver.with_queue(zone, None, |queue| queue.has_line(claim.id)) == Some(true);
            if has_line || driver.has_earlier_waiters(zone, claim.id) {
                self.join(driver, claim);
                if state_of(driver, claim) != WaiterState::Called {
                    return Some(index);
                }
            }
        }
        None
    }

    /// For a stage that was refused: gets in line for the first slot that it lacks, and gives that
    /// claim's index. `None` if no slot that comes free could help.
    pub fn join_for_slot<'r>(
        &mut self,
        driver: impl Driver<'r>,
        claims: &mut [Claim<'r>],
    ) -> Option<usize> {
        if enforced(claims).any(|(_, it)| it.outcome == Outcome::Full || it.wait() == Wait::Forever)
        {
            return None;
        }
        let (index, claim) = enforced(claims).find(|(_, claim)| claim.is_refused())?;
        if let Some(place) = claim.tag.place {
            // It was called, and another took the slot first.
            driver.with_queue(zone_of(claim), Some(claim.id), |queue| {
                queue.put_back(place)
            });
        } else {
            self.join(driver, claim);
        }
        Some(index)
    }

    /// For a stage that only holds keep out: gets in line for the first of them, and gives that
    /// claim's index. The end of a hold calls it, or else the next sweep.
    pub fn join_for_holds<'r>(
        &mut self,
        driver: impl Driver<'r>,
        claims: &mut [Claim<'r>],
    ) -> Option<usize> {
        let held = enforced(claims).filter(|(_, claim)| claim.is_refused());
        let (index, claim) = held.min_by_key(|(_, claim)| claim.tag.place.is_none())?;
        driver.watch(Watch::LEAVING).ok()?;
        claim.tag.place = driver.with_queue(zone_of(claim), None, |queue| {
            if let Some(place) = claim.tag.place {
                queue.put_back(place);
                return Some(place);
            }
            let waiter = self.waiter(claim, queue);
            (queue.line_length(claim.id) < MAX_WAITING_FOR_HOLDS).then(|| queue.join(waiter))?
        })?;
        Some(index)
    }

    /// A claim that gets no place counts as displaced.
    fn join<'r>(&mut self, driver: impl Driver<'r>, claim: &mut Claim<'r>) {
        let (Ok(()), Some(params)) = (driver.watch(Watch::LEAVING), params_of(claim)) else {
            return;
        };
        let zone = zone_of(claim);
        let place = driver.with_queue(zone, Some(claim.id), |queue| {
            let waiter = self.waiter(claim, queue);
            queue.join(waiter)
        });
        claim.tag.place = place.flatten();
        // Only now, so that one who is called at once displaces nobody.
        if let Some(place) = claim.tag.place {
            driver.with_queue(zone, None, |queue| queue.trim(place, params.max_queue));
        }
    }

    fn waiter(&mut self, claim: &Claim<'_>, queue: &mut Locked<'_, '_>) -> Waiter {
        if self.ticket == 0 {
            self.ticket = queue.ticket(self.since);
        }
        let (identity, weight) = claim.tag.fair.copied().unwrap_or((0, 1));
        Waiter {
            key: claim.id,
            limit: NonZero::new(claim.rule.capacity())
                .filter(|_| claim.holds_slot() && !follows_zone(claim)),
            identity,
            weight,
            ticket: self.ticket,
        }
    }

    /// The wait for one claim's turn. The error says why there is none, and that claim is refused.
    pub fn wait_for<'r>(
        &mut self,
        driver: impl Driver<'r>,
        claims: &mut [Claim<'r>],
        awaited: usize,
    ) -> Result<Action<'r>, Ending> {
        self.give_up_turns(driver, claims, awaited);
        let clock = driver.clock();
        let claim = &mut claims[awaited];
        claim.tag.has_waited = true;
        let for_holds = || Some(driver.notes()?.call()?.settings.wait());
        let time = params_of(claim).map(|it| it.time).or_else(for_holds);
        let time_left = self.time_left(time.unwrap_or(0), clock);
        let ending = match claim.tag.place {
            Some(place) if state_of(driver, claim) != WaiterState::Displaced => {
                if time_left > 0 {
                    return Ok(Action::WaitForTurn(zone_of(claim), place, time_left));
                }
                Ending::TimedOut
            }
            _ => Ending::Displaced,
        };
        if claim.hold.is_some() {
            claim.outcome = Outcome::Held;
            return Err(ending);
        }
        claim.outcome = Outcome::Exceeded;
        claim.reading = Reading {
            spent: claim.rule.capacity(),
            window_end: 0,
            now: clock.wall,
        };
        Err(ending)
    }

    /// Turns are kept in one order, so that no two requests wait for each other. A caller's own
    /// zone comes first, where a slot that idles costs nobody else.
    fn give_up_turns<'r>(
        &mut self,
        driver: impl Driver<'r>,
        claims: &mut [Claim<'r>],
        awaited: usize,
    ) {
        let rank = |claim: &Claim<'r>| {
            let zone = zone_of(claim);
            let is_shared = matches!(zone.counted, ZoneKey::Constant(_));
            (is_shared, zone.lock_order(), claim.id)
        };
        let awaited_rank = rank(&claims[awaited]);
        let moves = self.moves;
        for (index, claim) in enforced(claims) {
            claim.outcome = Outcome::Uncharged;
            let may_keep_turn =
                moves >= MAX_MOVES && claim.holds_slot() && rank(claim) <= awaited_rank;
            if index != awaited && claim.tag.place.is_some() && !may_keep_turn {
                self.moves = moves.saturating_add(1);
                hand_on(driver, claim);
            }
        }
    }

    /// Gives up every turn. Returns the last zone that it has waited for, with the milliseconds.
    pub fn leave<'r>(
        mut self,
        driver: impl Driver<'r>,
        claims: &mut [Claim<'r>],
        ending: Ending,
    ) -> Option<(&'r Zone, u64)> {
        let waited = driver.clock().steady.saturating_sub(self.since);
        let mut waited_for = None;
        for claim in claims {
            let (zone, has_queue) = (zone_of(claim), params_of(claim).is_some());
            if claim.dry_run {
                claim.tag.has_waited = has_queue && claim.reading.spent >= claim.rule.capacity();
                continue;
            }
            let Some((queue, terms)) = driver.queue(zone) else {
                continue;
            };
            if claim.tag.has_waited {
                queue.waits.note(ending, waited);
                waited_for = Some((zone, waited));
            }
            // With `fair=`, the queue goes on counting who holds its slots.
            let is_holder = has_queue && terms.is_fair && claim.outcome == Outcome::Charged;
            let turn = claim.tag.place.take();
            if turn.is_none() && !is_holder {
                continue;
            }
            let place = driver.with_queue(zone, Some(claim.id), |queue| {
                let waiter = self.waiter(claim, queue);
                let place = if is_holder {
                    queue.hold(waiter, terms.max_queue)
                } else {
                    None
                };
                if let Some(turn) = turn {
                    queue.leave(turn);
                }
                place
            });
            claim.tag.place = place.flatten();
            if is_holder && claim.tag.place.is_none() {
                let fault = "its queue cannot count who holds all the slots, so fair= is inexact";
                driver.fault(Some(zone), format_args!("{fault}; give it more memory"));
            }
        }
        waited_for
    }
}

/// Only now is it known for how long it would have kept others waiting.
#[cold]
pub fn end_dry_run<'r>(driver: impl Driver<'r>, claim: &Claim<'r>) {
    if let Some(params) = params_of(claim).filter(|_| claim.outcome == Outcome::Charged) {
        let run = Run {
            key: claim.id,
            duration: driver.clock().wall.saturating_sub(claim.reading.now),
            found_no_slot: claim.tag.has_waited,
            slots: claim.rule.capacity(),
            max_wait: params.time,
            max_queue: params.max_queue,
        };
        driver.notify(super::Notice::RanUnqueued(zone_of(claim), run));
    }
}

/// Makes the claims undecided again. A slot's is under the limit that its zone has now.
pub fn renew<'r>(driver: impl Driver<'r>, claims: &mut [Claim<'r>]) {
    for claim in claims {
        let (old, zone) = (*claim, zone_of(claim));
        let mut rule = old.rule;
        if follows_zone(claim)
            && let Some((queue, _)) = driver.queue(zone)
            && queue.limit() != rule.capacity()
            && let Ok(newer) = driver.put(Rule::Concurrency(queue.limit()))
        {
            rule = newer;
        }
        *claim = Claim::new(old.tag, old.table, rule, old.id, old.cost);
        claim.tag.charged_to = ChargedTo::Zone;
        (claim.dry_run, claim.abuse, claim.hold) = (old.dry_run, old.abuse, old.hold);
        claim.needs = old.needs;
        if params_of(claim).is_some() {
            // A dry run takes the slot that it would have waited for.
            (claim.cost, claim.needs) = (1, u64::from(!old.dry_run || rule.capacity() == 0));
        }
    }
}

/// The slots that a waiter took from queues in an earlier location join its stage, and are taken
/// again with it. Gives the new index of the stage's first claim.
pub fn give_up_earlier_slots<'r>(
    driver: impl Driver<'r>,
    all: &mut [Claim<'r>],
    first: usize,
) -> usize {
    let is_held = |it: &Claim<'_>| params_of(it).is_some() && it.outcome == Outcome::Charged;
    all[..first].sort_by_key(is_held);
    let kept = all[..first].partition_point(|claim| !is_held(claim));
    if kept < first {
        charge::give_back(driver, &mut all[kept..], |_| true);
        all[kept..].sort_by_key(|claim| (zone_of(claim).lock_order(), claim.id));
    }
    kept
}

/// Takes the claim out of its zone's queue, and calls the next waiter to its slot.
#[inline]
pub fn hand_on<'r>(driver: impl Driver<'r>, claim: &mut Claim<'r>) {
    match claim.tag.place.take() {
        Some(place) => _ = driver.with_queue(zone_of(claim), Some(claim.id), |it| it.leave(place)),
        None => call_next(driver, claim),
    }
}

#[inline]
pub fn call_next<'r>(driver: impl Driver<'r>, claim: &Claim<'r>) {
    if !is_idle(driver, zone_of(claim)) {
        driver.with_queue(zone_of(claim), Some(claim.id), |_| ());
    }
}
