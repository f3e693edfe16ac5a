//! Work that a process's event loop does by itself.

use super::{Cycle, c, guarded, with_cycle};
use ngx::ffi::{ngx_event_t, ngx_log_t, ngx_msec_t, ngx_posted_events};

/// A pointer to it is also one to `event`.
#[repr(C)]
struct Task {
    event: ngx_event_t,
    /// Takes no lines. nginx's debug lines would read the event's data as a connection.
    log: ngx_log_t,
    work: fn(Cycle<'_>),
    interval: Option<ngx_msec_t>,
}

/// Calls `work` every `milliseconds` until the process exits, which it does not hold up.
pub fn every(milliseconds: u64, work: fn(Cycle<'_>)) {
    let interval = milliseconds as ngx_msec_t;
    let event = new_task(work, Some(interval));
    // SAFETY: the event is never freed. nginx sets its timers up before it starts any feature.
    unsafe {
        c::event_set_cancelable(event, true);
        c::add_timer(event, interval);
    }
}

/// Gives a function that has `work` called once, at the end of this turn of the event loop.
pub fn at_end_of_turn(work: fn(Cycle<'_>)) -> impl Fn() {
    let event = new_task(work, None);
    // SAFETY: the event is never freed, and its pointer keeps the function on this thread. nginx
    // leaves an event that is already posted in its place.
    move || unsafe { c::post_event(event, &raw mut ngx_posted_events) }
}

fn new_task(work: fn(Cycle<'_>), interval: Option<ngx_msec_t>) -> *mut ngx_event_t {
    super::assert_thread();
    // SAFETY: zeros are an idle event and a silent log. The box is never freed.
    unsafe {
        let task = Box::into_raw(Box::new(Task {
            event: std::mem::zeroed(),
            log: std::mem::zeroed(),
            work,
            interval,
        }));
        (*task).event.handler = Some(fire);
        (*task).event.log = &raw mut (*task).log;
        task.cast()
    }
}

unsafe extern "C" fn fire(event: *mut ngx_event_t) {
    // SAFETY: only the first field of a `Task` has this handler.
    unsafe {
        let Task { work, interval, .. } = *event.cast();
        guarded(None, || with_cycle(work));
        // Only now, because `work` may move nginx's cached time on. A timer that is due again at
        // once would keep the event loop from its connections.
        if let Some(interval) = interval {
            c::add_timer(event, interval);
        }
    }
}
