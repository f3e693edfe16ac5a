//! Drives each request's [`Admission`] from nginx's phases: does what it asks, and parks the
//! request while it waits. All the deciding is in `crates/policy/src/admission.rs`.

use crate::idempotency::{self, Route};
use crate::limits::{self, Awaited, Limits, LookupCall, StoreCall, WarningCall, Zone};
use crate::nginx::{self, Conf, Feature, Flow, OutOfMemory, Request, Stop};
use crate::{llm, tokens};
use limit_id_policy::admission::{Action, Admission, Arrival, Event, Phase};
use limit_id_policy::config::{Block, Error};
use limit_id_policy::identify::EarlyReads;

pub struct Admissions;

impl Feature for Admissions {
    type Main = ();
    type Location = ();
    type Ctx<'r> = ();

    /// Only the phases that some location needs get a handler.
    fn merge(conf: &mut Conf<'_>, (): &mut (), (): &(), (): &mut ()) -> Result<(), Error> {
        let block = &conf.loc_conf::<Limits>().block;
        let has_steps = |phase| !block.steps(phase, false).is_empty();
        let [rewrite, on_return, before_access, before_content] = [
            Phase::Rewrite,
            Phase::Return,
            Phase::Preaccess,
            Phase::Precontent,
        ]
        .map(has_steps);
        let settles = block.limits().any(|limit| limit.settle.is_some());
        let acts_at_end = block
            .limits()
            .any(|it| it.acts_at_end() || it.zone.store.is_some());

        if rewrite {
            conf.add_handler(nginx::Phase::Rewrite, |it| {
                handle(it, Phase::Rewrite, false)
            });
        }
        if on_return && conf.may_return() {
            conf.add_handler(nginx::Phase::Return, |it| handle(it, Phase::Return, false));
        }
        if before_access {
            conf.add_handler(nginx::Phase::Preaccess, preaccess);
        }
        if before_content || settles || idempotency::is_on(conf) {
            conf.add_handler(nginx::Phase::Precontent, precontent);
        }
        if acts_at_end {
            conf.need_log_phase();
        }
        Ok(())
    }
}

#[inline(always)]
fn preaccess(request: Request<'_>) -> Flow {
    let block = &request.loc_conf::<Limits>().block;
    if block.steps(Phase::Preaccess, false).is_empty() {
        return Ok(());
    }
    if request.admission().is_some() || !block.auth_variables.is_empty() {
        return preaccess_in_full(request, block);
    }
    let may_replay = idempotency::applies(request);
    match Admission::enter(request, block, Phase::Preaccess, may_replay) {
        Action::Pass => Ok(()),
        action => act(request, action),
    }
}

/// Also has a limit wait for the later stage, if its `map` reads what `auth_request_set` fills.
#[cold]
fn preaccess_in_full<'r>(request: Request<'r>, block: &'r Block) -> Flow {
    let check = || handle(request, Phase::Preaccess, idempotency::applies(request));
    if block.auth_variables.is_empty() {
        return check();
    }
    let awaited = &EarlyReads::of(request)?.awaited;
    awaited.set(&block.auth_variables);
    let flow = check();
    awaited.take();
    flow
}

#[inline(always)]
fn precontent(request: Request<'_>) -> Flow {
    let may_replay = idempotency::applies(request);
    let has_steps = !request
        .loc_conf::<Limits>()
        .block
        .steps(Phase::Precontent, may_replay)
        .is_empty();
    if !has_steps && request.admission().is_none() {
        return Ok(());
    }
    llm::enter_location(request);
    if request.is_error_page() {
        if request.arrival() == Arrival::ErrorPage {
            limits::warn_of_unmetered_error_page(request);
        }
    } else if !has_steps && !request.has_had_upstream() {
        return Ok(());
    }
    handle(request, Phase::Precontent, may_replay)
}

/// nginx calls the same handler again after a request was parked.
#[inline(never)]
fn handle(request: Request<'_>, phase: Phase, may_replay: bool) -> Flow {
    let block = &request.loc_conf::<Limits>().block;
    let action = match limits::unpark(request).zip(request.admission()) {
        None => Admission::enter(request, block, phase, may_replay),
        Some((Awaited::Store(call), admission)) => hear_store(request, admission, call)?,
        Some((Awaited::Warnings(call), admission)) => {
            call.finish(request, admission);
            admission.resume(request, Event::Woken)
        }
        Some((Awaited::TokenKeys, _)) => Action::WaitForKeys,
        Some((Awaited::Record, _)) => Action::LookUpRecord,
        Some((Awaited::Keys(call), admission)) if call.is_answered() => {
            admission.resume(request, Event::KeysFetched)
        }
        Some((awaited, admission)) => {
            drop(awaited);
            admission.resume(request, Event::Woken)
        }
    };
    match action {
        Action::Pass => Ok(()),
        action => act(request, action),
    }
}

/// Does what the admission asks, until the request passes, is refused or must be parked.
#[cold]
fn act<'r>(request: Request<'r>, mut action: Action<'r>) -> Flow {
    let admission = request.admission().ok_or(OutOfMemory)?;
    loop {
        action = match action {
            Action::Pass => return Ok(()),
            Action::Refuse => return Err(limits::send_refusal(request, admission)),
            Action::OutOfMemory => return Err(OutOfMemory.into()),
            Action::ReadBody(max_body) => {
                limits::park(request, Awaited::BodyOrTime)?;
                return Err(limits::read_body(request, max_body));
            }
            Action::Sleep(milliseconds) => {
                // A delay counts from the zone's time, which another worker or a store may have
                // moved past ours.
                nginx::refresh_clock();
                limits::park(request, Awaited::BodyOrTime)?;
                return Err(Stop::wait(milliseconds));
            }
            Action::WaitForTurn(zone, place, milliseconds) => {
                let queue = Zone::of(request, zone)
                    .queue
                    .as_ref()
                    .ok_or(Stop::Fail(500))?;
                let _watch = queue.watch(place, request.waker()?);
                limits::park(request, Awaited::Turn { _watch })?;
                return Err(Stop::wait(milliseconds));
            }
            Action::WaitForKeys => match tokens::wait_for_keys(request) {
                Some(milliseconds) => {
                    limits::park(request, Awaited::TokenKeys)?;
                    return Err(Stop::wait(milliseconds));
                }
                None => admission.resume(request, Event::Woken),
            },
            Action::AskStore => match StoreCall::send(request, admission) {
                Some(call) => hear_store(request, admission, call)?,
                None => admission.resume(request, Event::StoreAnswered(&[])),
            },
            Action::AskAboutWarnings => {
                let call = WarningCall::send(request, admission);
                if !call.is_done() {
                    let (waker, wait) = (request.waker()?, Stop::wait(call.patience));
                    call.when_done(move || waker.wake());
                    limits::park(request, Awaited::Warnings(call))?;
                    return Err(wait);
                }
                call.finish(request, admission);
                admission.resume(request, Event::Woken)
            }
            Action::LookUpKeys(lookup) => match LookupCall::send(request, lookup, request.waker()?)
            {
                Some((call, wait)) => {
                    limits::park(request, Awaited::Keys(call))?;
                    return Err(wait);
                }
                None => admission.resume(request, Event::Woken),
            },
            Action::LookUpRecord => match idempotency::look_up(request) {
                Ok(Route::ToUpstream) => admission.resume(request, Event::Woken),
                Ok(Route::ToReplay) => Action::Pass,
                Err(step) => {
                    if let Stop::Park(_) = step {
                        limits::park(request, Awaited::Record)?;
                    }
                    return Err(step);
                }
            },
        };
    }
}

/// A lease answers at once. Otherwise the request is parked until the answers are in.
fn hear_store<'r>(
    request: Request<'r>,
    admission: &Admission<'r>,
    call: StoreCall,
) -> Result<Action<'r>, Stop> {
    if let Some(answers) = call.answers() {
        drop(call);
        return Ok(admission.resume(request, Event::StoreAnswered(&answers)));
    }
    let wait = call.wake_when_done(request.waker()?);
    limits::park(request, Awaited::Store(call))?;
    Err(wait)
}
