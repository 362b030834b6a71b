//! Baselines for the live view: the product page with no cache, and with a plain TTL cache.

use std::sync::Arc;

use axum::{Json, Router, routing::get};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::shop::{Error, Row, Shop, products};

/// A cache-aside cache without coalescing: every concurrent miss runs the query.
#[derive(Clone, Default)]
pub struct PlainTtlCache(Arc<Mutex<Option<(Instant, Row)>>>);

impl PlainTtlCache {
    pub fn expire(&self) {
        self.0.lock().take();
    }

    async fn get_or_load(&self, shop: &Shop, id: u32) -> Result<Row, Error> {
        let entry = self.0.lock().clone();
        if let Some((_, page)) = entry.filter(|(stored_at, _)| stored_at.elapsed() < shop.ttl) {
            return Ok(page);
        }
        let page = products::query_product(&shop.db, id).await?;
        *self.0.lock() = Some((Instant::now(), page.clone()));
        Ok(page)
    }
}

/// Builds the routes `/none` and `/ttl`, which both serve the product `id`.
pub fn build_router(shop: &Shop, cache: &PlainTtlCache, id: u32) -> Router {
    let (db, shop, cache) = (shop.db.clone(), shop.clone(), cache.clone());
    Router::new()
        .route("/none", get(async move || products::query_product(&db, id).await.map(Json)))
        .route("/ttl", get(async move || cache.get_or_load(&shop, id).await.map(Json)))
}
