//! A request sent to the router in process fills the entry that requests over the network read.

use tower_stampede::RequestKey;

use crate::support::*;

const PROXY_HEADERS: [(&str, &str); 2] = [("host", "shop.example"), ("x-forwarded-proto", "https")];
const CLIENT_HEADERS: [(&str, &str); 3] =
    [("user-agent", "browser"), ("accept-encoding", "gzip"), ("x-forwarded-for", "192.0.2.1")];
const MEMORY_HIT: &str = "hit; detail=memory";

#[cached(ttl = "1m")]
async fn get_product() -> &'static str {
    "product"
}

fn build_router(cache: &Cache, key: RequestKey) -> Router {
    let shop = Router::new()
        .route("/home", get(async || "home"))
        .route("/feed", get(async || create_slow_body(["a", "b", "c"], LATENCY)))
        .route("/product", get(get_product));
    Router::new().nest("/shop", shop).layer(StampedeLayer::new(cache).policy(create_minute_policy()).key(key))
}

async fn warm_path(router: &Router, path: &str, headers: &[(&str, &str)]) {
    let response = router.clone().oneshot(build_request(Method::GET, path, headers)).await.unwrap();
    assert_eq!(Reply::read(response).await.status, 200);
}

async fn connect_http1(router: Router) -> TestApp {
    connect_client(spawn_server(router).await, false, &Counter::default())
}

#[tokio::test]
async fn first_request_after_warming_is_a_hit() {
    let router = build_router(&Cache::new(), RequestKey::new());
    let paths = ["/shop/home?page=1", "/shop/feed", "/shop/product"];
    for path in paths {
        warm_path(&router, path, &PROXY_HEADERS).await;
    }
    let client = connect_http1(router).await;
    for path in paths {
        let reply = client.get_with_headers(path, &[&PROXY_HEADERS[..], &CLIENT_HEADERS].concat()).await;
        assert_eq!(reply.cache_status(), MEMORY_HIT, "{path}");
    }
}

#[tokio::test]
async fn host_header_warms_the_entry_for_cleartext_http2() {
    let router = build_router(&Cache::new(), RequestKey::new());
    let address = spawn_server(router.clone()).await;
    warm_path(&router, "/shop/home", &[("host", &address.to_string())]).await;
    let client = connect_client(address, true, &Counter::default());
    assert_eq!(client.get("/shop/home").await.cache_status(), MEMORY_HIT);
}

#[tokio::test]
async fn http2_over_tls_needs_the_scheme_in_the_uri() {
    let router = build_router(&Cache::new(), RequestKey::new());
    warm_path(&router, "/shop/home", &[("host", "shop.example")]).await;
    warm_path(&router, "https://shop.example/shop/product", &[]).await;
    let app = TestApp::serve(router);
    for (uri, is_hit) in [("https://shop.example/shop/home", false), ("https://shop.example/shop/product", true)] {
        let request = Request::get(uri).version(http::Version::HTTP_2).body(Body::empty()).unwrap();
        assert_eq!(app.send(request).await.cache_status() == MEMORY_HIT, is_hit, "{uri}");
    }
}

#[tokio::test]
async fn warming_must_match_each_header_in_the_key() {
    let headers = [PROXY_HEADERS[0], PROXY_HEADERS[1], ("accept", "text/html")];
    let path_only_key = || RequestKey::new().without_host().ignore_headers(["*"]);
    for (path, key, warming_headers, is_hit) in [
        ("/shop/home", RequestKey::new(), &headers[..], true),
        ("/shop/home", RequestKey::new(), &headers[1..], false),
        ("/shop/home", RequestKey::new(), &[headers[0], headers[2]], false),
        ("/shop/home", RequestKey::new(), &headers[..2], false),
        ("/shop/home", path_only_key(), &[], true),
        ("/shop/product", RequestKey::new(), &headers[..2], true),
        ("/shop/product", path_only_key(), &[], false),
    ] {
        let router = build_router(&Cache::new(), key);
        warm_path(&router, path, warming_headers).await;
        let reply = connect_http1(router).await.get_with_headers(path, &headers).await;
        assert_eq!(reply.cache_status() == MEMORY_HIT, is_hit, "{path} warmed with {warming_headers:?}");
    }
}

#[tokio::test]
async fn second_node_is_warmed_from_redis() {
    let redis = Redis::start();
    for expected_origin_calls in [1, 0] {
        let cache = connect(build_with_long_timeout(&redis)).await;
        let router = build_router(&cache, RequestKey::new());
        warm_path(&router, "/shop/home", &PROXY_HEADERS).await;
        let reply = connect_http1(router).await.get_with_headers("/shop/home", &PROXY_HEADERS).await;
        assert_eq!((&*reply.cache_status(), cache.stats().origin_calls), (MEMORY_HIT, expected_origin_calls));
        wait_for_records(&redis, 1).await;
    }
}
