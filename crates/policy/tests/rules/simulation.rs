//! Seeded traffic through several nodes and workers, among reloads, resizes, upgrades, restarts,
//! outages, kills, crashes, pardons and overrides, with a queue. Some runs have `lease`, and some
//! have calls to a model. Once all is quiet, every count must equal a ledger that knows only what
//! each request was told and what it cost.
//!
//! `SEED=7 cargo test -p limit-id-policy --test rules simulation -- --nocapture` replays one run.

mod call;
mod lease;
mod node;
mod store;

use call::Call;
use fastrand::Rng;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::keyval::{Keyval, KeyvalEntry, NEVER, Override, Replacement};
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::queue::{EntryId, WaiterState};
use limit_id_limiter::table::{Entry, Table};
use limit_id_policy::admission::{Action, Driver, Event, Phase};
use limit_id_policy::claim::ChargedTo;
use limit_id_policy::config::Zone;
use node::{Node, Worker};
use std::cell::Cell;
use store::Store;

const SEEDS: u64 = 200;
const STEPS: usize = 300;
const USERS: [&str; 4] = ["ann", "bo", "cy", "di"];
const COSTS: [&str; 5] = ["0", "1", "2", "5", "9"];
const CALLS: [&str; 4] = [
    r#"{"max_tokens": 100}"#,
    r#"{"max_tokens": 1000}"#,
    r#"{"max_tokens": 2500}"#,
    r#"{"max_tokens": 64000}"#,
];
const SLOTS: u64 = 2;
/// In milliseconds.
const LONGEST_STEP: u64 = 500;
const SAVE_INTERVAL: u64 = 5000;
const MASTER: Process = Process::among_the_living(1);

fn words(count: usize) -> &'static [Word] {
    Vec::from_iter(std::iter::repeat_with(Word::default).take(count)).leak()
}

fn count_in(table: &Table<'_>, id: u64, clock: Clock) -> u64 {
    match table.get(id, clock) {
        Some(Entry::Quota { count, .. } | Entry::InFlight(count)) => count,
        _ => 0,
    }
}

/// What all nodes share.
pub struct World {
    clock: Cell<Clock>,
    store: Store,
    overrides: Keyval<'static>,
    /// Whether its requests are calls to a model.
    has_calls: bool,
}

struct Running {
    call: Call,
    node: usize,
    user: usize,
    cost: u64,
    /// While it is in the queue: its place, and when its time is up.
    wait: Option<(&'static Zone, EntryId, u64)>,
}

/// What a node has changed of one count since it last saved, without its store.
#[derive(Clone, Copy, Default)]
struct Unsaved {
    charged: u64,
    refunded: u64,
}

impl Running {
    fn is_charged_in_store(&self) -> bool {
        let claims = self.call.admitted().claims().unwrap();
        let mut places = claims.iter().map(|it| it.tag.charged_to);
        places.any(|it| matches!(it, ChargedTo::Store { .. }))
    }
}

struct Run {
    random: Rng,
    world: &'static World,
    nodes: Vec<Node>,
    running: Vec<Running>,
    ids: [u64; USERS.len()],
    ledger: [u64; USERS.len()],
    is_blocked: [bool; USERS.len()],
    /// By node.
    unsaved: Vec<[Unsaved; USERS.len()]>,
    has_leases: bool,
    is_verbose: bool,
    passed: usize,
    refused: usize,
    waited: usize,
}

impl Run {
    /// Every third has one node that starts without a store, every fourth has leases, and
    /// another fourth has calls.
    fn new(seed: u64, is_verbose: bool) -> Self {
        let world = Box::leak(Box::new(World {
            clock: Cell::new(Clock {
                steady: 86_400_000,
                wall: 1_798_761_600_000,
            }),
            store: Store::new(),
            overrides: Keyval::new(words(4096), 0).unwrap(),
            has_calls: seed % 4 == 1,
        }));
        let count = seed % 3 + 1;
        Self {
            random: Rng::with_seed(seed),
            world,
            nodes: Vec::from_iter((0..count).map(|_| Node::start(world, count > 1))),
            running: Vec::new(),
            ids: USERS.map(call::id_of),
            ledger: Default::default(),
            is_blocked: Default::default(),
            unsaved: vec![Default::default(); count as usize],
            has_leases: seed % 4 == 3,
            is_verbose,
            passed: 0,
            refused: 0,
            waited: 0,
        }
    }

    fn say(&self, text: std::fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{text}");
        }
    }

    fn step(&mut self) {
        let (node, user) = (
            self.random.usize(..self.nodes.len()),
            self.random.usize(..USERS.len()),
        );
        self.world
            .clock
            .update(|clock| clock.after(self.random.u64(..LONGEST_STEP)));
        self.save_what_is_due();
        self.wake_waiters();
        let what = match self.random.usize(..101) {
            0..38 => return self.arrive(node, user),
            38..65 => return self.finish_one(),
            65..68 => {
                // A node without its store cannot put right there the refund of a charge that the
                // store did not make itself. The manual has that case.
                if self.nodes[node].has_store() {
                    let newest = self.nodes[node].newest_generation();
                    let may_run_on =
                        |it: &Running| it.is_charged_in_store() && it.call.worker.is_of(newest);
                    self.finish_where(|it| it.node == node && !may_run_on(it));
                    self.tend(node);
                }
                self.nodes[node].add_or_remove_store();
                "reload that adds or removes the store"
            }
            68..71 => {
                self.nodes[node].reload();
                "reload"
            }
            71..75 => {
                self.nodes[node].resize(self.random.usize(2000..4000));
                "resize"
            }
            75..78 => {
                self.nodes[node].upgrade();
                "upgrade"
            }
            78..80 => {
                // The new master exits first.
                let newest = self.nodes[node].newest_generation();
                self.finish_where(|it| it.node == node && it.call.worker.is_of(newest));
                self.nodes[node].roll_back();
                "rollback"
            }
            80..83 => {
                self.finish_where(|it| it.node == node);
                let has_store = self.random.usize(..3) > 0;
                self.nodes[node].restart(has_store);
                if has_store {
                    "restart with store"
                } else {
                    "restart without store"
                }
            }
            83..85 => {
                let worker = self.nodes[node].kill_worker(self.random.usize(..));
                self.bury(worker);
                "kill"
            }
            85..89 => {
                self.world.store.toggle(self.world.clock.get());
                "outage begins or ends"
            }
            89..91 => return self.set_override(user),
            91 => {
                self.check();
                self.forgive(user);
                "pardon"
            }
            92 => {
                self.crash(node);
                "crash"
            }
            _ => {
                self.tend(node);
                "upkeep"
            }
        };
        self.say(format_args!("node {node}: {what}"));
    }

    fn arrive(&mut self, node: usize, user: usize) {
        let cost = self.random.usize(1..COSTS.len());
        let worker = self.nodes[node].accepting_worker(self.random.usize(..));
        if self.world.has_calls {
            return self.call_model(worker, node, user);
        }
        let call = Call::new(worker, &[("$user", USERS[user]), ("$cost", COSTS[cost])]);
        let action = self.hear_store(call, call.enter(Phase::Preaccess));
        let has_passed = matches!(action, Action::Pass);
        self.say(format_args!(
            "node {node}: {} asks for {}: {has_passed}",
            USERS[user], COSTS[cost]
        ));
        if !has_passed {
            self.refused += 1;
            return call.admitted().on_end(call);
        }
        assert!(!self.is_blocked[user], "a blocked key has passed");
        let running = Running {
            call,
            node,
            user,
            cost: COSTS[cost].parse().unwrap(),
            wait: None,
        };
        self.book(&running, 0, running.cost);
        self.go_on(running, call.enter(Phase::Precontent));
    }

    /// A call pays nothing until it ends.
    fn call_model(&mut self, worker: &'static Worker, node: usize, user: usize) {
        let body = self.random.choice(CALLS).unwrap();
        self.say(format_args!("node {node}: {} sends {body}", USERS[user]));
        let call = Call::new(
            worker,
            &[
                ("$user", USERS[user]),
                ("$uri", "/messages"),
                ("body", body),
            ],
        );
        let action = call.enter(Phase::Precontent);
        assert!(
            !self.is_blocked[user] || matches!(action, Action::Refuse),
            "a blocked key has passed"
        );
        self.go_on(
            Running {
                call,
                node,
                user,
                cost: 0,
                wait: None,
            },
            action,
        );
    }

    /// As often as it is asked.
    fn hear_store(&self, call: Call, mut action: Action<'static>) -> Action<'static> {
        while let Action::AskStore = action {
            call.worker.carry();
            let answers = if self.has_leases {
                call.worker.leases.decide(call)
            } else {
                self.world.store.decide(call)
            };
            action = call.admitted().resume(call, Event::StoreAnswered(&answers));
        }
        action
    }

    /// With what the stages that may wait have decided.
    fn go_on(&mut self, mut running: Running, action: Action<'static>) {
        let Running { call, user, .. } = running;
        running.wait = match self.hear_store(call, action) {
            Action::Pass => {
                let has_slot = |it: &&Running| {
                    it.user == user && it.wait.is_none() && it.call.worker.is_of(call.worker.memory)
                };
                assert!((self.running.iter().filter(has_slot).count() as u64) < SLOTS);
                self.passed += 1;
                self.waited += usize::from(running.wait.is_some());
                None
            }
            Action::WaitForTurn(zone, place, time) => {
                Some((zone, place, call.clock().steady + time))
            }
            _ => {
                self.say(format_args!("{} is refused", USERS[user]));
                self.refused += 1;
                call.admitted().on_end(call);
                return self.book(&running, running.cost, 0);
            }
        };
        self.running.push(running);
    }

    fn wake_waiters(&mut self) {
        let is_due = |it: &mut Running| {
            it.wait.is_some_and(|(zone, place, until)| {
                let state = it.call.with_queue(zone, None, |queue| queue.state(place));
                state != Some(WaiterState::Waiting) || it.call.clock().steady >= until
            })
        };
        for running in Vec::from_iter(self.running.extract_if(.., is_due)) {
            let action = running.call.admitted().resume(running.call, Event::Woken);
            self.go_on(running, action);
        }
    }

    /// A request that was `paid` for so far now costs what is `due`.
    fn book(&mut self, running: &Running, paid: u64, due: u64) {
        let &Running { node, user, .. } = running;
        self.ledger[user] = self.ledger[user] + due - paid;
        if self.world.store.is_down() || !running.is_charged_in_store() {
            let unsaved = &mut self.unsaved[node][user];
            unsaved.charged += due.saturating_sub(paid);
            unsaved.refunded += paid.saturating_sub(due);
        }
    }

    /// Its requests keep what they were charged, and the store takes its blocks for used.
    fn bury(&mut self, worker: &Worker) {
        self.running
            .retain(|it| !std::ptr::eq(it.call.worker, worker));
        self.world
            .store
            .release(|_, its_worker| std::ptr::eq(its_worker, worker));
        for (count, id) in self.ledger.iter_mut().zip(self.ids) {
            *count += worker.leases.unused(id);
        }
    }

    fn save_what_is_due(&mut self) {
        let next_step = self.world.clock.get().steady + LONGEST_STEP;
        for node in 0..self.nodes.len() {
            if next_step > self.nodes[node].saved_at + SAVE_INTERVAL {
                self.save(node);
            }
        }
    }

    fn save(&mut self, node: usize) {
        self.nodes[node].save_in_time();
        self.unsaved[node] = Default::default();
    }

    /// The node loses what it has done since it last saved, and nothing else. That includes its note
    /// of having sent the store what it had counted alone. All counts then start afresh.
    fn crash(&mut self, node: usize) {
        for worker in Vec::from_iter(self.nodes[node].workers()) {
            self.bury(worker);
        }
        let sent = self.nodes[node].crash();
        let unsaved = self.unsaved[node];
        let counts = self.quiet_counts();
        for (user, Unsaved { charged, refunded }) in unsaved.into_iter().enumerate() {
            let sent_again = sent.get(&self.ids[user]).unwrap_or(&0);
            let least = self.ledger[user].saturating_sub(charged);
            let most = self.ledger[user] + refunded + sent_again;
            let (name, count) = (USERS[user], counts[user]);
            assert!(
                (least..=most).contains(&count),
                "{name} has {count}, not {least} to {most}"
            );
            self.forgive(user);
        }
    }

    /// Once all is quiet.
    fn forgive(&mut self, user: usize) {
        self.world.store.forgive(self.ids[user]);
        for node in 0..self.nodes.len() {
            self.nodes[node].forgive(self.ids[user]);
            self.save(node);
        }
        self.ledger[user] = 0;
    }

    fn finish_one(&mut self) {
        if !self.running.is_empty() {
            let running = self
                .running
                .swap_remove(self.random.usize(..self.running.len()));
            self.finish(running);
        }
    }

    fn finish_where(&mut self, is_chosen: impl Fn(&Running) -> bool) {
        for running in Vec::from_iter(self.running.extract_if(.., |it| is_chosen(it))) {
            self.finish(running);
        }
    }

    fn finish(&mut self, running: Running) {
        let Running {
            call, user, cost, ..
        } = running;
        let admission = call.admitted();
        let due = match self.random.usize(..5) {
            _ if running.wait.is_some() => {
                admission.on_client_left(call);
                0
            }
            _ if self.world.has_calls => {
                // Its hold is its cap, whether that was fitted or not.
                let used = self.random.u64(..=call.held().min(400));
                admission.on_usage(call, |_, _| used);
                used
            }
            0 => {
                admission.on_client_left(call);
                cost
            }
            1 => {
                admission.on_status(call, 502, true);
                0
            }
            _ => {
                let used = COSTS[self.random.usize(..COSTS.len())];
                call.request.set("$used", used);
                admission.on_status(call, 200, true);
                used.parse().unwrap()
            }
        };
        admission.on_end(call);
        self.say(format_args!("{} pays {due} for {cost}", USERS[user]));
        self.book(&running, cost, due);
    }

    fn set_override(&mut self, user: usize) {
        let [low, high] = match self.world.has_calls {
            true => ["1500/month", "45000/month"],
            false => ["30/month", "900/month"],
        };
        let limit = ["blocked", low, high, high][self.random.usize(..4)];
        let terms = Replacement { limit, burst: None };
        let entry = Override {
            terms,
            set_at: 0,
            label: "",
            note: "",
        };
        let entry = KeyvalEntry::new(self.ids[user], NEVER, &entry);
        assert!(
            self.world
                .overrides
                .open(MASTER)
                .put(&entry, self.world.clock.get().wall)
        );
        self.is_blocked[user] = limit == "blocked";
        self.say(format_args!("{} gets {limit}", USERS[user]));
    }

    fn tend(&mut self, node: usize) {
        let is_busy = |worker| {
            self.running
                .iter()
                .any(|it| std::ptr::eq(it.call.worker, worker))
        };
        self.nodes[node].tend(is_busy);
        for (user, id) in self.ids.into_iter().enumerate() {
            let held_by = |is_chosen: &dyn Fn(&Running) -> bool| {
                let calls = self
                    .running
                    .iter()
                    .filter(|it| it.user == user && is_chosen(it));
                calls.map(|it| it.call.held()).sum::<u64>()
            };
            let here = self.nodes[node].holds.table.in_flight(id, MASTER);
            assert_eq!(here, held_by(&|it| it.node == node), "held on the node");
            let in_store = self.world.store.held(id);
            assert_eq!(
                in_store,
                held_by(&|it| it.call.worker.has_store),
                "held in the store"
            );
        }
    }

    fn quiet_counts(&mut self) -> [u64; USERS.len()] {
        self.finish_where(|_| true);
        self.world.store.recover(self.world.clock.get());
        (0..self.nodes.len()).for_each(|node| self.tend(node));
        let clock = self.world.clock.get();
        self.ids.map(|id| {
            let on_nodes = self.nodes.iter().map(|node| node.unsent(id));
            (self.world.store.count(id, clock) + on_nodes.sum::<u64>())
                .saturating_sub(self.world.store.refunded_early(id))
        })
    }

    fn check(&mut self) {
        let counts = self.quiet_counts();
        assert_eq!(counts, self.ledger, "the counts differ from the ledger");
        for node in &self.nodes {
            assert_eq!(self.ids.map(|id| node.in_flight(id)), [0; USERS.len()]);
            assert!(node.newest_generation().queue.is_idle() && node.holds.queue.is_idle());
        }
        // A node that is alone must also decide by the whole count. Blocks count as spent in an answer.
        if let ([node], false) = (&self.nodes[..], self.has_leases) {
            for (user, id) in self.ids.into_iter().enumerate() {
                if let Some(count) = node.known_count(id) {
                    assert_eq!(count, self.ledger[user], "{}", USERS[user]);
                }
            }
        }
    }

    fn complete(&mut self) {
        (0..STEPS).for_each(|_| self.step());
        self.check();
        self.nodes.iter_mut().for_each(|node| node.restart(true));
        self.check();
        let clock = self.world.clock.get();
        assert_eq!(
            self.ids.map(|id| self.world.store.count(id, clock)),
            self.ledger
        );
    }
}

#[test]
fn every_count_equals_the_ledger() {
    let chosen = std::env::var("SEED").ok().map(|seed| seed.parse().unwrap());
    let (mut passed, mut refused, mut waited) = (0, 0, 0);
    for seed in chosen.map_or(0..=SEEDS, |seed| seed..=seed) {
        let mut run = Run::new(seed, chosen.is_some());
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run.complete()));
        assert!(result.is_ok(), "SEED={seed} replays this");
        passed += run.passed;
        refused += run.refused;
        waited += run.waited;
    }
    assert!(
        chosen.is_some() || passed > refused && refused > passed / 10 && waited > passed / 100,
        "{passed} passed, {waited} of them after a wait, and {refused} did not"
    );
}
