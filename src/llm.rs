//! `limit_id_llm`: reading what a call to a model has used, from its response as that passes.
//!
//! The limits find the call and reserve for it. This feature [`prepare`]s the request, and hands
//! them each [`Bill`].

mod edit;
mod variables;

use crate::nginx::{
    self, Conf, Contact, Context, Directive, Feature, Interest, OutOfMemory, Passing, Request,
    Responder, ResponseEvent,
};
use limit_id_llm::{Edit, Meter, is_signed, needs_identity};
use limit_id_policy::{
    View,
    config::{self, Result},
    identify::ModelCall,
    settle::{Bill, End},
};
use std::cell::{Cell, RefCell};
use std::time::Duration;

const ACCEPT_ENCODING: &str = "Accept-Encoding";

pub struct Llm;

/// Is called before the client has the bytes that a bill comes of. A later usage replaces an
/// earlier one.
pub type OnBill = fn(Request<'_>, &ModelCall<'_>, Bill);

pub struct Metering<'r> {
    on_bill: OnBill,
    began: u64,
    is_prepared: Cell<bool>,
    hides_usage: Cell<bool>,
    /// The cap that the body has been given.
    fitted_cap: Cell<Option<u64>>,
    meter: Cell<Option<&'r RefCell<Meter>>>,
    bill: Cell<Option<Bill>>,
}

impl Feature for Llm {
    /// Whether any block has prices.
    type Main = bool;
    type Location = config::Llm;
    type Ctx<'r> = Cell<Option<&'r Metering<'r>>>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive::<Self>(
        c"limit_id_llm",
        Context::Anywhere,
        |conf, has_prices, settings, words| {
            settings
                .read(conf, words)
                .map(|()| *has_prices |= settings.prices.is_some())
        },
    )];

    fn preconfigure(conf: &mut Conf<'_>) -> Result<()> {
        variables::define(conf)
    }

    fn merge(
        _: &mut Conf<'_>,
        _: &mut bool,
        outer: &config::Llm,
        inner: &mut config::Llm,
    ) -> Result<()> {
        inner.inherit(outer);
        Ok(())
    }

    fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
        match (event, Metering::of(request)) {
            (ResponseEvent::Head, Some(metering)) => metering.on_head(request),
            (ResponseEvent::End, Some(metering)) => metering.conclude(request, None),
            _ => {}
        }
    }

    fn filter_body(request: Request<'_>, passing: Passing<'_>) -> Option<Box<Edit>> {
        let metering = Metering::of(request)?;
        let mut meter = metering.meter.get()?.borrow_mut();
        let revision = meter.revision();
        let edit = match passing {
            Passing::Part(part) => meter.read(part),
            Passing::End { is_whole } => meter.end(is_whole),
        };
        if meter.revision() != revision || matches!(passing, Passing::End { .. }) {
            drop(meter);
            let end = match passing {
                Passing::End { is_whole: true } => Some(End::Whole),
                Passing::End { .. } if !request.has_had_timeout() => Some(End::Dropped),
                _ => None,
            };
            metering.conclude(request, end);
        }
        edit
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
    let (is_prepared, hides_usage, fitted_cap, meter, bill) = Default::default();
    request
        .ctx_or_new::<Llm>()?
        .set(Some(request.pool().put(Metering {
            on_bill,
            began: nginx::clock().steady,
            is_prepared,
            hides_usage,
            fitted_cap,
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
    Ok(())
}

/// The latest, if the request is a call that no limit has refused.
pub fn bill(request: Request<'_>) -> Option<Bill> {
    Metering::of(request)?.bill.get()
}

fn may_have_run(request: Request<'_>) -> bool {
    matches!(
        request.last_contact(),
        Contact::Unanswered | Contact::Answered(..400)
    ) || request.has_had_timeout()
}

impl<'r> Metering<'r> {
    #[inline]
    fn of(request: Request<'r>) -> Option<&'r Self> {
        request.ctx::<Llm>()?.get()
    }

    fn on_head(&self, request: Request<'r>) {
        if let Some(cap) = self.fitted_cap.get()
            && request.source() != Responder::Refusal
            && let Ok(cap) = request.pool().number(cap)
        {
            _ = request.add_header(b"X-RateLimit-Max-Output", cap);
        }
        // The usage in a cached answer was paid for by an earlier call.
        if request.status() >= 400
            || request.is_cached()
            || request.has_had_upstream() && !may_have_run(request)
        {
            self.conclude(request, None);
        }
        if request.status() < 400 {
            // Without a meter, the call counts as one without a usage.
            let _ = self.start_meter(request);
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
        let meter = meter.for_choices(call_of(request).map_or(1, |call| call.ask.choices));
        self.meter
            .set(Some(request.pool().keep(RefCell::new(meter))?));
        request.filter_body::<Llm>(self.hides_usage.get())
    }

    /// Goes by what there is of the response.
    #[cold]
    fn conclude(&self, request: Request<'r>, end: Option<End>) {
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
        let has_usage = meter.as_ref().is_some_and(|meter| meter.usage().is_some());
        let end = if has_usage || may_have_run(request) {
            end.unwrap_or(End::Cancelled(Duration::from_millis(
                nginx::clock().steady - self.began,
            )))
        } else {
            End::Unserved
        };
        let bill = Bill::of(call, meter.as_deref(), end, nginx::clock().wall / 1000);
        if self.bill.replace(Some(bill)) != Some(bill) {
            (self.on_bill)(request, call, bill);
        }
    }
}
