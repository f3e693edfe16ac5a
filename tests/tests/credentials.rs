//! One credential is one identity however it is spelled, and extra values buy nothing.

use limit_id_tests::{Nginx, Request};

const ONE_REQUEST_EACH: &str = "
    limit_id_key $caller authorization header=X-API-Key cookie=session arg=key ip;
    limit_id_zone $caller zone=z:1m quota=1/1h;
    server { %listen%; location / { limit_id zone=z; empty_gif; } }";

fn with(header: &str, value: &str) -> Request {
    Request::get("/").header(header, value)
}

/// Spends the budget with the first request, and expects every other to find it spent.
#[track_caller]
fn assert_one_identity(first: Request, others: &[Request]) {
    let nginx = Nginx::start(ONE_REQUEST_EACH);
    assert_eq!(nginx.status(first), 200);
    for request in others {
        assert_eq!(nginx.status(request), 429, "{request:?}");
    }
    assert_eq!(nginx.status("/"), 200, "the address paid for a credential");
}

#[test]
fn the_case_of_the_scheme_and_extra_spaces_do_not_matter() {
    assert_one_identity(
        with("Authorization", "Bearer abc"),
        &[
            with("Authorization", "bearer abc"),
            with("authorization", "BEARER abc"),
            with("Authorization", "Bearer     abc"),
            with("Authorization", "   Bearer abc   "),
            with("Authorization", "Bearer\tabc"),
            with("Authorization", "Bearer abc\t"),
        ],
    );
}

#[test]
fn the_source_that_carried_a_credential_does_not_matter() {
    assert_one_identity(
        with("Authorization", "Bearer abc"),
        &[
            with("Authorization", "Token abc"),
            with("Authorization", "abc"),
            with("X-API-Key", "abc"),
            with("Cookie", "session=abc"),
            Request::get("/?key=abc"),
        ],
    );
}

#[test]
fn percent_encoding_does_not_matter() {
    assert_one_identity(
        with("X-API-Key", "ab/c"),
        &[
            Request::get("/?key=ab%2Fc"),
            Request::get("/?key=%61%62%2f%63"),
            Request::get("/?%6Bey=ab/c"),
            with("Cookie", "session=%61b%2Fc"),
        ],
    );
}

#[test]
fn a_base64_token_is_the_same_in_a_header_and_escaped_in_the_query() {
    assert_one_identity(
        with("Authorization", "Bearer a+b/cd=="),
        &[
            Request::get("/?key=a%2Bb%2Fcd%3D%3D"),
            with("Cookie", "session=a+b/cd=="),
            with("X-API-Key", "a+b/cd=="),
        ],
    );
}

#[test]
fn cookie_quotes_and_spacing_do_not_matter() {
    assert_one_identity(
        with("Cookie", "session=abc"),
        &[
            with("Cookie", r#"session="abc""#),
            with("Cookie", "a=b;session=abc;c=d"),
            with("Cookie", "a=b;   session = abc ; c=d"),
            with("Cookie", "a=b").header("Cookie", "session=abc"),
        ],
    );
}

#[test]
fn base64_padding_in_basic_does_not_matter() {
    assert_one_identity(
        with("Authorization", "Basic YWw6cA=="),
        &[
            with("Authorization", "Basic YWw6cA"),
            with("Authorization", "basic YWw6cA="),
        ],
    );
}

#[test]
fn the_case_of_the_credential_itself_matters() {
    let nginx = Nginx::start(ONE_REQUEST_EACH);
    assert_eq!(nginx.status(with("Authorization", "Bearer abc")), 200);
    assert_eq!(nginx.status(with("Authorization", "Bearer ABC")), 200);
}

#[test]
fn a_decoy_beside_a_spent_credential_buys_nothing() {
    assert_one_identity(
        with("X-API-Key", "spent"),
        &[
            with("X-API-Key", "spent").bearer("decoy1"),
            with("X-API-Key", "decoy2").header("X-API-Key", "spent"),
            with("X-API-Key", "spent").header("X-API-Key", "decoy3"),
            with("Cookie", "session=decoy4; session=spent"),
            with("Cookie", "session=spent").header("Cookie", "session=decoy5"),
            Request::get("/?key=decoy6&key=spent&key=decoy7"),
            Request::get("/?key=&key=spent"),
        ],
    );
}

#[test]
fn every_distinct_value_is_charged() {
    assert_one_identity(
        Request::get("/?key=a&key=b").bearer("c"),
        &["a", "b", "c"].map(|value| with("X-API-Key", value)),
    );
}

#[test]
fn a_value_that_comes_several_times_is_charged_once() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization arg=key;
         limit_id_zone $caller zone=z:64k quota=2/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    let request = Request::get("/?key=abc&key=%61bc").bearer("abc");
    assert_eq!(nginx.statuses(request, 3), [200, 200, 429]);
}

#[test]
fn a_refusal_charges_none_of_the_values() {
    let nginx = Nginx::start(ONE_REQUEST_EACH);
    assert_eq!(nginx.status("/?key=spent"), 200);
    assert_eq!(nginx.status("/?key=before&key=spent&key=after"), 429);
    assert_eq!(nginx.status("/?key=before"), 200);
    assert_eq!(nginx.status("/?key=after"), 200);
}

#[test]
fn more_than_64_values_give_400() {
    let nginx = Nginx::start(ONE_REQUEST_EACH);
    let with_values =
        |count| (0..count).fold("/?".to_owned(), |path, n| path + &format!("key=v{n}&"));

    let too_many = nginx.send(with_values(65));
    assert_eq!(too_many.status, 400);
    assert!(too_many.text().contains("64"), "{}", too_many.text());
    assert_eq!(nginx.status(with_values(64)), 200);
    assert_eq!(nginx.status("/?key=v63"), 429);
}

#[test]
fn malformed_credentials_are_counted_like_any_other() {
    let nginx = Nginx::start(ONE_REQUEST_EACH);
    for request in [
        Request::get("/?key=a%"),
        Request::get("/?key=b%4"),
        Request::get("/?key=%zz"),
        Request::get("/?&&=&key=%00%ff"),
        with("Cookie", r#";;=;session="unclosed"#),
        with("Authorization", "Basic not*base64"),
        with("X-API-Key", "ключ"),
    ] {
        assert_eq!(nginx.statuses(&request, 2), [200, 429], "{request:?}");
    }
}

#[test]
fn http2_carries_the_same_identity() {
    let nginx = Nginx::start(ONE_REQUEST_EACH);
    assert_eq!(nginx.status(with("X-API-Key", "abc")), 200);
    let http2 = nginx.connect_http2();
    for request in [
        with("Authorization", "Bearer abc"),
        with("X-API-Key", "abc"),
        with("Cookie", "a=b").header("Cookie", "session=abc"),
    ] {
        assert_eq!(http2.send(&request).status, 429, "{request:?}");
    }
}
