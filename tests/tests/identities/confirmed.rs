//! `confirm=` with `store=`.

use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Reply, Request, wait_until, wait_within};

fn start(redis: &Redis) -> Nginx {
    let nginx = start_without_store(redis);
    wait_until_up(&nginx);
    nginx
}

fn start_without_store(redis: &Redis) -> Nginx {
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

/// Two nodes that know the credential, and a store that comes back with it after a restart.
fn confirmed_for_good(redis: &Redis) -> [Nginx; 2] {
    let [here, there] = [(); 2].map(|()| start(redis));
    assert_eq!(here.status(Request::get("/200").bearer("real")), 200);
    wait_until("the other node", || is_confirmed(&there));
    redis.cli(&["SAVE"]);
    [here, there]
}

/// Another credential goes through the store, so whatever was there before has been copied.
fn wait_until_level(nodes: [&Nginx; 2]) {
    wait_until("another credential", || {
        nodes[0].send(Request::get("/200").bearer("later"));
        let label = nodes[1].send(Request::get("/label").bearer("later"));
        label.text().starts_with("hash:")
    });
}

#[test]
fn a_revocation_while_the_store_is_down_reaches_every_node() {
    let mut redis = Redis::start();
    let [mut here, there] = confirmed_for_good(&redis);
    redis.kill();
    assert_eq!(here.status(Request::get("/401").bearer("real")), 401);
    here.reload();
    redis.restart();
    wait_until("the revocation", || !is_confirmed(&there));
    assert!(!is_confirmed(&here));

    // A worker that has not reconnected yet leaves it to the next success.
    wait_until("a later confirmation", || {
        assert_eq!(there.status(Request::get("/200").bearer("real")), 200);
        is_confirmed(&here)
    });
}

#[test]
fn a_node_that_has_never_heard_of_a_credential_revokes_it_too() {
    let mut redis = Redis::start();
    let [here, _] = confirmed_for_good(&redis);
    redis.kill();
    let late = start_without_store(&redis);
    assert_eq!(late.status(Request::get("/401").bearer("real")), 401);
    redis.restart();
    wait_until("the revocation", || !is_confirmed(&here));
    assert!(!is_confirmed(&late));
}

#[test]
fn a_store_that_comes_back_with_older_data_undoes_no_revocation() {
    let mut redis = Redis::start();
    let [here, there] = confirmed_for_good(&redis);
    assert_eq!(here.status(Request::get("/401").bearer("real")), 401);
    wait_until("the revocation", || !is_confirmed(&there));
    redis.kill();
    let late = start_without_store(&redis);
    redis.restart();
    wait_until_level([&here, &late]);
    assert!(!is_confirmed(&here));
    wait_until("the others", || {
        !is_confirmed(&there) && !is_confirmed(&late)
    });
}
