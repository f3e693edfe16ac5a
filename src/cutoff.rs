//! Ends the open requests of a key that has been blocked since they passed.
//!
//! A request does nothing for this. A worker walks its connections, and only after a new block.

use crate::limits::Limits;
use crate::log;
use crate::nginx::{Cycle, Feature, Level, ProcessEvent, Request};
use limit_id_policy::{
    admission::Driver,
    claim::key_id,
    config,
    identify::{Failure, find_block},
};
use std::cell::Cell;

pub struct Cutoff;

impl Feature for Cutoff {
    /// How many blocks had been written when this worker last left no request of a blocked key.
    type Main = Cell<u64>;
    type Location = ();
    type Ctx<'r> = ();

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        if event != ProcessEvent::WorkerTick {
            return;
        }
        let zones = cycle.main_conf::<Limits>().zones.iter();
        let keyvals = zones.filter_map(|zone| zone.overrides.as_ref()?.local.get(cycle));
        let written = keyvals.map(|keyval| keyval.blocks_written()).sum();
        let done = cycle.main_conf::<Self>();
        if done.get() == written {
            return;
        }
        let mut has_left_some = false;
        cycle.each_request(|request| match blocking_zone(request) {
            Some(zone) if request.cut_off() => {
                let message = format_args!("ending a request whose key is blocked");
                log::note(request, Level::Info, Some(zone), message);
            }
            zone => has_left_some |= zone.is_some(),
        });
        if !has_left_some {
            done.set(written);
        }
    }
}

fn blocking_zone(request: Request<'_>) -> Option<&config::Zone> {
    let admission = request
        .admission()
        .filter(|it| !it.is_refused() && !request.is_ending())?;
    let claims = admission.claims()?;
    let block = admission
        .checked_in()
        .unwrap_or(&request.loc_conf::<Limits>().block);
    // A key without a limit is counted for a report as a dry run, which its line is not.
    let enforced = claims.iter().filter(|it| {
        !it.dry_run || it.tag.steered.is_some_and(|it| it.is_off) && !block.is_dry_run(it.tag.limit)
    });
    for claim in enforced {
        let zone = &*claim.tag.limit.zone;
        let given = request.overrides(zone).and_then(|it| it.of(key_id(claim)));
        if given.is_some_and(|it| it.blocked_until().is_some()) {
            return Some(zone);
        }
    }
    // Until then it may not have what its keys read.
    if !request.is_answered() && !request.has_had_upstream() {
        return None;
    }
    // Under the plan `off` it has no claim, and an unconfirmed credential's is on its address.
    let is_unclaimed = |zone: &config::Zone| {
        !claims
            .iter()
            .any(|it| it.tag.limit.zone.index == zone.index)
            || zone
                .counted
                .keys()
                .iter()
                .any(|key| key.confirmed.is_some())
    };
    let mut limits = block
        .limits()
        .filter(|it| !block.is_dry_run(it) && is_unclaimed(&it.zone));
    let limit =
        limits.find(|it| matches!(find_block(request, it), Some(Failure::Blocked { .. })))?;
    Some(&limit.zone)
}
