//! A table in shared memory, and how its contents get over a reload.

use crate::config::Keying;
use crate::nginx::{self, Conf, ConfError, SharedMemory};
use crate::state;
use limit_id_engine::lock::Word;
use limit_id_engine::rule::Kind;
use limit_id_engine::stats::{Counters, MostRefused};
use limit_id_engine::table::{OnFull, Table};
use std::cell::OnceCell;

const LAYOUT_VERSION: u32 = 1;

pub struct Memory<'m> {
    pub table: Table<'m>,
    /// Requests by [`Status`](limit_id_engine::stats::Status).
    pub counters: Counters<'m>,
    pub most_refused: MostRefused<'m>,
}

/// Filled once the whole configuration is read, before any worker starts.
pub type Shared = &'static OnceCell<Memory<'static>>;

#[derive(Clone, Copy)]
pub struct Layout<'n> {
    pub name: &'n str,
    pub size: usize,
    pub kind: Kind,
    pub on_full: OnFull,
    pub state: Option<&'static state::File>,
}

/// What a reload must find unchanged to keep the contents goes into the memory's name.
pub fn name_for(name: &str, content: &str, keying: &Keying) -> String {
    format!("limit_id:{name}:{content}:v{LAYOUT_VERSION}:{:016x}", keying.secret.fingerprint())
}

pub fn share(conf: &Conf<'_>, keying: &Keying, layout: Layout<'_>) -> Result<Shared, ConfError> {
    let Layout { name, size, kind, on_full, state } = layout;
    let shared = conf.keep(OnceCell::new())?;
    let memory_name = name_for(name, kind.name(), keying);
    conf.share(&memory_name, size, move |SharedMemory { words, replaced }| {
        let memory = Memory::over(words, kind, on_full)?;
        if let Some(old) = replaced.and_then(|words| Memory::over(words, kind, on_full)) {
            memory.copy_from(&old);
        }
        shared.set(memory).ok()
    })?;
    if let Some(file) = state {
        file.keep(conf, name, &memory_name, || Some(&shared.get()?.table))?;
    }
    Ok(shared)
}

impl<'m> Memory<'m> {
    fn over(words: &'m [Word], kind: Kind, on_full: OnFull) -> Option<Self> {
        let (counters, words) = Counters::split_from(words)?;
        let (most_refused, words) = MostRefused::split_from(words)?;
        Some(Self { table: Table::new(words, kind, on_full)?, counters, most_refused })
    }

    fn copy_from(&self, old: &Memory<'_>) {
        let (clock, process) = (nginx::clock(), nginx::process());
        old.table.entries(clock).for_each(|(id, entry)| self.table.put(id, entry, clock, process));
        self.counters.copy_from(old.counters);
        self.most_refused.copy_from(old.most_refused);
    }
}
