//! The short way to what [`decide`](crate::decide::decide) nearly always finds: every key has its
//! slot, and every limit has room without a delay. In any other case it changes nothing.

use super::counter::{QuotaState, RateState};
use super::{Slot, Table};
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

enum Meter<'a> {
    /// `pace_bits` are those of a state that mark it as counted at this pace.
    Rate {
        pace_bits: u64,
        ticks_per_ms: u64,
    },
    Quota(&'a Quota<'a>),
}

/// One key in one lane. It is half the size of a [`Claim`], and turns into one when that is needed.
pub struct Ticket<'a, T> {
    pub lane: &'a Lane<'a, T>,
    id: u64,
    place: Option<(&'a Word, Slot<'a>)>,
    /// The slot's state with this charge.
    state: u64,
    now: u64,
}

impl<T> Clone for Ticket<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ticket<'_, T> {}

impl<'a, T> Lane<'a, T> {
    /// `None` for concurrency, for a cost of 0 or one that cannot pass at once, and for a pace that
    /// the table has no room to name.
    pub fn new(tag: T, table: &'a Table<'a>, rule: &'a Rule<'a>, cost: u64) -> Option<Self> {
        let (meter, most) = match rule {
            Rule::Rate(bucket) => {
                let pace_bits = RateState::pack(table.palette.intern(bucket.pace.to_bits())?, bucket.pace, 0, 0);
                let ticks_per_ms = bucket.pace.ticks_per_ms();
                (Meter::Rate { pace_bits, ticks_per_ms }, bucket.capacity.min(bucket.undelayed))
            }
            Rule::Quota(quota) => (Meter::Quota(quota), quota.limit),
            Rule::Concurrency(_) => return None,
        };
        let units = cost.checked_mul(rule.unit()).filter(|&units| units > 0)?;
        Some(Self { tag, table, rule, cost, units, most_spent: most.checked_sub(units)?, meter })
    }

    /// The state after a charge, and the time of it. Needs the lock.
    #[inline(always)]
    fn charged(&self, state: u64, group: super::Group<'_>, clock: Clock) -> Option<(u64, u64)> {
        match self.meter {
            Meter::Rate { pace_bits, ticks_per_ms } => {
                let now = group.advance_to(clock.steady);
                let ticks = now.wrapping_mul(ticks_per_ms);
                // Another pace's bits leave a number far above any tick, which does not fit.
                let empty_at = if state == 0 { ticks } else { ticks.max(state ^ pace_bits) };
                if empty_at - ticks <= self.most_spent {
                    Some(((empty_at + self.units) | pace_bits, now))
                } else {
                    None
                }
            }
            Meter::Quota(quota) => {
                let (stored, now) = (QuotaState::unpack(state), group.advance_to(clock.wall));
                let end = quota.end_of_window(stored.end, now);
                let count = if stored.end > now { stored.count } else { 0 };
                let fits = count <= self.most_spent && (stored.end == end || stored.end <= now);
                fits.then(|| (QuotaState { count: count + self.units, end }.pack(), now))
            }
        }
    }
}

impl<'a, T> Ticket<'a, T> {
    #[inline(always)]
    pub fn new(lane: &'a Lane<'a, T>, id: u64) -> Self {
        Self { lane, id, place: None, state: 0, now: 0 }
    }

    /// Takes the key's lock if the charge fits.
    #[inline(always)]
    fn reserve(&mut self, clock: Clock, process: Process) -> bool {
        let (lane, id) = (self.lane, self.id);
        let group = lane.table.group(id);
        let first_bucket = lane.table.first_bucket(id);
        lock::acquire(group.lock(), process);
        if let Some(slot) = lane.table.find_from(first_bucket, id)
            && let Some((state, now)) = lane.charged(slot.state(), group, clock)
        {
            (self.place, self.state, self.now) = (Some((group.lock(), slot)), state, now);
            return true;
        }
        lock::release(group.lock());
        false
    }

    #[inline(always)]
    fn commit(&self, charged: &impl Fn(&T)) {
        let Some((word, slot)) = self.place else { return };
        match slot.state() {
            0 => self.lane.table.change_tenant(slot, self.id, self.state),
            _ => slot.set_state(self.state),
        }
        lock::release(word);
        charged(&self.lane.tag);
    }

    /// The claim that it stands for: charged if [`pass`] took it, and otherwise still to be decided.
    #[inline(always)]
    pub fn claim<U>(&self, tag: U) -> Claim<'a, U> {
        let Lane { table, rule, cost, units, .. } = *self.lane;
        let mut claim = Claim::new(tag, table, rule, self.id, cost);
        if self.place.is_some() {
            let (spent, window_end) = match rule {
                Rule::Rate(bucket) => (RateState::unpack(self.state).debt(bucket.pace, self.now), 0),
                _ => (QuotaState::unpack(self.state).count, QuotaState::unpack(self.state).end),
            };
            claim.reading = Reading { spent: spent - units, window_end, now: self.now };
            claim.outcome = Outcome::Charged;
        }
        claim
    }
}

/// Charges all the tickets or none, and calls `charged` for each. They are of different tables, in
/// the order of [`decide`](crate::decide::decide)'s claims.
#[inline(always)]
pub fn pass<T>(tickets: &mut [Ticket<'_, T>], clock: Clock, process: Process, charged: impl Fn(&T)) -> bool {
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
    last.commit(&charged);
    for ticket in others {
        ticket.commit(&charged);
    }
    true
}

#[inline(always)]
fn abandon<T>(tickets: &mut [Ticket<'_, T>]) -> bool {
    for ticket in tickets {
        if let Some((word, _)) = ticket.place.take() {
            lock::release(word);
        }
    }
    false
}
