//! A table in shared memory, and how its contents get over a reload.

use crate::nginx::{self, Conf, Cycle, Layout, Previous, Shared};
use crate::state::{self, Contents};
use limit_id_limiter::{
    claim::Claim,
    clock::Clock,
    decide::decide,
    lock::{Process, Word},
    rule::{Kind, Rule},
    state::{Counts, Handover, Persistent, TableHandover, mix},
    stats::{Cause, Counters, MostRefused, Status},
    table::{OnFull, Table},
};
use limit_id_policy::config::{Keep, Keying, Result, TableSpec};
use std::sync::{LazyLock, atomic::Ordering::Relaxed};

const LAYOUT_VERSION: u32 = 1;
/// The counters after those of the statuses.
const CAUSES: usize = Status::ALL.len();

/// A digest of what some slots leave in a table. Two builds share a table of
/// slots only if they agree on it, so a change of the layout needs nobody to think of that.
static LAYOUT_OF_SLOTS: LazyLock<u64> = LazyLock::new(|| {
    let words = Vec::from_iter(std::iter::repeat_with(Word::default).take(40_000));
    let spec = TableSpec::plain(0, Kind::Concurrency, OnFull::Refuse, Keep::Off);
    let (clock, process) = (Clock { steady: 1, wall: 1 }, Process::among_the_living(7));
    if let Some(memory) = Memory::over(&words, &spec) {
        memory.table.join(process);
        for id in [0x0123_4567_89ab_cdef, 0xfedc_ba98_7654_3210] {
            let claim = Claim::new((), &memory.table, &Rule::Concurrency(5), id, 3);
            decide(&mut [claim], clock, process);
        }
        memory.counters.add(CAUSES, 1, process.id);
    }
    mix(words.iter().map(|word| word.load(Relaxed) ^ 1))
});

pub struct Memory<'m> {
    pub table: Table<'m>,
    /// Requests by [`Status`], besides those that the table has counted.
    counters: Counters<'m>,
    /// Its [`Standing`](limit_id_limiter::state::Standing) with a store under the newest configuration.
    /// Workers of an older one share the table.
    pub standing: &'m Word,
    /// Its [`Successor`](limit_id_limiter::state::Successor).
    successor: &'m Word,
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

/// A table of counts, and the one for what a successor has been given. That takes no memory until
/// there is a successor.
struct KeptTable {
    own: SharedTable,
    given: SharedTable,
    holds_marks: bool,
}

impl KeptTable {
    fn counts<'c>(&'c self, cycle: Cycle<'c>) -> Option<Counts<'c>> {
        Some(self.own.get(cycle)?.counts().with_marks(self.holds_marks))
    }
}

impl Contents for KeptTable {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(self.counts(cycle)?))
    }

    fn handover<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Handover + 'c>> {
        Some(Box::new(TableHandover {
            counts: self.counts(cycle)?,
            ..self.own.get(cycle)?.handover(self.given.get(cycle)?)
        }))
    }
}

/// What a reload must find unchanged to keep the contents goes into the memory's name.
pub fn name_for(name: &str, content: &str, keying: &Keying) -> String {
    format!(
        "limit_id:{name}:{content}:v{LAYOUT_VERSION}:{:016x}",
        keying.secret.fingerprint()
    )
}

/// With plans and sliding windows a key has several counters, which a table without them would not
/// find. So a reload that adds or removes either makes a new table, as a resize does.
fn table_name(name: &str, spec: &TableSpec, keying: &Keying) -> String {
    let plans = if spec.has_plans { "+plans" } else { "" };
    let sliding = if spec.slides { "+sliding" } else { "" };
    name_for(
        name,
        &format!("{}{plans}{sliding}", spec.kind.name_in(spec.unit)),
        keying,
    )
}

/// Those whose counts this table can go on from, each with its memory's name.
fn predecessors(name: &str, spec: &TableSpec, keying: &Keying) -> [(String, TableSpec); 4] {
    [(false, false), (false, true), (true, false), (true, true)].map(|(has_plans, slides)| {
        let spec = TableSpec {
            has_plans,
            slides,
            ..spec.clone()
        };
        (table_name(name, &spec, keying), spec)
    })
}

pub fn given_name(memory_name: &str) -> String {
    format!("{memory_name}:given")
}

pub fn share(
    conf: &mut Conf<'_>,
    keying: &Keying,
    name: &str,
    spec: &TableSpec,
) -> Result<SharedTable> {
    if spec.kind != Kind::Rate {
        conf.need_tick();
    }
    let memory_name = table_name(name, spec, keying);
    let terms = spec.clone();
    // Slots end with their workers, so no file keeps them. For a resize, see `resize`.
    if spec.kind == Kind::Concurrency {
        return conf.share_with_new_master(&memory_name, spec.size, *LAYOUT_OF_SLOTS, move |new| {
            Memory::over(new.words, &terms)
        });
    }
    let share = |memory_name: &str| {
        let terms = terms.clone();
        conf.share::<TableLayout>(memory_name, spec.size, move |new| {
            Memory::over(new.words, &terms)
        })
    };
    let own = share(&memory_name)?;
    let kept = KeptTable {
        own: own.clone(),
        given: share(&given_name(&memory_name))?,
        holds_marks: spec.holds_marks,
    };
    let contents_name = name_for(name, spec.kind.name_in(spec.unit), keying);
    state::keep(conf, &spec.state, keying, (name, &contents_name), kept)?;
    let (new, predecessors) = (own.clone(), predecessors(name, spec, keying));
    conf.on_commit(move |cycle, previous| {
        if let Some(new) = new.get(cycle) {
            new.succeed(previous, &predecessors);
        }
    });
    Ok(own)
}

/// On a reload, whether the running configuration has this table.
pub fn is_in_use(conf: &Conf<'_>, keying: &Keying, name: &str, spec: &TableSpec) -> bool {
    let predecessors = predecessors(name, spec, keying);
    predecessors
        .iter()
        .any(|(name, _)| conf.previous_memory(name).is_some())
}

pub fn table_in<'m>(words: &'m [Word], terms: &TableSpec) -> Option<Table<'m>> {
    Some(Memory::over(words, terms)?.table)
}

impl<'m> Memory<'m> {
    fn over(words: &'m [Word], terms: &TableSpec) -> Option<Self> {
        let ([standing, successor, ..], words) = words.split_first_chunk::<8>()?;
        let (counters, words) = Counters::split_from(words)?;
        let (most_refused, words) = MostRefused::split_from(words)?;
        Some(Self {
            table: terms.table(words)?,
            counters,
            standing,
            successor,
            most_refused,
        })
    }

    pub fn counts(&self) -> Counts<'_> {
        Counts::of(&self.table).with_standing(self.standing)
    }

    fn handover<'a>(&'a self, given: &'a Memory<'a>) -> TableHandover<'a> {
        TableHandover {
            counts: self.counts(),
            given: &given.table,
            successor: self.successor,
        }
    }

    /// Copies the table that this one replaces, if there is one.
    fn succeed(&self, previous: Previous<'_>, predecessors: &[(String, TableSpec)]) {
        for (name, spec) in predecessors {
            let find = |name: &str| Memory::over(previous.memory(name)?, spec);
            if let Some(old) = find(name).filter(|old| !std::ptr::eq(old.standing, self.standing))
                && let Some(given) = find(&given_name(name))
            {
                self.counts()
                    .succeed(&old.handover(&given), nginx::clock(), nginx::process());
                self.copy_metrics_from(&old);
                state::expect_updates();
            }
        }
    }

    pub fn copy_metrics_from(&self, old: &Memory<'_>) {
        self.counters.copy_from(old.counters);
        self.counters
            .add(Status::Passed as usize, old.table.known_passes(), 0);
        self.most_refused.copy_from(old.most_refused);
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
