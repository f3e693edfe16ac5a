//! A queue for a fleet's slots.

use super::{enqueue, http, serve, start_with, wait_for_depth};
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Reply, in_parallel, wait_until, wait_within};
use std::time::Duration;

fn start(redis: &Redis, options: &str, lines: &str) -> Nginx {
    let zones = "concurrent=1 store=fleet; limit_id_zone all zone=y:256k concurrent=1 store=fleet";
    let nginx = start_with(node(
        &format!("{} {options}", redis.url()),
        &http(zones, lines),
    ));
    crate::fleet::wait_until_up(&nginx);
    nginx
}

const PATIENT: &str = "timeout=30s on_error=deny";

#[test]
fn a_slot_that_another_node_frees_is_taken_in_this_nodes_order() {
    let redis = Redis::start();
    let [here, there] =
        [(); 2].map(|()| start(&redis, PATIENT, "limit_id zone=z queue=1m fair=$caller;"));
    let _held = there.begin_held("/");
    let leaving = enqueue(&here, "/?u=c");
    let _waiters = ["/1?u=a", "/2?u=a", "/?u=b"].map(|path| enqueue(&here, path));
    drop(leaving);
    wait_for_depth(&here, 3);
    there.upstream().release();
    wait_within(0, "the other node's slot", || here.upstream().held() == 1);
    assert_eq!([(); 2].map(|()| serve(&here, 1)), ["/?u=b", "/2?u=a"]);
}

#[test]
fn crowds_on_two_nodes_all_get_through_two_stored_zones() {
    let redis = Redis::start();
    let nodes = [(); 2].map(|()| {
        start(
            &redis,
            PATIENT,
            "limit_id zone=z queue=1m; limit_id zone=y queue=1m;",
        )
    });
    nodes
        .iter()
        .for_each(|node| node.upstream().reply_with(|_| Reply::ok()));
    assert_eq!(
        in_parallel(12, |n| nodes[n % 2].connect().count_status(200, ["/"; 15])),
        [15; 12]
    );
}

#[test]
fn waiters_meet_on_error_when_the_store_goes() {
    for (on_error, status) in [("deny", 503), ("local", 200)] {
        let mut redis = Redis::start();
        let nginx = start(
            &redis,
            &format!("timeout=30s on_error={on_error}"),
            "limit_id zone=z queue=1m;",
        );
        let _held = nginx.begin_held("/");
        let mut waiters = ["/1", "/2"].map(|path| enqueue(&nginx, path));
        nginx.upstream().reply_with(|_| Reply::ok());
        redis.kill();
        if on_error == "local" {
            // The node still knows that its slot is taken.
            nginx.wait_for_log("is down");
            assert_eq!(nginx.upstream().count(), 1);
            nginx.upstream().release();
        }
        assert_eq!(
            waiters.each_mut().map(|it| it.response().status),
            [status; 2]
        );
    }
}

#[test]
fn a_request_that_passed_without_the_store_does_not_count_against_its_caller_later() {
    let mut redis = Redis::start();
    let nginx = start(
        &redis,
        "timeout=30s on_error=allow",
        "limit_id zone=z queue=1m fair=$caller;",
    );
    redis.kill();
    drop(nginx.begin_held("/?u=a"));
    nginx.wait_for_lines("waits.log", 1);
    nginx.upstream().release();
    wait_until("each worker to miss the store", || {
        nginx.error_log().lines_with("\" is down").len() >= 3
    });
    redis.restart();
    crate::fleet::wait_until_up(&nginx);
    let _held = nginx.begin_held("/");
    let _waiters = ["/?u=a", "/?u=b"].map(|path| enqueue(&nginx, path));
    assert_eq!(serve(&nginx, 1), "/?u=a");
}

#[test]
fn a_busy_node_leaves_another_nodes_waiters_their_share() {
    let redis = Redis::start();
    let [busy, quiet] = [(); 2].map(|()| {
        let http = http("concurrent=4 store=fleet", "limit_id zone=z queue=1m;");
        start_with(node(&format!("{} {PATIENT}", redis.url()), &http))
    });
    let held = ["/"; 4].map(|path| busy.begin_held(path));
    let _backlog = ["/"; 8].map(|path| enqueue(&busy, path));
    let _waiters = ["/"; 3].map(|path| enqueue(&quiet, path));
    // Each slot goes to the node that then holds fewer.
    for (holder, served) in held.into_iter().zip([[4, 1], [4, 2], [5, 2]]) {
        wait_until_in_line(&redis, 2);
        drop(holder);
        wait_until("the slot to be handed on", || {
            [&busy, &quiet].map(|node| node.upstream().count()) == served
        });
    }
}

#[test]
fn a_node_with_no_queue_of_its_own_does_not_take_a_slot_that_another_waits_for() {
    let redis = Redis::start();
    let [busy, quiet] = [(); 2].map(|()| start(&redis, PATIENT, "limit_id zone=z queue=1m;"));
    let mut client = busy.begin_held("/");
    let _waiter = enqueue(&quiet, "/waiter");
    wait_until_in_line(&redis, 1);
    // Longer than the shortest turn.
    std::thread::sleep(Duration::from_millis(200));
    client.begin("/again");
    busy.upstream().release();
    quiet.upstream().wait_until_holding(1);
    assert_eq!(busy.upstream().count(), 1);
}

#[test]
fn no_slot_stays_free_for_a_node_that_has_died() {
    let redis = Redis::start();
    let [here, mut there] = [(); 2].map(|()| start(&redis, PATIENT, "limit_id zone=z queue=1m;"));
    let _held = here.begin_held("/");
    let _lost = enqueue(&there, "/");
    wait_until_in_line(&redis, 1);
    let _waiter = enqueue(&here, "/next");
    there.kill();
    assert_eq!(serve(&here, 1), "/next");
}

fn wait_until_in_line(redis: &Redis, nodes: usize) {
    wait_until("the nodes to be in line", || {
        let line = redis.cli(&["KEYS", "*:z:*:waiting"]);
        redis.cli(&["HLEN", &line]) == nodes.to_string()
    });
}

#[test]
fn slots_keep_counting_when_the_store_comes_or_goes_with_a_resize() {
    let redis = Redis::start();
    let config = |size, store| {
        let http = http(
            &format!("concurrent=1 {store}"),
            "limit_id zone=z queue=1m;",
        );
        node(
            &format!("{} {PATIENT}", redis.url()),
            &http.replace("256k", size),
        )
        .workers(3)
    };
    let mut nginx = start_with(config("256k", ""));
    let mut requests = vec![nginx.begin_held("/")];
    for (size, store) in [
        ("256k", "store=fleet"),
        ("256k", ""),
        ("1m", "store=fleet"),
        ("2m", ""),
    ] {
        nginx.reload_with(config(size, store));
        let before = nginx.upstream().count();
        requests.push(nginx.begin("/next"));
        std::thread::sleep(Duration::from_millis(300));
        assert_eq!(nginx.upstream().count(), before, "{size} {store}");
        assert_eq!(serve(&nginx, 1), "/next");
    }
}
