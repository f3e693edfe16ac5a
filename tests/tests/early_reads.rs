//! A limit that reads a variable before it has its value waits, or fails aloud.

use limit_id_tests::{Nginx, Reply, Request, body, model};
use serde_json::json;

fn site(http: &str, lines: &str) -> Nginx {
    let nginx = Nginx::start(format!(
        "{http}
         server {{
             %listen%;
             location / {{ {lines} proxy_pass http://%upstream%; }}
             location = /auth {{ internal; return 204; }}
         }}"
    ));
    nginx.upstream().reply_with(|_| Reply::ok());
    nginx
}

fn call(model: &str) -> Request {
    model::chat(json!({"model": model, "max_tokens": 10}))
}

#[test]
fn the_model_works_in_a_key_a_plan_a_cost_and_a_condition() {
    let cases = [
        ("$limit_id_llm_model zone=z:64k quota=1/1h", ""),
        ("$is_dear zone=z:64k quota=1/1h", ""),
        ("all zone=z:64k quota=$plan", ""),
        ("all zone=z:64k quota=$tokens unit=tokens", ""),
        ("all zone=z:64k quota=9/1h", "cost=$price"),
        ("all zone=z:64k quota=1/1h", "if=$is_dear"),
    ];
    for (zone, parameters) in cases {
        let nginx = site(
            &format!(
                "map $limit_id_llm_model $plan {{ default off; dear 1/1h; }}
                 map $limit_id_llm_model $tokens {{ default off; dear 20/1h; }}
                 map $limit_id_llm_model $price {{ default 1; dear 5; }}
                 map $limit_id_llm_model $is_dear {{ dear 1; }}
                 limit_id_zone {zone};"
            ),
            &format!("limit_id zone=z {parameters};"),
        );
        nginx.upstream().reply_with(model::reply);
        let statuses = ["dear", "dear", "cheap"].map(|model| nginx.status(call(model)));
        assert_eq!(statuses, [200, 429, 200], "{zone} {parameters}");
    }
}

#[test]
fn a_plan_waits_for_a_key_from_the_body() {
    let nginx = site(
        "limit_id_key $to json=/email;
         map $to $plan { default 1/1h; '' off; }
         limit_id_zone all zone=z:64k quota=$plan;",
        "limit_id zone=z;",
    );
    let request = body::json("/", r#"{"email": "a@x"}"#);
    assert_eq!(nginx.statuses(request, 2), [200, 429]);
}

#[test]
fn a_map_that_was_read_before_authentication_is_read_again() {
    for source in ["$user", "$caller"] {
        let nginx = site(
            &format!(
                "limit_id_key $caller $user;
                 map {source} $plan {{ default 1/1h; '' off; }}
                 limit_id_zone all zone=z:64k quota=$plan after_auth;"
            ),
            "if ($plan = x) { return 403; }
             auth_request /auth; auth_request_set $user alice; limit_id zone=z;",
        );
        assert_eq!(nginx.statuses("/", 2), [200, 429], "{source}");
    }
}

#[test]
fn a_map_that_has_read_nothing_early_keeps_its_first_value() {
    let nginx = Nginx::start(
        "map $uri $first { default $uri; }
         map $user$first $plan { default 9/1h; }
         limit_id_zone all zone=z:64k quota=$plan after_auth;
         server {
             %listen%;
             location / { set $early $user$plan; try_files /none /last; }
             location = /last { return 200 $first; }
             location /guarded { auth_request /last; auth_request_set $user a; limit_id zone=z; }
         }",
    );
    assert_eq!(nginx.send("/start").text(), "/start");
}

#[test]
fn a_value_that_cannot_be_waited_for_gives_500_and_a_log_line() {
    let (body, later) = ("was read before the body", "only after this limit");
    let cases = [
        (
            "set $copy $limit_id_llm_model; limit_id zone=z if=$copy;",
            body,
        ),
        ("set $copy $to; limit_id zone=z if=$copy;", body),
        ("set $copy $to; limit_id zone=copied;", body),
        ("limit_id zone=z if=$limit_id_llm_usd;", later),
        ("limit_id zone=z if=$limit_id_status;", later),
        ("limit_id zone=z if=$limit_id_remaining_z;", later),
    ];
    for (lines, fault) in cases {
        let mut nginx = site(
            "limit_id_key $to json=/model;
             limit_id_zone all zone=z:64k quota=1/1h;
             limit_id_zone $copy zone=copied:64k quota=1/1h;",
            &format!("set $copy ''; {lines}"),
        );
        nginx.allow_fault(fault);
        assert_eq!(nginx.status(call("dear")), 500, "{lines}");
        nginx.wait_for_log(fault);
        assert_eq!(nginx.upstream().count(), 0);
    }
}

#[test]
fn a_later_stage_may_read_what_an_earlier_one_has_left() {
    let nginx = site(
        "limit_id_zone all zone=first:64k quota=9/1h;
         limit_id_zone all zone=second:64k quota=1/1h after_auth;",
        "limit_id zone=first; limit_id zone=second if=$limit_id_remaining_first;",
    );
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_call_that_no_limit_reads_is_still_routed_by_its_model() {
    for buffering in ["on", "off"] {
        let nginx = Nginx::start(format!(
            "map $limit_id_llm_model $backend {{ default %upstream%; }}
             limit_id_zone all zone=z:64k quota=9/1h unit=tokens;
             server {{
                 %listen%;
                 limit_id zone=z if=$http_outside;
                 proxy_request_buffering {buffering};
                 proxy_set_header Model $limit_id_llm_model;
                 location / {{ proxy_pass http://$backend; }}
             }}"
        ));
        assert_eq!(nginx.status(call("dear")), 200);
        assert!(
            nginx
                .error_log()
                .lines_with("limit_id_llm_model")
                .is_empty()
        );
    }
}
