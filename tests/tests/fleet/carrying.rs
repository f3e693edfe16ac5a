//! Counts move between a node and its store, and none is lost or doubled on the way.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Config, Nginx, Request, wait_within};

use super::{DOWN, start, wait_until_up};

/// Each admits 10.
const LIMITS: [(&str, &str); 5] = [
    ("quota=10/1h", ""),
    ("quota=10/month", ""),
    ("rate=1r/d", "burst=9 nodelay"),
    ("quota=$plan_quota", ""),
    ("rate=$plan_rate", "burst=9 nodelay"),
];

fn site(redis: &Redis, (limit, line): (&str, &str), store: &str) -> Config {
    let http = format!(
        "map $arg_p $plan_quota {{ default 10/1h; }}
         map $arg_p $plan_rate {{ default 1r/d; }}
         limit_id_key $user $arg_user;
         limit_id_zone $user zone=z:1m {limit} {store};
         server {{
             %listen%;
             location /        {{ limit_id zone=z {line}; empty_gif; }}
             location /hold    {{ limit_id zone=z {line}; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    );
    node(&format!("{} timeout=1s", redis.url()), &http).workers(2)
}

fn passed(nginx: &Nginx, user: &str, tries: usize) -> usize {
    nginx
        .connect()
        .count_status(200, vec![format!("/?user={user}"); tries])
}

#[track_caller]
fn wait_until_spent(nginx: &Nginx, user: &str, count: u64) {
    wait_within(2, "the store's count", || {
        nginx
            .send(format!("/limits/zones/z/keys/user:{user}"))
            .json()["spent"]
            == count
    });
}

#[test]
fn adding_a_store_carries_each_nodes_counts_into_it_once_and_removing_it_keeps_them() {
    for limit in LIMITS {
        let redis = Redis::start();
        let (mut nodes, onlooker) = (
            [(); 2].map(|()| site(&redis, limit, "").start()),
            start(site(&redis, limit, "store=fleet")),
        );
        for nginx in &mut nodes {
            assert_eq!(
                [passed(nginx, "idle", 3), passed(nginx, "eager", 10)],
                [3, 10]
            );
            nginx.reload_with(site(&redis, limit, "store=fleet"));
            assert_eq!(passed(nginx, "eager", 1), 0, "{limit:?}");
        }
        wait_until_spent(&onlooker, "idle", 6);
        nodes[0].reload();
        assert_eq!(passed(&nodes[0], "idle", 10), 4, "{limit:?}");
        nodes[0].reload_with(site(&redis, limit, ""));
        assert_eq!(passed(&nodes[0], "idle", 1), 0, "{limit:?}");
    }
}

#[test]
fn a_zone_that_gets_its_store_back_adds_only_what_it_counted_without_it() {
    for limit in LIMITS {
        let redis = Redis::start();
        let mut nginx = start(site(&redis, limit, "store=fleet"));
        assert_eq!(passed(&nginx, "a", 4), 4);
        for _ in 0..2 {
            nginx.reload_with(site(&redis, limit, ""));
            assert_eq!(passed(&nginx, "a", 1), 1);
        }
        nginx.reload_with(site(&redis, limit, "store=fleet"));
        wait_until_spent(&nginx, "a", 6);
        assert_eq!(passed(&nginx, "a", 10), 4, "{limit:?}");
    }
}

#[test]
fn a_count_that_was_on_its_way_when_the_store_died_outlasts_a_reload() {
    let mut redis = Redis::start();
    let mut nginx = start(site(&redis, LIMITS[0], "store=fleet").workers(4));
    redis.kill();
    assert_eq!((0..8).map(|_| passed(&nginx, "a", 1)).sum::<usize>(), 8);
    nginx.reload();
    redis.restart();
    wait_until_up(&nginx);
    wait_until_spent(&nginx, "a", 8);
}

#[test]
fn a_node_goes_on_from_the_last_count_that_it_saw_and_adds_its_own_when_the_store_is_back() {
    for limit in LIMITS {
        let redis = Redis::start();
        // A worker knows the store's clock, and so can give its calls a deadline, from its first
        // answer on.
        let [mut nginx, other] =
            [(); 2].map(|()| start(site(&redis, limit, "store=fleet").workers(1)));
        assert_eq!(
            [
                passed(&other, "a", 3),
                passed(&nginx, "a", 1),
                passed(&nginx, "b", 2)
            ],
            [3, 1, 2]
        );
        redis.freeze();
        // The first of these reaches Redis, which runs it when it thaws.
        assert_eq!(
            [passed(&nginx, "b", 3), passed(&nginx, "a", 10)],
            [3, 6],
            "{limit:?}"
        );
        nginx.reload();
        redis.thaw();
        [&nginx, &other].into_iter().for_each(wait_until_up);
        wait_until_spent(&other, "a", 10);
        wait_until_spent(&other, "b", 5);
        assert_eq!(passed(&other, "b", 10), 5, "{limit:?}");
    }
}

#[test]
fn nothing_is_lost_when_a_worker_dies_while_the_node_counts_alone() {
    let mut redis = Redis::start();
    let mut nginx = start(site(&redis, LIMITS[0], "store=fleet").workers(1));
    redis.kill();
    assert_eq!(passed(&nginx, "a", 2), 2);
    let _in_flight = [(); 5].map(|()| nginx.begin_held("/hold?user=a"));
    nginx.kill_worker(nginx.worker_pids()[0]);

    redis.restart();
    wait_until_up(&nginx);
    wait_until_spent(&nginx, "a", 7);
    assert_eq!(passed(&nginx, "a", 1), 1);
    // The node now goes by the store's count, also in the next failure.
    redis.kill();
    assert_eq!(passed(&nginx, "a", 10), 2);
}

#[test]
fn a_pardon_that_answers_503_forgives_nothing() {
    let mut redis = Redis::start();
    let nginx = start(site(&redis, LIMITS[0], "store=fleet"));
    assert_eq!(passed(&nginx, "a", 5), 5);
    redis.kill();
    nginx.wait_for_log(DOWN);
    assert_eq!(passed(&nginx, "a", 10), 5);
    assert_eq!(
        nginx.status(Request::new("DELETE", "/limits/zones/z/keys/user:a")),
        503
    );
    assert_eq!(passed(&nginx, "a", 1), 0);
}
