//! Locations that answer with `return`, before nginx's limiting phase.

use limit_id_tests::{Nginx, Request};

#[test]
fn return_is_held_to_the_lines_of_its_own_location() {
    let nginx = Nginx::start(
        "limit_id_zone $uri zone=z:64k quota=2/1h;
         server {
             %listen%;
             location /text { limit_id zone=z; return 200 protected; }
             location /empty { limit_id zone=z; return 204; }
             location /moved { limit_id zone=z; return 302 /protected; }
             location /denied { limit_id zone=z; return 403; }
         }",
    );
    let mut connection = nginx.connect();
    for (path, status) in [
        ("/text", 200),
        ("/empty", 204),
        ("/moved", 302),
        ("/denied", 403),
    ] {
        assert_eq!(connection.count_status(status, [path; 2]), 2, "{path}");
        let refusal = connection.send(path);
        assert_eq!(refusal.status, 429, "{path}");
        assert_eq!(refusal.json()["violated-policies"][0], "z", "{path}");
        assert!(refusal.number("Retry-After") > 0);
        assert_eq!(refusal.header("Location"), None, "{path}");
    }
    let over_http2 = nginx.connect_http2().send("/text");
    assert_eq!(over_http2.json()["status"], 429);
    assert_eq!(nginx.status(Request::new("HEAD", "/text")), 429);
}

#[test]
fn inherited_lines_leave_return_free() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=inherited:64k quota=1/1h;
         limit_id_zone all zone=own:64k quota=3/1h;
         server {
             %listen%;
             limit_id zone=inherited;
             location /health { return 200 up; }
             location /own { limit_id zone=own; return 200 own; }
             location /content { empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/health", 3), [200; 3]);
    assert_eq!(nginx.statuses("/own", 4), [200, 200, 200, 429]);
    assert_eq!(nginx.statuses("/content", 2), [200, 429]);
    assert_eq!(nginx.status("/health"), 200);
}

#[test]
fn a_return_for_the_whole_server_is_free() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         limit_id zone=z;
         server { %listen%; return 301 https://localhost/; }",
    );
    assert_eq!(nginx.statuses("/", 3), [301; 3]);
}

#[test]
fn return_is_counted_without_delay() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=1r/h;
         server { %listen%; location / { limit_id zone=z burst=2; return 200 ok; } }",
    );
    assert_eq!(nginx.statuses("/", 4), [200, 200, 200, 429]);
}

#[test]
fn the_key_of_a_return_may_come_from_set() {
    let nginx = Nginx::start(
        "limit_id_zone $tenant zone=z:64k quota=1/1h;
         server { %listen%; location / { set $tenant $arg_t; limit_id zone=z; return 200 ok; } }",
    );
    assert_eq!(nginx.statuses("/?t=a", 2), [200, 429]);
    assert_eq!(nginx.statuses("/?t=b", 2), [200, 429]);
}

#[test]
fn a_refused_return_gets_its_error_page_and_added_headers() {
    let nginx = Nginx::start(
        r#"limit_id_zone all zone=z:64k quota=1/1h;
           server {
               %listen%;
               add_header Access-Control-Allow-Origin * always;
               error_page 429 @slow;
               location / { limit_id zone=z; return 200 ok; }
               location @slow { return 429 "slow down"; }
           }"#,
    );
    let refusal = nginx.exhaust("/");
    assert_eq!(refusal.text(), "slow down");
    assert_eq!(refusal.refused_by(), Some("z"));
    assert_eq!(refusal.header("Access-Control-Allow-Origin"), Some("*"));
}

#[test]
fn a_return_after_a_redirect_is_charged_once() {
    let nginx = Nginx::start(
        "limit_id_zone $request_uri zone=z:64k quota=2/1h;
         server {
             %listen%;
             location /both { limit_id zone=z; try_files /none @answer; }
             location /later { try_files /none @answer; }
             location @answer { limit_id zone=z; return 200 ok; }
         }",
    );
    assert_eq!(nginx.statuses("/both", 3), [200, 200, 429]);
    assert_eq!(nginx.statuses("/later", 3), [200, 200, 429]);
}

#[test]
fn a_return_frees_its_slot() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             location / { limit_id zone=slots; return 200 ok; }
             location /hold { limit_id zone=slots; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(nginx.statuses("/", 3), [200; 3]);
    let _held = nginx.begin_held("/hold");
    assert_eq!(nginx.status("/"), 429);
}

#[test]
fn a_preflight_is_free_in_the_server_and_counted_in_the_location() {
    let config = |in_server: &str, in_location: &str| {
        format!(
            "limit_id_zone all zone=z:64k quota=1/1h;
             server {{ %listen%; {in_server} location / {{ limit_id zone=z; {in_location} empty_gif; }} }}"
        )
    };
    let answer = "if ($request_method = OPTIONS) { return 204; }";
    assert_eq!(
        Nginx::start(config(answer, "")).statuses(Request::new("OPTIONS", "/"), 2),
        [204, 204]
    );
    assert_eq!(
        Nginx::start(config("", answer)).statuses(Request::new("OPTIONS", "/"), 2),
        [204, 429]
    );
}

#[test]
fn a_rewrite_that_redirects_is_limited_whatever_other_locations_have() {
    for other in ["", "location /other { limit_id zone=z; return 204; }"] {
        let nginx = Nginx::start(format!(
            "limit_id_zone all zone=z:64k quota=1/1h;
             server {{ %listen%; location /old {{ limit_id zone=z; rewrite ^ /new permanent; }} {other} }}"
        ));
        assert_eq!(nginx.statuses("/old", 2), [301, 429], "{other}");
    }
}

#[test]
fn the_text_of_a_return_meets_nginxs_filters_as_usual() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=9/1h;
         server {
             %listen%;
             location /     { limit_id zone=z; ssi on; ssi_types *; return 200 'a<!--#include virtual=\"/part\" -->c'; }
             location /part { return 200 b; }
             location /none { limit_id zone=z; return 200; }
         }",
    );
    let mut client = nginx.connect();
    let answers = [
        Request::get("/"),
        Request::new("HEAD", "/"),
        Request::get("/none"),
        Request::post("/", "ignored"),
    ];
    assert_eq!(
        answers.map(|request| client.send(request).text().to_owned()),
        ["abc", "", "", "abc"]
    );
}
