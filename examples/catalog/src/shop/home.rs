//! The home page, built from ten sources.

use axum::{Json, extract::State};
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::Value;

use super::{
    ALL_PRODUCTS_TAG, Error, Row, STOCK_TAG, Shop,
    parts::{get_id, load_products, load_rows},
};

/// A section of the page. Its name is its cache key.
#[derive(Serialize)]
pub struct Source {
    pub name: &'static str,
    #[serde(skip)]
    pub sql: &'static str,
    /// The writes that change the result of `sql`.
    #[serde(skip)]
    pub tags: &'static [&'static str],
    /// If `sql` selects product ids, the columns that the page shows of each product.
    #[serde(skip)]
    columns: &'static [&'static str],
}

impl Source {
    const fn select_products(name: &'static str, columns: &'static [&'static str], sql: &'static str) -> Self {
        Self { name, sql, tags: &[ALL_PRODUCTS_TAG], columns }
    }

    const fn from_stock(name: &'static str, sql: &'static str) -> Self {
        Self { name, sql, tags: &[ALL_PRODUCTS_TAG, STOCK_TAG], columns: &[] }
    }

    /// An expensive query that edits and purchases do not affect.
    const fn from_history(name: &'static str, sql: &'static str) -> Self {
        Self { name, sql, tags: &[], columns: &[] }
    }
}

const ALL_COLUMNS: &[&str] = &["id", "name", "category", "description", "price_cents", "stock"];
const PRICE_COLUMNS: &[&str] = &["id", "name", "price_cents"];

pub const SOURCES: [Source; 10] = [
    Source::select_products("featured", ALL_COLUMNS, "SELECT id FROM products ORDER BY id LIMIT 12"),
    Source::select_products("newest", PRICE_COLUMNS, "SELECT id FROM products ORDER BY id DESC LIMIT 5"),
    Source::select_products("cheapest", PRICE_COLUMNS, "SELECT id FROM products ORDER BY price_cents, id LIMIT 5"),
    Source::from_stock(
        "almost_gone",
        "SELECT id, name, stock FROM products WHERE stock > 0 ORDER BY stock, id LIMIT 5",
    ),
    Source::from_stock(
        "categories",
        "SELECT category, count(*) AS products, sum(stock) AS stock FROM products GROUP BY 1",
    ),
    Source::from_stock("latest_orders", "SELECT product_id, quantity FROM orders ORDER BY id DESC LIMIT 5"),
    Source::from_history(
        "bestsellers",
        "SELECT product_id, sum(quantity) AS sold FROM orders WHERE seasons_ago > 0 GROUP BY 1 ORDER BY 2 DESC LIMIT 5",
    ),
    Source::from_history(
        "seasons",
        "SELECT seasons_ago, count(*) AS orders FROM orders WHERE seasons_ago > 0 GROUP BY 1",
    ),
    Source::from_history(
        "top_rated",
        "SELECT product_id, round(avg(stars), 2) AS rating FROM reviews GROUP BY 1 ORDER BY 2 DESC LIMIT 5",
    ),
    Source::from_history("ratings", "SELECT stars, count(*) AS reviews FROM reviews GROUP BY 1"),
];

/// Serves the home page. The layer caches the complete response.
pub async fn get_page(State(shop): State<Shop>) -> Result<Json<Row>, Error> {
    let sections = try_join_all(SOURCES.iter().map(|source| load_section(&shop, source))).await?;
    let with_products = SOURCES.iter().zip(&sections).filter(|(source, _)| !source.columns.is_empty());
    let ids = with_products.flat_map(|(_, rows)| rows.iter().filter_map(get_id)).collect();
    let products = load_products(&shop, ids).await?;
    let render_row = |source: &Source, row: &Row| match source.columns {
        [] => Some(row.clone()),
        columns => {
            let product = products.get(&get_id(row)?)?;
            columns.iter().map(|&column| Some((column.to_owned(), product.get(column)?.clone()))).collect()
        }
    };
    let page = SOURCES.iter().zip(&sections).map(|(source, rows)| {
        (source.name.to_owned(), rows.iter().filter_map(|row| render_row(source, row)).collect::<Value>())
    });
    Ok(Json(page.collect()))
}

async fn load_section(shop: &Shop, source: &Source) -> Result<std::sync::Arc<Vec<Row>>, Error> {
    let sections = shop.parts.as_ref().map(|parts| &parts.sections);
    load_rows(sections, source, async || shop.db.query(source.sql, []).await).await
}
