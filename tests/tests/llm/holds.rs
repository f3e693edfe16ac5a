//! A running call holds what it may use. It is charged once, when it ends.

use super::{
    PRICES, http, in_every_place, logged, spent, start, start_with, tokens, wait_until_it_stands_at,
};
use crate::fleet::wait_until_up;
use limit_id_tests::model::chat;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Connection, Nginx, Request, body, wait_until};
use serde_json::json;

/// Holds its cap and 4 tokens, and uses 17.
fn capped(cap: u64) -> Request {
    chat(json!({"max_tokens": cap, "stream": true}))
}

fn running(nginx: &Nginx, cap: u64) -> Connection {
    nginx.begin_held(capped(cap).header("Hold", "all"))
}

fn wait_until_waiting(nginx: &Nginx, count: u64) {
    wait_until(&format!("{count} calls to wait"), || {
        let status = nginx.send(Request::get("/limits/zones/z")).json();
        status["queue"]["depth"] == count
    });
}

#[test]
fn a_hold_is_not_spent_and_gives_way_to_what_the_call_used() {
    for limit in ["quota=1000/day", "quota=1000/1h sliding", "rate=1000r/d"] {
        let limit = format!("{limit} unit=tokens");
        let check = |nginx: &mut Nginx| {
            let mut call = running(nginx, 596);
            wait_until_it_stands_at(nginx, 0, 600);
            nginx.upstream().release();
            assert_eq!(call.response().status, 200);
            wait_until_it_stands_at(nginx, 17, 0);
        };
        match limit.contains("sliding") {
            true => check(&mut start(&limit, "limit_id zone=z;")),
            false => in_every_place(&limit, "", check),
        }
    }
}

#[test]
fn a_caller_reads_what_its_running_calls_hold() {
    let me = "location = /me { limit_id_usage zone=z; }";
    in_every_place("quota=1000/day unit=tokens", me, |nginx| {
        let own = || {
            let zone = &nginx.send("/me").json()["zones"]["z"];
            json!([zone["spent"], zone["held"], zone["remaining"]])
        };
        let mut call = running(nginx, 596);
        assert_eq!(own(), json!([0, 600, 400]));
        nginx.upstream().release();
        assert_eq!(call.response().status, 200);
        wait_until("the charge", || own() == json!([17, 0, 983]));
    });
}

#[test]
fn a_call_warns_as_it_ends_and_its_hold_does_not() {
    let lines = "location /v1/ { access_log calls.log warning; proxy_pass http://%upstream%; }";
    let redis = Redis::start();
    for place in ["", "store=fleet"] {
        let http = http(
            &format!("quota=1000/1h unit=tokens warn=3%,50% {place}"),
            &format!("limit_id zone=z; {lines}"),
        );
        let http = format!("log_format warning '[$limit_id_warning]'; {http}");
        let nginx = start_with(node(&format!("{} timeout=30s", redis.url()), &http));
        for (count, (stream, line)) in [(true, "[-]"), (false, "[z:3%]"), (true, "[-]")]
            .into_iter()
            .enumerate()
        {
            assert_eq!(
                nginx.status(chat(json!({"max_tokens": 596, "stream": stream}))),
                200
            );
            assert_eq!(logged(&nginx, count + 1), line, "{place}");
        }
    }
}

#[test]
fn calls_that_only_holds_keep_out_wait_for_them_and_all_pass() {
    in_every_place("quota=10000/day unit=tokens", "", |nginx| {
        let mut calls: Vec<_> = (0..4).map(|_| running(nginx, 2096)).collect();
        calls.extend((0..4).map(|_| nginx.begin(capped(2096))));
        wait_until_waiting(nginx, 4);
        assert_eq!(
            nginx.status(capped(96)),
            200,
            "one that fits passes at once"
        );
        assert_eq!(nginx.upstream().count(), 5);
        nginx.upstream().release();
        assert!(calls.iter_mut().all(|call| call.response().status == 200));
        wait_until_it_stands_at(nginx, 9 * 17, 0);
    });
}

#[test]
fn sixteen_wait_for_a_key_in_order_and_the_next_is_told_to_come_right_back() {
    in_every_place("quota=10000/1h unit=tokens", "", |nginx| {
        let mut calls = vec![running(nginx, 6000)];
        for number in 1..=16 {
            calls.push(nginx.begin(capped(6000).header("Number", &number.to_string())));
            wait_until_waiting(nginx, number);
        }
        let refusal = nginx.send(capped(6000));
        assert_eq!((refusal.status, refusal.number("Retry-After")), (429, 1));
        assert_eq!(refusal.json()["error"]["code"], "rate_limit_exceeded");
        nginx.upstream().release();
        assert!(calls.iter_mut().all(|call| call.response().status == 200));
        let requests = nginx.upstream().requests();
        let numbers = requests
            .iter()
            .filter_map(|it| it.headers.get("Number")?.parse().ok());
        assert_eq!(Vec::<u64>::from_iter(numbers), Vec::from_iter(1..=16));
    });
}

#[test]
fn a_wait_ends_at_its_time_or_with_its_client_and_costs_nothing() {
    let lines = "location /brief/ { limit_id_llm wait=100ms; proxy_pass http://%upstream%; }";
    in_every_place("quota=1000/1h unit=tokens", lines, |nginx| {
        let _call = running(nginx, 596);
        let brief = json!({"model": "small", "max_tokens": 600}).to_string();
        let refusal = nginx.send(body::json("/brief/completions", brief));
        assert_eq!((refusal.status, refusal.number("Retry-After")), (429, 1));
        assert!(
            refusal
                .text()
                .contains("is held by calls that are still running")
        );

        let leaving = nginx.begin(capped(600));
        wait_until_waiting(nginx, 1);
        drop(leaving);
        wait_until_waiting(nginx, 0);
        wait_until_it_stands_at(nginx, 0, 600);
        assert_eq!(nginx.upstream().count(), 1);
    });
}

#[test]
fn a_waiter_is_refused_as_spent_once_the_running_call_has_used_it_all() {
    in_every_place("quota=1000/1h unit=tokens", "", |nginx| {
        let _call = nginx.begin_held(capped(900).header("Hold", "all").header("Uses", "100 900"));
        let mut waiter = nginx.begin(capped(500));
        wait_until_waiting(nginx, 1);
        nginx.upstream().release();
        assert_eq!(
            waiter.response().json()["error"]["code"],
            "insufficient_quota"
        );
        wait_until_waiting(nginx, 0);
    });
}

#[test]
fn a_call_waits_for_a_hold_on_another_node() {
    let redis = Redis::start();
    let http = http("quota=1000/day unit=tokens store=fleet", "limit_id zone=z;");
    let config = node(&format!("{} timeout=30s", redis.url()), &http);
    let [here, there] = [(); 2].map(|()| start_with(config.clone()));
    [&here, &there].into_iter().for_each(wait_until_up);
    let _call = running(&there, 900);
    let mut waiter = here.begin(capped(900));
    wait_until_waiting(&here, 1);
    there.upstream().release();
    assert_eq!(waiter.response().status, 200);
    wait_until_it_stands_at(&here, 34, 0);
}

#[test]
fn a_killed_workers_call_pays_nothing_and_its_hold_ends() {
    in_every_place("quota=10000/1h unit=tokens", "", |nginx| {
        let _call = running(nginx, 9000);
        for worker in nginx.worker_pids() {
            nginx.kill_worker(worker);
        }
        wait_until_up(nginx);
        wait_until_it_stands_at(nginx, 0, 0);
        assert_eq!(nginx.status(capped(9000)), 200);
    });
}

#[test]
fn forgiving_a_key_takes_nothing_from_later_calls() {
    in_every_place("quota=200000/day unit=tokens", "", |nginx| {
        let mut first = running(nginx, 100_000);
        let forgive = Request::new("DELETE", "/limits/zones/z/keys/ip:127.0.0.1");
        assert_eq!(nginx.status(forgive), 200);
        assert_eq!(nginx.status(capped(50_000).header("Uses", "0 40000")), 200);
        nginx.upstream().release();
        assert_eq!(first.response().status, 200);
        wait_until_it_stands_at(nginx, 40_017, 0);
    });
}

#[test]
fn only_a_key_with_nothing_left_is_banned() {
    for place in ["", "store=fleet"] {
        let redis = Redis::start();
        let limit = format!("quota=1000/1h unit=tokens ban=1d {place}");
        let http = http(&limit, "limit_id zone=z; limit_id_llm wait=0;");
        let nginx = start_with(node(&format!("{} timeout=30s", redis.url()), &http));
        wait_until_up(&nginx);
        let refused_as = |cap| nginx.send(capped(cap)).json()["limit_type"].take();
        let mut call = running(&nginx, 5000);
        assert_eq!(refused_as(5000), "quota");
        nginx.upstream().release();
        assert_eq!(call.response().status, 200);
        wait_until_it_stands_at(&nginx, 17, 0);
        assert_eq!(refused_as(5000), "quota");
        assert_eq!(nginx.status(capped(96).header("Uses", "0 983")), 200);
        wait_until_it_stands_at(&nginx, 1000, 0);
        assert_eq!(refused_as(96), "ban");
    }
}

#[test]
fn a_call_is_charged_once_whatever_a_reload_makes_of_its_zone() {
    let changes = [
        ("", "zone=z:128k"),
        ("state=off", "zone=z:128k state=off"),
        ("", "zone=z:64k store=fleet"),
        ("store=fleet", "zone=z:64k"),
        ("store=fleet", "zone=z:128k store=fleet"),
    ];
    for (before, after) in changes {
        println!("from {before:?} to {after:?}");
        let redis = Redis::start();
        let config = |zone: &str| -> Config {
            let http = http(
                "quota=200000/day unit=tokens report_size=64k",
                "limit_id zone=z;",
            );
            let store = format!("{} timeout=30s", redis.url());
            node(&store, &http.replace("zone=z:64k", zone)).file("prices.json", PRICES)
        };
        let mut nginx = start_with(config(&format!("zone=z:64k {before}")));
        wait_until_up(&nginx);
        let mut call = running(&nginx, 100_000);
        nginx.reload_with(config(after));
        assert_eq!(spent(&nginx), 0);
        nginx.upstream().release();
        assert_eq!(call.response().status, 200);
        drop(call);
        wait_until_it_stands_at(&nginx, 17, 0);
    }
}

#[test]
fn what_a_draining_workers_call_has_used_is_not_spent_again() {
    for after in ["zone=z:128k", "zone=z:64k store=fleet"] {
        let redis = Redis::start();
        let config = |zone: &str| {
            let http = http("quota=1000/day unit=tokens", "limit_id zone=z;");
            let store = format!("{} timeout=30s", redis.url());
            node(&store, &http.replace("zone=z:64k", zone)).file("prices.json", PRICES)
        };
        let greedy = || capped(5000).header("Uses", "4 996");
        let mut nginx = start_with(config("zone=z:64k"));
        let mut call = nginx.begin_held(greedy().header("Hold", "all"));
        let mut old_waiter = nginx.begin(greedy());
        wait_until_waiting(&nginx, 1);
        nginx.reload_with(config(after));
        assert_eq!(old_waiter.response().number("Retry-After"), 1);
        wait_until_up(&nginx);
        wait_until_it_stands_at(&nginx, 0, 1000);

        let mut waiter = nginx.begin(greedy());
        wait_until_waiting(&nginx, 1);
        nginx.upstream().release();
        assert_eq!(call.response().status, 200);
        assert_eq!(
            waiter.response().json()["error"]["code"],
            "insufficient_quota"
        );
        wait_until_it_stands_at(&nginx, 1000, 0);
    }
}

#[test]
fn a_waiter_meets_the_block_the_override_or_the_credit_that_its_key_gets() {
    let key = "/limits/zones/z/keys/ip:127.0.0.1";
    for (method, ending, change, status) in [
        ("PUT", "override", r#"{"limit": "blocked"}"#, 403),
        ("PUT", "override", r#"{"limit": "100/day"}"#, 429),
        ("POST", "credit", r#"{"amount": 5000}"#, 200),
    ] {
        let nginx = start("quota=1000/day unit=tokens", "limit_id zone=z;");
        let _call = running(&nginx, 900);
        let mut waiter = nginx.begin(capped(900));
        wait_until_waiting(&nginx, 1);
        let write = Request::new(method, &format!("{key}/{ending}")).body(change);
        assert_eq!(nginx.status(write), 200);
        let response = waiter.response();
        assert_eq!(response.status, status, "{change}");
        assert_ne!(response.header("Retry-After"), Some("1"), "{change}");
    }
}

#[test]
fn under_a_rate_a_waiter_also_waits_for_the_charge_to_drain() {
    in_every_place("rate=60000r/m unit=tokens", "", |nginx| {
        let mut calls = vec![running(nginx, 64_000)];
        calls.extend([(); 2].map(|()| nginx.begin(capped(64_000))));
        wait_until_waiting(nginx, 2);
        nginx.upstream().release();
        assert!(calls.iter_mut().all(|call| call.response().status == 200));
    });
}

#[test]
fn holds_and_charges_get_through_an_outage_of_the_store() {
    let mut redis = Redis::start();
    let http = http(
        "quota=1000/day unit=tokens store=fleet",
        "limit_id zone=z; limit_id_llm wait=0;",
    );
    let nginx = start_with(node(&format!("{} timeout=30s", redis.url()), &http));
    wait_until_up(&nginx);
    let mut calls = vec![running(&nginx, 396)];
    redis.kill();
    calls.push(running(&nginx, 396));
    assert_eq!(nginx.send(capped(396)).number("Retry-After"), 1);
    redis.restart();
    wait_until_it_stands_at(&nginx, 0, 800);
    redis.kill();
    nginx.upstream().release();
    assert!(calls.iter_mut().all(|call| call.response().status == 200));
    redis.restart();
    wait_until_it_stands_at(&nginx, 34, 0);
}

#[test]
fn a_dry_run_holds_up_no_call() {
    let nginx = tokens("limit_id_dry_run on; add_header Status $limit_id_status;");
    let _call = running(&nginx, 9000);
    let response = nginx.send(capped(9000));
    assert_eq!(response.header("Status"), Some("DELAYED_DRY_RUN"));
    wait_until_it_stands_at(&nginx, 17, 9004);
}

#[test]
fn any_other_request_pays_other_cost_and_needs_something_left() {
    let other = || body::json("/v1/audio/speech", "{}");
    let nginx = start(
        "quota=1/day unit=usd",
        "limit_id zone=z other_cost=0.40; limit_id_llm other=pass;",
    );
    assert_eq!(nginx.statuses(other(), 3), [200, 200, 429]);
    assert_eq!(spent(&nginx), 0.8);

    let nginx = tokens("limit_id_llm other=pass;");
    assert_eq!((nginx.status(other()), spent(&nginx)), (200, json!(0)));
    assert_eq!(nginx.status(capped(96).header("Uses", "10000 0")), 200);
    assert_eq!(nginx.status(other()), 429);
    assert_eq!(
        nginx.status(Request::get("/v1/models")),
        400,
        "the stand-in's answer"
    );
}

#[test]
fn uncached_tokens_leave_out_what_was_read_from_a_cache() {
    let nginx = start("rate=100000r/d unit=uncached_tokens", "limit_id zone=z;");
    let usage = json!({"usage": {"prompt_tokens": 1000, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 900}}});
    nginx
        .upstream()
        .reply_with(move |_| limit_id_tests::Reply::ok().body(usage.to_string()));
    assert_eq!(nginx.status(chat(json!({"max_tokens": 10}))), 200);
    logged(&nginx, 1);
    assert_eq!(spent(&nginx), 105);
}
