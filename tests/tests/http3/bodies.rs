//! Keys from the body.

use limit_id_tests::body::{JSON, form, json, json_email, multipart};
use limit_id_tests::{Config, Nginx, Request};

fn start(directives: &str) -> Nginx {
    Config::new(format!(
        "limit_id_key $to json=/email form=email as=email required;
         limit_id_zone $to zone=inbox:64k quota=1/1h;
         server {{
             %listen%;
             client_body_buffer_size 8k;
             {directives}
             location / {{ limit_id zone=inbox; proxy_pass http://%upstream%; }}
         }}"
    ))
    .http3()
    .start()
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_body_is_counted_and_passed_on_whole_with_and_without_a_length() {
    for buffering in [
        "",
        "client_body_in_file_only clean;",
        "proxy_request_buffering off; proxy_http_version 1.1;",
    ] {
        let nginx = start(buffering);
        let client = nginx.connect_http3();
        // In one packet, in several, and larger than the body's buffer.
        for size in [0, 3_000, 100_000] {
            for has_length in [true, false] {
                let body = format!(
                    r#"{{"pad": "{}", "email": "{size}-{has_length}@example.com"}}"#,
                    "x".repeat(size)
                );
                let request = if has_length {
                    json("/", body.clone())
                } else {
                    json("/", body.clone()).chunked(999)
                };
                assert_eq!(
                    client.statuses(request, 2),
                    [200, 429],
                    "{size} bytes, {has_length}, {buffering}"
                );
                assert!(
                    nginx.upstream().requests().pop().unwrap().body == body.as_bytes(),
                    "{size} bytes"
                );
            }
        }
        assert_eq!(nginx.upstream().count(), 6);
    }
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn every_format_names_the_same_mailbox_and_an_unreadable_body_is_refused() {
    let nginx = start("");
    let client = nginx.connect_http3();
    let requests = [
        json_email("/", "sam@example.com"),
        form("/", "email=Sam%40example.com"),
        multipart("/", &[("email", "sam@EXAMPLE.com")]),
        json("/", "{"),
        form("/", "name=Sam"),
    ];
    assert_eq!(
        requests.map(|request| client.send(request).status),
        [200, 429, 429, 400, 400]
    );
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn a_body_is_charged_when_it_ends_and_never_if_the_client_gives_up() {
    let nginx = start("");
    let client = nginx.connect_http3();
    let [slow, abandoned] = [r#"{"email":"slow@x"#, r#"{"email":"gone@x"}"#].map(|beginning| {
        let stream = client.begin_upload(Request::new("POST", "/").header("Content-Type", JSON));
        stream.upload(beginning.as_bytes());
        stream
    });
    // Its answer shows that both beginnings have arrived.
    assert_eq!(client.send(json_email("/", "other@x")).status, 200);
    abandoned.cancel();
    slow.finish_upload(br#""}"#);
    assert_eq!(slow.response().status, 200);
    nginx.wait_for_lines("access.log", 3);
    assert_eq!(
        ["slow@x", "gone@x"].map(|to| client.send(json_email("/", to)).status),
        [429, 200]
    );
}
