//! Before 1.29, nginx takes an HTTP upstream's 103 for its answer, and the real one for a body.
//! Here it is passed over.
//!
//! Every unsafe function here needs a live request.

use super::{displace, exchange_of};
use crate::nginx::private::upstream::live_upstream;
use crate::nginx::{ERROR, OK, bytes, c};
use ngx::ffi::*;
use std::cell::Cell;

/// The upstream's own functions.
#[derive(Default)]
pub(super) struct Interim {
    read_head: Cell<ngx_http_handler_pt>,
    reinit: Cell<ngx_http_handler_pt>,
}

impl Interim {
    /// After a content handler has run.
    pub unsafe fn skip_interim_heads(&self, r: *mut ngx_http_request_t) {
        // SAFETY: the request is live, and its upstream has read nothing yet.
        unsafe {
            let is_http = live_upstream(r)
                .is_some_and(|upstream| bytes(upstream.schema).starts_with(b"http"));
            if is_http && c::top_early_hints_filter().is_null() {
                displace(&mut (*(*r).upstream).reinit_request, reinit, &self.reinit);
                displace(
                    &mut (*(*r).upstream).process_header,
                    read_head,
                    &self.read_head,
                );
            }
        }
    }
}

unsafe extern "C" fn reinit(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request with an upstream. Nothing here can panic.
    unsafe {
        let Some(interim) = exchange_of(r).map(|exchange| &exchange.interim) else {
            return ERROR;
        };
        let result = interim.reinit.get().map_or(ERROR, |reinit| reinit(r));
        displace(
            &mut (*(*r).upstream).process_header,
            read_head,
            &interim.read_head,
        );
        result
    }
}

unsafe extern "C" fn read_head(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: as for `reinit`. Each round takes a head out of the upstream's buffer.
    unsafe {
        let Some(interim) = exchange_of(r).map(|exchange| &exchange.interim) else {
            return ERROR;
        };
        loop {
            let result = interim.read_head.get().map_or(ERROR, |read| read(r));
            // Past the status line, the upstream puts another function in its place.
            displace(
                &mut (*(*r).upstream).process_header,
                read_head,
                &interim.read_head,
            );
            if result != OK || !matches!((*(*r).upstream).headers_in.status_n, 100 | 102..200) {
                return result;
            }
            if !expect_another_head(r, Some(reinit)) {
                return ERROR;
            }
        }
    }
}

/// Makes an HTTP upstream that has just read an interim head, such as a 103, ready for the next
/// head.
///
/// # Safety
/// The request must be live, with such an upstream. `reinit` is or calls that upstream's own
/// function.
unsafe fn expect_another_head(r: *mut ngx_http_request_t, reinit: ngx_http_handler_pt) -> bool {
    // SAFETY: the request is live, and has an upstream. This is what nginx does before it tries
    // another server.
    unsafe {
        let upstream = (*r).upstream;
        let head = &raw mut (*upstream).headers_in;
        head.write_bytes(0, 1);
        c::upstream_set_keepalive(upstream, false);
        (*head).content_length_n = -1;
        (*head).last_modified_time = -1;
        if let Some(state) = (*upstream).state.as_mut() {
            state.status = 0;
        }
        let init = |list| ngx_list_init(list, (*r).pool, 8, size_of::<ngx_table_elt_t>()) == OK;
        init(&raw mut (*head).headers)
            && init(&raw mut (*head).trailers)
            && reinit.is_some_and(|reinit| reinit(r) == OK)
    }
}
