//! Catching `return`, which answers before any phase where limits could run.
//!
//! `return` ends a request inside the rewrite module: with a status that comes back to the wrapper
//! here, or with a response that it sends itself, which the header filter sees.

use super::phases::{Global, run};
use super::{App, Conf, DECLINED, Module, Request, Step, guarded};
use ngx::ffi::{ngx_array_t, ngx_http_handler_pt, ngx_http_request_t, ngx_http_script_return_code, ngx_int_t};
use std::cell::Cell;
use std::ptr::null_mut;

pub(super) static REWRITE_HANDLER: Global<ngx_http_handler_pt> = Global(Cell::new(None));
/// The request that the rewrite module is working on, if any.
static REWRITING: Global<*mut ngx_http_request_t> = Global(Cell::new(null_mut()));

impl Conf<'_> {
    /// Whether the block that is being merged has a `return`, also one inside an `if`.
    pub fn has_return(&self) -> bool {
        let Some(conf) = self.location_of(c"ngx_http_rewrite_module") else { return false };
        // SAFETY: that module's configuration starts with its script, which is null or an array of
        // bytes. Each instruction is aligned, and starts with its function. Instructions have
        // padding, which is why libc does the comparing.
        unsafe {
            let Some(script) = (*conf.cast::<*const ngx_array_t>()).as_ref() else { return false };
            let wanted = ngx_http_script_return_code as *const () as usize;
            let is_return = |offset| {
                libc::memcmp(script.elts.byte_add(offset), (&raw const wanted).cast(), size_of::<usize>()) == 0
            };
            (0..script.nelts / size_of::<usize>()).any(|word| is_return(word * size_of::<usize>()))
        }
    }
}

pub(super) unsafe extern "C" fn rewrite(r: *mut ngx_http_request_t) -> ngx_int_t {
    let Some(handler) = REWRITE_HANDLER.0.get() else { return DECLINED };
    // SAFETY: nginx passes a live request, which the rewrite module's handler never finalizes.
    unsafe {
        let before = run(r, App::before_rewrite);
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

/// The status that replaces a `return`, if the module refuses it. Asks at most once.
#[cold]
pub(super) fn check_return(request: Request<'_>) -> Option<ngx_int_t> {
    if REWRITING.0.replace(null_mut()) != request.0 || !request.is_main() {
        return None;
    }
    let Err(Step::Fail(status)) = guarded(Err(Step::Fail(500)), || App::on_return(request)) else { return None };
    request.clear_location();
    Some(status as ngx_int_t)
}
