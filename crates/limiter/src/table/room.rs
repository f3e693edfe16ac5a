//! Where a new key goes, and which key a full table forgets for it.

use super::{BUCKET_SLOTS, OnFull, Slot, SlotBucket, Table, spread};
use crate::rule::Kind;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

/// A crowded table keeps so many of the lightest keys among an id's places, which are newcomers.
/// They would otherwise push each other out before any of them had reached its limit.
const SPARED: usize = 3;
/// Enough that a table whose heavy keys fill three quarters never looks seven eighths full.
const SAMPLE_BUCKETS: usize = 32;

/// All of a group, in any zone of up to 64 MiB.
const MAX_SEARCHED_BUCKETS: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Vacancy<'m> {
    pub slot: Slot<'m>,
    /// What the key in that slot has spent; 0 if it is free.
    pub spent: f64,
}

impl Vacancy<'_> {
    /// Rounded up, but not for the fraction by which a quota's weight orders equal counts.
    fn requests(spent: f64) -> f64 {
        (spent - 0.05).ceil()
    }
}

impl<'m> Table<'m> {
    /// A free slot or, if the table evicts, the slot of the key to forget. Passes over slots that
    /// are `promised` to the same request, and over the key's own counters.
    pub(crate) fn vacancy(
        &self,
        id: u64,
        now: u64,
        promised: impl Fn(Slot<'m>) -> bool,
    ) -> Option<Vacancy<'m>> {
        let [least, .., heavier] = self.lightest(id, now, promised);
        let is_better = |heavier: &Vacancy<'m>| {
            let requests = Vacancy::requests(heavier.spent);
            least.is_some_and(|least| Vacancy::requests(least.spent) < requests)
                && self.is_crowded(id, requests, now)
        };
        heavier.filter(is_better).or(least)
    }

    /// Lightest first. A free slot comes alone.
    pub(super) fn lightest(
        &self,
        id: u64,
        now: u64,
        promised: impl Fn(Slot<'m>) -> bool,
    ) -> [Option<Vacancy<'m>>; SPARED + 1] {
        let mut lightest = [None; SPARED + 1];
        let is_own_rate = |slot: Slot<'m>| {
            self.has_plans && self.kind == Kind::Rate && slot.id() == id && slot.state() != 0
        };
        lightest[0] = self
            .free_slot(id, now, |slot| promised(slot) || is_own_rate(slot))
            .map(|slot| Vacancy { slot, spent: 0.0 });
        if lightest[0].is_some() || self.on_full == OnFull::Refuse {
            return lightest;
        }
        // Among equals the first goes. Were that always the same slot, newcomers would all push
        // each other out of it.
        let start = (id >> 32).wrapping_add(now) as usize % (2 * BUCKET_SLOTS);
        for slot in self
            .places_of(id)
            .skip(start)
            .chain(self.places_of(id).take(start))
        {
            let spent = self.weight(slot.state(), now);
            let is_lighter =
                |known: &Option<Vacancy<'m>>| known.is_none_or(|known| spent < known.spent);
            if is_lighter(&lightest[SPARED]) && slot.id() != id && !promised(slot) {
                let place = lightest.iter().position(is_lighter).unwrap_or(SPARED);
                lightest.copy_within(place..SPARED, place + 1);
                lightest[place] = Some(Vacancy { slot, spent });
            }
        }
        lightest
    }

    /// Whether keys that have spent so many requests fill seven eighths of the table, judged by a
    /// sample.
    fn is_crowded(&self, id: u64, requests: f64, now: u64) -> bool {
        let Some(starts) = self.group_buckets.checked_sub(SAMPLE_BUCKETS) else {
            return false;
        };
        let start = self.group_index(id) * self.group_buckets + spread(id as u32, starts + 1);
        let sample = self.buckets[start..][..SAMPLE_BUCKETS].as_flattened();
        let is_lighter =
            |slot: &Slot<'m>| Vacancy::requests(self.weight(slot.state(), now)) < requests;
        sample
            .iter()
            .map(Slot)
            .filter(is_lighter)
            .nth(sample.len() / 8)
            .is_none()
    }

    /// An unused or expired slot in the emptier of the id's buckets.
    pub(crate) fn free_slot(
        &self,
        id: u64,
        now: u64,
        promised: impl Fn(Slot<'m>) -> bool,
    ) -> Option<Slot<'m>> {
        let bucket = self.first_bucket(id);
        // A bucket fills from the front, so this shows at a glance that most of it is free.
        if bucket[BUCKET_SLOTS / 2 - 1..]
            .iter()
            .all(|slot| Slot(slot).state() == 0)
            && let Some(slot) = bucket
                .iter()
                .map(Slot)
                .find(|&slot| !self.is_live(slot.state(), now) && !promised(slot))
        {
            return Some(slot);
        }
        let first = (bucket, self.free_places(bucket, now));
        let pick = |(bucket, free): (&'m SlotBucket, u32)| {
            let places = free.trailing_zeros() as usize..BUCKET_SLOTS;
            places
                .filter(|place| free >> place & 1 != 0)
                .map(|place| Slot(&bucket[place]))
                .find(|&slot| !promised(slot))
        };
        // Keeping to the first bucket while it has room makes most lookups short.
        if first.1.count_ones() as usize > BUCKET_SLOTS / 2
            && let Some(slot) = pick(first)
        {
            return Some(slot);
        }
        let second = (
            self.second_bucket(id),
            self.free_places(self.second_bucket(id), now),
        );
        let (emptier, fuller) = if second.1.count_ones() > first.1.count_ones() {
            (second, first)
        } else {
            (first, second)
        };
        pick(emptier).or_else(|| pick(fuller))
    }

    /// Frees one of the id's places, by moving other keys on to their other buckets. Keys that are
    /// copied arrive in the order of their old buckets, and would otherwise crowd each other out of
    /// a table that has room for all. Needs the lock.
    #[cold]
    pub(super) fn make_room(&self, id: u64, now: u64) -> Option<Slot<'m>> {
        if self.group(id).keys().load(Relaxed) >= (self.group_buckets * BUCKET_SLOTS) as u64 {
            return None;
        }
        // Each bucket, with the earlier one and its slot whose key could move here.
        let mut reached = vec![
            (self.first_bucket(id), None),
            (self.second_bucket(id), None),
        ];
        let mut seen = HashSet::<_>::from_iter(reached.iter().map(|it| std::ptr::from_ref(it.0)));
        for mut index in 0..MAX_SEARCHED_BUCKETS {
            let slots = reached.get(index)?.0.iter().map(Slot);
            if let Some(mut free) = slots.clone().find(|it| !self.is_live(it.state(), now)) {
                while let Some((earlier, slot)) = reached[index].1 {
                    self.write(free, Slot::id(slot), Slot::state(slot));
                    (free, index) = (slot, earlier);
                }
                return Some(free);
            }
            for slot in slots {
                for bucket in [self.first_bucket(slot.id()), self.second_bucket(slot.id())] {
                    if seen.insert(bucket) {
                        reached.push((bucket, Some((index, slot))));
                    }
                }
            }
        }
        None
    }

    /// One bit for each slot.
    fn free_places(&self, bucket: &'m SlotBucket, now: u64) -> u32 {
        bucket.iter().rev().fold(0, |free, slot| {
            free << 1 | u32::from(!self.is_live(Slot(slot).state(), now))
        })
    }
}
