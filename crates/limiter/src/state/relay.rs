//! What draining workers pass on where they and their successor have no state file in common.
//!
//! It is a file in memory that all of a master's processes inherit, and that takes no room while it
//! is empty. Its first 8 bytes give the length of the updates that follow, so a death leaves only
//! whole ones. They are as in `FILE.drained`, with a tag for the contents in place of a fingerprint.

use super::drained::PATIENCE;
use super::format::{Header, read_update, write_update};
use super::{Handover, Persistent, SecretRecord};
use crate::clock::Clock;
use crate::lock::Process;
use rustix::fs::{FlockOperation, MemfdFlags, fcntl_lock, memfd_create};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const START: u64 = size_of::<u64>() as u64;

pub struct Relay(File);

/// Unlike `flock`, it keeps out the processes that share the descriptor.
struct Lock<'r>(&'r File);

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        // It fails only for a descriptor that is closed.
        let _ = fcntl_lock(self.0, FlockOperation::Unlock);
    }
}

impl Relay {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("limit_id", MemfdFlags::CLOEXEC)?.into()))
    }

    fn try_lock(&self) -> io::Result<Lock<'_>> {
        fcntl_lock(&self.0, FlockOperation::NonBlockingLockExclusive)?;
        Ok(Lock(&self.0))
    }

    fn length(&self) -> u64 {
        let mut bytes = [0; START as usize];
        let read = self.0.read_exact_at(&mut bytes, 0);
        read.map_or(0, |()| u64::from_le_bytes(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.length() == 0
    }

    pub fn pass_on(
        &self,
        handover: &dyn Handover,
        tag: u64,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let start = Instant::now();
        let _lock = loop {
            match self.try_lock() {
                Err(_) if start.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(5));
                }
                lock => break lock?,
            }
        };
        let header = Header {
            content: handover.contents().content(),
            saved_at: clock.wall,
            secret: SecretRecord {
                fingerprint: tag,
                random_secret: None,
            },
        };
        let mut file = &self.0;
        handover.pass_on(clock, process, &mut |update| {
            file.seek(SeekFrom::Start(START + self.length()))?;
            write_update(file, &header, update)?;
            let length = file.stream_position()? - START;
            file.write_all_at(&length.to_le_bytes(), 0)
        })
    }

    /// Gives each update to the contents that have its tag, unless a process is still writing. It
    /// never waits.
    pub fn take_in<'c>(
        &self,
        contents: impl Fn(u64) -> Option<Box<dyn Persistent + 'c>>,
        clock: Clock,
        process: Process,
    ) -> io::Result<()> {
        let Ok(_lock) = self.try_lock() else {
            return Ok(());
        };
        let mut bytes = vec![0; self.length() as usize];
        self.0.read_exact_at(&mut bytes, START)?;
        self.0.set_len(0)?;
        let mut updates = &bytes[..];
        while let Some((header, blocks)) = read_update(&mut updates) {
            if let Some(contents) = contents(header.secret.fingerprint) {
                contents.take_in(&blocks, header.saved_at, clock, process);
            }
        }
        Ok(())
    }
}
