//! A state file on disk, which is only ever replaced whole.

use super::format::{FormatError, Header, Reader, Writer};
use super::{Keying, Persistent};
use crate::clock::Clock;
use crate::lock::Process;
use rustix::fs::{FlockOperation, OFlags, flock};
use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufReader, BufWriter, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const BUFFER: usize = 256 * 1024;

#[derive(Clone, Debug)]
pub struct StateFile(PathBuf);

/// Tells one save of a file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edition(pub u64);

impl Edition {
    fn of(metadata: &Metadata) -> Self {
        let marks = (metadata.ino(), metadata.len(), metadata.mtime(), metadata.mtime_nsec());
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(marks))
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
    pub const RESERVED_ENDINGS: [&str; 3] = [".tmp", ".owner", ".owner-tmp"];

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
        fs::metadata(&self.0).ok().map(|metadata| Edition::of(&metadata))
    }

    /// Whether this user could read the file and replace it. A full disk passes, since that goes by.
    pub fn check(&self) -> io::Result<()> {
        match fs::symlink_metadata(&self.0) {
            Ok(metadata) if metadata.is_file() => drop(self.open()?),
            Ok(_) => return Err(io::Error::other("it is not a regular file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        let probe = self.sibling(&format!(".{}.tmp", std::process::id()));
        match private().create(true).open(&probe) {
            Ok(_) => fs::remove_file(probe),
            Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub fn header(&self) -> Result<Header, FormatError> {
        Ok(Reader::new(self.open()?)?.0)
    }

    fn open(&self) -> io::Result<File> {
        // Opening a named pipe would wait for a writer.
        File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(&self.0)
    }

    /// Adds all that the file holds to `target`, or nothing.
    pub fn load(
        &self,
        target: &dyn Persistent,
        keying: Keying,
        clock: Clock,
        process: Process,
    ) -> Result<(), LoadError> {
        let mut input = BufReader::with_capacity(BUFFER, self.open()?);
        let (header, reader) = Reader::new(&mut input)?;
        reader.for_each_block(|_| {})?;
        if header.content != target.content() {
            return Err(LoadError::OtherContent);
        }
        if header.keying.fingerprint != keying.fingerprint {
            return Err(LoadError::OtherSecret);
        }
        input.rewind()?;
        let (_, reader) = Reader::new(&mut input)?;
        Ok(reader.for_each_block(|block| target.load(block, header.saved_at, clock, process))?)
    }

    /// Renames the file, and returns its new path.
    pub fn set_aside(&self, clock: Clock) -> io::Result<PathBuf> {
        let aside = self.sibling(&format!(".damaged-{}", clock.wall));
        fs::rename(&self.0, &aside).map(|()| aside)
    }

    /// Replaces the file once the new one is whole and on disk, and if `is_wanted` still holds then.
    /// A file of a newer version is never replaced.
    pub fn save(
        &self,
        source: &dyn Persistent,
        keying: Keying,
        clock: Clock,
        process: Process,
        is_wanted: impl FnOnce() -> bool,
    ) -> io::Result<Option<Edition>> {
        if let Err(newer @ FormatError::Newer(_)) = self.header() {
            return Err(io::Error::other(newer));
        }
        let draft_path = self.sibling(".tmp");
        let draft = take_draft(&draft_path)?;
        let write = || {
            draft.set_len(0)?;
            let header = Header { content: source.content(), saved_at: clock.wall, keying };
            let mut writer = Writer::new(BufWriter::with_capacity(BUFFER, &draft), &header)?;
            source.save(clock, process, &mut |block| writer.block(block))?;
            writer.finish()?;
            draft.sync_all()?;
            let edition = Edition::of(&draft.metadata()?);
            is_wanted().then(|| fs::rename(&draft_path, &self.0).map(|()| edition)).transpose()
        };
        let saved = write();
        match saved {
            // The rename is durable only once its directory is.
            Ok(Some(_)) => File::open(self.directory())?.sync_all()?,
            // On a full disk, this gives the space back.
            _ => _ = fs::remove_file(&draft_path),
        }
        saved
    }

    pub fn directory(&self) -> &Path {
        self.0.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }
}

/// Opens the draft and locks it, because a process that is on its way out may still be writing one.
fn take_draft(path: &Path) -> io::Result<File> {
    loop {
        let draft = private().create(true).open(path)?;
        rustix::io::retry_on_intr(|| flock(&draft, FlockOperation::LockExclusive))?;
        if is_at(&draft, path) {
            return ensure_own(draft);
        }
    }
}

/// In a directory that others may write, such as /tmp, a file may have been put there to be read.
fn ensure_own(file: File) -> io::Result<File> {
    let metadata = file.metadata()?;
    if metadata.uid() == rustix::process::geteuid().as_raw() {
        Ok(file)
    } else {
        Err(io::Error::other("its .tmp file belongs to another user"))
    }
}

/// Options for a file that only this user may read.
pub(super) fn private() -> OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}

/// Whether `path` still names this file.
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: io::Result<Metadata>| metadata.ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(file.metadata()).is_some_and(|own| Some(own) == identity(fs::symlink_metadata(path)))
}
