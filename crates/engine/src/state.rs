//! State files: what a zone holds, kept over a restart.
//!
//! [`format`] is the bytes, [`StateFile`] replaces them safely on disk, and [`Ownership`] settles
//! which nginx may do so while two of them run.

mod counters;
mod file;
pub mod format;
mod ownership;

pub use file::{Edition, LoadError, StateFile};
pub use ownership::Ownership;

use crate::clock::Clock;
use crate::identity::Secret;
use crate::lock::Process;
use std::io;

/// What a file holds. The numbers are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Rates = 1,
    Quotas = 2,
    Records = 3,
}

/// Shared memory that a state file keeps, as a sequence of blocks.
pub trait Persistent {
    fn content(&self) -> Content;

    /// `block` writes to disk, so no lock may be held while it runs.
    fn save(&self, clock: Clock, process: Process, block: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()>;

    /// Adds a block that was saved at the wall time `saved_at`. What is already there stays.
    fn load(&self, block: &[u8], saved_at: u64, clock: Clock, process: Process);

    /// Changes whenever there is something new to save.
    fn digest(&self, clock: Clock, process: Process) -> u64 {
        let mut digest = std::hash::DefaultHasher::new();
        // Hashing cannot fail.
        let _ = self.save(clock, process, &mut |block| {
            std::hash::Hash::hash(block, &mut digest);
            Ok(())
        });
        std::hash::Hasher::finish(&digest)
    }
}

/// The secret under which a file's ids were hashed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Keying {
    pub fingerprint: u64,
    /// Only a random secret is saved, because nothing else could bring it back.
    pub random_secret: Option<Secret>,
}

impl Keying {
    pub fn of(secret: &Secret, is_random: bool) -> Self {
        Self { fingerprint: secret.fingerprint(), random_secret: is_random.then_some(*secret) }
    }
}
