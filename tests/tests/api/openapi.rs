//! Real answers, held to `docs/openapi.yaml`.

use crate::real_clients::output_of;
use limit_id_tests::redis::{Redis, node};
use limit_id_tests::{Request, repository_root};
use serde_json::json;
use std::process::Command;

const OVERRIDE: &str = "/zones/{zone}/keys/{label}/override";
const CREDIT: &str = "/zones/{zone}/keys/{label}/credit";

#[test]
fn every_route_answers_as_the_openapi_file_says() {
    let redis = Redis::start();
    let http = "limit_id_key $caller $arg_u authorization confirm=64k;
                limit_id_key $token authorization ip;
                limit_id_zone $token zone=bounded:64k rate=1r/s;
                limit_id_zone $caller zone=z:64k quota=1/1h ban=1h distinct=$arg_v report_size=64k state=z.state;
                limit_id_zone all zone=tokens:64k quota=9/1h unit=tokens store=fleet;
                limit_id_zone all zone=slots:1m concurrent=1;
                limit_id_idempotency_zone $caller zone=orders:1m;
                server {
                    %listen%;
                    location / { limit_id zone=z; limit_id zone=slots queue=1s; limit_id_confirm $caller; empty_gif; }
                    location /limits/ { limit_id_api write=on; }
                }";
    let nginx = node(&redis.url(), http).start();
    assert_eq!(
        [1, 2].map(|value| nginx.status(format!("/?u=a&v={value}"))),
        [200, 429]
    );
    let exchanges = [
        ("POST", CREDIT, r#"{"amount": 5, "note": "sorry"}"#, 200),
        ("POST", CREDIT, "{}", 400),
        ("PUT", OVERRIDE, r#"{"limit": "9/day", "ttl": "7d"}"#, 200),
        ("PUT", "/blocks/{label}", r#"{"ttl": "7 days"}"#, 200),
        ("GET", "/blocks", "", 200),
        ("GET", "/", "", 200),
        ("GET", "/metrics", "", 200),
        ("GET", "/health", "", 200),
        ("GET", "/zones", "", 200),
        ("GET", "/zones/{zone}", "", 200),
        ("GET", "/overrides", "", 200),
        ("GET", "/bans", "", 200),
        ("GET", "/bans?format=csv", "", 200),
        ("GET", "/zones/{zone}/keys", "", 200),
        ("GET", "/zones/{zone}/keys/{label}", "", 200),
        ("POST", "/lookup", "unknown", 200),
        ("POST", "/zones/{zone}/lookup", "a", 200),
        ("DELETE", "/blocks/{label}", "", 200),
        ("DELETE", OVERRIDE, r#"{"note": "done"}"#, 200),
        ("DELETE", "/zones/{zone}/keys/{label}", "", 200),
    ];
    let exchanges = exchanges.map(|(method, route, body, status)| {
        let path = format!("/limits{route}")
            .replace("{zone}", "z")
            .replace("{label}", "user:a");
        let response = nginx.send(Request::new(method, &path).body(body));
        assert!(
            response.status == status && !response.text().contains(":[],\"next"),
            "{path}: {}",
            response.text()
        );
        json!([
            method,
            route.split('?').next(),
            body,
            status,
            response.header("Content-Type"),
            response.text()
        ])
    });
    let file = nginx.dir().join("exchanges.json");
    std::fs::write(&file, json!(exchanges).to_string()).unwrap();
    let mut python = Command::new(repository_root().join("target/python/bin/python"));
    output_of(
        python
            .args(["tests/clients/openapi.py", "docs/openapi.yaml"])
            .arg(file)
            .current_dir(repository_root()),
    );
}
