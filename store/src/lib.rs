//! Limits and idempotency records in Redis, shared by several nginx nodes.
