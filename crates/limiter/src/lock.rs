//! A lock in shared memory that names its holder, so that it can be taken from a dead one.

#[cfg(all(test, feature = "loom"))]
mod fair;
#[cfg(all(test, not(feature = "loom")))]
pub(crate) mod mortal;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
#[cfg(not(test))]
use std::{sync::atomic::AtomicU64, thread::yield_now};
#[cfg(all(test, feature = "loom"))]
use {fair::yield_now, loom::sync::atomic::AtomicU64};
#[cfg(all(test, not(feature = "loom")))]
use {mortal::AtomicU64, std::thread::yield_now};

/// Shared memory is a slice of these. It starts as zeros.
pub type Word = AtomicU64;

/// Longer than any holder needs, unless it was descheduled or killed.
const SPINS: u32 = if cfg!(all(test, feature = "loom")) {
    1
} else {
    200
};

/// After so many, the holder is not merely waiting for this CPU, and a waiter sleeps.
const YIELDS: u32 = if cfg!(all(test, feature = "loom")) {
    u32::MAX
} else {
    100
};
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const STALL: Duration = Duration::from_secs(1);

/// The process that is at work on shared memory. It fits two registers.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// Never 0, which marks a free lock.
    pub id: u32,
    pub peers: &'static Peers,
}

/// How a process deals with the others.
#[derive(Debug)]
pub struct Peers {
    pub is_alive: fn(u32) -> bool,
    /// Gets the id of a living process that has kept this one waiting for a second.
    pub on_stall: fn(u32),
}

impl Peers {
    /// None ever dies, and nobody is told of a stall.
    pub const LIVING: Self = Self {
        is_alive: |_| true,
        on_stall: |_| (),
    };
}

impl Process {
    pub const fn among_the_living(id: u32) -> Self {
        Self {
            id,
            peers: &Peers::LIVING,
        }
    }

    pub fn has_outlived(self, other: u32) -> bool {
        !(self.peers.is_alive)(other)
    }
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
    if !try_acquire(word, process) {
        wait_for(word, process);
    }
}

#[inline]
fn try_acquire(word: &Word, process: Process) -> bool {
    take_from(word, 0, process)
}

#[inline]
pub(crate) fn release(word: &Word) {
    word.store(0, Release);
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
    word.compare_exchange(holder, process.id.into(), Acquire, Relaxed)
        .is_ok()
}

fn is_dead(holder: u64, process: Process) -> bool {
    u32::try_from(holder)
        .ok()
        .is_none_or(|holder| process.has_outlived(holder))
}

#[cold]
fn wait_for(word: &Word, process: Process) {
    let mut waiting = Waiting::default();
    while !waiting.try_for(word, process) {}
}

/// Whether the lock can be had before a holder has kept it for a second.
pub(crate) fn is_available(word: &Word, process: Process) -> bool {
    let mut waiting = Waiting::default();
    while !waiting.try_for(word, process) {
        if waiting.has_stalled {
            return false;
        }
    }
    release(word);
    true
}

#[derive(Default)]
struct Waiting {
    yields: u32,
    asleep_since: Option<Instant>,
    has_stalled: bool,
}

impl Waiting {
    fn try_for(&mut self, word: &Word, process: Process) -> bool {
        for _ in 0..SPINS {
            if word.load(Relaxed) == 0 && take_from(word, 0, process) {
                return true;
            }
            std::hint::spin_loop();
        }
        let holder = word.load(Relaxed);
        if holder != 0 && is_dead(holder, process) && take_from(word, holder, process) {
            return true;
        }
        if self.yields < YIELDS {
            self.yields += 1;
            yield_now();
            return false;
        }
        let waited = self.asleep_since.get_or_insert_with(Instant::now).elapsed();
        if waited >= STALL && holder != 0 && !std::mem::replace(&mut self.has_stalled, true) {
            (process.peers.on_stall)(holder as u32);
        }
        std::thread::sleep((waited / 8).min(LONGEST_SLEEP));
        false
    }
}

/// True for one process, once the time in `due` has come. That is then `pause` from `now`.
pub fn take_turn(due: &Word, now: u64, pause: u64) -> bool {
    due.fetch_update(Relaxed, Relaxed, |time| {
        (now >= time).then_some(now + pause)
    })
    .is_ok()
}
