//! A call's body is changed where it lies, in memory or in nginx's file.

use super::{http, start_with};
use limit_id_tests::body::json;
use limit_id_tests::model::{self, CHAT};
use limit_id_tests::{Config, Received, Reply};
use serde_json::{Value, json};

const PLACES: [&str; 3] = ["client_body_buffer_size 8m;", "", "sendfile on;"];

/// With a file of this size on each side of the members.
fn body(members: &str, size: usize) -> String {
    let file = "A".repeat(size);
    format!(r#"{{"a":{{"data":"{file}"}},{members},"b":{{"data":"{file}"}}}}"#)
}

fn parsed(request: &Received) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

#[test]
fn a_second_location_lowers_the_cap_again_and_each_try_and_a_mirror_get_json() {
    for place in PLACES {
        let lines = format!(
            "{place}
             limit_id_llm max_output=64000;
             location /v1/ {{
                 limit_id zone=z;
                 mirror /mirror;
                 proxy_next_upstream http_503 non_idempotent;
                 proxy_intercept_errors on;
                 error_page 503 = @second;
                 proxy_pass http://twice;
             }}
             location = /mirror {{ internal; proxy_pass http://%upstream%; }}
             location @second {{ limit_id zone=tight; proxy_set_header Second yes; proxy_pass http://%upstream%; }}"
        );
        let rest = "limit_id_zone all zone=tight:64k quota=300/day unit=output_tokens;
                    upstream twice { server %upstream% max_fails=0; server %upstream% max_fails=0; }";
        let nginx = start_with(Config::new(
            http("quota=12345/day unit=output_tokens", &lines) + rest,
        ));
        nginx
            .upstream()
            .reply_with(|request| match request.headers.get("Second") {
                Some(_) => model::reply(request),
                None => Reply::status(503),
            });
        let members = r#""max_tokens":1000000,"n_predict":-1,"stream":true,"stream_options":null"#;
        let mut expected: Value = serde_json::from_str(&body(members, 50_000)).unwrap();
        expected["stream_options"] = json!({"include_usage": true});
        let response = nginx.send(json(CHAT, body(members, 50_000)).header("Uses", "1 1"));
        assert_eq!(response.number("X-RateLimit-Max-Output"), 300);
        limit_id_tests::wait_until("the mirror", || nginx.upstream().count() == 4);
        let (mirrored, tries): (Vec<_>, Vec<_>) =
            (nginx.upstream().requests().into_iter()).partition(|it| it.path == "/mirror");
        assert_eq!(parsed(&mirrored[0])["a"], expected["a"]);
        for (sent, cap) in tries.iter().zip([12_345, 12_345, 300]) {
            (expected["max_tokens"], expected["n_predict"]) = (cap.into(), cap.into());
            assert!(parsed(sent) == expected, "{place} {cap}");
        }
    }
}

#[test]
fn no_edit_keeps_a_copy_of_the_body() {
    const CALLS: usize = 10;
    for place in PLACES {
        let kilobytes = |members: &str| {
            let lines = format!("{place} limit_id zone=z;");
            let http = http("quota=900/day unit=output_tokens", &lines);
            let nginx = start_with(Config::new(
                http.replace("$caller ip", "$caller header=Name"),
            ));
            nginx.upstream().reply_with(|_| Reply::ok().held());
            let body = format!(r#"{{{members},"data":"{}"}}"#, "A".repeat(6 << 20));
            let call = |name: usize| json(CHAT, &*body).header("Name", &name.to_string());
            let _calls: Vec<_> = (0..CALLS).map(|it| nginx.begin_held(call(it))).collect();
            let status = format!("/proc/{}/status", nginx.worker_pids()[0]);
            let status = std::fs::read_to_string(status).unwrap();
            let resident = status
                .split_once("RssAnon:")
                .unwrap()
                .1
                .split_whitespace()
                .next();
            resident.unwrap().parse::<usize>().unwrap()
        };
        let unchanged =
            kilobytes(r#""max_tokens":9,"stream":true,"stream_options":{"include_usage":true}"#);
        let changed = kilobytes(r#""max_tokens":64000,"stream":true,"stream_options":null"#);
        // The copies would take 60 MB.
        assert!(
            changed < unchanged + 25_000,
            "{place} {changed} {unchanged}"
        );
    }
}
