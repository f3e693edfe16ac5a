//! `limit_id_zone`: what is allowed.

use super::params::{Param, Params, Value};
use super::{Key, Keying, Location, key};
use crate::journal::Throttle;
use crate::memory::{self, Shared};
use crate::nginx::{self, Conf, ConfError, Place, Template, Variable};
use crate::{state, store};
use limit_id_engine::answer::Scope;
use limit_id_engine::identity::{Class, Hasher};
use limit_id_engine::rule::{Calendar, Kind, Quota, Rate, Window, parse_at_once};
use limit_id_engine::stats::Status;
use limit_id_engine::table::OnFull;
use std::cell::Cell;

const LIMITS: &str = "rate=, quota= or concurrent=";

/// A zone's KEY.
pub enum Counted {
    /// The id of a text without variables.
    Constant(u64),
    Key(&'static Key),
    /// With the keys that the text names.
    Text(Template, Vec<&'static Key>),
}

#[derive(Clone, Copy)]
pub enum Allowance {
    Rate(Value<Rate>),
    Quota(Value<Quota<'static>>, &'static Calendar),
    Concurrency(Value<u64>),
}

pub struct Zone {
    pub name: &'static str,
    pub counted: Counted,
    pub allowance: Allowance,
    /// Such as `5r/s` or `$plan_rate`.
    pub written_limit: &'static str,
    pub scope: Scope,
    /// Whether it belongs to the second stage, after the access phase.
    pub is_late: bool,
    pub hasher: &'static Hasher,
    /// A stored zone has one too, for when its store is down.
    pub memory: Shared,
    pub stored: Option<store::Stored>,
    pub throttle: Throttle,
    /// Whether some location enforces it.
    pub is_enforced: Cell<bool>,
    /// Whether some location applies it as a dry run.
    pub is_dry_run: Cell<bool>,
}

/// A zone whose key and store are not looked up yet.
pub(super) struct Line {
    pub place: Place,
    key: &'static str,
    name: &'static str,
    size: usize,
    allowance: Allowance,
    written_limit: &'static str,
    scope: Option<Scope>,
    on_full: OnFull,
    after_auth: bool,
    state: Option<&'static state::File>,
    store: Option<Param>,
    lease: Option<Param>,
}

pub fn read(conf: &Conf<'_>, _: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let usage = || format!("\"limit_id_zone\" needs a KEY, then zone=NAME:SIZE and one of {LIMITS}");
    let (&key, words) =
        words.split_first().filter(|(key, _)| !key.is_empty() && !key.starts_with("zone=")).ok_or_else(usage)?;
    let mut params = Params::new(words);
    let (name, size) = params.zone_and_size("limit_id_zone")?;
    let limits = [params.take("rate")?, params.take("quota")?, params.take("concurrent")?];
    let (tz, on_full, state) = (params.take("tz")?, params.take("on_full")?, params.take("state")?);
    let scope = params.read("scope", "source, destination or global", Scope::named)?;
    let (after_auth, store, lease) = (params.flag("after_auth")?, params.take("store")?, params.flag("lease")?);
    params.finish(&format!("{LIMITS}, or scope=, tz=, on_full=, after_auth, state=, store= or lease"))?;

    let allowance = read_allowance(conf, name, limits, tz)?;
    let is_concurrency = allowance.kind() == Kind::Concurrency;
    if let Some(state) = state.filter(|_| is_concurrency) {
        return Err(state.invalid("requests in flight do not outlast a restart, so only rate and quota zones have it"));
    }
    let line = Line {
        place: conf.place(),
        key,
        name,
        size,
        allowance,
        written_limit: limits.into_iter().flatten().next().map_or("", |limit| limit.value),
        scope,
        on_full: on_full.map_or(Ok(OnFull::Evict), |param| read_on_full(param, is_concurrency))?,
        after_auth: after_auth.is_some(),
        state: state.map(|state| state::declare(conf, state)).transpose()?,
        store,
        lease,
    };
    let mut lines = conf.main().zone_lines.borrow_mut();
    if let Some(first) = lines.iter().find(|other| other.name == name) {
        return Err(format!("duplicate zone \"{name}\", first defined at {},", first.place).into());
    }
    lines.push(line);
    Ok(())
}

fn read_on_full(param: Param, is_concurrency: bool) -> Result<OnFull, ConfError> {
    match param.value {
        "refuse" => Ok(OnFull::Refuse),
        "evict" if is_concurrency => Err(param.invalid("a concurrency zone never forgets a live key: expected refuse")),
        "evict" => Ok(OnFull::Evict),
        _ => Err(param.invalid("expected evict or refuse")),
    }
}

fn read_allowance(
    conf: &Conf<'_>,
    name: &str,
    limits: [Option<Param>; 3],
    tz: Option<Param>,
) -> Result<Allowance, ConfError> {
    if let Some(second) = limits.into_iter().flatten().nth(1) {
        return Err(second.invalid(format!("a zone has only one of {LIMITS}")));
    }
    let allowance = match limits {
        [Some(rate), ..] => Allowance::Rate(rate.value(conf, Rate::parse)?),
        [_, Some(quota), _] => read_quota(conf, quota, tz)?,
        [.., Some(concurrent)] => Allowance::Concurrency(read_concurrent(conf, concurrent)?),
        _ => return Err(format!("the zone \"{name}\" needs one of {LIMITS}").into()),
    };
    let has_calendar = matches!(
        allowance,
        Allowance::Quota(Value::Variable(..) | Value::Fixed(Quota { window: Window::Calendar(..), .. }), _)
    );
    match tz {
        Some(tz) if !has_calendar => Err(tz.invalid("it needs a calendar quota, such as quota=1000/day")),
        _ => Ok(allowance),
    }
}

fn read_quota(conf: &Conf<'_>, param: Param, tz: Option<Param>) -> Result<Allowance, ConfError> {
    let unknown = |tz: Param| tz.invalid("expected a name from the system's tzdata, such as Asia/Shanghai");
    let calendar = tz.map_or(Ok(Calendar::utc()), |tz| Calendar::named(tz.value).ok_or_else(|| unknown(tz)))?;
    let calendar = conf.keep(calendar)?;
    match param.value(conf, |text| Quota::parse(text, calendar))? {
        Value::Fixed(Quota { limit: 0, .. }) => Err(param.invalid("expected a count of at least 1")),
        quota => Ok(Allowance::Quota(quota, calendar)),
    }
}

pub(super) fn read_concurrent(conf: &Conf<'_>, param: Param) -> Result<Value<u64>, ConfError> {
    match param.value(conf, parse_at_once)? {
        Value::Fixed(0) => Err(param.invalid("expected at least 1")),
        limit => Ok(limit),
    }
}

impl Zone {
    #[inline(always)]
    pub fn count(&self, status: Status) {
        if let Some(memory) = self.memory.get() {
            memory.counters.add(status as usize, 1, nginx::process().id);
        }
    }
}

impl Line {
    pub fn link(&self, conf: &Conf<'_>, keying: &'static Keying) -> Result<&'static Zone, ConfError> {
        let Self { name, size, allowance, on_full, state, .. } = *self;
        let counted = Counted::link(conf, self.key, &keying.hasher)?;
        let scope = self.scope.unwrap_or_else(|| counted.usual_scope());
        if let Some(word) = allowance.variable_word().filter(|_| scope == Scope::Destination) {
            return Err(leaks_destination(word, name));
        }
        let layout = memory::Layout { name, size, kind: allowance.kind(), on_full, state };
        Ok(conf.keep(Zone {
            name,
            allowance,
            written_limit: self.written_limit,
            scope,
            is_late: self.after_auth || counted.reads_body(),
            counted,
            hasher: &keying.hasher,
            memory: memory::share(conf, keying, layout)?,
            stored: store::link_zone(conf, name, allowance.kind(), self.store, self.lease)?,
            throttle: Throttle::default(),
            is_enforced: Cell::new(false),
            is_dry_run: Cell::new(false),
        })?)
    }
}

pub(super) fn leaks_destination(word: &str, zone: &str) -> ConfError {
    let why = "its limit must be the same for every value, or a refusal would tell them apart";
    format!("invalid parameter \"{word}\": \"{zone}\" is a destination zone, so {why}").into()
}

/// A key's name without its `$`, or one of its sources, would put every caller on one budget.
fn refuse_mistaken_constant(conf: &Conf<'_>, text: &str) -> Result<(), ConfError> {
    let advice = if conf.main().key(&format!("${text}")).is_some() {
        format!("write ${text}")
    } else if key::is_source(text) {
        format!("define \"limit_id_key $caller {text};\" and write $caller")
    } else {
        return Ok(());
    };
    Err(format!("the KEY \"{text}\" is a constant, which all callers would share: {advice}, or all if they should")
        .into())
}

impl Counted {
    pub fn link(conf: &Conf<'_>, text: &str, hasher: &Hasher) -> Result<Self, ConfError> {
        if let Some(key) = conf.main().key(text) {
            return Ok(Self::Key(key));
        }
        if !text.contains('$') {
            refuse_mistaken_constant(conf, text)?;
            return Ok(Self::Constant(hasher.hash(Class::Text, text.as_bytes())));
        }
        let template = conf.template(text)?;
        let mut keys = conf.main().keys.borrow().clone();
        keys.retain(|key| template.variables().contains(&key.variable));
        Ok(Self::Text(template, keys))
    }

    pub fn keys(&self) -> &[&'static Key] {
        match self {
            Self::Constant(_) => &[],
            Self::Key(key) => std::slice::from_ref(key),
            Self::Text(_, keys) => keys,
        }
    }

    pub fn reads_body(&self) -> bool {
        self.keys().iter().any(|key| key.sent.body.is_some())
    }

    pub fn variables(&self) -> Vec<Variable> {
        let named = if let Self::Text(template, _) = self { template.variables() } else { Vec::new() };
        self.keys().iter().flat_map(|key| key.variables()).chain(named).collect()
    }

    fn usual_scope(&self) -> Scope {
        match self {
            Self::Constant(_) => Scope::Global,
            _ if self.keys().iter().any(|key| key.is_destination()) => Scope::Destination,
            _ => Scope::Source,
        }
    }
}

impl Allowance {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Rate(_) => Kind::Rate,
            Self::Quota(..) => Kind::Quota,
            Self::Concurrency(_) => Kind::Concurrency,
        }
    }

    pub(super) fn variable_word(&self) -> Option<&'static str> {
        match self {
            Self::Rate(rate) => rate.variable_word(),
            Self::Quota(quota, _) => quota.variable_word(),
            Self::Concurrency(limit) => limit.variable_word(),
        }
    }

    pub(super) fn variables(&self) -> Vec<Variable> {
        match self {
            Self::Rate(rate) => rate.variables(),
            Self::Quota(quota, _) => quota.variables(),
            Self::Concurrency(limit) => limit.variables(),
        }
    }
}
