//! Data types that every tier shares: keys, entries, lifetimes, tags and the purge index.

pub(crate) mod canonical;
mod declarations;
pub(crate) mod entry;
pub(crate) mod freshness;
pub(crate) mod key;
pub(crate) mod layer_id;
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
pub(crate) mod purge_index;
pub(crate) mod sync;
pub(crate) mod tag;
