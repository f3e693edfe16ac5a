//! What a call to a model holds of a zone with `unit=`, and the cap on its output that fits a budget.

use super::{Failure, ModelCall, Terms, call, plan};
use crate::View;
use crate::claim::Claim;
use crate::config::{Limit, Llm};
use limit_id_limiter::{
    clock::HOUR,
    rule::{Rule, Unit},
};

/// A call is refused rather than left with fewer tokens for its answer.
const LEAST_CAP: u64 = 256;
/// For a model whose context the price list does not give. Hardly any has more.
const LARGEST_CONTEXT: u64 = 2_000_000;

/// Whether it is a budget that calls are fitted to. Under any other rule a call can wait its turn.
fn is_budget(rule: &Rule<'_>) -> bool {
    matches!(rule, Rule::Quota(quota) if quota.length() > HOUR)
}

fn whole_limit(rule: &Rule<'_>) -> u64 {
    rule.capacity() / rule.unit()
}

/// `None` for a request that is free.
#[cold]
pub(super) fn terms<'r>(
    request: impl View<'r>,
    settings: &'r Llm,
    limit: &'r Limit,
    rule: &Rule<'_>,
) -> Result<Option<Terms>, Failure<'r>> {
    let unit = limit.plan.unit;
    let paid_at_once = |cost, needs: u64| Terms {
        cost,
        needs: needs.min(whole_limit(rule)).max(1),
        hold: None,
    };
    if let Some(used) = request.logged_use(unit) {
        let needs = plan::cost(request, limit)?.unwrap_or(used);
        return Ok((!call::is_free(request)).then(|| paid_at_once(used, needs)));
    }
    let call = match call::read(request, settings) {
        Ok(Some(call)) => call,
        Err(Failure::Unmetered) if !settings.refuses_other() => {
            return Ok(Some(paid_at_once(limit.other_cost, limit.other_cost)));
        }
        other => return other.map(|_| None),
    };
    let is_free = call.most(unit).ok_or(Failure::Unpriced(call.ask.model))? == 0;
    let call = call.note(request)?;
    let (needs, hold) = match plan::cost(request, limit)? {
        Some(cost) if is_budget(rule) => (cost, cost),
        Some(cost) => (cost.min(whole_limit(rule)), cost.min(whole_limit(rule))),
        None => call.needs_and_hold(unit, rule, None),
    };
    Ok(Some(Terms {
        cost: 0,
        needs: needs.max((!is_free).into()),
        hold: Some(hold),
    }))
}

impl ModelCall<'_> {
    /// For each choice.
    fn cap_under(&self, rule: &Rule<'_>) -> u64 {
        self.ask.cap.unwrap_or_else(|| match is_budget(rule) {
            true => self.max_output(),
            false => self.settings.max_output(),
        })
    }

    /// The most for this input, and this cap on each choice.
    fn worth(&self, unit: Unit, input: u64, cap: u64) -> u64 {
        let output = cap.saturating_mul(self.ask.choices);
        self.most_for(unit, input, output).unwrap_or(0)
    }

    fn least_cap(&self, cap: u64) -> u64 {
        match self.may_be_fitted {
            true => cap.min(LEAST_CAP.max(self.ask.thinking_budget.saturating_add(1))),
            false => cap,
        }
    }

    /// What must be unspent for the call to pass, and what it holds if the budget allows that.
    fn needs_and_hold(&self, unit: Unit, rule: &Rule<'_>, lowered: Option<u64>) -> (u64, u64) {
        let ask = &self.ask;
        let cap = self.cap_under(rule).min(lowered.unwrap_or(u64::MAX));
        if !is_budget(rule) {
            let hold = self.worth(unit, ask.input, cap).min(whole_limit(rule));
            return (hold, hold);
        }
        let mut input = ask.input;
        if ask.has_unseen_input {
            let context = self
                .prices()
                .map(|it| it.max_input_tokens.unwrap_or(LARGEST_CONTEXT))
                .max();
            input = input.max(context.unwrap_or(LARGEST_CONTEXT));
        }
        let needs = self.worth(unit, ask.input, self.least_cap(cap));
        (needs, self.worth(unit, input, cap))
    }

    /// Sizes a hold that is not taken, for a cap that may be lowered, within what is unspent.
    pub(crate) fn size_hold(&self, claim: &mut Claim<'_>, cap: Option<u64>, unspent: Option<u64>) {
        let limit = claim.tag.limit;
        let Some(hold) = claim.hold.filter(|_| limit.cost.is_none()) else {
            return;
        };
        let (needs, mut amount) = self.needs_and_hold(limit.plan.unit, claim.rule, cap);
        if let Some(unspent) = unspent.filter(|_| is_budget(claim.rule)) {
            amount = amount.min(unspent);
        }
        hold.amount.set(amount);
        if claim.needs > 0 {
            claim.needs = needs.max(1);
        }
    }

    /// The largest cap that so much of the claim's zone pays for, if the call's own must be lowered.
    pub(crate) fn cap_within(&self, claim: &Claim<'_>, budget: u64) -> Option<u64> {
        let limit = claim.tag.limit;
        let fits = |cap| self.worth(limit.plan.unit, self.ask.input, cap) <= budget;
        let mut too_high = self.cap_under(claim.rule);
        let mut fitting = self.least_cap(too_high);
        let is_fitted = claim.hold.is_some() && limit.cost.is_none() && is_budget(claim.rule);
        if !is_fitted || fitting == too_high || fits(too_high) {
            return None;
        }
        while fitting + 1 < too_high {
            let middle = fitting.midpoint(too_high);
            if fits(middle) {
                fitting = middle;
            } else {
                too_high = middle;
            }
        }
        Some(fitting)
    }
}
