//! Constructors for each cache, in its fastest comparable configuration.

use std::{
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    Router, body::Body, error_handling::HandleErrorLayer, extract::Path, extract::State, response::Response,
    routing::get,
};
use bytes::Bytes;
use hitbox::{concurrency::BroadcastConcurrencyManager, policy::PolicyConfig};
use hitbox_backend::{CacheBackend, format::BincodeFormat};
use hitbox_http::{
    extractors::{Method, path::PathExtractor},
    predicates::{NeutralRequestPredicate, NeutralResponsePredicate},
};
use http_body_util::Full;
use tower::{BoxError, Layer, ServiceExt, util::MapResponseLayer};
use tower_http_cache::{CacheLayer, backend::memory::InMemoryBackend};
use tower_stampede::{Cache, Policy, StampedeLayer, cached};

use crate::{
    harness::SharedService,
    workload::{Origin, TTL},
};

pub const STAMPEDE: &str = "tower-stampede";
pub const RESPONSE_CACHE: &str = "axum-response-cache";
pub const HTTP_CACHE: &str = "tower-http-cache";
pub const HITBOX: &str = "hitbox";
pub const ROUTE: &str = "/api/products/{id}";

/// Exceeds the entry count of every benchmark, so that no peer evicts.
const CAPACITY: u64 = 2_000_000;

pub fn build_stampede_layer(cache: &Cache) -> StampedeLayer {
    StampedeLayer::new(cache).policy(Policy::ttl(TTL))
}

pub fn build_stampede(cache: &Cache, origin: Origin, latency: Duration) -> impl SharedService + use<> {
    build_stampede_layer(cache).layer(origin.service::<Body, Body>(latency))
}

pub fn build_response_cache(origin: Origin, latency: Duration) -> impl SharedService {
    axum_response_cache::CacheLayer::with_lifespan(TTL).layer(origin.service::<Body, Body>(latency))
}

pub fn build_http_cache(origin: Origin, latency: Duration) -> impl SharedService {
    build_http_cache_with_backend(InMemoryBackend::new(CAPACITY), origin, latency)
}

pub fn build_http_cache_with_backend(
    backend: impl tower_http_cache::backend::CacheBackend,
    origin: Origin,
    latency: Duration,
) -> impl SharedService {
    CacheLayer::builder(backend).ttl(TTL).build().layer(origin.service::<Body, Full<Bytes>>(latency))
}

pub fn build_hitbox(origin: Origin, latency: Duration) -> impl SharedService {
    build_hitbox_with_backend(
        hitbox_moka::MokaBackend::builder().max_entries(CAPACITY).value_format(BincodeFormat).build(),
        origin,
        latency,
    )
}

pub fn build_hitbox_with_backend(
    backend: impl CacheBackend + Clone + Send + Sync + 'static,
    origin: Origin,
    latency: Duration,
) -> impl SharedService {
    let config = hitbox::Config::builder()
        .request_predicate(NeutralRequestPredicate::<Full<Bytes>>::new())
        .response_predicate(NeutralResponsePredicate::<Full<Bytes>>::new())
        .extractor(Method::new().path(ROUTE))
        .policy(PolicyConfig::builder().ttl(TTL).concurrency(1.try_into().unwrap()).build())
        .build();
    let layer = hitbox_tower::Cache::builder()
        .backend(backend)
        .config(config)
        .concurrency_manager(BroadcastConcurrencyManager::new())
        .build();
    let service = layer.layer(origin.service::<_, Full<Bytes>>(latency));
    service.map_request(|request: axum::extract::Request| request.map(|_| Full::<Bytes>::default()))
}

pub fn build_router(origin: Origin) -> Router {
    Router::new().route(ROUTE, get(async move || origin.respond()))
}

/// Builds a router whose handler has extractors. The handler uses `#[cached]` if `cache` is `Some`.
pub fn build_extractor_router(origin: Origin, cache: Option<&Cache>) -> Router {
    async fn handle_uncached(Path(_id): Path<u64>, State(origin): State<Origin>) -> Response {
        origin.respond()
    }
    #[cached(ttl = "1h", tags = ["product:{id}"])]
    async fn handle_cached(Path(id): Path<u64>, State(origin): State<Origin>) -> Response {
        origin.respond()
    }
    match cache {
        Some(cache) => {
            Router::new().route(ROUTE, get(handle_cached)).layer(StampedeLayer::new(cache)).with_state(origin)
        }
        None => Router::new().route(ROUTE, get(handle_uncached)).with_state(origin),
    }
}

pub fn with_response_cache(router: Router) -> Router {
    router.layer(axum_response_cache::CacheLayer::with_lifespan(TTL))
}

/// tower-http-cache needs two adapters on a router: for its errors, and for a body that is `Sync`.
pub fn with_http_cache(router: Router) -> Router {
    let error_adapter = HandleErrorLayer::<_, ()>::new(async |_: BoxError| http::StatusCode::INTERNAL_SERVER_ERROR);
    let body_adapter = MapResponseLayer::new(|response: Response| response.map(|body| SyncBody(body.into())));
    router.layer((error_adapter, CacheLayer::builder(InMemoryBackend::new(CAPACITY)).ttl(TTL).build(), body_adapter))
}

struct SyncBody(Mutex<Body>);

impl http_body::Body for SyncBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<http_body::Frame<Bytes>, axum::Error>>> {
        Pin::new(self.get_mut().0.get_mut().unwrap()).poll_frame(cx)
    }

    fn size_hint(&self) -> http_body::SizeHint {
        self.0.lock().unwrap().size_hint()
    }
}
