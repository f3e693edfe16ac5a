//! Shared words for unit tests, whose writer can be made to die between any two writes.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{self, Ordering};

#[derive(Clone, Copy)]
enum Life {
    Endless,
    WritesLeft(usize),
    Over,
}

thread_local! {
    static LIFE: Cell<Life> = const { Cell::new(Life::Endless) };
}

struct Death;

/// Runs `work` as a process that is killed after so many writes. False if it finished first.
pub(crate) fn dies_after(writes: usize, work: impl FnOnce()) -> bool {
    LIFE.set(Life::WritesLeft(writes));
    let result = catch_unwind(AssertUnwindSafe(work));
    LIFE.set(Life::Endless);
    match result {
        Ok(()) => false,
        Err(cause) if cause.is::<Death>() => true,
        Err(cause) => resume_unwind(cause),
    }
}

/// `None` for the writes of guards that unwind: a killed process runs none.
fn write<T>(operation: impl FnOnce() -> T) -> Option<T> {
    match LIFE.get() {
        Life::Endless => {}
        Life::WritesLeft(0) => {
            LIFE.set(Life::Over);
            resume_unwind(Box::new(Death));
        }
        Life::WritesLeft(left) => LIFE.set(Life::WritesLeft(left - 1)),
        Life::Over => return None,
    }
    Some(operation())
}

#[derive(Debug, Default)]
pub struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    pub const fn new(value: u64) -> Self {
        Self(atomic::AtomicU64::new(value))
    }

    pub fn store(&self, value: u64, order: Ordering) {
        write(|| self.0.store(value, order));
    }

    pub fn fetch_add(&self, amount: u64, order: Ordering) -> u64 {
        write(|| self.0.fetch_add(amount, order)).unwrap_or_default()
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        write(|| self.0.compare_exchange(old, new, success, failure)).unwrap_or(Err(old))
    }
}

impl std::ops::Deref for AtomicU64 {
    type Target = atomic::AtomicU64;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl From<u64> for AtomicU64 {
    fn from(value: u64) -> Self {
        Self::new(value)
    }
}
