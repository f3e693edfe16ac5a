//! `limit_id_usage`: callers read their own standing.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Reply, Request, assert_counts_down_from, wait_until};
use serde_json::{Value, json};

use super::{http, in_both, set, succeed, user, write};
use crate::fleet::wait_until_up;

const ME: &str = "location = /me { limit_id_usage zone=z; }";

fn me(name: &str) -> Request {
    Request::get("/me").header("User", name)
}

/// `limit`, `spent` and `remaining`.
#[track_caller]
fn figures(nginx: &Nginx, request: Request) -> Value {
    let zone = &succeed(nginx, request)["zones"]["z"];
    json!([zone["limit"], zone["spent"], zone["remaining"]])
}

#[test]
fn a_caller_reads_its_plan_override_and_credit_for_free_also_when_it_is_spent() {
    let lines = format!("limit_id zone=z; expires 1h; {ME}");
    in_both("64k quota=$plan", &lines, |nginx| {
        assert_eq!(figures(nginx, me("ann")), json!([2, 0, 2]));
        assert_eq!(nginx.statuses(user("ann"), 3), [200, 200, 429]);
        let answer = nginx.send(me("ann"));
        let reset = answer.json()["zones"]["z"]["reset"].as_i64().unwrap();
        assert_counts_down_from(3600, reset);
        let zone = json!({"limit": 2, "unit": "requests", "spent": 2, "held": 0, "remaining": 0, "reset": reset});
        assert_eq!(answer.json(), json!({"zones": {"z": zone}}));
        assert_eq!(answer.header("Vary"), Some("*"));
        assert_eq!(
            figures(nginx, me("bob").header("Plan", "pro")),
            json!([5, 0, 5])
        );
        assert_eq!(
            figures(nginx, me("bob").header("Plan", "free")),
            json!([null, 0, null])
        );

        set(nginx, "ann", json!({"limit": "10/1h", "note": "a secret"}));
        succeed(nginx, write("POST", "ann", "/credit", json!({"amount": 3})));
        wait_until("the override and the credit", || {
            figures(nginx, me("ann")) == json!([13, 2, 11])
        });
        assert!(!nginx.send(me("ann")).text().contains("secret"));

        set(
            nginx,
            "ann",
            json!({"limit": "blocked", "note": "a secret"}),
        );
        wait_until("the block", || {
            let answer = nginx.send(me("ann"));
            answer.status == 403 && !answer.text().contains("secret")
        });
        let refused = nginx.send(Request::new("DELETE", "/me"));
        assert_eq!(
            (refused.status, refused.header("Allow")),
            (405, Some("GET, HEAD"))
        );
    });
}

#[test]
fn a_rate_is_read_with_its_lines_burst_and_reads_are_counted() {
    let lines = format!("location /a {{ limit_id zone=z burst=4 nodelay; empty_gif; }} {ME}");
    in_both("64k rate=1r/h", &lines, |nginx| {
        assert_eq!(
            nginx.statuses(Request::get("/a").header("User", "ann"), 2),
            [200; 2]
        );
        assert_eq!(figures(nginx, me("ann")), json!([5, 2, 3]));
        assert_eq!(
            nginx.send(me("ann")).header("Cache-Control"),
            Some("no-store")
        );
        let metrics = nginx.send("/limits/metrics");
        assert!(
            metrics
                .text()
                .contains("limit_id_usage_reads_total{zone=\"z\"} 2\n")
        );
    });
}

#[test]
fn requests_in_flight_are_shown_and_the_read_takes_no_slot() {
    in_both(
        "64k concurrent=1",
        &format!("limit_id zone=z; {ME}"),
        |nginx| {
            nginx.upstream().reply_with(|_| Reply::ok().held());
            let _running = nginx.begin_held(user("ann"));
            assert_eq!(figures(nginx, me("ann")), json!([1, 1, 0]));
            assert_eq!(figures(nginx, me("bob")), json!([1, 0, 1]));
            nginx.upstream().release();
        },
    );
}

#[test]
fn a_ban_leaves_nothing_and_a_read_starts_none() {
    in_both(
        "64k quota=2/1h ban=2h",
        &format!("limit_id zone=z cost=$http_cost; {ME}"),
        |nginx| {
            let costing = |name, cost| nginx.status(user(name).header("Cost", cost));
            assert_eq!([costing("ann", "1"), costing("ann", "2")], [200, 429]);
            assert_eq!(figures(nginx, me("ann")), json!([2, 1, 0]));
            let reset = |name| {
                succeed(nginx, me(name))["zones"]["z"]["reset"]
                    .as_i64()
                    .unwrap()
            };
            assert_counts_down_from(7200, reset("ann"));
            assert_eq!(costing("bob", "2"), 200);
            for _ in 0..2 {
                assert_counts_down_from(3600, reset("bob"));
            }
        },
    );
}

#[test]
fn it_comes_after_the_access_checks_and_can_be_a_refusals_page() {
    let nginx = Nginx::start(
        "limit_id_key $caller $who;
         limit_id_zone $caller zone=z:64k quota=1/1h after_auth;
         server {
             %listen%;
             auth_request /auth;
             auth_request_set $who $sent_http_none$http_user;
             location /      { limit_id zone=z; error_page 429 /me; empty_gif; }
             location = /me   { limit_id_usage zone=z; }
             location = /auth { if ($http_user = '') { return 401; } return 204; }
         }",
    );
    assert_eq!(nginx.status("/me"), 401);
    assert_eq!(nginx.status(user("ann")), 200);
    assert_eq!(figures(&nginx, me("ann")), json!([1, 1, 0]));
    let page = nginx.send(user("ann"));
    assert_eq!(
        (page.status, &page.json()["zones"]["z"]["spent"]),
        (429, &json!(1))
    );
    assert_counts_down_from(3600, page.number("Retry-After"));
}

#[test]
fn a_credential_that_is_not_accepted_counts_as_a_rejection_and_is_never_accepted_here() {
    let nginx = Nginx::start(format!(
        "limit_id_key $caller authorization ip rejections=3r/h;
         limit_id_zone $caller zone=z:64k quota=5/1h;
         server {{
             %listen%;
             location /     {{ limit_id zone=z; error_page 429 /me; proxy_pass http://%upstream%; }}
             location /gone {{ error_page 404 /me; return 404; }}
             {ME}
         }}"
    ));
    let with = |path, token| Request::get(path).bearer(token);
    assert_eq!(nginx.status(with("/", "real")), 200);
    assert_eq!(nginx.statuses(with("/me", "real"), 5), [200; 5]);
    assert_eq!(nginx.status(with("/gone", "guess")), 404);
    assert_eq!(nginx.statuses(with("/me", "guess"), 3), [200, 200, 429]);
    for path in ["/me", "/", "/gone"] {
        let answer = nginx.send(with(path, "another"));
        assert!(
            !answer.text().contains("remaining"),
            "{path}: {}",
            answer.text()
        );
    }
    assert_eq!(figures(&nginx, with("/me", "real")), json!([5, 1, 4]));
    assert_eq!(nginx.status("/me"), 200);
}

#[test]
fn without_its_store_it_gives_the_nodes_figures_or_says_that_it_has_none() {
    for on_error in ["local", "allow", "deny"] {
        let mut redis = Redis::start();
        let http = http(
            "64k quota=5/1h store=fleet",
            &format!("limit_id zone=z; {ME}"),
        );
        let nginx = node(
            &format!("{} timeout=30s on_error={on_error}", redis.url()),
            &http,
        )
        .start();
        wait_until_up(&nginx);
        assert_eq!(nginx.statuses(user("ann"), 2), [200; 2]);
        redis.kill();
        if on_error == "local" {
            assert_eq!(nginx.status(user("ann")), 200);
            assert_eq!(figures(&nginx, me("ann")), json!([5, 3, 2]));
        } else {
            assert_eq!(nginx.status(me("ann")), 503);
        }
    }
}

#[test]
fn what_it_cannot_show_fails_the_config() {
    for (lines, why) in [
        ("limit_id_usage zone=nowhere;", "unknown zone"),
        ("limit_id_usage z;", "expected zone=NAME"),
        ("limit_id_usage zone=z zone=z;", "duplicate parameter"),
        (
            "limit_id_usage zone=z; limit_id_usage zone=z;",
            "is duplicate",
        ),
        ("limit_id_usage zone=site;", "it is a global zone"),
        ("limit_id_usage zone=inbox;", "it is a destination zone"),
        ("limit_id_usage zone=author;", "reads the body"),
        ("limit_id_usage zone=z; empty_gif;", "a location of its own"),
        (
            "limit_id_usage zone=z; limit_id_confirm $caller;",
            "can confirm none",
        ),
    ] {
        Config::new(format!(
            "limit_id_key $caller authorization ip confirm=64k;
             limit_id_key $email json=/email;
             limit_id_zone $caller zone=z:64k quota=5/day;
             limit_id_zone all zone=site:64k quota=5/day;
             limit_id_zone $email zone=inbox:64k quota=5/day;
             limit_id_zone $email zone=author:64k quota=5/day scope=source;
             server {{ %listen%; location /me {{ {lines} }} }}"
        ))
        .assert_refused(&[why]);
    }
}
