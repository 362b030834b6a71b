//! The remote tier (L2): shared records, a lease per key and a shared purge log, over [`store::RemoteStore`].
//!
//! `tier` is the entry point. `query` reads a key or acquires its `lease`, `purge_sync` maintains the
//! connection and the purge log in the background, and `client` holds the state that they share.

mod circuit_breaker;
pub(crate) mod client;
mod clock;
pub(crate) mod lease;
mod purge_sync;
pub(crate) mod query;
pub(crate) mod quota;
pub(crate) mod record;
pub(crate) mod store;
mod tick_timeout;
pub(crate) mod tier;
