//! A table in shared memory, and how its contents get over a reload.

use crate::nginx::{self, Conf, Cycle, Feature, Layout, Previous, Shared, Unwatched};
use crate::state::{self, Contents};
use limit_id_limiter::{
    claim::Claim,
    clock::Clock,
    decide::decide,
    lock::{Process, Word},
    rule::{Kind, Rule},
    state::{Counts, Handover, Partner, Persistent, Successor, TableHandover, mix},
    stats::{Cause, Counters, MostRefused, Status},
    table::{OnFull, Table, Taken},
};
use limit_id_policy::config::{Keep, Keying, Result, TableSpec};
use limit_id_policy::report::{Area, Room};
use std::cell::OnceCell;
use std::ops::Deref;
use std::rc::Rc;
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

/// Lists every table, for the upkeep.
pub struct Tables;

impl Feature for Tables {
    type Main = Vec<Shared<TableLayout>>;
    type Location = ();
    type Ctx<'r> = ();
}

pub struct Memory<'m> {
    pub table: Table<'m>,
    /// Requests by [`Status`], besides those that the table has counted.
    counters: Counters<'m>,
    /// Its [`Standing`](limit_id_limiter::state::Standing) with a store.
    pub standing: &'m Word,
    /// Its [`Successor`](limit_id_limiter::state::Successor).
    successor: &'m Word,
    /// When the counters began, in milliseconds since 1970.
    pub since: &'m Word,
    /// The causes that the counters have no room for.
    rare_causes: [&'m Word; 2],
    /// Milliseconds, enforced and in a dry run.
    pub delays: [&'m Word; 2],
    pub most_refused: MostRefused<'m>,
}

pub struct TableLayout;

impl Layout for TableLayout {
    type Over<'m> = Memory<'m>;

    fn shorten<'a, 'm: 'a>(over: &'a Memory<'m>) -> &'a Memory<'a> {
        over
    }
}

#[derive(Clone)]
pub struct SharedTable {
    memory: Shared<TableLayout>,
    /// What a successor has been given, which takes no memory until there is one. Not for slots.
    given: Option<Shared<TableLayout>>,
    holds_marks: bool,
    pair: Rc<OnceCell<Pair>>,
    /// See [`Counts::with_doubts`].
    doubts: Rc<OnceCell<Shared<TableLayout>>>,
}

/// See [`Partner`].
enum Pair {
    Own(SharedTable),
    Seen(SharedTable, Box<RefundInStore>),
}

type RefundInStore = dyn Fn(Cycle<'_>, Taken);

impl Deref for SharedTable {
    type Target = Shared<TableLayout>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.memory
    }
}

impl SharedTable {
    /// For a zone's own table, and that of what it has seen of a store.
    pub fn pair_with(&self, seen: &Self, doubts: &Self, refund_in_store: Box<RefundInStore>) {
        seen.doubts.get_or_init(|| doubts.memory.clone());
        // Two that referred to each other would never be freed.
        let alone = |table: &Self| Self {
            pair: Rc::default(),
            ..table.clone()
        };
        self.pair
            .get_or_init(|| Pair::Seen(alone(seen), refund_in_store));
        seen.pair.get_or_init(|| Pair::Own(alone(self)));
    }

    fn counts<'c>(&'c self, cycle: Cycle<'c>) -> Option<Counts<'c>> {
        let partner = match self.pair.get() {
            None => None,
            Some(Pair::Own(own)) => Some(Partner::Own(own.counts(cycle)?)),
            Some(Pair::Seen(seen, refund)) => Some(Partner::Seen {
                seen: seen.table_handover(cycle)?,
                refund_in_store: Box::new(move |taken| refund(cycle, taken)),
            }),
        };
        let doubts = self.doubts.get().and_then(|it| Some(&it.get(cycle)?.table));
        let counts = self.memory.get(cycle)?.counts().with_doubts(doubts);
        Some(counts.with_marks(self.holds_marks).with_partner(partner))
    }

    fn table_handover<'c>(&'c self, cycle: Cycle<'c>) -> Option<TableHandover<'c>> {
        let given = self.given.as_ref()?.get(cycle)?;
        Some(TableHandover {
            counts: self.counts(cycle)?,
            ..self.memory.get(cycle)?.handover(given)
        })
    }
}

struct KeptTable(SharedTable);

impl Contents for KeptTable {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(self.0.counts(cycle)?))
    }

    fn handover<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Handover + 'c>> {
        Some(Box::new(self.0.table_handover(cycle)?))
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
/// find. With a store, workers take counts out of it. So a reload that adds or removes any of them
/// makes a new table, as a resize does.
fn table_name(name: &str, spec: &TableSpec, keying: &Keying) -> String {
    let plans = if spec.has_plans { "+plans" } else { "" };
    let sliding = if spec.slides { "+sliding" } else { "" };
    let store = if spec.has_store && spec.kind != Kind::Concurrency {
        "+store"
    } else {
        ""
    };
    let kind = spec.kind.name_in(spec.unit);
    name_for(name, &format!("{kind}{plans}{sliding}{store}"), keying)
}

/// Those whose counts this table can go on from, each with its memory's name.
fn predecessors(name: &str, spec: &TableSpec, keying: &Keying) -> [(String, TableSpec); 8] {
    std::array::from_fn(|bits| {
        let spec = TableSpec {
            has_plans: bits & 1 != 0,
            slides: bits & 2 != 0,
            has_store: bits & 4 != 0,
            ..spec.clone()
        };
        (table_name(name, &spec, keying), spec)
    })
}

pub fn given_name(memory_name: &str) -> String {
    format!("{memory_name}:given")
}

/// `area` is with its owner's name. It is `None` only for a table that takes no new keys.
pub fn share(
    conf: &mut Conf<'_>,
    keying: &Keying,
    name: &str,
    spec: &TableSpec,
    area: Option<(&str, Area)>,
) -> Result<SharedTable> {
    if spec.kind != Kind::Rate {
        conf.need_tick();
    }
    let memory_name = table_name(name, spec, keying);
    let terms = spec.clone();
    let table = |memory, given| SharedTable {
        memory,
        given,
        holds_marks: spec.holds_marks,
        pair: Rc::default(),
        doubts: Rc::default(),
    };
    let watch = |conf: &mut Conf<'_>, memory: Unwatched<TableLayout>| {
        let memory = match area {
            Some(area) => memory.watch(conf, area, |it| it.room()),
            None => memory.cannot_fill(),
        };
        conf.main_conf_mut::<Tables>().push(memory.clone());
        memory
    };
    // Slots end with their workers, so no file keeps them. For a resize, see `resize`.
    if spec.kind == Kind::Concurrency {
        let memory =
            conf.share_with_new_master(&memory_name, spec.size, *LAYOUT_OF_SLOTS, move |new| {
                Memory::over(new.words, &terms).inspect(Memory::note_start)
            })?;
        return Ok(table(watch(conf, memory), None));
    }
    let share = |memory_name: &str| {
        let terms = terms.clone();
        conf.share::<TableLayout>(memory_name, spec.size, move |new| {
            Memory::over(new.words, &terms)
        })
    };
    let (own, given) = (share(&memory_name)?, share(&given_name(&memory_name))?);
    let own = table(watch(conf, own), Some(given.cannot_fill()));
    let kept = KeptTable(own.clone());
    let contents_name = name_for(name, spec.kind.name_in(spec.unit), keying);
    state::keep(conf, &spec.state, keying, (name, &contents_name), kept)?;
    let (new, predecessors) = (own.clone(), predecessors(name, spec, keying));
    conf.on_commit(move |cycle, previous| {
        if let Some(new) = new.get(cycle) {
            new.note_start();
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
        let (head, words) = words.split_first_chunk::<8>()?;
        let [
            standing,
            successor,
            since,
            bad_requests,
            errors,
            delay,
            dry_delay,
            _,
        ] = head;
        let (counters, words) = Counters::split_from(words)?;
        let (most_refused, words) = MostRefused::split_from(words)?;
        Some(Self {
            table: terms.table(words)?,
            counters,
            standing,
            successor,
            since,
            rare_causes: [bad_requests, errors],
            delays: [delay, dry_delay],
            most_refused,
        })
    }

    fn note_start(&self) {
        _ = self
            .since
            .compare_exchange(0, nginx::clock().wall, Relaxed, Relaxed);
    }

    fn room(&self) -> Room {
        let fill = self.table.usage();
        let lost = fill.forgotten + self.rejected_for(Cause::NoRoom);
        Room::new(fill.live, fill.capacity, lost)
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

    /// Whether its workers are draining beside those of a resized zone or a new master.
    pub fn has_successor(&self) -> bool {
        self.successor.load(Relaxed) != Successor::None as u64
    }

    pub fn copy_metrics_from(&self, old: &Memory<'_>) {
        self.counters.copy_from(old.counters);
        self.counters
            .add(Status::Passed as usize, old.table.known_passes(), 0);
        self.most_refused.copy_from(old.most_refused);
        self.since.store(old.since.load(Relaxed), Relaxed);
        for (new, old) in [
            (self.rare_causes, old.rare_causes),
            (self.delays, old.delays),
        ] {
            for (new, old) in new.iter().zip(old) {
                new.fetch_add(old.load(Relaxed), Relaxed);
            }
        }
    }

    fn rare(&self, cause: Cause) -> Option<&Word> {
        let index = (cause as usize).checked_sub(Cause::BadRequest as usize)?;
        self.rare_causes.get(index).copied()
    }

    pub fn rejected_for(&self, cause: Cause) -> u64 {
        match self.rare(cause) {
            Some(word) => word.load(Relaxed),
            None => self.counters.total(CAUSES + cause as usize),
        }
    }

    /// For a request that is also counted as rejected.
    pub fn count_cause(&self, cause: Cause) {
        let striped = || {
            self.counters
                .word(CAUSES + cause as usize, nginx::process().id)
        };
        self.rare(cause)
            .unwrap_or_else(striped)
            .fetch_add(1, Relaxed);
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
