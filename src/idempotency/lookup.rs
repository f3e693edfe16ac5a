//! From a request to its record: a replay, a refusal, or a lock on the key.

use super::lock::Lock;
use super::owner::Owner;
use super::recording::Recording;
use super::zone::KeyOutcome;
use super::{Ctx, HEADER, Idempotency};
use crate::limits;
use crate::nginx::{self, Interest, Level, Request, Responder, Stop, Until};
use crate::store::{OnError, Store};
use limit_id_identity::record::{Fingerprint, RecordKey, parse_key};
use limit_id_limiter::{
    clock::SECOND,
    records::{FullBy, Lookup},
};
use limit_id_policy::admission::Arrival;
use limit_id_policy::identify::{Caller, Failure};
use limit_id_store::CallError;
use std::cell::Cell;
use std::rc::Rc;

/// So much of a body is hashed before other requests have their turn: about a millisecond's worth.
const HASH_STEP: usize = 256 << 10;

/// Where a request goes from here.
pub enum Route {
    ToUpstream,
    /// To a later location, for its access rules, and so past the limits of this one.
    ToReplay,
}

type Reply = Rc<Cell<Option<Result<Lookup, CallError>>>>;

#[derive(Default)]
pub enum Progress {
    Arrived,
    Hashing(Box<Hashing>),
    Asking(Lock, Rc<Store>, Reply),
    /// With the sealed response, and the redirects that were left where the caller was last
    /// admitted.
    Replaying(RecordKey, Vec<u8>, u32),
    Running(Lock),
    Recording(Lock, Recording),
    #[default]
    Over,
}

pub struct Hashing {
    key: RecordKey,
    is_unconfirmed: bool,
    fingerprint: Fingerprint,
    offset: u64,
}

/// Whether the request's key is still to be looked up.
pub(super) fn is_ahead(request: Request<'_>) -> bool {
    Ctx::of(request).is_none() && super::applies(request) && may_begin(request)
}

/// Whether this location may take a key for a request that has none yet.
fn may_begin(request: Request<'_>) -> bool {
    let is_written_here = request.loc_conf::<Idempotency>().is_written_here;
    match (request.source(), request.arrival()) {
        (Responder::Replay, _) | (_, Arrival::AfterResponse) => false,
        (Responder::Application, Arrival::Direct) => true,
        (Responder::Application, _) if is_written_here => true,
        (_, Arrival::ErrorPage) => false,
        // It is handed the request to run, unless it is the page that asks for a login.
        (_, Arrival::Direct | Arrival::HandedOn) => {
            request.has_content_handler() && !request.is_page_after_denial()
        }
    }
}

/// After the rate limits and before all others. It is called again after every wait and internal
/// redirect.
pub fn look_up(request: Request<'_>) -> Result<Route, Stop> {
    let slot = request.ctx_or_new::<Idempotency>()?;
    let location = request.loc_conf::<Idempotency>();
    let error_page = request.is_error_page().then(|| request.redirects_left());
    let ctx = match (slot.get(), &location.zone) {
        (Some(ctx), _) => ctx,
        (None, Some(zone)) if may_begin(request) => request.pool().keep(Ctx {
            zone: Rc::clone(zone),
            outcome: Cell::new(None),
            progress: Cell::new(Progress::Arrived),
            error_page,
        })?,
        (None, _) => return Ok(Route::ToUpstream),
    };
    slot.set(Some(ctx));
    let search = Search { request, ctx };
    let mut progress = ctx.progress.take();
    // What this location answers is then recorded or replayed, and is no longer the refusal.
    if request.source() == Responder::Refusal
        && matches!(progress, Progress::Arrived | Progress::Running(_))
        && may_begin(request)
    {
        request.set_source(Responder::AfterRefusal)?;
    }
    loop {
        progress = match progress {
            Progress::Arrived | Progress::Hashing(_) if error_page != ctx.error_page => {
                Progress::Over
            }
            Progress::Arrived => search.identify()?,
            Progress::Hashing(hashing) => search.hash(hashing)?,
            Progress::Asking(lock, store, reply) => search.hear(lock, store, reply)?,
            Progress::Replaying(key, sealed, redirects_left) => {
                return search.replay(key, sealed, redirects_left);
            }
            Progress::Running(lock) => return Ok(search.proceed(lock)),
            Progress::Recording(..) | Progress::Over => {
                ctx.progress.set(progress);
                return Ok(Route::ToUpstream);
            }
        };
    }
}

#[derive(Clone, Copy)]
struct Search<'r> {
    request: Request<'r>,
    ctx: &'r Ctx,
}

impl Search<'_> {
    fn identify(self) -> Result<Progress, Stop> {
        let Self {
            request,
            ctx: Ctx { zone, .. },
        } = self;
        let invalid = |detail: &str| self.refuse(KeyOutcome::Invalid, 400, detail, None);
        let key =
            parse_key(request.headers_named(HEADER)).map_err(|why| invalid(&why.to_string()))?;
        let key = key.ok_or_else(|| {
            invalid("The request needs an Idempotency-Key header. Send a unique value, such as a UUID, and the same one with each retry.")
        })?;
        let owner = match Owner::of(Caller { request, hasher: &zone.hasher }, &zone.owner) {
            Ok(owner) => owner.ok_or_else(|| {
                invalid("An Idempotency-Key needs a credential that says whose it is. Send one, or leave the key out.")
            })?,
            Err(Failure::NeedsBody(reader)) => {
                return Err(self.pause(Progress::Arrived, limits::read_body(request, Some(reader.max_body))));
            }
            Err(failure) => {
                let (status, detail) = failure.describe();
                return Err(self.refuse(KeyOutcome::Invalid, status, &detail, None));
            }
        };
        let key = zone.keyring.record_key(owner.class, &owner.values, &key);
        let method = if request.is_post() { "POST" } else { "PATCH" };
        // An error page may stand for an access check that failed, so it must not lead to the
        // record of a request that has passed that.
        let way = self.ctx.error_page.map_or("", |_| " by error_page");
        let method = [method, way].concat();
        let fingerprint =
            key.fingerprint(method.as_bytes(), request.host(), request.original_uri());
        Ok(Progress::Hashing(Box::new(Hashing {
            key,
            is_unconfirmed: owner.is_unconfirmed,
            fingerprint,
            offset: 0,
        })))
    }

    fn hash(self, mut hashing: Box<Hashing>) -> Result<Progress, Stop> {
        let request = self.request;
        if request.awaits_body() {
            return Err(self.pause(Progress::Hashing(hashing), Stop::Park(Until::BodyIsRead)));
        }
        let part = request.body_part(hashing.offset, HASH_STEP).ok();
        let part = part.filter(|_| request.is_body_read() || !request.has_body());
        let part = part.ok_or_else(|| self.fail("the request's body cannot be read"))?;
        hashing.fingerprint.add(&part);
        hashing.offset += part.len() as u64;
        if part.len() == HASH_STEP {
            return Err(self.pause(Progress::Hashing(hashing), Stop::wait(0)));
        }
        let lock = Lock::new(
            Rc::clone(&self.ctx.zone),
            hashing.key,
            hashing.is_unconfirmed,
            hashing.fingerprint.finish(),
        );
        // Before the key is locked, so that the end of the request is sure to deal with it.
        request.open_exchange()?;
        request.observe::<Idempotency>(Interest::Head)?;
        request.observe::<Idempotency>(Interest::End)?;
        let Some(store) = lock.store.clone() else {
            return self.begin_locally(lock);
        };
        // This node may have a record that the store is still to be told of.
        match lock
            .with_records(|records| {
                records.look_up(&lock.attempt, nginx::clock().wall, nginx::process())
            })
            .flatten()
        {
            Some(found) => self.act_on(found, lock),
            None => self.ask(lock, store),
        }
    }

    fn begin_locally(self, lock: Lock) -> Result<Progress, Stop> {
        let (now, process) = (nginx::clock().wall, nginx::process());
        let lookup = lock
            .with_records(|records| records.begin(&lock.attempt, &lock.zone.policy, now, process));
        self.act_on(lookup.ok_or_else(|| self.fail("it has no memory"))?, lock)
    }

    fn ask(self, lock: Lock, store: Rc<Store>) -> Result<Progress, Stop> {
        let reply = Reply::default();
        let waker = self.request.waker()?;
        let zone = Rc::clone(&lock.zone);
        let slot = Rc::clone(&reply);
        let sent = store.run(lock.zone.stored().begin(&lock.attempt), move |reply| {
            let lookup = reply.and_then(|reply| zone.stored().lookup(reply));
            slot.set(Some(
                lookup
                    .inspect(|&(_, usage)| zone.note_stored(usage))
                    .map(|(lookup, _)| lookup),
            ));
            waker.wake();
        });
        if sent.is_ok() {
            Ok(Progress::Asking(lock, store, reply))
        } else {
            self.do_without(lock, &store)
        }
    }

    fn hear(self, lock: Lock, store: Rc<Store>, reply: Reply) -> Result<Progress, Stop> {
        match reply.take() {
            None => {
                let wait = Stop::wait(store.timeout + SECOND);
                Err(self.pause(Progress::Asking(lock, store, reply), wait))
            }
            Some(Ok(lookup)) => self.act_on(lookup, lock),
            Some(Err(failure)) => {
                if failure.may_have_run() {
                    // The store may yet give the key to this request.
                    lock.clone().free(|| None);
                }
                self.do_without(lock, &store)
            }
        }
    }

    fn do_without(self, lock: Lock, store: &Store) -> Result<Progress, Stop> {
        match store.on_error {
            Some(OnError::Local) => self.begin_locally(Lock {
                store: None,
                ..lock
            }),
            Some(OnError::Allow) => {
                self.ctx.conclude(KeyOutcome::Bypassed);
                Ok(Progress::Over)
            }
            Some(OnError::Deny) | None => {
                let detail = "The Idempotency-Key cannot be checked right now, so the request was not run. Retry it with the same key.";
                Err(self.refuse(KeyOutcome::Unavailable, 503, detail, Some(1)))
            }
        }
    }

    fn act_on(self, lookup: Lookup, lock: Lock) -> Result<Progress, Stop> {
        Err(match lookup {
            Lookup::Begun => {
                lock.keep();
                self.ctx.outcome.set(Some(KeyOutcome::Recorded));
                return Ok(Progress::Running(lock));
            }
            Lookup::Recorded(sealed) => {
                return Ok(Progress::Replaying(
                    lock.key,
                    sealed,
                    self.request.redirects_left(),
                ));
            }
            Lookup::Running => {
                let detail = "A request with this Idempotency-Key may still be running. Retry it with the same key.";
                self.refuse(KeyOutcome::Conflict, 409, detail, Some(1))
            }
            Lookup::Mismatch => {
                let detail = "This Idempotency-Key was used with another method, URI or body. Send a new key with a new request.";
                self.refuse(KeyOutcome::Mismatch, 422, detail, None)
            }
            Lookup::Full { limit, wait } => {
                let (status, why) = match limit {
                    FullBy::Owner => (429, "You hold as many Idempotency-Keys as one caller may."),
                    FullBy::Unconfirmed => (
                        429,
                        "Callers whose credential was not yet accepted hold too many Idempotency-Keys.",
                    ),
                    FullBy::Zone => {
                        self.ctx.zone.count_no_room();
                        self.ctx.note(
                            self.request,
                            Level::Error,
                            "it is full and refuses a new key; give it more memory",
                        );
                        (503, "The server has no room for another Idempotency-Key.")
                    }
                };
                let detail = format!(
                    "{why} The request was not run. Retry it once an older key has expired."
                );
                self.refuse(
                    KeyOutcome::Full,
                    status,
                    &detail,
                    Some(wait.div_ceil(SECOND).max(1)),
                )
            }
        })
    }

    fn replay(self, key: RecordKey, sealed: Vec<u8>, redirects_left: u32) -> Result<Route, Stop> {
        let Self { request, ctx } = self;
        if !request.is_post_or_patch() || request.source() == Responder::Refusal {
            return Ok(Route::ToUpstream);
        }
        // The error came from a location in between, perhaps from its access rules.
        if request.is_error_page() && redirects_left > request.redirects_left() + 1 {
            let detail = "A request with this Idempotency-Key has already run, and you are not admitted to its response.";
            return Err(self.refuse(KeyOutcome::Invalid, 403, detail, None));
        }
        if !request.has_content_handler() {
            ctx.progress
                .set(Progress::Replaying(key, sealed, request.redirects_left()));
            return Ok(Route::ToReplay);
        }
        let response = key
            .open(request.pool().keep(sealed)?)
            .ok_or_else(|| self.fail("a record is damaged"))?;
        request.add_header(b"Idempotent-Replayed", b"true")?;
        if response.body.is_none() {
            request.add_header(b"Idempotent-Body-Omitted", b"true")?;
        }
        request.set_source(Responder::Replay)?;
        ctx.conclude(KeyOutcome::Replayed);
        Err(request.send_recorded(&response)?)
    }

    fn proceed(self, lock: Lock) -> Route {
        match self.request.exchange() {
            Some(exchange)
                if exchange.has_started()
                    || !self.request.loc_conf::<Idempotency>().is_turned_off =>
            {
                exchange.record();
                exchange.enter_location(self.request);
                self.ctx.progress.set(Progress::Running(lock));
            }
            _ => {
                lock.free(|| None);
                self.ctx.outcome.set(None);
            }
        }
        Route::ToUpstream
    }

    fn pause(self, progress: Progress, step: Stop) -> Stop {
        self.ctx.progress.set(progress);
        step
    }

    fn refuse(
        self,
        outcome: KeyOutcome,
        status: u16,
        detail: &str,
        retry_after: Option<u64>,
    ) -> Stop {
        self.ctx.conclude(outcome);
        self.ctx.note(
            self.request,
            Level::Info,
            &format!("answering {status}: {detail}"),
        );
        limits::problem(self.request, status, detail, retry_after)
    }

    fn fail(self, why: &str) -> Stop {
        self.ctx.note(self.request, Level::Error, why);
        let detail = "The server could not check the Idempotency-Key, so the request was not run. Its error log says why.";
        self.refuse(KeyOutcome::Unavailable, 500, detail, None)
    }
}
