//! `nginx-conf/idempotency.conf` does what its comments say.

use std::fs;

use limit_id_tests::{Port, repository_root};

use crate::*;

#[test]
fn the_example_replays_refuses_and_requires() {
    let stand_in = Port::reserve();
    let text = fs::read_to_string(repository_root().join("nginx-conf/idempotency.conf"))
        .unwrap()
        .replace("modules/ngx_http_limit_id_module.so", "%module%")
        .replace("worker_processes auto;", "worker_processes 2;")
        .replace("listen 127.0.0.1:8080;", "%listen%;")
        .replace("127.0.0.1:8081", &stand_in.address().to_string());
    let mut nginx = Config::whole_file(text).workers(2).start();
    let first = nginx.send(order("k"));
    assert_eq!(first.status, 201);
    assert_replays(&nginx.send(order("k")), &first);
    assert_ne!(nginx.send(order_by("bob", "/orders", "k")).body, first.body);
    assert_eq!(nginx.status(order("k").body("another")), 422);
    assert_eq!(nginx.status(Request::post("/orders", "").bearer("alice")), 400);
    assert_eq!(nginx.send(order("second")).remaining("daily"), 999);
    nginx.restart();
    assert_replays(&nginx.send(order("k")), &first);
}
