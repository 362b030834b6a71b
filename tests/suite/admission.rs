//! Fixed and shared limits on concurrent origin calls, the order of their queue, and refusals.

use futures_util::future::join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower_stampede::LoadError;

use crate::support::*;

const INTERFACES: [Interface; 4] = [Interface::Layer, Interface::Attribute, Interface::Value, Interface::ValueLayer];

fn build_limited_cache(limit: usize) -> Cache {
    Cache::builder().origin_concurrency(limit).build().unwrap()
}

/// Holds one permit of `cache` for `duration`.
async fn occupy_permit(cache: &Cache, duration: Duration) {
    RecordingLoader::default().spawn_load(cache, "occupant", duration);
    sleep(ms(1)).await;
}

#[tokio::test(start_paused = true)]
async fn fixed_limit_applies_to_every_interface() {
    for interface in INTERFACES {
        let client =
            TestClient::new(interface, &build_limited_cache(4), create_minute_policy(), &MockOrigin::healthy());
        let started = Instant::now();
        let requests: Vec<_> = (0..100).map(|key| client.spawn_get(&key.to_string())).collect();
        sleep(ms(1)).await;
        let stats = client.cache.stats().origin;
        assert_eq!((client.call_count(), stats.limit, stats.in_flight, stats.queue_length), (4, 4, 4, 96));
        assert!(join_all(requests).await.into_iter().all(|result| result.unwrap().is_ok()));
        let stats = client.cache.stats().origin;
        assert_eq!((started.elapsed(), stats.in_flight, stats.queue_length), (LATENCY * 25, 0, 0), "{interface:?}");
        assert_eq!((stats.queue_wait_ms, stats.refusals), (4 * 20 * (0..25).sum::<u64>(), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn fixed_limit_applies_to_released_waiters() {
    let origin = |call: usize, _: &Request| ([("cache-control", "private")], call.to_string());
    let app = TestApp::with_cache(&build_limited_cache(5), |it| it.policy(create_minute_policy()), origin);
    let started = Instant::now();
    assert!(app.send_get_burst(51, "/").await.iter().all(|reply| reply.status == 200));
    assert_eq!((app.call_count(), started.elapsed()), (51, LATENCY * 11));
}

#[tokio::test(start_paused = true)]
async fn failed_call_releases_its_permit() {
    for failure in [OriginAction::Fail, OriginAction::Panic, OriginAction::Hang] {
        let mock_origin = MockOrigin::from_actions([failure, OriginAction::Respond(LATENCY)]);
        let client = TestClient::new(Interface::Layer, &build_limited_cache(1), create_minute_policy(), &mock_origin);
        assert!(client.get("a").await.is_err());
        assert_eq!((client.cache.stats().origin.in_flight, client.get("b").await), (0, Ok(2)));
    }
}

#[tokio::test(start_paused = true)]
async fn keys_with_most_waiters_are_admitted_first_and_refreshes_last() {
    let (cache, loader) = (build_limited_cache(1), RecordingLoader::default());
    let policy = create_exact_policy(secs(1)).stale_while_revalidate(secs(60));
    loader.load(&cache, &policy, "refresh", LATENCY).await.unwrap();
    sleep(secs(2)).await;
    occupy_permit(&cache, ms(100)).await;
    assert_eq!(*loader.load(&cache, &policy, "refresh", LATENCY).await.unwrap(), 1);
    for (key, request_count) in [("first", 1), ("second", 1), ("three", 3), ("ten", 10), ("deserted", 1)] {
        sleep(ms(1)).await;
        (0..request_count).for_each(|_| drop(loader.spawn_load(&cache, key, LATENCY)));
    }
    let cancelled: Vec<_> = (0..20).map(|_| loader.spawn_load(&cache, "deserted", LATENCY)).collect();
    sleep(ms(1)).await;
    cancelled.iter().for_each(|request| request.abort());
    sleep(secs(1)).await;
    assert_eq!(loader.list_keys()[1..], ["ten", "three", "first", "second", "deserted", "refresh"]);
}

#[tokio::test(start_paused = true)]
async fn key_with_one_waiter_does_not_starve_behind_popular_keys() {
    let (cache, loader) = (build_limited_cache(1), RecordingLoader::default());
    occupy_permit(&cache, LATENCY).await;
    let unpopular = loader.spawn_load(&cache, "unpopular", LATENCY);
    // Popular keys arrive at twice the rate at which the origin completes calls.
    for key in 0..100 {
        (0..3).for_each(|_| drop(loader.spawn_load(&cache, key, LATENCY)));
        sleep(LATENCY / 2).await;
    }
    assert!((2..=16).contains(&*unpopular.await.unwrap().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn queued_fill_is_dropped_only_when_all_its_requests_are_cancelled() {
    for interface in INTERFACES {
        let client =
            TestClient::new(interface, &build_limited_cache(1), create_minute_policy(), &MockOrigin::healthy());
        occupy_permit(&client.cache, secs(1)).await;
        let cancelled = ["dropped", "dropped", "dropped", "retained"].map(|key| client.spawn_get(key));
        let remaining = client.spawn_get("retained");
        sleep(ms(1)).await;
        assert_eq!(client.cache.stats().origin.queue_length, 2);
        cancelled.iter().for_each(|request| request.abort());
        sleep(ms(1)).await;
        assert_eq!(client.cache.stats().origin.queue_length, 1);
        assert_eq!(remaining.await.unwrap(), Ok(1));
        sleep(secs(1)).await;
        assert_eq!((client.call_count(), client.cache.stats().origin.refusals), (1, 0), "{interface:?}");
    }
}

/// Loads `outer_key`, whose loader waits for `delay` and then loads the key `inner`.
async fn load_nested(cache: &Cache, loader: &RecordingLoader, outer_key: &str, delay: Duration) -> LoadOutcome {
    let (inner_cache, loader) = (cache.clone(), loader.clone());
    let load_inner = async move || {
        sleep(delay).await;
        loader.load(&inner_cache, &create_minute_policy(), "inner", LATENCY).await.map(|call| *call).map_err(drop)
    };
    cache.get_or_load(outer_key, &create_minute_policy(), load_inner).await
}

#[tokio::test(start_paused = true)]
async fn nested_fill_runs_on_permit_of_its_parent() {
    let (cache, loader, started) = (build_limited_cache(1), RecordingLoader::default(), Instant::now());
    let results = tokio::join!(load_nested(&cache, &loader, "a", LATENCY), load_nested(&cache, &loader, "b", LATENCY));
    assert_eq!((*results.0.unwrap(), *results.1.unwrap(), started.elapsed()), (1, 1, LATENCY * 3));
    assert_eq!(cache.stats().origin.in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn nested_waiter_starts_queued_flight() {
    let (cache, loader, started) = (build_limited_cache(1), RecordingLoader::default(), Instant::now());
    let load_directly = async {
        sleep(ms(1)).await;
        loader.spawn_load(&cache, "inner", LATENCY).await.unwrap()
    };
    let (nested, direct) = tokio::join!(load_nested(&cache, &loader, "outer", LATENCY), load_directly);
    assert_eq!((*nested.unwrap(), *direct.unwrap(), started.elapsed()), (1, 1, LATENCY * 2));
    assert_eq!(cache.stats().origin.in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn handler_loads_value_at_limit_of_one() {
    let cache = build_limited_cache(1);
    let value_cache = cache.clone();
    let handler = async move || {
        let loader = RecordingLoader::default();
        load_nested(&value_cache, &loader, "outer", LATENCY).await.unwrap().to_string()
    };
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy());
    let app = TestApp::serve(Router::new().route("/{key}", get(handler)).layer(layer));
    let replies = app.send_burst(20, |n| build_request(Method::GET, &format!("/{n}"), &[])).await;
    assert!(replies.iter().all(|reply| reply.text() == "1"));
}

fn build_cache_with_short_queue_timeout() -> Cache {
    Cache::builder().origin_concurrency(1).queue_timeout(secs(1)).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn refused_request_gets_503_with_retry_after() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let cache = build_cache_with_short_queue_timeout();
    let app = TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), |_, _| "page");
    occupy_permit(&cache, ms(1500)).await;
    let started = Instant::now();
    for reply in app.send_get_burst(10, "/").await {
        assert_eq!((reply.status, &*reply.detail()), (503, "overloaded"));
        assert!((1..=5).contains(&reply.header("retry-after").parse::<u8>().unwrap()));
    }
    let stats = cache.stats();
    assert_eq!((started.elapsed(), app.call_count()), (secs(1), 0));
    assert_eq!((stats.origin.refusals, stats.bypasses["overloaded"], stats.origin_failures), (1, 10, 0));
    let text = recorder.handle().render();
    for line in ["stampede_origin_limit 1\n", "stampede_origin_queue_length 0\n", "stampede_origin_refusals_total{"] {
        assert!(text.contains(line), "{line} is missing from\n{text}");
    }
    assert_eq!(app.get("/").await.text(), "page", "a refusal must not be stored or start a backoff");
}

#[tokio::test(start_paused = true)]
async fn refused_load_returns_overloaded() {
    let (cache, loader) = (build_cache_with_short_queue_timeout(), RecordingLoader::default());
    occupy_permit(&cache, secs(5)).await;
    for result in join_all((0..3).map(|_| loader.spawn_load(&cache, "k", LATENCY))).await {
        assert!(matches!(result.unwrap(), Err(LoadError::Overloaded)));
    }
    assert!(loader.list_keys().is_empty());
}

#[tokio::test(start_paused = true)]
async fn refused_request_gets_stale_entry_unless_it_is_purged() {
    for interface in INTERFACES {
        let (cache, policy) = (build_cache_with_short_queue_timeout(), create_minute_policy().stale_if_error(secs(60)));
        let client = TestClient::new(interface, &cache, policy, &MockOrigin::healthy());
        client.get("a").await.unwrap();
        sleep(secs(61)).await;
        occupy_permit(&cache, secs(5)).await;
        assert_eq!(client.send_burst(10, "a").await, vec![Ok(1); 10]);
        client.invalidate("a").await;
        assert!(client.get("a").await.is_err());
        assert_eq!((client.call_count(), cache.stats().origin.refusals), (1, 2), "{interface:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn lower_of_node_limit_and_shared_limit_applies_without_redis() {
    for (node_limit, shared_limit) in [(3, 5), (5, 3)] {
        let cache =
            Cache::builder().origin_concurrency(node_limit).shared_origin_concurrency(shared_limit).build().unwrap();
        let loader = RecordingLoader::default();
        join_loads((0..20).map(|key| loader.spawn_load(&cache, key, LATENCY))).await;
        assert_eq!(loader.gauge.take_peak(), 3);
    }
}

/// Returns once the limit is divided among the nodes, and each has a share.
async fn start_sharing_nodes(redis: &Redis, node_count: usize, limit: usize) -> Vec<Cache> {
    let build_node = || build_with_long_timeout(redis).shared_origin_concurrency(limit).queue_timeout(secs(60));
    let nodes = join_all((0..node_count).map(|_| connect(build_node()))).await;
    wait_until("each node has an equal share", async || {
        nodes.iter().all(|node| node.stats().origin.limit as usize == (limit / node_count).max(1))
    })
    .await;
    nodes
}

#[tokio::test]
async fn shared_limit_bounds_calls_of_all_nodes_and_follows_demand() {
    let (redis, loader) = (Redis::start(), RecordingLoader::default());
    let nodes = start_sharing_nodes(&redis, 3, 12).await;
    let backlog: Vec<_> = (0..2000).map(|key| loader.spawn_load(&nodes[0], key, ms(200))).collect();
    wait_until("the busy node has most of the limit", async || loader.gauge.current() >= 9).await;
    join_loads((0..40).map(|key| loader.spawn_load(&nodes[1 + key % 2], format!("other {key}"), ms(50)))).await;
    backlog.iter().for_each(|request| request.abort());
    let peak = loader.gauge.take_peak();
    assert!(peak <= 12, "{peak} concurrent calls");
}

#[tokio::test]
async fn node_with_more_peers_than_shared_limit_is_admitted() {
    let (redis, loader) = (Redis::start(), RecordingLoader::default());
    let nodes = start_sharing_nodes(&redis, 3, 2).await;
    join_loads((0..30).map(|key| loader.spawn_load(&nodes[key % 3], key, LATENCY))).await;
    assert!(loader.gauge.take_peak() <= 3);
}

#[tokio::test]
async fn node_keeps_its_share_while_redis_is_stopped() {
    let (mut redis, loader) = (Redis::start(), RecordingLoader::default());
    let nodes = start_sharing_nodes(&redis, 2, 8).await;
    redis.process.kill();
    wait_until("Redis is down", async || nodes.iter().all(|node| node.stats().redis == RedisState::Down)).await;
    join_loads((0..40).map(|key| loader.spawn_load(&nodes[key % 2], key, ms(100)))).await;
    assert_eq!(loader.gauge.take_peak(), 8);

    let new_node = build_with_redis(&redis).shared_origin_concurrency(8).build().unwrap();
    join_loads((0..10).map(|key| loader.spawn_load(&new_node, key, ms(100)))).await;
    assert_eq!(loader.gauge.take_peak(), 2, "a node that never connected must use a quarter of the limit");
}

#[tokio::test]
async fn queued_calls_for_one_key_coalesce_across_nodes() {
    let (redis, loader) = (Redis::start(), RecordingLoader::default());
    let nodes = join_all((0..3).map(|_| connect(build_with_long_timeout(&redis).origin_concurrency(1)))).await;
    join_loads((0..60).map(|n| loader.spawn_load(&nodes[n % 3], n / 3, LATENCY))).await;
    assert_eq!(loader.list_keys().len(), 20);
}

#[tokio::test]
async fn shutdown_releases_share_of_shared_limit() {
    let redis = Redis::start();
    start_sharing_nodes(&redis, 1, 8).await[0].shutdown().await.unwrap();
    assert_eq!(redis.run_command(&["STRLEN", &redis.list_keys("*quota*")[0]]), "0");
    start_sharing_nodes(&redis, 1, 8).await;
}
