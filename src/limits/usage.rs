//! `report_size=`: as a request ends, its key's count is copied into the zone's keyval of usage.
//!
//! For a stored zone that takes three calls, so a worker gathers keys while one round of them is
//! under way.

use super::Zone;
use crate::keyval::KeyvalZone;
use crate::nginx::{self, Request};
use crate::store::{self, StoredZone};
use crate::task;
use limit_id_limiter::{
    claim::{self, Outcome, Reading},
    clock::SECOND,
    decide::{Verdict, decide},
    keyval::{KeyUsage, KeyvalEntry, Subject, WindowUsage},
    rule::{Calendar, Rule},
};
use limit_id_policy::claim::Claim;
use limit_id_policy::identify::kept_label;
use limit_id_store::keyval::{Swap, Swapped};
use limit_id_store::{CallError, StoredClaim};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

const MAX_WAITING: usize = 50_000;
const KEYS_A_ROUND: usize = 100;
/// Of those that are not full.
const ROUNDS_A_TICK: u32 = 100;
/// A store counts a lease's blocks as spent until they return.
const LEASES_RETURN: u64 = 2 * SECOND;

pub struct Reporter {
    pub keyval_zone: Rc<KeyvalZone>,
    calendar: &'static Calendar,
    /// Each entry holds a key's usage as its latest request left it.
    waiting: RefCell<BTreeMap<u64, KeyvalEntry>>,
    /// With when to copy them once more.
    leased: RefCell<BTreeMap<u64, (u64, KeyvalEntry)>>,
    rounds: Cell<u32>,
    is_sending: Cell<bool>,
}

#[inline]
pub fn note<'r>(request: Request<'r>, claims: &[Claim<'r>], is_refused: bool) {
    for claim in claims {
        let config = &*claim.tag.limit.zone;
        // A flood of refusals must not reach the store.
        if config.report_size.is_none()
            || !claim.has_reading()
            || is_refused && config.store.is_some()
        {
            continue;
        }
        let zone = Zone::of(request, config);
        if let Some(reporter) = &zone.reporter {
            reporter.note(zone, claim, kept_label(request, config, claim.id));
        }
    }
}

/// Twice a second, and as the worker exits.
pub fn send_waiting(zone: &Rc<Zone>) {
    let Some(reporter) = zone.reporter.as_ref().filter(|_| zone.stored.is_some()) else {
        return;
    };
    reporter.rounds.set(0);
    reporter.leased.borrow_mut().retain(|_, (due, seen)| {
        let is_due = *due <= nginx::clock().steady;
        is_due.then(|| reporter.keep(seen.clone()));
        !is_due
    });
    reporter.send(zone);
    if reporter.keyval_zone.take_unsent() {
        task::spawn(send_unsent(Rc::clone(zone)));
    }
}

/// The rows from before the zone had a store.
async fn send_unsent(zone: Rc<Zone>) {
    let Some((reporter, stored)) = zone.reporter.as_ref().zip(zone.stored.as_ref()) else {
        return;
    };
    let send = async |entries: &[KeyvalEntry]| {
        let limits = store::limits()?;
        for entry in entries {
            nginx::with_cycle(|cycle| stored.carry(cycle, &limits, entry.id));
        }
        let mut round = entries.to_vec();
        while !round.is_empty() {
            let again = reporter.send_round(&zone, stored, &round, true).await?;
            round.retain(|entry| again.contains(&entry.id));
        }
        Ok(())
    };
    reporter.keyval_zone.send_unsent(send).await;
}

impl Reporter {
    pub fn new(keyval_zone: Rc<KeyvalZone>, calendar: &'static Calendar) -> Self {
        let (waiting, leased, rounds, is_sending) = Default::default();
        Self {
            keyval_zone,
            calendar,
            waiting,
            leased,
            rounds,
            is_sending,
        }
    }

    fn note(&self, zone: &Rc<Zone>, claim: &Claim<'_>, label: &str) -> Option<()> {
        let (Rule::Quota(quota), steered) =
            (claim.rule, claim.tag.steered.copied().unwrap_or_default())
        else {
            return None;
        };
        // Once the window has ended, what a request cost beyond its first charge goes to the next
        // one.
        let cost = if claim.reading.window_end <= nginx::clock().wall {
            claim.cost.min(claim.hold.map_or(claim.needs, |_| 0))
        } else {
            claim.cost
        };
        let latest = WindowUsage {
            end: claim.reading.window_end,
            count: if claim.outcome == Outcome::Charged {
                claim.reading.spent + cost
            } else {
                0
            },
            limit: (!steered.is_off).then(|| quota.limit - steered.credit),
            credit: steered.credit,
            period: quota.period(),
        };
        let seen = KeyUsage {
            label,
            is_overridden: steered.is_overridden,
            latest,
            before: WindowUsage::default(),
        };
        if zone.stored.is_none() {
            return self.keyval_zone.local.with(|keyval| {
                let (keyval, mut probe) = (
                    keyval.open(nginx::process()),
                    [claim::Claim::new((), claim.table, claim.rule, claim.id, 0)],
                );
                decide(&mut probe, nginx::clock(), nginx::process());
                let new = self.merged(
                    claim.id,
                    keyval.get(claim.id, KeyUsage::TOPIC).as_ref(),
                    seen,
                    probe[0].reading,
                );
                // A later configuration may have a store to send it to.
                keyval.set_revision([0; 2]);
                new.filter(|new| !keyval.put(new, nginx::clock().wall))
                    .inspect(|new| self.keyval_zone.note_miss(new));
            });
        }
        let seen = seen.to_entry(claim.id, self.calendar);
        if zone.config.leases && self.leased.borrow().len() < MAX_WAITING {
            self.leased.borrow_mut().insert(
                claim.id,
                (nginx::clock().steady + LEASES_RETURN, seen.clone()),
            );
        }
        let earlier = self.waiting.borrow_mut().remove(&claim.id);
        [seen]
            .into_iter()
            .chain(earlier)
            .for_each(|it| self.keep(it));
        self.send(zone);
        Some(())
    }

    /// `None` if there is nothing new.
    fn merged(
        &self,
        id: u64,
        old: Option<&KeyvalEntry>,
        seen: KeyUsage<'_>,
        reading: Reading,
    ) -> Option<KeyvalEntry> {
        let known: KeyUsage<'_> = old.and_then(KeyvalEntry::read).unwrap_or_default();
        let usage = known.noting(seen, reading);
        (usage != known && usage.latest.period != 0).then(|| usage.to_entry(id, self.calendar))
    }

    /// If a later request's is waiting, only the count of an earlier window is added to that.
    fn keep(&self, seen: KeyvalEntry) {
        let mut waiting = self.waiting.borrow_mut();
        if let Some(later) = waiting.get_mut(&seen.id) {
            let [usage, earlier] =
                [&*later, &seen].map(|it| it.read::<KeyUsage<'_>>().unwrap_or_default());
            let before = [earlier.latest, earlier.before]
                .into_iter()
                .find(|it| it.end < usage.latest.end);
            if let Some(before) = before.filter(|it| it.end > usage.before.end) {
                *later = KeyUsage { before, ..usage }.to_entry(seen.id, self.calendar);
            }
        } else if waiting.len() < MAX_WAITING {
            waiting.insert(seen.id, seen);
        } else {
            self.keyval_zone.note_miss(&seen);
        }
    }

    fn send(&self, zone: &Rc<Zone>) {
        if self.is_sending.replace(true) {
            return;
        }
        let zone = Rc::clone(zone);
        task::spawn(async move {
            let Some((reporter, stored)) = zone.reporter.as_ref().zip(zone.stored.as_ref()) else {
                return;
            };
            while reporter.waiting.borrow().len()
                >= if reporter.rounds.get() < ROUNDS_A_TICK {
                    1
                } else {
                    KEYS_A_ROUND
                }
                && !stored.store.is_down()
            {
                reporter.rounds.update(|rounds| rounds + 1);
                let take = |_| {
                    reporter
                        .waiting
                        .borrow_mut()
                        .pop_first()
                        .map(|(_, seen)| seen)
                };
                let round: Vec<_> = (0..KEYS_A_ROUND).map_while(take).collect();
                let again = reporter.send_round(&zone, stored, &round, false).await;
                let has_failed = again.is_err();
                round
                    .into_iter()
                    .filter(|it| again.as_ref().map_or(true, |ids| ids.contains(&it.id)))
                    .for_each(|it| reporter.keep(it));
                if has_failed {
                    break;
                }
            }
            reporter.is_sending.set(false);
        });
    }

    /// Gives the keys to try again. The entries are read before the counters, so that no swap puts
    /// an older count over a newer. The store may not have been told yet of counts that are
    /// `from_here`.
    async fn send_round(
        &self,
        zone: &Zone,
        stored: &StoredZone,
        round: &[KeyvalEntry],
        from_here: bool,
    ) -> Result<Vec<u64>, CallError> {
        let (known, _) = self
            .keyval_zone
            .read(
                &round.iter().map(|seen| seen.id).collect::<Vec<_>>(),
                KeyUsage::TOPIC,
            )
            .await?;
        let (limits, usage) = (store::limits()?, |seen| {
            KeyvalEntry::read::<KeyUsage<'_>>(seen).unwrap_or_default()
        });
        let probe = |seen| {
            let quota = usage(seen).latest.quota(self.calendar);
            let rule = Rule::Quota(if zone.config.memory.slides {
                quota.sliding()
            } else {
                quota
            });
            let mut probe = zone.memory.with(|memory| {
                StoredClaim::new(
                    stored.index,
                    &claim::Claim::new((), &memory.table, &rule, seen.id, 0),
                    nginx::clock(),
                )
            })?;
            probe.must_ask = true;
            Some(probe)
        };
        let decision = limits.decide(
            round
                .iter()
                .map(probe)
                .collect::<Option<_>>()
                .ok_or(CallError::Down)?,
            Verdict::default(),
        );
        limits.flush();
        let answers = match decision.take() {
            Some(answers) => answers,
            None => {
                let wait = |done: Box<dyn FnOnce(_)>| {
                    decision.when_done(move || done(Ok(())));
                    Ok(())
                };
                task::reply(wait)
                    .await
                    .map(|()| decision.take().unwrap_or_default())?
            }
        };
        let mut swaps = Vec::new();
        for ((seen, old), answer) in round.iter().zip(known).zip(answers) {
            if answer.failed {
                return Err(CallError::Down);
            }
            let (mut reading, own) = (answer.reading, usage(seen).latest);
            if from_here && own.end > reading.now && own.count > reading.spent {
                (reading.spent, reading.window_end) = (own.count, own.end);
            }
            if let Some(new) = self.merged(seen.id, old.as_ref(), usage(seen), reading) {
                swaps.push(Swap { old, new });
            }
        }
        let results = if swaps.is_empty() {
            Vec::new()
        } else {
            self.keyval_zone.swap(&swaps, u64::MAX).await?
        };
        Ok(swaps
            .iter()
            .zip(results)
            .filter(|(_, it)| *it == Swapped::Changed)
            .map(|(swap, _)| swap.new.id)
            .collect())
    }

    /// For a key that was forgiven.
    pub async fn clear(&self, id: u64) {
        let cleared =
            |old: Option<&KeyvalEntry>| match old.and_then(KeyvalEntry::read::<KeyUsage<'_>>) {
                Some(mut usage) if usage.current(nginx::clock().wall).is_some() => {
                    usage.latest.count = 0;
                    usage.to_entry(id, self.calendar)
                }
                _ => old
                    .cloned()
                    .unwrap_or(KeyvalEntry::removal(id, KeyUsage::TOPIC)),
            };
        // The key's next request puts it right, if this fails.
        let _ = self.keyval_zone.update(id, KeyUsage::TOPIC, cleared).await;
    }
}
