//! From what became of a request to what its claims cost in the end.

use crate::View;
use crate::claim::Claim;
use crate::config::{Limit, Settings};
use crate::identify::Call;
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::rule::{Kind, MAX_COUNT, Unit};
use limit_id_llm::Usage;

/// What a stage's limits need of the response.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Duties {
    pub adds_headers: bool,
    pub needs_status: bool,
    /// To refund a client that left, settle a cost, free a slot or report what was used.
    pub acts_at_end: bool,
    /// To read a model's usage.
    pub meters: bool,
}

impl Duties {
    pub(crate) fn of<'l>(settings: &Settings, limits: impl Iterator<Item = &'l Limit>) -> Self {
        limits.fold(Self::default(), |others, limit| Self {
            adds_headers: settings.headers().on_pass,
            needs_status: others.needs_status || limit.needs_status(),
            acts_at_end: others.acts_at_end
                || limit.needs_status()
                || limit.settle.is_some()
                || limit.is_concurrency()
                || limit.zone.report_size.is_some()
                || limit.is_metered(),
            meters: others.meters || limit.is_metered(),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Occasion {
    /// A later stage or another feature refused the request.
    Refused,
    /// With this status. The client may have left before it.
    Answered(u16),
    Ended,
}

/// Whether a claim's charge is taken back for good.
#[inline]
pub fn is_cancelled(claim: &Claim<'_>, occasion: Occasion) -> bool {
    claim.outcome == Outcome::Charged
        && match occasion {
            // Rates of requests paid for work that is already done.
            Occasion::Refused => claim.rule.kind() != Kind::Rate || claim.tag.limit.is_metered(),
            Occasion::Answered(status) => claim.tag.limit.refund.has(status),
            Occasion::Ended => claim.rule.kind() == Kind::Concurrency,
        }
}

/// What a call to a model has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bill {
    /// It never reached the upstream, or that answered with an error.
    Nothing,
    /// As the response states it.
    Usage(Usage),
    /// The response states none, or not all of it.
    Estimate(Usage),
}

impl Bill {
    /// `seen` is what there was of the response. llama.cpp states what one choice of one prompt has
    /// used. So of several, a figure that is far too low does not stand.
    pub fn stated(call: &Call<'_>, mut usage: Usage, seen: Usage) -> Self {
        let is_far_below = |stated: u64, estimate: u64| stated * 3 < estimate * 2;
        if call.ask.choices > 1 && is_far_below(usage.output, seen.output) {
            usage.output = seen.output;
        }
        if call.ask.choices > 1
            && call.ask.has_several_prompts
            && is_far_below(usage.input, call.ask.input)
        {
            usage.input = call.ask.input;
        }
        Self::Usage(usage)
    }

    pub fn estimate(call: &Call<'_>, seen: Usage) -> Self {
        Self::Estimate(Usage {
            input: if seen.input > 0 {
                seen.input
            } else {
                call.ask.input
            },
            ..seen
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Nothing => "none",
            Self::Usage(_) => "reported",
            Self::Estimate(_) => "estimated",
        }
    }

    pub fn usage(self) -> Usage {
        if let Self::Usage(usage) | Self::Estimate(usage) = self {
            usage
        } else {
            Usage::default()
        }
    }

    /// The cost of a claim under `unit=` that has `reserved` so much.
    pub fn cost(self, call: &Call<'_>, unit: Unit, reserved: u64) -> u64 {
        let least = if matches!(self, Self::Estimate(_)) && call.settings.keeps_reservation() {
            reserved
        } else {
            0
        };
        call.amount(unit, &self.usage())
            .unwrap_or(reserved)
            .max(least)
    }
}

/// The cost that `settle=` names. A fraction is rounded up, and a cost past the largest is the
/// largest.
pub fn final_cost<'r>(request: impl View<'r>, limit: &Limit) -> Option<u64> {
    cost_in(request.variable(limit.settle?))
}

/// The same before the request's end, which leaves the variable to be read anew then.
pub fn cost_so_far<'r>(request: impl View<'r>, limit: &Limit) -> Option<u64> {
    cost_in(request.peek(limit.settle?))
}

fn cost_in(text: &[u8]) -> Option<u64> {
    let cost: f64 = str::from_utf8(text).ok()?.trim().parse().ok()?;
    (cost.is_finite() && cost >= 0.0).then(|| (cost.ceil() as u64).min(MAX_COUNT))
}

/// The application's status, from the last status of each upstream that a request went through.
/// `None` where nginx's own stands. What follows an error or a redirect is only how nginx presents
/// it.
pub fn status_of_upstreams(statuses: impl Iterator<Item = Option<u16>>) -> Option<u16> {
    let mut last = None;
    for status in statuses {
        last = status;
        if status >= Some(300) {
            break;
        }
    }
    last
}

/// The usual HTTP status for each gRPC code. A cancelled call is a client that left.
pub fn status_of_grpc(code: &[u8]) -> u16 {
    const STATUSES: [u16; 17] = [
        200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401,
    ];
    let code = str::from_utf8(code)
        .ok()
        .and_then(|code| code.trim().parse::<usize>().ok());
    code.and_then(|code| STATUSES.get(code))
        .map_or(500, |&status| status)
}
