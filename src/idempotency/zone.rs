//! A zone of records, its shared memory and its counts.

use crate::nginx::{self, Conf, Cycle, Layout, Level, Shared};
use crate::store::Store;
use crate::{memory, state};
use limit_id_identity::{Hasher, record::Keyring};
use limit_id_limiter::{
    lock::Word,
    records::{Finish, RecordFill, Records, RecordsHandover, Retention},
    state::{Handover, Persistent, Successor},
};
use limit_id_policy::{
    config::{Keep, Keying, Result, ZoneKey},
    report::{Area, IdempotencyReport, Room},
};
use limit_id_store::StoredRecords;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

/// Each takes the lock for a few records only, and a tick's worth stays near a millisecond.
const SWEEPS_A_TICK: usize = 32;

pub struct RecordZone {
    pub name: String,
    pub size: usize,
    pub owner: ZoneKey,
    pub policy: Retention,
    pub max_response: usize,
    pub hasher: Rc<Hasher>,
    pub keyring: Keyring,
    pub store: Option<Rc<Store>>,
    /// A stored zone has it too, for its counts and for the records that the store lacks.
    pub memory: Shared<RecordsLayout>,
    /// This worker's calls that move a record from that memory to the store.
    pub moving: Cell<usize>,
}

#[derive(Clone, Copy)]
pub enum KeyOutcome {
    Recorded,
    Released,
    Unknown,
    Replayed,
    Conflict,
    Mismatch,
    Invalid,
    Full,
    Unavailable,
    Bypassed,
}

/// Each outcome's name in the metrics and in `$limit_id_idempotency`.
const NAMES: [(&str, &str); KeyOutcome::Bypassed as usize + 1] = [
    ("recorded", "NEW"),
    ("released", "RELEASED"),
    ("unknown", "UNKNOWN"),
    ("replayed", "REPLAYED"),
    ("conflict", "CONFLICT"),
    ("mismatch", "MISMATCH"),
    ("invalid", "INVALID"),
    ("full", "FULL"),
    ("unavailable", "UNAVAILABLE"),
    ("bypassed", "BYPASSED"),
];

impl KeyOutcome {
    pub fn in_variable(self) -> &'static str {
        NAMES[self as usize].1
    }
}

pub struct RecordMemory<'m> {
    pub records: Records<'m>,
    outcomes: &'m [Word; NAMES.len()],
    /// The records and bytes that the store told of last.
    in_store: &'m [Word; 2],
    /// Keys and responses that the zone as a whole had no room for.
    no_room: &'m Word,
    successor: &'m Word,
    copied_at: &'m Word,
}

pub struct RecordsLayout;

impl Layout for RecordsLayout {
    type Over<'m> = RecordMemory<'m>;

    fn shorten<'a, 'm: 'a>(over: &'a RecordMemory<'m>) -> &'a RecordMemory<'a> {
        over
    }
}

struct KeptRecords {
    memory: Shared<RecordsLayout>,
    ttl: u64,
}

impl state::Contents for KeptRecords {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(self.memory.get(cycle)?.records))
    }

    fn handover<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Handover + 'c>> {
        Some(Box::new(self.memory.get(cycle)?.handover(self.ttl)))
    }
}

impl RecordZone {
    pub fn stored(&self) -> StoredRecords<'_> {
        StoredRecords {
            zone: &self.name,
            size: self.size,
            policy: self.policy,
        }
    }

    pub fn check_finish(&self, finish: Finish) {
        match finish {
            Finish::Recorded => {}
            Finish::NoRoom => {
                self.count_no_room();
                self.report_loss("it has no room");
            }
            Finish::Lost => self.report_loss("the key ran out, and another request took it"),
        }
    }

    pub fn report_loss(&self, why: &str) {
        nginx::log(
            Level::Error,
            format_args!(
                "limit_id: zone \"{}\": a response was not recorded: {why}",
                self.name
            ),
        );
    }

    pub fn count(&self, outcome: KeyOutcome) {
        self.memory
            .with(|memory| memory.outcomes[outcome as usize].fetch_add(1, Relaxed));
    }

    pub fn count_no_room(&self) {
        self.memory
            .with(|memory| memory.no_room.fetch_add(1, Relaxed));
    }

    pub fn note_stored(&self, usage: RecordFill) {
        self.memory.with(|memory| {
            let [records, bytes] = memory.in_store;
            records.store(usage.records, Relaxed);
            bytes.store(usage.used_bytes, Relaxed);
        });
    }

    pub fn report(&self, cycle: Cycle<'_>) -> Option<IdempotencyReport> {
        let memory = self.memory.get(cycle)?;
        let usage = memory.usage(self.store.as_ref().map(|_| self.size));
        Some(IdempotencyReport {
            name: self.name.to_owned(),
            store: self.store.as_ref().map(|store| store.name.to_owned()),
            records: usage.records,
            used_bytes: usage.used_bytes,
            capacity_bytes: usage.capacity_bytes,
            requests: NAMES
                .iter()
                .zip(memory.outcomes)
                .map(|((name, _), count)| (*name, count.load(Relaxed)))
                .collect(),
        })
    }
}

pub fn share(
    conf: &mut Conf<'_>,
    keying: &Keying,
    name: &str,
    size: usize,
    ttl: u64,
    file: &Keep,
    is_stored: bool,
) -> Result<Shared<RecordsLayout>> {
    let memory_name = memory::name_for(name, "records", keying);
    let zone = name.to_owned();
    conf.need_tick();
    let shared = conf.share::<RecordsLayout>(&memory_name, size, move |new| {
        let memory = RecordMemory::over(new.words)?;
        let old = new.replaced.and_then(RecordMemory::over);
        if old
            .as_ref()
            .is_some_and(|old| !old.records.is_available(nginx::process()))
        {
            new.cycle.log(
                Level::Emergency,
                format_args!("limit_id: zone \"{zone}\" cannot be resized while it is locked"),
            );
            return None;
        }
        if let Some(lost @ 1..) = old.map(|old| memory.copy_from(&old)) {
            nginx::log(
                Level::Error,
                format_args!("limit_id: zone \"{zone}\": {lost} records did not fit its new size"),
            );
        }
        Some(memory)
    })?;
    let shared = shared.watch(conf, (name, Area::RECORDS), move |memory| {
        let fill = memory.usage(is_stored.then_some(size));
        Room::new(
            fill.used_bytes,
            fill.capacity_bytes,
            memory.no_room.load(Relaxed),
        )
    });
    let memory = shared.clone();
    state::keep(
        conf,
        file,
        keying,
        (name, &memory_name),
        KeptRecords { memory, ttl },
    )?;
    let new = shared.clone();
    conf.on_commit(move |cycle, previous| {
        if let Some(old) = previous.memory(&memory_name).and_then(RecordMemory::over)
            && let Some(new) = new.get(cycle)
            && !std::ptr::eq(old.successor, new.successor)
        {
            old.handover(ttl).set_successor(Successor::NewMemory);
            state::expect_updates();
        }
    });
    Ok(shared)
}

impl<'m> RecordMemory<'m> {
    fn over(words: &'m [Word]) -> Option<Self> {
        let ([successor, copied_at, no_room], words) = words.split_first_chunk()?;
        let (outcomes, words) = words.split_first_chunk()?;
        let (in_store, words) = words.split_first_chunk()?;
        Some(Self {
            records: Records::new(words)?,
            outcomes,
            in_store,
            no_room,
            successor,
            copied_at,
        })
    }

    /// `stored_size` is the zone's, if it is in a store.
    fn usage(&self, stored_size: Option<usize>) -> RecordFill {
        let [records, used_bytes] = self.in_store.each_ref().map(|word| word.load(Relaxed));
        match stored_size {
            Some(size) => RecordFill {
                records,
                used_bytes,
                capacity_bytes: size as u64,
            },
            None => self.records.usage(),
        }
    }

    fn handover(&self, ttl: u64) -> RecordsHandover<'m> {
        RecordsHandover {
            records: self.records,
            successor: self.successor,
            copied_at: self.copied_at,
            ttl,
        }
    }

    /// Gives the number of records that found no room.
    fn copy_from(&self, old: &RecordMemory<'_>) -> usize {
        let pairs = self
            .outcomes
            .iter()
            .zip(old.outcomes)
            .chain(self.in_store.iter().zip(old.in_store));
        for (new, old) in pairs {
            new.store(old.load(Relaxed), Relaxed);
        }
        // The reload may yet fail, and a new master may have had its copy earlier.
        if old.handover(0).successor() == Successor::None {
            old.copied_at.store(nginx::clock().wall, Relaxed);
        }
        self.records
            .copy_from(old.records, nginx::clock().wall, nginx::process())
    }

    pub fn sweep(&self) {
        for _ in 0..SWEEPS_A_TICK {
            if !self.records.sweep(nginx::clock().wall, nginx::process()) {
                break;
            }
        }
    }
}
