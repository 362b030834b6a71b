//! Edits and purchases, and the purges that follow them.

use axum::{Json, extract::State, http::StatusCode};
use serde::{Deserialize, Deserializer};

use super::{
    ALL_PRODUCTS_TAG, Error, Row, Shop,
    auth::{Admin, Customer, NotCrossSite},
    db::Session,
    extract::{JsonObject, ProductId},
};

const MAX_QUANTITY: u32 = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    #[serde(default, deserialize_with = "deserialize_text::<_, 200>")]
    name: Option<String>,
    #[serde(default, deserialize_with = "deserialize_text::<_, 50>")]
    category: Option<String>,
    #[serde(default, deserialize_with = "deserialize_text::<_, 5000>")]
    description: Option<String>,
    #[serde(default, deserialize_with = "deserialize_count")]
    price_cents: Option<u32>,
    #[serde(default, deserialize_with = "deserialize_count")]
    stock: Option<u32>,
}

pub async fn edit_product(
    _: Admin,
    ProductId(id): ProductId,
    State(shop): State<Shop>,
    JsonObject(edit): JsonObject<Edit>,
) -> Result<Json<Row>, Error> {
    let Edit { name, category, description, price_cents, stock } = edit;
    if (&name, &category, &description, price_cents, stock) == (&None, &None, &None, None, None) {
        return Err(Error::bad_request(
            "the body must set at least one of name, category, description, price_cents and stock",
        ));
    }
    let sql = "
        UPDATE products SET name = coalesce(?, name), category = coalesce(?, category),
            description = coalesce(?, description), price_cents = coalesce(?, price_cents), stock = coalesce(?, stock)
        WHERE id = ? RETURNING *";
    let update = move |db: &Session| {
        db.query(sql, (name, category, description, price_cents, stock, id))?.pop().ok_or(Error::product_not_found(id))
    };
    write_and_purge(shop, id, None, update).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Purchase {
    #[serde(default, deserialize_with = "deserialize_count")]
    quantity: Option<u32>,
}

pub async fn purchase_product(
    _: NotCrossSite,
    customer: Option<Customer>,
    ProductId(id): ProductId,
    State(shop): State<Shop>,
    JsonObject(purchase): JsonObject<Purchase>,
) -> Result<Json<Row>, Error> {
    let (quantity, customer) = (purchase.quantity.unwrap_or(1), customer.map(|customer| customer.id));
    if !(1..=MAX_QUANTITY).contains(&quantity) {
        return Err(Error::bad_request(format!("`quantity` must be from 1 to {MAX_QUANTITY}")));
    }
    let record_purchase = move |db: &Session| {
        let decrement_stock_sql = "UPDATE products SET stock = stock - ?2 WHERE id = ?1 AND stock >= ?2 RETURNING *";
        let Some(product) = db.query(decrement_stock_sql, (id, quantity))?.pop() else {
            let remaining =
                db.query("SELECT stock FROM products WHERE id = ?", [id])?.pop().ok_or(Error::product_not_found(id))?;
            return Err(Error::new(StatusCode::CONFLICT, format!("only {} left in stock", remaining["stock"])));
        };
        let insert_order_sql =
            "INSERT INTO orders SELECT NULL, id, ?2, ?3, ?3 * price_cents, 0 FROM products WHERE id = ?1";
        db.query(insert_order_sql, (id, customer, quantity)).map(|_| product)
    };
    write_and_purge(shop, id, customer, record_purchase).await
}

/// Removes every entry, on all processes that share the Redis.
pub async fn clear_cache(_: Admin, State(shop): State<Shop>) -> StatusCode {
    if let Some(cache) = &shop.cache
        && let Err(error) = cache.clear().await
    {
        // This process is cleared, and the cache retries the purge for the others.
        tracing::warn!(%error, "clear failed; other processes may temporarily serve their entries");
        return StatusCode::ACCEPTED;
    }
    StatusCode::NO_CONTENT
}

/// Commits `operation`, then purges the affected tags. Both run in a spawned task, because a client disconnect
/// between them would otherwise leave the outdated response cached.
async fn write_and_purge(
    shop: Shop,
    product_id: u32,
    customer: Option<i64>,
    operation: impl FnOnce(&Session) -> Result<Row, Error> + Send + 'static,
) -> Result<Json<Row>, Error> {
    let task = shop.writes.clone().spawn(async move {
        let row = shop.db.write(operation).await?;
        let mut tags = vec![format!("product:{product_id}"), ALL_PRODUCTS_TAG.to_owned()];
        tags.extend(customer.map(|id| format!("customer:{id}")));
        // The write is committed and the cache retries the purge, so the request succeeds even if this call fails.
        if let Some(cache) = &shop.cache
            && let Err(error) = cache.invalidate_tags(tags).await
        {
            tracing::warn!(%error, product = product_id, "purge failed; other processes may temporarily serve the outdated product");
        }
        Ok(Json(row))
    });
    task.await.map_err(Error::unavailable)?
}

/// Deserializes a string of 1 to `MAX` characters. The field may be omitted, but must not be null.
fn deserialize_text<'de, D: Deserializer<'de>, const MAX: usize>(deserializer: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(deserializer)?.trim().to_owned();
    if !(1..=MAX).contains(&text.chars().count()) || text.contains('\0') {
        return Err(serde::de::Error::custom(format!("expected 1 to {MAX} characters, none of them NUL")));
    }
    Ok(Some(text))
}

/// Deserializes an integer from 0 to 10^9. The field may be omitted, but must not be null. `5.0` is accepted,
/// because JSON does not distinguish it from `5`.
fn deserialize_count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let number = serde_json::Number::deserialize(deserializer)?.as_f64();
    let integer = number.filter(|number| number.fract() == 0.0 && (0.0..=1e9).contains(number));
    integer
        .map(|number| Some(number as u32))
        .ok_or_else(|| serde::de::Error::custom("expected an integer from 0 to 1000000000"))
}
