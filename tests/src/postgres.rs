//! A PostgreSQL server of the test's own, on a Unix socket, and `psql` sessions to it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, PipeReader, Write};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::master::send_signal;
use crate::wait::note_beginning;
use crate::{PATIENCE, wait_until};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
const END_OF_ANSWER: &str = "-- end of answer --";

/// An archive of what `initdb` makes, which would otherwise take most of each test's time.
static NEW_CLUSTER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = server_directory();
    let run = |command: &mut Command| {
        let output = command
            .output()
            .unwrap_or_else(|error| panic!("{command:?}: {error}; scripts/test installs it"));
        assert!(
            output.status.success(),
            "{command:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        output.stdout
    };
    run(server_command(program("initdb"), dir.path()).args([
        "--no-sync",
        "--auth=trust",
        "--username=postgres",
        "--encoding=UTF8",
        "--no-locale",
        "--wal-segsize=1",
    ]));
    run(server_command("tar", dir.path()).args(["-c", "data"]))
});

pub struct Postgres {
    server: Child,
    dir: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let dir = server_directory();
        let mut tar = server_command("tar", dir.path())
            .arg("-x")
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        tar.stdin.take().unwrap().write_all(&NEW_CLUSTER).unwrap();
        assert!(tar.wait().unwrap().success());

        let log = dir.path().join("server.log");
        let server = server_command(program("postgres"), dir.path())
            .args([
                "--listen_addresses=",
                "--fsync=off",
                "--shared_buffers=16MB",
            ])
            .arg(format!("--statement_timeout={}", PATIENCE.as_millis()))
            .arg(format!(
                "--unix_socket_directories={}",
                dir.path().display()
            ))
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut postgres = Self { server, dir };
        wait_until("PostgreSQL to start", || {
            let log = fs::read_to_string(&log).unwrap();
            assert!(
                postgres.server.try_wait().unwrap().is_none(),
                "PostgreSQL did not start: {log}"
            );
            log.contains("ready to accept connections")
        });
        note_beginning();
        postgres
    }

    /// A new connection, as the superuser.
    pub fn session(&self) -> Session {
        let (output, writer) = std::io::pipe().unwrap();
        let psql = Command::new(program("psql"))
            .args([
                "--no-psqlrc",
                "--quiet",
                "--no-align",
                "--tuples-only",
                "--username=postgres",
                "--port=5432",
            ])
            .args(["--dbname=postgres", "--host"])
            .arg(self.dir.path())
            .stdin(Stdio::piped())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        Session {
            psql,
            output: BufReader::new(output),
        }
    }

    /// Returns once so many sessions wait for a lock.
    pub fn wait_until_blocked(&self, sessions: usize) {
        let mut observer = self.session();
        wait_until("sessions to wait for a lock", || {
            observer.run("select count(*) from pg_locks where not granted") == sessions.to_string()
        });
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, which also ends the sessions. It may have exited by itself.
        let _ = send_signal(self.server.id(), Signal::QUIT);
        self.server.wait().unwrap();
    }
}

/// Answers come as `psql` prints them: a line for each row, with `|` between columns.
pub struct Session {
    psql: Child,
    output: BufReader<PipeReader>,
}

impl Session {
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> String {
        self.send(sql);
        self.answer()
            .unwrap_or_else(|error| panic!("{sql}\n{error}"))
    }

    /// Runs SQL that must fail, and gives the error.
    #[track_caller]
    pub fn error(&mut self, sql: &str) -> String {
        self.send(sql);
        self.answer().expect_err(sql)
    }

    /// Starts SQL without waiting for its [`Session::answer`].
    pub fn send(&mut self, sql: &str) {
        writeln!(
            self.psql.stdin.as_ref().unwrap(),
            "{sql}\n;\n\\echo '{END_OF_ANSWER}'"
        )
        .unwrap();
    }

    pub fn answer(&mut self) -> Result<String, String> {
        let mut text = String::new();
        loop {
            assert!(
                self.output.read_line(&mut text).unwrap() > 0,
                "psql ended: {text}"
            );
            if let Some(answer) = text.trim_end().strip_suffix(END_OF_ANSWER) {
                let answer = answer.trim().to_owned();
                return if answer.contains("ERROR:") {
                    Err(answer)
                } else {
                    Ok(answer)
                };
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.psql.kill().unwrap();
        self.psql.wait().unwrap();
    }
}

fn server_directory() -> TempDir {
    let dir = TempDir::with_prefix("limit-id-postgres-").unwrap();
    if geteuid().is_root() {
        chown(dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    dir
}

fn server_command(program: impl AsRef<OsStr>, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("PGDATA", dir.join("data"))
        .current_dir(dir);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// Debian keeps the server's programs off the `PATH`, in a directory for each version.
fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let newest = versions
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("initdb").exists())
        .max();
    newest.unwrap_or_default().join(name)
}
