//! State files: what a zone holds, kept over a restart.
//!
//! [`format`] is the bytes, [`StateFile`] puts them safely on disk, and [`Ownership`] settles
//! which nginx may do so while two of them run. The other one passes on what it still counts, through
//! a [`Handover`].

mod changes;
mod counters;
mod directory;
mod drained;
mod file;
pub mod format;
mod handover;
mod ownership;
mod relay;
mod save;

pub use counters::{Change, Counts, Partner, Standing, TableHandover};
pub use directory::Directory;
pub use file::{Edition, LoadError, StateFile};
pub use handover::{Courier, Handover, Successor, Transfer, Update};
pub use ownership::{Ownership, Request};
pub use relay::Relay;
pub use save::Saved;

use crate::clock::Clock;
use crate::lock::Process;
use std::io;

/// What a file holds. The numbers are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Rates = 1,
    Quotas = 2,
    Records = 3,
    DollarRates = 4,
    DollarQuotas = 5,
    Keyval = 6,
    /// A text from a URL.
    Fetched = 7,
    /// The changes that a store has yet to get.
    Outbox = 8,
}

/// Gets an item's id, and a digest that changes when the item does. Says whether to save it.
pub type Choice<'c> = &'c mut dyn FnMut(u64, u64) -> bool;
/// Writes a block to disk, so no lock may be held while it runs.
pub type Output<'o> = &'o mut dyn FnMut(&[u8]) -> io::Result<()>;

/// Shared memory that a state file keeps, as blocks of items. Their ids are spread evenly.
pub trait Persistent {
    fn content(&self) -> Content;

    fn save(
        &self,
        clock: Clock,
        process: Process,
        choose: Choice<'_>,
        output: Output<'_>,
    ) -> io::Result<()>;

    /// Adds those items of a block whose ids are `wanted`. It was saved at the wall time
    /// `saved_at`. What is already there stays.
    fn load(
        &self,
        block: &[u8],
        saved_at: u64,
        wanted: &dyn Fn(u64) -> bool,
        clock: Clock,
        process: Process,
    );

    /// A number that stays the same only while nothing changes, if one is at hand.
    fn revision(&self) -> Option<u64> {
        None
    }

    /// Adds what [`Handover::pass_on`] has sent at the wall time `saved_at`.
    fn take_in(&self, blocks: &[Vec<u8>], saved_at: u64, clock: Clock, process: Process) {
        for block in blocks {
            self.load(block, saved_at, &|_| true, clock, process);
        }
    }

    fn has_items(&self, clock: Clock, process: Process) -> bool {
        let mut has_any = false;
        let mut note = |_, _| {
            has_any = true;
            false
        };
        self.save(clock, process, &mut note, &mut |_| Ok(()))
            .is_err()
            || has_any
    }
}

/// A digest that is the same in every build.
pub fn mix(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |digest, word| {
        let product = u128::from(digest ^ word) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    })
}

/// The secret under which a file's ids were hashed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SecretRecord {
    pub fingerprint: u64,
    /// Only a random secret is saved, because nothing else could bring it back.
    pub random_secret: Option<[u8; 32]>,
}
