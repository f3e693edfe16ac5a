//! When a token's claims are given out, and under which names.

use jsonwebtoken::{EncodingKey, Header};
use limit_id_identity::jwt::{Issuer, KeySet, TokenError, Verifier};
use serde_json::{Value, json};
use std::rc::Rc;

/// `issuers` are the lines' names.
fn verifier(claim: &str, leeway: u64, issuers: &[Option<&str>]) -> Verifier {
    let keys = Rc::new(KeySet::parse(br#"{"kty":"oct","k":"c2VjcmV0"}"#, false).unwrap());
    let issuer = |name: &Option<&str>| Issuer {
        name: name.map(Into::into),
        audiences: vec![],
        leeway,
        keys: Some(keys.clone()).into(),
    };
    Verifier::new(
        issuers.iter().map(issuer).collect(),
        (0..issuers.len()).collect(),
        [claim.to_owned()].into(),
    )
}

fn read(verifier: &Verifier, token: &[u8], now: u64) -> Result<Option<String>, TokenError> {
    verifier
        .claim((1, token), 0, now, |text| text.map(Into::into))
        .map_err(|(error, _)| error)
}

fn signed(payload: &Value) -> Vec<u8> {
    jsonwebtoken::encode(
        &Header::default(),
        payload,
        &EncodingKey::from_secret(b"secret"),
    )
    .unwrap()
    .into()
}

#[test]
fn a_cached_token_holds_from_nbf_until_just_before_exp_give_or_take_the_leeway() {
    for leeway in [0, 5000] {
        let (verifier, token) = (
            verifier("sub", leeway, &[None]),
            signed(&json!({ "sub": "a", "nbf": 10, "exp": 20.5 })),
        );
        let errors = [
            9_999 - leeway,
            10_000 - leeway,
            20_499 + leeway,
            20_500 + leeway,
        ]
        .map(|now| read(&verifier, &token, now).err());
        assert_eq!(
            errors,
            [
                Some(TokenError::NotYetValid),
                None,
                None,
                Some(TokenError::Expired)
            ]
        );
    }
}

#[test]
fn a_time_that_is_no_number_spoils_the_token() {
    assert_eq!(
        read(
            &verifier("sub", 0, &[None]),
            &signed(&json!({ "exp": "never" })),
            0
        ),
        Err(TokenError::Malformed)
    );
}

#[test]
fn no_user_of_one_issuer_can_pose_as_anothers() {
    let subject = |(iss, sub)| {
        read(
            &verifier("sub", 0, &[Some("A"), Some("B")]),
            &signed(&json!({"iss": iss, "sub": sub})),
            0,
        )
    };
    let subjects = [("A", "al"), ("B", "al"), ("A", "B#al"), ("A", "A#B#al")]
        .map(|it| subject(it).unwrap().unwrap());
    assert_eq!(subjects, ["al", "B#al", "A#B#al", "A#A#B#al"]);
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
    for (name, expected) in cases {
        assert_eq!(
            read(&verifier(name, 0, &[None]), &token, 0)
                .unwrap()
                .as_deref(),
            expected,
            "{name}"
        );
    }
}
