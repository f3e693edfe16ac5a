//! Which configuration writes a state file, while a reload or a binary upgrade runs several.
//!
//! The owner is the one that holds the lock on `FILE.owner`. A newer one puts a file of its own in
//! that place. Children inherit the lock, and the kernel drops it with the last of them, so an older
//! master takes over again when an upgrade is rolled back. The file has no content and needs no room
//! on the disk; a length other than 0 asks the owner to save at once.

use super::StateFile;
use super::file::{is_at, private};
use rustix::fs::{FlockOperation, flock};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

pub struct Ownership {
    path: PathBuf,
    held: Option<File>,
}

impl Ownership {
    /// Owns nothing yet.
    pub fn of(file: &StateFile) -> Self {
        Self { path: file.sibling(".owner"), held: None }
    }

    /// Takes the file from whoever owns it.
    pub fn seize(&mut self) -> io::Result<()> {
        let draft_path = self.path.with_extension("owner-tmp");
        let draft = private().create(true).truncate(true).open(&draft_path)?;
        flock(&draft, FlockOperation::NonBlockingLockExclusive)?;
        fs::rename(draft_path, &self.path)?;
        self.held = Some(draft);
        Ok(())
    }

    /// Takes the file if no living process owns it, and says whether it did.
    pub fn take_if_abandoned(&mut self) -> io::Result<bool> {
        let file = private().create(true).open(&self.path)?;
        self.held = try_lock(&file)?.then_some(file);
        Ok(self.is_held())
    }

    pub fn is_held(&self) -> bool {
        self.held.as_ref().is_some_and(|file| is_at(file, &self.path))
    }

    /// Asks the owner, if there is one, to save now.
    pub fn ask_for_save(&self) {
        // With no file there is nobody to ask.
        let _ = private().open(&self.path).and_then(|file| file.set_len(1));
    }

    /// Whether a living owner has yet to answer [`Self::ask_for_save`].
    pub fn awaits_save(&self) -> bool {
        private().open(&self.path).is_ok_and(|file| has_request(&file) && matches!(try_lock(&file), Ok(false)))
    }

    pub fn is_asked_for_save(&self) -> bool {
        self.held.as_ref().is_some_and(has_request)
    }

    pub fn answer(&self) {
        // If this fails, the one who asked gives up after a while.
        let _ = self.held.as_ref().map(|file| file.set_len(0));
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
