//! Where a queue keeps what.

use super::WaiterState::*;
use super::order::{Standing, Turn};
use super::tree::Tree;
use super::waits::{self, Waits};
use super::{EntryId, Waiter, WaiterState};
use crate::lock::Word;
use std::num::NonZero;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Room for newcomers, and for those who have been called or displaced and do not know it yet.
const SPARE: usize = if cfg!(test) { 2 } else { 64 };

type EntryWords = [Word; 8];
type FlowWords = [Word; 11];
const WORDS_EACH: usize = 8 + 11;
const HEADER_WORDS: usize = Register::News as usize + 1;

#[derive(Clone, Copy)]
pub(super) enum Register {
    Lock,
    IsChanging,
    /// Whether any waited or were called when the lock was last released.
    IsActive,
    Limit,
    SweptAt,
    Ticket,
    Clock,
    /// How many entries have ever been used.
    UsedEntries,
    /// This and all that follow are built from the entries.
    FreeEntry,
    UsedFlows,
    FreeFlow,
    Waiting,
    Called,
    Holding,
    /// The roots of the trees.
    ByAge,
    ByName,
    ByStanding,
    ByLength,
    News,
}

/// Writes become visible in their order, so that a killed worker leaves a prefix of them.
pub(super) trait OrderedWord {
    fn get(&self) -> u64;
    fn set(&self, value: u64);

    fn add(&self, amount: i64) {
        self.set(self.get().wrapping_add_signed(amount));
    }

    fn place(&self) -> Option<EntryId> {
        EntryId::new(self.get() as u32)
    }

    fn set_place(&self, place: Option<EntryId>) {
        self.set(place.map_or(0, EntryId::get).into());
    }
}

impl OrderedWord for Word {
    #[inline]
    fn get(&self) -> u64 {
        self.load(Acquire)
    }

    #[inline]
    fn set(&self, value: u64) {
        self.store(value, Release);
    }
}

pub struct Queue<'m> {
    header: &'m [Word; HEADER_WORDS],
    entries: &'m [EntryWords],
    flows: &'m [FlowWords],
    pub waits: Waits<'m>,
}

/// One request.
#[derive(Clone, Copy)]
pub(super) struct QueueEntry<'m> {
    pub place: EntryId,
    words: &'m EntryWords,
}

/// The entries of one identity, under one key and limit.
#[derive(Clone, Copy)]
pub(super) struct Flow<'m> {
    pub place: EntryId,
    words: &'m FlowWords,
}

/// A flow's key, limit and identity. The limit 0 is the zone's.
pub(super) type FlowName = (u64, u64, u64);

/// An entry's first word has the low bits of a time, its worker, and a byte for its state.
const MARK_SHIFT: u32 = 40;
const WORKER: u64 = 0xffff_ffff << 8;

/// The word of a free record that names the next.
const NEXT_FREE: usize = 1;

impl<'m> QueueEntry<'m> {
    /// Its worker and state. `None` if it is free.
    pub fn owned(self) -> Option<(u32, WaiterState)> {
        let word = self.words[0].get();
        let states = [Waiting, Called, Holding, Displaced, Absent];
        Some((
            (word >> 8) as u32,
            states
                .into_iter()
                .find(|&state| state as u8 == word as u8)?,
        ))
    }

    pub fn set_state(self, state: WaiterState) {
        self.words[0].set(self.words[0].get() & WORKER | state as u64);
    }

    /// Milliseconds since [`Self::mark`], unless its state has changed since.
    pub fn since_mark(self, now: u64) -> Option<i64> {
        let mark = self.words[0].get() >> MARK_SHIFT << MARK_SHIFT;
        // Signed, because another worker's clock may be ahead.
        (mark != 0).then_some((now << MARK_SHIFT).wrapping_sub(mark) as i64 >> MARK_SHIFT)
    }

    pub fn mark(self, now: u64) {
        let unmarked = self.words[0].get() & (WORKER | 0xff);
        self.words[0].set((now | 1) << MARK_SHIFT | unmarked);
    }

    pub fn fill(self, waiter: Waiter, worker: u32, state: WaiterState) {
        let terms = waiter.limit.map_or(0, NonZero::get) << 16 | waiter.weight & 0xffff;
        for (word, value) in
            self.words[1..]
                .iter()
                .zip([waiter.ticket, waiter.key, waiter.identity, terms])
        {
            word.set(value);
        }
        self.words[0].set(u64::from(worker) << 8 | state as u64);
    }

    pub fn waiter(self) -> Waiter {
        let [ticket, key, identity, terms] = [1, 2, 3, 4].map(|index| self.words[index].get());
        Waiter {
            key,
            limit: NonZero::new(terms >> 16),
            identity,
            weight: terms & 0xffff,
            ticket,
        }
    }

    pub fn flow(self) -> &'m Word {
        &self.words[5]
    }
}

fn name_in(words: &FlowWords) -> FlowName {
    (words[0].get(), words[1].get(), words[2].get())
}

fn standing_in(words: &FlowWords) -> Standing {
    Standing::new(
        words[3].get(),
        words[5].get(),
        Turn {
            due: words[6].get(),
            stamp: words[7].get(),
        },
    )
}

impl<'m> Flow<'m> {
    pub fn name(self) -> FlowName {
        name_in(self.words)
    }

    /// Called or holding.
    pub fn held(self) -> &'m Word {
        &self.words[3]
    }

    pub fn waiting(self) -> &'m Word {
        &self.words[4]
    }

    pub fn weight(self) -> &'m Word {
        &self.words[5]
    }

    pub fn due(self) -> u64 {
        self.words[6].get()
    }

    pub fn set_turn(self, turn: Turn) {
        self.words[6].set(turn.due);
        self.words[7].set(turn.stamp);
    }

    pub fn standing(self) -> Standing {
        standing_in(self.words)
    }
}

impl<'m> Queue<'m> {
    /// Lays a queue over zeroed memory, or over memory that holds one of the same size.
    pub fn new(memory: &'m [Word]) -> Option<Self> {
        let (header, memory) = memory.split_first_chunk()?;
        let (waits, memory) = memory.split_first_chunk()?;
        let count = ((memory.len() / WORDS_EACH).checked_sub(SPARE)?).min(i32::MAX as usize);
        let (entries, flows) = memory.split_at(count * size_of::<EntryWords>() / size_of::<Word>());
        Some(Self {
            header,
            entries: entries.as_chunks().0,
            flows: flows.as_chunks().0,
            waits: Waits(waits),
        })
    }

    /// The words that give this [`Self::capacity`].
    pub fn words_for(capacity: usize) -> usize {
        HEADER_WORDS + waits::WORDS + (capacity + 2 * SPARE) * WORDS_EACH
    }

    /// How many may wait, or be counted as holding a slot.
    pub fn capacity(&self) -> u64 {
        self.entries.len().saturating_sub(SPARE) as u64
    }

    #[inline]
    pub(super) fn word(&self, name: Register) -> &'m Word {
        &self.header[name as usize]
    }

    pub(super) fn clear_indexes(&self) {
        for word in self.header[Register::FreeEntry as usize..].iter() {
            word.set(0);
        }
    }

    pub(super) fn entry(&self, place: EntryId) -> Option<QueueEntry<'m>> {
        Some(QueueEntry {
            place,
            words: self.entries.get(place.get() as usize - 1)?,
        })
    }

    pub(super) fn flow(&self, place: EntryId) -> Option<Flow<'m>> {
        Some(Flow {
            place,
            words: self.flows.get(place.get() as usize - 1)?,
        })
    }

    /// All that have ever been used.
    pub(super) fn entries(&self) -> impl Iterator<Item = QueueEntry<'m>> {
        (1..=self.word(Register::UsedEntries).get() as u32)
            .filter_map(|place| self.entry(EntryId::new(place)?))
    }

    pub(super) fn new_entry(&self) -> Option<QueueEntry<'m>> {
        self.entry(take(
            self.entries,
            self.word(Register::UsedEntries),
            self.word(Register::FreeEntry),
        )?)
    }

    pub(super) fn free_entry(&self, entry: QueueEntry<'m>) {
        entry.words[0].set(0);
        give_back(entry.words, entry.place, self.word(Register::FreeEntry));
    }

    pub(super) fn has_spare_flow(&self) -> bool {
        self.word(Register::FreeFlow).get() != 0
            || self.word(Register::UsedFlows).get() < self.flows.len() as u64
    }

    pub(super) fn new_flow(&self, (key, limit, identity): FlowName) -> Option<Flow<'m>> {
        let flow = self.flow(take(
            self.flows,
            self.word(Register::UsedFlows),
            self.word(Register::FreeFlow),
        )?)?;
        for (word, value) in flow.words.iter().zip([key, limit, identity, 0, 0]) {
            word.set(value);
        }
        Some(flow)
    }

    pub(super) fn free_flow(&self, flow: Flow<'m>) {
        give_back(flow.words, flow.place, self.word(Register::FreeFlow));
    }

    /// The waiting entries, by flow and ticket.
    pub(super) fn by_age(&self) -> Tree<'m, 8, impl Fn(&EntryWords) -> (u64, u64)> {
        let key = |words: &EntryWords| (words[5].get(), words[1].get());
        Tree {
            root: self.word(Register::ByAge),
            records: self.entries,
            links: 6,
            key,
        }
    }

    /// The entries whose workers have something to learn, by worker and ticket.
    pub(super) fn news(&self) -> Tree<'m, 8, impl Fn(&EntryWords) -> (u32, u64)> {
        let key = |words: &EntryWords| ((words[0].get() >> 8) as u32, words[1].get());
        Tree {
            root: self.word(Register::News),
            records: self.entries,
            links: 7,
            key,
        }
    }

    pub(super) fn by_name(&self) -> Tree<'m, 11, impl Fn(&FlowWords) -> FlowName> {
        Tree {
            root: self.word(Register::ByName),
            records: self.flows,
            links: 8,
            key: name_in,
        }
    }

    /// The flows that have a waiter, by key, limit and standing.
    pub(super) fn by_standing(&self) -> Tree<'m, 11, impl Fn(&FlowWords) -> (u64, u64, Standing)> {
        let key = |words: &FlowWords| (words[0].get(), words[1].get(), standing_in(words));
        Tree {
            root: self.word(Register::ByStanding),
            records: self.flows,
            links: 9,
            key,
        }
    }

    /// The same, by how many wait.
    pub(super) fn by_length(&self) -> Tree<'m, 11, impl Fn(&FlowWords) -> u64> {
        let key = |words: &FlowWords| words[4].get();
        Tree {
            root: self.word(Register::ByLength),
            records: self.flows,
            links: 10,
            key,
        }
    }
}

fn take<const N: usize>(records: &[[Word; N]], used: &Word, free: &Word) -> Option<EntryId> {
    if let Some(place) = free.place() {
        free.set(records.get(place.get() as usize - 1)?[NEXT_FREE].get());
        return Some(place);
    }
    if used.get() >= records.len() as u64 {
        return None;
    }
    used.add(1);
    used.place()
}

fn give_back(words: &[Word], place: EntryId, free: &Word) {
    words[NEXT_FREE].set(free.get());
    free.set_place(Some(place));
}
