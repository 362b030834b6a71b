//! Values under byte keys, for `Cache::get_or_load` and `ValueLayer`.

use std::{
    any::{TypeId, type_name},
    hash::BuildHasher,
    sync::Arc,
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    cached::{CachedValue, ValueMatcher},
    error::LoadError,
    loaded::Loaded,
    owned::ValueMiss,
    size::measure_value,
    storage::Shared,
};
use crate::{
    engine::{admission::OriginClass, batch::FetchError, core::Engine, loader::LoadFailure, request::FetchRequest},
    memory::tier::{Hit, Lookup},
    metrics::{Event, Route},
    model::{
        key::{KeyBuf, KeySpace},
        layer_id::LayerId,
        tag::TagId,
    },
    policy::Policy,
    reason::Reason,
};

/// The route label of values without a name.
pub(super) const VALUE_ROUTE: &str = "(value)";

/// The assumed size of a loader's error, which cannot be measured.
const ERROR_BYTES: usize = 256;

/// The bounds on a cached value.
pub(crate) trait Cacheable: Serialize + DeserializeOwned + PartialEq + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + PartialEq + Send + Sync + 'static> Cacheable for T {}

pub(crate) struct UnnamedMiss<T> {
    miss: ValueMiss<T, Shared>,
    is_key_too_long: bool,
}

#[inline]
pub(super) fn clone_value<V: Send + Sync + 'static, S: super::storage::Storage<V>>(
    hit: Hit<'_, CachedValue<V, S>>,
) -> Option<Arc<V>> {
    hit.local.map_or(&hit.entry.value.value, |local| local).clone()
}

/// Returns a hit or else the miss. `scope` separates the keys of different callers.
#[inline]
pub(crate) fn read_value<T: Cacheable>(
    engine: &Arc<Engine>,
    scope: &str,
    name: &[u8],
    layer_id: &LayerId,
    policy: &Policy,
) -> Result<Arc<T>, Box<UnnamedMiss<T>>> {
    let mut key = KeyBuf::new(KeySpace::Value);
    [scope.as_bytes(), type_name::<T>().as_bytes(), name].into_iter().for_each(|field| key.push_field(field));
    layer_id.write_to(&mut key);
    // Nothing is stored under a key that is too long.
    let lookup = match policy.validate_for_values() {
        Ok(()) => engine.read_memory(&mut key, &policy.0, |_| None, clone_value::<T, Shared>),
        Err(_) => Err(Lookup::Absent),
    };
    if let Ok(Some(value)) = lookup {
        engine.counters.count_event(Event::MemoryHit, || VALUE_ROUTE);
        return Ok(value);
    }
    let (route, is_absent) = (Route::Static(VALUE_ROUTE), matches!(lookup, Err(Lookup::Absent)));
    let mut request =
        FetchRequest::new(engine, key.to_key(), policy, route, OriginClass::Overflow, ValueMatcher::new());
    request.tags.push(TagId::from_key(name));
    Err(Box::new(UnnamedMiss { miss: ValueMiss { request, is_absent }, is_key_too_long: key.is_too_long() }))
}

impl<T: Cacheable> UnnamedMiss<T> {
    pub fn fetch_value<E, F, Fut>(self, load: F) -> BoxFuture<'static, Result<Arc<T>, LoadError<E>>>
    where
        E: Send + Sync + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<Loaded<T>, E>> + Send + 'static,
    {
        let Self { mut miss, is_key_too_long } = self;
        let (request, load) = (&mut miss.request, move || load().map_err(Arc::new));
        if let Err(error) = request.policy.validate_for_values() {
            return std::future::ready(Err(LoadError::Policy(error))).boxed();
        }
        if is_key_too_long {
            request.count_bypass(Reason::KeyTooLong);
            return load().map_ok(|loaded| Arc::new(loaded.value)).map_err(LoadError::Loader).boxed();
        }
        request.origin_class = OriginClass::Declared(foldhash::fast::FixedState::default().hash_one(TypeId::of::<F>()));
        request.matcher.accepts_failure =
            |failure| !matches!(failure, LoadFailure::Origin { error: Some(error), .. } if !error.is::<E>());
        let max_bytes = request.engine.memory.max_entry_bytes();
        let share_error = |error: &Arc<E>| LoadFailure::Origin {
            error: Some(Arc::clone(error) as _),
            tags: Vec::new(),
            weight: ERROR_BYTES,
        };
        let fetched = miss.fetch_owned(load, move |value| measure_value(value, max_bytes), share_error);
        fetched.map(|result| result.map_err(convert_error)?.map_err(LoadError::Loader)).boxed()
    }
}

fn convert_error<E: Send + Sync + 'static>(error: FetchError) -> LoadError<E> {
    match error {
        FetchError::Recursive => LoadError::Recursive,
        FetchError::Failed(LoadFailure::Timeout) => LoadError::TimedOut,
        FetchError::Failed(LoadFailure::Overloaded) => LoadError::Overloaded,
        FetchError::Failed(LoadFailure::Origin { error: Some(error), .. }) => {
            error.downcast().map_or(LoadError::Panicked, LoadError::Loader)
        }
        FetchError::Failed(_) => LoadError::Panicked,
    }
}
