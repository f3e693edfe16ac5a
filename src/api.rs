//! `limit_id_api`

use crate::config::Location;
use crate::nginx::{Conf, ConfError};

/// In a `Location`.
#[derive(Clone, Copy)]
pub struct Access {}

pub fn read(_: &Conf<'_>, _: &mut Location, _: &[&'static str]) -> Result<(), ConfError> {
    Err("not supported".to_owned().into())
}
