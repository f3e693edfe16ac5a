//! `state=`: the master loads each file, the cache manager saves it every few seconds, and the master
//! saves it once more as it exits. No worker touches the disk.

mod keeper;

use crate::config::Main;
use crate::config::params::Param;
use crate::nginx::manager::Cycle;
use crate::nginx::{self, Conf, ConfError, Level, Place};
use keeper::{Keeper, Status};
use limit_id_engine::identity::Secret;
use limit_id_engine::report::StateReport;
use limit_id_engine::state::{Keying, Persistent, StateFile};
use std::cell::{OnceCell, RefCell};
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long a new master waits for the one before it to save.
const HANDOVER: Duration = Duration::from_secs(3);
const HANDOVER_POLL: Duration = Duration::from_millis(10);

/// In `Main`.
#[derive(Default)]
pub struct Files(RefCell<Vec<&'static File>>);

pub struct File {
    disk: StateFile,
    place: Place,
    /// Set once shared memory is ready.
    keeper: OnceCell<Keeper>,
}

/// `state=FILE` on the line that is being read.
pub fn declare(conf: &Conf<'_>, param: Param) -> Result<&'static File, ConfError> {
    let is_name = !param.value.is_empty() && !param.value.contains('$') && !param.value.ends_with('/');
    let path = conf.data_path(param.value).ok().filter(|_| is_name);
    let disk = StateFile::new(path.ok_or_else(|| param.invalid("expected a file's path, without variables"))?);
    if let Some(ending) = StateFile::RESERVED_ENDINGS.iter().find(|&ending| param.value.ends_with(ending)) {
        return Err(param.invalid(format!("names that end in {ending} are used beside each state file")));
    }
    let mut files = conf.main().state.0.borrow_mut();
    if let Some(first) = files.iter().find(|other| real_path(&other.disk) == real_path(&disk)) {
        return Err(param.invalid(format!("that file is already used at {},", first.place)));
    }
    let file = conf.keep(File { disk, place: conf.place(), keeper: OnceCell::new() })?;
    files.push(file);
    Ok(file)
}

fn real_path(file: &StateFile) -> PathBuf {
    let directory = file.directory().canonicalize().unwrap_or_else(|_| file.directory().into());
    directory.join(file.path().file_name().unwrap_or_default())
}

impl File {
    /// Has the file keep `contents`, which lie in the shared memory called `memory_name`. For
    /// [`Main::link`], after that memory was asked for. `name` is the zone's, for metrics.
    pub fn keep(
        &'static self,
        conf: &Conf<'_>,
        name: &str,
        memory_name: &str,
        contents: impl Fn() -> Option<&'static dyn Persistent> + 'static,
    ) -> Result<(), ConfError> {
        let (cycle, name, keying) = (conf.whole(), name.to_owned(), conf.main().keying(conf)?);
        let keying = Keying::of(&keying.secret, keying.is_random);
        // So named, the status starts afresh whenever the contents or the file do.
        let status_name = format!("{memory_name}:{}", self.disk.path().display());
        conf.share(&status_name, Conf::min_shared_size(), move |memory| {
            // Not earlier, because `user` may follow the `http` block.
            self.check(cycle).ok()?;
            let status = Status::over(memory.words)?;
            self.keeper.set(Keeper::new(cycle, name.clone(), self.disk.clone(), keying, contents()?, status)).ok()
        })
    }

    fn check(&self, cycle: Cycle) -> io::Result<()> {
        let checked = make_directory(cycle, self.disk.directory()).and_then(|()| cycle.as_worker(|| self.disk.check()));
        checked.inspect_err(|error| {
            let (path, place) = (self.disk.path().display(), &self.place);
            let message = format!("the workers' user cannot write the state file \"{path}\": {error} in {place}");
            cycle.log(Level::Emergency, format_args!("{message}"));
        })
    }
}

fn make_directory(cycle: Cycle, path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => lchown(path, cycle.workers_user(), None),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

/// The random secret of the latest file. Asked when there is neither `limit_id_secret` nor a running configuration.
pub fn saved_secret(conf: &Conf<'_>) -> Option<Secret> {
    let files = conf.main().state.0.borrow();
    let headers = files.iter().filter_map(|file| file.disk.header().ok());
    let secrets = headers.filter_map(|header| Some((header.saved_at, header.keying.random_secret?)));
    secrets.max_by_key(|&(saved_at, _)| saved_at).map(|(_, secret)| secret)
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    fn keepers(&self) -> Vec<&'static Keeper> {
        self.0.borrow().iter().filter_map(|file| file.keeper.get()).collect()
    }
}

/// In the master, before a configuration's workers start.
pub fn load(main: &Main) {
    let keepers = main.state.keepers();
    keepers.iter().for_each(|keeper| keeper.ask_for_handover());
    let start = Instant::now();
    while keepers.iter().any(|keeper| keeper.awaits_handover()) && start.elapsed() < HANDOVER {
        std::thread::sleep(HANDOVER_POLL);
    }
    keepers.iter().for_each(|keeper| keeper.seize());
    nginx::refresh_clock();
}

pub fn save_if_due(main: &Main) {
    main.state.keepers().iter().for_each(|keeper| keeper.save_if_due());
}

pub fn save(main: &Main) {
    main.state.keepers().iter().for_each(|keeper| keeper.save());
}

pub fn report(main: &Main) -> Vec<StateReport> {
    main.state.keepers().iter().map(|keeper| keeper.report()).collect()
}
