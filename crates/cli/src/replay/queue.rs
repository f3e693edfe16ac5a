//! Waiting for a slot, in the limiter's own queue.

use super::{Event, PROCESS, Replay};
use limit_id_limiter::claim::Outcome;
use limit_id_limiter::queue::{Locked, Place, Waiter};
use limit_id_policy::claim::{is_hopeless, note_dry_waits};
use limit_id_policy::report::Spending;
use std::num::NonZero;

impl Replay {
    fn waiter(&self, job: usize, index: usize, ticket: u64) -> Waiter {
        let (job, claim) = (&self.jobs[job], &self.jobs[job].claims[index]);
        let (identity, weight) = job.notes[claim.tag.receipt as usize].fair;
        Waiter {
            key: claim.id,
            limit: NonZero::new(claim.rule.capacity()),
            identity,
            weight,
            ticket,
        }
    }

    /// Then calls waiters to the key's free slots.
    pub(super) fn change_queue<R>(
        &mut self,
        zone: usize,
        key: u64,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R> {
        let (zone, clock) = (&self.zones[zone], self.clock());
        let ((result, news), _) = zone.queue.as_ref()?.0.with(PROCESS, |locked| {
            let result = work(locked);
            locked.call(key, Spending::of(zone.table.get(key, clock), clock).spent);
            (result, locked.take_news())
        });
        let woken: Vec<_> = news
            .iter()
            .filter_map(|place| zone.waiters.get(place).copied())
            .collect();
        woken
            .into_iter()
            .for_each(|job| self.schedule(self.now, job, Event::Turn));
        Some(result)
    }

    /// For a queued stage that was refused. `false` if waiting cannot help.
    pub(super) fn wait(&mut self, job: usize) -> bool {
        let (it, now) = (&self.jobs[job], self.now);
        let Some(index) = (it.open..it.claims.len())
            .find(|&index| it.claims[index].is_refused() && !it.claims[index].dry_run)
        else {
            return false;
        };
        let (claim, (since, ticket)) = (
            it.claims[index],
            it.waiting
                .unwrap_or((now, now << 20 | it.number & 0xf_ffff)),
        );
        let zone = claim.tag.limit.zone.index;
        let Some(line) = claim
            .tag
            .limit
            .queue
            .as_ref()
            .filter(|_| !is_hopeless(&claim))
        else {
            return false;
        };
        let is_displaced = |(_, place): (usize, Place)| {
            self.zones[zone].queue.as_ref().is_some_and(|(queue, _)| {
                queue.with(PROCESS, |it| it.state(place)).0
                    == limit_id_limiter::queue::State::Displaced
            })
        };
        if now >= since + line.time
            || it
                .turn
                .filter(|turn| turn.0 == zone)
                .is_some_and(is_displaced)
        {
            return false;
        }
        match it.turn {
            Some((its_zone, place)) if its_zone == zone => {
                _ = self.change_queue(zone, claim.id, |locked| locked.put_back(place))
            }
            _ => {
                self.leave_queue(job);
                let waiter = self.waiter(job, index, ticket);
                let Some(place) = self
                    .change_queue(zone, claim.id, |locked| locked.join(waiter))
                    .flatten()
                else {
                    return false;
                };
                self.zones[zone].waiters.insert(place, job);
                (self.jobs[job].turn, self.jobs[job].waiting) =
                    (Some((zone, place)), Some((since, ticket)));
                self.change_queue(zone, claim.id, |locked| locked.trim(place, line.max_queue));
                self.schedule(since + line.time, job, Event::Turn);
            }
        }
        self.jobs[job].claims[index].tag.has_waited = true;
        true
    }

    /// As a queued stage ends. With `fair=`, the queue counts who holds its slots.
    pub(super) fn end_wait(&mut self, job: usize) {
        let open = self.jobs[job].open;
        note_dry_waits(&mut self.jobs[job].claims[open..]);
        for index in open..self.jobs[job].claims.len() {
            let (claim, waiter) = (
                self.jobs[job].claims[index],
                self.waiter(job, index, self.now << 20),
            );
            let zone = claim.tag.limit.zone.index;
            let terms = self.zones[zone]
                .queue
                .as_ref()
                .map(|(_, terms)| *terms)
                .filter(|terms| terms.is_fair);
            if let Some(terms) =
                terms.filter(|_| !claim.dry_run && claim.outcome == Outcome::Charged)
            {
                self.jobs[job].claims[index].tag.place = self
                    .change_queue(zone, claim.id, |it| it.hold(waiter, terms.max_queue))
                    .flatten();
            }
        }
        self.leave_queue(job);
        self.jobs[job].waiting = None;
    }

    fn leave_queue(&mut self, job: usize) -> Option<()> {
        let (zone, place) = self.jobs[job].turn.take()?;
        let key = self.jobs[job]
            .claims
            .iter()
            .rfind(|claim| claim.tag.limit.zone.index == zone)?
            .id;
        self.zones[zone].waiters.remove(&place);
        self.change_queue(zone, key, |locked| locked.leave(place))
    }
}
