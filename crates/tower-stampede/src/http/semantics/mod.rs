//! The rules of RFC 9110 and RFC 9111, as pure functions of headers and time.

pub(crate) mod cache_control;
pub(crate) mod cacheability;
pub(crate) mod conditional;
pub(crate) mod fields;
pub(crate) mod freshness;
pub(crate) mod range;
pub(crate) mod vary;
