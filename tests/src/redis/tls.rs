use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// A certificate authority, and two certificates that it has issued: `server` for 127.0.0.1 and the
/// harness's HTTP/3 address, and `named` for localhost.
pub struct Authority(TempDir);

impl Authority {
    pub fn create() -> Self {
        let dir = TempDir::new().unwrap();
        for arguments in [
            "-subj /CN=authority -keyout ca.key -out ca.pem",
            "-subj /CN=named -keyout named.key -out named.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
            "-subj /CN=redis -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1,IP:127.3.3.3 -addext basicConstraints=CA:FALSE",
        ] {
            let request = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
            let words = request.split(' ').chain(arguments.split(' '));
            let output = Command::new("openssl")
                .current_dir(&dir)
                .args(words)
                .output()
                .unwrap();
            assert!(
                output.status.success(),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
        Self(dir)
    }

    /// The authority's own certificate.
    pub fn pem(&self) -> String {
        fs::read_to_string(self.0.path().join("ca.pem")).unwrap()
    }

    /// Of `ca.pem`, or of a certificate's `.pem` or `.key`.
    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// The lines of `redis.conf` for a server that speaks only TLS.
    pub fn settings(&self) -> String {
        let dir = self.0.path().display();
        format!(
            "port 0
             tls-port %port%
             tls-cert-file {dir}/server.pem
             tls-key-file {dir}/server.key
             tls-ca-cert-file {dir}/ca.pem
             tls-auth-clients no
             tls-cluster yes
             tls-replication yes"
        )
    }
}
