//! The memory tier (L1): a shared store on quick_cache, with a per-thread cache of hot entries in front.

pub(crate) mod budget;
mod store;
mod sweeper;
mod thread_cache;
pub(crate) mod tier;
