//! How a response leaves nginx.

use crate::nginx::filters::{next_header, send};
use crate::nginx::{Request, c};
use ngx::ffi::*;

/// Among a connection's `buffered` bits, one that nginx does not use.
pub const SPARE_BUFFERED_BIT: u32 = 0x80;

/// Whether a later filter or the connection still has some of the response.
///
/// # Safety
/// The request must be live.
pub unsafe fn has_unsent_output(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: a live request has a connection. The copy filter comes before this module's.
    unsafe {
        c::connection_buffered((*r).connection) & !SPARE_BUFFERED_BIT != 0
            || c::request_buffered(r) & !NGX_HTTP_COPY_BUFFERED != 0
            || !(*r).postponed.is_null()
    }
}

/// # Safety
/// For the header filter, in place of the next one.
pub unsafe fn replace_built_in_page<'r>(request: Request<'r>, body: &'r [u8]) -> ngx_int_t {
    request.clear_content_length();
    // SAFETY: the head has not gone out, and the body lasts as long as the request.
    unsafe {
        let result = send(request.0, body, next_header);
        // Tells the code that is sending the built-in page to leave its body out.
        c::request_set_header_only(request.0, true);
        result
    }
}

/// For a head that is held back: its body passes the copy and range filters before later ones can
/// instruct them.
///
/// # Safety
/// The request must be live.
pub unsafe fn prepare_for_any_filter(r: *mut ngx_http_request_t) {
    // SAFETY: it only sets flags of the live request.
    unsafe {
        c::request_set_filter_need_temporary(r, true);
        c::request_set_filter_need_in_memory(r, true);
        c::request_set_allow_ranges(r, false);
    }
}

impl Request<'_> {
    /// Whether a subrequest, such as a mirror, may go on after the response.
    #[inline]
    pub(in crate::nginx) fn is_shared(self) -> bool {
        // SAFETY: the request is live.
        unsafe { c::request_count(self.0) > 1 }
    }

    /// Keeps `error_page` from replacing the error that is about to be returned.
    pub fn forgo_error_page(self) {
        // SAFETY: the request is live.
        unsafe { c::request_set_error_page(self.0, true) }
    }
}
