//! The time, as every process of this nginx tells it.

use super::{Level, OutOfMemory, assert_thread, log};
use limit_id_limiter::clock::{Clock, Date};
use ngx::ffi::{ngx_cached_time, ngx_current_msec, ngx_time_update};
use std::ptr::null_mut;
use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};

static UNSET: Date = Date::unset();
static DATE: AtomicPtr<Date> = AtomicPtr::new((&raw const UNSET).cast_mut());

/// Of the running configuration. A reload cannot ask that, because it may not have this module.
pub(super) static WORKERS_FOLLOW_DATE: AtomicBool = AtomicBool::new(false);

#[inline]
fn date() -> &'static Date {
    // SAFETY: it is `UNSET`, or a mapping that is never unmapped.
    unsafe { &*DATE.load(Acquire) }
}

/// The time at which the event loop last woke. Costs no system call, and works on any thread.
#[inline]
pub fn clock() -> Clock {
    // SAFETY: it is an aligned, volatile word, which nginx writes whole for its own threads to
    // read.
    let steady = unsafe { AtomicUsize::from_ptr(&raw mut ngx_current_msec) };
    date().at(steady.load(Relaxed) as u64)
}

/// Brings [`clock`] up to date.
pub fn refresh_clock() {
    assert_thread();
    // SAFETY: it only rewrites nginx's cached times, which the event loop does between any two
    // handlers too.
    unsafe { ngx_time_update() }
}

fn machine_clock() -> Clock {
    assert_thread();
    // SAFETY: nginx sets it before it reads a configuration, and only on this thread.
    let wall = unsafe { *ngx_cached_time };
    Clock {
        wall: wall.sec as u64 * 1000 + wall.msec as u64,
        ..clock()
    }
}

/// Before a configuration is read. The first call maps the memory that all later processes inherit.
pub(super) fn share_date() -> Result<(), OutOfMemory> {
    if !std::ptr::eq(date(), &UNSET) {
        // On a reload. The running workers may not have followed the date.
        if !WORKERS_FOLLOW_DATE.load(Relaxed) {
            take_machine_date();
        }
        return Ok(());
    }
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping touches no other memory. It is aligned, and its zeros are a `Date`.
    let memory = unsafe { libc::mmap(null_mut(), size_of::<Date>(), access, kind, -1, 0) };
    if memory == libc::MAP_FAILED {
        return Err(OutOfMemory);
    }
    DATE.store(memory.cast(), Release);
    take_machine_date();
    Ok(())
}

/// At once, for when nothing depends on the date so far.
pub(super) fn take_machine_date() {
    refresh_clock();
    date().set(machine_clock());
}

pub(super) fn follow_date() {
    let seconds = date().follow(machine_clock()).unwrap_or(0) / 1000;
    if seconds != 0 {
        log(
            Level::Warn,
            format_args!("limit_id: following the date, which was moved by {seconds:+} seconds"),
        );
    }
}
