//! What a response says about its request: the status, a cost, or what a model used.

use crate::View;
use crate::config::Limit;
use crate::identify::ModelCall;
use limit_id_limiter::rule::{MAX_COUNT, Unit};
use limit_id_llm::Usage;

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
    pub fn stated(call: &ModelCall<'_>, mut usage: Usage, seen: Usage) -> Self {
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

    pub fn estimate(call: &ModelCall<'_>, seen: Usage) -> Self {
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
    pub fn cost(self, call: &ModelCall<'_>, unit: Unit, reserved: u64) -> u64 {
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
