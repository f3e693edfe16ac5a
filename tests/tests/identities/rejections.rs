//! `rejections=`: an address cannot invent credentials without end.

use crate::fleet::wait_until_up;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{
    Config, Nginx, Port, Reply, Request, body, in_parallel, wait_until, wait_within,
};
use std::thread::sleep;
use std::time::Duration;

/// The application accepts tokens that start with `real`, unless `X-Status` names its answer.
fn http(key: &str, zone: &str) -> String {
    format!(
        "limit_id_key $c authorization header=X-API-Key ip {key};
         limit_id_zone $c {zone};
         limit_id_zone $c zone=late:64k quota=1000/1h after_auth;
         map $http_x_plan $plan {{ default 1000/1h; staff off; }}
         limit_id_zone $c zone=plans:64k quota=$plan;
         proxy_cache_path cache keys_zone=cache:1m;
         server {{
             %listen%;
             location / {{ limit_id zone=z; proxy_pass http://%upstream%; }}
             location /dry {{
                 limit_id zone=z dry_run;
                 add_header Status $limit_id_status always;
                 proxy_pass http://%upstream%;
             }}
             location /plans {{ limit_id zone=plans; proxy_pass http://%upstream%; }}
             location /cached {{
                 limit_id zone=z;
                 proxy_cache cache;
                 proxy_cache_valid 1h;
                 proxy_pass http://%upstream%;
             }}
             location /guarded {{
                 auth_request /auth;
                 error_page 401 =200 /page;
                 limit_id zone=late;
                 empty_gif;
             }}
             location /handed {{ error_page 418 = @app; return 418; }}
             location @app {{ limit_id zone=z; proxy_pass http://%upstream%; }}
             location /return {{ limit_id zone=z; return 401; }}
             location = /auth {{ internal; proxy_pass http://%upstream%; }}
             location = /page {{ empty_gif; }}
             location /limits/ {{ limit_id_api; }}
         }}"
    )
}

const ZONE: &str = "zone=z:64k quota=1000/1h";

fn config(key: &str) -> Config {
    Config::new(http(key, ZONE)).workers(2)
}

fn start(config: Config) -> Nginx {
    let nginx = config.start();
    nginx.upstream().reply_with(|request| {
        let is_real = format!("{:?}", request.headers).contains("Bearer real");
        let reply = match request.headers.get("X-Status") {
            Some(status) => Reply::status(status.parse().unwrap()),
            None if is_real => Reply::ok(),
            None => Reply::status(401),
        };
        if request.path == "/held" {
            reply.held()
        } else {
            reply
        }
    });
    nginx
}

fn with(token: &str) -> Request {
    Request::get("/").bearer(token)
}

fn guesses(nginx: &Nginx, path: &str, count: usize) -> Vec<u16> {
    let guess = |n| nginx.status(Request::get(path).bearer(&format!("made-up-{n}")));
    (0..count).map(guess).collect()
}

#[test]
fn by_default_an_address_may_be_rejected_sixty_times_a_minute() {
    let nginx = start(config(""));
    assert_eq!(nginx.statuses(with("real"), 3), [200; 3]);
    let began = std::time::Instant::now();
    let statuses = guesses(&nginx, "/", 300);
    let reached = statuses.iter().filter(|&&it| it == 401).count();
    assert!((60..=61 + began.elapsed().as_secs() as usize).contains(&reached));
    assert_eq!(nginx.upstream().count(), 3 + reached);
    assert_eq!(nginx.status(with("real")), 200);
}

#[test]
fn a_spent_address_keeps_its_known_callers_and_is_told_how_long_to_wait() {
    let nginx = start(config("rejections=2r/h"));
    assert_eq!(nginx.statuses(with("real"), 2), [200; 2]);
    assert_eq!(nginx.status(with("real").header("X-Status", "403")), 403);
    assert_eq!(guesses(&nginx, "/", 2), [401, 429]);

    let refusal = nginx.send(with("real-but-new"));
    assert_eq!(refusal.status, 429);
    assert!((1790..=1800).contains(&refusal.number("Retry-After")));
    assert_eq!(refusal.refused_by(), Some("rejections"));
    let body = refusal.json();
    assert_eq!(body["retry_after"], refusal.number("Retry-After"));
    assert!(body["detail"].as_str().unwrap().contains("(2 an hour)"));

    assert_eq!(nginx.status(with("real")), 200);
    assert_eq!(nginx.status("/"), 401, "it has no credential");
    assert_eq!(nginx.status(with("real-2").from_address("127.0.0.2")), 200);
    assert_eq!(nginx.status(with("real").header("X-API-Key", "guess")), 429);

    let metrics = nginx.send("/limits/metrics");
    for line in [
        r#"limit_id_credential_rejections_total{variable="$c"} 2"#,
        r#"limit_id_unaccepted_requests_total{variable="$c",result="rejected"} 3"#,
        r#"limit_id_confirmed_credentials{variable="$c"} 2"#,
    ] {
        assert!(metrics.text().contains(line), "{}", metrics.text());
    }
    assert!(!nginx.error_log().contains("made-up"));
}

#[test]
fn a_client_that_waits_as_told_passes_and_has_been_charged_nothing() {
    let nginx = start(Config::new(http(
        "rejections=1r/2s",
        "zone=z:64k quota=1/1h",
    )));
    assert_eq!(guesses(&nginx, "/", 1), [401]);
    let refusal = nginx.send(with("real"));
    assert_eq!(refusal.status, 429);
    sleep(Duration::from_secs(refusal.number("Retry-After") as u64));
    assert_eq!(nginx.status(with("real")), 200);
}

#[test]
fn guesses_in_parallel_are_bounded_too() {
    let nginx = start(config("rejections=10r/h"));
    let guess = |n| nginx.begin(Request::get("/held").bearer(&format!("made-up-{n}")));
    let mut open: Vec<_> = (0..100).map(guess).collect();
    wait_until("the trials", || nginx.upstream().held() >= 10);
    nginx.upstream().release();
    let statuses: Vec<_> = open.iter_mut().map(|it| it.response().status).collect();
    assert_eq!(statuses.iter().filter(|&&it| it == 429).count(), 90);
    assert_eq!(nginx.upstream().count(), 10);
}

#[test]
fn real_callers_in_parallel_are_never_refused() {
    let nginx = start(config("rejections=4r/h"));
    let statuses = in_parallel(40, |n| nginx.status(with(&format!("real-{n}"))));
    assert_eq!(statuses, [200; 40]);

    // One new credential is one trial, and slow trials only delay the next.
    let slow = |token: &str| nginx.begin(Request::get("/held").bearer(token));
    let mut open: Vec<_> = (0..20).map(|_| slow("real-busy")).collect();
    nginx.upstream().wait_until_holding(20);
    open.extend((0..5).map(|n| slow(&format!("real-slow-{n}"))));
    nginx.upstream().wait_until_holding(25);
    nginx.upstream().release();
    assert!(open.iter_mut().all(|it| it.response().status == 200));
}

#[test]
fn a_trial_ends_with_its_client_or_its_worker() {
    let mut nginx = start(Config::new(http("rejections=1r/h", ZONE)).workers(1));
    // Sixteen leaked trials would hold a request up for ten seconds.
    for n in 0..16 {
        let open = nginx.begin(Request::get("/held").bearer(&format!("leaves-{n}")));
        wait_within(2, "its turn", || nginx.upstream().count() > n);
        if n == 8 {
            nginx.kill_worker(nginx.worker_pids()[0]);
        }
        drop(open);
    }
    assert_eq!(nginx.status(with("real")), 200);
}

#[test]
fn only_a_fresh_success_with_one_credential_accepts_it_and_a_401_revokes() {
    let nginx = start(config("rejections=2r/h"));
    wait_until("an answer from the cache", || {
        let before = nginx.upstream().count();
        assert_eq!(nginx.status(Request::get("/cached").bearer("real")), 200);
        nginx.upstream().count() == before
    });
    let requests = [
        Request::get("/cached").bearer("real-cached"),
        Request::new("OPTIONS", "/").bearer("real-options"),
        with("real-pair").header("X-API-Key", "other"),
        with("real-revoked"),
        with("real-revoked"),
    ];
    assert_eq!(requests.map(|it| nginx.status(it)), [200; 5]);
    let revoking = with("real-revoked").header("X-Status", "401");
    assert_eq!(nginx.statuses(revoking, 3), [401, 401, 429]);
    for token in ["real-cached", "real-options", "real-pair", "other"] {
        assert_eq!(nginx.status(with(token)), 429, "{token}");
    }
    assert_eq!(nginx.status(with("real")), 200);
}

#[test]
fn an_accepted_caller_runs_up_no_debt_for_its_address() {
    let nginx = start(config("rejections=2r/h"));
    assert_eq!(nginx.status(with("real")), 200);
    let forbidden = with("real").header("X-Status", "403");
    assert_eq!(nginx.statuses(forbidden, 10), [403; 10]);
    assert!((1790..=1800).contains(&nginx.send(with("new")).number("Retry-After")));
}

#[test]
fn denials_of_auth_request_and_of_return_count() {
    let nginx = start(config("rejections=2r/h"));
    assert_eq!(guesses(&nginx, "/guarded", 3), [200, 200, 429]);
    assert_eq!(guesses(&nginx, "/guarded", 1), [429], "a page accepts none");
    assert_eq!(nginx.upstream().count(), 2);
    let nginx = start(config("rejections=2r/h"));
    assert_eq!(guesses(&nginx, "/return", 3), [401, 401, 429]);
}

#[test]
fn a_request_that_is_handed_on_is_accepted_and_bounded_there() {
    let nginx = start(config("rejections=2r/h"));
    let real = Request::get("/handed").bearer("real");
    assert_eq!(nginx.status(&real), 200);
    assert_eq!(guesses(&nginx, "/handed", 3), [401, 401, 429]);
    assert_eq!(nginx.status(&real), 200);
}

/// `/` is limited, and `locations` stand beside it.
fn site(key: &str, locations: &str) -> Nginx {
    start(Config::new(format!(
        "limit_id_key $c authorization ip {key};
         limit_id_zone $c {ZONE};
         server {{
             %listen%;
             limit_id zone=z;
             location / {{ proxy_pass http://%upstream%; }}
             location @app {{ proxy_pass http://%upstream%; }}
             location = /auth {{ internal; proxy_pass http://%upstream%; }}
             {locations}
         }}"
    )))
}

#[test]
fn a_recursive_error_page_accepts_no_credential() {
    let closed = Port::reserve();
    for page in [
        "empty_gif;",
        "proxy_set_header X-Status 200; proxy_pass http://%upstream%;",
    ] {
        let locations = |confirm| {
            format!(
                "recursive_error_pages on;
                 error_page 401 502 = @login;
                 add_header Caller $c;
                 location /guarded {{ auth_request /auth; empty_gif; }}
                 location /down {{ {confirm} proxy_pass http://{}; }}
                 location @login {{ {confirm} {page} }}",
                closed.address()
            )
        };
        let nginx = site("rejections=2r/h", &locations(""));
        assert_eq!(nginx.status(Request::get("/down").bearer("x")), 200);
        assert_eq!(guesses(&nginx, "/guarded", 3), [200, 200, 429], "{page}");
        assert_eq!(guesses(&nginx, "/guarded", 1), [429], "{page}");
        assert_eq!(nginx.status(with("x")), 429, "{page}");

        let nginx = site("confirm=64k", &locations("limit_id_confirm $c;"));
        for path in ["/guarded", "/down", "/down"] {
            let response = nginx.send(Request::get(path).bearer("x"));
            assert!(!response.header("Caller").unwrap().starts_with("hash:"));
        }
    }
}

#[test]
fn a_rejection_by_the_second_upstream_counts_and_revokes() {
    for recursive in ["off", "on"] {
        let locations = format!(
            "location /first {{
                 recursive_error_pages {recursive};
                 proxy_set_header X-Status 404;
                 proxy_intercept_errors on;
                 error_page 404 = @app;
                 proxy_pass http://%upstream%;
             }}"
        );
        let nginx = site("rejections=2r/h", &locations);
        assert_eq!(nginx.status(with("real")), 200);
        assert_eq!(guesses(&nginx, "/first", 3), [401, 401, 429]);
        let revoking = Request::get("/first")
            .bearer("real")
            .header("X-Status", "401");
        assert_eq!(nginx.statuses(revoking, 2), [401, 429]);
    }
}

#[test]
fn guesses_in_parallel_are_bounded_after_a_return() {
    let nginx = site(
        "rejections=3r/h",
        "location /held { error_page 418 = @app; return 418; }",
    );
    let guess = |n| nginx.begin(Request::get("/held").bearer(&format!("made-up-{n}")));
    let mut open: Vec<_> = (0..30).map(guess).collect();
    wait_until("the trials", || nginx.upstream().held() >= 3);
    // This one is answered only after nginx has read the others.
    assert_eq!(nginx.status("/"), 401);
    nginx.upstream().release();
    let statuses: Vec<_> = open.iter_mut().map(|it| it.response().status).collect();
    assert_eq!(statuses.iter().filter(|&&it| it == 429).count(), 27);
}

#[test]
fn an_open_grpc_stream_is_no_trial_and_its_trailers_still_count() {
    let port = Port::reserve();
    let nginx = Nginx::start(format!(
        "limit_id_key $c authorization ip rejections=1r/h;
         limit_id_zone $c {ZONE};
         server {{ %listen%; location / {{ limit_id zone=z; grpc_pass {0}; }} }}
         server {{
             listen {0} http2;
             location / {{
                 add_trailer grpc-status 16;
                 proxy_buffering off;
                 proxy_pass http://%upstream%;
             }}
         }}",
        port.address()
    ));
    let stream = |_: &_| {
        Reply::ok()
            .body("first last")
            .chunked(6)
            .held_before("last")
    };
    nginx.upstream().reply_with(stream);
    let client = nginx.connect_http2();
    let call = |n| {
        let call = Request::post("/", "\0\0\0\0\0").header("Content-Type", "application/grpc");
        client.begin(call.bearer(&format!("made-up-{n}")))
    };
    // As trials, the last of them would wait for twelve seconds.
    let open: Vec<_> = (0..40).map(call).collect();
    wait_within(8, "the streams", || nginx.upstream().held() == 40);
    nginx.upstream().release();
    assert!(open.into_iter().all(|it| it.response().status == 200));
    let refusal = nginx.send(with("new"));
    assert_eq!(refusal.status, 429);
    assert!(refusal.number("Retry-After") > 39 * 3600);
}

#[test]
fn a_dry_run_and_the_plan_off_refuse_nothing() {
    let nginx = start(config("rejections=2r/h"));
    let staff = Request::get("/plans").bearer("x").header("X-Plan", "staff");
    assert_eq!(nginx.statuses(&staff, 3), [401; 3]);
    let dry = |_| {
        let response = nginx.send(Request::get("/dry").bearer("x"));
        assert_eq!(response.status, 401);
        response.header("Status").unwrap().to_owned()
    };
    assert_eq!([0; 3].map(dry), ["PASSED", "PASSED", "REJECTED_DRY_RUN"]);
    assert_eq!(guesses(&nginx, "/plans", 1), [429]);
    assert_eq!(nginx.status(&staff), 401);
}

#[test]
fn a_reload_a_resize_and_a_restart_keep_the_rate_and_the_list() {
    let mut nginx = start(config("rejections=1r/h"));
    assert_eq!(nginx.status(with("real")), 200);
    assert_eq!(guesses(&nginx, "/", 2), [401, 429]);
    for zone in [ZONE, "zone=z:8m quota=1000/1h"] {
        nginx.reload_with(http("rejections=1r/h", zone));
        assert_eq!(guesses(&nginx, "/", 1), [429]);
        assert_eq!(nginx.status(with("real")), 200);
    }
    nginx.restart();
    assert_eq!(guesses(&nginx, "/", 1), [429]);
    assert_eq!(nginx.status(with("real")), 200);
    nginx.reload_with(config("rejections=off"));
    assert_eq!(guesses(&nginx, "/", 100), [401; 100]);
}

#[test]
fn nodes_have_their_own_rates_and_may_share_the_list() {
    let redis = Redis::start();
    let http = http(
        "rejections=1r/h store=fleet",
        &format!("{ZONE} store=fleet"),
    );
    let store = format!("{} timeout=30s", redis.url());
    let [here, there] = [(); 2].map(|()| start(node(&store, &http)));
    for nginx in [&here, &there] {
        wait_until_up(nginx);
    }
    assert_eq!(guesses(&there, "/", 2), [401, 429]);
    assert_eq!(here.status(with("real")), 200);
    there.wait_for_status(with("real"), 200);
    assert_eq!(guesses(&here, "/", 2), [401, 429]);
}

#[test]
fn a_key_that_is_counted_through_a_map_is_bounded_too() {
    for (counted, lines) in [
        ("$mapped", ""),
        ("$mapped", "if ($mapped = x) { return 403; }"),
        ("$digits", ""),
        ("$copy", "set $copy $host:$mapped;"),
        ("$after_body", ""),
    ] {
        let nginx = start(Config::new(format!(
            r#"limit_id_key $c authorization ip rejections=2r/h;
               limit_id_field $kind json=/kind;
               map $remote_addr $mapped {{ default $c; 127.0.0.2 ""; }}
               map $mapped $digits {{ "~^hash:(.*)" $1; }}
               map $kind $by_kind {{ paid $c; }}
               map $remote_addr $after_body {{ default $by_kind; 127.0.0.2 ""; }}
               limit_id_zone {counted} {ZONE};
               server {{
                   %listen%;
                   location / {{ {lines} limit_id zone=z; proxy_pass http://%upstream%; }}
               }}"#
        )));
        let send = |address, token: &str| {
            let request = body::json("/", r#"{"kind": "paid"}"#).bearer(token);
            nginx.status(request.from_address(address))
        };
        let tokens = ["real", "a", "b", "c", "real"];
        let statuses = tokens.map(|it| send("127.0.0.1", it));
        assert_eq!(statuses, [200, 401, 401, 429, 200], "{counted} {lines}");
        let exempt = tokens.map(|it| send("127.0.0.2", it));
        assert_eq!(exempt, [200, 401, 401, 401, 200], "{counted} {lines}");
    }
}

#[test]
fn a_key_that_a_queue_is_fair_by_is_bounded_too() {
    let nginx = start(Config::new(
        "limit_id_key $c authorization ip rejections=2r/h;
         limit_id_zone all zone=z:1m concurrent=2;
         server {
             %listen%;
             location / { limit_id zone=z queue=10s fair=$c; proxy_pass http://%upstream%; }
         }",
    ));
    assert_eq!(nginx.status(with("real")), 200);
    assert_eq!(guesses(&nginx, "/", 3), [401, 401, 429]);
    assert_eq!(nginx.status(with("real")), 200);
}

#[test]
fn the_wait_also_covers_a_spent_zone_and_starts_no_ban() {
    let nginx = start(Config::new(
        "limit_id_key $c authorization ip rejections=1r/h;
         limit_id_zone $c zone=z:64k quota=1000/1h;
         limit_id_zone $remote_addr zone=address:64k quota=2/1d ban=1w;
         server {
             %listen%;
             location / { limit_id zone=z; limit_id zone=address; proxy_pass http://%upstream%; }
         }",
    ));
    let wait = || {
        let refusal = nginx.send(with("new"));
        assert_eq!(refusal.refused_by(), Some("rejections"));
        (refusal.number("Retry-After") + 1800) / 3600
    };
    assert_eq!(guesses(&nginx, "/", 1), [401]);
    assert_eq!(wait(), 1);
    assert_eq!(nginx.status("/"), 401);
    assert_eq!([wait(), wait()], [24, 24]);
    assert_eq!(nginx.send("/").refused_by(), Some("address"));
    assert_eq!(wait(), 7 * 24);
}

#[test]
fn tokens_that_an_open_route_accepts_push_no_real_one_out() {
    let nginx = start(config("rejections=1r/h"));
    assert_eq!(nginx.statuses(with("real"), 2), [200; 2]);
    let mut flood = nginx.connect();
    // Three times what the list holds.
    for batch in 0..24 {
        let open = |n| with(&format!("made-up-{batch}-{n}")).header("X-Status", "200");
        assert_eq!(flood.count_status(200, (0..500).map(open)), 500);
    }
    assert_eq!(nginx.status(with("real-but-new")), 200);
    assert_eq!(guesses(&nginx, "/", 2), [401, 429]);
    assert_eq!(nginx.status(with("real")), 200);
    assert_eq!(nginx.status(with("real-but-new")), 200);
}

#[test]
fn mistakes_fail_the_config_test() {
    for (key, word) in [
        ("authorization ip rejections=often", "60r/m"),
        ("authorization rejections=5r/m", "end with ip"),
        ("json=/to ip rejections=5r/m", "a credential"),
        ("authorization ip confirm=1m rejections=5r/m", "confirm="),
        ("authorization ip rejections=off state=file", "state=file"),
    ] {
        Config::new(format!("limit_id_key $c {key};")).assert_refused(&[word]);
    }
}
