//! Limits and costs that come from variables, or from an override.

use super::Failure;
use crate::View;
use crate::claim::{Role, Steered};
use crate::config::{Allowance, Limit, Value};
use crate::steer::{BLOCKED, Given, OFF};
use limit_id_identity::Escaped;
use limit_id_identity::body::Unreadable;
use limit_id_limiter::queue::order::parse_weight;
use limit_id_limiter::rule::{
    MAX_COUNT, Malformed, Period, Quota, Rate, Rule, Window, parse_at_once, parse_cost,
};

/// Why a plan gives no rule.
enum NoRule<'r> {
    Off,
    Failed(Failure<'r>),
}

impl<'r> From<Failure<'r>> for NoRule<'r> {
    fn from(failure: Failure<'r>) -> Self {
        Self::Failed(failure)
    }
}

/// A key's rule, with what an operator has changed of it. `None` if it is `off` and in no report.
/// If its role is [`Role::Apart`], the key also needs [`rule_beside`].
#[inline]
pub fn rule_for<'r>(
    request: impl View<'r>,
    limit: &'r Limit,
    id: u64,
    given: Option<Given>,
) -> Result<Option<(&'r Rule<'r>, Option<&'r Steered>)>, Failure<'r>> {
    if given.is_none() {
        let planned = match &limit.rule {
            Some(rule) => Some(rule),
            None => variable_rule(request, limit)?,
        };
        if planned.is_some() || limit.zone.report_size.is_none() {
            return Ok(planned.map(|rule| (rule, None)));
        }
    }
    let Some(own) = steered_rule(request, limit, id, &given.unwrap_or_default())? else {
        return Ok(None);
    };
    let (rule, steered) = &*request.put(own)?;
    Ok(Some((rule, Some(steered))))
}

/// What counts in a key's own window, while its override has another.
#[cold]
pub fn rule_beside<'r>(
    request: impl View<'r>,
    limit: &'r Limit,
) -> Result<(&'r Rule<'r>, &'r Steered), Failure<'r>> {
    let (quota, is_off) = own_quota(request, limit).ok_or(Failure::Misconfigured)?;
    let steered = Steered {
        is_off,
        role: Role::Beside(Rule::Quota(quota)),
        ..Steered::default()
    };
    let (rule, steered) = &*request.put((without_limit(quota), steered))?;
    Ok((rule, steered))
}

fn without_limit(quota: Quota<'static>) -> Rule<'static> {
    Rule::Quota(Quota {
        limit: MAX_COUNT,
        ..quota
    })
}

/// A key's quota but for its override, and whether its plan is `off`. A report counts such a key by
/// the month, and without one it has no window.
fn own_quota<'r>(request: impl View<'r>, limit: &Limit) -> Option<(Quota<'static>, bool)> {
    let calendar = limit.plan.allowance.calendar()?;
    let planned = || evaluate(request, limit, &limit.plan.allowance, None, None).ok();
    if let Some(Rule::Quota(quota)) = limit.rule.or_else(planned) {
        return Some((quota, false));
    }
    let monthly = Quota {
        limit: 0,
        window: Window::by_calendar(Period::Month, calendar),
    };
    let slides = limit.zone.memory.slides;
    let quota = if slides { monthly.sliding() } else { monthly };
    limit.zone.report_size.map(|_| (quota, true))
}

/// Whether a variable of the plan says `off`. The others need not be well formed.
pub fn is_off<'r>(request: impl View<'r>, limit: &Limit) -> bool {
    fn says_off<'r, T>(request: impl View<'r>, value: &Value<T>) -> bool {
        matches!(value, Value::Variable(it, _) if matches!(request.evaluate(it), Ok(b"off")))
    }
    let plan = &limit.plan;
    let mut counts = plan.burst.iter().chain(&plan.delay);
    counts.any(|it| says_off(request, it))
        || match &plan.allowance {
            Allowance::Rate(rate) => says_off(request, rate),
            Allowance::Quota(quota, _) => says_off(request, quota),
            Allowance::Concurrency(at_once) => says_off(request, at_once),
        }
}

/// `None` without `cost=`.
#[inline]
pub fn cost<'r>(request: impl View<'r>, limit: &Limit) -> Result<Option<u64>, Failure<'r>> {
    match &limit.cost {
        None => Ok(None),
        Some(Value::Fixed(cost)) => Ok(Some(*cost)),
        Some(Value::Variable(template, word)) => parsed(
            request,
            limit,
            word,
            request.evaluate(template)?,
            parse_cost,
        )
        .map(Some),
    }
}

/// An empty one is 1.
pub fn weight<'r>(
    request: impl View<'r>,
    limit: &Limit,
    weight: &Value<u64>,
) -> Result<u64, Failure<'r>> {
    match weight {
        Value::Fixed(weight) => Ok(*weight),
        Value::Variable(template, word) => match request.evaluate(template)? {
            b"" => Ok(1),
            text => parsed(request, limit, word, text, parse_weight),
        },
    }
}

fn variable_rule<'r>(
    request: impl View<'r>,
    limit: &'r Limit,
) -> Result<Option<&'r Rule<'r>>, Failure<'r>> {
    match evaluate(
        request,
        limit,
        &limit.plan.allowance,
        limit.plan.burst.as_ref(),
        limit.plan.delay.as_ref(),
    ) {
        Ok(rule) => Ok(Some(request.put(rule)?)),
        Err(NoRule::Off) => Ok(None),
        Err(NoRule::Failed(failure)) => Err(failure),
    }
}

/// The rule of a key that was `given` something, or that a report counts though its plan is `off`.
fn steered_rule<'r>(
    request: impl View<'r>,
    limit: &'r Limit,
    id: u64,
    given: &Given,
) -> Result<Option<(Rule<'static>, Steered)>, Failure<'r>> {
    let (replacement, plan) = (given.replacement(), &limit.plan);
    let mut steered = Steered {
        is_overridden: replacement.is_some(),
        ..Steered::default()
    };
    let planned = || match limit.rule.map_or_else(
        || {
            evaluate(
                request,
                limit,
                &plan.allowance,
                plan.burst.as_ref(),
                plan.delay.as_ref(),
            )
        },
        Ok,
    ) {
        Err(NoRule::Failed(failure)) => Err(failure),
        rule => Ok(rule.ok()),
    };
    let own = match replacement {
        Some(it) if it.limit == BLOCKED => {
            return Err(Failure::Blocked {
                id,
                until: given.blocked_until().unwrap_or(0),
            });
        }
        Some(it) if it.limit == OFF => None,
        Some(it) => match plan.allowance.replaced_by(it.limit, plan.unit) {
            Ok(allowance) => {
                let burst = it.burst.map(Value::Fixed);
                let with_the_lines = evaluate(
                    request,
                    limit,
                    &allowance,
                    burst.as_ref().or(plan.burst.as_ref()),
                    plan.delay.as_ref(),
                );
                // The variables of a plan that is `off` need not give a burst or a delay.
                with_the_lines
                    .or_else(|_| evaluate(request, limit, &allowance, burst.as_ref(), None))
                    .ok()
            }
            Err(_) => planned()?,
        },
        None => planned()?,
    };
    let rule = match own {
        Some(Rule::Quota(quota)) => {
            let own = replacement.and_then(|_| own_quota(request, limit));
            if own.is_some_and(|(own, _)| own.period() != quota.period()) {
                steered.role = Role::Apart;
            }
            steered.credit = given.credit_in(quota.period()).min(MAX_COUNT - quota.limit);
            Rule::Quota(Quota {
                limit: quota.limit + steered.credit,
                ..quota
            })
        }
        Some(rule) => rule,
        None => {
            let reported = limit.zone.report_size;
            let Some((quota, _)) = reported.and_then(|_| own_quota(request, limit)) else {
                return Ok(None);
            };
            steered.is_off = true;
            without_limit(quota)
        }
    };
    Ok(Some((rule, steered)))
}

fn evaluate<'r>(
    request: impl View<'r>,
    limit: &Limit,
    allowance: &Allowance,
    burst: Option<&Value<u64>>,
    delay: Option<&Value<u64>>,
) -> Result<Rule<'static>, NoRule<'r>> {
    let count = |value| resolve(request, limit, value, parse_at_once);
    Ok(match allowance {
        Allowance::Rate(rate) => {
            let (rate, burst) = (
                resolve(request, limit, rate, Rate::parse)?,
                burst.map(count).transpose()?,
            );
            let bucket = limit
                .plan
                .bucket(rate, burst, delay.map(count).transpose()?);
            let too_large = |(burst, why): (u64, _)| {
                malformed(request, limit, "burst", burst.to_string().as_bytes(), why)
            };
            Rule::Rate(bucket.map_err(too_large)?)
        }
        Allowance::Quota(quota, calendar) => {
            let quota = resolve(request, limit, quota, |text| Quota::parse(text, calendar))?;
            Rule::Quota(if limit.zone.memory.slides {
                quota.sliding()
            } else {
                quota
            })
        }
        Allowance::Concurrency(at_once) => Rule::Concurrency(count(at_once)?),
    })
}

fn resolve<'r, T: Copy>(
    request: impl View<'r>,
    limit: &Limit,
    value: &Value<T>,
    parse: impl FnOnce(&str) -> Result<T, Malformed>,
) -> Result<T, NoRule<'r>> {
    match value {
        Value::Fixed(value) => Ok(*value),
        Value::Variable(template, word) => {
            match request.evaluate(template).map_err(Failure::from)? {
                b"off" => Err(NoRule::Off),
                text => Ok(parsed(request, limit, word, text, parse)?),
            }
        }
    }
}

fn parsed<'r, T>(
    request: impl View<'r>,
    limit: &Limit,
    word: &str,
    text: &[u8],
    parse: impl FnOnce(&str) -> Result<T, Malformed>,
) -> Result<T, Failure<'r>> {
    limit
        .plan
        .unit
        .read(&String::from_utf8_lossy(text), parse)
        .map_err(|why| malformed(request, limit, word, text, why))
}

#[cold]
pub fn malformed<'r>(
    request: impl View<'r>,
    limit: &Limit,
    word: &str,
    text: &[u8],
    why: Malformed,
) -> Failure<'r> {
    if limit.is_cost_sent && word.starts_with("cost=") {
        return Unreadable::NotACost.into();
    }
    request.fault(
        Some(&limit.zone),
        format_args!("invalid value \"{}\" for {word}: {why}", Escaped(text)),
    );
    Failure::Misconfigured
}
