//! A claim as plain numbers, which can outlive its request.

use super::ZoneSpec;
use super::script::Answer;
use limit_id_limiter::{
    abuse::{Ban, Value},
    claim::{Claim, Outcome, Reading, StoreAnswer},
    clock::Clock,
    rule::{Kind, Pace, Quota, Rule, SHORTEST_MONTH, Window},
    table::Entry,
};

/// One identity in one zone. The zone is an index among those that [`super::Limits`] was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StoredKey {
    pub zone: usize,
    pub id: u64,
}

impl StoredKey {
    /// With the kind of limit in it, so that a reload may change that.
    pub fn name(self, zones: &[ZoneSpec]) -> String {
        let ZoneSpec {
            name, kind, unit, ..
        } = &zones[self.zone];
        crate::key(self.id, name, kind.name_in(*unit))
    }

    /// Where its slots are. A rate or quota keeps its holds as slots.
    pub fn slots_name(self, zones: &[ZoneSpec]) -> String {
        match zones[self.zone].kind {
            Kind::Concurrency => self.name(zones),
            Kind::Rate | Kind::Quota => self.name(zones) + ":held",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shape {
    /// A millisecond drains so many ticks.
    Rate {
        drain: u64,
        unit: u64,
    },
    Calendar {
        period: u8,
    },
    Anchored,
    FromFirstRequest {
        length: u64,
    },
    Sliding {
        length: u64,
    },
    Concurrency,
}

/// A rule, as far as a store needs to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StoredRule {
    pub shape: Shape,
    pub capacity: u64,
    /// Tells a key's counters apart in a zone with plans. 0 in any other.
    pub period: u64,
}

impl StoredRule {
    fn of(rule: &Rule<'_>, has_plans: bool) -> Self {
        let shape = match rule {
            Rule::Rate(bucket) => Shape::Rate {
                drain: bucket.pace.ticks_per_ms(),
                unit: rule.unit(),
            },
            Rule::Quota(quota) => match quota.window {
                Window::Calendar(period, _) => Shape::Calendar {
                    period: period as u8,
                },
                Window::Anchored(..) => Shape::Anchored,
                Window::FromFirstRequest(length) => Shape::FromFirstRequest { length },
                Window::Sliding(length) => Shape::Sliding { length },
            },
            Rule::Concurrency(_) => Shape::Concurrency,
        };
        let period = if let Rule::Quota(quota) = rule {
            quota.period()
        } else {
            1
        };
        Self {
            shape,
            capacity: rule.capacity(),
            period: if has_plans { period } else { 0 },
        }
    }

    pub fn drain(self) -> u64 {
        if let Shape::Rate { drain, .. } = self.shape {
            drain
        } else {
            0
        }
    }

    pub fn units(self, cost: u64) -> u64 {
        if let Shape::Rate { unit, .. } = self.shape {
            cost.saturating_mul(unit)
        } else {
            cost
        }
    }

    /// The reading so many milliseconds later, if nothing is spent meanwhile. `None` past its
    /// window.
    pub fn aged(self, reading: Reading, elapsed: u64) -> Option<Reading> {
        let spent = reading
            .spent
            .saturating_sub(elapsed.saturating_mul(self.drain()));
        let now = reading.now.saturating_add(elapsed);
        (reading.window_end == 0 || now < reading.window_end).then_some(Reading {
            spent,
            now,
            ..reading
        })
    }
}

/// A claim on a stored zone. [`super::Limits::decide`] fills in the public fields.
#[derive(Clone, Debug)]
pub struct StoredClaim {
    /// On the store's clock. All zero where another claim was refused without a round trip.
    pub reading: Reading,
    pub outcome: Outcome,
    /// The store gave no answer.
    pub failed: bool,
    /// Names its slot or hold, or the lease that a charge came from.
    pub receipt: u64,
    /// Its charge is given back if the decision is dropped before it is taken. A slot's always is.
    pub is_provisional: bool,
    /// It goes to the store even if that has just refused the key.
    pub must_ask: bool,
    /// With `queue=`, it leaves the slots that other nodes' waiters are due.
    pub contender: Option<super::Contender>,
    pub abuse: Option<Box<StoredAbuseCheck>>,
    pub(super) hold: Option<StoredHold>,
    pub(super) key: StoredKey,
    pub(super) terms: StoredRule,
    /// Of a calendar quota: the bounds of this window and the next, by this node's clock.
    pub(super) bounds: [u64; 3],
    pub(super) cost: u64,
    pub(super) needs: u64,
    pub(super) dry_run: bool,
    /// A lease knows nothing of the fleet's holds, nor of the queue that sets a delay.
    pub(super) may_lease: bool,
}

/// As the limiter's `Hold`.
#[derive(Clone, Copy, Debug)]
pub(super) struct StoredHold {
    amount: u64,
    others: u64,
}

/// Of a zone with `ban=` or `distinct=`.
#[derive(Clone, Debug, Default)]
pub struct StoredAbuseCheck {
    pub(super) ban: Option<Ban>,
    /// Each with whether it is new.
    pub(super) values: Option<Vec<(u64, bool)>>,
    /// 0 if it is not.
    pub banned_until: u64,
    pub(super) new_ban: u64,
}

impl StoredClaim {
    /// `None` if the store gave none.
    pub fn answer(&self) -> Option<StoreAnswer> {
        let abuse = self.abuse.as_deref();
        let values = abuse.iter().flat_map(|abuse| abuse.values.iter().flatten());
        (!self.failed).then(|| StoreAnswer {
            reading: self.reading,
            outcome: self.outcome,
            receipt: self.receipt,
            held: self.hold.map_or(0, |hold| hold.others),
            banned_until: self.banned_until(),
            new_ban: abuse.map_or(0, |abuse| abuse.new_ban),
            new_values: values.map(|&(_, is_new)| is_new).collect(),
        })
    }

    pub fn banned_until(&self) -> u64 {
        self.abuse.as_ref().map_or(0, |abuse| abuse.banned_until)
    }

    /// Takes its part of a reply.
    pub(super) fn read_answer(&mut self, (reading, outcome, mut numbers): Answer<'_>) {
        (self.reading, self.outcome) = (reading, outcome);
        if let Some(hold) = &mut self.hold {
            hold.others = numbers.split_off_first().copied().unwrap_or(0);
        }
        self.read_abuse(numbers);
    }

    pub(super) fn read_abuse(&mut self, numbers: &[u64]) {
        let (Some(abuse), &[banned_until, new_ban, ref flags @ ..]) = (&mut self.abuse, numbers)
        else {
            return;
        };
        (abuse.banned_until, abuse.new_ban) = (banned_until, new_ban);
        if let Some(values) = abuse
            .values
            .as_mut()
            .filter(|values| values.len() == flags.len())
        {
            values
                .iter_mut()
                .zip(flags)
                .for_each(|((_, is_new), &flag)| *is_new = flag == 1);
            self.cost = self.cost.min(1) * flags.iter().sum::<u64>();
        }
    }

    /// Takes the claim as it stands, with its reading and outcome.
    pub fn new<T>(zone: usize, claim: &Claim<'_, T>, clock: Clock) -> Self {
        let bounds = match claim.rule {
            Rule::Quota(Quota {
                window: Window::Calendar(period, calendar),
                ..
            }) => {
                let (start, end) = calendar.window(*period, clock.wall);
                [start, end, calendar.end_of_next(*period, end)]
            }
            Rule::Quota(Quota {
                window: Window::Anchored(anchor, calendar),
                ..
            }) => anchor.bounds(calendar, clock.wall),
            _ => [0; 3],
        };
        let may_delay =
            matches!(claim.rule, Rule::Rate(bucket) if bucket.undelayed < bucket.capacity);
        Self {
            reading: claim.reading,
            outcome: claim.outcome,
            failed: false,
            receipt: 0,
            is_provisional: claim.rule.kind() == Kind::Concurrency,
            must_ask: false,
            contender: None,
            abuse: claim.abuse.map(|abuse| {
                let values = abuse.values.map(|(values, _)| {
                    values
                        .iter()
                        .map(Value)
                        .map(|it| (it.id(), it.is_new()))
                        .collect()
                });
                Box::new(StoredAbuseCheck {
                    ban: abuse.ban.map(|(ban, _)| ban),
                    values,
                    ..StoredAbuseCheck::default()
                })
            }),
            hold: claim.hold.map(|hold| StoredHold {
                amount: hold.amount.get(),
                others: 0,
            }),
            key: StoredKey { zone, id: claim.id },
            terms: StoredRule::of(claim.rule, claim.table.has_plans()),
            bounds,
            cost: claim.cost,
            needs: claim.needs,
            dry_run: claim.dry_run,
            may_lease: !may_delay
                && claim.needs > 0
                && claim.hold.is_none()
                && claim.rule.kind() != Kind::Concurrency,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.outcome == Outcome::Uncharged && !self.failed
    }

    pub(super) fn fits(&self, reading: Reading) -> bool {
        self.needs == 0
            || reading.spent.saturating_add(self.terms.units(self.needs)) <= self.terms.capacity
    }

    /// What the key has spent once the decision stands.
    pub(super) fn reading_after(&self) -> Reading {
        let charged = if self.outcome == Outcome::Charged {
            self.terms.units(self.cost)
        } else {
            0
        };
        Reading {
            spent: self.reading.spent.saturating_add(charged),
            ..self.reading
        }
    }

    /// The size of the slot or the hold that it takes.
    pub(super) fn slot_size(&self) -> u64 {
        match (self.hold, self.terms.shape) {
            (Some(hold), _) => hold.amount,
            (None, Shape::Concurrency) => self.cost,
            (None, _) => 0,
        }
    }

    pub(super) fn adds_to_count(&self) -> bool {
        self.terms.shape != Shape::Concurrency && self.cost > 0
    }

    /// Those of `distinct=`, each with whether it is new.
    pub(super) fn values(&self) -> Option<&[(u64, bool)]> {
        self.abuse.as_ref()?.values.as_deref()
    }

    /// When the window ends that a charge at this time belongs to. 0 unless it is a quota.
    pub(super) fn window_end_at(&self, time: u64) -> u64 {
        let known = self.reading_after();
        match self.terms.shape {
            // As the script's `calendar_end`.
            Shape::Calendar { .. } => match self.bounds {
                [_, end, next] if time >= end => {
                    end + (time + 1 - end).next_multiple_of(next - end)
                }
                [start, end, _] => end - (end - 1 - time) / (end - start) * (end - start),
            },
            // As its `anchored_end`.
            Shape::Anchored => match self.bounds {
                _ if known.window_end > time => known.window_end,
                [_, end, _] if end > time && end >= known.window_end + SHORTEST_MONTH => end,
                [.., next] => next,
            },
            Shape::FromFirstRequest { .. } if known.spent > 0 && known.window_end > time => {
                known.window_end
            }
            Shape::FromFirstRequest { length } => time + length,
            Shape::Sliding { length } => (time + 1).next_multiple_of((length / 8).max(1)) + length,
            Shape::Rate { .. } | Shape::Concurrency => 0,
        }
    }

    /// So many units, as a table keeps them. `None` for slots.
    pub(super) fn entry(&self, units: u64, window_end: u64) -> Option<Entry> {
        match self.terms.shape {
            Shape::Rate { drain, unit } => {
                Pace::from_bits(drain << 48 | unit).map(|pace| Entry::Rate { pace, debt: units })
            }
            Shape::Concurrency => None,
            _ => Some(Entry::Quota {
                count: units,
                end: window_end,
            }),
        }
    }

    pub(super) fn takes_slot(&self) -> bool {
        self.slot_size() > 0
    }
}
