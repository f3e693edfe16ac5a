//! A zone's memory in a replay.

use crate::gaps::Gap;
use crate::sources::{Known, Sources};
use limit_id_limiter::{
    lock::Word,
    queue::{EntryId, Queue},
    rule::{MAX_AT_ONCE, Unit},
    table::Table,
};
use limit_id_policy::config::{self, AbuseTable, QueueTerms};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// A larger zone is given this much, which holds 16 million keys.
const MOST_BYTES: usize = 256 << 20;

pub struct Memory {
    pub table: Table<'static>,
    /// By [`AbuseTable`].
    pub abuse_tables: [Option<Table<'static>>; AbuseTable::ALL.len()],
    pub queue: Option<(Queue<'static>, QueueTerms)>,
    /// The numbers of the records that wait in the queue.
    pub waiters: RefCell<FxHashMap<EntryId, u64>>,
    /// What the log cannot tell for any request that meets the zone.
    pub gaps: Vec<Gap>,
}

fn words(count: usize) -> &'static [Word] {
    std::iter::repeat_with(Word::default)
        .take(count)
        .collect::<Vec<_>>()
        .leak()
}

fn table(terms: &config::TableSpec) -> Option<Table<'static>> {
    terms.table(words(terms.size.min(MOST_BYTES) / size_of::<Word>()))
}

impl Memory {
    pub fn new(sources: &Sources, zone: &config::Zone, is_lifted: bool) -> Option<Self> {
        let site = sources.site;
        let beside = |which: AbuseTable| table(&which.memory(&site.names, &zone.memory));
        let queue = |terms: QueueTerms| {
            let holders = terms.limit.unwrap_or(10_000).min(100_000);
            let queue = Queue::new(words(Queue::words_for(
                (terms.max_queue + holders) as usize + 1,
            )))?;
            queue.set_limit(terms.limit.filter(|_| !is_lifted).unwrap_or(MAX_AT_ONCE));
            Some((queue, terms))
        };
        let terms = site.linked.queue_terms(&site.names, zone).ok().flatten();
        Some(Self {
            table: table(&zone.memory)?,
            abuse_tables: AbuseTable::ALL
                .map(|which| zone.abuse_tables.contains(&which).then(|| beside(which))?),
            queue: terms.and_then(queue),
            waiters: RefCell::default(),
            gaps: gaps(sources, zone),
        })
    }
}

fn gaps(sources: &Sources, zone: &config::Zone) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let unit = zone.unit();
    let lacks = |known| sources.column(known).is_none();
    let counts_slots = matches!(zone.allowance, config::Allowance::Concurrency(_));
    if counts_slots && sources.format.column("request_time").is_none() {
        gaps.push(sources.lacking("request_time", "no two requests are in flight at once"));
    }
    if unit == Unit::Usd && lacks(Known::Dollars) {
        gaps.push(sources.lacking("limit_id_llm_usd", "calls cost nothing"));
    }
    if matches!(
        unit,
        Unit::Tokens | Unit::InputTokens | Unit::UncachedTokens
    ) && lacks(Known::Input)
    {
        gaps.push(sources.lacking("limit_id_llm_input", "input costs nothing"));
    }
    if matches!(
        unit,
        Unit::Tokens | Unit::OutputTokens | Unit::UncachedTokens
    ) && lacks(Known::Output)
    {
        gaps.push(sources.lacking("limit_id_llm_output", "output costs nothing"));
    }
    if unit == Unit::UncachedTokens && lacks(Known::Cached) {
        gaps.push(sources.lacking("limit_id_llm_cached", "cached input costs as any other"));
    }
    if unit.is_metered() {
        gaps.push(sources.site.gaps.add(format!(
            "The log has no bodies, so a call pays \"{}\" what it used as it starts. None is fitted, or waits for holds.",
            zone.name
        )));
    }
    gaps
}
