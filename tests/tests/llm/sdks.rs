//! The providers' own SDKs work through a budget, and show a refusal's reason.

use super::{spent, start};
use crate::real_clients::output_of;
use limit_id_tests::repository_root;
use std::process::Command;

/// Each script makes a plain call, streams text and a tool call, hangs up on a stream, and is
/// refused.
fn try_sdk(program: &str, arguments: &[&str]) {
    let nginx = start(
        "quota=1000/1h unit=output_tokens",
        "limit_id zone=z; limit_id_llm no_usage=reserved;",
    );
    let output = output_of(
        Command::new(program)
            .args(arguments)
            .arg(nginx.url(""))
            .current_dir(repository_root()),
    );
    let lines: Vec<_> = output.lines().collect();
    assert_eq!(
        lines[..4],
        ["Hello there.", "Hello there.", "Oslo", "Hello"],
        "{output}"
    );
    assert!(
        lines[4].contains("has 385 output tokens left, and this call needs 990 output tokens"),
        "{output}"
    );
    assert_eq!(
        (spent(&nginx), nginx.upstream().count()),
        ((3 * 5 + 600).into(), 4)
    );
}

fn try_python(sdk: &str) {
    try_sdk(
        repository_root()
            .join("target/python/bin/python")
            .to_str()
            .unwrap(),
        &["tests/clients/models.py", sdk],
    );
}

#[test]
fn openai_for_python() {
    try_python("openai");
}

#[test]
fn openai_for_node() {
    try_sdk("node", &["tests/node/openai.js"]);
}

#[test]
fn anthropic_for_python() {
    try_python("anthropic");
}

#[test]
fn google_genai_for_python() {
    try_python("google");
}
