use super::{minted, site, who};
use jsonwebtoken::get_current_timestamp as now;
use limit_id_tests::token::{KEYS, forged, signed};
use limit_id_tests::{Config, Request};
use serde_json::{Value, json};

#[test]
fn every_algorithm_verifies_and_a_weak_key_is_passed_over() {
    let algorithms =
        "HS256 HS384 HS512 RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 EdDSA Ed25519";
    let (keys, tokens) = minted(&algorithms.split(' ').collect::<Vec<_>>());
    let keys = keys.replacen('[', r#"[{"kty": "RSA", "n": "AQAB", "e": "AQAB"},"#, 1);
    let config = site("limit_id_jwt keys=keys audience=api;").file("keys", keys);
    assert!(config.check().unwrap().contains("a key is passed over"));
    let nginx = config.start();
    assert_eq!(
        tokens
            .iter()
            .map(|token| who(&nginx, token))
            .collect::<Vec<_>>(),
        ["user:alice"; 13]
    );
}

#[test]
fn each_failure_has_its_reason() {
    let nginx = site("limit_id_jwt keys=keys issuer=i audience=api audience=app leeway=1m;")
        .file("keys", KEYS)
        .start();
    let claims = |change: Value| {
        let mut claims = json!({"sub": "a", "iss": "i", "aud": "api"})
            .as_object()
            .unwrap()
            .clone();
        claims.extend(change.as_object().unwrap().clone());
        claims.retain(|_, value| !value.is_null());
        Value::from(claims)
    };
    let cases = [
        (json!({"exp": now() - 5, "nbf": now() + 30}), "user:a"),
        (json!({"aud": null, "client_id": "app"}), "user:a"),
        (json!({"aud": "other", "client_id": "app"}), "audience"),
        (json!({"iss": "j"}), "issuer"),
        (json!({"exp": now() - 90}), "expired"),
        (json!({"nbf": now() + 600}), "not_yet_valid"),
    ];
    for (change, expected) in cases {
        assert_eq!(who(&nginx, &signed(&claims(change))), expected);
    }
    let unsigned = format!(
        "eyJhbGciOiJub25lIn0.{}",
        signed(&claims(json!({}))).split_once('.').unwrap().1
    );
    let bad = [forged(&claims(json!({}))), unsigned, "opaque".to_owned()];
    assert_eq!(
        bad.map(|token| who(&nginx, &token)),
        ["signature", "algorithm", "malformed"]
    );
    assert_eq!(nginx.send("/who").text(), "ip:127.0.0.1 ");
}

#[test]
fn two_issuers_share_neither_keys_nor_users_and_a_token_may_be_in_a_cookie() {
    let (keys, tokens) = minted(&["ES256"]);
    let lines = "limit_id_jwt keys=own issuer=own audience=api;
                 limit_id_jwt keys=other issuer=issuer audience=api token=$cookie_session;";
    let nginx = site(lines).file("own", KEYS).file("other", keys).start();
    let by_own_key = |iss, sub| signed(&json!({"sub": sub, "iss": iss, "aud": "api"}));
    let in_cookie = |token: &str| {
        nginx
            .send(Request::get("/who").header("Cookie", &format!("session={token}")))
            .text()
            .to_owned()
    };
    assert_eq!(who(&nginx, &by_own_key("own", "alice")), "user:alice");
    assert_eq!(in_cookie(&tokens[0]), "user:issuer#alice ");
    assert!(in_cookie(&by_own_key("issuer", "alice")).starts_with("ip:"));
    assert_ne!(
        who(&nginx, &by_own_key("own", "issuer#alice")),
        "user:issuer#alice"
    );
}

#[test]
fn a_claim_needs_no_mention_in_the_config_and_many_need_no_larger_hash() {
    let names: Vec<_> = (0..200)
        .map(|n| format!("https_example_com_claims_with_quite_a_long_name_{n}"))
        .collect();
    let config = Config::new(format!(
        "limit_id_jwt keys=keys audience=api;
         server {{
             %listen%;
             location /named {{ set $all ''; {} return 200 $all; }}
             location /page {{ ssi on; ssi_types *; return 200 '<!--# echo var=\"limit_id_jwt_team\" -->'; }}
         }}",
        names.iter().map(|name| format!("set $all $all$limit_id_jwt_{name};")).collect::<String>()
    ));
    let config = config.file("keys", KEYS);
    assert!(!config.check().unwrap().contains("variables_hash"));
    let (nginx, token) = (
        config.start(),
        signed(&json!({"aud": "api", "team": "red", &names[199]: "last"})),
    );
    assert_eq!(
        ["/named", "/page"].map(|it| nginx
            .send(Request::get(it).bearer(&token))
            .text()
            .to_owned()),
        ["last", "red"]
    );
}
