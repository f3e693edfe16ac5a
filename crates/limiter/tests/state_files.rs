//! State files: their format, their replacement on disk, and who may write them.

use limit_id_limiter::clock::{Clock, HOUR, MINUTE};
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::rule::{Bucket, Kind, Rate};
use limit_id_limiter::state::format::FormatError;
use limit_id_limiter::state::{
    Choice, Content, Counts, LoadError, Output, Ownership, Persistent, Request, Saved,
    SecretRecord, StateFile,
};
use limit_id_limiter::table::{Entry, OnFull, Table};
use std::collections::BTreeMap;
use std::{fs, io};
use tempfile::TempDir;

const PROCESS: Process = Process::among_the_living(1);
const NOW: Clock = Clock {
    steady: 900 * HOUR,
    wall: 1_800_000_000_000,
};

fn table(kind: Kind) -> Table<'static> {
    Table::new(
        Vec::leak((0..16_384).map(|_| Word::new(0)).collect()),
        kind,
        OnFull::Evict,
    )
    .unwrap()
}

fn secret() -> SecretRecord {
    SecretRecord {
        fingerprint: 7,
        random_secret: Some([7; 32]),
    }
}

fn quota(count: u64) -> Entry {
    Entry::Quota {
        count,
        end: NOW.wall + HOUR,
    }
}

fn owed_at_one_a_minute(requests: u64) -> Entry {
    let pace = Bucket::new(Rate::parse("1r/m").unwrap(), 0, None)
        .unwrap()
        .pace;
    Entry::Rate {
        pace,
        debt: requests * pace.ticks_per_request(),
    }
}

fn holding(kind: Kind, entries: impl IntoIterator<Item = (u64, Entry)>) -> Table<'static> {
    let table = table(kind);
    entries
        .into_iter()
        .for_each(|(id, entry)| table.put(id, entry, NOW, PROCESS));
    table
}

fn saved(source: &Table<'_>) -> (TempDir, StateFile) {
    let directory = TempDir::new().unwrap();
    let file = StateFile::new(directory.path().join("zone"));
    file.save((&Counts::of(source), secret()), None, NOW, PROCESS, || true)
        .unwrap()
        .unwrap();
    (directory, file)
}

#[test]
fn every_key_of_several_blocks_comes_back() {
    let entries: Vec<_> = (1..=5000u64)
        .map(|n| (n.wrapping_mul(0xd6e8_feb8_6659_fd93), quota(n)))
        .collect();
    let (_directory, file) = saved(&holding(Kind::Quota, entries.clone()));
    let loaded = table(Kind::Quota);
    file.load(&Counts::of(&loaded), secret(), NOW, PROCESS)
        .unwrap();
    assert_eq!(loaded.usage().live, 5000);
    assert!(
        entries
            .iter()
            .all(|&(id, entry)| loaded.get(id, NOW) == Some(entry))
    );
}

#[test]
fn after_a_reboot_debt_has_drained_by_the_wall_clock() {
    let (_directory, file) = saved(&holding(Kind::Rate, [(1, owed_at_one_a_minute(10))]));
    let day_earlier = NOW.wall - 24 * HOUR;
    for (wall, owed) in [
        (NOW.wall + 3 * MINUTE, Some(7)),
        (NOW.wall + HOUR, None),
        (day_earlier, Some(10)),
    ] {
        let (loaded, rebooted) = (
            table(Kind::Rate),
            Clock {
                steady: 20_000,
                wall,
            },
        );
        file.load(&Counts::of(&loaded), secret(), rebooted, PROCESS)
            .unwrap();
        assert_eq!(loaded.get(1, rebooted), owed.map(owed_at_one_a_minute));
    }
}

#[test]
fn loading_over_a_live_table_keeps_the_larger_count() {
    for (kind, entry) in [
        (Kind::Quota, quota as fn(u64) -> Entry),
        (Kind::Rate, owed_at_one_a_minute),
    ] {
        let (_directory, file) = saved(&holding(kind, [(1, entry(5)), (2, entry(5))]));
        let live = holding(kind, [(1, entry(3)), (2, entry(8))]);
        file.load(&Counts::of(&live), secret(), NOW, PROCESS)
            .unwrap();
        assert_eq!(
            [live.get(1, NOW), live.get(2, NOW)],
            [Some(entry(5)), Some(entry(8))]
        );
    }
}

#[test]
fn any_changed_missing_or_added_byte_is_noticed_and_nothing_is_loaded() {
    let (_directory, file) = saved(&holding(Kind::Quota, [(1, quota(1)), (2, quota(2))]));
    let good = fs::read(file.path()).unwrap();
    let flipped =
        (0..good.len()).map(|at| [&good[..at], &[good[at] ^ 0x10], &good[at + 1..]].concat());
    let cut = (0..good.len()).map(|length| good[..length].to_vec());
    let loaded = table(Kind::Quota);
    for bytes in flipped.chain(cut).chain([[&good[..], b"\n"].concat()]) {
        fs::write(file.path(), &bytes).unwrap();
        let Err(LoadError::Format(error)) = file.load(&Counts::of(&loaded), secret(), NOW, PROCESS)
        else {
            panic!("{bytes:?}")
        };
        assert!(!matches!(error, FormatError::Newer(_)));
    }
    assert_eq!(loaded.usage().live, 0);
}

#[test]
fn any_words_in_a_sound_block_leave_a_table_that_works() {
    let words = [
        0,
        1,
        1 << 48 | 1,
        16_383 << 48 | 1,
        1 << 49 | ((1 << 48) - 1),
        NOW.wall + 1,
        1 << 63,
        u64::MAX,
    ];
    for kind in [Kind::Rate, Kind::Quota] {
        let table = table(kind);
        for (first, second) in words
            .iter()
            .flat_map(|&first| words.map(|second| (first, second)))
        {
            for saved_at in [0, NOW.wall, u64::MAX] {
                Counts::of(&table).load(
                    [5, first, second].map(u64::to_le_bytes).as_flattened(),
                    saved_at,
                    &|_| true,
                    NOW,
                    PROCESS,
                );
            }
        }
        assert_eq!(table.entries(NOW).count(), 1);
    }
}

#[test]
fn a_file_for_another_limit_or_secret_is_not_loaded() {
    let (_directory, file) = saved(&table(Kind::Quota));
    assert!(matches!(
        file.load(&Counts::of(&table(Kind::Rate)), secret(), NOW, PROCESS),
        Err(LoadError::OtherContent)
    ));
    let other = SecretRecord {
        fingerprint: 8,
        random_secret: Some([8; 32]),
    };
    assert!(matches!(
        file.load(&Counts::of(&table(Kind::Quota)), other, NOW, PROCESS),
        Err(LoadError::OtherSecret)
    ));
}

#[test]
fn only_a_random_secret_is_saved() {
    let (_directory, file) = saved(&table(Kind::Quota));
    assert!(file.header().unwrap().secret.random_secret == Some([7; 32]));
    file.save(
        (
            &Counts::of(&table(Kind::Quota)),
            SecretRecord {
                random_secret: None,
                ..secret()
            },
        ),
        None,
        NOW,
        PROCESS,
        || true,
    )
    .unwrap();
    assert!(
        !fs::read(file.path())
            .unwrap()
            .windows(8)
            .any(|bytes| bytes == [7; 8])
    );
}

struct FailsHalfWay;

impl Persistent for FailsHalfWay {
    fn content(&self) -> Content {
        Content::Records
    }

    fn save(&self, _: Clock, _: Process, choose: Choice<'_>, output: Output<'_>) -> io::Result<()> {
        if choose(1, 1) {
            output(&vec![1; 1 << 20]).and(Err(io::ErrorKind::StorageFull.into()))
        } else {
            Ok(())
        }
    }

    fn load(&self, _: &[u8], _: u64, _: &dyn Fn(u64) -> bool, _: Clock, _: Process) {}
}

#[test]
fn a_save_that_fails_or_is_no_longer_wanted_leaves_only_the_last_good_file() {
    let (directory, file) = saved(&holding(Kind::Quota, [(1, quota(1))]));
    let good = fs::read(file.path()).unwrap();
    assert!(
        file.save((&FailsHalfWay, secret()), None, NOW, PROCESS, || true)
            .is_err()
    );
    assert!(
        file.save(
            (&Counts::of(&table(Kind::Quota)), secret()),
            None,
            NOW,
            PROCESS,
            || { false }
        )
        .unwrap()
        .is_none()
    );
    assert_eq!(fs::read(file.path()).unwrap(), good);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

fn save(file: &StateFile, table: &Table<'_>, last: Option<Saved>, clock: Clock) -> Option<Saved> {
    file.save((&Counts::of(table), secret()), last, clock, PROCESS, || {
        true
    })
    .unwrap()
}

#[test]
fn a_charge_is_saved_and_the_passing_of_time_is_not() {
    let table = holding(Kind::Rate, [(1, owed_at_one_a_minute(10))]);
    let (_directory, file) = saved(&table);
    let (last, edition) = (save(&file, &table, None, NOW), file.edition());
    let last = save(&file, &table, last, NOW.after(MINUTE));
    assert_eq!(file.edition(), edition);
    table.put(1, owed_at_one_a_minute(11), NOW, PROCESS);
    save(&file, &table, last, NOW.after(MINUTE));
    assert_ne!(file.edition(), edition);
}

fn contents(table: &Table<'_>, clock: Clock) -> BTreeMap<u64, Entry> {
    table.entries(clock).collect()
}

fn reloaded(file: &StateFile, kind: Kind, clock: Clock) -> BTreeMap<u64, Entry> {
    let loaded = table(kind);
    file.load(&Counts::of(&loaded), secret(), clock, PROCESS)
        .unwrap();
    contents(&loaded, clock)
}

fn id(number: u64) -> u64 {
    number.wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[test]
fn a_large_file_gets_its_changes_beside_it_until_they_outgrow_it() {
    for (kind, entry) in [
        (Kind::Quota, quota as fn(u64) -> Entry),
        (Kind::Rate, owed_at_one_a_minute),
    ] {
        let table = holding(kind, (1..=3000).map(|n| (id(n), entry(100))));
        let (directory, file) = saved(&table);
        let changes = || {
            fs::metadata(directory.path().join("zone.changes")).map_or(0, |changes| changes.len())
        };
        let (mut last, mut rewrites) = (save(&file, &table, None, NOW), 0);
        for round in 1..=40 {
            let (clock, before) = (NOW.after(3000 * round), changes());
            // One key is forgiven, one is refunded, one is new, and ten are charged.
            [round, 100 + round]
                .into_iter()
                .for_each(|n| table.remove(id(n), PROCESS));
            [100 + round, 5000 + round]
                .into_iter()
                .for_each(|n| table.put(id(n), entry(50), clock, PROCESS));
            (200..210).for_each(|n| table.put(id(n), entry(100 + round), clock, PROCESS));
            last = save(&file, &table, last, clock);
            assert!(changes() == 0 || (before + 1..before + 4096).contains(&changes()));
            rewrites += u32::from(changes() == 0);
            assert_eq!(reloaded(&file, kind, clock), contents(&table, clock));
        }
        assert_eq!(rewrites, 1);
    }
}

#[test]
fn changes_count_as_far_as_they_are_whole_and_only_for_their_own_file() {
    let table = holding(Kind::Quota, (1..=3000).map(|n| (id(n), quota(1))));
    let (directory, file) = saved(&table);
    let (path, mut last) = (
        directory.path().join("zone.changes"),
        save(&file, &table, None, NOW),
    );
    let mut stages = vec![(0, quota(1))];
    for count in [2, 3] {
        table.put(id(7), quota(count), NOW, PROCESS);
        last = save(&file, &table, last, NOW);
        stages.push((fs::metadata(&path).unwrap().len() as usize, quota(count)));
    }
    let changes = fs::read(&path).unwrap();
    for length in (0..changes.len())
        .step_by(29)
        .chain([changes.len() - 1, changes.len()])
    {
        fs::write(&path, &changes[..length]).unwrap();
        let (_, expected) = stages.iter().rfind(|&&(end, _)| end <= length).unwrap();
        assert_eq!(reloaded(&file, Kind::Quota, NOW)[&id(7)], *expected);
    }
    table.remove(id(7), PROCESS);
    save(&file, &table, None, NOW.after(1));
    fs::write(&path, changes).unwrap();
    assert_eq!(reloaded(&file, Kind::Quota, NOW), contents(&table, NOW));
}

#[test]
fn the_newest_owner_holds_the_files_until_it_is_gone() {
    let directory = TempDir::new().unwrap();
    let files = ["a", "b"].map(|name| StateFile::new(directory.path().join(name)));
    let tenures = |ownership: &Ownership| files.each_ref().map(|file| ownership.tenure(file));
    let (mut old, mut new) = (Ownership::default(), Ownership::default());
    files.iter().for_each(|file| old.seize(file).unwrap());

    Ownership::ask(&files[1], Request::HandOver);
    Ownership::ask(&files[0], Request::TakeIn);
    assert!(Ownership::awaits_answer(&files[1]));
    let (old, mut asked) = (std::cell::RefCell::new(old), None);
    Ownership::answer(&old, |request| asked = Some(request));
    let mut old = old.into_inner();
    assert_eq!(asked, Some(Request::HandOver));
    assert!(!Ownership::awaits_answer(&files[1]));

    files.iter().for_each(|file| new.seize(file).unwrap());
    old.take_if_abandoned(&files[0]).unwrap();
    assert_eq!((tenures(&new), tenures(&old)), ([Some(0); 2], [None; 2]));
    drop(new);
    old.take_if_abandoned(&files[0]).unwrap();
    assert_eq!(tenures(&old), [Some(1); 2]);
}
