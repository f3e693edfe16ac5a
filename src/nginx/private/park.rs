//! The one way to hold a request up in a phase, for a delay, a store or its body.

use super::connection::is_cancelled_stream;
use crate::nginx::{DONE, ERROR, OK, OutOfMemory, Request, Stop, c};
use ngx::ffi::*;
use std::cell::Cell;
use std::ptr::null_mut;
use std::rc::Rc;

const CLIENT_CLOSED_REQUEST: ngx_int_t = 499;
const INTERNAL_SERVER_ERROR: ngx_int_t = 500;
const LONGEST_WAIT: u32 = i32::MAX as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// So many have passed, or a [`Waker`] says so. 0 only lets the other requests have their turn.
    Milliseconds(u32),
    BodyIsRead,
}

impl Stop {
    /// Parks the request for so long, or for as long as nginx's timers can count.
    pub fn wait(milliseconds: u64) -> Self {
        Self::Park(Until::Milliseconds(
            milliseconds.min(LONGEST_WAIT.into()) as u32
        ))
    }
}

/// Ends a request's wait for [`Until::Milliseconds`] early. It may outlive the request.
#[derive(Clone)]
pub struct Waker(Rc<Cell<*mut ngx_http_request_t>>);

/// Disarms the wakers as the request's pool goes.
struct Disarm(Waker);

impl Drop for Disarm {
    fn drop(&mut self) {
        self.0.0.set(null_mut());
    }
}

impl Request<'_> {
    pub fn waker(self) -> Result<Waker, OutOfMemory> {
        let waker = Waker(Rc::new(Cell::new(self.0)));
        self.pool().keep(Disarm(waker.clone()))?;
        Ok(waker)
    }
}

impl Waker {
    /// Has the handler called later in this turn of the event loop. Does nothing unless the request
    /// waits.
    pub fn wake(&self) {
        let r = self.0.get();
        // SAFETY: the pointer is null once the request's pool is gone. `park` owns the write event
        // for as long as its handler is in place.
        unsafe {
            if r.is_null()
                || (*r)
                    .write_event_handler
                    .is_none_or(|handler| handler as *const () != on_write_event as *const ())
            {
                return;
            }
            let event = (*(*r).connection).write;
            c::cancel_timer(event);
            c::event_set_delayed(event, false);
            c::post_event(event, &raw mut ngx_posted_events);
        }
    }
}

/// # Safety
/// For a phase handler, with its request. The request may be gone when this returns.
pub unsafe fn park(r: *mut ngx_http_request_t, until: Until) -> ngx_int_t {
    // SAFETY: the request is live and in a phase handler, and nothing uses it after it is
    // finalized.
    unsafe {
        match until {
            Until::Milliseconds(milliseconds) => start_timer(r, milliseconds),
            Until::BodyIsRead => match ngx_http_read_client_request_body(r, Some(on_body)) {
                error @ (300.. | ERROR) => error,
                _ => {
                    // Reading took a reference to the request, which this gives back.
                    ngx_http_finalize_request(r, DONE);
                    DONE
                }
            },
        }
    }
}

unsafe extern "C" fn on_body(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes the live request that `park` parked. Nothing here can panic.
    unsafe {
        // A later location may send the body again, so its file must outlast the first upstream.
        c::request_set_preserve_body(r, true);
        resume(r);
    }
}

unsafe fn resume(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live, and its phases stopped at our handler.
    unsafe {
        (*r).write_event_handler = Some(ngx_http_core_run_phases);
        ngx_http_core_run_phases(r);
    }
}

/// Uses the write timer, and watches for the client to leave.
unsafe fn start_timer(r: *mut ngx_http_request_t, milliseconds: u32) -> ngx_int_t {
    // SAFETY: the request is live and in a phase handler, so its events are idle.
    unsafe {
        let (read, write) = ((*(*r).connection).read, (*(*r).connection).write);
        if c::event_ready(read) {
            c::post_event(read, &raw mut ngx_posted_events);
        } else if ngx_handle_read_event(read, 0) != OK {
            return INTERNAL_SERVER_ERROR;
        }
        (*r).read_event_handler = Some(ngx_http_test_reading);
        (*r).write_event_handler = Some(on_write_event);
        if milliseconds == 0 {
            // A timer of 0 would fire before nginx looks at any other connection.
            c::post_event(write, &raw mut ngx_posted_next_events);
            // This one never fires. A draining worker exits as soon as it has no timer.
            c::add_timer(write, LONGEST_WAIT as ngx_msec_t);
        } else {
            c::event_set_delayed(write, true);
            c::add_timer(write, milliseconds as ngx_msec_t);
        }
    }
    DONE
}

unsafe extern "C" fn on_write_event(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes the live request that `park` parked. It clears `delayed` when the timer
    // fires. Nothing here can panic.
    unsafe {
        let (read, write) = ((*(*r).connection).read, (*(*r).connection).write);
        if is_cancelled_stream(r) {
            c::connection_set_error((*r).connection, true);
            return ngx_http_finalize_request(r, CLIENT_CLOSED_REQUEST);
        }
        let is_early = c::event_delayed(write);
        let watched = if is_early {
            ngx_handle_write_event(write, 0)
        } else {
            ngx_handle_read_event(read, 0)
        };
        if watched != OK {
            ngx_http_finalize_request(r, INTERNAL_SERVER_ERROR);
        } else if !is_early {
            c::cancel_timer(write);
            (*r).read_event_handler = Some(ngx_http_block_reading);
            resume(r);
        }
    }
}
