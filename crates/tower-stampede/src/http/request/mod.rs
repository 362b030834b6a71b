//! Classification of a request's headers, and its cache key.

pub(crate) mod body;
mod credentials;
pub(crate) mod flags;
mod header_class;
mod ignored_headers;
pub(crate) mod key;
pub(crate) mod keyed_headers;
pub(crate) mod request_key;
pub(crate) mod route;
pub(crate) mod url;
