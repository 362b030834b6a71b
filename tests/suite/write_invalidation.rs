//! A write purges its URL on every node, unless no node caches its route.

use axum::routing::post;

use crate::support::*;

/// Caches `/products/{id}`. `/events/{id}` accepts only writes, and `/import` responds with a `Location`.
fn build_shop(cache: &Cache, calls: &Counter) -> TestApp {
    let counter = calls.clone();
    let router = Router::new()
        .route("/products/{id}", get(async move || counter.increment().to_string()).post(async || ()))
        .route("/events/{id}", post(async || ()))
        .route("/import", post(async || (StatusCode::CREATED, [("location", "/products/1")])))
        .layer(StampedeLayer::new(cache).policy(create_exact_policy(secs(3600))));
    TestApp::from_router(router, cache, calls)
}

async fn start_shop(builder: CacheBuilder, calls: &Counter) -> TestApp {
    build_shop(&connect(builder).await, calls)
}

async fn send_write(app: &TestApp, uri: &str) {
    assert!(app.send(build_request(Method::POST, uri, &[])).await.status < 300);
}

async fn send_unrelated_writes(app: &TestApp, count: usize) {
    for id in 0..count {
        send_write(app, &format!("/events/{id}")).await;
        tokio::task::coop::consume_budget().await;
    }
}

/// Returns once `receiver` has applied everything that `sender` added to the purge log.
async fn wait_for_purges(sender: &TestApp, receiver: &TestApp) {
    let (loader, policy) = (RecordingLoader::default(), create_minute_policy());
    let load = async || *loader.load(&receiver.cache, &policy, "barrier", Duration::ZERO).await.unwrap();
    receiver.cache.invalidate_key("barrier").await.unwrap();
    load().await;
    sender.cache.invalidate_key("barrier").await.unwrap();
    wait_until("the purge arrives", async || load().await > 1).await;
}

#[tokio::test(start_paused = true)]
async fn unrelated_writes_remove_no_entry_in_memory() {
    // The purge index of this cache has 512 records.
    let app = build_shop(&Cache::builder().memory_bytes(1 << 20).build().unwrap(), &Counter::default());
    app.get("/products/1").await;
    send_unrelated_writes(&app, 5000).await;
    assert_eq!((&*app.get("/products/1").await.detail(), app.cache.stats().purges), ("memory", 0));
    send_write(&app, "/products/1").await;
    assert_eq!(app.get("/products/1").await.text(), "2");
}

#[tokio::test]
async fn unrelated_writes_remove_no_entry_on_connected_or_new_node() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let build_node = || build_with_long_timeout(&redis).memory_bytes(1 << 20).memory_ttl(secs(600));
    let (writer, reader) = (start_shop(build_node(), &calls).await, start_shop(build_node(), &calls).await);
    assert_eq!([writer.get("/products/1").await.text(), reader.get("/products/2").await.text()], ["1", "2"]);
    wait_for_records(&redis, 2).await;
    send_unrelated_writes(&writer, 10_000).await;
    wait_for_purges(&writer, &reader).await;
    let log_length: usize = redis.run_command(&["ZCARD", "test:purges"]).parse().unwrap();
    assert!(log_length < 200, "{log_length} purges in the log");
    for node in [writer, reader, start_shop(build_node(), &calls).await] {
        assert_eq!([node.get("/products/1").await.text(), node.get("/products/2").await.text()], ["1", "2"]);
    }
}

/// Returns a node that connects as the user `cut`, and one that connects as the default user.
async fn start_separable_nodes(redis: &Redis, calls: &Counter) -> [TestApp; 2] {
    redis.run_command(&["ACL", "SETUSER", "cut", "on", ">pw", "~*", "&*", "+@all"]);
    let build_node = || build_with_long_timeout(redis).memory_ttl(secs(600));
    let url = redis.url().replace("//", "//cut:pw@");
    [start_shop(build_node().redis(url, "test"), calls).await, start_shop(build_node(), calls).await]
}

async fn set_connectivity(redis: &Redis, node: &TestApp, is_connected: bool) {
    redis.run_command(&["ACL", "SETUSER", "cut", if is_connected { "on" } else { "off" }]);
    if !is_connected {
        redis.run_command(&["CLIENT", "KILL", "USER", "cut"]);
    }
    let expected = if is_connected { RedisState::Up } else { RedisState::Down };
    wait_until(&format!("Redis is {expected:?}"), async || node.cache.stats().redis == expected).await;
}

#[tokio::test]
async fn unrelated_writes_on_disconnected_node_remove_no_entry() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let [writer, reader] = start_separable_nodes(&redis, &calls).await;
    assert_eq!([writer.get("/products/1").await.text(), reader.get("/products/2").await.text()], ["1", "2"]);
    wait_for_records(&redis, 2).await;
    set_connectivity(&redis, &writer, false).await;
    send_unrelated_writes(&writer, 5100).await;
    set_connectivity(&redis, &writer, true).await;
    wait_for_purges(&writer, &reader).await;
    for node in [writer, reader] {
        assert_eq!([node.get("/products/1").await.text(), node.get("/products/2").await.text()], ["1", "2"]);
    }
}

#[tokio::test]
async fn write_skipped_by_disconnected_node_is_purged_after_reconnection() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let [writer, reader] = start_separable_nodes(&redis, &calls).await;
    set_connectivity(&redis, &writer, false).await;
    assert_eq!(reader.get("/products/1").await.text(), "1");
    send_unrelated_writes(&writer, 200).await;
    send_write(&writer, "/products/1").await;
    set_connectivity(&redis, &writer, true).await;
    wait_until("the purge arrives", async || reader.get("/products/1").await.text() == "2").await;
}

#[tokio::test]
async fn node_that_never_served_get_purges_cached_route_on_every_node() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let start_node = || start_shop(build_with_long_timeout(&redis).memory_ttl(secs(600)), &calls);
    let (early_writer, reader) = (start_node().await, start_node().await);
    assert_eq!([reader.get("/products/2").await.text(), reader.get("/products/1").await.text()], ["1", "2"]);
    wait_for_purges(&reader, &early_writer).await;
    for writer in [early_writer, start_node().await] {
        // These use up the purges that a node sends for undeclared routes.
        send_unrelated_writes(&writer, 200).await;
        for uri in ["/products/1", "/products/%31", "/import"] {
            let expected = (calls.get() + 1).to_string();
            send_write(&writer, uri).await;
            wait_until("the purge arrives", async || reader.get("/products/1").await.text() == expected).await;
            assert_eq!(reader.get("/products/2").await.text(), "1");
        }
    }
}

#[tokio::test]
async fn route_declarations_survive_loss_of_purge_log() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let start_node = || start_shop(build_with_long_timeout(&redis).memory_ttl(secs(600)), &calls);
    let reader = start_node().await;
    reader.get("/products/1").await;
    wait_for_records(&redis, 1).await;
    redis.run_command(&["FLUSHALL"]);
    let writer = start_node().await;
    send_unrelated_writes(&writer, 200).await;
    send_write(&writer, "/products/1").await;
    wait_until("the purge arrives", async || reader.get("/products/1").await.text() == "2").await;
}

#[tokio::test(start_paused = true)]
async fn write_purges_any_path_shape_without_route_patterns() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[]);
    let long_path = "/segment".repeat(40);
    let paths = ["/", "//", "/a", "/a/", "/v2/items/7", "/a%2Fb", "/1/2/3/4/5/6/7", &long_path].map(String::from);
    // More distinct classes than a node declares individually.
    let generated = (0..1200).map(|n: usize| format!("/{}/1", format!("{n:b}").replace('0', "a").replace('1', "b")));
    for path in paths.into_iter().chain(generated) {
        app.get(&path).await;
        assert_eq!(app.get(&path).await.detail(), "memory", "{path}");
        send_write(&app, &path).await;
        assert_eq!(app.get(&path).await.cache_status(), "fwd=miss; stored", "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn invalidate_on_write_can_be_disabled() {
    let app = build_shop(&Cache::builder().invalidate_on_write(false).build().unwrap(), &Counter::default());
    app.get("/products/1").await;
    send_write(&app, "/products/1").await;
    send_write(&app, "/import").await;
    assert_eq!(app.get("/products/1").await.text(), "1");
    app.cache.invalidate_path("/products/1").await.unwrap();
    assert_eq!(app.get("/products/1").await.text(), "2");
}

#[tokio::test]
async fn hot_record_outlives_horizon_of_purge_log() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let node = start_shop(build_with_long_timeout(&redis).memory_ttl(secs(2)), &calls).await;
    assert_eq!([node.get("/products/hot").await.text(), node.get("/products/idle").await.text()], ["1", "2"]);
    // The log retains 100,000 purges.
    for half in 0..2 {
        for batch in 0..11 {
            node.cache.invalidate_tags((0..5000).map(|n| format!("{half}:{batch}:{n}"))).await.unwrap();
        }
        redis.run_command(&["CONFIG", "RESETSTAT"]);
        // One `SET` acquires the lease, and one writes the record.
        wait_until("the record is rewritten", async || {
            assert_eq!(node.get("/products/hot").await.text(), "1");
            redis.count_calls("set") >= 2
        })
        .await;
    }
    let new_node = start_shop(build_with_long_timeout(&redis), &calls).await;
    assert_eq!([new_node.get("/products/hot").await.text(), new_node.get("/products/idle").await.text()], ["1", "3"]);
}
