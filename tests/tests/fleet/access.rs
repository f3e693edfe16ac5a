//! Passwords, ACL users, databases and TLS.

use limit_id_tests::redis::{Authority, Cluster, Redis, node};
use limit_id_tests::{Config, repository_root, wait_until};

use super::{DOWN, patient, start};

const HTTP: &str = "limit_id_zone all zone=quota:64k quota=1/1h   store=fleet;
                    limit_id_zone all zone=slots:64k concurrent=5 store=fleet;
                    server { %listen%; location / { limit_id zone=quota; limit_id zone=slots; empty_gif; } }";

fn config(store: &str) -> Config {
    node(&patient(store), HTTP)
}

#[track_caller]
fn assert_let_in(config: Config) {
    let nginx = start(config);
    assert_eq!(nginx.statuses("/", 2), [200, 429]);
    let log = nginx.error_log();
    assert!(
        !log.contains("sesame") && !log.contains("a call failed"),
        "{log}"
    );
}

#[track_caller]
fn assert_kept_out(config: Config, why: &str) {
    let nginx = config.start();
    // On a slow machine, the first try to connect may time out.
    wait_until(why, || {
        nginx
            .error_log()
            .lines_with(DOWN)
            .iter()
            .any(|line| line.to_lowercase().contains(why))
    });
    assert_eq!(nginx.status("/"), 503);
    assert!(
        !nginx.error_log().contains("sesame"),
        "{}",
        nginx.error_log()
    );
}

#[test]
fn a_password_comes_from_the_url() {
    let redis = Redis::with("requirepass open/sesame@1");
    assert_let_in(config(&format!(
        "redis://:open%2Fsesame%401@{}",
        redis.address()
    )));
}

#[test]
fn a_password_comes_from_a_file_however_it_was_saved() {
    let redis = Redis::with("requirepass sesame");
    for saved in ["sesame", "sesame\n", "\u{feff}sesame\r\n"] {
        assert_let_in(
            config(&format!("{} password_file=password", redis.url())).file("password", saved),
        );
        redis.cli(&["FLUSHALL"]);
    }
}

#[test]
fn a_wrong_or_missing_password_is_named_as_the_cause_and_never_logged() {
    let redis = Redis::with("requirepass other");
    assert_kept_out(
        config(&format!("redis://:sesame@{}", redis.address())),
        "password",
    );
    assert_kept_out(config(&redis.url()), "auth");
}

#[test]
fn a_server_that_echoes_the_password_does_not_get_it_logged() {
    let redis = Redis::with("rename-command AUTH \"\"");
    assert_kept_out(
        config(&format!("redis://:sesame@{}", redis.address())),
        "auth",
    );
}

fn documented_acl() -> String {
    let manual = std::fs::read_to_string(repository_root().join("docs/fleet.md")).unwrap();
    manual
        .lines()
        .find(|line| line.starts_with("user limit_id "))
        .unwrap()
        .replace("PASSWORD", "sesame")
}

#[test]
fn the_documented_acl_user_has_what_it_needs() {
    let settings = format!("requirepass other\n{}", documented_acl());
    let redis = Redis::with(&settings);
    assert_let_in(config(&format!(
        "redis://limit_id:sesame@{}/3",
        redis.address()
    )));
    assert_eq!(redis.cli(&["ACL", "LOG"]), "");
    assert!(redis.keys().is_empty() && redis.cli(&["-n", "3", "KEYS", "*"]).contains(":quota:"));

    let cluster = Cluster::with(&settings);
    let store = format!(
        "{} password_file=password",
        cluster.url().replace("://", "://limit_id@")
    );
    assert_let_in(config(&store).file("password", "sesame\n"));
    cluster
        .servers
        .iter()
        .for_each(|server| assert_eq!(server.cli(&["ACL", "LOG"]), ""));
}

#[test]
fn a_user_without_a_needed_permission_is_logged() {
    let redis = Redis::with(&format!("{} -time", documented_acl()));
    let nginx = start(config(&format!(
        "redis://limit_id:sesame@{}",
        redis.address()
    )));
    assert_eq!(nginx.status("/"), 503);
    nginx.wait_for_log("a call failed");
}

#[test]
fn tls_takes_only_a_certificate_from_a_trusted_authority_for_that_host() {
    let authority = Authority::create();
    let redis = Redis::with_tls(&authority);
    let trusting = |host: &str, authority: &Authority| {
        config(&format!("rediss://{host}:{} ca_file=ca.pem", redis.port()))
            .file("ca.pem", authority.pem())
    };
    assert_let_in(trusting("127.0.0.1", &authority));
    assert_kept_out(trusting("127.0.0.1", &Authority::create()), "certificate");
    assert_kept_out(trusting("localhost", &authority), "certificate");
    assert_kept_out(
        config(&format!("rediss://{}", redis.address())),
        "certificate",
    );
}

#[test]
fn a_cluster_speaks_tls() {
    let authority = Authority::create();
    let cluster = Cluster::with(&authority.settings());
    let store = format!(
        "{} ca_file=ca.pem",
        cluster.url().replace("redis+", "rediss+")
    );
    assert_let_in(config(&store).file("ca.pem", authority.pem()));
    assert_kept_out(
        config(&store).file("ca.pem", Authority::create().pem()),
        "certificate",
    );
}

#[test]
fn a_host_name_is_resolved() {
    let redis = Redis::start();
    assert_let_in(config(&format!("redis://localhost:{}", redis.port())));
}

#[test]
fn a_tls_cluster_that_announces_addresses_is_verified_by_the_name_in_the_url() {
    let authority = Authority::create();
    let cluster = Cluster::with(&authority.settings().replace("/server.", "/named."));
    let store = |host| {
        format!(
            "rediss+cluster://{host}:{} ca_file=ca.pem",
            cluster.servers[0].port()
        )
    };
    assert_let_in(config(&store("localhost")).file("ca.pem", authority.pem()));
    assert_kept_out(
        config(&store("127.0.0.1")).file("ca.pem", authority.pem()),
        "certificate",
    );
}

#[test]
fn a_client_certificate_comes_from_two_files_or_one() {
    let authority = Authority::create();
    let redis = Redis::with(&authority.settings().replace("tls-auth-clients no", ""));
    let read = |file| std::fs::read_to_string(authority.path(file)).unwrap();
    let showing = |parameters: &str| {
        config(&format!(
            "rediss://{} ca_file=ca.pem {parameters}",
            redis.address()
        ))
        .file("ca.pem", authority.pem())
        .file("client.pem", read("named.pem"))
        .file("client.key", read("named.key"))
        .file("other.key", read("server.key"))
        .file(
            "both.pem",
            format!("\u{feff}{}{}", read("named.key"), read("named.pem")).replace('\n', "\r\n"),
        )
    };
    for parameters in [
        "cert_file=client.pem key_file=client.key",
        "cert_file=both.pem",
    ] {
        assert_let_in(showing(parameters));
        redis.cli(&["FLUSHALL"]);
    }
    assert_kept_out(showing(""), "");
    showing("cert_file=client.pem key_file=other.key")
        .assert_refused(&["key_file=other.key", "own private key"]);
    showing("cert_file=client.key").assert_refused(&["cert_file=client.key", "certificates"]);
    showing("key_file=client.key").assert_refused(&["needs cert_file="]);
}
