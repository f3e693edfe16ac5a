//! `FILE.drained`: what draining workers have counted, until the file's owner takes it in.
//!
//! It is a series of updates, each laid out as a state file. Whoever reads it removes it first, so
//! an update lands at most once.

use super::file::{DRAINED, OWNER, TAKEN, is_at, private};
use super::format::{Header, read_update, write_update};
use super::ownership::try_lock;
use super::save::{ensure_own, take_draft};
use super::{Handover, LoadError, Persistent, SecretRecord, StateFile, Successor};
use crate::clock::Clock;
use crate::lock::Process;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

/// For another process that is writing, which may be frozen.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);

impl StateFile {
    /// The file as a new master found it, if its owner did not answer.
    pub fn taken(&self) -> Self {
        Self::new(self.sibling(TAKEN))
    }

    /// For that owner. Gives it the successor that it did not get to know of.
    pub fn catch_up(
        &self,
        handover: Option<&dyn Handover>,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let lock = take_draft(&path, Some(PATIENCE))?;
        let taken = self.taken();
        let mut load = |given: &dyn Persistent| {
            let loaded = taken.load(given, secret, clock, process);
            matches!(loaded, Ok(()) | Err(LoadError::Missing))
        };
        if let Some(handover) = handover
            && handover.successor() == Successor::None
            && taken.sibling(OWNER).exists()
            && handover.note_given(clock, process, &mut load)
        {
            handover.set_successor(Successor::NewMaster);
        }
        taken.remove();
        if lock.metadata()?.len() == 0 {
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Passes on what contents with a successor have gained since.
    pub fn pass_on(
        &self,
        handover: &dyn Handover,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let mut file = take_draft(&path, Some(PATIENCE))?;
        let length = file.seek(SeekFrom::End(0))?;
        let header = Header {
            content: handover.contents().content(),
            saved_at: clock.wall,
            secret,
        };
        let mut has_written = false;
        let result = match handover.successor() {
            // A rollback has ended the handover while this process waited for the lock.
            Successor::None => Ok(()),
            _ => handover.pass_on(clock, process, &mut |update| {
                write_update(&file, &header, update).map(|()| has_written = true)
            }),
        };
        if !has_written && length == 0 {
            fs::remove_file(path)?;
        } else if !has_written {
            // Part of an update would hide those after it.
            file.set_len(length)?;
        }
        result
    }

    pub fn has_drained_counts(&self) -> bool {
        self.sibling(DRAINED).exists()
    }

    /// Adds what was passed on, unless a process is still writing.
    pub fn take_in(
        &self,
        contents: &dyn Persistent,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let file = match private().read(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => ensure_own(file?)?,
        };
        if !try_lock(&file).unwrap_or(false) || !is_at(&file, &path) {
            return Ok(());
        }
        self.consume(&file, contents, secret, clock, process)
    }

    /// For a master whose upgrade was rolled back: takes in all that its successor has left.
    pub fn take_back(
        &self,
        handover: &dyn Handover,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let file = take_draft(&path, Some(PATIENCE))?;
        if handover.successor() != Successor::NewMaster {
            return Ok(());
        }
        // First, because the lock goes with the file, and a worker may then pass on again.
        handover.set_successor(Successor::None);
        let mut consumed = Ok(());
        handover.take_back(clock, process, &mut |theirs| {
            let is_loaded = self.load(theirs, secret, clock, process).is_ok();
            consumed = self.consume(&file, theirs, secret, clock, process);
            is_loaded && consumed.is_ok()
        });
        consumed
    }

    fn consume(
        &self,
        mut file: &File,
        contents: &dyn Persistent,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        fs::remove_file(self.sibling(DRAINED))?;
        let mut updates = &bytes[..];
        while let Some((header, blocks)) = read_update(&mut updates) {
            if header.content == contents.content()
                && header.secret.fingerprint == secret.fingerprint
            {
                contents.take_in(&blocks, header.saved_at, clock, process);
            }
        }
        Ok(())
    }
}
