//! Work that a process's event loop does by itself.

use super::{Cycle, Level, c, guarded, log, wake, with_cycle};
use ngx::ffi::{ngx_cycle, ngx_event_t, ngx_posted_events};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

/// Calls `work` every `milliseconds` until the process exits, which it does not hold up. The timer
/// is the kernel's, because one more in nginx's tree costs each request that sets its own.
pub fn every(milliseconds: u64, work: fn(Cycle<'_>)) {
    if let Err(error) = start_timer(milliseconds).and_then(|timer| wake::listen(timer, work)) {
        log(
            Level::Alert,
            format_args!(
                "limit_id: cannot start a timer, without which this worker is not fit to serve: {error}"
            ),
        );
    }
}

fn start_timer(milliseconds: u64) -> io::Result<OwnedFd> {
    let interval = libc::timespec {
        tv_sec: (milliseconds / 1000) as _,
        tv_nsec: (milliseconds % 1000 * 1_000_000) as _,
    };
    let times = libc::itimerspec {
        it_interval: interval,
        it_value: interval,
    };
    // SAFETY: the descriptor is new, and the times outlive the call.
    unsafe {
        let timer = wake::owned(libc::timerfd_create(
            libc::CLOCK_MONOTONIC,
            libc::TFD_NONBLOCK | libc::TFD_CLOEXEC,
        ))?;
        match libc::timerfd_settime(timer.as_raw_fd(), 0, &times, std::ptr::null_mut()) {
            0 => Ok(timer),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[repr(C)]
struct Task {
    event: ngx_event_t,
    work: fn(Cycle<'_>),
}

/// Gives a function that has `work` called once, at the end of this turn of the event loop.
pub fn at_end_of_turn(work: fn(Cycle<'_>)) -> impl Fn() {
    // SAFETY: zeros are an idle event. The box is never freed, and the current cycle always has a
    // log.
    let task = Box::into_raw(Box::new(unsafe {
        Task {
            event: ngx_event_t {
                handler: Some(fire),
                log: (*ngx_cycle).log,
                ..std::mem::zeroed()
            },
            work,
        }
    }));
    // SAFETY: nginx leaves an event that is already posted in its place.
    move || unsafe { c::post_event(task.cast(), &raw mut ngx_posted_events) }
}

unsafe extern "C" fn fire(event: *mut ngx_event_t) {
    // SAFETY: only the first field of a `Task` has this handler.
    guarded(None, || with_cycle(unsafe { (*event.cast::<Task>()).work }));
}
