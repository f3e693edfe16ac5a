//! Records over a reload and a restart.

use std::fs;

use limit_id_tests::wait_until;

use super::*;

#[test]
fn a_reload_keeps_the_records_also_when_the_size_changes() {
    let mut nginx = shop(gateway("", ""));
    let first = nginx.send(order("k"));
    for size in [":1m", ":2m", ":64k"] {
        nginx.reload_with(gateway("ttl=1h", "").replace(":1m", size));
        assert_replays(&nginx.send(order("k")), &first);
    }
}

#[test]
fn a_response_that_a_draining_worker_records_reaches_the_resized_zone() {
    let mut nginx = shop(gateway("", ""));
    let mut held = nginx.begin_held(order_at("/hold", "k"));
    nginx.reload_with(gateway("", "").replace(":1m", ":2m"));
    nginx.upstream().release();
    let first = held.response();
    drop(held);
    wait_until("the old worker to exit", || {
        nginx.child_pids().len() == nginx.worker_pids().len() + 1
    });
    assert_replays(&nginx.send(order_at("/hold", "k")), &first);
}

#[test]
fn a_zone_that_shrinks_below_its_records_says_so() {
    let mut nginx = shop(gateway("", ""));
    assert_eq!(
        nginx
            .connect()
            .count_status(201, (0..200).map(|key| order(&key.to_string()))),
        200
    );
    nginx.reload_with(gateway("", "").replace(":1m", ":32k"));
    nginx.wait_for_log("records did not fit");
}

#[test]
fn a_state_file_keeps_the_records_over_a_restart_and_shows_nothing_of_them() {
    let mut nginx = shop(gateway("state=%dir%/orders.state", ""));
    let first = nginx.send(order("the client's key"));
    nginx.restart();
    assert_replays(&nginx.send(order("the client's key")), &first);
    assert_eq!(nginx.status(order("the client's key").body("another")), 422);

    let file =
        String::from_utf8_lossy(&fs::read(nginx.dir().join("orders.state")).unwrap()).into_owned();
    for text in ["alice", "client's", "a book", "/orders/1", "\"order\""] {
        assert!(!file.contains(text), "{text}");
    }
}

#[test]
fn a_crash_keeps_the_saved_records_and_the_keys_that_were_running() {
    let mut nginx = shop(gateway("state=%dir%/orders.state", ""));
    let _lost = nginx.begin_held(order_at("/hold", "running"));
    nginx
        .upstream()
        .reply_with(|_| Reply::status(201).body(pattern(5000)));
    let first = nginx.send(order("k"));
    let path = nginx.dir().join("orders.state");
    wait_until("a save", || {
        fs::metadata(&path).is_ok_and(|file| file.len() > 5000)
    });
    nginx.kill();
    nginx.restart();
    assert_replays(&nginx.send(order("k")), &first);
    assert_eq!(nginx.status(order_at("/hold", "running")), 409);
}

#[test]
fn a_large_upload_that_ends_after_a_reload_is_answered() {
    let mut nginx = shop(gateway("", "client_max_body_size 4m;"));
    let request = order("k").body(pattern(2 << 20));
    let (bytes, mut connection) = (
        request.clone().header("Expect", "100-continue").to_bytes(),
        nginx.connect(),
    );
    let (head, body) = bytes.split_at(bytes.len() - (2 << 20));
    connection.write(head);
    assert_eq!(connection.read(25), b"HTTP/1.1 100 Continue\r\n\r\n");
    nginx.reload();
    connection.write(body);
    let first = connection.response();
    assert_replays(&nginx.send(request), &first);
}
