//! aide describes an annotated handler exactly as it describes the same function without the attribute.

use aide::{
    axum::{ApiRouter, IntoApiResponse, routing},
    openapi::OpenApi,
};
use axum::{
    Json,
    extract::{Path, Query, State},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::*;

#[derive(Deserialize, JsonSchema)]
struct ProductPath {
    id: u64,
}

#[derive(Deserialize, Hash, JsonSchema, Serialize)]
struct Filter {
    currency: String,
}

#[derive(JsonSchema, Serialize)]
struct Product {
    id: u64,
    call: usize,
}

#[cached(ttl = "1m", uncached = get_product_uncached)]
async fn get_product(
    Path(path): Path<ProductPath>,
    #[guard] _headers: HeaderMap,
    State(calls): State<Counter>,
    Query(_filter): Query<Filter>,
) -> Result<Json<Product>, StatusCode> {
    Ok(Json(Product { id: path.id, call: calls.increment() }))
}

#[cached(ttl = "1m", methods = [POST], uncached = search_products_uncached)]
async fn search_products(#[key] Json(_filter): Json<Filter>) -> impl IntoApiResponse {
    Json(vec![Product { id: 1, call: 0 }])
}

#[cached(ttl = "1m", uncached = get_version_uncached)]
async fn get_version() -> String {
    "1".to_owned()
}

fn build_cached_router() -> ApiRouter<Counter> {
    ApiRouter::new()
        .api_route("/products/{id}", routing::get(get_product))
        .api_route("/search", routing::post(search_products))
        .api_route("/version", routing::get(get_version))
}

fn generate_document(build_router: fn() -> ApiRouter<Counter>) -> Value {
    aide::generate::reset_context();
    aide::generate::all_error_responses(true);
    let mut document = OpenApi::default();
    let _router = build_router().finish_api(&mut document);
    serde_json::to_value(document).unwrap()
}

#[test]
fn attribute_does_not_change_the_document() {
    let document = generate_document(build_cached_router);
    let expected = generate_document(|| {
        ApiRouter::new()
            .api_route("/products/{id}", routing::get(get_product_uncached))
            .api_route("/search", routing::post(search_products_uncached))
            .api_route("/version", routing::get(get_version_uncached))
    });
    assert_eq!(document, expected);

    let (product, search) = (&document["paths"]["/products/{id}"]["get"], &document["paths"]["/search"]["post"]);
    let get_schema = |message: &Value| message["content"]["application/json"]["schema"].clone();
    assert_eq!([&product["parameters"][0]["name"], &product["parameters"][1]["name"]], ["id", "currency"]);
    assert_eq!(get_schema(&product["responses"]["200"]), json!({ "$ref": "#/components/schemas/Product" }));
    assert_eq!(get_schema(&search["requestBody"]), json!({ "$ref": "#/components/schemas/Filter" }));
    assert_eq!(get_schema(&search["responses"]["200"])["type"], "array");
}

#[tokio::test]
async fn handler_in_api_router_is_cached() {
    let router = build_cached_router().layer(StampedeLayer::new(&Cache::new()));
    let app = TestApp::serve(router.finish_api(&mut OpenApi::default()).with_state(Counter::default()));
    for _ in 0..2 {
        assert_eq!(app.get("/products/7?currency=EUR").await.text(), r#"{"id":7,"call":1}"#);
    }
}
