//! The features' handlers in nginx's request phases.

use super::park::{Until, park};
use super::{
    Conf, Cycle, DECLINED, DONE, Level, OK, OutOfMemory, Request, guarded, log, observer, private,
    rewrite,
};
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
pub type Flow = Result<(), Step>;

/// What becomes of a request that does not go on. It fits a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The same handler is called again afterwards.
    Park(Until),
    /// The handler has sent the response, and this is what nginx's filters made of it.
    Answered(i32),
    /// End with nginx's error handling for this status.
    Fail(u16),
}

impl From<OutOfMemory> for Step {
    fn from(_: OutOfMemory) -> Self {
        Self::Fail(500)
    }
}

struct Handler {
    phase: Phase,
    feature: u32,
    for_rust: fn(Request<'_>) -> Flow,
    for_nginx: private::Checker,
}

#[derive(Default)]
pub(super) struct Handlers {
    /// By feature.
    list: Vec<Handler>,
    needs_log_phase: bool,
}

impl Conf<'_> {
    /// Has a function called for a client's requests in this block. It may be called in others too,
    /// and is for every request that has a context. As in nginx, handlers run last to first. A
    /// feature has one handler in each phase, however often it asks.
    pub fn add_handler<H: Fn(Request<'_>) -> Flow + Copy + 'static>(
        &mut self,
        phase: Phase,
        _handler: H,
    ) {
        let feature = self.feature;
        // SAFETY: `create_location` made it, and nothing else borrows these fields.
        unsafe {
            let location = self.raw_loc_conf::<super::module::LocConf<()>>();
            (*location).has_handlers = true;
            (*location).catches_return |= phase == Phase::Return;
        }
        let list = &mut self.common_mut().handlers.list;
        if !list
            .iter()
            .any(|known| (known.phase, known.feature) == (phase, feature))
        {
            // SAFETY: `_handler` is one.
            let for_rust = |request: Request<'_>| unsafe { function::<H>() }(request);
            list.push(Handler {
                phase,
                feature,
                for_rust,
                for_nginx: check::<H>,
            });
            list.sort_by_key(|handler| handler.feature);
        }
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
    let Handlers {
        list,
        needs_log_phase,
    } = &conf.common().handlers;
    let add = |phase: ngx_http_phases, handler, is_at_front| {
        // SAFETY: the caller's promise.
        unsafe {
            let array = &mut (*conf.core_main()).phases[phase as usize].handlers;
            *ngx_array_push(array)
                .cast::<ngx_http_handler_pt>()
                .as_mut()
                .ok_or(OutOfMemory)? = Some(handler);
            array
                .as_slice_mut::<ngx_http_handler_pt>()
                .rotate_right(usize::from(is_at_front));
        }
        Ok(())
    };
    let of = |phase| list.iter().filter(move |handler| handler.phase == phase);
    // nginx runs these two arrays last to first, and that of the log phase first to last.
    of(Phase::Preaccess)
        .try_for_each(|_| add(ngx_http_phases_NGX_HTTP_PREACCESS_PHASE, PLACEHOLDER, true))?;
    of(Phase::Precontent).try_for_each(|_| {
        add(
            ngx_http_phases_NGX_HTTP_PRECONTENT_PHASE,
            PLACEHOLDER,
            false,
        )
    })?;
    if *needs_log_phase {
        add(
            ngx_http_phases_NGX_HTTP_LOG_PHASE,
            observer::show_logged,
            false,
        )?;
    }
    if let Some(slot) = of(Phase::Return)
        .next()
        // SAFETY: the caller's promise.
        .and_then(|_| unsafe { private::rewrite_handler(conf).as_mut() })
    {
        rewrite::wrap(slot);
    }
    Ok(())
}

/// Holds a handler's place among nginx's until [`take_places`]. A static, so that it has one
/// address.
static PLACEHOLDER: private::Handler = refuse_all;

extern "C" fn refuse_all(_: *mut ngx_http_request_t) -> ngx_int_t {
    log(
        Level::Alert,
        format_args!("limit_id: another module has changed nginx's phases, so no limit can apply"),
    );
    NGX_HTTP_INTERNAL_SERVER_ERROR as ngx_int_t
}

/// Has nginx call each handler directly, which halves what it costs a location without limits.
///
/// # Safety
/// Before the cycle serves a request.
pub(super) unsafe fn take_places(cycle: Cycle<'_>) {
    let of = |phase| {
        cycle
            .common()
            .handlers
            .list
            .iter()
            .rev()
            .filter(move |handler| handler.phase == phase)
    };
    let checkers = of(Phase::Preaccess)
        .chain(of(Phase::Precontent))
        .map(|handler| handler.for_nginx);
    // SAFETY: the caller's promise.
    unsafe { private::replace_checkers(cycle, PLACEHOLDER, checkers) }
}

/// For the phases that nginx does not have.
pub(super) fn run_all(request: Request<'_>, phase: Phase) -> Flow {
    let handlers = request.cycle().common().handlers.list.iter().rev();
    handlers
        .filter(|handler| handler.phase == phase)
        .try_for_each(|handler| (handler.for_rust)(request))
}

/// Does for one handler what nginx's own checker of these phases does.
unsafe extern "C" fn check<H: Fn(Request<'_>) -> Flow + Copy>(
    r: *mut ngx_http_request_t,
    _: *mut ngx_http_phase_handler_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    unsafe {
        let request = Request::from_raw(r);
        let is_wanted =
            (*request.raw_loc_conf::<()>()).has_handlers || request.common_ctx().is_some();
        if is_wanted {
            handle::<H>(r)
        } else {
            private::next_handler(r)
        }
    }
}

/// Apart from [`check`], which then saves no registers.
#[inline(never)]
unsafe extern "C" fn handle<H: Fn(Request<'_>) -> Flow + Copy>(
    r: *mut ngx_http_request_t,
) -> ngx_int_t {
    // SAFETY: the request is live, and `add_handler` had a value of the type.
    unsafe {
        match guarded_handler(r, function::<H>()) {
            DECLINED => return private::next_handler(r),
            DONE => {}
            result => ngx_http_finalize_request(r, result),
        }
    }
    OK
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
        match guarded(Err(Step::Fail(500)), || handler(request)) {
            Ok(()) => DECLINED,
            Err(step) => take(r, step),
        }
    }
}

/// # Safety
/// As for [`guarded_handler`].
#[inline]
pub(super) unsafe fn take(r: *mut ngx_http_request_t, step: Step) -> ngx_int_t {
    // SAFETY: the caller's promise.
    unsafe {
        match step {
            Step::Park(until) => park(r, until),
            Step::Fail(status) => status as ngx_int_t,
            Step::Answered(result) => {
                ngx_http_finalize_request(r, result as ngx_int_t);
                DONE
            }
        }
    }
}
