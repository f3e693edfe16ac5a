//! Mistakes in body keys, tokens, plans and costs fail `nginx -t`, which quotes the value.

use limit_id_tests::Config;
use limit_id_tests::token::KEYS;

const DECLARED: &str = "
    limit_id_key $to json=/email as=email;
    limit_id_key $caller authorization ip confirm=1m;
    limit_id_zone $to zone=inbox:64k rate=1r/s;
    limit_id_zone $caller zone=daily:64k quota=1/day;
    limit_id_zone $caller zone=slots:64k concurrent=1;";

/// Each case is a directive, and the words that its message must hold.
fn assert_refused(place: impl Fn(&str) -> String, cases: &[(&str, &[&str])]) {
    for (directive, words) in cases {
        Config::new(format!("{DECLARED} {}", place(directive)))
            .file("keys", KEYS)
            .assert_refused(words);
    }
}

fn in_http(directive: &str) -> String {
    format!("{directive};")
}

fn in_location(directive: &str) -> String {
    format!("server {{ %listen%; location / {{ {directive}; }} }}")
}

#[test]
fn a_bad_key_is_refused() {
    assert_refused(
        in_http,
        &[
            (
                "limit_id_key $k json=email",
                &["email\"", "starts with \"/\""],
            ),
            ("limit_id_key $k json=/a~b", &["/a~b\"", "~0"]),
            (
                "limit_id_key $k $http_authorization ip",
                &["\"$http_authorization\"", "write authorization"],
            ),
            ("limit_id_key $k form=", &["\"form=\""]),
            (
                "limit_id_key $k form=to as=mail",
                &["mail\"", "email", "phone", "lower"],
            ),
            ("limit_id_key $k form=to max_body=big", &["big\""]),
            ("limit_id_key $k authorization ip confirm=yes", &["yes\""]),
            ("limit_id_key $k ip confirm=1m", &["confirm"]),
        ],
    );
}

#[test]
fn a_bad_jwt_setting_is_refused() {
    assert_refused(
        in_http,
        &[
            ("limit_id_jwt issuer=x", &["keys="]),
            ("limit_id_jwt keys=missing.pem", &["missing.pem\""]),
            ("limit_id_jwt keys=keys aud=x", &["\"aud=x\"", "audience"]),
            (
                "limit_id_jwt keys=keys; limit_id_jwt keys=keys",
                &["duplicate"],
            ),
            ("limit_id_key $k $limit_id_jwt_sub", &["limit_id_jwt"]),
        ],
    );
}

#[test]
fn a_destination_limit_may_not_be_a_variable() {
    assert_refused(
        in_http,
        &[
            (
                "limit_id_zone $to zone=z:64k quota=$arg_plan",
                &["$arg_plan", "destination"],
            ),
            (
                "limit_id_zone $host zone=z:64k rate=$arg_plan scope=destination",
                &["$arg_plan", "destination"],
            ),
        ],
    );
    assert_refused(
        in_location,
        &[(
            "limit_id zone=inbox burst=$arg_plan",
            &["$arg_plan", "destination"],
        )],
    );
}

#[test]
fn a_bad_cost_is_refused() {
    assert_refused(
        in_location,
        &[
            ("limit_id zone=daily cost=-1", &["-1\""]),
            ("limit_id zone=daily cost=$no_such", &["no_such"]),
            ("limit_id zone=daily settle=100", &["100\"", "variable"]),
            ("limit_id zone=daily refund=6xx", &["6xx", "5xx"]),
            ("limit_id zone=daily refund=", &["refund="]),
            ("limit_id zone=slots refund=5xx", &["refund"]),
        ],
    );
}

#[test]
fn only_a_key_with_confirm_can_be_confirmed_and_only_in_a_location() {
    assert_refused(
        in_location,
        &[
            ("limit_id_confirm $to", &["$to\"", "confirm="]),
            ("limit_id_confirm $host", &["$host\""]),
            (
                "limit_id_confirm $caller when=$host",
                &["\"when=$host\"", "if="],
            ),
        ],
    );
    assert_refused(
        in_http,
        &[("limit_id_confirm $caller", &["not allowed here"])],
    );
}
