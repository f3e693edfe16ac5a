//! Limits and costs that come from variables.

use super::Failure;
use crate::config::{Allowance, Limit, Plan, Value};
use crate::journal;
use crate::nginx::Request;
use limit_id_engine::answer::Escaped;
use limit_id_engine::rule::{Bucket, Malformed, Quota, Rate, Rule, parse_at_once, parse_cost};

/// Why a plan gives no rule.
enum NoRule {
    Off,
    Failed(Failure),
}

impl From<Failure> for NoRule {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// `None` if the plan is `off`.
#[inline(always)]
pub fn rule<'r>(request: Request<'r>, limit: &'static Limit) -> Result<Option<&'r Rule<'r>>, Failure> {
    limit.rule.as_ref().map_or_else(|| variable_rule(request, limit), |rule| Ok(Some(rule)))
}

#[inline(always)]
pub fn cost(request: Request<'_>, limit: &Limit) -> Result<u64, Failure> {
    match limit.cost {
        Value::Fixed(cost) => Ok(cost),
        Value::Variable(template, word) => parsed(request, limit, word, request.evaluate(template)?, parse_cost),
    }
}

#[inline(never)]
fn variable_rule<'r>(request: Request<'r>, limit: &'static Limit) -> Result<Option<&'r Rule<'r>>, Failure> {
    match evaluate(request, limit) {
        Ok(rule) => Ok(Some(request.pool().put(rule)?)),
        Err(NoRule::Off) => Ok(None),
        Err(NoRule::Failed(failure)) => Err(failure),
    }
}

fn evaluate(request: Request<'_>, limit: &Limit) -> Result<Rule<'static>, NoRule> {
    let Plan { allowance, burst, delay } = limit.plan;
    let count = |value| resolve(request, limit, value, parse_at_once);
    Ok(match allowance {
        Allowance::Rate(rate) => {
            let (rate, burst) = (resolve(request, limit, rate, Rate::parse)?, count(burst)?);
            let bucket = Bucket::new(rate, burst, delay.map(count).transpose()?);
            Rule::Rate(bucket.map_err(|why| malformed(request, limit, "burst", burst.to_string().as_bytes(), why))?)
        }
        Allowance::Quota(quota, calendar) => {
            Rule::Quota(resolve(request, limit, quota, |text| Quota::parse(text, calendar))?)
        }
        Allowance::Concurrency(at_once) => Rule::Concurrency(count(at_once)?),
    })
}

fn resolve<T>(
    request: Request<'_>,
    limit: &Limit,
    value: Value<T>,
    parse: impl FnOnce(&str) -> Result<T, Malformed>,
) -> Result<T, NoRule> {
    match value {
        Value::Fixed(value) => Ok(value),
        Value::Variable(template, word) => match request.evaluate(template).map_err(Failure::from)? {
            b"off" => Err(NoRule::Off),
            text => Ok(parsed(request, limit, word, text, parse)?),
        },
    }
}

#[inline(never)]
fn parsed<T>(
    request: Request<'_>,
    limit: &Limit,
    word: &str,
    text: &[u8],
    parse: impl FnOnce(&str) -> Result<T, Malformed>,
) -> Result<T, Failure> {
    parse(&String::from_utf8_lossy(text)).map_err(|why| malformed(request, limit, word, text, why))
}

#[cold]
fn malformed(request: Request<'_>, limit: &Limit, word: &str, text: &[u8], why: Malformed) -> Failure {
    journal::fault(request, Some(limit.zone), format_args!("invalid value \"{}\" for {word}: {why}", Escaped(text)));
    Failure::Misconfigured
}
