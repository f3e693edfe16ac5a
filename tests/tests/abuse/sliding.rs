use super::{in_both, start};
use limit_id_tests::model::{self, chat};
use limit_id_tests::{Request, in_parallel};
use serde_json::json;
use std::thread::sleep;
use std::time::{Duration, Instant};

#[test]
fn a_burst_across_the_end_of_a_window_gets_no_second_budget() {
    in_both(
        1,
        "$caller zone=z:64k quota=10/2s sliding",
        "limit_id zone=z;",
        |nginx| {
            let (start, mut passed) = (Instant::now(), Vec::new());
            assert_eq!(nginx.status("/"), 200);
            sleep(Duration::from_millis(1700));
            while passed.len() < 15 {
                let sent = start.elapsed();
                passed.extend((nginx.status("/") == 200).then(|| (sent, start.elapsed())));
                sleep(Duration::from_millis(10));
            }
            assert!(
                passed
                    .windows(11)
                    .all(|it| it[10].1 - it[0].0 >= Duration::from_secs(2)),
                "{passed:?}"
            );
        },
    );
}

#[test]
fn retry_after_is_the_time_until_this_cost_fits() {
    in_both(
        1,
        "$caller zone=z:64k quota=10/8s sliding",
        "limit_id zone=z cost=$arg_n;",
        |nginx| {
            assert_eq!(nginx.status("/?n=3"), 200);
            sleep(Duration::from_secs(2));
            assert_eq!(nginx.status("/?n=7"), 200);
            let [more, some] = ["/?n=4", "/?n=3"].map(|path| nginx.send(path));
            assert!(
                more.number("Retry-After") > some.number("Retry-After")
                    && more.number("Retry-After") <= 9
            );
            assert_eq!(some.policy("RateLimit-Policy", "z").integer("w"), Some(8));
            assert!(
                some.text().contains("is spent. Try again in"),
                "{}",
                some.text()
            );
            assert_eq!(
                nginx.send("/limits/zones/z/keys/ip:127.0.0.1").json()["spent"],
                10
            );
            sleep(Duration::from_secs(some.number("Retry-After") as u64));
            assert_eq!(nginx.status("/?n=3"), 200);
        },
    );
}

#[test]
fn workers_that_race_admit_exactly_the_limit() {
    in_both(
        3,
        "$caller zone=z:64k quota=50/1h sliding",
        "limit_id zone=z;",
        |nginx| {
            assert_eq!(
                in_parallel(8, |_| nginx.connect().count_status(200, ["/"; 20]))
                    .iter()
                    .sum::<usize>(),
                50
            );
        },
    );
}

#[test]
fn a_change_of_plan_keeps_what_was_spent_in_a_window_no_longer() {
    in_both(
        1,
        "$caller zone=z:64k quota=$http_plan sliding",
        "limit_id zone=z refund=5xx;",
        |nginx| {
            let on = |plan| Request::get("/").header("Plan", plan);
            assert_eq!(
                nginx.statuses(on("2/1h").header("Answer", "500"), 3),
                [500; 3]
            );
            assert_eq!(
                ["2/1h", "2/1h", "2/1h", "3/1d", "3/1d", "3/1h", "3/1h"]
                    .map(|plan| nginx.status(on(plan))),
                [200, 200, 429, 200, 429, 200, 429]
            );
        },
    );
}

#[test]
fn tokens_slide_too() {
    let nginx = start(
        "$caller zone=z:64k quota=130/1h sliding unit=tokens",
        "limit_id zone=z;",
    );
    nginx.upstream().reply_with(model::reply);
    assert_eq!(
        nginx.statuses(chat(json!({"max_tokens": 96})), 3),
        [200, 200, 429]
    );
    assert_eq!(
        nginx.send("/limits/zones/z/keys/ip:127.0.0.1").json()["spent"],
        34
    );
}
