//! The queue of each zone that has one: handing freed slots on, or telling of holds that have
//! ended, and waking the workers whose requests have their turn.
//!
//! A sweep does both again, for what nobody could announce: a slot that another node, an older
//! configuration or a killed worker has freed.

use crate::memory;
use crate::nginx::{self, Conf, Cycle, Feature, Layout, Level, ProcessEvent, Shared, Waker, wake};
use crate::resize::{Generation, Generations};
use crate::store::{self, OnError, StoredZone};
use limit_id_limiter::{
    lock::Word,
    queue::{self, DryRunQueue, Ending, EntryId, Locked, QueueReport},
};
use limit_id_policy::config::{Host, Keying, QueueTerms, Result, Zone};
use limit_id_policy::report::{Area, Room};
use limit_id_store::{Contender, Wish};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::LazyLock;

const SWEEP_MILLISECONDS: u64 = 40;
const KEYS_A_SWEEP: usize = 500;
/// Each is a call to the store.
const STORED_KEYS_A_SWEEP: usize = 25;

/// Milliseconds for which other nodes keep a slot free for waiters that may have left.
const SHORTEST_WISH: u64 = 250;
const LONGEST_WISH: u64 = 2000;

/// Names this node to a store. The master draws it, so that all workers inherit the same.
static NODE: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()) >> 16 | 1);

thread_local!(static WAKE_SELF: OnceCell<Box<dyn Fn()>> = const { OnceCell::new() });

pub struct Queues;

pub struct Queue {
    pub terms: QueueTerms,
    shared: Shared<QueueLayout>,
    /// A [`DryRunQueue`]. `None` in a queue for holds.
    dry_run: Option<Shared<[Word]>>,
    /// `None` in a queue for holds, whose first waiter is called to try for itself.
    tables: Option<Rc<Generations>>,
    keys_a_sweep: usize,
    /// The one that a resize has replaced.
    earlier: Option<Rc<Queue>>,
    /// Whether the last configuration lacked it.
    is_new: bool,
    stored: Option<Rc<StoredZone>>,
    /// This worker's waiters.
    wakers: RefCell<BTreeMap<EntryId, Waker>>,
    /// The keys that the store is being asked about, and whether to ask again after that.
    asked: RefCell<BTreeMap<u64, bool>>,
    next_key: Cell<u64>,
}

/// It must be dropped before its place is given up, which another request may then get.
pub struct TurnWatch(Rc<Queue>, EntryId);

impl Drop for TurnWatch {
    fn drop(&mut self) {
        self.0.wakers.borrow_mut().remove(&self.1);
    }
}

struct QueueLayout;

impl Layout for QueueLayout {
    type Over<'m> = queue::Queue<'m>;

    fn shorten<'a, 'm: 'a>(over: &'a queue::Queue<'m>) -> &'a queue::Queue<'a> {
        over
    }
}

impl Feature for Queues {
    type Main = Vec<Rc<Queue>>;
    type Location = ();
    type Ctx<'r> = ();

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let queues = cycle.main_conf::<Self>();
        if event == ProcessEvent::WorkerStart && !queues.is_empty() {
            WAKE_SELF.with(|it| _ = it.set(Box::new(nginx::at_end_of_turn(wake_waiters))));
            nginx::every(SWEEP_MILLISECONDS, sweep);
            nginx::every(queue::ROLL_CALL_MILLISECONDS, call_the_roll);
            if let Err(error) = wake::listen_to_workers(wake_waiters) {
                cycle.log(
                    Level::Alert,
                    format_args!("limit_id: waiters will learn late of free slots: {error}"),
                );
            }
        }
        for (queue, shared) in queues
            .iter()
            .filter_map(|queue| Some((queue, queue.shared.get(cycle)?)))
        {
            match event {
                ProcessEvent::MasterStart => {
                    if let Some(limit) = queue.terms.limit {
                        shared.set_limit(limit);
                    }
                    let earlier = queue.earlier.as_ref().filter(|_| queue.is_new);
                    if let Some(earlier) = earlier.and_then(|it| it.get(cycle)) {
                        shared.waits.copy_from(earlier.waits);
                    }
                }
                ProcessEvent::WorkerStart => wake_all(shared.drop_the_dead(nginx::process(), true)),
                ProcessEvent::WorkerTick => wake_all(shared.drop_the_dead(nginx::process(), false)),
                _ => {}
            }
        }
    }
}

/// The queues of replaced tables are swept like any other, in case their own workers have stopped.
pub fn add_zone(
    conf: &mut Conf<'_>,
    (keying, zone): (&Keying, &Zone),
    terms: QueueTerms,
    tables: &Rc<Generations>,
    stored: Option<&Rc<StoredZone>>,
) -> Result<Rc<Queue>> {
    LazyLock::force(&NODE);
    let name_of = |generation: &Generation| memory::name_for(&generation.name, "queue", keying);
    let name = memory::name_for(&zone.name, "dry-run-queue", keying);
    let dry_run = conf.share_words(&name, conf.min_zone_size())?;
    let add = |conf: &mut Conf<'_>, generation: &Generation, earlier| {
        let memory = (&*name_of(generation), generation.size);
        let is_current = generation.name == tables.current.name;
        let area = is_current.then_some((&*zone.name, Area::QUEUE));
        let queue = Queue {
            dry_run: Some(dry_run.clone()),
            tables: Some(Rc::clone(tables)),
            earlier,
            stored: stored.cloned(),
            ..Queue::new(conf, memory, area, terms, stored.is_some())?
        };
        Ok(queue.add_to(conf))
    };
    let mut earlier = None;
    for generation in tables.replaced.iter().rev() {
        if conf.previous_memory(&name_of(generation)).is_some() {
            earlier = Some(add(conf, generation, earlier)?);
        }
    }
    add(conf, &tables.current, earlier)
}

/// `name` is that of the table of the holds.
pub fn add_for_holds(
    conf: &mut Conf<'_>,
    (keying, zone): (&Keying, &Zone),
    name: &str,
    is_stored: bool,
) -> Result<Rc<Queue>> {
    let terms = QueueTerms::FOR_HOLDS;
    let name = memory::name_for(name, "queue", keying);
    let size = QueueTerms::size_for(conf, terms.max_queue);
    let area = Some((&*zone.name, Area::HOLD_QUEUE));
    Ok(Queue::new(conf, (&name, size), area, terms, is_stored)?.add_to(conf))
}

fn wake_all(workers: Vec<u32>) {
    for worker in workers {
        if worker == nginx::process().id {
            WAKE_SELF.with(|it| it.get().into_iter().for_each(|wake| wake()))
        } else {
            wake::wake_worker(worker)
        }
    }
}

fn wake_waiters(cycle: Cycle<'_>) {
    for queue in cycle
        .main_conf::<Queues>()
        .iter()
        .filter(|queue| !queue.wakers.borrow().is_empty())
    {
        let news = queue
            .with(cycle, |locked| locked.take_news())
            .unwrap_or_default();
        news.iter()
            .filter_map(|place| queue.wakers.borrow().get(place).cloned())
            .for_each(|waker| waker.wake());
    }
}

fn sweep(cycle: Cycle<'_>) {
    let is_due = |queue: &&Rc<Queue>| {
        let shared = queue.shared.get(cycle).filter(|shared| shared.depth() > 0);
        shared
            .is_some_and(|shared| shared.take_sweep(nginx::clock().steady, SWEEP_MILLISECONDS / 2))
    };
    for queue in cycle.main_conf::<Queues>().iter().filter(is_due) {
        for _ in 0..queue.keys_a_sweep {
            let key = queue
                .with(cycle, |locked| locked.next_line(queue.next_key.get()))
                .flatten();
            queue.next_key.set(key.map_or(0, |key| key.wrapping_add(1)));
            let Some(key) = key else { break };
            queue.change(cycle, key, |_| ());
        }
    }
    wake_waiters(cycle);
}

fn call_the_roll(cycle: Cycle<'_>) {
    let queues = cycle.main_conf::<Queues>().iter();
    for shared in queues.filter_map(|queue| queue.shared.get(cycle)) {
        wake_all(shared.call_the_roll(nginx::clock().steady, nginx::process()));
    }
}

impl Queue {
    fn new(
        conf: &Conf<'_>,
        (name, size): (&str, usize),
        area: Option<(&str, Area)>,
        terms: QueueTerms,
        is_stored: bool,
    ) -> Result<Self> {
        let shared = conf.share::<QueueLayout>(name, size, |it| queue::Queue::new(it.words))?;
        let shared = match area {
            Some((owner, area)) => shared.watch(conf, (owner, area), move |it| {
                // Calls are also displaced when too many wait for one key, which is no lack of room.
                let is_for_slots = area == Area::QUEUE;
                let lost = if is_for_slots {
                    it.waits.count(Ending::Displaced)
                } else {
                    0
                };
                Room::new(it.depth(), terms.max_queue, lost)
            }),
            None => shared.cannot_fill(),
        };
        Ok(Self {
            terms,
            shared,
            dry_run: None,
            tables: None,
            keys_a_sweep: if is_stored {
                STORED_KEYS_A_SWEEP
            } else {
                KEYS_A_SWEEP
            },
            earlier: None,
            is_new: conf.previous_memory(name).is_none(),
            stored: None,
            wakers: RefCell::default(),
            asked: RefCell::default(),
            next_key: Cell::new(0),
        })
    }

    fn add_to(self, conf: &mut Conf<'_>) -> Rc<Self> {
        let queue = Rc::new(self);
        conf.main_conf_mut::<Queues>().push(Rc::clone(&queue));
        queue
    }

    #[inline]
    pub fn get<'c>(&'c self, cycle: Cycle<'c>) -> Option<&'c queue::Queue<'c>> {
        self.shared.get(cycle)
    }

    pub fn dry_run<'c>(&'c self, cycle: Cycle<'c>) -> Option<DryRunQueue<'c>> {
        DryRunQueue::new(self.dry_run.as_ref()?.get(cycle)?)
    }

    pub fn with<R>(
        &self,
        cycle: Cycle<'_>,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R> {
        let (result, workers) = self.shared.get(cycle)?.with(nginx::process(), work);
        wake_all(workers);
        Some(result)
    }

    /// Has the request woken when it is called or displaced.
    pub fn watch(self: &Rc<Self>, place: EntryId, waker: Waker) -> TurnWatch {
        self.wakers.borrow_mut().insert(place, waker);
        TurnWatch(Rc::clone(self), place)
    }

    /// Calls waiters to the key's free slots after `work`: at once in a local zone, and else when
    /// the store has answered.
    pub fn change<R>(
        self: &Rc<Self>,
        cycle: Cycle<'_>,
        key: u64,
        work: impl FnOnce(&mut Locked<'_, '_>) -> R,
    ) -> Option<R> {
        let (result, must_ask) = self.with(cycle, |locked| {
            let result = work(locked);
            let has_waiters =
                locked.next_line(key) == Some(key) && !self.has_earlier_waiters(cycle, key);
            if has_waiters && self.stored.is_none() {
                locked.call(key, self.in_flight_here(cycle, key));
            }
            (result, has_waiters && self.stored.is_some())
        })?;
        if must_ask {
            self.ask_store(cycle, key);
        }
        Some(result)
    }

    fn in_flight_here(&self, cycle: Cycle<'_>, key: u64) -> u64 {
        self.tables
            .as_ref()
            .map_or(0, |it| it.in_flight(cycle, key))
    }

    fn earlier(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(self.earlier.as_deref(), |queue| queue.earlier.as_deref())
    }

    /// Its own lock may be held, because a queue's is always taken before an earlier one's.
    pub fn has_earlier_waiters(&self, cycle: Cycle<'_>, key: u64) -> bool {
        self.earlier().any(|queue| {
            queue.get(cycle).is_some_and(|shared| !shared.is_idle())
                && queue.with(cycle, |locked| locked.has_line(key)) == Some(true)
        })
    }

    /// For a stored zone.
    pub fn contender(&self, cycle: Cycle<'_>, key: u64) -> Contender {
        Contender {
            node: *NODE,
            held: self.in_flight_here(cycle, key),
        }
    }

    /// `None` once nobody waits for the key.
    fn wish(&self, cycle: Cycle<'_>, key: u64) -> Option<Wish> {
        let limit = self.with(cycle, |locked| locked.highest_limit(key))??;
        // It must last until a sweep is back at this key, and each waiter may have its own.
        let sweeps = self.get(cycle)?.depth() / STORED_KEYS_A_SWEEP as u64;
        Some(Wish {
            contender: self.contender(cycle, key),
            limit,
            lifetime: (SHORTEST_WISH + sweeps * SWEEP_MILLISECONDS).min(LONGEST_WISH),
        })
    }

    fn ask_store(self: &Rc<Self>, cycle: Cycle<'_>, key: u64) {
        let Some((stored, wish)) = self.stored.as_ref().zip(self.wish(cycle, key)) else {
            return;
        };
        let is_asked = self.asked.borrow().contains_key(&key);
        self.asked.borrow_mut().insert(key, is_asked);
        if is_asked {
            return;
        }
        let queue = Rc::clone(self);
        let on_reply = move |reply: Result<_, _>| {
            _ = nginx::with_cycle(|cycle| queue.on_reply(cycle, key, reply.ok()))
        };
        let sent =
            store::limits().and_then(|it| it.wait_for_slot(stored.index, key, wish, on_reply));
        if sent.is_err() {
            self.on_reply(cycle, key, None);
        }
    }

    /// Without a reply, the node's own count decides under `on_error=local`. Under the others
    /// waiters are called regardless, and meet it.
    fn on_reply(self: &Rc<Self>, cycle: Cycle<'_>, key: u64, taken: Option<u64>) {
        let on_error = self.stored.as_ref().and_then(|it| it.store.on_error);
        self.with(cycle, |locked| match taken {
            Some(taken) => locked.call(key, taken),
            None if on_error.is_some_and(|it| it != OnError::Local) => locked.call(key, 0),
            None => locked.call(key, self.in_flight_here(cycle, key)),
        });
        let is_outdated = self.asked.borrow_mut().remove(&key);
        if is_outdated == Some(true) {
            self.ask_store(cycle, key);
        }
    }

    pub fn report(&self, cycle: Cycle<'_>) -> Option<QueueReport> {
        let shared = self.shared.get(cycle)?;
        let earlier = self.earlier().filter_map(|queue| queue.get(cycle));
        let depth = earlier.chain([shared]).map(queue::Queue::depth).sum();
        Some(shared.waits.report(depth))
    }
}
