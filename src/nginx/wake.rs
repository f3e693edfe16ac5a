//! Waking nginx's event loop from another thread.
