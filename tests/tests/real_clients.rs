//! Stock clients, each allowed one retry, wait as long as a refusal says. fail2ban reads the log.

use std::process::Command;

use limit_id_tests::{Installation, Nginx, Port, Reply, Request, repository_root};

/// The window outlasts any client's own first backoff.
const SHORT: &str = "quota=1/3s";

fn limited_to(limit: &str, location: &str) -> Nginx {
    Nginx::start(format!(
        "limit_id_key $caller authorization required;
         limit_id_zone $caller zone=z:64k {limit};
         log_format outcome $limit_id_status;
         server {{ access_log outcomes.log outcome; limit_id zone=z; {location} }}"
    ))
}

fn http_api(limit: &str) -> Nginx {
    let nginx = limited_to(
        limit,
        "%listen%; location / { proxy_pass http://%upstream%; }",
    );
    nginx.upstream().reply_with(|_| {
        Reply::ok()
            .header("Content-Type", "application/json")
            .body(r#"{"id":"done"}"#)
    });
    nginx
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.env("no_proxy", "*").output();
    let output =
        output.unwrap_or_else(|error| panic!("{command:?}: {error}; scripts/test installs it"));
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Makes two calls with a client of `tests/clients/clients.py`.
fn python(client: &str, addresses: &[std::net::SocketAddr]) -> String {
    output_of(
        Command::new(repository_root().join("target/python/bin/python"))
            .arg(repository_root().join("tests/clients/clients.py"))
            .arg(client)
            .args(addresses.iter().map(ToString::to_string)),
    )
}

#[track_caller]
fn assert_waited_once(nginx: &Nginx) {
    assert_eq!(
        nginx.wait_for_lines("outcomes.log", 3),
        ["PASSED", "REJECTED", "PASSED"]
    );
}

#[test]
fn curl_waits_out_a_quota_and_a_rate() {
    for limit in [SHORT, "rate=20r/m"] {
        let nginx = http_api(limit);
        let bodies = output_of(Command::new("curl").args([
            "-fsS",
            "--retry",
            "1",
            "--oauth2-bearer",
            "alice",
            &nginx.url("/[1-2]"),
        ]));
        assert_eq!(bodies.matches("done").count(), 2, "{bodies}");
        assert_waited_once(&nginx);
    }
}

#[test]
fn urllib3_waits_out_a_short_limit() {
    let nginx = http_api(SHORT);
    assert_eq!(python("urllib3", &[nginx.address()]), "200\n200\n");
    assert_waited_once(&nginx);
}

#[test]
fn the_openai_sdk_waits_out_a_short_limit() {
    let nginx = http_api(SHORT);
    assert_eq!(python("openai", &[nginx.address()]), "done\ndone\n");
    assert_waited_once(&nginx);
}

#[test]
fn the_openai_sdk_gives_up_at_once_on_a_long_limit_and_has_the_reason() {
    // The SDK would sleep through the shorter one, but for X-Should-Retry.
    for limit in ["quota=1/1d", "quota=1/110s"] {
        let mut nginx = http_api(limit);
        let outcomes = python("openai", &[nginx.address()]);
        assert!(
            outcomes.starts_with("done\nRateLimitError") && outcomes.contains("is spent"),
            "{outcomes}"
        );
        nginx.stop();
        assert_eq!(nginx.read_file("outcomes.log"), "PASSED\nREJECTED\n");
    }
}

#[test]
fn a_grpc_client_waits_out_a_short_limit() {
    let ports = [Port::reserve(), Port::reserve()];
    let [front, application] = ports.each_ref().map(Port::address);
    let http2 = if Installation::get().has_http2_directive() {
        "; http2 on"
    } else {
        " http2"
    };
    let nginx = limited_to(
        SHORT,
        &format!("listen {front}{http2}; location / {{ grpc_pass {application}; }}"),
    );
    assert_eq!(python("grpc", &[front, application]), "echoed\nechoed\n");
    assert_waited_once(&nginx);
}

#[test]
fn fail2bans_stock_filter_finds_the_refused_address_and_no_other() {
    let mut nginx = Nginx::start(
        "limit_id_key $caller $http_x_user ip;
         limit_id_zone $caller zone=rate:64k rate=1r/h;
         limit_id_zone $caller zone=quota:64k quota=1/1h;
         limit_id_zone $caller zone=trial:64k quota=1/1h;
         server {
             %listen%;
             location /rate { limit_id zone=rate; empty_gif; }
             location /quota { limit_id zone=quota; empty_gif; }
             location /trial { limit_id zone=trial dry_run; empty_gif; }
         }",
    );
    for (path, client, second) in [
        ("/rate", "127.0.0.2", 429),
        ("/quota", "127.0.0.3", 429),
        ("/trial", "127.0.0.4", 200),
    ] {
        let request = Request::get(path)
            .header("X-User", "a, client: 127.0.0.9,")
            .from_address(client);
        assert_eq!(nginx.statuses(request, 2), [200, second]);
    }
    nginx.stop();
    let log = nginx.dir().join("error.log");
    let addresses = output_of(
        Command::new("fail2ban-regex")
            .args(["--out", "ip"])
            .arg(log)
            .arg("nginx-limit-req"),
    );
    assert_eq!(addresses, "127.0.0.2\n127.0.0.3\n");
}
