//! An annotated handler is tested as a function through `uncached`, and with its cache through a router.

use axum::{
    Extension, Json,
    extract::{Path, State},
};

use crate::support::*;

#[derive(Clone)]
struct ApiKey;

#[cached(ttl = "10m", early_refresh = 0, tags = ["product:{id}"], uncached = get_product_uncached)]
#[tracing::instrument(skip_all)]
async fn get_product(
    Path(id): Path<u64>,
    State(calls): State<Counter>,
    #[guard] _key: Extension<ApiKey>,
) -> Result<Json<usize>, StatusCode> {
    if id == 0 {
        return Err(StatusCode::NOT_FOUND);
    }
    Ok(Json(calls.increment()))
}

struct Api;

impl Api {
    const PREFIX: &str = "item";

    #[cached(policy = create_minute_policy(), uncached = get_label_uncached)]
    async fn get_label<T: std::fmt::Display + Send + 'static>(Path(id): Path<T>) -> impl IntoResponse {
        format!("{} {id}", Self::PREFIX)
    }
}

#[tokio::test]
async fn uncached_function_has_the_declared_signature_and_runs_on_every_call() {
    let calls = Counter::default();
    let call_handler = async |id| get_product_uncached(Path(id), State(calls.clone()), Extension(ApiKey)).await;
    assert_eq!(call_handler(7).await.unwrap().0, 1);
    assert_eq!(call_handler(7).await.unwrap().0, 2);
    assert_eq!(call_handler(0).await.unwrap_err(), StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn uncached_function_can_be_generic_and_associated() {
    assert_eq!(Reply::read(Api::get_label_uncached(Path(7)).await.into_response()).await.text(), "item 7");
    let router = Router::new().route("/{id}", get(Api::get_label::<u8>)).layer(StampedeLayer::new(&Cache::new()));
    assert_eq!(TestApp::serve(router).get("/7").await.text(), "item 7");
}

#[tokio::test(start_paused = true)]
async fn router_test_observes_hits_purges_and_expiry() {
    let cache = Cache::new();
    let router = Router::new().route("/{id}", get(get_product)).layer(Extension(ApiKey));
    let app = TestApp::serve(router.layer(StampedeLayer::new(&cache)).with_state(Counter::default()));
    assert_eq!([app.get("/7").await.text(), app.get("/7").await.text()], ["1"; 2]);
    cache.invalidate_tag("product:7").await.unwrap();
    assert_eq!(app.get("/7").await.text(), "2");
    tokio::time::advance(secs(601)).await;
    assert_eq!(app.get("/7").await.text(), "3");
    assert_eq!(cache.stats().origin_calls, 3);
}
