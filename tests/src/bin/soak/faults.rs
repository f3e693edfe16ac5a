//! What is done to nginx and Redis while the traffic runs.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use limit_id_tests::redis::Redis;
use limit_id_tests::{Nginx, Signal, wait_for, wait_until};

use crate::config::{self, Generation, Setting};
use crate::ledger::{SharedLedger, now};

const MAX_PAUSE_MILLIS: u64 = 1500;
/// Far below the 12 seconds after which the store lets a slot lapse.
const MAX_FREEZE_MILLIS: u64 = 1500;

pub struct Faults<'a> {
    pub nginx: &'a mut Nginx,
    pub ledger: SharedLedger,
    pub redis: &'a Redis,
    pub rng: Rng,
}

impl Faults<'_> {
    /// Goes in rounds, so that even the shortest run has each kind of fault. Says how many rounds
    /// there were.
    pub fn strike_until(&mut self, end: Instant) -> usize {
        let mut round = [
            Self::kill_worker,
            Self::kill_worker,
            Self::kill_cache_manager,
            Self::change_limits,
            Self::resize,
            Self::resize,
        ];
        let mut rounds = 0;
        while rounds == 0 || Instant::now() < end {
            self.rng.shuffle(&mut round);
            for fault in round {
                self.pause(MAX_PAUSE_MILLIS);
                fault(self);
            }
            self.while_redis_is_frozen(round[0]);
            rounds += 1;
        }
        rounds
    }

    pub fn while_redis_is_frozen(&mut self, fault: fn(&mut Self)) {
        self.pause(MAX_PAUSE_MILLIS);
        let (redis, length) = (
            self.redis,
            Duration::from_millis(self.rng.u64(100..MAX_FREEZE_MILLIS)),
        );
        redis.freeze();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(length);
                redis.thaw();
            });
            self.pause(MAX_FREEZE_MILLIS / 2);
            fault(self);
        });
    }

    fn kill_worker(&mut self) {
        let pid = self.rng.choice(self.nginx.worker_pids()).unwrap();
        self.ledger.lock().killed_workers.push(pid);
        self.nginx.kill_worker(pid);
    }

    /// It is the process that saves state files and sweeps tables.
    fn kill_cache_manager(&mut self) {
        let pid = wait_for("a cache manager", || self.nginx.cache_manager_pid());
        self.nginx
            .allow_fault(&format!("cache manager process {pid} exited on signal 9"));
        self.nginx.signal_process(pid, Signal::KILL);
        wait_until("the cache manager to go", || {
            !self.nginx.child_pids().contains(&pid)
        });
    }

    fn change_limits(&mut self) {
        self.reload(self.generation().size);
    }

    fn resize(&mut self) {
        let size = self.other_than(self.generation().size, Generation::SIZES);
        self.reload(size);
    }

    fn reload(&mut self, size: u64) {
        let old = self.generation();
        let new = Generation {
            number: old.number + 1,
            size,
            limit: self.other_than(old.limit, Generation::LIMITS),
        };
        let config = config::build(Setting::Faults, new, self.redis);
        self.ledger.lock().generations.push((new, now()));
        self.nginx.reload_with(config);
    }

    fn generation(&self) -> Generation {
        self.ledger.lock().generations.last().unwrap().0
    }

    fn other_than(&mut self, current: u64, mut choices: [u64; 3]) -> u64 {
        self.rng.shuffle(&mut choices);
        choices
            .into_iter()
            .find(|&choice| choice != current)
            .unwrap()
    }

    fn pause(&mut self, max_millis: u64) {
        thread::sleep(Duration::from_millis(self.rng.u64(..max_millis)));
    }
}
