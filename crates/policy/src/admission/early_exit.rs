//! The admission's early exit. Nearly every request meets only a few plain rates and quotas, under
//! keys that their zones know. Its admission is then made around claims that are already decided.
//! In any other case nothing is charged here, and the request joins the full way.

use super::claims::Claims;
use super::{Admission, Check, Driver, Phase, Stage, State, Step, Summary, Watch, rejections};
use crate::claim::{Claim, Tag};
use crate::config::{Block, Key, Limit, UsualSource, Zone};
use crate::identify::usual_id;
use limit_id_identity::Hasher;
use limit_id_limiter::{
    claim::{Outcome, Reading},
    decide::{Known, Prepared, Verdict, decide_known},
    stats::Status,
};
use std::rc::Rc;

/// A limit of cost 1, with what a request needs of it close at hand.
pub struct Plain {
    limit: Rc<Limit>,
    prepared: Prepared<'static>,
    zone: Rc<Zone>,
    source: UsualSource,
    hasher: Rc<Hasher>,
}

impl Plain {
    /// The limits before the access checks. None unless they are one stage of up to four, all
    /// plain.
    pub fn all_of(block: &Block) -> Box<[Self]> {
        match block.steps(Phase::Preaccess, false) {
            [Step::Check(stage)] => Self::all_in(block, stage),
            _ => Box::default(),
        }
    }

    fn all_in(block: &Block, stage: &Stage) -> Box<[Self]> {
        let plain = |limit: &Rc<Limit>| {
            let zone = &limit.zone;
            let prepared = Prepared::new(limit.rule?)?;
            let is_plain = limit.fixed_cost == Some(1)
                && !block.is_dry_run(limit)
                && stage.watch == Watch::default()
                && stage.limits.len() <= 4;
            is_plain.then(|| Self {
                limit: Rc::clone(limit),
                prepared,
                zone: Rc::clone(zone),
                source: zone.usual_source.clone(),
                hasher: Rc::clone(&zone.hasher),
            })
        };
        let all: Option<_> = stage.limits.iter().map(plain).collect();
        all.unwrap_or_default()
    }

    #[inline]
    fn counts_credential_of(&self, key: &Key) -> bool {
        self.source.is_credential() && self.zone.counted.keys()[0].index == key.index
    }
}

/// Plain limits, some of which count a key with `rejections=`. They leave early only with an
/// accepted credential, which passes whatever its address has done.
pub struct PlainIfAccepted {
    limits: Box<[Plain]>,
    key: Rc<Key>,
    /// The index of a limit whose id is the key's credential.
    counting: usize,
}

impl PlainIfAccepted {
    pub fn of(block: &Block) -> Option<Self> {
        let [Step::CheckCredentials(bounded), Step::Check(stage)] =
            block.steps(Phase::Preaccess, false)
        else {
            return None;
        };
        let limits = Plain::all_in(block, stage);
        let mut keys = bounded
            .limits
            .iter()
            .flat_map(|it| &it.keys_with_rejections);
        let key = Rc::clone(keys.next()?);
        let counting = limits.iter().position(|it| it.counts_credential_of(&key))?;
        keys.all(|it| it.index == key.index).then_some(Self {
            limits,
            key,
            counting,
        })
    }
}

/// With the number of limits known, the compiler keeps the claims in registers.
#[inline(always)]
pub(super) fn try_pass<'r>(driver: impl Driver<'r>, block: &'r Block) -> Option<()> {
    let exit = Exit {
        admission: driver.admission_or_new().ok()?,
        block,
    };
    match &*block.plain {
        [limit] if !driver.is_error_page_or_options() => {
            pass(driver, exit, [limit], [find(driver, limit)?])
        }
        _ => pass_others(driver, exit),
    }
}

/// A request's new admission, and its location.
#[derive(Clone, Copy)]
struct Exit<'r> {
    admission: &'r Admission<'r>,
    block: &'r Block,
}

#[inline(never)]
fn pass_others<'r>(driver: impl Driver<'r>, exit: Exit<'r>) -> Option<()> {
    match &*exit.block.plain {
        [] => pass_accepted(driver, exit, exit.block.plain_if_accepted.as_ref()?),
        _ if driver.is_error_page_or_options() => None,
        limits => pass_several(
            driver,
            exit,
            limits,
            #[inline(always)]
            move |it| find(driver, it),
        ),
    }
}

#[inline(never)]
fn pass_accepted<'r>(
    driver: impl Driver<'r>,
    exit: Exit<'r>,
    plain: &'r PlainIfAccepted,
) -> Option<()> {
    let (key, counting) = (&*plain.key, &plain.limits[plain.counting]);
    let id = usual_id(driver, &counting.source, &counting.hasher)?;
    if driver.is_error_page_or_options() || !driver.is_confirmed(key, id) {
        return None;
    }
    let passed = match &*plain.limits {
        [limit] => pass(driver, exit, [limit], [find_id(driver, limit, id)?]),
        limits => pass_several(driver, exit, limits, move |it| {
            if it.counts_credential_of(key) {
                find_id(driver, it, id)
            } else {
                find(driver, it)
            }
        }),
    };
    // Also for claims that were handed over. Without memory, a rejection goes uncounted.
    if !exit.admission.claims.borrow().is_empty() {
        _ = rejections::note_accepted(driver, (&counting.limit, key), id);
    }
    passed
}

#[inline(always)]
fn pass_several<'r>(
    driver: impl Driver<'r>,
    exit: Exit<'r>,
    limits: &'r [Plain],
    find: impl Fn(&'r Plain) -> Option<Known<'r>>,
) -> Option<()> {
    let [a, b, rest @ ..] = limits else {
        return None;
    };
    let (first, second) = (find(a)?, find(b)?);
    match rest {
        [] => pass(driver, exit, [a, b], [first, second]),
        [c] => pass(driver, exit, [a, b, c], [first, second, find(c)?]),
        [c, d] => {
            let known = [first, second, find(c)?, find(d)?];
            pass(driver, exit, [a, b, c, d], known)
        }
        _ => None,
    }
}

#[inline(always)]
fn pass<'r, const N: usize>(
    driver: impl Driver<'r>,
    exit: Exit<'r>,
    limits: [&'r Plain; N],
    known: [Known<'r>; N],
) -> Option<()> {
    let mut readings = [Reading::default(); N];
    let passes = decide_known(&known, &mut readings, driver.clock(), driver.process());
    let claim = |index: usize| {
        let (table, prepared, id) = known[index];
        let mut claim = Claim::new(Tag::of(&limits[index].limit), table, &prepared.rule, id, 1);
        claim.reading = readings[index];
        claim.outcome = Outcome::Charged;
        claim
    };
    let Exit { admission, block } = exit;
    match N {
        1 => *admission.claims.try_borrow_mut().ok()? = Claims::One(claim(0)),
        _ => {
            *admission.claims.try_borrow_mut().ok()? = Claims::Many(driver.fill(N, claim).ok()?, N)
        }
    }
    if passes != Some(true) {
        hand_over(admission, block, passes.is_some());
        return None;
    }
    admission.summary.set(Some(Summary {
        status: Status::Passed,
        zone: None,
        retry_after: None,
    }));
    Some(())
}

#[inline(always)]
fn find<'r>(driver: impl Driver<'r>, plain: &'r Plain) -> Option<Known<'r>> {
    let id = usual_id(driver, &plain.source, &plain.hasher)?;
    find_id(driver, plain, id)
}

#[inline(always)]
fn find_id<'r>(driver: impl Driver<'r>, plain: &'r Plain, id: u64) -> Option<Known<'r>> {
    let table = driver.table(&plain.zone)?;
    match driver.overrides(&plain.zone) {
        Some(overrides) if !overrides.surely_lacks(id) => None,
        _ => Some((table, &plain.prepared, id)),
    }
}

/// For claims that were not charged after all. If their readings refuse them, they need not be
/// decided again, so that a flood takes the lock once.
#[cold]
fn hand_over<'r>(admission: &Admission<'r>, block: &'r Block, have_readings: bool) {
    let mut verdict = Verdict::default();
    for claim in admission.claims.borrow_mut().iter_mut() {
        claim.outcome = Outcome::Uncharged;
        if have_readings && !claim.fits() {
            claim.outcome = Outcome::Exceeded;
            verdict.refused = true;
        }
    }
    if let [.., Step::Check(stage)] = block.steps(Phase::Preaccess, false) {
        admission.state.set(State::Identified(Check {
            stage,
            first: 0,
            verdict,
            waiting: None,
        }));
    }
}
