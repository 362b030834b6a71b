//! Handlers that read products.

use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
    http::header,
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tower_stampede::{Tags, cached};

use super::{Db, Error, Row, Shop, auth::Customer, extract::ProductId};

/// As a `#[key]` argument, replaces the query string in the cache key, so that URLs with tracking parameters share
/// one entry.
#[derive(Deserialize, Hash, Serialize)]
pub struct NoParameters {}

#[cached(policy = shop.policy, tags = ["product:{id}"])]
pub async fn get_product(
    #[key] ProductId(id): ProductId,
    #[key] _: Query<NoParameters>,
    State(shop): State<Shop>,
) -> Result<Json<Row>, Error> {
    query_product(&shop.db, id).await.map(Json)
}

/// Runs the expensive product query. `sales_rank` aggregates all orders of past seasons, so purchases do not change
/// it.
pub async fn query_product(db: &Db, id: u32) -> Result<Row, Error> {
    let sql = "
        WITH ranking AS (
            SELECT product_id, rank() OVER (ORDER BY sum(paid_cents) DESC) AS sales_rank
            FROM orders WHERE seasons_ago > 0 GROUP BY product_id
        )
        SELECT products.*,
            (SELECT sales_rank FROM ranking WHERE product_id = ?1) AS sales_rank,
            (SELECT coalesce(sum(quantity), 0) FROM orders WHERE product_id = ?1) AS sold,
            (SELECT count(*) FROM reviews WHERE product_id = ?1) AS reviews,
            (SELECT round(avg(stars), 2) FROM reviews WHERE product_id = ?1) AS rating
        FROM products WHERE id = ?1";
    db.query(sql, [id]).await?.pop().ok_or_else(|| Error::product_not_found(id))
}

/// Not cached, because a checkout needs the current stock.
pub async fn get_stock(ProductId(id): ProductId, State(shop): State<Shop>) -> Result<Json<Row>, Error> {
    let row = shop.db.query("SELECT id, stock FROM products WHERE id = ?", [id]).await?.pop();
    row.map(Json).ok_or_else(|| Error::product_not_found(id))
}

/// The token is checked on every request, and each customer has a separate cache entry.
#[cached(policy = shop.policy, tags = ["customer:{id}"])]
pub async fn list_subscriptions(
    #[key] Customer { id }: Customer,
    State(shop): State<Shop>,
) -> Result<impl IntoResponse, Error> {
    let sql = "
        SELECT product_id, name, sum(quantity) AS quantity
        FROM orders JOIN products ON products.id = product_id
        WHERE customer_id = ? GROUP BY product_id ORDER BY max(orders.id) DESC";
    let rows = shop.db.query(sql, [id]).await?;
    // The product tags depend on the query result, so they are attached to the response.
    let tags = Tags::new(rows.iter().map(|row| format!("product:{}", row["product_id"])));
    Ok((tags, [(header::VARY, "authorization")], Json(json!({ "customer_id": id, "subscriptions": rows }))))
}

/// The fields of [`Filter`]. The cache key excludes all other query parameters.
pub const LIST_PARAMETERS: [&str; 6] = ["category", "q", "max_price_cents", "sort", "page", "per_page"];

const SORT_ORDERS: [&str; 5] = ["id", "name", "price", "-price", "rating"];
const MAX_PER_PAGE: u32 = 100;

#[derive(Deserialize)]
pub struct Filter {
    category: Option<String>,
    q: Option<String>,
    max_price_cents: Option<u32>,
    sort: Option<String>,
    page: Option<u32>,
    per_page: Option<u32>,
}

pub async fn list_products(
    State(shop): State<Shop>,
    filter: Result<Query<Filter>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let Query(filter) = filter.map_err(|error| Error::bad_request(error.body_text()))?;
    let normalize =
        |text: Option<String>| text.map(|text| text.trim().to_ascii_lowercase()).filter(|text| !text.is_empty());
    let sort = normalize(filter.sort).unwrap_or("id".into());
    let (page, per_page) = (filter.page.unwrap_or(1), filter.per_page.unwrap_or(24));
    if !SORT_ORDERS.contains(&&*sort) {
        return Err(Error::bad_request(format!("`sort` must be one of {}", SORT_ORDERS.join(", "))));
    }
    if page == 0 {
        return Err(Error::bad_request("`page` must be at least 1"));
    }
    if !(1..=MAX_PER_PAGE).contains(&per_page) {
        return Err(Error::bad_request(format!("`per_page` must be from 1 to {MAX_PER_PAGE}")));
    }
    let sql = "
        SELECT products.*, (SELECT round(avg(stars), 2) FROM reviews WHERE product_id = products.id) AS rating
        FROM products
        WHERE (?1 IS NULL OR lower(category) = ?1)
            AND (?2 IS NULL OR instr(lower(name), ?2))
            AND (?3 IS NULL OR price_cents <= ?3)
        ORDER BY CASE ?4
            WHEN 'name' THEN lower(name) WHEN 'price' THEN price_cents WHEN '-price' THEN -price_cents WHEN 'rating' THEN -rating
        END, id
        LIMIT ?5 + 1 OFFSET (?6 - 1) * ?5";
    let mut rows = shop
        .db
        .query(sql, (normalize(filter.category), normalize(filter.q), filter.max_price_cents, sort, per_page, page))
        .await?;
    let has_more = rows.len() > per_page as usize;
    rows.truncate(per_page as usize);
    Ok(Json(json!({ "products": rows, "page": page, "per_page": per_page, "has_more": has_more })))
}
