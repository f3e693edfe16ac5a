//! Ending a lock: the response is recorded, the key is freed, or it stays taken for a while.

use super::lock::Lock;
use super::lookup::Progress;
use super::zone::KeyOutcome;
use super::{Ctx, Idempotency};
use crate::nginx::exchange::Exchange;
use crate::nginx::{Contact, Ending, Level, Request, Responder, ResponseEvent};
use limit_id_identity::record::Response;
use std::rc::Rc;

/// Statuses by which an application says that it did nothing.
const NOTHING_DONE: [u16; 6] = [401, 403, 404, 405, 408, 429];

/// What the application has made of the request so far.
#[derive(PartialEq, Eq)]
enum Effect {
    None,
    Unknown,
    Answered,
}

/// `status` is that of the response, if there is one.
fn effect(request: Request<'_>, exchange: &Exchange, status: Option<u16>) -> Effect {
    // A content handler without an upstream, such as a script, is the application itself.
    let itself = exchange
        .has_started()
        .then(|| status.map_or(Contact::Unanswered, Contact::Answered));
    let contacts = exchange
        .contacts(request)
        .unwrap_or_else(|| itself.into_iter().collect());
    contacts
        .into_iter()
        .fold(Effect::None, |so_far, contact| match contact {
            Contact::Unreached => so_far,
            Contact::Answered(status) if NOTHING_DONE.contains(&status) => so_far,
            Contact::Answered(200..) => Effect::Answered,
            Contact::Answered(_) | Contact::Unanswered => Effect::Unknown,
        })
}

/// gRPC says so in a header or a trailer of a 200.
fn is_refused_call(request: Request<'_>) -> bool {
    request
        .grpc_status()
        .is_some_and(|status| NOTHING_DONE.contains(&status))
}

pub fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
    let Some((ctx, exchange)) = Ctx::of(request).zip(request.exchange()) else {
        return;
    };
    match (event, ctx.progress.take()) {
        (ResponseEvent::Head, Progress::Running(lock)) => on_head(request, ctx, exchange, lock),
        (ResponseEvent::Part(part), Progress::Recording(lock, mut recording)) => {
            recording.body.extend_from_slice(part);
            ctx.progress.set(Progress::Recording(lock, recording));
        }
        (ResponseEvent::BodyEnd(_), Progress::Recording(lock, _)) if is_refused_call(request) => {
            lock.free(|| Some(exchange.hold()));
            ctx.conclude(KeyOutcome::Released);
        }
        (ResponseEvent::BodyEnd(ending), Progress::Recording(lock, recording))
            if ending != Ending::CutShort =>
        {
            let trailers = request.response_trailers();
            let body = (ending == Ending::Whole).then_some(&recording.body[..]);
            lock.finish(
                Response {
                    trailers,
                    body,
                    ..recording.head()
                },
                || exchange.hold(),
            );
            ctx.conclude(KeyOutcome::Recorded);
        }
        (ResponseEvent::End, Progress::Asking(lock, ..)) => lock.free(|| None),
        (ResponseEvent::End, Progress::Running(lock))
            if effect(request, exchange, None) == Effect::None =>
        {
            lock.free(|| None);
            ctx.conclude(KeyOutcome::Released);
        }
        (
            ResponseEvent::BodyEnd(_) | ResponseEvent::End,
            Progress::Running(lock) | Progress::Recording(lock, _),
        ) => {
            abandon(request, ctx, lock);
        }
        (_, progress) => ctx.progress.set(progress),
    }
}

fn on_head(request: Request<'_>, ctx: &Ctx, exchange: &Rc<Exchange>, lock: Lock) {
    let is_refusal = request.source() == Responder::Refusal;
    match effect(request, exchange, Some(request.status())) {
        Effect::Answered
            if !is_refusal
                && request
                    .observe_body::<Idempotency>(ctx.zone.max_response as u64)
                    .is_ok() =>
        {
            ctx.progress.set(Progress::Recording(
                lock,
                Recording::of(&request.response_head()),
            ));
        }
        Effect::None => {
            lock.free(|| (!is_refusal).then(|| exchange.hold()));
            ctx.conclude(KeyOutcome::Released);
        }
        Effect::Answered | Effect::Unknown => abandon(request, ctx, lock),
    }
}

fn abandon(request: Request<'_>, ctx: &Ctx, lock: Lock) {
    lock.abandon();
    ctx.conclude(KeyOutcome::Unknown);
    ctx.note(
        request,
        Level::Warn,
        "the request's outcome is unknown, so its key stays taken for lock_timeout",
    );
}

/// A response, kept until its body is whole.
pub struct Recording {
    status: u16,
    status_line: Vec<u8>,
    completes_location: bool,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
    body: Vec<u8>,
}

impl Recording {
    fn of(response: &Response<'_>) -> Self {
        Self {
            status: response.status,
            status_line: response.status_line.to_vec(),
            completes_location: response.completes_location,
            headers: response
                .headers
                .iter()
                .map(|(name, value)| (name.to_vec(), value.to_vec()))
                .collect(),
            body: Vec::new(),
        }
    }

    fn head(&self) -> Response<'_> {
        Response {
            status: self.status,
            status_line: &self.status_line,
            completes_location: self.completes_location,
            headers: self
                .headers
                .iter()
                .map(|(name, value)| (&name[..], &value[..]))
                .collect(),
            ..Response::default()
        }
    }
}
