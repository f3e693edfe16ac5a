//! `state=`

use super::params::Param;

/// Where something is kept over a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Keep {
    /// In memory alone.
    Off,
    /// Likewise, because it is gone within a minute. The tables beside it are kept by default.
    Brief,
    /// Under `limit_id_state_path`.
    ByDefault,
    /// As it is written.
    File(String),
}

impl Keep {
    pub fn read(state: Option<Param<'_>>) -> Self {
        match state.map(|it| it.value) {
            None => Self::ByDefault,
            Some("off") => Self::Off,
            Some(file) => Self::File(file.to_owned()),
        }
    }

    /// For a table beside this one, such as its bans.
    pub fn beside(&self, table: &str) -> Self {
        match self {
            Self::Off => Self::Off,
            Self::Brief | Self::ByDefault => Self::ByDefault,
            Self::File(file) => Self::File(format!("{file}.{table}")),
        }
    }
}
