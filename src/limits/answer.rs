//! Turning a refusal into a response.
//!
//! A refusal leaves through nginx's own error handling, so that `error_page` and `add_header`
//! apply. The header filter then adds the headers, and swaps nginx's built-in page for a problem
//! document.

mod document;
mod grpc;
mod headers;

pub use document::LatestRefusal;

use super::ctx::Ctx;
use super::{Limits, settle, stats, zone};
use crate::log;
use crate::nginx::{self, Filtered, Interest, Level, OutOfMemory, Request, Source, Step, Until};
use limit_id_identity::body::Unreadable;
use limit_id_limiter::claim::{Outcome, Wait};
use limit_id_limiter::clock::SECOND;
use limit_id_limiter::keyval::NEVER;
use limit_id_limiter::stats::{Cause, Status};
use limit_id_policy::claim::{Claim, retry_after};
use limit_id_policy::config::Zone;
use limit_id_policy::identify::Failure;
use limit_id_policy::settle::Occasion;

const PROBLEM: &[u8] = b"application/problem+json";
/// Node's timers overflow above this many seconds, and fire at once.
const MAX_RETRY_AFTER: u64 = 2_147_483;
/// SDKs that would sleep for longer are told not to retry.
const MAX_PATIENCE: Wait = Wait::Milliseconds(60 * SECOND);
/// What an error page may bring of its own.
const REPLACED: [&str; 8] = [
    "Cache-Control",
    "Expires",
    "Retry-After",
    "retry-after-ms",
    "X-Should-Retry",
    "X-RateLimit-Name",
    "X-RateLimit-Type",
    "X-RateLimit-Scope",
];

pub struct Answer<'r> {
    status: u16,
    /// `None` if a retry is not a matter of time.
    wait: Option<Wait>,
    reason: Reason<'r>,
}

#[derive(Clone, Copy)]
enum Reason<'r> {
    /// The index of the claim that clears last.
    Limit(usize),
    Blocked(&'r Zone),
    Problem(&'r str),
}

/// Refuses the request in the name of one of its claims.
#[inline]
pub fn refusal<'r>(request: Request<'r>, ctx: &'r Ctx<'r>, named: usize) -> Step {
    settle::cancel(request, ctx, Occasion::Refused);
    let (zone, is_full, wait) = ctx.with_claims(|claims| {
        let claim = &claims[named];
        (
            &*claim.tag.limit.zone,
            claim.outcome == Outcome::Full,
            retry_after(claims, claim),
        )
    });
    ctx.raise_status(Status::Rejected, Some(zone), wait.seconds());
    let status = if is_full {
        503
    } else {
        request.loc_conf::<Limits>().block.settings.status()
    };
    give(
        request,
        ctx,
        Answer {
            status,
            wait: Some(wait),
            reason: Reason::Limit(named),
        },
    )
    .unwrap_or_else(Step::from)
}

#[cold]
pub fn blocked<'r>(request: Request<'r>, zone: &'r Zone, id: u64, until: u64) -> Step {
    let wait =
        (until != NEVER).then(|| Wait::Milliseconds(until.saturating_sub(nginx::clock().wall)));
    stats::blocked(request, zone, id);
    let given = Ctx::of(request).and_then(|ctx| {
        settle::cancel(request, ctx, Occasion::Refused);
        ctx.raise_status(Status::Rejected, Some(zone), wait.and_then(Wait::seconds));
        give(
            request,
            ctx,
            Answer {
                status: 403,
                wait,
                reason: Reason::Blocked(zone),
            },
        )
    });
    given.unwrap_or_else(Step::from)
}

/// Ends the request with a problem document. `retry_after` is in seconds.
pub fn problem(request: Request<'_>, status: u16, detail: &str, retry_after: Option<u64>) -> Step {
    let wait = retry_after.map(|seconds| Wait::Milliseconds(seconds.saturating_mul(SECOND)));
    let given = Ctx::of(request).and_then(|ctx| {
        settle::cancel(request, ctx, Occasion::Refused);
        let detail = str::from_utf8(request.pool().copy(detail.as_bytes())?).unwrap_or_default();
        give(
            request,
            ctx,
            Answer {
                status,
                wait,
                reason: Reason::Problem(detail),
            },
        )
    });
    given.unwrap_or_else(Step::from)
}

/// For a header filter: makes a problem document of a response that was to be something else.
pub fn replace_with_problem<'r>(
    request: Request<'r>,
    status: u16,
    detail: &str,
) -> Result<Filtered<'r>, OutOfMemory> {
    request.set_status(status);
    request.clear_location();
    REPLACED
        .iter()
        .chain(&["Content-Encoding"])
        .for_each(|name| request.remove_header(name.as_bytes()));
    request.set_content_type(PROBLEM);
    document::error_body(request, status, detail).map(Filtered::Body)
}

/// Ends a request that cannot be held against a limit.
pub fn failure<'r>(request: Request<'r>, zone: Option<&'r Zone>, failure: Failure<'r>) -> Step {
    let Ok(ctx) = Ctx::of(request) else {
        return OutOfMemory.into();
    };
    let (status, detail) = failure.describe();
    log::note(
        request,
        Level::Info,
        zone,
        format_args!("answering {status}: {detail}"),
    );
    zone.inspect(|zone| zone::count(request, zone, Status::Rejected));
    ctx.raise_status(Status::Rejected, zone, None);
    problem(request, status, &detail, (status == 503).then_some(1))
}

/// Parks the request until its body is read, and refuses it as soon as that is over `max_body`.
pub fn read_body(request: Request<'_>, max_body: Option<usize>) -> Step {
    fn refuse(request: Request<'_>, max_body: usize) -> Step {
        failure(request, None, Unreadable::TooLarge { max_body }.into())
    }
    request
        .cap_body(max_body.map(|max_body| (max_body, refuse as _)))
        .map_or_else(Step::from, |()| Step::Park(Until::BodyIsRead))
}

pub fn store_is_down<'r>(request: Request<'r>, ctx: &'r Ctx<'r>, zone: &'r Zone) -> Step {
    zone::count(request, zone, Status::Rejected);
    zone::memory(request, zone).inspect(|memory| memory.count_cause(Cause::NoStore));
    ctx.raise_status(Status::Rejected, Some(zone), Some(1));
    let detail = format!(
        "The limit \"{}\" cannot be checked right now. Try again in 1 second.",
        zone.name
    );
    problem(request, 503, &detail, Some(1))
}

#[inline]
fn give<'r>(
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    answer: Answer<'r>,
) -> Result<Step, OutOfMemory> {
    let answer = request.pool().put(answer)?;
    ctx.answer.set(Some(answer));
    request.set_source(Source::Refusal)?;
    request.observe::<Limits>(Interest::Filter)?;
    request.mark();
    if request.is_grpc() {
        request.forgo_error_page();
    }
    Ok(Step::Fail(answer.status))
}

#[inline]
pub fn filter_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
    let Some(ctx) = request.ctx::<Limits>() else {
        return Ok(Filtered::Unchanged);
    };
    let wanted = ctx
        .settings
        .get()
        .unwrap_or_else(|| &request.loc_conf::<Limits>().block.settings)
        .headers();
    let filtered = ctx.with_claims(|claims| {
        let Some(answer) = ctx.answer.get() else {
            wanted
                .on_pass
                .then(|| headers::add(request, claims, None, wanted.legacy))
                .transpose()?;
            return Ok(Filtered::Unchanged);
        };
        let wording = document::word(request, answer, claims)?;
        if if matches!(answer.reason, Reason::Limit(_)) {
            wanted.on_refusal
        } else {
            wanted.on_pass
        } {
            headers::add(request, claims, wording.fields, wanted.legacy)?;
        }
        answer.render(request, claims, wording.body)
    });
    headers::yield_to_add_header(request);
    filtered
}

impl<'r> Answer<'r> {
    /// The zone that refuses, and the refusal's type.
    pub fn culprit(&self, claims: &[Claim<'r>]) -> Option<(&'r Zone, &'static str)> {
        match self.reason {
            Reason::Limit(named) => claims
                .get(named)
                .map(|claim| (&*claim.tag.limit.zone, claim.type_name())),
            Reason::Blocked(zone) => Some((zone, "blocked")),
            Reason::Problem(_) => None,
        }
    }

    fn render(
        &self,
        request: Request<'r>,
        claims: &[Claim<'r>],
        body: &'r [u8],
    ) -> Result<Filtered<'r>, OutOfMemory> {
        // An `error_page` wipes the mark, unless it is a redirect.
        let is_built_in_page = request.is_marked() && request.status() >= 400;
        if !is_built_in_page {
            REPLACED
                .iter()
                .for_each(|name| request.remove_header(name.as_bytes()));
        }
        self.add_headers(request, claims)?;
        if !is_built_in_page {
            return Ok(Filtered::Unchanged);
        }
        if request.is_grpc() {
            return grpc::answer(request, self, claims);
        }
        request.set_content_type(PROBLEM);
        Ok(Filtered::Body(body))
    }

    fn add_headers(&self, request: Request<'r>, claims: &[Claim<'r>]) -> Result<(), OutOfMemory> {
        if let Some(seconds) = self.wait.and_then(Wait::seconds) {
            request.add_header(
                b"Retry-After",
                request.pool().number(seconds.min(MAX_RETRY_AFTER))?,
            )?;
        }
        if let Some((zone, type_name)) = self.culprit(claims) {
            request.add_header(b"X-RateLimit-Name", zone.name.as_bytes())?;
            request.add_header(b"X-RateLimit-Type", type_name.as_bytes())?;
            request.add_header(b"X-RateLimit-Scope", zone.scope.name().as_bytes())?;
            if let (true, Some(Wait::Milliseconds(wait))) = (zone.unit().is_metered(), self.wait) {
                request.add_header(
                    b"retry-after-ms",
                    request
                        .pool()
                        .number(wait.clamp(1, MAX_RETRY_AFTER * SECOND))?,
                )?;
            }
        }
        if self.wait > Some(MAX_PATIENCE) {
            request.add_header(b"X-Should-Retry", b"false")?;
        }
        request.add_header(b"Cache-Control", b"no-store")
    }
}
