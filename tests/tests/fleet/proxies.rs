//! Several shards behind one `redis://` address.

use limit_id_tests::redis::{Cluster, Proxy, Redis, node};
use limit_id_tests::{Port, wait_until};

use super::{DOWN, patient, race, three_nodes};

const HTTP: &str = "limit_id_zone $arg_user zone=user:64k   quota=10/1h   store=fleet;
                    limit_id_zone $arg_user zone=second:64k quota=999/1h store=fleet;
                    server {
                        %listen%;
                        location /        { limit_id zone=user; limit_id zone=second; empty_gif; }
                        location /limits/ { limit_id_api; }
                    }";

fn assert_exact(url: &str) {
    assert_eq!(
        race(&three_nodes(url, HTTP), 1200, |n| format!(
            "/?user={}",
            n % 40
        )),
        400
    );
}

fn assert_refused(url: &str, why: &str) {
    let nginx = node(&patient(url), HTTP).start();
    assert!(
        nginx.wait_for_log(DOWN).contains(why),
        "{}",
        nginx.error_log()
    );
    assert!(
        nginx
            .send("/limits/metrics")
            .text()
            .contains("limit_id_store_up{store=\"fleet\"} 0")
    );
}

#[test]
fn a_sharding_proxy_is_exact_if_it_heeds_hash_tags_and_refused_if_not() {
    assert_exact(&Proxy::start(true).url());
    assert_refused(&Proxy::start(false).url(), "hash tags");
}

#[test]
fn a_server_with_cluster_turned_on_is_exact_alone_and_refused_as_one_of_several() {
    let bus = Port::reserve();
    let alone = Redis::with(&format!(
        "cluster-enabled yes\ncluster-port {}",
        bus.number()
    ));
    alone.cli(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    wait_until("its slots", || {
        alone.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
    });
    assert_exact(&alone.url());
    assert_refused(&Cluster::start().servers[0].url(), "redis+cluster://");
}
