//! One key held against one limit, and what follows from the reading that it gets.

use crate::abuse::{AbuseCheck, Value};
use crate::clock::SECOND;
use crate::hold::Hold;
use crate::lock::Word;
use crate::rule::Rule;
use crate::table::{Slot, Table};

/// What a key had spent when its claim was decided, from the local table or from a store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// In the rule's units, without this claim.
    pub spent: u64,
    /// When a quota's window ends.
    pub window_end: u64,
    /// The time of the reading, on the same clock.
    pub now: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Not decided, or within its limit while another claim was refused.
    Uncharged,
    Charged,
    Exceeded,
    /// What it needs is unspent, but its [`Hold`] does not fit beside those of other requests.
    Held,
    /// Its reading's window ends when it may pass again.
    Banned,
    /// The key is new and the table has no room that it may take.
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    Milliseconds(u64),
    /// The cost is above the whole limit.
    Forever,
}

impl Wait {
    /// Whole seconds, rounded up and at least 1.
    #[inline]
    pub fn seconds(self) -> Option<u64> {
        match self {
            Self::Milliseconds(wait) => Some(wait.div_ceil(SECOND).max(1)),
            Self::Forever => None,
        }
    }
}

/// What a store has made of a claim.
#[derive(Clone, Debug)]
pub struct StoreAnswer {
    pub reading: Reading,
    pub outcome: Outcome,
    /// Names the slot or the lease that the charge came from.
    pub receipt: u64,
    /// For a claim with a [`Hold`], the sum of the others.
    pub held: u64,
    /// 0 if the key is not banned.
    pub banned_until: u64,
    /// The milliseconds of a ban that this claim has started.
    pub new_ban: u64,
    /// For each value of `distinct=`, whether it is new.
    pub new_values: Vec<bool>,
}

/// `T` is whatever the caller needs to know the claim again.
#[derive(Clone, Copy)]
pub struct Claim<'a, T> {
    pub tag: T,
    pub table: &'a Table<'a>,
    pub rule: &'a Rule<'a>,
    pub id: u64,
    pub cost: u64,
    /// The room that must be left: the cost, 1 for a cost that is only known later, 0 to overdraw.
    pub needs: u64,
    pub reading: Reading,
    pub outcome: Outcome,
    /// Counted as if enforced, but without a say in what the other claims get.
    pub dry_run: bool,
    /// Charging it made the table forget a live key.
    pub evicts: bool,
    pub abuse: Option<&'a AbuseCheck<'a>>,
    /// For a cost that is charged only when the request ends. A dry run always gets its hold.
    pub hold: Option<&'a Hold<'a>>,
    pub(crate) lock: Option<&'a Word>,
    pub(crate) slot: Option<Slot<'a>>,
    /// The slot's state without and with the charge, while the lock is held.
    pub(crate) state: u64,
    pub(crate) next_state: u64,
    pub(crate) share: Option<Slot<'a>>,
}

impl<'a, T> Claim<'a, T> {
    #[inline]
    pub fn new(tag: T, table: &'a Table<'a>, rule: &'a Rule<'a>, id: u64, cost: u64) -> Self {
        Self {
            tag,
            table,
            rule,
            id,
            cost,
            needs: cost,
            reading: Reading::default(),
            outcome: Outcome::Uncharged,
            dry_run: false,
            evicts: false,
            abuse: None,
            hold: None,
            lock: None,
            slot: None,
            state: 0,
            next_state: 0,
            share: None,
        }
    }

    #[inline]
    pub fn is_refused(&self) -> bool {
        matches!(
            self.outcome,
            Outcome::Exceeded | Outcome::Held | Outcome::Banned | Outcome::Full
        )
    }

    /// All of the answer but a ban, for which there is [`Self::note_ban`].
    pub fn take_answer(&mut self, answer: &StoreAnswer) {
        self.reading = answer.reading;
        self.outcome = answer.outcome;
        if let Some(hold) = self.hold {
            hold.others.set(answer.held);
        }
        let Some(abuse) = self.abuse else { return };
        let values = abuse.values.map_or(&[][..], |(values, _)| values);
        for (value, &is_new) in values.iter().zip(&answer.new_values) {
            Value(value).set_new(is_new);
        }
        abuse.new_ban.set(answer.new_ban);
        self.count_new_values();
    }

    /// It has none if it was never decided, as when its store did not answer.
    #[inline]
    pub fn has_reading(&self) -> bool {
        self.reading.now != 0
    }

    /// Whether its charge lasts only as long as its request.
    #[inline]
    pub fn holds_slot(&self) -> bool {
        matches!(self.rule, Rule::Concurrency(_))
    }

    /// After its cost or its state has changed.
    pub(crate) fn step_again(&mut self) {
        let units = self.cost.saturating_mul(self.rule.unit());
        self.next_state = self
            .table
            .step(self.state, self.rule, units, self.reading.now)
            .charged;
    }

    /// Whether its key, or the worker's share of that, has no slot yet.
    #[inline]
    pub(crate) fn lacks_room(&self) -> bool {
        self.slot.is_none() || self.holds_slot() && self.share.is_none()
    }

    /// As a refusal names it.
    pub fn type_name(&self) -> &'static str {
        if self.outcome == Outcome::Banned {
            "ban"
        } else {
            self.rule.kind().name()
        }
    }

    /// The reading plus `cost`, in the rule's units.
    #[inline]
    pub(crate) fn spent_with(&self, cost: u64) -> u64 {
        self.reading
            .spent
            .saturating_add(cost.saturating_mul(self.rule.unit()))
    }

    #[inline]
    pub fn fits(&self) -> bool {
        self.spent_with(self.needs) <= self.rule.capacity() || self.needs == 0
    }

    /// What the key has spent once the decision stands.
    #[inline]
    pub fn spent(&self) -> u64 {
        self.spent_with(if self.outcome == Outcome::Charged {
            self.cost
        } else {
            0
        })
    }

    /// With all that is held.
    #[inline]
    fn taken(&self) -> u64 {
        let held = self.hold.map_or(0, Hold::total);
        self.spent()
            .saturating_add(held.saturating_mul(self.rule.unit()))
    }

    /// How many requests of cost 1 a key that has spent nothing may send at once.
    pub fn at_once(&self) -> u64 {
        self.rule.capacity() / self.rule.unit()
    }

    /// How many more requests of cost 1 would pass at once.
    pub fn remaining(&self) -> u64 {
        self.rule.capacity().saturating_sub(self.taken()) / self.rule.unit()
    }

    /// How long until the same claim would fit, if nothing else is spent.
    pub fn wait(&self) -> Wait {
        let needed = self.needs.saturating_mul(self.rule.unit());
        let Some(allowed) = self.rule.capacity().checked_sub(needed) else {
            return Wait::Forever;
        };
        let over = if needed == 0 {
            0
        } else {
            self.spent().saturating_sub(allowed)
        };
        Wait::Milliseconds(match self.rule {
            _ if matches!(self.outcome, Outcome::Held | Outcome::Full) => SECOND,
            _ if self.outcome == Outcome::Banned => self.window_left(),
            _ if over == 0 => 0,
            Rule::Rate(bucket) => bucket.pace.time_to_drain(over),
            Rule::Quota(_) => self.window_left(),
            Rule::Concurrency(_) => SECOND,
        })
    }

    /// Milliseconds until the whole limit is free again, where time alone frees it.
    pub fn resets_in(&self) -> Option<u64> {
        match self.rule {
            Rule::Rate(bucket) => {
                Some(bucket.pace.time_to_drain(self.taken())).filter(|&time| time > 0)
            }
            Rule::Quota(_) => Some(self.window_left()),
            Rule::Concurrency(_) => None,
        }
    }

    /// When a wait ends. A quota's counts from its reading, which is older than `now` if a store
    /// gave it.
    #[inline]
    pub fn date_after(&self, wait: u64, now: u64) -> u64 {
        if let Rule::Quota(_) = self.rule {
            self.reading.now
        } else {
            now
        }
        .saturating_add(wait)
    }

    fn window_left(&self) -> u64 {
        self.reading.window_end.saturating_sub(self.reading.now)
    }

    /// Milliseconds that a charged request must wait to keep to its rate.
    #[inline]
    pub fn delay(&self) -> u64 {
        match self.rule {
            Rule::Rate(bucket)
                if bucket.undelayed < bucket.capacity
                    && self.outcome == Outcome::Charged
                    && self.needs > 0 =>
            {
                self.taken().saturating_sub(bucket.undelayed) / bucket.pace.ticks_per_ms()
            }
            _ => 0,
        }
    }

    /// The "excess" of `limit_req`'s log lines, in thousandths of a request.
    pub fn excess(&self) -> u64 {
        let free = if let Rule::Rate(_) = self.rule {
            self.rule.unit()
        } else {
            self.rule.capacity()
        };
        let excess = u128::from(
            self.spent_with(self.cost.max(self.needs))
                .saturating_sub(free),
        );
        u64::try_from(excess * 1000 / u128::from(self.rule.unit())).unwrap_or(u64::MAX)
    }

    /// The units of this charge that can still be given back at `now`, of `cost` asked for. What
    /// has drained or belongs to a past window cannot: it would pay for later requests.
    pub fn refundable(&self, cost: u64, now: u64) -> u64 {
        let units = cost.min(self.cost).saturating_mul(self.rule.unit());
        match self.rule {
            Rule::Rate(bucket) => {
                let drained = now
                    .saturating_sub(self.reading.now)
                    .saturating_mul(bucket.pace.ticks_per_ms());
                units.min(self.spent().saturating_sub(drained))
            }
            Rule::Quota(_) if now >= self.reading.window_end => 0,
            Rule::Quota(_) | Rule::Concurrency(_) => units,
        }
    }
}
