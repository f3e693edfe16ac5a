//! Catching `return`, which answers before any phase where limits could run.
//!
//! `return` ends a request inside the rewrite module: with a status that comes back to the wrapper
//! here, or with a response that it sends itself, which the filters hand over. Either is kept until
//! the features have let it pass.

use super::body::{buffers, in_memory};
use super::filters::{self, WatchedBody};
use super::phases::{guarded_handler, run_all};
use super::{DECLINED, DONE, ERROR, Global, OK, OutOfMemory, Phase, Request, guarded, private};
use ngx::ffi::*;
use std::cell::Cell;
use std::ptr::null_mut;

static REWRITE_HANDLER: Global<ngx_http_handler_pt> = Global(Cell::new(None));
/// The request that the rewrite module is working on, if its answer is to be caught.
static REWRITING: Global<*mut ngx_http_request_t> = Global(Cell::new(null_mut()));
/// The body that it has sent for that request, which is in the request's pool.
static SENT: Global<Option<*const [u8]>> = Global(Cell::new(None));

/// What the rewrite module made of a request.
#[derive(Clone, Copy)]
pub(super) enum Returned<'r> {
    Status(ngx_int_t),
    /// Its head is in the request.
    Body(&'r [u8]),
}

pub(super) fn wrap(handler: &mut ngx_http_handler_pt) {
    REWRITE_HANDLER.0.set(handler.replace(rewrite));
}

unsafe extern "C" fn rewrite(r: *mut ngx_http_request_t) -> ngx_int_t {
    let Some(handler) = REWRITE_HANDLER.0.get() else {
        return DECLINED;
    };
    // SAFETY: nginx passes a live request, which the rewrite module's handler never finalizes.
    unsafe {
        let request = Request::from_raw(r);
        let parked = request
            .common_ctx()
            .filter(|_| request.is_main())
            .and_then(|ctx| ctx.returned.take());
        // A client that leaves meanwhile brings the request to a `post_action`.
        if let Some(returned) = parked.filter(|_| !request.is_error_page()) {
            return conclude(r, returned);
        }
        if !(*request.raw_loc_conf::<()>()).catches_return
            || !request.is_main()
            || request.is_error_page()
        {
            return handler(r);
        }
        let before = guarded_handler(r, |request| run_all(request, Phase::Rewrite));
        if before != DECLINED {
            return before;
        }
        REWRITING.0.set(r);
        let (watched, result) = (WatchedBody::new(), handler(r));
        REWRITING.0.set(null_mut());
        drop(watched);
        match (result, SENT.0.take()) {
            (DECLINED | ERROR, _) => result,
            (_, Some(body)) => {
                private::reset_copy_filter(r);
                conclude(r, Returned::Body(&*body))
            }
            (_, None) => conclude(r, Returned::Status(result)),
        }
    }
}

/// # Safety
/// For the phase handler, with its request. The request may be gone when this returns.
unsafe fn conclude<'r>(r: *mut ngx_http_request_t, returned: Returned<'r>) -> ngx_int_t {
    // SAFETY: the caller's promise. No handler of this phase sends an answer or waits for the body,
    // which could end the request here.
    unsafe {
        let request = Request::<'r>::from_raw(r);
        match (
            guarded_handler(r, |request| run_all(request, Phase::Return)),
            returned,
        ) {
            (DECLINED, Returned::Status(status)) => status,
            (DECLINED, Returned::Body(body)) => {
                filters::send(r, body, |r| filters::filter_header(r))
            }
            (DONE, _) => request.common_ctx().map_or(ERROR, |ctx| {
                ctx.returned.set(Some(returned));
                DONE
            }),
            (refusal, _) => {
                request.clear_location();
                refusal
            }
        }
    }
}

#[inline]
pub(super) fn is_rewriting(r: *mut ngx_http_request_t) -> bool {
    REWRITING.0.get() == r
}

/// # Safety
/// For the body filter, with the request that [`is_rewriting`].
pub(super) unsafe fn keep_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: the caller's promise. The copy filter may reuse a buffer once it is marked as sent.
    guarded(ERROR, || unsafe {
        let mut body = SENT
            .0
            .get()
            .map_or(Vec::new(), |earlier| (*earlier).to_vec());
        buffers(chain)
            .filter_map(in_memory)
            .for_each(|part| body.extend_from_slice(part));
        ngx_chain_update_sent(chain, off_t::MAX);
        let kept: Result<_, OutOfMemory> = Request::from_raw(r).pool().copy(&body);
        kept.map_or(ERROR, |kept| {
            SENT.0.set(Some(kept));
            OK
        })
    })
}
