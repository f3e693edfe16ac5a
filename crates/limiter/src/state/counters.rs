//! A table's keys in a state file: three words each, in a form that needs neither the table's size
//! nor the time since boot.

use super::{Choice, Content, Output, Persistent, mix};
use crate::clock::Clock;
use crate::lock::Process;
use crate::rule::{Kind, Pace};
use crate::table::{Entry, Table};
use std::io;

const KEYS_PER_BLOCK: usize = 2048;

type Key = [[u8; 8]; 3];

impl Persistent for Table<'_> {
    fn content(&self) -> Content {
        match (self.kind(), self.counts_money()) {
            (Kind::Rate, false) => Content::Rates,
            (Kind::Rate, true) => Content::DollarRates,
            (_, false) => Content::Quotas,
            (_, true) => Content::DollarQuotas,
        }
    }

    fn save(
        &self,
        clock: Clock,
        _: Process,
        choose: Choice<'_>,
        output: Output<'_>,
    ) -> io::Result<()> {
        // Walking an empty table would only make the kernel back its pages.
        if self.usage().live == 0 {
            return Ok(());
        }
        let now = self.time(clock);
        let mut batch = Vec::<Key>::new();
        for (id, state) in self
            .live_states(now)
            .filter(|&(id, state)| choose(id, mix([id, state])))
        {
            let words = match self.entry(state, now) {
                Some(Entry::Rate { pace, debt }) => [id, pace.to_bits(), debt],
                Some(Entry::Quota { count, end }) => [id, count, end],
                Some(Entry::InFlight(_)) | None => continue,
            };
            batch.push(words.map(u64::to_le_bytes));
            if batch.len() == KEYS_PER_BLOCK {
                output(batch.as_flattened().as_flattened())?;
                batch.clear();
            }
        }
        if batch.is_empty() {
            Ok(())
        } else {
            output(batch.as_flattened().as_flattened())
        }
    }

    /// A key that is in both keeps the larger count.
    fn load(
        &self,
        block: &[u8],
        saved_at: u64,
        wanted: &dyn Fn(u64) -> bool,
        clock: Clock,
        process: Process,
    ) {
        let keys: &[Key] = block.as_chunks().0.as_chunks().0;
        for [id, first, second] in keys.iter().map(|key| key.map(u64::from_le_bytes)) {
            let saved = match self.kind() {
                Kind::Rate => Pace::from_bits(first).map(|pace| Entry::Rate { pace, debt: second }),
                Kind::Quota => Some(Entry::Quota {
                    count: first,
                    end: second,
                }),
                Kind::Concurrency => None,
            };
            if let Some(saved) = saved.filter(|_| wanted(id)) {
                self.put(
                    id,
                    saved.aged(clock.wall.saturating_sub(saved_at)),
                    clock,
                    process,
                );
            }
        }
    }
}
