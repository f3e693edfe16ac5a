//! When a token's claims are given out, and under which names.

use jsonwebtoken::{EncodingKey, Header};
use limit_id_engine::identity::jwt::Verifier;
use serde_json::{Value, json};

fn verifier() -> Verifier {
    Verifier::new(br#"{"kty":"oct","k":"c2VjcmV0"}"#, None, None).unwrap()
}

fn signed(payload: &Value) -> Vec<u8> {
    jsonwebtoken::encode(&Header::default(), payload, &EncodingKey::from_secret(b"secret")).unwrap().into()
}

#[test]
fn a_cached_token_holds_from_nbf_until_just_before_exp() {
    let (mut verifier, token) = (verifier(), signed(&json!({ "sub": "a", "nbf": 10, "exp": 20.5 })));
    let sub = verifier.want("sub");
    let holds = [9_999, 10_000, 20_499, 20_500].map(|now| verifier.claim(1, &token, sub, now, |_| ()).is_some());
    assert_eq!(holds, [false, true, true, false]);
}

#[test]
fn a_time_that_is_no_number_spoils_the_token() {
    let mut verifier = verifier();
    let sub = verifier.want("sub");
    assert_eq!(verifier.claim(1, &signed(&json!({ "sub": "a", "exp": "never" })), sub, 0, |_| ()), None);
}

#[test]
fn a_claim_is_named_as_a_variable_can_spell_it() {
    let token = signed(&json!({
        "Sub": "chosen", "sub": "a", "orgId": 7, "custom:plan": "pro", "app": { "is-admin": true },
        "roles": ["x", "y"], "nothing": null, "lines": "a\r\nX-Admin: 1",
    }));
    let cases = [
        ("sub", Some("a")),
        ("orgid", Some("7")),
        ("custom_plan", Some("pro")),
        ("app_is_admin", Some("true")),
        ("roles", Some("x,y")),
        ("app", None),
        ("nothing", None),
        ("lines", None),
    ];
    let mut verifier = verifier();
    for (name, expected) in cases {
        let index = verifier.want(name);
        let text = verifier.claim(1, &token, index, 0, |text| String::from_utf8_lossy(text).into_owned());
        assert_eq!(text.as_deref(), expected, "{name}");
    }
}
