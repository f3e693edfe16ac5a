//! Turning a refusal into a response.
//!
//! A refusal leaves through nginx's own error handling, so that `error_page` and `add_header`
//! apply. The header filter then adds the headers, and swaps nginx's built-in page for a problem
//! document.

mod document;
mod grpc;
mod headers;

pub use document::LatestRefusal;

use super::Limits;
use crate::nginx::{Filtered, Interest, OutOfMemory, Request, Responder, Stop, Until};
use crate::tokens;
use limit_id_identity::body::Unreadable;
use limit_id_limiter::claim::Wait;
use limit_id_limiter::clock::SECOND;
use limit_id_policy::{
    admission::{Admission, Reason, Refusal},
    answer::problem::REJECTIONS,
    claim::Claim,
    config::Zone,
};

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

/// Has nginx's error handling answer a request that the admission has refused.
#[inline]
pub fn send_refusal(request: Request<'_>, admission: &Admission<'_>) -> Stop {
    let is_watched = request
        .set_source(Responder::Refusal)
        .and(request.observe::<Limits>(Interest::Filter));
    let (Ok(()), Some(refusal)) = (is_watched, admission.refusal()) else {
        return Stop::Fail(500);
    };
    request.cycle().start_ticking();
    request.mark();
    // With `recursive_error_pages`, the same page would refuse it again.
    if request.is_grpc() || admission.is_refused_again() {
        request.forgo_error_page();
    }
    Stop::Fail(refusal.status)
}

/// Ends the request with a problem document. `retry_after` is in seconds.
pub fn problem(request: Request<'_>, status: u16, detail: &str, retry_after: Option<u64>) -> Stop {
    let Ok(admission) = request.admission_or_new() else {
        return OutOfMemory.into();
    };
    admission.refuse_with_problem(request, status, detail, retry_after);
    send_refusal(request, admission)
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

/// Parks the request until its body is read, and refuses it as soon as that is over `max_body`.
pub fn read_body(request: Request<'_>, max_body: Option<usize>) -> Stop {
    fn refuse(request: Request<'_>, max_body: usize) -> Stop {
        let Ok(admission) = request.admission_or_new() else {
            return OutOfMemory.into();
        };
        admission.refuse_for(request, None, Unreadable::TooLarge { max_body }.into());
        send_refusal(request, admission)
    }
    request
        .cap_body(max_body.map(|max_body| (max_body, refuse as _)))
        .map_or_else(Stop::from, |()| Stop::Park(Until::BodyIsRead))
}

#[inline]
pub fn filter_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
    let Some(admission) = request.admission() else {
        return Ok(Filtered::Unchanged);
    };
    let claims = admission.claims();
    let (refusal, claims, block) = match admission.refusal_on_error_page(request, request.status())
    {
        Some(it) => (Some(it.refusal), it.claims, it.block),
        None => (
            admission.refusal(),
            claims.as_deref().unwrap_or_default(),
            admission.checked_in(),
        ),
    };
    let block = block.unwrap_or_else(|| &request.loc_conf::<Limits>().block);
    let wanted = block.settings.headers();

    let mut filtered = Filtered::Unchanged;
    if let Some(refusal) = refusal {
        let wording = document::word(request, &refusal, claims)?;
        let has_fields = match refusal.reason {
            Reason::Limit(_) => wanted.on_refusal,
            _ => wanted.on_pass,
        };
        if has_fields {
            headers::add(request, claims, wording.fields, wanted.legacy)?;
        }
        filtered = render(request, &refusal, claims, wording.body)?;
    } else if wanted.on_pass {
        headers::add(request, claims, None, wanted.legacy)?;
    }
    headers::yield_to_add_header(request);
    Ok(filtered)
}

/// The zone that refuses, and the refusal's type.
#[inline]
pub fn culprit<'r>(
    refusal: &Refusal<'r>,
    claims: &[Claim<'r>],
) -> Option<(&'r Zone, &'static str)> {
    match refusal.reason {
        Reason::Limit(named) => claims
            .get(named)
            .map(|it| (&*it.tag.limit.zone, it.type_name())),
        Reason::Blocked(zone) => Some((zone, "blocked")),
        Reason::Rejections(_) | Reason::Problem(_) => None,
    }
}

fn render<'r>(
    request: Request<'r>,
    refusal: &Refusal<'r>,
    claims: &[Claim<'r>],
    body: &'r [u8],
) -> Result<Filtered<'r>, OutOfMemory> {
    // An `error_page` wipes the mark, unless it is a redirect.
    let is_built_in_page = request.is_marked() && request.status() >= 400;
    if !is_built_in_page {
        for name in REPLACED {
            request.remove_header(name.as_bytes());
        }
    }
    add_headers(request, refusal, claims)?;
    if !is_built_in_page {
        return Ok(Filtered::Unchanged);
    }
    if request.is_grpc() {
        return grpc::answer(request, refusal, claims);
    }
    request.set_content_type(PROBLEM);
    Ok(Filtered::Body(body))
}

fn add_headers<'r>(
    request: Request<'r>,
    refusal: &Refusal<'r>,
    claims: &[Claim<'r>],
) -> Result<(), OutOfMemory> {
    let pool = request.pool();
    if let Some(seconds) = refusal.wait.and_then(Wait::seconds) {
        request.add_header(b"Retry-After", pool.number(seconds.min(MAX_RETRY_AFTER))?)?;
    }
    if let Some((zone, type_name)) = culprit(refusal, claims) {
        request.add_header(b"X-RateLimit-Name", zone.name.as_bytes())?;
        request.add_header(b"X-RateLimit-Type", type_name.as_bytes())?;
        request.add_header(b"X-RateLimit-Scope", zone.scope.name().as_bytes())?;
        if zone.unit().is_metered()
            && let Some(Wait::Milliseconds(wait)) = refusal.wait
        {
            let wait = wait.clamp(1, MAX_RETRY_AFTER * SECOND);
            request.add_header(b"retry-after-ms", pool.number(wait)?)?;
        }
    }
    if let (401, Reason::Problem(_)) = (refusal.status, refusal.reason) {
        let challenge: &[u8] = if tokens::has_failed(request) {
            br#"Bearer error="invalid_token""#
        } else {
            b"Bearer"
        };
        request.add_header(b"WWW-Authenticate", challenge)?;
    }
    if let Reason::Rejections(_) = refusal.reason {
        request.add_header(b"X-RateLimit-Name", REJECTIONS.as_bytes())?;
        request.add_header(b"X-RateLimit-Type", b"rate")?;
        request.add_header(b"X-RateLimit-Scope", b"source")?;
    }
    if refusal.wait > Some(MAX_PATIENCE) {
        request.add_header(b"X-Should-Retry", b"false")?;
    }
    request.add_header(b"Cache-Control", b"no-store")
}
