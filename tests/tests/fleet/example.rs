//! `nginx-conf/fleet.conf` does what its comments say.

use limit_id_tests::redis::Redis;
use limit_id_tests::{Config, Nginx, Port, Request, repository_root};

use crate::{DOWN, start};

fn example(redis: &Redis, stand_in: &Port) -> Nginx {
    let mut text = std::fs::read_to_string(repository_root().join("nginx-conf/fleet.conf")).unwrap();
    for (from, to) in [
        ("modules/ngx_http_limit_id_module.so", "%module%"),
        ("worker_processes auto;", "worker_processes 2;"),
        ("listen 127.0.0.1:8080;", "%listen%;"),
        ("server 127.0.0.1:8081;", "server %upstream%;"),
        ("listen 127.0.0.1:8081;", &format!("listen {};", stand_in.address())),
        ("redis://127.0.0.1:6379 timeout=100ms", &format!("{} timeout=30s", redis.url())),
        // So that counts do not depend on how quick the machine is.
        ("rate=2r/s", "rate=2r/d"),
    ] {
        assert!(text.contains(from), "fleet.conf has no {from:?}");
        text = text.replace(from, to);
    }
    start(Config::whole_file(text).workers(2).file("limit_id.secret", "the secret of one fleet\n"))
}

#[test]
fn a_caller_has_one_burst_on_all_nodes_and_one_on_each_while_redis_is_down() {
    let (mut redis, ports) = (Redis::start(), [Port::reserve(), Port::reserve()]);
    let nodes = ports.each_ref().map(|port| example(&redis, port));
    let orders = Request::get("/api/orders").bearer("alice");
    let passed = || (0..60).filter(|n| nodes[n % 2].status(&orders) == 200).count();
    assert_eq!(passed(), 21);
    assert_eq!(nodes[1].send(&orders).refused_by(), Some("burst"));

    redis.kill();
    nodes.iter().for_each(|node| drop(node.wait_for_log(DOWN)));
    let orders = Request::get("/api/orders").bearer("bob");
    assert_eq!((0..60).filter(|n| nodes[n % 2].status(&orders) == 200).count(), 42);
}
