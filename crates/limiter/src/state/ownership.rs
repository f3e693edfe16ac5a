//! Which configuration writes a state file, while a reload or a binary upgrade runs several.
//!
//! The owner is the one that holds the lock on `FILE.owner`. A newer one puts a file of its own in
//! that place. Children inherit the lock, and the kernel drops it with the last of them, so an
//! older master takes over again when an upgrade is rolled back. The file has no content and needs
//! no room on the disk; a length other than 0 is a [`Request`] to the owner. A configuration's
//! files are all links to one, so that it holds one descriptor for any number of them.

use super::StateFile;
use super::file::{CHANGES, OWNER, is_at, private};
use rustix::fs::{FlockOperation, flock};
use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

/// What the owner is asked to do at once. The numbers are the file's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Save, for a new master that is about to take the files.
    HandOver = 1,
    /// Take in what draining workers have passed on.
    TakeIn = 2,
}

/// The locks of one configuration, each with one of its paths.
#[derive(Default)]
pub struct Ownership(Vec<(File, PathBuf)>);

impl Ownership {
    /// Takes the file from whoever owns it.
    pub fn seize(&mut self, file: &StateFile) -> io::Result<()> {
        let draft_path = file.sibling(".owner-tmp");
        let path = file.sibling(OWNER);
        // Only a crash leaves one.
        let _ = fs::remove_file(&draft_path);
        // A link fails across file systems, and on some of them.
        if self
            .0
            .iter()
            .any(|(lock, known)| is_at(lock, known) && fs::hard_link(known, &draft_path).is_ok())
        {
            return fs::rename(draft_path, path);
        }
        let draft = private().create_new(true).open(&draft_path)?;
        flock(&draft, FlockOperation::NonBlockingLockExclusive)?;
        fs::rename(draft_path, &path)?;
        self.0.push((draft, path));
        Ok(())
    }

    /// As a new master. An owner that has not answered is left links to the file as it is now, so
    /// that it can tell what it has yet to pass on.
    pub fn seize_first(&mut self, file: &StateFile) -> io::Result<()> {
        let taken = file.taken();
        taken.remove();
        let link = |ending| fs::hard_link(file.sibling(ending), taken.sibling(ending));
        let draft = taken.sibling(".owner-tmp");
        let has_owner =
            Self::awaits_answer(file) && fs::hard_link(file.sibling(OWNER), &draft).is_ok();
        self.seize(file)?;
        if has_owner {
            // Either may be missing.
            let _ = (link(""), link(CHANGES));
            fs::rename(draft, taken.sibling(OWNER))?;
        }
        Ok(())
    }

    /// Takes the file, and all that had the same owner, if no living process owns it.
    pub fn take_if_abandoned(&mut self, file: &StateFile) -> io::Result<()> {
        let lock = private().create(true).open(file.sibling(OWNER))?;
        if try_lock(&lock)? {
            self.0.push((lock, file.sibling(OWNER)));
        }
        Ok(())
    }

    /// `None` unless the file is owned. The number changes when it is lost and taken again.
    pub fn tenure(&self, file: &StateFile) -> Option<usize> {
        self.0
            .iter()
            .position(|(lock, _)| is_at(lock, &file.sibling(OWNER)))
    }

    /// Asks the owner, if there is one.
    pub fn ask(file: &StateFile, request: Request) {
        // With no file there is nobody to ask.
        if let Ok(lock) = private().open(file.sibling(OWNER))
            && request_in(&lock) != Some(Request::HandOver)
        {
            let _ = lock.set_len(request as u64);
        }
    }

    /// Whether a living owner has yet to answer.
    pub fn awaits_answer(file: &StateFile) -> bool {
        let is_awaited =
            |file: File| request_in(&file).is_some() && matches!(try_lock(&file), Ok(false));
        private().open(file.sibling(OWNER)).is_ok_and(is_awaited)
    }

    pub fn is_owned(file: &StateFile) -> bool {
        let lock = private().open(file.sibling(OWNER));
        lock.is_ok_and(|lock| matches!(try_lock(&lock), Ok(false)))
    }

    /// Does what this owner is asked, and then says so.
    pub fn answer(this: &RefCell<Self>, work: impl FnOnce(Request)) {
        let requests = Vec::from_iter(this.borrow().0.iter().map(|(lock, _)| request_in(lock)));
        let Some(request) = requests.iter().flatten().min_by_key(|it| **it as u8) else {
            return;
        };
        work(*request);
        for ((lock, _), earlier) in this.borrow().0.iter().zip(&requests) {
            // If this fails, the one who asked gives up after a while.
            if request_in(lock).is_some_and(|it| Some(it) == *earlier || it == *request) {
                let _ = lock.set_len(0);
            }
        }
    }
}

fn request_in(file: &File) -> Option<Request> {
    match file.metadata().ok()?.len() {
        0 => None,
        2 => Some(Request::TakeIn),
        _ => Some(Request::HandOver),
    }
}

pub(super) fn try_lock(file: &File) -> io::Result<bool> {
    match flock(file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(true),
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
