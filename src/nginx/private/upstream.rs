//! What an upstream has done with a request.

use crate::nginx::{bytes, c, string};
use ngx::ffi::*;

/// The upstream that is at work on the request.
///
/// # Safety
/// The request must be live, and the borrow must end before the next call into nginx.
pub unsafe fn live_upstream<'a>(r: *mut ngx_http_request_t) -> Option<&'a ngx_http_upstream_t> {
    // SAFETY: a live request's `upstream` is null or in its pool.
    unsafe { (*r).upstream.as_ref() }.filter(|upstream| !upstream.cleanup.is_null())
}

/// The status that one try at an upstream got, if it got a whole head.
pub fn status_of_try(state: &ngx_http_upstream_state_t) -> Option<u16> {
    (state.status != 0 && state.header_time != ngx_msec_t::MAX).then_some(state.status as u16)
}

/// nginx puts an empty entry between the tries of one upstream and those of the next.
pub fn is_between_upstreams(state: &ngx_http_upstream_state_t) -> bool {
    state.peer.is_null() && state.connect_time == 0
}

/// After early hints, nginx leaves 103 as the status of the try. This puts the final one in its
/// place.
///
/// # Safety
/// The request must be live.
pub unsafe fn note_final_status(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live. `state` is null or the latest of the request's tries.
    unsafe {
        if let Some(upstream) = (*r).upstream.as_ref()
            && let Some(state) = upstream.state.as_mut()
            && status_of_try(state) == Some(103)
        {
            state.status = upstream.headers_in.status_n;
        }
    }
}

/// Fills in the figures of a running try, as nginx does only when it ends one.
///
/// # Safety
/// The request must be live.
pub unsafe fn note_end_of_try(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live. A live upstream's state and connection are null or its own.
    unsafe {
        if let Some(upstream) = live_upstream(r)
            && let Some(state) = upstream.state.as_mut()
            && let Some(connection) = upstream.peer.connection.as_ref()
        {
            state.bytes_sent = connection.sent;
            state.response_time = ngx_current_msec.wrapping_sub(upstream.start_time);
        }
    }
}

/// Only HTTP/2 can have both a length and trailers, and only its upstreams preserve their output.
///
/// # Safety
/// The request must be live.
pub unsafe fn may_add_trailers_to_length(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live upstream has its configuration, which outlasts the request.
    unsafe {
        live_upstream(r).is_some_and(|upstream| {
            c::upstream_conf_preserve_output(upstream.conf)
                && c::upstream_conf_pass_trailers(upstream.conf)
        })
    }
}

/// Whether nginx has read the upstream's response to its end. `is_last` says that nginx thinks so.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_read_response(r: *mut ngx_http_request_t, is_last: bool) -> bool {
    // SAFETY: a live request's upstream and that one's pipe are null or in its pool.
    unsafe {
        let Some(upstream) = (*r).upstream.as_ref() else {
            return false;
        };
        if !c::upstream_header_sent(upstream) {
            return false;
        }
        // FastCGI marks its end, though nginx also takes a closed connection for one.
        let may_just_close = bytes(upstream.schema) != b"fastcgi://";
        match upstream.pipe.as_ref() {
            Some(pipe) if c::upstream_buffering(upstream) => {
                c::pipe_upstream_done(pipe)
                    || may_just_close && c::pipe_upstream_eof(pipe) && pipe.length == -1
            }
            _ => is_last && (may_just_close || upstream.length == 0),
        }
    }
}

/// Whether the upstream that began the response has been given up. No last buffer follows then.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_ended_upstream(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request's `upstream` is null or in its pool.
    unsafe {
        (*r).upstream
            .as_ref()
            .is_some_and(|it| c::upstream_header_sent(it))
            && live_upstream(r).is_none()
    }
}

/// The upstream module's way to put a header into the fields where later filters look for it, which
/// differ between versions. `None` for a header that has no such field, or whose handler needs an
/// upstream.
pub fn header_copier<'r>(
    r: &'r ngx_http_request_t,
    name: &[u8],
) -> Option<&'r ngx_http_upstream_header_t> {
    use ngx::http::{HttpModuleMainConf, NgxHttpUpstreamModule};
    const INDEXED: [&str; 6] = [
        "cache-control",
        "content-encoding",
        "content-type",
        "etag",
        "expires",
        "server",
    ];
    let known = INDEXED
        .into_iter()
        .find(|known| name.eq_ignore_ascii_case(known.as_bytes()))?;
    let known = string(known.as_bytes());
    let copiers = (&raw const NgxHttpUpstreamModule::main_conf(r)?.headers_in_hash).cast_mut();
    // SAFETY: nginx only reads the hash and the name, and the hash holds these.
    unsafe {
        let key = ngx_hash_key(known.data, known.len);
        let found = ngx_hash_find(copiers, key, known.data, known.len);
        found.cast::<ngx_http_upstream_header_t>().as_ref()
    }
}
