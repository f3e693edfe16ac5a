//! A mistake fails `nginx -t`, with a message that quotes the value and says what is allowed.

use limit_id_tests::Config;

const ZONES: &str = "
    limit_id_zone all zone=pace:64k rate=1r/s;
    limit_id_zone all zone=daily:64k quota=1/day;
    limit_id_zone all zone=slots:64k concurrent=1;";

/// Each case is a directive, the value that the message quotes, and a hint that it gives.
fn assert_refused(place: impl Fn(&str) -> String, cases: &[(&str, &str, &str)]) {
    for (directive, value, hint) in cases {
        Config::new(place(directive)).assert_refused(&[&format!("\"{value}\""), hint]);
    }
}

fn in_http(directive: &str) -> String {
    format!("{directive};")
}

fn in_location(directive: &str) -> String {
    format!("{ZONES} server {{ %listen%; location / {{ {directive}; }} }}")
}

fn as_limit(parameters: &str) -> String {
    format!("limit_id_zone all zone=z:64k {parameters};")
}

#[test]
fn every_documented_form_is_accepted() {
    let config = Config::new(
        r#"limit_id_secret secret;
           limit_id_key $caller $remote_user authorization header=X-Key cookie=c arg=a ip=24/56;
           limit_id_key $strict header=X-Key required;
           limit_id_zone $caller zone=a:32k rate=10r/5m scope=source on_full=evict;
           limit_id_zone $strict zone=b:1M quota=1000/week tz=Europe/Berlin on_full=refuse;
           limit_id_zone "$host $uri" quota=3/1h scope=destination zone=c:1m;
           limit_id_zone all zone=d:65536 concurrent=10 scope=global;
           limit_id zone=a burst=5 delay=2;
           limit_id_status 503;
           limit_id_dry_run off;
           limit_id_log_level notice;
           limit_id_headers refused legacy;
           server {
               %listen%;
               limit_id zone=b dry_run;
               location /a { limit_id nodelay burst=5 zone=a; limit_id zone=b off; }
               location /b { limit_id off; limit_id zone=c; limit_id zone=d concurrent=2; }
           }"#,
    );
    let output = config.file("secret", "s".repeat(32)).check().unwrap();
    assert!(!output.contains("[warn]"), "{output}");
}

#[test]
fn the_module_may_be_loaded_and_not_used() {
    let nginx = Config::new("server { %listen%; location / { empty_gif; } }").start();
    assert_eq!(nginx.status("/"), 200);
    let without_http = Config::whole_file("load_module %module%; events { }");
    assert_eq!(without_http.start().worker_pids().len(), 1);
}

#[test]
fn a_bad_key_is_refused() {
    assert_refused(
        in_http,
        &[
            ("limit_id_key caller ip", "caller", "$"),
            ("limit_id_key $k bearer", "bearer", "authorization"),
            ("limit_id_key $k header=", "header=", ""),
            ("limit_id_key $k cookie=", "cookie=", ""),
            ("limit_id_key $k arg=", "arg=", ""),
            ("limit_id_key $k ip=24", "ip=24", ""),
            ("limit_id_key $k ip=33/64", "ip=33/64", "32"),
            ("limit_id_key $k ip=32/129", "ip=32/129", "128"),
            ("limit_id_key $k ip=a/b", "ip=a/b", ""),
            ("limit_id_key $k required", "$k", "source"),
            ("limit_id_key $k $nothing", "nothing", "unknown"),
            ("limit_id_key $k ip; limit_id_key $k ip", "$k", "duplicate"),
            ("limit_id_key $host ip", "host", "duplicate"),
        ],
    );
}

#[test]
fn a_bad_zone_name_size_or_key_is_refused() {
    assert_refused(
        |zone| format!("limit_id_zone {zone} rate=1r/s;"),
        &[
            ("all zone=z", "zone=z", "SIZE"),
            ("all zone=:1m", "zone=:1m", "NAME"),
            ("all zone=z:big", "zone=z:big", ""),
            ("all zone=z:31k", "zone=z:31k", "32k"),
            ("all zone=zoné:1m", "zone=zoné:1m", ""),
            ("all scope=global", "limit_id_zone", "zone="),
            ("$nothing zone=z:1m", "nothing", "unknown"),
        ],
    );
}

#[test]
fn a_bad_limit_is_refused() {
    for (limit, hint) in [
        ("rate=5/s", "r/s"),
        ("rate=5r/x", "r/s"),
        ("rate=0r/s", "r/s"),
        ("rate=-1r/s", "r/s"),
        ("rate=1.5r/s", "r/s"),
        ("rate=1r/0s", "r/s"),
        ("rate=99999999999999999999r/s", ""),
        ("quota=5", "day"),
        ("quota=/day", "day"),
        ("quota=5/", "day"),
        ("quota=5/fortnight", "day"),
        ("quota=-5/day", "day"),
        ("quota=5/0s", "day"),
        ("quota=5/99999999999999999y", ""),
        ("quota=99999999999999999999/day", ""),
        ("concurrent=", ""),
        ("concurrent=many", ""),
        ("concurrent=0", ""),
        ("concurrent=99999999999999999999", ""),
    ] {
        assert_refused(as_limit, &[(limit, limit, hint)]);
    }
}

#[test]
fn a_zone_has_exactly_one_limit() {
    assert_refused(
        as_limit,
        &[
            ("scope=global", "z", "rate="),
            ("rate=1r/s quota=1/day", "quota=1/day", ""),
            ("rate=1r/s rate=2r/s", "rate=2r/s", ""),
        ],
    );
}

#[test]
fn a_bad_zone_option_is_refused() {
    assert_refused(
        as_limit,
        &[
            ("rate=1r/s scope=local", "scope=local", "destination"),
            ("rate=1r/s on_full=grow", "on_full=grow", "refuse"),
            ("rate=1r/s burst=5", "burst=5", ""),
            ("quota=1/day tz=Mars/Olympus", "tz=Mars/Olympus", ""),
            ("quota=1/1h tz=UTC", "tz=UTC", "calendar"),
            ("rate=1r/s tz=UTC", "tz=UTC", "calendar"),
            ("concurrent=1 tz=UTC", "tz=UTC", "calendar"),
        ],
    );
}

#[test]
fn a_zone_is_defined_once() {
    assert_refused(
        |second| format!("{ZONES} {second};"),
        &[("limit_id_zone all zone=pace:64k rate=1r/s", "pace", "")],
    );
}

#[test]
fn a_limit_names_one_zone_that_exists() {
    assert_refused(
        in_location,
        &[
            ("limit_id zone=nowhere", "nowhere", "unknown"),
            ("limit_id zone=nowhere off", "nowhere", "unknown"),
            ("limit_id burst=5", "limit_id", "zone="),
            ("limit_id zone=pace zone=daily", "zone=daily", ""),
            ("limit_id zone=pace; limit_id zone=pace", "pace", ""),
            ("limit_id zone=pace; limit_id zone=pace off", "pace", ""),
        ],
    );
    assert_refused(in_http, &[("limit_id zone=nowhere", "nowhere", "unknown")]);
}

#[test]
fn a_bad_limit_parameter_is_refused() {
    assert_refused(
        in_location,
        &[
            ("limit_id zone=pace quickly", "quickly", "burst"),
            ("limit_id zone=pace burst=lots", "burst=lots", ""),
            ("limit_id zone=pace burst=-1", "burst=-1", ""),
            (
                "limit_id zone=pace burst=99999999999",
                "burst=99999999999",
                "",
            ),
            ("limit_id zone=pace delay=soon", "delay=soon", ""),
            (
                "limit_id zone=pace burst=5 nodelay delay=2",
                "delay=2",
                "nodelay",
            ),
            ("limit_id zone=slots concurrent=0", "concurrent=0", ""),
            ("limit_id zone=pace off burst=5", "off", ""),
        ],
    );
}

#[test]
fn a_parameter_for_another_type_of_zone_is_refused() {
    assert_refused(
        in_location,
        &[
            ("limit_id zone=daily burst=5", "burst=5", "rate"),
            ("limit_id zone=daily nodelay", "nodelay", "rate"),
            ("limit_id zone=slots delay=2", "delay=2", "rate"),
            ("limit_id zone=pace concurrent=2", "concurrent=2", "pace"),
            ("limit_id zone=daily concurrent=2", "concurrent=2", "daily"),
        ],
    );
}

#[test]
fn a_bad_setting_is_refused() {
    assert_refused(
        in_location,
        &[
            ("limit_id_status 200", "200", "400"),
            ("limit_id_status 600", "600", "599"),
            ("limit_id_status busy", "busy", "400"),
            ("limit_id_dry_run maybe", "maybe", "off"),
            ("limit_id_log_level debug", "debug", "notice"),
            ("limit_id_headers never", "never", "always"),
            ("limit_id_headers always modern", "modern", "legacy"),
        ],
    );
}

#[test]
fn a_setting_stands_once_in_a_block() {
    for (name, value) in [
        ("limit_id_status", "503"),
        ("limit_id_dry_run", "on"),
        ("limit_id_log_level", "warn"),
        ("limit_id_headers", "always"),
        ("limit_id_secret", "secret"),
    ] {
        Config::new(format!("{name} {value}; {name} {value};"))
            .file("secret", "s".repeat(32))
            .assert_refused(&[name, "duplicate"]);
    }
}

#[test]
fn keys_zones_and_the_secret_belong_in_http() {
    assert_refused(
        in_location,
        &[
            ("limit_id_key $k ip", "limit_id_key", "not allowed here"),
            (
                "limit_id_zone all zone=z:1m rate=1r/s",
                "limit_id_zone",
                "not allowed here",
            ),
            (
                "limit_id_secret secret",
                "limit_id_secret",
                "not allowed here",
            ),
        ],
    );
}

#[test]
fn a_missing_or_empty_secret_file_is_refused() {
    Config::new("limit_id_secret absent.key;").assert_refused(&["absent.key\"", "No such file"]);
    Config::new("limit_id_secret empty.key;")
        .file("empty.key", "")
        .assert_refused(&["empty.key\""]);
    let utf_16: Vec<u8> = "\u{FEFF}0123456789abcdef\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let wide = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&wide, utf_16).unwrap();
    Config::new(format!("limit_id_secret {};", wide.path().display()))
        .assert_refused(&["is UTF-16"]);
}

#[test]
fn a_constant_that_was_meant_as_a_key_is_refused() {
    assert_refused(
        |key| format!("limit_id_zone {key} zone=z:64k rate=1r/s; limit_id_key $client ip;"),
        &[
            ("client", "client", "write $client"),
            ("ip", "ip", "limit_id_key $caller ip;"),
            ("ip=24/56", "ip=24/56", "limit_id_key"),
            ("authorization", "authorization", "limit_id_key"),
            ("header=X-API-Key", "header=X-API-Key", "limit_id_key"),
        ],
    );
    Config::new("limit_id_zone header zone=z:64k rate=1r/s;")
        .check()
        .unwrap();
}

#[test]
fn a_key_that_no_location_confirms_gets_a_warning() {
    let key = "limit_id_key $caller authorization ip confirm=1m;";
    let output = Config::new(key).check().unwrap();
    assert!(
        output.contains(r#""$caller" has confirm=, but no location has "limit_id_confirm""#),
        "{output}"
    );

    let confirmed =
        format!("server {{ %listen%; location / {{ limit_id_confirm $caller; }} }} {key}");
    let output = Config::new(confirmed).check().unwrap();
    assert!(!output.contains("[warn]"), "{output}");
}
