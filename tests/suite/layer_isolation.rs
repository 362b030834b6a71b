//! Layers, routes and hosts that share one cache never answer for each other.

use std::convert::Infallible;

use axum::extract::State;
use http::{Uri, request::Parts};
use tower_stampede::ValueLayer;

use crate::support::*;

fn build_site(layer: StampedeLayer, name: &'static str) -> TestApp {
    #[cached(ttl = "1m")]
    async fn annotated(State(name): State<&'static str>) -> &'static str {
        name
    }
    let router = Router::new().route("/", get(async move || name)).route("/annotated", get(annotated));
    TestApp::serve(router.layer(layer).with_state(name))
}

async fn assert_site_name(site: &TestApp, expected: &str) {
    for path in ["/", "/annotated"] {
        assert_eq!(site.get_with_headers(path, &[("host", "admin")]).await.text(), expected, "{path}");
    }
}

#[tokio::test]
async fn separately_created_layers_do_not_share_entries() {
    let cache = Cache::new();
    let admin = build_site(StampedeLayer::new(&cache).policy(create_minute_policy()), "admin");
    assert_site_name(&admin, "admin").await;
    for name in ["public", "partner"] {
        assert_site_name(&build_site(StampedeLayer::new(&cache).policy(create_minute_policy()), name), name).await;
    }
    assert_site_name(&admin, "admin").await;
}

#[tokio::test]
async fn reconfigured_clones_do_not_share_entries() {
    let base = StampedeLayer::new(&Cache::new());
    for name in ["admin", "public"] {
        assert_site_name(&build_site(base.clone().policy(create_minute_policy()), name), name).await;
    }
    let base = base.policy(create_minute_policy());
    assert_site_name(&build_site(base.clone(), "base"), "base").await;
    for name in ["partner", "staff"] {
        assert_site_name(&build_site(base.clone().key(tower_stampede::RequestKey::new()), name), name).await;
    }
}

#[tokio::test]
async fn plain_clones_share_entries() {
    let layer = StampedeLayer::new(&Cache::new()).policy(create_minute_policy());
    assert_site_name(&build_site(layer.clone(), "first"), "first").await;
    assert_site_name(&build_site(layer, "second"), "first").await;
}

#[tokio::test]
async fn nodes_share_entries_of_corresponding_layers_only() {
    let redis = Redis::start();
    let expected_names = ["admin", "public", "partner"];
    for names in [expected_names, ["not from Redis"; 3]] {
        let cache = connect(build_with_long_timeout(&redis)).await;
        let sites = names.map(|name| build_site(StampedeLayer::new(&cache).policy(create_minute_policy()), name));
        for (site, expected) in sites.iter().zip(expected_names) {
            assert_site_name(site, expected).await;
        }
        wait_for_records(&redis, 6).await;
    }
}

#[tokio::test]
async fn purge_reaches_entries_of_every_layer() {
    let cache = Cache::new();
    let apps = [(); 3]
        .map(|()| TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), |call, _| call.to_string()));
    for expected in ["1", "2"] {
        for app in &apps {
            assert_eq!([app.get("/").await.text(), app.get("/").await.text()], [expected; 2]);
        }
        cache.invalidate_path("/").await.unwrap();
    }
}

#[tokio::test]
async fn key_closure_keeps_routes_and_hosts_apart() {
    let create_layer = || {
        let key = |head: &Parts| head.uri.query().map(str::to_owned);
        StampedeLayer::new(&Cache::new()).policy(create_minute_policy()).key(key)
    };
    let echo = get(async |uri: Uri| uri.to_string());
    let routes = Router::new().route("/invoices", echo.clone()).route("/products", echo.clone());
    for router in [
        routes.clone().layer(create_layer()),
        Router::new().fallback_service(create_layer().layer(routes)),
        Router::new().route("/{*path}", echo.clone()).layer(create_layer()),
        Router::new().fallback(echo).layer(create_layer()),
    ] {
        let app = TestApp::serve(router);
        for detail in ["", "memory"] {
            for uri in [
                "http://a/invoices?id=1",
                "http://a/products?id=1",
                "http://b/products?id=1",
                "https://b/products?id=1",
            ] {
                let reply = app.get(uri).await;
                assert_eq!((reply.text(), &*reply.detail()), (uri, detail));
            }
        }
    }
}

#[tokio::test]
async fn key_closure_shares_entry_within_one_route() {
    let layer = StampedeLayer::new(&Cache::new()).policy(create_minute_policy());
    let layer = layer.key(|head: &Parts| Some(head.uri.path().to_lowercase()));
    let app = TestApp::serve(Router::new().route("/{name}", get(async |uri: Uri| uri.to_string())).layer(layer));
    assert_eq!([app.get("/ann").await.text(), app.get("/ANN").await.text()], ["/ann"; 2]);
}

type IdLayer = ValueLayer<fn(&u64) -> Option<String>>;

fn create_value_layer(cache: &Cache) -> IdLayer {
    IdLayer::new(cache, create_minute_policy(), |id| Some(id.to_string()))
}

async fn call_value_service(layer: &IdLayer, name: &'static str) -> String {
    let service = layer.layer(tower::service_fn(move |_: u64| async move { Ok::<_, Infallible>(name.to_owned()) }));
    service.oneshot(7).await.unwrap().to_string()
}

#[tokio::test]
async fn value_layers_with_equal_types_and_keys_do_not_share_entries() {
    let redis = Redis::start();
    let expected_names = ["user", "team", "project"];
    for names in [expected_names, ["not from Redis"; 3]] {
        let cache = connect(build_with_long_timeout(&redis)).await;
        let layers = names.map(|name| (create_value_layer(&cache), name));
        for ((layer, name), expected) in layers.iter().zip(expected_names) {
            assert_eq!(call_value_service(layer, name).await, expected);
            assert_eq!(call_value_service(&layer.clone(), "not from memory").await, expected);
        }
        wait_for_records(&redis, 3).await;
    }
}

#[tokio::test]
async fn realm_replaces_identity_of_value_layer() {
    let cache = Cache::new();
    for (realm, name, expected) in [("users", "a", "a"), ("teams", "b", "b"), ("users", "c", "a")] {
        assert_eq!(call_value_service(&create_value_layer(&cache).realm(realm), name).await, expected);
    }
}

#[tokio::test]
async fn realm_identifies_layer_on_nodes_that_create_layers_in_different_order() {
    let redis = Redis::start();
    for sites in
        [[("admin", "admin"), ("public", "public")], [("public", "not from Redis"), ("admin", "not from Redis")]]
    {
        let cache = connect(build_with_long_timeout(&redis)).await;
        for (realm, name) in sites {
            let layer = StampedeLayer::new(&cache).realm(realm);
            assert_site_name(&build_site(layer.clone().policy(create_minute_policy()), name), realm).await;
        }
        wait_for_records(&redis, 4).await;
    }
}
