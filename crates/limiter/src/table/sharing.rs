//! The tables of a zone with a store. One follows what the store says, to go on from when it fails.
//! The other holds what the store has not been told, until that is taken out for it.

use super::counter::QuotaState;
use super::{Counter, Entry, Group, Slot, Table};
use crate::claim::{Claim, Outcome};
use crate::clock::{Clock, DAY};
use crate::decide::{amend, decide};
use crate::lock::{Process, lock};
use crate::rule::{Kind, Rule};
use crate::state::mix;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

const DOUBT_LIFE: u64 = 31 * DAY;

/// A counter that has left its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taken {
    pub id: u64,
    pub entry: Entry,
    /// [`Quota::period`](crate::rule::Quota::period), or 0 if the table does not know it.
    pub period: u64,
}

impl<'m> Table<'m> {
    /// What the claim's key has spent in this table, in its rule's units.
    pub fn spent<T>(&self, claim: &Claim<'_, T>, clock: Clock, process: Process) -> u64 {
        let group = self.group(claim.id);
        let _guard = lock(group.lock(), process);
        let now = self.time(group.advance_to(clock));
        let counter = self.counter(claim.id, claim.rule, now);
        self.spent_in(&counter, claim.rule, now)
    }

    fn spent_in(&self, counter: &Counter<'m>, rule: &Rule<'_>, now: u64) -> u64 {
        let state = counter.slot.map_or(0, Slot::state);
        self.step(state, rule, 0, now).reading.spent + counter.besides
    }

    /// Makes the key's counter what a store has left it at, with this claim decided. It stood at
    /// `before` when the store was asked. Answers reach the workers in any order, so one that adds
    /// nothing to the counter holds only if it `may_correct` it.
    ///
    /// If the store `has_missed` charges that this node made alone, the claim must fit here too.
    /// The error is what the key has spent, where it does not.
    pub fn follow<T>(
        &self,
        claim: &Claim<'_, T>,
        before: u64,
        may_correct: impl FnOnce() -> bool,
        has_missed: impl FnOnce() -> bool,
        clock: Clock,
        process: Process,
    ) -> Result<(), u64> {
        let units = |cost: u64| cost.saturating_mul(claim.rule.unit());
        let mut fits = Ok(());
        self.change(claim, clock, process, |spent| {
            if !has_missed() {
                let corrects = claim.reading.spent < spent && claim.spent() <= spent;
                let holds = !corrects || spent <= before && may_correct();
                return if holds { claim.spent() } else { spent };
            }
            if claim.outcome != Outcome::Charged {
                return spent.max(claim.spent());
            }
            if claim.needs > 0 && spent.saturating_add(units(claim.needs)) > claim.rule.capacity() {
                fits = Err(spent);
                return spent;
            }
            spent.saturating_add(units(claim.cost)).max(claim.spent())
        });
        fits
    }

    /// Adds `cost` that the claim was charged elsewhere.
    pub fn add<T>(&self, claim: &Claim<'_, T>, cost: u64, clock: Clock, process: Process) {
        if let units @ 1.. = cost.saturating_mul(claim.rule.unit()) {
            self.change(claim, clock, process, |spent| spent.saturating_add(units));
        }
    }

    /// [`Claim::refundable`], for a claim that this table has charged.
    pub fn refundable<T>(&self, claim: &Claim<'_, T>, cost: u64, clock: Clock) -> u64 {
        claim.refundable(cost, self.time(clock))
    }

    /// Takes off `units` that the claim was refunded elsewhere. Gives those that were not here.
    pub fn subtract<T>(
        &self,
        claim: &Claim<'_, T>,
        units: u64,
        clock: Clock,
        process: Process,
    ) -> Option<Taken> {
        let Claim {
            id, rule, reading, ..
        } = *claim;
        let group = self.group(id);
        let _guard = lock(group.lock(), process);
        let now = self.time(group.advance_to(clock));
        let slot = if self.slides {
            self.part_that_ends(id, reading.window_end, now)
        } else {
            self.counter(id, rule, now).slot
        };
        let mut rest = units;
        if let Some(slot) = slot {
            let amount = || match self.entry(slot.state(), now) {
                Some(Entry::Rate { debt, .. }) => debt,
                Some(Entry::Quota { count, .. }) => count,
                _ => 0,
            };
            let had = amount();
            // A window that the node and the store have each opened has two ends.
            let mut reading = reading;
            if let Some(Entry::Quota { end, .. }) = self.entry(slot.state(), now) {
                reading.window_end = end;
            }
            self.write(
                slot,
                id,
                self.state_less(slot.state(), rule, reading, units, now),
            );
            rest = units.saturating_sub(had.saturating_sub(amount()));
        }
        let (entry, period) = match rule {
            _ if rest == 0 => return None,
            Rule::Rate(bucket) => (
                Entry::Rate {
                    pace: bucket.pace,
                    debt: rest,
                },
                0,
            ),
            Rule::Quota(quota) => (
                Entry::Quota {
                    count: rest,
                    end: reading.window_end,
                },
                if self.has_plans { quota.period() } else { 0 },
            ),
            Rule::Concurrency(_) => return None,
        };
        Some(Taken { id, entry, period })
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
        let counter = self.counter(*id, rule, now);
        let own = counter.slot;
        let spent = spent(self.spent_in(&counter, rule, now)).saturating_sub(counter.besides);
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

    /// For a table of marks: the node's copy of this key's count may be off.
    pub fn doubt(&self, id: u64, clock: Clock, process: Process) {
        let end = clock.wall + DOUBT_LIFE;
        self.put(id, Entry::Quota { count: 1, end }, clock, process);
    }

    /// Changes with any of the key's counters. Takes no lock.
    pub fn digest(&self, id: u64) -> u64 {
        mix(self.slots_of(id).map(Slot::state))
    }

    /// Makes the key's counters those of a store, which was asked when they had this `digest`. False
    /// if they have changed since, in a way that the store's may lack.
    pub fn correct(
        &self,
        id: u64,
        digest: u64,
        entries: &[Entry],
        clock: Clock,
        process: Process,
    ) -> bool {
        let is_unchanged = self.digest(id) == digest;
        if is_unchanged {
            self.remove(id, process);
            for &entry in entries {
                self.put(id, entry, clock, process);
            }
        }
        is_unchanged
    }

    /// Offers a key's counters to `accept`, and takes out those that it accepts. It runs under the
    /// lock, so that whoever finds a counter gone also finds it where it went.
    pub fn take(&self, id: u64, clock: Clock, process: Process, accept: impl Fn(Taken) -> bool) {
        let group = self.group(id);
        // Looking into an empty table would only make the kernel back its pages.
        if group.keys().load(Acquire) > 0 {
            for slot in self.slots_of(id) {
                self.take_slot(group, slot, clock, process, &accept);
            }
        }
    }

    /// The keys that have a counter in some buckets, expired ones too. Takes no lock.
    pub fn ids_in(&self, buckets: Range<usize>) -> impl Iterator<Item = u64> {
        let buckets = self.buckets.iter().take(buckets.end).skip(buckets.start);
        let slots = buckets.flatten().map(Slot).filter_map(Slot::snapshot);
        slots.map(|(id, _)| id)
    }

    /// As [`Self::take`], for the counters of some buckets.
    pub fn take_from(
        &self,
        buckets: Range<usize>,
        clock: Clock,
        process: Process,
        accept: impl Fn(Taken) -> bool,
    ) {
        let all = self.buckets.iter().enumerate();
        for (index, bucket) in all.take(buckets.end).skip(buckets.start) {
            let group = Group(&self.groups[index / self.group_buckets]);
            for slot in bucket.iter().map(Slot).filter(|slot| slot.state() != 0) {
                self.take_slot(group, slot, clock, process, &accept);
            }
        }
    }

    fn take_slot(
        &self,
        group: Group<'m>,
        slot: Slot<'m>,
        clock: Clock,
        process: Process,
        accept: &impl Fn(Taken) -> bool,
    ) {
        let _guard = lock(group.lock(), process);
        let Some((id, state)) = slot.snapshot().filter(|_| self.kind != Kind::Concurrency) else {
            return;
        };
        let period = if self.kind == Kind::Quota {
            self.dictionary.get(QuotaState::unpack(state).period)
        } else {
            0
        };
        let entry = self.entry(state, self.time(group.advance_to(clock)));
        if entry.is_none_or(|entry| accept(Taken { id, entry, period })) {
            self.write(slot, id, 0);
        }
    }
}

impl<T: Copy> Claim<'_, T> {
    /// Takes in its own table too the slot that a store has given it, so that the node knows its
    /// slots without the store. The error is how many the key has here, if that leaves no room.
    pub fn hold_here(&mut self, clock: Clock, process: Process) -> Result<(), u64> {
        let mut here = [Self {
            outcome: Outcome::Uncharged,
            ..*self
        }];
        decide(&mut here, clock, process);
        let [here] = here;
        match here.outcome {
            Outcome::Exceeded => return Err(here.reading.spent),
            Outcome::Charged => (self.slot, self.share) = (here.slot, here.share),
            // The table is full, and the store's word is enough.
            _ => {}
        }
        Ok(())
    }

    /// Frees the slot that it has in its own table, if any.
    pub fn release_here(&mut self, clock: Clock, process: Process) {
        if self.share.is_some() {
            amend(&mut { *self }, 0, clock, process);
            self.share = None;
        }
    }
}
