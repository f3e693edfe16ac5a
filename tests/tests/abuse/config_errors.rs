use super::http;
use limit_id_tests::Config;

#[test]
fn a_mistake_fails_the_config_test_and_says_what_is_allowed() {
    for (zone, line, words) in [
        (
            "$caller zone=z:64k rate=1r/s sliding",
            "",
            ["sliding", "quota=100/1h"],
        ),
        (
            "$caller zone=z:64k quota=5/day sliding",
            "",
            ["sliding", "quota=100/1h"],
        ),
        (
            "$caller zone=z:64k rate=1r/s distinct=$account",
            "",
            ["distinct=", "a quota"],
        ),
        (
            "$caller zone=z:64k quota=5/day distinct=account",
            "",
            ["distinct=account", "a variable"],
        ),
        (
            "$caller zone=z:64k quota=5/day distinct=$account",
            "cost=2",
            ["cost=2", "distinct="],
        ),
        (
            "$caller zone=z:64k concurrent=1 ban=1h",
            "",
            ["ban=1h", "rate and quota"],
        ),
        (
            "$caller zone=z:64k quota=5/day ban=1h..1m",
            "",
            ["ban=1h..1m", "ban=10m..1d"],
        ),
        (
            "$caller zone=z:64k quota=5/day ban=0",
            "",
            ["ban=0", "a time"],
        ),
        (
            "$caller zone=z:64k quota=5/day ban=1h store=s lease",
            "",
            ["ban=1h", "lease"],
        ),
        (
            "$account zone=z:64k quota=5/day ban=1h",
            "",
            ["ban=", "destination"],
        ),
        ("all zone=z:64k quota=5/day ban=1h", "", ["ban=", "global"]),
        (
            "$caller zone=z:64k concurrent=1",
            "count=404",
            ["count=404", "rate or quota"],
        ),
        (
            "$caller zone=z:64k quota=5/day",
            "count=missing",
            ["count=missing", "statuses"],
        ),
        (
            "$caller zone=z:64k quota=5/day",
            "count=404 refund=2xx",
            ["count=404", "refund="],
        ),
        (
            "$caller zone=z:64k quota=5/day",
            "forgive=2xx",
            ["forgive=2xx", "from the body"],
        ),
    ] {
        Config::new(http(zone, &format!("limit_id zone=z {line};"))).assert_refused(&words);
    }
}
