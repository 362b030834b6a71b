//! The cache for HTTP responses.
//!
//! `service` passes each request to `lookup`, which decides whether it may be cached, builds its key
//! and serves a hit. A `miss` goes through the engine, whose origin call is `loader`: it evaluates the
//! response (`semantics`) and reads its body (`buffer`), which waiters can share as it arrives
//! (`stream_sharing`). Any other request is a `bypass`, and a write among those invalidates (`write_filter`).

pub(crate) mod body;
mod buffer;
mod bypass;
pub(crate) mod config;
pub(crate) mod context;
mod entry_builder;
pub(crate) mod extensions;
pub(crate) mod future;
mod inner_service;
pub(crate) mod invalidation;
pub(crate) mod layer;
mod loader;
pub(crate) mod lookup;
#[cfg(feature = "axum")]
mod make_service;
pub(crate) mod miss;
pub(crate) mod name_patterns;
pub(crate) mod origin;
mod path_class;
pub(crate) mod request;
mod request_context;
mod request_directives;
pub(crate) mod response;
mod semantics;
pub(crate) mod service;
pub(crate) mod session;
pub(crate) mod settings;
mod shared_body;
pub(crate) mod split_detector;
mod stream_sharing;
mod streamed_body;
mod write_filter;
