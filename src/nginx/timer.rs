//! Work that repeats in a process's event loop.

use super::module::running_main;
use super::{Main, guarded};
use ngx::ffi::{ngx_add_timer, ngx_cycle, ngx_event_t};

#[repr(C)]
struct Repeating {
    event: ngx_event_t,
    interval: usize,
    work: fn(&'static Main),
}

/// Calls `work` every `interval` milliseconds until the process exits, which it does not hold up.
pub fn every(interval: usize, work: fn(&'static Main)) {
    // SAFETY: zeros are an idle event. The box is never freed, and nginx's debug log, which reads a
    // descriptor from `data`, stays within it.
    unsafe {
        let timer = Box::into_raw(Box::new(Repeating { event: std::mem::zeroed(), interval, work }));
        (*timer).event.data = timer.cast();
        (*timer).event.handler = Some(fire);
        (*timer).event.set_cancelable(1);
        arm(timer);
    }
}

unsafe fn arm(timer: *mut Repeating) {
    // SAFETY: the timer is one that `every` made, and the current cycle always has a log.
    unsafe {
        (*timer).event.log = (*ngx_cycle).log;
        ngx_add_timer(timer.cast(), (*timer).interval);
    }
}

unsafe extern "C" fn fire(event: *mut ngx_event_t) {
    let timer = event.cast::<Repeating>();
    // SAFETY: only the first field of a `Repeating` has this handler.
    unsafe {
        if let Some(main) = running_main() {
            guarded((), || ((*timer).work)(main));
        }
        arm(timer);
    }
}
