//! What a replay finds out about a zone.

use super::tally::ZoneTally;
use limit_id_limiter::rule::{Anchor, Bucket, MAX_AT_ONCE, MAX_COUNT, Quota, Rule, Window};
use limit_id_policy::{claim::Claim, config};
use rustc_hash::FxHashMap;

pub struct ReplayZone {
    pub config: &'static config::Zone,
    pub tally: ZoneTally,
    /// Only while limits are lifted.
    pub plans: Vec<Plan>,
    plans_by_terms: FxHashMap<[u64; 2], usize>,
    /// By the address of the lifted rule.
    plans_by_rule: FxHashMap<usize, usize>,
    /// The lifted rules of each plan under `anchor=`.
    anchored: FxHashMap<(usize, Anchor), &'static Rule<'static>>,
}

/// One of the rules that the zone has been asked to keep.
pub struct Plan {
    pub written: Rule<'static>,
    lifted: &'static Rule<'static>,
    /// The most that each caller has needed at once, by their places in the tally.
    pub peaks: FxHashMap<usize, u64>,
}

/// It refuses and delays nobody.
fn lifted(rule: Rule<'static>) -> Rule<'static> {
    match rule {
        Rule::Rate(bucket) => (0..30)
            .find_map(|halvings| Bucket::new(bucket.rate, MAX_AT_ONCE >> halvings, None).ok())
            .map_or(rule, Rule::Rate),
        Rule::Quota(quota) => Rule::Quota(Quota {
            limit: MAX_COUNT,
            ..quota
        }),
        Rule::Concurrency(_) => Rule::Concurrency(MAX_AT_ONCE),
    }
}

fn address(rule: &Rule<'_>) -> usize {
    std::ptr::from_ref(rule).addr()
}

impl ReplayZone {
    pub fn new(config: &'static config::Zone) -> Self {
        Self {
            config,
            tally: ZoneTally::default(),
            plans: Vec::new(),
            plans_by_terms: FxHashMap::default(),
            plans_by_rule: FxHashMap::default(),
            anchored: FxHashMap::default(),
        }
    }

    /// Rules that differ only in a burst, or in a line's own slots, are one plan.
    pub fn lift(&mut self, rule: &Rule<'_>) -> &'static Rule<'static> {
        let (written, terms) = match (*rule, self.config.allowance.calendar()) {
            (Rule::Rate(bucket), _) => (Rule::Rate(bucket), [bucket.pace.to_bits(), 0]),
            (Rule::Quota(quota), Some(calendar)) => {
                let mut kept = Quota::of_period(quota.limit, quota.period(), calendar);
                if self.config.memory.slides {
                    kept = kept.sliding();
                }
                (Rule::Quota(kept), [quota.limit, quota.period()])
            }
            (rule, _) => (Rule::Concurrency(rule.capacity()), [0, 0]),
        };
        let index = *self.plans_by_terms.entry(terms).or_insert(self.plans.len());
        if index == self.plans.len() {
            let lifted = Box::leak(Box::new(lifted(written)));
            self.plans_by_rule.insert(address(lifted), index);
            self.plans.push(Plan {
                written,
                lifted,
                peaks: FxHashMap::default(),
            });
        }
        let lifted = self.plans[index].lifted;
        let (
            Rule::Quota(quota),
            Rule::Quota(Quota {
                window: Window::Anchored(anchor, _),
                ..
            }),
        ) = (lifted, *rule)
        else {
            return lifted;
        };
        self.anchored.entry((index, anchor)).or_insert_with(|| {
            let own = Box::leak(Box::new(Rule::Quota(quota.with_anchor(anchor))));
            self.plans_by_rule.insert(address(own), index);
            own
        })
    }

    /// Does nothing unless the claim's rule was lifted.
    pub fn note_peak(&mut self, claim: &Claim<'_>, caller: usize) {
        if let Some(&plan) = self.plans_by_rule.get(&address(claim.rule)) {
            let needed = claim.reading.spent.div_ceil(claim.rule.unit()) + claim.needs;
            let peak = self.plans[plan].peaks.entry(caller).or_default();
            *peak = needed.max(*peak);
        }
    }
}
