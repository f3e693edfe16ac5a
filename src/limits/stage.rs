//! One stage of a request: identify, decide, answer, and arrange to settle.
//!
//! A handler runs again after its request was parked. That is harmless, because a stage passes over
//! the zones that the request has already met.

use super::ctx::{Ctx, OpenStage};
use super::fast::{self, FastClaim};
use super::{Limits, Location, Zone, answer, calls, settle, stats, stored, waiting};
use crate::nginx::{self, Blank, Flow, PoolVec, Request, Step};
use crate::{keyval, llm, tokens};
use limit_id_limiter::decide::{self, Verdict};
use limit_id_policy::claim::{Claim, note_reservations};
use limit_id_policy::config::{Block, Limit, Stage};
use limit_id_policy::identify::{Failure, Identifier};

pub fn check(request: Request<'_>, stage: Stage) -> Flow {
    if stage == Stage::ForReplay {
        refuse_blocked(request, &request.loc_conf::<Limits>().block)?;
    }
    check_in(
        request,
        request.blank(),
        request.loc_conf::<Limits>(),
        stage,
    )
}

/// A replay is free of most limits, and must not be of a block in their zones.
#[cold]
fn refuse_blocked<'r>(request: Request<'r>, block: &'r Block) -> Flow {
    for limit in block
        .limits(Stage::All)
        .filter(|limit| !block.is_dry_run(limit))
    {
        wait_for_overrides(request, limit)?;
        if let Some(overrides) = keyval::overrides(
            request.cycle(),
            Zone::of(request, &limit.zone).overrides.as_ref(),
        ) && let Err(blocked @ Failure::Blocked { .. }) =
            Identifier::default().check_blocks(request, limit, overrides)
        {
            on_failure(request, limit, blocked, false)?;
        }
    }
    Ok(())
}

#[inline]
fn wait_for_overrides(request: Request<'_>, limit: &Limit) -> Flow {
    let is_loading = limit.zone.store.is_some() && keyval::is_loading(request.cycle());
    if is_loading {
        Err(Step::wait(1))
    } else {
        Ok(())
    }
}

#[inline(always)]
pub(super) fn check_in<'r>(
    request: Request<'r>,
    blank: Option<Blank<'r>>,
    location: &'r Location,
    stage: Stage,
) -> Flow {
    if !location.block.has(stage)
        || request.is_error_page() && !applies_to_error_page(request, location)
    {
        return Ok(());
    }
    go_through(request, blank, location, stage)
}

/// For a stage that applies.
#[inline(always)]
pub(super) fn go_through<'r>(
    request: Request<'r>,
    blank: Option<Blank<'r>>,
    location: &'r Location,
    stage: Stage,
) -> Flow {
    match fast::pass(request, blank, location, stage) {
        fast::Outcome::Passed => Ok(()),
        fast::Outcome::Undecided(identified) => {
            check_in_full(request, &location.block, stage, identified)
        }
        fast::Outcome::Failed(limit, failure) => {
            check_after_failure(request, stage, limit, failure)
        }
    }
}

#[cold]
fn applies_to_error_page(request: Request<'_>, location: &Location) -> bool {
    let applies = location.block.settings.has_stock_rules() && !request.is_answered();
    if !applies {
        calls::on_error_page(request, &location.block);
    }
    applies
}

#[cold]
fn check_after_failure<'r>(
    request: Request<'r>,
    stage: Stage,
    limit: &'r Limit,
    failure: &Failure<'r>,
) -> Flow {
    on_failure(request, limit, *failure, stage.may_read_body())?;
    check_in_full(request, &request.loc_conf::<Limits>().block, stage, &[])
}

/// The path of a request.
fn check_in_full<'r>(
    request: Request<'r>,
    block: &'r Block,
    stage: Stage,
    identified: &[FastClaim<'r>],
) -> Flow {
    let ctx = Ctx::of(request)?;
    let open = match ctx.waiting.get() {
        _ if ctx.answer.get().is_some() => return Ok(()),
        Some(waiting) if stage.is_queued() => waiting::go_on(request, ctx, waiting)?,
        Some(_) => return Ok(()),
        None => match ctx.pending.take() {
            Some(pending) => stored::resume(request, ctx, pending)?,
            None => {
                let claims = identify(request, ctx, block, stage, identified)?;
                settle::arrange(request, ctx, block, stage)?;
                let start = ctx.add_claims(request.pool(), claims)?;
                match identified {
                    _ if stage.is_queued() => waiting::begin(request, ctx, start)?,
                    [only] if only.is_exceeded() => OpenStage {
                        start,
                        verdict: Verdict::REFUSED,
                    },
                    _ => decide(request, ctx, start)?,
                }
            }
        },
    };
    if block.duties(stage).meters {
        ctx.with_claims(|claims| note_reservations(claims, nginx::clock()));
        (!open.verdict.refused)
            .then(|| llm::prepare(request))
            .transpose()?;
    }
    if open.verdict.refused {
        return Err(answer::refusal(
            request,
            ctx,
            stats::refused(request, ctx, open),
        ));
    }
    match stats::passed(request, ctx, open, stage != Stage::Return) {
        0 => Ok(()),
        delay => {
            // The delay counts from the zone's time, which another worker or a store may have moved
            // past ours.
            nginx::refresh_clock();
            Err(Step::wait(delay))
        }
    }
}

#[inline]
fn identify<'r>(
    request: Request<'r>,
    ctx: &Ctx<'r>,
    block: &'r Block,
    stage: Stage,
    identified: &[FastClaim<'r>],
) -> Result<&'r mut [Claim<'r>], Step> {
    let pool = request.pool();
    if !identified.is_empty() {
        return Ok(fast::full_claims(
            identified,
            pool.room_for(identified.len())?,
        ));
    }
    let (mut claims, mut identifier) = (PoolVec::default(), Identifier::default());
    for limit in block.limits(stage) {
        let dry_run = block.is_dry_run(limit);
        if ctx.with_claims(|earlier| block.excuses(earlier, limit))
            || dry_run && ctx.has_left_out(&limit.zone)
        {
            continue;
        }
        wait_for_overrides(request, limit)?;
        let tables = Zone::of(request, &limit.zone)
            .tables(request.cycle())
            .ok_or(Failure::Misconfigured);
        tables
            .and_then(|tables| {
                identifier.claims(request, (block, limit), tables, |claim| {
                    claims.push(pool, claim)
                })
            })
            .or_else(|failure| on_failure(request, limit, failure, stage.may_read_body()))?;
    }
    Ok(claims.into_slice())
}

/// Reserves the local claims first, so that a local refusal makes no round trip.
#[inline]
pub(super) fn decide<'r>(
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    start: usize,
) -> Result<OpenStage, Step> {
    let (verdict, has_stored) = ctx.with_claims(|claims| {
        let claims = &mut claims[start..];
        let local = stored::first_of(claims);
        (
            decide::decide(&mut claims[..local], nginx::clock(), nginx::process()),
            local < claims.len(),
        )
    });
    let open = OpenStage { start, verdict };
    if has_stored && !verdict.refused {
        stored::decide(request, ctx, open)
    } else {
        Ok(open)
    }
}

/// `Ok` leaves the limit out of its stage.
#[cold]
pub(super) fn on_failure<'r>(
    request: Request<'r>,
    limit: &'r Limit,
    failure: Failure<'r>,
    may_read_body: bool,
) -> Flow {
    let dry_run = request.loc_conf::<Limits>().block.is_dry_run(limit);
    match failure {
        Failure::NeedsBody(_) if !may_read_body => Ok(()),
        // The limit itself meets the same failure.
        _ if limit.is_for_reservations() => Ok(()),
        Failure::NeedsBody(reader) => Err(answer::read_body(
            request,
            Some(reader.max_body).filter(|_| !dry_run),
        )),
        Failure::Missing(key)
            if key.variables().next().is_some() && tokens::lacks_keys(request) =>
        {
            on_failure(request, limit, Failure::NoKeys, may_read_body)
        }
        Failure::Unmetered => calls::on_other(request, limit, dry_run),
        _ if dry_run => {
            stats::failed_in_dry_run(request, Ctx::of(request)?, &limit.zone, failure);
            Ok(())
        }
        Failure::Blocked { id, until } => Err(answer::blocked(request, &limit.zone, id, until)),
        _ => Err(answer::failure(request, Some(&limit.zone), failure)),
    }
}
