//! The time, as every process of this nginx tells it.

use super::{Global, Level, OutOfMemory, log};
use limit_id_limiter::clock::{Clock, Date};
use ngx::ffi::{ngx_cached_time, ngx_current_msec, ngx_time_update};
use std::cell::Cell;
use std::ptr::null_mut;

static UNSET: Date = Date::unset();
static DATE: Global<&'static Date> = Global(Cell::new(&UNSET));

/// The time at which the event loop last woke. Costs no system call.
#[inline]
pub fn clock() -> Clock {
    // SAFETY: nginx sets it before it reads a configuration, and only on this thread.
    DATE.0.get().at(unsafe { ngx_current_msec } as u64)
}

/// Brings [`clock`] up to date.
pub fn refresh_clock() {
    // SAFETY: it only rewrites nginx's cached times, which the event loop does between any two
    // handlers too.
    unsafe { ngx_time_update() }
}

fn machine_clock() -> Clock {
    // SAFETY: as for `clock`.
    let wall = unsafe { *ngx_cached_time };
    Clock {
        wall: wall.sec as u64 * 1000 + wall.msec as u64,
        ..clock()
    }
}

/// Before a configuration is read. The first call maps the memory that all later processes inherit.
pub(super) fn share_date() -> Result<(), OutOfMemory> {
    if std::ptr::eq(DATE.0.get(), &UNSET) {
        let (access, kind) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
        );
        // SAFETY: the mapping is new, aligned and never unmapped, and zeros are a `Date`.
        unsafe {
            let memory = Some(libc::mmap(
                null_mut(),
                size_of::<Date>(),
                access,
                kind,
                -1,
                0,
            ));
            DATE.0.set(
                &*memory
                    .filter(|&memory| memory != libc::MAP_FAILED)
                    .ok_or(OutOfMemory)?
                    .cast(),
            );
        }
        refresh_clock();
        DATE.0.get().set(machine_clock());
    }
    Ok(())
}

pub(super) fn follow_date() {
    if let Some(seconds) = DATE
        .0
        .get()
        .follow(machine_clock())
        .map(|step| step / 1000)
        .filter(|&seconds| seconds != 0)
    {
        log(
            Level::Warn,
            format_args!("limit_id: following the date, which was moved by {seconds:+} seconds"),
        );
    }
}
