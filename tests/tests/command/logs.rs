//! Logs and configurations as people have them.

use super::{Files, TWO_AN_HOUR, combined, command, text_of};
use flate2::{Compression, write::GzEncoder};
use std::io::Write;

#[test]
fn rotated_compressed_and_resaved_logs_give_one_result_in_any_order() {
    let lines: Vec<_> = (0..30)
        .map(|n| {
            combined(
                ["2001:db8::1", "2001:db8::2", "203.0.113.7"][n % 3],
                n as u32,
                "/",
            )
        })
        .collect();
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(lines[..10].concat().as_bytes()).unwrap();
    let files = Files::new(TWO_AN_HOUR, &lines.concat())
        .with("old.gz", packed.finish().unwrap())
        .with(
            "windows",
            format!(
                "\u{feff}{}\r\n",
                lines[10..20].concat().replace('\n', "\r\n")
            ),
        )
        .with("new", lines[20..].concat().trim_end());
    let whole = files.json("replay conf log");
    assert_eq!(
        (
            &whole["refused"],
            &whole["zones"][0]["most_refused"][0]["label"]
        ),
        (&26.into(), &"ip:2001:db8::/64".into())
    );
    assert_eq!(files.json("replay conf new old.gz windows"), whole);
    let input = std::fs::File::open(files.0.path().join("old.gz")).unwrap();
    assert!(
        text_of(
            command()
                .args(["replay", "conf"])
                .current_dir(&files.0)
                .stdin(input)
                .output()
                .unwrap()
        )
        .starts_with("10 requests")
    );
}

#[test]
fn a_request_counts_from_when_it_began() {
    let conf =
        format!("log_format timed '$msec $request_time $remote_addr \"$request\"'; {TWO_AN_HOUR}");
    let log = ["10.0 0.1", "11.0 0.1", "40.0 35.0"]
        .map(|times| format!("18000000{times} ::1 \"GET / HTTP/2.0\"\n"))
        .concat();
    assert_eq!(
        Files::new(&conf, &log).statuses(),
        ["PASSED", "REJECTED", "PASSED"]
    );
}

#[test]
fn junk_and_a_torn_line_are_counted_and_another_format_stops_it() {
    let junk = combined("::1", 1, "/").replace("GET / HTTP/1.1", "\\x16\\x03\\x01");
    let files = Files::new(
        TWO_AN_HOUR,
        &[
            combined("::1", 0, "/"),
            junk,
            "::1 - - [05/Jan \"GET /?key=s3cret".to_owned(),
        ]
        .concat(),
    );
    let text = files.text("replay conf log");
    assert!(
        text.contains("1 request: The request is junk")
            && text.contains("1 of the lines could not")
            && !text.contains("s3cret")
    );
    let error = files
        .with("log", "2026/01/05 [error] something else\n")
        .error("replay conf log");
    assert!(
        error.contains("$remote_addr - $remote_user [$time_local]"),
        "{error}"
    );
}

#[test]
fn a_json_log_shows_no_credential_and_drives_no_terminal() {
    let conf = r#"log_format json escape=json '{"t":"$time_iso8601","user":"$http_user",' '"auth":"$http_authorization","r":"$request"}';
        limit_id_key $caller $http_user authorization; limit_id_zone $caller zone=z:1m quota=1/1h; server { limit_id zone=z; }"#;
    let line = |user, auth| {
        format!(
            r#"{{"t":"2026-01-05T10:00:00+01:00","user":"{user}","auth":"{auth}","r":"GET /%1b[2J?k=s3cret HTTP/1.1"}}"#
        ) + "\n"
    };
    let files = Files::new(
        conf,
        &[line(r#"a\",\"\u001B[2J"#, ""), line("", "Bearer s3cret")]
            .concat()
            .repeat(2),
    );
    let text = files.text("replay conf log") + &files.text("replay conf log --each");
    assert!(
        text.contains(r#"user:a","\u{1b}[2J"#)
            && text.contains("hash:")
            && !text.contains(['\x1b'])
            && !text.contains("s3cret"),
        "{text}"
    );
}

#[test]
fn what_cannot_be_told_is_named_with_its_line_and_its_requests() {
    let conf = "limit_id_key $caller authorization ip; limit_id_zone $caller zone=z:1m quota=2/1h;
                server { limit_id zone=z; include gone.conf;
                    location /a { if (-f /closed) { return 503; } access_by_lua_block { say('}') -- it's
                    } } }";
    let text = Files::new(
        conf,
        &[combined("::1", 0, "/a"), combined("::1", 1, "/b")].concat(),
    )
    .text("replay conf log");
    for note in [
        "2 requests: The log lacks $caller",
        "\"$caller\"';",
        "2 requests: conf:2: \"include\"",
        "1 request: conf:3: \"if\"",
        "conf:3: \"access_by",
    ] {
        assert!(text.contains(note), "{note} in {text}");
    }
}

#[test]
fn includes_and_the_output_of_nginx_t_read_alike() {
    let (main, site) = (
        "events {}\nhttp { include *.site; }\n",
        format!("# it's a site\n{TWO_AN_HOUR}"),
    );
    let dump = format!(
        "nginx: syntax is ok\n# configuration file /x/nginx.conf:\n{main}\n# configuration file /x/a.site:\n{site}\n"
    );
    let files = Files::new(main, &combined("::1", 0, "/").repeat(3))
        .with("a.site", &site)
        .with("dump", dump);
    assert_eq!(
        (
            files.json("replay conf log")["refused"].clone(),
            files.json("replay dump log")["refused"].clone()
        ),
        (1.into(), 1.into())
    );
    assert!(
        files
            .text("explain dump /")
            .contains("z: quota 2/1h, by $caller  # /x/a.site:2")
    );
    assert!(
        files
            .with("conf", "include conf;")
            .error("explain conf")
            .contains("nested too deeply")
    );
}

#[test]
fn logged_usage_and_stock_s_slots_are_followed() {
    let conf = "log_format f '$msec $request_time \"$request\" $limit_id_llm_usd';
                limit_id_zone all zone=z:1m quota=1/day unit=usd; server { limit_id zone=z; }";
    let log = ["0.6", "0.6", "0.3"]
        .map(|cost| format!("1800000000.5 2.0 \"POST /v1/chat/completions HTTP/1.1\" {cost}\n"))
        .concat();
    assert_eq!(
        Files::new(conf, &log).statuses(),
        ["PASSED", "REJECTED", "PASSED"]
    );
    let stock = conf.replace(
        "limit_id_zone all zone=z:1m quota=1/day unit=usd",
        "limit_conn_zone $server_name zone=z:1m",
    );
    assert_eq!(
        Files::new(
            &stock.replace("limit_id zone=z", "server_name a; limit_conn z 2"),
            &log
        )
        .statuses(),
        ["PASSED", "PASSED", "REJECTED"]
    );
}

#[test]
fn a_named_location_is_met_where_the_log_shows_it() {
    let conf = "log_format f '$msec \"$request\" $status $upstream_addr'; limit_id_zone all zone=z:1m quota=1/1h;
                server { location / { try_files $uri @app; } location @app { limit_id zone=z; proxy_pass http://app; } }";
    let line = |(path, upstream)| format!("1800000000.5 \"GET {path} HTTP/1.1\" 200 {upstream}\n");
    let log = [
        ("/a.js", "127.0.0.1:81"),
        ("/file", "-"),
        ("/b.js", "127.0.0.1:81"),
    ]
    .map(line)
    .concat();
    assert_eq!(
        Files::new(conf, &log).statuses(),
        ["PASSED", "-", "REJECTED"]
    );
}

#[test]
fn a_cut_archive_a_misspelt_directive_and_an_unknown_port_are_errors() {
    let mut packed = GzEncoder::new(Vec::new(), Compression::none());
    packed
        .write_all(combined("::1", 0, "/").repeat(50).as_bytes())
        .unwrap();
    let files = Files::new(TWO_AN_HOUR, "").with("log", &packed.finish().unwrap()[..2000]);
    assert!(
        files
            .error("replay conf log")
            .contains("log cannot be read to its end")
    );
    assert!(files.error("explain conf http://a:9/").contains("port 9"));
    assert!(
        files
            .with("conf", TWO_AN_HOUR.replace("{ limit_id", "{ limit_idd"))
            .error("explain conf")
            .contains("\"limit_idd\"")
    );
}

#[test]
fn the_notes_say_what_a_log_cannot_tell_of_error_pages_preflights_and_callers() {
    let conf = "limit_id_zone $remote_addr zone=z:1m quota=9/1h;
        limit_id_zone $remote_user zone=tokens:1m quota=9/1h unit=tokens;
        server {
            location / { limit_id zone=z; error_page 502 = /paid; }
            location /v1/ { limit_id zone=tokens; }
        }";
    let log = combined("192.0.2.1", 0, "/").replace("GET", "OPTIONS")
        + &combined("192.0.2.1", 1, "/v1/chat/completions").replace("GET", "POST");
    let report = Files::new(conf, &log).text("replay conf log");
    for note in ["who went there", "CORS preflight", "gets 401"] {
        assert!(report.contains(note), "{report}");
    }
}
