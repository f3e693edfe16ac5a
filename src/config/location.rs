//! What applies in one block: its own lines, and what it inherits.

use super::limit::Line;
use super::params::Params;
use super::settings::Settings;
use super::{Key, Limit};
use crate::context::Lane;
use crate::nginx::{Conf, ConfError, Phase, Place, Variable};
use crate::{api, idempotency};
use limit_id_engine::identity::Hasher;
use limit_id_engine::rule::Kind;
use std::cell::OnceCell;

#[derive(Clone, Copy)]
pub struct Confirm {
    pub key: &'static Key,
    pub condition: Option<Variable>,
    pub hasher: &'static Hasher,
}

/// The limits of one stage, in the order of their locks: local zones by name, then stored ones.
#[derive(Default)]
pub struct Limits {
    pub list: Vec<&'static Limit>,
    /// One for each limit, or none if the stage has no shortcut. Each worker makes its own.
    pub lanes: OnceCell<Box<[Lane]>>,
    pub are_dry_run: bool,
    pub has_slots: bool,
    pub has_stored: bool,
    /// Whether a request that passes them still needs the header filter.
    pub watch_response: bool,
}

#[derive(Default)]
pub struct Location {
    /// Before the access phase.
    pub early: Limits,
    pub late: Limits,
    /// What `return` is held to.
    pub own: Limits,
    /// With an Idempotency-Key, the stages are `early_for_replays`, `for_replays`, the lookup, and `all`.
    pub early_for_replays: Limits,
    pub for_replays: Limits,
    pub all: Limits,
    pub confirms: Vec<Confirm>,
    /// What `auth_request_set` fills here, if a limit of the first stage might read it through a `map`.
    pub auth_variables: Vec<Variable>,
    /// Whether the first stage has more to do than to check `early`.
    pub is_elaborate: bool,
    /// `return` throws the body away, so a limit that needs it has it read first.
    pub reads_body_for_return: bool,
    pub settings: Settings,
    pub idempotency: idempotency::Use,
    pub api: Option<api::Access>,
    pub(super) lines: Vec<&'static Line>,
    pub(super) drops_inherited: bool,
    inherited: Vec<&'static Line>,
    confirm_lines: Vec<(&'static str, Option<Variable>, Place)>,
}

pub fn read_confirm(conf: &Conf<'_>, location: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let (key, words) = words.split_first().ok_or_else(|| "\"limit_id_confirm\" needs a key's $name".to_owned())?;
    let mut params = Params::new(words);
    let condition = params.take("if")?.map(|param| param.variable(conf)).transpose()?;
    params.finish("if=$variable")?;
    conf.main().confirming.borrow_mut().extend(Conf::variable_name(key));
    location.confirm_lines.push((key, condition, conf.place()));
    Ok(())
}

impl Location {
    pub fn merge(&mut self, conf: &Conf<'_>, outer: &Self) -> Result<(), ConfError> {
        self.settings.inherit(&outer.settings);
        self.inherit_lines(conf, outer);
        self.link_confirms(conf)?;
        self.api.map_or(Ok(()), |api| api.install(conf))?;
        self.idempotency.merge(conf, &outer.idempotency);
        self.sort_into_stages(conf);
        self.check_against_auth_request(conf)?;
        // An internal redirect may bring a request with an Idempotency-Key into any location.
        let defers_limits =
            !conf.main().idempotency.is_empty() && self.early.list.len() > self.early_for_replays.list.len();
        self.is_elaborate = !self.confirms.is_empty() || !self.auth_variables.is_empty() || defers_limits;
        self.ask_for_phases(conf);
        Ok(())
    }

    fn inherit_lines(&mut self, conf: &Conf<'_>, outer: &Self) {
        if conf.is_part_of_location() {
            (self.lines, self.inherited) = (outer.lines.clone(), outer.inherited.clone());
            (self.confirms, self.api) = (outer.confirms.clone(), outer.api);
        } else if !self.drops_inherited {
            let is_replaced = |line: &Line| self.lines.iter().any(|own| own.zone == line.zone);
            self.inherited = outer.lines_in_force().filter(|line| !is_replaced(line)).collect();
        }
    }

    fn lines_in_force(&self) -> impl Iterator<Item = &'static Line> {
        self.inherited.iter().chain(&self.lines).copied()
    }

    fn link_confirms(&mut self, conf: &Conf<'_>) -> Result<(), ConfError> {
        for (name, condition, place) in &self.confirm_lines {
            let key = conf.main().key(name).filter(|key| key.confirmed.get().is_some()).ok_or_else(|| {
                ConfError::from(format!("\"{name}\" is not a \"limit_id_key\" with confirm=SIZE")).at(place)
            })?;
            self.confirms.push(Confirm { key, condition: *condition, hasher: &conf.main().keying(conf)?.hasher });
        }
        Ok(())
    }

    fn sort_into_stages(&mut self, conf: &Conf<'_>) {
        let all: Vec<_> = self.lines_in_force().filter_map(|line| line.limit.get()).collect();
        let (headers_on_pass, dry_run) = (self.settings.headers().on_pass, self.settings.is_dry_run());
        let stage = |wanted: &dyn Fn(&Limit) -> bool| {
            Limits::new(all.iter().copied().filter(|limit| wanted(limit)), headers_on_pass, dry_run)
        };
        self.early = stage(&|limit| !limit.zone.is_late);
        self.late = stage(&|limit| limit.zone.is_late);
        self.early_for_replays = stage(&|limit| limit.applies_to_replays() && !limit.zone.is_late);
        (self.for_replays, self.all) = (stage(&Limit::applies_to_replays), stage(&|_| true));
        if conf.is_location() {
            self.own = stage(&|limit| self.lines.iter().any(|line| line.zone == limit.zone.name));
            self.own.count_on_this_node();
        }
        for limit in all {
            if limit.dry_run || dry_run { &limit.zone.is_dry_run } else { &limit.zone.is_enforced }.set(true);
        }
    }

    fn check_against_auth_request(&mut self, conf: &Conf<'_>) -> Result<(), ConfError> {
        let filled = conf.auth_request_variables();
        for line in self.lines_in_force() {
            let read_early = line.limit.get().filter(|limit| !limit.zone.is_late).map(Limit::variables);
            if read_early.is_some_and(|read| read.iter().any(|variable| filled.contains(variable))) {
                let fault = "reads a variable that \"auth_request_set\" fills later";
                let message =
                    format!("the zone \"{}\" {fault}: add after_auth to its \"limit_id_zone\"; it is used", line.zone);
                return Err(ConfError::from(message).at(&line.place));
            }
        }
        if self.early.list.iter().any(|limit| !limit.variables().is_empty()) {
            self.auth_variables = filled;
        }
        Ok(())
    }

    fn ask_for_phases(&mut self, conf: &Conf<'_>) {
        let own_body = self.own.list.iter().any(|limit| limit.zone.counted.reads_body());
        self.reads_body_for_return = own_body && conf.has_return() && !conf.has_content_handler();
        let acts_at_end =
            |line: &Line| line.limit.get().is_some_and(|limit| limit.settle.is_some() || limit.has_refund());
        for (phase, is_needed) in [
            (Phase::Rewrite, conf.has_return() && !(self.own.list.is_empty() && self.confirms.is_empty())),
            (Phase::BeforeAccess, !self.early.list.is_empty() || !self.confirms.is_empty()),
            (Phase::AfterAccess, !self.late.list.is_empty() || self.idempotency.is_on()),
            (Phase::Log, self.lines_in_force().any(acts_at_end)),
        ] {
            if is_needed {
                conf.main().need_phase(phase);
            }
        }
    }
}

impl Limits {
    fn new(limits: impl Iterator<Item = &'static Limit>, headers_on_pass: bool, dry_run: bool) -> Self {
        let mut list: Vec<_> = limits.collect();
        list.sort_by_key(|limit| (limit.zone.stored.is_some(), limit.zone.name));
        Self {
            lanes: OnceCell::new(),
            are_dry_run: dry_run,
            has_slots: list.iter().any(|limit| limit.zone.allowance.kind() == Kind::Concurrency),
            has_stored: list.iter().any(|limit| limit.zone.stored.is_some()),
            watch_response: headers_on_pass || list.iter().any(|limit| limit.has_refund()),
            list,
        }
    }

    fn count_on_this_node(&mut self) {
        self.list.sort_by_key(|limit| limit.zone.name);
        self.has_stored = false;
    }
}
