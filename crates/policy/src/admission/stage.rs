//! Some of a location's limits that are decided together, with what can be worked out ahead.

use super::Phase;
use crate::config::{Block, Limit, Surroundings};
use std::rc::Rc;

#[derive(Clone)]
pub struct Stage {
    /// In the order of their locks.
    pub limits: Box<[Rc<Limit>]>,
    pub(super) phase: Phase,
    pub(super) is_queued: bool,
    /// It is that of `limit_id_usage`.
    pub(super) only_reads: bool,
    /// Whether a zone has `warn=` or `anchor=`.
    pub(super) marks_windows: bool,
    pub(super) watch: Watch,
    /// Of a refusal.
    pub(super) status: u16,
}

/// The parts of a response that limits need to know of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Watch {
    /// To add the `RateLimit` headers to a response that passed.
    pub headers: bool,
    /// For [`on_status`](super::Admission::on_status).
    pub status: bool,
    /// For [`on_empty_success`](super::Admission::on_empty_success).
    pub emptiness: bool,
    /// For [`on_usage`](super::Admission::on_usage).
    pub usage: bool,
    /// For [`on_client_left`](super::Admission::on_client_left).
    pub leaving: bool,
    /// For [`on_sent`](super::Admission::on_sent) and [`on_end`](super::Admission::on_end).
    pub end: bool,
}

impl Watch {
    pub const LEAVING: Self = Self {
        headers: false,
        status: false,
        emptiness: false,
        usage: false,
        leaving: true,
        end: false,
    };
}

impl Stage {
    pub(super) fn new(block: &Block, phase: Phase, includes: &dyn Fn(&Limit) -> bool) -> Self {
        let limits: Box<[_]> = block.limits().filter(|it| includes(it)).cloned().collect();
        let any = |holds: fn(&Limit) -> bool| limits.iter().any(|limit| holds(limit));
        let watch = Watch {
            headers: block.settings.headers().on_pass,
            status: any(Limit::needs_status),
            usage: any(Limit::is_metered),
            emptiness: false,
            leaving: false,
            end: any(Limit::acts_at_end),
        };
        Self {
            phase,
            is_queued: any(|limit| limit.queue.is_some()),
            only_reads: false,
            marks_windows: any(|limit| limit.zone.marks_windows()),
            watch,
            status: block.settings.status(),
            limits,
        }
    }

    /// It is empty without `limit_id_usage`.
    pub(super) fn of_usage(block: &Block, phase: Phase) -> Self {
        Self {
            limits: block
                .usage
                .iter()
                .flat_map(|it| &it.limits)
                .cloned()
                .collect(),
            phase,
            is_queued: false,
            only_reads: true,
            marks_windows: false,
            watch: Watch::default(),
            status: block.settings.status(),
        }
    }

    /// Its fixed limits that need no token, if another of its limits may read one.
    pub(super) fn without_tokens(&self, block: &Block, around: &Surroundings) -> Self {
        let needs_no_token = |limit: &Limit| match &around.address_variables {
            Some(addresses) => limit.variables().iter().all(|it| addresses.contains(it)),
            None => true,
        };
        let any_needs_token = !self.limits.iter().all(|limit| needs_no_token(limit));
        let is_quick = |limit: &&Rc<Limit>| {
            let is_enforced = !block.is_dry_run(limit);
            any_needs_token && needs_no_token(limit) && limit.fixed_cost.is_some() && is_enforced
        };
        Self {
            limits: self.limits.iter().filter(is_quick).cloned().collect(),
            ..*self
        }
    }

    /// Before the access checks, a stranger could make nginx read a large body.
    pub(super) fn may_read_body(&self) -> bool {
        matches!(self.phase, Phase::Rewrite | Phase::Precontent)
    }
}
