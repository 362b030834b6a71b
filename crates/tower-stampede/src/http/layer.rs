//! The tower layer.

use std::{fmt, sync::Arc};

use tower::Layer;

use super::{config::LayerConfig, request::key::KeyExtractor, service::Stampede, settings::HttpCache};
use crate::{model::layer_id::LayerId, policy::Policy};

/// Layer that caches the responses of the inner service, with one origin call per key.
///
/// With a [`policy`](Self::policy) it caches every route that it wraps. Without one, it caches only
/// handlers that have their own through `#[cached]`. Where policies are stacked, the innermost wins.
///
/// On a miss the inner service runs in a spawned task, which continues if the client disconnects and does
/// not see task-locals. Middleware inside the layer does not run on a hit.
///
/// ```
/// use std::time::Duration;
/// use axum::{Router, routing::get};
/// use tower_stampede::{Cache, Policy, StampedeLayer};
///
/// let cache = Cache::new();
/// let policy = Policy::ttl(Duration::from_secs(600)).tag("catalog");
/// let app: Router = Router::new()
///     .route("/products", get(|| async { "all products" }))
///     .layer(StampedeLayer::new(&cache).policy(policy));
/// ```
#[derive(Clone)]
pub struct StampedeLayer(Arc<LayerConfig>);

impl StampedeLayer {
    #[track_caller]
    pub(crate) fn from_cache(cache: Arc<HttpCache>) -> Self {
        let id = cache.layers.register_layer();
        Self(Arc::new(LayerConfig { cache, policy: None, key: None, id, delegated_routes: Default::default() }))
    }

    /// Caches the inner service's responses under `policy`.
    ///
    /// # Panics
    ///
    /// Panics if `policy` is invalid. [`Policy::validate`] returns that error instead.
    #[must_use]
    #[track_caller]
    pub fn policy(self, policy: Policy) -> Self {
        if let Err(error) = policy.validate() {
            panic!("{error}");
        }
        self.update(|config| config.policy = Some(policy))
    }

    /// Replaces the default key. Annotated handlers keep theirs.
    #[must_use]
    #[track_caller]
    pub fn key(self, extractor: impl KeyExtractor) -> Self {
        self.update(|config| config.key = Some(Arc::new(extractor)))
    }

    /// Names this layer. Layers with the same name, inside the same layers, share entries on any node and in
    /// any release of the program. The name also applies to the layers and annotated handlers inside it.
    ///
    /// Without a name, a layer other than the cache's first is identified by its position in the source
    /// code, so its entries in Redis are not reused after that position changes.
    #[must_use]
    pub fn realm(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.0).id = LayerId::Realm(name.into());
        self
    }

    /// Changing a layer that has clones creates a new layer, with entries of its own.
    #[track_caller]
    fn update(mut self, change: impl FnOnce(&mut LayerConfig)) -> Self {
        let is_shared = Arc::get_mut(&mut self.0).is_none();
        let config = Arc::make_mut(&mut self.0);
        if is_shared && !matches!(config.id, LayerId::Realm(_)) {
            config.id = config.cache.layers.register_layer();
        }
        change(config);
        self
    }
}

impl<S> Layer<S> for StampedeLayer {
    type Service = Stampede<S>;

    fn layer(&self, inner: S) -> Stampede<S> {
        Stampede { inner, config: Arc::clone(&self.0) }
    }
}

impl fmt::Debug for StampedeLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StampedeLayer").field("policy", &self.0.policy).finish_non_exhaustive()
    }
}
