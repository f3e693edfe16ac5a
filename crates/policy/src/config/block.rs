//! What applies in one block: its own lines, and what it inherits.

use super::{Error, Limit, Linked, Llm, Settings, Variable};
use crate::claim::{Claim, has_met};
use crate::settle::Duties;
use limit_id_limiter::rule::Unit;
use std::rc::Rc;

/// The limits that are decided together at one point of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Before the access checks.
    Early,
    /// After them, with the body at hand.
    Late,
    /// A location's own lines, as `return` answers.
    Return,
    /// Under stock's rules, concurrency limits follow [`Self::Early`] and its delay.
    Slots,
    /// The lines with `queue=`, which follow all others.
    Queued,
    QueuedForReturn,
    /// A request that may be replayed meets these two, and the third and [`Self::Queued`] only if
    /// it is not.
    EarlyForReplay,
    ForReplay,
    Unqueued,
    All,
}

impl Stage {
    const EACH: [Self; 10] = {
        use Stage::*;
        [
            Early,
            Late,
            Return,
            Slots,
            Queued,
            QueuedForReturn,
            EarlyForReplay,
            ForReplay,
            Unqueued,
            All,
        ]
    };

    fn includes(self, limit: &Limit, is_own: bool, has_stock_rules: bool) -> bool {
        let follows = has_stock_rules && limit.is_concurrency();
        match self {
            Self::All => true,
            _ if self.is_queued() != limit.queue.is_some() => false,
            Self::Early => !limit.is_late && !follows,
            Self::Late => limit.is_late || limit.may_be_late(),
            Self::Return | Self::QueuedForReturn => is_own && !has_stock_rules,
            Self::Slots => !limit.is_late && follows,
            Self::EarlyForReplay => limit.applies_to_replays() && !limit.is_late,
            Self::ForReplay => limit.applies_to_replays(),
            Self::Queued | Self::Unqueued => true,
        }
    }

    #[inline]
    pub fn is_queued(self) -> bool {
        matches!(self, Self::Queued | Self::QueuedForReturn)
    }

    /// Any other stage leaves out a limit that needs the body.
    pub fn may_read_body(self) -> bool {
        matches!(
            self,
            Self::Late | Self::Queued | Self::ForReplay | Self::Unqueued
        )
    }

    #[inline]
    fn bit(self) -> u16 {
        1 << self as u8
    }
}

/// What the rest of the configuration says about a block.
#[derive(Default)]
pub struct Surroundings {
    pub is_location: bool,
    /// An `if` or a `limit_except`, which nginx treats as a nested location.
    pub is_part_of_location: bool,
    /// The variables that `auth_request_set` fills here.
    pub filled_by_auth: Vec<Variable>,
    pub llm: Llm,
}

/// `http`, a server or a location.
#[derive(Default)]
pub struct Block {
    pub settings: Settings,
    pub llm: Llm,
    /// What `auth_request_set` fills here, if an early limit might read it through a `map`.
    pub auth_variables: Vec<Variable>,
    /// In the order of their locks. Each has a bit for each of its stages.
    limits: Vec<(Rc<Limit>, u16)>,
    /// The stages that have any limit.
    stages: u16,
    /// By stage.
    duties: [Duties; Stage::EACH.len()],
    /// The positions of its lines.
    pub(super) own: Vec<usize>,
    inherited: Vec<usize>,
    pub(super) drops_inherited: bool,
}

impl Block {
    /// For every block but `http`, from the outside in.
    pub fn merge(
        &mut self,
        outer: &Self,
        linked: &Linked,
        around: Surroundings,
    ) -> Result<(), Error> {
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
        } else if !self.drops_inherited {
            self.inherited = outer
                .lines()
                .filter(|&line| !self.own.iter().any(|&own| replaces(own, line)))
                .collect();
        }

        for position in self.lines().collect::<Vec<_>>() {
            let (line, Some(limit)) = &linked.limits[position] else {
                continue;
            };
            refuse_early_read(limit, &around.filled_by_auth)
                .map_err(|error| error.at(&line.place))?;
            // `count=` leaves a health check free by itself, and must see a `return 404`.
            let is_own =
                around.is_location && (self.own.contains(&position) || limit.count.is_given());
            let stages = Stage::EACH
                .into_iter()
                .filter(|stage| stage.includes(limit, is_own, has_stock_rules))
                .map(Stage::bit)
                .sum();
            if limit.zone.unit() == Unit::Usd && around.is_location && around.llm.prices.is_none() {
                return Err(needs_prices(&limit.zone.name).at(&line.place));
            }
            self.limits.extend(
                limit
                    .reservations
                    .iter()
                    .chain([limit])
                    .map(|limit| (Rc::clone(limit), stages)),
            );
            self.stages |= stages;
        }
        self.llm = around.llm;
        self.limits
            .sort_by(|(a, _), (b, _)| a.zone.lock_order().cmp(&b.zone.lock_order()));
        self.duties =
            Stage::EACH.map(|stage| Duties::of(&self.settings, self.limits(stage).map(Rc::as_ref)));
        if self
            .limits(Stage::All)
            .any(|limit| !limit.is_late && !limit.variables().is_empty())
        {
            self.auth_variables = around.filled_by_auth;
        }
        Ok(())
    }

    fn lines(&self) -> impl Iterator<Item = usize> {
        self.inherited.iter().chain(&self.own).copied()
    }

    #[inline]
    pub fn has(&self, stage: Stage) -> bool {
        self.stages & stage.bit() != 0
    }

    #[inline]
    pub fn limits(&self, stage: Stage) -> impl Iterator<Item = &Rc<Limit>> {
        self.limits
            .iter()
            .filter(move |(_, stages)| stages & stage.bit() != 0)
            .map(|(limit, _)| limit)
    }

    /// Whether the `earlier` claims of a request excuse it from one of this block's limits.
    #[inline]
    pub fn excuses(&self, earlier: &[Claim<'_>], limit: &Limit) -> bool {
        // Stock applies only the rates of the first block that has any for the request, and so with
        // concurrency.
        let is_own = |claim: &Claim<'_>| {
            self.limits
                .iter()
                .any(|(own, _)| own.position == claim.tag.limit.position)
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
    pub fn duties(&self, stage: Stage) -> Duties {
        self.duties[stage as usize]
    }

    #[inline]
    pub fn is_dry_run(&self, limit: &Limit) -> bool {
        limit.dry_run || self.settings.is_dry_run()
    }
}

fn refuse_early_read(limit: &Limit, filled_by_auth: &[Variable]) -> Result<(), Error> {
    if limit.is_late
        || !limit
            .variables()
            .iter()
            .any(|variable| filled_by_auth.contains(variable))
    {
        return Ok(());
    }
    let (zone, fault) = (
        &limit.zone.name,
        "reads a variable that \"auth_request_set\" fills later",
    );
    Err(
        format!("the zone \"{zone}\" {fault}: add after_auth to its \"limit_id_zone\"; it is used")
            .into(),
    )
}

pub fn needs_prices(zone: &str) -> Error {
    format!("\"limit_id_llm prices=FILE\" is needed wherever the zone \"{zone}\" applies, since it has unit=usd,")
        .into()
}
