//! The short way to what [`decide`](crate::decide::decide) nearly always finds: every limit has room
//! without a delay, and no key must be forgotten. In any other case it changes nothing.

use super::counter::{QuotaState, RateState};
use super::{Group, Slot, Table, share_id};
use crate::claim::{Claim, Outcome, Reading};
use crate::clock::Clock;
use crate::lock::{self, Process, Word};
use crate::rule::{Quota, Rule};

/// One rule at one cost on one table, with all that can be worked out ahead of a request.
pub struct Lane<'a, T> {
    pub tag: T,
    table: &'a Table<'a>,
    rule: &'a Rule<'a>,
    cost: u64,
    /// The cost in the rule's units.
    units: u64,
    /// The most that a key may have spent before.
    most_spent: u64,
    meter: Meter<'a>,
}

#[derive(Clone, Copy)]
enum Meter<'a> {
    Rate(Drain),
    Quota(&'a Quota<'a>),
    Concurrency,
}

#[derive(Clone, Copy)]
struct Drain {
    /// The bits of a state that mark it as counted at this pace.
    pace_bits: u64,
    ticks_per_ms: u64,
}

/// One key in one lane. It turns into a [`Claim`] when one is needed.
pub struct Ticket<'a, T> {
    pub lane: &'a Lane<'a, T>,
    id: u64,
    charge: Option<Charge<'a>>,
}

#[derive(Clone, Copy)]
struct Charge<'a> {
    lock: &'a Word,
    slot: Slot<'a>,
    step: Step<'a>,
    /// What the slot holds afterwards.
    state: u64,
    now: u64,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    /// The slot holds the key, and only its state changes.
    Update,
    /// With the slot for the worker's share of a concurrency key.
    MoveIn(Option<Slot<'a>>),
}

impl<T> Clone for Ticket<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ticket<'_, T> {}

impl<'a, T> Lane<'a, T> {
    /// `None` for a cost of 0 or one that cannot pass at once, and for a pace that the table has no
    /// room to name.
    pub fn new(tag: T, table: &'a Table<'a>, rule: &'a Rule<'a>, cost: u64) -> Option<Self> {
        let (meter, most) = match rule {
            Rule::Rate(bucket) => {
                let pace_bits = RateState::pack(table.palette.intern(bucket.pace.to_bits())?, bucket.pace, 0, 0);
                let ticks_per_ms = bucket.pace.ticks_per_ms();
                (Meter::Rate(Drain { pace_bits, ticks_per_ms }), bucket.capacity.min(bucket.undelayed))
            }
            Rule::Quota(quota) => (Meter::Quota(quota), quota.limit),
            Rule::Concurrency(limit) => (Meter::Concurrency, *limit),
        };
        let units = cost.checked_mul(rule.unit()).filter(|&units| units > 0)?;
        Some(Self { tag, table, rule, cost, units, most_spent: most.checked_sub(units)?, meter })
    }

    /// The charge of any key, if it fits. Needs the lock.
    #[inline(always)]
    fn plan(
        &self,
        id: u64,
        found: Option<Slot<'a>>,
        group: Group<'a>,
        clock: Clock,
        worker: u32,
    ) -> Option<Charge<'a>> {
        let (before, now) = (found.map_or(0, Slot::state), group.advance_to(self.table.time(clock)));
        let mut share = None;
        let state = match self.meter {
            Meter::Rate(drain) => self.rate_state(drain, if before == 0 { drain.pace_bits } else { before }, now)?,
            Meter::Quota(quota) => {
                let stored = QuotaState::unpack(before);
                let (count, end) =
                    (if stored.end > now { stored.count } else { 0 }, quota.end_of_window(stored.end, now));
                let fits = count <= self.most_spent && (stored.end == end || stored.end <= now);
                fits.then(|| QuotaState { count: count + self.units, end }.pack())?
            }
            Meter::Concurrency if before > self.most_spent => return None,
            Meter::Concurrency => {
                let id = share_id(id, worker);
                share =
                    Some(self.table.find(id).or_else(|| self.table.free_slot(id, now, |slot| Some(slot) == found))?);
                before + self.units
            }
        };
        let slot = found.or_else(|| self.table.free_slot(id, now, |slot| Some(slot) == share))?;
        let step = if before != 0 && share.is_none() { Step::Update } else { Step::MoveIn(share) };
        Some(Charge { lock: group.lock(), slot, step, state, now })
    }

    #[inline(always)]
    fn rate_state(&self, drain: Drain, before: u64, now: u64) -> Option<u64> {
        let ticks = now.wrapping_mul(drain.ticks_per_ms);
        // Another pace's bits leave a number far above any tick, which does not fit.
        let empty_at = ticks.max(before ^ drain.pace_bits);
        if empty_at - ticks <= self.most_spent {
            Some(empty_at.wrapping_add(self.units) | drain.pace_bits)
        } else {
            None
        }
    }
}

impl<'a, T> Ticket<'a, T> {
    #[inline(always)]
    pub fn new(lane: &'a Lane<'a, T>, id: u64) -> Self {
        Self { lane, id, charge: None }
    }

    /// Takes the key's lock if the charge fits. Only the commonest case, a known key's rate, is inline.
    #[inline(always)]
    fn reserve(&mut self, clock: impl Fn() -> Clock, process: Process) -> bool {
        let Self { lane, id, .. } = *self;
        let (group, first_bucket) = (lane.table.group(id), lane.table.first_bucket(id));
        lock::acquire(group.lock(), process);
        let found = lane.table.find_from(first_bucket, id);
        if let (Meter::Rate(drain), Some(slot)) = (lane.meter, found)
            && let before @ 1.. = slot.state()
        {
            let now = group.advance_to(clock().steady);
            let Some(state) = lane.rate_state(drain, before, now) else {
                lock::release(group.lock());
                return false;
            };
            self.charge = Some(Charge { lock: group.lock(), slot, step: Step::Update, state, now });
            return true;
        }
        self.reserve_any(found, group, clock(), process.id)
    }

    #[inline(never)]
    fn reserve_any(&mut self, found: Option<Slot<'a>>, group: Group<'a>, clock: Clock, worker: u32) -> bool {
        self.charge = self.lane.plan(self.id, found, group, clock, worker);
        if self.charge.is_none() {
            lock::release(group.lock());
        }
        self.charge.is_some()
    }

    #[inline(always)]
    fn commit(&self, worker: u32, charged: &impl Fn(&T)) {
        let Some(Charge { lock, slot, step, state, .. }) = self.charge else { return };
        match step {
            Step::Update => slot.set_state(state),
            Step::MoveIn(share) => self.move_in(slot, share, state, worker),
        }
        lock::release(lock);
        charged(&self.lane.tag);
    }

    #[inline(never)]
    fn move_in(&self, slot: Slot<'a>, share: Option<Slot<'a>>, state: u64, worker: u32) {
        if let Some(share) = share {
            self.lane.table.grow_share(share, self.id, worker, self.lane.cost);
        }
        self.lane.table.write(slot, self.id, state);
    }

    /// The claim that it stands for: charged if [`pass`] took it, and otherwise still to be decided.
    #[inline(always)]
    pub fn claim<U>(&self, tag: U) -> Claim<'a, U> {
        let Lane { table, rule, cost, units, .. } = *self.lane;
        let mut claim = Claim::new(tag, table, rule, self.id, cost);
        if let Some(Charge { step, state, now, .. }) = self.charge {
            let (spent, window_end) = match rule {
                Rule::Rate(bucket) => (RateState::unpack(state).debt(bucket.pace, now), 0),
                Rule::Quota(_) => (QuotaState::unpack(state).count, QuotaState::unpack(state).end),
                Rule::Concurrency(_) => (state, 0),
            };
            claim.reading = Reading { spent: spent.saturating_sub(units), window_end, now };
            claim.outcome = Outcome::Charged;
            claim.share = if let Step::MoveIn(share) = step { share } else { None };
        }
        claim
    }
}

/// Charges all the tickets or none, and calls `charged` for each. They are of different tables, in
/// the order of [`decide`](crate::decide::decide)'s claims.
#[inline(always)]
pub fn pass<T>(
    tickets: &mut [Ticket<'_, T>],
    clock: impl Fn() -> Clock + Copy,
    process: Process,
    charged: impl Fn(&T),
) -> bool {
    // The last ticket stays in registers from its check to its charge.
    let Some((last, others)) = tickets.split_last_mut() else { return true };
    for ticket in &mut *others {
        if !ticket.reserve(clock, process) {
            return abandon(others);
        }
    }
    if !last.reserve(clock, process) {
        return abandon(others);
    }
    last.commit(process.id, &charged);
    for ticket in others {
        ticket.commit(process.id, &charged);
    }
    true
}

#[inline(always)]
fn abandon<T>(tickets: &mut [Ticket<'_, T>]) -> bool {
    for charge in tickets.iter_mut().filter_map(|ticket| ticket.charge.take()) {
        lock::release(charge.lock);
    }
    false
}
