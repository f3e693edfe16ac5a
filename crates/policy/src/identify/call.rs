//! A call to a model, as its request shows it.

use super::sent::with_body;
use super::{BodyReader, Failure};
use crate::config::Llm;
use crate::{OutOfMemory, View};
use limit_id_identity::body::Unreadable;
use limit_id_limiter::rule::{MAX_COUNT, Unit};
use limit_id_llm::{Ask, Format, Price, Route, Usage, is_signed};

/// Without the `$`.
pub const MODEL_VARIABLE: &str = "limit_id_llm_model";

#[derive(Clone, Copy)]
pub struct ModelCall<'r> {
    /// With the path's model, if that names one.
    pub ask: Ask<'r>,
    pub price: Option<Price<'r>>,
    pub settings: &'r Llm,
    pub format: Format,
    /// For each choice: the cap that fits the budget, if that is lower than the call's own.
    pub fitted_cap: Option<u64>,
    pub(super) may_be_fitted: bool,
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

    /// Makes it the request's call. What an earlier location has found out or edited stays.
    pub(super) fn note(mut self, request: impl View<'r>) -> Result<&'r Self, OutOfMemory> {
        let latest = &request.notes_or_new()?.call;
        if let Some(earlier) = latest.get() {
            self.price = self.price.or(earlier.price);
            self.fitted_cap = self.fitted_cap.or(earlier.fitted_cap);
        }
        self.ask.cap = self.fitted_cap.or(self.ask.cap);
        let call = &*request.put(self)?;
        latest.set(Some(call));
        Ok(call)
    }

    pub(crate) fn lower_cap(&self, request: impl View<'r>, cap: u64) -> Result<(), OutOfMemory> {
        let fitted_cap = Some(cap);
        Self {
            fitted_cap,
            ..*self
        }
        .note(request)
        .map(drop)
    }

    /// `None` for each model of a fallback or a tool that has no price.
    pub(crate) fn other_prices(&self) -> impl Iterator<Item = Option<Price<'r>>> {
        let price = self.price;
        let models = self.ask.other_models.lines();
        models.map(move |model| price?.of_other(model))
    }

    /// Of each model that the request names.
    pub(super) fn prices(&self) -> impl Iterator<Item = Price<'r>> {
        self.price.into_iter().chain(self.other_prices().flatten())
    }

    /// What stands in for a missing cap where a call is held to the most that it may write.
    pub(crate) fn max_output(&self) -> u64 {
        let longest = self.prices().max_by_key(|it| it.max_output_tokens);
        self.settings.max_output_of(longest)
    }

    /// The most that so many tokens may come to, with the dearest of its models.
    pub(super) fn most_for(&self, unit: Unit, input: u64, output: u64) -> Option<u64> {
        let (input, output) = (input.min(MAX_COUNT), output.min(MAX_COUNT));
        match unit {
            Unit::Usd => self
                .prices()
                .map(|price| price.most(input, output, &self.ask.service))
                .max(),
            _ => amount(
                unit,
                &Usage {
                    input,
                    output,
                    ..Usage::default()
                },
            ),
        }
    }

    /// The most that its visible input and its cap may come to.
    pub fn most(&self, unit: Unit) -> Option<u64> {
        let output = self.ask.most_output(self.settings.max_output());
        self.most_for(unit, self.ask.input, output)
    }
}

/// `None` for dollars, which take more than a usage.
pub(crate) fn amount(unit: Unit, usage: &Usage) -> Option<u64> {
    let amount = match unit {
        Unit::Requests => 1,
        Unit::Tokens => usage.input + usage.output,
        Unit::InputTokens => usage.input,
        Unit::OutputTokens => usage.output,
        Unit::UncachedTokens => usage.input.saturating_sub(usage.cache_reads) + usage.output,
        Unit::Usd => return None,
    };
    Some(amount.min(MAX_COUNT))
}

pub(super) fn is_free<'r>(request: impl View<'r>) -> bool {
    Route::of(request.method(), request.path(), request.headers()) == Route::Free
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
    if ask.is_unmetered || settings.is_billed_without_tokens(ask.model, format) {
        return Err(Failure::Unmetered);
    }
    let is_signed = || {
        let mut queries = request.queries().chain([&b""[..]]);
        queries.any(|query| is_signed(query, request.headers()))
    };
    Ok(Some(ModelCall {
        ask,
        price: settings.price(ask.model, format),
        settings,
        format,
        fitted_cap: None,
        may_be_fitted: settings.fits() && ask.can_lower_cap && !is_signed(),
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
        Route::Metered(endpoint) if may_parse || notes.is_probing() => Ok(Some(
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
