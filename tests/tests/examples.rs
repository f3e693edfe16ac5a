//! The examples in `nginx-conf/` do what their comments say.

use limit_id_tests::{Example, Reply, Request};

fn orders(token: &str) -> Request {
    Request::get("/api/orders").bearer(token)
}

fn login() -> Request {
    Request::post("/login", "password=guess")
}

fn forwarded_for(addresses: &str) -> Request {
    Request::get("/").header("X-Forwarded-For", addresses)
}

#[test]
fn api_limits_a_callers_burst_whichever_header_names_it() {
    let api = Example::start("api.conf");
    assert_eq!(
        api.run_into_limit(|_| orders("alice")),
        (21, "burst".into())
    );
    assert_eq!(
        api.nginx
            .status(Request::get("/api/orders").header("X-API-Key", "alice")),
        429
    );
    assert_eq!(api.nginx.status(orders("bob")), 200);
}

#[test]
fn api_tells_a_caller_what_is_left_of_the_day() {
    let api = Example::start("api.conf");
    assert_eq!(api.nginx.send(orders("alice")).remaining("daily"), 9999);
}

#[test]
fn api_limits_a_callers_requests_in_flight() {
    let Example { nginx, .. } = &Example::start("api.conf");
    nginx.upstream().reply_with(|_| Reply::ok().held());
    let _in_flight: Vec<_> = (0..10).map(|_| nginx.begin_held(orders("alice"))).collect();
    assert_eq!(nginx.send(orders("alice")).refused_by(), Some("slots"));
}

#[test]
fn api_holds_invented_tokens_to_their_address() {
    let api = Example::start("api.conf");
    assert_eq!(
        api.run_into_limit(|n| orders(&format!("invented-{n}"))),
        (201, "address".into())
    );
    assert_eq!(api.nginx.status("/health"), 200);
    assert_eq!(
        api.nginx.status(orders("bob").from_address("127.0.0.2")),
        200
    );
}

#[test]
fn api_limits_all_callers_together() {
    let api = Example::start_edited("api.conf", &[("rate=2000r/d", "rate=1r/d")]);
    let crowd = |n| orders(&format!("caller-{n}")).from_address(&format!("127.0.0.{}", 1 + n % 10));
    assert_eq!(api.run_into_limit(crowd), (501, "global".into()));
}

#[test]
fn api_logs_a_label_in_place_of_the_credential() {
    let Example { nginx, .. } = &mut Example::start("api.conf");
    assert_eq!(nginx.status(orders("s3cret")), 200);
    nginx.stop();
    let log = nginx.read_file("logs/access.log");
    assert!(
        log.contains("caller=hash:") && !log.contains("s3cret"),
        "{log}"
    );
}

#[test]
fn site_refuses_the_sixth_login_in_words_and_still_shows_pages() {
    let Example { nginx, .. } = &Example::start("site.conf");
    assert_eq!(nginx.statuses(login(), 5), [200; 5]);

    let refusal = nginx.send(Request::post("/password-reset", "email=a@example.com"));
    let wait = refusal.number("Retry-After");
    assert_eq!(refusal.status, 429);
    assert_eq!(
        refusal.text(),
        format!("Too many attempts. Try again in {wait} seconds.\n")
    );
    assert_eq!([nginx.status("/login"), nginx.status("/")], [200, 200]);
}

#[test]
fn site_counts_static_files_apart_from_pages() {
    // A delay would last hours at the slowed rate.
    let site = Example::start_edited("site.conf", &[("delay=20", "nodelay")]);
    assert_eq!(site.nginx.statuses("/static/app.css", 100), [200; 100]);
    assert_eq!(
        site.run_into_limit(|_| Request::get("/")),
        (41, "pages".into())
    );
    assert_eq!(site.nginx.status("/static/app.css"), 200);
}

#[test]
fn site_shuts_a_scanner_out() {
    let site = Example::start_edited("site.conf", &[("delay=20", "nodelay")]);
    site.nginx.upstream().reply_with(|_| Reply::status(404));
    assert_eq!(
        site.run_into_limit(|n| Request::get(&format!("/{n}.php"))),
        (20, "scanning".into())
    );
}

#[test]
fn site_never_refuses_the_allow_list() {
    let site = Example::start("site.conf");
    assert_eq!(
        site.nginx.statuses(login().from_address("127.0.0.2"), 60),
        [200; 60]
    );
}

#[test]
fn behind_a_proxy_each_client_has_a_budget_that_forgery_does_not_renew() {
    let proxy = Example::start("behind-proxy.conf");
    let forging = |n| forwarded_for(&format!("198.51.100.{n}, 203.0.113.7"));
    assert_eq!(proxy.run_into_limit(forging), (11, "address".into()));
    assert_eq!(proxy.nginx.status(forwarded_for("203.0.113.8")), 200);

    let first = &proxy.nginx.upstream().requests()[0];
    assert_eq!(first.headers.get("X-Forwarded-For"), Some("203.0.113.7"));
}

#[test]
fn behind_a_proxy_an_untrusted_peer_cannot_name_its_address() {
    let proxy = Example::start("behind-proxy.conf");
    let forging = |n| forwarded_for(&format!("203.0.113.{n}")).from_address("127.0.0.2");
    assert_eq!(proxy.run_into_limit(forging), (11, "address".into()));
}

#[test]
fn behind_a_proxy_a_large_body_is_refused() {
    let Example { nginx, .. } = &Example::start("behind-proxy.conf");
    let mut connection = nginx.connect();
    connection.write(b"POST / HTTP/1.1\r\nHost: example\r\nContent-Length: 1048577\r\n\r\n");
    assert_eq!(connection.response().status, 413);
}

#[test]
fn behind_a_proxy_a_stalled_application_times_out_and_frees_the_slot() {
    let edits = [
        ("proxy_read_timeout    30s", "proxy_read_timeout 1s"),
        ("concurrent=10", "concurrent=1"),
    ];
    let Example { nginx, .. } = &Example::start_edited("behind-proxy.conf", &edits);
    assert_eq!(nginx.status("/hold"), 504);
    nginx.wait_for_status("/", 200);
}
