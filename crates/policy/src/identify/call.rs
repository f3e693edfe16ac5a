//! A call to a model, and what it reserves under `unit=`.

use super::sent::with_body;
use super::{BodyReader, Failure, Terms, plan};
use crate::View;
use crate::config::{Limit, Llm};
use limit_id_identity::body::Unreadable;
use limit_id_limiter::rule::{MAX_COUNT, Rule, Unit};
use limit_id_llm::{Ask, Format, Price, Route, Usage, is_signed};

/// Adds reservations up, and refuses none.
const NO_LIMIT: Rule<'static> = Rule::Concurrency(MAX_COUNT);

/// Without the `$`.
pub const MODEL_VARIABLE: &str = "limit_id_llm_model";

#[derive(Clone, Copy)]
pub struct ModelCall<'r> {
    /// With the path's model, if that names one.
    pub ask: Ask<'r>,
    pub price: Option<&'r Price>,
    pub settings: &'r Llm,
    pub format: Format,
    /// For each choice: the cap that fits the budget, if that is lower than the call's own.
    pub fitted_cap: Option<u64>,
}

pub(super) struct Known<'r>(Format, Result<Ask<'r>, Failure<'r>>);

impl<'r> ModelCall<'r> {
    /// Notes that a location with these settings has taken the call over, and so perhaps another
    /// provider.
    pub fn reprice(&self, request: impl View<'r>, settings: &'r Llm) -> Option<&'r Self> {
        let call = request
            .put(Self {
                price: Some(settings.price(self.ask.model, self.format)?),
                ..*self
            })
            .ok()?;
        request.notes()?.call.set(Some(call));
        Some(call)
    }

    /// Whether its cap can be lowered: its format has one, and no signature covers its body.
    pub fn may_edit(&self, request: impl View<'r>) -> bool {
        let mut queries = request.queries().chain([&b""[..]]);
        self.ask.can_lower_cap && !queries.any(|query| is_signed(query, request.headers()))
    }

    /// `None` for dollars without a price.
    pub fn amount(&self, unit: Unit, usage: &Usage) -> Option<u64> {
        let amount = match unit {
            Unit::Requests => 1,
            Unit::Tokens => usage.input + usage.output,
            Unit::InputTokens => usage.input,
            Unit::OutputTokens => usage.output,
            Unit::Usd => self.price?.of(usage, self.ask.service.tier),
        };
        Some(amount.min(MAX_COUNT))
    }

    /// The most that it may use.
    pub fn most(&self, unit: Unit) -> Option<u64> {
        let output = self.ask.most_output(self.settings.max_output());
        self.amount(
            unit,
            &Usage {
                input: self.ask.input,
                output,
                ..Usage::default()
            },
        )
    }
}

/// `None` for a request that is free.
#[cold]
pub(super) fn terms<'r>(
    request: impl View<'r>,
    settings: &'r Llm,
    limit: &'r Limit,
    rule: &'r Rule<'r>,
) -> Result<Option<Terms<'r>>, Failure<'r>> {
    if let Some(used) = request.logged_use(limit.plan.unit) {
        let is_free = matches!(
            Route::of(request.method(), request.path(), request.headers()),
            Route::Free
        );
        let wanted = plan::cost(request, limit)?.unwrap_or(used);
        return Ok((!is_free).then(|| reservation(limit, rule, wanted, 1)));
    }
    let Some(mut call) = read(request, settings)? else {
        return Ok(None);
    };
    let most = call
        .most(limit.plan.unit)
        .ok_or(Failure::Unpriced(call.ask.model))?;
    let wanted = plan::cost(request, limit)?.unwrap_or(most);

    let latest = &request.notes_or_new()?.call;
    // An earlier location's limit may be in dollars.
    call.price = call
        .price
        .or(latest.get().and_then(|earlier| earlier.price));
    latest.set(Some(request.put(call)?));
    Ok(Some(reservation(limit, rule, wanted, (most > 0).into())))
}

/// It takes at most the whole limit, and needs room for at least `least`.
fn reservation<'r>(limit: &Limit, rule: &'r Rule<'r>, wanted: u64, least: u64) -> Terms<'r> {
    let cost = wanted.min(rule.capacity() / rule.unit());
    if limit.is_for_reservations() {
        return Terms {
            rule: &NO_LIMIT,
            cost,
            needs: 0,
        };
    }
    Terms {
        rule,
        cost,
        needs: cost.max(least),
    }
}

pub(super) fn read<'r>(
    request: impl View<'r>,
    settings: &'r Llm,
) -> Result<Option<ModelCall<'r>>, Failure<'r>> {
    let endpoint = match Route::of(request.method(), request.path(), request.headers()) {
        Route::Metered(endpoint) => endpoint,
        Route::Free => return Ok(None),
        Route::Other => return Err(Failure::Unmetered),
    };
    let format = endpoint.format;
    let ask = remembered_ask(request, format, settings)?.at(endpoint);
    if ask.is_unmetered {
        return Err(Failure::Unmetered);
    }
    Ok(Some(ModelCall {
        ask,
        price: settings.price(ask.model, format),
        settings,
        format,
        fitted_cap: None,
    }))
}

/// The model that the request names, or `None` if it is no call. It parses the body only if
/// `may_parse`, or a limit asks.
pub fn model_name<'r>(
    request: impl View<'r>,
    settings: &Llm,
    may_parse: bool,
) -> Result<Option<&'r str>, Failure<'r>> {
    let notes = request.notes_or_new()?;
    if let Some(call) = notes.call() {
        return Ok(Some(call.ask.model));
    }
    match Route::of(request.method(), request.path(), request.headers()) {
        Route::Metered(endpoint) if endpoint.model.is_some() => Ok(endpoint.model),
        Route::Metered(endpoint) if may_parse || notes.is_probing.get() => Ok(Some(
            remembered_ask(request, endpoint.format, settings)?.model,
        )),
        _ => Ok(notes.ask.get().and_then(|it| Some(it.1.ok()?.model))),
    }
}

/// Whether a zone with `unit=` would charge or refuse the request.
pub fn is_call<'r>(request: impl View<'r>, settings: &Llm) -> bool {
    match Route::of(request.method(), request.path(), request.headers()) {
        Route::Metered(..) => true,
        Route::Other => settings.refuses_other(),
        Route::Free => false,
    }
}

fn remembered_ask<'r>(
    request: impl View<'r>,
    format: Format,
    settings: &Llm,
) -> Result<Ask<'r>, Failure<'r>> {
    let known = &request.notes_or_new()?.ask;
    if let Some(&Known(its_format, ask)) = known.get()
        && its_format == format
    {
        return ask;
    }
    let ask = read_ask(request, format, settings);
    if !matches!(ask, Err(Failure::NeedsBody(_))) {
        known.set(Some(request.put(Known(format, ask))?));
    }
    ask
}

fn read_ask<'r>(
    request: impl View<'r>,
    format: Format,
    settings: &Llm,
) -> Result<Ask<'r>, Failure<'r>> {
    if !request.has_body() {
        return Err(Unreadable::NotAnObject.into());
    }
    let keep =
        |model: &str| Ok(str::from_utf8(request.copy(model.as_bytes())?).unwrap_or_default());
    let content_type = request.content_type().unwrap_or_default();
    with_body(
        request,
        BodyReader {
            name: MODEL_VARIABLE,
            max_body: settings.max_body(),
        },
        |body| Ask::read(format, content_type, body, settings.cap_field(), keep),
    )
}
