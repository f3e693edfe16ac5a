//! The features' handlers in nginx's request phases.

use super::module::LocConf;
use super::private::park::{Until, park};
use super::private::rewrite;
use super::{Conf, DECLINED, DONE, OutOfMemory, Request, guarded, observer};
use ngx::ffi::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Before the rewrite module, in a block that has asked for [`Self::Return`].
    Rewrite,
    /// `return` is about to answer, in a block that has asked for this. [`Step::Fail`] replaces
    /// that answer. The body can no longer be waited for.
    Return,
    /// After realip.
    Preaccess,
    /// After `auth_request_set`, and before `try_files`.
    Precontent,
}

/// `Ok` lets the request go on.
pub type Flow = Result<(), Stop>;

/// What becomes of a request that does not go on. It fits a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The same handler is called again afterwards.
    Park(Until),
    /// The handler has sent the response, and this is what nginx's filters made of it.
    Answered(i32),
    /// End with nginx's error handling for this status.
    Fail(u16),
}

impl From<OutOfMemory> for Stop {
    fn from(_: OutOfMemory) -> Self {
        Self::Fail(500)
    }
}

struct Handler {
    phase: Phase,
    feature: u32,
    for_rust: fn(Request<'_>) -> Flow,
    for_nginx: ngx_http_handler_pt,
}

#[derive(Default)]
pub(super) struct Handlers {
    /// By feature.
    list: Vec<Handler>,
    needs_log_phase: bool,
}

impl Conf<'_> {
    /// Has a function called for every main request, in every location, so it must check that it
    /// has work there. As in nginx, handlers run last to first. A feature has one handler in each
    /// phase, however often it asks.
    pub fn add_handler<H: Fn(Request<'_>) -> Flow + Copy + 'static>(
        &mut self,
        phase: Phase,
        _handler: H,
    ) {
        if phase == Phase::Return {
            // SAFETY: `create_location` made it, and nothing else borrows this field.
            unsafe { (*self.raw_loc_conf::<LocConf<()>>()).catches_return = true };
        }
        let feature = self.feature;
        let list = &mut self.common_mut().handlers.list;
        if list
            .iter()
            .any(|known| known.phase == phase && known.feature == feature)
        {
            return;
        }
        list.push(Handler {
            phase,
            feature,
            // SAFETY: `_handler` is a value of the type.
            for_rust: |request| unsafe { function::<H>() }(request),
            for_nginx: Some(handle::<H>),
        });
        list.sort_by_key(|handler| handler.feature);
    }

    /// Lets features observe that a request is logged.
    pub fn need_log_phase(&mut self) {
        self.common_mut().handlers.needs_log_phase = true;
    }
}

/// # Safety
/// A value of the type must have existed.
#[inline]
pub(super) unsafe fn function<H: Copy>() -> H {
    const {
        assert!(
            size_of::<H>() == 0,
            "nginx has no place for what a closure captures"
        )
    };
    // SAFETY: a type without a size has one value, and this one may be copied.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Only during postconfiguration, when the phases are arrays of handlers that modules may change.
pub(super) unsafe fn install(conf: &Conf<'_>) -> Result<(), OutOfMemory> {
    let push = |phase: ngx_http_phases, handler: ngx_http_handler_pt| {
        // SAFETY: each phase is an array of handlers, and the new entry is ours to fill.
        unsafe {
            let array = &mut (*conf.core_main()).phases[phase as usize].handlers;
            let entry = ngx_array_push(array).cast::<ngx_http_handler_pt>();
            *entry.as_mut().ok_or(OutOfMemory)? = handler;
            Ok(array.as_slice_mut::<ngx_http_handler_pt>())
        }
    };
    let handlers = &conf.common().handlers;
    let of = |phase| handlers.list.iter().filter(move |it| it.phase == phase);
    // nginx runs these two arrays last to first, and that of the log phase first to last.
    for handler in of(Phase::Preaccess).rev() {
        // At the front, so that it runs after realip.
        push(ngx_http_phases_NGX_HTTP_PREACCESS_PHASE, handler.for_nginx)?.rotate_right(1);
    }
    for handler in of(Phase::Precontent) {
        push(ngx_http_phases_NGX_HTTP_PRECONTENT_PHASE, handler.for_nginx)?;
    }
    if handlers.needs_log_phase {
        push(
            ngx_http_phases_NGX_HTTP_LOG_PHASE,
            Some(observer::show_logged),
        )?;
    }
    if of(Phase::Return).next().is_some() {
        // SAFETY: this is postconfiguration.
        unsafe { rewrite::wrap(conf) };
    }
    Ok(())
}

/// For the phases that nginx does not have.
pub(super) fn run_all(request: Request<'_>, phase: Phase) -> Flow {
    for handler in request.cycle().common().handlers.list.iter().rev() {
        if handler.phase == phase {
            (handler.for_rust)(request)?;
        }
    }
    Ok(())
}

unsafe extern "C" fn handle<H: Fn(Request<'_>) -> Flow + Copy>(
    r: *mut ngx_http_request_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and `add_handler` had a value of the type.
    unsafe { guarded_handler(r, function::<H>()) }
}

/// # Safety
/// For a phase handler, with its request. The request may be gone when this returns.
#[inline]
pub(super) unsafe fn guarded_handler(
    r: *mut ngx_http_request_t,
    handler: impl FnOnce(Request<'_>) -> Flow,
) -> ngx_int_t {
    // SAFETY: the handler's borrows end before the step, which may finalize the request, is taken.
    unsafe {
        let request = Request::from_raw(r);
        if !request.is_main() {
            return DECLINED;
        }
        match guarded(Err(Stop::Fail(500)), || handler(request)) {
            Ok(()) => DECLINED,
            Err(step) => take(r, step),
        }
    }
}

/// # Safety
/// As for [`guarded_handler`].
#[cold]
pub(super) unsafe fn take(r: *mut ngx_http_request_t, step: Stop) -> ngx_int_t {
    // SAFETY: the request is live and in a phase handler, and nothing uses it afterwards.
    unsafe {
        match step {
            Stop::Park(until) => park(r, until),
            Stop::Fail(status) => status as ngx_int_t,
            Stop::Answered(result) => {
                ngx_http_finalize_request(r, result as ngx_int_t);
                DONE
            }
        }
    }
}
