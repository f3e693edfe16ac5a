//! Keyvals of overrides, bans, usage and confirmed credentials, each in shared memory or in a
//! store.

mod commit;
mod confirmed;
mod copies;
mod lists;
mod report;

use crate::memory::{self, SharedTable};
use crate::nginx::{self, Conf, Cycle, Feature, Layout, Level, ProcessEvent, Shared, Unwatched};
use crate::state::{self, Contents};
use crate::store::Store;
use crate::task;
use limit_id_identity::Class;
use limit_id_limiter::{
    clock::DAY,
    keyval::{Keyval, KeyvalEntry, KeyvalHandover, Topic},
    rule::{Kind, Unit},
    state::{Handover, Persistent},
    table::OnFull,
};
use limit_id_policy::{
    config::{Host, Keep, Key, Keying, Result, TableSpec, Zone},
    report::{Area, Room},
    steer::Overrides,
};
use limit_id_store::{
    Call, CallError, Value,
    keyval::{Keeping, Reply, StoredKeyval, Swap, Swapped},
};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

/// A walk gives way after so many of the keyval's steps, which take well under a millisecond.
const STEPS_A_TURN: usize = 8;
/// About what a store needs for an entry.
const STORED_ENTRY_BYTES: usize = 150;
/// Each retry means that another writer has got through.
const MAX_TRIES: usize = 200;
/// Some 60,000 revocations.
const REVOKED_SIZE: usize = 1 << 20;

pub struct Keyvals;

#[derive(Default)]
pub struct Main {
    /// Whether some location has the API with `write=on`.
    pub is_written: bool,
    /// Whether some zone has a store, through which another node may block a key in any zone.
    pub is_in_fleet: bool,
    zones: Vec<Rc<KeyvalZone>>,
    /// Those of confirmed credentials, by their keys' indexes.
    confirmed: BTreeMap<usize, Rc<KeyvalZone>>,
    copies: copies::Copies,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Overrides,
    Bans,
    Report,
    /// Of a key with `confirm=` and `store=`.
    Confirmed,
}

impl Purpose {
    fn name(self) -> &'static str {
        ["overrides", "ban-list", "report", "confirmed"][self as usize]
    }

    fn area(self) -> Area {
        match self {
            Self::Overrides => Area::OVERRIDES,
            Self::Bans => Area::BAN_LIST,
            Self::Report => Area::REPORT,
            Self::Confirmed => Area::CONFIRMED,
        }
    }
}

/// One keyval, in shared memory or in a store.
pub struct KeyvalZone {
    zone: String,
    purpose: Purpose,
    /// The keyval itself. With a store, see [`copies`] and [`lists`].
    pub local: Shared<KeyvalLayout>,
    stored: Option<(Rc<Store>, StoredKeyval)>,
    /// Confirmed credentials are copied into this instead of `local`.
    confirmed: Option<confirmed::Confirmed>,
    next_sweep: Cell<u32>,
    /// Whether this worker has seen the copy level with the store.
    is_loaded: Cell<bool>,
    /// Whether no earlier configuration of this master had it.
    is_new: bool,
    /// Whether it takes the place of one that it cannot go on from, as under another secret.
    replaces_another: bool,
}

pub struct KeyvalLayout;

impl Layout for KeyvalLayout {
    type Over<'m> = Keyval<'m>;

    fn shorten<'a, 'm: 'a>(over: &'a Keyval<'m>) -> &'a Keyval<'a> {
        over
    }
}

struct KeptKeyval {
    own: Shared<KeyvalLayout>,
    /// What a successor has been given. A copy of a store's keyval has nothing to pass on.
    given: Option<Shared<KeyvalLayout>>,
}

impl Contents for KeptKeyval {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>> {
        Some(Box::new(*self.own.get(cycle)?))
    }

    fn handover<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Handover + 'c>> {
        Some(Box::new(KeyvalHandover {
            keyval: *self.own.get(cycle)?,
            given: *self.given.as_ref()?.get(cycle)?,
        }))
    }
}

/// Why a write has not been made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unwritten {
    NoRoom,
    NoStore,
    /// The store was lost between the write and its reply.
    Unknown,
}

impl From<CallError> for Unwritten {
    fn from(_: CallError) -> Self {
        Self::NoStore
    }
}

impl Feature for Keyvals {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = ();

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let main = cycle.main_conf::<Self>();
        let zones = main.zones.iter();
        let keyvals = zones.filter_map(|zone| Some((zone, *zone.local.get(cycle)?)));
        match event {
            ProcessEvent::MasterStart => {
                for (zone, keyval) in keyvals {
                    if zone.purpose == Purpose::Overrides
                        && keyval.is_incomplete(nginx::clock().wall)
                    {
                        cycle.log(Level::Error, format_args!("{}", too_small(&zone.zone)));
                    }
                    if zone.purpose == Purpose::Bans {
                        lists::set_store(keyval, zone.stored.is_some());
                    }
                }
            }
            ProcessEvent::WorkerStart => {
                for (zone, keyval) in keyvals {
                    keyval.recover(nginx::process());
                    if zone.purpose == Purpose::Bans && !keyval.is_empty() {
                        zone.note_unsent();
                    }
                }
                copies::start(cycle);
            }
            ProcessEvent::WorkerTick => {
                for zone in main.confirmed.values() {
                    zone.send_revocations(cycle);
                }
                for (zone, keyval) in keyvals.filter(|(_, keyval)| !keyval.is_empty()) {
                    let sweep = |start| keyval.sweep(start, nginx::clock().wall, nginx::process());
                    for _ in 0..STEPS_A_TURN {
                        zone.next_sweep.update(sweep);
                    }
                    if zone.purpose == Purpose::Bans && zone.take_unsent() {
                        let zone = Rc::clone(zone);
                        task::spawn(async move {
                            zone.send_unsent().await;
                        });
                    }
                }
            }
            _ => {}
        }
    }
}

/// What only nodes with the same secret share.
pub fn fleet_id(keying: &Keying) -> u64 {
    // This text is hashed into the store's keys, so it must not change.
    keying.hasher.hash(Class::Text, b"books")
}

fn too_small(zone: &str) -> String {
    format!("limit_id: the zone \"{zone}\" is too small for all its overrides; give it more memory")
}

/// `None` where the zone can have no such keyval.
pub fn add_zone(
    conf: &mut Conf<'_>,
    (keying, zone): (&Keying, &Zone),
    purpose: Purpose,
    store: Option<&Rc<Store>>,
) -> Result<Option<Rc<KeyvalZone>>> {
    let title = purpose.name();
    let terms = &zone.memory;
    let name = format!("{}/{title}", zone.name);
    let kind = terms.kind.name_in(terms.unit);
    let memory_name = memory::name_for(&name, kind, keying);
    let file = terms.state.beside(title);
    let may_have_overrides = || {
        let is_saved = state::file_of(conf, &file, &name).is_some_and(|file| file.path().exists());
        conf.main_conf::<Keyvals>().is_written
            || conf.main_conf::<Keyvals>().is_in_fleet
            || is_saved
            || conf.previous_memory(&memory_name).is_some()
    };
    let size = match purpose {
        Purpose::Overrides => may_have_overrides().then_some(terms.size),
        Purpose::Bans => zone.ban.map(|_| terms.size),
        Purpose::Report | Purpose::Confirmed => zone.report_size,
    };
    let Some(size) = size else { return Ok(None) };
    let flavor = 2 * terms.kind as u8 + u8::from(terms.unit == Unit::Usd);
    let is_copied = purpose == Purpose::Overrides;
    let zone_name = zone.name.clone();
    let is_new = conf.previous_memory(&memory_name).is_none();
    let replaces_another = is_new && purpose == Purpose::Report && {
        let running = conf.previous_zones(&format!("limit_id:{name}:"));
        let saved = state::file_of(conf, &file, &name).and_then(|it| it.header().ok());
        !running.is_empty() && running.iter().all(|(it, _)| *it != memory_name)
            || saved.is_some_and(|it| it.secret.fingerprint != keying.secret.fingerprint())
    };
    conf.need_tick();
    let local = conf.share::<KeyvalLayout>(&memory_name, size, move |new| {
        let cycle = new.cycle;
        let keyval = Keyval::new(new.words, flavor)?;
        let old = new.replaced.and_then(|words| Keyval::new(words, flavor));
        if old.is_some_and(|old| !old.is_available(nginx::process())) {
            cycle.log(
                Level::Emergency,
                format_args!("limit_id: zone \"{zone_name}\" cannot be resized while it is locked"),
            );
            return None;
        }
        let fits =
            old.is_none_or(|old| keyval.copy_from(old, nginx::clock().wall, nginx::process()));
        if is_copied && !fits {
            cycle.log(Level::Emergency, format_args!("{}", too_small(&zone_name)));
            return None;
        }
        Some(keyval)
    })?;
    let is_in_store = store.is_some() && !is_copied;
    let local = local.watch(conf, (&zone.name, purpose.area()), move |keyval| {
        let fill = keyval.fill();
        Room {
            may_be_full: is_in_store && keyval.is_incomplete(nginx::clock().wall),
            ..Room::new(fill.used_bytes, fill.capacity_bytes, fill.misses)
        }
    });
    state::declare(conf, &file)?;
    let given = (!is_copied || store.is_none())
        .then(|| {
            conf.share::<KeyvalLayout>(&memory::given_name(&memory_name), size, move |new| {
                Keyval::new(new.words, flavor)
            })
        })
        .transpose()?
        .map(Unwatched::cannot_fill);
    let own = local.clone();
    state::keep(
        conf,
        &file,
        keying,
        (&name, &memory_name),
        KeptKeyval { own, given },
    )?;
    tell_of_successor(conf, memory_name, flavor, local.clone());
    let capacity = (size / STORED_ENTRY_BYTES) as u64;
    let in_store = StoredKeyval::new(
        fleet_id(keying),
        &zone.name,
        &format!("{kind}:{title}"),
        flavor,
        if is_copied {
            Keeping::Copied(30 * DAY)
        } else {
            Keeping::UpTo(capacity)
        },
    );
    let stored = store.map(|store| (Rc::clone(store), in_store));
    let keyval_zone = Rc::new(KeyvalZone {
        zone: zone.name.clone(),
        purpose,
        local,
        stored,
        confirmed: None,
        next_sweep: Cell::new(0),
        is_loaded: Cell::new(false),
        is_new,
        replaces_another,
    });
    conf.main_conf_mut::<Keyvals>()
        .zones
        .push(Rc::clone(&keyval_zone));
    Ok(Some(keyval_zone))
}

/// If `new` replaces a keyval of another size.
fn tell_of_successor(conf: &mut Conf<'_>, name: String, flavor: u8, new: Shared<KeyvalLayout>) {
    conf.on_commit(move |cycle, previous| {
        let find = |name: &str| Keyval::new(previous.memory(name)?, flavor);
        if let (Some(keyval), Some(&new)) = (find(&name), new.get(cycle))
            && !keyval.is(new)
            && let Some(given) = find(&memory::given_name(&name))
        {
            let old = KeyvalHandover { keyval, given };
            old.note_replaced(new, nginx::clock().wall, nginx::process());
            state::expect_updates();
        }
    });
}

pub fn add_confirmed(
    conf: &mut Conf<'_>,
    keying: &Keying,
    key: &Key,
    store: Rc<Store>,
    (table, size): (SharedTable, usize),
) -> Result<()> {
    let purpose = Purpose::Confirmed;
    let name = key.list_name();
    // A resized table starts its copy again, in case the smaller one has forgotten some.
    let memory_name = memory::name_for(&name, &format!("copy-{size}"), keying);
    let is_new = conf.previous_memory(&memory_name).is_none();
    let local = conf
        .share::<KeyvalLayout>(&memory_name, conf.min_zone_size(), |memory| {
            Keyval::new(memory.words, 0)
        })?
        .cannot_fill();
    let state = if key.is_list_kept() {
        Keep::ByDefault
    } else {
        Keep::Off
    };
    let revoked = TableSpec::plain(REVOKED_SIZE, Kind::Quota, OnFull::Evict, state);
    let area = (&*format!("${}", key.name), Area::REVOKED);
    let revoked = memory::share(
        conf,
        keying,
        &format!("{name}/revoked"),
        &revoked,
        Some(area),
    )?;
    let keyval = StoredKeyval::new(
        keying.hasher.hash(Class::Text, b"confirmed"),
        &name,
        purpose.name(),
        0,
        Keeping::Copied(DAY),
    );
    let keyval_zone = Rc::new(KeyvalZone {
        zone: name,
        purpose,
        local,
        stored: Some((store, keyval)),
        confirmed: Some(confirmed::Confirmed::new(table, revoked)),
        next_sweep: Cell::new(0),
        is_loaded: Cell::new(false),
        is_new,
        replaces_another: false,
    });
    let main = conf.main_conf_mut::<Keyvals>();
    main.zones.push(Rc::clone(&keyval_zone));
    main.confirmed.insert(key.index, keyval_zone);
    Ok(())
}

pub fn confirmed<'c>(cycle: Cycle<'c>, key: &Key) -> Option<&'c Rc<KeyvalZone>> {
    cycle.main_conf::<Keyvals>().confirmed.get(&key.index)
}

/// `None` if there are none.
#[inline(always)]
pub fn overrides<'c>(
    cycle: Cycle<'c>,
    keyval_zone: Option<&'c Rc<KeyvalZone>>,
) -> Option<Overrides<'c>> {
    let keyval = keyval_zone?
        .local
        .get(cycle)
        .filter(|keyval| !keyval.is_empty())?;
    Some(Overrides {
        keyval,
        now: nginx::clock().wall,
        process: nginx::process(),
    })
}

async fn run(store: &Store, call: Call) -> Result<Value, CallError> {
    task::reply(|done| store.run(call, done)).await
}

impl KeyvalZone {
    /// The store to read it from.
    fn source(&self) -> Option<&(Rc<Store>, StoredKeyval)> {
        self.stored.as_ref().filter(|_| !self.is_copied())
    }

    fn get_here(&self, id: u64, topic: Topic) -> Option<KeyvalEntry> {
        self.local
            .with(|keyval| keyval.open(nginx::process()).get(id, topic))
            .flatten()
    }

    /// A live entry.
    pub async fn get(&self, id: u64, topic: Topic) -> Result<Option<KeyvalEntry>, CallError> {
        let entry = match self.source() {
            Some(_) => self.read(&[id], topic).await?.0.pop().flatten(),
            None if self.purpose == Purpose::Report => self.whole_row(id),
            None => self.get_here(id, topic),
        };
        Ok(entry.filter(|entry| entry.expiry > nginx::clock().wall))
    }

    /// Entries as they are, expired or not, and the deadline for a swap that follows at once.
    pub async fn read(
        &self,
        ids: &[u64],
        topic: Topic,
    ) -> Result<(Vec<Option<KeyvalEntry>>, u64), CallError> {
        let Some((store, keyval)) = &self.stored else {
            return Ok((
                ids.iter().map(|&id| self.get_here(id, topic)).collect(),
                u64::MAX,
            ));
        };
        let Reply {
            now,
            entries,
            numbers: [],
        } = keyval.read_reply(run(store, keyval.read(ids, topic)).await?)?;
        Ok((entries, now + store.timeout))
    }

    /// Empty if the store got it after the deadline.
    pub async fn swap(&self, swaps: &[Swap], deadline: u64) -> Result<Vec<Swapped>, CallError> {
        let swap_here = |Swap { old, new }: &Swap| {
            let swapped = self
                .local
                .with(|keyval| match keyval.open(nginx::process()) {
                    keyval if keyval.get(new.id, new.topic) != *old => Swapped::Changed,
                    keyval if keyval.put(new, nginx::clock().wall) => {
                        keyval.set_revision([0; 2]);
                        Swapped::Done
                    }
                    _ => Swapped::Full,
                });
            swapped.unwrap_or(Swapped::Full)
        };
        let results = match &self.stored {
            Some((store, keyval)) => {
                StoredKeyval::read_swaps(run(store, keyval.swap(swaps, deadline)).await?)?
            }
            None => swaps.iter().map(swap_here).collect(),
        };
        for (swap, result) in swaps.iter().zip(&results) {
            if *result == Swapped::Full {
                self.note_miss(&swap.new);
            } else if *result == Swapped::Done && self.source().is_some() && !swap.new.is_usage() {
                self.note_sent(&swap.new);
            }
        }
        Ok(results)
    }

    /// A refused override leaves no list incomplete.
    pub fn note_miss(&self, entry: &KeyvalEntry) {
        self.local.with(|keyval| {
            keyval.note_miss(if self.purpose == Purpose::Overrides {
                0
            } else {
                entry.expiry
            })
        });
    }

    /// Replaces an entry by what `change` makes of the live one, whoever else writes meanwhile.
    pub async fn update(
        &self,
        id: u64,
        topic: Topic,
        change: impl Fn(Option<&KeyvalEntry>) -> KeyvalEntry,
    ) -> Result<KeyvalEntry, Unwritten> {
        self.catch_up().await?;
        for _ in 0..MAX_TRIES {
            let (mut found, deadline) = self.read(&[id], topic).await?;
            let now = nginx::clock().wall;
            let old = found.pop().flatten();
            let swap = [Swap {
                new: change(old.as_ref().filter(|entry| entry.expiry > now)),
                old,
            }];
            let new = &swap[0].new;
            let lacks_room = |keyval: &Keyval<'_>| {
                new.expiry > now && !keyval.open(nginx::process()).has_room_for(new)
            };
            if self.is_copied() && self.local.with(lacks_room).unwrap_or(true) {
                self.note_miss(new);
                return Err(Unwritten::NoRoom);
            }
            let result = match self.swap(&swap, deadline).await {
                Err(failure) if failure.may_have_run() => {
                    let (found, _) = self.read(&[id], topic).await.or(Err(Unwritten::Unknown))?;
                    match found.first() {
                        Some(found) if found.as_ref() == Some(new) => Some(Swapped::Done),
                        Some(found) if *found == swap[0].old => None,
                        _ => return Err(Unwritten::Unknown),
                    }
                }
                results => results?.pop(),
            };
            match result.ok_or(Unwritten::NoStore)? {
                Swapped::Full => return Err(Unwritten::NoRoom),
                Swapped::Changed => continue,
                // The next poll does it, if this fails.
                Swapped::Done => _ = self.catch_up().await,
            }
            return Ok(new.clone());
        }
        Err(Unwritten::NoStore)
    }

    /// One turn of a walk that starts and ends at 0: its entries, where to go on, and whether any
    /// has found no room.
    pub async fn scan(&self, cursor: u64) -> Result<(Vec<KeyvalEntry>, u64, bool), CallError> {
        let is_incomplete = self
            .local
            .with(|keyval| keyval.is_incomplete(nginx::clock().wall))
            .unwrap_or(true);
        if let Some((store, keyval)) = self.source() {
            let Reply {
                numbers: [next, missed],
                entries,
                ..
            } = keyval.read_reply(run(store, keyval.scan(cursor)).await?)?;
            return Ok((
                entries.into_iter().flatten().collect(),
                next,
                is_incomplete || missed == 1,
            ));
        }
        let (mut found, next) = self.scan_here(cursor);
        if self.purpose == Purpose::Report {
            found = self.whole_rows(found);
        }
        found.retain(|entry| !lists::is_sent(entry));
        Ok((found, next, is_incomplete))
    }

    fn scan_here(&self, cursor: u64) -> (Vec<KeyvalEntry>, u64) {
        let mut found = Vec::new();
        let mut next = cursor as u32;
        for _ in 0..STEPS_A_TURN {
            next = self
                .local
                .with(|keyval| keyval.scan(next, nginx::process(), &mut found))
                .unwrap_or(0);
            if next == 0 {
                break;
            }
        }
        (found, next.into())
    }
}
