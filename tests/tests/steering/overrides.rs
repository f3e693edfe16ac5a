use super::{http, in_both, passed, rows, set, start, succeed, user, write};
use limit_id_tests::{Config, Nginx, Request, assert_counts_down_from, model, wait_until};
use serde_json::json;

#[test]
fn an_override_replaces_one_keys_limit_or_plan_and_what_was_spent_stays() {
    for limit in ["2/1h", "$plan", "2/1h sliding"] {
        in_both(&format!("64k quota={limit}"), "limit_id zone=z;", |nginx| {
            assert_eq!(passed(nginx, user("a")), 2);
            assert_eq!(set(nginx, "a", json!({"limit": "5/1h"}))["remaining"], 3);
            assert_eq!((passed(nginx, user("a")), passed(nginx, user("b"))), (3, 2));
            let [a, b] = ["a", "b"].map(|name| nginx.send(user(name)).json()["detail"].to_string());
            assert!(
                a.contains("5 an hour") && b.contains("2 an hour"),
                "{a} {b}"
            );
            set(nginx, "a", json!({"limit": "off"}));
            assert_eq!(passed(nginx, user("a")), 12);
            assert_eq!(
                succeed(nginx, write("DELETE", "a", "/override", ""))["override"],
                json!(null)
            );
            assert_eq!(
                (
                    passed(nginx, user("a")),
                    rows(nginx, "overrides", &[]).len()
                ),
                (0, 0)
            );
        });
    }
}

#[test]
fn a_rate_keeps_the_lines_burst_unless_it_has_its_own() {
    in_both(
        "64k rate=1r/h",
        "limit_id zone=z burst=2 nodelay;",
        |nginx| {
            set(nginx, "a", json!({"limit": "2r/h"}));
            set(nginx, "b", json!({"limit": "2r/h", "burst": 7}));
            assert_eq!(["a", "b"].map(|name| passed(nginx, user(name))), [3, 8]);
            assert_counts_down_from(1800, nginx.send(user("a")).number("Retry-After"));
        },
    );
}

#[test]
fn a_key_may_have_more_slots_also_in_a_queue() {
    in_both("1m concurrent=1", "limit_id zone=z queue=50ms;", |nginx| {
        set(nginx, "a", json!({"limit": 2}));
        let _held = ["a", "a", "b"]
            .map(|name| nginx.begin_held(Request::get("/hold").header("User", name)));
        assert_eq!(["a", "b"].map(|name| nginx.status(user(name))), [429, 429]);
    });
}

#[test]
fn a_blocked_key_gets_403_whatever_its_plan_and_is_charged_nothing() {
    in_both("64k quota=$plan", "limit_id zone=z;", |nginx| {
        set(
            nginx,
            "a",
            json!({"limit": "blocked", "note": "leaked \"key\"\n"}),
        );
        let refusal = nginx.send(user("a").header("Plan", "free"));
        let said = [
            "X-RateLimit-Type",
            "X-RateLimit-Name",
            "Type",
            "Retry-After",
        ]
        .map(|name| refusal.header(name));
        assert_eq!(
            (refusal.status, said),
            (403, [Some("blocked"), Some("z"), Some("blocked"), None])
        );
        assert!(refusal.json()["limit_type"] == "blocked" && !refusal.text().contains("leaked"));
        nginx.wait_for_log(r#"limit to "blocked" in the zone "z", note: "leaked \x22key\x22\x0A", client: 127.0.0.1"#);
        assert!(
            nginx
                .send("/limits/metrics")
                .text()
                .contains("rejected_total{zone=\"z\",cause=\"blocked\"} 1\n")
        );
        let grpc = nginx.connect_http2().send(
            Request::post("/", "")
                .header("user", "a")
                .header("content-type", "application/grpc"),
        );
        assert_eq!(grpc.header("grpc-status"), Some("7"));

        set(nginx, "a", json!({"limit": "blocked", "ttl": "2s"}));
        std::thread::sleep(std::time::Duration::from_secs(
            nginx.send(user("a")).number("Retry-After") as u64,
        ));
        assert_eq!(passed(nginx, user("a")), 2);
    });
}

#[test]
fn a_dry_run_only_notes_a_block() {
    let nginx = start("64k quota=2/1h", "limit_id zone=z dry_run;");
    set(&nginx, "a", json!({"limit": "blocked"}));
    assert_eq!(nginx.status(user("a")), 200);
    nginx.wait_for_log("would answer 403: The key is blocked");
}

#[test]
fn a_blocked_key_gets_no_replay() {
    let http = http(
        "64k quota=9/1h",
        "limit_id zone=z; limit_id_idempotency zone=orders;",
    );
    let nginx = Nginx::start(format!(
        "limit_id_idempotency_zone $caller zone=orders:1m; {http}"
    ));
    let order = Request::post("/", "x")
        .header("User", "a")
        .header("Idempotency-Key", "1");
    assert_eq!(nginx.statuses(&order, 2), [200, 200]);
    set(&nginx, "a", json!({"limit": "blocked"}));
    assert_eq!(nginx.status(&order), 403);
}

#[test]
fn nor_does_a_blocked_key_from_the_body() {
    let nginx = Nginx::start(
        "
         limit_id_key $caller json=/name;
         limit_id_zone $caller zone=z:64k quota=9/1h;
         limit_id_idempotency_zone $http_user zone=orders:1m;
         server {
             %listen%;
             add_header Label $caller;
             location / { limit_id zone=z; limit_id_idempotency zone=orders; proxy_pass http://%upstream%; }
             location /limits/ { limit_id_api write=on; }
         }",
    );
    let order = limit_id_tests::body::json("/", r#"{"name": "a"}"#)
        .header("User", "u")
        .header("Idempotency-Key", "1");
    let label = nginx.send(&order).header("Label").unwrap().to_owned();
    assert_eq!(nginx.status(&order), 200);
    let path = format!("/limits/zones/z/keys/{label}/override");
    succeed(
        &nginx,
        Request::new("PUT", &path).body(r#"{"limit": "blocked"}"#),
    );
    assert_eq!(nginx.status(&order), 403);
}

#[test]
fn amounts_are_in_the_zones_unit() {
    let prices = r#"{"default": {"input_cost_per_token": 0.01, "output_cost_per_token": 0.01}}"#;
    let http = http(
        "64k quota=0.17/1h unit=usd report_size=64k",
        "limit_id zone=z; limit_id_llm prices=prices;",
    );
    let nginx = Config::new(http).file("prices", prices).start();
    nginx.upstream().reply_with(model::reply);
    let call = |name| model::chat(json!({"max_tokens": 5})).header("User", name);
    set(&nginx, "a", json!({"limit": "0.34/1h"}));
    set(&nginx, "c", json!({"limit": "off"}));
    assert_eq!(
        succeed(&nginx, write("POST", "b", "/credit", r#"{"amount": 0.34}"#))["remaining"],
        0.51
    );
    assert_eq!(
        ["a", "b", "c"].map(|name| passed(&nginx, call(name))),
        [2, 3, 12]
    );
    assert_eq!(
        rows(&nginx, "zones/z/keys", &["spent", "limit", "credit"]),
        ["2.04 off 0.0", "0.51 0.17/1h 0.34", "0.34 0.34/1h 0.0"]
    );
}

#[test]
fn a_bad_body_names_its_field_and_changes_nothing() {
    let nginx = start(
        "64k quota=2/1h",
        "limit_id zone=z; location /read/ { limit_id_api; }",
    );
    let long_note = json!({"limit": "off", "note": "n".repeat(1001)}).to_string();
    for (route, body, words) in [
        ("/override", "{}", "limit"),
        ("/override", r#"{"limit": "5r/s"}"#, "limit"),
        ("/override", r#"{"limit": true}"#, "limit"),
        (
            "/override",
            r#"{"limit": "off", "limit": "blocked"}"#,
            "duplicate field `limit`",
        ),
        ("/override", r#"{"limit": "9/day", "burst": 1}"#, "burst"),
        ("/override", r#"{"limit": "off", "ttl": "soon"}"#, "ttl"),
        ("/override", r#"{"limit": "off", "ttl": 0}"#, "ttl"),
        ("/override", r#"{"limit": "off", "tll": "1h"}"#, "tll"),
        ("/override", &long_note, "note"),
        ("/override", r#"["off"]"#, "JSON object"),
        (
            "/override",
            &format!("{{\"limit\":{}", "[".repeat(9999)),
            "cannot be read",
        ),
        ("/credit", r#"{"amount": 0}"#, "amount"),
        ("/credit", r#"{"amount": 0.5}"#, "amount"),
        ("/credit", r#"{"amount": 1e300}"#, "amount"),
    ] {
        let response = nginx.send(write(
            if route == "/credit" { "POST" } else { "PUT" },
            "a",
            route,
            body,
        ));
        assert!(
            response.status == 400 && response.json()["detail"].as_str().unwrap().contains(words),
            "{}",
            response.text()
        );
    }
    let off = r#"{"limit": "off"}"#;
    assert_eq!(
        nginx.status(write("PUT", "a", "/override", off).header("Origin", "http://other.example")),
        403
    );
    assert_eq!(
        nginx.status(
            Request::new("PUT", "/read/zones/z/keys/user:a/override")
                .body(off)
                .header("User", "b")
        ),
        403
    );
    assert_eq!(passed(&nginx, user("a")), 2);
    succeed(
        &nginx,
        write(
            "PUT",
            "a%2Fcredit",
            "/override",
            format!("\u{feff}{off}\r\n"),
        )
        .chunked(3),
    );
    assert_eq!(rows(&nginx, "overrides", &["label"]), ["user:a/credit"]);
}

#[test]
fn a_full_book_answers_507_and_forgets_nothing_in_a_flood() {
    in_both("32k quota=1/1h", "limit_id zone=z;", |nginx| {
        let (mut connection, blocked) = (nginx.connect(), |n| {
            write("PUT", n, "/override", r#"{"limit": "blocked"}"#)
        });
        let count = (0..)
            .take_while(|&n| connection.send(blocked(n)).status == 200)
            .count();
        assert!(
            (200..800).contains(&count) && nginx.status(blocked(count)) == 507,
            "{count}"
        );
        assert!(
            nginx
                .send("/limits/metrics")
                .text()
                .contains("limit_id_overrides_no_room_total{zone=\"z\"} 2\n")
        );
        assert_eq!(
            connection.count_status(403, (0..4000).rev().map(user)),
            count
        );
        set(nginx, "0", json!({"limit": "blocked", "ttl": "1ms"}));
        wait_until("the room of an ended override", || {
            nginx.status(blocked(count)) == 200
        });
    });
}

#[test]
fn a_block_holds_for_a_credential_that_is_not_confirmed() {
    for (sources, line) in [
        ("authorization ip", ""),
        ("authorization", ""),
        ("authorization ip", "cost=$is_one"),
    ] {
        let nginx = Nginx::start(format!(
            "limit_id_key $caller {sources} confirm=1m;
             limit_id_zone $caller zone=z:1m quota=9/1h;
             map $host $is_one {{ default 1; }}
             server {{
                 %listen%;
                 location / {{ limit_id zone=z {line}; limit_id_confirm $caller; empty_gif; }}
                 location /limits/ {{ limit_id_api write=on; }}
             }}"
        ));
        let id =
            succeed(&nginx, Request::post("/limits/lookup", "leaked"))["keys"][0]["id"].clone();
        let path = format!("/limits/zones/z/keys/{}/override", id.as_str().unwrap());
        succeed(
            &nginx,
            Request::new("PUT", &path).body(r#"{"limit": "blocked"}"#),
        );
        assert_eq!(
            ["leaked", "other"].map(|it| nginx.status(Request::get("/").bearer(it))),
            [403, 200]
        );
    }
}

#[test]
fn a_block_on_an_idle_address_ends_however_the_zone_spells_it() {
    for key in ["$remote_addr", "$binary_remote_addr"] {
        let nginx = Nginx::start(format!(
            "limit_id_zone {key} zone=z:1m quota=9/1h;
             server {{ %listen%; location / {{ limit_id zone=z; empty_gif; }} location /limits/ {{ limit_id_api write=on; }} }}"
        ));
        let path = "/limits/zones/z/keys/ip:127.0.0.1/override";
        succeed(
            &nginx,
            Request::new("PUT", path).body(r#"{"limit": "blocked"}"#),
        );
        assert_eq!(nginx.status("/"), 403);
        succeed(&nginx, Request::new("DELETE", path));
        assert_eq!(
            (nginx.status("/"), rows(&nginx, "overrides", &[]).len()),
            (200, 0)
        );
    }
}
