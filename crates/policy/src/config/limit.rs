//! `limit_id`: a zone applied to a block.

use super::allowance::read_concurrent;
use super::params::{Param, Params, Value};
use super::zone::leaks_destination;
use super::{
    Allowance, Block, Directives, Host, Key, Keys, Place, Queueing, Result, Template, Variable,
    Zone, ZoneKey,
};
use crate::answer::Scope;
use crate::identify::MODEL_VARIABLE;
use limit_id_limiter::{
    rule::{Bucket, Kind, Malformed, Rate, Rule, Unit, parse_at_once, parse_cost},
    units::whole_number,
};
use std::ops::RangeInclusive;
use std::rc::Rc;

/// nginx's status for a client that left before any response.
const CLIENT_LEFT: u16 = 499;

#[derive(Clone)]
pub struct Limit {
    pub zone: Rc<Zone>,
    /// The plan's rule, if the plan has no variables.
    pub rule: Option<Rule<'static>>,
    pub plan: Plan,
    /// Under `unit=`, what a call holds in the estimate's place.
    pub cost: Option<Value<u64>>,
    /// Under `unit=` and `other=pass`, what a request pays whose response does not tell.
    pub other_cost: u64,
    /// Its cost, if nothing but the key and an override can change how it is decided, and that
    /// happens in this node's table.
    pub fixed_cost: Option<u64>,
    /// Whether the client names the cost itself, in a `limit_id_field`.
    pub is_cost_sent: bool,
    pub settle: Option<Variable>,
    pub dry_run: bool,
    /// It is of `limit_id_usage`: its claims cost nothing and need nothing.
    pub only_reads: bool,
    pub condition: Option<Condition>,
    pub queue: Option<Queueing>,
    /// Those of its variables that may turn out to need the body or the access checks.
    pub probed: Vec<Variable>,
    /// Those that a `map` or the like defines, and those of them that are in its KEY or `fair=`.
    maps: Vec<Variable>,
    pub counted_maps: Vec<Variable>,
    /// The keys with `rejections=` that those two name, or may reach through a `map`.
    pub keys_with_rejections: Vec<Rc<Key>>,
    /// Whether it belongs to the stage after the access checks.
    pub is_late: bool,
    /// Its place among the configuration's `limit_id` lines, which headers keep to.
    pub position: usize,
    pub refund: Statuses,
    pub count: Statuses,
    pub forgive: Statuses,
}

/// Empty if the parameter is not given.
#[derive(Clone, Default)]
pub struct Statuses(Vec<RangeInclusive<u16>>);

/// `if=`
#[derive(Clone, Copy)]
pub struct Condition {
    pub variable: Variable,
    /// Whether it may turn out to need the body or the access checks.
    pub is_probed: bool,
}

/// The zone's limit with this line's parameters.
#[derive(Clone)]
pub struct Plan {
    pub allowance: Allowance,
    pub unit: Unit,
    pub burst: Option<Value<u64>>,
    /// `None` for `nodelay`.
    pub delay: Option<Value<u64>>,
}

/// A line whose zone may not be defined yet.
pub(super) struct LimitDirective {
    pub place: Place,
    pub zone: String,
    words: Vec<String>,
}

impl Directives {
    pub fn read_limit(
        &mut self,
        host: &impl Host,
        block: &mut Block,
        words: &[&str],
    ) -> Result<()> {
        if words == ["off"] {
            block.drops_inherited = true;
            return Ok(());
        }
        let mut params = Params::new(words);
        let zone = params
            .take("zone")?
            .ok_or("\"limit_id\" needs zone=NAME, or just off")?
            .value;
        if block
            .own
            .iter()
            .any(|&position| self.limits[position].zone == zone)
        {
            return Err(format!("duplicate \"limit_id\" for the zone \"{zone}\"").into());
        }
        block.own.push(self.limits.len());
        let words = params.rest().into_iter().map(str::to_owned).collect();
        self.limits.push(LimitDirective {
            place: host.place(),
            zone: zone.to_owned(),
            words,
        });
        Ok(())
    }
}

impl LimitDirective {
    /// As if it had no parameter but `zone=`.
    pub fn bare(place: Place, zone: &str) -> Self {
        Self {
            place,
            zone: zone.to_owned(),
            words: Vec::new(),
        }
    }

    /// `None` for `off`.
    pub fn link(
        &self,
        host: &impl Host,
        position: usize,
        zones: &[Rc<Zone>],
        keys: &Keys,
    ) -> Result<Option<Limit>> {
        let unknown = || {
            format!(
                "unknown zone \"{}\": no \"limit_id_zone\" defines it",
                self.zone
            )
        };
        let zone = zones
            .iter()
            .find(|zone| zone.name == self.zone)
            .ok_or_else(unknown)?;
        let mut params = Params::new(&self.words.iter().map(String::as_str).collect::<Vec<_>>());
        if let Some(off) = params.flag("off")? {
            return if self.words.len() == 1 {
                Ok(None)
            } else {
                Err(off.invalid("it stands alone with zone="))
            };
        }
        let has_own_limit = self
            .words
            .iter()
            .any(|word| word.starts_with("concurrent="));
        let plan = Plan::read(host, zone, &mut params)?;
        let cost = params.take("cost")?;
        let other_cost = params.take("other_cost")?;
        let settle = params.take("settle")?;
        let refund = params.take("refund")?;
        let (count, forgive) = (params.take("count")?, params.take("forgive")?);
        let dry_run = params.flag("dry_run")?.is_some();
        let condition = params
            .take("if")?
            .map(|param| param.variable(host))
            .transpose()?;
        let queue = [
            params.take("queue")?,
            params.take("fair")?,
            params.take("weight")?,
            params.take("max_queue")?,
        ];
        params.finish(
            "burst=, nodelay, delay=, concurrent=, queue=, fair=, weight=, max_queue=, cost=, other_cost=, settle=, \
             refund=, count=, forgive=, if=, dry_run or off",
        )?;
        only_for(zone, &[Kind::Concurrency], queue)?;
        let queue = Queueing::read(host, zone, keys, queue, has_own_limit)?;
        only_for(
            zone,
            &[Kind::Rate, Kind::Quota],
            [cost, settle, refund, count, forgive],
        )?;
        if let Some(param) = cost.or(settle).filter(|_| zone.distinct.is_some()) {
            return Err(param.invalid(format!(
                "\"{}\" has distinct=, so each new value costs 1",
                zone.name
            )));
        }
        if let Some(count) =
            count.filter(|_| settle.or(refund).is_some() || zone.unit().is_metered())
        {
            return Err(count.invalid(
                "it charges after the response, and does not go with refund=, settle= or unit=",
            ));
        }
        if let Some(forgive) = forgive.filter(|_| !zone.counted.reads_body()) {
            let why = "or anyone could clear their count by signing in to an account of their own";
            return Err(forgive.invalid(format!(
                "the KEY of \"{}\" must have a value from the body, {why}",
                zone.name
            )));
        }
        if let Some(settle) = settle.filter(|_| zone.unit().is_metered()) {
            return Err(settle.invalid(format!(
                "\"{}\" has unit=, so the response's usage settles it",
                zone.name
            )));
        }

        let read_other_cost = |param: Param<'_>| match zone.unit() {
            Unit::Requests => Err(param.invalid(format!("\"{}\" has no unit=", zone.name))),
            unit => unit
                .read(param.value, parse_cost)
                .map_err(|why| param.invalid(why)),
        };
        let body_keys = || keys.iter().filter(|key| key.sent.body.is_some());
        let cost = cost
            .map(|cost| cost.value(host, |text| zone.unit().read(text, parse_cost)))
            .transpose()?;
        // A call's model is a field that needs no directive.
        let model = host.used_variable(|name| name == MODEL_VARIABLE);
        let is_field = |variable| keys.is_field(variable) || model == Some(variable);
        let has_fields = !keys.fields.is_empty() || model.is_some();
        let is_from_body =
            |variable| is_field(variable) || body_keys().any(|key| key.variable == variable);
        let maps_may_need_body = has_fields || body_keys().count() > 0;
        let may_need_body = |it| is_from_body(it) || maps_may_need_body && host.is_derived(it);
        let mut limit = Limit {
            zone: Rc::clone(zone),
            rule: plan.fixed_rule()?,
            plan,
            is_cost_sent: matches!(cost, Some(Value::Variable(Template::Single(it), _)) if keys.is_field(it)),
            cost,
            other_cost: other_cost.map_or(Ok(0), read_other_cost)?,
            settle: settle.map(|settle| settle.variable(host)).transpose()?,
            refund: Statuses::read(refund)?,
            count: Statuses::read(count)?,
            forgive: Statuses::read(forgive)?,
            dry_run,
            only_reads: false,
            fixed_cost: None,
            condition: None,
            probed: Vec::new(),
            maps: Vec::new(),
            counted_maps: Vec::new(),
            keys_with_rejections: Vec::new(),
            is_late: zone.is_late || queue.is_some() || condition.is_some_and(is_from_body),
            queue,
            position,
        };
        // A KEY that names a key from the body asks for the body by itself.
        let is_counted_key =
            |variable| zone.counted.keys().iter().any(|it| it.variable == variable);
        limit.probed = limit
            .variables()
            .into_iter()
            .filter(|&it| may_need_body(it) && !is_counted_key(it))
            .collect();
        limit.is_late |= limit.probed.iter().any(|&variable| is_field(variable));
        limit.condition = condition.map(|variable| Condition {
            variable,
            is_probed: may_need_body(variable),
        });
        limit.maps = limit.variables();
        limit.maps.retain(|&it| host.is_derived(it));
        limit.counted_maps = limit.identities().flat_map(ZoneKey::variables).collect();
        limit.counted_maps.retain(|it| limit.maps.contains(it));
        let may_count = |key: &&Rc<Key>| {
            key.rejections.is_some() && (limit.names(key) || !limit.counted_maps.is_empty())
        };
        limit.keys_with_rejections = keys.iter().filter(may_count).cloned().collect();
        limit.fixed_cost = limit.find_fixed_cost();
        Ok(Some(limit))
    }
}

fn only_for<const N: usize>(
    zone: &Zone,
    kinds: &[Kind],
    params: [Option<Param<'_>>; N],
) -> Result<()> {
    let kind = zone.allowance.kind();
    let Some(param) = params
        .into_iter()
        .flatten()
        .find(|_| !kinds.contains(&kind))
    else {
        return Ok(());
    };
    let kinds = kinds
        .iter()
        .map(|kind| kind.name())
        .collect::<Vec<_>>()
        .join(" or ");
    Err(param.invalid(format!(
        "it needs a {kinds} zone, and \"{}\" is a {} zone",
        zone.name,
        kind.name()
    )))
}

impl Statuses {
    fn read(param: Option<Param<'_>>) -> Result<Self> {
        let Some(param) = param else {
            return Ok(Self::default());
        };
        let range = |text: &str| {
            let (first, last) = match text.strip_suffix("xx") {
                Some(class) => whole_number(class)
                    .filter(|&class| class < 10)
                    .map(|class| (class * 100, class * 100 + 99))?,
                None => whole_number(text).map(|status| (status, status))?,
            };
            (first >= 100 && last <= 599).then_some(first as u16..=last as u16)
        };
        let ranges = param.value.split(',').map(range).collect::<Option<_>>();
        ranges.map(Self).ok_or_else(|| {
            param.invalid("expected statuses from 100 to 599 or classes, such as 5xx,404")
        })
    }

    #[inline]
    pub fn is_given(&self) -> bool {
        !self.0.is_empty()
    }

    /// A client can choose to leave, so only a list that names 499 itself has that.
    #[inline]
    pub fn has(&self, status: u16) -> bool {
        self.0.iter().any(|range| {
            range.contains(&status) && (status != CLIENT_LEFT || *range.start() == status)
        })
    }
}

impl Plan {
    fn read(host: &impl Host, zone: &Zone, params: &mut Params<'_>) -> Result<Self> {
        let burst = params.take("burst")?;
        let nodelay = params.flag("nodelay")?;
        let delay = params.take("delay")?;
        let concurrent = params.take("concurrent")?;
        only_for(zone, &[Kind::Rate], [burst, nodelay, delay])?;
        only_for(zone, &[Kind::Concurrency], [concurrent])?;
        if let (Some(_), Some(delay)) = (nodelay, delay) {
            return Err(delay.invalid("a line has either delay= or nodelay"));
        }
        let variable = [burst, delay, concurrent]
            .into_iter()
            .flatten()
            .find(|param| param.value.contains('$'));
        if let Some(param) = variable.filter(|_| zone.scope == Scope::Destination) {
            return Err(leaks_destination(param.word, &zone.name));
        }
        let unit = zone.unit();
        let count = |param: Param<'_>| param.value(host, |text| unit.read(text, parse_at_once));
        let never_delays =
            nodelay.is_some() || unit.is_metered() && burst.is_none() && delay.is_none();
        Ok(Self {
            allowance: concurrent.map_or(Ok(zone.allowance.clone()), |param| {
                read_concurrent(host, param).map(Allowance::Concurrency)
            })?,
            unit,
            burst: burst.map(count).transpose()?,
            delay: (!never_delays)
                .then(|| delay.map_or(Ok(Value::Fixed(0)), count))
                .transpose()?,
        })
    }

    /// Without `burst=`, a rate of tokens or dollars lets a whole period's worth be spent at once.
    pub fn bucket(
        &self,
        rate: Rate,
        burst: Option<u64>,
        delay: Option<u64>,
    ) -> Result<Bucket, (u64, Malformed)> {
        let burst = burst.unwrap_or(if self.unit.is_metered() {
            rate.requests - 1
        } else {
            0
        });
        Bucket::new(rate, burst, delay).map_err(|why| (burst, why))
    }

    fn fixed_rule(&self) -> Result<Option<Rule<'static>>> {
        let fixed = |value: &Option<Value<u64>>| match value {
            None => Some(None),
            Some(Value::Fixed(count)) => Some(Some(*count)),
            Some(Value::Variable(..)) => None,
        };
        Ok(Some(
            match (&self.allowance, fixed(&self.burst).zip(fixed(&self.delay))) {
                (&Allowance::Rate(Value::Fixed(rate)), Some((burst, delay))) => {
                    let bucket = self.bucket(rate, burst, delay);
                    Rule::Rate(bucket.map_err(|(burst, why)| {
                        format!("invalid parameter \"burst={burst}\": {why}")
                    })?)
                }
                (&Allowance::Quota(Value::Fixed(quota), _), _) => Rule::Quota(quota),
                (&Allowance::Concurrency(Value::Fixed(limit)), _) => Rule::Concurrency(limit),
                _ => return Ok(None),
            },
        ))
    }
}

impl Limit {
    fn find_fixed_cost(&self) -> Option<u64> {
        let zone = &self.zone;
        let varies = self.rule.is_none() || self.condition.is_some() || !self.probed.is_empty();
        let has_more = zone.store.is_some()
            || zone.report_size.is_some()
            || zone.checks_abuse()
            || zone.marks_windows()
            || self
                .queue
                .as_ref()
                .is_some_and(|queue| queue.fair.is_some());
        match self.cost {
            _ if varies || self.is_charged_later() || has_more => None,
            None => Some(1),
            Some(Value::Fixed(cost)) => Some(cost),
            Some(Value::Variable(..)) => None,
        }
    }

    /// Whether its cost may rise after the request has passed.
    pub fn is_charged_later(&self) -> bool {
        self.settle.is_some() || self.count.is_given() || self.is_metered()
    }

    /// Rates of requests do, and so does a count of failures: an Idempotency-Key must not buy free
    /// guesses at a password.
    pub fn applies_to_replays(&self) -> bool {
        !self.is_metered()
            && (self.zone.allowance.kind() == Kind::Rate
                || self.count.is_given()
                || self.refund.has(200) && !self.refund.has(401))
    }

    /// Its KEY and `fair=`. Under either, a caller gains by posing as many.
    fn identities(&self) -> impl Iterator<Item = &ZoneKey> {
        let fair = self.queue.iter().flat_map(|queue| &queue.fair);
        std::iter::once(&self.zone.counted).chain(fair)
    }

    pub(crate) fn names(&self, key: &Key) -> bool {
        self.identities().any(|it| it.names(key))
    }

    /// As it applies where `auth_request_set` fills variables, which any of its maps may read.
    pub(super) fn beside_auth(self: &Rc<Self>) -> Rc<Self> {
        if self.is_late || self.maps.is_empty() {
            return Rc::clone(self);
        }
        let mut limit = Self::clone(self);
        limit.probed.retain(|it| !self.maps.contains(it));
        limit.probed.extend(&self.maps);
        if let Some(condition) = &mut limit.condition {
            condition.is_probed |= self.maps.contains(&condition.variable);
        }
        limit.fixed_cost = None;
        Rc::new(limit)
    }

    /// As `limit_id_usage` has it: with its KEY and plan, and nothing that is about one request.
    pub(super) fn for_reading(&self) -> Rc<Self> {
        Rc::new(Self {
            only_reads: true,
            is_late: true,
            cost: None,
            fixed_cost: None,
            settle: None,
            condition: None,
            queue: None,
            ..self.clone()
        })
    }

    pub fn is_concurrency(&self) -> bool {
        self.plan.allowance.kind() == Kind::Concurrency
    }

    /// Whether its zone has `unit=`.
    #[inline]
    pub fn is_metered(&self) -> bool {
        self.plan.unit.is_metered()
    }

    /// Whether it may turn out to need the body or the access checks, and wait for the later stage.
    pub fn may_be_late(&self) -> bool {
        !self.probed.is_empty() || self.condition.is_some_and(|condition| condition.is_probed)
    }

    pub fn may_need_body(&self) -> bool {
        self.body_keys().next().is_some() || self.may_be_late() || self.is_metered()
    }

    /// To refund a client that left, settle a cost, free a slot or report what was used.
    pub fn acts_at_end(&self) -> bool {
        self.needs_status()
            || self.settle.is_some()
            || self.is_concurrency()
            || self.zone.report_size.is_some()
            || self.is_metered()
    }

    /// Whether the response's status may change what it costs.
    #[inline]
    pub fn needs_status(&self) -> bool {
        self.refund.is_given() || self.count.is_given() || self.forgive.is_given()
    }

    /// The variables that deciding it reads.
    pub fn variables(&self) -> Vec<Variable> {
        let [burst, delay, cost] = [&self.plan.burst, &self.plan.delay, &self.cost]
            .map(|it| it.as_ref().map_or(&[][..], Value::variables));
        let anchor = self.zone.anchor.as_ref().map_or(&[][..], Value::variables);
        let condition = self.condition.map(|condition| condition.variable);
        let queue = self
            .queue
            .as_ref()
            .map(Queueing::variables)
            .unwrap_or_default();
        let counted: Vec<_> = self
            .zone
            .distinct
            .iter()
            .chain([&self.zone.counted])
            .flat_map(ZoneKey::variables)
            .collect();
        [
            &counted,
            self.plan.allowance.variables(),
            anchor,
            burst,
            delay,
            cost,
            condition.as_slice(),
            &queue,
        ]
        .concat()
    }

    /// The keys that it counts by, counts the values of, or is fair by, and that read the body.
    pub fn body_keys(&self) -> impl Iterator<Item = &Rc<Key>> {
        self.identities()
            .chain(&self.zone.distinct)
            .flat_map(|counted| counted.keys())
            .filter(|key| key.sent.body.is_some())
    }
}
