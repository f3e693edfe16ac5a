//! `limit_id_llm`: reading what a call to a model has used, from its response as that passes.
//!
//! The limits find the call and hold its amount. This feature [`prepare`]s the request, says whether
//! it outlives its client, and hands the limits its [`Bill`].

mod edit;
mod variables;

use crate::nginx::exchange::OnLeaving;
use crate::nginx::{
    self, Conf, Contact, Context, Directive, Feature, Interest, OutOfMemory, Passing, Request,
    Responder, ResponseEvent,
};
use limit_id_limiter::rule::Unit;
use limit_id_llm::{Edit, Meter, is_signed, needs_identity};
use limit_id_policy::{
    View,
    config::{self, Result},
    identify::ModelCall,
    settle::{Bill, End, Timeouts},
};
use std::cell::{Cell, RefCell};

const ACCEPT_ENCODING: &str = "Accept-Encoding";

pub struct Llm;

/// Is called before the client has the bytes that a bill comes of. A later usage replaces an
/// earlier one.
pub type OnBill = fn(Request<'_>, &ModelCall<'_>, Bill);

pub struct Metering<'r> {
    on_bill: OnBill,
    is_prepared: Cell<bool>,
    hides_usage: Cell<bool>,
    /// The cap that the body has been given.
    fitted_cap: Cell<Option<u64>>,
    /// With the prices and the cap of the latest location that it has entered.
    sent: Cell<Option<ModelCall<'r>>>,
    timeouts: Cell<Timeouts>,
    meter: Cell<Option<&'r RefCell<Meter>>>,
    bill: Cell<Option<Bill>>,
}

impl Feature for Llm {
    type Main = config::PriceLists;
    type Location = config::Llm;
    type Ctx<'r> = Cell<Option<&'r Metering<'r>>>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive::<Self>(
        c"limit_id_llm",
        Context::Anywhere,
        |conf, lists, settings, words| settings.read(conf, lists, words),
    )];

    fn preconfigure(conf: &mut Conf<'_>) -> Result<()> {
        variables::define(conf)
    }

    fn merge(
        _: &mut Conf<'_>,
        _: &mut config::PriceLists,
        outer: &config::Llm,
        inner: &mut config::Llm,
    ) -> Result<()> {
        inner.inherit(outer);
        Ok(())
    }

    fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
        match (event, Metering::of(request)) {
            (ResponseEvent::Head, Some(metering)) => metering.on_head(request),
            (ResponseEvent::End, Some(metering)) if !metering.is_settled() => {
                metering.conclude(request, end_unless_whole(request))
            }
            _ => {}
        }
    }

    fn filter_body(request: Request<'_>, passing: Passing<'_>) -> Option<Box<Edit>> {
        let metering = Metering::of(request)?;
        let mut meter = metering.meter.get()?.borrow_mut();
        let before = meter.progress();
        match passing {
            Passing::Part(part) => {
                let edit = meter.read(part);
                if meter.progress() != before {
                    drop(meter);
                    metering.on_progress(request);
                }
                edit
            }
            Passing::End { is_whole } => {
                let edit = meter.end(is_whole);
                drop(meter);
                let end = if is_whole {
                    End::Whole
                } else {
                    end_unless_whole(request)
                };
                metering.conclude(request, end);
                set_on_leaving(request, OnLeaving::Cancel);
                edit
            }
        }
    }
}

fn call_of(request: Request<'_>) -> Option<&ModelCall<'_>> {
    request.notes()?.call()
}

/// Before anything is reserved, so that it is sure to be settled. Does nothing for a request that
/// is no call.
pub fn watch(request: Request<'_>, on_bill: OnBill) -> Result<(), OutOfMemory> {
    if call_of(request).is_none() || Metering::of(request).is_some() {
        return Ok(());
    }
    request.observe::<Llm>(Interest::Head)?;
    request.observe::<Llm>(Interest::End)?;
    let (is_prepared, hides_usage, fitted_cap, sent, timeouts, meter, bill) = Default::default();
    request
        .ctx_or_new::<Llm>()?
        .set(Some(request.pool().put(Metering {
            on_bill,
            is_prepared,
            hides_usage,
            fitted_cap,
            sent,
            timeouts,
            meter,
            bill,
        })?));
    Ok(())
}

/// For a call that has passed a location's limits: asks for a response whose usage can be read, and
/// that fits the budget.
pub fn prepare(request: Request<'_>) -> Result<(), OutOfMemory> {
    let Some((metering, call)) = Metering::of(request).zip(call_of(request)) else {
        return Ok(());
    };
    let is_first = !metering.is_prepared.replace(true);
    let is_signed = is_signed(request.query(), request.headers());
    if is_first && (!is_signed || request.headers_named(ACCEPT_ENCODING).any(needs_identity)) {
        request.replace_header(ACCEPT_ENCODING, c"identity")?;
    }
    if let Some(splice) = call.ask.splice
        && is_first
        && call.settings.asks_usage()
        && !is_signed
    {
        edit::apply(request, splice)?;
        metering.hides_usage.set(true);
    }
    if let Some(cap) = call.fitted_cap
        && metering.fitted_cap.get().is_none_or(|given| cap < given)
    {
        edit::lower_cap(request, call, cap)?;
        metering.fitted_cap.set(Some(cap));
    }
    request.open_exchange()?.enter_location(request);
    metering.enter_location(request);
    set_on_leaving(request, on_leaving(request, call, None));
    Ok(())
}

/// For each location on the way to the upstream, also one that has no limits.
#[inline]
pub fn enter_location(request: Request<'_>) {
    if let Some(metering) = Metering::of(request)
        && let Some(exchange) = request.exchange()
    {
        exchange.enter_location(request);
        metering.enter_location(request);
    }
}

/// For a worker that exits without ending its requests. Gives whether this is a call that had passed
/// its limits, which now has its last bill.
pub fn abandon(request: Request<'_>) -> bool {
    let is_running = Metering::of(request).is_some_and(|it| it.is_prepared.get());
    if is_running {
        request.abandon_try();
        Llm::on_response(request, ResponseEvent::End);
    }
    is_running
}

/// A stream is cancelled, unless that would hide its cost.
fn on_leaving(request: Request<'_>, call: &ModelCall<'_>, meter: Option<&Meter>) -> OnLeaving {
    let awaits_usage =
        |meter: &Meter| (meter.has_finished() || meter.has_run_tools()) && meter.usage().is_none();
    let hides_cost = call.ask.hides_cost_until_end(call.format) || meter.is_some_and(awaits_usage);
    // That runs on anyway, but the end of one too long to record would be skipped.
    let is_recorded = request.exchange().is_some_and(|it| it.is_recorded());
    if is_recorded || hides_cost && !call.settings.keeps_reservation() {
        OnLeaving::RunOn
    } else {
        OnLeaving::Cancel
    }
}

fn set_on_leaving(request: Request<'_>, on_leaving: OnLeaving) {
    if let Some(exchange) = request.exchange() {
        exchange.set_on_leaving(request, on_leaving);
    }
}

/// The latest, if the request is a call that no limit has refused.
pub fn bill(request: Request<'_>) -> Option<Bill> {
    Metering::of(request)?.bill.get()
}

/// For a call that a later location refuses, and that so gets no bill.
pub fn cost_of_timeouts(request: Request<'_>, unit: Unit, hold: u64) -> Option<u64> {
    let metering = Metering::of(request)?;
    metering.add_timeouts(request);
    Some(metering.timeouts.get().cost(call_of(request)?, unit, hold))
}

/// Whether the response is a model's own answer, and so may state a usage that is still to be paid.
/// A content handler without an upstream, such as a script, is the model itself.
fn is_from_model(request: Request<'_>) -> bool {
    let has_answered = matches!(request.last_contact(), Contact::Answered(..400));
    request.status() < 400 && !request.is_cached() && (has_answered || !request.has_had_upstream())
}

/// What has become of a call of which there is no whole answer.
fn end_unless_whole(request: Request<'_>) -> End {
    let has_broken_off = request.exchange().is_some_and(|it| it.has_broken_off());
    let cancelled = End::Cancelled(request.time_at_upstream());
    match request.last_contact() {
        _ if has_broken_off => End::Dropped,
        _ if request.has_timed_out() => End::Unserved,
        Contact::Answered(..400) if !request.is_cached() => cancelled,
        Contact::Unanswered if request.has_lost_upstream() => End::Dropped,
        Contact::Unanswered => cancelled,
        Contact::Answered(_) | Contact::Unreached => End::Unserved,
    }
}

impl<'r> Metering<'r> {
    #[inline]
    fn of(request: Request<'r>) -> Option<&'r Self> {
        request.ctx::<Llm>()?.get()
    }

    /// Another provider may be behind it, so the tries so far are priced first.
    #[cold]
    fn enter_location(&self, request: Request<'r>) {
        self.add_timeouts(request);
        self.sent.set(call_of(request).map(|call| {
            let mut sent = self.as_fitted(call);
            if request.has_had_upstream() {
                let price = request.loc_conf::<Llm>().price(call.ask.model, call.format);
                sent.price = price.or(call.price);
            }
            sent
        }));
    }

    fn as_fitted<'c>(&self, call: &ModelCall<'c>) -> ModelCall<'c> {
        let mut call = *call;
        call.ask.cap = self.fitted_cap.get().or(call.ask.cap);
        call
    }

    fn add_timeouts(&self, request: Request<'r>) {
        let mut timeouts = self.timeouts.get();
        for elapsed in request.timeouts().skip(timeouts.count) {
            // A try before any limit had met the call is priced as the next.
            if let Some(sent) = self.sent.get() {
                timeouts.add(&sent, elapsed, nginx::clock().wall / 1000);
            }
        }
        self.timeouts.set(timeouts);
    }

    /// Output that follows a usage makes its bill stale.
    fn is_settled(&self) -> bool {
        let is_stale = || {
            self.meter
                .get()
                .is_some_and(|it| it.borrow().usage().is_none())
        };
        self.bill
            .get()
            .is_some_and(|bill| !bill.is_stated() || !is_stale())
    }

    fn on_head(&self, request: Request<'r>) {
        if let Some(cap) = self.fitted_cap.get()
            && request.source() != Responder::Refusal
            && let Ok(cap) = request.pool().number(cap)
        {
            _ = request.add_header(b"X-RateLimit-Max-Output", cap);
        }
        if !is_from_model(request) {
            self.conclude(request, end_unless_whole(request));
            set_on_leaving(request, OnLeaving::Cancel);
        }
        if request.status() < 400 {
            // Without a meter, the call counts as one without a usage. A cached answer needs one to
            // lose its extra event.
            let _ = self.start_meter(request);
        }
    }

    /// The model has stopped, has run a tool, or has stated its usage.
    #[cold]
    fn on_progress(&self, request: Request<'r>) {
        let Some((call, meter)) = call_of(request).zip(self.meter.get()) else {
            return;
        };
        if meter.borrow().usage().is_some() {
            self.conclude(request, End::Whole);
        }
        if is_from_model(request) {
            set_on_leaving(request, on_leaving(request, call, Some(&meter.borrow())));
        }
    }

    fn start_meter(&self, request: Request<'r>) -> Result<(), OutOfMemory> {
        let coding = request
            .response_headers()
            .find(|(name, _)| name.eq_ignore_ascii_case(b"Content-Encoding"));
        let meter = Meter::new(
            coding.map(|(_, coding)| coding).unwrap_or_default(),
            self.hides_usage.get(),
        );
        let mut meter = meter.for_choices(call_of(request).map_or(1, |call| call.ask.choices));
        for (name, value) in request.response_headers() {
            meter.read_header(name, value);
        }
        self.meter
            .set(Some(request.pool().keep(RefCell::new(meter))?));
        request.filter_body::<Llm>(self.hides_usage.get())
    }

    /// Goes by what there is of the response.
    #[cold]
    fn conclude(&self, request: Request<'r>, end: End) {
        let Some(call) = call_of(request).filter(|_| request.source() != Responder::Refusal) else {
            return;
        };
        let repriced = request
            .has_fallen_back()
            .then(|| call.reprice(request, request.loc_conf::<Llm>()));
        let call = repriced.flatten().unwrap_or(call);
        if self.bill.get().is_some_and(|bill| !bill.is_stated()) {
            return;
        }
        let meter = self.meter.get().map(RefCell::borrow);
        self.add_timeouts(request);
        let date = nginx::clock().wall / 1000;
        let bill =
            Bill::of(&self.as_fitted(call), meter.as_deref(), end, date).after(self.timeouts.get());
        if self.bill.replace(Some(bill)) != Some(bill) {
            (self.on_bill)(request, call, bill);
        }
    }
}
