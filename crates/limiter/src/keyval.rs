//! What is known of a key besides its count, in shared memory: overrides, credit, bans and usage.
//!
//! An entry is a chain of blocks, and none is forgotten to make room.

mod entry;
mod handover;
#[cfg(all(test, feature = "loom"))]
mod races;
mod usage;

pub use entry::{
    Attendance, BLOCKED, BanNote, CallerBlock, Confirmation, Credit, Gap, KeyvalEntry, MAX_LABEL,
    MAX_NOTE, NEVER, Override, Receipt, RelayedBlock, Replacement, SET_ASIDE, Subject, Topic,
};
pub use handover::KeyvalHandover;
pub use usage::{History, KeyUsage, WindowUsage};

use crate::clock::Clock;
use crate::lock::{self, Process, Word};
use crate::records::memory::{BLOCK_BYTES, Block, Cell, Layout, RECORDS, Transaction};
use crate::state::{Choice, Content, Output, Persistent, mix};
use std::io;
use std::sync::atomic::Ordering::Relaxed;

/// An id, an expiry, the next entry of the bucket, the length and the topic.
const HEAD_BYTES: usize = 24;
const NEXT: u32 = 4;
/// New and growing entries leave these free, so that a full keyval can still replace any entry.
const SPARE_BLOCKS: u32 = (MAX_LABEL + MAX_NOTE + 200).div_ceil(BLOCK_BYTES) as u32;
/// A walk lets go of the lock after so many.
const STEP_BUCKETS: u32 = 128;

#[derive(Clone, Copy)]
pub struct Keyval<'m> {
    layout: Layout<'m>,
    /// Tells the entries of zones apart whose limits are of different types.
    flavor: u8,
    /// The store's revision that this copy has reached.
    revision: &'m [Word; 2],
    next_poll: &'m Word,
    misses: &'m Word,
    incomplete_until: &'m Word,
    has_store: &'m Word,
    successor: &'m Word,
    blocks_written: &'m Word,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fill {
    pub entries: u64,
    pub used_bytes: u64,
    pub capacity_bytes: u64,
    /// Entries that found no room.
    pub misses: u64,
}

/// A keyval whose lock is held.
pub struct LockedKeyval<'m> {
    keyval: Keyval<'m>,
    memory: Transaction<'m>,
}

impl<'m> Keyval<'m> {
    pub fn new(memory: &'m [Word], flavor: u8) -> Option<Self> {
        let (
            header @ [
                _,
                _,
                next_poll,
                misses,
                incomplete_until,
                has_store,
                successor,
                blocks_written,
            ],
            rest,
        ) = memory.split_first_chunk::<8>()?;
        Some(Self {
            layout: Layout::new(rest)?,
            flavor,
            revision: header.first_chunk()?,
            next_poll,
            misses,
            incomplete_until,
            has_store,
            successor,
            blocks_written,
        })
    }

    /// Whether they are over the same memory.
    pub fn is(self, other: Keyval<'_>) -> bool {
        std::ptr::eq(self.successor, other.successor)
    }

    pub fn open(self, process: Process) -> LockedKeyval<'m> {
        LockedKeyval {
            keyval: self,
            memory: self.layout.lock(process),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.layout.get(RECORDS) == 0
    }

    #[inline]
    fn bucket(&self, id: u64) -> Cell {
        self.layout
            .wide_bucket((((id >> 32) * u64::from(self.layout.wide_bucket_count())) >> 32) as u32)
    }

    /// Whether it surely has nothing on a key. Takes no lock.
    pub fn lacks(&self, id: u64) -> bool {
        const LONGEST_CHAIN: usize = 32;
        let walk = || {
            let mut block = self.layout.get(self.bucket(id));
            for _ in 0..LONGEST_CHAIN {
                let Some([its_id, _, next, ..]) = self.layout.words_of(Block(block)) else {
                    return Some(());
                };
                block = Some(next.load(Relaxed) as u32).filter(|_| its_id.load(Relaxed) != id)?;
            }
            None
        };
        self.layout.glance(walk).is_some()
    }

    /// For a process that has just started, and may have the id of one that died holding the lock.
    pub fn recover(self, process: Process) {
        lock::release_if_abandoned(self.layout.lock_word(), process);
    }

    /// False if a process that has stopped holds the lock.
    pub fn is_available(self, process: Process) -> bool {
        lock::is_available(self.layout.lock_word(), process)
    }

    pub fn fill(&self) -> Fill {
        let (entries, used) = self.layout.counts();
        let bytes = |blocks| u64::from(blocks) * BLOCK_BYTES as u64;
        Fill {
            entries: entries.into(),
            used_bytes: bytes(used),
            capacity_bytes: bytes(self.layout.blocks - SPARE_BLOCKS),
            misses: self.misses.load(Relaxed),
        }
    }

    /// For an entry that found no room, and would have mattered `until` then.
    pub fn note_miss(&self, until: u64) {
        self.misses.fetch_add(1, Relaxed);
        self.incomplete_until.fetch_max(until, Relaxed);
    }

    pub fn is_incomplete(&self, now: u64) -> bool {
        self.incomplete_until() > now
    }

    pub fn incomplete_until(&self) -> u64 {
        self.incomplete_until.load(Relaxed)
    }

    /// Whether another keyval has started from this one, whose changes are then passed on.
    pub fn has_successor(&self) -> bool {
        self.successor.load(Relaxed) != 0
    }

    /// Goes up whenever a key is blocked.
    pub fn blocks_written(&self) -> u64 {
        self.blocks_written.load(Relaxed)
    }

    /// True for only one process in each `interval`.
    pub fn take_turn(&self, now: u64, interval: u64) -> bool {
        lock::take_turn(self.next_poll, now, interval)
    }

    /// Hands some buckets' entries, expired ones too, to `each`. Gives where to go on, and 0 at the
    /// end.
    fn step(
        self,
        start: u32,
        process: Process,
        mut each: impl FnMut(&LockedKeyval<'m>, KeyvalEntry),
    ) -> u32 {
        let keyval = self.open(process);
        let end = start
            .saturating_add(STEP_BUCKETS)
            .min(self.layout.wide_bucket_count());
        let blocks = (start..end).flat_map(|index| keyval.chain(self.layout.wide_bucket(index)));
        let entries: Vec<_> = blocks.map(|(_, block)| keyval.read(block)).collect();
        for entry in entries {
            each(&keyval, entry);
        }
        if end < self.layout.wide_bucket_count() && !self.is_empty() {
            end
        } else {
            0
        }
    }

    /// A walk starts and ends at 0. An entry that is there throughout comes exactly once.
    pub fn scan(self, start: u32, process: Process, found: &mut Vec<KeyvalEntry>) -> u32 {
        self.step(start, process, |_, entry| found.push(entry))
    }

    /// One step of such a walk, which frees what has expired.
    pub fn sweep(self, start: u32, now: u64, process: Process) -> u32 {
        self.step(start, process, |keyval, entry| {
            if entry.expiry <= now {
                keyval.put(&entry, now);
            }
        })
    }

    fn entries(self, now: u64, process: Process) -> impl Iterator<Item = KeyvalEntry> {
        let steps = std::iter::repeat(()).scan(Some(0), move |next, ()| {
            let mut found = Vec::new();
            *next = Some(self.scan((*next)?, process, &mut found)).filter(|&next| next != 0);
            Some(found)
        });
        steps.flatten().filter(move |entry| entry.expiry > now)
    }

    /// Whether all has found room.
    pub fn copy_from(self, other: Keyval<'_>, now: u64, process: Process) -> bool {
        let revision = other.open(process).revision();
        // A copy that lacks entries is to fetch the store's keyval from its start.
        if revision == [0; 2] || !other.is_incomplete(now) {
            self.open(process).set_revision(revision);
            self.incomplete_until
                .fetch_max(other.incomplete_until.load(Relaxed), Relaxed);
        }
        for entry in other.entries(now, process) {
            self.open(process).restore(&entry, now);
        }
        self.misses.fetch_add(other.misses.load(Relaxed), Relaxed) == 0
    }
}

fn blocks_for(length: usize) -> u32 {
    (HEAD_BYTES + length).div_ceil(BLOCK_BYTES) as u32
}

impl LockedKeyval<'_> {
    /// A bucket's blocks, each with the cell that refers to it.
    fn chain(&self, bucket: Cell) -> impl Iterator<Item = (Cell, Block)> {
        let at = |cell| Some((cell, self.memory.block_at(cell)?));
        std::iter::successors(at(bucket), move |&(_, block)| {
            at(self.memory.field(block, NEXT))
        })
    }

    /// The entry without its bytes, and how many bytes it has.
    fn head(&self, block: Block) -> (KeyvalEntry, usize) {
        let word = |index: usize| {
            self.keyval
                .layout
                .words_of(block)
                .map_or(0, |words| words[index].load(Relaxed))
        };
        let entry = KeyvalEntry {
            id: word(0),
            topic: Topic((word(2) >> 48) as u8),
            expiry: word(1),
            bytes: Vec::new(),
        };
        (entry, (word(2) >> 32) as u16 as usize)
    }

    fn read(&self, block: Block) -> KeyvalEntry {
        let (entry, length) = self.head(block);
        let mut bytes = self.memory.read_chain(block, HEAD_BYTES + length);
        bytes.drain(..HEAD_BYTES);
        KeyvalEntry { bytes, ..entry }
    }

    fn find(&self, id: u64, topic: Topic) -> Option<(Cell, Block)> {
        self.chain(self.keyval.bucket(id)).find(
            |&(_, block)| matches!(self.head(block), (it, _) if (it.id, it.topic) == (id, topic)),
        )
    }

    /// It may have expired.
    pub fn get(&self, id: u64, topic: Topic) -> Option<KeyvalEntry> {
        self.find(id, topic).map(|(_, block)| self.read(block))
    }

    pub fn has_room_for(&self, entry: &KeyvalEntry) -> bool {
        let held = self
            .find(entry.id, entry.topic)
            .map_or(0, |(_, block)| blocks_for(self.head(block).1));
        let blocks = blocks_for(entry.bytes.len());
        self.memory.free_blocks()
            >= if blocks > held {
                blocks - held + SPARE_BLOCKS
            } else {
                blocks
            }
    }

    /// For entries that are written together, and removals among them.
    pub fn has_room_for_all(&self, entries: &[KeyvalEntry], now: u64) -> bool {
        let found = entries.iter().filter_map(|it| self.find(it.id, it.topic));
        let held: u32 = found.map(|(_, block)| blocks_for(self.head(block).1)).sum();
        let live = entries.iter().filter(|it| it.expiry > now);
        let sizes = live.map(|it| blocks_for(it.bytes.len()));
        let needed = match sizes.clone().sum::<u32>().saturating_sub(held) {
            0 => sizes.max().unwrap_or(0),
            growth => growth + SPARE_BLOCKS,
        };
        self.memory.free_blocks() >= needed
    }

    /// Replaces the key's entry on that topic, or removes it for one that has expired. `false` if
    /// there is no room.
    pub fn put(&self, entry: &KeyvalEntry, now: u64) -> bool {
        (entry.expiry <= now || self.has_room_for(entry)) && self.write(entry, now)
    }

    /// For an entry that is already accepted, which may take the last room.
    pub fn restore(&self, entry: &KeyvalEntry, now: u64) {
        if !self.write(entry, now) {
            self.keyval.note_miss(entry.expiry);
        }
    }

    fn write(&self, entry: &KeyvalEntry, now: u64) -> bool {
        let memory = &self.memory;
        let old = self.find(entry.id, entry.topic);
        let is_live = entry.expiry > now;
        let blocks = blocks_for(entry.bytes.len());
        let place = old.map_or(self.keyval.bucket(entry.id), |(cell, _)| cell);
        if is_live && blocks > memory.free_blocks().min(SPARE_BLOCKS) || !is_live && old.is_none() {
            return !is_live;
        }
        let mut next = memory.get(old.map_or(place, |(_, block)| memory.field(block, NEXT)));
        if is_live {
            let block = memory.allocate(blocks);
            let rest = u64::from(entry.topic.0) << 48 | (entry.bytes.len() as u64) << 32;
            let head = [entry.id, entry.expiry, rest | u64::from(next)].map(u64::to_le_bytes);
            memory.write_chain(block, &[head.as_flattened(), &entry.bytes].concat());
            next = block.0;
        }
        memory.set(place, next);
        if let Some((_, block)) = old {
            memory.release(block, blocks_for(self.head(block).1));
        }
        memory.add(RECORDS, i32::from(is_live) - i32::from(old.is_some()));
        memory.commit();
        if is_live && entry.is_block() {
            self.keyval.blocks_written.fetch_add(1, Relaxed);
        }
        true
    }

    /// Zeros for a keyval that no store has seen.
    pub fn revision(&self) -> [u64; 2] {
        self.keyval
            .revision
            .each_ref()
            .map(|word| word.load(Relaxed))
    }

    /// Under the newest configuration, which a draining worker may not have.
    pub fn has_store(&self) -> bool {
        self.keyval.has_store.load(Relaxed) == 1
    }

    pub fn set_store(&self, has_store: bool) {
        self.keyval.has_store.store(has_store.into(), Relaxed);
    }

    pub fn set_revision(&self, revision: [u64; 2]) {
        for (word, value) in self.keyval.revision.iter().zip(revision).rev() {
            word.store(value, Relaxed);
        }
    }
}

impl Persistent for Keyval<'_> {
    fn content(&self) -> Content {
        Content::Keyval
    }

    fn save(
        &self,
        clock: Clock,
        process: Process,
        choose: Choice<'_>,
        output: Output<'_>,
    ) -> io::Result<()> {
        let digest = |it: &KeyvalEntry| {
            mix([
                it.id,
                it.topic.0.into(),
                it.expiry,
                crc32fast::hash(&it.bytes).into(),
            ])
        };
        let mut chosen = self
            .entries(clock.wall, process)
            .filter(|entry| choose(entry.id, digest(entry)));
        chosen.try_for_each(|entry| output(&entry.encode(self.flavor)))
    }

    fn load(
        &self,
        block: &[u8],
        _: u64,
        wanted: &dyn Fn(u64) -> bool,
        clock: Clock,
        process: Process,
    ) {
        let keyval = self.open(process);
        if let Some(entry) = KeyvalEntry::decode(block, self.flavor)
            && wanted(entry.id)
            && keyval.find(entry.id, entry.topic).is_none()
        {
            keyval.restore(&entry, clock.wall);
        }
    }

    /// Its blocks are pairs: an entry as the successor was given it, and as it is now.
    fn take_in(&self, blocks: &[Vec<u8>], _: u64, clock: Clock, process: Process) {
        for pair in blocks.as_chunks::<2>().0 {
            if let [Some(old), Some(new)] = pair
                .each_ref()
                .map(|it| KeyvalEntry::decode(it, self.flavor))
            {
                self.merge(&old, &new, clock.wall, process);
            }
        }
    }

    fn revision(&self) -> Option<u64> {
        Some(self.layout.changes())
    }
}
