//! Catching `return`, which answers before any phase where limits could run.
//!
//! `return` ends a request inside the rewrite module: with a status that comes back to the wrapper
//! here, or with a response that it sends itself, which the header filter sees.

use super::phases::{guarded_handler, run_all};
use super::{DECLINED, Global, Phase, Request, Step, guarded};
use ngx::ffi::{ngx_http_handler_pt, ngx_http_request_t, ngx_int_t};
use std::cell::Cell;
use std::ptr::null_mut;

static REWRITE_HANDLER: Global<ngx_http_handler_pt> = Global(Cell::new(None));
/// The request that the rewrite module is working on, if any.
static REWRITING: Global<*mut ngx_http_request_t> = Global(Cell::new(null_mut()));

pub(super) fn wrap(handler: &mut ngx_http_handler_pt) {
    REWRITE_HANDLER.0.set(handler.replace(rewrite));
}

unsafe extern "C" fn rewrite(r: *mut ngx_http_request_t) -> ngx_int_t {
    let Some(handler) = REWRITE_HANDLER.0.get() else { return DECLINED };
    // SAFETY: nginx passes a live request, which the rewrite module's handler never finalizes.
    unsafe {
        let before = guarded_handler(r, |request| run_all(request, Phase::Rewrite));
        if before != DECLINED {
            return before;
        }
        REWRITING.0.set(r);
        let result = handler(r);
        if result == DECLINED {
            REWRITING.0.set(null_mut());
            return result;
        }
        check_return(Request::from_raw(r)).unwrap_or(result)
    }
}

#[inline]
pub(super) fn is_rewriting() -> bool {
    !REWRITING.0.get().is_null()
}

/// The status that replaces a `return`, if a feature refuses it. Asks at most once.
#[cold]
pub(super) fn check_return(request: Request<'_>) -> Option<ngx_int_t> {
    if REWRITING.0.replace(null_mut()) != request.0 || !request.is_main() {
        return None;
    }
    let Err(Step::Fail(status)) = guarded(Err(Step::Fail(500)), || run_all(request, Phase::Return)) else {
        return None;
    };
    request.clear_location();
    Some(status as ngx_int_t)
}
