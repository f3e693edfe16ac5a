//! What applies in one block: its own lines, and what it inherits.

use super::{Error, Limit, Linked, Llm, Result, Settings, Usage, Variable};
use crate::admission::{self, Phase, Plain, PlainIfAccepted, Step};
use crate::claim::{Claim, has_met};
use limit_id_limiter::rule::Unit;
use std::rc::Rc;

/// What the rest of the configuration says about a block.
#[derive(Default)]
pub struct Surroundings {
    pub is_location: bool,
    /// An `if` or a `limit_except`, which nginx treats as a nested location.
    pub is_part_of_location: bool,
    /// The variables that `auth_request_set` fills here.
    pub filled_by_auth: Vec<Variable>,
    pub llm: Llm,
    /// Whether `return` answers here, and no upstream would take the body.
    pub return_drops_body: bool,
    /// With any `limit_id_jwt`: the variables that hold the client's address, and so read no token.
    pub address_variables: Option<[Variable; 2]>,
}

/// `http`, a server or a location.
#[derive(Default)]
pub struct Block {
    pub settings: Settings,
    pub llm: Llm,
    /// What `auth_request_set` fills here.
    pub auth_variables: Vec<Variable>,
    /// Its zones are not among the block's limits.
    pub usage: Option<Usage>,
    pub(super) usage_line: Option<usize>,
    /// In the order of their locks.
    limits: Vec<Rc<Limit>>,
    /// By phase, and by whether the request may be a replay.
    steps: [[Box<[Step]>; 2]; 4],
    pub(crate) plain: Box<[Plain]>,
    pub(crate) plain_if_accepted: Option<Box<PlainIfAccepted>>,
    is_location: bool,
    /// The positions of its lines.
    pub(super) own: Vec<usize>,
    inherited: Vec<usize>,
    pub(super) drops_inherited: bool,
}

impl Block {
    /// For every block but `http`, from the outside in.
    pub fn merge(&mut self, outer: &Self, linked: &Linked, around: Surroundings) -> Result<()> {
        self.settings.inherit(&outer.settings);
        let has_stock_rules = self.settings.has_stock_rules();
        let replaces = |own: usize, outer: usize| match (&linked.limits[own], &linked.limits[outer])
        {
            ((_, Some(own)), (_, Some(outer))) if has_stock_rules => {
                own.is_concurrency() == outer.is_concurrency()
            }
            ((own, _), (outer, _)) => own.zone == outer.zone,
        };
        if around.is_part_of_location {
            (self.own, self.inherited) = (outer.own.clone(), outer.inherited.clone());
            self.usage_line = outer.usage_line;
        } else if !self.drops_inherited {
            self.inherited = outer
                .lines()
                .filter(|&line| !self.own.iter().any(|&own| replaces(own, line)))
                .collect();
        }

        self.usage = self.usage_line.map(|line| linked.usages[line].clone());
        for position in self.lines().collect::<Vec<_>>() {
            let (line, Some(limit)) = &linked.limits[position] else {
                continue;
            };
            let mut shown = self.usage.iter_mut().flat_map(|it| &mut it.limits);
            if let Some(shown) = shown.find(|it| it.zone.index == limit.zone.index) {
                *shown = limit.for_reading();
                continue;
            }
            refuse_early_read(limit, &around.filled_by_auth)
                .map_err(|error| error.at(&line.place))?;
            if limit.zone.unit() == Unit::Usd && around.is_location && around.llm.prices.is_none() {
                return Err(needs_prices(&limit.zone.name).at(&line.place));
            }
            self.limits.push(if around.filled_by_auth.is_empty() {
                Rc::clone(limit)
            } else {
                limit.beside_auth()
            });
        }
        self.limits
            .sort_by(|a, b| a.zone.lock_order().cmp(&b.zone.lock_order()));
        self.is_location = around.is_location;
        self.llm = around.llm.clone();
        self.steps = [
            Phase::Rewrite,
            Phase::Return,
            Phase::Preaccess,
            Phase::Precontent,
        ]
        .map(|phase| {
            [false, true]
                .map(|may_replay| admission::steps(self, &around, phase, may_replay).into())
        });
        self.plain = Plain::all_of(self);
        self.plain_if_accepted = PlainIfAccepted::of(self).map(Box::new);
        self.auth_variables = around.filled_by_auth;
        Ok(())
    }

    fn lines(&self) -> impl Iterator<Item = usize> {
        self.inherited.iter().chain(&self.own).copied()
    }

    pub fn limits(&self) -> std::slice::Iter<'_, Rc<Limit>> {
        self.limits.iter()
    }

    #[inline]
    pub fn steps(&self, phase: Phase, may_replay: bool) -> &[Step] {
        &self.steps[phase as usize][usize::from(may_replay)]
    }

    /// `return` meets only its location's own lines, so that a health check is free of the
    /// server's. `count=` leaves that free by itself, and must see a `return 404`.
    pub fn applies_to_return(&self, limit: &Limit) -> bool {
        let is_met = self.is_own(limit) || limit.count.is_given() && self.is_location;
        is_met && !self.settings.has_stock_rules()
    }

    /// Whether this is a location, and the limit's line is written in it.
    pub fn is_own(&self, limit: &Limit) -> bool {
        self.is_location && self.own.contains(&limit.position) || limit.only_reads
    }

    /// Whether the `earlier` claims of a request excuse it from one of this block's limits.
    #[inline]
    pub fn excuses(&self, earlier: &[Claim<'_>], limit: &Limit) -> bool {
        // Stock applies only the rates of the first block that has any for the request, and so with
        // concurrency.
        let is_own = |claim: &Claim<'_>| {
            self.limits
                .iter()
                .any(|own| own.position == claim.tag.limit.position)
        };
        let forestalls = |claim: &Claim<'_>| {
            let met = claim.tag.limit;
            met.position == limit.position
                || met.is_concurrency() == limit.is_concurrency() && !is_own(claim)
        };
        has_met(earlier, limit, self.is_dry_run(limit))
            || self.settings.has_stock_rules() && earlier.iter().any(forestalls)
    }

    #[inline]
    pub fn is_dry_run(&self, limit: &Limit) -> bool {
        limit.dry_run || self.settings.is_dry_run()
    }
}

fn refuse_early_read(limit: &Limit, filled_by_auth: &[Variable]) -> Result<()> {
    if limit.is_late
        || !limit
            .variables()
            .iter()
            .any(|variable| filled_by_auth.contains(variable))
    {
        return Ok(());
    }
    let zone = &limit.zone.name;
    let fault = "reads a variable that \"auth_request_set\" fills later";
    Err(
        format!("the zone \"{zone}\" {fault}: add after_auth to its \"limit_id_zone\"; it is used")
            .into(),
    )
}

pub fn needs_prices(zone: &str) -> Error {
    format!("\"limit_id_llm prices=FILE\" is needed wherever the zone \"{zone}\" applies, since it has unit=usd,")
        .into()
}
