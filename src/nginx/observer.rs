//! The one way to watch a response: its head, each part of its body, and the end of the request.

use super::body::{buffers, in_memory, size_of_buffer};
use super::filters::WatchedBody;
use super::{Filtered, Hooks, OK, OutOfMemory, Registered, Request, c, private};
use ngx::ffi::{ngx_chain_t, ngx_http_cleanup_add, ngx_http_request_t, ngx_int_t};
use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZero;

#[derive(Clone, Copy)]
pub enum ResponseEvent<'e> {
    /// The status is final, and the client has not seen it.
    Head,
    Part(&'e [u8]),
    /// The client does not have the last byte yet.
    BodyEnd(Ending),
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
    /// Has [`Feature::filter_head`](super::Feature::filter_head) called instead.
    Filter,
    End,
    /// Needs [`Conf::need_log_phase`](super::Conf::need_log_phase).
    Logged,
}

/// Who makes the response.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Source {
    /// Or nginx in its place.
    #[default]
    Application,
    Refusal,
    Replay,
}

/// Each set has a bit for each feature.
#[derive(Default)]
pub(super) struct Observers<'r> {
    by_interest: [Cell<u16>; 4],
    of_body: Cell<u16>,
    source: Cell<Source>,
    body: Cell<Option<&'r Body>>,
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
    const { 1 << F::INDEX }
}

impl<'r> Request<'r> {
    /// Has [`Feature::on_response`](super::Feature::on_response) called.
    #[inline]
    pub fn observe<F: Registered>(self, interest: Interest) -> Result<(), OutOfMemory> {
        let features = &self.common_ctx_or_new()?.observers.by_interest[interest as usize];
        if matches!(interest, Interest::End) && features.get() == 0 {
            // SAFETY: the entry is ours to fill. nginx runs it once, after those of later upstreams.
            let cleanup = unsafe { ngx_http_cleanup_add(self.0, 0).as_mut() }.ok_or(OutOfMemory)?;
            (cleanup.handler, cleanup.data) = (Some(show_end as _), self.0.cast());
        }
        features.update(|features| features | bit::<F>());
        Ok(())
    }

    /// On seeing the head: asks for the parts of a body of up to `limit` bytes, and for the end of any body.
    /// The first feature to ask sets the limit.
    pub fn observe_body<F: Registered>(self, limit: u64) -> Result<(), OutOfMemory> {
        let observers = &self.common_ctx_or_new()?.observers;
        observers.of_body.update(|features| features | bit::<F>());
        if observers.body.get().is_none() {
            observers.body.set(Some(self.pool().keep(Body::new(self, limit))?));
        }
        Ok(())
    }

    #[inline]
    pub fn source(self) -> Source {
        self.common_ctx().map_or(Source::Application, |ctx| ctx.observers.source.get())
    }

    #[inline]
    pub fn set_source(self, source: Source) -> Result<(), OutOfMemory> {
        self.common_ctx_or_new().map(|ctx| ctx.observers.source.set(source))
    }

    #[inline]
    pub(super) fn is_head_observed(self) -> bool {
        self.common_ctx().is_some_and(|ctx| ctx.observers.of(Interest::Head) | ctx.observers.of(Interest::Filter) != 0)
    }

    pub(super) fn observed_body(self) -> Option<&'r Body> {
        self.common_ctx().filter(|_| self.is_main())?.observers.body.get()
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
        self.hooks_of(features).for_each(|hooks| (hooks.on_response)(self, event));
    }
}

impl Observers<'_> {
    #[inline]
    fn of(&self, interest: Interest) -> u16 {
        self.by_interest[interest as usize].get()
    }
}

/// Shows the head to its observers, and then lets the filters change it.
#[inline]
pub(super) fn show_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
    let Some(observers) = request.common_ctx().map(|ctx| &ctx.observers) else { return Ok(Filtered::Unchanged) };
    request.show(observers.of(Interest::Head), ResponseEvent::Head);
    for hooks in request.hooks_of(observers.of(Interest::Filter)) {
        match (hooks.filter_head)(request)? {
            Filtered::Unchanged => {}
            replaced => return Ok(replaced),
        }
    }
    observers.body.get().inspect(|body| body.end_if_over(request, false));
    Ok(Filtered::Unchanged)
}

unsafe extern "C" fn show_end(r: *mut c_void) {
    // SAFETY: this is the request that `observe` gave the cleanup, and its pool is still there.
    let request = unsafe { Request::from_raw(r.cast()) };
    request.common_ctx().inspect(|ctx| request.show(ctx.observers.of(Interest::End), ResponseEvent::End));
}

/// The last handler of the log phase.
pub(super) unsafe extern "C" fn show_logged(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    if let Some(ctx) = request.common_ctx().filter(|_| request.is_main()) {
        request.show(ctx.observers.of(Interest::Logged), ResponseEvent::Logged);
    }
    OK
}

impl Body {
    fn new(request: Request<'_>, limit: u64) -> Self {
        let (r, length) = (request.0, u64::try_from(request.raw().headers_out.content_length_n).ok());
        let length = if matches!(request.status(), 204 | 304) { Some(0) } else { length };
        // SAFETY: the request is live.
        let (is_from_upstream, has_trailers) = unsafe {
            c::request_set_filter_need_in_memory(r, true);
            c::request_set_allow_ranges(r, false);
            (private::live_upstream(r).is_some(), private::may_add_trailers_to_length(r))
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
    pub unsafe fn show_parts(&self, request: Request<'_>, chain: *mut ngx_chain_t) {
        let mut is_last = false;
        // SAFETY: the caller's promise.
        for buffer in unsafe { buffers(chain) }.filter(|_| !self.has_ended.get()) {
            self.received.update(|received| received + size_of_buffer(buffer));
            self.is_within_limit.update(|is_within| is_within && self.received.get() <= self.limit);
            if let Some(part) = in_memory(buffer).filter(|_| self.is_within_limit.get()) {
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
        let is_all_read = !self.is_from_upstream || unsafe { private::has_read_response(request.0, is_last) };
        let whole = if self.is_within_limit.get() { Ending::Whole } else { Ending::OverLimit };
        let ending = match self.expected {
            Some(length) if length == self.received.get() => whole,
            // The rest would not be shown, so there is no need to wait for a slow client to take it.
            _ if whole == Ending::OverLimit && is_all_read => whole,
            None if is_last && is_all_read => whole,
            _ if is_last => Ending::CutShort,
            _ => return,
        };
        self.has_ended.set(true);
        Self::show(request, ResponseEvent::BodyEnd(ending));
    }

    fn show(request: Request<'_>, event: ResponseEvent<'_>) {
        request.common_ctx().inspect(|ctx| request.show(ctx.observers.of_body.get(), event));
    }
}
