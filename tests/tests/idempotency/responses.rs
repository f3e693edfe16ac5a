//! What is recorded of a response, in every shape that it can have.

use std::io::Write;

use limit_id_tests::{Nginx, Port, Reply};

use super::by_hand::ByHand;
use super::*;

pub const PROXY_MODES: [&str; 3] = [
    "proxy_http_version 1.1;",
    "proxy_http_version 1.1; proxy_buffering off;",
    // Sends most of a large body through a temporary file.
    "proxy_buffer_size 1k; proxy_buffers 4 1k; proxy_busy_buffers_size 2k; sendfile on; limit_rate 4m;",
];

pub fn shapes() -> Vec<Reply> {
    vec![
        Reply::status(201).body(pattern(500)),
        Reply::status(200).body(pattern(200_000)),
        Reply::status(200).body(pattern(200_000)).chunked(999),
        Reply::status(200).chunked(1),
        Reply::status(202),
        Reply::raw("HTTP/1.1 204 No Content\r\n\r\n"),
        Reply::raw("HTTP/1.0 200 OK\r\n\r\nup to the end of the connection"),
        Reply::status(303).header("Location", "https://example.com/next"),
    ]
}

/// Sends each shape first over one protocol, and retries over both.
pub fn assert_every_shape_replays(nginx: &Nginx, owner: &str) {
    let (mut http1, http2) = (nginx.connect(), nginx.connect_http2());
    for (index, reply) in shapes().into_iter().enumerate() {
        nginx.upstream().reply_with(move |_| reply.clone());
        let requests =
            ["1", "2"].map(|protocol| order_by(&format!("{owner}{index}-{protocol}"), "/", "k"));
        let firsts = [http1.send(&requests[0]), http2.send(&requests[1])];
        assert!(
            firsts[0].body == firsts[1].body
                && (!matches!(index, 1 | 2) || firsts[0].body == pattern(200_000))
        );
        for (request, first) in requests.iter().zip(&firsts) {
            assert_replays(&http1.send(request), first);
            assert_replays(&http2.send(request), first);
        }
    }
}

#[test]
fn every_shape_of_response_is_replayed_buffered_or_not() {
    for mode in PROXY_MODES {
        let nginx = Nginx::start(gateway("max_response=200000", mode).replace(":1m", ":4m"));
        assert_every_shape_replays(&nginx, "alice");
        assert_eq!(nginx.upstream().count(), 2 * shapes().len());
    }
}

#[test]
fn headers_are_replayed_once_each_but_cookies_never() {
    let nginx = Nginx::start(gateway(
        "",
        "add_header X-Id $request_id; expires 1h; proxy_pass_header Server; charset utf-8;",
    ));
    let upstream = nginx.upstream().address();
    nginx.upstream().reply_with(move |_| {
        Reply::status(201)
            .header("Content-Type", "text/html; charset=utf-8")
            .header("Location", &format!("http://{upstream}/orders/1"))
            .header("Set-Cookie", "session=secret")
            .header("Cache-Control", "private")
            .header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
            .header("ETag", "\"v1\"")
            .header("Server", "shop")
            .header("Link", "<a>")
            .header("Link", "<b>")
            .body("made")
    });
    let [first, replay] = [(); 2].map(|()| nginx.send(order("k")));
    assert_replays(&replay, &first);
    assert!(
        replay
            .header("Location")
            .unwrap()
            .starts_with("http://localhost")
    );
    for name in [
        "Cache-Control",
        "Last-Modified",
        "ETag",
        "Server",
        "Link",
        "Content-Length",
    ] {
        assert_eq!(replay.headers.all(name), first.headers.all(name), "{name}");
    }
    assert_eq!(
        (first.header("Set-Cookie"), replay.header("Set-Cookie")),
        (Some("session=secret"), None)
    );
    assert!(replay.header("Date").is_some() && replay.header("X-Id").is_some());
    assert_ne!(replay.header("X-Id"), first.header("X-Id"));
}

#[test]
fn a_precondition_is_not_tested_again_on_a_replay() {
    let nginx = Nginx::start(gateway("", ""));
    nginx
        .upstream()
        .reply_with(|_| Reply::ok().header("ETag", "\"v2\""));
    let request = order("k").header("If-Match", "\"v1\"");
    let first = nginx.send(&request);
    assert_replays(&nginx.send(&request), &first);
}

#[test]
fn each_client_gets_an_encoding_that_it_accepts() {
    let nginx = Nginx::start(gateway("", "gzip on; gzip_types *;"));
    nginx
        .upstream()
        .reply_with(|request| match request.headers.get("Accept-Encoding") {
            Some(accepted) if accepted.contains("br") => Reply::ok()
                .header("Content-Encoding", "br")
                .body("compressed"),
            _ => Reply::ok()
                .header("Content-Type", "text/plain")
                .body(pattern(2000)),
        });
    let compressing = |key| order(key).header("Accept-Encoding", "gzip, br");
    let first = nginx.send(compressing("a"));
    assert_eq!(first.header("Content-Encoding"), Some("gzip"));
    let plain = nginx.send(order("a"));
    assert!(
        is_replay(&plain)
            && plain.header("Content-Encoding").is_none()
            && plain.body == pattern(2000)
    );

    nginx.send(order("b"));
    assert_replays(&nginx.send(compressing("b")), &first);
    let without_key = nginx.send(Request::post("/", "").header("Accept-Encoding", "br"));
    assert_eq!(without_key.header("Content-Encoding"), Some("br"));
}

#[test]
fn an_encoding_that_the_upstream_insists_on_is_kept_and_not_applied_twice() {
    let nginx = Nginx::start(gateway("", "gzip on; gzip_types *;"));
    nginx.upstream().reply_with(|_| {
        Reply::ok()
            .header("Content-Encoding", "gzip")
            .body(pattern(2000))
    });
    let [first, replay] =
        [(); 2].map(|()| nginx.send(order("k").header("Accept-Encoding", "gzip")));
    assert_replays(&replay, &first);
    assert_eq!(replay.header("Content-Encoding"), Some("gzip"));
}

#[test]
fn a_response_over_max_response_is_replayed_without_its_body() {
    for mode in PROXY_MODES {
        let nginx = Nginx::start(gateway("max_response=1k", mode));
        for (length, chunk) in [
            (1024, None),
            (1025, None),
            (1024, Some(100)),
            (1025, Some(100)),
            (3 << 20, Some(50_000)),
        ] {
            let reply = Reply::status(201)
                .header("Location", "/1")
                .header("Content-Type", "text/plain")
                .body(pattern(length));
            let reply = chunk.map_or(reply.clone(), |size| reply.chunked(size));
            nginx.upstream().reply_with(move |_| reply.clone());
            let [first, replay] =
                [(); 2].map(|()| nginx.send(order(&format!("{length} {chunk:?}"))));
            assert!(first.body == pattern(length) && is_replay(&replay));
            assert_eq!(
                (replay.status, replay.header("Location")),
                (201, Some("/1"))
            );
            let expected = if length > 1024 {
                (0, Some("true"), None)
            } else {
                (length, None, Some("text/plain"))
            };
            assert_eq!(
                (
                    replay.body.len(),
                    replay.header("Idempotent-Body-Omitted"),
                    replay.header("Content-Type")
                ),
                expected
            );
        }
    }
}

#[test]
fn an_unbuffered_response_still_streams() {
    let upstream = ByHand::new();
    let nginx = Nginx::start(upstream.behind(&gateway("", "proxy_buffering off;")));
    let mut client = nginx.begin(order("k"));
    let mut call = upstream.accept();
    call.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n<")
        .unwrap();
    while client.read(1) != b"<" {}
    assert_eq!(nginx.status(order("k")), 409);
    call.write_all(b">").unwrap();
    assert_eq!(client.read(1), b">");
    assert_eq!(nginx.send(order("k")).text(), "<>");
}

#[test]
fn the_file_behind_x_accel_redirect_is_recorded() {
    let config = gateway(
        "",
        "location /files/ { internal; root %dir%; sendfile on; }",
    );
    let nginx = Config::new(config).file("files/receipt", "paid").start();
    nginx
        .upstream()
        .reply_with(|_| Reply::ok().header("X-Accel-Redirect", "/files/receipt"));
    let [first, replay] = [(); 2].map(|()| nginx.send(order("k")));
    assert_eq!(first.text(), "paid");
    assert_replays(&replay, &first);
}

#[test]
fn a_grpc_status_in_the_trailers_is_replayed() {
    assert_replays_trailer("grpc_pass ");
}

#[test]
fn from_1_30_a_trailer_of_an_http2_upstream_is_replayed() {
    assert_replays_trailer("proxy_http_version 2; proxy_pass_trailers on; proxy_pass http://");
}

fn assert_replays_trailer(pass: &str) {
    let port = Port::reserve();
    let address = port.address();
    let gateway = gateway("", "access_log trailers.log trailers;");
    let nginx = Nginx::start(format!(
        "log_format trailers '$limit_id_idempotency $sent_trailer_grpc_status';
         {}
         server {{ listen {address} http2; location / {{ add_trailer grpc-status 5; proxy_pass http://%upstream%; }} }}",
        gateway.replace("proxy_pass http://%upstream%", &format!("{pass}{address}"))
    ));
    let client = nginx.connect_http2();
    let [first, replay] = [(); 2].map(|()| client.send(order("k")));
    assert_replays(&replay, &first);
    assert_eq!(
        nginx.wait_for_lines("trailers.log", 2),
        ["NEW 5", "REPLAYED 5"]
    );
}

#[test]
fn an_offer_to_upgrade_is_not_replayed() {
    let nginx = Nginx::start(gateway("", ""));
    nginx
        .upstream()
        .reply_with(|_| Reply::ok().header("Upgrade", "h2"));
    let first = nginx.send(order("k"));
    let replay = nginx.connect_http2().send(order("k"));
    assert_replays(&replay, &first);
    assert_eq!(replay.header("Upgrade"), None);
}

#[test]
fn a_response_over_max_response_is_compressed_as_it_would_be_without_a_key() {
    for mode in PROXY_MODES {
        let nginx = Nginx::start(gateway("", &format!("gzip on; gzip_types *; {mode}")));
        nginx.upstream().reply_with(|_| {
            Reply::ok()
                .header("Content-Type", "text/plain")
                .body(pattern(400_000))
                .chunked(7_000)
        });
        let compressed = nginx.send(order("k").header("Accept-Encoding", "gzip"));
        assert_eq!(compressed.header("Content-Encoding"), Some("gzip"));
        std::fs::write(nginx.dir().join("body.gz"), &compressed.body).unwrap();
        let unpacked = std::process::Command::new("gzip")
            .arg("-dc")
            .arg(nginx.dir().join("body.gz"))
            .output()
            .unwrap();
        assert!(
            unpacked.status.success() && unpacked.stdout == pattern(400_000),
            "{mode}"
        );
    }
}

#[test]
fn includes_are_filled_in_afresh_for_a_replay() {
    let nginx = Nginx::start(gateway(
        "",
        "ssi on; location /id { return 200 $request_id; }",
    ));
    let page = r#"<p><!--# include virtual="/id" --></p>"#;
    nginx.upstream().reply_with(move |_| {
        Reply::ok()
            .header("Content-Type", "text/html")
            .body(page)
            .chunked(10)
    });
    let [first, replay] = [(); 2].map(|()| nginx.send(order("k")));
    assert!(is_replay(&replay) && replay.body != first.body);
    assert!(
        [first, replay]
            .iter()
            .all(|response| response.text().ends_with("</p>") && response.body.len() == 39)
    );
}

#[test]
fn a_file_over_max_response_is_recorded_before_its_download() {
    let config = gateway(
        "",
        "location /files/ { internal; root %dir%; sendfile on; }",
    );
    let nginx = Config::new(config)
        .file("files/export", "x".repeat(1 << 20))
        .start();
    nginx
        .upstream()
        .reply_with(|_| Reply::ok().header("X-Accel-Redirect", "/files/export"));
    let connection = nginx.connect_http2();
    let unread = connection.begin(order("k").header("Range", "bytes=0-9"));
    limit_id_tests::wait_until("the call", || nginx.upstream().count() == 1);
    assert_eq!(
        retry(&nginx, &order("k")).header("Idempotent-Body-Omitted"),
        Some("true")
    );
    assert_eq!(unread.response().body.len(), 1 << 20);
}

#[test]
fn kept_upstream_connections_serve_one_record_after_another() {
    let upstream = "upstream shop { server %upstream%; keepalive 1; }";
    let location = "proxy_http_version 1.1; proxy_set_header Connection '';";
    let nginx = shop(upstream.to_owned() + &gateway("", location).replace("%upstream%", "shop"));
    let mut connection = nginx.connect();
    let firsts = ["a", "b", "c"].map(|key| (key, connection.send(order(key))));
    firsts
        .iter()
        .for_each(|(key, first)| assert_replays(&connection.send(order(key)), first));
}
