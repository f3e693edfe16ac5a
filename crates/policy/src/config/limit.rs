//! `limit_id`: a zone applied to a block.

use super::params::{Param, Params, Value};
use super::zone::{leaks_destination, read_concurrent};
use super::{Allowance, Block, Error, Host, Keys, Lines, Place, Variable, Zone};
use limit_id_engine::answer::Scope;
use limit_id_engine::rule::{Bucket, Kind, Rule, parse_at_once, parse_cost};
use limit_id_engine::units::whole_number;
use std::ops::RangeInclusive;
use std::rc::Rc;

/// nginx's status for a client that left before any response.
const CLIENT_LEFT: u16 = 499;

pub struct Limit {
    pub zone: Rc<Zone>,
    /// The plan's rule, if the plan has no variables.
    pub rule: Option<Rule<'static>>,
    pub plan: Plan,
    pub cost: Value<u64>,
    pub settle: Option<Variable>,
    pub dry_run: bool,
    pub condition: Option<Condition>,
    /// Whether it belongs to the stage after the access checks.
    pub is_late: bool,
    /// Its place among the configuration's `limit_id` lines, which headers keep to.
    pub position: usize,
    refund: Vec<RangeInclusive<u16>>,
}

/// `if=`
#[derive(Clone, Copy)]
pub struct Condition {
    pub variable: Variable,
    /// Whether some key reads the body, which a `map` may hide.
    pub may_need_body: bool,
}

/// The zone's limit with this line's parameters.
pub struct Plan {
    pub allowance: Allowance,
    pub burst: Value<u64>,
    /// `None` for `nodelay`.
    pub delay: Option<Value<u64>>,
}

/// A line whose zone may not be defined yet.
pub(super) struct Line {
    pub place: Place,
    pub zone: String,
    words: Vec<String>,
}

impl Lines {
    pub fn read_limit(&mut self, host: &impl Host, block: &mut Block, words: &[&str]) -> Result<(), Error> {
        if words == ["off"] {
            block.drops_inherited = true;
            return Ok(());
        }
        let mut params = Params::new(words);
        let zone = params.take("zone")?.ok_or("\"limit_id\" needs zone=NAME, or just off")?.value;
        if block.own.iter().any(|&position| self.limits[position].zone == zone) {
            return Err(format!("duplicate \"limit_id\" for the zone \"{zone}\"").into());
        }
        block.own.push(self.limits.len());
        let words = params.rest().into_iter().map(str::to_owned).collect();
        self.limits.push(Line { place: host.place(), zone: zone.to_owned(), words });
        Ok(())
    }
}

impl Line {
    /// `None` for `off`.
    pub fn link(
        &self,
        host: &impl Host,
        position: usize,
        zones: &[Rc<Zone>],
        keys: &Keys,
    ) -> Result<Option<Limit>, Error> {
        let unknown = || format!("unknown zone \"{}\": no \"limit_id_zone\" defines it", self.zone);
        let zone = zones.iter().find(|zone| zone.name == self.zone).ok_or_else(unknown)?;
        let mut params = Params::new(&self.words.iter().map(String::as_str).collect::<Vec<_>>());
        if let Some(off) = params.flag("off")? {
            return if self.words.len() == 1 { Ok(None) } else { Err(off.invalid("it stands alone with zone=")) };
        }
        let plan = Plan::read(host, zone, &mut params)?;
        let (cost, settle, refund) = (params.take("cost")?, params.take("settle")?, params.take("refund")?);
        let dry_run = params.flag("dry_run")?.is_some();
        let condition = params.take("if")?.map(|param| param.variable(host)).transpose()?;
        params.finish("burst=, nodelay, delay=, concurrent=, cost=, settle=, refund=, if=, dry_run or off")?;
        let from_body = || keys.iter().filter(|key| key.sent.body.is_some());
        only_for(zone, &[Kind::Rate, Kind::Quota], [cost, settle, refund])?;

        Ok(Some(Limit {
            zone: Rc::clone(zone),
            rule: plan.fixed_rule()?,
            plan,
            cost: cost.map_or(Ok(Value::Fixed(1)), |cost| cost.value(host, parse_cost))?,
            settle: settle.map(|settle| settle.variable(host)).transpose()?,
            refund: refund.map_or(Ok(Vec::new()), read_statuses)?,
            dry_run,
            condition: condition.map(|variable| Condition { variable, may_need_body: from_body().next().is_some() }),
            is_late: zone.is_late || from_body().any(|key| Some(key.variable) == condition),
            position,
        }))
    }
}

fn only_for<const N: usize>(zone: &Zone, kinds: &[Kind], params: [Option<Param<'_>>; N]) -> Result<(), Error> {
    let kind = zone.allowance.kind();
    let Some(param) = params.into_iter().flatten().find(|_| !kinds.contains(&kind)) else { return Ok(()) };
    let kinds = kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(" or ");
    Err(param.invalid(format!("it needs a {kinds} zone, and \"{}\" is a {} zone", zone.name, kind.name())))
}

fn read_statuses(param: Param<'_>) -> Result<Vec<RangeInclusive<u16>>, Error> {
    let range = |text: &str| {
        let (first, last) = match text.strip_suffix("xx") {
            Some(class) => {
                whole_number(class).filter(|&class| class < 10).map(|class| (class * 100, class * 100 + 99))?
            }
            None => whole_number(text).map(|status| (status, status))?,
        };
        (first >= 100 && last <= 599).then_some(first as u16..=last as u16)
    };
    let ranges = param.value.split(',').map(range).collect::<Option<_>>();
    ranges.ok_or_else(|| param.invalid("expected statuses from 100 to 599 or classes, such as refund=5xx,404"))
}

impl Plan {
    fn read(host: &impl Host, zone: &Zone, params: &mut Params<'_>) -> Result<Self, Error> {
        let (burst, nodelay, delay) = (params.take("burst")?, params.flag("nodelay")?, params.take("delay")?);
        let concurrent = params.take("concurrent")?;
        only_for(zone, &[Kind::Rate], [burst, nodelay, delay])?;
        only_for(zone, &[Kind::Concurrency], [concurrent])?;
        if let (Some(_), Some(delay)) = (nodelay, delay) {
            return Err(delay.invalid("a line has either delay= or nodelay"));
        }
        let variable = [burst, delay, concurrent].into_iter().flatten().find(|param| param.value.contains('$'));
        if let Some(param) = variable.filter(|_| zone.scope == Scope::Destination) {
            return Err(leaks_destination(param.word, &zone.name));
        }
        let count =
            |param: Option<Param<'_>>| param.map_or(Ok(Value::Fixed(0)), |param| param.value(host, parse_at_once));
        Ok(Self {
            allowance: concurrent
                .map_or(Ok(zone.allowance.clone()), |param| read_concurrent(host, param).map(Allowance::Concurrency))?,
            burst: count(burst)?,
            delay: nodelay.is_none().then(|| count(delay)).transpose()?,
        })
    }

    fn fixed_rule(&self) -> Result<Option<Rule<'static>>, Error> {
        let bucket = |rate, burst, delay| {
            Bucket::new(rate, burst, delay).map_err(|why| format!("invalid parameter \"burst={burst}\": {why}"))
        };
        Ok(Some(match (self.allowance.clone(), self.burst.clone(), self.delay.clone()) {
            (Allowance::Rate(Value::Fixed(rate)), Value::Fixed(burst), None) => Rule::Rate(bucket(rate, burst, None)?),
            (Allowance::Rate(Value::Fixed(rate)), Value::Fixed(burst), Some(Value::Fixed(delay))) => {
                Rule::Rate(bucket(rate, burst, Some(delay))?)
            }
            (Allowance::Quota(Value::Fixed(quota), _), ..) => Rule::Quota(quota),
            (Allowance::Concurrency(Value::Fixed(limit)), ..) => Rule::Concurrency(limit),
            _ => return Ok(None),
        }))
    }
}

impl Limit {
    /// The rule and the cost, if they are fixed and passing them is one step in this node's table.
    pub fn plain_terms(&self) -> Option<(Rule<'static>, u64)> {
        let is_plain = !self.dry_run && self.settle.is_none() && self.condition.is_none() && self.zone.store.is_none();
        if let (true, &Value::Fixed(cost)) = (is_plain, &self.cost) { Some((self.rule?, cost)) } else { None }
    }

    /// Rates do, and so does a count of failures: an Idempotency-Key must not buy free guesses at a password.
    pub(super) fn applies_to_replays(&self) -> bool {
        self.zone.allowance.kind() == Kind::Rate || self.refunds(200) && !self.refunds(401)
    }

    pub fn is_concurrency(&self) -> bool {
        self.zone.memory.kind == Kind::Concurrency
    }

    #[inline]
    pub fn has_refund(&self) -> bool {
        !self.refund.is_empty()
    }

    /// A client can choose to leave, so only a list that names 499 itself refunds that.
    #[inline]
    pub fn refunds(&self, status: u16) -> bool {
        self.refund.iter().any(|range| range.contains(&status) && (status != CLIENT_LEFT || *range.start() == status))
    }

    /// The variables that deciding it reads.
    pub fn variables(&self) -> Vec<Variable> {
        let Plan { allowance, burst, delay } = &self.plan;
        let delay = delay.as_ref().map(Value::variables).unwrap_or_default();
        let condition = self.condition.map(|condition| condition.variable);
        let (key, cost) = (self.zone.counted.variables(), self.cost.variables());
        [&key, allowance.variables(), burst.variables(), delay, cost, condition.as_slice()].concat()
    }
}
