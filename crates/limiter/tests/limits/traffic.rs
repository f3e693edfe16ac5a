//! Random limits and traffic, and the limiter set up to take them.

use crate::fixture::{START, WORKER, Zone, id};
use crate::model::Limit;
use limit_id_limiter::claim::Claim;
use limit_id_limiter::clock::{Clock, DAY, HOUR, MINUTE, SECOND};
use limit_id_limiter::decide::{amend, decide};
use limit_id_limiter::rule::{Bucket, Calendar, Period, Quota, Rate, Rule, Window};
use limit_id_limiter::table::{Entry, OnFull, Table};
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use std::collections::BTreeSet;

const MAX_ZONES: usize = 4;
const PERIODS: [(u64, Period); 4] = [
    (SECOND, Period::Second),
    (MINUTE, Period::Minute),
    (HOUR, Period::Hour),
    (DAY, Period::Day),
];

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub limit: Limit,
    pub dry_run: bool,
}

/// For each zone, the keys that the request carries and its cost.
pub type Request = Vec<(BTreeSet<u64>, u64)>;

#[derive(Clone, Debug)]
pub enum Action {
    Request(Request),
    /// Ends one of the charged claims at this cost.
    Settle {
        which: Index,
        cost: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Step {
    pub true_time: Clock,
    /// What the worker has cached, which may be older.
    pub clock: Clock,
    pub action: Action,
}

impl Step {
    pub fn request(&self) -> Option<(Clock, &Request)> {
        if let Action::Request(request) = &self.action {
            Some((self.true_time, request))
        } else {
            None
        }
    }
}

pub fn rates() -> impl Strategy<Value = Limit> {
    let requests = prop_oneof![4 => 1..12u64, 1 => 1..16_000u64];
    (
        requests,
        select(&[7, SECOND, MINUTE, 5 * MINUTE, DAY]),
        0..8u64,
    )
        .prop_map(|(requests, period, burst)| Limit::Rate {
            requests,
            period,
            burst,
        })
}

pub fn quotas() -> impl Strategy<Value = Limit> {
    (0..12u64, select(&PERIODS), any::<bool>()).prop_map(|(limit, (length, _), aligned)| {
        Limit::Quota {
            limit,
            length,
            aligned,
        }
    })
}

pub fn setups() -> impl Strategy<Value = Vec<Setup>> {
    let limit = prop_oneof![rates(), quotas(), (0..8u64).prop_map(Limit::Concurrency)];
    vec(
        (limit, prop::bool::weighted(0.25)).prop_map(|(limit, dry_run)| Setup { limit, dry_run }),
        1..=MAX_ZONES,
    )
}

/// Mostly short, and often right at the edge of a window.
pub fn pauses() -> impl Strategy<Value = u64> {
    let edge = (select(&PERIODS), 0..3u64).prop_map(|((length, _), offset)| length - 1 + offset);
    prop_oneof![8 => Just(0), 4 => 0..4u64, 4 => 0..400u64, 1 => 0..MINUTE, 1 => edge]
}

pub fn steps() -> impl Strategy<Value = Vec<Step>> {
    let cost = prop_oneof![4 => Just(1), 1 => 0..5u64];
    let action = prop_oneof![
        2 => vec((btree_set(0..3u64, 0..3), cost), MAX_ZONES).prop_map(Action::Request),
        1 => (any::<Index>(), prop_oneof![3 => Just(0), 1 => 0..20u64]).prop_map(|(which, cost)| Action::Settle { which, cost }),
    ];
    vec((pauses(), prop_oneof![Just(0), 0..50u64], action), 1..60).prop_map(|steps| {
        let mut elapsed = SECOND;
        let step = |(pause, lag, action)| {
            elapsed += pause;
            Step {
                true_time: START.after(elapsed),
                clock: START.after(elapsed - lag),
                action,
            }
        };
        steps.into_iter().map(step).collect()
    })
}

pub fn rule(limit: Limit) -> Rule<'static> {
    match limit {
        Limit::Rate {
            requests,
            period,
            burst,
        } => Rule::Rate(Bucket::new(Rate { requests, period }, burst, None).unwrap()),
        Limit::Quota {
            limit,
            length,
            aligned,
        } => {
            let window = match PERIODS.iter().find(|period| aligned && period.0 == length) {
                Some(&(_, period)) => {
                    Window::Calendar(period, Box::leak(Box::new(Calendar::utc())))
                }
                None => Window::FromFirstRequest(length),
            };
            Rule::Quota(Quota { limit, window })
        }
        Limit::Concurrency(limit) => Rule::Concurrency(limit),
    }
}

#[derive(Clone, Copy)]
pub struct Tag {
    pub zone: usize,
    pub key: u64,
}

/// A table for each limit.
pub struct Gateway(Vec<(Table<'static>, Rule<'static>, bool)>);

impl Gateway {
    pub fn new(setups: &[Setup]) -> Self {
        let zone = |setup: &Setup| {
            let rule = rule(setup.limit);
            (
                Box::leak(Box::new(Zone::new(rule.kind(), 32))).table(OnFull::Evict),
                rule,
                setup.dry_run,
            )
        };
        Self(setups.iter().map(zone).collect())
    }

    pub fn request(&self, request: &Request, clock: Clock) -> Vec<Claim<'_, Tag>> {
        let mut claims = Vec::new();
        for (zone, ((table, rule, dry_run), (keys, cost))) in self.0.iter().zip(request).enumerate()
        {
            for &key in keys {
                let mut claim = Claim::new(Tag { zone, key }, table, rule, id(key), *cost);
                (claim.needs, claim.dry_run) = (claim.cost.max(1), *dry_run);
                claims.push(claim);
            }
        }
        claims.sort_by_key(|claim| (claim.tag.zone, claim.id));
        let verdict = decide(&mut claims, clock, WORKER);
        let refused = |dry_run| {
            claims
                .iter()
                .any(|claim| claim.is_refused() && claim.dry_run == dry_run)
        };
        assert_eq!(
            (verdict.refused, verdict.refused_in_dry_run),
            (refused(false), refused(true))
        );
        claims
    }

    pub fn settle(&self, claim: &mut Claim<'_, Tag>, cost: u64, clock: Clock) {
        amend(claim, cost, clock, WORKER);
    }

    /// Each table's keys, and how many slots it counts as taken.
    pub fn contents(&self, clock: Clock) -> Vec<(Vec<(u64, Entry)>, u64)> {
        self.0
            .iter()
            .map(|(table, ..)| (table.entries(clock).collect(), table.usage().live))
            .collect()
    }
}
