//! A zone of records, its shared memory and its counts.

use crate::config::Counted;
use crate::nginx::{self, Conf, ConfError, Level, SharedMemory};
use crate::store::Store;
use crate::{memory, state};
use limit_id_engine::identity::Hasher;
use limit_id_engine::lock::Word;
use limit_id_engine::records::{Keyring, Policy, Records, Usage};
use limit_id_engine::report::IdempotencyReport;
use limit_id_engine::state::Persistent;
use limit_id_store::StoredRecords;
use std::cell::OnceCell;
use std::sync::atomic::Ordering::Relaxed;

/// Each takes the lock for a few records only, and a tick's worth stays near a millisecond.
const SWEEPS_A_TICK: usize = 32;

pub struct Zone {
    pub name: &'static str,
    pub size: usize,
    pub owner: Counted,
    pub policy: Policy,
    pub max_response: usize,
    pub hasher: &'static Hasher,
    pub keyring: Keyring,
    pub store: Option<&'static Store>,
    /// A stored zone has it too, for its counts and for `on_error=local`.
    pub memory: &'static OnceCell<Memory<'static>>,
}

#[derive(Clone, Copy)]
pub enum Outcome {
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
const NAMES: [(&str, &str); Outcome::Bypassed as usize + 1] = [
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

impl Outcome {
    pub fn in_variable(self) -> &'static str {
        NAMES[self as usize].1
    }
}

pub struct Memory<'m> {
    pub records: Records<'m>,
    outcomes: &'m [Word; NAMES.len()],
    /// The records and bytes that the store told of last.
    in_store: &'m [Word; 2],
}

impl Zone {
    pub fn stored(&self) -> StoredRecords<'static> {
        StoredRecords { zone: self.name, size: self.size, policy: self.policy }
    }

    pub fn count(&self, outcome: Outcome) {
        self.memory.get().inspect(|memory| _ = memory.outcomes[outcome as usize].fetch_add(1, Relaxed));
    }

    pub fn note_stored(&self, usage: Usage) {
        if let Some(Memory { in_store: [records, bytes], .. }) = self.memory.get() {
            records.store(usage.records, Relaxed);
            bytes.store(usage.used_bytes, Relaxed);
        }
    }

    pub fn report(&self) -> Option<IdempotencyReport> {
        let memory = self.memory.get()?;
        let [records, used_bytes] = memory.in_store.each_ref().map(|word| word.load(Relaxed));
        let stored = self.store.map(|_| Usage { records, used_bytes, capacity_bytes: self.size as u64 });
        let Usage { records, used_bytes, capacity_bytes } = stored.unwrap_or_else(|| memory.records.usage());
        Some(IdempotencyReport {
            name: self.name.to_owned(),
            store: self.store.map(|store| store.name.to_owned()),
            records,
            used_bytes,
            capacity_bytes,
            requests: NAMES
                .iter()
                .zip(memory.outcomes)
                .map(|((name, _), count)| (*name, count.load(Relaxed)))
                .collect(),
        })
    }
}

pub fn share(
    conf: &Conf<'_>,
    name: &'static str,
    size: usize,
    state: Option<&'static state::File>,
) -> Result<&'static OnceCell<Memory<'static>>, ConfError> {
    let (shared, memory_name) =
        (conf.keep(OnceCell::new())?, memory::name_for(name, "records", conf.main().keying(conf)?));
    conf.share(&memory_name, size, move |SharedMemory { words, replaced }| {
        let memory = Memory::over(words)?;
        if let Some(lost @ 1..) = replaced.and_then(Memory::over).map(|old| memory.copy_from(&old)) {
            nginx::log(
                Level::Error,
                format_args!("limit_id: zone \"{name}\": {lost} records did not fit its new size"),
            );
        }
        shared.set(memory).ok()
    })?;
    if let Some(file) = state {
        file.keep(conf, name, &memory_name, || shared.get().map(|memory| &memory.records as &dyn Persistent))?;
    }
    Ok(shared)
}

impl<'m> Memory<'m> {
    fn over(words: &'m [Word]) -> Option<Self> {
        let (outcomes, words) = words.split_first_chunk()?;
        let (in_store, words) = words.split_first_chunk()?;
        Some(Self { records: Records::new(words)?, outcomes, in_store })
    }

    /// Gives the number of records that found no room.
    fn copy_from(&self, old: &Memory<'_>) -> usize {
        let pairs = self.outcomes.iter().zip(old.outcomes).chain(self.in_store.iter().zip(old.in_store));
        pairs.for_each(|(new, old)| new.store(old.load(Relaxed), Relaxed));
        self.records.copy_from(old.records, nginx::clock().wall, nginx::process())
    }

    pub fn sweep(&self) {
        (0..SWEEPS_A_TICK).all(|_| self.records.sweep(nginx::clock().wall, nginx::process()));
    }
}
