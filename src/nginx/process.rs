//! This process and its cached clocks.

use limit_id_engine::{clock::Clock, lock::Process};
use ngx::ffi::{ngx_cached_time, ngx_current_msec, ngx_pid, ngx_time_update};

/// The time at which the event loop last woke. Costs no system call.
#[inline]
pub fn clock() -> Clock {
    // SAFETY: nginx sets both before it reads a configuration, and only on this thread.
    let (steady, wall) = unsafe { (ngx_current_msec, *ngx_cached_time) };
    Clock { steady: steady as u64, wall: wall.sec as u64 * 1000 + wall.msec as u64 }
}

/// Brings [`clock`] up to date.
pub fn refresh_clock() {
    // SAFETY: it only rewrites nginx's cached times, which the event loop does between any two handlers too.
    unsafe { ngx_time_update() }
}

#[inline]
pub fn process() -> Process {
    // SAFETY: nginx writes it only as a process starts.
    Process { id: unsafe { ngx_pid } as u32, is_alive }
}

fn is_alive(id: u32) -> bool {
    let Ok(id @ 1..) = libc::pid_t::try_from(id) else { return false };
    // SAFETY: signal 0 is never delivered; the call only looks the process up.
    let found = unsafe { libc::kill(id, 0) } == 0;
    found || std::io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
}
