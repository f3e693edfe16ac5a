//! Catching `return`, which answers before any phase where limits could run.
//!
//! `return` ends a request inside the rewrite module: with a status that comes back to the wrapper
//! here, or with a response that it sends itself, which the filters hand over. Either is kept until
//! the features have let it pass.

use crate::nginx::body::{buffers, in_memory};
use crate::nginx::filters::{self, WatchedBody};
use crate::nginx::phases::{guarded_handler, run_all};
use crate::nginx::{Conf, DECLINED, DONE, ERROR, OK, Phase, Request, c, guarded};
use limit_id_policy::admission::Arrival;
use ngx::ffi::*;

use std::ptr::null_mut;

unsafe extern "C" {
    // Every nginx with HTTP has it.
    static mut ngx_http_copy_filter_module: ngx_module_t;
}

static mut REWRITE_HANDLER: ngx_http_handler_pt = None;
/// The request that the rewrite module is working on, if its answer is to be caught.
static mut REWRITING: *mut ngx_http_request_t = null_mut();
/// The body that it has sent for that request, which is in the request's pool.
static mut SENT: Option<*const [u8]> = None;

/// What the rewrite module made of a request.
#[derive(Clone, Copy)]
pub enum Returned<'r> {
    Status(ngx_int_t),
    /// Its head is in the request.
    Body(&'r [u8]),
}

/// # Safety
/// Only during postconfiguration.
pub unsafe fn wrap(conf: &Conf<'_>) {
    // SAFETY: modules may now change the phases' arrays of handlers, and none of them is running.
    unsafe {
        let phase =
            &mut (*conf.core_main()).phases[ngx_http_phases_NGX_HTTP_REWRITE_PHASE as usize];
        if conf.location_of(c"ngx_http_rewrite_module").is_some()
            && let [first, ..] = phase.handlers.as_slice_mut::<ngx_http_handler_pt>()
        {
            REWRITE_HANDLER = first.replace(rewrite);
        }
    }
}

unsafe extern "C" fn rewrite(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, which the rewrite module's handler never finalizes.
    unsafe {
        let Some(handler) = REWRITE_HANDLER else {
            return DECLINED;
        };
        let request = Request::from_raw(r);
        if !request.is_main() {
            return handler(r);
        }
        let parked = request.common_ctx().and_then(|ctx| ctx.returned.take());
        // A client that leaves meanwhile brings the request to a `post_action`.
        if let Some(returned) = parked
            && request.arrival() != Arrival::AfterResponse
        {
            return conclude(r, returned);
        }
        if !(*request.raw_loc_conf::<()>()).catches_return
            || request.arrival() == Arrival::AfterResponse
        {
            return handler(r);
        }
        let before = guarded_handler(r, |request| run_all(request, Phase::Rewrite));
        if before != DECLINED {
            return before;
        }
        let watched = WatchedBody::new();
        REWRITING = r;
        let result = handler(r);
        REWRITING = null_mut();
        drop(watched);
        match (result, (&raw mut SENT).replace(None)) {
            (DECLINED | ERROR, _) => result,
            (_, Some(body)) => {
                reset_copy_filter(r);
                conclude(r, Returned::Body(&*body))
            }
            (_, None) => conclude(r, Returned::Status(result)),
        }
    }
}

/// # Safety
/// For the phase handler, with its request. The request may be gone when this returns.
unsafe fn conclude<'r>(r: *mut ngx_http_request_t, returned: Returned<'r>) -> ngx_int_t {
    // SAFETY: the request is live. No handler of this phase sends an answer or waits for the body,
    // which could end the request here.
    unsafe {
        let request = Request::<'r>::from_raw(r);
        let result = guarded_handler(r, |request| run_all(request, Phase::Return));
        match (result, returned) {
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

/// # Safety
/// Only on nginx's thread.
#[inline]
pub unsafe fn is_rewriting(r: *mut ngx_http_request_t) -> bool {
    // SAFETY: no other thread writes it.
    unsafe { REWRITING == r }
}

/// # Safety
/// For the body filter, with the request that [`is_rewriting`].
pub unsafe fn keep_body(r: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: the request and the chain are live. The copy filter may reuse a buffer once it is
    // marked as sent.
    guarded(ERROR, || unsafe {
        let mut body = SENT.map_or(Vec::new(), |earlier| (*earlier).to_vec());
        for part in buffers(chain).filter_map(in_memory) {
            body.extend_from_slice(part);
        }
        ngx_chain_update_sent(chain, off_t::MAX);
        let Ok(kept) = Request::from_raw(r).pool().copy(&body) else {
            return ERROR;
        };
        SENT = Some(kept);
        OK
    })
}

/// Has the copy filter take the next body for the request's first, and ask anew what later filters
/// need.
///
/// # Safety
/// The request must be live, and all that the filter has passed on must be marked as sent.
unsafe fn reset_copy_filter(r: *mut ngx_http_request_t) {
    // SAFETY: the request is live. A request has a place for each module's context.
    unsafe { *(*r).ctx.add(ngx_http_copy_filter_module.ctx_index) = null_mut() }
}

impl Conf<'_> {
    /// What the rewrite module's directives compile to in the block that is being merged.
    pub(super) fn rewrite_script(&self) -> Option<&ngx_array_t> {
        let conf = self.location_of(c"ngx_http_rewrite_module")?;
        // SAFETY: that module's configuration starts with its script, which is null or an array of
        // bytes.
        unsafe { (*conf.cast::<*const ngx_array_t>()).as_ref() }
    }

    /// Whether the rewrite module may answer in this block, by `return` or by a `rewrite` that
    /// redirects.
    pub fn may_return(&self) -> bool {
        // SAFETY: it only gives the address of a function, or null.
        let end_of_rewrite = unsafe { c::end_of_rewrite() };
        self.has_return()
            || end_of_rewrite.is_some_and(|function| self.has_instruction(function as *const ()))
    }

    /// Whether the block has a `return`, also one inside an `if`.
    pub fn has_return(&self) -> bool {
        self.has_instruction(ngx_http_script_return_code as *const ())
    }

    fn has_instruction(&self, function: *const ()) -> bool {
        // SAFETY: it is the rewrite module's script, and the places are within it.
        self.rewrite_script()
            .is_some_and(|script| unsafe { places(script).any(|it| holds(it, function)) })
    }
}

/// The words of a script at which an instruction may start. It leaves out those that nginx writes
/// only in part, because what an earlier configuration has left in them can look like a function.
///
/// # Safety
/// The script must be the rewrite module's.
pub(super) unsafe fn places(script: &ngx_array_t) -> impl Iterator<Item = *mut *const ()> {
    const WORD: usize = size_of::<usize>();
    let (first, count) = (script.elts.cast::<*const ()>(), script.nelts / WORD);
    // SAFETY: it only gives the address of a function, or null.
    let end_of_rewrite = unsafe { c::end_of_rewrite() };
    let mut next = 0;
    std::iter::from_fn(move || {
        // SAFETY: each instruction is aligned, starts with its function, and is whole.
        unsafe {
            let place = (next < count).then(|| first.add(next))?;
            next += if holds(place, ngx_http_script_copy_code as *const ()) {
                let text = (*place.cast::<ngx_http_script_copy_code_t>()).len;
                (size_of::<ngx_http_script_copy_code_t>() + text).div_ceil(WORD)
            } else if end_of_rewrite.is_some_and(|it| holds(place, it as *const ())) {
                // A word of flags follows.
                2
            } else {
                1
            };
            Some(place)
        }
    })
}

/// # Safety
/// `word` must be within a script.
pub(super) unsafe fn holds(word: *const *const (), function: *const ()) -> bool {
    // SAFETY: both can be read. Other modules' instructions may have padding, which is why libc does
    // the comparing.
    unsafe {
        libc::memcmp(
            word.cast(),
            (&raw const function).cast(),
            size_of::<usize>(),
        ) == 0
    }
}
