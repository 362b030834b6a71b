//! Layer positions and nested policies.

use axum::{extract::Path, handler::Handler};

use crate::support::*;

fn create_counting_handler(calls: &Counter) -> impl Handler<((),), ()> + use<> {
    let calls = calls.clone();
    async move || {
        sleep(LATENCY).await;
        calls.increment().to_string()
    }
}

#[tokio::test(start_paused = true)]
async fn layer_applies_at_every_position_without_adapter() {
    for position in 0..5 {
        let (cache, calls) = (Cache::new(), Counter::default());
        let (layer, handler) =
            (StampedeLayer::new(&cache).policy(create_minute_policy()), create_counting_handler(&calls));
        let service = match position {
            0 => box_service(Router::new().route("/", get(handler)).layer(layer)),
            1 => box_service(Router::new().route("/", get(handler)).route_layer(layer)),
            2 => box_service(Router::new().route("/", get(handler).layer(layer))),
            3 => box_service(Router::new().route("/", get(handler.layer(layer)))),
            _ => box_service(tower::ServiceBuilder::new().layer(layer).service(Router::new().route("/", get(handler)))),
        };
        let app = TestApp { service, cache, calls };
        app.send_get_burst(10, "/").await;
        assert_eq!((app.get("/").await.text(), app.call_count()), ("1", 1), "position {position}");
    }
}

#[tokio::test(start_paused = true)]
async fn innermost_policy_takes_precedence() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let layer = |policy| StampedeLayer::new(&cache).policy(policy);
    let router = Router::new()
        .route("/short", get(create_counting_handler(&calls)).layer(layer(create_exact_policy(secs(1)))))
        .route("/strict", get(create_counting_handler(&calls)).layer(layer(create_minute_policy())))
        .layer(StampedeLayer::new(&cache))
        .layer(layer(create_minute_policy().public()));
    let app = TestApp::from_router(router, &cache, &calls);
    let replies = app.send_get_burst(10, "/short").await;
    assert!(
        replies.iter().all(|reply| reply.text() == "1" && reply.headers.get_all("cache-status").iter().count() == 1)
    );
    sleep(secs(1)).await;
    assert_eq!(app.get("/short").await.text(), "2");

    app.send_burst(10, |n| build_request(Method::GET, "/strict", &[("cookie", &format!("user={n}"))])).await;
    assert_eq!(app.call_count(), 12);
    assert_eq!(cache.stats().bypasses, [("credentials", 10)].into());
}

#[tokio::test]
async fn outer_policy_skips_redis_for_route_with_inner_policy() {
    #[cached(ttl = "1m")]
    async fn item(Path(id): Path<u32>) -> String {
        id.to_string()
    }
    let redis = Redis::start();
    let cache = connect(build_with_long_timeout(&redis)).await;
    let router =
        Router::new().route("/{id}", get(item)).layer(StampedeLayer::new(&cache).policy(create_minute_policy()));
    let app = TestApp::from_router(router, &cache, &Counter::default());
    app.get("/0").await;
    wait_for_records(&redis, 1).await;
    let before = redis.count_calls("getrange");
    for id in 1..=10 {
        app.get(&format!("/{id}")).await;
    }
    wait_for_records(&redis, 11).await;
    assert_eq!(redis.count_calls("getrange") - before, 10);
}

#[tokio::test(start_paused = true)]
async fn stacked_layers_do_not_deadlock_when_extensions_are_cleared() {
    let origin = TestApp::without_cache(|call, _| call.to_string());
    let layer = StampedeLayer::new(&origin.cache).policy(create_minute_policy());
    let inner = layer.layer(origin.service.clone()).map_request(|mut request: Request| {
        request.extensions_mut().clear();
        request
    });
    let started = Instant::now();
    let reply = TestApp { service: box_service(layer.layer(inner)), ..origin }.get("/").await;
    assert_eq!((reply.text(), started.elapsed()), ("1", LATENCY));
}

#[tokio::test(start_paused = true)]
async fn identical_stacked_policies_use_distinct_keys() {
    let origin = TestApp::without_cache(|call, _| call.to_string());
    let layer = StampedeLayer::new(&origin.cache).policy(create_minute_policy());
    let app = TestApp { service: box_service(layer.layer(layer.layer(layer.layer(origin.service.clone())))), ..origin };
    app.send_get_burst(10, "/").await;
    assert_eq!((&*app.get("/").await.detail(), app.call_count()), ("memory", 1));
}

#[tokio::test(start_paused = true)]
async fn outer_policy_applies_to_routes_without_inner_policy() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy());
    let router = Router::new()
        .route("/own", get(create_counting_handler(&calls)).layer(layer.clone()))
        .route("/other", get(create_counting_handler(&calls)));
    let app = TestApp::from_router(router.layer(layer), &cache, &calls);
    for (uri, call) in [("/own", "1"), ("/other", "2")].repeat(2) {
        assert_eq!(app.get(uri).await.text(), call);
    }
}

#[tokio::test(start_paused = true)]
async fn outer_timeout_does_not_preempt_inner_stale_if_error() {
    #[cached(ttl = "1m", stale_if_error = "1h")]
    async fn page(axum::extract::State(calls): axum::extract::State<Counter>) -> &'static str {
        if calls.increment() > 1 {
            std::future::pending::<()>().await;
        }
        "page"
    }
    let (cache, calls) = (Cache::new(), Counter::default());
    // Delays the request, so that the outer deadline expires first.
    let delay = axum::middleware::map_request(async |request: Request| {
        sleep(LATENCY).await;
        request
    });
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy().tag("outer"));
    let app = TestApp::from_router(
        Router::new().route("/", get(page)).layer((layer, delay)).with_state(calls.clone()),
        &cache,
        &calls,
    );
    app.get("/").await;
    sleep(secs(61)).await;
    cache.invalidate_tag("outer").await.unwrap();
    assert_eq!(app.get("/").await.detail(), "stale-if-error");
}

#[tokio::test]
async fn first_rejection_on_annotated_route_is_labelled_and_counted() {
    #[cached(ttl = "1m")]
    async fn page(Path(_id): Path<u8>) {}
    let cache = Cache::new();
    let router =
        Router::new().route("/{id}", get(page)).layer(StampedeLayer::new(&cache).policy(create_minute_policy()));
    let reply = TestApp::from_router(router, &cache, &Counter::default()).get("/x").await;
    assert_eq!(
        (reply.status, &*reply.detail(), cache.stats().bypasses),
        (400, "inner-policy", [("inner-policy", 1)].into())
    );
}
