#![doc = include_str!("crate.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]

#[cfg(feature = "macros")]
#[doc(hidden)]
#[allow(missing_debug_implementations, missing_docs)]
pub mod __private;
mod builder;
mod cache;
mod engine;
mod error;
mod http;
#[cfg(all(any(doc, doctest), feature = "macros"))]
pub mod manual;
mod memory;
mod metrics;
mod model;
mod policy;
mod reason;
#[cfg(feature = "redis")]
mod redis;
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
mod remote;
mod stats;
#[cfg(test)]
mod test_support;
#[cfg(all(any(test, fuzzing), feature = "redis"))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod tests;
mod value;

/// ```
/// use axum::{Extension, Router, extract::Path, routing::get};
/// use tower_stampede::{Cache, StampedeLayer, cached};
///
/// #[derive(Clone, Hash, serde::Serialize)]
/// struct Currency(String);
///
/// #[cached(ttl = "10m", stale_while_revalidate = "1m", tags = ["product:{id}"])]
/// async fn price(Path(id): Path<u64>, #[key] Extension(currency): Extension<Currency>) -> String {
///     format!("the price of {id} in {}", currency.0)
/// }
///
/// let app: Router = Router::new().route("/prices/{id}", get(price)).layer(StampedeLayer::new(&Cache::new()));
/// ```
///
#[cfg(feature = "macros")]
pub use tower_stampede_macros::cached;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use self::tests::fuzz;
pub use self::{
    builder::CacheBuilder,
    cache::Cache,
    engine::fill_context::in_current_fill,
    error::{ConfigError, PurgeError},
    http::{
        body::ResponseBody,
        extensions::{MaxTtl, NoStore, Tags},
        future::ResponseFuture,
        layer::StampedeLayer,
        request::{
            key::{KeyExtractor, KeyWriter},
            request_key::RequestKey,
        },
        service::Stampede,
    },
    policy::Policy,
    stats::{OriginStats, RedisState, Stats, ValuesStats},
    value::{
        error::{CacheError, LoadError},
        layer::{ValueLayer, ValueService},
        loaded::Loaded,
        storage::{Local, Shared, Storage},
        values::{LocalValues, Values},
    },
};
