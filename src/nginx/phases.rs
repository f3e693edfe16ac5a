//! The module's place in nginx's request phases, and the ways to hold a request up there.

use super::park::park;
use super::rewrite::{REWRITE_HANDLER, rewrite};
use super::{App, Conf, DECLINED, DONE, ERROR, Module, OK, OutOfMemory, Request, c, guarded};
use ngx::ffi::*;
use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Around the rewrite module, for [`Module::on_return`].
    Rewrite,
    BeforeAccess,
    AfterAccess,
    Log,
}

/// `Ok` lets the request go on.
pub type Flow = Result<(), Step>;

/// What becomes of a request that does not go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Call the handler again after so many milliseconds, or when a [`Waker`](super::Waker) says so.
    /// 0 only lets the other requests have their turn.
    Wait(u64),
    /// The handler has sent the response, and this is what nginx's filters made of it.
    Answered(ngx_int_t),
    /// Call the handler again once the body is there.
    ReadBody,
    /// End with nginx's error handling for this status.
    Fail(u16),
}

impl From<OutOfMemory> for Step {
    fn from(_: OutOfMemory) -> Self {
        Self::Fail(500)
    }
}

/// A static that only nginx's thread touches.
pub(super) struct Global<T>(pub Cell<T>);

// SAFETY: the statics of this type are private to code that runs on nginx's thread.
unsafe impl<T> Sync for Global<T> {}

impl Conf<'_> {
    /// Has the module's handler for `phase` called. For [`Module::install`].
    pub fn join_phase(&self, phase: Phase) -> Result<(), OutOfMemory> {
        let (index, handler): (_, unsafe extern "C" fn(_) -> _) = match phase {
            Phase::Rewrite => (ngx_http_phases_NGX_HTTP_REWRITE_PHASE, rewrite),
            Phase::BeforeAccess => (ngx_http_phases_NGX_HTTP_PREACCESS_PHASE, before_access),
            Phase::AfterAccess => (ngx_http_phases_NGX_HTTP_PRECONTENT_PHASE, after_access),
            Phase::Log => (ngx_http_phases_NGX_HTTP_LOG_PHASE, log),
        };
        // SAFETY: during postconfiguration the phases are arrays of handlers that modules may change.
        unsafe {
            let array = &mut (*self.core_main()).phases[index as usize].handlers;
            if phase == Phase::Rewrite {
                // The rewrite module is the first to join its phase.
                if let Some(first) = array
                    .as_slice_mut::<ngx_http_handler_pt>()
                    .first_mut()
                    .filter(|_| self.has_module(c"ngx_http_rewrite_module"))
                {
                    REWRITE_HANDLER.0.set(first.replace(handler));
                }
                return Ok(());
            }
            *ngx_array_push(array).cast::<ngx_http_handler_pt>().as_mut().ok_or(OutOfMemory)? = Some(handler);
            // Handlers run last to first. Before access, ours must follow realip; after it, precede try_files.
            if phase == Phase::BeforeAccess {
                array.as_slice_mut::<ngx_http_handler_pt>().rotate_right(1);
            }
        }
        Ok(())
    }
}

unsafe extern "C" fn before_access(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    unsafe { run(r, App::before_access) }
}

unsafe extern "C" fn after_access(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    unsafe { run(r, App::after_access) }
}

unsafe extern "C" fn log(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    if request.is_main() {
        guarded((), || App::on_response_end(request));
    }
    OK
}

/// # Safety
/// For a phase handler, with its request. The request may be gone when this returns.
#[inline(always)]
pub(super) unsafe fn run(r: *mut ngx_http_request_t, handler: impl FnOnce(Request<'_>) -> Flow) -> ngx_int_t {
    // SAFETY: the handler's borrows end before the step, which may finalize the request, is taken.
    unsafe {
        let request = Request::from_raw(r);
        if !request.is_main() {
            return DECLINED;
        }
        match guarded(Err(Step::Fail(500)), || handler(request)) {
            Ok(()) => DECLINED,
            Err(step) => take(r, step),
        }
    }
}

#[cold]
pub(super) unsafe fn take(r: *mut ngx_http_request_t, step: Step) -> ngx_int_t {
    // SAFETY: as for `run`.
    unsafe {
        match step {
            Step::Answered(result) => {
                ngx_http_finalize_request(r, result);
                DONE
            }
            Step::Fail(status) => status as ngx_int_t,
            Step::Wait(milliseconds) => park(r, milliseconds),
            Step::ReadBody => match ngx_http_read_client_request_body(r, Some(body_is_read)) {
                error @ (300.. | ERROR) => error,
                _ => {
                    // Reading took a reference to the request, which this gives back.
                    ngx_http_finalize_request(r, DONE);
                    DONE
                }
            },
        }
    }
}

unsafe extern "C" fn body_is_read(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes the live request, whose phases stopped at our handler.
    unsafe {
        // A later location may send the body again, so its file must outlast the first upstream.
        c::request_set_preserve_body(r, true);
        (*r).write_event_handler = Some(ngx_http_core_run_phases);
        ngx_http_core_run_phases(r);
    }
}
