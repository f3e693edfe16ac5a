//! Changing the body of a call. One that cannot be changed fails with 500, as for want of memory.

use crate::log;
use crate::nginx::{OutOfMemory, Request};
use limit_id_llm::Splice;
use limit_id_policy::identify::ModelCall;
use std::fmt::Display;

pub fn apply(request: Request<'_>, splice: Splice<impl AsRef<str>>) -> Result<(), OutOfMemory> {
    let put = |start: usize, end: usize, text: &str| {
        let done = request.splice_body(start as u64..end as u64, text.as_bytes());
        done.map_err(|why| fail(request, why))
    };
    let Splice { start, end, text } = splice;
    let text = text.as_ref();
    match text.strip_prefix('{').and_then(|it| it.strip_suffix('}')) {
        // In two steps, so that nginx's file stays JSON for a mirror that is reading it.
        Some(members) => put(start, end, "{}").and_then(|()| put(start + 1, start + 1, members)),
        None => put(start, end, text),
    }
}

/// Few calls need this, so the body is read again, as earlier edits have left it.
#[cold]
pub fn lower_cap(request: Request<'_>, call: &ModelCall<'_>, cap: u64) -> Result<(), OutOfMemory> {
    let body = request.body_part(0, usize::MAX);
    let body = body.map_err(|why| fail(request, why))?;
    let field = call.settings.cap_field();
    let splices = limit_id_llm::lower_cap(call.format, call.ask.model, &body, field, cap);
    drop(body);
    let splices = splices.map_err(|why| fail(request, why))?;
    splices.into_iter().try_for_each(|it| apply(request, it))
}

fn fail(request: Request<'_>, why: impl Display) -> OutOfMemory {
    let fault = "the body of a call to a model could not be changed";
    log::fault(request, None, format_args!("{fault}: {why}"));
    OutOfMemory
}
