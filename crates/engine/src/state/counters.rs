//! A table's keys in a state file: three words each, in a form that needs neither the table's size
//! nor the time since boot.

use super::{Content, Persistent};
use crate::clock::Clock;
use crate::lock::Process;
use crate::rule::{Kind, Pace};
use crate::table::{Entry, Table};
use std::io;

const KEYS_PER_BLOCK: usize = 2048;

type Key = [[u8; 8]; 3];

impl Persistent for Table<'_> {
    fn content(&self) -> Content {
        if self.kind() == Kind::Rate { Content::Rates } else { Content::Quotas }
    }

    fn save(&self, clock: Clock, _: Process, block: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut keys = keys(self, clock).map(|words| words.map(u64::to_le_bytes)).peekable();
        let mut batch: Vec<Key> = Vec::with_capacity(KEYS_PER_BLOCK);
        while keys.peek().is_some() {
            batch.clear();
            batch.extend(keys.by_ref().take(KEYS_PER_BLOCK));
            block(batch.as_flattened().as_flattened())?;
        }
        Ok(())
    }

    /// A key that is in both keeps the larger count.
    fn load(&self, block: &[u8], saved_at: u64, clock: Clock, process: Process) {
        let keys: &[Key] = block.as_chunks().0.as_chunks().0;
        for [id, first, second] in keys.iter().map(|key| key.map(u64::from_le_bytes)) {
            let saved = match self.kind() {
                Kind::Rate => Pace::from_bits(first).map(|pace| Entry::Rate { pace, debt: second }),
                Kind::Quota => Some(Entry::Quota { count: first, end: second }),
                Kind::Concurrency => None,
            };
            if let Some(saved) = saved.map(|saved| saved.aged(clock.wall.saturating_sub(saved_at)))
                && self.get(id, clock).is_none_or(|present| has_spent_more(saved, present))
            {
                self.put(id, saved, clock, process);
            }
        }
    }

    /// Leaves out the draining of debt, which loading works out by itself.
    fn digest(&self, clock: Clock, _: Process) -> u64 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let drained = |pace| Pace::from_bits(pace).map_or(0, |pace| clock.steady.wrapping_mul(pace.ticks_per_ms()));
        keys(self, clock).fold(0, |digest, [id, first, second]| {
            let second = if self.kind() == Kind::Rate { second.wrapping_add(drained(first)) } else { second };
            [id, first, second]
                .iter()
                .fold(digest, |digest: u64, word| (digest ^ word).wrapping_mul(ODD).rotate_left(32))
        })
    }
}

fn keys(table: &Table<'_>, clock: Clock) -> impl Iterator<Item = [u64; 3]> {
    // Walking an empty table would only make the kernel back its pages.
    let entries = (table.usage().live > 0).then(|| table.entries(clock));
    entries.into_iter().flatten().filter_map(|(id, entry)| match entry {
        Entry::Rate { pace, debt } => Some([id, pace.to_bits(), debt]),
        Entry::Quota { count, end } => Some([id, count, end]),
        Entry::InFlight(_) => None,
    })
}

fn has_spent_more(saved: Entry, present: Entry) -> bool {
    match (saved, present) {
        (Entry::Rate { pace, debt }, Entry::Rate { pace: own_pace, debt: own }) => own_pace.rescale(debt, pace) > own,
        (Entry::Quota { count, .. }, Entry::Quota { count: own, .. }) => count > own,
        _ => false,
    }
}
