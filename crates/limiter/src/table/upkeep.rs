//! Work on a table outside a request's decision: copying, sweeping, looking up and forgiving.

use super::counter::QuotaState;
use super::{Group, Slot, Table};
use crate::clock::Clock;
use crate::lock::{Process, lock, release_if_abandoned};
use crate::rule::{Kind, Pace};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a walk keeps its CPU.
const TURN: Duration = Duration::from_micros(500);
const BUCKETS_PER_LOOK_AT_CLOCK: usize = 256;

/// Gives way between turns. A worker that wakes on the same CPU would otherwise wait for the
/// scheduler's next tick, some 5 ms later.
fn giving_way<T>(buckets: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    let mut count = 0_usize;
    let mut since = Instant::now();
    buckets.inspect(move |_| {
        count += 1;
        if count.is_multiple_of(BUCKETS_PER_LOOK_AT_CLOCK) && since.elapsed() >= TURN {
            std::thread::yield_now();
            since = Instant::now();
        }
    })
}

/// A live key in a form that does not depend on the table's size or on the time since boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Rate { pace: Pace, debt: u64 },
    Quota { count: u64, end: u64 },
    InFlight(u64),
}

impl Entry {
    /// Milliseconds until nothing is spent. Requests in flight end when they will.
    pub fn clears_in(self, clock: Clock) -> Option<u64> {
        match self {
            Self::Rate { pace, debt } => Some(pace.time_to_drain(debt)),
            Self::Quota { end, .. } => Some(end.saturating_sub(clock.wall)),
            Self::InFlight(_) => None,
        }
    }

    pub(crate) fn with_part(self, part: Self) -> Self {
        match (self, part) {
            (
                Self::Quota { count, end },
                Self::Quota {
                    count: more,
                    end: its_end,
                },
            ) => Self::Quota {
                count: count + more,
                end: end.max(its_end),
            },
            _ => self,
        }
    }

    /// In the rule's own units.
    pub(crate) fn amount(self) -> u64 {
        match self {
            Self::Rate { debt: amount, .. }
            | Self::Quota { count: amount, .. }
            | Self::InFlight(amount) => amount,
        }
    }

    pub(crate) fn with_amount(self, amount: u64) -> Self {
        match self {
            Self::Rate { pace, .. } => Self::Rate { pace, debt: amount },
            Self::Quota { end, .. } => Self::Quota { count: amount, end },
            Self::InFlight(_) => Self::InFlight(amount),
        }
    }

    /// As far as an entry can tell.
    pub(crate) fn is_of_plan(self, other: Self) -> bool {
        match (self, other) {
            (Self::Rate { pace, .. }, Self::Rate { pace: other, .. }) => pace == other,
            (Self::Quota { end, .. }, Self::Quota { end: other, .. }) => end == other,
            _ => false,
        }
    }

    /// The entry as it stands so many milliseconds later.
    pub fn aged(self, elapsed: u64) -> Self {
        match self {
            Self::Rate { pace, debt } => Self::Rate {
                pace,
                debt: debt.saturating_sub(elapsed.saturating_mul(pace.ticks_per_ms())),
            },
            other => other,
        }
    }
}

impl<'m> Table<'m> {
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot<'m>> + use<'m> {
        self.buckets.as_flattened().iter().map(Slot)
    }

    pub(crate) fn entry(&self, state: u64, now: u64) -> Option<Entry> {
        match self.kind {
            Kind::Rate => self
                .debt(state, now)
                .map(|(pace, debt)| Entry::Rate { pace, debt }),
            Kind::Quota => {
                let QuotaState { count, end, .. } = QuotaState::unpack(state);
                (end > now).then_some(Entry::Quota { count, end })
            }
            Kind::Concurrency => self.holds_key(state).then_some(Entry::InFlight(state)),
        }
    }

    /// Every live key's id and state, which time alone does not change. Takes no lock.
    pub(crate) fn live_states(&self, now: u64) -> impl Iterator<Item = (u64, u64)> {
        let slots = giving_way(self.buckets.iter()).flatten().map(Slot);
        slots
            .filter_map(Slot::snapshot)
            .filter(move |&(_, state)| self.is_live(state, now))
    }

    /// Every live key with its id. Takes no lock.
    pub fn entries(&self, clock: Clock) -> impl Iterator<Item = (u64, Entry)> {
        let now = self.time(clock);
        // Walking an empty table would only make the kernel back its pages.
        let count = if self.usage().live == 0 {
            0
        } else {
            usize::MAX
        };
        self.live_states(now)
            .take(count)
            .filter_map(move |(id, state)| Some((id, self.entry(state, now)?)))
    }

    /// What one key has spent: with plans, under the one that clears last. Takes no lock.
    #[inline]
    pub fn get(&self, id: u64, clock: Clock) -> Option<Entry> {
        if self.slides {
            return self.entries_of(id, clock).reduce(Entry::with_part);
        }
        if self.has_plans {
            return self
                .entries_of(id, clock)
                .max_by_key(|entry| entry.clears_in(clock));
        }
        let (_, state) = self
            .find(id)?
            .snapshot()
            .filter(|&(found, _)| found == id)?;
        self.entry(state, self.time(clock))
    }

    /// Each of a key's counters. Takes no lock.
    pub fn entries_of(&self, id: u64, clock: Clock) -> impl Iterator<Item = Entry> {
        let states = self
            .slots_of(id)
            .filter_map(Slot::snapshot)
            .filter(move |&(found, _)| found == id);
        states.filter_map(move |(_, state)| self.entry(state, self.time(clock)))
    }

    /// Stores an entry, unless its counter has spent more or all its places hold keys that have.
    /// Requests in flight belong to their workers and are not stored.
    pub fn put(&self, id: u64, entry: Entry, clock: Clock, process: Process) {
        self.merge(id, entry, u64::max, clock, process);
    }

    /// Gives a counter what `combine` makes of its own amount and the entry's, in the entry's
    /// units.
    pub fn merge(
        &self,
        id: u64,
        entry: Entry,
        combine: impl Fn(u64, u64) -> u64,
        clock: Clock,
        process: Process,
    ) {
        let now = self.time(clock);
        let _guard = lock(self.group(id).lock(), process);
        let is_same = |slot: &Slot<'m>| {
            self.entry(slot.state(), now)
                .is_some_and(|known| known.is_of_plan(entry))
        };
        let own = if self.has_plans || self.slides {
            self.slots_of(id).find(is_same)
        } else {
            self.find(id)
        };
        let known = own.map_or(0, Slot::state);
        let state = match (entry, self.kind) {
            (Entry::Rate { pace, debt }, Kind::Rate) => {
                let owed = self
                    .debt(known, now)
                    .map_or(0, |(old, owed)| pace.rescale(owed, old));
                self.rate_state(pace, combine(owed, debt), now)
            }
            (Entry::Quota { count, end }, Kind::Quota) if end > now => {
                self.group(id).rare_marks_until().fetch_max(end, Relaxed);
                let open = Some(QuotaState::unpack(known)).filter(|known| known.end > now);
                let window = open.unwrap_or(QuotaState {
                    count: 0,
                    end,
                    period: 0,
                });
                QuotaState {
                    count: combine(window.count, count),
                    end: window.end.max(end),
                    ..window
                }
                .pack()
            }
            _ => return,
        };
        if own.is_none() && state == 0 {
            return;
        }
        let place = own
            .or_else(|| self.free_slot(id, now, |slot| slot.id() == id && slot.state() != 0))
            .or_else(|| self.make_room(id, now));
        self.store(place, id, state, now);
    }

    /// Writes to the key's `own` slot, or to one whose key has spent no more. Needs the lock.
    pub(super) fn store(&self, own: Option<Slot<'m>>, id: u64, state: u64, now: u64) {
        if let Some(slot) = own {
            return self.write(slot, id, state);
        }
        let [vacancy, ..] = self.lightest(id, now, |_| false);
        match (vacancy, self.latest_part(id, None, now)) {
            (Some(free), _) if free.spent == 0.0 => self.write(free.slot, id, state),
            (_, Some(latest)) => self.add_to_part(latest, state),
            (Some(lighter), None) if lighter.spent <= self.weight(state, now) => {
                self.evict(lighter.slot, now);
                self.write(lighter.slot, id, state);
            }
            _ => self.count_forgotten(id),
        }
    }

    /// Forgets what a key has spent under any plan. Requests in flight stay counted until they end.
    pub fn remove(&self, id: u64, process: Process) {
        let _guard = lock(self.group(id).lock(), process);
        if self.kind != Kind::Concurrency {
            for slot in self.slots_of(id) {
                self.write(slot, id, 0);
            }
        }
    }

    pub fn bucket_count(&self) -> usize {
        self.buckets.len()
    }

    /// Frees the expired keys in some buckets. Only [`Table::usage`] needs that: a new key takes an
    /// expired slot as readily as a free one.
    pub fn sweep(&self, buckets: Range<usize>, clock: Clock, process: Process) {
        let now = self.time(clock);
        let is_expired =
            |slot: &Slot<'m>, now| slot.state() != 0 && !self.is_live(slot.state(), now);
        for (index, bucket) in giving_way(
            self.buckets
                .iter()
                .enumerate()
                .take(buckets.end)
                .skip(buckets.start),
        ) {
            for slot in bucket.iter().map(Slot).filter(|slot| is_expired(slot, now)) {
                let group = Group(&self.groups[index / self.group_buckets]);
                let _guard = lock(group.lock(), process);
                if is_expired(&slot, self.time(group.advance_to(clock))) {
                    self.write(slot, slot.id(), 0);
                }
            }
        }
    }

    /// Frees dead holders' locks before their process ids can be used again.
    pub(super) fn release_abandoned_locks(&self, process: Process) {
        for group in self.groups {
            release_if_abandoned(Group(group).lock(), process);
        }
    }
}
