//! Passes a response on while it listens for the end, whether or not the client is still there.
//!
//! Until the end, later filters get only copies. So when the client leaves, nothing refers to the
//! upstream's buffers, and they can be handed back at once.
//!
//! Every unsafe function here needs the live request that the relay belongs to.

use super::waiting::Waiting;
use super::{exchange_of, live_upstream, next_body, next_header};
use crate::nginx::body::{buffers, in_memory, size_of_buffer};
use crate::nginx::{App, ERROR, Module, OK, OutOfMemory, Request, bytes, c, guarded};
use ngx::ffi::*;
use std::cell::{Cell, RefCell};
use std::ptr::null_mut;

const AGAIN: ngx_int_t = NGX_AGAIN as ngx_int_t;
/// Among a connection's `buffered` bits, one that nginx does not use.
const BUFFERED: u32 = 0x80;

pub enum Ending {
    /// With the body, unless it was over the limit.
    Whole(Option<Vec<u8>>),
    CutShort,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unused,
    Listening,
    Ended,
}

#[derive(Default)]
pub(super) struct Relay {
    stage: Cell<Stage>,
    is_held: Cell<bool>,
    owes_header: Cell<bool>,
    is_from_upstream: Cell<bool>,
    /// The length at which the client would take the response for whole.
    expected: Cell<Option<u64>>,
    received: Cell<u64>,
    limit: Cell<u64>,
    /// `None` once it is over the limit.
    body: RefCell<Option<Vec<u8>>>,
    waiting: Waiting,
    write_handler: Cell<ngx_http_event_handler_pt>,
}

impl Relay {
    pub unsafe fn listen(&self, r: *mut ngx_http_request_t, limit: usize) {
        // SAFETY: the request is live.
        unsafe {
            // Only HTTP/2 can have both a length and trailers.
            let has_trailers = live_upstream(r).is_some_and(|upstream| bytes(upstream.schema).starts_with(b"grpc"));
            let length = u64::try_from((*r).headers_out.content_length_n).ok();
            let length = if matches!((*r).headers_out.status, 204 | 304) { Some(0) } else { length };
            self.expected.set(length.filter(|&length| length == 0 || !has_trailers));
            self.body.replace(length.is_none_or(|length| length <= limit as u64).then(Vec::new));
            self.is_from_upstream.set(live_upstream(r).is_some());
            c::request_set_filter_need_in_memory(r, true);
            c::request_set_allow_ranges(r, false);
        }
        self.limit.set(limit as u64);
        self.stage.set(Stage::Listening);
    }

    pub fn hold(&self) {
        self.stage.set(Stage::Ended);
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
            self.end_if_over(r, false);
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
            if result == ERROR && self.stage.get() == Stage::Listening { self.lose_client(r) } else { result }
        }
    }

    pub unsafe fn pass_body(&self, r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
        // SAFETY: the request is live. The buffers stay as they are until their bytes are marked as sent.
        unsafe {
            if self.stage.get() == Stage::Unused {
                return next_body(r, chain);
            }
            if self.stage.get() == Stage::Listening {
                buffers(chain).for_each(|buffer| self.note(buffer));
                self.end_if_over(r, buffers(chain).any(|buffer| c::buffer_last_buf(buffer)));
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

    fn is_within_limit(&self) -> bool {
        self.body.borrow().is_some()
    }

    fn note(&self, buffer: &ngx_buf_t) {
        self.received.update(|received| received + size_of_buffer(buffer));
        let mut body = self.body.borrow_mut();
        body.take_if(|_| self.received.get() > self.limit.get());
        if let Some(body) = &mut *body {
            body.extend_from_slice(in_memory(buffer).unwrap_or_default());
        }
    }

    unsafe fn end_if_over(&self, r: *mut ngx_http_request_t, is_last: bool) {
        if self.stage.get() != Stage::Listening {
            return;
        }
        // SAFETY: the request is live.
        let (request, is_all_read) =
            unsafe { (Request::from_raw(r), !self.is_from_upstream.get() || has_ended(r, is_last)) };
        let (expected, is_over_limit) = (self.expected.get(), !self.is_within_limit());
        let ending = match expected {
            Some(length) if length == self.received.get() => Ending::Whole(self.body.take()),
            // The rest would not be kept, so there is no need to wait for a slow client to take it.
            _ if is_over_limit && is_all_read => Ending::Whole(None),
            None if is_last && is_all_read => Ending::Whole(self.body.take()),
            _ if is_last => Ending::CutShort,
            _ => return,
        };
        self.stage.set(Stage::Ended);
        App::on_response_whole(request, ending);
    }

    unsafe fn forward(&self, r: *mut ngx_http_request_t) -> ngx_int_t {
        // SAFETY: the request is live.
        unsafe {
            let result = match self.stage.get() {
                _ if self.is_held.get() => AGAIN,
                Stage::Listening => self.forward_copies(r).unwrap_or(ERROR),
                _ => self.forward_rest(r),
            };
            if self.mark_buffered(r) && result == OK { AGAIN } else { result }
        }
    }

    unsafe fn forward_copies(&self, r: *mut ngx_http_request_t) -> Result<ngx_int_t, OutOfMemory> {
        // SAFETY: the request is live, and the pieces are in its pool.
        unsafe {
            let mut result = if c::connection_error((*r).connection) { ERROR } else { push(r) };
            while result != ERROR
                && let Some(piece) = self.waiting.copy_some(r, self.is_within_limit())?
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
        // SAFETY: the request is live. With `error` set, nothing more is written to the connection.
        unsafe {
            self.waiting.discard(r);
            if !self.is_within_limit() && self.stage.get() == Stage::Listening {
                skip_temporary_file(r);
            }
            c::connection_set_error((*r).connection, true);
            let write = (*(*r).connection).write;
            c::cancel_timer(write);
            c::event_set_delayed(write, false);
            c::event_set_timedout(write, false);
            c::event_set_ready(write, true);
            if !(*r).stream.is_null() {
                c::event_set_active(write, false);
            }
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
    unsafe {
        let Some(relay) = exchange_of(r).map(|exchange| &exchange.relay) else { return };
        let connection = (*r).connection;
        let keeps_buffers = relay.stage.get() == Stage::Listening || relay.is_held.get();
        if keeps_buffers && (c::event_timedout((*connection).write) || c::connection_error(connection)) {
            relay.lose_client(r);
        } else if c::connection_buffered(connection) & BUFFERED != 0 && guarded(ERROR, || relay.forward(r)) == ERROR {
            c::connection_set_error(connection, true);
        }
        relay.write_handler.get().inspect(|handler| handler(r));
    }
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

/// What a slow client left in the temporary file may be a gigabyte, which nginx would read back in one go.
unsafe fn skip_temporary_file(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live, and no thread is reading into the buffers. nginx refuses an empty
    // buffer, so each keeps a byte.
    unsafe {
        let pipe = live_upstream(r).filter(|_| !c::request_aio(r)).and_then(|upstream| upstream.pipe.as_ref());
        for mut link in pipe.into_iter().flat_map(|pipe| [pipe.busy, pipe.out]) {
            while let Some(&ngx_chain_t { buf, next }) = link.as_ref() {
                if in_memory(&*buf).is_none() {
                    (*buf).file_pos = (*buf).file_pos.max((*buf).file_last - 1);
                }
                link = next;
            }
        }
    }
}

/// Whether nginx has read the upstream's response to its end. `is_last` says that nginx thinks so.
unsafe fn has_ended(r: *mut ngx_http_request_t, is_last: bool) -> bool {
    // SAFETY: the request is live.
    unsafe {
        let Some(upstream) = (*r).upstream.as_ref().filter(|&upstream| c::upstream_header_sent(upstream)) else {
            return false;
        };
        // FastCGI marks its end, though nginx also takes a closed connection for one.
        let may_just_close = bytes(upstream.schema) != b"fastcgi://";
        match upstream.pipe.as_ref().filter(|_| c::upstream_buffering(upstream)) {
            Some(pipe) => {
                c::pipe_upstream_done(pipe) || may_just_close && c::pipe_upstream_eof(pipe) && pipe.length == -1
            }
            None => is_last && (may_just_close || upstream.length == 0),
        }
    }
}
