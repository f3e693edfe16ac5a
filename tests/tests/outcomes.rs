//! The application's outcome decides, and the client's response ends the request. `matrix` has
//! more.

use limit_id_tests::{Nginx, Port, Reply, Request, wait_until};

/// Answers with the status in the path, such as `/401`.
fn start(http: &str) -> Nginx {
    let nginx = Nginx::start(http);
    nginx
        .upstream()
        .reply_with(|request| match request.path.split('?').next().unwrap() {
            "/hold" => Reply::ok().held(),
            "/accel" => Reply::ok()
                .header("Cost", "100")
                .header("X-Accel-Redirect", "/second/x"),
            "/costly" => Reply::ok().header("Cost", "100"),
            path => Reply::status(path[1..].parse().unwrap_or(200)).body(path),
        });
    nginx
}

#[test]
fn nginxs_status_stands_where_the_application_gave_none() {
    let closed = Port::reserve();
    let nginx = start(&format!(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {{
             %listen%;
             limit_id zone=z refund=403,502;
             error_page 403 502 /page;
             location /down   {{ proxy_pass http://{}; }}
             location /denied {{ deny all; }}
             location /       {{ proxy_pass http://%upstream%; }}
         }}",
        closed.address()
    ));
    assert_eq!(
        ["/down", "/denied", "/down", "/", "/"].map(|path| nginx.status(path)),
        [502, 403, 502, 200, 429]
    );
}

#[test]
fn a_cached_answer_confirms_no_credential() {
    let nginx = start(
        "proxy_cache_path cache keys_zone=cache:1m;
         limit_id_key $caller authorization ip confirm=64k;
         limit_id_zone $caller zone=z:64k quota=10/1h;
         server {
             %listen%;
             location / { limit_id zone=z; limit_id_confirm $caller; proxy_cache cache; proxy_cache_valid 1h; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(nginx.status(Request::get("/").bearer("real")), 200);
    let invented = (0..100).map(|n| Request::get("/").bearer(&format!("invented{}", n / 11)));
    assert_eq!(nginx.connect().count_status(200, invented), 9);
    assert_eq!(nginx.status(Request::get("/").bearer("real")), 200);
}

/// The application answers with the `grpc-status` in the path: in a trailer, or with `?head` in its
/// headers.
fn grpc_gateway(http: &str, location: &str) -> (Nginx, Port) {
    let port = Port::reserve();
    let nginx = start(&format!(
        "{http}
         server {{ %listen%; location / {{ {location} grpc_pass {0}; }} }}
         server {{
             listen {0} http2;
             default_type application/grpc;
             location ~ ^/(?<code>.*) {{
                 if ($args = head) {{ add_header grpc-status $code; return 200; }}
                 add_trailer grpc-status $code;
                 proxy_pass http://%upstream%/200$is_args;
             }}
         }}",
        port.address()
    ));
    (nginx, port)
}

fn call(path: &str) -> Request {
    Request::post(path, "\0\0\0\0\0").header("Content-Type", "application/grpc")
}

#[test]
fn a_grpc_failure_is_no_success_for_refunds_credentials_or_records() {
    for place in ["", "?head"] {
        let (nginx, _port) = grpc_gateway(
            "limit_id_zone all zone=z:64k quota=2/1h;",
            "limit_id zone=z refund=2xx,503;",
        );
        let client = nginx.connect_http2();
        let is_refused = |code| {
            client
                .send(call(&format!("/{code}{place}")))
                .refused_by()
                .is_some()
        };
        assert_eq!(
            [0, 14, 0, 16, 7, 0].map(is_refused),
            [false, false, false, false, false, true],
            "{place}"
        );

        let (nginx, _port) = grpc_gateway(
            "limit_id_key $caller authorization ip confirm=64k;",
            "limit_id_confirm $caller; add_header Caller $caller;",
        );
        let client = nginx.connect_http2();
        let is_known = |code| {
            client
                .send(call(&format!("/{code}{place}")).bearer("t"))
                .header("Caller")
                .unwrap()
                .starts_with("hash:")
        };
        let known = [16, 5, 0, 5, 16, 5].map(is_known);
        assert_eq!(
            [known[0], known[1], known[3], known[5]],
            [false, false, true, false],
            "{place}"
        );

        let (nginx, _port) = grpc_gateway(
            "limit_id_idempotency_zone all zone=r:1m;",
            "limit_id_idempotency zone=r;",
        );
        let client = nginx.connect_http2();
        for (code, is_recorded) in [(16, false), (8, false), (9, true), (0, true)] {
            let request =
                call(&format!("/{code}{place}")).header("Idempotency-Key", &code.to_string());
            let [_, retry] = [(); 2].map(|()| client.send(&request));
            assert_eq!(
                retry.header("Idempotent-Replayed").is_some(),
                is_recorded,
                "{code}{place}"
            );
        }
    }
}

#[test]
fn a_cost_is_settled_over_a_redirect_to_a_second_upstream() {
    for variable in ["$upstream_http_cost", "$cost"] {
        let nginx = start(&format!(
            "map $upstream_http_cost $cost {{ ~^(\\d+)$ $1; default 1; }}
             limit_id_zone $remote_addr zone=z:64k quota=1000/1h;
             limit_id_headers always;
             server {{
                 %listen%;
                 location /              {{ limit_id zone=z settle={variable}; proxy_pass http://%upstream%; }}
                 location ~ ^/second/(.) {{ internal; proxy_pass http://%upstream%/got-$1; }}
             }}"
        ));
        assert_eq!(nginx.send("/accel").text(), "/got-x");
        assert_eq!(nginx.send("/").remaining("z"), 899, "{variable}");
    }
}

#[test]
fn a_slow_mirror_delays_neither_a_settlement_nor_a_free_slot() {
    for (method, mode) in [("GET", ""), ("GET", "proxy_buffering off;"), ("HEAD", "")] {
        let nginx = start(&format!(
            "limit_id_zone all zone=z:64k quota=300/1h;
             limit_id_zone all zone=slots:64k concurrent=1;
             server {{
                 %listen%;
                 location / {{
                     limit_id zone=z settle=$upstream_http_cost;
                     limit_id zone=slots;
                     mirror /hold;
                     proxy_pass http://%upstream%;
                     {mode}
                 }}
                 location /hold {{ internal; proxy_pass http://%upstream%; }}
             }}"
        ));
        let answers = [(); 4].map(|()| nginx.send(Request::new(method, "/costly")));
        assert_eq!(
            answers.each_ref().map(|it| it.refused_by()),
            [None, None, None, Some("z")],
            "{method} {mode}"
        );
        wait_until("the mirrors", || nginx.upstream().held() == 3);
    }
}

#[test]
fn a_wrong_password_that_nginx_turns_away_is_not_refunded_for_its_error_page() {
    for check in [
        "auth_basic shop; auth_basic_user_file users;",
        "auth_request /401;",
        "auth_request /403;",
    ] {
        for page in ["https://example.com/signin", "=200 /page", "= @page"] {
            let http = format!(
                "limit_id_zone all zone=z:64k quota=3/1h;
                 server {{
                     %listen%;
                     location /in   {{ limit_id zone=z refund=2xx,3xx; {check} error_page 401 403 {page}; empty_gif; }}
                     location /     {{ proxy_pass http://%upstream%; }}
                     location @page {{ proxy_pass http://%upstream%; }}
                 }}"
            );
            let nginx = start(&http);
            assert_eq!(
                nginx.connect().count_status(429, vec!["/in"; 20]),
                17,
                "{check} {page}"
            );
        }
    }
}

#[test]
fn a_grpc_call_with_a_key_outlives_its_clients_deadline() {
    let (nginx, _port) = grpc_gateway(
        "limit_id_idempotency_zone all zone=r:1m;",
        "limit_id_idempotency zone=r;",
    );
    let (client, hurried) = (
        nginx.connect_http2(),
        call("/0").header("grpc-timeout", "300m"),
    );
    client.send(&hurried);
    client.send(hurried.header("Idempotency-Key", "k"));
    let calls = nginx.upstream().requests();
    assert_eq!(
        [0, 1].map(|call| calls[call].headers.get("grpc-timeout")),
        [Some("300m"), Some("24H")]
    );
}
