use super::{http, one_slot};
use limit_id_tests::Config;

#[test]
fn a_mistake_fails_the_config_test_and_says_what_is_allowed() {
    for (limit, parameters, words) in [
        ("rate=1r/s", "queue=5s", ["queue=5s", "concurrency zone"]),
        ("concurrent=1", "queue=soon", ["queue=soon", "a time"]),
        ("concurrent=1", "queue=0", ["queue=0", "1ms"]),
        (
            "concurrent=1",
            "fair=$caller",
            ["fair=$caller", "queue=TIME"],
        ),
        ("concurrent=1", "max_queue=5", ["max_queue=5", "queue=TIME"]),
        (
            "concurrent=1",
            "queue=5s fair=caller",
            ["fair=caller", "variable"],
        ),
        ("concurrent=1", "queue=5s weight=2", ["weight=2", "fair="]),
        (
            "concurrent=1",
            "queue=5s fair=$caller weight=0",
            ["weight=0", "1 to 10000"],
        ),
        (
            "concurrent=1",
            "queue=5s max_queue=0",
            ["max_queue=0", "from 1"],
        ),
    ] {
        Config::new(http(limit, &format!("limit_id zone=z {parameters};"))).assert_refused(&words);
    }
}

#[test]
fn a_zone_that_is_too_small_is_told_a_size_that_will_do() {
    for max_queue in [2000, 50_000] {
        let config = http(
            "concurrent=1",
            &format!("limit_id zone=z queue=5s fair=$caller max_queue={max_queue};"),
        );
        let message = Config::new(&config).check().unwrap_err();
        let size = message
            .split("a SIZE of at least ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap();
        let nginx = super::start_with(Config::new(config.replace("256k", size)));
        // It would say so if it could not count the holder beside that many waiters.
        let _held = nginx.begin_held("/");
        assert!(!nginx.error_log().contains("more memory"));
    }
}

#[test]
fn a_malformed_weight_gets_500_and_is_logged() {
    let mut nginx = one_slot("queue=5s fair=$caller weight=$arg_w");
    nginx.allow_fault("invalid value");
    assert_eq!(nginx.status("/?w=heavy"), 500);
    nginx.wait_for_log("invalid value \"heavy\" for weight=$arg_w");
}
