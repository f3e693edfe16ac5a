//! What the application made of a request, whatever nginx then does with its answer.

use super::private::upstream::{
    is_between_upstreams, live_upstream, note_end_of_try, note_final_status, status_of_try,
};
use super::{Request, c};
use limit_id_policy::settle::{status_of_grpc, status_of_upstreams};
use ngx::ffi::{
    NGX_HTTP_MAX_URI_CHANGES, ngx_http_core_access_phase, ngx_http_upstream_state_t, ngx_msec_t,
};
use ngx::http::{HttpModuleMainConf, NgxHttpCoreModule};
use std::num::NonZero;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Outcome {
    /// The application's, or nginx's where the application gave none.
    pub status: u16,
    /// The answer was made for an earlier request.
    pub is_cached: bool,
}

/// One try to pass the request on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contact {
    Unreached,
    /// Some of the request went out, and no status came back.
    Unanswered,
    Answered(u16),
}

impl Contact {
    pub(super) fn of(state: &ngx_http_upstream_state_t) -> Self {
        match status_of_try(state) {
            Some(status) => Self::Answered(status),
            None if state.bytes_sent > 0 => Self::Unanswered,
            None => Self::Unreached,
        }
    }
}

/// Whether the request went out, and nginx has put this status in the place of an answer.
fn has_failed_with(state: &ngx_http_upstream_state_t, status: usize) -> bool {
    state.status == status && Contact::of(state) == Contact::Unanswered
}

/// 0 while the try goes on.
fn duration_of(state: &ngx_http_upstream_state_t) -> Duration {
    match state.response_time {
        ngx_msec_t::MAX => Duration::ZERO,
        time => Duration::from_millis(time as u64),
    }
}

/// What follows `application/grpc`.
fn after_grpc(content_type: &[u8]) -> Option<&[u8]> {
    const GRPC: &[u8] = b"application/grpc";
    content_type
        .split_at_checked(GRPC.len())
        .filter(|(start, _)| start.eq_ignore_ascii_case(GRPC))
        .map(|(_, rest)| rest)
}

impl Request<'_> {
    pub(super) fn tries(&self) -> &[ngx_http_upstream_state_t] {
        // SAFETY: it is null or an array of these.
        unsafe {
            self.raw()
                .upstream_states
                .as_ref()
                .map_or(&[], |states| states.as_slice())
        }
    }

    pub fn is_grpc(self) -> bool {
        self.is_post() && self.content_type().and_then(after_grpc).is_some()
    }

    /// Whether some earlier location has passed the request on.
    pub fn has_had_upstream(self) -> bool {
        !self.raw().upstream.is_null()
    }

    pub fn is_cached(self) -> bool {
        // SAFETY: the request is live.
        unsafe { c::request_is_cached(self.0) }
    }

    /// Each upstream's tries.
    fn upstreams(&self) -> impl DoubleEndedIterator<Item = &[ngx_http_upstream_state_t]> + Clone {
        self.tries()
            .split(is_between_upstreams)
            .filter(|tries| !tries.is_empty())
    }

    /// Those that took the request itself. Once it has become a GET, further upstreams only serve a
    /// page.
    fn own_upstreams(&self) -> impl Iterator<Item = &[ngx_http_upstream_state_t]> {
        self.upstreams()
            .take(if self.is_post() { usize::MAX } else { 1 })
    }

    /// Whether a second location has passed the request on.
    pub fn has_fallen_back(self) -> bool {
        self.own_upstreams().count() > 1
    }

    /// How long each try had the request that nginx gave up on, while it may still be working.
    pub fn timeouts(&self) -> impl Iterator<Item = Duration> {
        let tries = self.own_upstreams().flatten();
        tries.filter(|it| has_failed_with(it, 504)).map(duration_of)
    }

    /// The last that took the request to an upstream.
    fn last_try(&self) -> Option<&ngx_http_upstream_state_t> {
        let tries = self.own_upstreams().flatten();
        tries
            .filter(|it| Contact::of(it) != Contact::Unreached)
            .last()
    }

    /// Whether the last try is one of the [`timeouts`](Self::timeouts).
    pub fn has_timed_out(self) -> bool {
        self.last_try().is_some_and(|it| has_failed_with(it, 504))
    }

    /// Whether the last try's upstream has hung up without an answer.
    pub fn has_lost_upstream(self) -> bool {
        self.last_try().is_some_and(|it| has_failed_with(it, 502))
    }

    /// Of the last try, once that is over.
    pub fn time_at_upstream(self) -> Duration {
        self.last_try().map(duration_of).unwrap_or_default()
    }

    pub fn last_contact(self) -> Contact {
        // SAFETY: the request is live.
        unsafe { note_final_status(self.0) };
        self.last_try().map_or(Contact::Unreached, Contact::of)
    }

    /// Takes a running try for over, in a worker that exits without ending its requests.
    pub fn abandon_try(self) {
        // SAFETY: the request is live.
        unsafe { note_end_of_try(self.0) }
    }

    /// The status with which `auth_request` or `auth_basic` has turned the request away, in the
    /// application's place.
    fn denial(self) -> Option<u16> {
        if let Some(status) = self.common_ctx().and_then(|ctx| ctx.denial.get()) {
            return Some(status.get());
        }
        // SAFETY: it is null or in the request's pool.
        let challenge = unsafe { self.raw().headers_out.www_authenticate.as_ref() };
        // `satisfy any` withdraws it by clearing the hash.
        challenge.filter(|it| it.hash != 0).map(|_| 401)
    }

    /// Under `recursive_error_pages`, a bare `=` leaves no mark on the request. But only an error
    /// page can follow a denial.
    pub fn is_page_after_denial(self) -> bool {
        self.denial().is_some() && self.redirects_left() <= NGX_HTTP_MAX_URI_CHANGES
    }

    /// Whether an upstream has given no status, so that any answer comes from elsewhere.
    pub fn has_failed_upstream(self) -> bool {
        let has_failed = |tries: &[_]| tries.last().and_then(status_of_try).is_none();
        // A name that does not resolve leaves no try.
        self.has_had_upstream() && self.tries().is_empty() || self.upstreams().any(has_failed)
    }

    fn is_main_in_access_phase(self) -> bool {
        let Some(core) = NgxHttpCoreModule::main_conf(self.raw()) else {
            return false;
        };
        // SAFETY: the main request outlives its subrequests, and its index is within the engine.
        let checker = unsafe {
            let index = (*self.raw().main).phase_handler;
            (*core.phase_engine.handlers.offset(index)).checker
        };
        checker.is_some_and(|it| it as *const () == ngx_http_core_access_phase as *const ())
    }

    /// For a subrequest's head. A mirror's answer denies nothing.
    pub(super) fn note_denial(self) {
        if let (Some(ctx), status @ (401 | 403)) = (self.common_ctx(), self.status())
            && self.is_main_in_access_phase()
        {
            ctx.denial.set(NonZero::new(status));
        }
    }

    pub(super) fn outcome(self) -> Outcome {
        self.outcome_with(self.status_of_application().unwrap_or(self.status()))
    }

    /// In an error page's location: what the application had answered, if anything.
    pub fn outcome_before_error_page(self) -> Option<Outcome> {
        Some(self.outcome_with(self.status_of_application()?))
    }

    /// What the last location has answered, whatever an earlier one did.
    pub fn last_status(self) -> u16 {
        // SAFETY: the request is live.
        let is_live = unsafe { live_upstream(self.0).is_some() };
        let last_try = self.tries().last().filter(|_| is_live && !self.is_cached());
        let status = last_try.and_then(status_of_try).unwrap_or(self.status());
        self.outcome_with(status).status
    }

    fn outcome_with(self, mut status: u16) -> Outcome {
        if status == 200 {
            status = self.grpc_status().unwrap_or(200);
        }
        let is_cached = self.is_cached();
        Outcome { status, is_cached }
    }

    /// `None` where it gave none.
    fn status_of_application(self) -> Option<u16> {
        // SAFETY: the request is live.
        let is_live = unsafe {
            note_final_status(self.0);
            live_upstream(self.0).is_some()
        };
        let is_cached = self.is_cached();
        let mut upstreams = self.upstreams();
        let is_page = self.is_error_page() || self.is_page_after_denial();
        if is_live && is_page {
            // That one only serves the page.
            upstreams.next_back();
        }
        let denial = self
            .denial()
            .filter(|_| is_page && upstreams.clone().next().is_none());
        let statuses = upstreams.map(|tries| tries.last().and_then(status_of_try));
        let status =
            status_of_upstreams(statuses.filter(|&status| !is_cached || status != Some(304)));
        status.or(denial)
    }

    /// The HTTP status that the response's `grpc-status` stands for, from its headers or trailers.
    pub fn grpc_status(self) -> Option<u16> {
        if !self.is_grpc() {
            return None;
        }
        let code = self
            .response_headers()
            .chain(self.response_trailers())
            .find(|(name, _)| name.eq_ignore_ascii_case(b"grpc-status"));
        code.map(|(_, code)| status_of_grpc(code))
    }

    /// Whether this is a gRPC call whose status is still to come.
    pub fn awaits_grpc_status(self) -> bool {
        // gRPC-Web has its trailers in the body.
        let has_trailers = self
            .content_type()
            .and_then(after_grpc)
            .is_some_and(|rest| !rest.starts_with(b"-"));
        has_trailers
            && self.has_had_upstream()
            && self.status() == 200
            && self.grpc_status().is_none()
    }
}
