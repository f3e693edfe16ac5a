//! `kill -9` of a worker leaves no slot and no lock behind.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use limit_id_tests::{Config, Connection, Nginx, in_parallel, wait_until, wait_within};

const TWO_SLOTS: &str = "
    limit_id_zone all zone=slots:64k concurrent=2;
    server {
        %listen%;
        location / {
            limit_id zone=slots;
            proxy_pass http://%upstream%;
        }
        location /worker { return 200 $pid; }
    }";

/// Holds a slot through the given worker.
fn hold_through(nginx: &Nginx, worker: u32) -> Connection {
    let mut connection = nginx.connect_to(worker);
    let held_before = nginx.upstream().held();
    connection.begin("/hold");
    nginx.upstream().wait_until_holding(held_before + 1);
    connection
}

#[test]
fn the_slots_of_a_killed_worker_come_back_every_time() {
    let mut nginx = Nginx::start(TWO_SLOTS);
    for _round in 0..3 {
        let _held = [nginx.begin_held("/hold"), nginx.begin_held("/hold")];
        assert_eq!(nginx.status("/"), 429);
        nginx.kill_worker(nginx.worker_pids()[0]);
        wait_within(2, "the dead worker's slot", || nginx.status("/") == 200);
    }
}

#[test]
fn the_slots_of_a_living_worker_stay_held() {
    let mut nginx = Config::new(TWO_SLOTS).workers(2).start();
    let workers = nginx.worker_pids();
    let _doomed = hold_through(&nginx, workers[0]);
    let mut surviving = hold_through(&nginx, workers[1]);
    nginx.kill_worker(workers[0]);
    // Another worker could still hold the slot of this request when the next one comes.
    let mut probe = nginx.connect_to(workers[1]);
    wait_within(2, "the dead worker's slot", || {
        probe.send("/").status == 200
    });

    let _next = hold_through(&nginx, workers[1]);
    assert_eq!(nginx.status("/"), 429);
    nginx.upstream().release();
    assert_eq!(surviving.response().status, 200);
}

#[test]
fn the_slots_of_a_worker_killed_while_draining_come_back() {
    let mut nginx = Nginx::start(TWO_SLOTS);
    let old_worker = nginx.worker_pids()[0];
    let _held = [nginx.begin_held("/hold"), nginx.begin_held("/hold")];
    nginx.reload();
    assert_eq!(nginx.status("/"), 429);

    // The master starts no replacement for a worker that it had told to quit.
    nginx.kill_worker(old_worker);
    wait_within(2, "the dead worker's slot", || nginx.status("/") == 200);
}

#[test]
fn killing_busy_workers_blocks_nobody_and_loses_no_charge() {
    const QUOTA: i64 = 1_000_000;
    let mut nginx = Config::new(
        "limit_id_zone all zone=total:32k quota=1000000/1h scope=source;
         limit_id_zone all zone=slots:32k concurrent=100 scope=source;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=total; limit_id zone=slots; empty_gif; } }",
    )
    .workers(4)
    .start();
    let (address, passed, broken) = (nginx.address(), &AtomicUsize::new(0), &AtomicUsize::new(0));

    thread::scope(|scope| {
        let killer = scope.spawn(|| {
            for round in 0..12 {
                let goal = passed.load(Relaxed) + 100;
                wait_until("traffic to flow", || passed.load(Relaxed) >= goal);
                nginx.kill_worker(nginx.worker_pids()[round % 4]);
            }
        });
        in_parallel(8, |_| {
            let mut connection = Connection::open(address);
            while !killer.is_finished() {
                if let Ok(response) = connection.try_send("/") {
                    assert_eq!(response.status, 200);
                    passed.fetch_add(1, Relaxed);
                } else {
                    broken.fetch_add(1, Relaxed);
                    connection = Connection::open(address);
                }
            }
        });
    });

    let charged = (QUOTA - nginx.send("/").remaining("total") - 1) as usize;
    let (passed, broken) = (passed.load(Relaxed), broken.load(Relaxed));
    assert!(
        (passed..=passed + broken).contains(&charged),
        "{charged} charged, {passed} passed, {broken} broken"
    );
    wait_within(2, "every slot to come back", || {
        nginx.send("/").remaining("slots") == 99
    });
}
