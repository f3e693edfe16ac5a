//! The `limit-id` command.

mod agreement;
mod logs;
mod reports;

use limit_id_tests::repository_root;
use serde_json::Value;
use std::process::{Command, Output};
use tempfile::TempDir;

fn command() -> Command {
    Command::new(repository_root().join("target/nginx/limit-id"))
}

#[track_caller]
fn text_of(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A directory in which the command runs.
struct Files(TempDir);

impl Files {
    fn new(conf: &str, log: &str) -> Self {
        Self(TempDir::new().unwrap())
            .with("conf", conf)
            .with("log", log)
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    fn run(&self, arguments: &str) -> Output {
        command()
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    #[track_caller]
    fn text(&self, arguments: &str) -> String {
        text_of(self.run(arguments))
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    #[track_caller]
    fn error(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert_eq!(output.status.code(), Some(2));
        String::from_utf8(output.stderr).unwrap()
    }

    #[track_caller]
    fn statuses(&self) -> Vec<String> {
        self.text("replay conf log --each")
            .lines()
            .map(|line| line.split(' ').nth(2).unwrap().to_owned())
            .collect()
    }
}

fn combined(address: &str, second: u32, path: &str) -> String {
    let time = format!("05/Jan/2026:10:{:02}:{:02} +0100", second / 60, second % 60);
    format!("{address} - - [{time}] \"GET {path} HTTP/1.1\" 200 5 \"-\" \"curl \\x22x\\x22\"\n")
}

const TWO_AN_HOUR: &str = "limit_id_key $caller ip; limit_id_zone $caller zone=z:1m quota=2/1h; server { limit_id zone=z; }";
