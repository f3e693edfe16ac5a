//! The one way to watch a response: its head, its outcome, each part of its body, and the end of
//! the request.

use super::body::{buffers, in_memory, size_of_buffer};
use super::editor::Editor;
use super::filters::WatchedBody;
use super::private::ctx::CommonCtx;
use super::private::output::has_unsent_output;
use super::private::upstream::{
    has_ended_upstream, has_read_response, live_upstream, may_add_trailers_to_length,
};
use super::{Filtered, Hooks, OK, OutOfMemory, Outcome, Registered, Request, c};
use ngx::ffi::{ngx_chain_t, ngx_http_cleanup_add, ngx_http_request_t, ngx_int_t};
use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZero;

#[derive(Clone, Copy)]
pub enum ResponseEvent<'e> {
    /// The status is final, and the client has not seen it.
    Head,
    /// Once: with the head, or with a gRPC call's trailers, or else before the request is logged.
    Outcome(Outcome),
    Part(&'e [u8]),
    /// The client does not have the last byte yet.
    BodyEnd(Ending),
    /// The last of the response has been passed on to be sent. A response that breaks off has none.
    LastPart,
    /// The client has the whole response, while a subrequest such as a mirror goes on.
    Done,
    /// The request ends, however it does, and is about to be logged.
    End,
    /// Every variable has its last value, also one that another module sets in the log phase.
    Logged,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Whole,
    /// It is whole, but not every part was shown.
    OverLimit,
    CutShort,
}

#[derive(Clone, Copy)]
pub enum Interest {
    Head,
    Outcome,
    /// Has [`Feature::filter_head`](super::Feature::filter_head) called instead.
    Filter,
    LastPart,
    End,
    /// And [`ResponseEvent::Done`]. Needs [`Conf::need_log_phase`](super::Conf::need_log_phase).
    Logged,
}

/// Who makes the response.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Responder {
    /// Or nginx in its place.
    #[default]
    Application,
    Refusal,
    /// The location of a refusal's error page, whose limits were asked afresh, or that runs a
    /// request with an `Idempotency-Key`.
    AfterRefusal,
    Replay,
    /// `limit_id_usage`, whose answer says nothing of a credential.
    Usage,
}

/// Each set has a bit for each feature.
#[derive(Default)]
pub(super) struct Observers<'r> {
    by_interest: [Cell<u16>; 6],
    of_body: Cell<u16>,
    source: Cell<Responder>,
    body: Cell<Option<&'r Body>>,
    tail: Cell<Option<&'r Tail>>,
    pub editor: Cell<Option<&'r Editor>>,
}

/// A response whose last buffer is looked for.
struct Tail {
    has_come: Cell<bool>,
    _watched: WatchedBody,
}

/// How far an observed body has come.
pub(super) struct Body {
    is_from_upstream: bool,
    /// The length at which the client would take the response for whole.
    expected: Option<u64>,
    limit: u64,
    received: Cell<u64>,
    pub is_within_limit: Cell<bool>,
    pub has_ended: Cell<bool>,
    _watched: WatchedBody,
}

const fn bit<F: Registered>() -> u16 {
    const {
        assert!(
            F::INDEX < u16::BITS,
            "a feature that observes must be among the first 16 in src/lib.rs"
        );
        1 << F::INDEX
    }
}

impl<'r> Request<'r> {
    /// Has [`Feature::on_response`](super::Feature::on_response) called.
    #[inline]
    pub fn observe<F: Registered>(self, interest: Interest) -> Result<(), OutOfMemory> {
        let features = &self.common_ctx_or_new()?.observers.by_interest[interest as usize];
        if matches!(interest, Interest::End) && features.get() == 0 {
            // SAFETY: the entry is ours to fill. nginx runs it once, after those of later
            // upstreams.
            let cleanup = unsafe { ngx_http_cleanup_add(self.0, 0).as_mut() }.ok_or(OutOfMemory)?;
            cleanup.handler = Some(show_end);
            cleanup.data = self.0.cast();
        }
        features.update(|features| features | bit::<F>());
        Ok(())
    }

    /// On seeing the head: asks for the parts of a body of up to `limit` bytes, and for the end of
    /// any body. The first feature to ask sets the limit.
    pub fn observe_body<F: Registered>(self, limit: u64) -> Result<(), OutOfMemory> {
        let observers = &self.common_ctx_or_new()?.observers;
        observers.of_body.update(|features| features | bit::<F>());
        if observers.body.get().is_none() {
            observers
                .body
                .set(Some(self.pool().keep(Body::new(self, limit))?));
        }
        Ok(())
    }

    #[inline]
    pub fn source(self) -> Responder {
        self.common_ctx()
            .map_or(Responder::Application, |ctx| ctx.observers.source.get())
    }

    #[inline]
    pub fn set_source(self, source: Responder) -> Result<(), OutOfMemory> {
        self.common_ctx_or_new()?.observers.source.set(source);
        Ok(())
    }

    #[inline]
    pub(super) fn is_head_observed(self) -> bool {
        use Interest::{End, Filter, Head, LastPart, Logged, Outcome};
        let Some(ctx) = self.common_ctx() else {
            return false;
        };
        let wants = |interest| ctx.observers.of(interest) != 0;
        [Head, Outcome, Filter, LastPart, End]
            .into_iter()
            .any(wants)
            || wants(Logged) && self.is_shared()
    }

    /// `None` for a subrequest too.
    #[inline]
    fn main_observers(self) -> Option<&'r Observers<'r>> {
        let ctx = self.common_ctx()?;
        self.is_main().then_some(&ctx.observers)
    }

    pub(super) fn observed_body(self) -> Option<&'r Body> {
        self.main_observers()?.body.get()
    }

    #[inline]
    pub(super) fn editor(self) -> Option<&'r Editor> {
        self.main_observers()?.editor.get()
    }

    #[inline]
    fn hooks_of(self, mut features: u16) -> impl Iterator<Item = &'static Hooks> {
        std::iter::from_fn(move || {
            let next = NonZero::new(features)?.trailing_zeros();
            features &= features - 1;
            self.cycle().common().hooks.get(next as usize)
        })
    }

    #[inline]
    fn show(self, features: u16, event: ResponseEvent<'_>) {
        for hooks in self.hooks_of(features) {
            (hooks.on_response)(self, event);
        }
    }
}

impl Observers<'_> {
    #[inline]
    fn of(&self, interest: Interest) -> u16 {
        self.by_interest[interest as usize].get()
    }
}

impl<'r> Observers<'r> {
    fn watch_tail(&self, request: Request<'r>) -> Result<(), OutOfMemory> {
        if self.tail.get().is_none() {
            self.tail.set(Some(request.pool().keep(Tail {
                has_come: Cell::new(false),
                _watched: WatchedBody::new(),
            })?));
        }
        Ok(())
    }

    fn show_last_part(&self, request: Request<'_>) {
        let features = self.by_interest[Interest::LastPart as usize].take();
        request.show(features, ResponseEvent::LastPart);
    }

    /// `if_unsaid` is the status of a gRPC call that has ended without one.
    fn show_outcome(&self, request: Request<'_>, if_unsaid: u16) {
        if let features @ 1.. = self.by_interest[Interest::Outcome as usize].take() {
            let outcome = request.outcome();
            let status = if request.awaits_grpc_status() {
                if_unsaid
            } else {
                outcome.status
            };
            request.show(
                features,
                ResponseEvent::Outcome(Outcome { status, ..outcome }),
            );
        }
    }
}

/// Shows the head to its observers, and then lets the filters change it.
#[inline]
pub(super) fn show_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
    let Some(observers) = request.common_ctx().map(|ctx| &ctx.observers) else {
        return Ok(Filtered::Unchanged);
    };
    request.show_replacements(false);
    request.show(observers.of(Interest::Head), ResponseEvent::Head);
    if observers.of(Interest::Outcome) != 0 {
        if request.awaits_grpc_status() {
            observers.watch_tail(request)?
        } else {
            observers.show_outcome(request, 0)
        }
    }
    for hooks in request.hooks_of(observers.of(Interest::Filter)) {
        match (hooks.filter_head)(request)? {
            Filtered::Unchanged => {}
            replaced => return Ok(replaced),
        }
    }
    if let Some(body) = observers.body.get() {
        body.end_if_over(request, false);
    }
    Ok(Filtered::Unchanged)
}

/// After the head has been passed on, with this `result`.
#[inline]
pub(super) fn after_head(request: Request<'_>, result: ngx_int_t) -> ngx_int_t {
    request.show_replacements(true);
    if let Some(CommonCtx { observers, .. }) = request.common_ctx()
        && (observers.of(Interest::Logged) != 0 && request.is_shared()
            || observers.of(Interest::LastPart) != 0)
    {
        // SAFETY: the request is live.
        if unsafe { c::request_header_only(request.0) } {
            observers.show_last_part(request);
            if request.is_shared() {
                request.show(observers.of(Interest::Logged), ResponseEvent::Done);
            }
        } else {
            // If this fails, they hear at the end.
            _ = observers.watch_tail(request);
        }
    }
    result
}

/// Shows a part of the body, has `pass` send it on, and tells when the last has gone out.
///
/// # Safety
/// `chain` must be the part of the request's response that the body filter was given.
pub(super) unsafe fn show_body(
    request: Request<'_>,
    chain: *mut ngx_chain_t,
    pass: impl FnOnce() -> ngx_int_t,
) -> ngx_int_t {
    let Some(observers) = request.main_observers() else {
        return pass();
    };
    // SAFETY: the chain is the filter's to read until `pass` sends it on, and the request is live.
    unsafe {
        if let Some(body) = observers.body.get() {
            body.show_parts(request, chain);
        }
        let Some(tail) = observers.tail.get() else {
            return pass();
        };
        if buffers(chain).any(|buffer| c::buffer_last_buf(buffer)) {
            tail.has_come.set(true);
            observers.show_outcome(request, 502);
        }
        let result = pass();
        if tail.has_come.get() {
            observers.show_last_part(request);
        }
        let is_sent =
            c::connection_buffered(request.connection()) == 0 && !has_unsent_output(request.0);
        if tail.has_come.get() && is_sent && request.is_shared() {
            observers.tail.set(None);
            request.show(observers.of(Interest::Logged), ResponseEvent::Done);
        }
        result
    }
}

unsafe extern "C" fn show_end(r: *mut c_void) {
    // SAFETY: this is the request that `observe` gave the cleanup, and its pool is still there.
    let request = unsafe { Request::from_raw(r.cast()) };
    request.show_replacements(false);
    if let Some(ctx) = request.common_ctx() {
        request.show(ctx.observers.of(Interest::End), ResponseEvent::End);
    }
}

/// The last handler of the log phase.
pub(super) unsafe extern "C" fn show_logged(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    if let Some(observers) = request.main_observers() {
        // SAFETY: the request is live.
        let has_left = unsafe { c::connection_error(request.connection()) };
        observers.show_outcome(request, if has_left { 499 } else { 502 });
        request.show(observers.of(Interest::Logged), ResponseEvent::Logged);
    }
    OK
}

impl Body {
    fn new(request: Request<'_>, limit: u64) -> Self {
        let r = request.0;
        let length = match request.status() {
            204 | 304 => Some(0),
            _ => u64::try_from(request.raw().headers_out.content_length_n).ok(),
        };
        // SAFETY: the request is live.
        let (is_from_upstream, has_trailers) = unsafe {
            c::request_set_filter_need_in_memory(r, true);
            c::request_set_allow_ranges(r, false);
            (live_upstream(r).is_some(), may_add_trailers_to_length(r))
        };
        Self {
            is_from_upstream,
            expected: length.filter(|&length| length == 0 || !has_trailers),
            limit,
            received: Cell::new(0),
            is_within_limit: Cell::new(length.is_none_or(|length| length <= limit)),
            has_ended: Cell::new(false),
            _watched: WatchedBody::new(),
        }
    }

    /// # Safety
    /// `chain` must be the part of the request's response that the body filter was given.
    unsafe fn show_parts(&self, request: Request<'_>, chain: *mut ngx_chain_t) {
        if self.has_ended.get() {
            return;
        }
        let mut is_last = false;
        // SAFETY: the chain is the filter's to read, and no observer can change it.
        for buffer in unsafe { buffers(chain) } {
            self.received
                .update(|received| received + size_of_buffer(buffer));
            if self.received.get() > self.limit {
                self.is_within_limit.set(false);
            }
            if self.is_within_limit.get()
                && let Some(part) = in_memory(buffer)
            {
                Self::show(request, ResponseEvent::Part(part));
            }
            // SAFETY: the buffer is live.
            is_last |= unsafe { c::buffer_last_buf(buffer) };
        }
        self.end_if_over(request, is_last);
    }

    fn end_if_over(&self, request: Request<'_>, is_last: bool) {
        if self.has_ended.get() {
            return;
        }
        // SAFETY: the request is live.
        let is_all_read =
            !self.is_from_upstream || unsafe { has_read_response(request.0, is_last) };
        let whole = if self.is_within_limit.get() {
            Ending::Whole
        } else {
            Ending::OverLimit
        };
        let ending = match self.expected {
            Some(length) if length == self.received.get() => whole,
            // The rest would not be shown, so there is no need to wait for a slow client to take
            // it.
            _ if whole == Ending::OverLimit && is_all_read => whole,
            None if is_last && is_all_read => whole,
            _ if is_last => Ending::CutShort,
            // SAFETY: the request is live.
            _ if !is_all_read && unsafe { has_ended_upstream(request.0) } => Ending::CutShort,
            _ => return,
        };
        self.has_ended.set(true);
        Self::show(request, ResponseEvent::BodyEnd(ending));
    }

    fn show(request: Request<'_>, event: ResponseEvent<'_>) {
        if let Some(ctx) = request.common_ctx() {
            request.show(ctx.observers.of_body.get(), event);
        }
    }
}
