//! The HTTP side of a cache.

use std::{sync::Arc, time::Duration};

use http::HeaderName;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{name_patterns::NamePatterns, split_detector::SplitDetector};
use crate::{engine::core::Engine, memory::budget::Budget, model::layer_id::LayerRegistry};

/// An engine with the settings that only HTTP needs.
pub(crate) struct HttpCache {
    pub engine: Arc<Engine>,
    pub settings: HttpSettings,
    pub layers: LayerRegistry,
    pub split_detector: SplitDetector,
    /// The token bucket of `write_filter`, as the instant at which it is full again.
    pub write_budget: Mutex<Option<Instant>>,
}

pub(crate) struct HttpSettings {
    pub cache_status: bool,
    pub invalidate_on_write: bool,
    pub stream_timeout: Duration,
    pub credential_headers: Vec<HeaderName>,
    pub ignored_headers: NamePatterns,
    pub per_request_headers: Vec<HeaderName>,
    /// Bytes of streamed bodies that are being read for storage, or that their client has not read yet.
    pub buffer_budget: Arc<Budget>,
}
