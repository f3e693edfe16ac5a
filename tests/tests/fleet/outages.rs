//! What a request changes while its store is down reaches the store once, when that is back.

use std::thread::sleep;
use std::time::Duration;

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Reply, body, wait_until, wait_within};

use super::{DOWN, pause, resume, start, wait_until_up};

/// The zone `z` has one key.
fn http(zone: &str, line: &str) -> String {
    format!(
        "map $arg_p $plan {{ default 100/1h; }}
         limit_id_key $user $server_protocol;
         limit_id_zone $user zone=z:64k {zone};
         server {{
             %listen%;
             location /        {{ limit_id zone=z {line}; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id_api; }}
         }}"
    )
}

fn site(redis: &Redis, timeout: &str, zone: &str, line: &str) -> Config {
    node(
        &format!("{} timeout={timeout}", redis.url()),
        &http(zone, line),
    )
}

/// Its upstream answers 500 to a path that has `fail` in it.
fn stored(redis: &Redis, zone: &str, line: &str) -> Nginx {
    let nginx = start(site(redis, "1s", &format!("{zone} store=fleet"), line));
    nginx.upstream().reply_with(|request| {
        let reply = Reply::status(if request.path.contains("fail") {
            500
        } else {
            200
        });
        if request.path.starts_with("/hold") {
            reply.held()
        } else {
            reply
        }
    });
    nginx
}

/// The store keeps what it has, but takes no write.
fn fail(redis: &Redis, nginx: &Nginx) {
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]);
    nginx.wait_for_log(DOWN);
}

fn mend(redis: &Redis) {
    redis.cli(&["CONFIG", "SET", "maxmemory", "0"]);
}

fn spent(nginx: &Nginx) -> Option<u64> {
    let answer = nginx.send("/limits/zones/z/keys/user:HTTP%2F1.1");
    answer.json()["spent"].as_u64()
}

/// It stays so while every letter has its turn to be sent again.
#[track_caller]
fn assert_settles_at(nginx: &Nginx, count: u64) {
    wait_until(&format!("a count of {count}"), || {
        spent(nginx) == Some(count)
    });
    sleep(Duration::from_secs(1));
    assert_eq!(spent(nginx), Some(count));
}

#[test]
fn a_node_keeps_its_slots_when_the_store_dies() {
    let mut redis = Redis::start();
    let nginx = stored(&redis, "concurrent=4", "");
    let mut held = [(); 4].map(|()| nginx.begin_held("/hold"));
    redis.kill();
    assert_eq!(nginx.statuses("/", 2), [429; 2]);
    nginx.upstream().release();
    assert_eq!(held.each_mut().map(|it| it.response().status), [200; 4]);
    assert_eq!(nginx.status("/"), 200);
}

#[test]
fn slots_that_were_taken_during_an_outage_count_once_the_store_is_back() {
    let mut redis = Redis::start();
    let [nginx, other] = [(); 2].map(|()| stored(&redis, "concurrent=2", ""));
    redis.kill();
    let _held = [(); 2].map(|()| nginx.begin_held("/hold"));
    redis.restart();
    wait_until_up(&nginx);
    assert_eq!(nginx.status("/"), 429);
    assert_settles_at(&other, 2);
    assert_eq!(other.status("/"), 429);
    nginx.upstream().release();
    wait_within(2, "the slots", || spent(&other) == Some(0));
}

#[test]
fn a_killed_workers_slot_returns_within_two_seconds() {
    let redis = Redis::start();
    let [mut nginx, other] = [(); 2].map(|()| stored(&redis, "concurrent=1", ""));
    let _held = nginx.begin_held("/hold");
    assert_eq!(other.status("/"), 429);
    nginx.kill_worker(nginx.worker_pids()[0]);
    wait_within(2, "the slot", || other.status("/") == 200);
}

#[test]
fn a_release_that_finds_the_store_down_outlasts_its_worker() {
    let redis = Redis::start();
    let mut nginx = stored(&redis, "concurrent=1", "");
    let (mut held, worker) = (nginx.begin_held("/hold"), nginx.worker_pids()[0]);
    fail(&redis, &nginx);
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    nginx.reload();
    nginx.wait_for_log(&format!("worker process {worker} exited"));
    mend(&redis);
    wait_within(2, "the slot", || spent(&nginx) == Some(0));
}

const COSTLY: &str = "cost=10 settle=$arg_used refund=5xx";
const COUNTS: [&str; 3] = ["quota=100/1h", "quota=$plan", "quota=100/1h sliding"];

#[test]
fn refunds_and_settlements_that_find_the_store_down_land_once_also_after_a_reload() {
    let rate = ("rate=1r/d", format!("burst=99 nodelay {COSTLY}"));
    for (zone, line) in COUNTS
        .map(|it| (it, COSTLY.into()))
        .into_iter()
        .chain([rate])
    {
        let redis = Redis::start();
        let mut nginx = stored(&redis, zone, &line);
        let paths = ["/hold/fail", "/hold?used=3", "/hold?used=14"];
        let mut held = paths.map(|path| nginx.begin_held(path));
        fail(&redis, &nginx);
        nginx.upstream().release();
        assert_eq!(
            held.each_mut().map(|it| it.response().status),
            [500, 200, 200]
        );
        nginx.reload();
        mend(&redis);
        assert_settles_at(&nginx, 3 + 14);
    }
}

#[test]
fn what_waits_for_the_store_outlasts_a_restart() {
    for state in ["", "state=%dir%/z.state"] {
        let redis = Redis::start();
        let mut nginx = stored(&redis, &format!("quota=100/1h {state}"), COSTLY);
        let mut held = nginx.begin_held("/hold?used=3");
        fail(&redis, &nginx);
        nginx.upstream().release();
        assert_eq!(
            (held.response().status, nginx.status("/?used=4")),
            (200, 200)
        );
        nginx.restart();
        mend(&redis);
        assert_settles_at(&nginx, 3 + 4);
    }
}

#[test]
fn a_settlement_that_a_hung_store_gets_twice_lands_once() {
    let redis = Redis::start();
    let nginx = stored(&redis, COUNTS[0], COSTLY);
    let mut held = nginx.begin_held("/hold?used=14");
    redis.freeze();
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    nginx.wait_for_log(DOWN);
    redis.thaw();
    assert_settles_at(&nginx, 14);
}

#[test]
fn what_was_charged_alone_counts_at_once_and_is_settled_in_the_store() {
    for zone in COUNTS {
        let redis = Redis::start();
        let nginx = stored(&redis, zone, COSTLY);
        fail(&redis, &nginx);
        let _held = ["/hold/fail", "/hold?used=3", "/hold?used=14"].map(|it| nginx.begin_held(it));
        mend(&redis);
        wait_until("the charges", || spent(&nginx) == Some(30));
        nginx.upstream().release();
        assert_settles_at(&nginx, 3 + 14);
    }
}

#[test]
fn a_draining_workers_refund_follows_its_charge_through_a_resize() {
    let redis = Redis::start();
    let mut nginx = stored(&redis, COUNTS[0], COSTLY);
    fail(&redis, &nginx);
    let mut held = nginx.begin_held("/hold?used=3");
    let resized = http("quota=100/1h store=fleet", COSTLY).replace("z:64k", "z:1m");
    nginx.reload_with(node(&format!("{} timeout=1s", redis.url()), &resized));
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    mend(&redis);
    assert_settles_at(&nginx, 3);
}

#[test]
fn a_decision_that_the_store_makes_late_is_given_back() {
    let redis = Redis::start();
    let [nginx, other] = [(); 2].map(|()| stored(&redis, COUNTS[0], ""));
    assert_eq!(other.status("/"), 200);
    redis.freeze();
    // A worker's first call has no deadline, because it does not know the store's clock yet.
    assert_eq!(nginx.status("/"), 200);
    nginx.wait_for_log(DOWN);
    redis.thaw();
    wait_until_up(&nginx);
    assert_settles_at(&nginx, 2);
}

#[test]
fn counts_on_their_way_to_the_store_outlast_a_killed_worker() {
    let redis = Redis::start();
    let mut nginx = site(&redis, "30s", COUNTS[0], "").start();
    assert_eq!(nginx.statuses("/", 8), [200; 8]);
    pause(&redis);
    nginx.reload_with(site(&redis, "30s", "quota=100/1h store=fleet", ""));
    // The worker takes them out of its table at its next tick.
    sleep(Duration::from_secs(1));
    nginx.kill_worker(nginx.worker_pids()[0]);
    resume(&redis);
    assert_settles_at(&nginx, 8);
}

#[test]
fn the_unused_part_of_a_lease_returns_after_an_outage() {
    let redis = Redis::start();
    let nginx = stored(&redis, "quota=100000/1h lease", "");
    assert_eq!(nginx.connect().count_status(200, ["/"; 300]), 300);
    redis.freeze();
    nginx.wait_for_log(DOWN);
    redis.thaw();
    assert_settles_at(&nginx, 300);
    redis.cli(&["FLUSHALL"]);

    assert_eq!(nginx.connect().count_status(200, ["/"; 300]), 300);
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]);
    // The block lapses meanwhile.
    sleep(Duration::from_secs(4));
    mend(&redis);
    assert_settles_at(&nginx, 300);
}

#[test]
fn a_ban_that_starts_during_an_outage_reaches_the_other_nodes() {
    let redis = Redis::start();
    let [mut nginx, other] = [(); 2].map(|()| stored(&redis, "quota=1/1s ban=1h", ""));
    fail(&redis, &nginx);
    nginx.exhaust("/");
    nginx.reload();
    mend(&redis);
    wait_until("the ban", || {
        redis.keys().iter().any(|key| key.ends_with(":ban"))
    });
    wait_until_up(&other);
    limit_id_tests::assert_counts_down_from(3600, other.send("/").number("Retry-After"));
}

#[test]
fn a_pardon_during_an_outage_reaches_the_store_and_spares_what_came_after_it() {
    let redis = Redis::start();
    let http = "limit_id_key $account form=user;
                limit_id_zone $account zone=z:64k quota=100/1h store=fleet;
                server {
                    %listen%;
                    location / { limit_id zone=z count=401 forgive=200; proxy_pass http://%upstream%; }
                }";
    let nginx = start(node(&format!("{} timeout=1s", redis.url()), http));
    nginx
        .upstream()
        .reply_with(|it| Reply::status(it.path[1..].parse().unwrap()));
    let sign_in = |status: u16| {
        assert_eq!(
            nginx.status(body::form(&format!("/{status}"), "user=a")),
            status
        );
    };
    let wait_for_count = |count: &str| {
        let has_count = |key: &String| redis.cli(&["GET", key]).starts_with(count);
        wait_until("the count", || redis.keys().iter().any(has_count));
    };
    [401; 5].into_iter().for_each(sign_in);
    wait_for_count("5 ");
    fail(&redis, &nginx);
    [401, 200, 401, 401].into_iter().for_each(sign_in);
    mend(&redis);
    wait_for_count("2 ");
}
