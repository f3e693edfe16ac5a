//! One stage of a request: identify, decide, answer.
//!
//! A handler runs again after it has waited for a delay, the body or a store. That is harmless,
//! because a stage passes over the zones that the request has already met.

use super::shortcut::{self, Shortcut};
use super::tally;
use crate::config::{Limit, Limits, Location};
use crate::context::{Charge, Context, OpenStage, Ticket, charges_of};
use crate::identify::{Claims, Failure};
use crate::nginx::{self, Flow, Request, Step};
use crate::{answer, settle, store};
use limit_id_engine::claim::Outcome;
use limit_id_engine::decide::decide;

#[derive(Clone, Copy)]
pub struct Stage<'r> {
    pub request: Request<'r>,
    pub location: &'static Location,
    pub limits: &'static Limits,
    /// False while `return` is answering.
    pub may_wait: bool,
}

impl<'r> Stage<'r> {
    #[inline(always)]
    pub fn new(request: Request<'r>, location: &'static Location, limits: &'static Limits) -> Self {
        Self { request, location, limits, may_wait: true }
    }

    #[inline(always)]
    pub fn check(self) -> Flow {
        if self.limits.list.is_empty() || self.request.is_error_page() {
            return Ok(());
        }
        let identified = match shortcut::take(self)? {
            Shortcut::Passed => return Ok(()),
            Shortcut::Identified(tickets) => Some(tickets),
            Shortcut::Failed(limit, &failure) => self.on_failure(limit, failure).map(|()| None)?,
            Shortcut::NotTaken => None,
        };
        self.check_in_full(identified)
    }

    #[inline(never)]
    fn check_in_full(self, identified: Option<&[Ticket]>) -> Flow {
        let Self { request, may_wait, .. } = self;
        let context = request.context_or_new()?;
        let OpenStage { start, verdict } = match context.open_stage.take() {
            _ if context.answer.get().is_some() => return Ok(()),
            Some(open) => self.ask_store(context, open)?,
            None => self.decide(context, self.identify(context, identified)?)?,
        };
        if verdict.refused {
            let named = context.with_charges(|charges| tally::refused(request, &charges[start..], verdict));
            return Err(answer::refusal(request, context, start + named));
        }
        match context.with_charges(|charges| tally::passed(request, context, &charges[start..], verdict, may_wait)) {
            0 => Ok(()),
            delay => {
                // The delay counts from the zone's time, which another worker or a store may have moved past ours.
                nginx::refresh_clock();
                Err(Step::Wait(delay))
            }
        }
    }

    #[inline(always)]
    fn identify(self, context: &Context<'r>, identified: Option<&[Ticket]>) -> Result<&'r mut [Charge<'r>], Step> {
        let Self { request, limits, .. } = self;
        if let Some(tickets) = identified {
            return Ok(charges_of(tickets, request.pool().room_for(tickets.len())?));
        }
        let mut claims = Claims::new(request.pool(), limits.list.len())?;
        for &limit in limits.list.iter().filter(|limit| !self.has_met(context, limit)) {
            claims.add(request, limit, self.is_dry_run(limit)).or_else(|failure| self.on_failure(limit, failure))?;
        }
        Ok(claims.into_slice())
    }

    fn is_dry_run(self, limit: &Limit) -> bool {
        limit.dry_run || self.limits.are_dry_run
    }

    /// A dry run that charged nothing does not excuse the request from the same zone where it is enforced.
    #[inline]
    fn has_met(self, context: &Context<'_>, limit: &Limit) -> bool {
        let stands_for_it =
            |earlier: &Charge<'_>| self.is_dry_run(limit) || !earlier.dry_run || earlier.outcome == Outcome::Charged;
        context.with_charges(|charges| {
            charges.iter().any(|earlier| std::ptr::eq(earlier.tag.limit.zone, limit.zone) && stands_for_it(earlier))
        })
    }

    /// `Ok` leaves the limit out of the stage.
    #[cold]
    pub fn on_failure(self, limit: &Limit, failure: Failure) -> Flow {
        let (request, context, dry_run) = (self.request, self.request.context_or_new()?, self.is_dry_run(limit));
        match failure {
            Failure::NeedsBody(_) if !self.may_wait => Ok(()),
            Failure::NeedsBody(key) => {
                context.keys.arriving.set((!dry_run).then_some((key, 0)));
                Err(Step::ReadBody)
            }
            _ if dry_run => {
                tally::failed_in_dry_run(request, context, limit.zone, failure);
                Ok(())
            }
            _ => Err(answer::failure(request, context, Some(limit.zone), failure)),
        }
    }

    /// Arranges, before anything is charged, for what must happen as the request ends.
    #[inline(always)]
    pub fn prepare(self, context: &Context<'_>) -> Flow {
        context.location.set(Some(self.location));
        context.watches_response.set(context.watches_response.get() | self.limits.watch_response);
        if self.limits.has_slots && !context.frees_slots.replace(true) {
            self.request.release_at_end()?;
        }
        Ok(())
    }

    /// Reserves the local claims first, so that a local refusal makes no round trip.
    #[inline(always)]
    fn decide(self, context: &'r Context<'r>, claims: &'r mut [Charge<'r>]) -> Result<OpenStage, Step> {
        let local = if self.limits.has_stored { local_count(claims) } else { claims.len() };
        let has_stored = local < claims.len();
        let start = context.add_charges(self.request.pool(), claims)?;
        self.prepare(context)?;
        let verdict = context.with_charges(|all| decide(&mut all[start..][..local], nginx::clock(), nginx::process()));
        let open = OpenStage { start, verdict };
        if has_stored && !verdict.refused { self.ask_store(context, open) } else { Ok(open) }
    }

    #[inline(never)]
    fn ask_store(self, context: &'r Context<'r>, open: OpenStage) -> Result<OpenStage, Step> {
        let progress = context.with_charges(|charges| {
            let claims = &mut charges[open.start..];
            let local = local_count(claims);
            store::decide(self.request, &context.store, &mut claims[local..], open.verdict)
        });
        match progress {
            store::Progress::Waiting(timeout) => {
                context.open_stage.set(Some(open));
                Err(Step::Wait(timeout))
            }
            store::Progress::Decided(verdict) => {
                settle::cancel_from(context, open.start, |claim| !verdict.admits(claim.dry_run));
                Ok(OpenStage { verdict, ..open })
            }
            store::Progress::Denied(zone) => {
                settle::cancel_from(context, open.start, |_| true);
                Err(answer::store_is_down(self.request, context, zone))
            }
        }
    }
}

fn local_count(claims: &[Charge<'_>]) -> usize {
    claims.partition_point(|claim| claim.tag.limit.zone.stored.is_none())
}
