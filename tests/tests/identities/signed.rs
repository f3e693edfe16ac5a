//! `auth_name`, and the spellings that an application reads as one.

use super::output_of;
use limit_id_tests::{Config, Nginx, Reply, Request};

fn config(sources: &str, quota: u32) -> Config {
    Config::new(format!(
        "limit_id_key $name {sources};
         limit_id_zone $name zone=z:64k quota={quota}/1h;
         server {{ %listen%; add_header Scope $limit_id_scope always; limit_id zone=z refund=401,403;
                   location / {{ proxy_pass http://%upstream%; }} }}"
    ))
}

fn by_botocore(nginx: &Nginx, key: &str) -> String {
    let python = limit_id_tests::repository_root().join("target/python/bin/python");
    output_of(
        python.to_str().unwrap(),
        &["tests/clients/aws.py", &nginx.url("/"), key],
    )
}

fn form(body: &str) -> Request {
    Request::post("/", body).header("Content-Type", "application/x-www-form-urlencoded")
}

#[test]
fn every_signature_of_one_access_key_has_one_budget() {
    let nginx = config("auth_name", 4).start();
    assert_eq!(
        ["AKIAFIRST", "AKIASECOND"].map(|key| by_botocore(&nginx, key)),
        ["200 200 200 200 429 "; 2]
    );
    assert!(
        !nginx
            .error_log()
            .lines_with("limiting requests")
            .concat()
            .contains("AKIA")
    );
}

#[test]
fn plain_authorization_says_once_that_it_cannot_count_a_signature() {
    let nginx = config("authorization", 1).start();
    by_botocore(&nginx, "AKIAFIRST");
    assert_eq!(nginx.error_log().lines_with("write auth_name").len(), 1);
}

#[test]
fn a_key_with_an_address_counts_signed_requests_by_that() {
    let nginx = config("authorization ip", 2).start();
    assert_eq!(by_botocore(&nginx, "AKIAFIRST"), "200 200 429 429 429 ");
    nginx.wait_for_log("by its address");
    assert_eq!(nginx.status(Request::get("/").bearer("alice")), 200);
}

#[test]
fn a_digest_user_has_one_budget() {
    let nginx = config("auth_name", 2).start();
    nginx
        .upstream()
        .reply_with(|request| match request.headers.get("Authorization") {
            Some(_) => Reply::ok(),
            None => Reply::status(401).header(
                "WWW-Authenticate",
                r#"Digest realm="r", qop="auth", nonce="n""#,
            ),
        });
    let curl = |user| {
        output_of(
            "curl",
            &[
                "-so/dev/null",
                "-w%{http_code}",
                "--digest",
                "-u",
                user,
                &nginx.url("/"),
            ],
        )
    };
    assert_eq!(
        ["a\"n:x", "a\"n:y", "bob:x", "a\"n:x"].map(curl),
        ["200", "200", "200", "429"]
    );
}

#[test]
fn a_client_is_one_name_in_every_scheme_and_in_the_form() {
    let nginx = config("auth_name form=client_id", 5).start();
    let with_decoy = "AWS4-HMAC-SHA256 x=\"a, Credential=shop/20260101/eu/s3/aws4_request";
    assert_eq!(
        nginx.status(Request::get("/").header("Authorization", with_decoy)),
        200
    );
    let schemes = [
        "Basic c2hvcDpzZWNyZXQ=",
        r#"OAuth realm="x", oauth_consumer_key="shop""#,
        r#"Hawk id="shop", ts="1""#,
    ];
    assert_eq!(
        schemes.map(|it| nginx.status(Request::get("/").header("Authorization", it))),
        [200; 3]
    );
    assert_eq!(nginx.statuses(form("client_id=shop"), 2), [200, 429]);
    assert_eq!(
        nginx.send(form("client_id=shop")).header("Scope"),
        Some("destination")
    );
}

#[test]
fn national_numbers_and_addresses_with_spaces_meet_their_tidy_forms() {
    let nginx = config("form=to as=phone region=GB", 1).start();
    let numbers = [
        "%2B44+7700+900123",
        "07700+900123",
        "%2B44+(0)7700+900123",
        "07700+900124",
    ];
    assert_eq!(
        numbers.map(|it| nginx.status(form(&format!("to={it}")))),
        [200, 429, 429, 200]
    );
    let nginx = config("form=to as=email", 1).start();
    assert_eq!(
        ["to=ann@example.org", "to=a+nn@example.org"].map(|it| nginx.status(form(it))),
        [200, 429]
    );
}

#[test]
fn mistakes_fail_the_config_test() {
    config("auth_name confirm=1m", 1).assert_refused(&["anyone can claim"]);
    config("form=to as=phone region=XX", 1).assert_refused(&["region=XX", "GB"]);
    config("form=to region=GB", 1).assert_refused(&["as=phone"]);
    config("authorization store=fleet", 1).assert_refused(&["confirm="]);
    Config::new("limit_id_key $name auth_name; limit_id_idempotency_zone $name zone=i:1m;")
        .assert_refused(&["auth_name"]);
}
