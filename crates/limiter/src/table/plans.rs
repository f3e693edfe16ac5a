//! A key in a zone with plans has a counter for each rate or period, all under its one id. So
//! nothing that happens under one plan shortens or drains what was spent under another.

use super::counter::{PERIOD_BITS, QuotaState};
use super::{BUCKET_SLOTS, Slot, SlotBucket, Table};
use crate::rule::{Pace, Quota, Rule, Window};
use std::num::NonZero;

/// Where a key stands under one rule.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counter<'m> {
    pub slot: Option<Slot<'m>>,
    pub state: u64,
    /// What the other parts of a sliding window hold.
    pub besides: u64,
    /// When a refusal ends, if other plans' windows decide that.
    pub carried_until: Option<u64>,
    /// The state is carried over from a slower rate, and drains at this one only once it is stored.
    pub is_upgrade: bool,
}

impl<'m> Counter<'m> {
    #[inline]
    pub fn in_slot(slot: Option<Slot<'m>>) -> Self {
        Self {
            slot,
            state: slot.map_or(0, Slot::state),
            ..Self::default()
        }
    }
}

impl<'m> Table<'m> {
    /// Needs the lock.
    #[inline]
    pub(crate) fn counter(&self, id: u64, rule: &Rule<'_>, now: u64) -> Counter<'m> {
        match rule {
            Rule::Rate(bucket) if self.has_plans => self.bucket_of_plan(id, bucket.pace, now),
            Rule::Quota(quota) if self.slides => self.current_part(id, quota, now),
            Rule::Quota(quota) if self.has_plans => self.window_of_plan(id, quota, now),
            _ => Counter::in_slot(self.find(id)),
        }
    }

    fn bucket_of_plan(&self, id: u64, pace: Pace, now: u64) -> Counter<'m> {
        let Some((_, pace)) = self.nearest_pace(pace) else {
            return Counter::default();
        };
        let others = self
            .slots_of(id)
            .filter_map(|slot| self.debt(slot.state(), now));
        let own = self
            .slots_of(id)
            .find(|slot| self.is_at_pace(slot.state(), pace));
        // A drained counter shows that its plan has taken over what the others had spent, while
        // they last.
        if others.clone().next().is_none() {
            self.slots_of(id)
                .filter(|&slot| Some(slot) != own)
                .for_each(|slot| self.write(slot, id, 0));
        }
        if own.is_some() {
            return Counter::in_slot(own);
        }
        let carried = others
            .clone()
            .map(|(old, debt)| pace.convert(debt, old, u64::MAX))
            .max()
            .unwrap_or(0);
        let is_upgrade = others.into_iter().any(|(old, _)| pace.is_faster_than(old));
        Counter {
            state: self.rate_state(pace, carried, now),
            is_upgrade,
            ..Counter::default()
        }
    }

    /// Gives a counter a slot, if that costs no other key its own. Needs the lock.
    #[cold]
    pub(crate) fn store_if_free(&self, id: u64, state: u64, now: u64) {
        let free = self
            .vacancy(id, now, |_| false)
            .filter(|vacancy| vacancy.spent == 0.0 && state != 0);
        if let Some(vacancy) = free {
            self.write(vacancy.slot, id, state);
        }
    }

    fn window_of_plan(&self, id: u64, quota: &Quota<'_>, now: u64) -> Counter<'m> {
        let (period, (_, end)) = (self.period_index(quota), quota.window_at(now));
        let windows = self
            .slots_of(id)
            .map(|slot| (slot, QuotaState::unpack(slot.state())));
        let open = windows.filter(|(_, window)| window.end > now);
        // A state file, a resize and a very large count each leave a window without its period.
        let may_be_own = |window: &QuotaState| {
            let may_end_early = matches!(quota.window, Window::FromFirstRequest(_));
            window.period == 0 && (window.ends_at(end) || may_end_early && window.end < end)
        };
        let own = open
            .clone()
            .find(|(_, window)| period != 0 && window.period == period);
        let own = own.or_else(|| {
            open.clone()
                .filter(|(_, it)| may_be_own(it))
                .max_by_key(|(_, it)| it.end)
        });
        let or_later = |time: u64| {
            let exhausting = self
                .carried(id, quota, time)
                .filter(|&(count, _)| count >= quota.limit);
            exhausting.map(|(_, until)| until).max().unwrap_or(time)
        };
        if let Some((slot, own)) = own {
            let carried_until = Some(or_later(own.end)).filter(|&until| until > own.end);
            return Counter {
                carried_until,
                ..Counter::in_slot(Some(slot))
            };
        }
        let carried = self
            .carried(id, quota, now)
            .reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)));
        let (count, carried_until) =
            carried.map_or((0, None), |(count, until)| (count, Some(or_later(until))));
        Counter {
            slot: None,
            state: QuotaState { count, end, period }.pack(),
            carried_until,
            ..Counter::default()
        }
    }

    /// The counts that surely belong in a window that opens at this time, and until when: those of
    /// shorter windows, and of a longer one that has only just opened.
    fn carried(&self, id: u64, quota: &Quota<'_>, time: u64) -> impl Iterator<Item = (u64, u64)> {
        let open = self
            .slots_of(id)
            .map(|slot| QuotaState::unpack(slot.state()))
            .filter(move |it| it.end > time);
        open.filter_map(move |window| {
            let its_period = self.dictionary.get(window.period);
            let until = match Quota::length_of(its_period) {
                _ if its_period < quota.period() => {
                    Some(window.end).filter(|&end| end <= quota.window_at(time).1)
                }
                length => length.map(|length| {
                    quota
                        .window_at(window.end.saturating_sub(length).min(time))
                        .1
                }),
            };
            until
                .filter(|&until| until > time)
                .map(|until| (window.count, until.min(window.end)))
        })
    }

    /// 0 without plans, and for a period that finds the dictionary full.
    #[inline]
    pub(super) fn period_index(&self, quota: &Quota<'_>) -> usize {
        if self.has_plans {
            self.dictionary
                .intern_among(1..1 << PERIOD_BITS, quota.period())
                .unwrap_or(0)
        } else {
            0
        }
    }

    /// The slots that hold a key's counters, expired ones too.
    pub(super) fn slots_of(&self, id: u64) -> impl Iterator<Item = Slot<'m>> + Clone + use<'m> {
        let (first, second) = (self.first_bucket(id), self.second_bucket(id));
        let places = |bucket: &SlotBucket| {
            bucket
                .iter()
                .rev()
                .fold(0, |bits, slot| bits << 1 | u32::from(Slot(slot).id() == id))
        };
        let mut left = places(first)
            | if std::ptr::eq(first, second) {
                0
            } else {
                places(second) << BUCKET_SLOTS
            };
        let next = move || {
            let place = NonZero::new(left)?.trailing_zeros() as usize;
            left &= left - 1;
            Some(Slot(
                &if place < BUCKET_SLOTS { first } else { second }[place % BUCKET_SLOTS],
            ))
        };
        std::iter::from_fn(next).filter(move |slot| slot.id() == id && slot.state() != 0)
    }
}
