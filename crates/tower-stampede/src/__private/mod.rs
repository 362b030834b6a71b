//! Runtime support for the expansion of `#[cached]`. It is not public API.
//!
//! The attribute wraps the handler's first argument in [`First`] and its last in [`Last`], so that
//! axum still runs every extractor on every request. The handler's body runs through [`HandlerContext`].

mod arguments;
mod extract;
mod guards;
mod handler;
#[cfg(feature = "aide")]
mod openapi;
mod response;

pub use http::Method;

pub use self::{
    arguments::{KeyArgument, KeyBuilder, UnmarkedArgument},
    extract::{First, Last},
    guards::{ClassifyOtherGuard, GuardProbe, RawGuard, require_readable},
    handler::{CallSite, GuardUse, HandlerContext},
    response::{TypedResponse, convert_output},
};
