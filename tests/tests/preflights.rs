//! A browser's CORS preflight spends no quota.

use limit_id_tests::{Nginx, Reply, Request};

fn site() -> Nginx {
    let nginx = Nginx::start(
        "limit_id_key $caller header=X-API-Key arg=key ip;
         limit_id_zone $caller zone=daily:64k quota=2/1h;
         limit_id_zone $remote_addr zone=pace:64k rate=1r/h;
         server {
             %listen%;
             location / { limit_id zone=daily; proxy_pass http://%upstream%; }
             location /here { limit_id zone=daily; return 204; }
             location /paced { limit_id zone=pace; return 204; }
         }",
    );
    nginx.upstream().reply_with(|request| match &*request.path {
        "/text" => Reply::ok(),
        "/chunks" => Reply::ok().chunked(1),
        "/no-chunks" => Reply::ok().body("").chunked(1),
        "/denied" => Reply::status(403).body(""),
        _ => Reply::ok().body(""),
    });
    nginx
}

fn preflight(path: &str) -> Request {
    Request::new("OPTIONS", path)
        .header("Origin", "https://app.example")
        .header("Access-Control-Request-Method", "POST")
}

#[test]
fn one_that_is_answered_without_a_body_gets_its_quota_back() {
    let nginx = site();
    // The zone then knows the key, as the early exit needs.
    assert_eq!(nginx.status("/"), 200);
    for (path, status) in [("/", 200), ("/no-chunks", 200), ("/here", 204)] {
        assert_eq!(nginx.statuses(preflight(path), 3), [status; 3], "{path}");
    }
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    assert_eq!(nginx.statuses(preflight("/paced"), 2), [204, 429]);
}

#[test]
fn any_other_options_request_pays() {
    let nginx = site();
    let requests = [
        preflight("/text"),
        preflight("/chunks"),
        preflight("/denied"),
        preflight("/?key=k"),
        preflight("/").header("X-API-Key", "j"),
        preflight("/").header("Cookie", "a=b"),
        preflight("/").bearer("t"),
        preflight("/").body("{}"),
        Request::new("OPTIONS", "/"),
    ];
    for (index, request) in requests.into_iter().enumerate() {
        let request = request.from_address(&format!("127.0.0.{}", 10 + index));
        assert_eq!(nginx.statuses(request, 3)[2], 429, "{index}");
    }
}
