//! Saving: a state file is only ever replaced whole, and in between its changes are appended beside
//! it.

use super::changes::Digests;
use super::file::{BUFFER, CHANGES, is_at, private};
use super::format::{FormatError, Header, Writer};
use super::ownership::try_lock;
use super::{Edition, Output, Persistent, SecretRecord, StateFile};
use crate::clock::Clock;
use crate::lock::Process;

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// A file of up to so many bytes is written anew for each change.
const SMALL: u64 = 64 * 1024;

/// What a save has left on disk.
pub struct Saved {
    pub edition: Edition,
    digests: Digests,
    revision: Option<u64>,
    /// Of the file itself.
    saved_at: u64,
    /// The bytes that changes may still take, before the file is better written anew.
    room: u64,
    has_changes: bool,
}

impl Saved {
    /// What another process needs to see that there is nothing new. `None` while there is a file of
    /// changes.
    pub fn summary(&self) -> Option<u64> {
        (!self.has_changes).then(|| self.digests.total())
    }

    pub fn from_summary(edition: Edition, summary: u64) -> Self {
        Self {
            edition,
            digests: Digests::of_one_part(summary),
            revision: None,
            saved_at: 0,
            room: 0,
            has_changes: false,
        }
    }
}

impl StateFile {
    /// Brings the disk up to date from the `last` save, unless `is_wanted` no longer holds once
    /// that is ready. A file of a newer version is never replaced.
    pub fn save(
        &self,
        (source, secret): (&dyn Persistent, SecretRecord),
        last: Option<Saved>,
        clock: Clock,
        process: Process,
        is_wanted: impl Fn() -> bool,
    ) -> io::Result<Option<Saved>> {
        let last = last.filter(|last| Some(last.edition) == self.edition());
        let revision = source.revision();
        if last
            .as_ref()
            .is_some_and(|last| revision.is_some() && revision == last.revision)
        {
            return Ok(last);
        }
        let mut digests = last
            .as_ref()
            .map_or(Digests::for_items(0), |last| last.digests.empty_like());
        let mut items = 0;
        let mut note = |id, digest| {
            digests.add(id, digest);
            items += 1;
            false
        };
        source.save(clock, process, &mut note, &mut |_| Ok(()))?;
        match last {
            Some(last) if last.digests == digests => return Ok(Some(Saved { revision, ..last })),
            Some(last @ Saved { room: 1.., .. }) => {
                let update =
                    last.digests
                        .update(&mut digests, source, last.saved_at, clock, process)?;
                if let Some(update) = update.filter(|update| update.len() as u64 <= last.room) {
                    let room = last.room - update.len() as u64;
                    if !is_wanted() {
                        return Ok(None);
                    }
                    let edition = self.append(&update, !last.has_changes)?;
                    return Ok(Some(Saved {
                        edition,
                        digests,
                        revision,
                        room,
                        has_changes: true,
                        ..last
                    }));
                }
            }
            _ => {}
        }
        let header = Header {
            content: source.content(),
            saved_at: clock.wall,
            secret,
        };
        let mut digests = Digests::for_items(items);
        let mut note = |id, digest| {
            digests.add(id, digest);
            true
        };
        let written = self.replace(
            &header,
            |output| source.save(clock, process, &mut note, output),
            is_wanted,
        )?;
        Ok(written.map(|file| Saved {
            edition: Edition::of(&file, None),
            digests,
            revision,
            saved_at: clock.wall,
            room: if file.len() > SMALL { file.len() } else { 0 },
            has_changes: false,
        }))
    }

    fn append(&self, update: &[u8], is_first: bool) -> io::Result<Edition> {
        let mut changes = private()
            .append(true)
            .create_new(is_first)
            .open(self.sibling(CHANGES))?;
        changes.write_all(update)?;
        changes.sync_data()?;
        if is_first {
            self.sync_directory()?;
        }
        Ok(Edition::of(
            &fs::metadata(self.path())?,
            Some(&changes.metadata()?),
        ))
    }

    /// Puts the new file in place once it is whole and on disk.
    fn replace(
        &self,
        header: &Header,
        blocks: impl FnOnce(Output<'_>) -> io::Result<()>,
        is_wanted: impl FnOnce() -> bool,
    ) -> io::Result<Option<Metadata>> {
        if let Err(newer @ FormatError::Newer(_)) = self.header() {
            return Err(io::Error::other(newer));
        }
        let draft_path = self.sibling(".tmp");
        let draft = take_draft(&draft_path, None)?;
        let write = || {
            draft.set_len(0)?;
            let mut writer = Writer::new(BufWriter::with_capacity(BUFFER, &draft), header)?;
            blocks(&mut |block| writer.block(block))?;
            writer.finish()?;
            draft.sync_all()?;
            let metadata = draft.metadata()?;
            if !is_wanted() {
                return Ok(None);
            }
            fs::rename(&draft_path, self.path())?;
            Ok(Some(metadata))
        };
        let saved = write();
        if let Ok(Some(_)) = saved {
            self.sync_directory()?;
            // If they stay, they name a file that is gone.
            let _ = fs::remove_file(self.sibling(CHANGES));
        } else {
            // On a full disk, this gives the space back.
            let _ = fs::remove_file(&draft_path);
        }
        saved
    }

    /// A new name is durable only once its directory is.
    fn sync_directory(&self) -> io::Result<()> {
        File::open(self.directory())?.sync_all()
    }
}

/// Opens the draft and locks it, because a process that is on its way out may still be writing one.
pub(super) fn take_draft(path: &Path, patience: Option<Duration>) -> io::Result<File> {
    let start = Instant::now();
    loop {
        let draft = private().read(true).create(true).open(path)?;
        if !try_lock(&draft)? {
            if patience.is_some_and(|patience| start.elapsed() > patience) {
                return Err(io::Error::other(format!(
                    "another process keeps {} locked",
                    path.display()
                )));
            }
            std::thread::sleep(Duration::from_millis(5));
        } else if is_at(&draft, path) {
            return ensure_own(draft);
        }
    }
}

/// In a directory that others may write, such as /tmp, a file may have been put there to be read.
pub(super) fn ensure_own(file: File) -> io::Result<File> {
    let metadata = file.metadata()?;
    if metadata.uid() == rustix::process::geteuid().as_raw() {
        Ok(file)
    } else {
        Err(io::Error::other("its .tmp file belongs to another user"))
    }
}
