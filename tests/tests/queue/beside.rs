//! A queue beside other queues, the module's other features, and nginx's.

use super::{depth, enqueue, serve, start, wait_for_depth};
use limit_id_tests::model::{self, chat};
use limit_id_tests::{Reply, Request, body, in_parallel, wait_until};
use serde_json::json;

const TWO_ZONES: &str = "concurrent=1; limit_id_zone all zone=y:256k concurrent=1";
const Y_Z_AND_BOTH: &str = "
    location /y { limit_id zone=y queue=1m; proxy_pass http://%upstream%; }
    location /z { limit_id zone=z queue=1m fair=$caller; proxy_pass http://%upstream%; }
    location /both { limit_id zone=z queue=1m; limit_id zone=y queue=1m; proxy_pass http://%upstream%; }
    location /y-then-z { limit_id zone=y queue=1m; try_files /missing @z; }
    location /z-then-y { limit_id zone=z queue=1m; try_files /missing @y; }
    location @y { limit_id zone=y queue=1m; proxy_pass http://%upstream%; }
    location @z { limit_id zone=z queue=1m; proxy_pass http://%upstream%; }";

#[test]
fn a_waiter_holds_no_slot_of_another_queued_zone() {
    for path in ["/both", "/y-then-z"] {
        let nginx = start(TWO_ZONES, Y_Z_AND_BOTH);
        let (of_z, _waiter, of_y) = (
            nginx.begin_held("/z"),
            enqueue(&nginx, path),
            nginx.begin_held("/y"),
        );
        drop(of_z);
        let _of_z = nginx.begin_held("/z");
        wait_for_depth(&nginx, 1);
        drop(of_y);
        assert_eq!(serve(&nginx, 1), path);
        let _behind = ["/y", "/z"].map(|path| enqueue(&nginx, path));
        assert_eq!(serve(&nginx, 2), "/y /z");
    }
}

#[test]
fn two_zones_in_any_order_do_not_deadlock() {
    let nginx = start(TWO_ZONES, Y_Z_AND_BOTH);
    nginx.upstream().reply_with(|_| Reply::ok());
    let paths = ["/y", "/z", "/both", "/y-then-z", "/z-then-y"];
    assert_eq!(
        in_parallel(15, |n| nginx
            .connect()
            .count_status(200, [paths[n % 5]; 20])),
        [20; 15]
    );
}

#[test]
fn a_request_that_is_refused_for_another_reason_does_not_wait() {
    let nginx = start(
        "concurrent=1; limit_id_zone $caller zone=once:64k quota=1/1h after_auth",
        "limit_id zone=z queue=1m; limit_id zone=once; location /closed { deny all; }",
    );
    let _held = nginx.begin_held("/?u=a");
    assert_eq!(
        (nginx.send("/?u=a").refused_by(), nginx.status("/closed")),
        (Some("once"), 403)
    );
}

#[test]
fn a_slow_upload_that_a_limit_reads_holds_no_slot_and_its_field_tells_callers_apart() {
    let nginx = start(
        "concurrent=1; limit_id_key $team json=/team",
        "limit_id zone=z queue=1m fair=$team;",
    );
    let of = |team: &str| body::json(&format!("/{team}"), json!({"team": team}).to_string());
    let (bytes, mut slow) = (of("b").to_bytes(), nginx.connect());
    slow.write(&bytes[..bytes.len() - 3]);
    let _held = nginx.begin_held(of("a"));
    let _waiters = ["a", "a"].map(|team| enqueue(&nginx, of(team)));
    slow.write(&bytes[bytes.len() - 3..]);
    wait_for_depth(&nginx, 3);
    assert_eq!([(); 3].map(|()| serve(&nginx, 1)), ["/a", "/b", "/a"]);
}

#[test]
fn an_unread_body_waits_with_its_request_and_a_mirror_with_it() {
    let nginx = start(
        "concurrent=1",
        "limit_id zone=z queue=1m; mirror /copy; location = /copy { return 204; }",
    );
    let (_held, client, text) = (
        nginx.begin_held("/"),
        nginx.connect_http2(),
        "x".repeat(20_000),
    );
    let _first = enqueue(&nginx, Request::post("/1", text.clone()));
    let _second = client.begin(Request::post("/2", text.clone()));
    wait_for_depth(&nginx, 2);
    assert_eq!([(); 2].map(|()| serve(&nginx, 1)), ["/1", "/2"]);
    assert!(
        nginx.upstream().requests()[1..]
            .iter()
            .all(|it| it.body == text.as_bytes())
    );
}

#[test]
fn a_return_waits_and_a_timeout_takes_the_error_page() {
    let nginx = start(
        "concurrent=1",
        "limit_id zone=z queue=100ms; error_page 429 /busy; location = /busy { return 200 busy; }
         location /text { limit_id zone=z queue=1m; return 200 text; }",
    );
    let (_held, mut waiter) = (nginx.begin_held("/"), enqueue(&nginx, "/text"));
    let refusal = nginx.send("/");
    assert_eq!((refusal.status, refusal.text()), (429, "busy"));
    nginx.upstream().release();
    assert_eq!(waiter.response().text(), "text");
}

#[test]
fn a_replay_does_not_wait_and_a_waiter_that_gives_up_leaves_its_key_free() {
    let nginx = start(
        "concurrent=1; limit_id_idempotency_zone $caller zone=once:1m",
        "limit_id zone=z queue=1m; limit_id_idempotency zone=once;
         location /brief { limit_id zone=z queue=50ms; proxy_pass http://%upstream%; }",
    );
    let order =
        |path: &str, key| Request::post(&format!("{path}?u=a"), "x").header("Idempotency-Key", key);
    let mut first = nginx.begin_held(order("/", "1"));
    let _second = enqueue(&nginx, order("/second", "2"));
    assert_eq!(nginx.status(order("/second", "2")), 409);
    assert_eq!(
        (serve(&nginx, 1), first.response().status),
        ("/second?u=a".to_owned(), 200)
    );
    assert_eq!(
        nginx.send(order("/", "1")).header("Idempotent-Replayed"),
        Some("true")
    );
    assert_eq!(nginx.statuses(order("/brief", "3"), 2), [429, 429]);
    drop(enqueue(&nginx, order("/left", "4")));
    nginx.wait_for_lines("waits.log", 6);
    assert_eq!(depth(&nginx), 0);
    let _retry = enqueue(&nginx, order("/left", "4"));
    assert_eq!(serve(&nginx, 1), "/left?u=a");
}

#[test]
fn a_call_to_a_model_keeps_its_hold_while_it_waits_and_pays_nothing_if_it_leaves() {
    let nginx = start(
        "concurrent=1; limit_id_key $address ip; limit_id_zone $address zone=tokens:64k rate=1000r/d unit=tokens",
        "limit_id zone=z queue=1m; limit_id zone=tokens;",
    );
    nginx.upstream().reply_with(model::reply);
    let spent_and_held = || {
        let standing = nginx.send("/limits/zones/tokens/keys/ip:127.0.0.1").json();
        [standing["spent"].clone(), standing["held"].clone()]
    };
    let call = || chat(json!({"stream": true, "max_tokens": 96}));
    let _held = nginx.begin_held(call().header("Hold", "all"));
    let (leaving, mut staying) = (enqueue(&nginx, call()), enqueue(&nginx, call()));
    assert_eq!(spent_and_held(), [0, 300]);
    drop(leaving);
    nginx.wait_for_lines("waits.log", 1);
    nginx.upstream().release();
    assert!(!staying.response().text().contains("prompt_tokens"));
    assert_eq!(spent_and_held(), [34, 0]);
}

#[test]
fn a_turn_in_a_callers_own_queue_does_not_jump_the_shared_one() {
    let nginx = start(
        "concurrent=1; limit_id_zone $caller zone=own:256k concurrent=1",
        "limit_id zone=own queue=1m; limit_id zone=z queue=1m fair=$caller;",
    );
    let _held = nginx.begin_held("/?u=a");
    let _waiters =
        ["a", "a", "a", "b", "b", "b"].map(|caller| enqueue(&nginx, format!("/?u={caller}")));
    let served = [(); 4].map(|()| serve(&nginx, 1)).concat();
    assert!(served.matches('b').count() >= 2, "{served}");
}

#[test]
fn a_request_for_two_zones_that_are_never_free_together_is_served() {
    let nginx = start(TWO_ZONES, Y_Z_AND_BOTH);
    let mut holders = ["/y", "/z"].map(|path| nginx.begin_held(path));
    let _both = enqueue(&nginx, "/both");
    // It passes its first two turns on to those behind it, and keeps the third.
    for (round, zone) in [0, 1, 0, 1].into_iter().enumerate() {
        let (next, before) = (
            enqueue(&nginx, ["/y", "/z"][zone]),
            nginx.upstream().count(),
        );
        drop(std::mem::replace(&mut holders[zone], next));
        nginx.wait_for_lines("waits.log", round + 1);
        wait_until("the slot to be handed on", || {
            round == 2 || nginx.upstream().count() > before
        });
    }
    assert_eq!(nginx.upstream().requests().last().unwrap().path, "/both");
}
