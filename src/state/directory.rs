//! `limit_id_state_path`: where all is kept that has no `state=`.

use crate::nginx::{Conf, Cycle, Level};
use limit_id_limiter::state::{Directory, StateFile};
use limit_id_policy::{
    config::Result,
    config::params::{duplicate, invalid, only},
};
use rustix::fs::{Access, AtFlags, CWD, accessat, statfs};
use std::cell::{Cell, OnceCell};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};

const DIRECTIVE: &str = "limit_id_state_path";
/// tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

#[derive(Default)]
pub enum Setting {
    #[default]
    Default,
    Off,
    Named(PathBuf),
}

pub struct StatePath {
    pub files: Directory,
    /// A directory that the operator names is trusted, and must work.
    pub is_named: bool,
    fault: OnceCell<Option<Fault>>,
    /// The only one whose files could give the hash key.
    assumed_user: Cell<Option<u32>>,
}

pub struct Fault {
    pub is_usable: bool,
    /// A sentence for the operator.
    pub text: String,
}

impl Setting {
    pub fn read(&mut self, conf: &Conf<'_>, words: &[&str]) -> Result<()> {
        if !matches!(self, Self::Default) {
            return Err(duplicate(DIRECTIVE));
        }
        *self =
            match only(DIRECTIVE, "a directory, or off", words)? {
                "off" => Self::Off,
                written => {
                    let is_path = !written.is_empty() && !written.contains('$');
                    let path = conf.data_path(written).ok().filter(|_| is_path);
                    Self::Named(path.ok_or_else(|| {
                        invalid(written, "expected a directory, without variables")
                    })?)
                }
            };
        Ok(())
    }

    pub fn link(&self, conf: &Conf<'_>) -> Option<StatePath> {
        let path = match self {
            Self::Off => return None,
            Self::Named(path) => path.clone(),
            Self::Default => conf.client_body_temp_path()?.parent()?.join("limit_id"),
        };
        Some(StatePath {
            files: Directory::new(path, &conf.config_file()),
            is_named: matches!(self, Self::Named(_)),
            fault: OnceCell::new(),
            assumed_user: Cell::new(None),
        })
    }
}

impl StatePath {
    /// Those that may be believed before the workers' user is known for sure.
    pub fn trusted_files(&self, conf: &Conf<'_>) -> Vec<StateFile> {
        let path = self.files.path();
        let has_closed_parent = || {
            let parent = path.parent().and_then(|it| fs::metadata(it).ok());
            parent.is_some_and(|it| it.mode() & 0o022 == 0)
        };
        let (likely, is_sure) = conf.likely_workers_user();
        // Then only its owner can have put a directory there.
        let trusts_any = !is_sure && has_closed_parent();
        if !self.is_named && !trusts_any {
            self.assumed_user.set(Some(likely));
        }
        if self.is_named || check_private(path, |user| trusts_any || user == likely).is_ok() {
            self.files.files()
        } else {
            Vec::new()
        }
    }

    pub fn is_trusted(&self, cycle: Cycle<'_>) -> bool {
        self.is_named
            || check_private(self.files.path(), |user| user == workers_user(cycle)).is_ok()
    }

    /// Makes the directory, and says once what stands in the way of keeping `names` in it.
    pub fn prepare(&self, cycle: Cycle<'_>, names: impl FnOnce() -> String) {
        self.fault.get_or_init(|| {
            let path = self.files.path().display();
            let (is_usable, what) = match self.is_in_memory(cycle) {
                Ok(false) if self.assumed_user.get().is_some_and(|it| it != workers_user(cycle)) => {
    (true, format!("\"{path}\" is not trusted while \"user\" follows the \"http\" block. So a restart"))
}
Ok(false) => return None,
                Ok(true) => (true, format!("\"{path}\" is on tmpfs, so a reboot")),
                Err(error) => (false, format!("\"{path}\" cannot be used: {error}. So a restart")),
            };
            let text = format!(
                "The state directory {what} will lose what is kept for {}. Name another with \"{DIRECTIVE}\".",
                names()
            );
            cycle.log(Level::Warn, format_args!("limit_id: {text}"));
            Some(Fault { is_usable, text })
        });
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.get()?.as_ref()
    }

    fn is_in_memory(&self, cycle: Cycle<'_>) -> io::Result<bool> {
        let mut path = self.files.path();
        let may_write = |path: &Path| accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS);
        // `nginx -t` may be run by another user, whose directory nginx would then not trust.
        if cycle.is_only_tested() && fs::symlink_metadata(path).is_err() {
            path = path.parent().unwrap_or(path);
            may_write(path)?;
            cycle.as_worker(|| Ok(accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS)?))?;
        } else if !self.is_named {
            make_directory(cycle, path)?;
            check_private(path, |user| user == workers_user(cycle))?;
            cycle.as_worker(|| self.files.file("check").check())?;
        }
        Ok(IN_MEMORY.contains(&(statfs(path)?.f_type as u32)))
    }
}

fn workers_user(cycle: Cycle<'_>) -> u32 {
    cycle
        .workers_user()
        .unwrap_or_else(|| rustix::process::geteuid().as_raw())
}

/// Whoever can write it could forge counts, overrides and the hash key.
fn check_private(path: &Path, is_own: impl FnOnce(u32) -> bool) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    let why = if !metadata.is_dir() {
        "it is not a directory"
    } else if !is_own(metadata.uid()) {
        "it does not belong to the workers' user"
    } else if metadata.mode() & 0o022 != 0 {
        "other users can write it"
    } else {
        return Ok(());
    };
    Err(io::Error::other(why))
}

pub fn make_directory(cycle: Cycle<'_>, path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => lchown(path, cycle.workers_user(), None),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}
