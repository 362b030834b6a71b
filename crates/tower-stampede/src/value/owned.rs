//! A loader that owns its inputs, and so can run in a task of its own.

use std::{marker::PhantomData, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    cached::{CachedValue, ValueMatcher},
    loaded::Loaded,
    size::Measurement,
    storage::Storage,
};
use crate::{
    engine::{
        batch::FetchError,
        driver::FetchResult,
        loader::{LoadContext, LoadFailure, LoadResult, Loader, NewEntry},
        request::FetchRequest,
    },
    policy::Policy,
};

/// A request for a value that memory did not serve.
pub(super) struct ValueMiss<V, S> {
    pub request: FetchRequest<ValueMatcher<V, S>>,
    pub is_absent: bool,
}

/// The outer error is not the caller's own.
type OwnedResult<V, E> = Result<Result<Arc<V>, E>, FetchError>;

impl<V: Send + Sync + 'static, S: Storage<V>> ValueMiss<V, S> {
    /// `share_error` returns what waiters get of the loader's error.
    ///
    /// The future's type is erased, or the compiler could not prove callers' futures `Send` when a
    /// loader or its error holds a `&'static` reference.
    pub fn fetch_owned<E, Fut>(
        self,
        load: impl FnOnce() -> Fut + Send + 'static,
        measure: impl FnOnce(&V) -> Option<Measurement> + Send + 'static,
        share_error: fn(&E) -> LoadFailure,
    ) -> BoxFuture<'static, OwnedResult<V, E>>
    where
        E: Send + 'static,
        Fut: Future<Output = Result<Loaded<V>, E>> + Send + 'static,
    {
        let loader =
            OwnedLoader { load, measure, share_error, policy: self.request.policy.clone(), value: PhantomData };
        Box::pin(async move {
            let value = match self.request.fetch(self.is_absent, loader).await {
                FetchResult::Cached(entry, _) => Ok(entry.value.value.clone()),
                FetchResult::Loaded(output, _) | FetchResult::Streamed(_, output) => output,
                FetchResult::Failed { failure, .. } => return Err(FetchError::Failed(failure)),
                FetchResult::Recursive(_) => return Err(FetchError::Recursive),
            };
            value.transpose().ok_or(FetchError::Failed(LoadFailure::OPAQUE))
        })
    }
}

struct OwnedLoader<F, W, V, S, E> {
    load: F,
    measure: W,
    share_error: fn(&E) -> LoadFailure,
    policy: Policy,
    value: PhantomData<fn() -> (V, S)>,
}

impl<F, Fut, W, V, S, E> Loader for OwnedLoader<F, W, V, S, E>
where
    F: FnOnce() -> Fut + Send + 'static,
    Fut: Future<Output = Result<Loaded<V>, E>> + Send + 'static,
    W: FnOnce(&V) -> Option<Measurement> + Send + 'static,
    V: Send + Sync + 'static,
    S: Storage<V>,
    E: Send + 'static,
{
    type Value = CachedValue<V, S>;
    type Output = Result<Option<Arc<V>>, E>;

    async fn load(
        self,
        _: LoadContext<'_, Self::Value, Self::Output>,
    ) -> (Option<Self::Output>, LoadResult<NewEntry<Self::Value>>) {
        match (self.load)().await {
            Ok(loaded) => {
                let entry = CachedValue::build_entry(Some(loaded), self.measure, &self.policy, fastrand::f64());
                (Some(Ok(entry.value.value.clone())), LoadResult::Shareable(entry))
            }
            Err(error) => {
                let failure = (self.share_error)(&error);
                (Some(Err(error)), LoadResult::Failed(failure))
            }
        }
    }
}
