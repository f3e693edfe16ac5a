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
