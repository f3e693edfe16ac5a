//! What a refused client gets: status, body, error pages and the gRPC form.

use jiff::Timestamp;
use limit_id_tests::{Config, Nginx, Request, assert_counts_down_from};
use serde_json::json;

const ONE_AN_HOUR: &str = "
    limit_id_zone $remote_addr zone=hourly:64k quota=1/1h;
    server { %listen%; location / { limit_id zone=hourly; proxy_pass http://%upstream%; } }";

fn grpc_call(content_type: &str) -> Request {
    Request::post("/shop.Orders/Create", [0; 5])
        .header("Content-Type", content_type)
        .header("TE", "trailers")
}

#[test]
fn the_refusal_says_which_limit_refused_and_when_to_come_back() {
    let nginx = Nginx::start(ONE_AN_HOUR);
    let refusal = nginx.exhaust("/");
    for (name, value) in [
        ("X-RateLimit-Name", "hourly"),
        ("X-RateLimit-Type", "quota"),
        ("X-RateLimit-Scope", "source"),
        ("X-Should-Retry", "false"),
        ("Cache-Control", "no-store"),
        ("Content-Type", "application/problem+json"),
    ] {
        assert_eq!(refusal.header(name), Some(value), "{name}");
    }
    let wait = refusal.number("Retry-After");
    assert_counts_down_from(3600, wait);

    let problem = refusal.json();
    let mut expected = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": problem["detail"],
        "violated-policies": ["hourly"],
        "limit_type": "quota",
        "scope": "source",
        "retry_after": wait,
        "reset_at": problem["reset_at"],
    });
    expected["error"] = expected.clone();
    expected["error"]["message"] = problem["detail"].clone();
    assert_eq!(problem, expected);
    let reset_at: Timestamp = problem["reset_at"].as_str().unwrap().parse().unwrap();
    assert_counts_down_from(3601, reset_at.as_second() - Timestamp::now().as_second());
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
fn the_detail_is_a_sentence_for_people() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=daily:64k quota=2/day;
         server { %listen%; location / { limit_id zone=daily; empty_gif; } }",
    );
    let problem = nginx.exhaust("/").json();
    let detail = problem["detail"].as_str().unwrap();
    let opening = r#"The quota "daily" (2 a day) is spent. It resets in "#;
    assert!(detail.starts_with(opening), "{detail}");
}

#[test]
fn scope_follows_the_key_unless_it_is_set() {
    for (zone, scope) in [
        ("all", "global"),
        ("$remote_addr", "source"),
        ("site-$host", "source"),
        ("$caller", "source"),
        ("$caller scope=destination", "destination"),
        ("$host scope=global", "global"),
        ("all scope=source", "source"),
    ] {
        let nginx = Nginx::start(format!(
            "limit_id_key $caller ip;
             limit_id_zone {zone} zone=z:64k rate=1r/h;
             server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} }}"
        ));
        let refusal = nginx.exhaust("/");
        assert_eq!(refusal.header("X-RateLimit-Scope"), Some(scope), "{zone}");
        assert_eq!(refusal.json()["scope"], scope);
        assert_eq!(refusal.header("X-RateLimit-Type"), Some("rate"));
        assert_eq!(refusal.json()["limit_type"], "rate");
    }
}

#[test]
fn the_connection_stays_open_and_in_step_after_refusals() {
    let nginx = Nginx::start(ONE_AN_HOUR);
    let mut connection = nginx.connect();
    assert_eq!(connection.send("/").status, 200);
    let refused = [
        Request::get("/"),
        Request::new("HEAD", "/"),
        Request::post("/", vec![b'x'; 50_000]),
        Request::post("/", "chunks").chunked(2),
        Request::get("/"),
    ];
    assert_eq!(connection.count_status(429, &refused), refused.len());
}

#[test]
fn http2_gets_the_same_refusal_and_keeps_its_connection() {
    let nginx = Nginx::start(ONE_AN_HOUR);
    let http2 = nginx.connect_http2();
    assert_eq!(http2.send("/").status, 200);
    for request in [Request::post("/", "body"), Request::get("/")] {
        let refusal = http2.send(request);
        assert_eq!(refusal.status, 429);
        assert_eq!(refusal.refused_by(), Some("hourly"));
        assert_eq!(refusal.json()["retry_after"], refusal.number("Retry-After"));
    }
}

#[test]
fn conditional_and_range_headers_do_not_change_a_refusal() {
    let nginx = Nginx::start(ONE_AN_HOUR);
    assert_eq!(nginx.status("/"), 200);
    for (name, value) in [
        ("If-None-Match", "*"),
        ("If-Match", r#""x""#),
        ("Range", "bytes=0-1"),
    ] {
        let refusal = nginx.send(Request::get("/").header(name, value));
        assert_eq!(refusal.json()["status"], refusal.status, "{name}");
    }
}

#[test]
fn an_error_page_replaces_the_body_and_keeps_the_headers() {
    let nginx = Config::new(
        r#"limit_id_zone $remote_addr zone=z:64k quota=1/1h;
           server {
               %listen%;
               root %dir%/site;
               limit_id zone=z;
               location /file { error_page 429 /slow.html; empty_gif; }
               location /named { error_page 429 @slow; empty_gif; }
               location /proxied { error_page 429 /app; empty_gif; }
               location /other { error_page 404 /slow.html; empty_gif; }
               location /slow.html { }
               location /app { proxy_pass http://%upstream%; }
               location @slow { return 429 "wait for $limit_id_name"; }
           }"#,
    )
    .file("site/slow.html", "slow down")
    .start();
    for (path, body) in [
        ("/file", "slow down"),
        ("/named", "wait for z"),
        ("/proxied", "ok"),
    ] {
        let refusal = nginx.exhaust(path);
        assert_eq!(refusal.text(), body);
        assert_counts_down_from(3600, refusal.number("Retry-After"));
        assert_eq!(refusal.refused_by(), Some("z"));
        assert_eq!(refusal.remaining("z"), 0);
        assert_eq!(refusal.header("Cache-Control"), Some("no-store"));
    }
    let page = nginx.send("/file");
    assert_eq!(page.header("Content-Type"), Some("text/html"));
    assert_eq!(nginx.send("/other").json()["status"], 429);
}

#[test]
fn add_header_always_applies_to_a_refusal() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {
             %listen%;
             add_header Access-Control-Allow-Origin * always;
             add_header X-Only-On-Success yes;
             location / { limit_id zone=z; empty_gif; }
         }",
    );
    let refusal = nginx.exhaust("/");
    assert_eq!(refusal.header("Access-Control-Allow-Origin"), Some("*"));
    assert_eq!(refusal.header("X-Only-On-Success"), None);
}

#[test]
fn status_444_closes_the_connection_as_it_does_for_stock() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; limit_id_status 444; empty_gif; } }",
    );
    assert_eq!(nginx.status("/"), 200);
    assert!(nginx.connect().try_send("/").is_err());
}

#[test]
fn a_grpc_call_is_refused_with_resource_exhausted_and_a_pushback() {
    let nginx = Nginx::start(ONE_AN_HOUR);
    assert_eq!(nginx.status("/"), 200);
    let http2 = nginx.connect_http2();
    for content_type in ["application/grpc", "application/grpc+proto"] {
        let refusal = http2.begin(grpc_call(content_type)).headers_only_response();
        assert_eq!(refusal.status, 200);
        let answered_type = refusal.header("Content-Type").unwrap();
        assert!(answered_type.starts_with("application/grpc"));
        assert_eq!(refusal.number("grpc-status"), 8);
        assert_eq!(
            (
                refusal.number("grpc-retry-pushback-ms"),
                refusal.header("X-Should-Retry")
            ),
            (-1, Some("false"))
        );
        assert_eq!(refusal.refused_by(), Some("hourly"));
    }
    assert_eq!(nginx.upstream().count(), 1);

    let nginx = Nginx::start(ONE_AN_HOUR.replace("1/1h", "1/1m"));
    assert_eq!(nginx.status("/"), 200);
    let refusal = nginx.connect_http2().send(grpc_call("application/grpc"));
    assert_counts_down_from(60, refusal.number("grpc-retry-pushback-ms") / 1000);
}

#[test]
fn only_a_post_is_a_grpc_call() {
    let nginx = Nginx::start(ONE_AN_HOUR);
    let refusal = nginx.exhaust(Request::get("/").header("Content-Type", "application/grpc"));
    assert_eq!(refusal.header("grpc-status"), None);
}

#[test]
fn variables_describe_the_outcome() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=hourly:64k quota=1/1h;
         limit_id_zone all zone=pace:64k rate=1r/s;
         log_format outcome
             '$limit_id_status $limit_id_name $limit_id_type $limit_id_scope $limit_id_retry_after';
         server {
             %listen%;
             access_log outcome.log outcome;
             location /free { empty_gif; }
             location /hourly { limit_id zone=hourly; error_page 429 /free; empty_gif; }
             location /paced { limit_id zone=pace burst=5; empty_gif; }
         }",
    );
    assert_eq!((nginx.status("/free"), nginx.status("/hourly")), (200, 200));
    let wait = nginx.send("/hourly").number("Retry-After");
    nginx.send_at_once("/paced", 3);

    let lines = nginx.wait_for_lines("outcome.log", 6);
    assert_eq!(lines[0], "- - - - -");
    assert_eq!(lines[1], "PASSED - - - -");
    assert_eq!(lines[2], format!("REJECTED hourly quota global {wait}"));
    assert!(lines[5].starts_with("DELAYED "), "{lines:?}");
}
