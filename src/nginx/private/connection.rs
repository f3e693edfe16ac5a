//! Whether a client is still there, in each version of HTTP.

use crate::nginx::c;
use ngx::ffi::*;

/// As a request's `http_version`. Older headers do not name it.
const HTTP_3: ngx_uint_t = 3000;

/// Whether the client has cancelled its HTTP/3 stream, which shows on the write event alone.
///
/// # Safety
/// The request must be live.
pub unsafe fn is_cancelled_stream(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection with both events.
    unsafe { (*r).http_version == HTTP_3 && c::event_error((*(*r).connection).write) }
}

/// Whether nginx knows that the client is gone, or has not read for `send_timeout`.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_failed_client(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection.
    unsafe {
        c::connection_error((*r).connection)
            || c::connection_timedout((*r).connection)
            || is_cancelled_stream(r)
    }
}

/// Whether the event tells of a client that is gone, or that has not read for `send_timeout`.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_client_left(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection with both events.
    unsafe {
        let connection = (*r).connection;
        let write = (*connection).write;
        // A QUIC connection that closes orders its streams to end their requests at once, and then
        // waits for them. `worker_shutdown_timeout` gives the same order without the event's error.
        let is_quic_closed = (*r).http_version == HTTP_3
            && c::event_error((*connection).read)
            && c::connection_close(connection);
        if (*r).http_version == HTTP_3 {
            // A stream's reset sets it too, and must not make a later shutdown look like the
            // connection's close.
            c::event_set_error((*connection).read, false);
            if is_quic_closed {
                c::connection_set_close(connection, false);
            }
        }
        let has_timed_out = c::event_timedout(write) && !c::event_delayed(write);
        is_quic_closed || has_timed_out || c::connection_error(connection) || is_cancelled_stream(r)
    }
}

/// Has nginx take a client that has left for one that is there and always ready.
///
/// # Safety
/// The request must be a live main one, and from now on nothing may be written to its connection.
pub unsafe fn feign_ready_client(r: *mut ngx_http_request_t) {
    // SAFETY: a live request has a connection with both events. Nothing more is sent, so false
    // flags cannot lead to a write.
    unsafe {
        let write = (*(*r).connection).write;
        c::connection_set_error((*r).connection, false);
        // Before the head, a delay is a limit's, and leaving must not end it.
        if c::request_header_sent(r) || !c::event_delayed(write) {
            c::cancel_timer(write);
            c::event_set_delayed(write, false);
            c::event_set_timedout(write, false);
        }
        if c::request_header_sent(r) {
            // An include whose frames never go out would keep the turn to write for ever.
            (*(*r).connection).data = r.cast();
        }
        c::event_set_error(write, false);
        c::event_set_ready(write, true);
        if !(*r).stream.is_null() {
            c::event_set_active(write, false);
        }
    }
}

/// Whether HTTP/2 frames that are still queued point into the response's buffers.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_queued_frames(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: it only reads fields of the live request and its connection. The bit is from the last
    // write, and stays when the frames have gone.
    unsafe {
        c::connection_buffered((*r).connection) & NGX_HTTP_V2_BUFFERED != 0
            && !c::request_has_sent_frames(r)
    }
}

/// Has nginx wait for queued frames as it does for any slow client, for at most `send_timeout`.
///
/// # Safety
/// The request must be live, with queued frames.
pub unsafe fn wait_for_frames(r: *mut ngx_http_request_t) {
    // SAFETY: a stream's events are only flags, and these are the ones that HTTP/2 sets.
    unsafe {
        c::event_set_ready((*(*r).connection).write, false);
        c::event_set_active((*(*r).connection).write, true);
    }
}
