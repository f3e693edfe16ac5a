use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::ErrorLog;
use crate::roster::{self, Roster};

const LOG_LINES_SHOWN_ON_FAILURE: usize = 30;

/// nginx's master process. Dropping it leaves no process behind, however the test ended.
pub(crate) struct Master {
    process: Option<Child>,
    log_path: PathBuf,
    roster: Mutex<Roster>,
}

impl Master {
    pub fn new(log_path: PathBuf) -> Self {
        File::create(&log_path).unwrap();
        Self {
            process: None,
            log_path,
            roster: Mutex::new(Roster::starting_at(0)),
        }
    }

    pub fn spawn(&mut self, mut command: Command) {
        self.roster = Mutex::new(Roster::starting_at(self.log_length()));
        let log = File::options().append(true).open(&self.log_path).unwrap();
        self.process = Some(command.stderr(log).spawn().unwrap());
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("nginx is down").id()
    }

    pub fn log_length(&self) -> u64 {
        self.log_path.metadata().unwrap().len()
    }

    pub fn log_after(&self, length: u64) -> ErrorLog {
        ErrorLog::read_from(&self.log_path, length).0
    }

    /// The pids of the chosen children, oldest first.
    pub fn children(&self, is_chosen: impl Fn(&roster::Child) -> bool) -> Vec<u32> {
        let mut roster = self.roster.lock().unwrap();
        roster.catch_up(&self.log_path);
        roster
            .children
            .iter()
            .filter(|child| is_chosen(child))
            .map(|child| child.pid)
            .collect()
    }

    pub fn has_exited(&mut self) -> bool {
        let Some(process) = &mut self.process else {
            return true;
        };
        let Some(status) = process.try_wait().unwrap() else {
            return false;
        };
        assert!(status.success(), "nginx ended with {status}");
        self.process = None;
        true
    }

    pub fn kill(&mut self) {
        let Some(mut process) = self.process.take() else {
            return;
        };
        // The master goes first, or it would replace its children.
        process.kill().unwrap();
        process.wait().unwrap();
        for child in self.children(|_| true) {
            // It may have exited by itself.
            let _ = send_signal(child, Signal::KILL);
        }
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log_after(0);
            let lines: Vec<_> = log.text().lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN_ON_FAILURE)..];
            eprintln!("the error log ends with:\n{}", tail.join("\n"));
        }
    }
}

pub(crate) fn send_signal(pid: u32, signal: Signal) -> rustix::io::Result<()> {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal)
}
