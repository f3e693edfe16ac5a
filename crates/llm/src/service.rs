//! What a request asks for that changes its price.

/// A short name that a provider gives to a class of service or a region, such as `priority` or `us`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label([u8; 16]);

impl Label {
    pub fn named(name: &[u8]) -> Self {
        let mut label = [0; 16];
        let length = name.len().min(label.len());
        label[..length].copy_from_slice(&name[..length]);
        label.make_ascii_lowercase();
        Self(label)
    }

    /// Without what Google puts before the name.
    pub(crate) fn of_tier(name: &[u8]) -> Self {
        let name = name.strip_prefix(b"ON_DEMAND_").unwrap_or(name);
        Self::named(name.strip_prefix(b"SERVICE_TIER_").unwrap_or(name))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub tier: Label,
    /// Anthropic's `speed`.
    pub is_fast: bool,
    /// Anthropic's `inference_geo`, or Vertex's location.
    pub region: Label,
    /// The longest for which it asks that any of its input be cached.
    pub cache: CacheLife,
    /// `None` unless it may search the web.
    pub search: Option<SearchSize>,
    /// Whether it asks for audio.
    pub speaks: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CacheLife {
    #[default]
    None,
    Minutes,
    Hour,
    HalfDay,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SearchSize {
    Low,
    #[default]
    Medium,
    High,
}
