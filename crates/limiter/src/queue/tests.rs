//! A queue beside a plain list of its requests.

use super::{EntryId, Locked, Queue, Waiter, WaiterState};
use crate::lock::mortal::dies_after;
use crate::lock::{Peers, Process, Word};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::num::NonZero;

const MAX_QUEUE: u64 = 12;
const WEIGHTS: [u64; 4] = [1, 1, 2, 5];
const DEAD: u32 = 9;

fn memory() -> Vec<Word> {
    std::iter::repeat_with(Word::default)
        .take(Queue::words_for(200))
        .collect()
}

fn worker(id: u32) -> Process {
    Process {
        id,
        peers: &Peers {
            is_alive: |id| id != DEAD,
            ..Peers::LIVING
        },
    }
}

fn waiter(locked: &mut Locked<'_, '_>, identity: u64, weight: u64) -> Waiter {
    Waiter {
        key: 0,
        limit: None,
        identity,
        weight,
        ticket: locked.ticket(0),
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Join {
        worker: u32,
        key: u64,
        limit: u64,
        identity: usize,
    },
    /// The one at this index takes its slot if it is called, and else leaves.
    Advance(usize),
    PutBack(usize),
    SetLimit(u64),
    /// As after a death under the lock.
    Rebuild,
}

fn action() -> impl Strategy<Value = Action> {
    let join = (
        1..4u32,
        0..2u64,
        prop_oneof![4 => Just(0), 1 => 1..6u64],
        0..WEIGHTS.len(),
    );
    prop_oneof![
        10 => join.prop_map(|(worker, key, limit, identity)| Action::Join { worker, key, limit, identity }),
        10 => (0..8usize).prop_map(Action::Advance),
        2 => (0..30usize).prop_map(Action::Advance),
        1 => (0..8usize).prop_map(Action::PutBack),
        1 => (1..6u64).prop_map(Action::SetLimit),
        1 => Just(Action::Rebuild),
    ]
}

#[derive(Clone, Copy, Debug)]
struct Request {
    worker: u32,
    place: EntryId,
    waiter: Waiter,
    state: WaiterState,
}

struct Model<'m> {
    queue: Queue<'m>,
    /// Oldest first.
    requests: Vec<Request>,
}

impl Model<'_> {
    fn with<R>(&self, id: u32, work: impl FnOnce(&mut Locked<'_, '_>) -> R) -> R {
        self.queue.with(worker(id), work).0
    }

    fn count(&self, states: &[WaiterState], is_counted: impl Fn(&Waiter) -> bool) -> u64 {
        self.requests
            .iter()
            .filter(|it| states.contains(&it.state) && is_counted(&it.waiter))
            .count() as u64
    }

    fn in_flow(&self, states: &[WaiterState], of: Waiter) -> u64 {
        self.count(states, |it| {
            (it.key, it.limit, it.identity) == (of.key, of.limit, of.identity)
        })
    }

    fn limit(&self, waiter: Waiter) -> u64 {
        waiter.limit.map_or(self.queue.limit(), NonZero::get)
    }

    /// Those that have come into this state.
    fn changed_to(&mut self, state: WaiterState) -> Vec<Request> {
        let now: Vec<_> = self
            .requests
            .iter()
            .map(|it| self.with(it.worker, |locked| locked.state(it.place)))
            .collect();
        let changed = self
            .requests
            .iter_mut()
            .zip(now)
            .filter(|(request, now)| request.state != *now);
        let update = |(request, now): (&mut Request, WaiterState)| {
            assert_eq!((request.state, now), (WaiterState::Waiting, state));
            request.state = now;
            *request
        };
        changed.map(update).collect()
    }

    fn waiting(&self) -> impl Iterator<Item = Waiter> {
        self.requests
            .iter()
            .filter(|it| it.state == WaiterState::Waiting)
            .map(|it| it.waiter)
    }

    fn call(&mut self, key: u64) {
        const HELD: [WaiterState; 2] = [WaiterState::Called, WaiterState::Holding];
        let in_flight = self.count(&HELD[1..], |it| it.key == key);
        let before = self.count(&HELD, |it| it.key == key);
        let (_, woken) = self
            .queue
            .with(worker(1), |locked| locked.call(key, in_flight));
        let mut called = self.changed_to(WaiterState::Called);
        called.sort_by_key(|it| self.limit(it.waiter));
        for (
            others,
            Request {
                worker,
                waiter: first,
                ..
            },
        ) in (before..).zip(called)
        {
            assert!(
                woken.contains(&worker) && first.key == key && others < self.limit(first),
                "over the limit"
            );
            for other in self
                .waiting()
                .filter(|it| (it.key, it.limit) == (key, first.limit))
            {
                assert!(
                    other.identity != first.identity || other.ticket > first.ticket,
                    "overtaken"
                );
                let loads = [
                    (self.in_flow(&HELD, first) - 1) * other.weight,
                    self.in_flow(&HELD, other) * first.weight,
                ];
                assert!(loads[0] <= loads[1], "{first:?} held more than {other:?}");
            }
        }
        let taken = self.count(&HELD, |it| it.key == key);
        assert!(
            self.waiting()
                .all(|it| it.key != key || self.limit(it) <= taken),
            "a slot is free"
        );
    }

    fn trim(&mut self, newcomer: Request) {
        let depth = self.waiting().count() as u64;
        let longest = self
            .waiting()
            .map(|it| self.in_flow(&[WaiterState::Waiting], it))
            .max();
        self.with(newcomer.worker, |locked| {
            locked.trim(newcomer.place, MAX_QUEUE)
        });
        let displaced = self.changed_to(WaiterState::Displaced);
        assert_eq!(
            displaced.len(),
            usize::from(depth > MAX_QUEUE && newcomer.state == WaiterState::Waiting)
        );
        for Request { waiter: gone, .. } in displaced {
            assert_eq!(
                Some(self.in_flow(&[WaiterState::Waiting], gone) + 1),
                longest
            );
            assert!(self.waiting().all(|it| (it.key, it.limit, it.identity)
                != (gone.key, gone.limit, gone.identity)
                || it.ticket < gone.ticket));
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Join {
                worker,
                key,
                limit,
                identity,
            } => {
                let ticketed = self.with(worker, |locked| {
                    waiter(locked, identity as u64, WEIGHTS[identity])
                });
                let waiter = Waiter {
                    key,
                    limit: NonZero::new(limit),
                    ..ticketed
                };
                let place = self.with(worker, |locked| locked.join(waiter)).unwrap();
                self.requests.push(Request {
                    worker,
                    place,
                    waiter,
                    state: WaiterState::Waiting,
                });
                self.call(key);
                self.trim(self.requests[self.requests.len() - 1]);
            }
            Action::Advance(index) if index < self.requests.len() => {
                let request = self.requests.remove(index);
                self.with(request.worker, |locked| locked.leave(request.place));
                if request.state == WaiterState::Called {
                    let place = self
                        .with(request.worker, |locked| {
                            locked.hold(request.waiter, MAX_QUEUE)
                        })
                        .unwrap();
                    self.requests.insert(
                        index,
                        Request {
                            place,
                            state: WaiterState::Holding,
                            ..request
                        },
                    );
                }
            }
            Action::PutBack(index)
                if self
                    .requests
                    .get(index)
                    .is_some_and(|it| it.state == WaiterState::Called) =>
            {
                let request = self.requests[index];
                self.with(request.worker, |locked| locked.put_back(request.place));
                self.requests[index].state = WaiterState::Waiting;
            }
            Action::SetLimit(limit) => self.queue.set_limit(limit),
            Action::Rebuild => self.with(1, |locked| locked.rebuild()),
            Action::Advance(_) | Action::PutBack(_) => {}
        }
        (0..2).for_each(|key| self.call(key));
        assert_eq!(self.queue.depth(), self.waiting().count() as u64);
        assert_eq!(
            self.queue.is_idle(),
            self.count(&[WaiterState::Waiting, WaiterState::Called], |_| true) == 0
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn slots_are_filled_up_to_the_limit_and_go_to_who_holds_fewest(actions in prop::collection::vec(action(), 0..150)) {
        let memory = memory();
        let mut model = Model { queue: Queue::new(&memory).unwrap(), requests: Vec::new() };
        model.queue.set_limit(3);
        actions.into_iter().for_each(|action| model.act(action));
        for id in 1..4 {
            let told = model.requests.iter().filter(|it| it.worker == id && matches!(it.state, WaiterState::Called | WaiterState::Displaced));
            prop_assert_eq!(model.with(id, |locked| locked.take_news()), told.map(|it| it.place).collect::<Vec<_>>());
        }
    }

    /// Each identity sends a new request as one of its own is served, and some callers are new each
    /// time.
    #[test]
    fn shares_follow_the_weights_and_nobody_starves(weights in prop::collection::vec(1..5u64, 2..5), has_one_slot: bool, has_strangers: bool) {
        let (memory, total) = (memory(), weights.iter().sum::<u64>());
        let queue = Queue::new(&memory).unwrap();
        let slots = if has_one_slot { 1 } else { 2 * total };
        queue.set_limit(slots);
        let (mut served, mut holders) = (vec![0_u64; weights.len()], std::collections::VecDeque::new());
        queue.with(worker(1), |locked| {
            let mut waiters = std::collections::HashMap::new();
            let join = |locked: &mut Locked<'_, '_>, identity: u64| {
                let waiter = waiter(locked, identity, weights.get(identity as usize).copied().unwrap_or(1));
                (locked.join(waiter).unwrap(), waiter)
            };
            for identity in (0..weights.len() as u64 * 20).map(|it| it / 20).chain(has_strangers.then_some(100)) {
                waiters.extend([join(locked, identity)]);
            }
            for round in 0..1000 {
                locked.call(0, holders.len() as u64);
                for place in locked.take_news() {
                    let waiter = waiters[&place];
                    locked.leave(place);
                    holders.push_back(locked.hold(waiter, 0).unwrap());
                    let own = served.get_mut(waiter.identity as usize).map(|count| *count += 1);
                    waiters.extend([join(locked, own.map_or(101 + round, |()| waiter.identity))]);
                }
                locked.leave(holders.pop_front().unwrap());
            }
        });
        // A caller that holds nothing goes before any that holds something.
        prop_assume!(has_one_slot || !has_strangers);
        let all = served.iter().sum::<u64>() as f64;
        for (count, weight) in served.iter().zip(&weights) {
            prop_assert!((*count as f64 / all * total as f64 / *weight as f64 - 1.0).abs() < 0.05, "{served:?}");
        }
    }
}

#[test]
fn a_worker_that_dies_at_any_write_costs_no_other_its_place() {
    for writes in 0.. {
        let memory = memory();
        let queue = Queue::new(&memory).unwrap();
        queue.set_limit(2);
        let join = |locked: &mut Locked<'_, '_>, identity| {
            let waiter = waiter(locked, identity, 1);
            locked.join(waiter).unwrap()
        };
        let own = queue
            .with(worker(1), |locked| {
                [0, 0, 0].map(|identity| join(locked, identity))
            })
            .0;
        let has_died = dies_after(writes, || {
            queue.with(worker(DEAD), |locked| {
                let places = [1, 1, 1, 1].map(|identity| join(locked, identity));
                locked.trim(places[3], 6);
                locked.call(0, 0);
                locked.put_back(places[0]);
                let holder = waiter(locked, 1, 1);
                locked.hold(holder, 0);
                locked.leave(places[1]);
            });
        });
        queue.drop_the_dead(worker(1), false);
        queue.with(worker(1), |locked| {
            for place in own {
                locked.call(0, 1);
                assert_eq!(locked.take_news(), [place], "after {writes} writes");
                locked.leave(place);
            }
        });
        assert!(
            queue.is_idle() && queue.entries().all(|entry| entry.owned().is_none()),
            "after {writes} writes"
        );
        if !has_died {
            return;
        }
    }
}

#[test]
fn a_turn_is_kept_for_as_long_as_its_worker_runs() {
    let memory = memory();
    let queue = Queue::new(&memory).unwrap();
    queue.set_limit(1);
    let [slow, next] = [1, 2].map(|id| {
        let join = |locked: &mut Locked<'_, '_>| {
            let waiter = waiter(locked, 0, 1);
            locked.join(waiter).unwrap()
        };
        queue.with(worker(id), join).0
    });
    let states_after = |times: std::ops::Range<u64>, running: &[u32]| {
        for now in times.step_by(100) {
            for &id in running {
                queue.call_the_roll(now + u64::from(id), worker(id));
                queue.with(worker(id), |locked| locked.call(0, 0));
            }
        }
        [(1, slow), (2, next)].map(|(id, place)| queue.with(worker(id), |it| it.state(place)).0)
    };
    // Across the point where the marks wrap around.
    let end = 1 << 24;
    assert_eq!(
        states_after(end - 5000..end + 5000, &[2, 1]),
        [WaiterState::Called, WaiterState::Waiting]
    );
    assert_eq!(
        states_after(end + 5000..end + 6000, &[2]),
        [WaiterState::Absent, WaiterState::Called]
    );
    assert_eq!(queue.with(worker(1), |it| it.take_news()).0, [slow]);
    assert_eq!(queue.depth(), 1);
}
