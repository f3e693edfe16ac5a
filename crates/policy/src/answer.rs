//! The words of a refusal: header values and problem documents.

pub mod fields;
pub mod problem;
pub mod standing;
mod text;

pub use text::Text;

/// Whose behaviour a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Source,
    Destination,
    Global,
}

impl Scope {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Source, Self::Destination, Self::Global]
            .into_iter()
            .find(|scope| scope.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Destination => "destination",
            Self::Global => "global",
        }
    }
}

pub const MAX_NAME_LENGTH: usize = 128;

/// Whether a zone name can go into headers, JSON, metrics and URL paths as it is.
pub fn is_valid_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\/:".contains(&byte);
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.bytes().all(is_plain)
}
