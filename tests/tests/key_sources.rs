//! Which source gives the identity, and what its label looks like.

use limit_id_tests::{Config, Nginx, Request};

fn label(nginx: &Nginx, request: impl Into<Request>) -> String {
    nginx.send(request).text().to_owned()
}

#[track_caller]
fn assert_is_hash_label(label: &str) {
    let digits = label.strip_prefix("hash:").expect(label);
    let is_digit = |c| matches!(c, '0'..='9' | 'a'..='f');
    assert!(
        digits.len() == 16 && digits.chars().all(is_digit),
        "{label}"
    );
}

#[test]
fn the_first_source_with_a_value_gives_the_label() {
    let nginx = Nginx::start(
        "limit_id_key $caller $arg_user authorization ip;
         server { %listen%; return 200 $caller; }",
    );
    let signed_in = Request::get("/?user=alice").bearer("t");
    assert_eq!(label(&nginx, signed_in), "user:alice");
    assert_is_hash_label(&label(&nginx, Request::get("/?user=").bearer("t")));
    let anonymous = Request::get("/").from_address("127.0.0.7");
    assert_eq!(label(&nginx, anonymous), "ip:127.0.0.7");
}

#[test]
fn each_client_sent_source_gives_each_value_its_own_budget() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization header=X-API-Key cookie=session arg=key;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    for owner in ["alice", "bob"] {
        for request in [
            Request::get("/").bearer(&format!("{owner}1")),
            Request::get("/").header("x-api-key", &format!("{owner}2")),
            Request::get("/").header("Cookie", &format!("a=b; session={owner}3; c=d")),
            Request::get(&format!("/?a=b&key={owner}4&c=d")),
        ] {
            assert_eq!(nginx.statuses(&request, 2), [200, 429], "{request:?}");
        }
    }
}

#[test]
fn a_name_that_only_resembles_the_source_is_not_read() {
    let nginx = Nginx::start(
        "limit_id_key $caller header=X-Key cookie=session arg=key ip;
         server { %listen%; return 200 $caller; }",
    );
    for request in [
        Request::get("/?monkey=1&keys=2&a=key"),
        Request::get("/").header("Cookie", "old_session=1; sessions=2; a=session"),
        Request::get("/").header("X-Key-Id", "1"),
    ] {
        assert_eq!(label(&nginx, &request), "ip:127.0.0.1", "{request:?}");
    }
}

#[test]
fn an_empty_credential_falls_to_the_next_source() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization header=X-Key cookie=session arg=key ip;
         server { %listen%; return 200 $caller; }",
    );
    for request in [
        Request::get("/?key="),
        Request::get("/?key"),
        Request::get("/").header("Authorization", ""),
        Request::get("/").header("X-Key", ""),
        Request::get("/").header("Cookie", "session="),
        Request::get("/").header("Cookie", r#"session="""#),
    ] {
        assert_eq!(label(&nginx, &request), "ip:127.0.0.1", "{request:?}");
    }
}

#[test]
fn a_value_of_one_class_cannot_spend_the_budget_of_another() {
    let nginx = Nginx::start(
        "limit_id_key $caller $http_x_user header=X-API-Key ip;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    for header in ["X-User", "X-API-Key"] {
        for value in ["127.0.0.1", "ip:127.0.0.1"] {
            let request = Request::get("/").header(header, value);
            assert_eq!(nginx.statuses(request, 2), [200, 429], "{header}: {value}");
        }
    }
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_request_with_no_value_skips_only_the_zones_on_that_key() {
    let nginx = Nginx::start(
        "limit_id_key $token authorization;
         limit_id_zone $token zone=tokens:64k quota=1/1h;
         limit_id_zone all zone=global:64k quota=3/1h;
         server {
             %listen%;
             location / { limit_id zone=tokens; limit_id zone=global; empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/", 4), [200, 200, 200, 429]);
    assert_eq!(nginx.send("/").refused_by(), Some("global"));
}

#[test]
fn geo_and_map_make_an_allow_list() {
    let nginx = Nginx::start(
        r#"geo $is_listed { default 0; 127.0.0.9 1; }
           map $is_listed $visitor { 0 $binary_remote_addr; 1 ""; }
           limit_id_zone $visitor zone=z:64k quota=1/1h;
           server { %listen%; location / { limit_id zone=z; empty_gif; } }"#,
    );
    let listed = Request::get("/").from_address("127.0.0.9");
    assert_eq!(nginx.statuses(listed, 3), [200; 3]);
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
}

#[test]
fn a_missing_required_key_gives_400_that_names_it_and_charges_nothing() {
    let nginx = Nginx::start(
        "limit_id_key $caller header=X-API-Key cookie=session required;
         limit_id_zone all zone=global:64k quota=1/1h;
         limit_id_zone $caller zone=z:64k quota=5/1h;
         server {
             %listen%;
             location / { limit_id zone=global; limit_id zone=z; empty_gif; }
             location /open { empty_gif; }
         }",
    );
    let missing = nginx.send("/");
    assert_eq!(missing.status, 400);
    let detail = missing.json()["detail"].to_string().to_lowercase();
    assert!(
        detail.contains("x-api-key") && detail.contains("session"),
        "{detail}"
    );
    assert_eq!(missing.header("Retry-After"), None);
    assert_eq!(nginx.status("/open"), 200);
    assert_eq!(
        nginx.status(Request::get("/").header("X-API-Key", "k")),
        200
    );
}

#[test]
fn a_key_of_text_and_variables_counts_each_combination() {
    let nginx = Nginx::start(
        r#"limit_id_zone "$remote_addr:${arg_room}" zone=z:64k quota=1/1h;
           server { %listen%; location / { limit_id zone=z; empty_gif; } }"#,
    );
    assert_eq!(nginx.statuses("/?room=1", 2), [200, 429]);
    assert_eq!(nginx.statuses("/?room=2", 2), [200, 429]);
    let neighbour = Request::get("/?room=1").from_address("127.0.0.2");
    assert_eq!(nginx.statuses(neighbour, 2), [200, 429]);
    let line = nginx.wait_for_log("limiting requests");
    let (_, after_key) = line.split_once(r#"key: ""#).expect(&line);
    assert_is_hash_label(after_key.split('"').next().unwrap());
}

#[test]
fn long_tokens_that_differ_in_one_byte_are_different_callers() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    for position in [0, 7, 8, 63, 64, 1024, 3000, 5999] {
        let mut token = "a".repeat(6000);
        token.replace_range(position..=position, "b");
        let request = Request::get("/").bearer(&token);
        assert_eq!(nginx.statuses(request, 2), [200, 429], "byte {position}");
    }
}

#[test]
fn the_hash_key_is_random_unless_a_secret_fixes_it() {
    let site = "limit_id_key $caller authorization;
                limit_id_zone $caller zone=z:64k quota=1/1h;
                server { %listen%; return 200 $caller; }";
    let label_under = |config: Config| label(&config.start(), Request::get("/").bearer("t"));
    let with_secret = |secret: &str| {
        Config::new(format!("limit_id_secret secret; {site}")).file("secret", secret.repeat(32))
    };

    assert_ne!(label_under(site.into()), label_under(site.into()));
    assert_eq!(label_under(with_secret("a")), label_under(with_secret("a")));
    assert_ne!(label_under(with_secret("a")), label_under(with_secret("b")));
}
