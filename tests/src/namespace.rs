use std::io::Write;
use std::process::Command;

use rustix::process::geteuid;

use crate::{Installation, Nginx};

impl Nginx {
    /// For a stopped nginx: runs `setup`, starts its config, runs `script` and stops it, all in new
    /// namespaces, which are options of `unshare`. Gives what the script printed.
    #[track_caller]
    pub fn run_in_namespace(&self, namespaces: &[&str], setup: &str, script: &str) -> String {
        let whole = format!(
            r#"{setup} || exit
            "$0" -p . -c nginx.conf -e stderr -g 'daemon off; error_log stderr;' &
            until [ -s nginx.pid ]; do kill -0 $! || exit; sleep 0.05; done
            {script}
            status=$?; kill $!; wait; exit $status"#
        );
        let mut command = Command::new("unshare");
        if !geteuid().is_root() {
            command.args(["--map-current-user", "--keep-caps"]);
        }
        command.args(namespaces).args(["--fork", "sh", "-c", &whole]).arg(&Installation::get().nginx);
        let output = command.current_dir(self.dir()).output().expect("unshare is missing: install util-linux");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

/// False where the kernel or a container forbids them, as Docker does by default.
pub fn has_namespaces() -> bool {
    let options = ["--map-root-user", "--mount", "--net", "--time", "--fork", "true"];
    let are_allowed = Command::new("unshare").args(options).status().is_ok_and(|status| status.success());
    if !are_allowed {
        // Past the test runner's capture, so that it is seen.
        std::io::stderr().write_all(b"SKIPPED: a test that needs `unshare`, which is refused here\n").unwrap();
    }
    are_allowed
}
