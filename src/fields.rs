//! `limit_id_field`: variables that hold values from the body, and what becomes of a request that
//! reads one too early.

use crate::identity::Identity;
use crate::nginx::{
    Context, Directive, Feature, Filtered, Flow, Interest, OutOfMemory, Phase, Request, Responder,
};
use crate::{limits, log};
use limit_id_policy::View;
use limit_id_policy::config::Field;
use limit_id_policy::identify::{Failure, field_text};
use std::cell::Cell;

pub struct Fields;

impl Feature for Fields {
    type Main = ();
    type Location = ();
    /// Whether a field was read while the body was not at hand.
    type Ctx<'r> = Cell<bool>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive::<Self>(
        c"limit_id_field",
        Context::Http,
        |conf, (), (), words| {
            let field = Field::read(conf, words)?;
            let index = conf.main_conf::<Identity>().keys.fields.len();
            conf.define_variable(&field.name, move |request| {
                text(
                    request.main(),
                    &request.main_conf::<Identity>().keys.fields[index],
                )
            })?;
            conf.main_conf_mut::<Identity>().keys.fields.push(field);
            conf.add_handler(Phase::Preaccess, refuse_early_read);
            Ok(())
        },
    )];

    /// For a response that `return` makes before the handler runs, or an upstream after it.
    fn filter_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
        if request.source() == Responder::Refusal {
            return Ok(Filtered::Unchanged);
        }
        let (status, detail) = Failure::Misconfigured.describe();
        limits::replace_with_problem(request, status, &detail)
    }
}

fn text<'r>(request: Request<'r>, field: &'r Field) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let failure = match if request.has_dropped_body() {
        Err(Failure::Misconfigured)
    } else {
        field_text(request, field)
    } {
        Ok(text) => return Ok(Some(text)),
        Err(failure) => request.pool().put(failure)?,
    };
    // Then it is read for a log, a header or an error page, and decides nothing.
    let is_over = request.is_answered() || request.is_error_page() || request.status() >= 400;
    let is_early = matches!(failure, Failure::NeedsBody(_) | Failure::Misconfigured) && !is_over;
    if !request.notes_or_new()?.tell_probe(failure)
        && is_early
        && !request.ctx_or_new::<Fields>()?.replace(true)
    {
        let advice =
            "only a limit that uses it has the body read, which is after \"set\" and \"if\"";
        log::fault(
            request,
            None,
            format_args!(
                "the field \"${}\" was read before the body: {advice}",
                field.name
            ),
        );
        request.observe::<Fields>(Interest::Filter)?;
    }
    Ok(None)
}

fn refuse_early_read(request: Request<'_>) -> Flow {
    if request
        .ctx::<Fields>()
        .is_none_or(|is_early| !is_early.get())
        || request.is_error_page()
    {
        return Ok(());
    }
    let (status, detail) = Failure::Misconfigured.describe();
    Err(limits::problem(request, status, &detail, None))
}
