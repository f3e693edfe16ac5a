//! `limit_id_field` and `$limit_id_llm_model`: variables that hold values from the body, and what
//! becomes of a request that reads one too early.

use crate::identity::Identity;
use crate::llm::Llm;
use crate::nginx::{
    Conf, Context, Directive, Feature, Filtered, Flow, Interest, OutOfMemory, Phase, Request,
    Responder,
};
use crate::{limits, log};
use limit_id_policy::{
    View,
    admission::Arrival,
    config::{Field, Host, Result},
    identify::{Failure, MODEL_VARIABLE, field_text, model_name},
};
use std::cell::Cell;

pub struct Fields;

/// What was read while the body was not at hand.
#[derive(Clone, Copy)]
pub enum EarlyRead {
    /// By its index.
    Field(usize),
    /// That is a fault only ahead of the limits. After them it is just empty, as for a caller whom
    /// they exempt.
    Model,
}

impl Feature for Fields {
    type Main = ();
    type Location = ();
    type Ctx<'r> = Cell<Option<EarlyRead>>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive::<Self>(
        c"limit_id_field",
        Context::Http,
        |conf, (), (), words| {
            let field = Field::read(conf, words)?;
            let index = conf.main_conf::<Identity>().keys.fields.len();
            conf.define_variable(&field.name, move |request| {
                let field = &request.main_conf::<Identity>().keys.fields[index];
                let request = request.main();
                text(request, EarlyRead::Field(index), || {
                    field_text(request, field).map(Some)
                })
            })?;
            conf.main_conf_mut::<Identity>().keys.fields.push(field);
            Ok(())
        },
    )];

    fn preconfigure(conf: &mut Conf<'_>) -> Result<()> {
        conf.define_variable(MODEL_VARIABLE, |request| {
            let request = request.main();
            if let Some(call) = request.notes().and_then(|notes| notes.call()) {
                return Ok(Some(call.ask.model.as_bytes()));
            }
            let settings = request.loc_conf::<Llm>();
            let is_passed_on = !request.is_body_read() && !request.is_body_untouched();
            let may_parse = !is_over(request) && !is_passed_on;
            text(request, EarlyRead::Model, || {
                Ok(model_name(request, settings, may_parse)?.map(str::as_bytes))
            })
        })
    }

    fn link(conf: &mut Conf<'_>, (): &mut ()) -> Result<()> {
        let has_fields = !conf.main_conf::<Identity>().keys.fields.is_empty();
        if has_fields || conf.used_variable(|name| name == MODEL_VARIABLE).is_some() {
            conf.add_handler(Phase::Preaccess, refuse_early_read);
        }
        Ok(())
    }

    /// For a response that `return` makes before the handler runs, or an upstream after it.
    fn filter_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
        if request.source() == Responder::Refusal {
            return Ok(Filtered::Unchanged);
        }
        let (status, detail) = Failure::Misconfigured.describe();
        limits::replace_with_problem(request, status, &detail)
    }
}

fn shows_error_page(request: Request<'_>) -> bool {
    matches!(
        request.arrival(),
        Arrival::ErrorPage | Arrival::AfterResponse
    ) || request.source() == Responder::Refusal
}

/// Then a field is read for a log, a header or an error page, and decides nothing.
fn is_over(request: Request<'_>) -> bool {
    request.is_answered() || shows_error_page(request) || request.status() >= 400
}

fn text<'r>(
    request: Request<'r>,
    reader: EarlyRead,
    read: impl FnOnce() -> Result<Option<&'r [u8]>, Failure<'r>>,
) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let failure = match if request.has_dropped_body() {
        Err(Failure::Misconfigured)
    } else {
        read()
    } {
        Ok(text) => return Ok(text),
        Err(failure) => request.pool().put(failure)?,
    };
    let is_early =
        matches!(failure, Failure::NeedsBody(_) | Failure::Misconfigured) && !is_over(request);
    if request.notes_or_new()?.tell_probe(failure) || !is_early {
        return Ok(None);
    }
    let early_read = request.ctx_or_new::<Fields>()?;
    if !matches!(early_read.get(), Some(EarlyRead::Field(_))) {
        early_read.set(Some(reader));
        if let EarlyRead::Field(index) = reader {
            log_early_read(
                request,
                &request.main_conf::<Identity>().keys.fields[index].name,
            );
            request.observe::<Fields>(Interest::Filter)?;
        }
    }
    Ok(None)
}

fn log_early_read(request: Request<'_>, name: &str) {
    let advice = "only a limit that uses it has the body read, which is after \"set\" and \"if\"";
    log::fault(
        request,
        None,
        format_args!("the field \"${name}\" was read before the body: {advice}"),
    );
}

fn refuse_early_read(request: Request<'_>) -> Flow {
    match request.ctx::<Fields>().and_then(Cell::get) {
        None => return Ok(()),
        Some(_) if shows_error_page(request) => return Ok(()),
        Some(EarlyRead::Model) => log_early_read(request, MODEL_VARIABLE),
        Some(EarlyRead::Field(_)) => {}
    }
    let (status, detail) = Failure::Misconfigured.describe();
    Err(limits::problem(request, status, &detail, None))
}
