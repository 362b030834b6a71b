//! Loaders that borrow, in handlers whose futures must be `Send`.

use std::{io, sync::Arc};

use axum::{Router, extract::State, routing::get};
use tower_stampede::{Cache, CacheError, StampedeLayer, Values};

use crate::support::*;

struct Shop {
    prices: Values<u64, u64>,
    queries: Counter,
}

impl Shop {
    async fn query_prices(&self, ids: &[u64]) -> io::Result<Vec<(u64, u64)>> {
        tokio::time::sleep(LATENCY).await;
        let query = self.queries.increment() as u64;
        Ok(ids.iter().map(|&id| (id, query)).collect())
    }

    async fn render_page(&self) -> io::Result<String> {
        let first =
            self.prices.get_or_load(&1, async || Ok::<_, io::Error>(self.query_prices(&[1]).await?[0].1)).await?;
        let all =
            self.prices.get_or_load_many(1..=3, async |missing: Vec<u64>| self.query_prices(&missing).await).await?;
        Ok(format!("{first} {} {}", all[&2], all[&3]))
    }
}

#[tokio::test(start_paused = true)]
async fn page_from_borrowed_loaders_is_purged_with_its_part() {
    let (cache, queries) = (Cache::new(), Counter::default());
    let shop = Arc::new(Shop { prices: cache.values("prices", create_minute_policy()), queries: queries.clone() });
    let render = async |State(shop): State<Arc<Shop>>| shop.render_page().await.or(Err(CacheError::LoaderFailed));
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy());
    let router = Router::new().route("/", get(render)).layer(layer).with_state(Arc::clone(&shop));
    let app = TestApp::from_router(router, &cache, &queries);
    assert_eq!(app.get("/").await.text(), "1 2 2");
    assert_eq!(app.get("/").await.detail(), "memory");
    shop.prices.invalidate(&3).await.unwrap();
    assert_eq!(app.get("/").await.text(), "1 2 3");
    shop.prices.insert(&2, 9).await.unwrap();
    assert_eq!(app.get("/").await.text(), "1 9 3");
}
