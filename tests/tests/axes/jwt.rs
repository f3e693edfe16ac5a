//! A bearer token's claims identify a caller only if the token verifies.

use std::io::Write;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp as now};
use limit_id_tests::token::{KEYS, forged, signed};
use limit_id_tests::{Config, Nginx, Request, wait_until};
use serde_json::{Value, json};

const ADDRESS: &str = "ip:127.0.0.1";

fn config(keys: &str, parameters: &str) -> Config {
    Config::new(format!(
        "limit_id_jwt keys=keys {parameters};
         limit_id_key $caller $limit_id_jwt_sub ip;
         limit_id_zone $caller zone=user:64k quota=2/1h;
         server {{
             %listen%;
             location / {{ limit_id zone=user; proxy_pass http://%upstream%; }}
             location /label {{ return 200 $caller; }}
             location /claims {{ return 200 $limit_id_jwt_org_id|$limit_id_jwt_roles|$limit_id_jwt_absent; }}
         }}"
    ))
    .file("keys", keys)
}

fn label(nginx: &Nginx, token: &str) -> String {
    nginx
        .send(Request::get("/label").bearer(token))
        .text()
        .to_owned()
}

fn alice() -> Value {
    json!({ "sub": "alice" })
}

fn openssl(arguments: &str, input: &str) -> Vec<u8> {
    let mut command = Command::new("openssl");
    command
        .args(arguments.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().expect("openssl");
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

/// A fresh key, as PEM.
struct KeyPair(String);

impl KeyPair {
    fn generate(kind: &str) -> Self {
        Self(String::from_utf8(openssl(&format!("genpkey -algorithm {kind}"), "")).unwrap())
    }

    fn derive(&self, arguments: &str) -> String {
        String::from_utf8(openssl(arguments, &self.0)).unwrap()
    }

    fn public(&self) -> String {
        self.derive("pkey -pubout")
    }

    /// In base64url, `length` bytes of the public key's DER, which start `back` bytes before its
    /// end.
    fn number(&self, back: usize, length: usize) -> String {
        let der = openssl("pkey -pubout -outform DER", &self.0);
        URL_SAFE_NO_PAD.encode(&der[der.len() - back..][..length])
    }

    fn sign(&self, alg: Algorithm, kid: Option<&str>) -> String {
        let pem = self.0.as_bytes();
        let key = EncodingKey::from_rsa_pem(pem)
            .or(EncodingKey::from_ec_pem(pem))
            .or(EncodingKey::from_ed_pem(pem));
        jsonwebtoken::encode(
            &Header {
                kid: kid.map(String::from),
                ..Header::new(alg)
            },
            &alice(),
            &key.unwrap(),
        )
        .unwrap()
    }
}

#[test]
fn two_users_behind_one_address_have_a_budget_each_whatever_their_tokens() {
    let nginx = config(KEYS, "").workers(2).start();
    let send = |(user, serial)| {
        nginx.status(Request::get("/").bearer(&signed(&json!({ "sub": user, "jti": serial }))))
    };
    assert_eq!(
        [
            ("alice", 1),
            ("alice", 2),
            ("alice", 3),
            ("bob", 1),
            ("bob", 1)
        ]
        .map(send),
        [200, 200, 429, 200, 200]
    );
    assert_eq!(nginx.status("/"), 200);
}

#[test]
fn a_token_that_does_not_verify_falls_to_the_next_source() {
    let nginx = config(KEYS, "").start();
    let good = signed(&alice());
    let [header, payload, signature] = good.split('.').collect::<Vec<_>>()[..] else {
        panic!()
    };
    let encode = |value: Value| URL_SAFE_NO_PAD.encode(value.to_string());
    assert_eq!(label(&nginx, &good), "user:alice");
    let bad = [
        forged(&alice()),
        signed(&json!({ "sub": "alice", "exp": now() - 60 })),
        signed(&json!({ "sub": "alice", "nbf": now() + 3600 })),
        format!("{}.{payload}.", encode(json!({ "alg": "none" }))),
        format!("{header}.{payload}."),
        format!("{header}.{}.{signature}", encode(json!({ "sub": "bob" }))),
        "..".into(),
        "opaque".into(),
    ];
    for token in bad.iter().chain(&bad) {
        assert_eq!(label(&nginx, token), ADDRESS, "{token}");
    }
    assert_eq!(
        bad[..3]
            .iter()
            .map(|token| nginx.status(Request::get("/").bearer(token)))
            .collect::<Vec<_>>(),
        [200, 200, 429]
    );
    assert_eq!(
        nginx.status(Request::get("/").header("Authorization", &format!("bearer  {good}"))),
        200
    );
}

#[test]
fn a_cached_token_stops_at_its_expiry() {
    let nginx = config(KEYS, "").start();
    let mut token = String::new();
    wait_until("a short-lived token to be used in time", || {
        token = signed(&json!({ "sub": "alice", "exp": now() + 2 }));
        label(&nginx, &token) == "user:alice"
    });
    wait_until("the token to expire", || label(&nginx, &token) == ADDRESS);
}

#[test]
fn issuer_and_audience_must_match_when_given() {
    let nginx = config(KEYS, "issuer=https://id.example audience=api").start();
    let verifies = |(iss, aud): (Value, Value)| {
        label(
            &nginx,
            &signed(&json!({ "sub": "a", "iss": iss, "aud": aud })),
        ) != ADDRESS
    };
    let issuer = || json!("https://id.example");
    assert_eq!(
        [(issuer(), json!("api")), (issuer(), json!(["web", "api"]))].map(verifies),
        [true; 2]
    );
    let others = [
        (issuer(), json!("web")),
        (issuer(), Value::Null),
        (json!("x"), json!("api")),
        (Value::Null, json!("api")),
    ];
    assert_eq!(others.map(verifies), [false; 4]);
}

#[test]
fn any_claim_is_a_variable() {
    let token = signed(&json!({ "org": { "id": 7 }, "roles": ["a", "b"] }));
    assert_eq!(
        config(KEYS, "")
            .start()
            .send(Request::get("/claims").bearer(&token))
            .text(),
        "7|a,b|"
    );
}

#[test]
fn each_algorithm_verifies_from_pem_a_certificate_and_a_jwks() {
    let [rsa, ec, ed] = [
        "RSA -pkeyopt rsa_keygen_bits:2048",
        "EC -pkeyopt group:P-256",
        "ED25519",
    ]
    .map(KeyPair::generate);
    let jwks = json!({ "keys": [
        { "kty": "RSA", "use": "enc", "alg": "RSA-OAEP", "n": "AQAB", "e": "AQAB" },
        { "kty": "EC", "crv": "P-521" },
        { "kty": "RSA", "alg": "RS256", "kid": "r", "n": rsa.number(261, 256), "e": "AQAB" },
        { "kty": "EC", "crv": "P-256", "x": ec.number(64, 32), "y": ec.number(32, 32) },
        { "kty": "OKP", "crv": "Ed25519", "kid": "e", "x": ed.number(32, 32) },
    ]});
    let pairs = [&rsa, &ec, &ed];
    let certificates = pairs
        .map(|pair| pair.derive("req -x509 -key /dev/stdin -subj /CN=test"))
        .concat();
    let pkcs1_first = rsa.derive("rsa -RSAPublicKey_out") + &ec.public() + &ed.public();
    let tokens = [
        rsa.sign(Algorithm::RS256, Some("r")),
        ec.sign(Algorithm::ES256, Some("any")),
        ed.sign(Algorithm::EdDSA, None),
    ];
    let public_key_as_secret = jsonwebtoken::encode(
        &Header::default(),
        &alice(),
        &EncodingKey::from_secret(rsa.public().as_bytes()),
    );
    let bad = [
        public_key_as_secret.unwrap(),
        KeyPair::generate("ED25519").sign(Algorithm::EdDSA, None),
    ];

    let by_key_id = json!({ "r": rsa.derive("req -x509 -key /dev/stdin -subj /CN=test") });
    assert_eq!(
        label(&config(&by_key_id.to_string(), "").start(), &tokens[0]),
        "user:alice"
    );

    for keys in [
        format!("{jwks:#}"),
        pairs.map(KeyPair::public).concat(),
        certificates,
        pkcs1_first,
    ] {
        let as_saved_on_windows = format!("\u{FEFF}{}", keys.replace('\n', "\r\n"));
        let nginx = config(&as_saved_on_windows, "").start();
        assert_eq!(
            tokens.each_ref().map(|token| label(&nginx, token)),
            ["user:alice"; 3],
            "{keys}"
        );
        assert_eq!(
            bad.each_ref().map(|token| label(&nginx, token)),
            [ADDRESS; 2],
            "{keys}"
        );
    }
}

#[test]
fn a_reload_takes_new_keys_and_forgets_what_the_old_ones_verified() {
    let mut nginx = config(KEYS, "").start();
    assert_eq!(label(&nginx, &signed(&alice())), "user:alice");
    let rotated = KeyPair::generate("ED25519");
    nginx.reload_with(config(&rotated.public(), ""));
    assert_eq!(
        [signed(&alice()), rotated.sign(Algorithm::EdDSA, None)].map(|token| label(&nginx, &token)),
        [ADDRESS, "user:alice"]
    );
}

#[test]
fn a_bad_key_file_fails_the_config_test_without_showing_its_text() {
    let ed = KeyPair::generate("ED25519");
    let cases = [
        ("", "neither a JWKS nor PEM"),
        ("s3cret", "\"oct\""),
        (r#"{"keys":[{"kty":"oct","k":"s3cret"#, "malformed JSON"),
        (r#"{"keys":[]}"#, "no key"),
        (
            r#"{"keys":[{"kty":"oct","k":"s3cret!"}]}"#,
            "key 1 has a missing or malformed \"k\"",
        ),
        (r#"{"keys":[{"kty":"oct","k":""}]}"#, "\"k\""),
        (&ed.0, "private key"),
        (&ed.public()[..70], "malformed PEM"),
        (
            &KeyPair::generate("RSA -pkeyopt rsa_keygen_bits:1024").public(),
            "2048",
        ),
        (
            &KeyPair::generate("EC -pkeyopt group:P-521").public(),
            "P-256",
        ),
    ];
    for (keys, reason) in cases {
        config(keys, "").assert_refused(&["keys\"", reason]);
        assert!(!config(keys, "").check().unwrap_err().contains("s3cret"));
    }
}

#[test]
fn a_short_secret_is_taken_with_a_warning_that_does_not_show_it() {
    let said = |digits: usize| {
        config(
            &format!(r#"{{"kty":"oct","k":"{}"}}"#, "A".repeat(digits)),
            "",
        )
        .check()
        .unwrap()
    };
    let (of_31_bytes, of_32_bytes) = (said(42), said(43));
    assert!(
        of_31_bytes.contains("shared secret under 32 bytes") && !of_31_bytes.contains("AAAA"),
        "{of_31_bytes}"
    );
    assert!(!of_32_bytes.contains("shared secret"), "{of_32_bytes}");
}

#[test]
fn a_claim_is_empty_when_it_could_break_a_header_and_no_log_shows_the_token() {
    let mut nginx = config(KEYS, "").start();
    assert_eq!(
        label(&nginx, &signed(&json!({ "sub": "a\r\nX-Admin: 1" }))),
        ADDRESS
    );
    let token = signed(&alice());
    nginx.exhaust(Request::get("/").bearer(&token));
    nginx.stop();
    assert!(nginx.error_log().contains("user:alice") && !nginx.error_log().contains(&token));
}

#[test]
fn among_forged_tokens_a_spent_address_is_refused_before_the_next_is_verified() {
    spares_forged_tokens("$limit_id_jwt_sub ip");
    // This key has `rejections=`, which reads the token too.
    spares_forged_tokens("$limit_id_jwt_sub authorization ip");
}

fn spares_forged_tokens(sources: &str) {
    let config = Config::new(
        "limit_id_jwt keys=keys;
         limit_id_key $caller %sources%;
         limit_id_zone $binary_remote_addr zone=address:64k quota=3/1h;
         limit_id_zone $caller zone=caller:64k quota=9/1h;
         limit_id_headers always;
         server { %listen%; location / { limit_id zone=address; limit_id zone=caller; empty_gif; } }"
            .replace("%sources%", sources),
    );
    let nginx = config.file("keys", KEYS).start();
    let with = |token: String| nginx.send(Request::get("/").bearer(&token));
    let (good, mut numbers) = (signed(&json!({ "sub": "alice" })), 0..);
    let mut next_forged = || with(forged(&json!({ "sub": numbers.next() })));
    assert_eq!(
        [next_forged(), next_forged(), with(good.clone())].map(|it| it.remaining("address")),
        [2, 1, 0]
    );
    // The limit that reads the token is listed only if it was asked.
    limit_id_tests::wait_until("a refusal that spares the token", || {
        next_forged().policy_names("RateLimit") == ["address"]
    });
    assert_eq!(with(good).policy_names("RateLimit"), ["address", "caller"]);
}
