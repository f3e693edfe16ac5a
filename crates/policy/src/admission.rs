//! A request's way through its limits, from the first check to the last refund.
//!
//! The admission does no I/O. A [`Driver`] (nginx, the `limit-id` command or a test) tells it what
//! has happened, and it answers with the [`Action`] to take next. Read this file from the top:
//!
//! 1. [`steps`] lists what happens in each of nginx's phases. Most steps check a [`Stage`]: some
//!    limits that are decided together, all or nothing.
//! 2. [`Admission::enter`] runs those steps until one must wait, and notes why in a [`State`].
//!    [`Admission::resume`] goes on from there.
//! 3. A stage is checked by `identify`, `decide`, `queue_or_conclude` and `conclude`. It may stop on
//!    the way to ask a store (`hear_store`) or to wait for a slot (`wait_for_turn`).
//! 4. The `on_…` functions follow the response, and give each charge its final cost.
//!
//! A request that meets only plain local rates and quotas leaves by [`early_exit`], with the same
//! result as if it had gone the full way. [`error_page`] says which limits a request meets in the
//! location of an error page.
//!
//! A *claim* is one value of a key, held against one limit at some cost. It is *stored* if its zone
//! has `store=`, so that Redis decides it, and otherwise *local*. To *amend* a charged claim is to
//! change its cost, and to *give it back* is to amend that to 0. Neither waits for the store. A
//! *block* is `http`, a server or a location, and *stock* is `limit_req` and `limit_conn`.
//!
//! Take a call to a model with a budget in Redis and a slot to queue for. The budget needs the
//! body, so it is in the late stage: `identify` has the body read, and `decide` has the store
//! asked. That charges nothing, but gives the call a *hold* on the most that it may cost; see
//! [`holds`] for one that does not fit. Only then, in the queued stage, does the request wait for
//! its slot. If it times out there, or its client leaves, its hold and its charges are given back,
//! except by rates of requests. If it is served, `on_usage` charges what the call used and lets
//! the hold go, and `on_end` frees the slot for the next waiter.

mod charge;
mod claims;
mod driver;
mod early_exit;
mod error_page;
mod holds;
mod queue;
mod rejections;
mod replaced;
mod stage;
mod standing;
mod store;
mod warnings;

pub use driver::{Driver, Notice, OnError};
pub(crate) use early_exit::{Plain, PlainIfAccepted};
pub use error_page::{Arrival, EarlierRefusal};
pub use rejections::{Presented, RejectionTables, presented};
pub use replaced::Replaced;
pub use stage::{Stage, Watch};
pub use warnings::WarningQuestion;

use crate::OutOfMemory;
use crate::claim::{self, Claim};
use crate::config::{Block, Key, Limit, Surroundings, Zone};
use crate::identify::{self, Failure, Identifier, Lookup, ModelCall, Payer};
use crate::settle::{cost_so_far, final_cost};
use claims::Claims;
use error_page::History;
use limit_id_limiter::claim::{Outcome, StoreAnswer, Wait};
use limit_id_limiter::clock::SECOND;
use limit_id_limiter::decide::{self, Verdict};
use limit_id_limiter::keyval::NEVER;
use limit_id_limiter::queue::{Ending, EntryId};
use limit_id_limiter::rule::{Kind, Unit};
use limit_id_limiter::stats::Status;
use queue::Waiting;
use rejections::Decision;
use std::cell::{Cell, Ref, RefCell};

/// The points in nginx's handling of a location at which limits run. An internal redirect takes a
/// request through them again, in another location.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Before `rewrite`, `if` and `return` run.
    Rewrite,
    /// `return` is about to answer. The later phases do not follow.
    Return,
    /// Before the access checks, such as `auth_request`.
    Preaccess,
    /// After them, just before the request is passed to the application.
    Precontent,
}

pub enum Step {
    /// Has the body read for these limits, because `return` would throw it away.
    ReadBody(Stage),
    /// Refuses a credential that is not accepted, while its address has had all its rejections. It
    /// charges nothing. It has the late limits too, because `auth_request` rejects before them.
    CheckCredentials(Stage),
    /// While forged tokens arrive, lets the limits that need no token refuse before one is
    /// verified. It charges nothing.
    Precheck(Stage),
    /// Refuses a key that is blocked in any of these zones. It charges nothing.
    RefuseBlocked(Stage),
    Check(Stage),
    /// Looks for the recorded response to an `Idempotency-Key`. A replay ends here.
    LookUpRecord,
    /// For `limit_id_usage`. It charges nothing, and refuses no key for what it has spent.
    ReadStanding(Stage),
}

/// The order of things in one phase of one location. `may_replay` is for a request with an
/// `Idempotency-Key`: a replay is held to rates and spends nothing else, so the other limits wait
/// until it is known that there is no record.
pub(crate) fn steps(
    block: &Block,
    around: &Surroundings,
    phase: Phase,
    may_replay: bool,
) -> Vec<Step> {
    use Step::*;
    let stage = |includes: &dyn Fn(&Limit) -> bool| Stage::new(block, phase, includes);
    let queued = |limit: &Limit| limit.queue.is_some();
    let for_replay = |limit: &Limit| limit.applies_to_replays();
    let for_return = |limit: &Limit| block.applies_to_return(limit);
    let has_rejections = |limit: &Limit| !limit.keys_with_rejections.is_empty();
    // A late limit has a queue, needs the body, or reads a variable that the access checks set.
    let early = |limit: &Limit| !limit.is_late;
    // One that reads a `map` shows only at run time whether it needs those, so it is both.
    let late = |limit: &Limit| limit.is_late || limit.may_be_late();
    // Stock takes a connection's slot only after the delay of its rates.
    let after_delay =
        |limit: &Limit| block.settings.has_stock_rules() && limit.is_concurrency() && !may_replay;

    let steps = match phase {
        Phase::Rewrite => vec![ReadBody(stage(&|it| {
            around.return_drops_body && for_return(it) && it.may_need_body()
        }))],
        Phase::Return => vec![
            CheckCredentials(stage(&|it| for_return(it) && has_rejections(it))),
            Check(stage(&|it| for_return(it) && !queued(it))),
            Check(stage(&|it| for_return(it) && queued(it))),
        ],
        Phase::Preaccess => {
            let now = |it: &Limit| early(it) && (!may_replay || for_replay(it));
            let first = stage(&|it| now(it) && !after_delay(it));
            vec![
                Precheck(first.without_tokens(block, around)),
                CheckCredentials(Stage::of_usage(block, phase)),
                CheckCredentials(stage(&has_rejections)),
                Check(first),
                Check(stage(&|it| now(it) && after_delay(it))),
            ]
        }
        Phase::Precontent if may_replay => vec![
            RefuseBlocked(stage(&|it| !block.is_dry_run(it))),
            Check(stage(&for_replay)),
            LookUpRecord,
            Check(stage(&|it| !queued(it))),
            Check(stage(&queued)),
            ReadStanding(Stage::of_usage(block, phase)),
        ],
        // The queue comes last, so that nobody waits only to be refused by another limit.
        Phase::Precontent => vec![
            Check(stage(&|it| late(it) && !queued(it))),
            Check(stage(&queued)),
            ReadStanding(Stage::of_usage(block, phase)),
        ],
    };
    let has_work = |step: &Step| match step {
        ReadBody(stage)
        | CheckCredentials(stage)
        | Precheck(stage)
        | RefuseBlocked(stage)
        | ReadStanding(stage)
        | Check(stage) => !stage.limits.is_empty(),
        LookUpRecord => true,
    };
    steps.into_iter().filter(has_work).collect()
}

/// What the driver must do next. After each kind of wait it calls [`Admission::resume`].
#[derive(Clone, Copy)]
pub enum Action<'r> {
    /// Let the request go on to nginx's next phase.
    Pass,
    /// Answer with [`Admission::refusal`].
    Refuse,
    /// Answer 500.
    OutOfMemory,
    /// Read the body, and refuse one that is over this size.
    ReadBody(Option<usize>),
    /// Wait for so many milliseconds.
    Sleep(u64),
    /// Have the store decide [`Admission::stored_claims`], within its `timeout=`. If the client
    /// leaves meanwhile, the driver takes back what the store has charged.
    AskStore,
    /// Put the [`Admission::warning_questions`] to the store, within its `timeout=`, and pass its
    /// answers to [`Admission::hear_warnings`].
    AskAboutWarnings,
    /// Fetch these keys into the node's copy, within the store's `timeout=`.
    LookUpKeys(&'r Lookup<'r>),
    /// Wait until this place in the zone's queue is called, or for so many milliseconds.
    WaitForTurn(&'r Zone, EntryId, u64),
    /// Wait for the fetch that the token's unknown key id has caused, for up to 2 seconds.
    WaitForKeys,
    /// Replay the recorded response if there is one, and else resume.
    LookUpRecord,
}

/// What has ended a wait.
#[derive(Clone, Copy)]
pub enum Event<'e> {
    /// The body came, the time is up, a turn came, or there is no record.
    Woken,
    /// An answer for each stored claim, in their order. A claim without one meets `on_error=`: by
    /// default this node decides it, and tells the store later.
    StoreAnswered(&'e [Option<StoreAnswer>]),
    /// For [`Action::LookUpKeys`]. Any other event means that the store has not answered.
    KeysFetched,
}

#[derive(Clone, Copy, Default)]
#[repr(u8)]
enum State<'r> {
    /// Not waiting for anything.
    #[default]
    Running,
    /// The early exit has made the first stage's claims, and charged none. Its verdict stands only
    /// if it is a refusal.
    Identified(Check<'r>),
    /// A limit is reading its variables.
    Identifying(&'r Block, &'r Stage),
    /// One of them is ours, and gets its value only later.
    ReadTooEarly,
    /// Nothing of the current step is charged yet, so it starts again afterwards.
    ReadingBody,
    /// As for the body. The request's token may be signed by a key that is new.
    FetchingKeys,
    /// As for the body. A node that has just started fetches the request's own overrides first.
    LookingUpKeys(&'r Lookup<'r>),
    /// As for the body. Its address has as many credentials on trial as it has rejections left.
    AwaitingTrials,
    /// The stage's local claims are charged, and are given back if the store refuses.
    AskingStore(Check<'r>),
    /// The stage is decided, and a key is past a share that another node may have warned of.
    AskingAboutWarnings(Check<'r>),
    /// It holds none of the stage's slots. Its earlier stages stay charged while it waits.
    Queued(Check<'r>),
    /// The stage has passed and is charged. A rate makes the request keep its pace.
    Delayed,
    LookingUpRecord,
    /// Only the limits of an error page can take it further.
    Refused(Refusal<'r>),
}

/// A stage that is being checked.
#[derive(Clone, Copy)]
struct Check<'r> {
    stage: &'r Stage,
    /// Its claims are the request's from this index on.
    first: usize,
    verdict: Verdict,
    /// In the stage of the limits with `queue=`, and once holds have kept a call out.
    waiting: Option<Waiting>,
}

#[derive(Clone, Copy)]
pub struct Refusal<'r> {
    pub status: u16,
    /// `None` if a retry is not a matter of time.
    pub wait: Option<Wait>,
    pub reason: Reason<'r>,
}

#[derive(Clone, Copy)]
pub enum Reason<'r> {
    /// The index of the claim that clears last.
    Limit(usize),
    Blocked(&'r Zone),
    /// The address has spent this key's `rejections=`.
    Rejections(&'r Key),
    /// In these words.
    Problem(&'r str),
}

/// When one of our variables has its value.
#[derive(Clone, Copy)]
pub enum KnownAfter {
    FirstStage,
    /// The stage of the zone with this index.
    Zone(usize),
    Response,
}

/// The most severe thing that any stage did: `$limit_id_status` and its kin.
#[derive(Clone, Copy)]
pub struct Summary<'r> {
    pub status: Status,
    pub zone: Option<&'r Zone>,
    /// In seconds.
    pub retry_after: Option<u64>,
}

/// One for each request, over all its internal redirects. Its fields are cells, because a limit may
/// read one of our variables, which then looks in here.
#[derive(Default)]
pub struct Admission<'r> {
    state: Cell<State<'r>>,
    /// The location, and those steps of its phase that are not done.
    position: Cell<Option<(&'r Block, &'r [Step])>>,
    summary: Cell<Option<Summary<'r>>>,
    /// Where a stage was last checked.
    checked_in: Cell<Option<&'r Block>>,
    /// Milliseconds, in all queues.
    waited: Cell<u64>,
    history: Cell<Option<&'r History<'r>>>,
    /// Of all stages so far.
    claims: RefCell<Claims<'r>>,
}

/// `Ok` goes on to the next step. `Err` stops there, to wait or to refuse.
type Flow<'r> = Result<(), Action<'r>>;

impl From<OutOfMemory> for Action<'_> {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

fn call_of<'r>(driver: impl Driver<'r>) -> Option<&'r ModelCall<'r>> {
    driver.notes()?.call()
}

/// Before the response.
impl<'r> Admission<'r> {
    /// A phase begins in a location.
    #[inline(always)]
    pub fn enter(
        driver: impl Driver<'r>,
        block: &'r Block,
        phase: Phase,
        may_replay: bool,
    ) -> Action<'r> {
        let is_new = phase == Phase::Preaccess
            && !may_replay
            && driver.admission().is_none()
            && !block.steps(phase, false).is_empty();
        if is_new && early_exit::try_pass(driver, block).is_some() {
            return Action::Pass;
        }
        Self::enter_in_full(driver, block, phase, block.steps(phase, may_replay))
    }

    #[cold]
    fn enter_in_full(
        driver: impl Driver<'r>,
        block: &'r Block,
        phase: Phase,
        steps: &'r [Step],
    ) -> Action<'r> {
        if steps.is_empty() && driver.admission().is_none() {
            return Action::Pass;
        }
        let Ok(admission) = driver.admission_or_new() else {
            return Action::OutOfMemory;
        };
        match admission.state.get() {
            State::Running | State::Refused(_) => {}
            State::Identified(check) => {
                admission.state.set(State::Running);
                admission.checked_in.set(Some(block));
                let flow = if check.verdict.refused {
                    admission.conclude(driver, check)
                } else {
                    admission.decide(driver, check)
                };
                // The early exit has done any step before this check, which is the last.
                return admission.after_step(driver, block, &steps[steps.len() - 1..], flow);
            }
            // A request that was still waiting has lost its client, and is in its `post_action`.
            _ => admission.on_client_left(driver),
        }
        // Another upstream is about to replace one whose answer may have named a cost.
        if phase == Phase::Precontent && driver.has_had_upstream() {
            charge::settle(driver, &admission.claims, cost_so_far);
        }
        admission.run(driver, block, steps)
    }

    /// The wait that the last action asked for is over.
    pub fn resume(&self, driver: impl Driver<'r>, event: Event<'_>) -> Action<'r> {
        let Some((block, steps)) = self.position.get() else {
            return Action::Pass;
        };
        let flow = match (self.state.replace(State::Running), event) {
            (State::ReadingBody | State::AwaitingTrials | State::FetchingKeys, _) => {
                return self.run(driver, block, steps);
            }
            (State::LookingUpKeys(lookup), event) => {
                lookup.is_answered.set(matches!(event, Event::KeysFetched));
                return self.run(driver, block, steps);
            }
            (State::AskingStore(check), Event::StoreAnswered(answers)) => {
                self.hear_store(driver, check, answers)
            }
            (State::AskingStore(check), _) => self.hear_store(driver, check, &[]),
            (State::AskingAboutWarnings(check), _) => self.conclude(driver, check),
            (State::Queued(check), _) => {
                let was_steered = |it: Waiting| it.was_steered(driver, &self.claims.borrow());
                if check.waiting.is_some_and(was_steered) {
                    return self.start_over(driver, block, steps, check);
                }
                self.decide(driver, check)
            }
            (State::Delayed | State::LookingUpRecord, _) => Ok(()),
            (
                state @ (State::Running
                | State::Identified(_)
                | State::Identifying(..)
                | State::ReadTooEarly
                | State::Refused(_)),
                _,
            ) => {
                self.state.set(state);
                return Action::Pass;
            }
        };
        self.after_step(driver, block, steps, flow)
    }

    /// For a waiter whose key was blocked, or got another limit. It loses its place.
    #[cold]
    fn start_over(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        steps: &'r [Step],
        check: Check<'r>,
    ) -> Action<'r> {
        self.leave_queue(driver, &check, Ending::Left);
        self.claims.borrow_mut().truncate(check.first);
        let passed = self
            .claims
            .borrow()
            .iter()
            .filter(|it| !it.dry_run)
            .map(|it| it.tag.limit)
            .collect::<Vec<_>>();
        for limit in passed {
            if let Some(blocked @ Failure::Blocked { .. }) = identify::find_block(driver, limit) {
                self.position.set(Some((block, steps)));
                return self.refuse_for(driver, Some(&limit.zone), blocked);
            }
        }
        self.run(driver, block, steps)
    }

    /// `flow` is how the first of the `steps` has gone.
    #[inline]
    fn after_step(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        steps: &'r [Step],
        flow: Flow<'r>,
    ) -> Action<'r> {
        match flow {
            Ok(()) => self.run(driver, block, &steps[1..]),
            Err(action) => {
                self.position.set(Some((block, steps)));
                action
            }
        }
    }

    fn run(&self, driver: impl Driver<'r>, block: &'r Block, steps: &'r [Step]) -> Action<'r> {
        let Some(step) = steps.first() else {
            return Action::Pass;
        };
        let flow = match step {
            // A refusal's error page may pass the request to an upstream, where a repeat must not
            // run twice either.
            Step::LookUpRecord if self.is_refused() => Err(Action::LookUpRecord),
            Step::LookUpRecord => self.wait(State::LookingUpRecord, Action::LookUpRecord),
            Step::RefuseBlocked(_) if self.is_refused() => Ok(()),
            Step::RefuseBlocked(stage) => self.refuse_blocked(driver, block, stage),
            Step::ReadStanding(stage) => self.read_standing(driver, block, stage),
            Step::ReadBody(stage)
            | Step::CheckCredentials(stage)
            | Step::Precheck(stage)
            | Step::Check(stage) => match (self.begin(driver, block, stage), step) {
                (Err(OutOfMemory), _) => Err(Action::OutOfMemory),
                // A `return` has charged these limits, but could not wait for a trial.
                (Ok(false), Step::CheckCredentials(_))
                    if !self.is_refused() && rejections::lacks_trial(driver) =>
                {
                    self.check_credentials(driver, block, stage)
                }
                (Ok(false), _) => Ok(()),
                (_, Step::ReadBody(_)) => self.read_body(driver, block, stage),
                (_, Step::CheckCredentials(_)) => self.check_credentials(driver, block, stage),
                (_, Step::Precheck(_)) => self.precheck(driver, block, stage),
                _ => self.check(driver, block, stage),
            },
        };
        self.after_step(driver, block, steps, flow)
    }

    fn wait(&self, state: State<'r>, action: Action<'r>) -> Flow<'r> {
        self.state.set(state);
        Err(action)
    }

    fn check(&self, driver: impl Driver<'r>, block: &'r Block, stage: &'r Stage) -> Flow<'r> {
        let mut check = self.identify(driver, block, stage)?;
        // Before anything is charged, so that it is sure to be settled.
        driver.watch(Watch {
            emptiness: identify::is_bare_preflight(driver, &self.claims.borrow()),
            ..stage.watch
        })?;
        if stage.is_queued {
            check.waiting = Some(Waiting::since(driver.clock()));
        }
        self.decide(driver, check)
    }

    /// Makes a claim for each value of each limit's key. A zone that the request has already met,
    /// in an earlier stage or location, is passed over.
    fn identify(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &'r Stage,
    ) -> Result<Check<'r>, Action<'r>> {
        let first = self.claims.borrow().len();
        let mut identifier = Identifier::knowing(presented(driver).next().filter(|_| first == 0));
        let is_direct = driver.arrival() == Arrival::Direct;
        for limit in &stage.limits {
            let has_met = first > 0 && block.excuses(&self.claims.borrow()[..first], limit);
            let is_skipped = |history: &History<'_>| history.skipped.contains(&limit.zone);
            if has_met
                || block.is_dry_run(limit) && self.history.get().is_some_and(is_skipped)
                || !is_direct && !self.reaches(driver, block, limit)
            {
                continue;
            }
            if let Some(claim) = identifier.fixed_claim(driver, block, limit) {
                self.claims
                    .borrow_mut()
                    .push(driver, claim, stage.limits.len())?;
            } else if let Err(action) =
                self.identify_limit(driver, block, stage, limit, &mut identifier)
            {
                self.claims.borrow_mut().truncate(first);
                return Err(action);
            }
        }
        if stage.watch.usage
            && let Err(action) = self.require_payer(driver, block, stage, &mut identifier)
        {
            self.claims.borrow_mut().truncate(first);
            return Err(action);
        }
        self.checked_in.set(Some(block));
        Ok(Check {
            stage,
            first,
            verdict: Verdict::default(),
            waiting: None,
        })
    }

    #[inline(never)]
    fn identify_limit(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &'r Stage,
        limit: &'r Limit,
        identifier: &mut Identifier,
    ) -> Flow<'r> {
        self.await_overrides(driver, block, limit)?;
        let add = |claim| {
            self.claims
                .borrow_mut()
                .push(driver, claim, stage.limits.len())
        };
        let first = self.claims.borrow().len();
        self.state.set(State::Identifying(block, stage));
        let mut result = identifier.claims(driver, block, limit, add);
        if let State::ReadTooEarly = self.state.replace(State::Running) {
            let fault = "it reads a variable that has its value only after this limit, \
                         or a copy that \"set\" made of one too early";
            driver.fault(Some(&limit.zone), format_args!("{fault}"));
            self.claims.borrow_mut().truncate(first);
            result = Err(Failure::Misconfigured);
        }
        // A dry run holds no request up.
        if driver.awaits_keys() && !block.is_dry_run(limit) {
            return self.wait(State::FetchingKeys, Action::WaitForKeys);
        }
        result.or_else(|failure| self.on_failure(driver, block, stage, limit, failure))
    }

    /// One of our variables was read, and may lack its value. A limit must not take that for an
    /// empty one.
    pub fn note_empty_variable(&self, known_after: KnownAfter) {
        let State::Identifying(block, stage) = self.state.get() else {
            return;
        };
        let is_early = match known_after {
            // The early exit leaves only a summary.
            KnownAfter::FirstStage => {
                self.checked_in.get().is_none() && self.summary.get().is_none()
            }
            KnownAfter::Zone(index) => {
                let is_decided =
                    |claim: &Claim<'_>| claim.tag.limit.zone.index == index && claim.has_reading();
                let is_later = |it: &Limit| it.is_late && stage.phase == Phase::Preaccess;
                let mut to_come = block
                    .limits()
                    .filter(|it| is_later(it))
                    .chain(&stage.limits);
                to_come.any(|it| it.zone.index == index)
                    && !self
                        .claims()
                        .is_some_and(|claims| claims.iter().any(is_decided))
            }
            KnownAfter::Response => true,
        };
        if is_early {
            self.state.set(State::ReadTooEarly);
        }
    }

    /// Somebody must pay for a call to a model: at least one of the zones that apply has to know
    /// the caller. A dry run changes nothing for those that are enforced.
    #[cold]
    fn require_payer(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &'r Stage,
        identifier: &mut Identifier,
    ) -> Flow<'r> {
        for with_dry_runs in [false, true] {
            let pays = |claim: &Claim<'_>| claim.tag.limit.is_metered() && !claim.dry_run;
            let is_call = || stage.only_reads || identify::is_call(driver, &block.llm);
            if self.claims.borrow().iter().any(pays) || !is_call() {
                break;
            }
            let budgets = stage.limits.iter().filter(|it| {
                it.zone.unit().is_metered()
                    && (with_dry_runs || !block.is_dry_run(it))
                    && self.reaches(driver, block, it)
            });
            let payers: Vec<_> = budgets
                .map(|it| (it, identifier.payer(driver, it)))
                .collect();
            if payers.iter().any(|&(_, payer)| payer == Payer::Named) {
                break;
            }
            if let Some((limit, _)) = payers.iter().find(|(_, payer)| *payer == Payer::Anonymous)
                && let Some(failure) = driver.why_anonymous(&limit.zone)
            {
                return self.on_failure(driver, block, stage, limit, failure);
            }
        }
        Ok(())
    }

    /// Charges the stage's claims if all of them fit. A queued request comes here again each time
    /// that it is woken.
    #[inline]
    fn decide(&self, driver: impl Driver<'r>, check: Check<'r>) -> Flow<'r> {
        match check.waiting {
            Some(_) => self.decide_in_turn(driver, check),
            None => self.charge(driver, check),
        }
    }

    fn decide_in_turn(&self, driver: impl Driver<'r>, mut check: Check<'r>) -> Flow<'r> {
        if let Some(waiting) = &mut check.waiting {
            let mut all = self.claims.borrow_mut();
            let claims = &mut all[check.first..];
            if holds::refuse_if_replaced(driver, claims) {
                drop(all);
                self.leave_queue(driver, &check, Ending::Displaced);
                check.verdict = Verdict::REFUSED;
                return self.conclude(driver, check);
            }
            // It must not take a free slot ahead of those who already wait.
            if let Some(awaited) = waiting.first_without_turn(driver, claims) {
                drop(all);
                return self.wait_for_turn(driver, check, awaited);
            }
            // Each turn decides the claims afresh.
            queue::renew(driver, claims);
            if let Some(call) = call_of(driver) {
                holds::restore(call, claims);
            }
        }
        self.charge(driver, check)
    }

    fn charge(&self, driver: impl Driver<'r>, mut check: Check<'r>) -> Flow<'r> {
        let mut all = self.claims.borrow_mut();
        let claims = &mut all[check.first..];
        // The local claims go first, so that a local refusal costs no round trip.
        let (local, stored) = store::split(claims);
        check.verdict = decide::decide(local, driver.clock(), driver.process());
        if local.iter().any(Claim::holds_slot) {
            replaced::take_slots(driver, local, &mut check.verdict);
        }
        if !stored.is_empty() && !check.verdict.refused {
            store::prepare(driver, stored);
            return self.wait(State::AskingStore(check), Action::AskStore);
        }
        drop(all);
        self.queue_or_conclude(driver, check)
    }

    fn hear_store(
        &self,
        driver: impl Driver<'r>,
        mut check: Check<'r>,
        answers: &[Option<StoreAnswer>],
    ) -> Flow<'r> {
        let mut all = self.claims.borrow_mut();
        let claims = &mut all[check.first..];
        // The zone whose store did not answer, if its line says `on_error=deny`.
        let unavailable = store::apply(driver, store::split(claims).1, answers, &mut check.verdict);
        replaced::take_slots(driver, store::split(claims).1, &mut check.verdict);
        charge::give_back(driver, claims, |claim| {
            unavailable.is_some() || !check.verdict.admits(claim.dry_run)
        });
        drop(all);
        let Some(zone) = unavailable else {
            return self.queue_or_conclude(driver, check);
        };

        self.leave_queue(driver, &check, Ending::Left);
        Err(self.refuse_without_store(driver, zone))
    }

    /// `on_error=deny`
    fn refuse_without_store(&self, driver: impl Driver<'r>, zone: &'r Zone) -> Action<'r> {
        driver.notify(Notice::StoreDown(zone));
        self.raise(Status::Rejected, Some(zone), Some(1));
        let detail = format!(
            "The limit \"{}\" cannot be checked right now. Try again in 1 second.",
            zone.name
        );
        self.refuse_with_problem(driver, 503, &detail, Some(1))
    }

    /// A stage with `queue=` that lacks a slot waits for one, and a call for holds that keep it out.
    /// Any other is concluded.
    fn queue_or_conclude(&self, driver: impl Driver<'r>, mut check: Check<'r>) -> Flow<'r> {
        if check.stage.only_reads {
            return self.keep_standing(driver, check);
        }
        let mut awaited = None;
        if check.verdict.refused && (check.stage.is_queued || check.stage.watch.usage) {
            let mut all = self.claims.borrow_mut();
            let claims = &mut all[check.first..];
            if let (true, Some(waiting)) = (check.stage.is_queued, &mut check.waiting) {
                awaited = waiting.join_for_slot(driver, claims);
            } else if let Some(call) = call_of(driver)
                && holds::is_only_held(
                    claims,
                    check
                        .waiting
                        .map(|it| it.time_left(call.settings.wait(), driver.clock())),
                )
            {
                if holds::fit(call, claims) {
                    queue::renew(driver, claims);
                    drop(all);
                    return self.charge(driver, check);
                }
                if check.stage.phase != Phase::Return && call.settings.wait() > 0 {
                    let waiting = check.waiting.get_or_insert(Waiting::since(driver.clock()));
                    awaited = waiting.join_for_holds(driver, claims);
                }
            }
        }
        if let Some(awaited) = awaited {
            return self.wait_for_turn(driver, check, awaited);
        }
        match check.waiting {
            Some(_) if check.verdict.refused => self.leave_queue(driver, &check, Ending::Left),
            Some(_) => self.leave_queue(driver, &check, Ending::Served),
            None => {}
        }
        if check.stage.marks_windows {
            identify::keep_anchors(driver, &self.claims.borrow()[check.first..]);
            self.warn_of_stage(driver, check)?;
        }
        self.conclude(driver, check)
    }

    /// Waits in the queue of the stage's `awaited`th claim, unless the time is up or that is full.
    fn wait_for_turn(
        &self,
        driver: impl Driver<'r>,
        mut check: Check<'r>,
        awaited: usize,
    ) -> Flow<'r> {
        let mut claims = self.claims.borrow_mut();
        let turn = match &mut check.waiting {
            Some(waiting) => waiting.wait_for(driver, &mut claims[check.first..], awaited),
            None => Err(Ending::Left),
        };
        match turn {
            Ok(action) => {
                // Two requests that each held one queue's slot could wait for each other's.
                if check.stage.is_queued {
                    check.first = queue::give_up_earlier_slots(driver, &mut claims, check.first);
                }
                if let Some(waiting) = &mut check.waiting {
                    waiting.note_steering(driver, &claims);
                }
                self.wait(State::Queued(check), action)
            }
            Err(ending) => {
                drop(claims);
                self.leave_queue(driver, &check, ending);
                check.verdict = Verdict::REFUSED;
                self.conclude(driver, check)
            }
        }
    }

    fn leave_queue(&self, driver: impl Driver<'r>, check: &Check<'r>, ending: Ending) {
        let Some(waiting) = check.waiting else { return };
        let claims = &mut self.claims.borrow_mut()[check.first..];
        if let Some((zone, waited)) = waiting.leave(driver, claims, ending) {
            self.waited.update(|earlier| earlier + waited);
            self.raise(Status::Delayed, Some(zone), None);
        }
    }

    /// The stage is decided: reports that, and refuses, delays or passes the request.
    fn conclude(&self, driver: impl Driver<'r>, check: Check<'r>) -> Flow<'r> {
        let Check { stage, verdict, .. } = check;
        if stage.watch.usage
            && !verdict.refused
            && let Some(call) = call_of(driver)
        {
            let claims = &mut self.claims.borrow_mut()[check.first..];
            holds::note_taken(driver, claims);
            if let Some(cap) = holds::fitted_cap(call, claims) {
                call.lower_cap(driver, cap)?;
            }
            driver.prepare_call()?;
        }
        let all = self.claims.borrow();
        let claims = &all[check.first..];
        if claims.is_empty() {
            return Ok(());
        }
        // `return` has its answer ready, and is not held up.
        let may_delay = stage.phase != Phase::Return;
        driver.notify(Notice::Decided { claims, may_delay });
        self.raise(Status::Passed, None, None);
        if verdict == Verdict::default() && !claims.iter().any(claim::is_delayed) {
            return Ok(());
        }

        if claims.iter().any(|claim| claim.dry_run)
            && let Some(index) = claim::last_to_clear(claims, true)
        {
            let claim = &claims[index];
            driver.notify(Notice::Refused(claim));
            let zone = &*claim.tag.limit.zone;
            self.raise(Status::RejectedDryRun, Some(zone), claim.wait().seconds());
        }
        if verdict.refused {
            let named = claim::last_to_clear(claims, false).unwrap_or(0);
            driver.notify(Notice::Refused(&claims[named]));
            drop(all);
            return Err(self.refuse_by_limit(driver, stage, check.first + named));
        }
        for status in [Status::DelayedDryRun, Status::Delayed] {
            let Some(claim) = claim::longest_delayed(claims, status, may_delay) else {
                continue;
            };
            driver.notify(Notice::Delayed(claim));
            self.raise(status, Some(&claim.tag.limit.zone), None);
            if status == Status::Delayed && claim.delay() > 0 {
                return self.wait(State::Delayed, Action::Sleep(claim.delay()));
            }
        }
        Ok(())
    }

    fn read_body(&self, driver: impl Driver<'r>, block: &'r Block, stage: &'r Stage) -> Flow<'r> {
        for limit in &stage.limits {
            if self.reaches(driver, block, limit)
                && let Err(failure) = identify::read_body_for(driver, block, limit)
            {
                self.on_failure(driver, block, stage, limit, failure)?;
            }
        }
        Ok(())
    }

    fn check_credentials(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &'r Stage,
    ) -> Flow<'r> {
        // The page that shows this refusal must not be refused in turn.
        let was_refused =
            |it: &EarlierRefusal<'_>| matches!(it.refusal.reason, Reason::Rejections(_));
        if driver.arrival() == Arrival::ErrorPage
            && matches!(driver.method(), b"GET" | b"HEAD")
            && self.earlier_refusal().is_some_and(was_refused)
        {
            return Ok(());
        }
        // A dry run has nothing to add on a key that is also enforced.
        let limits = |dry_run| {
            stage
                .limits
                .iter()
                .filter(move |it| block.is_dry_run(it) == dry_run)
        };
        for limit in limits(false).chain(limits(true)) {
            let (dry_run, may_wait) = (block.is_dry_run(limit), stage.phase != Phase::Return);
            for key in &limit.keys_with_rejections {
                if rejections::has_passed(driver, key) || !self.reaches(driver, block, limit) {
                    continue;
                }
                let wait = match rejections::check(driver, (limit, key), dry_run, may_wait)? {
                    Decision::Pass => continue,
                    Decision::AwaitTrials(time) => {
                        return self.wait(State::AwaitingTrials, Action::Sleep(time));
                    }
                    Decision::Spent(wait) if dry_run => wait,
                    Decision::Spent(wait) => wait.max(rejections::wait_for_zones(driver, block)),
                };
                driver.notify(Notice::RejectionsSpent { key, dry_run });
                if dry_run {
                    self.raise(Status::RejectedDryRun, None, wait.seconds());
                    continue;
                }
                self.raise(Status::Rejected, None, wait.seconds());
                return Err(self.refuse(driver, stage.status, Some(wait), Reason::Rejections(key)));
            }
        }
        Ok(())
    }

    fn precheck(&self, driver: impl Driver<'r>, block: &'r Block, stage: &'r Stage) -> Flow<'r> {
        if !driver.has_suspect_token() {
            return Ok(());
        }
        let mut check = self.identify(driver, block, stage)?;
        let mut claims = self.claims.borrow_mut();
        check.verdict = decide::look(&mut claims[check.first..], driver.clock(), driver.process());
        if !check.verdict.refused {
            claims.truncate(check.first);
            return Ok(());
        }
        drop(claims);
        self.conclude(driver, check)
    }

    fn refuse_blocked(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &'r Stage,
    ) -> Flow<'r> {
        for limit in &stage.limits {
            self.await_overrides(driver, block, limit)?;
            if let Some(blocked) = identify::find_block(driver, limit) {
                self.on_failure(driver, block, stage, limit, blocked)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn await_overrides(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        limit: &'r Limit,
    ) -> Flow<'r> {
        let zone = &*limit.zone;
        if zone.store.is_none() {
            return Ok(());
        }
        if let Some(lookup) = identify::next_lookup(driver, limit) {
            return self.wait(State::LookingUpKeys(lookup), Action::LookUpKeys(lookup));
        }
        if identify::lacks_overrides(driver, zone)
            && driver.on_error(zone) == OnError::Deny
            && !block.is_dry_run(limit)
            && identify::find_block(driver, limit).is_none()
        {
            return Err(self.refuse_without_store(driver, zone));
        }
        Ok(())
    }

    /// The request cannot be held against the limit. `Ok` leaves the limit out of its stage.
    #[cold]
    fn on_failure(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &Stage,
        limit: &'r Limit,
        failure: Failure<'r>,
    ) -> Flow<'r> {
        let zone = &*limit.zone;
        let dry_run = block.is_dry_run(limit);
        let failure = match failure {
            // It is in a later stage too, and is checked there.
            Failure::NeedsBody(_) if !stage.may_read_body() => return Ok(()),
            Failure::NeedsAuth => return Ok(()),
            Failure::NeedsBody(reader) => {
                let max_body = Some(reader.max_body).filter(|_| !dry_run);
                return self.wait(State::ReadingBody, Action::ReadBody(max_body));
            }
            Failure::Missing(key) => match driver.why_missing(key) {
                Some(failure) => failure,
                None => return Ok(()),
            },
            failure => failure,
        };
        if dry_run && !self.history_or_new(driver)?.skipped.insert(driver, zone)? {
            return Ok(());
        }
        if let Failure::Unmetered = failure {
            driver.notify(Notice::UnmeteredCall { zone, dry_run });
        }
        if dry_run {
            driver.notify(Notice::FailedInDryRun(zone, failure));
            self.raise(Status::RejectedDryRun, Some(zone), None);
            return Ok(());
        }
        Err(self.refuse_for(driver, Some(zone), failure))
    }
}

/// Refusing. Each of these ends in [`State::Refused`].
impl<'r> Admission<'r> {
    #[inline]
    fn refuse_by_limit(&self, driver: impl Driver<'r>, stage: &Stage, named: usize) -> Action<'r> {
        let claims = &mut *self.claims.borrow_mut();
        self.give_back_for_refusal(driver, claims);
        let claim = &claims[named];
        let wait = claim::retry_after(claims, claim);
        self.raise(
            Status::Rejected,
            Some(&claim.tag.limit.zone),
            wait.seconds(),
        );
        self.state.set(State::Refused(Refusal {
            // A full zone has no room for a new key, which is not the caller's fault.
            status: if claim.outcome == Outcome::Full {
                503
            } else {
                stage.status
            },
            wait: Some(wait),
            reason: Reason::Limit(named),
        }));
        Action::Refuse
    }

    /// For a request that cannot be counted, or whose key is blocked.
    pub fn refuse_for(
        &self,
        driver: impl Driver<'r>,
        zone: Option<&'r Zone>,
        failure: Failure<'r>,
    ) -> Action<'r> {
        driver.notify(Notice::Failed(zone, failure));
        let (status, detail) = failure.describe();
        let (Failure::Blocked { until, .. }, Some(zone)) = (failure, zone) else {
            self.raise(Status::Rejected, zone, None);
            return self.refuse_with_problem(driver, status, &detail, (status == 503).then_some(1));
        };
        let left = until.saturating_sub(driver.clock().wall);
        let wait = (until != NEVER).then_some(Wait::Milliseconds(left));
        self.raise(Status::Rejected, Some(zone), wait.and_then(Wait::seconds));
        self.refuse(driver, status, wait, Reason::Blocked(zone))
    }

    /// Also for other features. `retry_after` is in seconds.
    pub fn refuse_with_problem(
        &self,
        driver: impl Driver<'r>,
        status: u16,
        detail: &str,
        retry_after: Option<u64>,
    ) -> Action<'r> {
        let wait = retry_after.map(|seconds| Wait::Milliseconds(seconds.saturating_mul(SECOND)));
        let kept = driver.copy(detail.as_bytes()).ok();
        let detail = kept.and_then(|it| str::from_utf8(it).ok());
        self.refuse(driver, status, wait, Reason::Problem(detail.unwrap_or("")))
    }

    fn refuse(
        &self,
        driver: impl Driver<'r>,
        status: u16,
        wait: Option<Wait>,
        reason: Reason<'r>,
    ) -> Action<'r> {
        let claims = &mut self.claims.borrow_mut();
        self.give_back_for_refusal(driver, claims);
        self.state.set(State::Refused(Refusal {
            status,
            wait,
            reason,
        }));
        Action::Refuse
    }

    #[inline(always)]
    fn give_back_for_refusal(&self, driver: impl Driver<'r>, claims: &mut [Claim<'r>]) {
        if claims.iter().any(|claim| claim.outcome == Outcome::Charged) {
            self.give_back_charges(driver, claims);
        }
    }

    #[inline(never)]
    fn give_back_charges(&self, driver: impl Driver<'r>, claims: &mut [Claim<'r>]) {
        charge::give_back(driver, claims, |claim| {
            claim.hold.is_none()
                && charge::is_refunded_on_refusal(claim)
                && !self.has_followed_status(claim.tag.limit)
        });
        for claim in claims.iter_mut().filter(|claim| claim.hold.is_some()) {
            holds::end_for_refusal(driver, claim);
        }
    }

    #[inline]
    fn raise(&self, status: Status, zone: Option<&'r Zone>, retry_after: Option<u64>) {
        if self.summary.get().is_none_or(|it| it.status <= status) {
            self.summary.set(Some(Summary {
                status,
                zone,
                retry_after,
            }));
        }
    }
}

/// During and after the response. A driver need only report what [`Driver::watch`] asked for.
impl<'r> Admission<'r> {
    /// The application has given its status, and the client has not seen it yet. `is_fresh` is
    /// false for an answer from the cache, and for a replay.
    pub fn on_status(&self, driver: impl Driver<'r>, status: u16, is_fresh: bool) {
        if self.is_refused() {
            return;
        }
        let of_page = self.was_answered().then(|| driver.status_of_error_page());
        let status = of_page.flatten().unwrap_or(status);
        charge::follow_status(driver, &self.claims, status, is_fresh, |limit| {
            !self.has_followed_status(limit)
        });
    }

    /// The answer is a 2xx without a body. A browser's preflight has then bought nothing, and its
    /// user could not help it.
    pub fn on_empty_success(&self, driver: impl Driver<'r>) {
        if !self.is_refused() && identify::is_bare_preflight(driver, &self.claims.borrow()) {
            charge::give_back(driver, &mut self.claims.borrow_mut(), |claim| {
                claim.rule.kind() == Kind::Quota
            });
        }
    }

    /// A call to a model has ended, or said what it used. `cost` gives that in a zone's unit, for
    /// a call that held so much there. A later figure replaces an earlier one.
    pub fn on_usage(&self, driver: impl Driver<'r>, cost: impl Fn(Unit, u64) -> u64) {
        for claim in self.claims.borrow_mut().iter_mut() {
            if let Some(hold) = claim.hold {
                let cost = cost(claim.tag.limit.zone.unit(), hold.amount.get());
                holds::replace_by_charge(driver, claim, cost);
            }
        }
    }

    /// The client has the whole response, while a `mirror` keeps the request alive.
    pub fn on_sent(&self, driver: impl Driver<'r>) {
        if !self.is_refused() {
            charge::give_back(driver, &mut self.claims.borrow_mut(), Claim::holds_slot);
            charge::settle(driver, &self.claims, cost_so_far);
        }
    }

    /// Ends any wait. A request that leaves a queue pays as if it had been refused. Any other keeps
    /// its charges until `on_end`.
    #[cold]
    pub fn on_client_left(&self, driver: impl Driver<'r>) {
        let state = self.state.get();
        if let State::Queued(check) | State::AskingStore(check) = state
            && check.waiting.is_some()
        {
            self.leave_queue(driver, &check, Ending::Left);
            let claims = &mut self.claims.borrow_mut();
            self.give_back_for_refusal(driver, claims);
        }
        if !self.is_refused() {
            self.state.set(State::Running);
        }
    }

    /// The request is over, and every variable has its last value.
    #[inline]
    pub fn on_end(&self, driver: impl Driver<'r>) {
        if !self.is_refused() {
            for claim in self.claims.borrow_mut().iter_mut() {
                holds::release(driver, claim);
                if claim.dry_run {
                    queue::end_dry_run(driver, claim);
                }
            }
            charge::give_back(driver, &mut self.claims.borrow_mut(), Claim::holds_slot);
            charge::settle(driver, &self.claims, final_cost);
            self.warn_at_end(driver);
        }
    }
}

/// What the answer, the variables and the reports are made of.
impl<'r> Admission<'r> {
    /// `None` while they are being changed, as when a variable is read for a log line.
    #[inline]
    pub fn claims(&self) -> Option<Ref<'_, [Claim<'r>]>> {
        Some(Ref::map(self.claims.try_borrow().ok()?, |it| &**it))
    }

    /// For [`Action::AskStore`], with the verdict on the stage's local claims.
    pub fn stored_claims(&self) -> Option<(Ref<'_, [Claim<'r>]>, Verdict)> {
        let State::AskingStore(check) = self.state.get() else {
            return None;
        };
        let stored = Ref::map(self.claims()?, |all| {
            let claims = &all[check.first..];
            &claims[store::local_count(claims)..]
        });
        Some((stored, check.verdict))
    }

    #[inline]
    pub fn refusal(&self) -> Option<Refusal<'r>> {
        match self.state.get() {
            State::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    #[inline]
    pub fn is_refused(&self) -> bool {
        matches!(self.state.get(), State::Refused(_))
    }

    pub fn summary(&self) -> Option<Summary<'r>> {
        self.summary.get()
    }

    /// The location whose settings shape the response's headers.
    pub fn checked_in(&self) -> Option<&'r Block> {
        self.checked_in.get()
    }

    /// Milliseconds, in all queues.
    pub fn waited(&self) -> u64 {
        self.waited.get()
    }
}
