//! `FILE.drained`: what draining workers have counted, until the file's owner takes it in.
//!
//! It is a series of updates, each laid out as a state file with two blocks of keys: refunds, and
//! then charges. Whoever reads it removes it first, so an update lands at most once.

use super::counters::{decode, encode};
use super::file::{DRAINED, is_at, private};
use super::format::{Header, Reader, Writer};
use super::save::{ensure_own, take_draft};
use super::{Change, Counts, Handover, Persistent, SecretRecord, StateFile, Successor};
use crate::clock::Clock;
use crate::lock::Process;
use rustix::fs::{FlockOperation, flock};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};

impl StateFile {
    /// Passes on what a table with a successor has counted since. Says whether there was anything.
    pub fn pass_on(
        &self,
        handover: Handover<'_>,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<bool> {
        let path = self.sibling(DRAINED);
        let mut file = take_draft(&path)?;
        let length = file.seek(SeekFrom::End(0))?;
        let header = Header {
            content: handover.counts().content(),
            saved_at: clock.wall,
            secret,
        };
        let mut has_written = false;
        let append = |changes: &[Change]| {
            if !changes.is_empty() {
                file.write_all(&update(&header, changes)?)?;
                has_written = true;
            }
            Ok(())
        };
        // A rollback may have ended the handover while this process waited for the lock.
        let result = match handover.successor() {
            Successor::None => Ok(()),
            _ => handover.pass_on(clock, process, append),
        };
        if !has_written && length == 0 {
            fs::remove_file(path)?;
        } else if !has_written {
            // Part of an update would hide those after it.
            file.set_len(length)?;
        }
        result.map(|()| has_written)
    }

    pub fn has_drained_counts(&self) -> bool {
        self.sibling(DRAINED).exists()
    }

    /// Adds what was passed on, unless a process is still writing.
    pub fn take_in(
        &self,
        counts: &Counts<'_>,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let file = match private().read(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => ensure_own(file?)?,
        };
        if flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() || !is_at(&file, &path) {
            return Ok(());
        }
        self.consume(&file, counts, secret, clock, process)
    }

    /// For a master whose upgrade was rolled back: takes in all that its successor has left.
    pub fn take_back(
        &self,
        handover: Handover<'_>,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let file = take_draft(&path)?;
        if handover.successor() != Successor::NewMaster {
            return Ok(());
        }
        let mut consumed = Ok(());
        handover.take_back(clock, process, |theirs| {
            let is_loaded = self.load(theirs, secret, clock, process).is_ok();
            consumed = self.consume(&file, theirs, secret, clock, process);
            is_loaded && consumed.is_ok()
        });
        consumed
    }

    fn consume(
        &self,
        mut file: &File,
        counts: &Counts<'_>,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        fs::remove_file(self.sibling(DRAINED))?;
        let mut updates = &bytes[..];
        while let Some((header, changes)) = read_update(&mut updates, clock) {
            if header.content == counts.content() && header.secret.fingerprint == secret.fingerprint
            {
                counts.apply(&changes, clock, process);
            }
        }
        Ok(())
    }
}

fn update(header: &Header, changes: &[Change]) -> io::Result<Vec<u8>> {
    let mut blocks = [Vec::new(), Vec::new()];
    for &change in changes {
        match change {
            Change::Refund(id, entry) => blocks[0].extend(encode(id, entry)),
            Change::Charge(id, entry) => blocks[1].extend(encode(id, entry)),
        }
    }
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, header)?;
    for keys in blocks {
        writer.block(keys.as_flattened().as_flattened())?;
    }
    writer.finish()?;
    Ok(bytes)
}

/// `None` at the end, and for one that a crash has cut short.
fn read_update(updates: &mut &[u8], clock: Clock) -> Option<(Header, Vec<Change>)> {
    let (header, mut reader) = Reader::new(updates).ok()?;
    let age = clock.wall.saturating_sub(header.saved_at);
    let mut changes = Vec::new();
    let mut change: fn(_, _) -> Change = Change::Refund;
    let read = reader.read_blocks(|block| {
        changes.extend(decode(block, header.content, age).map(|(id, entry)| change(id, entry)));
        change = Change::Charge;
    });
    read.ok().map(|()| (header, changes))
}
