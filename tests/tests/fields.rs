//! `limit_id_field`: values from the body for `cost=`, `if=` and `map`.

use limit_id_tests::body::{form, json, multipart};
use limit_id_tests::{Config, Nginx, Request};

/// `/` has these lines, and passes `$value` on. `/left` costs nothing.
fn start(http: &str, lines: &str) -> Nginx {
    Nginx::start(format!(
        "{http}
         limit_id_zone all zone=z:64k quota=100/1h scope=source;
         server {{
             %listen%;
             limit_id_headers always;
             location / {{ {lines} proxy_set_header Value $value; proxy_pass http://%upstream%; }}
             location /left {{ limit_id zone=z cost=0; empty_gif; }}
         }}"
    ))
}

#[track_caller]
fn cost(nginx: &Nginx, request: Request) -> i64 {
    let before = nginx.send("/left").remaining("z");
    assert_eq!(nginx.status(request), 200);
    before - nginx.send("/left").remaining("z")
}

const MODEL: &str = "limit_id_field $value json=/model form=model default=small;
                     map $value $price { default 1; large 10; }";

#[test]
fn a_batch_costs_as_many_calls_as_it_holds() {
    let nginx = start(
        "limit_id_field $value json= length;",
        "limit_id zone=z cost=$value;",
    );
    let batch = format!("[{}]", [r#"{"method":"a","params":[1,2]}"#; 50].join(","));
    assert_eq!(cost(&nginx, json("/", &*batch).chunked(100)), 50);
    assert_eq!(
        [json("/", r#"{"a":[1,2]}"#), form("/", "[1,2]"), "/".into()].map(|it| cost(&nginx, it)),
        [1, 2, 1]
    );
    assert_eq!(
        [
            nginx.status(json("/", &*batch)),
            nginx.status(json("/", "[1,"))
        ],
        [429, 400]
    );
    assert_eq!(nginx.upstream().requests()[0].body, batch.as_bytes());
}

#[test]
fn the_length_of_a_field_counts_elements_or_a_forms_values() {
    let nginx = start(
        "limit_id_field $value json=/to form=to length default=0;",
        "limit_id zone=z cost=$value;",
    );
    let requests = [
        json("/", r#"{"to":[1,[2,3]]}"#),
        json("/", r#"{"to":"a"}"#),
        json("/", "{}"),
        form("/", "to[]=a&to[]=a"),
    ];
    assert_eq!(requests.map(|request| cost(&nginx, request)), [2, 1, 0, 2]);
}

#[test]
fn a_map_sees_a_fields_own_text() {
    let nginx = start(MODEL, "limit_id zone=z cost=$price;");
    for (request, expected) in [
        (json("/", r#"{"model":"small"}"#), 1),
        (
            json(
                "/",
                "\u{feff}{\"MODEL\":\"l\\u0061rge\",\"model\":\"large\"}",
            ),
            10,
        ),
        (form("/", "model=large"), 10),
        (multipart("/", &[("model", "large")]), 10),
        (json("/", "{}"), 1),
        (Request::get("/?model=large"), 10),
    ] {
        assert_eq!(cost(&nginx, request), expected);
    }
    assert_eq!(
        nginx
            .connect_http2()
            .send(json("/", r#"{"model":"large"}"#))
            .remaining("z"),
        48
    );
    assert_eq!(
        nginx.upstream().requests()[4].headers.get("Value"),
        Some("small")
    );
}

#[test]
fn a_field_can_be_a_condition_a_plan_and_a_key() {
    let http = format!(
        "{MODEL}
         map $value $is_large {{ large 1; }}
         map $value $plan {{ default 2/1h; large off; }}
         limit_id_zone $value zone=each:64k quota=$plan;"
    );
    let nginx = start(
        &http,
        "limit_id zone=z if=$is_large cost=50; limit_id zone=each;",
    );
    let statuses = |model| nginx.statuses(form("/", format!("model={model}")), 3);
    assert_eq!(["large", "a", "b"].map(statuses), [[200, 200, 429]; 3]);
}

#[test]
fn a_limit_that_needs_a_field_waits_for_the_access_checks_and_others_do_not() {
    let http = format!(
        "{MODEL} map $uri $one {{ default 1; }} limit_id_zone all zone=early:64k quota=1/1h;"
    );
    let nginx = start(
        &http,
        "limit_id zone=z cost=$price; limit_id zone=early cost=$one; deny all;",
    );
    let announce = || {
        let mut connection = nginx.connect();
        connection.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n");
        connection.response().status
    };
    assert_eq!([announce(), announce()], [403, 429]);
    assert_eq!(nginx.send("/left").remaining("z"), 100);
}

#[test]
fn a_body_that_gives_no_one_value_is_refused_unless_in_a_dry_run() {
    let field =
        "limit_id_field $value json=/n form=n max_body=100; map $value $price { default 1; }";
    for (cost, lacking) in [("$value", 400), ("$price", 200)] {
        let (enforced, trial) = (
            start(field, &format!("limit_id zone=z cost={cost};")),
            start(field, &format!("limit_id zone=z cost={cost} dry_run;")),
        );
        for (request, status) in [
            (json("/", r#"{"n":1,"n":2}"#), 400),
            (form("/?n=1", "n=2"), 400),
            (json("/", r#"{"n":1"#), 400),
            (json("/", r#"{"n":"many"}"#), lacking),
            (json("/", "{}"), lacking),
            (form("/", "n=1&".repeat(50)).chunked(10), 413),
            (form("/", "n=1").header("Content-Encoding", "gzip"), 415),
        ] {
            assert_eq!(
                [enforced.status(&request), trial.status(&request)],
                [status, 200],
                "{request:?}"
            );
        }
    }
}

#[test]
fn a_line_end_in_a_field_starts_no_header() {
    let nginx = start(MODEL, "limit_id zone=z cost=$price;");
    assert_eq!(
        nginx.status(json("/", r#"{"model":"a\r\nAdmin: yes"}"#)),
        200
    );
    assert_eq!(
        nginx.upstream().requests()[0].headers.get("Value"),
        Some("a  Admin: yes")
    );
}

#[test]
fn a_field_that_is_read_before_the_body_gives_500_and_says_why() {
    for lines in [
        "set $copy $value;",
        "set $copy $price; limit_id zone=z cost=$copy;",
        "if ($price = 10) { return 403; }",
        "if ($price = 1) { return 200 cheap; }",
        "if ($value != large) { return 302 /small; }",
        "return 200 $value;",
    ] {
        let nginx = start(MODEL, lines);
        let response = nginx.send(json("/", r#"{"model":"large"}"#));
        assert_eq!(
            (response.status, &response.json()["status"]),
            (500, &500.into()),
            "{lines}"
        );
        nginx.wait_for_log("the field \"$value\" was read before the body");
        assert_eq!(nginx.upstream().count(), 0);
    }
}

#[test]
fn return_and_the_access_log_get_a_field_that_a_limit_uses() {
    let nginx = Nginx::start(format!(
        "{MODEL}
         limit_id_zone all zone=z:64k quota=10/1h;
         log_format values '$status $value';
         server {{
             %listen%;
             access_log values.log values;
             location / {{ limit_id zone=z cost=$price; return 200 $value; }}
             location /closed {{ deny all; }}
         }}"
    ));
    assert_eq!(nginx.send(form("/", "model=large")).text(), "large");
    assert_eq!(
        ["/", "/closed"].map(|path| nginx.status(form(path, "model=a"))),
        [429, 403]
    );
    assert_eq!(
        nginx.wait_for_lines("values.log", 3),
        ["200 large", "429 a", "403 -"]
    );
    assert!(nginx.error_log().lines_with("before the body").is_empty());
}

#[test]
fn a_mistake_in_a_field_fails_the_config_test() {
    for (line, words) in [
        ("$a", "json=/pointer or form=NAME"),
        ("a json=/a", "expected $name"),
        ("$a json=", "needs length"),
        ("$a json=a", "starts with"),
        ("$a header=A", "unknown parameter"),
        ("$a json=/a max_body=1g", "max_body=1g"),
        ("$a json=/a; limit_id_field $a json=/b", "duplicate"),
    ] {
        Config::new(format!("limit_id_field {line};")).assert_refused(&[words]);
    }
}
