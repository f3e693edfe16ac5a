//! Zones with `unit=`: charging what a call has used, and counting the calls.

use super::{Limits, Zone, driver};
use crate::nginx::{self, Conf, Cycle, Request, Responder, ResponseEvent, Shared};
use crate::{llm, log};
use limit_id_identity::Escaped;
use limit_id_limiter::{claim::Outcome, lock::Word, rule::Unit, stats::Counters};
use limit_id_policy::{
    View,
    claim::{Claim, by_limit},
    config::{self, Error, Host, Limit},
    identify::ModelCall,
    report::MeteredReport,
    settle::Bill,
};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

const OTHER_PASSED: &str = "other_passed";
const OTHER_REFUSED: &str = "other_refused";
/// The first three are the names of [`Bill`]s.
const RESULTS: [&str; 5] = ["reported", "estimated", "none", OTHER_PASSED, OTHER_REFUSED];
/// The counters after those of the results.
const CHARGED: usize = RESULTS.len();
const UNPRICED: usize = CHARGED + 1;

/// A zone's counts of calls, and after them a bit for each missing price that has been logged.
pub struct Calls(Shared<[Word]>);

impl Calls {
    pub fn share(conf: &Conf<'_>, zone: &config::Zone) -> Result<Self, Error> {
        let name = format!("limit_id:{}:calls-{}:v1", zone.name, zone.unit().name());
        conf.share_words(&name, conf.min_zone_size()).map(Self)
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
            unpriced: total(UNPRICED),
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

#[cold]
fn count_unpriced(request: Request<'_>, zone: &config::Zone, what: &str) -> Option<()> {
    let calls = Zone::of(request, zone).calls.as_ref()?;
    let (counters, logged) = Counters::split_from(calls.0.get(request.cycle())?)?;
    counters.add(UNPRICED, 1, nginx::process().id);
    let model = request.notes()?.call()?.price?.name();
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((model, what));
    let (word, bit) = (
        logged.get((hash / 64) as usize % logged.len().max(1))?,
        1 << (hash % 64),
    );
    if word.fetch_or(bit, Relaxed) & bit == 0 {
        let model = Escaped(model.as_bytes());
        let lack = format!("a call to \"{model}\" may be charged too little");
        log::fault(
            request,
            Some(zone),
            format_args!("{lack}: the list has no price for {what}"),
        );
    }
    Some(())
}

pub fn on_bill(request: Request<'_>, call: &ModelCall<'_>, bill: Bill) {
    if let Some(admission) = request.admission() {
        admission.on_usage(request, |unit, hold| bill.cost(call, unit, hold));
    }
}

/// After TERM, nginx exits without ending its requests. This comes before the worker sends its
/// reports, stops its stores and passes on its counts.
pub fn bill_running(cycle: Cycle<'_>) {
    cycle.each_request(|request| {
        if llm::abandon(request) {
            driver::on_response(request, ResponseEvent::End);
            driver::on_response(request, ResponseEvent::Logged);
        }
    });
}

/// As the request is logged.
#[inline]
pub fn count_call(request: Request<'_>, claims: &[Claim<'_>], is_refused: bool) {
    for claim in by_limit(claims).map(|claims| &claims[0]) {
        let limit = claim.tag.limit;
        if is_refused || !limit.is_metered() {
            continue;
        }
        let bill = claim.hold.and_then(|_| llm::bill(request));
        if let Some(what) = bill.and_then(Bill::unpriced)
            && limit.zone.unit() == Unit::Usd
        {
            count_unpriced(request, &limit.zone, what);
        }
        let is_charged = claim.outcome == Outcome::Charged;
        let charged = if is_charged { claim.cost } else { 0 };
        match bill {
            Some(bill) => count(request, &limit.zone, bill.name(), charged),
            None if claim.hold.is_none() => count(request, &limit.zone, OTHER_PASSED, charged),
            None => None,
        };
    }
}

pub fn count_other(request: Request<'_>, zone: &config::Zone, dry_run: bool) {
    let result = if dry_run { OTHER_PASSED } else { OTHER_REFUSED };
    count(request, zone, result, 0);
}

/// An error page meets no inherited limits, and may still pass the call on.
#[cold]
pub fn warn_of_unmetered_error_page(request: Request<'_>) {
    let block = &request.loc_conf::<Limits>().block;
    let is_skipped = |limit: &&Rc<Limit>| limit.zone.unit().is_metered() && !block.is_own(limit);
    if request.is_post()
        && request.source() != Responder::Application
        && let Some(limit) = block.limits().find(is_skipped)
    {
        let fault = "a refused POST has reached a location through \"error_page\"";
        log::fault(
            request,
            Some(&limit.zone),
            format_args!("{fault}, and is not metered there: write \"=\" before the page"),
        );
    }
}
