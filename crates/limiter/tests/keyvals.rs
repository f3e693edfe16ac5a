//! A keyval, held against a plain map.

mod fixture;

use fixture::{WORKER, id, seeded};
use limit_id_limiter::keyval::{History, KeyUsage, Keyval, KeyvalEntry, Topic, WindowUsage};
use limit_id_limiter::lock::Word;
use proptest::prelude::*;
use std::collections::BTreeMap;

fn all(keyval: Keyval<'_>) -> BTreeMap<(u64, u8), KeyvalEntry> {
    let (mut found, mut cursor) = (Vec::new(), 0);
    while let next @ 1.. = keyval.scan(cursor, WORKER, &mut found) {
        cursor = next;
    }
    assert_eq!(found.len() as u64, keyval.fill().entries);
    found
        .into_iter()
        .map(|entry| ((entry.id, entry.topic.0), entry))
        .collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_keyval_keeps_all_that_it_accepts_and_can_always_remove(
        steps in prop::collection::vec((0..150u64, 1..3u8, 0..4u64, prop_oneof![0..50usize, 0..1200usize]), 0..400),
    ) {
        let memories = [3000, 9000].map(|words| (0..words).map(|_| Word::new(0)).collect::<Vec<_>>());
        let ([keyval, larger], mut model) = (memories.each_ref().map(|it| Keyval::new(it, 0).unwrap()), BTreeMap::new());
        for (key, topic, expiry, length) in steps {
            let entry = KeyvalEntry { id: id(key), topic: Topic(topic), expiry, bytes: vec![key as u8; length] };
            prop_assert_eq!(KeyvalEntry::decode(&entry.encode(3), 3), Some(entry.clone()));
            match (keyval.open(WORKER).put(&entry, 0), expiry) {
                (true, 0) => _ = model.remove(&(entry.id, topic)),
                (false, 0) => panic!("a removal needs no room"),
                (true, _) => _ = model.insert((entry.id, topic), entry),
                (false, _) => prop_assert!(keyval.fill().used_bytes + length as u64 + 100 > keyval.fill().capacity_bytes),
            }
            prop_assert_eq!(keyval.lacks(id(key)), model.keys().all(|&(known, _)| known != id(key)));
        }
        prop_assert!(larger.copy_from(keyval, 0, WORKER));
        prop_assert_eq!([all(keyval), all(larger)], [model.clone(), model.clone()]);
        let mut cursor = 0;
        while let next @ 1.. = keyval.sweep(cursor, 2, WORKER) {
            cursor = next;
        }
        model.retain(|_, entry| entry.expiry > 2);
        prop_assert_eq!(all(keyval), model);
    }
}

#[test]
fn a_larger_keyval_fetches_anew_what_a_full_copy_of_a_store_has_missed() {
    for (entries, revision) in [(3, [7, 9]), (500, [0, 0])] {
        let memories =
            [3000, 90_000].map(|words| (0..words).map(|_| Word::new(0)).collect::<Vec<_>>());
        let [copy, larger] = memories.each_ref().map(|it| Keyval::new(it, 0).unwrap());
        for key in 0..entries {
            copy.open(WORKER).restore(
                &KeyvalEntry {
                    id: id(key),
                    topic: Topic(1),
                    expiry: 100,
                    bytes: vec![0; 50],
                },
                0,
            );
        }
        copy.open(WORKER).set_revision([7, 9]);
        assert!(larger.copy_from(copy, 0, WORKER));
        assert_eq!(larger.open(WORKER).revision(), revision);
    }
}

#[test]
fn a_request_that_outlasts_its_window_is_reported_in_that_window() {
    let cost = |since, end, used| {
        let history = History {
            since,
            ..History::default()
        };
        let latest = WindowUsage {
            end,
            used,
            history,
            ..WindowUsage::default()
        };
        let usage = KeyUsage {
            latest,
            ..KeyUsage::default()
        };
        KeyvalEntry::new(1, 300, &usage)
    };
    let sums = |costs: &[KeyvalEntry]| {
        let row = costs
            .iter()
            .cloned()
            .reduce(|a, b| a.plus(&b, 110))
            .unwrap();
        let usage = row.read::<KeyUsage<'_>>().unwrap();
        [usage.latest, usage.before].map(|it| (it.end, it.used))
    };
    let [early, late, next] = [cost(10, 100, 4), cost(90, 100, 1), cost(105, 200, 1)];
    assert_eq!(sums(&[early.clone(), late.clone()]), [(100, 5), (0, 0)]);
    let mut costs = [early, next, late];
    for _ in 0..3 {
        assert_eq!(sums(&costs), [(200, 1), (100, 5)]);
        costs.rotate_left(1);
    }
}

#[test]
fn a_row_without_a_history_opens_with_its_count_as_used() {
    // Its label, and each window's end, count, limit, credit and period. Zeros pad it.
    let numbers = [0, 200, 1, 7, 1, 9, 0, 200, 1, 100, 4, 1, 9, 0, 200, 1];
    for padding in [0, 40] {
        let old = KeyvalEntry {
            id: 1,
            topic: Topic(4),
            expiry: 300,
            bytes: [&b"\x06user:a"[..], &numbers, &vec![0; padding]].concat(),
        };
        let row = KeyvalEntry::removal(1, old.topic)
            .plus(&old, 150)
            .plus(&old, 150);
        let usage = row.read::<KeyUsage<'_>>().unwrap();
        let windows = [usage.latest, usage.before].map(|it| (it.end, it.used, it.limit));
        assert_eq!(usage.label, "user:a");
        assert_eq!(windows, [(200, 14, Some(9)), (100, 8, Some(9))]);
    }
}

/// Stores and state files have such bytes, and earlier builds read no more than them.
#[test]
fn a_credit_that_has_only_its_amount_applies_in_any_window() {
    use limit_id_limiter::keyval::{Credit, Subject};
    let credit = Credit::from_bytes(b"\xf4\x03").unwrap();
    assert_eq!([false, true].map(|it| credit.in_window(2000, it)), [500; 2]);
    let bytes = Credit {
        period: 2000,
        ..credit
    }
    .to_bytes();
    assert!(bytes.starts_with(b"\xf4\x03"));
}
