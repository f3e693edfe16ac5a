//! How often the store is asked, and what happens to a request while it waits.

use limit_id_tests::redis::Redis;
use limit_id_tests::{Request, Signal, wait_until};

use super::{one_node, pause, resume, wait_for_held_call, wait_until_up};

const SLOT: &str = "limit_id_zone all zone=slot:64k  concurrent=1 store=fleet;
                    limit_id_zone all zone=local:64k concurrent=1;
                    server {
                        %listen%;
                        location /     { limit_id zone=slot; limit_id zone=local; proxy_pass http://%upstream%; }
                        location /free { empty_gif; }
                    }";

#[test]
fn a_stage_is_one_call_however_many_limits_it_has() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_key $key arg=k;
         limit_id_zone $key         zone=a:64k rate=1r/h    store=fleet;
         limit_id_zone $remote_addr zone=b:64k quota=99/day store=fleet;
         limit_id_zone all          zone=c:64k quota=99/1h  store=fleet;
         server { %listen%; location / { limit_id zone=a burst=9 nodelay; limit_id zone=b; limit_id zone=c; empty_gif; } }",
    );
    assert_eq!(nginx.statuses("/?k=1&k=2", 5), [200; 5]);
    assert_eq!((redis.script_calls(), redis.keys().len()), (5, 4));
}

#[test]
fn requests_that_arrive_together_share_calls_and_each_gets_its_own_answer() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_zone $arg_k zone=user:64k   quota=1/1h  store=fleet;
         limit_id_zone all    zone=shared:64k quota=99/1h store=fleet scope=source;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=user; limit_id zone=shared; empty_gif; } }",
    );
    // Every third key is spent beforehand.
    let mut clients: Vec<_> = (0..21).map(|_| nginx.connect()).collect();
    for (key, client) in clients.iter_mut().enumerate() {
        assert_eq!(
            client
                .send(if key % 3 == 0 {
                    format!("/?k={key}")
                } else {
                    "/".into()
                })
                .status,
            200
        );
    }
    let (worker, calls_before) = (nginx.worker_pids()[0], redis.script_calls());
    nginx.signal_process(worker, Signal::STOP);
    clients
        .iter_mut()
        .enumerate()
        .for_each(|(key, client)| client.begin(format!("/?k={key}")));
    nginx.signal_process(worker, Signal::CONT);

    let statuses: Vec<_> = clients
        .iter_mut()
        .map(|client| client.response().status)
        .collect();
    assert_eq!(statuses, [429, 200, 200].repeat(7));
    assert!(redis.script_calls() - calls_before < 21);
    assert_eq!(nginx.send("/").remaining("shared"), 99 - 21 - 14 - 1);
}

#[test]
fn a_local_refusal_makes_no_round_trip() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_zone all zone=stored:64k quota=9/1h store=fleet;
         limit_id_zone all zone=local:64k  quota=1/1h;
         server { %listen%; location / { limit_id zone=stored; limit_id zone=local; empty_gif; } }",
    );
    assert_eq!(nginx.statuses("/", 4), [200, 429, 429, 429]);
    assert_eq!(redis.script_calls(), 1);
}

#[test]
fn a_flood_of_refusals_stays_on_the_node_yet_sees_the_store_change() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_zone all zone=z:64k quota=1/1h store=fleet;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert_eq!(nginx.connect().count_status(429, ["/"; 3000]), 2999);
    assert!(redis.script_calls() < 100, "{} calls", redis.script_calls());
    limit_id_tests::assert_counts_down_from(3600, nginx.send("/").number("Retry-After"));
    redis.cli(&["FLUSHALL"]);
    nginx.wait_for_status("/", 200);
}

#[test]
fn no_credential_reaches_the_store() {
    let redis = Redis::start();
    let nginx = one_node(
        &redis.url(),
        "limit_id_key $caller authorization;
         limit_id_zone $caller zone=z:64k quota=9/1h store=fleet;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    redis.cli(&["CONFIG", "SET", "slowlog-log-slower-than", "0"]);
    assert_eq!(nginx.status(Request::get("/").bearer("open-sesame")), 200);
    let commands = redis.cli(&["SLOWLOG", "GET", "100"]);
    assert!(
        commands.contains("limit_id:1:{") && !commands.contains("sesame"),
        "{commands}"
    );
}

#[test]
fn a_waiting_request_holds_up_no_other_and_keeps_its_body() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), SLOT);
    pause(&redis);
    let mut waiting = nginx.begin(Request::post("/", "x".repeat(50_000)));
    wait_for_held_call(&redis);
    assert_eq!((nginx.status("/free"), nginx.upstream().count()), (200, 0));
    resume(&redis);
    assert_eq!(
        (
            waiting.response().status,
            nginx.upstream().requests()[0].body.len()
        ),
        (200, 50_000)
    );
}

/// Both slots are free, and not because they have lapsed.
fn assert_slots_are_released(nginx: &limit_id_tests::Nginx, redis: &Redis) {
    wait_until("the release", || {
        redis
            .cli(&["INFO", "commandstats"])
            .contains("cmdstat_zrem:")
    });
    assert_eq!((redis.keys().len(), nginx.status("/")), (0, 200));
}

#[test]
fn a_client_that_leaves_during_a_round_trip_leaks_no_slot() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), SLOT);
    pause(&redis);
    let leaving = nginx.begin("/");
    wait_for_held_call(&redis);
    drop(leaving);
    assert!(nginx.wait_for_lines("access.log", 1)[0].contains(" 499 "));
    resume(&redis);
    assert_slots_are_released(&nginx, &redis);
}

#[test]
fn a_stream_that_is_reset_during_a_round_trip_leaks_no_slot() {
    let redis = Redis::start();
    let nginx = one_node(&redis.url(), SLOT);
    let client = nginx.connect_http2();
    pause(&redis);
    let stream = client.begin("/");
    wait_for_held_call(&redis);
    stream.reset();
    nginx.wait_for_lines("access.log", 1);
    resume(&redis);
    assert_slots_are_released(&nginx, &redis);
    assert_eq!(client.send("/").status, 200);
}

#[test]
fn a_request_that_waits_during_a_reload_is_answered_and_leaks_no_slot() {
    let redis = Redis::start();
    let mut nginx = one_node(&redis.url(), SLOT);
    let old_worker = nginx.worker_pids()[0];
    pause(&redis);
    let mut waiting = nginx.begin("/");
    wait_for_held_call(&redis);
    nginx.reload();
    resume(&redis);
    assert_eq!(waiting.response().status, 200);
    nginx.wait_for_log(&format!("worker process {old_worker} exited with code 0"));
    wait_until_up(&nginx);
    assert_slots_are_released(&nginx, &redis);
}

#[test]
fn a_worker_exits_although_its_store_never_answers() {
    let redis = Redis::start();
    let mut nginx = one_node(&redis.url(), SLOT);
    let worker = nginx.worker_pids()[0];
    pause(&redis);
    let leaving = nginx.begin("/");
    wait_for_held_call(&redis);
    drop(leaving);
    nginx.stop();
    assert!(
        nginx
            .error_log()
            .contains(&format!("worker process {worker} exited with code 0"))
    );
}
