//! A master that sentinels name.

use limit_id_tests::redis::Sentinel;
use limit_id_tests::{Nginx, wait_until};

use super::{DOWN, one_node, patient, wait_until_up};

const QUOTA: &str = "limit_id_zone all zone=z:64k quota=2/1h store=fleet;
                     server { %listen%; location / { limit_id zone=z; empty_gif; } }";

fn node_with_one_replicated_request(group: &Sentinel) -> Nginx {
    let nginx = one_node(&group.url(), QUOTA);
    assert_eq!(nginx.status("/"), 200);
    wait_until("the replica", || !group.servers[1].keys().is_empty());
    nginx
}

fn assert_goes_on_with_the_new_master(nginx: &Nginx, group: &Sentinel) {
    nginx.wait_for_log(DOWN);
    wait_until_up(nginx);
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    assert_eq!(group.servers[1].script_calls(), 2);
}

#[test]
fn counts_go_on_after_the_master_is_killed() {
    let mut group = Sentinel::start();
    let nginx = node_with_one_replicated_request(&group);
    group.servers[0].kill();
    // A call that failed would be undone, with one more call.
    nginx.wait_for_log(DOWN);
    assert_eq!(nginx.status("/"), 503);
    group.fail_over();
    assert_goes_on_with_the_new_master(&nginx, &group);
}

#[test]
fn a_failover_is_noticed_although_the_old_master_still_answers() {
    let group = Sentinel::start();
    let nginx = node_with_one_replicated_request(&group);
    group.fail_over();
    assert_goes_on_with_the_new_master(&nginx, &group);
}

#[test]
fn one_sentinel_is_enough_and_the_master_may_have_a_password() {
    let group = Sentinel::with(
        "requirepass sesame\nmasterauth sesame",
        "sentinel auth-pass main sesame",
    );
    group.sentinels[0].freeze();
    let nginx = one_node(&group.url().replace("://", "://:sesame@"), QUOTA);
    assert_eq!(nginx.statuses("/", 3), [200, 200, 429]);
}

#[test]
fn sentinels_may_ask_for_the_masters_password() {
    let group = Sentinel::with(
        "requirepass sesame\nmasterauth sesame",
        "requirepass sesame",
    );
    let nginx = one_node(&group.url().replace("://", "://:sesame@"), QUOTA);
    assert_eq!(nginx.statuses("/", 3), [200, 200, 429]);
}

#[test]
fn an_unknown_master_is_named_in_the_log() {
    let group = Sentinel::start();
    let nginx =
        limit_id_tests::redis::node(&patient(&group.url().replace("/main", "/other")), QUOTA)
            .start();
    assert!(nginx.wait_for_log(DOWN).contains("no master \"other\""));
}
