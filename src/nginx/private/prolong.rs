//! Keeps a request that has been answered from ending, and so from being logged.

use crate::nginx::{DONE, OutOfMemory, Request, c, guarded};
use ngx::ffi::*;
use std::cell::UnsafeCell;
use std::rc::Rc;

struct Timer {
    event: UnsafeCell<ngx_event_t>,
    /// Takes no lines. nginx's debug lines would read the event's data as a connection.
    log: UnsafeCell<ngx_log_t>,
    request: *mut ngx_http_request_t,
    then: fn(Request<'_>),
}

/// Stops the timer as the request's pool goes, which nginx may do whatever the request's count.
struct Owner(Rc<Timer>);

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the event lasts as long as this.
        unsafe { c::cancel_timer(self.0.event.get()) }
    }
}

/// Ends the wait early. It may outlive the request.
#[derive(Clone)]
pub struct Prolonged(Rc<Timer>);

impl Request<'_> {
    /// Keeps it for up to so many milliseconds, and calls `then` before it is let go. Only for
    /// [`ResponseEvent::LastPart`](crate::nginx::ResponseEvent::LastPart): later, nginx may be
    /// freeing it already.
    pub fn prolong(
        self,
        milliseconds: u64,
        then: fn(Request<'_>),
    ) -> Result<Prolonged, OutOfMemory> {
        // SAFETY: zeros are an idle event and a silent log. The request is a live main one, and its
        // pool keeps the timer in place for as long as that is set.
        unsafe {
            let timer = Rc::new(Timer {
                event: std::mem::zeroed(),
                log: std::mem::zeroed(),
                request: self.0,
                then,
            });
            self.pool().keep(Owner(Rc::clone(&timer)))?;
            let event = timer.event.get();
            (*event).handler = Some(let_go);
            (*event).log = timer.log.get();
            (*event).data = Rc::as_ptr(&timer).cast_mut().cast();
            c::add_timer(event, milliseconds as ngx_msec_t);
            c::request_set_count(self.0, c::request_count(self.0) + 1);
            Ok(Prolonged(timer))
        }
    }
}

impl Prolonged {
    /// Takes effect later in this turn of the event loop.
    pub fn end(&self) {
        let event = self.0.event.get();
        // SAFETY: the event lasts as long as this. Its timer is set only while the request waits.
        unsafe {
            if c::event_timer_set(event) {
                c::cancel_timer(event);
                c::add_timer(event, 0);
            }
        }
    }
}

unsafe extern "C" fn let_go(event: *mut ngx_event_t) {
    // SAFETY: only a `Timer` has this handler, and it is set only while its request is live. This
    // gives back the reference that `prolong` took, as a background subrequest does. A connection's
    // memory outlasts its request, and says whether that was destroyed.
    unsafe {
        let Timer { request, then, .. } = *(*event).data.cast::<Timer>();
        let connection = (*request).connection;
        guarded((), || then(Request::from_raw(request)));
        ngx_http_finalize_request(request, DONE);
        ngx_http_run_posted_requests(connection);
    }
}
