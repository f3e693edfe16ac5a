//! However a body arrives, its key is read and the upstream gets the same bytes.

use limit_id_tests::body::{json, json_email, multipart};
use limit_id_tests::{Nginx, Reply, Request};

fn start(directives: &str) -> Nginx {
    Nginx::start(format!(
        "limit_id_key $to json=/email form=email as=email;
         limit_id_zone $to zone=inbox:64k quota=1/1h;
         limit_id_zone $to zone=slots:64k concurrent=1;
         limit_id_zone $to zone=pace:64k rate=5r/s;
         server {{
             %listen%;
             client_body_buffer_size 8k;
             {directives}
             location / {{ limit_id zone=inbox; proxy_pass http://%upstream%; }}
             location /hold {{ limit_id zone=slots; proxy_pass http://%upstream%; }}
             location /paced {{ limit_id zone=pace burst=5; proxy_pass http://%upstream%; }}
             location /files {{ limit_id zone=inbox; try_files /missing @app; }}
             location /fallback {{ try_files /missing @app; }}
             location @app {{ limit_id zone=inbox; proxy_pass http://%upstream%; }}
         }}"
    ))
}

/// The field comes last, so that only a whole body has it.
fn padded(size: usize, to: &str) -> String {
    format!(
        "\u{FEFF}{{ \"pad\": \"{}\",\r\n \"email\": \"{to}\" }}\n",
        "é".repeat(size / 2)
    )
}

/// Small enough to come with the headers, larger than their buffer, and larger than the body's.
const SIZES: [usize; 3] = [0, 3_000, 300_000];

#[track_caller]
fn assert_counted_and_untouched(nginx: &Nginx, send: impl Fn(String) -> u16) {
    for size in SIZES {
        let body = padded(size, &format!("{size}@example.com"));
        assert_eq!(
            [send(body.clone()), send(body.clone())],
            [200, 429],
            "{size} bytes"
        );
        assert!(
            nginx.upstream().requests().pop().unwrap().body == body.as_bytes(),
            "{size} bytes"
        );
    }
    assert_eq!(nginx.upstream().count(), SIZES.len());
}

const BUFFERINGS: [&str; 4] = [
    "",
    "client_body_in_file_only clean;",
    "client_body_in_single_buffer on;",
    "proxy_request_buffering off; proxy_http_version 1.1;",
];

#[test]
fn with_content_length() {
    for nginx in BUFFERINGS.map(start) {
        assert_counted_and_untouched(&nginx, |body| nginx.status(json("/", body)));
    }
}

#[test]
fn in_chunks() {
    for nginx in BUFFERINGS.map(start) {
        assert_counted_and_untouched(&nginx, |body| nginx.status(json("/", body).chunked(7)));
    }
}

#[test]
fn over_http2_with_and_without_a_length() {
    for has_length in [false, true] {
        for nginx in BUFFERINGS.map(start) {
            let client = nginx.connect_http2();
            assert_counted_and_untouched(&nginx, |body| {
                let (length, request) = (body.len().to_string(), json("/", body));
                client
                    .send(if has_length {
                        request.header("Content-Length", &length)
                    } else {
                        request
                    })
                    .status
            });
        }
    }
}

#[test]
fn after_100_continue() {
    let nginx = start("");
    assert_counted_and_untouched(&nginx, |body| {
        let head = Request::new("PUT", "/").header("Expect", "100-continue");
        let mut connection = nginx.begin(head.header("Content-Length", &body.len().to_string()));
        assert_eq!(connection.response().status, 100);
        connection.write(body.as_bytes());
        connection.response().status
    });
}

#[test]
fn before_and_after_an_internal_redirect() {
    for path in ["/files", "/fallback"] {
        let nginx = start("");
        assert_counted_and_untouched(&nginx, |body| nginx.status(json(path, body)));
    }
}

#[test]
fn beside_a_mirror_that_reads_it_too() {
    let nginx = start("mirror /copy; location = /copy { return 204; }");
    assert_counted_and_untouched(&nginx, |body| nginx.status(json("/", body)));
}

#[test]
fn behind_a_large_upload() {
    let (nginx, file) = (start(""), "-\r\n".repeat(200_000));
    assert_eq!(
        nginx.statuses(multipart("/", &[("file", &file), ("email", "a@x")]), 2),
        [200, 429]
    );
}

#[test]
fn a_delayed_request_keeps_its_body() {
    let (nginx, body) = (start(""), padded(30_000, "a@x"));
    assert!(
        nginx
            .send_at_once(json("/paced", body.clone()), 3)
            .iter()
            .all(|response| response.status == 200)
    );
    assert!(
        nginx
            .upstream()
            .requests()
            .iter()
            .all(|request| request.body == body.as_bytes())
    );
}

#[test]
fn pipelined_requests_outlast_a_refusal() {
    let nginx = start("");
    let requests = [
        json_email("/", "a@x"),
        json_email("/", "a@x"),
        json_email("/", "b@x"),
        json("/", "{"),
    ];
    let mut connection = nginx.connect();
    connection.write(&requests.each_ref().map(Request::to_bytes).concat());
    assert_eq!(
        requests.map(|_| connection.response().status),
        [200, 429, 200, 400]
    );
}

#[test]
fn a_client_that_leaves_halfway_is_not_charged() {
    let nginx = start("");
    let mut connection = nginx.begin(Request::new("POST", "/").header("Content-Length", "100"));
    connection.write(br#"{"email":"a@x"}"#);
    drop(connection);
    nginx.wait_for_lines("access.log", 1);
    assert_eq!(nginx.status(json_email("/", "a@x")), 200);
}

#[test]
fn a_destination_holds_a_slot_until_its_request_ends() {
    let nginx = start("");
    let mut first = nginx.begin_held(json_email("/hold", "a@x"));
    assert_eq!(nginx.status(json_email("/hold", "b@x, a@x")), 429);
    let _second = nginx.begin_held(json_email("/hold", "b@x"));
    nginx.upstream().release();
    assert_eq!(first.response().status, 200);
    nginx.begin_held(json_email("/hold", "a@x"));
}

#[test]
fn in_a_location_that_answers_with_return() {
    let nginx = start("location /echo { limit_id zone=inbox; return 200 ok; }");
    for size in SIZES {
        assert_eq!(
            nginx.statuses(
                json("/echo", padded(size, &format!("{size}@x"))).chunked(999),
                2
            ),
            [200, 429]
        );
    }
}

#[test]
fn the_next_upstream_gets_the_body_again() {
    let nginx = start(
        "location /first { limit_id zone=inbox; proxy_intercept_errors on; error_page 503 = @app; proxy_pass http://%upstream%; }",
    );
    nginx.upstream().reply_with(|_| Reply::status(503));
    let body = padded(300_000, "a@x");
    assert_eq!(nginx.status(json("/first", body.clone())), 503);
    let received = nginx.upstream().requests();
    assert!(
        received.len() == 2
            && received
                .iter()
                .all(|request| request.body == body.as_bytes())
    );
}

#[test]
fn a_body_that_stalls_times_out_and_one_that_nginx_refuses_is_not_charged() {
    let nginx = start("client_body_timeout 100ms; client_max_body_size 1k;");
    let mut stalled = nginx.begin(Request::new("POST", "/").header("Content-Length", "100"));
    stalled.write(br#"{"email":"a@x"}"#);
    assert!(nginx.wait_for_lines("access.log", 1)[0].contains(" 408 "));
    assert_eq!(
        nginx.status(json("/", padded(2_000, "a@x")).chunked(100)),
        413
    );
    assert_eq!(nginx.status(json_email("/", "a@x")), 200);
}

#[test]
fn a_key_that_is_first_read_after_the_proxy_closed_the_bodys_file_is_empty() {
    let nginx = Nginx::start(
        "limit_id_key $to json=/email as=email;
         log_format to [$to];
         server { %listen%; access_log to.log to; location / { proxy_pass http://%upstream%; } }",
    );
    assert_eq!(
        nginx.status(json("/", padded(300_000, "a@example.com"))),
        200
    );
    assert_eq!(nginx.wait_for_lines("to.log", 1), ["[-]"]);
    nginx.wait_for_log("needs the body, which has been passed on");
}
