//! `warn=` with a store: asking it which request of the fleet gives a warning.

use super::stored::link_of;
use super::{Awaited, Zone, park, unpark};
use crate::nginx::{self, Request};
use limit_id_limiter::{clock::SECOND, warning::WarningAnswer};
use limit_id_policy::admission::Admission;
use limit_id_store::{StoredClaim, StoredLimits};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The request's [questions](Admission::warning_questions), on their way.
pub struct WarningCall {
    answers: Rc<Answers>,
    /// In milliseconds. Only met if the store's thread does not even time its calls out.
    pub patience: u64,
}

#[derive(Default)]
struct Answers {
    /// By question.
    all: RefCell<Vec<Option<Answered>>>,
    awaited: Cell<usize>,
    wake: Cell<Option<Box<dyn FnOnce()>>>,
}

type Answered = (WarningAnswer, StoredClaim, Rc<StoredLimits>);

/// A warning that no request has taken would be lost to the whole fleet.
impl Drop for Answers {
    fn drop(&mut self) {
        for (answer, claim, limits) in self.all.take().into_iter().flatten() {
            limits.pass_warning_on(&claim, answer);
        }
    }
}

impl WarningCall {
    pub fn send<'r>(request: Request<'r>, admission: &Admission<'r>) -> Self {
        let (questions, claims) = (admission.warning_questions(), admission.claims());
        let answers = Rc::<Answers>::default();
        answers.all.borrow_mut().resize(questions.len(), None);
        let mut timeout = 0;
        for (index, question) in questions.iter().enumerate() {
            let Some(claim) = claims.as_ref().and_then(|it| it.get(question.claim)) else {
                continue;
            };
            let zone = Zone::of(request, &claim.tag.limit.zone);
            let Some(((limits, number), stored)) =
                link_of(request, claim).zip(zone.stored.as_ref())
            else {
                continue;
            };
            stored.carry(request.cycle(), &limits, claim.id);
            let sent = StoredClaim::new(number, claim, nginx::clock());
            let (all, kept, link) = (Rc::clone(&answers), sent.clone(), Rc::clone(&limits));
            let on_reply = move |reply: Result<_, _>| {
                all.note(index, reply.ok().map(|answer| (answer, kept, link)));
            };
            let shares = if question.is_late {
                &zone.config.warn[..]
            } else {
                &[]
            };
            answers.awaited.update(|count| count + 1);
            if limits
                .ask_about_warning(&sent, question.reached, shares, on_reply)
                .is_err()
            {
                answers.note(index, None);
            }
            timeout = timeout.max(stored.store.timeout);
        }
        Self {
            answers,
            patience: timeout + SECOND,
        }
    }

    pub fn is_done(&self) -> bool {
        self.answers.awaited.get() == 0
    }

    pub fn when_done(&self, wake: impl FnOnce() + 'static) {
        self.answers.wake.set(Some(Box::new(wake)));
    }

    /// Gives the admission the answers that have come.
    pub fn finish<'r>(self, request: Request<'r>, admission: &Admission<'r>) {
        let take = |it: &mut Option<Answered>| Some(it.take()?.0);
        let answers = Vec::from_iter(self.answers.all.borrow_mut().iter_mut().map(take));
        admission.hear_warnings(request, &answers);
    }
}

/// A late answer must not end another wait of the request.
impl Drop for WarningCall {
    fn drop(&mut self) {
        self.answers.wake.take();
    }
}

impl Answers {
    fn note(&self, index: usize, answer: Option<Answered>) {
        self.all.borrow_mut()[index] = answer;
        self.awaited.update(|count| count - 1);
        if self.awaited.get() == 0
            && let Some(wake) = self.wake.take()
        {
            wake();
        }
    }
}

/// For costs that came with the response. The client does not wait, but the access log does.
pub fn ask_before_log<'r>(request: Request<'r>, admission: &Admission<'r>) {
    let call = WarningCall::send(request, admission);
    if call.is_done() {
        return call.finish(request, admission);
    }
    let finish = |request: Request<'_>| {
        if let (Some(Awaited::Warnings(call)), Some(admission)) =
            (unpark(request), request.admission())
        {
            call.finish(request, admission);
        }
    };
    // If either fails, the key's next request gives the warning.
    if let Ok(prolonged) = request.prolong(call.patience, finish) {
        call.when_done(move || prolonged.end());
        _ = park(request, Awaited::Warnings(call));
    }
}
