//! Named, typed values, and the operations on one key.

use std::{any::type_name, fmt, marker::PhantomData, sync::Arc};

use futures_util::TryFutureExt;
use serde::Serialize;

use super::{
    cached::{CachedValue, ValueMatcher},
    error::CacheError,
    load::{Cacheable, clone_value},
    loaded::Loaded,
    owned::ValueMiss,
    size::{Measurement, measure_value},
    storage::{Local, Shared, Storage},
};
use crate::{
    engine::{
        admission::OriginClass,
        batch::Batch,
        core::Engine,
        loader::{LoadFailure, NewEntry},
        request::FetchRequest,
    },
    memory::tier::Lookup,
    metrics::{Event, NamedCounters, Route},
    model::{
        key::{KeyBuf, KeySpace},
        tag::{Purge, TagId},
    },
    policy::Policy,
};

/// The key space and a digest of the name and the type of value.
type KeyPrefix = [u8; 17];

type Measure<V> = Arc<dyn Fn(&V) -> Option<Measurement> + Send + Sync>;
type ComputeTags<K> = Arc<dyn Fn(&K) -> Vec<TagId> + Send + Sync>;

/// Cached values of type `V` by keys of type `K`, from [`Cache::values`](crate::Cache::values). Clones share them.
///
/// A loader runs in its caller's task and may borrow. However many callers miss together, on however
/// many nodes, one of them loads. If that caller is cancelled, one of the others takes over.
///
/// Two keys are equal if they serialize equally, so a key must not have skipped fields or unordered sets.
///
/// ```
/// # use std::time::Duration;
/// # use tower_stampede::{Cache, Policy, Values};
/// # async fn query_name(id: u64) -> std::io::Result<String> { Ok(format!("user {id}")) }
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let names: Values<u64, String> = Cache::new().values("names", Policy::ttl(Duration::from_secs(60)));
/// let id = 7;
/// assert_eq!(*names.get_or_load(&id, async || query_name(id).await).await?, "user 7");
/// names.invalidate(&id).await?;
/// assert_eq!(names.get(&id).await, None);
/// # Ok(()) }
/// ```
pub struct Values<K, V, S = Shared> {
    pub(super) engine: Arc<Engine>,
    pub(super) policy: Policy,
    key_prefix: KeyPrefix,
    counters: Arc<NamedCounters>,
    measure: Measure<V>,
    compute_tags: Option<ComputeTags<K>>,
    storage: PhantomData<S>,
}

/// [`Values`] that stay in this node's memory, from [`Cache::local_values`](crate::Cache::local_values).
pub type LocalValues<K, V> = Values<K, V, Local>;

impl<K: Serialize, V: Send + Sync + 'static> Values<K, V> {
    #[track_caller]
    pub(crate) fn new_shared(engine: &Arc<Engine>, name: &'static str, policy: Policy) -> Self
    where
        V: Cacheable,
    {
        let max_bytes = engine.memory.max_entry_bytes();
        Self::new(engine, name, policy, Arc::new(move |value| measure_value(value, max_bytes)))
    }
}

impl<K: Serialize, V: Send + Sync + 'static> LocalValues<K, V> {
    #[track_caller]
    pub(crate) fn new_local(
        engine: &Arc<Engine>,
        name: &'static str,
        policy: Policy,
        get_heap_bytes: impl Fn(&V) -> usize + Send + Sync + 'static,
    ) -> Self {
        let get_bytes = move |value: &V| size_of::<V>() + get_heap_bytes(value).min(usize::MAX / 4);
        Self::new(
            engine,
            name,
            policy,
            Arc::new(move |value| Some(Measurement { bytes: get_bytes(value), is_none: false })),
        )
    }
}

impl<K: Serialize, V: Send + Sync + 'static, S: Storage<V>> Values<K, V, S> {
    #[track_caller]
    fn new(engine: &Arc<Engine>, name: &'static str, policy: Policy, measure: Measure<V>) -> Self {
        if let Err(error) = policy.validate_for_values() {
            panic!("{error}");
        }
        let mut key_prefix = [KeySpace::NamedValue as u8; _];
        let mut hasher = blake3::Hasher::new();
        hasher.update(&[S::IS_LOCAL.into()]).update(type_name::<V>().as_bytes()).update(&[0]).update(name.as_bytes());
        hasher.finalize_xof().fill(&mut key_prefix[1..]);
        let (engine, counters) = (Arc::clone(engine), engine.named_counters.register_name(name));
        Self { engine, policy, key_prefix, counters, measure, compute_tags: None, storage: PhantomData }
    }

    /// Tags each entry with what `get_tags` returns for its key, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag).
    #[must_use]
    pub fn tag_with<I>(self, get_tags: impl Fn(&K) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        let compute_tags = move |key: &K| get_tags(key).into_iter().map(|tag| TagId::from_name(tag.as_ref())).collect();
        Self { compute_tags: Some(Arc::new(compute_tags)), ..self }
    }

    /// Returns the value of `key`, and calls `load` if it is missing.
    ///
    /// The caller that finds the value due for a refresh reloads it, while the others get the current
    /// one. If that fails, it gets the current one too.
    ///
    /// # Errors
    ///
    /// Returns the error of `load`, or a converted [`CacheError`], if no stale value can be served.
    #[inline]
    pub async fn get_or_load<E: From<CacheError>>(
        &self,
        key: &K,
        load: impl AsyncFnOnce() -> Result<V, E>,
    ) -> Result<Arc<V>, E> {
        match self.read_value(key) {
            Ok(value) => Ok(value),
            Err(miss) => Box::pin(self.fetch_borrowed(miss, async { load().await.map(Loaded::new) })).await,
        }
    }

    /// As [`get_or_load`](Self::get_or_load), for a loader that tags its value, shortens its lifetime
    /// or prevents storage.
    ///
    /// # Errors
    ///
    /// As [`get_or_load`](Self::get_or_load).
    pub async fn get_or_load_with<E: From<CacheError>>(
        &self,
        key: &K,
        load: impl AsyncFnOnce() -> Result<Loaded<V>, E>,
    ) -> Result<Arc<V>, E> {
        match self.read_value(key) {
            Ok(value) => Ok(value),
            Err(miss) => Box::pin(self.fetch_borrowed(miss, async { load().await })).await,
        }
    }

    /// As [`get_or_load`](Self::get_or_load), for a loader that owns its inputs. It runs in a task of its
    /// own, so it continues if the caller is cancelled, and no caller waits for a refresh.
    ///
    /// # Errors
    ///
    /// As [`get_or_load`](Self::get_or_load).
    pub async fn get_or_load_owned<E, Fut>(
        &self,
        key: &K,
        load: impl FnOnce() -> Fut + Send + 'static,
    ) -> Result<Arc<V>, E>
    where
        E: From<CacheError> + Send + 'static,
        Fut: Future<Output = Result<V, E>> + Send + 'static,
    {
        let miss = match self.read_value(key) {
            Ok(value) => return Ok(value),
            Err(miss) => miss.ok_or(CacheError::InvalidKey)?,
        };
        let measure = Arc::clone(&self.measure);
        let fetched =
            miss.fetch_owned(move || load().map_ok(Loaded::new), move |value| measure(value), |_| LoadFailure::OPAQUE);
        fetched.await.map_err(|error| CacheError::from_fetch(&error))?
    }

    /// Returns the fresh value of `key` from memory or Redis. It never loads, and does not wait for a load.
    pub async fn get(&self, key: &K) -> Option<Arc<V>> {
        match self.read_value(key) {
            Ok(value) => Some(value),
            Err(miss) => {
                let mut request = miss?.request;
                request.matcher.accepts_absence = true;
                Box::pin(request.read_stored()).await?.value.value.clone()
            }
        }
    }

    /// Replaces the value of `key` on every node, and in every entry that was built from it. A load in
    /// progress does not overwrite it. If two insertions overlap, the key may be left without a value.
    ///
    /// # Errors
    ///
    /// Returns [`CacheError::Purge`] if Redis is unreachable. The value is then stored on this node only.
    pub async fn insert(&self, key: &K, value: V) -> Result<(), CacheError> {
        let encoded = self.encode_key(key).ok_or(CacheError::InvalidKey)?;
        let (request, key_tag) = (self.create_request(key, &encoded), self.compute_key_tag(&encoded));
        drop(encoded);
        Ok(request.insert_entry(key_tag, self.build_entry(Some(Loaded::new(value)), fastrand::f64())).await?)
    }

    /// Removes the value of `key` on every node, with every entry that was built from it.
    ///
    /// # Errors
    ///
    /// Returns [`CacheError::Purge`] if Redis is unreachable.
    pub async fn invalidate(&self, key: &K) -> Result<(), CacheError> {
        let key_tag = self.compute_key_tag(&self.encode_key(key).ok_or(CacheError::InvalidKey)?);
        Ok(self.engine.publish_purges(&[Purge::hard(key_tag)]).await?)
    }

    /// Returns a hit, or else the miss unless the key cannot be serialized.
    #[inline]
    fn read_value(&self, key: &K) -> Result<Arc<V>, Option<Box<ValueMiss<V, S>>>> {
        let mut encoded = self.encode_key(key).ok_or(None)?;
        match self.engine.read_memory(&mut encoded, &self.policy.0, |_| None, clone_value::<V, S>) {
            Ok(Some(value)) => {
                self.count_hit();
                Ok(value)
            }
            lookup => {
                let is_absent = matches!(lookup, Err(Lookup::Absent));
                Err(Some(Box::new(ValueMiss { request: self.create_request(key, &encoded), is_absent })))
            }
        }
    }

    async fn fetch_borrowed<E: From<CacheError>>(
        &self,
        miss: Option<Box<ValueMiss<V, S>>>,
        load: impl Future<Output = Result<Loaded<V>, E>>,
    ) -> Result<Arc<V>, E> {
        let ValueMiss { request, is_absent } = *miss.ok_or(CacheError::InvalidKey)?;
        let mut batch = Batch::new(std::iter::once((request, is_absent)));
        if let Some(claim) = batch.claim_keys().await {
            let load = async { Ok::<_, E>([self.build_entry(Some(load.await?), fastrand::f64())].into()) };
            batch.load_claim(claim, load).await?;
        }
        let entry = batch.into_results().next().transpose().map_err(|error| CacheError::from_fetch(&error))?;
        Ok(entry.and_then(|entry| entry.value.value.clone()).ok_or(CacheError::LoaderFailed)?)
    }

    #[inline]
    pub(super) fn encode_key(&self, key: &K) -> Option<KeyBuf> {
        let mut encoded = KeyBuf::from_bytes(&self.key_prefix);
        encoded.push_value(key).map(|()| encoded)
    }

    #[inline]
    pub(super) fn count_hit(&self) {
        self.counters.counters.count_event(Event::MemoryHit, || self.counters.name);
    }

    /// It does not depend on `V`, so it also applies to the entries of a release with another type.
    fn compute_key_tag(&self, encoded: &KeyBuf) -> TagId {
        TagId::from_parts(b'v', &[self.counters.name.as_bytes(), &encoded.as_bytes()[size_of::<KeyPrefix>()..]])
    }

    #[inline(never)]
    pub(super) fn create_request(&self, key: &K, encoded: &KeyBuf) -> FetchRequest<ValueMatcher<V, S>> {
        let [_, a, b, c, d, e, f, g, h, ..] = self.key_prefix;
        let class = OriginClass::Declared(u64::from_le_bytes([a, b, c, d, e, f, g, h]));
        let route = Route::Named(Arc::clone(&self.counters));
        let mut request =
            FetchRequest::new(&self.engine, encoded.to_key(), &self.policy, route, class, ValueMatcher::new());
        request.tags.push(self.compute_key_tag(encoded));
        request.tags.extend(self.compute_tags.iter().flat_map(|compute_tags| compute_tags(key)));
        request
    }

    pub(super) fn build_entry(&self, loaded: Option<Loaded<V>>, jitter_sample: f64) -> NewEntry<CachedValue<V, S>> {
        CachedValue::build_entry(loaded, &*self.measure, &self.policy, jitter_sample)
    }
}

impl<K, V, S> Clone for Values<K, V, S> {
    fn clone(&self) -> Self {
        Self {
            engine: Arc::clone(&self.engine),
            policy: self.policy.clone(),
            counters: Arc::clone(&self.counters),
            measure: Arc::clone(&self.measure),
            compute_tags: self.compute_tags.clone(),
            ..*self
        }
    }
}

impl<K, V, S> fmt::Debug for Values<K, V, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values")
            .field("name", &self.counters.name)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
