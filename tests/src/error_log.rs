use std::fmt;
use std::fs;
use std::path::Path;

/// Marks of a fault: nginx's worst levels, a Rust panic, and reports from sanitizers and valgrind.
const FAULT_MARKS: [&str; 6] = ["[alert]", "[crit]", "[emerg]", "panicked at", "Sanitizer", "==    at 0x"];

/// nginx's error log, at level `info`, as it was when it was read.
pub struct ErrorLog(String);

impl ErrorLog {
    pub(crate) fn read(path: &Path) -> Self {
        Self(String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned())
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn contains(&self, text: &str) -> bool {
        self.0.contains(text)
    }

    pub fn lines_with(&self, text: &str) -> Vec<&str> {
        self.0.lines().filter(|line| line.contains(text)).collect()
    }

    /// What was written after `length` bytes.
    pub(crate) fn after(&self, length: usize) -> Self {
        Self(self.0[length..].to_owned())
    }

    pub(crate) fn faults(&self) -> impl Iterator<Item = &str> {
        let is_fault = |line: &&str| FAULT_MARKS.iter().any(|mark| line.contains(mark));
        self.0.lines().filter(is_fault)
    }

    /// Processes that the master has started and not yet seen exit, of the kinds that start with `kind`.
    ///
    /// The log is the source because a wrapper such as valgrind hides process titles.
    pub(crate) fn running(&self, kind: &str) -> Vec<u32> {
        self.lines_with(&format!(": start {kind}"))
            .iter()
            .filter_map(|line| line.rsplit_once(" process ")?.1.parse().ok())
            .filter(|pid| !self.contains(&format!(" process {pid} exited ")))
            .collect()
    }

    pub(crate) fn is_draining(&self, pid: u32) -> bool {
        let author = format!("] {pid}#");
        let lines = self.lines_with("gracefully shutting down");
        lines.iter().any(|line| line.contains(&author))
    }
}

impl fmt::Display for ErrorLog {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
