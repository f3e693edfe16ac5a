//! A state file on disk with the files beside it, and loading it.

use super::changes::Replaced;
use super::format::{FormatError, Header, Reader};
use super::{Persistent, SecretRecord};
use crate::clock::Clock;
use crate::lock::Process;
use rustix::fs::OFlags;
use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(super) const BUFFER: usize = 256 * 1024;
pub(super) const CHANGES: &str = ".changes";
pub(super) const DRAINED: &str = ".drained";
pub(super) const OWNER: &str = ".owner";
pub(super) const TAKEN: &str = ".taken";

#[derive(Clone, Debug)]
pub struct StateFile(PathBuf);

/// Tells one save of a file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edition(pub u64);

impl Edition {
    pub(super) fn of(file: &Metadata, changes: Option<&Metadata>) -> Self {
        let marks = |metadata: &Metadata| {
            (
                metadata.ino(),
                metadata.len(),
                metadata.mtime(),
                metadata.mtime_nsec(),
            )
        };
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((marks(file), changes.map(marks))))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("it does not exist")]
    Missing,
    #[error("it holds another type of limit")]
    OtherContent,
    #[error("it was saved under another secret")]
    OtherSecret,
    #[error(transparent)]
    Format(FormatError),
}

impl<E: Into<FormatError>> From<E> for LoadError {
    fn from(error: E) -> Self {
        match error.into() {
            FormatError::Io(error) if error.kind() == io::ErrorKind::NotFound => Self::Missing,
            other => Self::Format(other),
        }
    }
}

impl StateFile {
    /// Of the files that are kept beside it.
    pub const RESERVED_ENDINGS: [&str; 6] = [".tmp", OWNER, ".owner-tmp", CHANGES, DRAINED, TAKEN];

    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn sibling(&self, suffix: &str) -> PathBuf {
        let mut name = self.0.clone().into_os_string();
        name.push(suffix);
        name.into()
    }

    /// `None` if there is no file.
    pub fn edition(&self) -> Option<Edition> {
        Some(Edition::of(
            &fs::metadata(&self.0).ok()?,
            fs::metadata(self.sibling(CHANGES)).ok().as_ref(),
        ))
    }

    /// Whether this user could read the file and replace it. A full disk passes, since that goes
    /// by.
    pub fn check(&self) -> io::Result<()> {
        match fs::symlink_metadata(&self.0) {
            Ok(metadata) if metadata.is_file() => drop(open(&self.0)?),
            Ok(_) => return Err(io::Error::other("it is not a regular file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        let probe = self.sibling(&format!(".{}.tmp", std::process::id()));
        match private().create(true).open(&probe) {
            Ok(_) => fs::remove_file(probe),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                ) =>
            {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    pub fn header(&self) -> Result<Header, FormatError> {
        Ok(Reader::new(open(&self.0)?)?.0)
    }

    /// Adds all that the file holds to `target`, or nothing.
    pub fn load(
        &self,
        target: &dyn Persistent,
        secret: SecretRecord,
        clock: Clock,
        process: Process,
    ) -> Result<(), LoadError> {
        let mut input = BufReader::with_capacity(BUFFER, open(&self.0)?);
        let (header, reader) = Reader::new(&mut input)?;
        reader.for_each_block(|_| {})?;
        if header.content != target.content() {
            return Err(LoadError::OtherContent);
        }
        if header.secret.fingerprint != secret.fingerprint {
            return Err(LoadError::OtherSecret);
        }
        let mut updates = Vec::new();
        match open(&self.sibling(CHANGES)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            // Changes never outgrow their file.
            changes => {
                _ = changes?
                    .take(input.stream_position()?)
                    .read_to_end(&mut updates)?
            }
        }
        let replaced = Replaced::load(&updates, &header, target, clock, process);
        input.rewind()?;
        let (_, reader) = Reader::new(&mut input)?;
        let wanted = |id| replaced.lacks(id);
        Ok(reader
            .for_each_block(|block| target.load(block, header.saved_at, &wanted, clock, process))?)
    }

    /// Renames the file, and returns its new path.
    pub fn set_aside(&self, clock: Clock) -> io::Result<PathBuf> {
        let aside = self.sibling(&format!(".damaged-{}", clock.wall));
        fs::rename(&self.0, &aside).map(|()| aside)
    }

    pub fn directory(&self) -> &Path {
        self.0
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty())
            .unwrap_or(Path::new("."))
    }
}

fn open(path: &Path) -> io::Result<File> {
    // Opening a named pipe would wait for a writer. A link could lead root to another's file.
    File::options()
        .read(true)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32)
        .open(path)
}

/// Options for a file that only this user may read.
pub(super) fn private() -> OpenOptions {
    let mut options = File::options();
    options
        .write(true)
        .mode(0o600)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}

/// Whether `path` still names this file.
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: io::Result<Metadata>| {
        metadata
            .ok()
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    identity(file.metadata()).is_some_and(|own| Some(own) == identity(fs::symlink_metadata(path)))
}
