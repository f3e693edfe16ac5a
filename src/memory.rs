//! A table in shared memory, and how its contents get over a reload.

use crate::nginx::{self, Conf, Layout, NewMemory, Shared};
use crate::state::{self, Contents};
use limit_id_limiter::lock::Word;
use limit_id_limiter::rule::Kind;
use limit_id_limiter::state::Persistent;
use limit_id_limiter::stats::{Cause, Counters, MostRefused, Status};
use limit_id_limiter::table::Table;
use limit_id_policy::config::{self, Error, Keying};
use std::sync::atomic::Ordering::Relaxed;

const LAYOUT_VERSION: u32 = 1;
/// The counters after those of the statuses.
const CAUSES: usize = Status::ALL.len();

pub struct Memory<'m> {
    pub table: Table<'m>,
    /// Requests by [`Status`], besides those that the table has counted.
    counters: Counters<'m>,
    /// How the zone stands with a store under the newest configuration. Workers of an older one
    /// share the table.
    pub standing: &'m Word,
    pub most_refused: MostRefused<'m>,
}

pub struct TableLayout;
pub type SharedTable = Shared<TableLayout>;

impl Layout for TableLayout {
    type Over<'m> = Memory<'m>;

    fn shorten<'a, 'm: 'a>(over: &'a Memory<'m>) -> &'a Memory<'a> {
        over
    }
}

impl Contents for SharedTable {
    fn get<'c>(&'c self, cycle: nginx::Cycle<'c>) -> Option<&'c dyn Persistent> {
        Some(&self.get(cycle)?.table)
    }
}

/// What a reload must find unchanged to keep the contents goes into the memory's name.
pub fn name_for(name: &str, content: &str, keying: &Keying) -> String {
    format!(
        "limit_id:{name}:{content}:v{LAYOUT_VERSION}:{:016x}",
        keying.secret.fingerprint()
    )
}

pub fn share(
    conf: &mut Conf<'_>,
    keying: &Keying,
    name: &str,
    wanted: &config::TableSpec,
) -> Result<SharedTable, Error> {
    let (memory_name, terms) = (
        name_for(name, wanted.kind.name_in(wanted.unit), keying),
        config::TableSpec {
            state: None,
            ..*wanted
        },
    );
    if wanted.kind != Kind::Rate {
        conf.need_tick();
    }
    let shared = conf.share::<TableLayout>(
        &memory_name,
        wanted.size,
        move |NewMemory {
                  words, replaced, ..
              }| {
            let memory = Memory::over(words, &terms)?;
            if let Some(old) = replaced.and_then(|words| Memory::over(words, &terms)) {
                memory.copy_from(&old);
            }
            Some(memory)
        },
    )?;
    state::keep(
        conf,
        wanted.state.as_deref(),
        keying,
        (name, &memory_name),
        shared.clone(),
    )?;
    Ok(shared)
}

/// On a reload, whether the running configuration has this table.
pub fn is_in_use(conf: &Conf<'_>, keying: &Keying, name: &str, terms: &config::TableSpec) -> bool {
    conf.previous_memory(&name_for(name, terms.kind.name_in(terms.unit), keying))
        .is_some()
}

impl<'m> Memory<'m> {
    fn over(words: &'m [Word], terms: &config::TableSpec) -> Option<Self> {
        let ([standing, ..], words) = words.split_first_chunk::<8>()?;
        let (counters, words) = Counters::split_from(words)?;
        let (most_refused, words) = MostRefused::split_from(words)?;
        Some(Self {
            table: terms.table(words)?,
            counters,
            standing,
            most_refused,
        })
    }

    fn copy_from(&self, old: &Memory<'_>) {
        let (clock, process) = (nginx::clock(), nginx::process());
        old.table
            .entries(clock)
            .for_each(|(id, entry)| self.table.put(id, entry, clock, process));
        self.counters.copy_from(old.counters);

        self.counters
            .add(Status::Passed as usize, old.table.known_passes(), 0);
        self.most_refused.copy_from(old.most_refused);
        self.standing.store(old.standing.load(Relaxed), Relaxed);
    }

    pub fn rejected_for(&self, cause: Cause) -> u64 {
        self.counters.total(CAUSES + cause as usize)
    }

    /// For a request that is also counted as rejected.
    pub fn count_cause(&self, cause: Cause) {
        self.counters
            .add(CAUSES + cause as usize, 1, nginx::process().id);
    }

    pub fn requests(&self, status: Status) -> u64 {
        let by_table = if status == Status::Passed {
            self.table.known_passes()
        } else {
            0
        };
        self.counters.total(status as usize) + by_table
    }

    #[inline]
    pub fn count(&self, status: Status) {
        self.counters.add(status as usize, 1, nginx::process().id);
    }
}
