//! utoipa generates the same document with its attribute above or below `#[cached]`.

use axum::{
    Json,
    extract::{Path, Query, State},
    routing::post,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, OpenApi, ToSchema};

use crate::support::*;

#[derive(Deserialize, Hash, IntoParams, Serialize)]
struct Page {
    offset: u32,
}

#[derive(Deserialize, Hash, Serialize, ToSchema)]
struct Filter {
    term: String,
}

/// Defines a module with one handler, whose parameters and request body utoipa infers from the signature.
macro_rules! define_api {
    ($module:ident, $(#[$($attribute:tt)*])*) => {
        mod $module {
            use super::*;

            /// Searches one category.
            $(#[$($attribute)*])*
            pub async fn search(
                Path(id): Path<u64>,
                Query(page): Query<Page>,
                State(calls): State<Counter>,
                #[key] Json(filter): Json<Filter>,
            ) -> String {
                format!("{id} {} {} {}", page.offset, filter.term, calls.increment())
            }

            #[derive(OpenApi)]
            #[openapi(paths(search))]
            pub struct Api;
        }
    };
}

define_api! {
    above,
    #[utoipa::path(post, path = "/categories/{id}", tag = "shop", params(Page))]
    #[cached(ttl = "1m", methods = [POST])]
}

define_api! {
    below,
    #[cached(ttl = "1m", methods = [POST])]
    #[utoipa::path(post, path = "/categories/{id}", tag = "shop", params(Page))]
}

define_api! {
    conditional,
    #[cached(ttl = "1m", methods = [POST])]
    #[axum::debug_handler]
    #[cfg_attr(test, utoipa::path(post, path = "/categories/{id}", tag = "shop", params(Page)))]
}

fn generate_document<Api: OpenApi>() -> Value {
    serde_json::to_value(Api::openapi()).unwrap()
}

#[test]
fn attribute_order_does_not_change_the_document() {
    let document = generate_document::<above::Api>();
    assert_eq!(generate_document::<below::Api>(), document);
    assert_eq!(generate_document::<conditional::Api>(), document);

    let operation = &document["paths"]["/categories/{id}"]["post"];
    let parameters = operation["parameters"].as_array().unwrap();
    for (name, location) in [("id", "path"), ("offset", "query")] {
        assert!(parameters.iter().any(|it| it["name"] == name && it["in"] == location), "{name}: {parameters:?}");
    }
    let request_schema = &operation["requestBody"]["content"]["application/json"]["schema"];
    assert_eq!(request_schema["$ref"], "#/components/schemas/Filter");
    assert_eq!(operation["summary"], "Searches one category.");
}

#[tokio::test]
async fn handler_is_cached_in_either_attribute_order() {
    for route in [post(above::search), post(below::search), post(conditional::search)] {
        let router = Router::new().route("/categories/{id}", route).layer(StampedeLayer::new(&Cache::new()));
        let app = TestApp::serve(router.with_state(Counter::default()));
        for _ in 0..2 {
            let request =
                build_request(Method::POST, "/categories/7?offset=20", &[("content-type", "application/json")]);
            assert_eq!(app.send(request.map(|_| r#"{"term":"tea"}"#.into())).await.text(), "7 20 tea 1");
        }
    }
}
