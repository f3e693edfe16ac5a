//! Three nodes of two workers each share one budget, exactly.

use limit_id_tests::redis::Redis;

use super::{race, three_nodes};

#[test]
fn exactly_a_quota_passes_of_900_racing_requests() {
    let redis = Redis::start();
    let nodes = three_nodes(
        &redis.url(),
        "limit_id_zone all zone=z:64k quota=100/1h store=fleet;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert_eq!(race(&nodes, 900, |_| "/".into()), 100);
}

#[test]
fn exactly_a_burst_passes_of_900_racing_requests() {
    let redis = Redis::start();
    let nodes = three_nodes(
        &redis.url(),
        "limit_id_zone all zone=z:64k rate=1r/h store=fleet;
         server { %listen%; location / { limit_id zone=z burst=99 nodelay; empty_gif; } }",
    );
    assert_eq!(race(&nodes, 900, |_| "/".into()), 100);
}

#[test]
fn racing_refusals_charge_nothing_to_the_limits_beside_them() {
    let redis = Redis::start();
    let nodes = three_nodes(
        &redis.url(),
        "limit_id_zone $arg_user zone=user:64k   quota=10/1h   store=fleet;
         limit_id_zone all       zone=shared:64k quota=100/1h  store=fleet scope=source;
         limit_id_zone all       zone=node:64k   quota=1000/1h scope=source;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=user; limit_id zone=shared; limit_id zone=node; empty_gif; } }",
    );
    assert_eq!(race(&nodes, 900, |n| format!("/?user={}", n % 7)), 70);
    let last = nodes.each_ref().map(|node| node.send("/"));
    assert_eq!(last[2].remaining("shared"), 27);
    assert_eq!(
        last.iter()
            .map(|response| 1000 - response.remaining("node"))
            .sum::<i64>(),
        73
    );
}

#[test]
fn what_was_spent_outlasts_a_node() {
    let redis = Redis::start();
    let [mut node, ..] = three_nodes(
        &redis.url(),
        "limit_id_zone all zone=z:64k quota=1/1h store=fleet;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    assert_eq!(node.status("/"), 200);
    node.kill();
    node.restart();
    super::wait_until_up(&node);
    assert_eq!(node.status("/"), 429);
}
