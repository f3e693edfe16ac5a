//! nginx's request and worker, as the admission sees them.

use super::{Limits, Zone, calls, stats, stored, warnings};
use crate::confirm::Confirm;
use crate::identity::rejections;
use crate::nginx::{
    self, Ending, Interest, OutOfMemory, Outcome, Request, Responder, ResponseEvent,
};
use crate::{keyval, llm, tokens};
use limit_id_limiter::clock::Clock;
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::queue::{Locked, Queue};
use limit_id_limiter::table::{Table, Taken};
use limit_id_limiter::warning::Warning;
use limit_id_policy::admission::{
    Admission, Arrival, Driver, Notice, OnError, RejectionTables, Replaced, Watch,
};
use limit_id_policy::claim::Claim;
use limit_id_policy::config::{self, AbuseTable, Key, QueueTerms};
use limit_id_policy::identify::{Copied, Failure};
use limit_id_policy::steer::Overrides;
use limit_id_store::StoredClaim;

impl<'r> Driver<'r> for Request<'r> {
    #[inline]
    fn admission(self) -> Option<&'r Admission<'r>> {
        Request::admission(self)
    }

    #[inline(always)]
    fn admission_or_new(self) -> Result<&'r Admission<'r>, OutOfMemory> {
        Request::admission_or_new(self)
    }

    #[inline]
    fn clock(self) -> Clock {
        nginx::clock()
    }

    #[inline]
    fn process(self) -> Process {
        nginx::process()
    }

    #[inline(always)]
    fn table(self, zone: &config::Zone) -> Option<&'r Table<'r>> {
        Some(&Zone::of(self, zone).memory.get(self.cycle())?.table)
    }

    fn abuse_table(self, zone: &config::Zone, which: AbuseTable) -> Option<&'r Table<'r>> {
        Some(&Zone::of(self, zone).abuse_table(self.cycle(), which)?.table)
    }

    fn holds_table(self, zone: &config::Zone) -> Option<&'r Table<'r>> {
        Some(
            &Zone::of(self, zone)
                .holds
                .as_ref()?
                .table
                .get(self.cycle())?
                .table,
        )
    }

    fn is_replaced(self, zone: &config::Zone) -> bool {
        self.cycle().is_draining() && Zone::of(self, zone).has_successor(self.cycle())
    }

    fn cost_of_timeouts(self, zone: &config::Zone, hold: u64) -> u64 {
        llm::cost_of_timeouts(self, zone.unit(), hold).unwrap_or(0)
    }

    fn hold_until_passed_on(self, claim: &Claim<'r>) {
        let zone = Zone::of(self, &claim.tag.limit.zone);
        if let Some(holds) = zone
            .holds
            .as_ref()
            .filter(|_| zone.has_successor(self.cycle()))
        {
            holds.keep_for_charge(self.cycle(), claim.id, claim.cost);
        }
    }

    #[inline]
    fn queue(self, zone: &config::Zone) -> Option<(&'r Queue<'r>, QueueTerms)> {
        let queue = Zone::of(self, zone).queue.as_ref()?;
        Some((queue.get(self.cycle())?, queue.terms))
    }

    fn with_queue<R>(
        self,
        zone: &config::Zone,
        key: Option<u64>,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R> {
        let queue = Zone::of(self, zone).queue.as_ref()?;
        match key {
            Some(key) => queue.change(self.cycle(), key, work),
            None => queue.with(self.cycle(), work),
        }
    }

    #[inline]
    fn replaced_tables(self, zone: &config::Zone) -> impl Iterator<Item = Replaced<'r>> {
        let generations = Zone::of(self, zone).generations.iter();
        generations.flat_map(move |it| it.replaced_tables(self.cycle()))
    }

    fn has_earlier_waiters(self, zone: &config::Zone, key: u64) -> bool {
        let queue = Zone::of(self, zone).queue.as_ref();
        queue.is_some_and(|queue| queue.has_earlier_waiters(self.cycle(), key))
    }

    fn forgive(self, zone: &config::Zone, id: u64) {
        let zone = Zone::of(self, zone);
        zone.forgive(self.cycle(), id);
        if let Some(stored) = &zone.stored {
            stored.forgive_in_time(id);
        }
    }

    fn watch(self, watch: Watch) -> Result<(), OutOfMemory> {
        if watch.usage {
            llm::watch(self, calls::on_bill)?;
        }
        for (is_wanted, interest) in [
            (watch.headers, Interest::Filter),
            (watch.status || watch.emptiness, Interest::Outcome),
            (watch.leaving, Interest::End),
            (watch.end, Interest::Logged),
        ] {
            if is_wanted {
                self.observe::<Limits>(interest)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn notify(self, notice: Notice<'_, 'r>) {
        stats::record(self, notice);
    }

    #[inline]
    fn arrival(self) -> Arrival {
        Request::arrival(self)
    }

    #[inline]
    fn is_error_page_or_options(self) -> bool {
        Request::is_error_page_or_options(self)
    }

    fn status_before_error_page(self) -> Option<(u16, bool)> {
        let outcome = self.outcome_before_error_page()?;
        Some((outcome.status, is_fresh(self, outcome)))
    }

    fn status_of_error_page(self) -> Option<u16> {
        Some(self.last_status())
    }

    fn has_had_upstream(self) -> bool {
        Request::has_had_upstream(self)
    }

    fn has_suspect_token(self) -> bool {
        tokens::has_suspect_token(self)
    }

    fn why_missing(self, key: &'r Key) -> Option<Failure<'r>> {
        let variables: Vec<_> = key.variables().collect();
        tokens::why_empty(self, &variables).or(Some(Failure::Missing(key)))
    }

    fn why_anonymous(self, zone: &config::Zone) -> Option<Failure<'r>> {
        tokens::why_empty(self, &zone.counted.variables()).or(Some(Failure::Anonymous))
    }

    #[inline]
    fn awaits_keys(self) -> bool {
        tokens::awaits_keys(self)
    }

    fn rejection_tables(self, key: &Key) -> Option<RejectionTables<'r>> {
        rejections::tables(self.cycle(), key)
    }

    #[inline]
    fn watch_credentials(self, has_trial: bool) -> Result<(), OutOfMemory> {
        if has_trial {
            self.observe::<Confirm>(Interest::Head)?;
            self.observe::<Confirm>(Interest::End)?;
        }
        self.observe::<Confirm>(Interest::Outcome)
    }

    fn prepare_call(self) -> Result<(), OutOfMemory> {
        llm::prepare(self)
    }

    #[inline(always)]
    fn overrides(self, zone: &config::Zone) -> Option<Overrides<'r>> {
        keyval::overrides(self.cycle(), Zone::of(self, zone).overrides.as_ref())
    }

    fn is_loading(self, copied: Copied<'_>) -> bool {
        stored::copy_of(self, copied).is_some_and(|copy| copy.is_loading())
    }

    fn on_error(self, zone: &config::Zone) -> OnError {
        let stored = Zone::of(self, zone).stored.as_ref();
        stored
            .and_then(|it| it.store.on_error)
            .unwrap_or(OnError::Local)
    }

    fn seen_and_unsent(self, zone: &config::Zone) -> Option<(&'r Table<'r>, &'r Table<'r>)> {
        Zone::of(self, zone).stored.as_ref()?.tables(self.cycle())
    }

    fn amend_in_store(self, claim: &Claim<'r>, cost: u64) {
        stored::amend(self, claim, cost);
    }

    fn stamp(self, zone: &config::Zone, id: u64) -> Option<&'r Word> {
        Zone::of(self, zone)
            .stored
            .as_ref()?
            .stamp(self.cycle(), id)
    }

    fn subtract_in_store(self, claim: &Claim<'r>, taken: Taken) {
        if let Some((limits, zone)) = stored::link_of(self, claim) {
            limits.carry_back(zone, taken);
            stored::note_refund(self, claim);
        }
    }

    fn release_in_store(self, claim: &Claim<'r>, receipt: u64) {
        if let Some((limits, zone)) = stored::link_of(self, claim) {
            let mut stored = StoredClaim::new(zone, claim, nginx::clock());
            stored.receipt = receipt;
            limits.release_hold(&stored);
        }
    }

    fn charge_values_in_store(self, claim: &Claim<'r>) -> bool {
        let Some((limits, zone)) = stored::link_of(self, claim) else {
            return false;
        };
        limits.charge_values(&StoredClaim::new(zone, claim, nginx::clock()))
    }

    fn hold_in_store(self, claim: &Claim<'r>) -> Option<u64> {
        let (limits, zone) = stored::link_of(self, claim)?;
        Some(limits.hold(&StoredClaim::new(zone, claim, nginx::clock())))
    }

    fn warn_in_store(self, claim: &Claim<'r>, reached: Warning) {
        if let Some((limits, zone)) = stored::link_of(self, claim) {
            limits.note_warning(&StoredClaim::new(zone, claim, nginx::clock()), reached);
        }
    }

    fn watch_last_part(self) -> Result<(), OutOfMemory> {
        self.observe::<Limits>(Interest::LastPart)
    }

    fn ban_in_store(self, claim: &Claim<'r>, until: u64) {
        if let Some((limits, zone)) = stored::link_of(self, claim) {
            limits.ban(zone, claim.id, until);
        }
    }
}

fn is_fresh(request: Request<'_>, outcome: Outcome) -> bool {
    request.source() == Responder::Application && !outcome.is_cached
}

/// Tells the admission of what it has asked to watch.
pub fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
    let Some(admission) = request.admission() else {
        return;
    };
    match event {
        ResponseEvent::Outcome(outcome) => {
            admission.on_status(request, outcome.status, is_fresh(request, outcome));
            if request.is_options() && matches!(outcome.status, 200..300) {
                // If this fails, the charges stand.
                let _ = request.observe_body::<Limits>(0);
            }
        }
        ResponseEvent::BodyEnd(Ending::Whole) => admission.on_empty_success(request),
        ResponseEvent::LastPart if admission.on_last_part(request) => {
            warnings::ask_before_log(request, admission)
        }
        ResponseEvent::Done => admission.on_sent(request),
        ResponseEvent::End => {
            drop(super::unpark(request));
            admission.on_client_left(request);
        }
        ResponseEvent::Logged => {
            admission.on_end(request);
            if let Some(claims) = admission.claims() {
                calls::count_call(request, &claims, admission.is_refused());
                super::usage::note(request, &claims, admission.is_refused());
            }
        }
        _ => {}
    }
}
