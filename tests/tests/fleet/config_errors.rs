//! Mistakes in `limit_id_store`, `store=` and `lease` fail `nginx -t`, and never show a password.

use limit_id_tests::Config;
use limit_id_tests::redis::node;

const URL: &str = "redis://127.0.0.1:1";

#[test]
fn a_mistake_in_a_store_is_quoted_with_what_is_allowed() {
    for (store, words) in [
        ("", &["needs a NAME and a URL"][..]),
        ("127.0.0.1:1", &["\"127.0.0.1:1\"", "redis://"]),
        ("redis://127.0.0.1:99999", &["99999", "1 to 65535"]),
        ("redis://127.0.0.1:1,127.0.0.1:2", &["redis+cluster://"]),
        ("redis+sentinel://127.0.0.1:1", &["master's name"]),
        ("redis://app@127.0.0.1:1", &["a user needs a password"]),
        (
            "redis://127.0.0.1:1 timeout=0",
            &["\"timeout=0\"", "1ms to 1m"],
        ),
        (
            "redis://127.0.0.1:1 timeout=2m",
            &["\"timeout=2m\"", "1ms to 1m"],
        ),
        (
            "redis://127.0.0.1:1 timeout=1s timeout=2s",
            &["duplicate", "timeout=2s"],
        ),
        (
            "redis://127.0.0.1:1 on_error=open",
            &["\"on_error=open\"", "local, allow or deny"],
        ),
        ("redis://127.0.0.1:1 pool", &["\"pool\"", "timeout="]),
        (
            "redis://127.0.0.1:1 password_file=none",
            &["cannot read", "none"],
        ),
        (
            "redis://127.0.0.1:1 password_file=empty",
            &["\"password_file=empty\"", "one line"],
        ),
        (
            "redis://:a@127.0.0.1:1 password_file=secret",
            &["keep one of them"],
        ),
        (
            "redis://127.0.0.1:1 ca_file=secret",
            &["\"ca_file=secret\"", "rediss://"],
        ),
        (
            "rediss://127.0.0.1:1 ca_file=secret",
            &["\"ca_file=secret\"", "PEM"],
        ),
        (
            "redis://127.0.0.1:1; limit_id_store fleet redis://127.0.0.1:2",
            &["duplicate store \"fleet\""],
        ),
    ] {
        node(store, "").file("empty", "\n").assert_refused(words);
    }
}

#[test]
fn a_mistake_in_a_stored_zone_is_quoted_with_what_is_allowed() {
    for (parameters, words) in [
        (
            "rate=1r/s store=other",
            ["\"store=other\"", "limit_id_store"],
        ),
        ("rate=1r/s lease", ["\"lease\"", "store=NAME"]),
        (
            "concurrent=1 store=fleet lease",
            ["\"lease\"", "rate and quota"],
        ),
    ] {
        node(URL, &format!("limit_id_zone all zone=z:64k {parameters};")).assert_refused(&words);
    }
}

#[test]
fn a_store_needs_a_secret() {
    Config::new(format!("limit_id_store fleet {URL};"))
        .assert_refused(&["\"fleet\"", "limit_id_secret"]);
}

#[test]
fn a_store_and_the_secret_may_follow_the_zone_and_need_not_be_up() {
    let http = format!(
        "limit_id_zone all zone=z:64k rate=1r/s store=z; limit_id_store z {URL}; limit_id_secret key;"
    );
    Config::new(http)
        .file("key", "the secret of one fleet")
        .check()
        .unwrap();
}

#[test]
fn no_error_shows_a_password() {
    for line in [
        "limit_id_store a redis://:sesame@127.0.0.1:99999",
        "limit_id_store a http://app:sesame@127.0.0.1",
        "limit_id_store a redis://127.0.0.1:1?password=sesame",
        "limit_id_store a redis://127.0.0.1:1 password=sesame",
        "limit_id_store a redis://127.0.0.1:1 redis://:sesame@127.0.0.1:2",
        "limit_id_store redis://:sesame@127.0.0.1:1",
        "limit_id_store redis://:sesame@127.0.0.1:1 timeout=1s",
        "limit_id_zone all zone=z:64k rate=1r/s store=redis://:sesame@127.0.0.1:1",
    ] {
        let output = node(URL, &format!("{line};")).check().unwrap_err();
        assert!(!output.contains("sesame"), "{output}");
    }
}
