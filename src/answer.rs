//! Turning a refusal into a response.
//!
//! A refusal leaves through nginx's own error handling, so that `error_page` and `add_header` apply.
//! The header filter then adds the headers, and swaps nginx's built-in page for a problem document.

mod document;
mod grpc;
mod limits;

pub use document::LatestRefusal;

use crate::config::Zone;
use crate::context::{Charge, Context};
use crate::identify::Failure;
use crate::nginx::{Filtered, Level, OutOfMemory, Request, Step};
use crate::{journal, settle};
use limit_id_engine::claim::{Outcome, Wait};
use limit_id_engine::clock::SECOND;
use limit_id_engine::stats::Status;
use std::borrow::Cow;

/// Node's timers overflow above this many seconds, and fire at once.
const MAX_RETRY_AFTER: u64 = 2_147_483;
/// SDKs that would sleep for longer are told not to retry.
const MAX_PATIENCE: Wait = Wait::Milliseconds(60 * SECOND);

pub struct Answer<'r> {
    status: u16,
    /// `None` if a retry is not a matter of time.
    wait: Option<Wait>,
    reason: Reason<'r>,
}

#[derive(Clone, Copy)]
enum Reason<'r> {
    /// The index of the charge that clears last.
    Limit(usize),
    Problem(&'r str),
}

/// Refuses the request in the name of one of its charges.
#[inline(always)]
pub fn refusal<'r>(request: Request<'r>, context: &'r Context<'r>, named: usize) -> Step {
    settle::after_refusal(context);
    let (zone, is_full, wait) = context.with_charges(|charges| {
        // The retry must also pass the rates that earlier stages keep charged.
        let kept = charges.iter().filter(|charge| charge.outcome == Outcome::Charged && !charge.dry_run);
        let charge = &charges[named];
        (charge.tag.limit.zone, charge.outcome == Outcome::Full, kept.map(Charge::wait).fold(charge.wait(), Wait::max))
    });
    context.raise_status(Status::Rejected, Some((zone, wait.seconds())));
    let status = if is_full { 503 } else { request.location().settings.status() };
    give(request, context, Answer { status, wait: Some(wait), reason: Reason::Limit(named) })
}

/// Ends the request with a problem document. `retry_after` is in seconds.
pub fn problem<'r>(
    request: Request<'r>,
    context: &'r Context<'r>,
    status: u16,
    detail: &str,
    retry_after: Option<u64>,
) -> Step {
    settle::after_refusal(context);
    let Some(detail) = request.pool().copy(detail.as_bytes()).ok().and_then(|copy| str::from_utf8(copy).ok()) else {
        return OutOfMemory.into();
    };
    let wait = retry_after.map(|seconds| Wait::Milliseconds(seconds.saturating_mul(SECOND)));
    give(request, context, Answer { status, wait, reason: Reason::Problem(detail) })
}

/// Ends a request that cannot be held against a limit.
pub fn failure<'r>(
    request: Request<'r>,
    context: &'r Context<'r>,
    zone: Option<&'static Zone>,
    failure: Failure,
) -> Step {
    let (status, detail) = describe(failure);
    journal::note(request, Level::Info, zone, format_args!("answering {status}: {detail}"));
    zone.inspect(|zone| zone.count(Status::Rejected));
    context.raise_status(Status::Rejected, zone.map(|zone| (zone, None)));
    problem(request, context, status, &detail, None)
}

pub fn describe(failure: Failure) -> (u16, Cow<'static, str>) {
    match failure {
        Failure::Missing(key) => (400, key.if_missing.as_deref().unwrap_or_default().into()),
        Failure::Unreadable(why) => (why.status(), why.to_string().into()),
        Failure::NeedsBody(_) | Failure::Misconfigured | Failure::OutOfMemory => {
            (500, "The server could not apply its limits. Its error log says why.".into())
        }
    }
}

pub fn store_is_down<'r>(request: Request<'r>, context: &'r Context<'r>, zone: &'static Zone) -> Step {
    zone.count(Status::Rejected);
    context.raise_status(Status::Rejected, Some((zone, Some(1))));
    let detail = format!("The limit \"{}\" cannot be checked right now. Try again in 1 second.", zone.name);
    problem(request, context, 503, &detail, Some(1))
}

#[inline(always)]
fn give<'r>(request: Request<'r>, context: &'r Context<'r>, answer: Answer<'r>) -> Step {
    let Ok(answer) = request.pool().put(answer) else { return OutOfMemory.into() };
    context.answer.set(Some(answer));
    context.watches_response.set(true);
    request.mark();
    if grpc::is_call(request) {
        request.forgo_error_page();
    }
    Step::Fail(answer.status)
}

pub fn on_response_header<'r>(request: Request<'r>, context: &'r Context<'r>) -> Result<Filtered<'r>, OutOfMemory> {
    let headers = context.location.get().unwrap_or(request.location()).settings.headers();
    context.with_charges(|charges| {
        let answer = context.answer.get();
        let is_refusal = answer.is_some_and(|answer| matches!(answer.reason, Reason::Limit(_)));
        if if is_refusal { headers.on_refusal } else { headers.on_pass } {
            limits::add_headers(request, charges, headers.legacy)?;
        }
        answer.map_or(Ok(Filtered::Unchanged), |answer| answer.render(request, charges))
    })
}

impl<'r> Answer<'r> {
    fn render(&self, request: Request<'r>, charges: &[Charge<'r>]) -> Result<Filtered<'r>, OutOfMemory> {
        // An `error_page` wipes the mark, unless it is a redirect.
        let is_built_in_page = request.is_marked() && request.status() >= 400;
        if !is_built_in_page {
            ["Cache-Control", "Expires", "Retry-After"].into_iter().for_each(|name| request.remove_header(name));
        }
        self.add_headers(request, charges)?;
        if !is_built_in_page {
            return Ok(Filtered::Unchanged);
        }
        if grpc::is_call(request) {
            return grpc::answer(request, self, charges);
        }
        request.set_content_type(b"application/problem+json");
        document::body(request, self, charges).map(Filtered::Body)
    }

    fn add_headers(&self, request: Request<'r>, charges: &[Charge<'r>]) -> Result<(), OutOfMemory> {
        if let Some(seconds) = self.wait.and_then(Wait::seconds) {
            request.add_header(b"Retry-After", request.pool().number(seconds.min(MAX_RETRY_AFTER))?)?;
        }
        if let Reason::Limit(named) = self.reason {
            let (zone, rule) = (charges[named].tag.limit.zone, charges[named].rule);
            request.add_header(b"X-RateLimit-Name", zone.name.as_bytes())?;
            request.add_header(b"X-RateLimit-Type", rule.kind().name().as_bytes())?;
            request.add_header(b"X-RateLimit-Scope", zone.scope.name().as_bytes())?;
        }
        if self.wait > Some(MAX_PATIENCE) {
            request.add_header(b"X-Should-Retry", b"false")?;
        }
        request.add_header(b"Cache-Control", b"no-store")
    }
}
