//! Which configuration writes a state file, while a reload or a binary upgrade runs several.
//!
//! The owner is the one that holds the lock on `FILE.owner`. A newer one puts a file of its own in
//! that place. Children inherit the lock, and the kernel drops it with the last of them, so an
//! older master takes over again when an upgrade is rolled back. The file has no content and needs
//! no room on the disk; a length other than 0 asks the owner to save at once. A configuration's
//! files are all links to one, so that it holds one descriptor for any number of them.

use super::StateFile;
use super::file::{is_at, private};
use rustix::fs::{FlockOperation, flock};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

const OWNER: &str = ".owner";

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

    /// Asks the owner, if there is one, to save now.
    pub fn ask_for_save(file: &StateFile) {
        // With no file there is nobody to ask.
        let _ = private()
            .open(file.sibling(OWNER))
            .and_then(|file| file.set_len(1));
    }

    /// Whether a living owner has yet to answer [`Self::ask_for_save`].
    pub fn awaits_save(file: &StateFile) -> bool {
        let is_awaited = |file: File| has_request(&file) && matches!(try_lock(&file), Ok(false));
        private().open(file.sibling(OWNER)).is_ok_and(is_awaited)
    }

    pub fn is_asked_for_save(&self) -> bool {
        self.0.iter().any(|(lock, _)| has_request(lock))
    }

    /// Once every file is saved.
    pub fn answer(&self) {
        // If this fails, the one who asked gives up after a while.
        for (lock, _) in &self.0 {
            let _ = lock.set_len(0);
        }
    }
}

fn has_request(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.len() > 0)
}

fn try_lock(file: &File) -> io::Result<bool> {
    match flock(file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(true),
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
