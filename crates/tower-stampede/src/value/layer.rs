//! The cache as a layer around a service that is not HTTP.

use std::{
    any::type_name,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Either, Ready, ready},
};
use serde::{Serialize, de::DeserializeOwned};
use tower::{Layer, Service, ServiceExt};

use super::{
    error::LoadError,
    load::{VALUE_ROUTE, read_value},
    loaded::Loaded,
};
use crate::{engine::core::Engine, model::layer_id::LayerId, policy::Policy, reason::Reason};

/// Layer that caches the responses of any tower service, such as a database or RPC client.
///
/// The key function returns `None` for a request that must not be cached. Its keys work with
/// [`Cache::invalidate_key`](crate::Cache::invalidate_key). Each layer has entries of its own.
///
/// ```
/// # use std::{convert::Infallible, time::Duration};
/// # use tower::{ServiceBuilder, ServiceExt};
/// # use tower_stampede::{Cache, Policy, ValueLayer};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let (cache, policy) = (Cache::new(), Policy::ttl(Duration::from_secs(60)));
/// let prices = ServiceBuilder::new()
///     .layer(ValueLayer::new(&cache, policy, |id: &u64| Some(format!("price:{id}"))))
///     .service_fn(|id: u64| async move { Ok::<_, Infallible>(id * 100) });
/// assert_eq!(*prices.oneshot(7).await?, 700);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ValueLayer<K> {
    engine: Arc<Engine>,
    policy: Policy,
    key: K,
    id: LayerId,
}

/// Middleware that caches the responses of the inner service. See [`ValueLayer`].
#[derive(Clone)]
pub struct ValueService<S, K> {
    inner: S,
    layer: ValueLayer<K>,
}

impl<K> ValueLayer<K> {
    #[track_caller]
    pub(crate) fn from_engine(engine: Arc<Engine>, policy: Policy, key: K) -> Self {
        if let Err(error) = policy.validate_for_values() {
            panic!("{error}");
        }
        Self { id: engine.value_layers.register_layer(), engine, policy, key }
    }

    /// Names this layer, as [`StampedeLayer::realm`](crate::StampedeLayer::realm) does.
    #[must_use]
    pub fn realm(self, name: &str) -> Self {
        Self { id: LayerId::Realm(name.into()), ..self }
    }
}

impl<S, K> ValueService<S, K> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns a mutable reference to the inner service.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Consumes `self` and returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, K: Clone> Layer<S> for ValueLayer<K> {
    type Service = ValueService<S, K>;

    fn layer(&self, inner: S) -> Self::Service {
        ValueService { inner, layer: self.clone() }
    }
}

impl<S, K, Request, Key> Service<Request> for ValueService<S, K>
where
    S: Service<Request, Future: Send> + Clone + Send + 'static,
    S::Response: Serialize + DeserializeOwned + PartialEq + Send + Sync + 'static,
    S::Error: Send + Sync + 'static,
    K: Fn(&Request) -> Option<Key>,
    Key: AsRef<[u8]>,
    Request: Send + 'static,
{
    type Response = Arc<S::Response>;
    type Error = LoadError<S::Error>;
    type Future =
        Either<Ready<Result<Self::Response, Self::Error>>, BoxFuture<'static, Result<Self::Response, Self::Error>>>;

    /// Always ready, so that hits never queue behind misses. A miss waits for the inner service.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let ValueLayer { engine, policy, key, id } = &self.layer;
        let Some(key) = key(&request) else {
            engine.counters.count_bypass(Reason::KeyDeclined, || VALUE_ROUTE);
            let response = self.inner.clone().oneshot(request).map_ok(Arc::new);
            return Either::Right(response.map_err(|error| LoadError::Loader(Arc::new(error))).boxed());
        };
        match read_value(engine, type_name::<Request>(), key.as_ref(), id, policy) {
            Ok(value) => Either::Left(ready(Ok(value))),
            Err(miss) => {
                let inner = self.inner.clone();
                Either::Right(miss.fetch_value(move || inner.oneshot(request).map_ok(Loaded::new)))
            }
        }
    }
}

impl<K> fmt::Debug for ValueLayer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ValueLayer").field("policy", &self.policy).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, K> fmt::Debug for ValueService<S, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ValueService").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
