//! A zone as 32-bit cells and 64-byte blocks, changed in transactions.
//!
//! Before a cell changes, its old value goes into a journal. Whoever takes the lock and finds the
//! journal in use undoes it, so a process that dies at any step leaves the last committed state.

use crate::lock::{self, Guard, Process, Word};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

pub const BLOCK_BYTES: usize = 64;
const BLOCK_WORDS: usize = BLOCK_BYTES / 8;
const BLOCK_CELLS: u32 = BLOCK_BYTES as u32 / 4;
/// Blocks for each hash bucket. A record takes two or more.
const BUCKET_BLOCKS: u32 = 4;
/// Fewer would leave an owner's share without room for a record.
const MIN_BLOCKS: u32 = 64;

const LOCK: usize = 0;
const JOURNAL_LENGTH: usize = 1;
const CHANGES: usize = 2;
const JOURNAL: usize = 8;
/// A transaction writes two cells for each of the queue's levels, and some 40 more.
const JOURNAL_WORDS: usize = 128;

/// The place of a 32-bit value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell(u32);

pub const RECORDS: Cell = Cell(6);
pub const USED_BLOCKS: Cell = Cell(7);
pub const UNCONFIRMED_BLOCKS: Cell = Cell(8);
/// The first free block's number, less one.
const FIRST_FREE: Cell = Cell(9);

/// Numbered from 1, so that a cell of 0 refers to none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block(pub u32);

/// Where each array starts, in cells.
#[derive(Clone, Copy)]
pub struct Layout<'m> {
    words: &'m [Word],
    pub blocks: u32,
    links: u32,
    queue: u32,
    buckets: u32,
}

const FIRST_BLOCK: u32 = 2 * (JOURNAL + JOURNAL_WORDS) as u32;

impl<'m> Layout<'m> {
    pub fn new(words: &'m [Word]) -> Option<Self> {
        let cells = u32::try_from(words.len() * 2)
            .unwrap_or(u32::MAX)
            .checked_sub(FIRST_BLOCK)?;
        // Four blocks need four links, two places in the queue and a bucket.
        let blocks = cells / (BUCKET_BLOCKS * BLOCK_CELLS + 4 + 2 + 1) * BUCKET_BLOCKS;
        let links = FIRST_BLOCK + blocks * BLOCK_CELLS;
        let queue = links + blocks;
        (blocks >= MIN_BLOCKS).then_some(Self {
            words,
            blocks,
            links,
            queue,
            buckets: queue + blocks / 2,
        })
    }

    pub fn lock(self, process: Process) -> Transaction<'m> {
        let memory = Transaction {
            layout: self,
            _guard: lock::lock(self.lock_word(), process),
        };
        memory.roll_back();
        memory
    }

    pub fn lock_word(self) -> &'m Word {
        &self.words[LOCK]
    }

    /// Records and used blocks, which may be read without the lock.
    pub fn counts(self) -> (u32, u32) {
        (self.get(RECORDS), self.get(USED_BLOCKS))
    }

    pub fn changes(self) -> u64 {
        self.words[CHANGES].load(Relaxed)
    }

    pub fn bucket_count(self) -> u32 {
        self.blocks / BUCKET_BLOCKS
    }

    /// Reads without the lock. `None` if a transaction got in the way; `read` must not trust what
    /// it finds.
    #[inline]
    pub fn glance<R>(self, read: impl FnOnce() -> Option<R>) -> Option<R> {
        let before = self.words[CHANGES].load(Acquire);
        let found = read();
        fence(Acquire);
        found.filter(|_| self.words[JOURNAL_LENGTH].load(Acquire) == 0 && self.changes() == before)
    }

    /// A keyval has no queue of expiries, and uses those cells as further buckets.
    #[inline]
    pub fn wide_bucket_count(self) -> u32 {
        self.blocks / 2 + self.bucket_count()
    }

    #[inline]
    pub fn wide_bucket(self, index: u32) -> Cell {
        Cell(self.queue + index)
    }

    #[inline]
    pub fn words_of(self, block: Block) -> Option<&'m [Word; BLOCK_WORDS]> {
        self.words
            .get(FIRST_BLOCK as usize / 2 + (block.0 as usize).checked_sub(1)? * BLOCK_WORDS..)?
            .first_chunk()
    }

    #[inline]
    pub fn get(self, cell: Cell) -> u32 {
        (self.words[cell.0 as usize / 2].load(Relaxed) >> (cell.0 % 2 * 32)) as u32
    }
}

/// A zone whose lock is held. What is not committed is undone by the next holder.
pub struct Transaction<'m> {
    pub layout: Layout<'m>,
    _guard: Guard<'m>,
}

impl Transaction<'_> {
    pub fn get(&self, cell: Cell) -> u32 {
        self.layout.get(cell)
    }

    pub fn set(&self, cell: Cell, value: u32) {
        let length = self.layout.words[JOURNAL_LENGTH].load(Relaxed) as usize;
        assert!(length < JOURNAL_WORDS);
        self.store(
            JOURNAL + length,
            u64::from(cell.0) << 32 | u64::from(self.get(cell)),
        );
        self.store(JOURNAL_LENGTH, length as u64 + 1);
        self.overwrite(cell, value);
    }

    pub fn add(&self, cell: Cell, amount: i32) {
        self.set(cell, self.get(cell).wrapping_add_signed(amount));
    }

    pub fn commit(&self) {
        self.store(CHANGES, self.layout.changes().wrapping_add(1));
        self.store(JOURNAL_LENGTH, 0);
    }

    fn roll_back(&self) {
        for length in (0..self.layout.words[JOURNAL_LENGTH].load(Relaxed)).rev() {
            let entry = self.layout.words[JOURNAL + length as usize].load(Relaxed);
            self.overwrite(Cell((entry >> 32) as u32), entry as u32);
            // A reader without the lock must not trust what it saw meanwhile.
            self.store(CHANGES, self.layout.changes().wrapping_add(1));
            self.store(JOURNAL_LENGTH, length);
        }
    }

    fn overwrite(&self, cell: Cell, value: u32) {
        let index = cell.0 as usize / 2;
        let shift = cell.0 % 2 * 32;
        let other_half = self.layout.words[index].load(Relaxed) & !(u64::from(u32::MAX) << shift);
        self.store(index, other_half | u64::from(value) << shift);
    }

    /// `Release` keeps the stores in the order in which they are written here.
    fn store(&self, index: usize, value: u64) {
        #[cfg(test)]
        super::tests::step();
        self.layout.words[index].store(value, Release);
    }

    pub fn field(&self, block: Block, field: u32) -> Cell {
        Cell(FIRST_BLOCK + (block.0 - 1) * BLOCK_CELLS + field)
    }

    pub fn queue_place(&self, place: u32) -> Cell {
        Cell(self.layout.queue + place)
    }

    pub fn bucket(&self, index: u32) -> Cell {
        Cell(self.layout.buckets + index)
    }

    /// The block that a cell refers to.
    pub fn block_at(&self, cell: Cell) -> Option<Block> {
        Some(Block(self.get(cell))).filter(|block| block.0 != 0)
    }

    /// A link counts from the following block, so that zeroed memory is one chain of free blocks.
    fn next(&self, block: Block) -> Block {
        Block(
            self.get(Cell(self.layout.links + block.0 - 1))
                .wrapping_add(block.0 + 1),
        )
    }

    fn link(&self, block: Block, next: Block) {
        self.set(
            Cell(self.layout.links + block.0 - 1),
            next.0.wrapping_sub(block.0 + 1),
        );
    }

    /// A chain has no end mark: its holder knows its length.
    pub fn chain(&self, first: Block, length: u32) -> impl Iterator<Item = Block> {
        (0..length).scan(first, |block, _| {
            Some(std::mem::replace(block, self.next(*block)))
        })
    }

    fn last(&self, first: Block, length: u32) -> Block {
        self.chain(first, length).last().unwrap_or(first)
    }

    pub fn first_free(&self) -> Block {
        Block(self.get(FIRST_FREE) + 1)
    }

    pub fn free_blocks(&self) -> u32 {
        self.layout.blocks - self.get(USED_BLOCKS)
    }

    /// Takes a chain of `length` blocks, which must be free.
    pub fn allocate(&self, length: u32) -> Block {
        let first = self.first_free();
        self.set(FIRST_FREE, self.next(self.last(first, length)).0 - 1);
        self.add(USED_BLOCKS, length as i32);
        first
    }

    pub fn release(&self, first: Block, length: u32) {
        self.link(self.last(first, length), self.first_free());
        self.set(FIRST_FREE, first.0 - 1);
        self.add(USED_BLOCKS, -(length as i32));
    }

    /// Grows or shrinks a chain at its end. What it grows by must be free.
    pub fn resize(&self, first: Block, length: u32, new_length: u32) {
        if new_length > length {
            self.link(self.last(first, length), self.allocate(new_length - length));
        } else if new_length < length {
            self.release(self.next(self.last(first, new_length)), length - new_length);
        }
    }

    fn first_word(&self, block: Block) -> usize {
        self.field(block, 0).0 as usize / 2
    }

    /// Fills the blocks that follow `head`. This is not journaled, so they must hold nothing that a
    /// rollback would need.
    pub fn write_after(&self, head: Block, bytes: &[u8]) {
        self.write_chain(self.next(head), bytes);
    }

    pub fn write_chain(&self, first: Block, bytes: &[u8]) {
        for (part, block) in bytes.chunks(BLOCK_BYTES).zip(self.chain(first, u32::MAX)) {
            let mut padded = [0; BLOCK_BYTES];
            padded[..part.len()].copy_from_slice(part);
            for (index, word) in (self.first_word(block)..).zip(padded.as_chunks().0) {
                self.store(index, u64::from_le_bytes(*word));
            }
        }
    }

    pub fn read_after(&self, head: Block, length: usize) -> Vec<u8> {
        self.read_chain(self.next(head), length)
    }

    pub fn read_chain(&self, first: Block, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length.next_multiple_of(BLOCK_BYTES));
        for block in self.chain(first, length.div_ceil(BLOCK_BYTES) as u32) {
            for word in &self.layout.words[self.first_word(block)..][..BLOCK_WORDS] {
                bytes.extend_from_slice(&word.load(Relaxed).to_le_bytes());
            }
        }
        bytes.truncate(length);
        bytes
    }
}
