//! Which of a node's workers holds which of a store's slots, in shared memory, so that another
//! worker can release those of one that has ended.

use limit_id_limiter::lock::{Process, Word};
use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// How many places a new entry tries. Without one, its slot merely lapses if its worker dies.
const TRIES: usize = 64;

/// A slot's token, its cost, its key's id, and a number that stands for its zone.
pub type Entry = [u64; 4];

#[derive(Clone, Copy)]
pub struct Roster<'m> {
    /// Process ids, and 0 for a free place.
    owners: &'m [Word],
    entries: &'m [[Word; 4]],
}

impl<'m> Roster<'m> {
    /// For over 50,000 slots.
    pub const BYTES: usize = 2 << 20;

    pub fn new(memory: &'m [Word]) -> Self {
        let (owners, entries) = memory.split_at(memory.len() / 5);
        Self {
            owners,
            entries: entries.as_chunks().0,
        }
    }

    /// Gives its place.
    pub fn enter(&self, entry: Entry, process: Process) -> Option<usize> {
        let first = entry[0].wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let mut places = (first as usize..).take(TRIES);
        let place = places.find_map(|place| {
            let place = place.checked_rem(self.owners.len())?;
            self.take(place, 0, process).then_some(place)
        })?;
        for (word, value) in self.entries[place].iter().zip(entry) {
            word.store(value, Relaxed);
        }
        Some(place)
    }

    pub fn leave(&self, place: usize) {
        self.owners[place].store(0, Release);
    }

    fn take(&self, place: usize, owner: u64, process: Process) -> bool {
        self.owners[place]
            .compare_exchange(owner, process.id.into(), Acquire, Relaxed)
            .is_ok()
    }

    /// Takes over the entries of workers that have ended. One that died as it wrote leaves a slot
    /// that nobody holds, which it does no harm to release.
    pub fn adopt(&self, process: Process) -> Vec<(usize, Entry)> {
        let mut has_ended = HashMap::new();
        let mut adopted = Vec::new();
        for (place, owner) in self.owners.iter().enumerate() {
            let owner = owner.load(Relaxed);
            if owner != 0
                && *has_ended
                    .entry(owner)
                    .or_insert_with(|| process.has_outlived(owner as u32))
                && self.take(place, owner, process)
            {
                let entry = self.entries[place].each_ref().map(|it| it.load(Relaxed));
                adopted.push((place, entry));
            }
        }
        adopted
    }
}
