//! Keeping one file and its shared memory in step.

use super::Contents;
use crate::nginx::{self, Cycle, Level, Shared};
use limit_id_limiter::{
    clock::{Clock, MINUTE, SECOND},
    lock::Word,
    state::format::FormatError,
    state::{
        Edition, Handover, LoadError, Ownership, Persistent, Request, Saved, SecretRecord,
        StateFile, Successor,
    },
};
use limit_id_policy::report::StateReport;
use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Leaves two seconds for the save itself, of the five that a crash may lose.
const SAVE_INTERVAL: u64 = 3 * SECOND;

/// What all of a master's processes know of the file.
struct Status<'c> {
    /// The last edition that was saved from the contents or loaded into them. 0 until the master has
    /// looked for one.
    edition: &'c Word,
    /// 1 while the file may be ahead of `edition`, because one of them is saving.
    is_saving: &'c Word,
    up_to_date_at: &'c Word,
    failures: &'c Word,
    /// The number of the latest configuration that has the file.
    configuration: &'c Word,
    /// [`Saved::summary`], and the edition that it is of.
    summary: &'c [Word; 2],
}

/// What one process knows of the file.
pub struct Kept {
    name: String,
    secret: SecretRecord,
    contents: Rc<dyn Contents>,
    status: Shared<[Word]>,
    /// By `state=`. Any other file is not made until there is something to keep.
    is_named: bool,
    /// [`Ownership::tenure`], as it was last seen.
    tenure: Cell<Option<usize>>,
    saved: Cell<Option<Saved>>,
    next_save: Cell<u64>,
    /// While a successor owns the file.
    next_pass: Cell<u64>,
    /// The [`Persistent::revision`] that it was given last.
    passed_on: Cell<Option<u64>>,
    /// While saves fail, when to say so again.
    next_complaint: Cell<Option<u64>>,
}

impl Kept {
    pub fn new(
        name: &str,
        secret: SecretRecord,
        contents: Rc<dyn Contents>,
        status: Shared<[Word]>,
        is_named: bool,
    ) -> Self {
        Self {
            name: name.to_owned(),
            secret,
            contents,
            status,
            is_named,
            tenure: Cell::new(None),
            saved: Cell::new(None),
            next_save: Cell::new(0),
            next_pass: Cell::new(0),
            passed_on: Cell::new(None),
            next_complaint: Cell::new(None),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

pub struct Keeper<'c> {
    cycle: Cycle<'c>,
    file: &'c StateFile,
    kept: &'c Kept,
    ownership: &'c RefCell<Ownership>,
    contents: Box<dyn Persistent + 'c>,
    handover: Option<Box<dyn Handover + 'c>>,
    status: Status<'c>,
}

impl<'c> Keeper<'c> {
    pub fn of(
        cycle: Cycle<'c>,
        file: &'c StateFile,
        kept: &'c Kept,
        ownership: &'c RefCell<Ownership>,
    ) -> Option<Self> {
        let [
            edition,
            is_saving,
            up_to_date_at,
            failures,
            configuration,
            summary @ ..,
        ] = kept.status.get(cycle)?.first_chunk::<7>()?;
        let contents = kept.contents.get(cycle)?;
        let status = Status {
            edition,
            is_saving,
            up_to_date_at,
            failures,
            configuration,
            summary,
        };
        Some(Self {
            cycle,
            file,
            kept,
            ownership,
            contents,
            handover: kept.contents.handover(cycle),
            status,
        })
    }

    /// Unless the contents came over a reload, another master may hold newer ones than the file.
    pub fn ask_for_handover(&self) {
        if self.status.edition.load(Relaxed) == 0 {
            self.attempt(|| {
                Ownership::ask(self.file, Request::HandOver);
                Ok(())
            });
        }
    }

    pub fn awaits_handover(&self) -> bool {
        self.cycle
            .as_worker(|| Ok(Ownership::awaits_answer(self.file)))
            .unwrap_or(false)
    }

    /// Takes the file from any older configuration, and loads it.
    pub fn seize(&self, configuration: u64) {
        self.status.configuration.store(configuration, SeqCst);
        self.attempt(|| {
            let seized = if self.status.edition.load(Relaxed) == 0 {
                self.ownership.borrow_mut().seize_first(self.file)
            } else {
                self.ownership.borrow_mut().seize(self.file)
            };
            self.kept.tenure.set(self.tenure());
            let loaded = self.take_back().and_then(|()| self.load_if_unknown());
            self.status.edition.fetch_max(1, Relaxed);
            loaded.and(seized)
        });
    }

    /// Once every file is loaded, because an update may change more than one table.
    pub fn take_in_at_start(&self) {
        if self.kept.tenure.get().is_some() {
            self.attempt(|| self.take_in());
        }
    }

    pub fn is_in(&self, configuration: u64) -> bool {
        self.status.configuration.load(SeqCst) == configuration
    }

    pub fn save_if_missing(&self) {
        if self.file.edition().is_none() && self.kept.tenure.get().is_some() {
            self.attempt(|| self.write(&*self.contents).map(drop));
        }
    }

    pub fn is_due(&self) -> bool {
        nginx::clock().steady >= self.kept.next_save.get()
    }

    pub fn save(&self) {
        self.as_owner(|| {
            let has_nothing = !self.kept.is_named
                && self.file.edition().is_none()
                && !self.contents.has_items(now(), nginx::process());
            if has_nothing {
                self.status
                    .up_to_date_at
                    .store(nginx::clock().wall, Relaxed);
                return Ok(());
            }
            self.write(&*self.contents).map(drop)
        });
    }

    /// Saves for a new master, and notes what that is given.
    pub fn hand_over(&self) {
        let Some(handover) = &self.handover else {
            return self.save();
        };
        self.as_owner(|| {
            let mut written = Ok(false);
            handover.hand_over(now(), nginx::process(), &mut |copy| {
                written = self.write(copy);
                matches!(written, Ok(true))
            });
            written.map(drop)
        });
    }

    /// Runs `save` once the contents have all that the disk has, unless a successor owns the file.
    fn as_owner(&self, save: impl FnOnce() -> io::Result<()>) {
        let due = self.kept.next_save.replace(now().steady + SAVE_INTERVAL);
        let mut is_owner = true;
        self.attempt(|| {
            self.catch_up()?;
            is_owner = self.successor() != Successor::NewMemory && self.own()?;
            if !is_owner {
                return Ok(());
            }
            self.take_back().and_then(|()| self.take_in()).and(save())
        });
        if !is_owner {
            // Look again soon, in case the upgrade is rolled back.
            self.kept.next_save.set(due);
            if nginx::clock().steady >= self.kept.next_pass.get() {
                self.pass_on();
            }
        }
    }

    fn successor(&self) -> Successor {
        self.handover
            .as_ref()
            .map_or(Successor::None, |it| it.successor())
    }

    /// If a new master has taken the file without an answer, as while this one was draining.
    fn catch_up(&self) -> io::Result<()> {
        if self.ownership.borrow().tenure(&self.file.taken()).is_none() {
            return Ok(());
        }
        self.file.catch_up(
            self.handover.as_deref(),
            self.kept.secret,
            now(),
            nginx::process(),
        )
    }

    /// In a worker that exits after a reload. Nobody else is left to save a zone that the new
    /// configuration lacks.
    pub fn save_if_left_behind(&self) {
        if self.tenure().is_some() && !self.has_successor() {
            self.kept.tenure.set(self.tenure());
            self.save();
        }
    }

    pub fn has_successor(&self) -> bool {
        self.successor() != Successor::None
    }

    pub fn catch_up_and_pass_on(&self) {
        self.attempt(|| self.catch_up());
        self.pass_on();
    }

    /// Gives a successor what has changed here since it took over.
    fn pass_on(&self) {
        let revision = self.contents.revision();
        let has_news = revision.is_none() || revision != self.kept.passed_on.get();
        if let Some(handover) = self.handover.as_deref()
            && self.has_successor()
            && has_news
        {
            self.kept.next_pass.set(now().steady + SAVE_INTERVAL);
            self.attempt(|| {
                self.file
                    .pass_on(handover, self.kept.secret, nginx::clock(), nginx::process())?;
                self.kept.passed_on.set(revision);
                Ok(())
            });
        }
    }

    pub fn has_drained_counts(&self) -> bool {
        self.file.has_drained_counts()
    }

    pub fn awaits_taking_in(&self) -> bool {
        if self.has_drained_counts() {
            Ownership::ask(self.file, Request::TakeIn);
        }
        Ownership::awaits_answer(self.file)
    }

    fn take_in(&self) -> io::Result<()> {
        self.file
            .take_in(&*self.contents, self.kept.secret, now(), nginx::process())
    }

    /// The file is ours again, or the new master never took it.
    fn take_back(&self) -> io::Result<()> {
        let Some(handover) = self
            .handover
            .as_deref()
            .filter(|it| it.successor() == Successor::NewMaster)
        else {
            return Ok(());
        };
        let edition = self.file.edition().map_or(1, |edition| edition.0);
        self.file
            .take_back(handover, self.kept.secret, now(), nginx::process())?;
        self.status.edition.store(edition, Relaxed);
        Ok(())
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
            fault: None,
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
            self.take_back()?;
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
            .load(&*self.contents, self.kept.secret, clock, nginx::process())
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

    /// False if the save was given up, because the file has become another's.
    fn write(&self, contents: &dyn Persistent) -> io::Result<bool> {
        self.status.is_saving.store(1, SeqCst);
        let written = self.write_and_note(contents);
        self.status.is_saving.store(0, SeqCst);
        written
    }

    fn write_and_note(&self, contents: &dyn Persistent) -> io::Result<bool> {
        let clock = now();
        let source = (contents, self.kept.secret);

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
            return Ok(false);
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
        Ok(true)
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
