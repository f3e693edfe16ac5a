//! State files: the master loads each, the cache manager saves it every few seconds, and the master
//! saves it once more as it exits. A worker touches the disk only to pass on what it counts
//! while it drains.

mod directory;
mod keeper;
mod relay;

pub use relay::expect_updates;

use crate::nginx::{self, Conf, Context, Cycle, Directive, Feature, Level, ProcessEvent, Shared};
use directory::{Setting, StatePath, make_directory};
use keeper::{Keeper, Kept};
use limit_id_identity::Secret;
use limit_id_limiter::{
    clock::SECOND,
    lock::{Word, take_turn},
    state::{Handover, Ownership, Persistent, Request, StateFile, Successor},
};
use limit_id_policy::{
    config::params::invalid,
    config::{Host, Keep, Keying, Place, Result},
    report::{Report, StateReport},
};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a new master waits for the one before it to save.
const HANDOVER: Duration = Duration::from_secs(3);
/// How long an exiting worker waits for its counts to be taken in. They are not lost after that.
const TAKING_IN: Duration = Duration::from_secs(1);
/// While workers drain.
const PASS_INTERVAL: u64 = 2 * SECOND;
/// It means reading the whole zone, which may take only one in so many parts of a worker's time.
const PASS_SHARE: u64 = 50;
const HANDOVER_POLL: Duration = Duration::from_millis(10);

const RELOADS: &str = "limit_id:reloads:v1";
/// In a warning.
const MAX_NAMES: usize = 10;

pub struct State;

#[derive(Default)]
pub struct Main {
    setting: Setting,
    path: Option<StatePath>,
    files: Vec<DeclaredFile>,
    /// With a file or without.
    memories: Vec<Memory>,
    ownership: RefCell<Ownership>,
    /// When the next file that has lost its zone can go, in milliseconds since 1970.
    next_orphan: Cell<u64>,
    /// Its first word counts the reloads. The others say, by that number, when draining workers next
    /// pass on. Only with some memory.
    reloads: Option<Shared<[Word]>>,
    reloads_at_start: Cell<u64>,
}

struct DeclaredFile {
    /// `None` under `limit_id_state_path`.
    written: Option<String>,
    /// With the links among its directories resolved.
    real_path: PathBuf,
    disk: StateFile,
    place: Place,
    kept: Option<Kept>,
}

struct Memory {
    tag: u64,
    contents: Rc<dyn Contents>,
    /// An index among the files.
    file: Option<usize>,
    /// The [`Persistent::revision`] that the relay was given last.
    relayed: Cell<Option<u64>>,
}

/// Shared memory that a file can keep.
pub trait Contents: 'static {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<Box<dyn Persistent + 'c>>;

    /// `None` if a successor needs nothing from draining workers.
    fn handover<'c>(&'c self, _: Cycle<'c>) -> Option<Box<dyn Handover + 'c>> {
        None
    }
}

impl Feature for State {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = ();

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive::<Self>(
        c"limit_id_state_path",
        Context::Http,
        |conf, main, (), words| main.setting.read(conf, words),
    )];

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        main.path = main.setting.link(conf);
        conf.on_commit(|_, previous| {
            if let Some([reloads, ..]) = previous.memory(RELOADS) {
                reloads.fetch_add(1, Relaxed);
            }
        });
        Ok(())
    }

    fn postconfigure(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        if !main.memories.is_empty() {
            let size = conf.min_zone_size();
            main.reloads = Some(conf.share_words(RELOADS, size)?);
        }
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let main = cycle.main_conf::<Self>();
        match event {
            ProcessEvent::MasterStart => {
                main.reloads_at_start.set(main.reloads(cycle));
                if !main.memories.is_empty() {
                    relay::open();
                }
                load(cycle);
                remove_orphans(cycle);
            }
            ProcessEvent::WorkerStart if relay::expects_updates() => cycle.start_ticking(),
            ProcessEvent::WorkerTick if cycle.is_draining() => main.pass_on_if_due(cycle),
            ProcessEvent::WorkerTick => main.take_in_relayed(cycle),
            ProcessEvent::Upkeep => {
                main.take_in_relayed(cycle);
                save_what_is_due(cycle);
                remove_orphans(cycle);
            }
            ProcessEvent::WorkerStop => main.leave(cycle),
            ProcessEvent::MasterStop => {
                main.take_in_relayed(cycle);
                for keeper in keepers(cycle) {
                    keeper.save();
                }
            }
            _ => {}
        }
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        let main = cycle.main_conf::<Self>();
        let of_file = |file: &DeclaredFile| {
            let report = main.keeper(cycle, file)?.report();
            let fault = main.fault_of(file).map(|fault| fault.text.clone());
            Some(StateReport { fault, ..report })
        };
        report.state_files = main.files.iter().filter_map(of_file).collect();
    }
}

impl Main {
    fn reloads(&self, cycle: Cycle<'_>) -> u64 {
        let words = self.reloads.as_ref().and_then(|it| it.get(cycle));
        words
            .and_then(|it| it.first())
            .map_or(0, |it| it.load(Relaxed))
    }

    fn is_reloaded(&self, cycle: Cycle<'_>) -> bool {
        self.reloads(cycle) != self.reloads_at_start.get()
    }

    /// So that a crash loses little, and a worker that drains for hours keeps nothing back. One of a
    /// configuration's workers does it for all.
    fn pass_on_if_due(&self, cycle: Cycle<'_>) {
        let Some([_, turns @ ..]) = self.reloads.as_ref().and_then(|it| it.get(cycle)) else {
            return;
        };
        let due = &turns[self.reloads_at_start.get() as usize % turns.len()];
        let start = nginx::clock().steady;
        if take_turn(due, start, PASS_INTERVAL) {
            for memory in &self.memories {
                self.pass_on(cycle, memory);
            }
            nginx::refresh_clock();
            let length = nginx::clock().steady - start;
            due.fetch_max(start + length * PASS_SHARE, Relaxed);
        }
    }

    /// A file reaches a successor under any master, but only if the newest configuration still has it.
    fn pass_on(&self, cycle: Cycle<'_>, memory: &Memory) {
        let file = memory.file.map(|index| &self.files[index]);
        let file = file.filter(|file| self.is_usable(file));
        let keeper = file.and_then(|file| self.keeper(cycle, file));
        let is_current = keeper
            .as_ref()
            .is_some_and(|it| it.is_in(self.reloads(cycle)));
        let handover = memory.contents.handover(cycle);
        let Some(handover) =
            handover.filter(|it| !is_current && it.successor() == Successor::NewMemory)
        else {
            return keeper.iter().for_each(Keeper::catch_up_and_pass_on);
        };
        let revision = handover.contents().revision();
        if revision.is_none() || revision != memory.relayed.get() {
            nginx::refresh_clock();
            relay::attempt(cycle, |relay| {
                relay.pass_on(&*handover, memory.tag, nginx::clock(), nginx::process())?;
                memory.relayed.set(revision);
                Ok(())
            });
        }
    }

    /// In a worker that exits.
    fn leave(&self, cycle: Cycle<'_>) {
        let is_reloaded = self.is_reloaded(cycle);
        if is_reloaded {
            keepers(cycle).for_each(|keeper| keeper.save_if_left_behind());
        }
        for memory in &self.memories {
            self.pass_on(cycle, memory);
        }
        let drained = Vec::from_iter(keepers(cycle).filter(Keeper::has_successor));
        wait_while(TAKING_IN, || {
            drained.iter().any(Keeper::awaits_taking_in) || is_reloaded && relay::has_updates()
        });
    }

    fn take_in_relayed(&self, cycle: Cycle<'_>) {
        if !relay::expects_updates() || self.is_reloaded(cycle) || !relay::has_updates() {
            return;
        }
        let contents = |tag| {
            let memory = self.memories.iter().find(|it| it.tag == tag)?;
            memory.contents.get(cycle)
        };
        relay::attempt(cycle, |relay| {
            relay.take_in(contents, nginx::clock(), nginx::process())
        });
    }

    fn fault_of(&self, file: &DeclaredFile) -> Option<&directory::Fault> {
        self.path
            .as_ref()
            .filter(|_| file.written.is_none())?
            .fault()
    }

    fn is_usable(&self, file: &DeclaredFile) -> bool {
        self.fault_of(file).is_none_or(|fault| fault.is_usable)
    }

    fn keeper<'c>(&'c self, cycle: Cycle<'c>, file: &'c DeclaredFile) -> Option<Keeper<'c>> {
        Keeper::of(cycle, &file.disk, file.kept.as_ref()?, &self.ownership)
    }

    /// Whether nginx may start.
    fn check(&self, cycle: Cycle<'_>, file: &DeclaredFile) -> bool {
        let Some(path) = self.path.as_ref().filter(|_| file.written.is_none()) else {
            return file.check(cycle).is_ok();
        };
        if path.is_named && file.check(cycle).is_err() {
            return false;
        }
        path.prepare(cycle, || {
            let by_default = self.files.iter().filter(|it| it.written.is_none());
            let names = Vec::from_iter(by_default.filter_map(|it| Some(it.kept.as_ref()?.name())));
            match names.split_at_checked(MAX_NAMES) {
                Some((first, rest @ [_, ..])) => {
                    format!("{} and {} more", first.join(", "), rest.len())
                }
                _ => names.join(", "),
            }
        });
        true
    }
}

/// The value of `state=` on the line that is being read, if it has one.
pub fn declare(conf: &mut Conf<'_>, state: &Keep) -> Result<()> {
    let Keep::File(written) = state else {
        return Ok(());
    };
    let invalid = |why: &str| invalid(&format!("state={written}"), why);
    let is_name = !written.is_empty() && !written.contains('$') && !written.ends_with('/');
    let path = conf.data_path(written).ok().filter(|_| is_name);
    let disk =
        StateFile::new(path.ok_or_else(|| invalid("expected a file's path, without variables"))?);
    if let Some(ending) = StateFile::RESERVED_ENDINGS
        .iter()
        .find(|&ending| written.ends_with(ending))
    {
        return Err(invalid(&format!(
            "names that end in {ending} are used beside each state file"
        )));
    }
    let real_path = real_path(&disk);
    let is_same = |other: &&DeclaredFile| other.real_path.as_os_str() == real_path;
    if let Some(first) = conf.main_conf::<State>().files.iter().find(is_same) {
        return Err(invalid(&format!(
            "that file is already used at {},",
            first.place
        )));
    }
    let file = DeclaredFile {
        written: Some(written.clone()),
        real_path,
        disk,
        place: conf.place(),
        kept: None,
    };
    conf.main_conf_mut::<State>().files.push(file);
    conf.need_upkeep();
    Ok(())
}

fn real_path(file: &StateFile) -> PathBuf {
    let directory = file
        .directory()
        .canonicalize()
        .unwrap_or_else(|_| file.directory().into());
    directory.join(file.path().file_name().unwrap_or_default())
}

/// Where the zone or table of this name would be kept.
pub fn file_of(conf: &Conf<'_>, state: &Keep, name: &str) -> Option<StateFile> {
    match state {
        Keep::Off | Keep::Brief => None,
        Keep::ByDefault => Some(conf.main_conf::<State>().path.as_ref()?.files.file(name)),
        Keep::File(written) => conf.data_path(written).ok().map(StateFile::new),
    }
}

/// Has `contents` passed on to a successor, and kept in a file if `state` gives one. A file that
/// `state=` names must have been declared. The names are the zone's, for metrics, and that of its
/// shared memory.
pub fn keep(
    conf: &mut Conf<'_>,
    state: &Keep,
    keying: &Keying,
    (name, memory_name): (&str, &str),
    contents: impl Contents,
) -> Result<()> {
    let contents: Rc<dyn Contents> = Rc::new(contents);
    let memory = |file| Memory {
        tag: relay::tag(memory_name),
        contents: Rc::clone(&contents),
        file,
        relayed: Cell::new(None),
    };
    let Some(disk) = file_of(conf, state, name) else {
        conf.main_conf_mut::<State>().memories.push(memory(None));
        return Ok(());
    };
    // So named, the status starts afresh whenever the contents or the file do.
    let status_name = format!("{memory_name}:{}", disk.path().display());
    let place = conf.place();
    let files = &mut conf.main_conf_mut::<State>().files;
    let index = if let Keep::File(written) = state {
        let is_same = |file: &DeclaredFile| file.written.as_ref() == Some(written);
        files
            .iter()
            .position(is_same)
            .ok_or("limit_id: a state file was not declared")?
    } else {
        let real_path = disk.path().to_owned();
        files.push(DeclaredFile {
            written: None,
            real_path,
            disk,
            place,
            kept: None,
        });
        files.len() - 1
    };
    conf.need_upkeep();
    let status = conf
        .share::<[Word]>(&status_name, conf.min_zone_size(), move |memory| {
            // Not earlier, because `user` may follow the `http` block.
            let main = memory.cycle.main_conf::<State>();
            main.check(memory.cycle, &main.files[index])
                .then_some(memory.words)
        })?
        .cannot_fill();
    let is_named = matches!(state, Keep::File(_));
    let kept = Kept::new(
        name,
        keying.for_state_file(),
        Rc::clone(&contents),
        status,
        is_named,
    );
    let main = conf.main_conf_mut::<State>();
    main.files[index].kept = Some(kept);
    main.memories.push(memory(Some(index)));
    Ok(())
}

/// Whether this configuration has come by a reload, after one with any zone.
pub fn has_come_by_reload(cycle: Cycle<'_>) -> bool {
    cycle.main_conf::<State>().reloads_at_start.get() > 0
}

/// Whether the zone or table of this name outlives a restart.
pub fn is_kept(cycle: Cycle<'_>, name: &str) -> bool {
    let main = cycle.main_conf::<State>();
    let has_name = |file: &DeclaredFile| file.kept.as_ref().is_some_and(|it| it.name() == name);
    main.files
        .iter()
        .any(|file| has_name(file) && main.is_usable(file))
}

impl DeclaredFile {
    fn check(&self, cycle: Cycle<'_>) -> io::Result<()> {
        let checked = make_directory(cycle, self.disk.directory())
            .and_then(|()| cycle.as_worker(|| self.disk.check()));
        if let Err(error) = &checked {
            let path = self.disk.path().display();
            let place = &self.place;
            cycle.log(
                Level::Emergency,
                format_args!(
                    "the workers' user cannot write the state file \"{path}\": {error} in {place}"
                ),
            );
        }
        checked
    }
}

/// The random secret of the latest file. Asked when there is neither `limit_id_secret` nor a
/// running configuration.
pub fn saved_secret(conf: &Conf<'_>) -> Option<Secret> {
    let main = conf.main_conf::<State>();
    let by_default = main.path.iter().flat_map(|path| path.trusted_files(conf));
    let files = main
        .files
        .iter()
        .map(|it| it.disk.clone())
        .chain(by_default);
    let headers = files.filter_map(|file| file.header().ok());
    let secrets =
        headers.filter_map(|header| Some((header.saved_at, Secret(header.secret.random_secret?))));
    secrets
        .max_by_key(|&(saved_at, _)| saved_at)
        .map(|(_, secret)| secret)
}

fn keepers(cycle: Cycle<'_>) -> impl Iterator<Item = Keeper<'_>> {
    let main = cycle.main_conf::<State>();
    let usable = main.files.iter().filter(|file| main.is_usable(file));
    usable.filter_map(move |file| main.keeper(cycle, file))
}

fn save_what_is_due(cycle: Cycle<'_>) {
    Ownership::answer(&cycle.main_conf::<State>().ownership, |request| {
        for keeper in keepers(cycle) {
            match request {
                Request::HandOver => keeper.hand_over(),
                Request::TakeIn if keeper.has_drained_counts() => keeper.save(),
                Request::TakeIn => {}
            }
        }
    });
    for keeper in keepers(cycle).filter(Keeper::is_due) {
        keeper.save();
    }
}

/// In the master, before a configuration's workers start.
fn load(cycle: Cycle<'_>) {
    for keeper in keepers(cycle) {
        keeper.ask_for_handover();
    }
    wait_while(HANDOVER, || {
        keepers(cycle).any(|keeper| keeper.awaits_handover())
    });
    for keeper in keepers(cycle) {
        keeper.seize(cycle.main_conf::<State>().reloads(cycle));
    }
    for keeper in keepers(cycle) {
        keeper.take_in_at_start();
    }
    // An upgrade can only find a random secret in a file. The others are made off the master's
    // time.
    if let Some(keeper) = keepers(cycle).next() {
        keeper.save_if_missing();
    }
    nginx::refresh_clock();
}

fn wait_while(longest: Duration, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while condition() && start.elapsed() < longest {
        std::thread::sleep(HANDOVER_POLL);
    }
}

/// The file of a zone that has left the configuration stays while it holds anything, in case the
/// zone comes back.
fn remove_orphans(cycle: Cycle<'_>) {
    let main = cycle.main_conf::<State>();
    let clock = nginx::clock();
    if clock.wall < main.next_orphan.get() {
        return;
    }
    main.next_orphan.set(u64::MAX);
    let Some(path) = main.path.as_ref().filter(|path| path.is_trusted(cycle)) else {
        return;
    };
    let in_use = HashSet::<_>::from_iter(main.files.iter().map(|file| file.disk.path()));
    // A failure only leaves a file behind.
    let _ = cycle.as_worker(|| {
        let is_orphan =
            |file: &&StateFile| !in_use.contains(file.path()) && path.files.has_kept(file);
        for file in path.files.files().iter().filter(is_orphan) {
            // The last configuration's workers may still save it.
            let expiry = if Ownership::is_owned(file) {
                clock.wall + 3 * SECOND
            } else {
                file.expiry(clock, nginx::process())
            };
            match expiry {
                expiry if expiry <= clock.wall => file.remove(),
                expiry => main.next_orphan.update(|next| next.min(expiry)),
            }
        }
        Ok(())
    });
}
