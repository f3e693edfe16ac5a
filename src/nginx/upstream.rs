//! The upstream response.

/// # Safety
/// Only during postconfiguration.
pub(super) unsafe fn install() {}
