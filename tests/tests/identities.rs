//! Identities as real providers and clients issue them.

mod confirmed;
mod fetching;
mod provider;
mod rejections;
mod signed;
mod tokens;

use limit_id_tests::{Config, Nginx, Request, repository_root, wait_until};
use std::process::Command;

/// `/who` gives the caller and why its token failed, and `/required` needs a token.
fn site(lines: &str) -> Config {
    let config = Config::new(format!(
        "{lines}
         limit_id_key $caller $limit_id_jwt_sub ip;
         limit_id_key $member $limit_id_jwt_sub required;
         limit_id_zone $member zone=member:64k quota=1000/1h;
         server {{
             %listen%;
             location /who {{ return 200 \"$caller $limit_id_token_error\"; }}
             location /required {{ limit_id zone=member; empty_gif; }}
             location /worker {{ return 200 $pid; }}
             location /limits/ {{ limit_id_api; }}
         }}"
    ));
    config.workers(2)
}

fn who(nginx: &Nginx, token: &str) -> String {
    nginx
        .send(Request::get("/who").bearer(token))
        .text()
        .trim_end()
        .replace("ip:127.0.0.1 ", "")
}

fn wait_for_every_worker(nginx: &Nginx, token: &str, expected: &str) {
    let request = Request::get("/who").bearer(token);
    let agrees = |worker| {
        nginx
            .connect_to(worker)
            .send(&request)
            .text()
            .contains(expected)
    };
    wait_until(expected, || nginx.worker_pids().into_iter().all(agrees));
}

fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program)
        .args(arguments)
        .current_dir(repository_root())
        .output()
        .expect(program);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A JWKS, and alice's token for each algorithm. Each key's id is its algorithm.
fn minted(algorithms: &[&str]) -> (String, Vec<String>) {
    let made: serde_json::Value = serde_json::from_str(&output_of(
        "node",
        &[&["tests/node/tokens.js"], algorithms].concat(),
    ))
    .unwrap();
    (
        serde_json::json!({"keys": made["keys"]}).to_string(),
        serde_json::from_value(made["tokens"].clone()).unwrap(),
    )
}
