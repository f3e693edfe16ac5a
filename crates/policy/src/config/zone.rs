//! `limit_id_zone`.

use super::allowance::{LIMITS, read_allowance};
use super::params::{Param, Params, Value, defined_twice, invalid};
use super::{
    AbuseTable, Allowance, Directives, Error, Host, Keep, Keying, Keys, Place, Result, UsualSource,
    ZoneKey, abuse, warn,
};
use crate::answer::Scope;
use limit_id_identity::Hasher;
use limit_id_limiter::{
    abuse::Ban,
    lock::Word,
    rule::{Kind, Unit, parse_day},
    table::{OnFull, Table},
};
use std::rc::Rc;

/// A table in shared memory.
#[derive(Clone)]
pub struct TableSpec {
    pub size: usize,
    pub kind: Kind,
    pub unit: Unit,
    pub on_full: OnFull,
    /// Whether its rate or quota is a variable.
    pub has_plans: bool,
    pub slides: bool,
    pub has_store: bool,
    /// Whether its numbers are marks, such as bans, and not counts that add up.
    pub holds_marks: bool,
    pub state: Keep,
}

impl TableSpec {
    /// Of requests, without plans or a sliding window. Such a quota table holds marks.
    pub fn plain(size: usize, kind: Kind, on_full: OnFull, state: Keep) -> Self {
        Self {
            size,
            kind,
            unit: Unit::Requests,
            on_full,
            has_plans: false,
            slides: false,
            has_store: false,
            holds_marks: kind == Kind::Quota,
            state,
        }
    }

    pub fn table<'m>(&self, words: &'m [Word]) -> Option<Table<'m>> {
        let table = Table::new(words, self.kind, self.on_full)?;
        Some(
            table
                .with_plans(self.has_plans)
                .with_parts(self.slides)
                .with_money(self.unit == Unit::Usd),
        )
    }
}

pub struct Zone {
    pub index: usize,
    pub name: String,
    pub counted: ZoneKey,
    pub usual_source: UsualSource,
    pub allowance: Allowance,
    /// Such as `5r/s` or `$plan_rate`.
    pub written_limit: String,
    pub scope: Scope,
    /// Whether it belongs to the stage after the access checks.
    pub is_late: bool,
    pub hasher: Rc<Hasher>,
    /// A stored zone has one too, for when its store is down.
    pub memory: TableSpec,
    /// The name in `store=`.
    pub store: Option<String>,
    pub leases: bool,
    pub distinct: Option<ZoneKey>,
    pub ban: Option<Ban>,
    pub report_size: Option<usize>,
    /// The percentages of `warn=`, in rising order.
    pub warn: Vec<u64>,
    /// The day on which its months start.
    pub anchor: Option<Value<u8>>,
    /// The tables of marks that it has beside its own.
    pub abuse_tables: Vec<AbuseTable>,
    pub place: Place,
}

impl Zone {
    #[inline]
    pub fn unit(&self) -> Unit {
        self.memory.unit
    }

    #[inline]
    pub fn checks_abuse(&self) -> bool {
        self.ban.is_some() || self.distinct.is_some()
    }

    /// Whether a decision may have marks to leave, for `warn=` or `anchor=`.
    pub fn marks_windows(&self) -> bool {
        !self.warn.is_empty() || self.anchor.is_some()
    }

    /// Local zones by name, then stored ones.
    pub fn lock_order(&self) -> (bool, &str) {
        (self.store.is_some(), &self.name)
    }
}

/// A zone whose key is not looked up yet.
pub(super) struct ZoneDirective {
    pub place: Place,
    key: String,
    name: String,
    allowance: Allowance,
    written_limit: String,
    scope: Option<Scope>,
    after_auth: bool,
    memory: TableSpec,
    store: Option<String>,
    leases: bool,
    abuse: abuse::AbuseParams,
}

impl Directives {
    /// Gives the state files that the zone keeps.
    pub fn read_zone(&mut self, host: &impl Host, words: &[&str]) -> Result<Vec<Keep>> {
        let line = ZoneDirective::read(host, words)?;
        if let Some(first) = self.zones.iter().find(|other| other.name == line.name) {
            return Err(defined_twice("zone", &line.name, &first.place));
        }
        let beside = line
            .abuse
            .abuse_tables()
            .map(|which| which.memory(host, &line.memory).state);
        let files = [line.memory.state.clone()]
            .into_iter()
            .chain(beside)
            .collect();
        self.zones.push(line);
        Ok(files)
    }
}

impl ZoneDirective {
    fn read(host: &impl Host, words: &[&str]) -> Result<Self> {
        let usage =
            || format!("\"limit_id_zone\" needs a KEY, then zone=NAME:SIZE and one of {LIMITS}");
        let (&key, words) = words
            .split_first()
            .filter(|(key, _)| !key.is_empty() && !key.starts_with("zone="))
            .ok_or_else(usage)?;
        let mut params = Params::new(words);
        let (name, size) = params.zone_and_size(host, "limit_id_zone")?;
        let limits = [
            params.take("rate")?,
            params.take("quota")?,
            params.take("concurrent")?,
        ];
        let tz = params.take("tz")?;
        let anchor = params.take("anchor")?;
        let on_full = params.take("on_full")?;
        let state = params.take("state")?;
        let scope = params.read("scope", "source, destination or global", Scope::named)?;
        let after_auth = params.flag("after_auth")?;
        let store = params.take("store")?;
        let lease = params.flag("lease")?;
        let unit = params
            .read(
                "unit",
                "tokens, input_tokens, output_tokens, uncached_tokens or usd",
                Unit::named,
            )?
            .unwrap_or_default();
        let sliding = params.flag("sliding")?;
        let distinct = params.take("distinct")?;
        let ban = params.take("ban")?;
        let report_size = params.take("report_size")?;
        let warn = params.take("warn")?;
        params.finish(&format!(
            "{LIMITS}, or sliding, distinct=, ban=, report_size=, warn=, unit=, scope=, tz=, anchor=, on_full=, after_auth, state=, store= or lease"
        ))?;

        let has_dollar_sign = |it: &Param<'_>| {
            it.value
                .strip_prefix('$')
                .is_some_and(|rest| rest.starts_with(char::is_numeric))
        };
        if let Some(limit) = limits
            .into_iter()
            .flatten()
            .find(|it| unit == Unit::Usd && has_dollar_sign(it))
        {
            return Err(limit.invalid("write the dollars without $, which starts a variable"));
        }
        let mut allowance = read_allowance(host, (name, unit), limits, [tz, anchor])?;
        let is_concurrency = allowance.kind() == Kind::Concurrency;
        if let Some(state) = state.filter(|it| is_concurrency && it.value != "off") {
            return Err(state.invalid(
                "requests in flight do not outlast a restart, so only rate and quota zones have it",
            ));
        }
        if is_concurrency && unit.is_metered() {
            return Err(invalid(
                &format!("unit={}", unit.name()),
                "only rate and quota zones have it",
            ));
        }
        match lease {
            Some(lease) if store.is_none() => return Err(lease.invalid("it needs store=NAME")),
            Some(lease) if is_concurrency => {
                return Err(lease.invalid("only rate and quota zones have it"));
            }
            _ => {}
        }
        if let Some(report_size) = report_size.filter(|_| allowance.kind() != Kind::Quota) {
            return Err(report_size.invalid("only quota zones have it"));
        }
        let mut abuse =
            abuse::AbuseParams::read(&mut allowance, unit, [sliding, distinct, ban], lease)?;
        abuse.report_size = report_size.map(|it| it.shared_size(host)).transpose()?;
        if let Some(anchor) = anchor.filter(|_| sliding.is_some()) {
            return Err(anchor.invalid("a sliding window starts on no day"));
        }
        abuse.anchor = anchor.map(|it| it.value(host, parse_day)).transpose()?;
        abuse.warn = warn::read_shares(warn, allowance.kind())?;
        let on_full = on_full.map_or(Ok(OnFull::Evict), |param| {
            read_on_full(param, is_concurrency)
        })?;
        let has_plans = !is_concurrency && allowance.variable_word().is_some();
        let value = |param: Param<'_>| param.value.to_owned();
        Ok(Self {
            place: host.place(),
            key: key.to_owned(),
            name: name.to_owned(),
            memory: TableSpec {
                size,
                kind: allowance.kind(),
                unit,
                on_full,
                has_plans,
                slides: sliding.is_some(),
                has_store: store.is_some(),
                holds_marks: false,
                state: match Keep::read(state) {
                    Keep::ByDefault if !allowance.may_outlast_a_minute() => Keep::Brief,
                    keep => keep,
                },
            },
            allowance,
            written_limit: limits.into_iter().flatten().map(value).collect(),
            scope,
            after_auth: after_auth.is_some(),
            store: store.map(value),
            leases: lease.is_some(),
            abuse,
        })
    }

    pub fn link(
        self,
        host: &impl Host,
        index: usize,
        keys: &Keys,
        keying: &Keying,
    ) -> Result<Zone> {
        let Self {
            place,
            key,
            name,
            allowance,
            written_limit,
            scope,
            after_auth,
            memory,
            store,
            leases,
            abuse,
        } = self;
        let counted = ZoneKey::link(host, &key, keys, &keying.hasher)?;
        let scope = scope.unwrap_or_else(|| counted.usual_scope());
        if let Some(word) = allowance
            .variable_word()
            .or(abuse.anchor.as_ref().and_then(Value::variable_word))
            .filter(|_| scope == Scope::Destination)
        {
            return Err(leaks_destination(word, &name));
        }
        if abuse.ban.is_some() && scope != Scope::Source {
            let why = format!(
                "\"{name}\" is a {} zone, where one caller could have others shut out",
                scope.name()
            );
            return Err(format!("ban= is only for source zones: {why}").into());
        }
        let abuse_tables = abuse.abuse_tables().collect();
        let distinct = abuse
            .distinct
            .map(|text| ZoneKey::link(host, &text, keys, &keying.hasher))
            .transpose()?;
        let is_late = after_auth
            || distinct.iter().chain([&counted]).any(ZoneKey::reads_body)
            || memory.unit.is_metered();
        Ok(Zone {
            index,
            name,
            usual_source: counted.usual_source(host, keys),
            counted,
            allowance,
            written_limit,
            scope,
            is_late,
            hasher: Rc::clone(&keying.hasher),
            memory,
            store,
            leases,
            distinct,
            ban: abuse.ban,
            report_size: abuse.report_size,
            warn: abuse.warn,
            anchor: abuse.anchor,
            abuse_tables,
            place,
        })
    }
}

fn read_on_full(param: Param<'_>, is_concurrency: bool) -> Result<OnFull> {
    match param.value {
        "refuse" => Ok(OnFull::Refuse),
        "evict" if is_concurrency => {
            Err(param.invalid("a concurrency zone never forgets a live key: expected refuse"))
        }
        "evict" => Ok(OnFull::Evict),
        _ => Err(param.invalid("expected evict or refuse")),
    }
}

pub(super) fn leaks_destination(word: &str, zone: &str) -> Error {
    let why = "its limit must be the same for every value, or a refusal would tell them apart";
    invalid(word, format!("\"{zone}\" is a destination zone, so {why}"))
}
