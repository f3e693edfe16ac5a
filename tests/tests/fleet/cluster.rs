//! Redis Cluster with three shards.

use limit_id_tests::redis::{Cluster, Redis, node};
use limit_id_tests::wait_until;

use super::{
    DOWN, one_node, pause, race, resume, start, three_nodes, wait_for_held_call, wait_until_up,
};

const PER_USER: &str = "limit_id_zone $arg_user zone=quota:64k quota=2/1h store=fleet;
                        limit_id_zone $arg_user zone=rate:64k  rate=1r/h  store=fleet;
                        server {
                            %listen%;
                            location / { limit_id zone=quota; limit_id zone=rate burst=9 nodelay; empty_gif; }
                        }";

/// The cluster itself notices no failure, so nginx must.
const UNWATCHFUL: &str = "cluster-node-timeout 600000";

fn users() -> impl Iterator<Item = String> {
    (0..60).map(|user| format!("/?user={user}"))
}

#[test]
fn identities_spread_over_the_shards_with_one_call_each() {
    let cluster = Cluster::start();
    let nginx = one_node(&cluster.url(), PER_USER);
    assert_eq!(nginx.connect().count_status(200, users()), 60);
    assert!(cluster.servers.iter().all(|shard| shard.keys().len() >= 20));
    assert_eq!(
        cluster
            .servers
            .iter()
            .map(|shard| shard.script_calls())
            .sum::<u64>(),
        60
    );
}

#[test]
fn a_race_across_shards_is_never_over_a_limit_and_gives_back_what_was_reserved() {
    let cluster = Cluster::start();
    let nodes = three_nodes(
        &cluster.url(),
        "limit_id_zone $arg_user zone=user:64k   quota=10/1h  store=fleet;
         limit_id_zone all       zone=shared:64k quota=500/1h store=fleet;
         server { %listen%; location / { limit_id zone=user; limit_id zone=shared; empty_gif; } }",
    );
    assert_eq!(race(&nodes, 900, |n| format!("/?user={}", n % 7)), 70);
    let spent = |zone: &str| -> usize {
        let keys = cluster
            .servers
            .iter()
            .flat_map(|shard| shard.keys().into_iter().map(move |key| (shard, key)));
        let values = keys
            .filter(|(_, key)| key.contains(zone))
            .map(|(shard, key)| shard.cli(&["GET", &key]));
        values
            .map(|value| value.split(' ').next().unwrap().parse().unwrap_or(0))
            .sum()
    };
    wait_until("the reserved charges to return", || spent(":shared:") == 70);

    assert_eq!(race(&nodes, 900, |n| format!("/?user=new{}", n % 100)), 430);
    wait_until("the reserved charges to return", || {
        (spent(":shared:"), spent(":user:")) == (500, 500)
    });
}

#[test]
fn counts_follow_a_shard_to_its_promoted_replica() {
    let mut cluster = Cluster::with(UNWATCHFUL);
    cluster.add_replica(0);
    let nginx = one_node(&cluster.url(), PER_USER);
    assert_eq!(nginx.connect().count_status(200, users()), 60);
    wait_until("the replica", || {
        cluster.servers[3].keys().len() == cluster.servers[0].keys().len()
    });

    cluster.servers[0].kill();
    nginx.wait_for_log(DOWN);
    assert_eq!(
        cluster.servers[3].cli(&["CLUSTER", "FAILOVER", "TAKEOVER"]),
        "OK"
    );
    wait_until_up(&nginx);
    assert_eq!(nginx.connect().count_status(200, users()), 60);
    assert_eq!(nginx.connect().count_status(429, users()), 60);
}

#[test]
fn a_key_is_followed_while_its_slot_moves() {
    let cluster = Cluster::start();
    let nginx = one_node(&cluster.url(), PER_USER);
    assert_eq!(nginx.status("/?user=a"), 200);
    wait_until("the call's record to go", || {
        cluster.servers.iter().all(|it| it.marks().is_empty())
    });
    let from = cluster
        .servers
        .iter()
        .position(|shard| !shard.keys().is_empty())
        .unwrap();
    let (source, target) = (&cluster.servers[from], &cluster.servers[(from + 1) % 3]);
    let (keys, [source_id, target_id]) = (
        source.keys(),
        [source, target].map(|shard| shard.cli(&["CLUSTER", "MYID"])),
    );
    let slot = source.cli(&["CLUSTER", "KEYSLOT", &keys[0]]);
    target.cli(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &source_id]);
    source.cli(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &target_id]);
    let port = target.port().to_string();
    assert_eq!(
        source.cli(&[
            "MIGRATE",
            "127.0.0.1",
            &port,
            "",
            "0",
            "30000",
            "KEYS",
            &keys[0],
            &keys[1]
        ]),
        "OK"
    );
    assert_eq!(nginx.status("/?user=a"), 200);
    for shard in [target, source] {
        assert_eq!(
            shard.cli(&["CLUSTER", "SETSLOT", &slot, "NODE", &target_id]),
            "OK"
        );
    }
    assert_eq!(nginx.status("/?user=a"), 429);
}

#[test]
fn a_shard_that_hangs_fails_only_its_own_keys_and_they_stop_waiting() {
    let cluster = Cluster::with(UNWATCHFUL);
    let nginx = start(node(
        &format!("{} timeout=500ms on_error=deny", cluster.url()),
        &PER_USER.replace("=2/1h", "=9/1h"),
    ));
    assert_eq!(nginx.connect().count_status(200, users()), 60);
    for shard in &cluster.servers {
        let own = shard.keys().len() / 2;
        wait_until_up(&nginx);
        let lines = |text| nginx.error_log().lines_with(text).len();
        let downs = lines(DOWN);
        shard.freeze();
        wait_until("the store to be down", || lines(DOWN) > downs);
        // Long enough for a new connection, which reaches only the other shards.
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert_eq!(nginx.connect().count_status(503, users()), own);
        shard.thaw();
    }
    assert!(!nginx.error_log().contains("a call failed"));
    nginx.wait_for_status("/?user=a", 200);
}

#[test]
fn a_call_whose_connection_breaks_is_not_sent_again() {
    let cluster = Cluster::with(UNWATCHFUL);
    let nginx = one_node(&cluster.url(), PER_USER);
    assert_eq!(nginx.status("/?user=a"), 200);
    let shard = cluster
        .servers
        .iter()
        .find(|shard| !shard.keys().is_empty())
        .unwrap();
    pause(shard);
    let mut waiting = nginx.begin("/?user=a");
    wait_for_held_call(shard);
    shard.cli(&["CLIENT", "KILL", "TYPE", "normal"]);
    resume(shard);
    assert_eq!(waiting.response().status, 503);
    nginx.wait_for_status("/?user=a", 200);
    assert_eq!(nginx.status("/?user=a"), 429);
}

#[test]
fn what_a_dead_shard_is_owed_waits_by_key() {
    let cluster = Cluster::with(UNWATCHFUL);
    let nginx = start(node(
        &format!("{} timeout=30s", cluster.url()),
        &PER_USER
            .replace("=2/1h", "=900/1h")
            .replace("burst=9", "burst=900"),
    ));
    assert_eq!(nginx.status("/?user=a"), 200);
    let has_keys = |shard: &&Redis| !shard.keys().is_empty();
    let shard = cluster.servers.iter().find(has_keys).unwrap();
    shard.cli(&["CONFIG", "SET", "maxmemory", "1"]);
    nginx.wait_for_log(DOWN);
    assert_eq!(nginx.connect().count_status(200, ["/?user=a"; 300]), 300);
    shard.cli(&["CONFIG", "SET", "maxmemory", "0"]);
    wait_until("the counts", || {
        let has_all = |key: &String| shard.cli(&["GET", key]).starts_with("301 ");
        shard.keys().iter().any(has_all)
    });
    assert!(shard.marks().len() < 10, "{:?}", shard.marks());
}
