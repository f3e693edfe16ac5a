//! Decides a log's requests with the module's own admission, on the log's clock.

mod job;
mod queue;
pub mod tally;
pub mod zones;

use crate::Result;
use crate::gaps::Gap;
use crate::log::format::{Format, Record, milliseconds};
use crate::request::{Confirmed, Request};
use crate::route::Router;
use crate::site::Site;
use crate::sources::{Known, Sources};
use bumpalo::Bump;
use job::{Ask, Job};
use limit_id_limiter::abuse::forgive;
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::clock::{Clock, DAY};
use limit_id_limiter::decide::{amend, decide};
use limit_id_limiter::lock::Process;
use limit_id_limiter::stats::Status;
use limit_id_policy::View;
use limit_id_policy::claim::{self, Claim, by_limit, last_to_clear, renew_for_turn};
use limit_id_policy::config::{self, Stage};
use limit_id_policy::identify::{Caller, Ids, is_true, sent_ids};
use limit_id_policy::settle::{Occasion, is_cancelled};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use tally::Counts;
use zones::Zone;

const PROCESS: Process = Process::among_the_living(1);

/// A request's `$limit_id_status` and `$limit_id_name`.
pub type Verdict = Option<(Status, Option<&'static config::Zone>)>;

/// Of those at one time, ends come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    End,
    /// It is called to a slot or displaced, or its time in the queue is up.
    Turn,
    DelayEnds,
}

pub struct Replay {
    pub site: &'static Site,
    sources: &'static Sources,
    router: Router,
    pub zones: Vec<Zone>,
    /// Then it refuses nobody, and notes what each caller needs.
    is_lifted: bool,
    arena: Bump,
    confirmed: Confirmed,
    jobs: Vec<Job>,
    spare_jobs: Vec<usize>,
    /// Each with its time, and its job's number and place.
    events: BinaryHeap<Reverse<(u64, Event, u64, usize)>>,
    pub start: u64,
    pub now: u64,
    pub counts: Counts,
    /// With their records' numbers, for the caller to take.
    pub verdicts: Vec<(u64, Verdict)>,
    gaps: [Gap; 4],
}

impl Replay {
    pub fn new(
        site: &'static Site,
        format: &'static Format,
        server: Option<&str>,
        is_lifted: bool,
    ) -> Result<Self> {
        let sources = Sources::new(site, format);
        let zones = site
            .linked
            .zones
            .iter()
            .filter(|zone| zone.reserves_for.is_none())
            .map(|zone| Zone::new(sources, zone));
        let gaps = [
            "The request is junk, which nginx answers before any limit.",
            "The line comes too long after its request began, so it is replayed late. Raise --longest.",
            "The request was refused when it was logged, and passes here. So the log lacks what the application would have answered, and when.",
            "A zone is full, and forgets keys or turns them away. Give it more memory.",
        ];
        let (arena, confirmed, jobs, spare_jobs, events, start, now, counts, verdicts) =
            Default::default();
        let (router, zones) = (
            Router::new(sources, server)?,
            zones.collect::<Option<_>>().ok_or("a zone is too small")?,
        );
        let gaps = gaps.map(|text| site.gaps.add(text.to_owned()));
        Ok(Self {
            site,
            sources,
            router,
            zones,
            is_lifted,
            arena,
            confirmed,
            jobs,
            spare_jobs,
            events,
            start,
            now,
            counts,
            verdicts,
            gaps,
        })
    }

    fn clock(&self) -> Clock {
        Clock {
            steady: self.now - self.start + DAY,
            wall: self.now,
        }
    }

    fn schedule(&mut self, time: u64, job: usize, event: Event) {
        self.events
            .push(Reverse((time, event, self.jobs[job].number, job)));
    }

    pub fn run_until(&mut self, end: u64) {
        while let Some(&Reverse((time, event, number, job))) =
            self.events.peek().filter(|next| next.0.0 <= end)
        {
            self.events.pop();
            self.now = self.now.max(time);
            match event {
                _ if self.jobs[job].number != number => {}
                Event::End => self.end(job),
                Event::Turn if self.jobs[job].waiting.is_none() => {}
                Event::Turn if !self.decide_stage(job, Stage::Queued) => {}
                Event::Turn | Event::DelayEnds => self.go_on(job),
            }
        }
    }

    /// Gives its path, if that is wanted.
    pub fn add(&mut self, record: &Record, wants_path: bool) -> Vec<u8> {
        self.start = if self.start == 0 {
            record.start
        } else {
            self.start
        };
        self.run_until(record.start);
        let (site, [junk, late, ..]) = (self.site, self.gaps);
        site.gaps.request.set(record.number);
        (record.start < self.now).then(|| site.gaps.touch(late));
        self.now = self.now.max(record.start);
        self.arena.reset();
        let Some(request) = Request::new(self.sources, record, &self.arena, &self.confirmed) else {
            site.gaps.touch(junk);
            self.verdicts.push((record.number, None));
            return b"-".to_vec();
        };
        let index = self.spare_jobs.pop().unwrap_or(self.jobs.len());
        self.jobs
            .resize_with(self.jobs.len().max(index + 1), Job::default);
        let (job, path) = (
            &mut self.jobs[index],
            if wants_path {
                request.path().to_vec()
            } else {
                Vec::new()
            },
        );
        let was = |verdict: &[u8]| {
            self.sources
                .verdicts
                .iter()
                .any(|&column| record.written(column) == verdict)
        };
        let waited = milliseconds(request.logged(Known::Wait)).unwrap_or(0);
        (job.number, job.start, job.duration) = (
            record.number,
            self.now,
            (record.end - record.start).saturating_sub(waited),
        );
        (job.answer, job.was_delayed) = (request.status(), waited == 0 && was(b"DELAYED"));
        job.was_refused = was(b"REJECTED") || job.answer == 429 && self.sources.verdicts.is_empty();
        self.router.follow(request, |scope, returns| {
            job.meet(request, (scope, returns), &mut self.zones, self.is_lifted);
            for (name, condition) in scope
                .confirms
                .iter()
                .filter(|_| request.method() != b"OPTIONS")
            {
                let is_accepted = (200..300).contains(&job.answer)
                    && condition.is_none_or(|it| is_true(request.variable(it)));
                if let Some(key) = site
                    .keys
                    .named(name)
                    .filter(|_| is_accepted || job.answer == 401)
                    && let Ok(Ids::One(id)) = sent_ids(
                        Caller {
                            request,
                            hasher: &self.sources.hasher,
                        },
                        key,
                    )
                {
                    job.confirmations.push((
                        (key.index, id),
                        if is_accepted { record.end + DAY } else { 0 },
                    ));
                }
            }
        });
        self.go_on(index);
        path
    }

    /// Through its stages, until it must wait or is answered.
    fn go_on(&mut self, index: usize) {
        self.site.gaps.request.set(self.jobs[index].number);
        while let Some((block, ask)) = self.jobs[index].asks.pop_front() {
            let job = &mut self.jobs[index];
            match ask {
                Ask::Claim(claim) if !block.excuses(&job.claims[..job.open], claim.tag.limit) => {
                    job.claims.push(claim)
                }
                Ask::Claim(claim) => self.release(&claim),
                Ask::Fails(limit) if block.excuses(&job.claims[..job.open], limit) => {}
                Ask::Fails(limit) => {
                    let status = if block.is_dry_run(limit) {
                        Status::RejectedDryRun
                    } else {
                        Status::Rejected
                    };
                    job.raise(status, Some(&limit.zone));
                    let tally = &mut self.zones[limit.zone.index].tally;
                    tally.counts.add(status);
                    tally.chart.add(self.now - self.start, 1);
                    if status == Status::Rejected {
                        return self.close(index, &[Occasion::Refused]);
                    }
                }
                Ask::Decide(stage) if !self.decide_stage(index, stage) => return,
                Ask::Decide(_) => {}
            }
        }
        let job = &self.jobs[index];
        (job.was_refused && !job.claims.is_empty()).then(|| self.site.gaps.touch(self.gaps[2]));
        let is_settled_later = |claim: &Claim<'_>| {
            let limit = claim.tag.limit;
            limit.is_concurrency()
                || limit.needs_status()
                || job.notes[claim.tag.receipt as usize].final_cost.is_some()
        };
        match job.claims.iter().any(is_settled_later) || !job.confirmations.is_empty() {
            true => self.schedule(
                if job.was_delayed { job.start } else { self.now } + job.duration,
                index,
                Event::End,
            ),
            false => self.close(index, &[]),
        }
    }

    /// Whether the request goes on at once.
    fn decide_stage(&mut self, index: usize, stage: Stage) -> bool {
        let (clock, job) = (self.clock(), &mut self.jobs[index]);
        for claim in job.claims[job.open..]
            .iter_mut()
            .filter(|_| stage.is_queued())
        {
            renew_for_turn(claim, claim.rule);
        }
        let verdict = decide(&mut job.claims[job.open..], clock, PROCESS);
        if stage.is_queued() && verdict.refused && self.wait(index) {
            return false;
        }
        stage.is_queued().then(|| self.end_wait(index));
        let delay = self.count(index, stage != Stage::Return);
        if verdict.refused {
            self.close(index, &[Occasion::Refused]);
        } else if delay > 0 {
            self.schedule(self.now + delay, index, Event::DelayEnds);
        }
        !verdict.refused && delay == 0
    }

    /// For a stage that is decided. Gives its delay.
    fn count(&mut self, index: usize, may_delay: bool) -> u64 {
        let job = &mut self.jobs[index];
        let (claims, open) = (std::mem::take(&mut job.claims), job.open);
        let delay = |claim: &Claim<'_>| if may_delay { claim.delay() } else { 0 };
        let status = |claim: &Claim<'_>| claim::status(claim, may_delay);
        for of_limit in by_limit(&claims[open..]) {
            let zone = &mut self.zones[of_limit[0].tag.limit.zone.index];
            zone.tally
                .counts
                .add(of_limit.iter().map(status).max().unwrap_or(Status::Passed));
            of_limit
                .iter()
                .any(Claim::is_refused)
                .then(|| zone.tally.chart.add(self.now - self.start, 1));
            for claim in of_limit {
                let note = &job.notes[claim.tag.receipt as usize];
                let caller = &mut zone.tally.callers[note.caller];
                caller.first_refused = if claim.is_refused() && caller.first_refused == 0 {
                    self.now
                } else {
                    caller.first_refused
                };
                caller.counts.add(status(claim));
                (claim.evicts || claim.outcome == Outcome::Full)
                    .then(|| self.site.gaps.touch(self.gaps[3]));
                if self.is_lifted {
                    let peak = zone.plans[note.plan].peaks.entry(note.caller).or_default();
                    *peak =
                        (claim.reading.spent.div_ceil(claim.rule.unit()) + claim.needs).max(*peak);
                }
            }
        }
        let stage = &claims[open..];
        if let Some(worst) = stage
            .iter()
            .max_by_key(|claim| (status(claim), delay(claim)))
        {
            let named = if worst.is_refused() {
                &stage[last_to_clear(stage, worst.dry_run).unwrap_or(0)]
            } else {
                worst
            };
            job.raise(
                status(worst),
                (status(worst) != Status::Passed).then_some(&named.tag.limit.zone),
            );
        }
        let longest = stage
            .iter()
            .filter(|claim| !claim.dry_run)
            .map(delay)
            .max()
            .unwrap_or(0);
        (job.open, job.claims) = (claims.len(), claims);
        longest
    }

    fn end(&mut self, index: usize) {
        let (clock, job) = (self.clock(), &mut self.jobs[index]);
        for (credential, until) in job.confirmations.drain(..) {
            _ = if until > 0 {
                self.confirmed.insert(credential, until)
            } else {
                self.confirmed.remove(&credential)
            };
        }
        let answered = Occasion::Answered(job.answer);
        for claim in job
            .claims
            .iter_mut()
            .filter(|claim| !is_cancelled(claim, answered))
        {
            let (note, zone) = (
                &job.notes[claim.tag.receipt as usize],
                &self.zones[claim.tag.limit.zone.index],
            );
            note.final_cost
                .inspect(|&cost| amend(claim, cost, clock, PROCESS));
            note.forgives.then(|| {
                forgive(
                    [zone.table].into_iter(),
                    zone.abuse_tables,
                    claim.id,
                    clock,
                    PROCESS,
                )
            });
        }
        self.close(index, &[answered, Occasion::Ended]);
    }

    /// Takes back the charges that the occasions cancel, and gives the verdict.
    fn close(&mut self, index: usize, occasions: &[Occasion]) {
        let mut claims = std::mem::take(&mut self.jobs[index].claims);
        for mut claim in claims.drain(..) {
            if occasions
                .iter()
                .any(|&occasion| is_cancelled(&claim, occasion))
            {
                amend(&mut claim, 0, self.clock(), PROCESS);
                self.change_queue(claim.tag.limit.zone.index, claim.id, |locked| {
                    claim.tag.place.map(|place| locked.leave(place))
                });
            }
            self.release(&claim);
        }
        while let Some((_, ask)) = self.jobs[index].asks.pop_front() {
            if let Ask::Claim(claim) = ask {
                self.release(&claim);
            }
        }
        let job = &mut self.jobs[index];
        job.status.inspect(|&(status, _)| self.counts.add(status));
        self.verdicts.push((job.number, job.status.take()));
        job.notes.clear();
        job.confirmations.clear();
        (job.number, job.claims, job.open) = (u64::MAX, claims, 0);
        self.spare_jobs.push(index);
    }

    fn release(&mut self, claim: &Claim<'static>) {
        claim
            .abuse
            .inspect(|abuse| self.zones[claim.tag.limit.zone.index].return_abuse(abuse));
    }
}
