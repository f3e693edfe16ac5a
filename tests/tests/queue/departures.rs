//! Waiters that leave or time out.

use super::{depth, enqueue, http, one_slot, serve, start, start_with, wait_for_depth};
use limit_id_tests::{Config, Reply, in_parallel, wait_until};
use std::time::Duration;

#[test]
fn a_waiter_that_leaves_gives_up_its_place_over_http_1_and_2() {
    let nginx = one_slot("queue=1m");
    let (_held, leaving, client) = (
        nginx.begin_held("/"),
        enqueue(&nginx, "/1"),
        nginx.connect_http2(),
    );
    let reset = client.begin("/2");
    wait_for_depth(&nginx, 2);
    let staying = client.begin("/3");
    wait_for_depth(&nginx, 3);
    drop(leaving);
    reset.reset();
    wait_for_depth(&nginx, 1);
    assert!(
        nginx
            .wait_for_lines("waits.log", 2)
            .iter()
            .all(|line| line.contains(" 499 DELAYED "))
    );
    assert_eq!(serve(&nginx, 1), "/3");
    nginx.upstream().release();
    assert_eq!(staying.response().status, 200);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn over_http_3_one_waits_and_one_that_cancels_never_reaches_the_upstream() {
    let nginx = start_with(Config::new(http("concurrent=1", "limit_id zone=z queue=1m;")).http3());
    let (_held, client) = (nginx.begin_held("/"), nginx.connect_http3());
    let cancelled = client.begin("/cancelled");
    wait_for_depth(&nginx, 1);
    cancelled.cancel();
    let staying = client.begin("/staying");
    wait_until("the second stream", || {
        depth(&nginx) + nginx.read_file("waits.log").lines().count() as u64 == 2
    });
    assert_eq!(serve(&nginx, 1), "/staying");
    nginx.upstream().release();
    assert_eq!(staying.response().status, 200);
}

#[test]
fn no_slot_is_lost_to_those_who_leave_or_time_out_just_as_they_get_one() {
    let nginx = start(
        "concurrent=2",
        "limit_id zone=z queue=4ms fair=$caller;
         location /patient { limit_id zone=z queue=1m fair=$caller; proxy_pass http://%upstream%; }",
    );
    nginx.upstream().reply_with(|_| {
        std::thread::sleep(Duration::from_millis(1));
        Reply::ok()
    });
    in_parallel(9, |client| {
        for round in 0..40 {
            let pause = || std::thread::sleep(Duration::from_micros(round * 100));
            match client % 4 {
                0 => assert_eq!(nginx.status("/patient?u=a"), 200),
                1 => assert!([200, 429].contains(&nginx.status("/?u=b"))),
                2 => drop((nginx.begin("/patient?u=c"), pause())),
                _ => (nginx.connect_http2().begin("/patient?u=d"), pause())
                    .0
                    .reset(),
            }
        }
    });
    wait_for_depth(&nginx, 0);
    nginx.upstream().reply_with(|request| {
        if request.path == "/patient" {
            Reply::ok().held()
        } else {
            Reply::ok()
        }
    });
    let _both = [(); 2].map(|()| nginx.begin_held("/patient"));
    assert_eq!(nginx.status("/"), 429);
}

#[test]
fn one_that_times_out_or_leaves_gets_its_quota_back_but_not_its_rate() {
    let nginx = start(
        "concurrent=1; limit_id_zone $caller zone=quota:64k quota=9/1h; limit_id_zone $caller zone=rate:64k rate=1r/h",
        "limit_id zone=quota; limit_id zone=rate burst=8 nodelay; limit_id zone=z queue=200ms;
         location /patient { limit_id zone=z queue=1m; proxy_pass http://%upstream%; }",
    );
    let _held = nginx.begin_held("/");
    assert_eq!(nginx.send("/?u=a").refused_by(), Some("z"));
    drop(enqueue(&nginx, "/patient?u=a"));
    nginx.wait_for_lines("waits.log", 2);
    let spent = |zone| {
        nginx
            .send(format!("/limits/zones/{zone}/keys/user:a"))
            .json()["spent"]
            .as_f64()
            .unwrap()
            .ceil()
    };
    assert_eq!((spent("quota"), spent("rate")), (0.0, 2.0));
}

#[test]
fn the_post_action_of_a_waiter_that_has_left_keeps_no_slot_from_others() {
    let nginx = start(
        "concurrent=1",
        "limit_id zone=z queue=1m; location /left { post_action /after; proxy_pass http://%upstream%; }",
    );
    let held = nginx.begin_held("/");
    drop(enqueue(&nginx, "/left"));
    nginx.upstream().wait_until_holding(2);
    drop(held);
    let _next = nginx.begin_held("/next");
}
