//! Who waits, who goes next, and who is refused.

use super::{depth, enqueue, enqueue_on, one_slot, serve, start, wait_for_depth};
use limit_id_tests::{Reply, in_parallel, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[test]
fn waiters_are_served_in_the_order_that_they_came_across_workers() {
    let nginx = one_slot("queue=1m");
    let (mut first, workers) = (nginx.begin_held("/first"), nginx.worker_pids());
    let mut waiters: Vec<_> = (0..9)
        .map(|n| enqueue_on(&nginx, nginx.connect_to(workers[n % 3]), format!("/{n}")))
        .collect();
    for n in 0..9 {
        assert_eq!(serve(&nginx, 1), format!("/{n}"));
    }
    let (first, second) = (first.response(), waiters[0].response());
    assert_eq!(
        (first.header("Status"), first.header("Wait")),
        (Some("PASSED"), Some("0.000"))
    );
    assert_eq!(
        (second.status, second.header("Status")),
        (200, Some("DELAYED"))
    );
    assert!(second.header("Wait").unwrap().parse::<f64>().unwrap() > 0.0);
    nginx.wait_for_log("delaying request, in the queue of zone \"z\"");
}

#[test]
fn one_that_waits_too_long_is_refused_as_it_would_have_been() {
    let nginx = start(
        "concurrent=1",
        "limit_id zone=z queue=300ms; location /now { limit_id zone=z; empty_gif; }",
    );
    let _held = nginx.begin_held("/");
    let (late, at_once) = (nginx.send("/"), nginx.send("/now"));
    let [late_text, text] = [&late, &at_once].map(|it| {
        it.text()
            .replace(it.json()["reset_at"].as_str().unwrap(), "")
    });
    assert_eq!(
        (late.status, late_text, late.header("Status")),
        (429, text, Some("REJECTED"))
    );
    for name in [
        "Retry-After",
        "RateLimit",
        "RateLimit-Policy",
        "X-RateLimit-Name",
    ] {
        assert_eq!(late.header(name), at_once.header(name));
    }
    assert!(late.header("Wait").unwrap().parse::<f64>().unwrap() >= 0.3);
    let metrics = nginx.send("/limits/metrics");
    for line in [
        "limit_id_queue_depth{zone=\"z\"} 0",
        "limit_id_queue_waits_total{zone=\"z\",result=\"timed_out\"} 1",
        "# TYPE limit_id_queue_wait_seconds histogram",
        "limit_id_queue_wait_seconds_bucket{zone=\"z\",le=\"0.25\"} 0",
        "limit_id_queue_wait_seconds_bucket{zone=\"z\",le=\"+Inf\"} 1",
        "limit_id_queue_wait_seconds_count{zone=\"z\"} 1",
    ] {
        assert!(
            metrics.text().lines().any(|it| it == line),
            "{line}\n{}",
            metrics.text()
        );
    }
}

#[test]
fn a_crowd_is_served_whole_and_never_over_the_limit() {
    for parameters in ["", "fair=$caller"] {
        let nginx = start(
            "concurrent=3",
            &format!("limit_id zone=z queue=1m {parameters};"),
        );
        let (now, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
        let seen = Arc::clone(&most);
        nginx.upstream().reply_with(move |_| {
            seen.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
            std::thread::yield_now();
            now.fetch_sub(1, SeqCst);
            Reply::ok()
        });
        let passed = in_parallel(20, |n| {
            nginx
                .connect()
                .count_status(200, vec![format!("/?u={}", n % 4); 25])
        });
        assert!(
            passed == [25; 20] && most.load(SeqCst) <= 3 && depth(&nginx) == 0,
            "{passed:?} {most:?}"
        );
    }
}

#[test]
fn with_fair_equals_take_turns() {
    let nginx = one_slot("queue=1m fair=$caller");
    let _held = nginx.begin_held("/?u=a");
    let _waiters =
        ["a", "a", "a", "b", "b", "c"].map(|caller| enqueue(&nginx, format!("/?u={caller}")));
    assert_eq!(
        [(); 6]
            .map(|()| serve(&nginx, 1).replace("/?u=", ""))
            .concat(),
        "abcaba"
    );
}

#[test]
fn a_caller_alone_takes_every_slot_and_the_next_goes_to_who_holds_fewest_for_its_weight() {
    let nginx = start(
        "concurrent=4",
        "limit_id zone=z queue=1m fair=$caller weight=$arg_w;",
    );
    let held = [(); 4].map(|()| nginx.begin_held("/?u=a"));
    let _waiters =
        [["/?u=a"; 4], ["/?u=b&w=3"; 4]].map(|paths| paths.map(|path| enqueue(&nginx, path)));
    for (connection, count) in held.into_iter().zip(5..) {
        drop(connection);
        nginx.upstream().wait_until_holding(count);
    }
    let next: Vec<_> = nginx
        .upstream()
        .requests()
        .into_iter()
        .skip(4)
        .map(|it| it.path)
        .collect();
    assert_eq!(next, ["/?u=b&w=3", "/?u=b&w=3", "/?u=b&w=3", "/?u=a"]);
}

#[test]
fn a_full_queue_refuses_the_newest_of_the_caller_with_most_waiting() {
    let nginx = one_slot("queue=1m fair=$caller max_queue=3");
    let _held = nginx.begin_held("/?u=a");
    let [_oldest, _second, mut newest] =
        ["/1?u=a", "/2?u=a", "/3?u=a"].map(|path| enqueue(&nginx, path));
    assert_eq!(nginx.status("/4?u=a"), 429);
    let _other = nginx.begin("/?u=b");
    assert_eq!(
        (newest.response().refused_by(), depth(&nginx)),
        (Some("z"), 3)
    );
    assert_eq!(
        [(); 3].map(|()| serve(&nginx, 1)),
        ["/1?u=a", "/?u=b", "/2?u=a"]
    );
    assert_eq!(
        nginx.send("/limits/zones").json()["zones"][0]["queue"]["waits"]["displaced"],
        2
    );
}

#[test]
fn each_key_has_its_own_line_and_a_free_slot_is_taken_though_the_queue_is_full() {
    let nginx = start(
        "concurrent=9; limit_id_zone $caller zone=own:256k concurrent=1",
        "limit_id zone=own queue=1m max_queue=2;",
    );
    let _held = nginx.begin_held("/?u=a");
    let _waiters = ["/1?u=a", "/2?u=a"].map(|path| enqueue(&nginx, path));
    let _other = nginx.begin_held("/?u=b");
    assert_eq!(serve(&nginx, 1), "/1?u=a");
}

#[test]
fn under_plans_each_waits_for_its_own_limit() {
    let nginx = start("concurrent=$arg_n", "limit_id zone=z queue=1m;");
    let first = nginx.begin_held("/?n=1");
    let _narrow = enqueue(&nginx, "/narrow?n=1");
    let _second = nginx.begin_held("/?n=2");
    let _wide = enqueue(&nginx, "/wide?n=2");
    assert_eq!(nginx.status("/?n=0"), 429);
    drop(first);
    wait_until("the wider plan", || {
        nginx.upstream().requests().last().unwrap().path == "/wide?n=2"
    });
    wait_for_depth(&nginx, 1);
    nginx.upstream().wait_until_holding(3);
    assert_eq!(serve(&nginx, 1), "/narrow?n=1");
}

#[test]
fn a_dry_run_never_waits() {
    let nginx = one_slot("queue=1m fair=$caller dry_run");
    let mut both = [(); 2].map(|()| nginx.begin_held("/"));
    nginx.upstream().release();
    let statuses = both
        .each_mut()
        .map(|it| it.response().header("Status").unwrap().to_owned());
    assert_eq!(statuses, ["PASSED", "DELAYED_DRY_RUN"]);
    nginx.wait_for_log("delaying request, dry run, in the queue");
}
