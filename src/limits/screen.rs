//! While forged tokens arrive, the limits that need no token get to refuse before one is verified.

use super::ctx::{Ctx, OpenStage};
use super::{Zone, answer, stats};
use crate::nginx::{self, Conf, Flow, PoolVec, Request};
use crate::tokens::{self, Tokens};
use limit_id_limiter::decide::decide;
use limit_id_policy::config::{Block, Error, Host, Limit, Stage};
use limit_id_policy::identify::Identifier;
use std::rc::Rc;

/// Those limits of the first stage. None unless another may read a token.
#[derive(Default)]
pub struct Screen(Vec<Rc<Limit>>);

impl Screen {
    pub fn new(conf: &Conf<'_>, block: &Block) -> Result<Self, Error> {
        if !conf.main_conf::<Tokens>().is_used() || block.limits(Stage::Early).count() < 2 {
            return Ok(Self::default());
        }
        let addresses = [
            conf.variable("binary_remote_addr")?,
            conf.variable("remote_addr")?,
        ];
        let needs_no_token = |limit: &&Rc<Limit>| {
            limit
                .variables()
                .iter()
                .all(|variable| addresses.contains(variable))
        };
        if block
            .limits(Stage::Early)
            .all(|limit| needs_no_token(&limit))
        {
            return Ok(Self::default());
        }
        let is_quick = |limit: &&Rc<Limit>| {
            limit.plain_terms().is_some() && !limit.zone.checks_abuse() && !block.is_dry_run(limit)
        };
        Ok(Self(
            block
                .limits(Stage::Early)
                .filter(needs_no_token)
                .filter(is_quick)
                .cloned()
                .collect(),
        ))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Charges nothing. What it lets pass meets the whole stage afterwards.
    pub fn check<'r>(&'r self, request: Request<'r>, block: &'r Block) -> Flow {
        // A request with an Idempotency-Key, or on its way to another location, has a context.
        if self.is_empty()
            || request.blank().is_none()
            || request.is_error_page()
            || !tokens::has_suspect_token(request)
        {
            return Ok(());
        }
        let (pool, mut claims, mut identifier) =
            (request.pool(), PoolVec::default(), Identifier::default());
        for limit in &self.0 {
            let Some(tables) = Zone::of(request, &limit.zone).tables(request.cycle()) else {
                return Ok(());
            };
            if identifier
                .claims(request, (block, limit), tables, |claim| {
                    claims.push(pool, claim)
                })
                .is_err()
            {
                return Ok(());
            }
        }
        claims.iter_mut().for_each(|claim| claim.cost = 0);
        let verdict = decide(&mut claims, nginx::clock(), nginx::process());
        if !verdict.refused {
            return Ok(());
        }
        claims.iter_mut().for_each(|claim| claim.cost = claim.needs);
        let ctx = Ctx::of(request)?;
        let start = ctx.add_claims(pool, claims.into_slice())?;
        Err(answer::refusal(
            request,
            ctx,
            stats::refused(request, ctx, OpenStage { start, verdict }),
        ))
    }
}
