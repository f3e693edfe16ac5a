//! Tests that look inside a zone: against a naive model, and with a writer that dies at each step.

use super::*;
use crate::lock::Peers;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

const DEAD: u32 = 2;
const PROCESS: Process = Process {
    id: 1,
    peers: &Peers {
        is_alive: |id| id != DEAD,
        ..Peers::LIVING
    },
};
/// 96 blocks, so that the zone is often full and its buckets are shared.
const WORDS: usize = 1000;

thread_local! {
    static STEPS_LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Comes before each store to shared memory.
pub fn step() {
    let left = STEPS_LEFT
        .get()
        .checked_sub(1)
        .unwrap_or_else(|| resume_unwind(Box::new(())));
    STEPS_LEFT.set(left);
}

/// False if `work` died, which leaves the lock with a dead process.
fn survives(steps: usize, records: Records<'_>, work: impl FnOnce()) -> bool {
    STEPS_LEFT.set(steps);
    let survived = catch_unwind(AssertUnwindSafe(work)).is_ok();
    let ran_out = STEPS_LEFT.replace(usize::MAX) == 0;
    assert!(survived || ran_out, "a real panic");
    if !survived {
        records.0.lock_word().store(DEAD.into(), Relaxed);
    }
    survived
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Begin,
    Renew,
    Finish(usize),
    Free,
}

#[derive(Clone, Copy, Debug)]
struct Call {
    action: Action,
    attempt: Attempt,
    pause: u64,
}

impl Call {
    fn response(&self, length: usize) -> Vec<u8> {
        (0..length)
            .map(|index| (index as u128 * 7 + self.attempt.name) as u8)
            .collect()
    }

    fn apply(
        &self,
        records: Records<'_>,
        policy: &Retention,
        now: u64,
    ) -> (Option<Lookup>, Option<Finish>) {
        match self.action {
            Action::Begin => {
                return (
                    Some(records.begin(&self.attempt, policy, now, PROCESS)),
                    None,
                );
            }
            Action::Finish(length) => {
                return (
                    None,
                    Some(records.finish(
                        &self.attempt,
                        &self.response(length),
                        policy,
                        now,
                        PROCESS,
                    )),
                );
            }
            Action::Renew => records.renew(&self.attempt, policy, now, PROCESS),
            Action::Free => records.free(&self.attempt, PROCESS),
        }
        (None, None)
    }
}

fn calls(count: usize) -> impl Strategy<Value = Vec<Call>> {
    let action = prop_oneof![
        4 => Just(Action::Begin),
        1 => Just(Action::Renew),
        2 => (0..300usize).prop_map(Action::Finish),
        1 => (0..2000usize).prop_map(Action::Finish),
        1 => Just(Action::Free),
    ];
    let call = (action, 0..10u64, 0..3u64, 0..8u64, 0..4u64).prop_map(
        |(action, owner, key, variant, pause)| {
            // Some records have the name of an account, or its bucket.
            let name = (owner + key * 24).into();
            let fingerprint = (variant == 0).into();
            let token = (variant < 2).into();
            Call {
                action,
                attempt: Attempt {
                    name,
                    owner,
                    is_unconfirmed: owner < 3,
                    fingerprint,
                    token,
                },
                pause,
            }
        },
    );
    prop::collection::vec(call, count)
}

fn policies() -> impl Strategy<Value = Retention> {
    (20..300u64, 5..100u64, prop::option::of(1..4u32)).prop_map(|(ttl, lock_timeout, per_key)| {
        Retention {
            ttl,
            lock_timeout,
            per_key,
        }
    })
}

type Contents = BTreeMap<u128, (Head, Vec<u8>)>;

fn size(entry: &Head) -> u32 {
    1 + entry
        .length
        .unwrap_or(RESERVED_BYTES)
        .div_ceil(BLOCK_BYTES)
        .max(1) as u32
}

fn used_blocks(contents: &Contents) -> u32 {
    let owners: BTreeSet<u64> = contents
        .values()
        .map(|(entry, _)| entry.attempt.owner)
        .collect();
    contents.values().map(|(entry, _)| size(entry)).sum::<u32>() + owners.len() as u32
}

fn holdings(contents: &Contents, is_counted: impl Fn(&Attempt) -> bool) -> (u32, u32) {
    let entries = contents
        .values()
        .filter(|(entry, _)| is_counted(&entry.attempt));
    entries.fold((0, 0), |(records, blocks), (entry, _)| {
        (records + 1, blocks + size(entry))
    })
}

/// Everything in the zone, after checking that its counts are right and that no block is lost or
/// shared.
fn audit(records: Records<'_>) -> Contents {
    let memory = records.0.lock(PROCESS);
    let heads: Vec<Block> = (0..records.0.bucket_count())
        .flat_map(|index| memory.records_in(memory.bucket(index)))
        .collect();
    let contents: Contents = heads
        .iter()
        .map(|&head| {
            (
                memory.entry(head).attempt.name,
                (memory.entry(head), memory.response(head)),
            )
        })
        .collect();
    assert_eq!(
        records.0.counts(),
        (heads.len() as u32, used_blocks(&contents))
    );
    assert_eq!(
        memory.unconfirmed_blocks(),
        holdings(&contents, |attempt| attempt.is_unconfirmed).1
    );
    for owner in 0..10 {
        assert_eq!(
            memory.holdings(owner),
            holdings(&contents, |attempt| attempt.owner == owner)
        );
        assert!(
            memory.oldest_of(owner).is_none_or(
                |head| heads.contains(&head) && memory.entry(head).attempt.owner == owner
            )
        );
    }
    let first_expiry = contents.values().map(|(entry, _)| entry.expiry).min();
    assert_eq!(
        memory.next_to_expire().map(|head| memory.expiry(head)),
        first_expiry
    );
    let taken = heads
        .iter()
        .flat_map(|&head| memory.chain(head, memory.size(head)));
    let blocks: Vec<u32> = taken
        .chain(memory.chain(memory.first_free(), memory.free_blocks()))
        .map(|block| block.0)
        .collect();
    assert_eq!(blocks.iter().collect::<BTreeSet<_>>().len(), blocks.len());
    contents
}

/// The rules, with no thought for cost.
struct Model {
    contents: Contents,
    policy: Retention,
    blocks: u32,
}

impl Model {
    fn spent_limit(&self, attempt: &Attempt) -> Option<FullBy> {
        let others = |other: &Attempt| other.name != attempt.name;
        let (records, blocks) = holdings(&self.contents, |other| {
            others(other) && other.owner == attempt.owner
        });
        let unconfirmed = holdings(&self.contents, |other| {
            others(other) && other.is_unconfirmed
        })
        .1;
        if self
            .policy
            .per_key
            .map_or(blocks * 10 >= self.blocks, |most| records >= most)
        {
            return Some(FullBy::Owner);
        }
        (attempt.is_unconfirmed && unconfirmed * 10 >= self.blocks).then_some(FullBy::Unconfirmed)
    }

    fn put(&mut self, entry: Head, response: Vec<u8>) -> bool {
        let mut contents = self.contents.clone();
        contents.insert(entry.attempt.name, (entry, response));
        let fits = used_blocks(&contents) <= self.blocks;
        if fits {
            self.contents = contents;
        }
        fits
    }

    fn apply(&mut self, call: &Call, now: u64) -> (Option<Lookup>, Option<Finish>) {
        self.contents.retain(|_, (entry, _)| entry.expiry > now);
        let attempt = call.attempt;
        let found = self.contents.get(&attempt.name).cloned();
        let own = found
            .as_ref()
            .map(|(entry, _)| *entry)
            .filter(|entry| entry.length.is_none() && entry.attempt.token == attempt.token);
        let running = |attempt| Head {
            attempt,
            expiry: now + self.policy.lock_timeout,
            length: None,
        };
        match (call.action, own) {
            (Action::Begin, _) => {
                let entry = running(attempt);
                let lookup = match (found, self.spent_limit(&attempt)) {
                    (Some((entry, _)), _) if entry.attempt.fingerprint != attempt.fingerprint => {
                        Lookup::Mismatch
                    }
                    (Some((Head { length: None, .. }, _)), _) => Lookup::Running,
                    (Some((_, response)), _) => Lookup::Recorded(response),
                    (None, None) if self.put(entry, Vec::new()) => Lookup::Begun,
                    (None, limit) => Lookup::Full {
                        limit: limit.unwrap_or(FullBy::Zone),
                        wait: 0,
                    },
                };
                return (Some(lookup), None);
            }
            (Action::Finish(_), None) if found.is_some() => return (None, Some(Finish::Lost)),
            (Action::Finish(length), _) => {
                let attempt = own.map_or(attempt, |entry| entry.attempt);
                let entry = Head {
                    attempt,
                    expiry: now + self.policy.ttl,
                    length: Some(length),
                };
                let is_allowed = length <= RESERVED_BYTES || self.spent_limit(&attempt).is_none();
                let fits = is_allowed && self.put(entry, call.response(length));
                assert!(
                    fits || own.is_none() || length > RESERVED_BYTES,
                    "a record that began can be finished"
                );
                return (
                    None,
                    Some(if fits {
                        Finish::Recorded
                    } else {
                        Finish::NoRoom
                    }),
                );
            }
            (Action::Renew, Some(entry)) => assert!(self.put(running(entry.attempt), Vec::new())),
            (Action::Free, Some(_)) => drop(self.contents.remove(&attempt.name)),
            (Action::Renew | Action::Free, None) => {}
        }
        (None, None)
    }
}

fn zeroed() -> Vec<Word> {
    std::iter::repeat_with(Word::default).take(WORDS).collect()
}

fn copy_of(words: &[Word]) -> Vec<Word> {
    words.iter().map(|word| word.load(Relaxed).into()).collect()
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_zone_answers_as_the_model_does(calls in calls(300), policy in policies()) {
        let words = zeroed();
        let records = Records::new(&words).unwrap();
        let (mut model, mut now) = (Model { contents: Contents::new(), policy, blocks: records.0.blocks }, 0);
        for call in calls {
            now += call.pause;
            records.sweep(now, PROCESS);
            let mut answer = call.apply(records, &policy, now);
            if let Some(Lookup::Full { wait, .. }) = &mut answer.0 {
                let expiry = now + std::mem::take(wait);
                prop_assert!(model.contents.values().any(|(entry, _)| entry.expiry == expiry));
            }
            prop_assert_eq!(answer, model.apply(&call, now));
            prop_assert_eq!(&audit(records), &model.contents);
        }
        let other_words = zeroed();
        let other = Records::new(&other_words).unwrap();
        prop_assert_eq!(other.copy_from(records, now, PROCESS), 0);
        prop_assert_eq!(audit(other), model.contents);
    }
}

proptest! {
    #![proptest_config(seeded(2))]

    #[test]
    fn a_writer_that_dies_at_any_step_did_all_or_nothing(calls in calls(100), policy in policies()) {
        let (words, mut now) = (zeroed(), 0);
        let live = |records: Records<'_>, now: u64| -> Contents { audit(records).into_iter().filter(|(_, (entry, _))| entry.expiry > now).collect() };
        for call in calls {
            now += call.pause;
            let (start, records) = (copy_of(&words), Records::new(&words).unwrap());
            let before = live(records, now);
            call.apply(records, &policy, now);
            let after = live(records, now);
            for steps in 0.. {
                let words = copy_of(&start);
                let records = Records::new(&words).unwrap();
                if survives(steps, records, || drop(call.apply(records, &policy, now))) {
                    break;
                }
                // The process that cleans up after it dies too.
                survives(steps % 7, records, || drop(records.0.lock(PROCESS)));
                let left = live(records, now);
                prop_assert!(left == before || left == after, "after {} steps of {:?}", steps, call);
                records.sweep(u64::MAX, PROCESS);
                prop_assert_eq!(records.0.counts(), (0, 0));
            }
        }
    }
}
