//! Looking up and forgiving keys, and the list of the most refused.

use limit_id_tests::{Nginx, Request, assert_counts_down_from};
use serde_json::{Value, json};

fn site(key: &str, zone: &str) -> Nginx {
    Nginx::start(format!(
        "limit_id_key $key {key};
         limit_id_zone {zone} zone=z:64k quota=2/1h;
         server {{
             %listen%;
             location / {{ limit_id zone=z; proxy_pass http://%upstream%; }}
             location /limits/ {{ limit_id_api write=on; }}
         }}"
    ))
}

fn look_up(nginx: &Nginx, body: &str) -> Value {
    nginx
        .send(Request::post("/limits/zones/z/lookup", body))
        .json()
}

fn most_refused(nginx: &Nginx) -> Vec<(String, u64)> {
    let zone = nginx.send("/limits/zones/z").json();
    let entry = |key: &Value| {
        (
            key["label"].as_str().unwrap().to_owned(),
            key["refused"].as_u64().unwrap(),
        )
    };
    zone["most_refused"]
        .as_array()
        .unwrap()
        .iter()
        .map(entry)
        .collect()
}

#[test]
fn a_key_shows_what_it_has_spent_and_when_it_clears() {
    let nginx = Nginx::start(
        "limit_id_key $address ip;
         limit_id_zone $address zone=rate:64k rate=1r/h;
         limit_id_zone $address zone=quota:64k quota=10/1h;
         limit_id_zone $address zone=slots:64k concurrent=5;
         server {
             %listen%;
             location / {
                 limit_id zone=rate burst=9 nodelay; limit_id zone=quota; limit_id zone=slots;
                 proxy_pass http://%upstream%;
             }
             location /limits { limit_id_api write=on; }
         }",
    );
    let _held = [nginx.begin_held("/hold"), nginx.begin_held("/hold")];
    let path = |zone| format!("/limits/zones/{zone}/keys/ip:127.0.0.1");
    for (zone, seconds) in [("rate", 7200), ("quota", 3600)] {
        let key = nginx.send(path(zone)).json();
        assert_eq!(
            (&key["zone"], &key["label"], &key["spent"]),
            (&json!(zone), &json!("ip:127.0.0.1"), &json!(2))
        );
        assert_counts_down_from(seconds, key["clears_in"].as_i64().unwrap());
        let clears_at: jiff::Timestamp = key["clears_at"].as_str().unwrap().parse().unwrap();
        assert_counts_down_from(
            seconds + 1,
            clears_at.as_second() - jiff::Timestamp::now().as_second(),
        );

        assert_eq!(
            nginx.send(Request::new("DELETE", &path(zone))).json()["spent"],
            0
        );
        let key = nginx.send(path(zone)).json();
        assert_eq!(
            (&key["spent"], &key["clears_at"]),
            (&json!(0), &Value::Null)
        );
    }
    assert_eq!(nginx.status(Request::new("DELETE", &path("slots"))), 409);
    assert_eq!(nginx.send(path("slots")).json()["spent"], 2);
}

#[test]
fn forgiving_one_key_leaves_the_others() {
    let nginx = site("$http_x_user", "$key");
    let user = |name| Request::get("/").header("X-User", name);
    nginx.exhaust(user("bob"));
    for (name, in_url) in [
        ("alice", "alice"),
        ("https://idp/a b%", "https%3A%2F%2Fidp%2Fa%20b%25"),
        ("a//keys/", "a//keys/"),
    ] {
        nginx.exhaust(user(name));
        let answer = nginx
            .send(Request::new(
                "DELETE",
                &format!("/limits/zones/z/keys/user:{in_url}"),
            ))
            .json();
        assert_eq!(answer["label"], format!("user:{name}"));
        assert_eq!(nginx.statuses(user(name), 3), [200, 200, 429]);
    }
    assert_eq!(nginx.status(user("bob")), 429);
}

#[test]
fn lookup_finds_a_credential_however_it_was_pasted_and_never_repeats_it() {
    let nginx = site("authorization header=X-API-Key ip", "$key");
    nginx.exhaust(Request::get("/").bearer("s3cret+token=="));
    let (label, _) = &most_refused(&nginx)[0];
    for body in [
        "s3cret+token==",
        "s3cret%2Btoken\n",
        "\u{feff}s3cret+token==\r\n",
        "bearer s3cret+token==",
        label,
    ] {
        let key = look_up(&nginx, body);
        assert_eq!(
            (&key["label"], &key["spent"]),
            (&json!(label), &json!(2)),
            "{body}"
        );
        assert!(!key.to_string().contains("s3cret"));
    }
    assert_eq!(
        nginx
            .send(Request::post("/limits/zones/z/lookup", "s3cret+token").chunked(3))
            .json()["spent"],
        2
    );
    assert_eq!(
        nginx
            .connect_http2()
            .send(Request::post("/limits/zones/z/lookup", "s3cret+token"))
            .json()["spent"],
        2
    );
    assert_eq!(look_up(&nginx, "another")["spent"], 0);
    assert!(!nginx.error_log().contains("s3cret"));
}

#[test]
fn lookup_reads_the_body_as_the_zone_reads_a_request() {
    let get = || Request::get("/");
    let email = Request::post("/", r#"{"to":"a.lice@gmail.com"}"#);
    for (key, zone, request, body, label) in [
        (
            "authorization ip=24/48",
            "$key",
            get(),
            "127.0.0.77",
            "ip:127.0.0.0/24",
        ),
        (
            "$http_x_user authorization",
            "$key",
            get().header("X-User", "al"),
            "al",
            "user:al",
        ),
        (
            "$http_x_user authorization",
            "$key",
            get().header("X-User", "al"),
            "user:al",
            "user:al",
        ),
        (
            "$http_x_user authorization",
            "$key",
            get().bearer("t"),
            "t",
            "hash:",
        ),
        (
            "$http_x_user as=lower",
            "$key",
            get().header("X-User", "Al"),
            "AL",
            "user:al",
        ),
        (
            "header=K",
            "$key",
            get().header("K", "user:password"),
            "user:password",
            "hash:",
        ),
        (
            "json=/to as=email",
            "$key",
            email,
            "Alice <Alice+news@googlemail.com>",
            "hash:",
        ),
        (
            "ip",
            "$http_x_tenant",
            get().header("X-Tenant", "acme"),
            "acme",
            "hash:",
        ),
        (
            "ip",
            "$binary_remote_addr",
            get(),
            "127.0.0.1",
            "ip:127.0.0.1",
        ),
        ("ip", "all", get(), "all", "hash:"),
    ] {
        let nginx = site(key, zone);
        nginx.exhaust(request);
        let found = look_up(&nginx, body);
        assert!(
            found["spent"] == 2 && found["label"].as_str().unwrap().starts_with(label),
            "{key}, {zone}: {found}"
        );
    }
}

#[test]
fn text_that_may_be_a_credential_is_not_repeated_as_the_name_of_a_user() {
    let nginx = site("$http_x_user authorization", "$key");
    for body in ["s3cret", "user:s3cret"] {
        assert!(
            !look_up(&nginx, body).to_string().contains("s3cret"),
            "{body}"
        );
    }
}

#[test]
fn a_connection_serves_on_after_a_head_request_and_an_unread_body() {
    let nginx = site("ip", "$key");
    let mut connection = nginx.connect();
    let head = connection.send(Request::new("HEAD", "/limits/"));
    assert!(head.status == 200 && head.number("Content-Length") > 0 && head.body.is_empty());
    assert_eq!(
        connection
            .send(Request::post("/limits/metrics", vec![b'a'; 30_000]))
            .status,
        405
    );
    assert_eq!(
        connection
            .send(Request::post("/limits/zones/z/lookup", vec![b'a'; 70_000]).chunked(999))
            .status,
        413
    );
    assert_eq!(
        connection
            .send(Request::post("/limits/zones/z/lookup", "::ffff:127.0.0.1"))
            .json()["label"],
        "ip:127.0.0.1"
    );
}

#[test]
fn a_request_that_makes_no_sense_is_told_why() {
    let nginx = site("ip", "$key");
    for (request, status, words) in [
        (Request::get("/limits/other"), 404, "/metrics"),
        (
            Request::get("/limits/zones/y/keys/ip:127.0.0.1"),
            404,
            "no zone",
        ),
        (
            Request::get("/limits/zones/z/keys/s3cret"),
            400,
            "user:, ip: or hash:",
        ),
        (Request::get("/limits/zones/z/lookup"), 405, "POST"),
        (Request::post("/limits/metrics", "x"), 405, "GET"),
        (Request::post("/limits/zones/z/lookup", " \n"), 400, "empty"),
        (
            Request::post("/limits/zones/z/lookup", b"\xff\xfea\0".to_vec()),
            400,
            "UTF-16",
        ),
        (
            Request::post("/limits/zones/z/lookup", "s3cret"),
            400,
            "address",
        ),
        (
            Request::post("/limits/zones/z/lookup", vec![b'a'; 70_000]),
            413,
            "65536",
        ),
    ] {
        let response = nginx.send(&request);
        assert_eq!(
            (response.status, response.header("Content-Type")),
            (status, Some("application/problem+json"))
        );
        assert!(
            response.text().contains(words) && !response.text().contains("s3cret"),
            "{}",
            response.text()
        );
        assert_eq!(response.header("Allow").is_some(), status == 405);
    }
}

#[test]
fn the_most_refused_list_is_ordered_and_bounded() {
    let mut nginx = site("$arg_user", "$key");
    let mut connection = nginx.connect();
    for (user, requests) in [("second", 202), ("first", 402)] {
        connection.count_status(429, (0..requests).map(|_| format!("/?user={user}")));
    }
    assert_eq!(
        connection.count_status(429, (0..300).map(|n| format!("/?user={}", n / 3))),
        100
    );
    nginx.reload();
    let listed = most_refused(&nginx);
    assert_eq!(
        listed[..2],
        [("user:first".into(), 400), ("user:second".into(), 200)]
    );
    assert_eq!(listed.len(), 20);
}

#[test]
fn a_destination_is_listed_only_by_its_hash() {
    let nginx = site("$arg_to as=email", "$key");
    nginx.exhaust("/?to=alice@example.com");
    assert!(!nginx.send("/limits/zones").text().contains("alice"));
    let (label, _) = &most_refused(&nginx)[0];
    assert_eq!(
        nginx.send(format!("/limits/zones/z/keys/{label}")).json()["spent"],
        2
    );
}
