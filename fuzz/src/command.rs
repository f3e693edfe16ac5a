//! Runs the `limit-id` command on a configuration and a log.

use clap::Parser;
use limit_id_cli::{Arguments, run};
use std::fs;

/// `words` follow the two files. `None` if the command refuses them.
pub fn output(command: &str, conf: &[u8], log: Option<&[u8]>, words: &[&str]) -> Option<Vec<u8>> {
    // With this heading, `include` looks in the text alone. The zones are small, because a run
    // frees nothing.
    let conf = String::from_utf8_lossy(conf)
        .replace(":10m", ":32k")
        .replace(":1m", ":32k");
    let conf = format!("# configuration file nginx.conf:\n{conf}");
    let files = [Some(conf.as_bytes()), log]
        .into_iter()
        .flatten()
        .enumerate()
        .map(|(index, content)| {
            let path = format!("scratch/{}-{index}", std::process::id());
            fs::write(&path, content).unwrap();
            path
        });
    let (files, mut output) = (files.collect::<Vec<_>>(), Vec::new());
    let all = ["limit-id", command]
        .into_iter()
        .chain(files.iter().map(String::as_str))
        .chain(words.iter().copied());
    run(Arguments::parse_from(all).command, &mut output)
        .ok()
        .map(|_| output)
}

/// Text from a log or a configuration must not steer the terminal, nor break the JSON.
pub fn check_reports(conf: &[u8], log: &[u8]) {
    let Some(report) = output("replay", conf, Some(log), &["--server", "8080"]) else {
        return;
    };
    assert!(
        !report
            .iter()
            .any(|&byte| byte.is_ascii_control() && byte != b'\n')
    );
    let report = output("suggest", conf, Some(log), &["--server", "8080", "--json"]).unwrap();
    serde_json::from_slice::<serde_json::Value>(&report).unwrap();
}
