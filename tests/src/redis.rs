//! Real Redis servers on loopback: alone, as a cluster, or under Sentinel.
//!
//! `REDIS_SERVER` names another server program, such as `valkey-server`.

mod groups;
mod proxy;
mod relay;
mod tls;

pub use groups::{Cluster, Sentinel};
pub use proxy::Proxy;
pub use relay::{Network, Relay};
pub use tls::Authority;

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::master::send_signal;
use crate::{Config, Port, wait_until};

/// The config of one node of a fleet: `http`, after the secret that nodes share and a store named
/// `fleet`. `store` is that store's URL and parameters.
pub fn node(store: &str, http: &str) -> Config {
    Config::new(format!(
        "limit_id_secret %dir%/secret; limit_id_store fleet {store}; {http}"
    ))
    .file("secret", "the secret of one fleet\n")
}

/// One server. Dropping it kills it.
pub struct Redis {
    process: Option<Child>,
    port: Port,
    dir: TempDir,
    is_sentinel: bool,
    /// What `redis-cli` needs to be let in.
    cli_options: Vec<String>,
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// With more lines of `redis.conf`. `%port%` stands for its port.
    pub fn with(settings: &str) -> Self {
        Self::launch(settings, false)
    }

    /// Speaks only TLS, with a certificate for 127.0.0.1 from that authority.
    pub fn with_tls(authority: &Authority) -> Self {
        Self::with(&authority.settings())
    }

    fn launch(settings: &str, is_sentinel: bool) -> Self {
        let (port, dir) = (Port::reserve(), TempDir::new().unwrap());
        let config = format!(
            "bind 127.0.0.1\nport %port%\ndir {}\n{settings}\n",
            dir.path().display()
        );
        let config = if is_sentinel {
            config
        } else {
            format!("save \"\"\nrepl-diskless-sync-delay 0\n{config}")
        };
        fs::write(
            dir.path().join("redis.conf"),
            config.replace("%port%", &port.number().to_string()),
        )
        .unwrap();
        let cli_options = settings
            .lines()
            .flat_map(|line| match line.trim().split_once(' ') {
                Some(("requirepass", password)) => vec!["--no-auth-warning", "-a", password],
                Some(("tls-ca-cert-file", file)) => vec!["--tls", "--cacert", file],
                Some(("tls-cert-file", file)) => vec!["--cert", file],
                Some(("tls-key-file", file)) => vec!["--key", file],
                _ => Vec::new(),
            });
        let cli_options = cli_options.map(String::from).collect();
        let mut redis = Self {
            process: None,
            port,
            dir,
            is_sentinel,
            cli_options,
        };
        redis.restart();
        redis
    }

    /// Kills it if it runs, and starts it empty on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let log = self.dir.path().join("log");
        let program =
            std::env::var_os("REDIS_SERVER").map_or(PathBuf::from("redis-server"), PathBuf::from);
        let mut command = Command::new(program);
        command
            .arg(self.dir.path().join("redis.conf"))
            .args(self.is_sentinel.then_some("--sentinel"));
        let process = command
            .stdout(File::create(&log).unwrap())
            .spawn()
            .expect("redis-server is not installed");
        let process = self.process.insert(process);
        wait_until("Redis to start", || {
            assert!(
                process.try_wait().unwrap().is_none(),
                "Redis ended: {}",
                fs::read_to_string(&log).unwrap()
            );
            TcpStream::connect(self.port.address()).is_ok()
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// It keeps its connections and accepts new ones, but answers nothing.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        send_signal(self.process.as_ref().expect("Redis is down").id(), signal).unwrap();
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `127.0.0.1:PORT`
    pub fn address(&self) -> String {
        self.port.address().to_string()
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// Runs one command, and gives the reply as lines of text.
    pub fn cli(&self, command: &[&str]) -> String {
        let mut cli = Command::new("redis-cli");
        let output = cli
            .args(["-p", &self.port().to_string()])
            .args(&self.cli_options)
            .args(command)
            .output()
            .unwrap();
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// The keys of limits and records.
    pub fn keys(&self) -> Vec<String> {
        let keys = self.cli(&["KEYS", "*{*"]);
        let keys = keys.lines().filter(|key| !is_mark(key));
        keys.map(String::from).collect()
    }

    /// The keys by which a call lands once.
    pub fn marks(&self) -> Vec<String> {
        let keys = self.cli(&["KEYS", "*"]);
        let marks = keys.lines().filter(|key| is_mark(key));
        marks.map(String::from).collect()
    }

    /// How many script calls it has had, leaving out the second try of one that met `NOSCRIPT`.
    pub fn script_calls(&self) -> u64 {
        let statistics = self.cli(&["INFO", "commandstats"]);
        let calls = statistics.lines().find_map(|line| {
            line.strip_prefix("cmdstat_evalsha:calls=")?
                .split(',')
                .next()
        });
        calls.map_or(0, |calls| calls.parse().unwrap())
    }
}

fn is_mark(key: &str) -> bool {
    key.contains(":landed:") || key.contains(":decided:")
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
