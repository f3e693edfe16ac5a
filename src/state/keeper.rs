//! Keeping one file and its shared memory in step.

use super::Contents;
use crate::nginx::{self, Cycle, Level, Shared};
use limit_id_limiter::clock::{Clock, MINUTE, SECOND};
use limit_id_limiter::lock::Word;
use limit_id_limiter::state::format::FormatError;
use limit_id_limiter::state::{
    Edition, LoadError, Ownership, Persistent, Saved, SecretRecord, StateFile,
};
use limit_id_policy::report::StateReport;
use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Leaves two seconds for the save itself, of the five that a crash may lose.
const SAVE_INTERVAL: u64 = 3 * SECOND;

/// What all of a master's processes know of the file.
struct Status<'c> {
    /// The last edition that was saved from the contents or loaded into them.
    edition: &'c Word,
    /// 1 while the file may be ahead of `edition`, because one of them is saving.
    is_saving: &'c Word,
    up_to_date_at: &'c Word,
    failures: &'c Word,
    /// [`Saved::summary`], and the edition that it is of.
    summary: &'c [Word; 2],
}

/// What one process knows of the file.
pub struct Kept {
    name: String,
    secret: SecretRecord,
    contents: Box<dyn Contents>,
    status: Shared<[Word]>,
    /// [`Ownership::tenure`], as it was last seen.
    tenure: Cell<Option<usize>>,
    saved: Cell<Option<Saved>>,
    next_save: Cell<u64>,
    /// While saves fail, when to say so again.
    next_complaint: Cell<Option<u64>>,
}

impl Kept {
    pub fn new(
        name: &str,
        secret: SecretRecord,
        contents: Box<dyn Contents>,
        status: Shared<[Word]>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            secret,
            contents,
            status,
            tenure: Cell::new(None),
            saved: Cell::new(None),
            next_save: Cell::new(0),
            next_complaint: Cell::new(None),
        }
    }
}

pub struct Keeper<'c> {
    cycle: Cycle<'c>,
    file: &'c StateFile,
    kept: &'c Kept,
    ownership: &'c RefCell<Ownership>,
    contents: &'c dyn Persistent,
    status: Status<'c>,
}

impl<'c> Keeper<'c> {
    pub fn of(
        cycle: Cycle<'c>,
        file: &'c StateFile,
        kept: &'c Kept,
        ownership: &'c RefCell<Ownership>,
    ) -> Option<Self> {
        let [edition, is_saving, up_to_date_at, failures, summary @ ..] =
            kept.status.get(cycle)?.first_chunk::<6>()?;
        let contents = kept.contents.get(cycle)?;
        let status = Status {
            edition,
            is_saving,
            up_to_date_at,
            failures,
            summary,
        };
        Some(Self {
            cycle,
            file,
            kept,
            ownership,
            contents,
            status,
        })
    }

    /// Unless the contents came over a reload, another master may hold newer ones than the file.
    pub fn ask_for_handover(&self) {
        if self.status.edition.load(Relaxed) == 0 {
            self.attempt(|| {
                Ownership::ask_for_save(self.file);
                Ok(())
            });
        }
    }

    pub fn awaits_handover(&self) -> bool {
        self.cycle
            .as_worker(|| Ok(Ownership::awaits_save(self.file)))
            .unwrap_or(false)
    }

    /// Takes the file from any older configuration, and loads it.
    pub fn seize(&self) {
        self.attempt(|| {
            let seized = self.ownership.borrow_mut().seize(self.file);
            self.kept.tenure.set(self.tenure());
            self.load_if_unknown().and(seized)
        });
    }

    pub fn save_if_missing(&self) {
        if self.file.edition().is_none() && self.kept.tenure.get().is_some() {
            self.attempt(|| self.write());
        }
    }

    pub fn is_due(&self) -> bool {
        nginx::clock().steady >= self.kept.next_save.get()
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
        let Status {
            up_to_date_at,
            failures,
            ..
        } = self.status;
        StateReport {
            name: self.kept.name.clone(),
            saved_at: up_to_date_at.load(Relaxed),
            failures: failures.load(Relaxed),
        }
    }

    fn tenure(&self) -> Option<usize> {
        self.ownership.borrow().tenure(self.file)
    }

    /// False while a newer configuration runs.
    fn own(&self) -> io::Result<bool> {
        if self.tenure().is_none() {
            self.ownership.borrow_mut().take_if_abandoned(self.file)?;
        }
        let tenure = self.tenure();
        if self.kept.tenure.replace(tenure) != tenure && tenure.is_some() {
            self.load_if_unknown()?;
            self.log(
                Level::Notice,
                "took over",
                format_args!("no other nginx writes it"),
            );
        }
        Ok(tenure.is_some())
    }

    fn load_if_unknown(&self) -> io::Result<()> {
        // Loading what came from the contents would bring back a key that has been forgiven since.
        let is_saving = self.status.is_saving.load(SeqCst) == 1;
        let edition = self.file.edition();
        let clock = now();
        if is_saving || edition == Some(Edition(self.status.edition.load(Relaxed))) {
            return Ok(());
        }
        match self
            .file
            .load(self.contents, self.kept.secret, clock, nginx::process())
        {
            Ok(()) => self
                .status
                .edition
                .store(edition.map_or(0, |edition| edition.0), Relaxed),
            Err(LoadError::Missing) => {}
            Err(why @ (LoadError::OtherContent | LoadError::OtherSecret)) => {
                self.log(Level::Warn, "starts afresh without", format_args!("{why}"));
            }
            Err(why @ LoadError::Format(FormatError::Newer(_))) => {
                self.log(Level::Error, "cannot load", format_args!("{why}"));
            }
            Err(why) => {
                let aside = self.file.set_aside(clock)?;
                self.log(
                    Level::Error,
                    "cannot load",
                    format_args!("{why}, and is now \"{}\"", aside.display()),
                );
            }
        }
        Ok(())
    }

    fn write(&self) -> io::Result<()> {
        self.status.is_saving.store(1, SeqCst);
        let written = self.write_and_note();
        self.status.is_saving.store(0, SeqCst);
        written
    }

    fn write_and_note(&self) -> io::Result<()> {
        let clock = now();
        let source = (self.contents, self.kept.secret);
        let [summary, its_edition] = self.status.summary;
        let by_another =
            || Saved::from_summary(Edition(its_edition.load(Relaxed)), summary.load(Relaxed));
        let last = self.kept.saved.take().unwrap_or_else(by_another);
        let Some(saved) = self
            .file
            .save(source, Some(last), clock, nginx::process(), || {
                self.tenure().is_some()
            })?
        else {
            return Ok(());
        };
        self.status.edition.store(saved.edition.0, Relaxed);
        if let Some(digest) = saved.summary() {
            summary.store(digest, Relaxed);
            its_edition.store(saved.edition.0, Relaxed);
        }
        self.kept.saved.set(Some(saved));
        self.status.up_to_date_at.store(clock.wall, Relaxed);
        if self.kept.next_complaint.take().is_some() {
            self.log(Level::Notice, "saved", format_args!("the fault is over"));
        }
        Ok(())
    }

    fn attempt(&self, work: impl FnOnce() -> io::Result<()>) {
        let Err(error) = self.cycle.as_worker(work) else {
            return;
        };
        self.status.failures.fetch_add(1, Relaxed);
        let time = nginx::clock().steady;
        if self
            .kept
            .next_complaint
            .get()
            .is_none_or(|next| time >= next)
        {
            self.kept.next_complaint.set(Some(time + MINUTE));
            self.log(Level::Error, "cannot save", format_args!("{error}"));
        }
    }

    fn log(&self, level: Level, did: &str, why: Arguments<'_>) {
        let name = &self.kept.name;
        let path = self.file.path().display();
        self.cycle.log(
            level,
            format_args!("limit_id: \"{name}\" {did} the state file \"{path}\": {why}"),
        );
    }
}

fn now() -> Clock {
    nginx::refresh_clock();
    nginx::clock()
}
