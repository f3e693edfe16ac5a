//! `as=` gives each destination one spelling.

use std::collections::BTreeSet;

use limit_id_identity::body::Unreadable;
use limit_id_identity::spelling::Spelling::{self, Email, Lower, Phone};

/// `expected` lists the destinations, sorted and joined by `|`.
#[track_caller]
fn assert_all(spelling: Spelling, texts: &[&str], expected: &str) {
    for text in texts {
        let mut all = BTreeSet::new();
        let outcome = spelling.each(text.as_bytes(), &mut |found| {
            all.insert(String::from_utf8(found.to_vec()).unwrap());
            Ok(())
        });
        assert_eq!(
            (outcome, Vec::from_iter(all).join("|").as_str()),
            (Ok(()), expected),
            "{text:?}"
        );
    }
}

#[test]
fn a_mailbox_has_one_spelling() {
    let spellings = [
        "Sam@Example.COM",
        "\u{FEFF} sam+a+b@example.com.\r\n",
        "Doe, Sam <sam@example.com>",
        "\"Doe, Sam\" <sam@example.com> (home (old))",
        "\"sam@old.example\" <sam@example.com>",
        "sam@example.com (was sam@old.example)",
        "\"s\\am\"@example.com",
        "\"sam@example.com\"",
        "(sam@example.com)",
        "sam(x) @ (y)example.com",
        "mailto:sam@example.com",
        "friends: <@relay.example:sam@example.com>;",
        "<sam@example.com",
        "\u{202A}sam@example.com\u{202C}",
        "\u{2068}Sam\u{2069} <\u{2068}sam@example.com\u{2069}>",
        "ſam@ＥＸＡＭ\u{AD}ＰＬＥ。com。",
    ];
    assert_all(Email, &spellings, "sam@example.com");
    assert_all(
        Email,
        &[
            "É@BÜCHER.example",
            "é@xn--bcher-kva.example",
            "é@bu\u{308}cher.example",
        ],
        "é@bücher.example",
    );
    assert_all(
        Email,
        &["a@straße.example", "a@xn--strae-oqa.example"],
        "a@strasse.example",
    );
}

#[test]
fn dots_count_everywhere_but_at_gmail() {
    assert_all(
        Email,
        &["s.a.m+x@GoogleMail.com.", "S.am@gmail.com"],
        "sam@gmail.com",
    );
    assert_all(Email, &["s.am@notgmail.com"], "s.am@notgmail.com");
}

#[test]
fn a_numeric_domain_is_the_address_that_a_url_would_name() {
    let domains = [
        "127.0.0.1",
        "127.1",
        "0X7F.1.",
        "0177.0.0.01",
        "2130706433",
        "１２７.1",
        "[127.0.0.1]",
    ];
    for domain in domains {
        assert_all(Email, &[&format!("sam@{domain}")], "sam@127.0.0.1");
    }
    for name in ["sam@163.ca", "sam@1.2.3.4.5", "sam@4294967296", "sam@09"] {
        assert_all(Email, &[name], name);
    }
}

#[test]
fn a_leading_plus_sign_starts_no_tag() {
    assert_all(
        Email,
        &["+15550100@sms.example", "+15550100+x@sms.example"],
        "+15550100@sms.example",
    );
}

#[test]
fn every_address_that_some_library_would_find_is_reported() {
    let lists = [
        "a@x, b@y",
        "a@x;b@y,",
        "a@x b@y",
        "a@x\nb@y",
        "a@x <b@y>",
        "a@x ((c), b@y, (d))",
        "\"c\\\", a@x, \" <b@y>",
        "a@x (, b@y",
        "\"a@x\" <b@y<>",
    ];
    assert_all(Email, &lists, "a@x|b@y");
}

#[test]
fn an_address_is_both_joined_and_cut_where_something_breaks_it_up() {
    assert_all(
        Email,
        &["s .am@x.\u{A0}y", "]s()\u{200B}.am@x\u{FEFF}.y"],
        ".am@x|.am@x.y|am@x|am@x.y|s.am@x|s.am@x.y",
    );
    for text in ["a. b. c. d. e. f. g. h@x", "a@é. b. c. d. e. f. g. h"] {
        assert_eq!(
            Email.each(text.as_bytes(), &mut |_| Ok(())),
            Err(Unreadable::AmbiguousAddress)
        );
    }
}

#[test]
fn a_comment_or_an_empty_pair_joins_the_words_around_it() {
    assert_all(
        Email,
        &[
            "s (c)am@x",
            "s<>am@x",
            "s < >am@x",
            "s \"\"am@x",
            "\"s\" <>am@x",
        ],
        "am@x|sam@x",
    );
}

#[test]
fn an_address_in_a_display_name_is_also_read_without_its_escapes() {
    assert_all(Email, &["\"s\\am@x\" <("], "am@x|sam@x");
}

#[test]
fn initials_in_any_script_may_stand_beside_an_address() {
    assert_all(
        Email,
        &["Пушкин А. С. p@x"],
        "p@x|а.с.p@x|пушкина.с.p@x|с.p@x",
    );
    assert_all(
        Email,
        &["a@x. Danke. Grüße"],
        "a@x|a@x.danke|a@x.danke.grüsse",
    );
}

#[test]
fn an_address_among_other_words_is_also_read_without_the_marks_at_its_ends() {
    assert_all(Email, &["a@x' y"], "a@x|a@x'|a@x'y");
    assert_all(Email, &["y a@x'"], "a@x|a@x'|ya@x'");
    assert_all(Email, &["'a@x y"], "'a@x|'a@xy|a@x");
    assert_all(Email, &["@'a@x"], "'a@x|a@x");
    assert_all(
        Email,
        &["émile@x", "Émile Z <émile@x>", "émile@x, émile@x"],
        "émile@x",
    );
}

#[test]
fn a_number_has_one_spelling() {
    let spellings = [
        "+1 (555) 010-0199",
        "001.555.010.0199",
        "tel:+15550100199",
        "1,555,010,0199",
        "＋１５５５٠١٠۰۱۹۹",
    ];
    assert_all(Phone, &spellings, "15550100199");
    assert_all(Phone, &["1-1-2"], "112");
}

#[test]
fn a_list_of_numbers_and_an_extension_hide_no_number() {
    assert_all(
        Phone,
        &["+15550100198, +15550100199"],
        "15550100198|15550100199",
    );
    assert_all(
        Phone,
        &["+15550100199 x12", "+15550100199;ext=12"],
        "15550100199|1555010019912",
    );
}

#[test]
fn other_text_is_trimmed_and_folded() {
    for spelling in [Email, Phone, Lower] {
        assert_all(spelling, &[" Alice1\n", "ALİCE1", "alıce1\u{A0}"], "alice1");
        assert_all(spelling, &["", " \u{3000}"], "");
        assert_eq!(
            spelling.each(b"caf\xE9", &mut |_| Ok(())),
            Err(Unreadable::NotUtf8)
        );
    }
}

#[test]
fn white_space_inside_a_mailbox_makes_no_new_one() {
    assert_all(
        Email,
        &["a nn@example.org", "Ann <a\tnn@example.org>"],
        "ann@example.org|nn@example.org",
    );
    assert_all(
        Email,
        &["ann@exam\u{A0}ple.org"],
        "ann@exam|ann@example.org",
    );
}

#[test]
fn with_a_region_national_forms_are_the_international_number() {
    let region =
        |name| Spelling::PhoneIn(limit_id_identity::spelling::Region::named(name).unwrap());
    let british = [
        "+44 7700 900123",
        "07700 900123",
        "+44 (0)7700 900123",
        "0044 7700900123",
        "447700900123",
    ];
    assert_all(region("gb"), &british, "447700900123");
    assert_all(
        region("GB"),
        &["+33 (0)6 12 34 56 78", "0033612345678"],
        "33612345678",
    );
    assert_all(
        region("US"),
        &["011 44 7700 900123", "+447700900123"],
        "447700900123",
    );
    assert_all(
        region("US"),
        &["1 (202) 555-0199", "+1 202 555 0199"],
        "12025550199",
    );
    assert_all(region("US"), &["(202) 555-0199"], "12025550199|2025550199");
    assert_all(
        region("IT"),
        &["02 1234 5678", "+39 02 1234 5678"],
        "390212345678",
    );
    assert_all(
        region("RU"),
        &["8 912 345-67-89"],
        "79123456789|89123456789",
    );
    assert_all(region("DE"), &["030 123456", "+49 30 123456"], "4930123456");
}
