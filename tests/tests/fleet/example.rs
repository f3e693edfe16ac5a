//! `nginx-conf/fleet.conf` does what its comments say.

use limit_id_tests::redis::Redis;
use limit_id_tests::{Example, Request};

use super::wait_until_up;

#[test]
fn a_caller_has_one_burst_on_all_nodes_and_one_on_each_while_redis_is_down() {
    let (mut redis, secret) = (Redis::start(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&secret, "the secret of one fleet\n").unwrap();
    let edits = [
        (
            "limit_id_secret limit_id.secret",
            &*format!("limit_id_secret {}", secret.path().display()),
        ),
        (
            "redis://127.0.0.1:6379 timeout=100ms",
            &format!("{} timeout=30s", redis.url()),
        ),
        ("rate=2r/s", "rate=2r/d"),
    ];
    let nodes = [(); 2].map(|()| Example::start_edited("fleet.conf", &edits));
    nodes.iter().for_each(|node| wait_until_up(&node.nginx));
    let passed = |token| {
        let orders = Request::get("/api/orders").bearer(token);
        (0..60)
            .filter(|n| nodes[n % 2].nginx.status(&orders) == 200)
            .count()
    };
    assert_eq!(passed("alice"), 21);
    redis.kill();
    assert_eq!(passed("bob"), 42);
}
