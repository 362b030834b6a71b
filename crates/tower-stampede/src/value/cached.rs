//! A typed value as the cache stores it.

use std::{marker::PhantomData, sync::Arc};

use tokio::time::Instant;

use super::{loaded::Loaded, size::Measurement, storage::Storage};
use crate::{
    engine::{
        loader::{LoadFailure, NewEntry},
        request::EntryMatcher,
    },
    model::entry::{Codec, Entry, Value},
    policy::Policy,
    reason::Reason,
};

const ABSENT: Measurement = Measurement { bytes: 0, is_none: true };

pub(super) struct CachedValue<V, S> {
    /// `None` for a key that a batch loader left out.
    pub value: Option<Arc<V>>,
    measurement: Measurement,
    storage: PhantomData<S>,
}

impl<V, S> CachedValue<V, S> {
    /// `measure` returns `None` if the value cannot be stored. `jitter_sample` is uniform in `0..1`.
    pub fn build_entry(
        loaded: Option<Loaded<V>>,
        measure: impl FnOnce(&V) -> Option<Measurement>,
        Policy(policy): &Policy,
        jitter_sample: f64,
    ) -> NewEntry<Self> {
        let measurement = loaded.as_ref().map_or(Some(ABSENT), |loaded| measure(&loaded.value));
        let (value, tags, max_ttl, no_store) =
            loaded.map_or_default(|it| (Some(Arc::new(it.value)), it.tags, it.max_ttl, it.no_store));
        let lifetime = measurement.ok_or(Reason::Unserializable).and_then(|measurement| {
            let ttl = policy.not_found_ttl.filter(|_| measurement.is_none).unwrap_or(policy.ttl);
            (!no_store).ok_or(Reason::NoStore).map(|()| policy.compute_lifetime(ttl, max_ttl, jitter_sample))
        });
        let measurement = measurement.unwrap_or(Measurement { bytes: 0, is_none: false });
        NewEntry { value: Self { value, measurement, storage: PhantomData }, lifetime, tags, is_renewal: false }
    }
}

impl<V: Send + Sync + 'static, S: Storage<V>> Value for CachedValue<V, S> {
    /// The value itself, so that a hit does not read the entry.
    type Local = Option<Arc<V>>;

    fn to_local(&self) -> Self::Local {
        self.value.clone()
    }

    fn weight(&self) -> usize {
        self.measurement.bytes
    }

    fn is_negative(&self) -> bool {
        self.measurement.is_none
    }
}

/// An absent value has an empty encoding.
impl<V, S: Storage<V>> Codec for CachedValue<V, S> {
    const IS_LOCAL: bool = S::IS_LOCAL;

    fn encode(&self, output: &mut Vec<u8>) -> Option<()> {
        self.value.as_ref().map_or(Some(()), |value| S::encode(value, output))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (value, measurement) = match bytes {
            [] => (None, ABSENT),
            _ => S::decode(bytes).map(|(value, measurement)| (Some(Arc::new(value)), measurement))?,
        };
        Some(Self { value, measurement, storage: PhantomData })
    }
}

pub(super) struct ValueMatcher<V, S> {
    pub accepts_absence: bool,
    /// Callers of one key may have loaders with different error types.
    pub accepts_failure: fn(&LoadFailure) -> bool,
    value: PhantomData<fn() -> (V, S)>,
}

impl<V, S> ValueMatcher<V, S> {
    pub fn new() -> Self {
        Self { accepts_absence: false, accepts_failure: |_| true, value: PhantomData }
    }
}

impl<V, S> Clone for ValueMatcher<V, S> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<V: Send + Sync + 'static, S: Storage<V>> EntryMatcher for ValueMatcher<V, S> {
    type Value = CachedValue<V, S>;

    fn accepts_entry(&self, entry: &Entry<Self::Value>, _: Instant) -> bool {
        self.accepts_absence || entry.value.value.is_some()
    }

    fn accepts_failure(&self, failure: &LoadFailure) -> bool {
        (self.accepts_failure)(failure)
    }
}
