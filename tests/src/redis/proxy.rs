use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::Redis;
use crate::{Port, wait_until};

/// twemproxy, which spreads keys over three servers behind one address. Dropping it kills all.
pub struct Proxy {
    process: Child,
    ports: [Port; 2],
    _servers: [Redis; 3],
    _dir: TempDir,
}

impl Proxy {
    pub fn start(heeds_hash_tags: bool) -> Self {
        let (servers, ports) = (
            [(); 3].map(|()| Redis::start()),
            [(); 2].map(|()| Port::reserve()),
        );
        let listed = servers
            .each_ref()
            .map(|server| format!("  - {}:1\n", server.address()))
            .concat();
        let (dir, tags) = (
            TempDir::new().unwrap(),
            if heeds_hash_tags {
                "  hash_tag: \"{}\"\n"
            } else {
                ""
            },
        );
        let config = format!(
            "all:\n  listen: {}\n  redis: true\n  hash: md5\n{tags}  servers:\n{listed}",
            ports[0].address()
        );
        fs::write(dir.path().join("proxy.yml"), config).unwrap();
        let mut command = Command::new("/usr/sbin/nutcracker");
        command.current_dir(&dir).args([
            "-c",
            "proxy.yml",
            "-a",
            "127.0.0.1",
            "-s",
            &ports[1].number().to_string(),
        ]);
        let process = command
            .stderr(Stdio::null())
            .spawn()
            .expect("nutcracker is missing: scripts/test installs it");
        let proxy = Self {
            process,
            ports,
            _servers: servers,
            _dir: dir,
        };
        wait_until("the proxy to start", || {
            TcpStream::connect(proxy.ports[0].address()).is_ok()
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.ports[0].address())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
