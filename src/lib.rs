//! An nginx module that limits requests by identity.
