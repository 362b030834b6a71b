//! Errors of loading a value.

use std::{fmt, sync::Arc};

use crate::{
    engine::{batch::FetchError, loader::LoadFailure},
    error::{ConfigError, PurgeError},
};

/// A failure of [`Values`](crate::Values) other than the error of the caller's own loader.
///
/// With the `axum` feature it converts to a response: 503, 504 or 500, without details.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// The key's loader has failed twice, for other callers. They got its error.
    #[error("the loader of this key has failed repeatedly for other callers")]
    LoaderFailed,
    /// The loader panicked.
    #[error("the loader panicked")]
    Panicked,
    /// The loader took longer than [`origin_timeout`](crate::CacheBuilder::origin_timeout).
    #[error("the loader took longer than `origin_timeout`")]
    TimedOut,
    /// The loader was not called, because too many others were running and waiting.
    #[error("the origin is overloaded: the loader got no permit within `queue_timeout`")]
    Overloaded,
    /// A loader asked for its own key, directly or through other loaders.
    #[error("a loader asked the cache for its own key")]
    Recursive,
    /// The key's `Serialize` implementation failed.
    #[error("the key cannot be serialized")]
    InvalidKey,
    /// An insertion or invalidation has not reached the other nodes yet.
    #[error(transparent)]
    Purge(#[from] PurgeError),
}

impl CacheError {
    pub(super) fn from_fetch(error: &FetchError) -> Self {
        match error {
            FetchError::Recursive => Self::Recursive,
            FetchError::Failed(LoadFailure::Panic) => Self::Panicked,
            FetchError::Failed(LoadFailure::Timeout) => Self::TimedOut,
            FetchError::Failed(LoadFailure::Overloaded) => Self::Overloaded,
            FetchError::Failed(LoadFailure::Origin { .. } | LoadFailure::Rejected(_)) => Self::LoaderFailed,
        }
    }
}

/// So that a loader may return `io::Error`.
impl From<CacheError> for std::io::Error {
    fn from(error: CacheError) -> Self {
        Self::other(error)
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for CacheError {
    fn into_response(self) -> axum::response::Response {
        use http::{StatusCode, header::RETRY_AFTER};

        match self {
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "1")]).into_response(),
            Self::TimedOut => StatusCode::GATEWAY_TIMEOUT.into_response(),
            _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}

#[cfg(feature = "axum")]
impl<E> axum::response::IntoResponse for LoadError<E> {
    fn into_response(self) -> axum::response::Response {
        self.to_cache_error().into_response()
    }
}

/// Why [`Cache::get_or_load`](crate::Cache::get_or_load) or a [`ValueLayer`](crate::ValueLayer) has no value.
///
/// It converts to a response as [`CacheError`] does.
#[derive(Debug)]
#[non_exhaustive]
pub enum LoadError<E> {
    /// The loader's own error, shared by the callers that waited for it.
    Loader(Arc<E>),
    /// The loader panicked.
    Panicked,
    /// The loader took longer than [`origin_timeout`](crate::CacheBuilder::origin_timeout).
    TimedOut,
    /// The loader was not called, because too many others were running and waiting.
    /// See [`queue_timeout`](crate::CacheBuilder::queue_timeout).
    Overloaded,
    /// A loader asked for its own key, directly or through other loaders.
    Recursive,
    /// The policy is invalid, or has a setting that applies only to HTTP.
    Policy(ConfigError),
}

impl<E> Clone for LoadError<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Loader(error) => Self::Loader(Arc::clone(error)),
            Self::Panicked => Self::Panicked,
            Self::TimedOut => Self::TimedOut,
            Self::Overloaded => Self::Overloaded,
            Self::Recursive => Self::Recursive,
            Self::Policy(error) => Self::Policy(error.clone()),
        }
    }
}

impl<E> LoadError<E> {
    fn to_cache_error(&self) -> CacheError {
        match self {
            Self::Loader(_) | Self::Policy(_) => CacheError::LoaderFailed,
            Self::Panicked => CacheError::Panicked,
            Self::TimedOut => CacheError::TimedOut,
            Self::Overloaded => CacheError::Overloaded,
            Self::Recursive => CacheError::Recursive,
        }
    }
}

impl<E: fmt::Display> fmt::Display for LoadError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loader(error) => error.fmt(f),
            Self::Policy(error) => error.fmt(f),
            other => other.to_cache_error().fmt(f),
        }
    }
}

/// `E` need not be an `Error` itself, so that `String`, boxed errors and `anyhow` all work. `source` can
/// then return the loader's error only for the types that it knows: `io::Error` and a boxed error.
impl<E: fmt::Debug + fmt::Display + 'static> std::error::Error for LoadError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let Self::Loader(error) = self else { return None };
        let error: &dyn std::any::Any = &**error;
        let boxed = error.downcast_ref::<tower::BoxError>().map(|boxed| &**boxed as &dyn std::error::Error);
        boxed.or_else(|| Some(error.downcast_ref::<std::io::Error>()?))
    }
}
