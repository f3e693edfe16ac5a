//! What draining workers change in shared memory after a successor has started from it.

use super::{Output, Persistent};
use crate::clock::Clock;
use crate::lock::{Process, Word};
use std::io;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    None = 0,
    /// A binary upgrade, which may be rolled back.
    NewMaster = 1,
    /// A reload. The old memory is never used again.
    NewMemory = 2,
}

/// Writes the blocks that the successor's [`Persistent::take_in`] gets.
pub type Update<'u> = &'u dyn Fn(Output<'_>) -> io::Result<()>;
pub type Courier<'c> = &'c mut dyn FnMut(Update<'_>) -> io::Result<()>;
/// Saves or loads these contents, and says whether it could.
pub type Transfer<'t> = &'t mut dyn FnMut(&dyn Persistent) -> bool;

/// Shared memory that knows what its successor lacks.
pub trait Handover {
    fn contents(&self) -> &dyn Persistent;

    /// Holds a [`Successor`].
    fn successor_word(&self) -> &Word;

    /// Has `save` write what a new master is to start from.
    fn save_for_successor(&self, _: Clock, _: Process, save: Transfer<'_>) -> bool {
        save(self.contents())
    }

    /// For a new master that has started from an earlier save, which `load` gets.
    fn note_given(&self, _: Clock, _: Process, _load: Transfer<'_>) -> bool {
        true
    }

    /// Gives `send` what the successor lacks. If that fails, it comes again. Only one process at a
    /// time may do this.
    fn pass_on(&self, clock: Clock, process: Process, send: Courier<'_>) -> io::Result<()>;

    /// After a rollback. `load` gets what the new master has left.
    fn take_back(&self, _: Clock, _: Process, load: Transfer<'_>) {
        load(self.contents());
    }

    fn successor(&self) -> Successor {
        match self.successor_word().load(SeqCst) {
            1 => Successor::NewMaster,
            2 => Successor::NewMemory,
            _ => Successor::None,
        }
    }

    fn set_successor(&self, successor: Successor) {
        self.successor_word().store(successor as u64, SeqCst);
    }

    fn hand_over(&self, clock: Clock, process: Process, save: Transfer<'_>) {
        if self.save_for_successor(clock, process, save) {
            self.set_successor(Successor::NewMaster);
        }
    }
}
