//! The master's [`Relay`]. The newest configuration's processes take in what it holds.

use crate::nginx::{Cycle, Level};
use limit_id_limiter::state::Relay;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// These outlast a configuration, and the master's children inherit them.
static RELAY: OnceLock<io::Result<Relay>> = OnceLock::new();
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// In the master, before the first workers that may need it.
pub(super) fn open() {
    RELAY.get_or_init(Relay::new);
}

/// For a reload that has replaced some shared memory.
pub fn expect_updates() {
    IS_IN_USE.store(true, Relaxed);
}

pub(super) fn expects_updates() -> bool {
    IS_IN_USE.load(Relaxed)
}

pub(super) fn has_updates() -> bool {
    matches!(RELAY.get(), Some(Ok(relay)) if !relay.is_empty())
}

/// Stands for the contents of this name in any configuration.
pub(super) fn tag(memory_name: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(memory_name)
}

pub(super) fn attempt(cycle: Cycle<'_>, work: impl FnOnce(&Relay) -> io::Result<()>) {
    let complain = |error: &io::Error| {
        let text = "limit_id: cannot pass on what a draining worker has counted";
        cycle.log(Level::Error, format_args!("{text}: {error}"));
    };
    match RELAY.get() {
        Some(Ok(relay)) => work(relay).unwrap_or_else(|error| complain(&error)),
        Some(Err(error)) => complain(error),
        None => {}
    }
}
