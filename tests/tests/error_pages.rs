//! The limits in the location of an error page.

use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Nginx, Port, Reply, Request, model};

/// The zones `front` and `back` allow one request an hour, and `wide` allows nine.
fn site(server: &str) -> Nginx {
    let nginx = Nginx::start(format!(
        "limit_id_zone $remote_addr zone=front:64k quota=1/1h;
         limit_id_zone $remote_addr zone=back:64k quota=1/1h;
         limit_id_zone $remote_addr zone=wide:64k quota=9/1h;
         limit_id_zone $remote_addr zone=pace:64k rate=1r/h;
         limit_id_zone $remote_addr zone=slots:64k concurrent=1;
         limit_id_headers always;
         server {{ %listen%; {server} }}"
    ));
    nginx.upstream().reply_with(|request| {
        let status = request.headers.get("Status");
        Reply::status(status.map_or(200, |it| it.parse().unwrap()))
    });
    nginx
}

#[test]
fn a_request_that_is_handed_on_meets_all_limits_of_its_location() {
    let closed = Port::reserve();
    let down = format!("proxy_pass http://{};", closed.address());
    for lines in [
        "error_page 418 = @app; return 418;",
        "error_page 418 =200 /app; return 418;",
        "error_page 418 = @app; recursive_error_pages on; return 418;",
        "error_page 418 = @returns; return 418;",
        &format!("error_page 502 = @app; {down}"),
    ] {
        let nginx = site(&format!(
            "limit_id zone=back;
             location / {{ limit_id off; {lines} }}
             location /app {{ proxy_pass http://%upstream%; }}
             location @app {{ proxy_pass http://%upstream%; }}
             location @returns {{ limit_id zone=back; return 200 fine; }}"
        ));
        assert_eq!(nginx.status("/"), 200, "{lines}");
        assert_eq!(nginx.send("/").refused_by(), Some("back"), "{lines}");
    }
}

#[test]
fn no_zone_charges_twice() {
    let nginx = site(
        "limit_id zone=wide;
         location / { error_page 403 = @app; deny all; }
         location @app { empty_gif; }",
    );
    assert_eq!([0; 2].map(|_| nginx.send("/").remaining("wide")), [8, 7]);
}

#[test]
fn after_a_refusal_the_limits_are_asked_afresh() {
    for recursion in ["off", "on"] {
        let nginx = site(&format!(
            "recursive_error_pages {recursion};
             error_page 429 = @cheaper;
             limit_id zone=slots;
             location / {{ limit_id zone=front; empty_gif; }}
             location @cheaper {{ limit_id zone=back; empty_gif; }}"
        ));
        let [first, second, third] = [0; 3].map(|_| nginx.send("/"));
        assert_eq!([first.status, second.status], [200, 200]);
        assert_eq!(second.header("Retry-After"), None);
        assert_eq!(third.refused_by(), Some("back"));
    }
}

#[test]
fn a_fallback_is_no_way_round_a_limit_that_applies_there_too() {
    let nginx = site(
        "limit_id zone=front;
         error_page 429 = @cheaper;
         location / { proxy_pass http://%upstream%; }
         location @cheaper { proxy_pass http://%upstream%; }",
    );
    assert_eq!(nginx.statuses("/", 3), [200, 429, 429]);
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
fn a_rate_that_a_later_refusal_left_charged_is_not_charged_again() {
    let nginx = site(
        "limit_id zone=pace burst=9 nodelay;
         error_page 429 = @cheaper;
         location / { try_files /none @dear; }
         location @dear { limit_id zone=front; empty_gif; }
         location @cheaper { limit_id zone=wide; empty_gif; }",
    );
    assert_eq!([0; 3].map(|_| nginx.send("/").remaining("pace")), [9, 8, 7]);
}

#[test]
fn any_other_error_page_meets_only_its_own_lines() {
    let nginx = site(
        "limit_id zone=front;
         location /bare { limit_id off; error_page 403 /inherits; deny all; }
         location /own { limit_id off; error_page 403 @page; deny all; }
         location /inherits { empty_gif; }
         location @page { limit_id zone=back; empty_gif; }",
    );
    assert_eq!(nginx.statuses("/bare", 3), [403; 3]);
    assert_eq!(nginx.statuses("/own", 2), [403, 429]);
    assert_eq!(nginx.statuses("/inherits", 2), [200, 429]);
}

#[test]
fn a_refusal_keeps_its_page_and_its_headers_under_the_limits_of_that_page() {
    let nginx = site(
        "location / { limit_id zone=front; error_page 429 /page; empty_gif; }
         location /page { limit_id zone=front; limit_id zone=wide; return 200 $limit_id_type; }",
    );
    assert_eq!(nginx.status("/"), 200);
    let refused = nginx.send("/");
    assert_eq!(
        (refused.refused_by(), refused.text()),
        (Some("front"), "quota")
    );
    assert!(refused.number("Retry-After") > 0);
}

#[test]
fn each_limit_follows_the_status_of_its_own_location() {
    let nginx = site(
        "proxy_intercept_errors on;
         location / { limit_id zone=wide refund=5xx; error_page 503 = @paid; proxy_pass http://%upstream%; }
         location @paid { limit_id zone=back refund=5xx; proxy_set_header Status 200; proxy_pass http://%upstream%; }",
    );
    let failing = Request::get("/").header("Status", "503");
    assert_eq!(nginx.statuses(failing, 2), [200, 429]);
    assert_eq!(nginx.send("/").remaining("wide"), 8);
}

#[test]
fn a_refunded_zone_is_charged_again_where_the_request_is_served() {
    for recursion in ["off", "on"] {
        let nginx = site(&format!(
            "proxy_intercept_errors on;
             recursive_error_pages {recursion};
             limit_id zone=wide refund=401,5xx;
             location / {{ error_page 401 503 = @spare; proxy_pass http://%upstream%; }}
             location @spare {{ proxy_set_header Status $arg_spare; proxy_pass http://%upstream%; }}"
        ));
        let send = |first, path| nginx.status(Request::get(path).header("Status", first));
        assert_eq!(send("503", "/?spare=200"), 200);
        assert_eq!(nginx.send("/").remaining("wide"), 7, "{recursion}");
        assert_eq!(send("503", "/?spare=500"), 500);
        assert_eq!(send("401", "/?spare=200"), 200);
        assert_eq!(nginx.send("/").remaining("wide"), 6, "{recursion}");
    }
}

#[test]
fn a_refunded_call_to_a_model_pays_for_what_its_fallback_used() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=20/1h unit=tokens;
         server {
             %listen%;
             limit_id zone=z refund=5xx;
             proxy_intercept_errors on;
             location / { error_page 503 = @spare; proxy_pass http://%upstream%; }
             location @spare { proxy_set_header Spare 1; proxy_pass http://%upstream%; }
         }",
    );
    nginx
        .upstream()
        .reply_with(|request| match request.headers.get("Spare") {
            Some(_) => model::reply(request),
            None => Reply::status(503),
        });
    let call = model::chat(serde_json::json!({"max_tokens": 10}));
    assert_eq!(nginx.statuses(call, 2), [200, 429]);
}

#[test]
fn a_stored_zone_is_charged_again_down_to_its_last_request() {
    let redis = Redis::start();
    let nginx = node(
        &format!("{} timeout=30s", redis.url()),
        "limit_id_zone all zone=z:64k quota=2/1h store=fleet;
         server {
             %listen%;
             limit_id zone=z refund=5xx;
             proxy_intercept_errors on;
             location / { error_page 503 = @spare; proxy_pass http://%upstream%; }
             location @spare { empty_gif; }
         }",
    )
    .start();
    crate::fleet::wait_until_up(&nginx);
    nginx.upstream().reply_with(|_| Reply::status(503));
    assert_eq!(nginx.statuses("/", 3), [200, 200, 429]);
}

#[test]
fn a_failure_counts_though_its_error_page_is_refused() {
    let nginx = site(
        "proxy_intercept_errors on;
         location / { limit_id zone=wide count=401; error_page 401 = @form; proxy_pass http://%upstream%; }
         location @form { limit_id zone=back; empty_gif; }",
    );
    nginx.statuses(Request::get("/").header("Status", "401"), 20);
    assert_eq!(nginx.upstream().count(), 9);
}

#[test]
fn stored_limits_are_asked_afresh_too_also_in_an_outage() {
    let mut redis = Redis::start();
    let nginx = node(
        &format!("{} timeout=5s", redis.url()),
        "limit_id_zone $arg_k zone=both:64k quota=9/1h store=fleet;
         limit_id_zone $arg_k zone=front:64k quota=1/1h store=fleet;
         limit_id_zone $arg_k zone=back:64k quota=1/1h store=fleet;
         limit_id_headers always;
         server {
             %listen%;
             limit_id zone=both;
             location / { limit_id zone=front; error_page 429 = @cheaper; empty_gif; }
             location @cheaper { limit_id zone=back; empty_gif; }
         }",
    )
    .start();
    crate::fleet::wait_until_up(&nginx);
    let spend = |path: &str| {
        assert_eq!([0; 2].map(|_| nginx.send(path).remaining("both")), [8, 7]);
        assert_eq!(nginx.send(path).refused_by(), Some("back"));
    };
    spend("/?k=up");
    redis.kill();
    spend("/?k=down");
}

#[test]
fn a_dry_run_in_an_error_page_refuses_nothing() {
    let nginx = site(
        "location / { error_page 418 = @app; return 418; }
         location @app { limit_id zone=back dry_run; add_header Status $limit_id_status; empty_gif; }",
    );
    let [_, second] = [0; 2].map(|_| nginx.send("/"));
    assert_eq!(
        (second.status, second.header("Status")),
        (200, Some("REJECTED_DRY_RUN"))
    );
}

#[test]
fn a_post_action_meets_no_limits() {
    let nginx = site(
        "location / { post_action @after; empty_gif; }
         location @after { limit_id zone=back; proxy_pass http://%upstream%; }",
    );
    assert_eq!(nginx.statuses("/", 3), [200; 3]);
    limit_id_tests::wait_until("each action", || nginx.upstream().count() == 3);
}

#[test]
fn a_refusal_frees_its_idempotency_key_also_behind_a_limited_page() {
    for page in ["@page", "= @page"] {
        let nginx = Nginx::start(format!(
            "limit_id_idempotency_zone all zone=orders:1m;
             limit_id_zone all zone=front:64k quota=1/1h;
             limit_id_zone all zone=wide:64k quota=9/1h;
             server {{
                 %listen%;
                 error_page 429 {page};
                 location / {{ limit_id_idempotency zone=orders; limit_id zone=front; proxy_pass http://%upstream%; }}
                 location @page {{ limit_id zone=wide; return 429 later; }}
             }}"
        ));
        let order = |key| Request::post("/", "{}").header("Idempotency-Key", key);
        assert_eq!(nginx.status(order("first")), 200);
        for retry in [0; 2].map(|_| nginx.send(order("second"))) {
            assert_eq!(retry.refused_by(), Some("front"), "{page}");
            assert_eq!(retry.header("Idempotent-Replayed"), None);
        }
    }
}

#[test]
fn a_refused_request_that_is_handed_on_runs_once_for_its_idempotency_key() {
    // A rate refuses before the key is looked up, and a quota after.
    for limit in ["pace", "front"] {
        for further in ["", "limit_id zone=wide;"] {
            let nginx = Nginx::start(format!(
                "limit_id_idempotency_zone all zone=orders:1m;
                 limit_id_zone all zone=pace:64k rate=1r/h;
                 limit_id_zone all zone=front:64k quota=1/1h;
                 limit_id_zone all zone=wide:64k quota=9/1h;
                 server {{
                     %listen%;
                     limit_id_idempotency zone=orders;
                     error_page 429 = @cheaper;
                     location / {{ limit_id zone={limit}; proxy_pass http://%upstream%; }}
                     location @cheaper {{ {further} proxy_pass http://%upstream%; }}
                 }}"
            ));
            let order = |key| nginx.send(Request::post("/", "{}").header("Idempotency-Key", key));
            let [_, refused, retry] = ["first", "second", "second"].map(order);
            assert_eq!(
                [refused.status, retry.status],
                [200; 2],
                "{limit} {further}"
            );
            assert_eq!(retry.header("Idempotent-Replayed"), Some("true"));
            order("first");
            assert_eq!(nginx.upstream().count(), 2, "{limit} {further}");
        }
    }
}
