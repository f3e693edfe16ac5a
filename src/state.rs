//! `state=`

use crate::config::Main;
use crate::config::params::Param;
use crate::memory::Shared;
use crate::nginx::{Conf, ConfError};
use limit_id_engine::identity::Secret;

/// In `Main`.
#[derive(Default)]
pub struct Files {}

pub struct File {}

impl File {
    /// Gives the file its table, once the whole `http` block is read. See `Memory::is_fresh`.
    pub fn keep_table(&self, _: Shared) {}
}

/// `state=FILE` on the line that is being read.
pub fn declare(_: &Conf<'_>, param: Param) -> Result<&'static File, ConfError> {
    Err(param.invalid("not supported"))
}

/// Asked when there is neither `limit_id_secret` nor a running configuration. All files are declared.
pub fn saved_secret(_: &Conf<'_>) -> Option<Secret> {
    None
}

/// Postconfiguration. `conf.main().keying(conf)` has the secret.
pub fn install(_: &Conf<'_>) -> Result<(), ConfError> {
    Ok(())
}

pub fn start_worker(_: &'static Main) {}
