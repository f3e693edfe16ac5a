//! `FILE.drained`: what draining workers have counted, until the file's owner takes it in.
//!
//! It is a series of updates, each laid out as a state file with two blocks of keys: refunds, and
//! then charges. Records come as in their own file. Whoever reads it removes it first, so an
//! update lands at most once.

use super::counters::{decode, encode};
use super::file::{DRAINED, OWNER, TAKEN, is_at, private};
use super::format::{Header, Writer, read_update};
use super::ownership::try_lock;
use super::save::{ensure_own, take_draft};
use super::{Change, Handover, LoadError, Output, Persistent, SecretRecord, StateFile, Successor};
use crate::clock::Clock;
use crate::lock::Process;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom};
use std::time::Duration;

/// For another process that is writing, which may be frozen.
const PATIENCE: Duration = Duration::from_secs(3);

impl StateFile {
    /// The file as a new master found it, if its owner did not answer.
    pub fn taken(&self) -> Self {
        Self::new(self.sibling(TAKEN))
    }

    /// For that owner. Gives it the successor that it did not get to know of.
    pub fn catch_up(
        &self,
        contents: &dyn Persistent,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let lock = take_draft(&path, Some(PATIENCE))?;
        let taken = self.taken();
        if let Some(handover) = contents
            .handover()
            .filter(|it| it.successor() == Successor::None)
            && taken.sibling(OWNER).exists()
        {
            handover.begin_from(clock, process, |given| {
                matches!(
                    taken.load(given, secret, clock, process),
                    Ok(()) | Err(LoadError::Missing)
                )
            });
        }
        taken.remove();
        if lock.metadata()?.len() == 0 {
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Passes on what contents with a successor have gained since. Says whether there was anything.
    pub fn pass_on(
        &self,
        contents: &dyn Persistent,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<bool> {
        let path = self.sibling(DRAINED);
        let mut file = take_draft(&path, Some(PATIENCE))?;
        let length = file.seek(SeekFrom::End(0))?;
        let header = Header {
            content: contents.content(),
            saved_at: clock.wall,
            secret,
        };
        let mut has_written = false;
        let mut append = |blocks: &dyn Fn(Output<'_>) -> io::Result<()>| {
            let mut writer = Writer::new(BufWriter::new(&file), &header)?;
            blocks(&mut |block| writer.block(block))?;
            writer.finish().map(|()| has_written = true)
        };
        let result = match contents.handover() {
            None => append(&|output| contents.save(clock, process, &mut |_, _| true, output)),
            // A rollback has ended the handover while this process waited for the lock.
            Some(handover) if handover.successor() == Successor::None => Ok(()),
            Some(handover) => handover.pass_on(clock, process, |changes| match changes {
                [] => Ok(()),
                _ => append(&|output| write_changes(changes, output)),
            }),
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
        handover: Handover<'_>,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let path = self.sibling(DRAINED);
        let file = take_draft(&path, Some(PATIENCE))?;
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
            if header.content != contents.content()
                || header.secret.fingerprint != secret.fingerprint
            {
                continue;
            }
            let age = clock.wall.saturating_sub(header.saved_at);
            for (index, block) in blocks.iter().enumerate() {
                let Some(counts) = contents.counts() else {
                    contents.load(block, header.saved_at, &|_| true, clock, process);
                    continue;
                };
                let change = if index == 0 {
                    Change::Refund
                } else {
                    Change::Charge
                };
                let changes =
                    decode(block, header.content, age).map(|(id, entry)| change(id, entry));
                counts.apply(&Vec::from_iter(changes), clock, process);
            }
        }
        Ok(())
    }
}

fn write_changes(changes: &[Change], output: Output<'_>) -> io::Result<()> {
    let mut blocks = [Vec::new(), Vec::new()];
    for &change in changes {
        match change {
            Change::Refund(id, entry) => blocks[0].extend(encode(id, entry)),
            Change::Charge(id, entry) => blocks[1].extend(encode(id, entry)),
        }
    }
    blocks
        .iter()
        .try_for_each(|keys| output(keys.as_flattened().as_flattened()))
}
