//! Records in the order in which they expire: a binary heap, so that freeing them needs no search.

use super::ledger::QUEUE_PLACE;
use super::memory::{Block, RECORDS, Transaction};

impl Transaction<'_> {
    pub fn next_to_expire(&self) -> Option<Block> {
        (self.get(RECORDS) > 0).then(|| self.queued(0))
    }

    /// Roughly from the last to expire.
    pub fn latest_queued(&self) -> impl Iterator<Item = Block> {
        (0..self.get(RECORDS)).rev().map(|place| self.queued(place))
    }

    pub fn enqueue(&self, record: Block) {
        self.add(RECORDS, 1);
        self.sift(record, self.get(RECORDS) - 1);
    }

    /// For a record whose expiry has changed.
    pub fn requeue(&self, record: Block) {
        self.sift(record, self.place_of(record));
    }

    pub fn dequeue(&self, record: Block) {
        self.add(RECORDS, -1);
        let last = self.queued(self.get(RECORDS));
        if last != record {
            self.sift(last, self.place_of(record));
        }
    }

    fn queued(&self, place: u32) -> Block {
        Block(self.get(self.queue_place(place)))
    }

    fn place_of(&self, record: Block) -> u32 {
        self.get(self.field(record, QUEUE_PLACE))
    }

    fn put(&self, record: Block, place: u32) {
        self.set(self.queue_place(place), record.0);
        self.set(self.field(record, QUEUE_PLACE), place);
    }

    /// Moves the gap at `place` up or down to where the record belongs, and puts it there.
    fn sift(&self, record: Block, mut place: u32) {
        let expiry = self.expiry(record);
        let length = self.get(RECORDS);
        let expiry_at = |place: u32| self.expiry(self.queued(place));
        loop {
            let parent = place
                .checked_sub(1)
                .map(|place| place / 2)
                .filter(|&parent| expiry_at(parent) > expiry);
            let children = 2 * place + 1..length.min(2 * place + 3);
            let child = || {
                children
                    .min_by_key(|&child| expiry_at(child))
                    .filter(|&child| expiry_at(child) < expiry)
            };
            let Some(next) = parent.or_else(child) else {
                return self.put(record, place);
            };
            self.put(self.queued(next), place);
            place = next;
        }
    }
}
