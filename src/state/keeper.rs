//! Keeping one file and its shared memory in step.

use super::Contents;
use crate::nginx::{self, Cycle, Level, Shared};
use limit_id_engine::clock::{Clock, MINUTE, SECOND};
use limit_id_engine::lock::Word;
use limit_id_engine::report::StateReport;
use limit_id_engine::state::format::FormatError;
use limit_id_engine::state::{Edition, Keying, LoadError, Ownership, Persistent, StateFile};
use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

/// Leaves two seconds for the save itself, of the five that a crash may lose.
const SAVE_INTERVAL: u64 = 3 * SECOND;

/// What all of a master's processes know of the file.
struct Status<'c> {
    /// The last edition that was saved from the contents or loaded into them.
    edition: &'c Word,
    up_to_date_at: &'c Word,
    failures: &'c Word,
}

/// What one process knows of the file.
pub struct Kept {
    name: String,
    keying: Keying,
    contents: Box<dyn Contents>,
    status: Shared<[Word]>,
    ownership: RefCell<Ownership>,
    /// The contents' digest when this process last saved them, and the file that it made.
    saved: Cell<Option<(u64, Edition)>>,
    next_save: Cell<u64>,
    /// While saves fail, when to say so again.
    next_complaint: Cell<Option<u64>>,
}

impl Kept {
    pub fn new(
        name: &str,
        file: &StateFile,
        keying: Keying,
        contents: Box<dyn Contents>,
        status: Shared<[Word]>,
    ) -> Self {
        let (name, ownership) = (name.to_owned(), Ownership::of(file).into());
        let (saved, next_save, next_complaint) = Default::default();
        Self { name, keying, contents, status, ownership, saved, next_save, next_complaint }
    }
}

pub struct Keeper<'c> {
    cycle: Cycle<'c>,
    file: &'c StateFile,
    kept: &'c Kept,
    contents: &'c dyn Persistent,
    status: Status<'c>,
}

impl<'c> Keeper<'c> {
    pub fn of(cycle: Cycle<'c>, file: &'c StateFile, kept: &'c Kept) -> Option<Self> {
        let [edition, up_to_date_at, failures] = kept.status.get(cycle)?.first_chunk()?;
        let (contents, status) = (kept.contents.get(cycle)?, Status { edition, up_to_date_at, failures });
        Some(Self { cycle, file, kept, contents, status })
    }

    /// Unless the contents came over a reload, another master may hold newer ones than the file.
    pub fn ask_for_handover(&self) {
        if self.status.edition.load(Relaxed) == 0 {
            self.attempt(|| {
                self.kept.ownership.borrow().ask_for_save();
                Ok(())
            });
        }
    }

    pub fn awaits_handover(&self) -> bool {
        self.cycle.as_worker(|| Ok(self.kept.ownership.borrow().awaits_save())).unwrap_or(false)
    }

    /// Takes the file from any older configuration, and loads it.
    pub fn seize(&self) {
        self.attempt(|| {
            let seized = self.kept.ownership.borrow_mut().seize();
            self.load_if_unknown()?;
            seized?;
            // An upgrade can only find a random secret in a file.
            if self.file.edition().is_none() { self.write() } else { Ok(()) }
        });
    }

    pub fn save_if_due(&self) {
        let is_asked = self.kept.ownership.borrow().is_asked_for_save();
        if is_asked || nginx::clock().steady >= self.kept.next_save.get() {
            self.save();
        }
        if is_asked {
            self.kept.ownership.borrow().answer();
        }
    }

    pub fn save(&self) {
        let due = self.kept.next_save.replace(now().steady + SAVE_INTERVAL);
        self.attempt(|| {
            if self.own()? {
                return self.write();
            }
            // Look again soon, in case the upgrade is rolled back.
            self.kept.next_save.set(due);
            Ok(())
        });
    }

    pub fn report(&self) -> StateReport {
        let Status { up_to_date_at, failures, .. } = self.status;
        StateReport {
            name: self.kept.name.clone(),
            saved_at: up_to_date_at.load(Relaxed),
            failures: failures.load(Relaxed),
        }
    }

    /// False while a newer configuration runs.
    fn own(&self) -> io::Result<bool> {
        if self.kept.ownership.borrow().is_held() {
            return Ok(true);
        }
        let is_taken = self.kept.ownership.borrow_mut().take_if_abandoned()?;
        if is_taken {
            self.load_if_unknown()?;
            self.log(Level::Notice, "took over", format_args!("no other nginx writes it"));
        }
        Ok(is_taken)
    }

    fn load_if_unknown(&self) -> io::Result<()> {
        let (edition, clock) = (self.file.edition(), now());
        if edition == Some(Edition(self.status.edition.load(Relaxed))) {
            return Ok(());
        }
        match self.file.load(self.contents, self.kept.keying, clock, nginx::process()) {
            Ok(()) => self.status.edition.store(edition.map_or(0, |edition| edition.0), Relaxed),
            Err(LoadError::Missing) => {}
            Err(why @ (LoadError::OtherContent | LoadError::OtherSecret)) => {
                self.log(Level::Warn, "starts afresh without", format_args!("{why}"));
            }
            Err(why @ LoadError::Format(FormatError::Newer(_))) => {
                self.log(Level::Error, "cannot load", format_args!("{why}"));
            }
            Err(why) => {
                let aside = self.file.set_aside(clock)?;
                self.log(Level::Error, "cannot load", format_args!("{why}, and is now \"{}\"", aside.display()));
            }
        }
        Ok(())
    }

    fn write(&self) -> io::Result<()> {
        let (clock, process) = (now(), nginx::process());
        let digest = self.contents.digest(clock, process);
        if self.file.edition().is_none_or(|edition| self.kept.saved.get() != Some((digest, edition))) {
            let is_wanted = || self.kept.ownership.borrow().is_held();
            let Some(edition) = self.file.save(self.contents, self.kept.keying, clock, process, is_wanted)? else {
                return Ok(());
            };
            self.status.edition.store(edition.0, Relaxed);
            self.kept.saved.set(Some((digest, edition)));
        }
        self.status.up_to_date_at.store(clock.wall, Relaxed);
        if self.kept.next_complaint.take().is_some() {
            self.log(Level::Notice, "saved", format_args!("the fault is over"));
        }
        Ok(())
    }

    fn attempt(&self, work: impl FnOnce() -> io::Result<()>) {
        let Err(error) = self.cycle.as_worker(work) else { return };
        self.status.failures.fetch_add(1, Relaxed);
        let time = nginx::clock().steady;
        if self.kept.next_complaint.get().is_none_or(|next| time >= next) {
            self.kept.next_complaint.set(Some(time + MINUTE));
            self.log(Level::Error, "cannot save", format_args!("{error}"));
        }
    }

    fn log(&self, level: Level, did: &str, why: Arguments<'_>) {
        let (name, path) = (&self.kept.name, self.file.path().display());
        self.cycle.log(level, format_args!("limit_id: \"{name}\" {did} the state file \"{path}\": {why}"));
    }
}

fn now() -> Clock {
    nginx::refresh_clock();
    nginx::clock()
}
