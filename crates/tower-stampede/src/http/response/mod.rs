//! The cached form of a response, and how it is rendered for one request.

pub(crate) mod buffered;
pub(crate) mod cache_status;
pub(crate) mod cached;
pub(crate) mod compression;
pub(crate) mod per_request;
pub(crate) mod render;
mod representation;
pub(crate) mod revalidation;
mod templates;
