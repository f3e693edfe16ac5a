//! The arithmetic of each kind of limit, once: from a key's state and a cost to its next state.

use super::Table;
use super::counter::{MAX_TICKS, QuotaState, RateState};
use crate::claim::Reading;
use crate::clock::Clock;
use crate::rule::{Pace, Quota, Rule};

/// What a cost does to a key, whether or not it fits.
#[derive(Clone, Copy)]
pub(crate) struct Effect {
    pub reading: Reading,
    /// The state without the cost. It is a new one only if the key was counted under another rule.
    pub uncharged: u64,
    pub charged: u64,
}

impl Table<'_> {
    /// `state` is 0 for a new key, and `units` is the cost in the rule's units. It writes to no
    /// slot.
    #[inline]
    pub(crate) fn step(&self, state: u64, rule: &Rule<'_>, units: u64, now: u64) -> Effect {
        match rule {
            Rule::Rate(bucket) if self.is_at_pace(state, bucket.pace) => {
                rate(state, bucket.pace, units.min(MAX_TICKS), now)
            }
            Rule::Rate(bucket) => self.rate_from_other_pace(state, bucket.pace, units, now),
            Rule::Quota(rule) => quota(state, rule, self.period_index(rule), units, now),
            Rule::Concurrency(_) => Effect {
                reading: Reading {
                    spent: state,
                    window_end: 0,
                    now,
                },
                uncharged: state,
                charged: state.saturating_add(units),
            },
        }
    }

    /// A cost of 1, for a state that is counted under this very rule, in a table without plans.
    #[inline(always)]
    pub(crate) fn step_known(&self, state: u64, rule: &Rule<'_>, clock: Clock) -> Option<Effect> {
        if let Rule::Rate(bucket) = rule {
            let is_known = state != 0 && self.is_at_pace(state, bucket.pace);
            let units = bucket.pace.ticks_per_request();
            return is_known.then(|| rate(state, bucket.pace, units, clock.steady));
        }
        let Rule::Quota(rule) = rule else { return None };
        if self.slides {
            return None;
        }
        let step = quota(state, rule, 0, 1, clock.wall);
        (state != 0 && step.uncharged == state).then_some(step)
    }

    #[inline]
    pub(crate) fn is_at_pace(&self, state: u64, pace: Pace) -> bool {
        self.dictionary.get(RateState::unpack(state).pace_index) == pace.to_bits()
    }

    /// For a new key, and one whose rate a reload has changed.
    fn rate_from_other_pace(&self, state: u64, pace: Pace, units: u64, now: u64) -> Effect {
        let (spent, uncharged) = match self.debt(state, now) {
            None => (0, state),
            Some((old, debt))
                if self
                    .nearest_pace(pace)
                    .is_some_and(|(_, nearest)| nearest == old) =>
            {
                (pace.rescale_up(debt, old), state)
            }
            Some((old, debt)) => {
                let debt = pace.convert(debt, old, pace.ticks_per_request());
                (debt, self.rate_state(pace, debt, now))
            }
        };
        let charged = self.rate_state(pace, spent.saturating_add(units), now);
        Effect {
            reading: Reading {
                spent,
                window_end: 0,
                now,
            },
            uncharged,
            charged,
        }
    }
}

/// For a state that is counted at this pace, and at most [`MAX_TICKS`] units.
#[inline]
fn rate(state: u64, pace: Pace, units: u64, now: u64) -> Effect {
    let ticks = now.wrapping_mul(pace.ticks_per_ms());
    let empty_at = ticks.max(state & MAX_TICKS);
    Effect {
        reading: Reading {
            spent: empty_at - ticks,
            window_end: 0,
            now,
        },
        uncharged: state,
        charged: state & !MAX_TICKS | empty_at.wrapping_add(units).min(MAX_TICKS),
    }
}

fn quota(state: u64, rule: &Quota<'_>, period: usize, units: u64, now: u64) -> Effect {
    let stored = QuotaState::unpack(state);
    let end = rule.end_of_window(stored.end, now);
    let (spent, window_end, uncharged) = if stored.end == end {
        (stored.count, end, state)
    } else if stored.end > now {
        let moved = QuotaState { end, ..stored }.pack();
        (stored.count, QuotaState::unpack(moved).end, moved)
    } else {
        (0, end, state)
    };
    let charged = QuotaState {
        count: spent.saturating_add(units),
        end: window_end,
        period,
    }
    .pack();
    Effect {
        reading: Reading {
            spent,
            window_end,
            now,
        },
        uncharged,
        charged,
    }
}
