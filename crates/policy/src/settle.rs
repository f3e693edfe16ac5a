//! What a response says about its request: the status, a cost, or what a model used.

use crate::View;
use crate::config::Limit;
use crate::identify::{ModelCall, amount};
use limit_id_limiter::rule::{MAX_COUNT, Unit};
use limit_id_llm::{Ask, Cost, Meter, Usage};
use std::time::Duration;

/// What a model is taken to write for each choice while nobody sees it.
const TOKENS_A_SECOND: u128 = 100;

/// How a call to a model has ended, as nginx saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It got 400 or above from the upstream, never reached it, or came from nginx's cache. Or its
    /// last try is one of its [`Timeouts`].
    Unserved,
    /// The response is whole.
    Whole,
    /// The upstream broke off.
    Dropped,
    /// So long after it was sent its client left, or nginx timed it out or stopped.
    Cancelled(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Basis {
    Nothing,
    Stated,
    /// What there was of a call that the provider failed.
    Failed,
    Estimated,
}

/// What a call to a model pays for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bill {
    basis: Basis,
    usage: Usage,
    /// `None` without a price.
    dollars: Option<Cost>,
    timeouts: Timeouts,
}

/// The sum of a call's tries that nginx gave up before they were answered. Their providers have had
/// the call, whatever becomes of a later try.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    pub count: usize,
    usage: Usage,
    millionths: u64,
}

impl Timeouts {
    /// `call` is as that try was sent.
    pub fn add(&mut self, call: &ModelCall<'_>, elapsed: Duration, date: u64) {
        let bill = Bill::of(call, None, End::Cancelled(elapsed), date);
        self.count += 1;
        self.usage.input += bill.usage.input;
        self.usage.output += bill.usage.output;
        self.millionths += bill.dollars.map_or(0, |cost| cost.millionths);
    }

    /// As [`Bill::cost`].
    pub fn cost(self, call: &ModelCall<'_>, unit: Unit, hold: u64) -> u64 {
        let used = amount(unit, &self.usage).unwrap_or(self.millionths);
        let least = if call.settings.keeps_reservation() {
            hold * self.count as u64
        } else {
            0
        };
        used.max(least).min(MAX_COUNT)
    }
}

impl Bill {
    /// `meter` has read what there was of the response. `date` is in seconds since 1970.
    pub fn of(call: &ModelCall<'_>, meter: Option<&Meter>, end: End, date: u64) -> Self {
        let cap = call.ask.most_output(call.max_output());
        let (basis, usage) = paid_for(&call.ask, cap, meter, end);
        let dollars = call.price.filter(|_| basis != Basis::Nothing).map(|price| {
            let receipt = meter.map(Meter::receipt).unwrap_or_default();
            let mut cost = price.of(&receipt.raised_to(usage), &call.ask.service, date);
            if call.other_prices().any(|price| price.is_none()) {
                cost.unpriced = cost.unpriced.or(Some("a fallback, or a tool's model"));
            }
            cost
        });
        Self {
            basis,
            usage,
            dollars,
            timeouts: Timeouts::default(),
        }
    }

    pub fn after(self, timeouts: Timeouts) -> Self {
        Self { timeouts, ..self }
    }

    pub fn name(self) -> &'static str {
        match (self.basis, self.timeouts.count) {
            (Basis::Nothing, 0) => "none",
            (Basis::Stated, 0) => "reported",
            _ => "estimated",
        }
    }

    pub fn is_stated(self) -> bool {
        self.basis == Basis::Stated
    }

    pub fn usage(self) -> Usage {
        Usage {
            input: self.usage.input + self.timeouts.usage.input,
            output: self.usage.output + self.timeouts.usage.output,
            ..self.usage
        }
    }

    /// What the provider bills for it and the list has no price for.
    pub fn unpriced(self) -> Option<&'static str> {
        self.dollars?.unpriced
    }

    /// The charge under `unit=`, for a call whose hold there was `hold`.
    pub fn cost(self, call: &ModelCall<'_>, unit: Unit, hold: u64) -> u64 {
        let dollars = self.dollars.map(|cost| cost.millionths);
        let used = amount(unit, &self.usage).or(dollars).unwrap_or(hold);
        let last_try = match self.basis {
            Basis::Nothing => 0,
            Basis::Estimated if call.settings.keeps_reservation() => used.max(hold),
            _ => used,
        };
        (last_try + self.timeouts.cost(call, unit, hold)).min(MAX_COUNT)
    }
}

/// `cap` is for all choices together.
fn paid_for(ask: &Ask<'_>, cap: u64, meter: Option<&Meter>, end: End) -> (Basis, Usage) {
    let mut seen = meter.map(Meter::usage_so_far).unwrap_or_default();
    // What a reranker answers with is its input.
    if cap == 0 {
        seen.output = 0;
    }
    let has_failed = end == End::Dropped || meter.is_some_and(Meter::has_failed);
    let so_far = Usage {
        input: if seen.input > 0 {
            seen.input
        } else {
            ask.input
        },
        ..seen
    };
    match (end, meter.and_then(Meter::usage)) {
        (End::Unserved, _) => (Basis::Nothing, Usage::default()),
        (_, Some(stated)) => (Basis::Stated, for_all_choices(ask, stated, seen)),
        _ if has_failed && seen.input + seen.output == 0 => (Basis::Nothing, Usage::default()),
        _ if has_failed => (Basis::Failed, so_far),
        (End::Cancelled(elapsed), None) => {
            let unseen = elapsed.as_millis() * TOKENS_A_SECOND * u128::from(ask.choices) / 1000;
            let output = seen.output.max(unseen.min(cap.into()) as u64);
            (Basis::Estimated, Usage { output, ..so_far })
        }
        _ => (Basis::Estimated, so_far),
    }
}

/// llama.cpp states what one choice of one prompt has used. So of several, a figure that is far too
/// low does not stand.
fn for_all_choices(ask: &Ask<'_>, mut stated: Usage, seen: Usage) -> Usage {
    let is_far_below = |stated: u64, estimate: u64| stated * 3 < estimate * 2;
    if ask.choices > 1 && is_far_below(stated.output, seen.output) {
        stated.output = seen.output;
    }
    if ask.choices > 1
        && ask.has_several_prompts
        && stated.input > 0
        && is_far_below(stated.input, ask.input)
    {
        stated.input = ask.input;
    }
    stated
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

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str =
        r#"{"type":"message_start","message":{"usage":{"input_tokens":700,"output_tokens":1}}}"#;
    const WORD: &str = r#"{"choices":[{"delta":{"content":"a"},"finish_reason":null}]}"#;
    const FINISH: &str = r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#;
    const DECLINED: &str = r#"{"choices":[{"delta":{},"finish_reason":"content_filter"}]}"#;
    const USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":30,"completion_tokens":7}}"#;
    const ZEROS: &str = r#"{"choices":[],"usage":{"prompt_tokens":0,"completion_tokens":0}}"#;
    const ERROR: &str = r#"{"type":"error","error":{"type":"overloaded_error"}}"#;

    fn after(milliseconds: u64) -> End {
        End::Cancelled(Duration::from_millis(milliseconds))
    }

    /// For a call with an estimated input of 4 and a cap of 1,000 on each choice.
    fn paid(choices: u64, events: &[&str], end: End) -> (Basis, u64, u64) {
        let ask = Ask {
            input: 4,
            choices,
            ..Ask::default()
        };
        let mut meter = Meter::new(b"", false).for_choices(choices);
        for event in events {
            meter.read(format!("data: {event}\n\n").as_bytes());
        }
        meter.end(end == End::Whole);
        let (basis, usage) = paid_for(&ask, 1000 * choices, Some(&meter), end);
        (basis, usage.input, usage.output)
    }

    #[test]
    fn a_final_usage_stands_however_the_call_ends() {
        for end in [End::Whole, End::Dropped, after(9000)] {
            assert_eq!(paid(1, &[WORD, USAGE], end), (Basis::Stated, 30, 7));
            assert_eq!(paid(1, &[WORD, FINISH, ZEROS], end), (Basis::Stated, 0, 0));
        }
    }

    #[test]
    fn a_call_that_was_not_served_pays_nothing() {
        assert_eq!(paid(1, &[USAGE], End::Unserved), (Basis::Nothing, 0, 0));
    }

    #[test]
    fn a_call_that_the_provider_fails_pays_only_if_something_came() {
        for (events, end) in [
            (&[ERROR][..], End::Whole),
            (&[ERROR], after(9000)),
            (&[ZEROS, ERROR], End::Whole),
            (&[DECLINED, "[DONE]"], End::Whole),
            (&[r#"{"type":"ping"}"#], End::Whole),
            (&[], End::Whole),
            (&[], End::Dropped),
        ] {
            assert_eq!(paid(1, events, end), (Basis::Nothing, 0, 0), "{events:?}");
        }
        assert_eq!(
            paid(1, &[START, ERROR], End::Whole),
            (Basis::Failed, 700, 1)
        );
        assert_eq!(
            paid(1, &[START, WORD, WORD], End::Dropped),
            (Basis::Failed, 700, 2)
        );
        assert_eq!(paid(1, &[WORD, WORD], End::Whole), (Basis::Failed, 4, 2));
    }

    #[test]
    fn a_call_that_ends_well_without_a_usage_pays_for_its_input_and_what_was_seen() {
        assert_eq!(
            paid(1, &[WORD, WORD, FINISH], End::Whole),
            (Basis::Estimated, 4, 2)
        );
        assert_eq!(
            paid(1, &[ZEROS, WORD, "[DONE]"], End::Whole),
            (Basis::Estimated, 4, 1)
        );
        assert_eq!(paid(1, &[FINISH], End::Whole), (Basis::Estimated, 4, 0));
    }

    #[test]
    fn a_cancelled_call_pays_by_the_second_and_the_choice_up_to_its_cap() {
        assert_eq!(paid(1, &[], after(2500)), (Basis::Estimated, 4, 250));
        assert_eq!(paid(1, &[ZEROS], after(2500)), (Basis::Estimated, 4, 250));
        assert_eq!(paid(3, &[WORD], after(2500)), (Basis::Estimated, 4, 750));
        assert_eq!(
            paid(3, &[START], after(60_000)),
            (Basis::Estimated, 700, 3000)
        );
        assert_eq!(paid(1, &[WORD; 9], after(10)), (Basis::Estimated, 4, 9));
    }
}
