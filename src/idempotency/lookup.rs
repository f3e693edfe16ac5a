//! From a request to its record: a replay, a refusal, or a claim on the key.

use super::claim::Claim;
use super::owner::Owner;
use super::recording::Head;
use super::zone::Outcome;
use super::{HEADER, Use, Visit};
use crate::answer;
use crate::context::Context;
use crate::identify::{Caller, Failure};
use crate::nginx::{self, Level, Request, Step};
use crate::store::{OnError, Store};
use limit_id_engine::clock::SECOND;
use limit_id_engine::records::{Fingerprint, Limit, Lookup, RecordKey, parse_key};
use limit_id_store::Failure as StoreFailure;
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

type Reply = Rc<Cell<Option<Result<Lookup, StoreFailure>>>>;

#[derive(Default)]
pub enum Progress {
    Arrived,
    Hashing(Box<Hashing>),
    Asking(Claim, &'static Store, Reply),
    /// With the sealed response, and the redirects that were left where the caller was last admitted.
    Replaying(RecordKey, Vec<u8>, u32),
    Running(Claim),
    Recording(Claim, Head),
    #[default]
    Over,
}

pub struct Hashing {
    key: RecordKey,
    is_unconfirmed: bool,
    fingerprint: Fingerprint,
    offset: u64,
}

/// After the rate limits and before all others. It is called again after every wait and internal redirect.
pub fn look_up(request: Request<'_>, used: &Use) -> Result<Route, Step> {
    let context = request.context_or_new()?;
    let visit = match (context.idempotency.visit.get(), used.zone()) {
        (Some(visit), _) => visit,
        // An error page may stand for an access check that failed.
        (None, Some(zone)) if !request.is_error_page() && context.answer.get().is_none() => {
            let progress = Cell::new(Progress::Arrived);
            request.pool().keep(Visit { zone, outcome: Cell::new(None), progress, exchange: Default::default() })?
        }
        (None, _) => return Ok(Route::ToUpstream),
    };
    context.idempotency.visit.set(Some(visit));
    let visitor = Visitor { request, context, visit };
    let mut progress = visit.progress.take();
    loop {
        progress = match progress {
            Progress::Arrived | Progress::Hashing(_) if request.is_error_page() => Progress::Over,
            Progress::Arrived => visitor.identify()?,
            Progress::Hashing(hashing) => visitor.hash(hashing)?,
            Progress::Asking(claim, store, reply) => visitor.hear(claim, store, reply)?,
            Progress::Replaying(key, sealed, redirects_left) => return visitor.replay(key, sealed, redirects_left),
            Progress::Running(claim) => return Ok(visitor.proceed(claim, used)),
            Progress::Recording(..) | Progress::Over => {
                visit.progress.set(progress);
                return Ok(Route::ToUpstream);
            }
        };
    }
}

#[derive(Clone, Copy)]
struct Visitor<'r> {
    request: Request<'r>,
    context: &'r Context<'r>,
    visit: &'r Visit,
}

impl Visitor<'_> {
    fn identify(self) -> Result<Progress, Step> {
        let Self { request, context, visit: Visit { zone, .. } } = self;
        let invalid = |detail: &str| self.refuse(Outcome::Invalid, 400, detail, None);
        let key = parse_key(request.headers_named(HEADER)).map_err(|why| invalid(&why.to_string()))?;
        let key = key.ok_or_else(|| {
            invalid("The request needs an Idempotency-Key header. Send a unique value, such as a UUID, and the same one with each retry.")
        })?;
        let owner = match Owner::of(Caller { request, hasher: zone.hasher }, &zone.owner) {
            Ok(owner) => owner.ok_or_else(|| {
                invalid("An Idempotency-Key needs a credential that says whose it is. Send one, or leave the key out.")
            })?,
            Err(Failure::NeedsBody(key)) => {
                context.keys.arriving.set(Some((key, 0)));
                return Err(self.pause(Progress::Arrived, Step::ReadBody));
            }
            Err(failure) => {
                let (status, detail) = answer::describe(failure);
                return Err(self.refuse(Outcome::Invalid, status, &detail, None));
            }
        };
        let key = zone.keyring.record_key(owner.class, &owner.values, &key);
        let method = if request.is_post() { "POST" } else { "PATCH" };
        let fingerprint = key.fingerprint(method.as_bytes(), request.host(), request.original_uri());
        Ok(Progress::Hashing(Box::new(Hashing { key, is_unconfirmed: owner.is_unconfirmed, fingerprint, offset: 0 })))
    }

    fn hash(self, mut hashing: Box<Hashing>) -> Result<Progress, Step> {
        let request = self.request;
        if request.awaits_body() {
            return Err(self.pause(Progress::Hashing(hashing), Step::ReadBody));
        }
        let part = request.body_part(hashing.offset, HASH_STEP).ok();
        let part = part.filter(|_| request.is_body_read() || !request.has_body());
        let part = part.ok_or_else(|| self.fail("the request's body cannot be read"))?;
        hashing.fingerprint.add(&part);
        hashing.offset += part.len() as u64;
        if part.len() == HASH_STEP {
            return Err(self.pause(Progress::Hashing(hashing), Step::Wait(0)));
        }
        let Hashing { key, is_unconfirmed, fingerprint, .. } = *hashing;
        let claim = Claim::new(self.visit.zone, key, is_unconfirmed, fingerprint.finish());
        // Before anything is claimed, so that the end of the request is sure to settle it.
        let exchange = request.open_exchange()?;
        self.visit.exchange.get_or_init(|| exchange);
        match claim.store {
            Some(store) => self.ask(claim, store),
            None => self.begin_locally(claim),
        }
    }

    fn begin_locally(self, claim: Claim) -> Result<Progress, Step> {
        let records = claim.local_records().ok_or_else(|| self.fail("it has no memory"))?;
        self.act_on(records.begin(&claim.attempt, &claim.zone.policy, nginx::clock().wall, nginx::process()), claim)
    }

    fn ask(self, claim: Claim, store: &'static Store) -> Result<Progress, Step> {
        let (reply, waker, zone) = (Reply::default(), self.request.waker()?, claim.zone);
        let slot = Rc::clone(&reply);
        let sent = store.run(zone.stored().begin(&claim.attempt), move |reply| {
            let lookup = reply.and_then(|reply| zone.stored().lookup(reply));
            slot.set(Some(lookup.inspect(|&(_, usage)| zone.note_stored(usage)).map(|(lookup, _)| lookup)));
            waker.wake();
        });
        if sent.is_ok() { Ok(Progress::Asking(claim, store, reply)) } else { self.do_without(claim, store) }
    }

    fn hear(self, claim: Claim, store: &'static Store, reply: Reply) -> Result<Progress, Step> {
        match reply.take() {
            None => Err(self.pause(Progress::Asking(claim, store, reply), Step::Wait(store.timeout + SECOND))),
            Some(Ok(lookup)) => self.act_on(lookup, claim),
            Some(Err(failure)) => {
                if failure.may_have_run() {
                    // The store may yet give the key to this request.
                    claim.free(|| None);
                }
                self.do_without(claim, store)
            }
        }
    }

    fn do_without(self, claim: Claim, store: &Store) -> Result<Progress, Step> {
        match store.on_error {
            Some(OnError::Local) => self.begin_locally(Claim { store: None, ..claim }),
            Some(OnError::Allow) => {
                self.visit.conclude(Outcome::Bypassed);
                Ok(Progress::Over)
            }
            Some(OnError::Deny) | None => {
                let detail = "The Idempotency-Key cannot be checked right now, so the request was not run. Retry it with the same key.";
                Err(self.refuse(Outcome::Unavailable, 503, detail, Some(1)))
            }
        }
    }

    fn act_on(self, lookup: Lookup, claim: Claim) -> Result<Progress, Step> {
        Err(match lookup {
            Lookup::Begun => {
                claim.keep();
                self.visit.outcome.set(Some(Outcome::Recorded));
                self.context.watches_response.set(true);
                return Ok(Progress::Running(claim));
            }
            Lookup::Recorded(sealed) => {
                return Ok(Progress::Replaying(claim.key, sealed, self.request.redirects_left()));
            }
            Lookup::Running => {
                let detail = "A request with this Idempotency-Key may still be running. Retry it with the same key.";
                self.refuse(Outcome::Conflict, 409, detail, Some(1))
            }
            Lookup::Mismatch => {
                let detail = "This Idempotency-Key was used with another method, URI or body. Send a new key with a new request.";
                self.refuse(Outcome::Mismatch, 422, detail, None)
            }
            Lookup::Full { limit, wait } => {
                let (status, why) = match limit {
                    Limit::Owner => (429, "You hold as many Idempotency-Keys as one caller may."),
                    Limit::Unconfirmed => {
                        (429, "Callers whose credential was not yet accepted hold too many Idempotency-Keys.")
                    }
                    Limit::Zone => {
                        self.note(Level::Error, "it is full and refuses a new key; give it more memory");
                        (503, "The server has no room for another Idempotency-Key.")
                    }
                };
                let detail = format!("{why} The request was not run. Retry it once an older key has expired.");
                self.refuse(Outcome::Full, status, &detail, Some(wait.div_ceil(SECOND).max(1)))
            }
        })
    }

    fn replay(self, key: RecordKey, sealed: Vec<u8>, redirects_left: u32) -> Result<Route, Step> {
        let Self { request, context, visit } = self;
        if !request.is_post_or_patch() || context.answer.get().is_some() {
            return Ok(Route::ToUpstream);
        }
        // The error came from a location in between, perhaps from its access rules.
        if request.is_error_page() && redirects_left > request.redirects_left() + 1 {
            let detail =
                "A request with this Idempotency-Key has already run, and you are not admitted to its response.";
            return Err(self.refuse(Outcome::Invalid, 403, detail, None));
        }
        if !request.has_content_handler() {
            visit.progress.set(Progress::Replaying(key, sealed, request.redirects_left()));
            return Ok(Route::ToReplay);
        }
        let response = key.open(request.pool().keep(sealed)?).ok_or_else(|| self.fail("a record is damaged"))?;
        request.add_header(b"Idempotent-Replayed", b"true")?;
        if response.body.is_none() {
            request.add_header(b"Idempotent-Body-Omitted", b"true")?;
        }
        context.is_replay.set(true);
        visit.conclude(Outcome::Replayed);
        Err(request.send_recorded(&response)?)
    }

    fn proceed(self, claim: Claim, used: &Use) -> Route {
        match self.visit.exchange.get() {
            Some(exchange) if exchange.has_started() || !used.is_turned_off => {
                exchange.enter_location(self.request);
                self.visit.progress.set(Progress::Running(claim));
            }
            _ => {
                claim.free(|| None);
                self.visit.outcome.set(None);
            }
        }
        Route::ToUpstream
    }

    fn pause(self, progress: Progress, step: Step) -> Step {
        self.visit.progress.set(progress);
        step
    }

    fn refuse(self, outcome: Outcome, status: u16, detail: &str, retry_after: Option<u64>) -> Step {
        self.visit.conclude(outcome);
        self.note(Level::Info, &format!("answering {status}: {detail}"));
        answer::problem(self.request, self.context, status, detail, retry_after)
    }

    fn fail(self, why: &str) -> Step {
        self.note(Level::Error, why);
        let detail =
            "The server could not check the Idempotency-Key, so the request was not run. Its error log says why.";
        self.refuse(Outcome::Unavailable, 500, detail, None)
    }

    fn note(self, level: Level, message: &str) {
        self.visit.note(self.request, level, message);
    }
}
