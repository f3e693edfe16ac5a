//! `Idempotency-Key`.

use limit_id_tests::{Config, Http3, Nginx, Reply, Request, wait_for};

use crate::idempotency::{
    assert_problem, assert_replays, gateway, is_replay, order, order_at, pattern, shop,
};

fn start(location: &str) -> Nginx {
    shop(Config::new(gateway("max_response=1m", location).replace(":1m", ":4m")).http3())
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_retry_is_replayed_whichever_version_of_http_came_first() {
    let nginx = start("");
    let client = nginx.connect_http3();
    let first = client.send(order("a"));
    assert_eq!((first.status, first.text()), (201, r#"{"order":1}"#));
    assert_replays(&client.send(order("a")), &first);
    assert_replays(&client.send(order("a").chunked(3)), &first);
    assert_replays(&nginx.send(order("a")), &first);

    let over_http1 = nginx.send(order("b"));
    assert_replays(&client.send(order("b")), &over_http1);
    assert_eq!(nginx.upstream().count(), 2);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_key_that_comes_again_with_another_body_gets_422() {
    let nginx = start("");
    let client = nginx.connect_http3();
    for size in [1, 100_000] {
        let ending_in = |last: &str| order(&size.to_string()).body("x".repeat(size) + last);
        let first = client.send(ending_in("a"));
        assert_problem(&client.send(ending_in("b")), 422, "new key");
        assert_replays(&client.send(ending_in("a")), &first);
    }
    assert_eq!(nginx.upstream().count(), 2);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_large_response_is_replayed_whole() {
    for mode in ["", "proxy_buffering off;"] {
        let nginx = start(mode);
        nginx
            .upstream()
            .reply_with(|_| Reply::status(201).body(pattern(200_000)).chunked(7_000));
        let client = nginx.connect_http3();
        let first = client.send(order("k"));
        assert!(first.body == pattern(200_000), "{mode}");
        assert_replays(&client.send(order("k")), &first);
    }
}

/// `leave` sends the request and goes away. It gives the client back if its connection is to stay
/// open.
fn assert_recorded_after(leave: impl Fn(Http3, &Nginx, &Request) -> Option<Http3>) {
    for mode in ["", "proxy_buffering off;"] {
        let (nginx, request) = (start(mode), order_at("/hold", "k"));
        let retrying = nginx.connect_http3();
        let _left = leave(nginx.connect_http3(), &nginx, &request);
        // By the second answer, the only worker has seen all that was sent to it before.
        assert_eq!(retrying.statuses(&request, 2), [409, 409]);
        nginx.upstream().release();
        let replay = wait_for("the record", || {
            Some(retrying.send(&request)).filter(|got| got.status != 409)
        });
        assert!(is_replay(&replay), "{mode}");
        assert_eq!(
            (replay.text(), nginx.upstream().count()),
            (r#"{"order":1}"#, 1)
        );
    }
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_client_that_cancels_its_stream_gets_409_and_then_the_replay() {
    assert_recorded_after(|client, nginx, request| {
        let stream = client.begin(request);
        nginx.upstream().wait_until_holding(1);
        stream.cancel();
        // Its answer shows that the cancellation has arrived.
        assert_eq!(client.send(request).status, 409);
        Some(client)
    });
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_client_that_closes_gets_409_and_then_the_replay() {
    assert_recorded_after(|client, nginx, request| {
        client.begin(request);
        nginx.upstream().wait_until_holding(1);
        None
    });
}
