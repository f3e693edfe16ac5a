//! One nginx: its workers, its shared memory and its state files, which are real ones.

use super::lease::Leases;
use super::{MASTER, SLOTS, World, count_in, words};
use limit_id_limiter::clock::Clock;
use limit_id_limiter::lock::{Peers, Process, Word};
use limit_id_limiter::queue::Queue;
use limit_id_limiter::rule::Kind;
use limit_id_limiter::state::{
    Change, Counts, Handover, Partner, Persistent, SecretRecord, Standing, StateFile, Successor,
    TableHandover,
};
use limit_id_limiter::table::{Entry, OnFull, Table, Taken};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use tempfile::TempDir;

const SECRET: SecretRecord = SecretRecord {
    fingerprint: 1,
    random_secret: None,
};

thread_local! {
    static LAST_WORKER: Cell<u32> = const { Cell::new(1) };
    static KILLED: RefCell<HashSet<u32>> = RefCell::default();
}

/// A table that a file keeps.
pub struct Kept {
    pub table: Table<'static>,
    given: Table<'static>,
    standing: Word,
    successor: Word,
}

impl Kept {
    fn handover(&'static self, partner: Option<Partner<'static>>) -> TableHandover<'static> {
        TableHandover {
            counts: Counts::of(&self.table)
                .with_standing(&self.standing)
                .with_partner(partner),
            given: &self.given,
            successor: &self.successor,
        }
    }
}

/// The shared memory that a reload keeps, and a resize or a new master replaces.
pub struct Memory {
    pub own: Kept,
    pub seen: Kept,
    doubts: Kept,
    pub slots: Table<'static>,
    pub queue: Queue<'static>,
}

impl Memory {
    fn new(size: usize) -> &'static Self {
        let table = |kind| Table::new(words(size), kind, OnFull::Refuse).unwrap();
        let [own, seen, doubts] = [(); 3].map(|()| Kept {
            table: table(Kind::Quota),
            given: table(Kind::Quota),
            standing: Word::default(),
            successor: Word::default(),
        });
        doubts.standing.store(Standing::Stored as u64, Relaxed);
        let queue = Queue::new(words(Queue::words_for(20))).unwrap();
        queue.set_limit(SLOTS);
        Box::leak(Box::new(Self {
            own,
            seen,
            doubts,
            queue,
            slots: table(Kind::Concurrency),
        }))
    }

    pub fn standing(&self) -> Standing {
        Standing::of(&self.own.standing)
    }

    /// Refunds go to `store`, if the configuration has one.
    fn tables(&'static self, store: Option<&'static World>) -> [TableHandover<'static>; 3] {
        let refund_in_store = Box::new(move |taken: Taken| {
            if let Some(world) = store {
                world
                    .store
                    .send(Change::Refund(taken.id, taken.entry), world.clock.get());
            }
        });
        let seen = |partner| {
            let seen = self.seen.handover(partner);
            let counts = seen.counts.with_doubts(Some(&self.doubts.table));
            TableHandover { counts, ..seen }
        };
        [
            self.own.handover(Some(Partner::Seen {
                seen: seen(None),
                refund_in_store,
            })),
            seen(Some(Partner::Own(self.own.handover(None).counts))),
            self.doubts.handover(None),
        ]
    }

    pub fn note_refund(&self, id: u64, clock: Clock) {
        if self.doubts.successor.load(Relaxed) != Successor::None as u64 {
            self.doubts.table.doubt(id, clock, MASTER);
        }
    }
}

/// Of calls to a model. A resize and an upgrade keep them.
pub struct Holds {
    pub table: Table<'static>,
    pub queue: Queue<'static>,
}

impl Holds {
    fn new() -> &'static Self {
        let queue = Queue::new(words(Queue::words_for(100))).unwrap();
        queue.set_limit(1);
        let table = crate::request::holds_table();
        Box::leak(Box::new(Self { table, queue }))
    }
}

pub struct Worker {
    pub world: &'static World,
    pub holds: &'static Holds,
    pub memory: &'static Memory,
    pub process: Process,
    pub has_store: bool,
    pub leases: Leases,
    /// The node's.
    sent_since_save: &'static RefCell<HashMap<u64, u64>>,
}

impl Worker {
    pub fn is_of(&self, memory: &Memory) -> bool {
        std::ptr::eq(self.memory, memory)
    }

    /// Sends the store what the node has counted alone.
    pub fn carry(&self) {
        let (own, clock) = (&self.memory.own.table, self.world.clock.get());
        if self.has_store
            && self.memory.standing() == Standing::Stored
            && !self.world.store.is_down()
        {
            own.take_from(0..own.bucket_count(), clock, self.process, |taken| {
                self.memory
                    .seen
                    .table
                    .put(taken.id, taken.entry, clock, self.process);
                self.world
                    .store
                    .send(Change::Charge(taken.id, taken.entry), clock);
                if let Entry::Quota { count, .. } = taken.entry {
                    *self
                        .sent_since_save
                        .borrow_mut()
                        .entry(taken.id)
                        .or_default() += count;
                }
                true
            });
        }
    }

    /// After [`Self::carry`].
    fn clear_doubts(&self) {
        let (Memory { seen, doubts, .. }, World { store, clock, .. }) = (self.memory, self.world);
        if !self.has_store || store.is_down() {
            return;
        }
        for id in doubts.table.ids_in(0..doubts.table.bucket_count()) {
            doubts.table.remove(id, self.process);
            let (digest, counters) = (seen.table.digest(id), store.counters(id, clock.get()));
            assert!(
                seen.table
                    .correct(id, digest, &counters, clock.get(), self.process)
            );
        }
    }
}

pub struct Node {
    world: &'static World,
    memory: &'static Memory,
    pub holds: &'static Holds,
    has_store: bool,
    accepting: Vec<&'static Worker>,
    draining: Vec<&'static Worker>,
    /// Of the old master, while an upgrade can be rolled back.
    upgraded_from: Option<&'static Memory>,
    files: [StateFile; 3],
    pub saved_at: u64,
    sent_since_save: &'static RefCell<HashMap<u64, u64>>,
    _directory: TempDir,
}

impl Node {
    pub fn start(world: &'static World, has_store: bool) -> Self {
        // Each save waits for the disk.
        let directory = TempDir::new_in("/dev/shm")
            .or_else(|_| TempDir::new())
            .unwrap();
        let mut node = Self {
            world,
            memory: Memory::new(2000),
            holds: Holds::new(),
            has_store,
            accepting: Vec::new(),
            draining: Vec::new(),
            upgraded_from: None,
            files: ["z", "z.seen", "z.doubts"]
                .map(|name| StateFile::new(directory.path().join(name))),
            saved_at: world.clock.get().steady,
            sent_since_save: Box::leak(Box::default()),
            _directory: directory,
        };
        node.reload();
        node.save_all();
        node
    }

    fn clock(&self) -> Clock {
        self.world.clock.get()
    }

    pub fn has_store(&self) -> bool {
        self.has_store
    }

    pub fn newest_generation(&self) -> &'static Memory {
        self.memory
    }

    pub fn accepting_worker(&self, pick: usize) -> &'static Worker {
        self.accepting[pick % self.accepting.len()]
    }

    fn spawn(&mut self) {
        let id = LAST_WORKER.replace(LAST_WORKER.get() + 1) + 1;
        let peers = &Peers {
            is_alive: |id| !KILLED.with_borrow(|killed| killed.contains(&id)),
            ..Peers::LIVING
        };
        let process = Process { id, peers };
        self.memory.slots.join(process);
        self.holds.table.join(process);
        let (world, memory, has_store) = (self.world, self.memory, self.has_store);
        self.accepting.push(Box::leak(Box::new(Worker {
            world,
            holds: self.holds,
            memory,
            process,
            has_store,
            leases: Leases::default(),
            sent_since_save: self.sent_since_save,
        })));
    }

    pub fn reload(&mut self) {
        let Memory { own, seen, .. } = self.memory;
        own.handover(None)
            .counts
            .set_store(&seen.table, self.has_store, self.clock(), MASTER);
        self.draining.append(&mut self.accepting);
        self.spawn();
        self.spawn();
    }

    pub fn resize(&mut self, size: usize) {
        let old = std::mem::replace(&mut self.memory, Memory::new(size));
        for (new, old) in self.memory.tables(None).iter().zip(old.tables(None)) {
            new.counts.succeed(&old, self.clock(), MASTER);
        }
        self.upgraded_from = None;
        self.reload();
    }

    /// By a reload, which makes new tables.
    pub fn add_or_remove_store(&mut self) {
        self.has_store = !self.has_store;
        self.resize(2000);
    }

    fn kept(
        &self,
        memory: &'static Memory,
    ) -> impl Iterator<Item = (&StateFile, TableHandover<'static>)> {
        self.files
            .iter()
            .zip(memory.tables(self.has_store.then_some(self.world)))
    }

    fn save(&self, file: &StateFile, contents: &dyn Persistent) -> bool {
        file.save((contents, SECRET), None, self.clock(), MASTER, || true)
            .is_ok()
    }

    fn save_all(&self) {
        self.take_in();
        assert!(
            self.kept(self.memory)
                .all(|(file, kept)| self.save(file, &kept.counts))
        );
    }

    fn take_in(&self) {
        for (file, kept) in self.kept(self.memory) {
            file.take_in(&kept.counts, SECRET, self.clock(), MASTER)
                .unwrap();
        }
    }

    fn pass_on(&self, memory: &'static Memory) {
        for (file, kept) in self.kept(memory) {
            file.pass_on(&kept, SECRET, self.clock(), MASTER).unwrap();
        }
    }

    /// As a new master does.
    fn load(&mut self) {
        self.memory = Memory::new(2000);
        for (file, kept) in self.kept(self.memory) {
            file.load(&kept.counts, SECRET, self.clock(), MASTER)
                .unwrap();
        }
        self.take_in();
        self.reload();
    }

    pub fn upgrade(&mut self) {
        self.take_in();
        for (file, kept) in self.kept(self.memory) {
            kept.hand_over(self.clock(), MASTER, &mut |copy| self.save(file, copy));
        }
        self.upgraded_from = Some(self.memory);
        self.load();
    }

    /// The new master's workers must be idle.
    pub fn roll_back(&mut self) {
        let Some(old) = self.upgraded_from.take() else {
            return;
        };
        self.return_leases();
        self.accepting.clear();
        self.draining.retain(|worker| !worker.is_of(self.memory));
        self.save_all();
        self.memory = old;
        for (file, kept) in self.kept(old) {
            file.take_back(&kept, SECRET, self.clock(), MASTER).unwrap();
        }
        self.reload();
    }

    /// All its workers must be idle.
    pub fn restart(&mut self, has_store: bool) {
        self.return_leases();
        self.draining.append(&mut self.accepting);
        for worker in std::mem::take(&mut self.draining) {
            self.pass_on(worker.memory);
        }
        self.save_all();
        (self.has_store, self.upgraded_from) = (has_store, None);
        self.load();
    }

    /// As the timers of draining workers and of the cache manager do.
    pub fn save_in_time(&mut self) {
        for worker in &self.draining {
            self.pass_on(worker.memory);
        }
        self.save_all();
        self.saved_at = self.clock().steady;
        self.sent_since_save.take();
    }

    pub fn workers(&self) -> impl Iterator<Item = &'static Worker> {
        self.accepting.iter().chain(&self.draining).copied()
    }

    fn return_leases(&self) {
        for worker in self.workers() {
            worker.leases.hand_back(self.world);
        }
    }

    /// It starts again from its files. Gives, by id, what it has sent the store since it saved them.
    pub fn crash(&mut self) -> HashMap<u64, u64> {
        self.accepting.clear();
        self.draining.clear();
        (self.upgraded_from, self.holds) = (None, Holds::new());
        self.load();
        self.sent_since_save.take()
    }

    pub fn kill_worker(&mut self, pick: usize) -> &'static Worker {
        let worker = self.accepting.swap_remove(pick % self.accepting.len());
        KILLED.with_borrow_mut(|killed| killed.insert(worker.process.id));
        self.spawn();
        worker
    }

    /// Lets idle draining workers exit, and does what timers do.
    pub fn tend(&mut self, is_busy: impl Fn(*const Worker) -> bool) {
        self.return_leases();
        for worker in Vec::from_iter(self.draining.extract_if(.., |it| !is_busy(*it))) {
            self.pass_on(worker.memory);
        }
        self.take_in();
        self.accepting[0].carry();
        self.accepting[0].clear_doubts();
        for worker in self.workers() {
            worker.memory.slots.reclaim(worker.process);
            worker.memory.queue.drop_the_dead(worker.process, false);
            worker.holds.table.reclaim(worker.process);
            worker.holds.queue.drop_the_dead(worker.process, false);
        }
    }

    pub fn forgive(&self, id: u64) {
        self.memory.own.table.remove(id, MASTER);
        self.memory.seen.table.remove(id, MASTER);
    }

    fn own_count(&self, id: u64) -> u64 {
        count_in(&self.memory.own.table, id, self.clock())
    }

    /// What it would decide by, without a store. `None` if it knows that it must ask one first.
    pub fn known_count(&self, id: u64) -> Option<u64> {
        let Memory { seen, doubts, .. } = self.memory;
        if self.has_store {
            return Some(count_in(&seen.table, id, self.clock()));
        }
        (count_in(&doubts.table, id, self.clock()) == 0).then(|| self.own_count(id))
    }

    /// What the store would get from this node.
    pub fn unsent(&self, id: u64) -> u64 {
        let has_left = self.memory.standing() == Standing::Left;
        let in_store = count_in(&self.memory.seen.table, id, self.clock());
        self.own_count(id) - if has_left { in_store } else { 0 }
    }

    pub fn in_flight(&self, id: u64) -> u64 {
        count_in(&self.memory.slots, id, self.clock())
    }
}
