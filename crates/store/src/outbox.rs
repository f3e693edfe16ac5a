//! The changes that a node still owes a store, in shared memory, so that they outlast a worker.
//!
//! Letters lie one after another in one half of the memory, and are packed into the other half to
//! free room. Either step ends with the write of one word, so a death at any point loses nothing.

use limit_id_limiter::{
    clock::Clock,
    lock::{Process, Word, lock},
    state::{Choice, Content, Output, Persistent},
};
use std::collections::HashSet;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// The words before a letter's call.
const LENGTH: usize = 0;
const DUE: usize = 1;
const SUBJECT: usize = 2;
const TOKEN: usize = 3;
const PLACE: usize = 4;
const HEAD: usize = 5;
/// In `DUE`, once the store has the letter.
const LANDED: u64 = u64::MAX;
/// The first byte of a letter in a state file.
const VERSION: u8 = 1;

/// A change to one key. It may be sent any number of times, and lands once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
    /// Stands for the key. Letters of one subject must land in order.
    pub subject: u64,
    /// Unique in the fleet.
    pub token: u64,
    /// As [`crate::Call`] packs it.
    pub call: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Outbox<'m> {
    lock: &'m Word,
    /// Twice the words in use, plus the number of the half that they are in.
    extent: &'m Word,
    last_place: &'m Word,
    halves: [&'m [Word]; 2],
}

fn letter_in(record: &[Word]) -> Letter {
    let words = record[HEAD..].iter().map(|word| word.load(Relaxed));
    let bytes = words.flat_map(u64::to_le_bytes);
    Letter {
        subject: record[SUBJECT].load(Relaxed),
        token: record[TOKEN].load(Relaxed),
        call: bytes.take(record[LENGTH].load(Relaxed) as usize).collect(),
    }
}

impl<'m> Outbox<'m> {
    pub const BYTES: usize = 4 << 20;

    pub fn new(memory: &'m [Word]) -> Option<Self> {
        let ([lock, extent, last_place], rest) = memory.split_first_chunk()?;
        let (first, second) = rest.split_at(rest.len() / 2);
        Some(Self {
            lock,
            extent,
            last_place,
            halves: [first, &second[..first.len()]],
        })
    }

    fn half_and_length(&self) -> (usize, usize) {
        let extent = self.extent.load(Relaxed) as usize;
        (extent % 2, extent / 2)
    }

    /// Those that have not landed. Needs the lock.
    fn records(&self) -> impl Iterator<Item = &'m [Word]> + use<'m> {
        let (half, length) = self.half_and_length();
        let mut rest = &self.halves[half][..length];
        std::iter::from_fn(move || {
            let bytes = rest.first()?.load(Relaxed) as usize;
            rest.split_off(..HEAD + bytes.div_ceil(8))
        })
        .filter(|record| record[DUE].load(Relaxed) != LANDED)
    }

    pub fn is_empty(&self) -> bool {
        self.half_and_length().1 == 0
    }

    /// The bytes in use, and those that there is room for.
    pub fn fill(&self) -> [u64; 2] {
        [self.half_and_length().1, self.halves[0].len()].map(|words| 8 * words as u64)
    }

    /// How many whole eighths of its room are in use.
    pub fn eighths(&self) -> usize {
        8 * self.half_and_length().1 / self.halves[0].len()
    }

    /// False if there is no room.
    pub fn post(&self, letter: &Letter, clock: Clock, process: Process) -> bool {
        let _guard = lock(self.lock, process);
        // From the date, so that letters which a state file brings back come first.
        let place = (self.last_place.load(Relaxed) + 1).max(clock.wall << 10);
        self.append(letter, place)
    }

    fn append(&self, letter: &Letter, place: u64) -> bool {
        let (half, start) = self.half_and_length();
        let end = start + HEAD + letter.call.len().div_ceil(8);
        let Some(record) = self.halves[half].get(start..end) else {
            return false;
        };
        let length = letter.call.len() as u64;
        let head = [length, 0, letter.subject, letter.token, place];
        let call = letter.call.chunks(8).map(|chunk| {
            let mut bytes = [0; 8];
            bytes[..chunk.len()].copy_from_slice(chunk);
            u64::from_le_bytes(bytes)
        });
        for (word, value) in record.iter().zip(head.into_iter().chain(call)) {
            word.store(value, Relaxed);
        }
        self.last_place.fetch_max(place, Relaxed);
        self.extent.store((2 * end + half) as u64, Release);
        true
    }

    /// The letters whose subject and token are `wanted`, in the order in which they were posted.
    pub fn letters(&self, process: Process, wanted: impl Fn(u64, u64) -> bool) -> Vec<Letter> {
        let _guard = lock(self.lock, process);
        let mut found: Vec<_> = self
            .records()
            .filter(|it| wanted(it[SUBJECT].load(Relaxed), it[TOKEN].load(Relaxed)))
            .collect();
        found.sort_by_key(|record| record[PLACE].load(Relaxed));
        found.into_iter().map(letter_in).collect()
    }

    /// The subjects of at most so many letters that are due. Those are next due at `again`.
    pub fn take_due(&self, most: usize, now: u64, again: u64, process: Process) -> HashSet<u64> {
        let _guard = lock(self.lock, process);
        let mut subjects = HashSet::new();
        let due = self.records().filter(|it| it[DUE].load(Relaxed) <= now);
        for record in due.take(most) {
            record[DUE].store(again, Relaxed);
            subjects.insert(record[SUBJECT].load(Relaxed));
        }
        subjects
    }

    pub fn note_landed(&self, token: u64, process: Process) {
        let _guard = lock(self.lock, process);
        if let Some(record) = self.records().find(|it| it[TOKEN].load(Relaxed) == token) {
            record[DUE].store(LANDED, Relaxed);
        }
        if self.records().next().is_none() {
            self.extent.store(0, Release);
        }
    }

    /// Frees the room of the letters that have landed.
    pub fn pack(&self, process: Process) {
        let _guard = lock(self.lock, process);
        let (half, length) = self.half_and_length();
        let live: usize = self.records().map(<[Word]>::len).sum();
        if live < length {
            for (to, from) in self.halves[1 - half].iter().zip(self.records().flatten()) {
                to.store(from.load(Relaxed), Relaxed);
            }
            self.extent.store((2 * live + 1 - half) as u64, Release);
        }
    }
}

/// A block is one letter: the version, its subject, token and place, and its call.
impl Persistent for Outbox<'_> {
    fn content(&self) -> Content {
        Content::Outbox
    }

    fn save(
        &self,
        _: Clock,
        process: Process,
        choose: Choice<'_>,
        output: Output<'_>,
    ) -> io::Result<()> {
        let guard = lock(self.lock, process);
        let with_place = |record: &[Word]| (letter_in(record), record[PLACE].load(Relaxed));
        let letters: Vec<_> = self.records().map(with_place).collect();
        drop(guard);
        for (letter, place) in letters {
            if choose(item_id(letter.token), letter.token) {
                let head = [letter.subject, letter.token, place].map(u64::to_le_bytes);
                output(&[&[VERSION], head.as_flattened(), &letter.call].concat())?;
            }
        }
        Ok(())
    }

    fn load(&self, block: &[u8], _: u64, wanted: &dyn Fn(u64) -> bool, _: Clock, process: Process) {
        let Some((&VERSION, rest)) = block.split_first() else {
            return;
        };
        let (&[subject, token, place, ..], _) = rest.as_chunks::<8>() else {
            return;
        };
        let [subject, token, place] = [subject, token, place].map(u64::from_le_bytes);
        let _guard = lock(self.lock, process);
        if wanted(item_id(token)) && self.records().all(|it| it[TOKEN].load(Relaxed) != token) {
            let letter = Letter {
                subject,
                token,
                call: rest[24..].to_vec(),
            };
            self.append(&letter, place.min(u64::MAX / 2));
        }
    }
}

/// A worker's tokens follow one another, and a state file wants its ids spread evenly.
fn item_id(token: u64) -> u64 {
    token.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROCESS: Process = Process::among_the_living(1);
    const CLOCK: Clock = Clock { steady: 1, wall: 1 };

    fn memory() -> Vec<Word> {
        (0..64).map(|_| Word::new(0)).collect()
    }

    fn letter(token: u64) -> Letter {
        Letter {
            subject: 7,
            token,
            call: vec![token as u8; 9 + token as usize],
        }
    }

    #[test]
    fn a_full_outbox_has_room_again_once_a_letter_has_landed() {
        let memory = memory();
        let outbox = Outbox::new(&memory).unwrap();
        let posted = [1, 2, 3, 4, 5].map(|token| outbox.post(&letter(token), CLOCK, PROCESS));
        assert_eq!(posted, [true, true, true, true, false]);
        outbox.note_landed(2, PROCESS);
        outbox.pack(PROCESS);
        assert!(outbox.post(&letter(5), CLOCK, PROCESS));
        assert_eq!(
            outbox.letters(PROCESS, |_, _| true),
            [1, 3, 4, 5].map(letter)
        );
    }

    #[test]
    fn saved_letters_come_back_once_and_in_their_order() {
        let memories = [memory(), memory()];
        let [old, new] = memories.each_ref().map(|it| Outbox::new(it).unwrap());
        assert!(
            [1, 2]
                .iter()
                .all(|&it| old.post(&letter(it), CLOCK, PROCESS))
        );
        let mut blocks = Vec::new();
        let mut output = |block: &[u8]| {
            blocks.push(block.to_vec());
            Ok(())
        };
        old.save(CLOCK, PROCESS, &mut |_, _| true, &mut output)
            .unwrap();
        for block in blocks.iter().rev().chain(&blocks) {
            new.load(block, 0, &|_| true, CLOCK, PROCESS);
        }
        assert_eq!(new.letters(PROCESS, |_, _| true), [1, 2].map(letter));
    }
}
