//! A table's keys in a state file: three words each, in a form that needs neither the table's size
//! nor the time since boot. A block may end with a byte of flags.

mod handover;
mod store;

pub use handover::{Change, TableHandover};
pub use store::{Partner, Standing};

use super::{Choice, Content, Output, Persistent, mix};
use crate::clock::Clock;
use crate::lock::{Process, Word};
use crate::rule::Kind;
use crate::rule::Pace;
use crate::table::{Entry, Table};
use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

const KEYS_PER_BLOCK: usize = 2048;
/// The table was [`Standing::Left`].
const HAS_LEFT_STORE: u8 = 1;
/// A key's entries are the parts of a sliding window, which add up.
const ARE_PARTS: u8 = 2;

type Key = [[u8; 8]; 3];

/// A table, with what its file and its successor must know of it.
pub struct Counts<'a> {
    table: &'a Table<'a>,
    standing: Option<&'a Word>,
    holds_marks: bool,
    partner: Option<Box<Partner<'a>>>,
    doubts: Option<&'a Table<'a>>,
    /// Of the parts that have been put into a table that does not slide.
    sums: RefCell<HashMap<u64, Entry>>,
}

impl<'a> Counts<'a> {
    pub fn of(table: &'a Table<'a>) -> Self {
        Self {
            table,
            standing: None,
            holds_marks: false,
            partner: None,
            doubts: None,
            sums: RefCell::default(),
        }
    }

    /// The word holds a [`Standing`].
    pub fn with_standing(self, standing: &'a Word) -> Self {
        Self {
            standing: Some(standing),
            ..self
        }
    }

    /// For bans and the like, whose numbers do not add up.
    pub fn with_marks(self, holds_marks: bool) -> Self {
        Self {
            holds_marks,
            ..self
        }
    }

    pub fn with_partner(self, partner: Option<Partner<'a>>) -> Self {
        Self {
            partner: partner.map(Box::new),
            ..self
        }
    }

    /// For the table of what was seen of a store. That may have told of a change before draining
    /// workers pass it on, so each such key is marked in `doubts`, to be read from the store again.
    pub fn with_doubts(self, doubts: Option<&'a Table<'a>>) -> Self {
        Self { doubts, ..self }
    }

    fn standing(&self) -> Standing {
        self.standing.map_or(Standing::Unsent, Standing::of)
    }

    fn put(&self, id: u64, mut entry: Entry, is_part: bool, clock: Clock, process: Process) {
        if is_part && !self.table.slides() && entry.clears_in(clock) != Some(0) {
            let mut sums = self.sums.borrow_mut();
            entry = *sums
                .entry(id)
                .and_modify(|sum| *sum = sum.with_part(entry))
                .or_insert(entry);
        }
        self.table.put(id, entry, clock, process);
    }
}

fn encode(id: u64, entry: Entry) -> Option<Key> {
    let words = match entry {
        Entry::Rate { pace, debt } => [id, pace.to_bits(), debt],
        Entry::Quota { count, end } => [id, count, end],
        Entry::InFlight(_) => return None,
    };
    Some(words.map(u64::to_le_bytes))
}

/// The keys of a block that was saved so many milliseconds ago.
pub(super) fn decode(
    block: &[u8],
    content: Content,
    age: u64,
) -> impl Iterator<Item = (u64, Entry)> {
    let keys: &[Key] = block.as_chunks().0.as_chunks().0;
    keys.iter().filter_map(move |key| {
        let [id, first, second] = key.map(u64::from_le_bytes);
        let entry = match content {
            Content::Rates | Content::DollarRates => Entry::Rate {
                pace: Pace::from_bits(first)?,
                debt: second,
            },
            _ => Entry::Quota {
                count: first,
                end: second,
            },
        };
        Some((id, entry.aged(age)))
    })
}

impl Persistent for Counts<'_> {
    fn content(&self) -> Content {
        match (self.table.kind(), self.table.counts_money()) {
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
        let table = self.table;
        // Walking an empty table would only make the kernel back its pages.
        if table.usage().live == 0 {
            return Ok(());
        }
        let mut flags = 0;
        if self.standing() == Standing::Left {
            flags |= HAS_LEFT_STORE;
        }
        if table.slides() {
            flags |= ARE_PARTS;
        }
        let now = table.time(clock);
        let mut keys = table
            .live_states(now)
            .filter(|&(id, state)| choose(id, mix([id, state, flags.into()])))
            .filter_map(|(id, state)| encode(id, table.entry(state, now)?));
        loop {
            let batch = Vec::from_iter(keys.by_ref().take(KEYS_PER_BLOCK));
            if batch.is_empty() {
                return Ok(());
            }
            let mut block = batch.into_flattened().into_flattened();
            if flags != 0 {
                block.push(flags);
            }
            output(&block)?;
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
        let flags = block.as_chunks::<8>().1.first().copied().unwrap_or(0);
        let keys = decode(block, self.content(), clock.wall.saturating_sub(saved_at));
        for (id, entry) in keys.filter(|&(id, _)| wanted(id)) {
            if let Some(standing) = self.standing.filter(|_| flags & HAS_LEFT_STORE != 0) {
                standing.store(Standing::Left as u64, Relaxed);
            }
            self.put(id, entry, flags & ARE_PARTS != 0, clock, process);
        }
    }

    fn take_in(&self, blocks: &[Vec<u8>], saved_at: u64, clock: Clock, process: Process) {
        let age = clock.wall.saturating_sub(saved_at);
        for (block, change) in blocks.iter().zip([Change::Refund, Change::Charge]) {
            let changes = decode(block, self.content(), age).map(|(id, entry)| change(id, entry));
            self.apply_with_partner(&Vec::from_iter(changes), clock, process);
        }
    }
}
