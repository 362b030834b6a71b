//! Policy stacking. A layer leaves a [`LayerContext`] in each request that it forwards. A policy
//! further in finds its cache there, and claims the request so that outer layers do not cache it.
//!
//! The claim travels on the request because middleware may replace a response, and an outer layer
//! that missed the claim would share what the inner policy keeps apart.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering},
};

use http::request::Parts;

use super::config::LayerConfig;

#[derive(Clone)]
pub(crate) struct LayerContext(Arc<ContextNode>);

struct ContextNode {
    config: Arc<LayerConfig>,
    outer: Option<LayerContext>,
    claim: AtomicU8,
}

/// How much of a request an inner policy handles. Each level includes the previous ones.
#[derive(Clone, Copy)]
pub(crate) enum Claim {
    /// The route has its own policy, though an extractor may still reject the request.
    Route = 1,
    /// The inner policy appends `Cache-Status` and counts the request.
    Request = 2,
    /// The inner policy caches the request's method, so the request is not a write.
    Read = 3,
}

impl LayerContext {
    /// Creates the context of the layer `config` and inserts it into `head`.
    pub fn insert(head: &mut Parts, config: Arc<LayerConfig>) -> Self {
        let context = Self(Arc::new(ContextNode { config, outer: Self::get(head).cloned(), claim: AtomicU8::new(0) }));
        head.extensions.insert(context.clone());
        context
    }

    /// The context of the innermost layer that the request has passed.
    #[inline]
    pub fn get(head: &Parts) -> Option<&Self> {
        head.extensions.get()
    }

    pub fn config(&self) -> &LayerConfig {
        &self.0.config
    }

    pub fn has_outer_layer(&self) -> bool {
        self.0.outer.is_some()
    }

    /// This context and those of all outer layers.
    #[inline]
    pub fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |context| context.0.outer.as_ref())
    }

    /// Records `claim` for this layer and all outer ones.
    #[inline]
    pub fn claim_request(&self, claim: Claim) {
        for context in self.ancestors() {
            context.0.claim.fetch_max(claim as u8, Ordering::Relaxed);
        }
    }

    pub fn is_claimed(&self, claim: Claim) -> bool {
        self.0.claim.load(Ordering::Relaxed) >= claim as u8
    }
}
