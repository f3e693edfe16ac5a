//! A request that looks into a keyval without its lock, while the keyval changes. Run by
//! `scripts/loom`.

use super::{Keyval, KeyvalEntry, Topic};
use crate::decide::races::{race, worker};
use crate::lock::Word;

/// Small ids share a bucket.
fn entry(id: u64, expiry: u64) -> KeyvalEntry {
    KeyvalEntry {
        id,
        topic: Topic(1),
        expiry,
        bytes: Vec::new(),
    }
}

fn with_two_entries() -> Vec<Word> {
    let memory: Vec<_> = std::iter::repeat_with(Word::default).take(800).collect();
    for id in [1, 2] {
        assert!(
            Keyval::new(&memory, 0)
                .unwrap()
                .open(worker(1))
                .put(&entry(id, 9), 0)
        );
    }
    memory
}

#[test]
fn an_entry_is_never_missed_while_the_one_before_it_is_removed_and_its_room_reused() {
    race(
        2,
        with_two_entries,
        |memory, process| {
            let keyval = Keyval::new(memory, 0).unwrap();
            match process.id {
                1 => [entry(2, 0), entry(3 << 62, 9)]
                    .iter()
                    .all(|entry| keyval.open(process).put(entry, 0)),
                _ => !keyval.lacks(1),
            }
        },
        |_, succeeded| assert_eq!(succeeded, 2),
    );
}

#[test]
fn one_worker_has_the_turn_to_ask_the_store() {
    race(
        3,
        with_two_entries,
        |memory, _| Keyval::new(memory, 0).unwrap().take_turn(5, 100),
        |_, turns| assert_eq!(turns, 1),
    );
}
