//! The public handle of a cache, and the constructors of the layers that use it.

use std::{fmt, sync::Arc};

use futures_util::TryFutureExt;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    engine::core::Engine,
    error::PurgeError,
    http::{invalidation::compute_path_tag, layer::StampedeLayer, settings::HttpCache},
    model::{
        layer_id::LayerId,
        tag::{Purge, TagId},
    },
    policy::Policy,
    stats::Stats,
    value::{
        error::LoadError,
        layer::ValueLayer,
        load::read_value,
        loaded::Loaded,
        values::{LocalValues, Values},
    },
};

/// A cache in memory and optionally in Redis, with one origin call per key. Clones share it.
///
/// An invalidation applies on this node as soon as its future is first polled, whatever it returns.
/// `Ok` means that the other nodes apply it within milliseconds.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), tower_stampede::PurgeError> {
/// let cache = tower_stampede::Cache::new();
/// cache.invalidate_tag("product:7").await?;
/// assert_eq!(cache.stats().purges, 1);
/// # Ok(()) }
/// ```
///
/// # Panics
///
/// A miss spawns a task and sets a timer, so it panics outside a tokio runtime with the time driver enabled.
#[derive(Clone)]
pub struct Cache(pub(crate) Arc<HttpCache>);

impl Cache {
    /// Returns the typed values named `name`, which all nodes share. The name labels their metrics, and is
    /// part of each key. A value that serde does not reproduce exactly stays in this node's memory.
    ///
    /// # Panics
    ///
    /// Panics if `policy` is invalid, or has a setting that applies only to HTTP.
    #[track_caller]
    pub fn values<K, V>(&self, name: &'static str, policy: Policy) -> Values<K, V>
    where
        K: Serialize,
        V: Serialize + DeserializeOwned + PartialEq + Send + Sync + 'static,
    {
        Values::new_shared(self.engine(), name, policy)
    }

    /// As [`values`](Self::values), for a type without serde, which stays in this node's memory. Purges from
    /// other nodes still apply. `get_heap_bytes` returns the memory that a value holds beyond its own size.
    ///
    /// # Panics
    ///
    /// As [`values`](Self::values).
    #[track_caller]
    pub fn local_values<K: Serialize, V: Send + Sync + 'static>(
        &self,
        name: &'static str,
        policy: Policy,
        get_heap_bytes: impl Fn(&V) -> usize + Send + Sync + 'static,
    ) -> LocalValues<K, V> {
        Values::new_local(self.engine(), name, policy, get_heap_bytes)
    }

    /// Returns the value under `key`, calling `loader` once however many callers miss together.
    ///
    /// The loader runs in a task of its own: it continues if the caller is cancelled, and does not see
    /// task-locals. It may also be kept for a background refresh. Each type has its own entry under
    /// a key. A value that serde does not reproduce exactly stays in this node's memory.
    ///
    /// ```
    /// # use std::{convert::Infallible, time::Duration};
    /// # use tower_stampede::{Cache, Policy};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let (cache, policy) = (Cache::new(), Policy::ttl(Duration::from_secs(60)));
    /// let rate = cache.get_or_load("fx:usd", &policy, || async { Ok::<_, Infallible>(1.08) }).await?;
    /// assert_eq!(*rate, 1.08);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns a [`LoadError`] if `policy` is not valid for values, or if the loader fails, panics or times
    /// out and no stale entry can be served.
    pub fn get_or_load<T, E, Fut>(
        &self,
        key: impl AsRef<[u8]>,
        policy: &Policy,
        loader: impl FnOnce() -> Fut + Send + 'static,
    ) -> impl Future<Output = Result<Arc<T>, LoadError<E>>>
    where
        T: Serialize + DeserializeOwned + PartialEq + Send + Sync + 'static,
        E: Send + Sync + 'static,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
    {
        self.get_or_load_with(key, policy, move || loader().map_ok(Loaded::new))
    }

    /// As [`get_or_load`](Self::get_or_load), for a loader that tags its value, shortens its lifetime
    /// or prevents storage.
    ///
    /// ```
    /// # use std::{convert::Infallible, time::Duration};
    /// # use tower_stampede::{Cache, Loaded, Policy};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let (cache, policy) = (Cache::new(), Policy::ttl(Duration::from_secs(60)));
    /// let best = cache.get_or_load_with("bestseller", &policy, || async {
    ///     let id = 7;
    ///     Ok::<_, Infallible>(Loaded::new(id).tag(format!("product:{id}")))
    /// });
    /// assert_eq!(*best.await?, 7);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`get_or_load`](Self::get_or_load).
    pub async fn get_or_load_with<T, E, Fut>(
        &self,
        key: impl AsRef<[u8]>,
        policy: &Policy,
        loader: impl FnOnce() -> Fut + Send + 'static,
    ) -> Result<Arc<T>, LoadError<E>>
    where
        T: Serialize + DeserializeOwned + PartialEq + Send + Sync + 'static,
        E: Send + Sync + 'static,
        Fut: Future<Output = Result<Loaded<T>, E>> + Send + 'static,
    {
        match read_value(self.engine(), "", key.as_ref(), &LayerId::First, policy) {
            Ok(value) => Ok(value),
            Err(miss) => miss.fetch_value(loader).await,
        }
    }

    /// Removes every entry that carries `tag`, including stale entries and fills in progress.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn invalidate_tag(&self, tag: impl AsRef<str>) -> Result<(), PurgeError> {
        self.invalidate_tags([tag]).await
    }

    /// As [`invalidate_tag`](Self::invalidate_tag), for several tags in one round trip.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn invalidate_tags(&self, tags: impl IntoIterator<Item: AsRef<str>>) -> Result<(), PurgeError> {
        let purges = build_purges(tags, Purge::hard);
        self.engine().publish_purges(&purges).await
    }

    /// Makes every entry that carries `tag` stale. Its stale windows start now.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn expire_tag(&self, tag: impl AsRef<str>) -> Result<(), PurgeError> {
        self.expire_tags([tag]).await
    }

    /// As [`expire_tag`](Self::expire_tag), for several tags in one round trip.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn expire_tags(&self, tags: impl IntoIterator<Item: AsRef<str>>) -> Result<(), PurgeError> {
        let purges = build_purges(tags, Purge::soft);
        self.engine().publish_purges(&purges).await
    }

    /// Removes the responses for `path` on every host and for every query, user and variant. `path` is
    /// the path that the client requested, including the prefix of any nested router.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::NotAPath`] if `path` does not start with `/` or has a query or fragment, and
    /// [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn invalidate_path(&self, path: impl AsRef<str>) -> Result<(), PurgeError> {
        let path = path.as_ref();
        (path.starts_with('/') && !path.contains(['?', '#'])).ok_or(PurgeError::NotAPath)?;
        self.engine().publish_purges(&[Purge::hard(compute_path_tag(path))]).await
    }

    /// Removes the entries of `key`, which is a key of [`get_or_load`](Self::get_or_load) or the result
    /// of a layer's key closure.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn invalidate_key(&self, key: impl AsRef<[u8]>) -> Result<(), PurgeError> {
        self.engine().publish_purges(&[Purge::hard(TagId::from_key(key.as_ref()))]).await
    }

    /// Removes every entry in this cache's namespace.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if Redis is unreachable.
    pub async fn clear(&self) -> Result<(), PurgeError> {
        self.engine().publish_purges(&[Purge::ALL]).await
    }

    /// Returns a snapshot of the cache's counters and size.
    pub fn stats(&self) -> Stats {
        Stats { header_splits: self.0.split_detector.miss_counts(), ..self.engine().stats() }
    }

    /// Resolves once the Redis tier is in use, or immediately if there is none. Requests need not wait
    /// for it. It stays pending while Redis is unreachable, so apply a timeout.
    pub async fn connected(&self) {
        if let Some(remote) = &self.engine().remote {
            remote.wait_until_connected().await;
        }
    }

    /// Sends pending purges and writes, releases this node's leases and closes the connections to
    /// Redis, within a few seconds. Afterwards the cache works as if disconnected from Redis.
    ///
    /// # Errors
    ///
    /// Returns [`PurgeError::Unconfirmed`] if a pending purge could not be sent.
    pub async fn shutdown(&self) -> Result<(), PurgeError> {
        match &self.engine().remote {
            Some(remote) => remote.shutdown().await,
            None => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }
}

fn build_purges(tags: impl IntoIterator<Item: AsRef<str>>, build_purge: fn(TagId) -> Purge) -> Vec<Purge> {
    tags.into_iter().map(|tag| build_purge(TagId::from_name(tag.as_ref()))).collect()
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("limits", &self.engine().limits).finish_non_exhaustive()
    }
}

impl StampedeLayer {
    /// Creates a layer on `cache`, without a policy. It shares entries only with its clones.
    #[track_caller]
    pub fn new(cache: &Cache) -> Self {
        Self::from_cache(Arc::clone(&cache.0))
    }
}

impl<K> ValueLayer<K> {
    /// Creates a layer that caches under `policy`, with the key that `key` returns for each request.
    /// It shares entries only with its clones.
    ///
    /// # Panics
    ///
    /// Panics if `policy` is invalid, or has a setting that applies only to HTTP.
    #[track_caller]
    pub fn new(cache: &Cache, policy: Policy, key: K) -> Self {
        Self::from_engine(Arc::clone(cache.engine()), policy, key)
    }
}
