//! The tables of a zone with a store. One follows what the store says, to go on from when it fails.
//! The other holds what the store has not been told, until that is taken out for it.

use super::counter::QuotaState;
use super::{Counter, Entry, Group, Slot, Table};
use crate::claim::Claim;
use crate::clock::Clock;
use crate::lock::{Process, lock};
use crate::rule::{Kind, Rule};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// A counter that has left its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taken {
    pub id: u64,
    pub entry: Entry,
    /// [`Quota::period`](crate::rule::Quota::period), or 0 if the table does not know it.
    pub period: u64,
}

impl<'m> Table<'m> {
    /// Makes the key's counter what a store has left it at, with this claim decided.
    pub fn follow<T>(&self, claim: &Claim<'_, T>, clock: Clock, process: Process) {
        self.change(claim, clock, process, |_| claim.spent());
    }

    /// Adds a charge that was made in another table, but for what has drained or ended since.
    pub fn add<T>(&self, claim: &Claim<'_, T>, clock: Clock, process: Process) {
        if let units @ 1.. = claim.refundable(claim.cost, self.time(clock)) {
            self.change(claim, clock, process, |spent| spent.saturating_add(units));
        }
    }

    fn change<T>(
        &self,
        claim: &Claim<'_, T>,
        clock: Clock,
        process: Process,
        spent: impl FnOnce(u64) -> u64,
    ) {
        let Claim {
            id, rule, reading, ..
        } = claim;
        let group = self.group(*id);
        let _guard = lock(group.lock(), process);
        let now = self.time(group.advance_to(clock));
        let Counter {
            slot: own, besides, ..
        } = self.counter(*id, rule, now);
        let spent = spent(
            self.step(own.map_or(0, Slot::state), rule, 0, now)
                .reading
                .spent
                + besides,
        );
        let spent = spent.saturating_sub(besides);
        let state = match rule {
            Rule::Rate(bucket) => self.rate_state(bucket.pace, spent, now),
            Rule::Quota(quota) => {
                let end = quota.end_of_window(reading.window_end, now);
                QuotaState {
                    count: spent,
                    end,
                    period: self.period_index(quota),
                }
                .pack()
            }
            Rule::Concurrency(_) => return,
        };
        if own.is_some() || state != 0 {
            self.store(own, *id, state, now);
        }
    }

    /// Takes a key's counters out.
    pub fn take(&self, id: u64, clock: Clock, process: Process) -> Vec<Taken> {
        let group = self.group(id);
        // Looking into an empty table would only make the kernel back its pages.
        if group.keys().load(Relaxed) == 0 {
            return Vec::new();
        }
        self.slots_of(id)
            .filter_map(|slot| self.take_slot(group, slot, clock, process))
            .collect()
    }

    /// Takes out the counters of some buckets, each as it is asked for.
    pub fn take_from(
        &self,
        buckets: Range<usize>,
        clock: Clock,
        process: Process,
    ) -> impl Iterator<Item = Taken> {
        self.buckets
            .iter()
            .enumerate()
            .take(buckets.end)
            .skip(buckets.start)
            .flat_map(move |(index, bucket)| {
                let group = Group(&self.groups[index / self.group_buckets]);
                let used = bucket.iter().map(Slot).filter(|slot| slot.state() != 0);
                used.filter_map(move |slot| self.take_slot(group, slot, clock, process))
            })
    }

    fn take_slot(
        &self,
        group: Group<'m>,
        slot: Slot<'m>,
        clock: Clock,
        process: Process,
    ) -> Option<Taken> {
        let _guard = lock(group.lock(), process);
        let (id, state) = slot.snapshot().filter(|_| self.kind != Kind::Concurrency)?;
        self.write(slot, id, 0);
        let period = if self.kind == Kind::Quota {
            self.dictionary.get(QuotaState::unpack(state).period)
        } else {
            0
        };
        Some(Taken {
            id,
            entry: self.entry(state, self.time(group.advance_to(clock)))?,
            period,
        })
    }
}
