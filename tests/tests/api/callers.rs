//! A look-up finds what a request would, under each example's own kind of key.

use limit_id_tests::{Config, Example, Nginx, Reply, Request, model, token};
use serde_json::{Value, json};

/// With an API that may write.
fn example(name: &str, edits: &[(&str, &str)]) -> Example {
    let api = (
        "%listen%;",
        "%listen%; location /api-of-test/ { limit_id off; limit_id_api write=on; }",
    );
    Example::start_edited(name, &[edits, &[api]].concat())
}

#[track_caller]
fn call(nginx: &Nginx, method: &str, path: &str, body: impl ToString) -> Value {
    let response =
        nginx.send(Request::new(method, &format!("/api-of-test/{path}")).body(body.to_string()));
    assert_eq!(response.status, 200, "{}", response.text());
    response.json()
}

fn look_up(nginx: &Nginx, body: impl ToString) -> Value {
    call(nginx, "POST", "lookup", body)
}

/// Each row as these members, in the order of the alphabet.
fn rows(list: &Value, members: &[&str]) -> Vec<String> {
    let row = |row: &Value| {
        let texts: Vec<_> = members
            .iter()
            .map(|&it| row[it].to_string().replace('"', ""))
            .collect();
        texts.join(" ")
    };
    let mut rows: Vec<_> = list.as_array().unwrap().iter().map(row).collect();
    rows.sort();
    rows
}

fn key_in<'a>(answer: &'a Value, zone: &str) -> &'a Value {
    let mut keys = answer["keys"].as_array().unwrap().iter();
    keys.find(|it| it["zone"] == zone)
        .unwrap_or_else(|| panic!("no {zone} in {answer}"))
}

fn site(lines: &str, limits: &str) -> Config {
    Config::new(format!(
        "{lines}
         server {{
             %listen%;
             location / {{ {limits} proxy_pass http://%upstream%; }}
             location /api-of-test/ {{ limit_id_api write=on; }}
         }}"
    ))
}

#[test]
fn a_token_of_plans_is_its_customer_whom_a_block_then_stops() {
    let Example { nginx, .. } = &example("plans.conf", &[]);
    let text = Example::file("plans.conf");
    let token = text
        .lines()
        .find_map(|it| it.strip_prefix("#   pro="))
        .unwrap();
    let request = Request::get("/").bearer(token);
    let unseen = look_up(nginx, token);
    let label = key_in(&unseen, "daily")["label"].as_str().unwrap();
    assert!(label.starts_with("user:") && label.len() < 40, "{label}");
    assert_eq!(nginx.statuses(&request, 2), [200; 2]);
    for pasted in [token, &format!("Bearer {token}"), label, &label[5..]] {
        let found = look_up(nginx, pasted);
        assert_eq!(
            rows(&found["keys"], &["zone", "label", "spent"]),
            ["burst", "daily"].map(|it| format!("{it} {label} 2"))
        );
    }
    call(nginx, "PUT", &format!("blocks/{label}"), "");
    assert_eq!([nginx.status(&request), nginx.status("/")], [403, 200]);
}

#[test]
fn a_token_that_does_not_verify_is_told_as_that_and_counts_as_no_error() {
    let Example { nginx, .. } = &example("plans.conf", &[]);
    let found = look_up(
        nginx,
        token::forged(&json!({"sub": "a", "aud": "api", "exp": 4_000_000_000u64})),
    );
    assert!(
        found["token_error"].is_string() && found["keys"] == json!([]),
        "{found}"
    );
    assert_eq!(
        rows(&found["unsearched"], &["zone", "needs"]),
        ["burst [$customer]", "daily [$customer]"]
    );
    assert!(!nginx.error_log().contains("did not verify"));
}

#[test]
fn a_banned_address_of_site_is_found_listed_and_forgiven() {
    let site = example("site.conf", &[("delay=20", "nodelay")]);
    let nginx = &site.nginx;
    nginx.upstream().reply_with(|_| Reply::status(404));
    assert_eq!(
        site.run_into_limit(|_| Request::get("/x.php")).1,
        "scanning"
    );
    let found = look_up(nginx, "127.0.0.1");
    assert!(key_in(&found, "scanning")["ban"].is_object());
    assert_eq!(rows(&found["keys"], &["label"]), ["ip:127.0.0.1"; 5]);
    assert_eq!(
        rows(&call(nginx, "GET", "bans", "")["bans"], &["label"]),
        ["ip:127.0.0.1"]
    );
    call(nginx, "DELETE", "zones/scanning/keys/ip:127.0.0.1", "");
    assert_eq!(nginx.status("/"), 404);

    // No zone counts the allow list, or a name.
    for pasted in ["127.0.0.2", "alice"] {
        let found = look_up(nginx, pasted);
        assert_eq!(
            (&found["keys"], rows(&found["unsearched"], &[]).len()),
            (&json!([]), 5)
        );
    }
    call(nginx, "PUT", "blocks/ip:127.0.0.3", "");
    assert_eq!(
        nginx.status(Request::get("/static/a").from_address("127.0.0.3")),
        403
    );
}

#[test]
fn a_locked_out_user_of_login_is_found_with_her_address_and_forgiven() {
    let login = example("login.conf", &[]);
    let nginx = &login.nginx;
    nginx.upstream().reply_with(|_| Reply::status(401));
    let attempt = Request::post("/login", "username=Alice")
        .header("Content-Type", "application/x-www-form-urlencoded");
    assert_eq!(
        login.run_into_limit(|_| attempt.clone()),
        (5, "guesses".into())
    );
    for (pasted, zones) in [
        ("ALICE", &["account"][..]),
        ("127.0.0.1", &["accounts", "attempts", "spraying"]),
    ] {
        let found = look_up(nginx, pasted);
        assert_eq!(rows(&found["keys"], &["zone"]), zones);
        assert!(
            rows(&found["unsearched"], &["zone", "needs"])
                .contains(&"guesses [$address,$account]".into())
        );
    }
    let alone = Request::post("/api-of-test/zones/guesses/lookup", "alice");
    assert_eq!(nginx.status(alone), 400);
    for values in [["127.0.0.1", "alice"], ["Alice", "ip:127.0.0.1"]] {
        let found = look_up(nginx, json!({"values": values}));
        assert_eq!(
            (
                &key_in(&found, "guesses")["remaining"],
                &found["unsearched"]
            ),
            (&json!(0), &json!([]))
        );
    }
    let found = call(
        nginx,
        "POST",
        "zones/guesses/lookup",
        json!({"values": ["alice", "127.0.0.1"]}),
    );
    let label = found["label"].as_str().unwrap();
    assert_eq!(rows(&look_up(nginx, label)["keys"], &["zone"]), ["guesses"]);
    call(nginx, "DELETE", &format!("zones/guesses/keys/{label}"), "");
    assert_eq!(nginx.status(attempt), 401);
}

#[test]
fn each_other_example_finds_its_own_kind_of_key() {
    let mail = Request::post("/signup", "email=a.b@gmail.com")
        .header("Content-Type", "application/x-www-form-urlencoded");
    let get = |path| Request::get(path).bearer("s3cret");
    let chat = model::chat(json!({"model": "small", "max_tokens": 5})).bearer("alice-key");
    for (name, request, pasted, zone) in [
        ("api.conf", get("/api/orders"), "s3cret", "daily"),
        (
            "anonymous.conf",
            Request::get("/search"),
            "127.0.0.1",
            "searches",
        ),
        (
            "behind-proxy.conf",
            get("/").header("X-Forwarded-For", "203.0.113.7"),
            "203.0.113.7",
            "address",
        ),
        ("signup.conf", mail, "AB+x@gmail.com", "inbox"),
        ("llm.conf", chat.clone(), "alice-key", "spend"),
        ("llm.conf", chat, "alice", "spend"),
    ] {
        let Example { nginx, .. } = &example(name, &[]);
        if name == "llm.conf" {
            nginx.upstream().reply_with(model::reply);
        }
        assert_eq!(nginx.status(request), 200, "{name}");
        let found = look_up(nginx, pasted);
        assert!(
            key_in(&found, zone)["seen"] == true && !found.to_string().contains("s3cret"),
            "{name}: {found}"
        );
    }
}

#[test]
fn pasted_text_becomes_no_label_by_being_written_to() {
    let lines = "limit_id_key $user $http_user ip; limit_id_zone $user zone=z:64k quota=9/1h state=saved report_size=64k;";
    let mut nginx = site(lines, "limit_id zone=z;").start();
    for (method, route, body) in [
        ("PUT", "zones/z/keys/ID/override", r#"{"limit": "blocked"}"#),
        ("PUT", "blocks/ID", ""),
    ] {
        let found = look_up(&nginx, "s3cret");
        let answer = call(
            &nginx,
            method,
            &route.replace("ID", key_in(&found, "z")["label"].as_str().unwrap()),
            body,
        );
        assert!(
            answer["seen"] == false && answer["warning"].as_str().unwrap().contains("never seen"),
            "{answer}"
        );
        assert!(!format!("{found}{answer}").contains("s3cret"));
    }
    for list in ["overrides", "blocks", "zones/z/keys"] {
        assert!(!call(&nginx, "GET", list, "").to_string().contains("s3cret"));
    }
    assert_eq!(nginx.status(Request::get("/").header("User", "bob")), 200);
    assert_eq!(
        rows(&look_up(&nginx, "bob")["keys"], &["label", "seen"]),
        ["user:bob true"]
    );
    nginx.stop();
    assert!(!nginx.error_log().contains("s3cret"));
}

#[test]
fn lists_show_an_address_however_the_zone_spells_it() {
    for key in ["$binary_remote_addr", "$remote_addr"] {
        let nginx = site(
            &format!("limit_id_zone {key} zone=z:64k quota=1/1h ban=1h report_size=64k;"),
            "limit_id zone=z;",
        )
        .start();
        assert_eq!(nginx.connect().count_status(429, ["/"; 3]), 2);
        for (path, member) in [
            ("bans", "bans"),
            ("zones/z", "most_refused"),
            ("zones/z/keys", "keys"),
        ] {
            assert_eq!(
                rows(&call(&nginx, "GET", path, "")[member], &["label"]),
                ["ip:127.0.0.1"],
                "{key} {path}"
            );
        }
    }
}

#[test]
fn what_a_map_gives_to_many_is_nobodys_key_to_block() {
    let lines = "limit_id_key $user $http_user;
                 map $user $tier { default free; user:a paid; user:b paid; user:unpaid paid; }
                 limit_id_zone $tier zone=tier:64k quota=9/1h;
                 limit_id_zone $user zone=own:64k quota=9/1h;
                 limit_id_zone $host$binary_remote_addr zone=site:64k quota=9/1h;";
    let nginx = site(
        lines,
        "limit_id zone=tier; limit_id zone=own; limit_id zone=site;",
    )
    .start();
    let status = |name| nginx.status(Request::get("/").header("User", name));
    assert_eq!(["a", "c"].map(status), [200; 2]);
    assert_eq!(rows(&look_up(&nginx, "c")["keys"], &["zone"]), ["own"]);
    assert_eq!(
        rows(&look_up(&nginx, "a")["keys"], &["zone"]),
        ["own", "tier"]
    );
    assert_eq!(look_up(&nginx, "127.0.0.1")["keys"], json!([]));
    for name in ["a", "c", "unpaid"] {
        call(&nginx, "PUT", &format!("blocks/user:{name}"), "");
    }
    assert_eq!(["a", "b", "c", "d"].map(status), [403, 200, 403, 200]);
}

#[test]
fn what_set_or_a_location_gives_is_never_taken_for_unspent() {
    let nginx = Nginx::start(
        "limit_id_key $user $http_user ip;
         limit_id_zone $copy zone=copied:64k quota=9/1h;
         limit_id_zone $tenant:$remote_addr zone=captured:64k quota=9/1h;
         server {
             %listen%;
             location ~ ^/t/(?<tenant>.+) { set $copy $user; limit_id zone=copied; limit_id zone=captured; empty_gif; }
             location /api-of-test/ { limit_id_api write=on; }
         }",
    );
    assert_eq!(
        nginx.status(Request::get("/t/acme").header("User", "a")),
        200
    );
    let found = |body: &str| rows(&look_up(&nginx, body)["keys"], &["zone", "spent"]);
    assert_eq!(found("a"), ["copied 1"]);
    assert_eq!(found("127.0.0.1"), [""; 0]);
    assert_eq!(
        found(r#"{"values": ["acme", "127.0.0.1"]}"#),
        ["captured 1"]
    );
    call(&nginx, "PUT", "blocks/user:b", "");
    assert_eq!(
        nginx.status(Request::get("/t/acme").header("User", "b")),
        403
    );
}

#[test]
fn bad_values_are_refused_and_not_repeated() {
    let nginx = site("limit_id_zone $http_a zone=z:64k quota=9/1h;", "").start();
    for values in [
        json!([]),
        json!("s3cret"),
        json!(["s3cret", ""]),
        json!([1]),
        json!(vec!["s3cret"; 5]),
    ] {
        let answer = nginx.send(Request::post(
            "/api-of-test/lookup",
            json!({"values": values}).to_string(),
        ));
        assert!(
            answer.status == 400 && !answer.text().contains("s3cret"),
            "{values}"
        );
    }
}

#[test]
fn a_pasted_token_is_found_in_its_header_line_cookie_quotes_or_broken_lines() {
    let text = Example::file("plans.conf");
    let token = text
        .lines()
        .find_map(|it| it.strip_prefix("#   pro="))
        .unwrap();
    let (start, end) = token.split_at(60);
    let in_header = example("plans.conf", &[]);
    let in_cookie = example(
        "plans.conf",
        &[("audience=api;", "audience=api token=$cookie_t;")],
    );
    for (Example { nginx, .. }, request, lines) in [
        (
            &in_header,
            Request::get("/").bearer(token),
            [
                format!("Authorization: Bearer {token}"),
                format!("'authorization: Bearer {start}\r\n  {end}'"),
            ],
        ),
        (
            &in_cookie,
            Request::get("/").header("Cookie", &format!("t={token}")),
            [format!("t={token}"), format!("Cookie: a=b; t={token}; c=d")],
        ),
    ] {
        assert_eq!(nginx.status(&request), 200);
        let found = |text: &str| rows(&look_up(nginx, text)["keys"], &["zone", "label", "id"]);
        let expected = found(token);
        assert!(
            expected.len() == 2 && expected[0].contains("user:"),
            "{expected:?}"
        );
        let others = [
            format!("\"{token}\""),
            format!("{start}\n{end}"),
            format!("{start} {end}"),
        ];
        for pasted in lines.iter().chain(&others) {
            assert_eq!(found(pasted), expected, "{pasted}");
        }
    }
}

#[test]
fn a_pasted_credential_is_found_after_a_name_that_is_read_and_is_never_shown() {
    let nginx = &site(
        "limit_id_key $caller $http_x_user header=X-Api-Key cookie=sid ip;
         limit_id_zone $caller zone=z:64k quota=9/1h;",
        "limit_id zone=z;",
    )
    .start();
    let request = Request::get("/").header("X-Api-Key", "s3cret");
    assert_eq!(nginx.status(&request), 200);
    assert_eq!(nginx.status(Request::get("/").header("X-User", "'q'")), 200);
    for (pasted, is_found) in [
        ("x-api-key: s3cret", true),
        ("X-Api-Key: \"s3cret\"", true),
        ("sid=s3cret", true),
        ("s3c\nret", true),
        ("'q'", true),
        ("X-Other: s3cret", false),
        ("X-Api-Key: user:s3cret", false),
        ("X-User: s3cret2", false),
        ("X-Api-Key:", false),
        ("\"\"", false),
    ] {
        let found = look_up(nginx, pasted);
        let is_seen = rows(&found["keys"], &["seen"]).contains(&"true".to_owned());
        assert!(
            is_seen == is_found && !found.to_string().contains("s3cret"),
            "{pasted}: {found}"
        );
    }
    let found = look_up(nginx, "X-Api-Key: s3cret");
    let label = key_in(&found, "z")["label"].as_str().unwrap();
    call(nginx, "PUT", &format!("blocks/{label}"), "");
    assert_eq!(nginx.status(&request), 403);
}
