use std::process::Command;

use rustix::process::geteuid;

use crate::{Installation, Nginx};

impl Nginx {
    /// For a stopped nginx: runs `setup`, starts its config, runs `script` and stops it, all in new
    /// namespaces, which are options of `unshare`. Gives what the script printed.
    #[track_caller]
    pub fn run_in_namespace(&self, namespaces: &[&str], setup: &str, script: &str) -> String {
        require_namespaces();
        let whole = format!(
            r#"{setup} || exit
            "$@" -p . -c nginx.conf -e stderr -g 'daemon off; error_log stderr;' &
            until [ -s nginx.pid ]; do kill -0 $! || exit; sleep 0.05; done
            {script}
            status=$?; kill $!; wait; exit $status"#
        );
        let mut command = Command::new("unshare");
        if !geteuid().is_root() {
            command.args(["--map-current-user", "--keep-caps"]);
        }
        command
            .args(namespaces)
            .args(["--fork", "sh", "-c", &whole, "sh"]);
        let nginx = Installation::get().command();
        command.arg(nginx.get_program()).args(nginx.get_args());
        let output = command
            .current_dir(self.dir())
            .output()
            .expect("unshare is missing: install util-linux");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Fails where the kernel or a container forbids them, as Docker does by default.
///
/// There `scripts/test` reports as skipped each test whose name starts with `in_a_namespace_`.
#[track_caller]
pub fn require_namespaces() {
    let options = [
        "--map-root-user",
        "--mount",
        "--net",
        "--time",
        "--fork",
        "true",
    ];
    let output = Command::new("unshare")
        .args(options)
        .output()
        .expect("unshare is missing: install util-linux");
    assert!(
        output.status.success(),
        "this test needs namespaces: {}",
        String::from_utf8_lossy(&output.stderr)
    );
}
