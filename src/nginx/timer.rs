//! Work that a process's event loop does by itself.

use super::{Cycle, c, guarded, with_cycle};
use ngx::ffi::{ngx_cycle, ngx_event_t, ngx_posted_events};

#[repr(C)]
struct Task {
    event: ngx_event_t,
    interval: Option<usize>,
    work: fn(Cycle<'_>),
}

/// Calls `work` every `interval` milliseconds until the process exits, which it does not hold up.
pub fn every(interval: usize, work: fn(Cycle<'_>)) {
    // SAFETY: the event is idle, and never freed.
    unsafe { c::add_timer(event_for(Some(interval), work), interval) }
}

/// Gives a function that has `work` called once, at the end of this turn of the event loop.
pub fn at_end_of_turn(work: fn(Cycle<'_>)) -> impl Fn() {
    let event = event_for(None, work);
    // SAFETY: the event is never freed, and nginx leaves one that is already posted in its place.
    move || unsafe { c::post_event(event, &raw mut ngx_posted_events) }
}

fn event_for(interval: Option<usize>, work: fn(Cycle<'_>)) -> *mut ngx_event_t {
    // SAFETY: zeros are an idle event. The box is never freed, and nginx's debug log, which reads a
    // descriptor from `data`, stays within it. The current cycle always has a log.
    unsafe {
        let task = Box::into_raw(Box::new(Task { event: std::mem::zeroed(), interval, work }));
        (*task).event.data = task.cast();
        (*task).event.handler = Some(fire);
        (*task).event.log = (*ngx_cycle).log;
        c::event_set_cancelable(&raw mut (*task).event, true);
        task.cast()
    }
}

unsafe extern "C" fn fire(event: *mut ngx_event_t) {
    let task = event.cast::<Task>();
    // SAFETY: only the first field of a `Task` has this handler.
    unsafe {
        guarded(None, || with_cycle((*task).work));
        if let Some(interval) = (*task).interval {
            (*event).log = (*ngx_cycle).log;
            c::add_timer(event, interval);
        }
    }
}
