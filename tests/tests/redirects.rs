//! Internal redirects, subrequests and the order of phases.

use limit_id_tests::{Config, Nginx, Request};

#[test]
fn a_zone_is_charged_once_however_often_the_request_is_redirected() {
    let nginx = Config::new(
        "limit_id_zone $arg_k zone=z:64k quota=2/1h;
         server {
             %listen%;
             root %dir%/site;
             limit_id zone=z;
             location / { index index.html; }
             location /named { try_files /none @app; }
             location /chain { try_files /none /named?$args; }
             location /rewritten { rewrite ^ /chain last; }
             location @app { limit_id zone=z; empty_gif; }
         }",
    )
    .file("site/index.html", "home")
    .start();
    for path in ["/?k=1", "/named?k=2", "/chain?k=3", "/rewritten?k=4"] {
        assert_eq!(nginx.statuses(path, 3), [200, 200, 429], "{path}");
    }
}

#[test]
fn a_limit_that_first_appears_after_a_redirect_applies() {
    let nginx = Nginx::start(
        "limit_id_zone $request_uri zone=outer:64k quota=9/1h;
         limit_id_zone $request_uri zone=inner:64k quota=1/1h;
         server {
             %listen%;
             location /free { try_files /none @app; }
             location /named { limit_id zone=outer; try_files /none @app; }
             location /uri { limit_id zone=outer; try_files /none /app; }
             location @app { limit_id zone=inner; empty_gif; }
             location /app { limit_id zone=inner; empty_gif; }
         }",
    );
    for path in ["/free", "/named", "/uri"] {
        assert_eq!(nginx.status(path), 200, "{path}");
        assert_eq!(nginx.send(path).refused_by(), Some("inner"), "{path}");
    }
}

#[test]
fn a_later_refusal_gives_back_quota_and_keeps_the_rate_charge() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=quota:64k quota=10/1h;
         limit_id_zone $remote_addr zone=rate:64k rate=1r/h;
         limit_id_zone all zone=inner:64k quota=1/1h;
         limit_id_headers always;
         server {
             %listen%;
             limit_id zone=quota;
             limit_id zone=rate burst=9 nodelay;
             location / { try_files /none @app; }
             location @app { limit_id zone=inner; empty_gif; }
             location /probe { empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/", 4), [200, 429, 429, 429]);
    let probe = nginx.send("/probe");
    assert_eq!(probe.remaining("quota"), 8);
    assert_eq!(probe.remaining("rate"), 5);
}

#[test]
fn subrequests_are_not_checked() {
    let nginx = Config::new(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {
             %listen%;
             root %dir%/site;
             location /guarded { auth_request /limited; empty_gif; }
             location /page.html { ssi on; }
             location /limited { limit_id zone=z; proxy_pass http://%upstream%; }
             location /returns { limit_id zone=z; return 200 fine; }
         }",
    )
    .file(
        "site/page.html",
        r#"<!--# include virtual="/limited" -->,<!--# include virtual="/returns" -->"#,
    )
    .start();
    assert_eq!(nginx.statuses("/guarded", 3), [200; 3]);
    assert_eq!(nginx.statuses("/limited", 2), [200, 429]);
    assert_eq!(nginx.status("/guarded"), 200);
    assert_eq!(nginx.send("/page.html").text(), "ok,fine");
}

#[test]
fn limits_run_before_authentication_and_before_the_body_is_read() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server {
             %listen%;
             location / { limit_id zone=z; auth_request /auth; proxy_pass http://%upstream%; }
             location /auth { proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(nginx.status("/"), 200);
    let body_never_sent = Request::new("POST", "/")
        .header("Content-Length", "1000")
        .header("Expect", "100-continue");
    assert_eq!(nginx.status(body_never_sent), 429);
    assert_eq!(nginx.upstream().count(), 2);
}

#[test]
fn stock_limits_beside_ours_still_run() {
    let nginx = Nginx::start(
        "limit_req_zone $remote_addr zone=stock:64k rate=1r/m;
         limit_id_zone all zone=ours:64k quota=9/1h;
         server { %listen%; location / { limit_id zone=ours; limit_req zone=stock; empty_gif; } }",
    );
    assert_eq!(nginx.statuses("/", 2), [200, 503]);
}
