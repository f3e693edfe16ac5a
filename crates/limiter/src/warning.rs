//! What a node and its store say to each other about `warn=`. Shares are percentages of a quota.

/// Has the store mark a share for a key's window, unless it has as high a one.
#[derive(Clone, Copy, Debug)]
pub struct Warning {
    /// The highest that the key has reached. 0 for none.
    pub share: u64,
    /// Of the window.
    pub end: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct WarningAnswer {
    pub reached: Warning,
    /// The highest that the fleet had warned of until then.
    pub before: u64,
}
