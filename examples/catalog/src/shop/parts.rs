//! The cached values that the lists and the home page are built from. A page inherits their tags.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde::Serialize;
use serde_json::Value;
use tower_stampede::{Cache, Policy, Values};

use super::{Error, Row, Shop, home::Source, products::Filter};

pub struct Parts {
    pub products: Values<i64, Row>,
    /// The ids that match a filter, in order.
    pub orderings: Values<Filter, Vec<Row>>,
    pub sections: Values<Source, Vec<Row>>,
}

impl Parts {
    pub fn new(cache: &Cache, ttl: Duration) -> Self {
        let policy = Policy::ttl(ttl);
        Self {
            products: cache.values("products", policy.clone()).tag_with(|id| [format!("product:{id}")]),
            orderings: cache.values("orderings", policy.clone().tag(super::ALL_PRODUCTS_TAG)),
            sections: cache.values("sections", policy.stale_if_error(ttl)).tag_with(|source: &Source| source.tags),
        }
    }
}

/// Runs `query`, through `values` unless the shop has no cache.
pub async fn load_rows<K: Serialize>(
    values: Option<&Values<K, Vec<Row>>>,
    key: &K,
    query: impl AsyncFnOnce() -> Result<Vec<Row>, Error>,
) -> Result<Arc<Vec<Row>>, Error> {
    match values {
        Some(values) => values.get_or_load(key, query).await,
        None => query().await.map(Arc::new),
    }
}

pub fn get_id(row: &Row) -> Option<i64> {
    row.get("id")?.as_i64()
}

/// Returns the products with `ids`, with one query for those that are not cached.
pub async fn load_products(shop: &Shop, ids: Vec<i64>) -> Result<HashMap<i64, Arc<Row>>, Error> {
    match &shop.parts {
        Some(parts) => parts.products.get_or_load_many(ids, async |missing| query_products(shop, missing).await).await,
        None => Ok(query_products(shop, ids).await?.into_iter().map(|(id, row)| (id, Arc::new(row))).collect()),
    }
}

async fn query_products(shop: &Shop, ids: Vec<i64>) -> Result<Vec<(i64, Row)>, Error> {
    let sql = "
        SELECT products.*, (SELECT round(avg(stars), 2) FROM reviews WHERE product_id = products.id) AS rating
        FROM products WHERE id IN (SELECT value FROM json_each(?))";
    let rows = shop.db.query(sql, [Value::from(ids).to_string()]).await?;
    Ok(rows.into_iter().filter_map(|row| Some((get_id(&row)?, row))).collect())
}
