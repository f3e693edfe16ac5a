//! A body that cannot be read does not slip past, and its refusal says why.

use limit_id_tests::body::{FORM, JSON, MULTIPART, form, json, json_email};
use limit_id_tests::{Nginx, Request, Response};

fn start(key: &str, limit: &str) -> Nginx {
    Nginx::start(format!(
        "limit_id_key $to {key};
         limit_id_zone $to zone=inbox:64k quota=1/1h;
         server {{ %listen%; location / {{ {limit}; proxy_pass http://%upstream%; }} }}"
    ))
}

const KEY: &str = "json=/email form=email as=email max_body=256k";
const MAX_BODY: usize = 256 * 1024;

fn recipients(count: usize) -> Request {
    json_email(
        "/",
        &(0..count)
            .map(|n| format!("s3cret{n}@x,"))
            .collect::<String>(),
    )
}

fn of_size(size: usize) -> Request {
    let field = format!("{{\"email\":\"{size}@x\"}}");
    json("/", " ".repeat(size - field.len()) + &field)
}

fn typed(content_type: &str, body: impl Into<Vec<u8>>) -> Request {
    Request::post("/", body).header("Content-Type", content_type)
}

/// Each with its status, and a word of its reason.
fn unreadable() -> Vec<(Request, u16, &'static str)> {
    let utf_16: Vec<u8> =
        r#"{"email":"s3cret@x"}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    vec![
        (
            json("/", "[".repeat(100_000) + &"]".repeat(100_000)),
            400,
            "nested",
        ),
        (recipients(65), 400, "64"),
        (of_size(MAX_BODY + 1), 413, "262144"),
        (of_size(MAX_BODY + 1).chunked(4096), 413, "262144"),
        (json("/", r#"{"email":"s3cret@x""#), 400, "malformed JSON"),
        (json("/", r#"{"email":"s3cret@x"} junk"#), 400, "column 22"),
        (json("/", utf_16), 400, "UTF-16"),
        (
            typed("application/json; charset=utf-7", "{}"),
            400,
            "charset",
        ),
        (
            json_email("/", "s3cret@x").header("Content-Encoding", "gzip"),
            415,
            "compressed",
        ),
        (
            typed(JSON, "{}").header("Content-Type", FORM),
            400,
            "Content-Type",
        ),
        (
            typed("text/xml", "<email>s3cret@x</email>"),
            400,
            "not JSON",
        ),
        (Request::post("/", "email=s3cret@x"), 400, "Content-Type"),
        (typed(MULTIPART, "--B0\r\ns3cret"), 400, "multipart"),
        (form("/", "email=s3cret%E9@x"), 400, "UTF-8"),
        (
            typed(
                &format!("{FORM}; charset=iso-8859-1"),
                "email=s3cret%C3%A9@x",
            ),
            400,
            "charset",
        ),
        (
            json_email("/", "s. 3. c. r. e. t. 1. 2@x"),
            400,
            "broken up",
        ),
        (json_email("/", &"s3cret@x,".repeat(2000)), 400, "16384"),
        (
            json_email("/", &format!("s3cret@{}", "\u{FDFA}".repeat(5000))),
            400,
            "16384",
        ),
    ]
}

#[track_caller]
fn assert_says(response: &Response, status: u16, reason: &str) {
    assert_eq!(
        (response.status, response.header("Content-Type")),
        (status, Some("application/problem+json")),
        "{reason}"
    );
    let problem = response.json();
    assert!(
        problem["status"] == status && problem["detail"].as_str().unwrap().contains(reason),
        "{reason}: {problem}"
    );
    assert_eq!(response.header("Retry-After"), None);
}

#[test]
fn each_is_refused_with_its_reason_and_without_its_text() {
    let nginx = start(KEY, "limit_id zone=inbox");
    for (request, status, reason) in unreadable() {
        let response = nginx.send(request);
        assert_says(&response, status, reason);
        assert!(!response.text().contains("s3cret"));
    }
    assert_eq!(nginx.upstream().count(), 0);
    assert!(!nginx.error_log().contains("s3cret"));
    assert_eq!(
        nginx.status(recipients(64)),
        200,
        "a refusal charged something"
    );
}

#[test]
fn each_is_refused_over_http2_too() {
    let nginx = start(KEY, "limit_id zone=inbox");
    let client = nginx.connect_http2();
    for (request, status, reason) in unreadable() {
        assert_says(&client.send(request), status, reason);
    }
}

#[test]
fn a_body_of_exactly_max_body_is_read_and_the_default_is_one_mebibyte() {
    for (key, size) in [(KEY, MAX_BODY), ("json=/email", 1 << 20)] {
        let nginx = start(key, "limit_id zone=inbox; client_max_body_size 2m");
        let statuses = [
            of_size(size),
            of_size(size).chunked(4096),
            of_size(size + 1),
        ]
        .map(|request| nginx.status(request));
        assert_eq!(statuses, [200, 429, 413]);
    }
}

#[test]
fn a_body_announced_as_too_large_or_compressed_is_never_asked_for() {
    let nginx = start(KEY, "limit_id zone=inbox");
    let announced = |length| {
        Request::new("POST", "/")
            .header("Expect", "100-continue")
            .header("Content-Length", length)
    };
    assert_eq!(nginx.status(announced("262145")), 413);
    assert_eq!(
        nginx.status(announced("10").header("Content-Encoding", "br")),
        415
    );
}

#[test]
fn a_key_reads_only_the_formats_that_it_names() {
    assert_says(
        &start("json=/email", "limit_id zone=inbox").send(form("/", "email=a@x")),
        400,
        "not JSON",
    );
    assert_says(
        &start("form=email", "limit_id zone=inbox").send(json_email("/", "a@x")),
        400,
        "not a form",
    );
}

#[test]
fn an_empty_body_is_no_error_unless_the_field_is_required() {
    let empties = [
        json("/", ""),
        json("/", "").chunked(1),
        typed(MULTIPART, ""),
        json("/", "").header("Content-Encoding", "gzip"),
    ];
    let (optional, required) = (
        start(KEY, "limit_id zone=inbox"),
        start("json=/email required", "limit_id zone=inbox"),
    );
    for request in empties {
        assert_eq!(optional.status(&request), 200);
        assert_says(&required.send(request), 400, "/email");
    }
}

#[test]
fn a_dry_run_refuses_none_and_passes_each_body_on() {
    for limit in [
        "limit_id zone=inbox dry_run",
        "limit_id zone=inbox; limit_id_dry_run on",
    ] {
        let nginx = start(&format!("{KEY} required"), limit);
        for (request, _, reason) in unreadable() {
            assert_eq!(nginx.status(request), 200, "{reason}");
        }
        assert_eq!(nginx.status(json("/", "{}")), 200);
        assert_eq!(nginx.upstream().requests()[2].body.len(), MAX_BODY + 1);
        assert_eq!(nginx.statuses(json_email("/", "a@x"), 2), [200, 200]);
        nginx.wait_for_log("limiting requests, dry run, excess");
    }
}

#[test]
fn a_location_without_the_limit_takes_any_body() {
    let nginx = start(KEY, "limit_id off");
    for (request, _, reason) in unreadable() {
        assert_eq!(nginx.status(request), 200, "{reason}");
    }
}

#[test]
fn each_key_keeps_its_own_max_body() {
    let nginx = Nginx::start(
        "limit_id_key $small json=/email max_body=1k;
         limit_id_key $large json=/email max_body=100k;
         limit_id_zone $small zone=small:64k quota=9/1h;
         limit_id_zone $large zone=large:64k quota=9/1h;
         server {
             %listen%;
             limit_id zone=large;
             location /both { limit_id zone=small; proxy_pass http://%upstream%; }
             location /trial { limit_id zone=small dry_run; proxy_pass http://%upstream%; }
         }",
    );
    let send = |(path, size)| nginx.status(json(path, " ".repeat(size) + "{}").chunked(512));
    assert_eq!(
        [
            ("/both", 500),
            ("/both", 2_000),
            ("/trial", 2_000),
            ("/trial", 200_000)
        ]
        .map(send),
        [200, 413, 200, 413]
    );
}
