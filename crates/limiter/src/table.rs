//! Counters in shared memory: fixed slots of two words, with no allocation per key.
//!
//! An id picks a group, which has one lock, and two buckets of 16 slots in that group. A slot's
//! state is a single word, so a process that dies at any step leaves only whole counters, and
//! readers need no lock.

mod counter;
mod dictionary;
mod holders;
mod marks;
mod parts;
mod plans;
mod room;
mod sharing;
mod slot;
mod step;
mod upkeep;

pub(crate) use {holders::share_id, slot::Slot};
pub use {sharing::Taken, upkeep::Entry};

use crate::clock::Clock;
use crate::lock::Word;
use crate::rule::Kind;
use dictionary::Dictionary;
use plans::Counter;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Two choices of 16 slots fill to 92% before one key in 200 finds no room.
const BUCKET_SLOTS: usize = 16;
/// Smaller groups would fill unevenly.
const MIN_GROUP_BUCKETS: usize = 256;
/// Enough locks for any number of workers, and few enough to add up their counts on each scrape.
const MAX_GROUPS: usize = 256;
/// A group's own words take a cache line, so that two locks never share one.
const GROUP_WORDS: usize = 8;

type SlotBucket = [[Word; 2]; BUCKET_SLOTS];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFull {
    Evict,
    Refuse,
}

pub struct Table<'m> {
    kind: Kind,
    on_full: OnFull,
    has_plans: bool,
    slides: bool,
    counts_money: bool,
    dictionary: Dictionary<'m>,
    groups: &'m [[Word; GROUP_WORDS]],
    buckets: &'m [SlotBucket],
    group_buckets: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableFill {
    pub capacity: u64,
    /// Includes expired keys until [`Table::sweep`] reaches them.
    pub live: u64,
    /// Live keys that had to make room.
    pub forgotten: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Group<'m>(&'m [Word; GROUP_WORDS]);

impl<'m> Table<'m> {
    /// Lays a table over zeroed memory, or over memory that holds one of the same size and kind.
    /// `None` if there is too little.
    pub fn new(memory: &'m [Word], kind: Kind, on_full: OnFull) -> Option<Self> {
        let (dictionary, memory) = memory.split_first_chunk()?;
        let group_count =
            (memory.len() / (2 * BUCKET_SLOTS * MIN_GROUP_BUCKETS)).clamp(1, MAX_GROUPS);
        let (groups, memory) = memory.split_at_checked(group_count * GROUP_WORDS)?;
        let buckets: &[SlotBucket] = memory.as_chunks().0.as_chunks().0;
        let group_buckets = buckets.len() / group_count;
        (group_buckets > 0).then(|| Self {
            kind,
            on_full: if kind == Kind::Concurrency {
                OnFull::Refuse
            } else {
                on_full
            },
            has_plans: false,
            slides: false,
            counts_money: false,
            dictionary: Dictionary(dictionary),
            groups: groups.as_chunks().0,
            buckets: &buckets[..group_buckets * group_count],
            group_buckets,
        })
    }

    /// For a zone whose rate or quota differs from request to request.
    pub fn with_plans(self, has_plans: bool) -> Self {
        Self { has_plans, ..self }
    }

    /// For a zone whose quotas all slide.
    pub fn with_parts(self, slides: bool) -> Self {
        Self { slides, ..self }
    }

    /// So that a state file's counts of requests or tokens are not taken for dollars, nor the
    /// reverse.
    pub fn with_money(self, counts_money: bool) -> Self {
        Self {
            counts_money,
            ..self
        }
    }

    /// An empty table of the same type, with room for all of this one's keys, for the length of `work`.
    pub(crate) fn with_scratch<R>(&self, work: impl FnOnce(&Table<'_>) -> R) -> Option<R> {
        let length = (self.buckets.len() + 256) * 4 * BUCKET_SLOTS;
        let words = Vec::from_iter(std::iter::repeat_with(Word::default).take(length));
        let table = Table::new(&words, self.kind, self.on_full)?;
        let table = table.with_plans(self.has_plans).with_parts(self.slides);
        Some(work(&table.with_money(self.counts_money)))
    }

    pub(crate) fn counts_money(&self) -> bool {
        self.counts_money
    }

    pub fn has_plans(&self) -> bool {
        self.has_plans
    }

    #[inline]
    pub(crate) fn slides(&self) -> bool {
        self.slides
    }

    pub fn on_full(&self) -> OnFull {
        self.on_full
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn usage(&self) -> TableFill {
        let total = |counter: fn(Group<'m>) -> &'m Word| -> u64 {
            self.groups
                .iter()
                .map(|group| counter(Group(group)).load(Relaxed))
                .sum()
        };
        let capacity = (self.buckets.len() * BUCKET_SLOTS) as u64;
        TableFill {
            // A key in flight takes a second slot, for its worker's share.
            capacity: if self.kind == Kind::Concurrency {
                capacity / 2
            } else {
                capacity
            },
            live: total(Group::keys),
            forgotten: total(Group::forgotten),
        }
    }

    /// The claims that [`decide_known`](crate::decide::decide_known) has passed. They are counted
    /// beside the lock that it holds anyway, which takes no further atomic operation or cache line.
    pub fn known_passes(&self) -> u64 {
        self.groups
            .iter()
            .map(|group| Group(group).passes().load(Relaxed))
            .sum()
    }

    /// The one of the two clocks that this table counts in.
    #[inline]
    pub(crate) fn time(&self, clock: Clock) -> u64 {
        if self.kind == Kind::Rate {
            clock.steady
        } else {
            clock.wall
        }
    }

    /// Grows with the id, so that claims in the order of their ids take locks in one order.
    #[inline]
    fn group_index(&self, id: u64) -> usize {
        spread((id >> 32) as u32, self.groups.len())
    }

    #[inline]
    pub(crate) fn group(&self, id: u64) -> Group<'m> {
        Group(&self.groups[self.group_index(id)])
    }

    #[inline]
    fn bucket(&self, id: u64, pick: u32) -> &'m SlotBucket {
        &self.buckets[self.group_index(id) * self.group_buckets + spread(pick, self.group_buckets)]
    }

    #[inline]
    pub(crate) fn first_bucket(&self, id: u64) -> &'m SlotBucket {
        self.bucket(id, id as u32)
    }

    #[inline]
    fn second_bucket(&self, id: u64) -> &'m SlotBucket {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.bucket(id, (id.wrapping_mul(GOLDEN_RATIO) >> 32) as u32)
    }

    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<Slot<'m>> {
        self.find_from(self.first_bucket(id), id)
    }

    #[inline(always)]
    pub(crate) fn find_from(&self, first_bucket: &'m SlotBucket, id: u64) -> Option<Slot<'m>> {
        for slot in first_bucket {
            if Slot(slot).id() == id {
                return Some(Slot(slot));
            }
        }
        for slot in self.second_bucket(id) {
            if Slot(slot).id() == id {
                return Some(Slot(slot));
            }
        }
        None
    }

    /// Every slot that the id may have, each once.
    fn places_of(&self, id: u64) -> impl Iterator<Item = Slot<'m>> + Clone + use<'m> {
        let (first, second) = (self.first_bucket(id), self.second_bucket(id));
        first
            .iter()
            .chain(if std::ptr::eq(first, second) {
                &[][..]
            } else {
                second
            })
            .map(Slot)
    }

    /// Gives the slot to `id` with this state, or frees it if the state is 0. Needs the lock.
    #[inline]
    pub(crate) fn write(&self, slot: Slot<'m>, id: u64, state: u64) {
        if slot.id() == id && slot.state() != 0 && state != 0 {
            slot.set_state(state);
        } else {
            self.change_tenant(slot, id, state);
        }
    }

    fn change_tenant(&self, slot: Slot<'m>, id: u64, state: u64) {
        let keys = self.group(id).keys();
        let (had_key, has_key) = (self.holds_key(slot.state()), self.holds_key(state));
        // In this order, dying half-way can only leave the count too high.
        if has_key && !had_key {
            keys.store(keys.load(Relaxed) + 1, Relaxed);
        }
        slot.replace(id, state);
        if had_key && !has_key {
            keys.store(keys.load(Relaxed).saturating_sub(1), Release);
        }
    }

    fn holds_key(&self, state: u64) -> bool {
        state != 0 && !(self.kind == Kind::Concurrency && holders::is_share(state))
    }

    pub(crate) fn count_forgotten(&self, id: u64) {
        self.group(id).forgotten().fetch_add(1, Relaxed);
    }
}

impl<'m> Group<'m> {
    #[inline]
    pub fn lock(self) -> &'m Word {
        &self.0[0]
    }

    /// The clock at the latest time that any holder of the lock has shown, so that a worker with an
    /// older cached clock neither reopens a window nor sees debt that has drained.
    #[inline]
    pub fn advance_to(self, clock: Clock) -> Clock {
        let steady = self.0[1].load(Relaxed).max(clock.steady);
        self.0[1].store(steady, Relaxed);
        Clock {
            steady,
            wall: clock.wall.wrapping_add(steady - clock.steady),
        }
    }

    /// Needs the lock.
    #[inline]
    pub fn count_pass(self) {
        self.passes()
            .store(self.passes().load(Relaxed).wrapping_add(1), Relaxed);
    }

    #[inline]
    fn passes(self) -> &'m Word {
        &self.0[4]
    }

    fn keys(self) -> &'m Word {
        &self.0[2]
    }

    fn forgotten(self) -> &'m Word {
        &self.0[3]
    }

    /// Anything that was copied in may be one.
    #[inline]
    fn rare_marks_until(self) -> &'m Word {
        &self.0[5]
    }
}

/// Maps 32 random bits evenly onto `0..count`, without a division.
#[inline]
fn spread(bits: u32, count: usize) -> usize {
    ((u64::from(bits) * count as u64) >> 32) as usize
}
