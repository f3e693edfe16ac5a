//! Mistakes that `nginx -t` refuses.

use limit_id_tests::Config;

#[test]
fn a_faulty_zone_is_refused_with_what_is_allowed() {
    for (line, words) in [
        ("", &["KEY", "zone=NAME:SIZE"][..]),
        ("zone=z:1m", &["KEY"]),
        ("$caller", &["zone=NAME:SIZE"]),
        ("$caller zone=z:1k", &["zone=z:1k", "at least"]),
        ("$caller zone=z:1m ttl=0", &["ttl=0", "1s"]),
        ("$caller zone=z:1m ttl=soon", &["ttl=soon", "24h"]),
        (
            "$caller zone=z:1m lock_timeout=10ms",
            &["lock_timeout=10ms", "1s"],
        ),
        (
            "$caller zone=z:1m max_response=17m",
            &["max_response=17m", "16m"],
        ),
        ("$caller zone=z:1m per_key=0", &["per_key=0", "at least 1"]),
        ("$caller zone=z:1m ttl=1h ttl=2h", &["duplicate", "ttl=2h"]),
        (
            "$caller zone=z:1m rate=1r/s",
            &["rate=1r/s", "lock_timeout="],
        ),
        ("$caller zone=z:1m store=missing", &["missing"]),
        (
            "$caller zone=z:1m; limit_id_zone all zone=z:64k rate=1r/s",
            &["duplicate", "limit_id_zone"],
        ),
        ("$address zone=z:1m", &["$address", "ip", "owner"]),
        (
            "$caller zone=z:1m; limit_id_idempotency_zone $caller zone=z:2m",
            &["duplicate", "\"z\""],
        ),
    ] {
        let keys = "limit_id_key $caller authorization; limit_id_key $address ip;";
        Config::new(format!("{keys} limit_id_idempotency_zone {line};")).assert_refused(words);
    }
}

#[test]
fn a_faulty_use_is_refused_with_what_is_allowed() {
    for (line, words) in [
        ("", &["zone=NAME", "off"][..]),
        ("on", &["\"on\"", "zone=NAME"]),
        ("required", &["zone=NAME"]),
        ("off required", &["\"off\""]),
        (
            "zone=missing",
            &["\"missing\"", "limit_id_idempotency_zone"],
        ),
        ("zone=limit", &["\"limit\"", "limit_id_idempotency_zone"]),
        ("zone=z; limit_id_idempotency off", &["duplicate"]),
    ] {
        let zones = "limit_id_idempotency_zone $remote_user zone=z:1m; limit_id_zone all zone=limit:64k rate=1r/s;";
        Config::new(format!("{zones} limit_id_idempotency {line};")).assert_refused(words);
    }
}
