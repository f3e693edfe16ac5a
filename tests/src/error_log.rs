use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

/// Marks of a fault: nginx's worst levels, a Rust panic, and reports from sanitizers and valgrind.
const FAULT_MARKS: [&str; 6] = [
    "[alert]",
    "[crit]",
    "[emerg]",
    "panicked at",
    "Sanitizer",
    "==    at 0x",
];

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

    /// The whole lines after `offset` bytes, and the offset of their end.
    pub(crate) fn read_from(path: &Path, offset: u64) -> (Self, u64) {
        let (mut file, mut bytes) = (File::open(path).unwrap(), Vec::new());
        file.seek(SeekFrom::Start(offset)).unwrap();
        file.read_to_end(&mut bytes).unwrap();
        bytes.truncate(
            bytes
                .iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |last| last + 1),
        );
        (
            Self(String::from_utf8_lossy(&bytes).into_owned()),
            offset + bytes.len() as u64,
        )
    }

    pub(crate) fn faults(&self) -> impl Iterator<Item = &str> {
        let is_fault = |line: &&str| FAULT_MARKS.iter().any(|mark| line.contains(mark));
        self.0.lines().filter(is_fault)
    }
}

impl fmt::Display for ErrorLog {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
