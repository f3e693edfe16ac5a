//! Serving a location.
