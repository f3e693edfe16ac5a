//! The module's place in the chains that responses and request bodies pass through.

use super::body::{buffers, size_of_buffer};
use super::private::exchange;
use super::private::output::{has_unsent_output, replace_built_in_page};
use super::private::rewrite::{is_rewriting, keep_body};
use super::{ERROR, OK, OutOfMemory, Request, Stop, c, guarded, observer};
use ngx::ffi::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What goes out after a response's headers.
#[derive(Clone, Copy)]
pub enum Filtered<'r> {
    Unchanged,
    /// This, in place of nginx's built-in error page.
    Body(&'r [u8]),
    /// Nothing, not even an empty body: gRPC's "trailers only".
    HeadersOnly,
}

type HeaderFilter = unsafe extern "C" fn(*mut ngx_http_request_t) -> ngx_int_t;
type BodyFilter = unsafe extern "C" fn(*mut ngx_http_request_t, *mut ngx_chain_t) -> ngx_int_t;

static mut NEXT_HEADER: HeaderFilter = no_header_filter;
static mut NEXT_EARLY_HINTS: ngx_http_output_header_filter_pt = None;
static mut NEXT_BODY: BodyFilter = no_body_filter;
static mut NEXT_REQUEST_BODY: ngx_http_request_body_filter_pt = None;
static WATCHED_BODIES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn no_header_filter(_: *mut ngx_http_request_t) -> ngx_int_t {
    ERROR
}

extern "C" fn no_body_filter(_: *mut ngx_http_request_t, _: *mut ngx_chain_t) -> ngx_int_t {
    ERROR
}

/// While there is none of these, the body filter need not look at any request.
pub(super) struct WatchedBody(());

impl WatchedBody {
    pub fn new() -> Self {
        WATCHED_BODIES.fetch_add(1, Relaxed);
        Self(())
    }

    #[inline]
    pub fn any() -> bool {
        WATCHED_BODIES.load(Relaxed) != 0
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        WATCHED_BODIES.fetch_sub(1, Relaxed);
    }
}

/// # Safety
/// Only during postconfiguration, when nginx builds the chains anew. They are global, so this must
/// not depend on the configuration: a reload that fails later leaves them to the old one.
pub(super) unsafe fn install() {
    // SAFETY: no filter runs while nginx's thread reads a configuration.
    unsafe {
        NEXT_HEADER = ngx_http_top_header_filter.unwrap_or(no_header_filter);
        ngx_http_top_header_filter = Some(filter_header);
        NEXT_BODY = ngx_http_top_body_filter.unwrap_or(no_body_filter);
        ngx_http_top_body_filter = Some(filter_body);
        NEXT_REQUEST_BODY = ngx_http_top_request_body_filter;
        ngx_http_top_request_body_filter = Some(filter_request_body);
        if let Some(top) = c::top_early_hints_filter().as_mut() {
            NEXT_EARLY_HINTS = top.replace(filter_early_hints);
        }
    }
}

#[inline]
pub(super) unsafe fn next_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: it is the next filter's turn with this request.
    unsafe { NEXT_HEADER(r) }
}

#[inline]
pub(super) unsafe fn next_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: it is the next filter's turn with this request.
    unsafe { NEXT_BODY(r, chain) }
}

pub(super) unsafe extern "C" fn filter_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. Nothing here can panic.
    unsafe {
        if is_rewriting(r) || Request::from_raw(r).common_ctx().is_some() {
            filter_watched_header(r)
        } else {
            next_header(r)
        }
    }
}

#[cold]
unsafe extern "C" fn filter_watched_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the request is live, and filters do not free it.
    guarded(ERROR, || unsafe {
        let request = Request::from_raw(r);
        if is_rewriting(r) {
            return OK;
        }
        if !request.is_head_observed() {
            return next_header(r);
        }
        if !request.is_main() {
            request.note_denial();
            return exchange::pass_subrequests_header(r);
        }
        match observer::show_head(request) {
            Ok(Filtered::Unchanged) => observer::after_head(request, exchange::pass_header(r)),
            Ok(Filtered::HeadersOnly) => {
                (*r).headers_out.content_length_n = 0;
                c::request_set_header_only(r, true);
                next_header(r)
            }
            Ok(Filtered::Body(body)) => replace_built_in_page(request, body),
            Err(OutOfMemory) => ERROR,
        }
    })
}

/// nginx gives a call up if it cannot send the hints, so a call that must outlive its client sends
/// none.
unsafe extern "C" fn filter_early_hints(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. Nothing here can panic.
    unsafe {
        if exchange::exchange_of(r).is_some() {
            return OK;
        }
        NEXT_EARLY_HINTS.map_or(OK, |next| next(r))
    }
}

unsafe extern "C" fn filter_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request and a part of its response. Nothing here can panic.
    unsafe {
        if WatchedBody::any() {
            filter_watched_body(r, chain)
        } else {
            next_body(r, chain)
        }
    }
}

#[cold]
unsafe extern "C" fn filter_watched_body(
    r: *mut ngx_http_request_t,
    chain: *mut ngx_chain_t,
) -> ngx_int_t {
    // SAFETY: as for `filter_body`.
    guarded(ERROR, || unsafe {
        let request = Request::from_raw(r);
        if is_rewriting(r) {
            return keep_body(r, chain);
        }
        let pass = |chain| observer::show_body(request, chain, || exchange::pass_body(r, chain));
        match request.editor() {
            Some(editor) => editor.edit(request, chain, |left| {
                left.map_or_else(|| exchange::pass_nothing(r), pass)
            }),
            None => pass(chain),
        }
    })
}

/// Has later filters send what they still have. nginx logs an alert if they have nothing.
///
/// # Safety
/// For the body filter, in place of the next one.
pub(super) unsafe fn push(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: the request is live, and it is the next filter's turn.
    unsafe {
        if has_unsent_output(r) {
            next_body(r, std::ptr::null_mut())
        } else {
            OK
        }
    }
}

/// Sends the headers and a whole body.
///
/// # Safety
/// The request must be live and unanswered, and `body` must last as long as it does.
pub(super) unsafe fn send(
    r: *mut ngx_http_request_t,
    body: &[u8],
    send_header: unsafe fn(*mut ngx_http_request_t) -> ngx_int_t,
) -> ngx_int_t {
    // SAFETY: the request is unanswered, and the body lasts as long as it does. Zeros are an empty
    // buffer, and `memory` marks it read-only.
    unsafe {
        let Ok(buffer) = Request::from_raw(r)
            .pool()
            .put(std::mem::zeroed::<ngx_buf_t>())
        else {
            return ERROR;
        };
        if !body.is_empty() {
            buffer.pos = body.as_ptr().cast_mut();
            buffer.last = buffer.pos.add(body.len());
            c::buffer_set_memory(buffer, true);
        }
        c::buffer_end_response(buffer);
        (*r).headers_out.content_length_n = body.len() as off_t;
        let result = send_header(r);
        if result == ERROR || result > OK || c::request_header_only(r) {
            return result;
        }
        ngx_http_output_filter(
            r,
            &mut ngx_chain_t {
                buf: buffer,
                next: std::ptr::null_mut(),
            },
        )
    }
}

unsafe extern "C" fn filter_request_body(
    r: *mut ngx_http_request_t,
    chain: *mut ngx_chain_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request and the part of its body that has just arrived.
    unsafe {
        let check =
            || Request::from_raw(r).check_body_cap(|| buffers(chain).map(size_of_buffer).sum());
        if let Err(Stop::Fail(status)) = guarded(Err(Stop::Fail(500)), check) {
            // The client is still sending, and must get to read the answer.
            c::request_set_keepalive(r, false);
            c::request_set_lingering_close(r, true);
            return status as ngx_int_t;
        }
        NEXT_REQUEST_BODY.map_or(ERROR, |next| next(r, chain))
    }
}
