//! A lock in shared memory that names its holder, so that it can be taken from a dead one.

#[cfg(all(test, feature = "loom"))]
mod fair;
#[cfg(all(test, not(feature = "loom")))]
pub(crate) mod mortal;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::{sync::atomic::AtomicU64, thread::yield_now};
#[cfg(all(test, feature = "loom"))]
use {fair::yield_now, loom::sync::atomic::AtomicU64};
#[cfg(all(test, not(feature = "loom")))]
use {mortal::AtomicU64, std::thread::yield_now};

/// Shared memory is a slice of these. It starts as zeros.
pub type Word = AtomicU64;

/// Longer than any holder needs, unless it was descheduled or killed.
const SPINS: u32 = if cfg!(all(test, feature = "loom")) { 1 } else { 200 };

/// The process that is at work on shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// Never 0, which marks a free lock.
    pub id: u32,
    pub is_alive: fn(u32) -> bool,
}

/// Holds a lock until it is dropped.
#[must_use]
pub struct Guard<'m>(&'m Word);

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        release(self.0);
    }
}

#[inline]
pub fn lock(word: &Word, process: Process) -> Guard<'_> {
    acquire(word, process);
    Guard(word)
}

#[inline]
pub(crate) fn acquire(word: &Word, process: Process) {
    if !take_from(word, 0, process) {
        wait_for(word, process);
    }
}

#[inline]
pub(crate) fn release(word: &Word) {
    word.store(0, Release);
}

pub(crate) fn release_if_own(word: &Word, process_id: u32) {
    if word.load(Relaxed) == u64::from(process_id) {
        release(word);
    }
}

/// Frees the lock if a dead process holds it. The caller must hold no lock: one that bears its id
/// was left by an earlier process with the same id.
pub(crate) fn release_if_abandoned(word: &Word, process: Process) {
    let holder = word.load(Relaxed);
    let abandoned = holder != 0 && (holder == u64::from(process.id) || is_dead(holder, process));
    if abandoned && take_from(word, holder, process) {
        release(word);
    }
}

#[inline]
fn take_from(word: &Word, holder: u64, process: Process) -> bool {
    word.compare_exchange(holder, process.id.into(), Acquire, Relaxed).is_ok()
}

fn is_dead(holder: u64, process: Process) -> bool {
    !u32::try_from(holder).is_ok_and(process.is_alive)
}

#[cold]
fn wait_for(word: &Word, process: Process) {
    loop {
        for _ in 0..SPINS {
            if word.load(Relaxed) == 0 && take_from(word, 0, process) {
                return;
            }
            std::hint::spin_loop();
        }
        let holder = word.load(Relaxed);
        if holder != 0 && is_dead(holder, process) && take_from(word, holder, process) {
            return;
        }
        yield_now();
    }
}
