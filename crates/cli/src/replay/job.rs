//! One line of the log, from its first location to its end.

use super::Replayed;
use super::worker::{Timer, Worker};
use crate::log::format::{Record, milliseconds};
use crate::request::Request;
use crate::route::Router;
use crate::site::scopes::Scope;
use crate::sources::{Known, Sources};
use bumpalo::Bump;
use limit_id_limiter::clock::DAY;
use limit_id_policy::{
    View,
    admission::{Action, Admission, Driver, Event, Phase},
    identify::{Caller, Ids, is_true, sent_ids},
};

const JUNK: &str = "The request is junk, which nginx answers before any limit.";
const WAS_REFUSED: &str = "The request was refused when it was logged, and passes here. So the log \
    lacks what the application would have answered, and when.";

const REJECTED: &str = "The request got 401 or 403 under a key with rejections=, which is not \
    replayed: a log lacks the credentials, and those that were accepted before it began.";

const READS_USAGE: &str = "At limit_id_usage, a credential that is not accepted counts as a \
    rejection, which is not replayed: a log does not tell which were accepted.";

#[derive(Default)]
pub struct Job {
    pub record: Record,
    arena: Bump,
}

/// A credential by its key's index and its id, and whether the application has accepted it.
type Confirmation = ((usize, u64), bool);

impl Job {
    pub fn path(&self, sources: &Sources, worker: &'static Worker) -> Vec<u8> {
        let request = Request::new(sources, &self.record, &self.arena, worker);
        request.map_or(&b"-"[..], |request| request.path()).to_vec()
    }

    /// Gives itself back, for the next line to use its memory.
    pub async fn run(
        mut self,
        sources: &Sources,
        router: &Router,
        worker: &'static Worker,
    ) -> (Self, Replayed) {
        self.arena.reset();
        let verdict = match Request::new(sources, &self.record, &self.arena, worker) {
            Some(request) => serve(request, router).await,
            None => {
                sources.site.gaps.note(JUNK);
                None
            }
        };
        (self, verdict)
    }
}

async fn serve<'r>(request: &'r Request<'r>, router: &Router) -> Replayed {
    let started = request.worker.now();
    let mut confirmations = Vec::new();
    // Made ahead, so that it takes no early exit, which would tell the tally nothing.
    let admission = request.admission_or_new().ok()?;
    for (scope, returns) in router.follow(request) {
        let phases: &[Phase] = if returns {
            &[Phase::Return]
        } else if scope.checks_access && matches!(request.status(), 401 | 403) {
            &[Phase::Preaccess]
        } else {
            &[Phase::Preaccess, Phase::Precontent]
        };
        for &phase in phases {
            let action = Admission::enter(request, &scope.block, phase, false);
            act(request, admission, action).await;
            // To enter another phase would be to follow an error page.
            if admission.is_refused() {
                break;
            }
        }
        if admission.is_refused() {
            break;
        }
        let mut limits = scope.block.limits();
        if matches!(request.status(), 401 | 403)
            && limits.any(|it| !it.keys_with_rejections.is_empty())
        {
            request.sources.site.gaps.note(REJECTED);
        }
        let mut shown = scope.block.usage.iter().flat_map(|it| &it.limits);
        if shown.any(|it| !it.keys_with_rejections.is_empty()) {
            request.sources.site.gaps.note(READS_USAGE);
        }
        note_confirmations(request, scope, &mut confirmations);
    }
    if !admission.is_refused() {
        respond(request, admission, started, confirmations).await;
    }
    let summary = admission.summary()?;
    let zones = &request.sources.site.linked.zones;
    Some((summary.status, summary.zone.map(|zone| &*zones[zone.index])))
}

/// Waits as the admission asks, until the request passes or is refused.
async fn act<'r>(request: &'r Request<'r>, admission: &Admission<'r>, mut action: Action<'r>) {
    let worker = request.worker;
    let number = request.record.number;
    loop {
        match action {
            Action::Pass | Action::Refuse | Action::OutOfMemory => return,
            Action::Sleep(time) => {
                worker
                    .wait_until(worker.now() + time, Timer::Delay, number)
                    .await
            }
            Action::WaitForTurn(zone, place, time) => {
                let waiters = &worker.memory[zone.index].waiters;
                waiters.borrow_mut().insert(place, number);
                worker
                    .wait_until(worker.now() + time, Timer::Turn, number)
                    .await;
                waiters.borrow_mut().remove(&place);
            }
            // A line is whole. No store answers, so this one worker counts for all nodes.
            Action::ReadBody(_)
            | Action::AskStore
            | Action::AskAboutWarnings
            | Action::LookUpKeys(_)
            | Action::WaitForKeys
            | Action::LookUpRecord => {}
        }
        action = admission.resume(request, Event::Woken);
    }
}

/// The application takes as long as it did when the line was logged.
async fn respond<'r>(
    request: &'r Request<'r>,
    admission: &Admission<'r>,
    started: u64,
    confirmations: Vec<Confirmation>,
) {
    let Request {
        sources,
        record,
        worker,
        ..
    } = *request;
    let was = |status: &[u8]| {
        sources
            .verdicts
            .iter()
            .any(|&it| record.written(it) == status)
    };
    let was_refused = was(b"REJECTED") || sources.verdicts.is_empty() && request.status() == 429;
    if was_refused && admission.claims().is_some_and(|claims| !claims.is_empty()) {
        sources.site.gaps.note(WAS_REFUSED);
    }
    if !request.watch.get().end && confirmations.is_empty() {
        return;
    }
    let waited = milliseconds(request.logged(Known::Wait)).unwrap_or(0);
    let duration = (record.end - record.start).saturating_sub(waited);
    // Then the duration holds a delay of unknown length.
    let from = if waited == 0 && was(b"DELAYED") {
        started
    } else {
        worker.now()
    };
    worker
        .wait_until(from + duration, Timer::End, record.number)
        .await;

    for (credential, is_accepted) in confirmations {
        let mut confirmed = worker.confirmed.borrow_mut();
        if is_accepted {
            confirmed.insert(credential, record.end + DAY);
        } else {
            confirmed.remove(&credential);
        }
    }
    admission.on_status(request, request.status(), true);
    admission.on_end(request);
}

fn note_confirmations<'r>(request: &'r Request<'r>, scope: &Scope, all: &mut Vec<Confirmation>) {
    let sources = request.sources;
    for (name, condition) in scope
        .confirms
        .iter()
        .filter(|_| request.method() != b"OPTIONS")
    {
        let is_accepted = (200..300).contains(&request.status())
            && condition.is_none_or(|it| is_true(request.variable(it)));
        let caller = Caller {
            request,
            hasher: &sources.hasher,
        };
        if (is_accepted || request.status() == 401)
            && let Some(key) = sources.site.keys.named(name)
            && let Ok(Ids::One(id)) = sent_ids(caller, key)
        {
            all.push(((key.index, id), is_accepted));
        }
    }
}
