//! The configuration that a layer shares with its services.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use http::request::Parts;
use parking_lot::RwLock;

use super::{
    request::{key::KeyExtractor, route::get_route_pattern},
    settings::HttpCache,
};
use crate::{metrics::Route, model::layer_id::LayerId, policy::Policy};

/// axum calls `Layer::layer` and clones the service per request, so both only clone an `Arc` of this.
#[derive(Clone)]
pub(crate) struct LayerConfig {
    pub cache: Arc<HttpCache>,
    pub policy: Option<Policy>,
    pub key: Option<Arc<dyn KeyExtractor>>,
    pub id: LayerId,
    pub delegated_routes: DelegatedRoutes,
}

/// The route patterns on which an inner policy handles requests, so that this layer starts no flights for them.
#[derive(Default)]
pub(crate) struct DelegatedRoutes(OnceLock<RwLock<HashSet<Box<str>>>>);

/// A copy of a configuration belongs to another layer, which may be on other routes.
impl Clone for DelegatedRoutes {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl DelegatedRoutes {
    pub fn contains(&self, head: &Parts) -> bool {
        self.0.get().is_some_and(|routes| get_route_pattern(head).is_some_and(|route| routes.read().contains(route)))
    }

    pub fn insert(&self, route: &Route) {
        // A wildcard may match a whole router, with routes of both kinds.
        if !route.as_str().contains("{*") {
            self.0.get_or_init(RwLock::default).write().insert(route.as_str().into());
        }
    }
}
