//! Beside a real OpenID provider.

use super::{output_of, site, wait_for_every_worker, who};
use limit_id_tests::{Config, Port, Request, repository_root};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// It ends when its standard input closes.
struct Provider(Child);

impl Provider {
    /// With a token that it has issued.
    fn start(port: &Port, key_id: &str) -> (Self, String) {
        let mut node = Command::new("node");
        node.arg(repository_root().join("tests/node/provider.js"))
            .args([&port.number().to_string(), key_id]);
        let mut process = node
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "listening"));
        let url = format!("http://{}/token", port.address());
        let answer = output_of(
            "curl",
            &[
                "-sS",
                "-u",
                "shop:secret",
                "-d",
                "grant_type=client_credentials",
                &url,
            ],
        );
        let token =
            serde_json::from_str::<serde_json::Value>(&answer).unwrap()["access_token"].clone();
        (Self(process), token.as_str().expect(&answer).to_owned())
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn config(port: &Port) -> Config {
    let url = format!("http://{}", port.address());
    site(&format!(
        "limit_id_jwt keys={url}/.well-known/openid-configuration issuer={url} audience=api;"
    ))
}

#[test]
fn keys_are_discovered_and_a_rotation_needs_no_reload() {
    let port = Port::reserve();
    let (provider, old) = Provider::start(&port, "first");
    let nginx = config(&port).start();
    wait_for_every_worker(&nginx, &old, "user:shop");
    drop(provider);
    let (_provider, new) = Provider::start(&port, "second");
    wait_for_every_worker(&nginx, &new, "user:shop");
    assert_eq!(who(&nginx, &old), "unknown_key");
}

#[test]
fn nginx_starts_while_the_provider_is_down_and_keys_outlive_it_and_a_reload() {
    let port = Port::reserve();
    let token = Provider::start(&port, "gone").1;
    let mut nginx = config(&port).start();
    nginx.wait_for_log("so no token verifies yet");
    let refusal = nginx.send(Request::get("/required").bearer(&token));
    assert_eq!(
        (
            refusal.status,
            refusal.header("Retry-After"),
            &*who(&nginx, &token)
        ),
        (503, Some("1"), "no_keys")
    );

    let (provider, token) = Provider::start(&port, "back");
    wait_for_every_worker(&nginx, &token, "user:shop");
    drop(provider);
    nginx.reload();
    assert_eq!(
        nginx.statuses(Request::get("/required").bearer(&token), 4),
        [200; 4]
    );
    nginx.wait_for_log("so the last ones stay");
    assert_eq!(who(&nginx, &token), "user:shop");
}
