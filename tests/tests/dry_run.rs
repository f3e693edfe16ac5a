//! A dry run counts and logs, and changes nothing that a client sees.

use limit_id_tests::{Nginx, Response};

fn outcome(response: Response) -> (u16, String) {
    let status = response.header("X-Status").unwrap_or_default();
    (response.status, status.to_owned())
}

#[test]
fn a_dry_run_neither_delays_nor_refuses_and_says_what_it_would_do() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k rate=1r/h;
         limit_id_dry_run on;
         server {
             %listen%;
             add_header X-Status $limit_id_status always;
             limit_id zone=z burst=1;
             location / { empty_gif; }
             location /enforced { limit_id_dry_run off; empty_gif; }
         }",
    );
    for status in ["PASSED", "DELAYED_DRY_RUN", "REJECTED_DRY_RUN"] {
        assert_eq!(outcome(nginx.send("/")), (200, status.into()));
    }
    assert_eq!(outcome(nginx.send("/enforced")), (429, "REJECTED".into()));
    nginx.wait_for_log("delaying request, dry run, excess: ");
    nginx.wait_for_log("limiting requests, dry run, excess: ");
}

#[test]
fn a_dry_run_of_concurrency_holds_slots_and_logs() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=slots:64k concurrent=1;
         server {
             %listen%;
             add_header X-Status $limit_id_status;
             location / { limit_id zone=slots dry_run; proxy_pass http://%upstream%; }
         }",
    );
    let mut held = nginx.begin_held("/hold");
    for _ in 0..2 {
        assert_eq!(outcome(nginx.send("/")), (200, "REJECTED_DRY_RUN".into()));
    }
    nginx.wait_for_log(r#"limiting connections, dry run, by zone "slots""#);

    nginx.upstream().release();
    assert_eq!(held.response().status, 200);
    assert_eq!(outcome(nginx.send("/")), (200, "PASSED".into()));
}

#[test]
fn a_dry_run_limit_does_not_change_what_its_neighbour_decides_or_counts() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=trial:64k quota=1/1d;
         limit_id_zone $remote_addr zone=real:64k quota=3/1h;
         server {
             %listen%;
             location / { limit_id zone=trial dry_run; limit_id zone=real; empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/", 4), [200, 200, 200, 429]);
    let refusal = nginx.send("/");
    assert_eq!(refusal.refused_by(), Some("real"));
    assert!(refusal.number("Retry-After") <= 3600);
    assert_eq!(refusal.policy_names("RateLimit"), ["real"]);
    assert!(!refusal.text().contains("trial"));
    nginx.wait_for_log(r#"by zone "trial""#);
}

#[test]
fn a_refused_request_is_not_counted_by_a_dry_run_limit() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=trial:64k quota=2/1h;
         limit_id_zone all zone=real:64k quota=1/1h;
         server {
             %listen%;
             location / { limit_id zone=trial dry_run; limit_id zone=real; empty_gif; }
             location /trial { limit_id zone=trial; empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/", 3), [200, 429, 429]);
    assert_eq!(nginx.statuses("/trial", 2), [200, 429]);
}

#[test]
fn a_dry_run_sends_no_headers() {
    let nginx = Nginx::start(
        "limit_id_zone $remote_addr zone=z:64k quota=1/1h;
         limit_id_headers always legacy;
         server {
             %listen%;
             location /line { limit_id zone=z dry_run; empty_gif; }
             location /block { limit_id zone=z; limit_id_dry_run on; empty_gif; }
             location /return { limit_id zone=z dry_run; return 200 ok; }
         }",
    );
    for path in ["/line", "/line", "/block", "/return"] {
        let response = nginx.send(path);
        let headers = format!("{:?}", response.headers).to_lowercase();
        assert_eq!(response.status, 200);
        assert!(
            !headers.contains("ratelimit") && !headers.contains("retry"),
            "{path}: {headers}"
        );
    }
}

#[test]
fn a_dry_run_passes_a_missing_key_and_too_many_values() {
    let nginx = Nginx::start(
        "limit_id_key $caller arg=k required;
         limit_id_zone $caller zone=trial:64k quota=1/1h;
         limit_id_zone $uri zone=real:64k quota=2/1h;
         server {
             %listen%;
             location /line { limit_id zone=trial dry_run; limit_id zone=real; empty_gif; }
             location /block { limit_id zone=trial; limit_id_dry_run on; empty_gif; }
         }",
    );
    let too_many = (0..65).fold(String::new(), |query, n| query + &format!("k={n}&"));
    for path in ["/line", "/block"] {
        assert_eq!(nginx.status(path), 200);
        assert_eq!(nginx.status(format!("{path}?{too_many}")), 200);
    }
    assert_eq!(nginx.status("/line"), 429);
}

#[test]
fn a_dry_runs_failure_is_counted_once_however_often_the_request_waits() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization required;
         limit_id_zone $caller zone=trial:64k quota=1/1h;
         limit_id_zone all zone=pace:64k rate=2r/s;
         server { %listen%; location / { limit_id zone=trial dry_run; limit_id zone=pace burst=5; empty_gif; } }",
    );
    assert_eq!(nginx.statuses("/", 3), [200; 3]);
    assert_eq!(
        nginx
            .error_log()
            .lines_with("dry run, would answer 400")
            .len(),
        3
    );
}
