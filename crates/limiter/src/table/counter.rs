//! How each kind of limit packs its count into a slot's one state word.

use super::{Table, dictionary::INDEX_BITS};
use crate::claim::Reading;
use crate::clock::{MINUTE, SECOND};
use crate::rule::{Kind, Pace, Rule};

const TICK_BITS: u32 = 64 - INDEX_BITS;
pub(super) const MAX_TICKS: u64 = (1 << TICK_BITS) - 1;

/// A rate's state: the dictionary index of its pace, and the tick at which the bucket is empty.
/// Knowing each key's own pace lets the table tell which keys are live when plans differ.
#[derive(Clone, Copy)]
pub(super) struct RateState {
    pub pace_index: usize,
    empty_at: u64,
}

impl RateState {
    #[inline]
    pub fn unpack(state: u64) -> Self {
        Self {
            pace_index: (state >> TICK_BITS) as usize,
            empty_at: state & MAX_TICKS,
        }
    }

    #[inline]
    pub fn pack(pace_index: usize, pace: Pace, debt: u64, now: u64) -> u64 {
        let empty_at = now
            .wrapping_mul(pace.ticks_per_ms())
            .saturating_add(debt)
            .min(MAX_TICKS);
        (pace_index as u64) << TICK_BITS | empty_at
    }

    #[inline]
    pub fn debt(self, pace: Pace, now: u64) -> u64 {
        self.empty_at
            .saturating_sub(now.wrapping_mul(pace.ticks_per_ms()))
    }
}

/// How many bits name a plan's period, where a quota's state has one.
pub(super) const PERIOD_BITS: u32 = 4;

/// A quota's state is a tier, a period, the window's end and the count. A larger count leaves fewer
/// bits for the end, which is rounded up to the tier's step: a window may end late, never early.
#[derive(Clone, Copy)]
struct Tier {
    count_bits: u32,
    /// Enough for the year 2089.
    end_bits: u32,
    step: u64,
    has_period: bool,
}

/// By a state's top three bits. The last tier needs the third of them for its end.
const TIERS: [Tier; 8] = {
    const fn tier(end_bits: u32, step: u64, has_period: bool) -> Tier {
        Tier {
            count_bits: 61 - end_bits - if has_period { PERIOD_BITS } else { 0 },
            end_bits,
            step,
            has_period,
        }
    }
    let largest = Tier {
        count_bits: 40,
        ..tier(22, 15 * MINUTE, false)
    };
    [
        tier(42, 1, false),
        tier(32, SECOND, false),
        tier(26, MINUTE, false),
        tier(42, 1, true),
        tier(32, SECOND, true),
        tier(26, MINUTE, true),
        largest,
        largest,
    ]
};
const LARGEST_TIER: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct QuotaState {
    pub count: u64,
    pub end: u64,
    /// The dictionary index of its plan's period. 0 if the zone has no plans, or the period is not
    /// known.
    pub period: usize,
}

#[inline]
fn mask(bits: u32) -> u64 {
    (1 << bits) - 1
}

impl QuotaState {
    #[inline]
    pub fn unpack(state: u64) -> Self {
        let Tier {
            count_bits,
            end_bits,
            step,
            has_period,
        } = TIERS[(state >> 61) as usize];
        let period = if has_period {
            state >> (61 - PERIOD_BITS) & mask(PERIOD_BITS)
        } else {
            0
        };
        Self {
            count: state & mask(count_bits),
            end: (state >> count_bits & mask(end_bits)) * step,
            period: period as usize,
        }
    }

    pub fn ends_at(self, end: u64) -> bool {
        TIERS
            .iter()
            .any(|tier| end.checked_next_multiple_of(tier.step) == Some(self.end))
    }

    #[inline]
    pub fn pack(self) -> u64 {
        let in_tier = |tier: usize| {
            let Tier {
                count_bits,
                end_bits,
                step,
                has_period,
            } = TIERS[tier];
            let period = if has_period {
                (self.period as u64) << (61 - PERIOD_BITS)
            } else {
                0
            };
            let end = self.end.div_ceil(step).min(mask(end_bits));
            (tier as u64) << 61 | period | end << count_bits | self.count.min(mask(count_bits))
        };
        let fits = |tier: usize| {
            self.count >> TIERS[tier].count_bits == 0
                && TIERS[tier].has_period == (self.period != 0)
        };
        match self.count {
            0 => 0,
            _ if fits(0) => in_tier(0),
            _ => in_tier(
                (1..LARGEST_TIER)
                    .find(|&tier| fits(tier))
                    .unwrap_or(LARGEST_TIER),
            ),
        }
    }
}

impl<'m> Table<'m> {
    /// When a window that is to `end` then does so, once its count is this large.
    pub fn rounded_end(&self, count: u64, end: u64) -> u64 {
        let period = self.has_plans.into();
        QuotaState::unpack(QuotaState { count, end, period }.pack()).end
    }

    /// The state after `units` are given back of a charge that was made under `rule` at `reading`.
    #[inline]
    pub(crate) fn state_less(
        &self,
        state: u64,
        rule: &Rule<'_>,
        reading: Reading,
        units: u64,
        now: u64,
    ) -> u64 {
        match rule {
            Rule::Rate(bucket) => self.debt(state, now).map_or(state, |(pace, debt)| {
                // Drained, not freed, which matters with plans.
                let debt = debt.saturating_sub(pace.rescale(units, bucket.pace));
                RateState::pack(RateState::unpack(state).pace_index, pace, debt, now)
            }),
            Rule::Quota(_) => match QuotaState::unpack(state) {
                stored if stored.ends_at(reading.window_end) => QuotaState {
                    count: stored.count.saturating_sub(units),
                    ..stored
                }
                .pack(),
                // The key was forgotten or its limit changed, so this may be a later window.
                _ => state,
            },
            Rule::Concurrency(_) => state.saturating_sub(units),
        }
    }

    pub(super) fn rate_state(&self, pace: Pace, debt: u64, now: u64) -> u64 {
        let nearest = if debt > 0 {
            self.nearest_pace(pace)
        } else {
            None
        };
        nearest.map_or(0, |(index, nearest)| {
            RateState::pack(index, nearest, nearest.rescale(debt, pace), now)
        })
    }

    /// `pace` itself or, once the dictionary is full, the closest in it: a slower one if there is
    /// any.
    pub(super) fn nearest_pace(&self, pace: Pace) -> Option<(usize, Pace)> {
        if let Some(index) = self.dictionary.intern(pace.to_bits()) {
            return Some((index, pace));
        }
        let known = self
            .dictionary
            .entries()
            .filter_map(|(index, bits)| Some((index, Pace::from_bits(bits)?)));
        known.reduce(|best, next| {
            let closer = if best.1.is_faster_than(pace) {
                best.1.is_faster_than(next.1)
            } else {
                next.1.is_faster_than(best.1) && !next.1.is_faster_than(pace)
            };
            if closer { next } else { best }
        })
    }

    /// A rate state's own pace and debt, if it has any.
    #[inline]
    pub(super) fn debt(&self, state: u64, now: u64) -> Option<(Pace, u64)> {
        let stored = RateState::unpack(Some(state).filter(|&state| state != 0)?);
        let pace = Pace::from_bits(self.dictionary.get(stored.pace_index))?;
        Some((pace, stored.debt(pace, now))).filter(|&(_, debt)| debt > 0)
    }

    #[inline]
    pub(super) fn is_live(&self, state: u64, now: u64) -> bool {
        state != 0
            && match self.kind {
                Kind::Rate => self.debt(state, now).is_some(),
                Kind::Quota => QuotaState::unpack(state).end > now,
                Kind::Concurrency => true,
            }
    }

    /// How many requests a state has spent, to choose which key to forget. 0 if it has expired.
    #[inline]
    pub(super) fn weight(&self, state: u64, now: u64) -> f64 {
        if state == 0 {
            return 0.0;
        }
        match self.kind {
            Kind::Rate => self.debt(state, now).map_or(0.0, |(pace, debt)| {
                debt as i64 as f64 / pace.ticks_per_request() as i64 as f64
            }),
            Kind::Quota => match QuotaState::unpack(state) {
                // Among equal counts, the window that ends first goes first.
                QuotaState { count, end, .. } if end > now => {
                    count as i64 as f64 + (end - now) as i64 as f64 * 1e-13
                }
                _ => 0.0,
            },
            Kind::Concurrency => 1.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rule::MAX_COUNT;

    #[test]
    fn a_quota_keeps_its_count_and_never_ends_early() {
        let end = 3_700_000_000_123;
        let plain = [
            (1, 1),
            ((1 << 19) - 1, 1),
            (1 << 19, SECOND),
            (1 << 29, MINUTE),
            (MAX_COUNT, 15 * MINUTE),
        ];
        let in_plans = [
            (1, 1),
            ((1 << 15) - 1, 1),
            (1 << 15, SECOND),
            (1 << 25, MINUTE),
            ((1 << 31) - 1, MINUTE),
        ];
        for (period, counts) in [(0, plain), (15, in_plans)] {
            for (count, step) in counts {
                let stored = QuotaState::unpack(QuotaState { count, end, period }.pack());
                assert_eq!(
                    (stored.count, stored.end, stored.period),
                    (count, end.next_multiple_of(step), period)
                );
            }
        }
    }
}
