use std::path::Path;

use crate::ErrorLog;

/// The processes that a master has started and not yet seen exit.
///
/// The error log is the source, because a wrapper such as valgrind hides process titles. Each line
/// is read once.
pub(crate) struct Roster {
    read_up_to: u64,
    pub children: Vec<Child>,
}

pub(crate) struct Child {
    pub pid: u32,
    pub kind: String,
    pub is_draining: bool,
}

impl Roster {
    pub fn starting_at(offset: u64) -> Self {
        Self {
            read_up_to: offset,
            children: Vec::new(),
        }
    }

    pub fn catch_up(&mut self, log: &Path) {
        let (news, end) = ErrorLog::read_from(log, self.read_up_to);
        self.read_up_to = end;
        for line in news.text().lines() {
            self.note(line);
        }
    }

    fn note(&mut self, line: &str) -> Option<()> {
        let (author, message) = line.split_once("] ")?.1.split_once(": ")?;
        if message.starts_with("gracefully shutting down") {
            let pid: u32 = author.split_once('#')?.0.parse().ok()?;
            self.children
                .iter_mut()
                .find(|child| child.pid == pid)?
                .is_draining = true;
        } else if let Some(started) = message.strip_prefix("start ") {
            let (kind, pid) = started.split_once(" process ")?;
            self.children.push(Child {
                pid: pid.parse().ok()?,
                kind: kind.to_owned(),
                is_draining: false,
            });
        } else {
            let pid: u32 = message
                .split_once(" exited ")?
                .0
                .rsplit_once(" process ")?
                .1
                .parse()
                .ok()?;
            self.children.retain(|child| child.pid != pid);
        }
        Some(())
    }
}
