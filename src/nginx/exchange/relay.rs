//! Passes a response on while an observer waits for its end, whether or not the client is still there.
//!
//! Until the end, later filters get only copies. So when the client leaves, nothing refers to the
//! upstream's buffers, and they can be handed back at once.
//!
//! Every unsafe function here needs the live request that the relay belongs to.

use super::exchange_of;
use super::waiting::Waiting;
use crate::nginx::filters::{next_body, next_header};
use crate::nginx::observer::Body;
use crate::nginx::private::{self, SPARE_BUFFERED_BIT as BUFFERED, live_upstream};
use crate::nginx::{AGAIN, ERROR, OK, OutOfMemory, Request, c, guarded};
use ngx::ffi::*;
use std::cell::Cell;
use std::ptr::null_mut;

#[derive(Default)]
pub(super) struct Relay {
    was_held: Cell<bool>,
    is_held: Cell<bool>,
    owes_header: Cell<bool>,
    waiting: Waiting,
    write_handler: Cell<ngx_http_event_handler_pt>,
}

/// The body, while an observer waits for its end.
unsafe fn awaited<'r>(r: *mut ngx_http_request_t) -> Option<&'r Body> {
    // SAFETY: the request is live.
    unsafe { Request::from_raw(r) }.observed_body().filter(|body| !body.has_ended.get())
}

impl Relay {
    pub fn hold(&self) {
        self.was_held.set(true);
        self.is_held.set(true);
    }

    /// `r` may be null.
    pub unsafe fn release(&self, r: *mut ngx_http_request_t) {
        self.is_held.set(false);
        // SAFETY: a request's write handler may be called at any time.
        unsafe {
            if !r.is_null() && c::connection_buffered((*r).connection) & BUFFERED != 0 {
                c::post_event((*(*r).connection).write, &raw mut ngx_posted_events);
            }
        }
    }

    pub unsafe fn pass_header(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live, and it is the next filter's turn.
        unsafe {
            if self.is_held.get() {
                self.owes_header.set(true);
                // The body will have passed the copy and range filters before later ones can instruct them.
                c::request_set_filter_need_temporary(r, true);
                c::request_set_filter_need_in_memory(r, true);
                c::request_set_allow_ranges(r, false);
                self.mark_buffered(r);
                return OK;
            }
            let result = next_header(r);
            if result == ERROR && awaited(r).is_some() { self.lose_client(r) } else { result }
        }
    }

    pub unsafe fn pass_body(&self, r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
        // SAFETY: the request is live. The buffers stay as they are until their bytes are marked as sent.
        unsafe {
            if !self.was_held.get() && Request::from_raw(r).observed_body().is_none() {
                return next_body(r, chain);
            }
            if self.waiting.add(r, chain).is_err() {
                return ERROR;
            }
            if live_upstream(r).is_some()
                && (*r).write_event_handler.is_some_and(|handler| handler as *const () != on_write_event as *const ())
            {
                self.write_handler.set((*r).write_event_handler.replace(on_write_event));
            }
            self.forward(r)
        }
    }

    unsafe fn forward(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live.
        unsafe {
            let result = match awaited(r) {
                _ if self.is_held.get() => AGAIN,
                Some(body) => self.forward_copies(r, body).unwrap_or(ERROR),
                None => self.forward_rest(r),
            };
            if self.mark_buffered(r) && result == OK { AGAIN } else { result }
        }
    }

    unsafe fn forward_copies(&self, r: *mut ngx_http_request_t, body: &Body) -> Result<ngx_int_t, OutOfMemory> {
        // SAFETY: the request is live, and the pieces are in its pool.
        unsafe {
            let mut result = if c::connection_error((*r).connection) { ERROR } else { push(r) };
            while result != ERROR
                && let Some(piece) = self.waiting.copy_some(r, body.is_within_limit.get())?
            {
                result = next_body(r, &mut ngx_chain_t { buf: piece, next: null_mut() });
            }
            Ok(if result == ERROR { self.lose_client(r) } else { result })
        }
    }

    unsafe fn forward_rest(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live, and it is the next filters' turn.
        unsafe {
            if self.owes_header.take() && !matches!(next_header(r), OK | AGAIN) {
                c::connection_set_error((*r).connection, true);
            }
            if c::connection_error((*r).connection) {
                self.lose_client(r);
                return ERROR;
            }
            if c::request_header_only(r) {
                self.waiting.discard(r);
            }
            if self.waiting.is_empty() { push(r) } else { self.waiting.hand_over(r, |chain| next_body(r, chain)) }
        }
    }

    /// From now on the client seems to take everything at once.
    pub unsafe fn lose_client(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live.
        unsafe {
            self.waiting.discard(r);
            if awaited(r).is_some_and(|body| !body.is_within_limit.get()) {
                private::skip_temporary_file(r);
            }
            private::feign_ready_client(r);
        }
        OK
    }

    /// Keeps nginx from ending the request while something of it is here.
    unsafe fn mark_buffered(&self, r: *mut ngx_http_request_t) -> bool {
        let has_some = self.is_held.get() || !self.waiting.is_empty();
        // SAFETY: the request is live.
        unsafe {
            let others = c::connection_buffered((*r).connection) & !BUFFERED;
            c::connection_set_buffered((*r).connection, others | if has_some { BUFFERED } else { 0 });
        }
        has_some
    }
}

/// Stands before the upstream's handler, which would give the call up for a client that has timed out.
unsafe extern "C" fn on_write_event(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes the live request in which `pass_body` put this handler.
    guarded((), || unsafe {
        let Some(relay) = exchange_of(r).map(|exchange| &exchange.relay) else { return };
        let connection = (*r).connection;
        let keeps_buffers = awaited(r).is_some() || relay.is_held.get();
        if keeps_buffers && (c::event_timedout((*connection).write) || c::connection_error(connection)) {
            relay.lose_client(r);
        } else if c::connection_buffered(connection) & BUFFERED != 0 && guarded(ERROR, || relay.forward(r)) == ERROR {
            c::connection_set_error(connection, true);
        }
        relay.write_handler.get().inspect(|handler| handler(r));
    });
}

/// Has later filters send what they still have. nginx logs an alert if they have nothing.
unsafe fn push(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the request is live. The copy filter comes before this one.
    unsafe {
        let buffered =
            c::connection_buffered((*r).connection) & !BUFFERED | c::request_buffered(r) & !NGX_HTTP_COPY_BUFFERED;
        if buffered != 0 || !(*r).postponed.is_null() { next_body(r, null_mut()) } else { OK }
    }
}
