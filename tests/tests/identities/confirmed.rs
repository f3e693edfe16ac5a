//! `confirm=` with `store=`.

use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Reply, Request, wait_until, wait_within};

fn start(redis: &Redis) -> Nginx {
    let http = "limit_id_key $caller authorization ip confirm=1m store=fleet;
                server {
                    %listen%;
                    location / { limit_id_confirm $caller; proxy_pass http://%upstream%; }
                    location /label { return 200 $caller; }
                }";
    let nginx = node(&format!("{} timeout=30s", redis.url()), http)
        .workers(2)
        .start();
    nginx
        .upstream()
        .reply_with(|request| Reply::status(request.path[1..].parse().unwrap()));
    wait_until_up(&nginx);
    nginx
}

fn is_confirmed(nginx: &Nginx) -> bool {
    nginx
        .send(Request::get("/label").bearer("real"))
        .text()
        .starts_with("hash:")
}

#[test]
fn every_node_learns_of_a_confirmation_and_of_its_end() {
    let mut redis = Redis::start();
    let [here, there] = [(); 2].map(|()| start(&redis));
    assert_eq!(here.status(Request::get("/200").bearer("real")), 200);
    wait_within(1, "the other node", || is_confirmed(&there));
    let late = start(&redis);
    wait_within(1, "a node that starts later", || is_confirmed(&late));
    assert_eq!(there.status(Request::get("/401").bearer("real")), 401);
    wait_within(1, "the revocation", || {
        !is_confirmed(&here) && !is_confirmed(&late)
    });

    redis.kill();
    assert_eq!(here.status(Request::get("/200").bearer("real")), 200);
    wait_until("the node's own confirmation", || is_confirmed(&here));
}

#[test]
fn invented_credentials_add_nothing_to_the_store() {
    let redis = Redis::start();
    let nginx = start(&redis);
    let flood = (0..500).map(|n| Request::get("/401").bearer(&format!("made-up-{n}")));
    let calls = redis.script_calls();
    assert_eq!(nginx.connect().count_status(401, flood), 500);
    assert_eq!((redis.keys().len(), redis.script_calls()), (0, calls));
}
