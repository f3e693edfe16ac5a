//! What a configuration may not say.

use crate::config::Config;

#[track_caller]
fn assert_refused(text: &str, words: &str, line: usize) {
    let error = Config::error(text);
    assert!(
        error.contains(words) && error.ends_with(&format!(" in line {line}")),
        "{error}"
    );
}

#[test]
fn a_name_may_be_used_before_it_is_defined() {
    let config = Config::new(
        "limit_id zone=z;\n limit_id_zone $who zone=z:1m rate=1r/s;\n limit_id_key $who ip;",
    );
    assert_eq!(config.linked.zones[0].counted.keys()[0].name, "who");
}

#[test]
fn a_name_that_is_never_defined_blames_the_line_that_uses_it() {
    assert_refused(
        "limit_id zone=y;\n limit_id_zone all zone=z:1m rate=1r/s;",
        "unknown zone \"y\"",
        1,
    );
}

#[test]
fn a_parameter_must_fit_the_kind_of_its_zone() {
    assert_refused(
        "limit_id_zone all zone=z:1m quota=1/day;\n limit_id zone=z burst=1;",
        "needs a rate zone",
        2,
    );
    assert_refused(
        "limit_id_zone all zone=z:1m concurrent=1;\n limit_id zone=z cost=2;",
        "rate or quota zone",
        2,
    );
    assert_refused(
        "limit_id_zone all zone=z:1m concurrent=1 store=s lease;",
        "only rate and quota",
        1,
    );
    assert_refused(
        "limit_id_zone all zone=z:1m quota=1/1h tz=UTC;",
        "needs a calendar quota",
        1,
    );
}

#[test]
fn a_key_without_its_dollar_is_not_taken_for_a_constant() {
    assert_refused(
        "limit_id_zone who zone=z:1m rate=1r/s;\n limit_id_key $who ip;",
        "write $who",
        1,
    );
}

#[test]
fn a_destination_has_no_plans() {
    let zone = "limit_id_key $to json=/email;\n limit_id_zone $to zone=z:1m";
    assert_refused(&format!("{zone} quota=$plan;"), "is a destination zone", 2);
    assert_refused(
        &format!("{zone} rate=1r/s;\n limit_id zone=z burst=$plan;"),
        "is a destination zone",
        3,
    );
}

#[test]
fn an_early_limit_may_not_read_what_auth_request_fills() {
    let text = "limit_id_zone $user zone=z:1m rate=1r/s;\n limit_id zone=z;\n / {\n auth_request_set $user;\n }";
    assert_refused(text, "add after_auth", 2);
}

#[test]
fn a_key_is_no_source_of_another() {
    assert_refused(
        "limit_id_key $a $b;\n limit_id_key $b ip;",
        "\"$b\" cannot be a source",
        1,
    );
}
