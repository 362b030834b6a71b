//! Loading many keys of a [`Values`] with one call.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use serde::Serialize;
use tokio::time::Instant;

use super::{
    cached::CachedValue, error::CacheError, loaded::Loaded, owned::ValueMiss, storage::Storage, values::Values,
};
use crate::{
    engine::{admission::OriginClass, batch::Batch},
    memory::tier::{Hit, Lookup},
};

/// Maximum number of keys in one call of a loader.
const MAX_BATCH_KEYS: usize = 1000;

type Found<K, V> = HashMap<K, Arc<V>>;
type HitsAndMisses<K, V, S> = (Found<K, V>, Vec<(K, ValueMiss<V, S>)>);

impl<K: Serialize + Hash + Eq + Clone, V: Send + Sync + 'static, S: Storage<V>> Values<K, V, S> {
    /// Returns the values of `keys`, and calls `load` with those that are missing or due for a refresh.
    ///
    /// A key that `load` leaves out is cached as absent, and is not in the result. `load` gets at most
    /// 1,000 keys at once. It is called again for any more, and for keys whose load by another caller failed.
    /// It is cloned for each call, because the compiler cannot prove the future of an `AsyncFnMut` `Send`.
    /// So it borrows immutably: put a transaction in a `tokio::sync::Mutex`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::{Cache, CacheError, Policy, Values};
    /// # #[tokio::main] async fn main() -> Result<(), CacheError> {
    /// let squares: Values<u64, u64> = Cache::new().values("squares", Policy::ttl(Duration::from_secs(60)));
    /// let load = async |missing: Vec<u64>| Ok::<_, CacheError>(missing.into_iter().map(|id| (id, id * id)));
    /// assert_eq!(*squares.get_or_load_many([2, 3], load).await?[&3], 9);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns the error of `load`, or a converted [`CacheError`], if some key then has no stale value.
    pub async fn get_or_load_many<I, E>(
        &self,
        keys: impl IntoIterator<Item = K>,
        load: impl AsyncFnOnce(Vec<K>) -> Result<I, E> + Clone,
    ) -> Result<Found<K, V>, E>
    where
        I: IntoIterator<Item = (K, V)>,
        E: From<CacheError>,
    {
        let (mut found, misses) = self.read_many(keys)?;
        let mut misses = misses.into_iter();
        while misses.len() > 0 {
            let mut keys = Vec::new();
            let mut batch = Batch::new(misses.by_ref().take(MAX_BATCH_KEYS).map(|(key, miss)| {
                keys.push(key);
                (miss.request, miss.is_absent)
            }));
            while let Some(claim) = batch.claim_keys().await {
                let indices: Vec<_> = claim.indices().collect();
                let load_entries = async {
                    let missing = indices.iter().map(|&index| keys[index].clone()).collect();
                    let mut loaded: HashMap<_, _> = load.clone()(missing).await?.into_iter().collect();
                    // The entries of one call expire together, so that one call refreshes them.
                    let jitter_sample = fastrand::f64();
                    let build_entry =
                        |&index: &usize| self.build_entry(loaded.remove(&keys[index]).map(Loaded::new), jitter_sample);
                    Ok::<_, E>(indices.iter().map(build_entry).collect())
                };
                batch.load_claim(claim, load_entries).await?;
            }
            for (key, result) in keys.into_iter().zip(batch.into_results()) {
                let entry = result.map_err(|error| CacheError::from_fetch(&error))?;
                found.extend(entry.value.value.clone().map(|value| (key, value)));
            }
        }
        Ok(found)
    }

    /// Returns the hits, and each other key once.
    fn read_many(&self, keys: impl IntoIterator<Item = K>) -> Result<HitsAndMisses<K, V, S>, CacheError> {
        let keys = keys.into_iter();
        let (mut hits, mut misses) = (Vec::with_capacity(keys.size_hint().0), Vec::new());
        for key in keys {
            let mut encoded = self.encode_key(&key).ok_or(CacheError::InvalidKey)?;
            // Not yet a part of an enclosing fill, because the entry may still be refreshed.
            match self.engine.memory.read(
                &mut encoded,
                &self.policy.0,
                |_| None,
                |hit: Hit<'_, CachedValue<V, S>>| Arc::clone(hit.entry),
            ) {
                Ok(entry) => hits.push((key, entry)),
                Err(lookup) => misses.push((key, matches!(lookup, Lookup::Absent))),
            }
        }
        let (mut found, refresh_time) =
            (HashMap::with_capacity(hits.len() + misses.len()), (!misses.is_empty()).then(Instant::now));
        for (key, entry) in hits {
            // The loader is about to be called anyway, so it also gets the keys that would soon be due.
            if refresh_time.is_some_and(|now| entry.state.request_early_refresh(now)) {
                misses.push((key, false));
                continue;
            }
            self.count_hit();
            self.engine.record_part(&entry, &self.policy.0);
            found.extend(entry.value.value.clone().map(|value| (key, value)));
        }
        let (mut seen, mut requests) = (std::collections::HashSet::new(), Vec::with_capacity(misses.len()));
        for (key, is_absent) in misses {
            let mut request = self.create_request(&key, &self.encode_key(&key).ok_or(CacheError::InvalidKey)?);
            request.matcher.accepts_absence = true;
            // A batch has a different latency from a single key.
            if let OriginClass::Declared(class) = &mut request.origin_class {
                *class = !*class;
            }
            if seen.insert(request.key.clone()) {
                requests.push((key, ValueMiss { request, is_absent }));
            }
        }
        Ok((found, requests))
    }
}
