//! Bounds the credentials that one address can invent or guess.
//!
//! Each 401 or 403 for a credential is a *rejection*, and spends a rate of its address. While that
//! is spent, only accepted credentials pass. Any other is on *trial* until its answer comes. An
//! address has no more trials than it has rejections left, or it could send all its guesses before
//! the first was answered.

use super::{Driver, Notice, Stage};
use crate::config::{Block, Key, Limit, Rejections};
use crate::identify::{self, Caller, Identifier, Ids};
use crate::{OutOfMemory, View};
use limit_id_identity::Class;
use limit_id_limiter::abuse::{AbuseCheck, banned_until};
use limit_id_limiter::claim::{Claim, Outcome, Wait};
use limit_id_limiter::clock::SECOND;
use limit_id_limiter::decide;
use limit_id_limiter::rule::Rule;
use limit_id_limiter::table::Table;
use std::cell::Cell;

/// Slow trials are most likely real callers. So a request that has waited this long may join twice
/// as many, and so on. If they are rejected after all, their address owes that.
const PATIENCE: u64 = 2 * SECOND;

#[derive(Clone, Copy)]
pub struct RejectionTables<'r> {
    /// By address.
    pub rates: &'r Table<'r>,
    /// How many each address has, and which credentials they are.
    pub trials: &'r Table<'r>,
}

/// What a request has sent for one key.
pub struct Presented<'r> {
    pub key: &'r Key,
    pub ids: Ids<'r>,
    /// One that counts the key.
    limit: &'r Limit,
    checked: Cell<Checked>,
    /// On the steady clock.
    waits_since: Cell<Option<u64>>,
    trial: Cell<Option<&'r mut Trial<'r>>>,
    next: Option<&'r Self>,
}

/// The strictest limit on the key that the request has got past.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Checked {
    ByNone,
    InDryRun,
    /// Where it could not wait for a trial, which is left to the next location.
    WithoutTrial,
    InEarnest,
    /// And its trial has ended before its status came.
    AfterTrial,
}

/// The address's claim, and the credential's.
type Trial<'r> = [Claim<'r, ()>; 2];

pub(super) enum Decision {
    Pass,
    /// Ask again after so many milliseconds.
    AwaitTrials(u64),
    Spent(Wait),
}

/// For each key with `rejections=` that a limit of the request counts.
pub fn presented<'r>(request: impl View<'r>) -> impl Iterator<Item = &'r Presented<'r>> {
    let first = request.notes().and_then(|notes| notes.presented.get());
    std::iter::successors(first, |it| it.next)
}

/// Whether an unknown credential has passed only because it could not wait.
pub(super) fn lacks_trial<'r>(request: impl View<'r>) -> bool {
    presented(request).any(|it| it.checked.get() == Checked::WithoutTrial)
}

#[inline]
fn note<'r>(
    driver: impl Driver<'r>,
    (limit, key): (&'r Limit, &'r Key),
    ids: Ids<'r>,
    checked: Checked,
) -> Result<&'r Presented<'r>, OutOfMemory> {
    let list = &driver.notes_or_new()?.presented;
    let sent = &*driver.put(Presented {
        key,
        ids,
        limit,
        checked: Cell::new(checked),
        waits_since: Cell::new(None),
        trial: Cell::new(None),
        next: list.get(),
    })?;
    list.set(Some(sent));
    driver.watch_credentials(false)?;
    Ok(sent)
}

/// For the early exit, which has found the request's one credential accepted.
#[inline]
pub(super) fn note_accepted<'r>(
    driver: impl Driver<'r>,
    counted: (&'r Limit, &'r Key),
    id: u64,
) -> Result<(), OutOfMemory> {
    note(driver, counted, Ids::One(id), Checked::InEarnest).map(drop)
}

/// Whether an earlier limit has let the request's credentials for this key go on.
#[inline]
pub(super) fn has_passed<'r>(request: impl View<'r>, key: &Key) -> bool {
    presented(request).any(|it| it.key.index == key.index && it.checked.get() >= Checked::InEarnest)
}

/// Whether the request's credentials for one of a limit's keys may go on. It charges nothing.
pub(super) fn check<'r>(
    driver: impl Driver<'r>,
    (limit, key): (&'r Limit, &'r Key),
    dry_run: bool,
    may_wait: bool,
) -> Result<Decision, OutOfMemory> {
    let (Some(terms), Some(tables)) = (&key.rejections, driver.rejection_tables(key)) else {
        return Ok(Decision::Pass);
    };
    let counts = |ids| limit.names(key) || identify::maps_credential(driver, limit, ids);
    let sent = match presented(driver).find(|it| it.key.index == key.index) {
        Some(sent) if counts(sent.ids) => sent,
        Some(_) => return Ok(Decision::Pass),
        None => {
            let caller = Caller {
                request: driver,
                hasher: &limit.zone.hasher,
            };
            match identify::credential_ids(caller, key) {
                // The limit itself refuses what cannot be read.
                Ok(Ids::None) | Err(_) => return Ok(Decision::Pass),
                Ok(ids) if !counts(ids) => return Ok(Decision::Pass),
                Ok(ids) => note(driver, (limit, key), ids, Checked::ByNone)?,
            }
        }
    };
    let mut strictness = if dry_run {
        Checked::InDryRun
    } else {
        Checked::InEarnest
    };
    if sent.checked.get() >= strictness || identify::is_exempt(driver, limit) {
        return Ok(Decision::Pass);
    }
    let decision = if sent.is_known(driver, terms) {
        Decision::Pass
    } else {
        let rate = sent.look_at_rate(driver, terms, tables);
        if rate.is_refused() {
            Decision::Spent(rate.wait())
        } else if may_wait && !dry_run {
            sent.start_trial(driver, terms, tables, rate.id)?
        } else {
            strictness = strictness.min(Checked::WithoutTrial);
            Decision::Pass
        }
    };
    if dry_run || matches!(decision, Decision::Pass) {
        sent.checked.set(strictness);
    }
    Ok(decision)
}

/// `limit_id_usage` answers any credential, and its answer shows which are real. So each that is not
/// accepted counts as if the application had turned it down.
pub(super) fn reject_unknown<'r>(driver: impl Driver<'r>, stage: &Stage) {
    for sent in presented(driver) {
        let mut keys = stage.limits.iter().flat_map(|it| &it.keys_with_rejections);
        if keys.any(|it| it.index == sent.key.index)
            && let Some(terms) = &sent.key.rejections
            && !sent.is_known(driver, terms)
            && sent.conclude(driver, Some(401))
        {
            // The step starts again after a wait, and must not count it twice.
            sent.checked.set(Checked::ByNone);
            driver.notify(Notice::Rejection(sent.key));
        }
    }
}

/// How long the block's local rates, quotas and bans would keep the request out besides. It charges
/// nothing, and starts no ban.
#[cold]
pub(super) fn wait_for_zones<'r>(driver: impl Driver<'r>, block: &'r Block) -> Wait {
    let clock = driver.clock();
    let (mut identifier, mut longest) = (Identifier::default(), Wait::Milliseconds(0));
    for limit in block.limits() {
        if limit.is_late || limit.is_concurrency() || limit.zone.store.is_some() {
            continue;
        }
        // A limit that cannot be read is no matter of time.
        _ = identifier.claims(driver, block, limit, |mut claim| {
            let mut banned = None;
            if let Some(&AbuseCheck { ban, values, .. }) = claim.abuse {
                banned = ban.and_then(|(_, bans)| banned_until(bans, claim.id, clock.wall));
                claim.abuse = Some(driver.put(AbuseCheck {
                    values,
                    ..AbuseCheck::default()
                })?);
            }
            if !claim.dry_run {
                decide::look(std::slice::from_mut(&mut claim), clock, driver.process());
                let ban = Wait::Milliseconds(banned.unwrap_or(0).saturating_sub(clock.wall));
                longest = longest.max(ban);
                if claim.is_refused() {
                    longest = longest.max(claim.wait());
                }
            }
            Ok(())
        });
    }
    longest
}

impl<'r> Presented<'r> {
    /// All of them must be, or a real one would cover for a guess beside it.
    fn is_known(&self, driver: impl Driver<'r>, terms: &Rejections) -> bool {
        let has_value = |&claim| !driver.variable(claim).is_empty();
        let ids = self.ids.as_slice();
        ids.iter().all(|&id| driver.is_confirmed(self.key, id))
            || ids.len() == 1 && terms.verified.iter().any(has_value)
    }

    fn rejection(
        &self,
        driver: impl Driver<'r>,
        terms: &'r Rejections,
        tables: RejectionTables<'r>,
    ) -> Claim<'r, ()> {
        let address = identify::network(driver, terms.prefixes).id(&self.limit.zone.hasher);
        Claim::new((), tables.rates, &terms.rule, address, 1)
    }

    fn look_at_rate(
        &self,
        driver: impl Driver<'r>,
        terms: &'r Rejections,
        tables: RejectionTables<'r>,
    ) -> Claim<'r, ()> {
        let mut claims = [self.rejection(driver, terms, tables)];
        decide::look(&mut claims, driver.clock(), driver.process());
        // It was "charged" nothing, which must not read as a charge of 1.
        if !claims[0].is_refused() {
            claims[0].outcome = Outcome::Uncharged;
        }
        claims[0]
    }

    fn start_trial(
        &self,
        driver: impl Driver<'r>,
        terms: &'r Rejections,
        tables: RejectionTables<'r>,
        address: u64,
    ) -> Result<Decision, OutOfMemory> {
        let (clock, process) = (driver.clock(), driver.process());
        let all = self.ids.as_slice().iter();
        let sum = all.fold(address, |sum, &id| sum.wrapping_add(id));
        let credential = self.limit.zone.hasher.hash(Class::Text, &sum.to_le_bytes());
        // The same credential again is no new guess, and meets its own limits.
        if tables.trials.get(credential, clock).is_some() {
            return Ok(Decision::Pass);
        }
        let claim = |id| {
            let mut claim = Claim::new((), tables.trials, &Rule::Concurrency(0), id, 1);
            // It only counts, and is never refused.
            claim.needs = 0;
            claim
        };
        driver.watch_credentials(true)?;
        let trial = match self.trial.take() {
            Some(earlier) => earlier,
            None => driver.put([claim(address); 2])?,
        };
        *trial = [claim(address), claim(credential)];
        // A trial ends after its rejection is counted. So in this order, none is missed by both.
        decide::decide(&mut trial[..1], clock, process);
        let others = trial[0].reading.spent;
        let left = self.look_at_rate(driver, terms, tables).remaining();

        let since = self.waits_since.get().unwrap_or(clock.steady);
        self.waits_since.set(Some(since));
        let waited = clock.steady.saturating_sub(since);
        let decision = if others < left.saturating_mul(1 << (waited / PATIENCE).min(32)) {
            decide::decide(&mut trial[1..], clock, process);
            Decision::Pass
        } else {
            decide::amend(&mut trial[0], 0, clock, process);
            Decision::AwaitTrials((waited / 2).clamp(10, 250))
        };
        self.trial.set(Some(trial));
        Ok(decision)
    }

    /// Makes room for other trials. A rejection that comes later still counts in full.
    pub fn end_trial(&self, driver: impl Driver<'r>) {
        for claim in self.trial.take().into_iter().flatten() {
            if claim.cost > 0 {
                self.checked.set(Checked::AfterTrial);
            }
            decide::amend(claim, 0, driver.clock(), driver.process());
        }
    }

    /// Ends the trial, and says whether the status counts as a rejection. It is `None` if the
    /// request ends without an answer, or with a refusal of ours.
    #[inline]
    pub fn conclude(&self, driver: impl Driver<'r>, status: Option<u16>) -> bool {
        let trial = self.trial.take();
        let is_rejected = matches!(status, Some(401 | 403)) && self.checked.get() > Checked::ByNone;
        if is_rejected {
            let was_on_trial = self.checked.get() == Checked::AfterTrial
                || trial.as_ref().is_some_and(|it| it[0].cost > 0);
            self.count_rejection(driver, was_on_trial);
        }
        for claim in trial.into_iter().flatten() {
            decide::amend(claim, 0, driver.clock(), driver.process());
        }
        is_rejected
    }

    /// Only trials run up a debt. An accepted caller can collect 403s at any pace, and must not
    /// shut its neighbours out for hours.
    #[cold]
    fn count_rejection(&self, driver: impl Driver<'r>, was_on_trial: bool) {
        let tables = driver.rejection_tables(self.key);
        if let Some((terms, tables)) = self.key.rejections.as_ref().zip(tables) {
            let mut claims = [self.rejection(driver, terms, tables)];
            claims[0].needs = u64::from(!was_on_trial);
            decide::decide(&mut claims, driver.clock(), driver.process());
        }
    }
}
