//! A limit may be a variable.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::token::{KEYS, forged, signed};
use limit_id_tests::{Config, Nginx, Request, in_parallel};
use serde_json::json;

fn start(limit: &str, parameters: &str) -> Nginx {
    Nginx::start(format!(
        "limit_id_key $caller ip;
         limit_id_zone $caller zone=plan:64k {limit};
         server {{ %listen%; location / {{ limit_id zone=plan {parameters}; proxy_pass http://%upstream%; }} }}"
    ))
}

fn on(plan: &str) -> Request {
    Request::get("/").header("Plan", plan)
}

#[test]
fn free_and_pro_from_a_token_pass_two_and_five_from_one_zone() {
    let config = Config::new(
        "limit_id_jwt keys=keys;
         limit_id_key $caller $limit_id_jwt_sub ip;
         map $limit_id_jwt_plan $quota { pro 5/1h; default 2/1h; }
         limit_id_zone $caller zone=plan:64k quota=$quota;
         server { %listen%; location / { limit_id zone=plan; proxy_pass http://%upstream%; } }",
    );
    let nginx = config.file("keys", KEYS).start();
    let passed = |token: String| {
        nginx
            .connect()
            .count_status(200, vec![Request::get("/").bearer(&token); 8])
    };
    let (free, pro) = (
        json!({ "sub": "a", "plan": "free" }),
        json!({ "sub": "b", "plan": "pro" }),
    );
    assert_eq!(
        [signed(&free), signed(&pro), forged(&pro)].map(passed),
        [2, 5, 2]
    );
    let refusal = nginx.send(Request::get("/").bearer(&signed(&pro)));
    assert_eq!(
        refusal.policy("RateLimit-Policy", "plan").integer("q"),
        Some(5)
    );
}

#[test]
fn a_changed_plan_applies_at_once_and_what_was_spent_stays_spent() {
    let nginx = start("quota=$http_plan", "");
    assert_eq!(nginx.statuses(on("2/1h"), 3), [200, 200, 429]);
    assert_eq!(nginx.statuses(on("4/1h"), 3), [200, 200, 429]);
    assert_eq!(nginx.status(on("3/1h")), 429);
}

#[test]
fn a_faster_rate_lets_a_caller_back_in_at_its_own_pace() {
    let nginx = start("rate=$http_plan", "");
    assert_eq!(nginx.statuses(on("1r/d"), 2), [200, 429]);
    nginx.wait_for_status(on("10r/s"), 200);
}

#[test]
fn burst_may_be_a_variable() {
    let nginx = start("rate=1r/d", "burst=$http_plan nodelay");
    assert_eq!(nginx.statuses(on("1"), 3), [200, 200, 429]);
    assert_eq!(nginx.statuses(on("3"), 3), [200, 200, 429]);
}

#[test]
fn concurrency_may_be_a_variable_on_the_zone_or_the_limit() {
    for nginx in [
        start("concurrent=$http_plan", ""),
        start("concurrent=1", "concurrent=$http_plan"),
    ] {
        let _held = nginx.begin_held(Request::get("/hold").header("Plan", "1"));
        assert_eq!([nginx.status(on("1")), nginx.status(on("2"))], [429, 200]);
    }
}

#[test]
fn off_means_no_limit_and_spends_nothing() {
    for (limit, one) in [("quota=$http_plan", "1/1h"), ("rate=$http_plan", "1r/d")] {
        let nginx = start(limit, "");
        assert_eq!(nginx.statuses(on("off"), 3), [200; 3]);
        assert_eq!(nginx.statuses(on(one), 2), [200, 429]);
    }
}

#[test]
fn an_empty_or_malformed_limit_gives_500_and_is_quoted_in_the_log() {
    let places = [
        ("quota=$http_plan", ""),
        ("rate=$http_plan", ""),
        ("concurrent=$http_plan", ""),
        ("rate=1r/s", "burst=$http_plan"),
    ];
    for (limit, parameters) in places {
        let nginx = start(limit, parameters);
        assert_eq!(
            [
                nginx.status("/"),
                nginx.status(on("plenty")),
                nginx.status(on("-1"))
            ],
            [500; 3],
            "{limit}"
        );
        assert!(nginx.wait_for_log("\"plenty\"").contains("\"plan\""));
        assert_eq!(nginx.upstream().count(), 0);
    }
}

#[test]
fn a_dry_run_passes_a_malformed_limit_and_logs_it() {
    let nginx = start("quota=$http_plan", "dry_run");
    assert_eq!(nginx.status(on("plenty")), 200);
    nginx.wait_for_log("\"plenty\"");
}

#[test]
fn a_visit_to_another_plan_erases_nothing_and_that_plan_renews_by_itself() {
    let redis = Redis::start();
    let cases = [
        ("quota=$http_plan", "", ["10/month", "0/1s", "12/1s"]),
        ("quota=$http_plan", "", ["10/1h", "0/1s", "12/second"]),
        (
            "rate=$http_plan",
            "burst=9 nodelay",
            ["1r/d", "1000r/s", "20r/s"],
        ),
    ];
    in_parallel(3 * cases.len(), |case| {
        let (store, (limit, line, [own, blocked, trial])) = (
            ["", "store=fleet", "store=fleet lease"][case % 3],
            cases[case / 3],
        );
        let http = format!(
            "limit_id_zone all zone=z{case}:64k {limit} {store};
             server {{
                 %listen%;
                 location /     {{ limit_id zone=z{case} {line}; empty_gif; }}
                 location /free {{ limit_id zone=z{case} {line} cost=0; empty_gif; }}
             }}"
        );
        let nginx = node(&format!("{} timeout=30s", redis.url()), &http).start();
        assert_eq!(nginx.connect().count_status(200, vec![on(own); 11]), 10);
        nginx.status(on(blocked));
        assert_eq!(
            nginx.status(Request::get("/free").header("Plan", trial)),
            200
        );
        for _ in 0..25 {
            nginx.wait_for_status(on(trial), 200);
        }
        std::thread::sleep(std::time::Duration::from_millis(1100));
        assert_eq!(nginx.status(on(own)), 429, "{limit} {own} {store}");
    });
}
