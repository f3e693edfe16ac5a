//! `if=`, and the variables that describe one zone.

use limit_id_tests::{Config, Nginx, Request, assert_counts_down_from};

#[test]
fn a_line_applies_unless_its_condition_is_empty_or_0() {
    let nginx = Nginx::start(
        "limit_id_zone all zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z if=$arg_if; empty_gif; } }",
    );
    let statuses =
        ["", "0", "1", "no", "00", "0", ""].map(|value| nginx.status(format!("/?if={value}")));
    assert_eq!(statuses, [200, 200, 200, 429, 429, 200, 200]);
    Config::new("limit_id_zone all zone=z:64k quota=1/1h; limit_id zone=z if=1;")
        .assert_refused(&["if=1", "$variable"]);
}

#[test]
fn a_condition_on_the_body_waits_for_it_also_through_a_map() {
    for (condition, answer) in [
        ("$account", "proxy_pass http://%upstream%"),
        ("$named", "proxy_pass http://%upstream%"),
        ("$named", "return 200 ok"),
    ] {
        let nginx = Nginx::start(format!(
            "limit_id_key $account json=/username;
             map $account $named {{ '' 0; default 1; }}
             limit_id_zone all zone=z:64k quota=1/1h;
             server {{ %listen%; location / {{ limit_id zone=z if={condition}; {answer}; }} }}"
        ));
        let post = |body: &str| {
            nginx.status(
                Request::post("/", body)
                    .header("Content-Type", "application/json")
                    .chunked(3),
            )
        };
        let named = r#"{"username":"alice"}"#;
        assert_eq!(
            ["{}", "{}", named, named, "{}", "{"].map(post),
            [200, 200, 200, 429, 200, 400],
            "{condition} {answer}"
        );
    }
}

#[test]
fn each_zone_has_variables_for_its_limit_remainder_and_reset() {
    let nginx = Nginx::start(
        r#"limit_id_zone $remote_addr zone=Per-Hour:64k quota=3/1h;
           limit_id_zone $arg_to      zone=inbox:64k    quota=1/1m scope=destination;
           limit_id_zone all          zone=unused:64k   rate=1r/s;
           server {
               %listen%;
               add_header Hour  "$limit_id_limit_per_hour $limit_id_remaining_per_hour" always;
               add_header Reset $limit_id_reset_per_hour always;
               add_header Other "[$limit_id_remaining_inbox][$limit_id_limit_unused]" always;
               location / { limit_id zone=Per-Hour; limit_id zone=inbox; empty_gif; }
           }"#,
    );
    let [passed, refused] = [(); 2].map(|()| nginx.send("/?to=a"));
    assert_eq!(
        (passed.header("Hour"), passed.header("Other")),
        (Some("3 2"), Some("[][]"))
    );
    assert_eq!(
        (refused.header("Hour"), refused.header("Other")),
        (Some("3 2"), Some("[0][]"))
    );
    assert_counts_down_from(3600, passed.number("Reset"));
}

#[test]
fn a_zones_variable_needs_one_zone_and_gives_way_to_the_configs_own() {
    let with =
        |more: &str| Config::new(format!("limit_id_zone all zone=a-b:64k rate=1r/s; {more}"));
    with("add_header X $limit_id_limit_c;").assert_refused(&["$limit_id_limit_c", "names no"]);
    with("limit_id_zone all zone=a.b:64k rate=1r/s; add_header X $limit_id_limit_a_b;")
        .assert_refused(&["a-b", "a.b"]);
    with("map $uri $limit_id_limit_a_b { default 1; } add_header X $limit_id_limit_a_b;")
        .check()
        .unwrap();
}
