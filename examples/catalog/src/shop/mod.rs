//! The shop's routes and their cache configuration.

mod auth;
mod db;
mod error;
mod extract;
pub mod home;
pub mod products;
mod writes;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use serde_json::{Value, json};
use tokio_util::task::TaskTracker;
use tower_stampede::{Cache, Policy, RequestKey, StampedeLayer};

pub use self::{
    db::{Db, Row},
    error::Error,
};

/// The tag of responses that list several products. A single product's tag is `product:<id>`.
const ALL_PRODUCTS_TAG: &str = "products";

#[derive(Clone)]
pub struct Shop(Arc<Inner>);

pub struct Inner {
    pub db: Db,
    /// `None` with `--no-cache`.
    pub cache: Option<Cache>,
    pub ttl: Duration,
    /// In-flight write tasks. Shutdown waits for them, including their purges.
    pub writes: TaskTracker,
    policy: Policy,
    admin_token: String,
}

impl Shop {
    pub fn new(db: Db, cache: Option<Cache>, ttl: Duration, admin_token: String) -> Self {
        let policy = Policy::ttl(ttl).not_found_ttl(ttl.min(Duration::from_secs(5)));
        Self(Arc::new(Inner { db, cache, ttl, writes: TaskTracker::new(), policy, admin_token }))
    }
}

impl std::ops::Deref for Shop {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

pub fn build_router(shop: &Shop) -> Router {
    let mut listings =
        Router::new().route("/api/products", get(products::list_products)).route("/api/home", get(home::get_page));
    let mut annotated = Router::new()
        .route("/api/products/{id}", get(products::get_product))
        .route("/api/me/subscriptions", get(products::list_subscriptions));
    if let Some(cache) = &shop.cache {
        // Listings are identical for all users. The key ignores tracking parameters.
        let policy = shop.policy.clone().public().tag(ALL_PRODUCTS_TAG);
        let key = RequestKey::new().only_query(products::LIST_PARAMETERS).sort_query();
        listings = listings.route_layer(StampedeLayer::new(cache).policy(policy).key(key));
        // Without a policy, the layer caches only `#[cached]` handlers.
        annotated = annotated.route_layer(StampedeLayer::new(cache));
    }
    Router::new()
        .route("/api/products/{id}", axum::routing::put(writes::edit_product))
        .route("/api/products/{id}/purchase", post(writes::purchase_product))
        .route("/api/products/{id}/stock", get(products::get_stock))
        .route("/api/cache/clear", post(writes::clear_cache))
        .route("/api/stats", get(get_stats))
        .merge(listings)
        .merge(annotated)
        .method_not_allowed_fallback(async || {
            Error::new(StatusCode::METHOD_NOT_ALLOWED, "method not allowed for this route")
        })
        .fallback(async || Error::new(StatusCode::NOT_FOUND, "route not found"))
        .with_state(shop.clone())
}

async fn get_stats(State(shop): State<Shop>) -> Json<Value> {
    Json(json!({
        "db_queries": shop.db.query_count(),
        "db_cpu_ms": shop.db.cpu_time().as_secs_f64() * 1e3,
        "cache": shop.cache.as_ref().map(Cache::stats),
    }))
}
