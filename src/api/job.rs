//! An answer that takes several turns of the event loop, or a store's replies.

use super::{Answer, Api, Reply, Unanswered};
use crate::nginx::{self, Level, Request, Stop};
use crate::task::Task;
use limit_id_identity::Escaped;
use limit_id_limiter::clock::MINUTE;
use std::cell::Cell;
use std::rc::Rc;

pub struct Job(Rc<Task>, Rc<JobResult>);

pub type Awaited<'r> = Cell<Option<&'r Job>>;

#[derive(Default)]
struct JobResult(Cell<Option<Answer>>);

/// A write goes on when its client leaves, and is logged all the same.
impl Drop for JobResult {
    fn drop(&mut self) {
        if let Some(Ok(Reply {
            log: Some((deed, label)),
            ..
        })) = self.0.take()
        {
            nginx::log(
                Level::Notice,
                format_args!("limit_id: {deed}, key: \"{}\"", Escaped(label.as_bytes())),
            );
        }
    }
}

pub(super) fn start(request: Request<'_>, work: impl Future<Output = Answer> + 'static) -> Answer {
    let outcome = Rc::<JobResult>::default();
    let waker = request.waker()?;
    let place = Rc::clone(&outcome);
    let task = Task::new(async move { place.0.set(Some(work.await)) }, move || {
        waker.wake()
    });
    let job = &*request.pool().keep(Job(task, outcome))?;
    request.ctx_or_new::<Api>()?.set(Some(job));
    job.run(request)
}

/// `None` for a request that has no job.
pub(super) fn go_on(request: Request<'_>) -> Option<Answer> {
    Some(request.ctx::<Api>()?.get()?.run(request))
}

impl Job {
    fn run(&self, request: Request<'_>) -> Answer {
        let awaits_store = self.0.run();
        let Some(outcome) = self.1.0.take() else {
            return Err(Unanswered::Stop(Stop::wait(if awaits_store {
                MINUTE
            } else {
                0
            })));
        };
        if let Some(awaited) = request.ctx::<Api>() {
            awaited.set(None);
        }
        if let Ok(Reply {
            log: Some((deed, label)),
            ..
        }) = &outcome
        {
            request.log(
                Level::Notice,
                format_args!("limit_id: {deed}"),
                Some(label.as_bytes()),
            );
        }
        outcome
    }
}
