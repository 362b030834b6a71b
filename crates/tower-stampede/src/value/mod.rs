//! Typed values: `Values`, `Cache::get_or_load` and `ValueLayer`.

mod cached;
pub(crate) mod error;
pub(crate) mod layer;
pub(crate) mod load;
pub(crate) mod loaded;
mod many;
mod owned;
mod size;
pub(crate) mod storage;
pub(crate) mod values;
