//! `application/problem+json` bodies (RFC 9457).

use super::{Scope, Text};
use crate::claim::{Claim, Outcome, Wait};
use crate::clock::SECOND;
use crate::rule::{Rule, Window};

/// The most that a body takes beside names and a caller's own detail.
pub const SPACE: usize = 512;

/// A limit's refusal of a request.
pub struct Refusal<'r, 'a, T> {
    pub status: u16,
    pub name: &'r str,
    pub scope: Scope,
    /// Of the refused claims, the one that clears last.
    pub claim: &'r Claim<'a, T>,
    pub wait: Wait,
}

impl<T> Refusal<'_, '_, T> {
    /// `violated` names every limit that refused. `now` is in milliseconds since 1970.
    pub fn put_body<'n>(&self, text: &mut Text<'_>, violated: impl Iterator<Item = &'n str>, now: u64) {
        text.put("{\"type\":\"https://iana.org/assignments/http-problem-types#");
        match self.claim.outcome {
            Outcome::Full => text.put("temporary-reduced-capacity"),
            _ => text.put("quota-exceeded"),
        };
        put_status(text, self.status);
        self.put_detail(text, "\\\"");
        text.put("\",\"violated-policies\":[\"");
        for (index, name) in violated.enumerate() {
            if index > 0 {
                text.put("\",\"");
            }
            text.put(name);
        }
        text.put("\"],\"limit_type\":\"").put(self.claim.rule.kind().name());
        text.put("\",\"scope\":\"").put(self.scope.name());
        if let (Wait::Milliseconds(wait), Some(seconds)) = (self.wait, self.wait.seconds()) {
            text.put("\",\"retry_after\":").number(seconds);
            text.put(",\"reset_at\":\"").date(now.saturating_add(wait).div_ceil(SECOND));
        }
        text.put("\"}\n");
    }

    /// One or two sentences for a person, with `quote` around the limit's name.
    #[inline(always)]
    pub fn put_detail(&self, text: &mut Text<'_>, quote: &str) {
        let rule = self.claim.rule;
        match rule {
            Rule::Rate(_) => text.put("The rate limit "),
            Rule::Quota(_) => text.put("The quota "),
            Rule::Concurrency(_) => text.put("The concurrency limit "),
        };
        text.put(quote).put(self.name).put(quote).put(" (");
        put_rule(text, rule);
        let Some(seconds) = self.wait.seconds() else {
            text.put(") is less than this request costs, so waiting will not help.");
            return;
        };
        match rule {
            _ if self.claim.outcome == Outcome::Full => {
                text.put(") has no room to count another caller. Try again in ")
            }
            Rule::Rate(_) => text.put(") is exceeded. Try again in "),
            Rule::Quota(_) if self.claim.remaining() > 0 => {
                text.put(") has less left than this request costs. It resets in ")
            }
            Rule::Quota(_) if self.wait > self.claim.wait() => text.put(") is spent. Try again in "),
            Rule::Quota(_) => text.put(") is spent. It resets in "),
            Rule::Concurrency(_) => text.put(") is reached. Try again in "),
        };
        text.span(seconds).put(".");
    }
}

/// `10000 a day`, `3 in 15 minutes` or `10 at once`
pub fn put_rule(text: &mut Text<'_>, rule: &Rule<'_>) {
    match rule {
        Rule::Rate(bucket) => text.number(bucket.rate.requests).put(" ").per(bucket.rate.period),
        Rule::Quota(quota) => match quota.window {
            Window::Calendar(period, _) => text.number(quota.limit).put(" ").per_unit(period.name()),
            Window::FromFirstRequest(length) => text.number(quota.limit).put(" ").per(length),
        },
        Rule::Concurrency(limit) => text.number(*limit).put(" at once"),
    };
}

/// A body for any other error. `detail` may take twice its length.
pub fn put_error(text: &mut Text<'_>, status: u16, detail: &str) {
    put_status(text.put("{\"type\":\"about:blank"), status);
    for byte in detail.bytes() {
        match byte {
            b'"' | b'\\' => text.put([b'\\', byte]),
            ..b' ' => text.put(" "),
            _ => text.put([byte]),
        };
    }
    text.put("\"}\n");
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
        422 => "Unprocessable Content",
        500 => "Internal Server Error",
        503 => "Service Unavailable",
        _ => "Too Many Requests",
    }
}
