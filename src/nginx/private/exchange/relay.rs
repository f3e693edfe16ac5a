//! Passes a response on while an observer waits for its end, whether or not the client is still
//! there.
//!
//! Until the end, later filters get only copies. So when the client leaves, nothing refers to the
//! upstream's buffers, and they can be handed back at once. A response that is only metered passes
//! without copies, and what later filters have of it then is written to nowhere.
//!
//! Every unsafe function here needs the live request that the relay belongs to.

use super::waiting::Waiting;
use super::{Exchange, displace, exchange_of};
use crate::nginx::body::in_memory;
use crate::nginx::filters::{next_body, next_header, push};
use crate::nginx::observer::Body;
use crate::nginx::private::connection::{feign_ready_client, has_queued_frames, wait_for_frames};
use crate::nginx::private::output::{SPARE_BUFFERED_BIT as BUFFERED, prepare_for_any_filter};
use crate::nginx::private::upstream::live_upstream;
use crate::nginx::{AGAIN, ERROR, OK, OutOfMemory, Request, c, guarded};
use ngx::ffi::*;
use std::cell::Cell;
use std::ptr::null_mut;

#[derive(Default)]
pub(super) struct Relay {
    was_held: Cell<bool>,
    is_held: Cell<bool>,
    has_head: Cell<bool>,
    owes_header: Cell<bool>,
    waiting: Waiting,
    write_handler: Cell<ngx_http_event_handler_pt>,
}

/// The body, while an observer waits for its end.
unsafe fn awaited<'r>(r: *mut ngx_http_request_t) -> Option<&'r Body> {
    // SAFETY: the request is live.
    unsafe { Request::from_raw(r) }
        .observed_body()
        .filter(|body| !body.has_ended.get())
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

    /// Keeps nginx from ending the request while something of it is here.
    unsafe fn mark_buffered(&self, r: *mut ngx_http_request_t) -> bool {
        let has_some = self.is_held.get() || !self.waiting.is_empty();
        // SAFETY: the request is live.
        unsafe {
            let others = c::connection_buffered((*r).connection) & !BUFFERED;
            c::connection_set_buffered(
                (*r).connection,
                others | if has_some { BUFFERED } else { 0 },
            );
        }
        has_some
    }
}

impl Exchange {
    /// Whether the application has been called, and its response is not yet over for the observers.
    pub(in crate::nginx) unsafe fn is_awaited(&self, r: *mut ngx_http_request_t) -> bool {
        // SAFETY: the request is live.
        let is_unfinished = || !self.relay.has_head.get() || unsafe { awaited(r) }.is_some();
        self.has_started() && (self.is_meter_waiting() || self.is_recorded.get() && is_unfinished())
    }

    pub(super) unsafe fn pass_header(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        let relay = &self.relay;
        relay.has_head.set(true);
        // SAFETY: the request is live, and it is the next filter's turn.
        unsafe {
            // An upstream that has waited for the cache's lock has started late.
            self.client.watch_upstream(r);
            self.guard(r);
            if self.client.has_left.get() {
                c::request_set_header_sent(r, true);
                return self.lose_client(r);
            }
            if relay.is_held.get() {
                relay.owes_header.set(true);
                prepare_for_any_filter(r);
                relay.mark_buffered(r);
                return OK;
            }
            let result = next_header(r);
            self.guard(r);
            if result == ERROR {
                self.lose_client(r)
            } else {
                result
            }
        }
    }

    pub(super) unsafe fn is_relaying(&self, r: *mut ngx_http_request_t) -> bool {
        // SAFETY: the request is live.
        self.relay.was_held.get()
            || self.client.has_left.get()
            || unsafe { Request::from_raw(r) }.observed_body().is_some()
    }

    pub(super) unsafe fn pass_body(
        &self,
        r: *mut ngx_http_request_t,
        chain: *mut ngx_chain_t,
    ) -> ngx_int_t {
        let relay = &self.relay;
        // SAFETY: the request is live. The buffers stay as they are until their bytes are marked as
        // sent.
        unsafe {
            if !self.is_relaying(r) {
                return next_body(r, chain);
            }
            if relay.waiting.add(r, chain).is_err() {
                return ERROR;
            }
            if live_upstream(r).is_some() {
                displace(
                    &mut (*r).write_event_handler,
                    on_write_event,
                    &relay.write_handler,
                );
            }
            self.forward(r)
        }
    }

    unsafe fn forward(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live.
        unsafe {
            let result = if self.client.has_left.get() || c::connection_error((*r).connection) {
                self.forward_to_nobody(r)
            } else if self.relay.is_held.get() {
                AGAIN
            } else if let Some(body) = awaited(r) {
                self.forward_copies(r, body).unwrap_or(ERROR)
            } else {
                self.forward_rest(r)
            };
            if self.relay.mark_buffered(r) && result == OK {
                AGAIN
            } else {
                result
            }
        }
    }

    unsafe fn forward_to_nobody(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live, and it is the next filters' turn. While the response is
        // awaited, `guard` has taken over the connection's writes.
        unsafe {
            let result = self.lose_client(r);
            if result == OK && self.is_meter_waiting() && awaited(r).is_none() {
                // The upstream reads on only once it has its buffers back.
                push(r);
                if has_queued_frames(r) {
                    wait_for_frames(r);
                }
            }
            result
        }
    }

    unsafe fn forward_copies(
        &self,
        r: *mut ngx_http_request_t,
        body: &Body,
    ) -> Result<ngx_int_t, OutOfMemory> {
        // SAFETY: the request is live, and the pieces are in its pool.
        unsafe {
            let (waiting, has_left) = (&self.relay.waiting, &self.client.has_left);
            let mut result = push(r);
            while result != ERROR && !has_left.get() {
                let Some(buf) = waiting.copy_some(r, body.is_within_limit.get())? else {
                    return Ok(result);
                };
                let next = null_mut();
                result = next_body(r, &mut ngx_chain_t { buf, next });
            }
            Ok(self.lose_client(r))
        }
    }

    unsafe fn forward_rest(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        let Relay {
            owes_header,
            waiting,
            ..
        } = &self.relay;
        // SAFETY: the request is live, and it is the next filters' turn.
        unsafe {
            if owes_header.take() && !matches!(next_header(r), OK | AGAIN) {
                return self.lose_client(r);
            }
            if c::request_header_only(r) {
                waiting.discard(r);
            }
            if waiting.is_empty() {
                push(r)
            } else {
                waiting.hand_over(r, |chain| next_body(r, chain))
            }
        }
    }

    /// While the response is awaited, the client seems to take everything at once. After that nginx
    /// is told.
    pub(super) unsafe fn lose_client(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        self.client.has_left.set(true);
        // SAFETY: the request is live, and `guard` has taken over the connection's writes if it is
        // awaited.
        unsafe {
            self.relay.waiting.discard(r);
            if !self.is_awaited(r) {
                c::connection_set_error((*r).connection, true);
                return ERROR;
            }
            let is_over_limit = awaited(r).is_some_and(|body| !body.is_within_limit.get());
            if is_over_limit && !self.is_meter_waiting() {
                skip_temporary_file(r);
            }
            feign_ready_client(r);
        }
        OK
    }
}

/// Stands before the upstream's handler, which passes nothing on while it has nothing new.
unsafe extern "C" fn on_write_event(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes the live request in which `pass_body` put this handler.
    guarded((), || unsafe {
        let Some(exchange) = exchange_of(r) else {
            return;
        };
        let connection = (*r).connection;
        if c::connection_buffered(connection) & BUFFERED != 0
            && guarded(ERROR, || exchange.forward(r)) == ERROR
        {
            c::connection_set_error(connection, true);
        }
        if let Some(theirs) = exchange.relay.write_handler.get() {
            theirs(r);
        }
    });
}

/// What a slow client left in the temporary file may be a gigabyte, which nginx would read back in
/// one go.
///
/// # Safety
/// The request must be live.
unsafe fn skip_temporary_file(r: *mut ngx_http_request_t) {
    // SAFETY: no thread is reading into the buffers. nginx refuses an empty buffer, so each keeps a
    // byte.
    unsafe {
        let Some(pipe) = live_upstream(r).and_then(|upstream| upstream.pipe.as_ref()) else {
            return;
        };
        if c::request_aio(r) {
            return;
        }
        for mut link in [pipe.busy, pipe.out] {
            while let Some(&ngx_chain_t { buf, next }) = link.as_ref() {
                if in_memory(&*buf).is_none() {
                    (*buf).file_pos = (*buf).file_pos.max((*buf).file_last - 1);
                }
                link = next;
            }
        }
    }
}
