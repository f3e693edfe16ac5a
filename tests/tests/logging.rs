//! Error-log lines: stock's wording, no credentials, and a bounded number.

use std::time::Instant;

use limit_id_tests::{Nginx, Request, wait_until};

/// The line from `opening` on, with the excess, which drains as the test runs, replaced by `N`.
fn message(line: &str, opening: &str) -> String {
    let message = &line[line.find(opening).unwrap()..];
    let Some((before, rest)) = message.split_once("excess: ") else {
        return message.to_owned();
    };
    let (whole, fraction) = rest.split_once('.').expect(line);
    let (thousandths, after) = fraction.split_at(3);
    assert!(whole.parse::<u64>().is_ok() && thousandths.parse::<u64>().is_ok());
    format!("{before}excess: N{after}")
}

#[test]
fn lines_keep_the_wording_of_stock_and_add_the_key_and_path() {
    let nginx = Nginx::start(
        "limit_id_key $caller ip;
         limit_id_zone $caller zone=rate:64k rate=1r/d;
         limit_id_zone $caller zone=quota:64k quota=1/1h;
         limit_id_zone $caller zone=slots:64k concurrent=1;
         server {
             %listen%;
             server_name shop.test;
             location /rate { limit_id zone=rate; empty_gif; }
             location /delay { limit_id zone=rate burst=1; empty_gif; }
             location /quota { limit_id zone=quota; empty_gif; }
             location /hold { limit_id zone=slots; proxy_pass http://%upstream%; }
         }",
    );
    nginx.exhaust("/rate?page=2");
    nginx.exhaust("/quota");
    let _waiting = (nginx.begin("/delay"), nginx.begin_held("/hold"));
    nginx.exhaust("/hold");

    let context = r#"client: 127.0.0.1, server: shop.test, key: "ip:127.0.0.1""#;
    for (path, level, start) in [
        (
            "/rate",
            "[error]",
            r#"limiting requests, excess: N by zone "rate""#,
        ),
        (
            "/quota",
            "[error]",
            r#"limiting requests, excess: N by zone "quota""#,
        ),
        (
            "/delay",
            "[warn]",
            r#"delaying request, excess: N, by zone "rate""#,
        ),
        (
            "/hold",
            "[error]",
            r#"limiting connections by zone "slots""#,
        ),
    ] {
        let line = nginx.wait_for_log(&format!(r#"path: "{path}""#));
        let expected = format!(r#"{start}, {context}, path: "{path}""#);
        assert_eq!(message(&line, &start[..8]), expected);
        // fail2ban's filter expects the connection number before the message.
        assert!(line.contains(level) && line.contains(": *"), "{line}");
    }
    let line = nginx.wait_for_log(r#"path: "/rate""#);
    assert!(line.contains("excess: 1.000") || line.contains("excess: 0.999"));
}

#[test]
fn the_level_is_configurable_and_delays_are_one_level_lower() {
    for (level, of_delays) in [
        ("error", "warn"),
        ("warn", "notice"),
        ("notice", "info"),
        ("info", ""),
    ] {
        let nginx = Nginx::start(format!(
            "limit_id_zone all zone=z:64k rate=1r/h;
             limit_id_log_level {level};
             server {{ %listen%; location / {{ limit_id zone=z burst=1 dry_run; empty_gif; }} }}"
        ));
        assert_eq!(nginx.statuses("/", 3), [200; 3]);
        let refusal = nginx.wait_for_log("limiting requests");
        assert!(refusal.contains(&format!("[{level}]")), "{refusal}");
        if !of_delays.is_empty() {
            let delay = nginx.wait_for_log("delaying request");
            assert!(delay.contains(&format!("[{of_delays}]")), "{delay}");
        }
    }
}

#[test]
fn no_credential_reaches_the_log_or_the_response() {
    let nginx = Nginx::start(
        "limit_id_key $caller authorization header=X-API-Key cookie=session arg=key;
         limit_id_zone $caller zone=keyed:64k quota=1/1h;
         limit_id_zone $http_x_api_key zone=plain:64k quota=1/1h;
         server {
             %listen%;
             location /keyed { limit_id zone=keyed; empty_gif; }
             location /plain { limit_id zone=plain; empty_gif; }
             location /dry { limit_id zone=keyed dry_run; empty_gif; }
         }",
    );
    let too_many = (0..65).fold(String::new(), |query, n| query + &format!("&key=s3cret{n}"));
    for (path, extra, status) in [
        ("/keyed", "", 200),
        ("/keyed", "", 429),
        ("/plain", "", 200),
        ("/plain", "", 429),
        ("/dry", "", 200),
        ("/keyed", &too_many, 400),
        ("/dry", &too_many, 200),
    ] {
        let response = nginx.send(
            Request::get(&format!("{path}?key=s3cret-a{extra}"))
                .bearer("s3cret-b")
                .header("X-API-Key", "s3cret-c")
                .header("Cookie", "session=s3cret-d")
                .header("Referer", "http://localhost/?key=s3cret-e"),
        );
        assert_eq!(response.status, status, "{path}");
        let shown = format!("{:?} {}", response.headers, response.body.escape_ascii());
        assert!(!shown.contains("s3cret"), "{shown}");
    }
    let log = nginx.error_log();
    assert!(log.lines_with(r#"key: "hash:"#).len() >= 3);
    assert_eq!(log.lines_with("s3cret"), [""; 0]);
}

#[test]
fn a_path_or_user_name_cannot_break_out_of_its_field() {
    let nginx = Nginx::start(
        "limit_id_key $caller $uri;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    nginx.exhaust("/a%0Asecond-line%22%1B%25s%25n");
    let log = nginx.error_log();
    let lines = log.lines_with("second-line");
    assert_eq!(lines.len(), 1, "{lines:?}");
    assert!(lines[0].contains("limiting requests") && !lines[0].contains('\x1b'));
    let bare_quotes = lines[0].replace(r#"\""#, "").matches('"').count();
    assert_eq!(bare_quotes, 6, "{}", lines[0]);
}

#[test]
fn a_very_long_path_and_user_name_still_give_a_line() {
    let nginx = Nginx::start(
        "limit_id_key $caller $uri;
         limit_id_zone $caller zone=z:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=z; empty_gif; } }",
    );
    nginx.exhaust(format!("/{}", "%22".repeat(2000)));
    nginx.wait_for_log(r#"by zone "z", client: 127.0.0.1,"#);
}

#[test]
fn a_flood_is_logged_at_20_lines_a_second_and_the_rest_is_counted() {
    const REFUSALS: usize = 1000;
    let nginx = Nginx::start(
        "limit_id_zone all zone=flooded:64k quota=1/1h;
         limit_id_zone all zone=quiet:64k quota=1/1h;
         server {
             %listen%;
             location / { limit_id zone=flooded; empty_gif; }
             location /quiet { limit_id zone=quiet; empty_gif; }
         }",
    );
    let start = Instant::now();
    let refused = nginx.connect().count_status(429, ["/"; REFUSALS + 1]);
    assert_eq!(refused, REFUSALS);
    let seconds_touched = start.elapsed().as_secs() as usize + 2;

    nginx.exhaust("/quiet");
    nginx.wait_for_log(r#"by zone "quiet""#);
    let logged = nginx.error_log().lines_with(r#"path: "/""#).len();
    assert!((20..=20 * seconds_touched).contains(&logged), "{logged}");
    wait_until("every refusal to be logged or counted", || {
        let log = nginx.error_log();
        let counts = log.text().split("suppressed ").skip(1).map(|rest| {
            let digits = rest.split(|c: char| !c.is_ascii_digit()).next();
            digits.unwrap().parse::<usize>().unwrap()
        });
        logged + counts.sum::<usize>() == REFUSALS
    });
}
