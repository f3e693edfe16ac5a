//! Providers that misbehave. The upstream stands in for them.

use super::{minted, site, wait_for_every_worker, who};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use limit_id_tests::redis::Authority;
use limit_id_tests::token::KEYS;
use limit_id_tests::{Config, Nginx, Port, Reply, Request, Upstream, wait_until};
use serde_json::json;

fn from(url: &str) -> Config {
    site(&format!(
        "limit_id_jwt keys={url} issuer=issuer audience=api;"
    ))
}

fn beside(script: impl Fn(&str) -> Reply + Send + Sync + 'static) -> (Upstream, Nginx) {
    let provider = Upstream::start();
    provider.reply_with(move |request| script(&request.path));
    let nginx = from(&format!("http://{}/keys?secret=s3cret", provider.address())).start();
    (provider, nginx)
}

#[test]
fn a_bad_answer_is_logged_with_its_cause() {
    let elsewhere = Upstream::start();
    let cases = [
        (
            Reply::ok().body("<html>Sign in</html>"),
            "neither keys nor a discovery document",
        ),
        (Reply::status(500), "the status 500"),
        (
            Reply::ok().body(" ".repeat(300_000)).chunked(5000),
            "over 262144 bytes",
        ),
        (
            Reply::status(302).header("Location", &format!("http://{}/", elsewhere.address())),
            "another origin",
        ),
        (Reply::status(302).header("Location", "/keys"), "too often"),
        (Reply::ok().body(KEYS), "secret"),
    ];
    for (reply, cause) in cases {
        let (_provider, nginx) = beside(move |_| reply.clone());
        let line = nginx.wait_for_log("cannot fetch keys from");
        assert!(line.contains(cause) && !line.contains("s3cret"), "{line}");
        assert!(
            nginx
                .send("/limits/metrics")
                .text()
                .contains("/keys\"} 0\n")
        );
    }
    assert_eq!(elsewhere.count(), 0);
}

#[test]
fn a_slow_provider_holds_up_no_request_or_reload() {
    let (keys, tokens) = minted(&["ES256"]);
    let (provider, mut nginx) = beside(move |_| Reply::ok().body(&*keys).held());
    provider.wait_until_holding(1);
    assert_eq!(who(&nginx, &tokens[0]), "no_keys");
    nginx.reload();
    nginx.wait_for_log("timeout");
    wait_until("the keys", || {
        provider.release();
        who(&nginx, &tokens[0]) == "user:alice"
    });
}

#[test]
fn the_last_keys_outlive_a_restart_while_the_provider_is_down() {
    let (keys, tokens) = minted(&["ES256"]);
    let (provider, mut nginx) = beside(move |_| Reply::ok().body(&*keys));
    wait_until("the keys", || who(&nginx, &tokens[0]) == "user:alice");
    provider.reply_with(|_| Reply::status(500));
    nginx.restart();
    assert_eq!(who(&nginx, &tokens[0]), "user:alice");
    nginx.wait_for_log("the last ones stay");
}

#[test]
fn a_flood_of_unknown_key_ids_causes_one_fetch_and_no_token_names_a_url() {
    let (keys, tokens) = minted(&["ES256"]);
    let (provider, nginx) = beside(move |path| match path {
        "/moved" => Reply::ok().body(&*keys),
        _ => Reply::status(301).header("Location", "/moved"),
    });
    wait_for_every_worker(&nginx, &tokens[0], "user:alice");
    let (url, rest) = (
        format!("http://{}/own", provider.address()),
        tokens[0].split_once('.').unwrap().1,
    );
    let started = std::time::Instant::now();
    for kid in 0..300 {
        let header = json!({"alg": "ES256", "kid": kid.to_string(), "jku": url, "x5u": url});
        assert_eq!(
            who(
                &nginx,
                &format!("{}.{rest}", URL_SAFE_NO_PAD.encode(header.to_string()))
            ),
            "unknown_key"
        );
    }
    let count = |path: &str| {
        provider
            .requests()
            .iter()
            .filter(|request| request.path == path)
            .count() as u64
    };
    wait_until("the second fetch", || count("/moved") > 1);
    assert!(count("/moved") <= 2 + started.elapsed().as_secs() / 10 && count("/own") == 0);
    assert!(
        nginx
            .error_log()
            .lines_with("did not verify: unknown_key")
            .len()
            <= 2
    );
    assert!(
        nginx
            .send("/limits/metrics")
            .text()
            .contains("limit_id_token_errors_total{reason=\"unknown_key\"} 300\n")
    );
}

/// nginx has the old keys, and the provider now answers as told. Gives a token of the new key.
fn after_rotation(reply: fn(&str) -> Reply) -> (Upstream, Nginx, Request) {
    let ((old_keys, old), (new_keys, new)) = (minted(&["ES256"]), minted(&["EdDSA"]));
    let (provider, nginx) = beside(move |_| Reply::ok().body(&*old_keys));
    wait_for_every_worker(&nginx, &old[0], "user:alice");
    provider.reply_with(move |_| reply(&new_keys));
    (provider, nginx, Request::get("/required").bearer(&new[0]))
}

#[test]
fn a_token_with_a_new_key_id_waits_for_its_key() {
    let (_provider, nginx, request) = after_rotation(|keys| Reply::ok().body(keys));
    for worker in nginx.worker_pids() {
        assert_eq!(nginx.connect_to(worker).send(&request).status, 200);
    }
}

#[test]
fn that_wait_ends_before_a_slow_fetch_does() {
    let (provider, nginx, request) = after_rotation(|keys| Reply::ok().body(keys).held());
    assert_eq!(nginx.status(request), 401);
    assert_eq!(provider.held(), 1);
    assert!(nginx.error_log().lines_with("cannot fetch").is_empty());
}

#[test]
fn a_client_may_leave_and_nginx_may_reload_during_that_wait() {
    let (provider, mut nginx, request) = after_rotation(|keys| Reply::ok().body(keys).held());
    let mut staying = nginx.begin(request.clone());
    provider.wait_until_holding(1);
    drop(nginx.begin(request));
    nginx.reload();
    provider.release();
    assert!([200, 401].contains(&staying.response().status));
}

#[test]
fn a_required_key_answers_401_to_a_bad_token_and_400_to_none() {
    let (_provider, nginx, _) = after_rotation(|_| Reply::status(500));
    let refused = nginx.send(Request::get("/required").bearer("a.b.c"));
    assert_eq!(
        (refused.status, refused.header("WWW-Authenticate")),
        (401, Some(r#"Bearer error="invalid_token""#))
    );
    assert_eq!(nginx.status("/required"), 400);
}

#[test]
fn the_certificate_is_verified() {
    let ((keys, tokens), authority, port) =
        (minted(&["RS256"]), Authority::create(), Port::reserve());
    let [certificate, key, trusted] =
        ["server.pem", "server.key", "ca.pem"].map(|it| authority.path(it));
    let _provider = Nginx::start(format!(
        "server {{ %listen%; listen {} ssl; ssl_certificate {certificate:?}; ssl_certificate_key {key:?}; return 200 '{keys}'; }}",
        port.address()
    ));
    let url = format!("https://{}/", port.address());
    assert!(
        from(&url)
            .start()
            .wait_for_log("cannot fetch keys")
            .contains("certificate")
    );
    wait_for_every_worker(
        &from(&format!("{url} ca_file={}", trusted.display())).start(),
        &tokens[0],
        "user:alice",
    );
}

#[test]
fn an_unsafe_line_fails_the_config_test() {
    from("http://id.example/keys").assert_refused(&["https://"]);
    site("limit_id_jwt keys=https://id.example/keys issuer=i;").assert_refused(&["audience="]);
    site("limit_id_jwt keys=a; limit_id_jwt keys=b;")
        .file("a", KEYS)
        .file("b", KEYS)
        .assert_refused(&["issuer="]);
    site("limit_id_jwt keys=a; limit_id_jwt keys=a issuer=b;")
        .file("a", KEYS)
        .assert_refused(&["issuer="]);
    assert!(
        site("limit_id_jwt keys=a;")
            .file("a", KEYS)
            .check()
            .unwrap()
            .contains("has no audience=")
    );
}
