//! With `confirm=`, a credential counts only once the application has accepted it.

use limit_id_tests::{Config, Nginx, Reply, Request};

/// The application accepts tokens that start with `real`, and serves `/public` to anyone.
fn start() -> Nginx {
    let nginx = Config::new(
        "limit_id_key $caller authorization header=X-API-Key ip confirm=1m;
         limit_id_zone $caller zone=hourly:64k quota=5/1h;
         server {
             %listen%;
             location /api {
                 limit_id zone=hourly;
                 limit_id_confirm $caller;
                 proxy_pass http://%upstream%;
                 location /api/public { proxy_pass http://%upstream%/public; }
             }
             location /public { limit_id_confirm $caller if=$upstream_http_x_valid; proxy_pass http://%upstream%; }
             location /label { return 200 $caller; }
         }",
    )
    .workers(2)
    .start();
    nginx.upstream().reply_with(|request| {
        let is_real = format!("{:?}", request.headers).contains("real");
        match request.headers.get("X-Status") {
            Some(status) => Reply::status(status.parse().unwrap()),
            None if is_real => Reply::ok().header("X-Valid", "1"),
            None if request.path == "/public" => Reply::ok(),
            None => Reply::status(401),
        }
    });
    nginx
}

fn api(token: &str) -> Request {
    Request::get("/api").bearer(token)
}

fn is_confirmed(nginx: &Nginx, token: &str) -> bool {
    nginx
        .send(Request::get("/label").bearer(token))
        .text()
        .starts_with("hash:")
}

#[test]
fn made_up_tokens_share_their_address_and_a_confirmed_one_is_untouched() {
    let nginx = start();
    assert_eq!(nginx.status(api("real").from_address("127.0.0.2")), 200);
    let passed = (0..100)
        .filter(|n| nginx.status(api(&format!("made-up-{n}"))) != 429)
        .count();
    assert_eq!(passed, 5);
    assert_eq!(
        nginx.statuses(api("real"), 6),
        [200, 200, 200, 200, 200, 429]
    );
}

#[test]
fn a_confirmation_holds_for_every_source_and_over_a_reload() {
    let mut nginx = start();
    assert_eq!(
        nginx.status(Request::get("/api").header("X-API-Key", "real")),
        200
    );
    assert!(is_confirmed(&nginx, "real"));
    nginx.reload();
    assert!(is_confirmed(&nginx, "real"));
}

#[test]
fn only_a_success_confirms_and_only_a_401_revokes() {
    let nginx = start();
    let steps = [
        ("302", false),
        ("404", false),
        ("201", true),
        ("403", true),
        ("500", true),
        ("401", false),
        ("200", true),
    ];
    for (status, expected) in steps {
        nginx.send(api("real").header("X-Status", status));
        assert_eq!(is_confirmed(&nginx, "real"), expected, "after {status}");
    }
}

#[test]
fn a_made_up_token_cannot_ride_on_a_real_one_or_on_a_preflight() {
    let nginx = start();
    assert_eq!(nginx.status(api("real").header("X-API-Key", "rider")), 200);
    assert_eq!(
        nginx.status(
            Request::new("OPTIONS", "/api")
                .bearer("rider")
                .header("X-Status", "200")
        ),
        200
    );
    assert!(!is_confirmed(&nginx, "rider") && !is_confirmed(&nginx, "real"));

    assert_eq!(nginx.status(api("real").header("X-API-Key", "real")), 200);
    assert!(is_confirmed(&nginx, "real"), "one credential, sent twice");
    assert_eq!(nginx.status(api("real").header("X-API-Key", "rider")), 200);
    assert!(!is_confirmed(&nginx, "rider"));
}

#[test]
fn a_nested_location_does_not_inherit_the_directive() {
    let nginx = start();
    assert_eq!(
        nginx.status(Request::get("/api/public").bearer("made-up")),
        200
    );
    assert!(!is_confirmed(&nginx, "made-up"));
}

#[test]
fn a_condition_tells_a_real_token_on_a_page_that_serves_anyone() {
    let nginx = start();
    assert_eq!(
        ["made-up", "real"].map(|token| nginx.status(Request::get("/public").bearer(token))),
        [200, 200]
    );
    assert_eq!(
        ["made-up", "real"].map(|token| is_confirmed(&nginx, token)),
        [false, true]
    );
}

#[test]
fn a_refusal_that_an_error_page_turns_into_200_confirms_nothing() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization ip confirm=1m;
         limit_id_zone $caller zone=hourly:64k quota=1/1h;
         server {
             %listen%;
             location /api { limit_id zone=hourly; limit_id_confirm $caller; error_page 429 =200 /label; proxy_pass http://%upstream%; }
             location /label { return 200 $caller; }
         }",
    );
    assert_eq!(
        [nginx.status("/api"), nginx.status(api("made-up"))],
        [200, 200]
    );
    assert!(!is_confirmed(&nginx, "made-up"));
}

/// nginx reads a variable once for its length and again for its bytes, so a label that grew would
/// overflow a buffer.
#[test]
fn a_label_stays_the_same_throughout_a_request() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization ip confirm=1m;
         server {
             %listen%;
             location / {
                 limit_id_confirm $caller;
                 set $before $caller;
                 add_header X-Labels '$before $caller' always;
                 proxy_pass http://%upstream%;
             }
         }",
    );
    for (status, class) in [(200, "ip:"), (401, "hash:"), (401, "ip:")] {
        nginx.upstream().reply_with(move |_| Reply::status(status));
        let response = nginx.send(api("real"));
        let (before, after) = response
            .header("X-Labels")
            .unwrap()
            .split_once(' ')
            .unwrap();
        assert!(
            before.starts_with(class) && before == after,
            "{before} and then {after}"
        );
    }
}
