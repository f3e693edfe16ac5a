//! Workers that are killed, reloads, and a graceful stop.

use super::{depth, enqueue, enqueue_on, http, one_slot, serve, start, wait_for_depth};
use limit_id_tests::{Config, Signal, wait_until, wait_within};

#[test]
fn the_slot_of_a_killed_holder_goes_to_a_waiter_and_a_killed_waiter_is_gone() {
    let mut nginx = one_slot("queue=1m fair=$caller");
    let workers = nginx.worker_pids();
    let mut holder = nginx.connect_to(workers[0]);
    holder.begin("/?u=a");
    nginx.upstream().wait_until_holding(1);
    let _waiters = [(1, "/doomed?u=a"), (2, "/next?u=a")]
        .map(|(at, path)| enqueue_on(&nginx, nginx.connect_to(workers[at]), path));
    nginx.kill_worker(workers[1]);
    wait_within(2, "the dead waiter to go", || depth(&nginx) == 1);
    nginx.kill_worker(workers[0]);
    wait_within(2, "the dead holder's slot", || nginx.upstream().held() == 2);
    assert_eq!(nginx.upstream().requests()[1].path, "/next?u=a");
}

#[test]
fn the_turn_of_a_worker_that_is_killed_before_it_wakes_goes_to_the_next() {
    let mut nginx = one_slot("queue=1m");
    let workers = nginx.worker_pids();
    let mut holder = nginx.connect_to(workers[0]);
    holder.begin("/");
    nginx.upstream().wait_until_holding(1);
    let _waiters = [(1, "/doomed"), (2, "/next")]
        .map(|(at, path)| enqueue_on(&nginx, nginx.connect_to(workers[at]), path));
    // A new connection could be left to the frozen worker.
    let mut probe = nginx.connect_to(workers[2]);
    nginx.signal_process(workers[1], Signal::STOP);
    nginx.upstream().release();
    wait_until("the call", || {
        probe.send("/limits/zones").json()["zones"][0]["queue"]["depth"] == 1
    });
    assert_eq!(nginx.upstream().count(), 1);
    // And so is the one that has called it.
    workers[..2]
        .iter()
        .for_each(|&worker| nginx.kill_worker(worker));
    wait_within(2, "the next waiter", || nginx.upstream().held() == 1);
    assert_eq!(nginx.upstream().requests()[1].path, "/next");
}

#[test]
fn waiters_of_old_workers_keep_their_places_and_follow_a_new_limit() {
    let config = |limit| Config::new(http(limit, "limit_id zone=z queue=1m;")).workers(3);
    let mut nginx = start("concurrent=1", "limit_id zone=z queue=1m;");
    let _held = nginx.begin_held("/");
    let _old = ["/1", "/2", "/3", "/4"].map(|path| enqueue(&nginx, path));
    nginx.reload_with(config("concurrent=3"));
    wait_within(0, "two further slots", || nginx.upstream().held() == 3);
    let _new = enqueue(&nginx, "/5");
    nginx.reload_with(config("concurrent=1"));
    assert_eq!([(); 3].map(|()| serve(&nginx, 1)), ["/3", "/4", "/5"]);
}

#[test]
fn a_slot_that_a_configuration_without_the_queue_frees_is_handed_on() {
    let mut nginx = one_slot("");
    let _held = nginx.begin_held("/");
    nginx.reload_with(http("concurrent=1", "limit_id zone=z queue=1m;"));
    let _waiter = enqueue(&nginx, "/next");
    assert_eq!(serve(&nginx, 1), "/next");
}

#[test]
fn a_graceful_stop_serves_those_who_wait() {
    let mut nginx = one_slot("queue=1m");
    let (_held, workers) = (nginx.begin_held("/"), nginx.worker_pids());
    let mut waiters =
        [1, 2].map(|at| enqueue_on(&nginx, nginx.connect_to(workers[at]), format!("/{at}")));
    nginx.signal(Signal::QUIT);
    nginx.wait_for_log("exited with code 0");
    assert_eq!([(); 2].map(|()| serve(&nginx, 1)), ["/1", "/2"]);
    nginx.upstream().release();
    assert_eq!(
        waiters.each_mut().map(|it| it.response().status),
        [200, 200]
    );
    nginx.stop();
}

#[test]
fn a_stopped_workers_waiters_are_passed_over_and_keep_their_places() {
    let nginx = one_slot("queue=1m");
    let workers = nginx.worker_pids();
    let [mut holder, mut last] = [(); 2].map(|()| nginx.connect_to(workers[0]));
    holder.begin("/");
    nginx.upstream().wait_until_holding(1);
    let _waiters = [(1, "/1"), (1, "/2"), (2, "/3"), (2, "/4")]
        .map(|(at, path)| enqueue_on(&nginx, nginx.connect_to(workers[at]), path));
    nginx.signal_process(workers[1], Signal::STOP);
    nginx.upstream().release();
    wait_within(1, "the next waiter", || nginx.upstream().count() == 2);
    assert_eq!(nginx.upstream().requests()[1].path, "/3");
    nginx.signal_process(workers[1], Signal::CONT);
    wait_for_depth(&nginx, 3);
    last.begin("/5");
    assert_eq!([(); 4].map(|()| serve(&nginx, 1)), ["/1", "/2", "/4", "/5"]);
}

fn resized(size: &str) -> Config {
    Config::new(http("concurrent=2", "limit_id zone=z queue=1m;").replace("256k", size)).workers(3)
}

#[test]
fn slots_and_waiters_from_before_a_resize_keep_counting_and_go_first() {
    let mut nginx = start("concurrent=2", "limit_id zone=z queue=1m;");
    let _held = ["/"; 2].map(|path| nginx.begin_held(path));
    let mut waiters = vec![enqueue(&nginx, "/1")];
    for (size, paths) in [("1m", ["/2", "/3"]), ("256k", ["/4", "/5"])] {
        nginx.reload_with(resized(size));
        waiters.extend(paths.map(|path| enqueue(&nginx, path)));
    }
    nginx.reload();
    waiters.push(enqueue(&nginx, "/6"));
    let zone = || nginx.send("/limits/zones/z").json();
    let key = format!(
        "/limits/zones/z/keys/{}",
        zone()["shared_id"].as_str().unwrap()
    );
    assert_eq!(nginx.upstream().held(), 2);
    assert_eq!(nginx.send(key).json()["spent"], 2);
    assert_eq!(zone()["requests"]["passed"], 2);
    assert_eq!(
        [(); 3].map(|()| serve(&nginx, 2)),
        ["/1 /2", "/3 /4", "/5 /6"]
    );
    let served = zone()["queue"]["waits"]["served"].take();
    nginx.reload_with(resized("2m"));
    assert_ne!(served, 0);
    assert_eq!(
        nginx.send("/limits/zones/z").json()["queue"]["waits"]["served"],
        served
    );
}

#[test]
fn a_draining_worker_counts_the_slots_that_were_taken_after_a_resize() {
    let mut nginx = start("concurrent=2", "limit_id zone=z queue=1m;");
    let mut late = nginx.connect();
    late.write(b"GET /late HTTP/1.1\r\nHost: a\r\n");
    nginx.reload_with(resized("1m"));
    let _held = ["/"; 2].map(|path| nginx.begin_held(path));
    late.write(b"\r\n");
    wait_for_depth(&nginx, 1);
    assert_eq!(serve(&nginx, 1), "/late");
}
