//! The tables of a replay, and what its claims borrow for as long as their requests last.

use super::tally::ZoneTally;
use crate::gaps::Gap;
use crate::sources::{Known, Sources};
use limit_id_limiter::abuse::AbuseCheck;
use limit_id_limiter::lock::Word;
use limit_id_limiter::queue::{Place, Queue};
use limit_id_limiter::rule::{Bucket, MAX_AT_ONCE, MAX_COUNT, Quota, Rule, Unit};
use limit_id_limiter::table::Table;
use limit_id_policy::config::{self, AbuseTable, Memory, QueueTerms};
use rustc_hash::FxHashMap;
use std::cell::Cell;

/// A larger zone is given this much, which holds 16 million keys.
const MOST_BYTES: usize = 256 << 20;

pub struct Zone {
    pub config: &'static config::Zone,
    pub table: &'static Table<'static>,
    /// By [`AbuseTable`].
    pub abuse_tables: [Option<&'static Table<'static>>; 2],
    pub queue: Option<(Queue<'static>, QueueTerms)>,
    /// The requests in the queue.
    pub waiters: FxHashMap<Place, usize>,
    pub tally: ZoneTally,
    /// What the log cannot tell for any request that meets it.
    pub gaps: Vec<Gap>,
    pub plans: Vec<Plan>,
    plans_by_terms: FxHashMap<[u64; 3], usize>,
    /// By the number of their values.
    spare_abuse: FxHashMap<usize, Vec<&'static AbuseCheck<'static>>>,
}

/// One of the rules that the zone has been asked to keep.
pub struct Plan {
    pub written: Rule<'static>,
    pub applied: &'static Rule<'static>,
    /// The most that each caller has needed at once, by their places in the tally. Only while
    /// limits are lifted.
    pub peaks: FxHashMap<usize, u64>,
}

fn words(count: usize) -> &'static [Word] {
    std::iter::repeat_with(Word::default)
        .take(count)
        .collect::<Vec<_>>()
        .leak()
}

fn table(terms: &Memory) -> Option<&'static Table<'static>> {
    Some(Box::leak(Box::new(terms.table(words(
        terms.size.min(MOST_BYTES) / size_of::<Word>(),
    ))?)))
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

impl Zone {
    pub fn new(sources: &Sources, config: &'static config::Zone) -> Option<Self> {
        let (site, name) = (sources.site, &config.name);
        let which = |which: AbuseTable, is_wanted: bool| {
            is_wanted.then(|| table(&which.memory(&site.names, &config.memory)))?
        };
        let terms = site.linked.queue_terms(&site.names, config).ok().flatten();
        let room = |terms: QueueTerms| {
            Queue::words_for(
                (terms.max_queue + terms.limit.unwrap_or(10_000).min(100_000)) as usize + 1,
            )
        };
        let queue = terms.and_then(|terms| Some((Queue::new(words(room(terms)))?, terms)));
        let (is_concurrency, unit) = (
            matches!(config.allowance, config::Allowance::Concurrency(_)),
            config.unit(),
        );
        let needs = [
            (
                is_concurrency && sources.format.column("request_time").is_none(),
                "request_time",
                "no two requests are in flight at once",
            ),
            (
                unit == Unit::Usd && sources.column(Known::Dollars).is_none(),
                "limit_id_llm_usd",
                "calls cost nothing",
            ),
            (
                matches!(unit, Unit::Tokens | Unit::InputTokens)
                    && sources.column(Known::Input).is_none(),
                "limit_id_llm_input",
                "input costs nothing",
            ),
            (
                matches!(unit, Unit::Tokens | Unit::OutputTokens)
                    && sources.column(Known::Output).is_none(),
                "limit_id_llm_output",
                "output costs nothing",
            ),
        ];
        let mut gaps: Vec<_> = needs
            .into_iter()
            .filter(|it| it.0)
            .map(|(_, variable, effect)| sources.lacking(variable, effect))
            .collect();
        let reserves = || {
            site.gaps
                .add(format!("The log has no bodies, so a call reserves in \"{name}\" what it used, and not its cap."))
        };
        gaps.extend(unit.is_metered().then(reserves));
        let (waiters, tally, plans, plans_by_terms, spare_abuse) = Default::default();
        let abuse_tables = [
            which(AbuseTable::Bans, config.ban.is_some()),
            which(AbuseTable::Values, config.distinct.is_some()),
        ];
        Some(Self {
            config,
            table: table(&config.memory)?,
            abuse_tables,
            queue,
            waiters,
            tally,
            gaps,
            plans,
            plans_by_terms,
            spare_abuse,
        })
    }

    /// Its place among the plans. With limits lifted, rules that differ only in a burst or a line's
    /// own slots are one.
    pub fn plan_of(&mut self, rule: &Rule<'_>, is_lifted: bool) -> usize {
        let written = match (*rule, self.config.allowance.calendar()) {
            (Rule::Rate(bucket), _) => Rule::Rate(bucket),
            (Rule::Quota(quota), Some(calendar)) => {
                Rule::Quota(Quota::of_period(quota.limit, quota.period(), calendar))
            }
            (rule, _) => Rule::Concurrency(rule.capacity()),
        };
        let terms = match written {
            Rule::Rate(bucket) if is_lifted => [bucket.pace.to_bits(), 0, 0],
            Rule::Rate(bucket) => [bucket.pace.to_bits(), bucket.capacity, bucket.undelayed],
            Rule::Quota(quota) => [quota.limit, quota.period(), 0],
            Rule::Concurrency(limit) => [if is_lifted { 0 } else { limit }, 0, 0],
        };
        *self.plans_by_terms.entry(terms).or_insert_with(|| {
            let applied = Box::leak(Box::new(if is_lifted { lifted(written) } else { written }));
            self.plans.push(Plan {
                written,
                applied,
                peaks: FxHashMap::default(),
            });
            self.plans.len() - 1
        })
    }

    pub fn borrow_abuse(&mut self, wanted: &AbuseCheck<'_>) -> &'static AbuseCheck<'static> {
        let values = wanted.values.map_or(&[][..], |(values, _)| values);
        let abuse = self
            .spare_abuse
            .entry(values.len())
            .or_default()
            .pop()
            .unwrap_or_else(|| {
                let values = self.abuse_tables[AbuseTable::Values as usize]
                    .map(|table| (&*vec![Cell::new(0); values.len()].leak(), table));
                Box::leak(Box::new(AbuseCheck {
                    ban: self
                        .config
                        .ban
                        .zip(self.abuse_tables[AbuseTable::Bans as usize]),
                    values,
                    ..AbuseCheck::default()
                }))
            });
        abuse
            .values
            .iter()
            .flat_map(|(own, _)| own.iter().zip(values))
            .for_each(|(own, value)| own.set(value.get()));
        abuse
    }

    pub fn return_abuse(&mut self, abuse: &'static AbuseCheck<'static>) {
        _ = (abuse.new_ban.take(), abuse.forgiven.take());
        self.spare_abuse
            .entry(abuse.values.map_or(0, |(values, _)| values.len()))
            .or_default()
            .push(abuse);
    }
}
