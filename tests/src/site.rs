use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use tempfile::TempDir;

use crate::redis::Authority;
use crate::wait::note_beginning;
use crate::{Config, Installation, Port, Upstream};

const MODULE: &str = "ngx_http_limit_id_module.so";
pub(crate) const LOAD_MODULE: &str = "load_module %module%;";

/// What one nginx keeps over its reloads and restarts: a directory, its ports and its upstream.
pub(crate) struct Site {
    dir: TempDir,
    pub http1: Port,
    pub http2: Port,
    pub upstream: Upstream,
    authority: OnceLock<Authority>,
}

impl Site {
    pub fn new() -> Self {
        note_beginning();
        let dir = TempDir::with_prefix("limit-id-").unwrap();
        // Workers that root starts run as nobody.
        fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
        fs::create_dir(dir.path().join("logs")).unwrap();
        Self {
            dir,
            http1: Port::reserve(),
            http2: Port::reserve(),
            upstream: Upstream::start(),
            authority: OnceLock::new(),
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn error_log(&self) -> PathBuf {
        self.dir().join("error.log")
    }

    /// The number is ours for TCP only, so the address is one that no client sends UDP from.
    pub fn http3(&self) -> SocketAddr {
        (Ipv4Addr::new(127, 3, 3, 3), self.http1.number()).into()
    }

    pub fn authority(&self) -> &Authority {
        self.authority.get_or_init(Authority::create)
    }

    pub fn write(&self, config: &Config) {
        // A copy, so that a rebuild does not disturb a running test.
        let module = self.dir().join(MODULE);
        if config.loads_module && !Installation::get().is_static && !module.exists() {
            let built = &Installation::get().module;
            fs::copy(built, module)
                .unwrap_or_else(|error| panic!("{}: {error}; run scripts/build", built.display()));
        }
        for (path, content) in &config.files {
            self.write_file(path, content);
        }
        let mut text = config.nginx_conf();
        if config.has_http3 {
            let [certificate, key] =
                ["server.pem", "server.key"].map(|file| self.authority().path(file));
            let tls = format!("ssl_certificate {certificate:?}; ssl_certificate_key {key:?}");
            text = text.replace(
                "%listen%",
                &format!("%listen%; listen {} quic reuseport; {tls}", self.http3()),
            );
        }
        self.write_file("nginx.conf", &text);
    }

    pub fn command(&self) -> Command {
        let log = self.error_log();
        let mut command = Installation::get().command();
        command
            .arg("-p")
            .arg(self.dir())
            .args(["-c", "nginx.conf", "-e", "stderr", "-g"])
            .arg(format!("daemon off; error_log {} info;", log.display()))
            .stdin(Stdio::null());
        command
    }

    fn write_file(&self, path: &str, content: &str) {
        let path = self.dir().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, self.fill_placeholders(content)).unwrap();
    }

    fn fill_placeholders(&self, text: &str) -> String {
        let (http1, http2) = (self.http1.address(), self.http2.address());
        let enable_http2 = if Installation::get().has_http2_directive() {
            "; http2 on"
        } else {
            " http2"
        };
        let listen = format!("listen {http1} reuseport; listen {http2} reuseport{enable_http2}");
        let load_module = if Installation::get().is_static {
            ""
        } else {
            LOAD_MODULE
        };
        text.replace(LOAD_MODULE, load_module)
            .replace("%listen%", &listen)
            .replace("%address%", &http1.to_string())
            .replace("%upstream%", &self.upstream.address().to_string())
            .replace("%module%", &format!("%dir%/{MODULE}"))
            .replace("%dir%", self.dir().to_str().unwrap())
    }
}
