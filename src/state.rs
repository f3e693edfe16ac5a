//! `state=`: the master loads each file, the cache manager saves it every few seconds, and the
//! master saves it once more as it exits. No worker touches the disk.

mod keeper;

use crate::nginx::{self, Conf, Cycle, Feature, Level, ProcessEvent};
use keeper::{Keeper, Kept};
use limit_id_identity::Secret;
use limit_id_limiter::lock::Word;
use limit_id_limiter::state::{Ownership, Persistent, StateFile};
use limit_id_policy::config::params::invalid;
use limit_id_policy::config::{Error, Host, Keying, Place};
use limit_id_policy::report::Report;
use std::cell::RefCell;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long a new master waits for the one before it to save.
const HANDOVER: Duration = Duration::from_secs(3);
const HANDOVER_POLL: Duration = Duration::from_millis(10);

pub struct State;

#[derive(Default)]
pub struct Main {
    files: Vec<DeclaredFile>,
    ownership: RefCell<Ownership>,
}

struct DeclaredFile {
    written: String,
    /// With the links among its directories resolved.
    real_path: PathBuf,
    disk: StateFile,
    place: Place,
    kept: Option<Kept>,
}

/// Shared memory that a file can keep.
pub trait Contents: 'static {
    fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<&'c dyn Persistent>;
}

impl Feature for State {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = ();

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        match event {
            ProcessEvent::MasterStart => load(cycle),
            ProcessEvent::Upkeep => save_what_is_due(cycle),
            ProcessEvent::MasterStop => {
                for keeper in keepers(cycle) {
                    keeper.save();
                }
            }
            _ => {}
        }
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        report.state_files = keepers(cycle).map(|keeper| keeper.report()).collect();
    }
}

/// The value of `state=` on the line that is being read, if it has one.
pub fn declare(conf: &mut Conf<'_>, written: Option<&str>) -> Result<(), Error> {
    let Some(written) = written else {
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
        written: written.to_owned(),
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

/// Has a file that was declared keep `contents`. The names are the zone's, for metrics, and that of
/// its shared memory.
pub fn keep(
    conf: &mut Conf<'_>,
    written: Option<&str>,
    keying: &Keying,
    (name, memory_name): (&str, &str),
    contents: impl Contents,
) -> Result<(), Error> {
    let files = &conf.main_conf::<State>().files;
    let Some(index) = files
        .iter()
        .position(|file| Some(&*file.written) == written)
    else {
        return Ok(());
    };
    // So named, the status starts afresh whenever the contents or the file do.
    let status_name = format!("{memory_name}:{}", files[index].disk.path().display());
    let status = conf.share::<[Word]>(&status_name, conf.min_zone_size(), move |memory| {
        // Not earlier, because `user` may follow the `http` block.
        memory.cycle.main_conf::<State>().files[index]
            .check(memory.cycle)
            .ok()
            .map(|()| memory.words)
    })?;
    let file = &mut conf.main_conf_mut::<State>().files[index];
    let keying = keying.for_state_file();
    file.kept = Some(Kept::new(name, keying, Box::new(contents), status));
    Ok(())
}

impl DeclaredFile {
    fn check(&self, cycle: Cycle<'_>) -> io::Result<()> {
        let checked = make_directory(cycle, self.disk.directory())
            .and_then(|()| cycle.as_worker(|| self.disk.check()));
        if let Err(error) = &checked {
            let path = self.disk.path().display();
            let place = &self.place;
            let message = format!(
                "the workers' user cannot write the state file \"{path}\": {error} in {place}"
            );
            cycle.log(Level::Emergency, format_args!("{message}"));
        }
        checked
    }
}

fn make_directory(cycle: Cycle<'_>, path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => lchown(path, cycle.workers_user(), None),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

/// The random secret of the latest file. Asked when there is neither `limit_id_secret` nor a
/// running configuration.
pub fn saved_secret(conf: &Conf<'_>) -> Option<Secret> {
    let headers = conf
        .main_conf::<State>()
        .files
        .iter()
        .filter_map(|file| file.disk.header().ok());
    let secrets =
        headers.filter_map(|header| Some((header.saved_at, Secret(header.secret.random_secret?))));
    secrets
        .max_by_key(|&(saved_at, _)| saved_at)
        .map(|(_, secret)| secret)
}

fn keepers(cycle: Cycle<'_>) -> impl Iterator<Item = Keeper<'_>> {
    let Main { files, ownership } = cycle.main_conf::<State>();
    files
        .iter()
        .filter_map(move |file| Keeper::of(cycle, &file.disk, file.kept.as_ref()?, ownership))
}

fn save_what_is_due(cycle: Cycle<'_>) {
    let ownership = &cycle.main_conf::<State>().ownership;
    let is_asked = ownership.borrow().is_asked_for_save();
    for keeper in keepers(cycle).filter(|keeper| is_asked || keeper.is_due()) {
        keeper.save();
    }
    if is_asked {
        ownership.borrow().answer();
    }
}

/// In the master, before a configuration's workers start.
fn load(cycle: Cycle<'_>) {
    for keeper in keepers(cycle) {
        keeper.ask_for_handover();
    }
    let start = Instant::now();
    while keepers(cycle).any(|keeper| keeper.awaits_handover()) && start.elapsed() < HANDOVER {
        std::thread::sleep(HANDOVER_POLL);
    }
    for keeper in keepers(cycle) {
        keeper.seize();
    }
    // An upgrade can only find a random secret in a file. The others are made off the master's
    // time.
    if let Some(keeper) = keepers(cycle).next() {
        keeper.save_if_missing();
    }
    nginx::refresh_clock();
}
