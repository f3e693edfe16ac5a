//! Zones with `unit=`: replacing a reservation with what a call has used, and counting the calls.

use super::ctx::Ctx;
use super::{Limits, Zone, answer, settle};
use crate::nginx::{self, Conf, Cycle, Flow, Request, Shared, Source};
use crate::{llm, log};
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::lock::Word;
use limit_id_limiter::rule::Unit;
use limit_id_limiter::stats::Counters;
use limit_id_policy::claim::by_limit;
use limit_id_policy::config::{self, Block, Error, Host, Limit, Stage};
use limit_id_policy::identify::{Call, Failure};
use limit_id_policy::report::MeteredReport;
use limit_id_policy::settle::Bill;

/// The first three are the names of [`Bill`]s.
const RESULTS: [&str; 5] = [
    "reported",
    "estimated",
    "none",
    "other_passed",
    "other_refused",
];
/// The counter after those of the results.
const CHARGED: usize = RESULTS.len();

/// A zone's counts of calls.
pub struct Calls(Shared<[Word]>);

impl Calls {
    pub fn share(conf: &Conf<'_>, zone: &config::Zone) -> Result<Self, Error> {
        let name = format!("limit_id:{}:calls-{}:v1", zone.name, zone.unit().name());
        conf.share::<[Word]>(&name, conf.min_zone_size(), |memory| Some(memory.words))
            .map(Self)
    }

    fn counters<'c>(&'c self, cycle: Cycle<'c>) -> Option<Counters<'c>> {
        Some(Counters::split_from(self.0.get(cycle)?)?.0)
    }

    pub fn report(&self, cycle: Cycle<'_>, unit: Unit) -> MeteredReport {
        let total = |index| {
            self.counters(cycle)
                .map_or(0, |counters| counters.total(index))
        };
        MeteredReport {
            unit,
            charged: total(CHARGED),
            calls: RESULTS.into_iter().zip((0..).map(total)).collect(),
        }
    }
}

fn count(request: Request<'_>, zone: &config::Zone, result: &str, charged: u64) -> Option<()> {
    let counters = Zone::of(request, zone)
        .calls
        .as_ref()?
        .counters(request.cycle())?;
    counters.add(
        RESULTS.iter().position(|&known| known == result)?,
        1,
        nginx::process().id,
    );
    counters.add(CHARGED, charged, nginx::process().id);
    Some(())
}

pub fn on_bill(request: Request<'_>, call: &Call<'_>, bill: Bill) {
    let Some(ctx) = request.ctx::<Limits>() else {
        return;
    };
    ctx.with_claims(|claims| {
        for claim in claims
            .iter_mut()
            .filter(|claim| claim.tag.limit.zone.unit().is_metered())
        {
            settle::amend(
                request,
                claim,
                bill.cost(call, claim.tag.limit.zone.unit(), claim.cost),
            );
        }
    });
    // Only now, so that no refusal takes a reservation for spent.
    settle::cancel_from(request, ctx, 0, |claim| {
        claim.tag.limit.is_for_reservations()
    });
}

/// As the request is logged.
#[inline]
pub fn count_call(request: Request<'_>, ctx: &Ctx<'_>) {
    let Some(bill) = llm::bill(request) else {
        return;
    };
    ctx.with_claims(|claims| {
        for claim in by_limit(claims).map(|claims| &claims[0]) {
            let charged = if claim.outcome == Outcome::Charged {
                claim.cost
            } else {
                0
            };
            count(request, &claim.tag.limit.zone, bill.name(), charged);
        }
    });
}

/// For a request that may cost money which the limit cannot see. `Ok` passes it.
pub fn on_other<'r>(request: Request<'r>, limit: &'r Limit, is_dry_run: bool) -> Flow {
    let (ctx, refuses) = (
        Ctx::of(request)?,
        request.loc_conf::<Limits>().block.llm.refuses_other(),
    );
    if !ctx.has_left_out(&limit.zone) {
        count(
            request,
            &limit.zone,
            if refuses && !is_dry_run {
                "other_refused"
            } else {
                "other_passed"
            },
            0,
        );
    }
    match (refuses, is_dry_run) {
        (true, false) => {
            return Err(answer::failure(
                request,
                Some(&limit.zone),
                Failure::Unmetered,
            ));
        }
        (true, true) => {
            super::stats::failed_in_dry_run(request, ctx, &limit.zone, Failure::Unmetered)
        }
        (false, _) => ctx.leave_out(request.pool(), &limit.zone),
    }
    Ok(())
}

/// Limits do not apply to an error page, which may still pass the call on.
pub fn on_error_page(request: Request<'_>, block: &Block) {
    let metered = block
        .limits(Stage::All)
        .find(|limit| limit.zone.unit().is_metered());
    if let Some(limit) =
        metered.filter(|_| request.is_post() && request.source() == Source::Refusal)
    {
        let message = "a refused POST has reached a location through \"error_page\", and is not metered there";
        log::fault(request, Some(&limit.zone), format_args!("{message}"));
    }
}
