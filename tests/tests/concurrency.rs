//! `concurrent=` zones: a slot is held for as long as the request, and comes back on every path.

use limit_id_tests::{Nginx, Reply, Request};

const TWO_SLOTS_EACH: &str = "
    limit_id_key $caller arg=key ip;
    limit_id_zone $caller zone=slots:64k concurrent=2;
    server { %listen%; location / { limit_id zone=slots; proxy_pass http://%upstream%; } }";

#[test]
fn requests_in_flight_are_limited_per_key_until_they_end() {
    let nginx = Nginx::start(TWO_SLOTS_EACH);
    for _round in 0..3 {
        let held = [nginx.begin_held("/hold"), nginx.begin_held("/hold")];
        let refusal = nginx.send("/");
        assert_eq!(refusal.status, 429);
        assert_eq!(refusal.header("X-RateLimit-Type"), Some("concurrency"));
        assert_eq!(refusal.number("Retry-After"), 1);
        assert_eq!(nginx.status("/?key=other"), 200);

        nginx.upstream().release();
        assert_eq!(held.map(|mut client| client.response().status), [200, 200]);
    }
}

#[test]
fn an_idle_keep_alive_connection_holds_no_slot() {
    let nginx = Nginx::start(TWO_SLOTS_EACH);
    let mut connections = [(); 4].map(|()| nginx.connect());
    for connection in &mut connections {
        assert_eq!(connection.count_status(200, ["/"; 3]), 3);
    }
}

#[test]
fn a_location_may_set_its_own_number_of_slots() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=slots:64k concurrent=2;
         server {
             %listen%;
             location /hold { limit_id zone=slots; proxy_pass http://%upstream%; }
             location /narrow { limit_id zone=slots concurrent=1; empty_gif; }
             location /wide { limit_id zone=slots concurrent=3; empty_gif; }
         }",
    );
    let _first = nginx.begin_held("/hold");
    assert_eq!(nginx.status("/narrow"), 429);
    let _second = nginx.begin_held("/hold");
    assert_eq!(nginx.status("/hold"), 429);
    assert_eq!(nginx.status("/wide"), 200);
}

#[test]
fn a_request_with_several_values_holds_and_frees_a_slot_of_each() {
    let nginx = Nginx::start(TWO_SLOTS_EACH);
    let held = [(); 2].map(|()| nginx.begin_held("/hold?key=a&key=b"));
    assert_eq!(nginx.status("/?key=a"), 429);
    assert_eq!(nginx.status("/?key=b"), 429);
    drop(held);
    nginx.wait_for_status("/?key=a&key=b", 200);
}

#[test]
fn a_client_that_leaves_frees_its_own_slot_only() {
    let nginx = Nginx::start(TWO_SLOTS_EACH);
    let (leaving, _staying) = (nginx.begin_held("/hold"), nginx.begin_held("/hold"));
    drop(leaving);
    nginx.wait_for_status("/", 200);
    let _next = nginx.begin_held("/hold");
    assert_eq!(nginx.status("/"), 429);
}

#[test]
fn each_http2_stream_takes_a_slot_and_a_reset_frees_it() {
    let nginx = Nginx::start(TWO_SLOTS_EACH);
    let http2 = nginx.connect_http2();
    let (first, second) = (http2.begin("/hold"), http2.begin("/hold"));
    nginx.upstream().wait_until_holding(2);
    assert_eq!(http2.send("/").status, 429);

    first.reset();
    nginx.wait_for_status("/", 200);
    nginx.upstream().release();
    assert_eq!(second.response().status, 200);
}

#[test]
fn closing_an_http2_connection_frees_the_slots_of_its_streams() {
    let nginx = Nginx::start(TWO_SLOTS_EACH);
    let http2 = nginx.connect_http2();
    let _streams = (http2.begin("/hold"), http2.begin("/hold"));
    nginx.upstream().wait_until_holding(2);
    drop(http2);

    nginx.wait_for_status("/", 200);
    let _held = nginx.begin_held("/hold");
    nginx.wait_for_status("/", 200);
}

#[test]
fn a_websocket_holds_its_slot_until_it_closes() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             location / {
                 limit_id zone=slots;
                 proxy_pass http://%upstream%;
                 proxy_http_version 1.1;
                 proxy_set_header Upgrade $http_upgrade;
                 proxy_set_header Connection upgrade;
             }
         }",
    );
    let mut socket = nginx.connect();
    assert_eq!(socket.send(Request::websocket("/")).status, 101);
    socket.write(b"ping");
    assert_eq!(socket.read(4), b"ping");
    assert_eq!(nginx.status(Request::websocket("/")), 429);

    drop(socket);
    nginx.wait_for_status("/", 200);
}

#[test]
fn slots_come_back_after_upstream_timeouts_that_end_in_an_error_page() {
    let nginx = Nginx::start(
        r#"limit_id_zone all zone=slots:64k concurrent=1;
           server {
               %listen%;
               limit_id zone=slots;
               proxy_read_timeout 50ms;
               location /hold/uri { error_page 504 /sorry; proxy_pass http://%upstream%; }
               location /hold/named { error_page 504 @sorry; proxy_pass http://%upstream%; }
               location /hold/long { proxy_read_timeout 1h; proxy_pass http://%upstream%; }
               location /sorry { empty_gif; }
               location @sorry { empty_gif; }
           }"#,
    );
    assert_eq!(nginx.statuses("/hold/uri", 3), [504; 3]);
    assert_eq!(nginx.statuses("/hold/named", 3), [504; 3]);

    nginx.upstream().wait_until_holding(6);
    let _held = nginx.begin_held("/hold/long");
    assert_eq!(nginx.status("/sorry"), 429, "a slot was freed twice");
}

#[test]
fn slots_come_back_when_the_upstream_hangs_up_or_access_is_denied() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             limit_id zone=slots;
             location /broken { proxy_pass http://%upstream%; }
             location /denied { deny all; }
         }",
    );
    nginx.upstream().reply_with(|_| Reply::raw(""));
    assert_eq!(nginx.statuses("/broken", 3), [502; 3]);
    assert_eq!(nginx.statuses("/denied", 3), [403; 3]);
}

#[test]
fn a_slot_is_held_across_a_redirect_and_a_finished_subrequest() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             location /hold { limit_id zone=slots; auth_request /auth; try_files /none @app; }
             location /auth { return 204; }
             location @app { proxy_pass http://%upstream%; }
             location /probe { limit_id zone=slots; empty_gif; }
         }",
    );
    let mut held = nginx.begin_held("/hold");
    assert_eq!(nginx.status("/probe"), 429);
    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    nginx.wait_for_status("/probe", 200);
}
