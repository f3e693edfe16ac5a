use super::PRICES;
use limit_id_tests::Config;

#[test]
fn a_mistake_fails_the_config_test_and_says_what_is_allowed() {
    let zone = |rest: &str| format!("limit_id_zone all zone=z:64k {rest};");
    let used = |limit, lines: &str| format!("{} server {{ %listen%; {lines} }}", zone(limit));
    for (http, words) in [
        (zone("quota=5/day unit=euro"), ["unit=euro", "input_tokens"]),
        (
            zone("concurrent=5 unit=tokens"),
            ["unit=tokens", "rate and quota"],
        ),
        (
            zone("quota=0.5/day unit=tokens"),
            ["quota=0.5/day", "a count"],
        ),
        (
            zone("quota=0.0000001/day unit=usd"),
            ["0.0000001", "six decimals"],
        ),
        (zone("quota=$5/day unit=usd"), ["quota=$5/day", "without $"]),
        (zone("quota=5/day unit=usd"), ["prices=FILE", "\"z\""]),
        (
            used(
                "quota=5/day unit=usd",
                "location /a { limit_id zone=z; } location /b { limit_id_llm prices=good; }",
            ),
            ["prices=FILE", "\"z\""],
        ),
        (
            used("quota=5/day unit=tokens", "limit_id zone=z settle=$arg_n;"),
            ["settle=", "unit="],
        ),
        (
            "limit_id_llm prices=bad;".to_owned(),
            ["\"large\"", "output_cost_per_token"],
        ),
        (
            "limit_id_llm prices=missing;".to_owned(),
            ["cannot read", "missing"],
        ),
        (
            "limit_id_llm other=allow;".to_owned(),
            ["other=allow", "refuse or pass"],
        ),
        ("limit_id_llm fit=yes;".to_owned(), ["fit=yes", "on or off"]),
        ("limit_id_llm wait=soon;".to_owned(), ["wait=soon", "30s"]),
        (
            "limit_id_llm cap_field=model;".to_owned(),
            ["cap_field=model", "max_tokens"],
        ),
        (
            "limit_id_llm max_output=0;".to_owned(),
            ["max_output=0", "tokens"],
        ),
        (
            "limit_id_llm; limit_id_llm;".to_owned(),
            ["limit_id_llm", "duplicate"],
        ),
    ] {
        Config::new(http)
            .file("good", PRICES)
            .file("bad", PRICES.replace("2e-5", "\"2e-5\""))
            .assert_refused(&words);
    }
}
