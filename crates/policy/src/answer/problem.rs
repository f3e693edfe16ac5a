//! `application/problem+json` bodies (RFC 9457).

use super::{Scope, Text};
use limit_id_limiter::{
    claim::{Claim, Outcome, Wait},
    clock::SECOND,
    rule::{Quota, Rate, Rule, Unit, Window},
};

/// The most that a body takes beside names and a caller's own detail.
pub const SPACE: usize = 1536;
/// What each byte of a caller's own detail may take.
pub const DETAIL_SPACE: usize = 6;

/// What a refusal by a key's `rejections=` names, in a zone's place.
pub const REJECTIONS: &str = "rejections";

/// A limit's refusal of a request.
pub struct Document<'r> {
    pub name: &'r str,
    pub scope: Scope,
    pub rule: &'r Rule<'r>,
    pub particulars: Particulars,
    /// For a zone with `unit=`.
    pub budget: Option<Budget>,
}

#[derive(Clone, Copy)]
pub struct Budget {
    pub unit: Unit,
    pub left: u64,
    pub needed: u64,
}

/// All in which one limit's refusals differ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Particulars {
    status: u16,
    cause: Cause,
    /// The seconds to wait, and the second since 1970 at which they end.
    retry: Option<(u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Exceeded,
    /// Some of a quota is left.
    CostsMore,
    /// A quota resets before another limit lets the retry pass.
    Outlasted,
    Held,
    Banned,
    Full,
}

impl Particulars {
    /// `claim` is the refused one that clears last. `now` is in milliseconds since 1970.
    #[inline]
    pub fn new<T>(status: u16, claim: &Claim<'_, T>, wait: Wait, now: u64) -> Self {
        let cause = match claim.rule {
            _ if claim.outcome == Outcome::Full => Cause::Full,
            _ if claim.outcome == Outcome::Held => Cause::Held,
            _ if claim.outcome == Outcome::Banned => Cause::Banned,
            Rule::Quota(_) if claim.remaining() > 0 => Cause::CostsMore,
            Rule::Quota(_) if wait > claim.wait() => Cause::Outlasted,
            _ => Cause::Exceeded,
        };
        let end = if let Wait::Milliseconds(wait) = wait {
            claim.date_after(wait, now).div_ceil(SECOND)
        } else {
            0
        };
        Self {
            status,
            cause,
            retry: wait.seconds().map(|seconds| (seconds, end)),
        }
    }
}

impl Document<'_> {
    /// `violated` names every limit that refused.
    pub fn put_body<'n>(
        &self,
        text: &mut Text<'_>,
        violated: impl Iterator<Item = &'n str> + Clone,
    ) {
        let put_members =
            |text: &mut Text<'_>, is_repeat| self.put_members(text, is_repeat, violated.clone());
        put_document(text, put_members, |text| self.put_detail(text, "\\\""));
    }

    fn put_members<'n>(
        &self,
        text: &mut Text<'_>,
        is_repeat: bool,
        violated: impl Iterator<Item = &'n str>,
    ) {
        const TYPES: &str = "\"type\":\"https://iana.org/assignments/http-problem-types#";
        match (self.particulars.cause, self.rule) {
            (Cause::Full, _) if !is_repeat || self.budget.is_none() => {
                text.put(TYPES).put("temporary-reduced-capacity")
            }
            _ if !is_repeat || self.budget.is_none() => text.put(TYPES).put("quota-exceeded"),
            // OpenAI's words, by which programs tell a wait from an empty budget.
            (Cause::Held | Cause::Banned | Cause::Full, _) | (_, Rule::Rate(_)) => {
                text.put("\"type\":\"rate_limit_exceeded\",\"code\":\"rate_limit_exceeded")
            }
            _ => text.put("\"type\":\"insufficient_quota\",\"code\":\"insufficient_quota"),
        };
        put_status(text, self.particulars.status);
        self.put_detail(text, "\\\"");
        text.put("\",\"violated-policies\":[\"");
        for (index, name) in violated.enumerate() {
            if index > 0 {
                text.put("\",\"");
            }
            text.put(name);
        }
        let limit_type = if self.particulars.cause == Cause::Banned {
            "ban"
        } else {
            self.rule.kind().name()
        };
        put_ending(text, limit_type, self.scope, self.particulars.retry);
    }

    /// One or two sentences for a person, with `quote` around the limit's name.
    pub fn put_detail(&self, text: &mut Text<'_>, quote: &str) {
        text.put(match self.rule {
            Rule::Rate(_) => "The rate limit ",
            Rule::Quota(_) => "The quota ",
            Rule::Concurrency(_) => "The concurrency limit ",
        });
        let unit = self.budget.map_or(Unit::Requests, |budget| budget.unit);
        put_rule(
            text.put(quote).put(self.name).put(quote).put(" ("),
            self.rule,
            unit,
        );
        let Some((seconds, _)) = self.particulars.retry else {
            text.put(") is less than this request costs, so waiting will not help.");
            return;
        };
        let is_short = |budget: &Budget| {
            budget.left > 0 && !matches!(self.particulars.cause, Cause::Held | Cause::Full)
        };
        if let Some(Budget { left, needed, .. }) = self.budget.filter(is_short) {
            text.put(") has ")
                .quantity(left, unit)
                .put(" left, and this call needs ")
                .quantity(needed, unit);
            text.put(". Ask for fewer output tokens, or try again in ")
                .span(seconds)
                .put(".");
            return;
        }
        let slides = matches!(
            self.rule,
            Rule::Quota(Quota {
                window: Window::Sliding(_),
                ..
            })
        );
        text.put(match (self.particulars.cause, self.rule) {
            (Cause::Held, _) => ") is held by calls that are still running. Try again in ",
            (Cause::Full, _) => ") has no room to count another caller. Try again in ",
            (Cause::Banned, _) => ") was exceeded, and you are shut out for a while. Try again in ",
            (Cause::CostsMore, _) if slides => {
                ") has less left than this request costs. Try again in "
            }
            (Cause::Exceeded, _) if slides => ") is spent. Try again in ",
            (Cause::CostsMore, _) => ") has less left than this request costs. It resets in ",
            (Cause::Outlasted, _) => ") is spent. Try again in ",
            (Cause::Exceeded, Rule::Quota(_)) => ") is spent. It resets in ",
            (Cause::Exceeded, Rule::Rate(_)) => ") is exceeded. Try again in ",
            (Cause::Exceeded, Rule::Concurrency(_)) => ") is reached. Try again in ",
        });
        text.span(seconds).put(".");
    }
}

/// `10000 a day`, `3 in 15 minutes` or `10 at once`
fn put_rule(text: &mut Text<'_>, rule: &Rule<'_>, unit: Unit) {
    match rule {
        Rule::Rate(bucket) => text
            .quantity(bucket.rate.requests, unit)
            .put(" ")
            .per(bucket.rate.period),
        Rule::Quota(quota) => match quota.window {
            Window::Calendar(period, _) => text
                .quantity(quota.limit, unit)
                .put(" ")
                .per_unit(period.name()),
            Window::Anchored(..) => text.quantity(quota.limit, unit).put(" ").per_unit("month"),
            Window::FromFirstRequest(length) | Window::Sliding(length) => {
                text.quantity(quota.limit, unit).put(" ").per(length)
            }
        },
        Rule::Concurrency(limit) => text.number(*limit).put(" at once"),
    };
}

/// For a key that the operator has blocked, with `quote` around the limit's name.
pub fn put_blocked_detail(text: &mut Text<'_>, name: &str, seconds: Option<u64>, quote: &str) {
    text.put("You are blocked by the limit ")
        .put(quote)
        .put(name)
        .put(quote)
        .put(".");
    if let Some(seconds) = seconds {
        text.put(" Try again in ").span(seconds).put(".");
    }
}

/// `retry` is the seconds to wait, and the second since 1970 at which they end.
pub fn put_blocked(text: &mut Text<'_>, name: &str, scope: Scope, retry: Option<(u64, u64)>) {
    let put_detail = |text: &mut Text<'_>| {
        put_blocked_detail(text, name, retry.map(|(seconds, _)| seconds), "\\\"")
    };
    let put_members = |text: &mut Text<'_>, _| {
        put_status(text.put("\"type\":\"about:blank"), 403);
        put_detail(text);
        put_ending(
            text.put("\",\"violated-policies\":[\"").put(name),
            "blocked",
            scope,
            retry,
        );
    };
    put_document(text, put_members, put_detail);
}

/// For a credential that is not accepted, from an address that has spent its `rate` of rejections.
pub fn put_rejections_detail(text: &mut Text<'_>, rate: Rate, seconds: u64) {
    text.put("Too many credentials from your address were rejected (")
        .number(rate.requests)
        .put(" ")
        .per(rate.period)
        .put("), so only those that were accepted before pass. Try again in ")
        .span(seconds)
        .put(".");
}

/// `retry` is as for [`put_blocked`].
pub fn put_rejections(text: &mut Text<'_>, status: u16, rate: Rate, retry: (u64, u64)) {
    let put_detail = |text: &mut Text<'_>| put_rejections_detail(text, rate, retry.0);
    let put_members = |text: &mut Text<'_>, _| {
        text.put("\"type\":\"https://iana.org/assignments/http-problem-types#quota-exceeded");
        put_status(text, status);
        put_detail(text);
        text.put("\",\"violated-policies\":[\"").put(REJECTIONS);
        put_ending(text, "rate", Scope::Source, Some(retry));
    };
    put_document(text, put_members, put_detail);
}

/// What follows the last name of a violated policy.
fn put_ending(text: &mut Text<'_>, limit_type: &str, scope: Scope, retry: Option<(u64, u64)>) {
    text.put("\"],\"limit_type\":\"")
        .put(limit_type)
        .put("\",\"scope\":\"")
        .put(scope.name());
    if let Some((seconds, end)) = retry {
        text.put("\",\"retry_after\":")
            .number(seconds)
            .put(",\"reset_at\":\"")
            .date(end);
    }
    text.put("\"");
}

/// A body for any other error.
pub fn put_error(text: &mut Text<'_>, status: u16, detail: &str) {
    let put_detail = |text: &mut Text<'_>| {
        for byte in detail.bytes() {
            match byte {
                b'"' | b'\\' => text.put([b'\\', byte]),
                ..b' ' => text.put(" "),
                _ => text.put([byte]),
            };
        }
    };
    let put_members = |text: &mut Text<'_>, _| {
        put_status(text.put("\"type\":\"about:blank"), status);
        put_detail(text);
        text.put("\"");
    };
    put_document(text, put_members, put_detail);
}

/// OpenAI's SDKs show `error.message`, and keep nothing but `error`. So it repeats the other
/// members.
fn put_document(
    text: &mut Text<'_>,
    put_members: impl Fn(&mut Text<'_>, bool),
    put_detail: impl Fn(&mut Text<'_>),
) {
    put_members(text.put("{"), false);
    put_detail(text.put(",\"error\":{\"message\":\""));
    put_members(text.put("\","), true);
    text.put("}}\n");
}

fn put_status(text: &mut Text<'_>, status: u16) {
    if status == 429 {
        text.put("\",\"title\":\"Too Many Requests\",\"status\":429,\"detail\":\"");
    } else {
        text.put("\",\"title\":\"")
            .put(title(status))
            .put("\",\"status\":")
            .number(status.into())
            .put(",\"detail\":\"");
    }
}

fn title(status: u16) -> &'static str {
    match status {
        400 => "Bad Request",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        409 => "Conflict",
        413 => "Content Too Large",
        415 => "Unsupported Media Type",
        412 => "Precondition Failed",
        422 => "Unprocessable Content",
        500 => "Internal Server Error",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        507 => "Insufficient Storage",
        _ => "Too Many Requests",
    }
}
