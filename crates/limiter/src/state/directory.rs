//! The directory of the files that no `state=` names.

use super::counters::decode;
use super::file::OWNER;
use super::{Choice, Content, LoadError, Output, Persistent, StateFile};
use crate::clock::{Clock, DAY};
use crate::keyval::KeyvalEntry;
use crate::lock::Process;
use crate::records;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// One nginx's files in a directory that others may use too. Each is `NAME@INSTANCE`, where a side
/// table adds an ending as it does to `state=FILE`.
pub struct Directory {
    path: PathBuf,
    instance: String,
}

impl Directory {
    pub fn new(path: PathBuf, config_file: &Path) -> Self {
        let spelling = PathBuf::from_iter(config_file.components());
        let instance = format!("@{:08x}", crc32fast::hash(spelling.as_os_str().as_bytes()));
        Self { path, instance }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For `ZONE` or `ZONE/TABLE`.
    pub fn file(&self, name: &str) -> StateFile {
        let instance = &self.instance;
        StateFile::new(self.path.join(match name.split_once('/') {
            Some((zone, table)) => format!("{zone}{instance}.{table}"),
            None => format!("{name}{instance}"),
        }))
    }

    /// Those that bear this nginx's name, also where only the files beside one exist.
    pub fn files(&self) -> Vec<StateFile> {
        let name_of = |entry: io::Result<fs::DirEntry>| {
            let name = entry.ok()?.file_name().into_string().ok()?;
            let (mut name, endings) = (name.as_str(), StateFile::RESERVED_ENDINGS);
            while let Some(stem) = endings.iter().find_map(|it| name.strip_suffix(it)) {
                name = stem;
            }
            let ending = name[name.rfind('@')?..].strip_prefix(&self.instance)?;
            (ending.is_empty() || ending.starts_with('.')).then(|| name.to_owned())
        };
        let entries = fs::read_dir(&self.path).into_iter().flatten();
        let names = BTreeSet::from_iter(entries.filter_map(name_of));
        Vec::from_iter(
            names
                .iter()
                .map(|name| StateFile::new(self.path.join(name))),
        )
    }

    /// False for a damaged file that was set aside, and for an operator's copy, which never had an
    /// owner.
    pub fn has_kept(&self, file: &StateFile) -> bool {
        let path = file.path().as_os_str().as_bytes();
        path.ends_with(self.instance.as_bytes()) || file.sibling(OWNER).exists()
    }
}

impl StateFile {
    /// When the last of its items expires, in milliseconds since 1970. Never, if it cannot be read.
    pub fn expiry(&self, clock: Clock, process: Process) -> u64 {
        let read = || {
            let header = self.header()?;
            let expiry = LastExpiry(header.content, Cell::new(0));
            self.load(&expiry, header.secret, clock, process)?;
            Ok(expiry.1.get())
        };
        match read() {
            Ok(expiry) => expiry,
            Err(LoadError::Missing) => 0,
            Err(_) => u64::MAX,
        }
    }

    /// With the files beside it.
    pub fn remove(&self) {
        for ending in [""].iter().chain(&Self::RESERVED_ENDINGS) {
            // Most do not exist.
            let _ = fs::remove_file(self.sibling(ending));
        }
    }
}

/// Loads nothing but the time at which all has expired.
struct LastExpiry(Content, Cell<u64>);

impl Persistent for LastExpiry {
    fn content(&self) -> Content {
        self.0
    }

    fn save(&self, _: Clock, _: Process, _: Choice<'_>, _: Output<'_>) -> io::Result<()> {
        Ok(())
    }

    fn load(
        &self,
        block: &[u8],
        saved_at: u64,
        wanted: &dyn Fn(u64) -> bool,
        clock: Clock,
        _: Process,
    ) {
        let last = match self.0 {
            Content::Records => records::id_and_expiry(block)
                .filter(|it| wanted(it.0))
                .map(|it| it.1),
            Content::Keyval => {
                let entry = block
                    .get(1)
                    .and_then(|&flavor| KeyvalEntry::decode(block, flavor));
                entry.filter(|it| wanted(it.id)).map(|it| it.expiry)
            }
            Content::Fetched => Some(saved_at.saturating_add(DAY)),
            // A store remembers for a week which letters have landed.
            Content::Outbox => Some(saved_at.saturating_add(7 * DAY)),
            counts => decode(block, counts, clock.wall.saturating_sub(saved_at))
                .filter(|&(id, _)| wanted(id))
                .filter_map(|(_, entry)| Some(clock.wall.saturating_add(entry.clears_in(clock)?)))
                .max(),
        };
        self.1.update(|so_far| so_far.max(last.unwrap_or(0)));
    }
}
