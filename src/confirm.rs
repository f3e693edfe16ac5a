//! Learning from the application's answers which credentials are real.

use crate::config::{Confirm, Location};
use crate::context::Context;
use crate::identify::{Caller, Ids, sent_ids};
use crate::journal;
use crate::nginx::{self, OutOfMemory, Request};
use limit_id_engine::clock::{DAY, SECOND};
use limit_id_engine::table::Entry;

const CONFIRMED_FOR: u64 = DAY;

pub fn watch(request: Request<'_>, location: &'static Location) -> Result<(), OutOfMemory> {
    if !location.confirms.is_empty() && !request.is_error_page() {
        let context = request.context_or_new()?;
        context.confirming.set(Some(location));
        context.watches_response.set(true);
    }
    Ok(())
}

pub fn on_response<'r>(request: Request<'r>, context: &'r Context<'r>) {
    let Some(entered) = context.confirming.get().filter(|_| !request.is_options() && !context.is_replay.get()) else {
        return;
    };
    let (confirms, is_accepted) = match request.status() {
        // Only where the answer was made: a fallback page says 200 to anyone.
        200..300 if !request.is_error_page() => (&request.location().confirms, true),
        401 => (&entered.confirms, false),
        _ => return,
    };
    for confirm in confirms {
        learn(request, confirm, is_accepted);
    }
}

fn learn(request: Request<'_>, confirm: &Confirm, is_accepted: bool) -> Option<()> {
    let Confirm { key, condition, hasher } = *confirm;
    let table = &key.confirmed.get()?.get()?.table;
    let Ok(Ids::One(id)) = sent_ids(Caller { request, hasher }, key) else { return None };
    let (clock, process) = (nginx::clock(), nginx::process());
    let end = clock.wall + CONFIRMED_FOR;
    match table.get(id, clock) {
        Some(_) if !is_accepted => table.remove(id, process),
        None if !is_accepted => {}
        // A busy credential does not take a lock for each request.
        Some(Entry::Quota { end: known, .. }) if known + SECOND > end => {}
        _ if condition.is_some_and(|variable| matches!(request.variable(variable), b"" | b"0")) => {}
        known => {
            let forgotten = known.is_none().then(|| table.usage().forgotten);
            table.put(id, Entry::Quota { count: 1, end }, clock, process);
            if forgotten.is_some_and(|before| table.usage().forgotten > before) {
                journal::fault(
                    request,
                    None,
                    format_args!("\"${}\" forgot a confirmed credential; raise its confirm=", key.name),
                );
            }
        }
    }
    Some(())
}
