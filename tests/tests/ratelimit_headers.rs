//! `RateLimit`, `RateLimit-Policy` and the legacy headers.

use std::thread;
use std::time::Duration;

use jiff::Timestamp;
use limit_id_tests::{Nginx, Request, assert_counts_down_from};

const LISTS: [&str; 2] = ["RateLimit", "RateLimit-Policy"];

#[test]
fn a_refusal_lists_every_source_limit_with_its_policy_and_what_is_left() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=burst:64k rate=5r/h;
         limit_id_zone $remote_addr zone=daily:64k quota=2/1d;
         limit_id_zone $remote_addr zone=slots:64k concurrent=10;
         server {
             %listen%;
             limit_id zone=burst burst=20 nodelay;
             limit_id zone=daily;
             limit_id zone=slots;
             location / { empty_gif; }
         }",
    );
    let refusal = nginx.exhaust("/");
    for header in LISTS {
        assert_eq!(refusal.policy_names(header), ["burst", "daily", "slots"]);
    }
    let policy = |zone| refusal.policy("RateLimit-Policy", zone);
    let quota_and_window = |zone| (policy(zone).integer("q"), policy(zone).integer("w"));
    assert_eq!(quota_and_window("burst"), (Some(5), Some(3600)));
    assert_eq!(quota_and_window("daily"), (Some(2), Some(86_400)));
    assert_eq!(quota_and_window("slots"), (Some(10), None));
    assert_eq!(policy("slots").string("qu"), Some("concurrent-requests"));
    assert_eq!(policy("daily").string("qu"), None);

    let remaining = ["burst", "daily", "slots"].map(|zone| refusal.remaining(zone));
    assert_eq!(remaining, [19, 0, 10]);
    let reset = refusal.policy("RateLimit", "daily").integer("t");
    assert_eq!(reset, Some(refusal.number("Retry-After")));
}

#[test]
fn refusals_in_a_row_each_tell_their_own_caller_where_it_stands() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_user zone=z:64k rate=1r/h;
         limit_id zone=z burst=4 nodelay cost=$arg_cost;
         server {
             %listen%;
             location / { empty_gif; }
             location /quiet { limit_id_headers off; empty_gif; }
         }",
    );
    assert_eq!(
        ["/?user=a&cost=5", "/?user=b&cost=3"].map(|path| nginx.send(path).status),
        [200, 200]
    );
    for _ in 0..3 {
        // The first two wait equally long.
        for (caller, remaining, wait) in [
            ("a&cost=1", 0, 3600),
            ("b&cost=3", 2, 3600),
            ("a&cost=2", 0, 7200),
        ] {
            let refusal = nginx.send(&*format!("/?user={caller}"));
            assert_eq!(refusal.remaining("z"), remaining);
            assert_counts_down_from(wait, refusal.number("Retry-After"));
            assert_eq!(
                refusal.policy("RateLimit", "z").integer("t"),
                Some(refusal.number("Retry-After"))
            );
        }
        assert_eq!(nginx.send("/quiet?user=a&cost=1").header("RateLimit"), None);
    }
}

#[test]
fn by_default_a_passing_response_has_none() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let headers = format!("{:?}", nginx.send("/").headers).to_lowercase();
    assert!(!headers.contains("ratelimit"), "{headers}");
    assert_eq!(nginx.send("/").header("X-RateLimit-Limit"), None);
}

#[test]
fn always_counts_down_on_passing_responses() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=rate:64k rate=1r/h;
         limit_id_zone $remote_addr zone=quota:64k quota=5/1h;
         limit_id_headers always;
         server {
             %listen%;
             limit_id zone=rate burst=3 nodelay;
             limit_id zone=quota;
             location /proxied { proxy_pass http://%upstream%; }
             location /redirected { try_files /none /proxied; }
             location /denied { deny all; }
             location /return {
                 limit_id zone=rate burst=3 nodelay;
                 limit_id zone=quota;
                 return 204;
             }
         }",
    );
    for (path, left) in [
        ("/proxied", 3),
        ("/redirected", 2),
        ("/denied", 1),
        ("/return", 0),
    ] {
        let response = nginx.send(path);
        assert_eq!(response.remaining("rate"), left, "{path}");
        assert_eq!(response.remaining("quota"), left + 1, "{path}");
        assert_eq!(response.policy_names("RateLimit-Policy"), ["rate", "quota"]);
        assert_eq!(response.header("Retry-After"), None);
        assert_eq!(response.refused_by(), None);
    }
}

#[test]
fn off_leaves_the_lists_out_and_keeps_retry_after() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=z:64k quota=1/1h;
         limit_id_headers always legacy;
         server { %listen%; location / { limit_id zone=z; limit_id_headers off; empty_gif; } }",
    );
    let (passed, refusal) = (nginx.send("/"), nginx.send("/"));
    for header in ["RateLimit", "RateLimit-Policy", "X-RateLimit-Limit"] {
        assert_eq!(passed.header(header), None);
        assert_eq!(refusal.header(header), None);
    }
    assert_counts_down_from(3600, refusal.number("Retry-After"));
}

#[test]
fn destination_and_global_limits_are_listed_only_when_they_refuse() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=caller:64k quota=9/1h;
         limit_id_zone $arg_to zone=inbox:64k quota=1/1h scope=destination;
         limit_id_zone all zone=global:64k quota=2/1h;
         limit_id_headers always legacy;
         server {
             %listen%;
             limit_id zone=caller; limit_id zone=inbox; limit_id zone=global;
             location / { empty_gif; }
         }",
    );
    for (path, listed) in [
        ("/?to=a", &["caller"][..]),
        ("/?to=a", &["caller", "inbox"]),
        ("/?to=b", &["caller"]),
        ("/?to=c", &["caller", "global"]),
    ] {
        let response = nginx.send(path);
        for header in LISTS {
            assert_eq!(response.policy_names(header), listed);
        }
        assert_eq!(response.number("X-RateLimit-Limit"), 9);
    }
}

#[test]
fn with_no_source_limit_a_passing_response_has_no_empty_lists() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=global:64k quota=9/1h;
         limit_id_zone $arg_k zone=skipped:64k quota=9/1h;
         limit_id_headers always legacy;
         server { %listen%; location / { limit_id zone=global; limit_id zone=skipped; empty_gif; } }",
    );
    let response = nginx.send("/");
    for header in ["RateLimit", "RateLimit-Policy", "X-RateLimit-Limit"] {
        assert_eq!(response.header(header), None);
    }
}

#[test]
fn several_values_of_one_key_show_the_least_that_is_left() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization arg=k;
         limit_id_zone $caller zone=z:64k quota=9/1h;
         server { %listen%; location / { limit_id zone=z; limit_id_headers always; empty_gif; } }",
    );
    assert_eq!(nginx.statuses("/?k=busy", 4), [200; 4]);
    let response = nginx.send(Request::get("/?k=busy&k=fresh").bearer("new"));
    assert_eq!(response.policy_names("RateLimit"), ["z"]);
    assert_eq!(response.remaining("z"), 4);
}

#[test]
fn legacy_describes_the_tightest_source_limit() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=roomy:64k quota=100/1d;
         limit_id_zone $remote_addr zone=tight:64k quota=2/1h;
         server {
             %listen%;
             limit_id zone=roomy;
             limit_id zone=tight;
             location /always { limit_id_headers always legacy; empty_gif; }
             location /refused { limit_id_headers refused legacy; empty_gif; }
         }",
    );
    assert_eq!(nginx.send("/refused").header("X-RateLimit-Limit"), None);
    for (path, status) in [("/always", 200), ("/refused", 429)] {
        let response = nginx.send(path);
        assert_eq!(response.status, status);
        assert_eq!(response.number("X-RateLimit-Limit"), 2);
        assert_eq!(response.number("X-RateLimit-Remaining"), 0);
        let until_reset = response.number("X-RateLimit-Reset") - Timestamp::now().as_second();
        assert_counts_down_from(3601, until_reset);
    }
}

#[test]
fn legacy_reset_is_the_end_of_the_window_however_slow_the_answer() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=z:64k quota=9/1h;
         limit_id zone=z;
         limit_id_headers always legacy;
         server { %listen%; location / { empty_gif; } location /hold { proxy_pass http://%upstream%; } }",
    );
    let reset = nginx.send("/").number("X-RateLimit-Reset");
    let mut slow = nginx.begin_held("/hold");
    thread::sleep(Duration::from_millis(1100));
    nginx.upstream().release();
    assert_eq!(slow.response().number("X-RateLimit-Reset"), reset);
}

#[test]
fn clients_of_later_drafts_find_the_same_figures_and_the_cost() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=z:64k quota=9/1h;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=z cost=$arg_cost; empty_gif; } }",
    );
    for (cost, left, told) in [(1, 8, None), (3, 5, Some(3)), (6, 5, Some(6))] {
        let state = nginx
            .send(format!("/?cost={cost}"))
            .policy("RateLimit", "z");
        assert_eq!(
            ["r", "a", "c"].map(|name| state.integer(name)),
            [Some(left), Some(left), told]
        );
        assert_eq!(state.integer("w").unwrap(), state.integer("t").unwrap());
    }
}
