//! Settling a claim: the response is recorded, the key is freed, or it stays taken for a while.

use super::Visit;
use super::claim::Claim;
use super::lookup::Progress;
use super::zone::Outcome;
use crate::context::Context;
use crate::nginx::upstream::{Contact, Ending, Exchange};
use crate::nginx::{Level, Request};
use limit_id_engine::records::Response;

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
    let itself = exchange.has_started().then(|| status.map_or(Contact::Unanswered, Contact::Answered));
    let contacts = exchange.contacts(request).unwrap_or_else(|| itself.into_iter().collect());
    contacts.into_iter().fold(Effect::None, |so_far, contact| match contact {
        Contact::Unreached => so_far,
        Contact::Answered(status) if NOTHING_DONE.contains(&status) => so_far,
        Contact::Answered(200..) => Effect::Answered,
        Contact::Answered(_) | Contact::Unanswered => Effect::Unknown,
    })
}

pub fn on_response_header<'r>(request: Request<'r>, context: &'r Context<'r>) {
    let Some(visit) = context.idempotency.visit.get() else { return };
    let (claim, exchange) = match (visit.progress.take(), visit.exchange.get()) {
        (Progress::Running(claim), Some(exchange)) => (claim, exchange),
        (progress, _) => return visit.progress.set(progress),
    };
    let is_refusal = context.answer.get().is_some();
    match effect(request, exchange, Some(request.status())) {
        Effect::Answered if !is_refusal => {
            visit.progress.set(Progress::Recording(claim, Head::of(&request.response_head())));
            exchange.listen(request, visit.zone.max_response);
        }
        Effect::None => {
            claim.free(|| (!is_refusal).then(|| exchange.hold()));
            visit.conclude(Outcome::Released);
        }
        Effect::Answered | Effect::Unknown => abandon(request, visit, claim),
    }
}

pub fn on_response_whole(request: Request<'_>, ending: Ending) {
    let Some(visit) = Visit::of(request) else { return };
    let (Progress::Recording(claim, head), Some(exchange)) = (visit.progress.take(), visit.exchange.get()) else {
        return;
    };
    let Ending::Whole(body) = ending else { return abandon(request, visit, claim) };
    let response = Response { trailers: request.response_trailers(), body: body.as_deref(), ..head.response() };
    claim.finish(response, || exchange.hold());
    visit.conclude(Outcome::Recorded);
}

pub fn on_exchange_end(request: Request<'_>) {
    let Some((visit, exchange)) = Visit::of(request).and_then(|visit| Some((visit, visit.exchange.get()?))) else {
        return;
    };
    match visit.progress.take() {
        Progress::Asking(claim, ..) => claim.free(|| None),
        Progress::Running(claim) if effect(request, exchange, None) == Effect::None => {
            claim.free(|| None);
            visit.conclude(Outcome::Released);
        }
        Progress::Running(claim) | Progress::Recording(claim, _) => abandon(request, visit, claim),
        _ => {}
    }
}

fn abandon(request: Request<'_>, visit: &Visit, claim: Claim) {
    claim.abandon();
    visit.conclude(Outcome::Unknown);
    visit.note(request, Level::Warn, "the request's outcome is unknown, so its key stays taken for lock_timeout");
}

/// A response's status and headers, kept until its body is whole.
pub struct Head {
    status: u16,
    status_line: Vec<u8>,
    completes_location: bool,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Head {
    fn of(response: &Response<'_>) -> Self {
        Self {
            status: response.status,
            status_line: response.status_line.to_vec(),
            completes_location: response.completes_location,
            headers: response.headers.iter().map(|(name, value)| (name.to_vec(), value.to_vec())).collect(),
        }
    }

    fn response(&self) -> Response<'_> {
        Response {
            status: self.status,
            status_line: &self.status_line,
            completes_location: self.completes_location,
            headers: self.headers.iter().map(|(name, value)| (&name[..], &value[..])).collect(),
            ..Response::default()
        }
    }
}
