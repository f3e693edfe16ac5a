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
        (
            "set $copy $limit_id_status; limit_id zone=z if=$copy;",
            later,
        ),
        ("set $copy $limit_id_type; limit_id zone=copied;", later),
        (
            "set $copy $limit_id_status; limit_id zone=z if=$mapped;",
            later,
        ),
        (
            "set $a $limit_id_status; set $copy $a; limit_id zone=copied;",
            later,
        ),
        ("set $copy to:$to; limit_id zone=copied;", later),
        (
            "auth_request /auth; auth_request_set $user alice;
             set $copy $user; limit_id zone=copied;",
            later,
        ),
        (
            "limit_id_idempotency zone=orders; limit_id zone=pace if=$limit_id_idempotency;",
            later,
        ),
    ];
    for (lines, fault) in cases {
        let mut nginx = site(
            "limit_id_key $to json=/model;
             limit_id_zone all zone=z:64k quota=1/1h;
             limit_id_idempotency_zone all zone=orders:1m;
             map $copy $mapped { PASSED 1; }
             limit_id_zone all zone=pace:64k rate=1r/h;
             limit_id_zone $copy zone=copied:64k quota=1/1h;",
            &format!("set $copy ''; {lines}"),
        );
        nginx.allow_fault(fault);
        let request = call("dear").header("Idempotency-Key", "1");
        assert_eq!(nginx.status(request), 500, "{lines}");
        nginx.wait_for_log(fault);
        assert_eq!(nginx.upstream().count(), 0);
    }
}

#[test]
fn a_copy_of_a_required_key_is_required_too() {
    for (counted, lines) in [
        ("$copy", "set $copy $key;"),
        ("$copy", "set $copy $host:$key;"),
        (
            "$mapped",
            "set $copy $key; if ($mapped = x) { return 403; }",
        ),
    ] {
        let nginx = site(
            &format!(
                "limit_id_key $key header=X-Key required;
                 map $copy $mapped {{ default $copy; }}
                 limit_id_zone {counted} zone=z:64k quota=1/1h;"
            ),
            &format!("{lines} limit_id zone=z;"),
        );
        let missing = nginx.send("/");
        assert_eq!(missing.status, 400, "{lines}");
        assert!(missing.text().contains("X-Key"));
        let request = Request::get("/").header("X-Key", "a");
        assert_eq!(nginx.statuses(request, 2), [200, 429], "{lines}");
    }
}

#[test]
fn a_copy_that_no_limit_reads_or_that_is_set_again_does_no_harm() {
    let nginx = site(
        "limit_id_key $key header=X-Key required;
         limit_id_zone $copy zone=z:64k quota=1/1h;",
        "set $shown <$key$limit_id_status>; add_header Shown $shown always;
         set $arg_a <$key>; add_header Argument $arg_a always;
         if ($key = x$key) { return 403; }
         set $copy $key; set $copy $arg_k; limit_id zone=z;",
    );
    let free = nginx.send("/?a=1");
    assert_eq!(free.status, 200);
    assert_eq!(
        [free.header("Shown"), free.header("Argument")],
        [Some("<>"); 2]
    );
    assert_eq!(nginx.statuses("/?k=1", 2), [200, 429]);
}

#[test]
fn a_limit_waits_for_what_its_map_reads_of_the_authentication() {
    for (zone, parameters) in [
        ("$name zone=z:64k quota=1/1h", ""),
        ("$caller zone=z:64k quota=1/1h", ""),
        ("all zone=z:64k quota=$plan", ""),
        ("all zone=z:64k quota=1/1h", "if=$is_alice"),
    ] {
        for before in [
            "",
            "set $user nobody; if ($host = $name$plan$is_alice) { return 403; }",
        ] {
            let nginx = site(
                &format!(
                    "map $user $name {{ default $user; '' nobody; }}
                     map $user $plan {{ alice 1/1h; bob off; }}
                     map $user $is_alice {{ alice 1; }}
                     limit_id_key $caller $name ip;
                     limit_id_zone {zone};"
                ),
                &format!(
                    "{before} auth_request /auth; auth_request_set $user $http_x_user;
                     limit_id zone=z {parameters};"
                ),
            );
            let status = |user| nginx.status(Request::get("/").header("X-User", user));
            let statuses = ["alice", "alice", "bob"].map(status);
            assert_eq!(statuses, [200, 429, 200], "{zone} {parameters} {before}");
            assert!(nginx.error_log().lines_with("limit_id: ").is_empty());
        }
    }
}

#[test]
fn a_limit_whose_map_needs_no_authentication_still_protects_it() {
    let nginx = Nginx::start(
        "map $remote_addr $outsider { default $remote_addr; }
         limit_id_zone $outsider zone=z:64k quota=1/1h;
         server {
             %listen%;
             location / { auth_request /auth; auth_request_set $user a; limit_id zone=z; empty_gif; }
             location = /auth { internal; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    assert_eq!(nginx.upstream().count(), 1);
}

#[test]
fn a_copy_that_is_made_after_the_authentication_has_its_value() {
    let nginx = Nginx::start(
        "limit_id_zone $copy zone=z:64k quota=1/1h;
         server {
             %listen%;
             auth_request /auth;
             auth_request_set $user $http_x_user;
             location / { set $user ''; try_files /none @app; }
             location @app { set $copy $user; limit_id zone=z; empty_gif; }
             location = /auth { internal; return 204; }
         }",
    );
    let alice = Request::get("/").header("X-User", "alice");
    assert_eq!(nginx.statuses(alice, 2), [200, 429]);
    assert_eq!(nginx.statuses("/", 2), [200, 200]);
}

#[test]
fn a_key_waits_for_the_body_that_its_map_reads() {
    for answer in ["proxy_pass http://%upstream%;", "return 200;"] {
        let nginx = Nginx::start(format!(
            "limit_id_key $to json=/email as=email;
             map $arg_test $counted {{ default $to; 1 ''; }}
             limit_id_zone $counted zone=z:64k quota=1/1h;
             server {{ %listen%; location / {{ limit_id zone=z; {answer} }} }}"
        ));
        let to = |emails| nginx.status(body::json("/", format!(r#"{{"email": {emails}}}"#)));
        let bodies = [r#""a@x""#, r#""A@x""#, r#""b@x""#, r#"["c@x", "b@x"]"#, "["];
        assert_eq!(bodies.map(to), [200, 429, 200, 429, 400], "{answer}");
        assert_eq!(nginx.status(body::json_email("/?test=1", "a@x")), 200);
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

/// nginx does not clear the padding after a `rewrite`'s text. With the text's last byte, what an
/// earlier configuration has left there can look like the address of an instruction.
#[test]
fn watching_for_copies_leaves_the_text_of_a_rewrite_alone() {
    let sets = "set $a 1;".repeat(40);
    let locations = String::from_iter((0..500).map(|n| format!("location /{n} {{ {sets} }}\n")));
    let mut nginx = Nginx::start(format!("server {{ %listen%; {locations} }}"));
    nginx.reload();
    let mut rewrites = Vec::new();
    for (n, last) in (16..=240).step_by(16).cycle().take(3000).enumerate() {
        let text = [&b"'/1234567"[..], &[last], b"'"].concat();
        rewrites.extend(format!("location = /{n} {{ rewrite ^ ").bytes());
        rewrites.extend([&text, &b"; if ($uri != "[..], &text].concat());
        rewrites.extend(b") { return 409; } return 204; }\n");
    }
    std::fs::write(nginx.dir().join("rewrites.conf"), rewrites).unwrap();
    nginx.reload_with(
        "map $arg_k $k { default $arg_k; }
         limit_id_zone $k zone=z:64k rate=1r/s;
         server { %listen%; location /limited { limit_id zone=z; } include rewrites.conf; }",
    );
    let paths = (0..3000).map(|n| format!("/{n}"));
    assert_eq!(nginx.connect().count_status(204, paths), 3000);
}
