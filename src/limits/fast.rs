//! The fast path: a request's first stage, if its limits are fixed and local. Nearly every request
//! passes them, and most need no [`Ctx`] for that.

use super::ctx::Ctx;
use super::{Limits, Location, Zone, settle};
use crate::keyval::{self, KeyvalLayout, KeyvalZone};
use crate::memory::SharedTable;
use crate::nginx::{self, Blank, Brief, OutOfMemory, Request, Room, Shared};
use crate::queue::Queue;
use limit_id_limiter::abuse::AbuseCheck;
use limit_id_limiter::decide::fast;
use limit_id_policy::claim::{self, Claim, Steered};
use limit_id_policy::config::{AbuseTable, Block, Limit, Stage};
use limit_id_policy::identify::{Failure, Found, Reader, check_unconfirmed, steered_rule};
use limit_id_policy::settle::Duties;
use std::rc::Rc;

#[derive(Clone)]
pub struct Tag {
    limit: Rc<Limit>,
    pub queue: Option<Rc<Queue>>,
    steered: Option<Steered>,
}

/// A limit, and where its claims come from.
struct Line {
    limit: FastLimit,
    reader: Reader,
    memory: SharedTable,
    overrides: Option<Rc<KeyvalZone>>,
    /// For `distinct=`.
    values: Option<Reader>,
}

type FastLimit = fast::FastLimit<'static, Tag>;
pub type FastClaim<'r> = fast::FastClaim<'r, Tag>;

/// All that is kept of a request that passed, until something needs its context.
impl Brief for Limits {
    type Item<'r> = FastClaim<'r>;
}

/// For the stages that a request without an Idempotency-Key can start with.
#[derive(Default)]
pub struct Stages([FastStage; 5]);

#[derive(Default)]
struct FastStage {
    /// None unless all of the stage's limits can take the fast path.
    limits: Box<[Line]>,
    needs_ctx: bool,
    /// `None` if no request needs more than its key and its rule. Empty if every one does.
    keyvals: Option<Box<[Shared<KeyvalLayout>]>>,
}

pub enum Outcome<'r> {
    Passed,
    /// Nothing is charged. These are the stage's claims, or none if they are still to be found.
    Undecided(&'r [FastClaim<'r>]),
    Failed(&'r Limit, &'r Failure<'r>),
}

impl FastStage {
    #[inline]
    fn needs_abuse(&self, request: Request<'_>) -> bool {
        let has_entries = |keyval: &Shared<KeyvalLayout>| {
            keyval
                .get(request.cycle())
                .is_some_and(|keyval| !keyval.is_empty())
        };
        self.keyvals
            .as_ref()
            .is_some_and(|keyvals| keyvals.is_empty() || keyvals.iter().any(has_entries))
    }
}

impl Stages {
    pub fn new(block: &Block, zones: &[Rc<Zone>]) -> Self {
        let keyval_of = |limit: &Rc<Limit>| {
            zones[limit.zone.index]
                .overrides
                .as_ref()
                .map(|keyval_zone| keyval_zone.local.clone())
        };
        Self(
            [
                Stage::Early,
                Stage::Late,
                Stage::Return,
                Stage::Slots,
                Stage::Queued,
            ]
            .map(|stage| {
                let readers = Reader::for_zones(block.limits(stage).map(|limit| &limit.zone));
                let fast = |(limit, reader): (&Rc<Limit>, Reader)| {
                    let (rule, cost) = limit.plain_terms().filter(|_| !block.is_dry_run(limit))?;
                    let Zone {
                        memory,
                        queue,
                        overrides,
                        ..
                    } = &*zones[limit.zone.index];
                    let is_counted_by_queue = stage.is_queued()
                        && queue.as_ref().is_some_and(|queue| queue.terms.is_fair);
                    let tag = Tag {
                        limit: Rc::clone(limit),
                        queue: queue.clone(),
                        steered: None,
                    };
                    let (memory, overrides, values) = (
                        memory.clone(),
                        overrides.clone(),
                        Reader::for_values(&limit.zone),
                    );
                    let limit = FastLimit::new(tag, rule, cost).filter(|_| !is_counted_by_queue)?;
                    Some(Line {
                        limit,
                        reader,
                        memory,
                        overrides,
                        values,
                    })
                };
                let Some(limits) = block.limits(stage).zip(readers).map(fast).collect() else {
                    return FastStage::default();
                };
                FastStage {
                    limits,
                    needs_ctx: block.duties(stage) != Duties::default(),
                    keyvals: match block.limits(stage).any(|limit| limit.zone.checks_abuse()) {
                        true => Some(Box::default()),
                        false => Some(
                            block
                                .limits(stage)
                                .filter_map(keyval_of)
                                .collect::<Box<_>>(),
                        )
                        .filter(|it| !it.is_empty()),
                    },
                }
            }),
        )
    }
}

#[inline(always)]
pub fn pass<'r>(
    request: Request<'r>,
    blank: Option<Blank<'r>>,
    location: &'r Location,
    stage: Stage,
) -> Outcome<'r> {
    let Some(fast) = location
        .fast
        .0
        .get(stage as usize)
        .filter(|_| blank.is_some() || is_first_stage(request))
    else {
        return Outcome::Undecided(&[]);
    };
    let has_waiters = |line: &Line| {
        line.limit
            .tag
            .queue
            .as_ref()
            .is_some_and(|it| !it.is_idle(request.cycle()))
    };
    match &fast.limits[..] {
        limits if stage.is_queued() && limits.iter().any(has_waiters) => Outcome::Undecided(&[]),
        _ if fast.needs_abuse(request) => pass_with_abuse(request, fast, blank, stage),
        // A copy without loops.
        [limit] => pass_limits::<false>(request, std::slice::from_ref(limit), fast, blank, stage),
        [] => Outcome::Undecided(&[]),
        limits => pass_limits::<false>(request, limits, fast, blank, stage),
    }
}

fn is_first_stage(request: Request<'_>) -> bool {
    let is_fresh = |ctx: &Ctx<'_>| ctx.claim_count() == 0 && ctx.answer.get().is_none();
    request.brief::<Limits>().is_empty() && request.ctx::<Limits>().is_none_or(is_fresh)
}

#[cold]
fn pass_with_abuse<'r>(
    request: Request<'r>,
    fast: &'r FastStage,
    blank: Option<Blank<'r>>,
    stage: Stage,
) -> Outcome<'r> {
    pass_limits::<true>(request, &fast.limits, fast, blank, stage)
}

#[inline(always)]
fn pass_limits<'r, const HAS_ABUSE: bool>(
    request: Request<'r>,
    limits: &'r [Line],
    fast: &FastStage,
    blank: Option<Blank<'r>>,
    stage: Stage,
) -> Outcome<'r> {
    let Ok(mut claims) = request.pool().room_for(limits.len()) else {
        return Outcome::Undecided(&[]);
    };
    let mut latest = Found::Nothing;
    for line @ Line {
        limit,
        reader,
        memory,
        ..
    } in limits
    {
        match (
            reader.read(request, &mut latest),
            memory.get(request.cycle()),
        ) {
            (Found::One(id), Some(memory)) if HAS_ABUSE => {
                match line.with_abuse(request, FastClaim::new(limit, &memory.table, id)) {
                    Ok(claim) => claim.into_iter().for_each(|claim| claims.push(claim)),
                    Err(outcome) => return outcome,
                }
            }
            (Found::One(id), Some(memory)) => claims.push(FastClaim::new(limit, &memory.table, id)),
            (Found::Nothing, _) if !HAS_ABUSE || line.overrides.is_none() => {}
            (Found::Failed(failure), _) => return Outcome::Failed(&limit.tag.limit, failure),
            _ => return Outcome::Undecided(&[]),
        }
    }
    let claims = claims.into_slice();
    match blank.and_then(Blank::still).filter(|_| !fast.needs_ctx) {
        Some(blank) if fast::pass(claims, nginx::clock, nginx::process()) => {
            blank.leave_brief::<Limits>(claims)
        }
        Some(_) => return Outcome::Undecided(claims),
        None => return pass_in_ctx(request, claims, stage),
    }
    Outcome::Passed
}

const UNDECIDED: Outcome<'static> = Outcome::Undecided(&[]);

impl Line {
    /// `None` for a key that is `off`. Leaves a banned or blocked key, and a request that has no
    /// value or several, to the full decision.
    #[inline]
    fn with_abuse<'r>(
        &'r self,
        request: Request<'r>,
        mut claim: FastClaim<'r>,
    ) -> Result<Option<FastClaim<'r>>, Outcome<'r>> {
        let tag @ Tag { limit, .. } = &self.limit.tag;
        let overrides = keyval::overrides(request.cycle(), self.overrides.as_ref());
        overrides
            .map_or(Ok(()), |it| check_unconfirmed(request, &limit.zone, it))
            .or(Err(UNDECIDED))?;
        if let Some(given) = overrides.and_then(|it| it.of(claim.id)) {
            let Some((rule, steered)) =
                steered_rule(request, limit, (claim.id, &given)).or(Err(UNDECIDED))?
            else {
                return Ok(None);
            };
            let own = FastLimit::new(
                Tag {
                    steered: Some(steered),
                    ..tag.clone()
                },
                rule,
                self.limit.cost(),
            );
            claim.limit = own
                .and_then(|own| request.pool().keep(own).ok())
                .ok_or(UNDECIDED)?;
        }
        if limit.zone.checks_abuse() {
            claim.abuse = Some(abuse(request, limit, self.values.as_ref(), claim.id)?);
        }
        Ok(Some(claim))
    }
}

fn abuse<'r>(
    request: Request<'r>,
    limit: &'r Limit,
    values: Option<&'r Reader>,
    id: u64,
) -> Result<&'r AbuseCheck<'r>, Outcome<'r>> {
    let pool = request.pool();
    let table = |which| {
        Zone::of(request, &limit.zone)
            .abuse_table(request.cycle(), which)
            .map(|it| &it.table)
            .ok_or(UNDECIDED)
    };
    let ban = limit
        .zone
        .ban
        .map(|ban| table(AbuseTable::Bans).map(|bans| (ban, bans)))
        .transpose()?;
    let values = match values.map(|reader| reader.read(request, &mut Found::Nothing)) {
        None => None,
        Some(Found::One(id)) => Some((
            std::slice::from_ref(&*pool.put(id.into()).or(Err(UNDECIDED))?),
            table(AbuseTable::Values)?,
        )),
        Some(Found::Failed(failure)) => return Err(Outcome::Failed(limit, failure)),
        Some(_) => return Err(UNDECIDED),
    };
    let abuse = &*pool
        .put(AbuseCheck {
            ban,
            values,
            ..AbuseCheck::default()
        })
        .or(Err(UNDECIDED))?;
    if abuse.is_banned(id, nginx::clock().wall) {
        Err(UNDECIDED)
    } else {
        Ok(abuse)
    }
}

fn pass_in_ctx<'r>(
    request: Request<'r>,
    claims: &'r mut [FastClaim<'r>],
    stage: Stage,
) -> Outcome<'r> {
    let block = &request.loc_conf::<Limits>().block;
    let prepare = || -> Result<_, OutOfMemory> {
        let (
            ctx,
            Duties {
                adds_headers,
                needs_status,
                ..
            },
        ) = (request.ctx_or_new::<Limits>()?, block.duties(stage));
        settle::arrange(request, ctx, block, stage)?;
        // Slots are freed from the brief.
        Ok((
            ctx,
            (adds_headers || needs_status)
                .then(|| request.pool().room_for(claims.len()))
                .transpose()?,
        ))
    };
    match prepare()
        .ok()
        .filter(|_| fast::pass(claims, nginx::clock, nginx::process()))
    {
        Some((ctx, Some(room))) => ctx.start_with(room, claims),
        Some((_, None)) => request.leave_brief::<Limits>(claims),
        None => return Outcome::Undecided(claims),
    }
    Outcome::Passed
}

#[inline]
pub fn full_claims<'r>(
    claims: &[FastClaim<'r>],
    mut room: Room<'r, Claim<'r>>,
) -> &'r mut [Claim<'r>] {
    for claim in claims {
        let Tag { limit, steered, .. } = &claim.limit.tag;
        room.push(claim.claim(claim::Tag {
            steered: steered.as_ref(),
            ..claim::Tag::of(limit)
        }));
    }
    room.into_slice()
}
