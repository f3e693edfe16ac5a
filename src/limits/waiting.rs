//! The stage of the lines with `queue=`: deciding it again each time that the request's turn comes.
//!
//! A request waits in one queue at a time, and holds no slot of any other meanwhile.

use super::ctx::{Ctx, OpenStage};
use super::{Limits, Zone, settle, stage, stored};
use crate::log;
use crate::nginx::{self, Interest, Request, Step};
use crate::queue::Queue;
use limit_id_limiter::claim::{Outcome, Reading};
use limit_id_limiter::decide::Verdict;
use limit_id_limiter::queue::{Ending, Locked, State, Waiter};
use limit_id_limiter::rule::Rule;
use limit_id_limiter::stats::Status;
use limit_id_policy::claim::{Claim, is_hopeless, note_dry_waits, renew_for_turn};
use limit_id_policy::config::{Counted, Queueing};
use limit_id_policy::settle::Occasion;
use std::cell::Cell;
use std::num::NonZero;
use std::rc::Rc;

/// A request that needs two busy zones could go back and forth between them for ever. After so many
/// moves it keeps its turn in one while it waits in the other.
const MAX_MOVES: u8 = 2;

/// A queued stage that is not decided yet.
pub struct Waiting {
    /// The index of its first claim.
    start: Cell<usize>,
    since: u64,
    /// From the first queue that it has joined, and 0 before.
    ticket: Cell<u64>,
    /// From one queue to another.
    moves: Cell<u8>,
}

/// A claim's queue, and what its line says.
#[derive(Clone, Copy)]
struct Line<'r>(&'r Rc<Queue>, &'r Queueing);

impl Line<'_> {
    fn follows_zone(self, claim: &Claim<'_>) -> bool {
        self.1.follows_zone && claim.tag.steered.is_none()
    }
}

fn line_of<'r>(request: Request<'r>, claim: &Claim<'r>) -> Option<Line<'r>> {
    let limit = claim.tag.limit;
    Zone::of(request, &limit.zone)
        .queue
        .as_ref()
        .zip(limit.queue.as_ref())
        .map(|(queue, it)| Line(queue, it))
}

pub fn begin<'r>(request: Request<'r>, ctx: &'r Ctx<'r>, start: usize) -> Result<OpenStage, Step> {
    let waiting = Waiting {
        start: Cell::new(start),
        since: nginx::clock().steady,
        ticket: Cell::new(0),
        moves: Cell::new(0),
    };
    let waiting = &*request.pool().put(waiting)?;
    ctx.waiting.set(Some(waiting));
    go_on(request, ctx, waiting)
}

pub fn go_on<'r>(
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    waiting: &'r Waiting,
) -> Result<OpenStage, Step> {
    let attempt = Attempt {
        request,
        ctx,
        waiting,
    };
    attempt.run().inspect_err(|step| {
        if !matches!(step, Step::Park(_)) {
            attempt.end(Ending::Left);
        }
    })
}

/// For a request that ends while it may still be waiting.
#[cold]
pub fn abandon<'r>(request: Request<'r>, ctx: &'r Ctx<'r>) {
    if let Some(waiting) = ctx.waiting.get() {
        ctx.pending.take();
        Attempt {
            request,
            ctx,
            waiting,
        }
        .end(Ending::Left);
        settle::cancel(request, ctx, Occasion::Refused);
    }
}

/// After a claim's slot was freed.
#[inline]
pub fn hand_on(request: Request<'_>, claim: &mut Claim<'_>) {
    if let Some(queue) = &Zone::of(request, &claim.tag.limit.zone).queue
        && (claim.tag.place.is_some() || !queue.is_idle(request.cycle()))
    {
        queue.hand_on(request.cycle(), claim.id, claim.tag.place.take());
    }
}

#[derive(Clone, Copy)]
struct Attempt<'r> {
    request: Request<'r>,
    ctx: &'r Ctx<'r>,
    waiting: &'r Waiting,
}

impl<'r> Attempt<'r> {
    fn run(self) -> Result<OpenStage, Step> {
        let Self {
            request,
            ctx,
            waiting,
        } = self;
        let open = match ctx.pending.take() {
            Some(pending) => stored::resume(request, ctx, pending)?,
            None => match self.first_without_turn() {
                Some(index) => return self.wait_for(index),
                None => self
                    .renew_claims()
                    .and_then(|()| stage::decide(request, ctx, waiting.start.get()))?,
            },
        };
        if !open.verdict.refused
            || self
                .find_map(|_, claim, _| is_hopeless(claim).then_some(()))
                .is_some()
        {
            self.end(if open.verdict.refused {
                Ending::Left
            } else {
                Ending::Served
            });
            return Ok(open);
        }
        let awaited = self.find_map(|index, claim, line| {
            claim.is_refused().then_some(())?;
            match claim.tag.place {
                Some(place) => {
                    _ = line
                        .0
                        .change(request.cycle(), claim.id, |locked| locked.put_back(place))
                }
                None => self.join(claim, line),
            }
            Some(index)
        });
        awaited.map_or(Err(Step::Fail(500)), |index| self.wait_for(index))
    }

    /// Runs `work` on the stage's claims that may have to wait, until it gives a value.
    fn find_map<R>(
        self,
        mut work: impl FnMut(usize, &mut Claim<'r>, Line<'r>) -> Option<R>,
    ) -> Option<R> {
        self.ctx.with_claims(|claims| {
            let of_stage = claims.iter_mut().enumerate().skip(self.waiting.start.get());
            of_stage
                .filter(|(_, claim)| !claim.dry_run)
                .find_map(|(index, claim)| {
                    line_of(self.request, claim).and_then(|line| work(index, claim, line))
                })
        })
    }

    fn each(self, mut work: impl FnMut(usize, &mut Claim<'r>, Line<'r>)) {
        self.find_map(|index, claim, line| {
            work(index, claim, line);
            None::<()>
        });
    }

    fn state(self, claim: &Claim<'r>, line: Line<'r>) -> State {
        let state = claim.tag.place.and_then(|place| {
            line.0
                .with(self.request.cycle(), |locked| locked.state(place))
        });
        state.unwrap_or(State::Displaced)
    }

    /// Joins each queue where others wait for the same slots, so that it overtakes nobody.
    fn first_without_turn(self) -> Option<usize> {
        let (cycle, lacks_turn) = (self.request.cycle(), |claim: &Claim<'r>, line| {
            self.state(claim, line) != State::Called
        });
        let awaited = self.find_map(|index, claim, line| {
            (claim.tag.place.is_some() && lacks_turn(claim, line)).then_some(index)
        });
        awaited.or_else(|| {
            self.find_map(|index, claim, line| {
                let may_go_first = claim.tag.place.is_some()
                    || claim.rule.capacity() == 0
                    || line.0.is_idle(cycle);
                (!may_go_first && line.0.with(cycle, |locked| locked.has_line(claim.id))?)
                    .then(|| self.join(claim, line))?;
                lacks_turn(claim, line).then_some(index)
            })
        })
    }

    /// Turns are kept in one order, so that no two requests wait for each other. A caller's own
    /// zone comes first, where a slot that idles costs nobody else.
    fn give_up_turns(self, awaited: usize) {
        let rank = |claim: &Claim<'r>| {
            let zone = &*claim.tag.limit.zone;
            (
                matches!(zone.counted, Counted::Constant(_)),
                zone.lock_order(),
                claim.id,
            )
        };
        let (moves, of_awaited) = (
            self.waiting.moves.get(),
            self.ctx.with_claims(|claims| rank(&claims[awaited])),
        );
        self.each(|index, claim, _| {
            claim.outcome = Outcome::Uncharged;
            if index != awaited
                && claim.tag.place.is_some()
                && (moves < MAX_MOVES || rank(claim) > of_awaited)
            {
                self.waiting.moves.set(moves.saturating_add(1));
                hand_on(self.request, claim);
            }
        });
    }

    fn waiter(self, claim: &Claim<'r>, line: Line<'r>, locked: &mut Locked<'_, '_>) -> Waiter {
        if self.waiting.ticket.get() == 0 {
            self.waiting.ticket.set(locked.ticket(self.waiting.since));
        }
        let (identity, weight) = claim.tag.fair.copied().unwrap_or((0, 1));
        let limit = NonZero::new(claim.rule.capacity()).filter(|_| !line.follows_zone(claim));
        Waiter {
            key: claim.id,
            limit,
            identity,
            weight,
            ticket: self.waiting.ticket.get(),
        }
    }

    fn join(self, claim: &mut Claim<'r>, line: Line<'r>) {
        let cycle = self.request.cycle();
        let join = |locked: &mut Locked<'_, '_>| {
            let waiter = self.waiter(claim, line, locked);
            self.request.observe::<Limits>(Interest::End).ok()?;
            locked.join(waiter)
        };
        claim.tag.place = line.0.change(cycle, claim.id, join).flatten();
        claim.tag.place.and_then(|place| {
            line.0
                .with(cycle, |locked| locked.trim(place, line.1.max_queue))
        });
    }

    /// Undecided again, and under the limit that the zone has now.
    fn renew_claims(self) -> Result<(), Step> {
        self.ctx.with_claims(|claims| {
            for claim in &mut claims[self.waiting.start.get()..] {
                let line = line_of(self.request, claim).filter(|line| line.follows_zone(claim));
                let limit = line.and_then(|line| line.0.limit(self.request.cycle()));
                let rule = match limit.filter(|&limit| limit != claim.rule.capacity()) {
                    Some(limit) => self.request.pool().put(Rule::Concurrency(limit))?,
                    None => claim.rule,
                };
                renew_for_turn(claim, rule);
                claim.tag.receipt = 0;
            }
            Ok(())
        })
    }

    /// Parks the request for this claim's turn, or refuses it.
    fn wait_for(self, awaited: usize) -> Result<OpenStage, Step> {
        let Self {
            request, waiting, ..
        } = self;
        self.give_up_turns(awaited);
        let (waker, now) = (request.waker()?, nginx::clock());
        let time_left = self.find_map(|index, claim, line| {
            (index == awaited).then_some(())?;
            claim.tag.has_waited = true;
            let ending = match (
                self.state(claim, line),
                (waiting.since + line.1.time).saturating_sub(now.steady),
            ) {
                (State::Displaced, _) => Ending::Displaced,
                (_, 0) => Ending::TimedOut,
                (_, time_left) => {
                    return claim
                        .tag
                        .place
                        .map(|place| line.0.watch(place, waker.clone()))
                        .map(|()| Ok(time_left));
                }
            };
            claim.outcome = Outcome::Exceeded;
            claim.reading = Reading {
                spent: claim.rule.capacity(),
                window_end: 0,
                now: now.wall,
            };
            Some(Err(ending))
        });
        match time_left.unwrap_or(Err(Ending::Left)) {
            Ok(time_left) => {
                self.give_up_earlier_slots();
                Err(Step::wait(time_left))
            }
            Err(ending) => {
                self.end(ending);
                Ok(OpenStage {
                    start: waiting.start.get(),
                    verdict: Verdict::REFUSED,
                })
            }
        }
    }

    /// Those of queued zones in an earlier location join this stage, and are taken again with it.
    fn give_up_earlier_slots(self) {
        let is_held = |claim: &Claim<'_>| {
            claim.tag.limit.queue.is_some() && claim.outcome == Outcome::Charged
        };
        let (start, ctx) = (&self.waiting.start, self.ctx);
        let kept = ctx.with_claims(|claims| {
            claims[..start.get()].sort_by_key(is_held);
            claims[..start.get()].partition_point(|claim| !is_held(claim))
        });
        if start.replace(kept) != kept {
            settle::cancel_from(self.request, ctx, kept, |_| true);
            ctx.with_claims(|claims| {
                claims[kept..].sort_by_key(|claim| (claim.tag.limit.zone.lock_order(), claim.id))
            });
        }
    }

    fn end(self, ending: Ending) {
        let Self {
            request,
            ctx,
            waiting,
        } = self;
        let (cycle, waited) = (
            request.cycle(),
            nginx::clock().steady.saturating_sub(waiting.since),
        );
        ctx.waiting.set(None);
        ctx.with_claims(|claims| {
            note_dry_waits(&mut claims[waiting.start.get()..]);
            if claims[waiting.start.get()..]
                .iter()
                .any(|claim| claim.tag.has_waited && !claim.dry_run)
            {
                ctx.waited.update(|earlier| earlier + waited);
            }
        });
        self.each(|_, claim, line @ Line(queue, _)| {
            if claim.tag.has_waited {
                queue.note(cycle, ending, waited);
                ctx.raise_status(Status::Delayed, Some(&claim.tag.limit.zone), None);
            }
            let (turn, is_counted) = (claim.tag.place.take(), queue.terms.is_fair && claim.outcome == Outcome::Charged);
            if turn.is_none() && !is_counted {
                return;
            }
            let holding = queue.change(cycle, claim.id, |locked| {
                let waiter = self.waiter(claim, line, locked);
                let holding = is_counted.then(|| locked.hold(waiter, queue.terms.max_queue)).flatten();
                turn.inspect(|&turn| queue.forget(locked, turn));
                holding
            });
            claim.tag.place = holding.flatten();
            if is_counted && claim.tag.place.is_none() {
                let message =
                    "its queue cannot count who holds all the slots, so fair= is inexact; give it more memory";
                log::fault(request, Some(&claim.tag.limit.zone), format_args!("{message}"));
            }
        });
    }
}
