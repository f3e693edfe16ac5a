//! Keys from a URL. One worker fetches them on a thread, and puts their text into shared memory for
//! all.

use super::fetch::{self, Fetched, MAX_BYTES, Provider};
use crate::memory;
use crate::nginx::{self, Conf, Cycle, Level, Shared, wake};
use crate::state::{self, Contents};
use limit_id_identity::{Class, jwt::KeySet};
use limit_id_limiter::{
    clock::{Clock, MINUTE, SECOND},
    lock::{Process, Word, lock, take_turn},
    state::{Choice, Content, Output, Persistent},
};
use limit_id_policy::{
    config::jwt::{JwtDirective, shown},
    config::{Host, Keep, Keying, Result},
    report::KeySetReport,
};
use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};

/// Between fetches for unknown key ids, and the longest between tries while there are no keys.
const PAUSE: u64 = 10 * SECOND;
/// After this, the worker that fetches is taken to have died.
const LONGEST_FETCH: u64 = fetch::TIMEOUT.as_millis() as u64 + 2 * SECOND;

pub struct Remote {
    provider: Provider,
    /// The indexes of the `limit_id_jwt` lines that name its URL.
    pub lines: Vec<usize>,
    words: Shared<[Word]>,
    fetching: RefCell<Option<JoinHandle<Result<Fetched, String>>>>,
    /// That of the keys which this worker has.
    edition: Cell<u64>,
    key_count: Cell<u64>,
}

struct SharedKeys<'m> {
    lock: &'m Word,
    /// Counts the changes of the text.
    edition: &'m Word,
    length: &'m Word,
    text: &'m [Word],
    /// These three are on the steady clock.
    due_at: &'m Word,
    busy_until: &'m Word,
    next_look: &'m Word,
    fetched_at: &'m Word,
    fetches: &'m Word,
    failures: &'m Word,
    failures_in_a_row: &'m Word,
}

/// Lines that name one URL share its keys.
pub fn add(
    conf: &Conf<'_>,
    remotes: &mut Vec<Remote>,
    line: &JwtDirective,
    index: usize,
) -> Result<()> {
    let Some(url) = &line.url else { return Ok(()) };
    let provider = Provider::new(url, line.authorities.as_deref())
        .ok_or("invalid ca_file=: expected certificates in PEM format")?;
    if let Some(known) = remotes
        .iter_mut()
        .find(|remote| remote.provider.url == *url)
    {
        if !known.provider.trusts_the_same(&provider) {
            return Err("lines that name one URL need the same ca_file=".into());
        }
        known.lines.push(index);
        return Ok(());
    }
    let name = format!(
        "limit_id:keys:v1:{:016x}",
        BuildHasherDefault::<DefaultHasher>::new().hash_one(url.as_str())
    );
    let words = conf.share_words(&name, MAX_BYTES + 2 * conf.min_zone_size())?;
    remotes.push(Remote {
        provider,
        lines: vec![index],
        words,
        fetching: RefCell::new(None),
        edition: Cell::new(0),
        key_count: Cell::new(0),
    });
    Ok(())
}

impl SharedKeys<'_> {
    fn read(&self) -> Vec<u8> {
        let length = self.length.load(Relaxed) as usize;
        self.text
            .iter()
            .flat_map(|word| word.load(Relaxed).to_le_bytes())
            .take(length)
            .collect()
    }

    /// A death half-way leaves no text, and never a torn one.
    fn write(&self, text: &[u8]) {
        let _guard = lock(self.lock, nginx::process());
        if self.read() != text {
            self.length.store(0, Release);
            for (word, part) in self.text.iter().zip(text.chunks(8)) {
                word.store(
                    part.iter()
                        .rev()
                        .fold(0, |word, &byte| word << 8 | u64::from(byte)),
                    Release,
                );
            }
            self.edition.fetch_add(1, Release);
            self.length.store(text.len() as u64, Release);
        }
    }
}

impl<'m> SharedKeys<'m> {
    fn over(words: &'m [Word]) -> Option<Self> {
        let [
            lock,
            edition,
            length,
            due_at,
            busy_until,
            next_look,
            fetched_at,
            fetches,
            failures,
            failures_in_a_row,
            text @ ..,
        ] = words
        else {
            return None;
        };
        Some(SharedKeys {
            lock,
            edition,
            length,
            text,
            due_at,
            busy_until,
            next_look,
            fetched_at,
            fetches,
            failures,
            failures_in_a_row,
        })
    }
}

struct KeptKeys(Shared<[Word]>);

impl Contents for KeptKeys {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(SharedKeys::over(self.0.get(cycle)?)?))
    }
}

/// One block: the time of the fetch, and the text.
impl Persistent for SharedKeys<'_> {
    fn content(&self) -> Content {
        Content::Fetched
    }

    fn save(
        &self,
        _: Clock,
        process: Process,
        choose: Choice<'_>,
        output: Output<'_>,
    ) -> io::Result<()> {
        let guard = lock(self.lock, process);
        let (edition, text) = (self.edition.load(Relaxed), self.read());
        drop(guard);
        let fetched_at = self.fetched_at.load(Relaxed);
        if text.is_empty() || !choose(0, edition << 48 ^ fetched_at) {
            return Ok(());
        }
        output(&[&fetched_at.to_le_bytes()[..], &text].concat())
    }

    fn load(&self, block: &[u8], _: u64, wanted: &dyn Fn(u64) -> bool, _: Clock, _: Process) {
        if let Some((fetched_at, text)) = block.split_first_chunk()
            && let fetched_at = u64::from_le_bytes(*fetched_at)
            && fetched_at > self.fetched_at.load(Relaxed)
            && text.len() <= MAX_BYTES
            && wanted(0)
        {
            self.write(text);
            self.fetched_at.store(fetched_at, Relaxed);
        }
    }
}

impl Remote {
    fn memory<'c>(&'c self, cycle: Cycle<'c>) -> Option<SharedKeys<'c>> {
        SharedKeys::over(self.words.get(cycle)?)
    }

    /// So that tokens verify after a restart, also while their provider is down.
    pub fn keep(&self, conf: &mut Conf<'_>, keying: &Keying) -> Result<()> {
        // The URL may hold a credential.
        let id = keying
            .hasher
            .hash(Class::Text, self.provider.url.as_str().as_bytes());
        let name = format!("jwt-{id:016x}");
        let names = (&*name, &*memory::name_for(&name, "keys", keying));
        state::keep(
            conf,
            &Keep::ByDefault,
            keying,
            names,
            KeptKeys(self.words.clone()),
        )
    }

    pub fn make_due(&self, cycle: Cycle<'_>) {
        if let Some(memory) = self.memory(cycle) {
            memory.due_at.store(0, Relaxed);
        }
    }

    pub fn look_for_new_keys(&self, cycle: Cycle<'_>) {
        let now = nginx::clock().steady;
        if let Some(memory) = self.memory(cycle)
            && take_turn(memory.next_look, now, PAUSE)
        {
            memory.due_at.store(0, Relaxed);
            self.start_if_due(&memory);
        }
    }

    /// Whether a fetch is under way, or has brought keys that this worker does not have yet.
    pub fn may_bring_keys(&self, cycle: Cycle<'_>) -> bool {
        let now = nginx::clock().steady;
        self.memory(cycle).is_some_and(|memory| {
            memory.busy_until.load(Acquire) > now
                || memory.due_at.load(Relaxed) <= now
                || memory.edition.load(Relaxed) != self.edition.get()
        })
    }

    /// Leaves a fetch that is under way to another worker.
    pub fn give_up(&self, cycle: Cycle<'_>) {
        if let Some(memory) = self.memory(cycle)
            && self.fetching.take().is_some()
        {
            memory.busy_until.store(0, Relaxed);
        }
    }

    /// Gives the keys if they have changed.
    pub fn tend(&self, cycle: Cycle<'_>) -> Option<Rc<KeySet>> {
        let memory = self.memory(cycle)?;
        let finished = self
            .fetching
            .borrow_mut()
            .take_if(|thread| thread.is_finished());
        match finished {
            Some(thread) => self.finish(
                &memory,
                thread
                    .join()
                    .unwrap_or_else(|_| Err("internal error".to_owned())),
            ),
            None => self.start_if_due(&memory),
        }
        if memory.edition.load(Relaxed) == self.edition.get() {
            return None;
        }
        let guard = lock(memory.lock, nginx::process());
        self.edition.set(memory.edition.load(Relaxed));
        let text = memory.read();
        drop(guard);
        let keys = KeySet::parse(&text, true).ok()?;
        self.key_count.set(keys.count() as u64);
        Some(Rc::new(keys))
    }

    fn start_if_due(&self, memory: &SharedKeys<'_>) {
        let now = nginx::clock().steady;
        let is_due = || memory.due_at.load(Relaxed) <= now;
        if self.fetching.borrow().is_some()
            || !is_due()
            || !take_turn(memory.busy_until, now, LONGEST_FETCH)
        {
            return;
        }
        // Another worker may have just finished.
        if !is_due() {
            return memory.busy_until.store(0, Relaxed);
        }
        let provider = self.provider.clone();
        match wake::without_signals(|| {
            thread::Builder::new()
                .stack_size(8 << 20)
                .spawn(move || provider.fetch())
        }) {
            Ok(thread) => _ = self.fetching.replace(Some(thread)),
            Err(error) => self.finish(memory, Err(format!("no thread: {error}"))),
        }
    }

    fn finish(&self, memory: &SharedKeys<'_>, result: Result<Fetched, String>) {
        let url = shown(&self.provider.url);
        let clock = nginx::clock();
        let edition = memory.edition.load(Relaxed);
        let pause = match result {
            Ok(Fetched {
                text,
                lifetime,
                faults,
            }) => {
                memory.write(&text);
                if memory.failures_in_a_row.swap(0, Relaxed) > 0
                    || memory.edition.load(Relaxed) != edition
                {
                    nginx::log(
                        Level::Notice,
                        format_args!("limit_id: fetched keys from {url}"),
                    );
                    for why in faults.iter().take(5) {
                        nginx::log(
                            Level::Warn,
                            format_args!("limit_id: {url}: a key is passed over: {why}"),
                        )
                    }
                }
                memory.fetches.fetch_add(1, Relaxed);
                memory.fetched_at.store(clock.wall, Relaxed);
                lifetime
            }
            Err(why) => {
                let outcome = if edition == 0 {
                    "no token verifies yet"
                } else {
                    "the last ones stay"
                };
                nginx::log(
                    Level::Error,
                    format_args!("limit_id: cannot fetch keys from {url}, so {outcome}: {why}"),
                );
                memory.failures.fetch_add(1, Relaxed);
                let earlier = memory.failures_in_a_row.fetch_add(1, Relaxed);
                if edition == 0 {
                    (SECOND << earlier.min(4)).min(PAUSE)
                } else {
                    MINUTE
                }
            }
        };
        memory.due_at.store(clock.steady + pause, Relaxed);
        memory.busy_until.store(0, Release);
    }

    pub fn report(&self, cycle: Cycle<'_>) -> Option<KeySetReport> {
        let SharedKeys {
            fetched_at,
            fetches,
            failures,
            failures_in_a_row,
            ..
        } = self.memory(cycle)?;
        Some(KeySetReport {
            url: shown(&self.provider.url),
            keys: self.key_count.get(),
            fetched_at: fetched_at.load(Relaxed),
            is_failing: failures_in_a_row.load(Relaxed) > 0,
            fetches: vec![
                ("fetched", fetches.load(Relaxed)),
                ("failed", failures.load(Relaxed)),
            ],
        })
    }
}
