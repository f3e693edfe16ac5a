//! A sliding window. What a key spends in one eighth of it is a part, with a slot of its own under
//! the key's id. A part ends one whole window after its eighth does.
//!
//! Where there is no room for a part, it is folded into a later one. So nothing is freed early
//! while the key has a slot.

use super::counter::QuotaState;
use super::{Counter, Slot, Table};
use crate::rule::Quota;

impl<'m> Table<'m> {
    fn parts(
        &self,
        id: u64,
        now: u64,
    ) -> impl Iterator<Item = (Slot<'m>, QuotaState)> + Clone + use<'m> {
        self.slots_of(id)
            .map(|slot| (slot, QuotaState::unpack(slot.state())))
            .filter(move |(_, part)| part.end > now)
    }

    /// Those that count under this rule: not a longer plan's.
    fn parts_under(
        &self,
        id: u64,
        quota: &Quota<'_>,
        now: u64,
    ) -> impl Iterator<Item = (Slot<'m>, QuotaState)> {
        let period = quota.period();
        let (_, end) = quota.window_at(now);
        self.parts(id, now).filter(move |(_, part)| {
            !self.has_plans
                || self.dictionary.get(part.period) <= period
                    && (part.end <= end || part.ends_at(end))
        })
    }

    /// The part that a charge goes into, and what the others hold. Needs the lock.
    pub(super) fn current_part(&self, id: u64, quota: &Quota<'_>, now: u64) -> Counter<'m> {
        let (_, end) = quota.window_at(now);
        let period = self.period_index(quota);
        let mut counter = Counter::default();
        for (slot, part) in self.parts_under(id, quota, now) {
            match counter.slot {
                _ if part.end < end || ![0, period].contains(&part.period) => {
                    counter.besides += part.count
                }
                None => counter.slot = Some(slot),
                // A reload has shortened the window.
                Some(current) => self.fold(slot, current),
            }
        }
        Counter {
            state: counter.slot.map_or(0, Slot::state),
            ..counter
        }
    }

    /// When `excess` will have been freed. Needs the lock.
    #[cold]
    pub(crate) fn freed_at(
        &self,
        id: u64,
        quota: &Quota<'_>,
        excess: u64,
        now: u64,
    ) -> Option<u64> {
        let parts = || self.parts_under(id, quota, now).map(|(_, part)| part);
        let freed_by = |time: u64| {
            parts()
                .filter(|part| part.end <= time)
                .map(|part| part.count)
                .sum::<u64>()
        };
        parts()
            .map(|part| part.end)
            .filter(|&end| freed_by(end) >= excess)
            .min()
    }

    pub(crate) fn part_that_ends(&self, id: u64, end: u64, now: u64) -> Option<Slot<'m>> {
        self.parts(id, now)
            .find(|(_, part)| part.ends_at(end))
            .map(|(slot, _)| slot)
    }

    /// `None` in a table that does not slide.
    pub(crate) fn latest_part(
        &self,
        id: u64,
        but_for: Option<Slot<'m>>,
        now: u64,
    ) -> Option<Slot<'m>> {
        if !self.slides {
            return None;
        }
        self.parts(id, now)
            .filter(|&(slot, _)| Some(slot) != but_for)
            .max_by_key(|(_, part)| part.end)
            .map(|(slot, _)| slot)
    }

    /// Before another key takes the slot, which needs the lock.
    #[cold]
    pub(crate) fn evict(&self, slot: Slot<'m>, now: u64) {
        self.count_forgotten(slot.id());
        if let Some(latest) = self.latest_part(slot.id(), Some(slot), now) {
            self.fold(slot, latest);
        }
    }

    fn fold(&self, slot: Slot<'m>, into: Slot<'m>) {
        self.add_to_part(into, slot.state());
        self.write(slot, slot.id(), 0);
    }

    pub(super) fn add_to_part(&self, slot: Slot<'m>, state: u64) {
        let part = QuotaState::unpack(slot.state());
        let other = QuotaState::unpack(state);
        slot.set_state(
            QuotaState {
                count: part.count + other.count,
                end: part.end.max(other.end),
                ..part
            }
            .pack(),
        );
    }
}
