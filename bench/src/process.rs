//! Other programs that a row runs, and what the kernel knows of a process.

use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use limit_id_tests::{Port, wait_until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Result;

/// Dropping it kills it.
pub struct Program(Child);

impl Program {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        Ok(Self(child.map_err(|error| {
            format!("cannot run {:?}: {error}", command.get_program())
        })?))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

/// Serves HTTP by these lines of a `listen` section.
pub fn haproxy(lines: &str) -> Result<(Program, Port)> {
    let (port, file) = (Port::reserve(), tempfile::NamedTempFile::new()?);
    let timeouts = ["connect", "client", "server", "queue"]
        .map(|name| format!("timeout {name} 1m\n"))
        .concat();
    let address = port.address();
    fs::write(
        &file,
        format!(
            "global\nmaxconn 2000\nlisten bench\nmode http\nbind {address}\n{timeouts}{lines}\n"
        ),
    )?;
    let program = Program::start(Command::new("/usr/sbin/haproxy").arg("-f").arg(file.path()))?;
    wait_until("HAProxy to start", || TcpStream::connect(address).is_ok());
    Ok((program, port))
}

/// Of all the threads that it has now, in user space and in the kernel.
pub fn cpu_nanoseconds(pid: u32) -> Result<f64> {
    fs::read_dir(format!("/proc/{pid}/task"))?.try_fold(0.0, |sum, thread| {
        let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(sum
            + statistics
                .split(' ')
                .next()
                .unwrap_or_default()
                .parse::<f64>()?)
    })
}

pub fn resident_bytes(pid: u32) -> Result<f64> {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let kibibytes = totals
        .lines()
        .find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"))
        .ok_or("no Rss")?;
    Ok(kibibytes.trim().parse::<f64>()? * 1024.0)
}

/// For this process and those that it starts.
pub fn allow_many_descriptors() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?)
}
