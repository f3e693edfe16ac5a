//! State files: their format, their replacement on disk, and who may write them.

use limit_id_engine::clock::{Clock, HOUR, MINUTE};
use limit_id_engine::identity::Secret;
use limit_id_engine::lock::{Process, Word};
use limit_id_engine::rule::{Bucket, Kind, Rate};
use limit_id_engine::state::format::FormatError;
use limit_id_engine::state::{Content, Keying, LoadError, Ownership, Persistent, StateFile};
use limit_id_engine::table::{Entry, OnFull, Table};
use std::{fs, io};
use tempfile::TempDir;

const PROCESS: Process = Process { id: 1, is_alive: |_| true };
const NOW: Clock = Clock { steady: 900 * HOUR, wall: 1_800_000_000_000 };

fn table(kind: Kind) -> Table<'static> {
    Table::new(Vec::leak((0..16_384).map(|_| Word::new(0)).collect()), kind, OnFull::Evict).unwrap()
}

fn keying() -> Keying {
    Keying::of(&Secret([7; 32]), true)
}

fn quota(count: u64) -> Entry {
    Entry::Quota { count, end: NOW.wall + HOUR }
}

fn owed_at_one_a_minute(requests: u64) -> Entry {
    let pace = Bucket::new(Rate::parse("1r/m").unwrap(), 0, None).unwrap().pace;
    Entry::Rate { pace, debt: requests * pace.ticks_per_request() }
}

fn holding(kind: Kind, entries: impl IntoIterator<Item = (u64, Entry)>) -> Table<'static> {
    let table = table(kind);
    entries.into_iter().for_each(|(id, entry)| table.put(id, entry, NOW, PROCESS));
    table
}

fn saved(source: &dyn Persistent) -> (TempDir, StateFile) {
    let directory = TempDir::new().unwrap();
    let file = StateFile::new(directory.path().join("zone"));
    file.save(source, keying(), NOW, PROCESS, || true).unwrap().unwrap();
    (directory, file)
}

#[test]
fn every_key_of_several_blocks_comes_back() {
    let entries: Vec<_> = (1..=5000u64).map(|n| (n.wrapping_mul(0xd6e8_feb8_6659_fd93), quota(n))).collect();
    let (_directory, file) = saved(&holding(Kind::Quota, entries.clone()));
    let loaded = table(Kind::Quota);
    file.load(&loaded, keying(), NOW, PROCESS).unwrap();
    assert_eq!(loaded.usage().live, 5000);
    assert!(entries.iter().all(|&(id, entry)| loaded.get(id, NOW) == Some(entry)));
}

#[test]
fn after_a_reboot_debt_has_drained_by_the_wall_clock() {
    let (_directory, file) = saved(&holding(Kind::Rate, [(1, owed_at_one_a_minute(10))]));
    let day_earlier = NOW.wall - 24 * HOUR;
    for (wall, owed) in [(NOW.wall + 3 * MINUTE, Some(7)), (NOW.wall + HOUR, None), (day_earlier, Some(10))] {
        let (loaded, rebooted) = (table(Kind::Rate), Clock { steady: 20_000, wall });
        file.load(&loaded, keying(), rebooted, PROCESS).unwrap();
        assert_eq!(loaded.get(1, rebooted), owed.map(owed_at_one_a_minute));
    }
}

#[test]
fn loading_over_a_live_table_keeps_the_larger_count() {
    for (kind, entry) in [(Kind::Quota, quota as fn(u64) -> Entry), (Kind::Rate, owed_at_one_a_minute)] {
        let (_directory, file) = saved(&holding(kind, [(1, entry(5)), (2, entry(5))]));
        let live = holding(kind, [(1, entry(3)), (2, entry(8))]);
        file.load(&live, keying(), NOW, PROCESS).unwrap();
        assert_eq!([live.get(1, NOW), live.get(2, NOW)], [Some(entry(5)), Some(entry(8))]);
    }
}

#[test]
fn any_changed_missing_or_added_byte_is_noticed_and_nothing_is_loaded() {
    let (_directory, file) = saved(&holding(Kind::Quota, [(1, quota(1)), (2, quota(2))]));
    let good = fs::read(file.path()).unwrap();
    let flipped = (0..good.len()).map(|at| [&good[..at], &[good[at] ^ 0x10], &good[at + 1..]].concat());
    let cut = (0..good.len()).map(|length| good[..length].to_vec());
    let loaded = table(Kind::Quota);
    for bytes in flipped.chain(cut).chain([[&good[..], b"\n"].concat()]) {
        fs::write(file.path(), &bytes).unwrap();
        let Err(LoadError::Format(error)) = file.load(&loaded, keying(), NOW, PROCESS) else { panic!("{bytes:?}") };
        assert!(!matches!(error, FormatError::Newer(_)));
    }
    assert_eq!(loaded.usage().live, 0);
}

#[test]
fn any_words_in_a_sound_block_leave_a_table_that_works() {
    let words = [0, 1, 1 << 48 | 1, 16_383 << 48 | 1, 1 << 49 | ((1 << 48) - 1), NOW.wall + 1, 1 << 63, u64::MAX];
    for kind in [Kind::Rate, Kind::Quota] {
        let table = table(kind);
        for (first, second) in words.iter().flat_map(|&first| words.map(|second| (first, second))) {
            for saved_at in [0, NOW.wall, u64::MAX] {
                table.load([5, first, second].map(u64::to_le_bytes).as_flattened(), saved_at, NOW, PROCESS);
            }
        }
        assert_eq!(table.entries(NOW).count(), 1);
    }
}

#[test]
fn a_file_for_another_limit_or_secret_is_not_loaded() {
    let (_directory, file) = saved(&table(Kind::Quota));
    assert!(matches!(file.load(&table(Kind::Rate), keying(), NOW, PROCESS), Err(LoadError::OtherContent)));
    let other = Keying::of(&Secret([8; 32]), true);
    assert!(matches!(file.load(&table(Kind::Quota), other, NOW, PROCESS), Err(LoadError::OtherSecret)));
}

#[test]
fn only_a_random_secret_is_saved() {
    let (_directory, file) = saved(&table(Kind::Quota));
    assert!(file.header().unwrap().keying.random_secret == Some(Secret([7; 32])));
    file.save(&table(Kind::Quota), Keying::of(&Secret([7; 32]), false), NOW, PROCESS, || true).unwrap();
    assert!(!fs::read(file.path()).unwrap().windows(8).any(|bytes| bytes == [7; 8]));
}

struct FailsHalfWay;

impl Persistent for FailsHalfWay {
    fn content(&self) -> Content {
        Content::Records
    }

    fn save(&self, _: Clock, _: Process, block: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        block(&vec![1; 1 << 20]).and(Err(io::ErrorKind::StorageFull.into()))
    }

    fn load(&self, _: &[u8], _: u64, _: Clock, _: Process) {}
}

#[test]
fn a_save_that_fails_or_is_no_longer_wanted_leaves_only_the_last_good_file() {
    let (directory, file) = saved(&holding(Kind::Quota, [(1, quota(1))]));
    let good = fs::read(file.path()).unwrap();
    assert!(file.save(&FailsHalfWay, keying(), NOW, PROCESS, || true).is_err());
    assert_eq!(file.save(&table(Kind::Quota), keying(), NOW, PROCESS, || false).unwrap(), None);
    assert_eq!(fs::read(file.path()).unwrap(), good);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn the_digest_changes_with_a_charge_and_not_with_time() {
    let table = holding(Kind::Rate, [(1, owed_at_one_a_minute(10))]);
    let digest = table.digest(NOW, PROCESS);
    assert_eq!(table.digest(NOW.after(MINUTE), PROCESS), digest);
    table.put(1, owed_at_one_a_minute(11), NOW, PROCESS);
    assert_ne!(table.digest(NOW, PROCESS), digest);
}

#[test]
fn the_newest_owner_holds_the_file_until_it_is_gone() {
    let (_directory, file) = saved(&table(Kind::Quota));
    let (mut old, mut new) = (Ownership::of(&file), Ownership::of(&file));
    old.seize().unwrap();

    new.ask_for_save();
    assert!(new.awaits_save() && old.is_asked_for_save());
    old.answer();
    assert!(!new.awaits_save());

    new.seize().unwrap();
    assert!(new.is_held() && !old.is_held() && !old.take_if_abandoned().unwrap());
    drop(new);
    assert!(old.take_if_abandoned().unwrap() && old.is_held());
}
