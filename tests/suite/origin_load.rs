//! With default settings, a cold cache does not overload the origin, and a healthy origin is not throttled.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::{sync::Semaphore, task::JoinHandle, time::timeout};

use crate::support::*;

const CLIENT_TIMEOUT: Duration = secs(2);

/// `/cached/{key}` and `/uncached` share a pool of 16 connections with queries of [`LATENCY`].
fn build_pooled_app(cache: &Cache) -> (TestApp, ConcurrencyGauge) {
    let (pool, gauge) = (Arc::new(Semaphore::new(16)), ConcurrencyGauge::default());
    let run_query = async move || {
        let _connection = pool.acquire().await.unwrap();
        sleep(LATENCY).await;
    };
    let (cached_query, cached_gauge) = (run_query.clone(), gauge.clone());
    let router = Router::new()
        .route("/cached/{key}", get(async move || cached_gauge.track_call(cached_query()).await))
        .layer(StampedeLayer::new(cache).policy(create_exact_policy(secs(3600))))
        .route("/uncached", get(run_query));
    (TestApp::from_router(router, cache, &Counter::default()), gauge)
}

/// The task returns whether the request succeeded within [`CLIENT_TIMEOUT`].
fn spawn_client(app: &TestApp, uri: String) -> JoinHandle<bool> {
    let app = app.clone();
    tokio::spawn(async move { timeout(CLIENT_TIMEOUT, app.get(&uri)).await.is_ok_and(|reply| reply.status == 200) })
}

async fn count_successes(clients: Vec<JoinHandle<bool>>) -> usize {
    join_all(clients).await.into_iter().filter(|result| *result.as_ref().unwrap()).count()
}

/// Requests 15,000 keys at 3,000 a second, and the uncached route 50 times a second. Returns both sets of clients.
async fn generate_load(app: &TestApp) -> [Vec<JoinHandle<bool>>; 2] {
    let (mut cached, mut uncached) = (Vec::new(), Vec::new());
    for tick in 0..5000 {
        cached.extend((0..3).map(|n| spawn_client(app, format!("/cached/{}", tick * 3 + n))));
        uncached.extend((tick % 20 == 0).then(|| spawn_client(app, "/uncached".into())));
        sleep(ms(1)).await;
    }
    [cached, uncached]
}

#[tokio::test(start_paused = true)]
async fn cold_start_and_clear_leave_pool_usable_for_uncached_route() {
    let (app, gauge) = build_pooled_app(&Cache::new());
    for phase in ["cold start", "clear"] {
        let [cached, uncached] = generate_load(&app).await;
        assert_eq!(count_successes(uncached).await, 250, "{phase}");
        // The pool completes 4,000 queries in 5 s.
        let (success_count, peak) = (count_successes(cached).await, gauge.take_peak());
        assert!(success_count >= 3000 && peak <= 256, "{phase}: {success_count} successes, {peak} concurrent calls");
        app.cache.clear().await.unwrap();
    }
}

#[tokio::test]
async fn redis_outage_longer_than_memory_ttl_leaves_pool_usable_for_uncached_route() {
    let mut redis = Redis::start();
    let (app, _) = build_pooled_app(&connect(build_with_long_timeout(&redis).memory_ttl(secs(15))).await);
    app.send_burst(100, |key| build_request(Method::GET, &format!("/cached/{key}"), &[])).await;
    redis.process.kill();
    wait_until("Redis is down", async || app.cache.stats().redis == RedisState::Down).await;
    tokio::time::pause();
    sleep(secs(16)).await;
    let [_, uncached] = generate_load(&app).await;
    assert_eq!((count_successes(uncached).await, app.cache.stats().memory_hits), (250, 0));
}

#[tokio::test(start_paused = true)]
async fn pool_is_free_once_clients_leave() {
    let (app, gauge) = build_pooled_app(&Cache::new());
    generate_load(&app).await.iter().flatten().for_each(JoinHandle::abort);
    sleep(ms(1)).await;
    assert_eq!(app.cache.stats().origin.queue_length, 0);
    sleep(LATENCY * 10).await;
    let started = Instant::now();
    app.get("/uncached").await;
    assert_eq!((gauge.current(), started.elapsed()), (0, LATENCY));
}

#[tokio::test(start_paused = true)]
async fn healthy_origin_is_not_throttled() {
    for latency in [ms(200), secs(2)] {
        let cache = Cache::new();
        let router = Router::new()
            .route("/slow/{key}", get(move || sleep(latency)))
            .route("/fast/{key}", get(|| sleep(ms(1))))
            .layer(StampedeLayer::new(&cache).policy(create_minute_policy()));
        let (app, started) = (TestApp::serve(router), Instant::now());
        let send_fast_requests = async {
            for key in 0..200 {
                let started = Instant::now();
                app.get(&format!("/fast/{key}")).await;
                assert_eq!(started.elapsed(), ms(1));
            }
        };
        let slow_burst = app.send_burst(5000, |key| build_request(Method::GET, &format!("/slow/{key}"), &[]));
        let (replies, ()) = tokio::join!(slow_burst, send_fast_requests);
        assert!(replies.iter().all(|reply| reply.status == 200));
        assert!(started.elapsed() <= latency * 10, "{:?} at a latency of {latency:?}", started.elapsed());
        assert_eq!(cache.stats().origin.refusals, 0);
    }
}

#[tokio::test]
async fn redis_restart_causes_no_miss_for_entries_in_memory() {
    let (mut redis, (logs, _guard)) = (Redis::start(), Logs::capture());
    let cache = connect(build_with_long_timeout(&redis).memory_ttl(secs(600))).await;
    let app = TestApp::with_cache(&cache, |it| it.policy(create_exact_policy(secs(3600))), |call, _| call.to_string());
    let request_keys = || app.send_burst(200, |key| build_request(Method::GET, &format!("/{key}"), &[]));
    request_keys().await;
    wait_for_records(&redis, 200).await;
    redis.run_command(&["SAVE"]);
    redis.restart();
    wait_until("the loss is detected", async || logs.count_matches("lost its purge log") > 0).await;
    assert!(request_keys().await.iter().all(|reply| reply.detail() == "memory"));
}

#[tokio::test]
async fn oversized_value_is_loaded_once_on_each_node() {
    let (redis, calls) = (Redis::start(), [Counter::default(), Counter::default()]);
    let nodes = join_all((0..2).map(|_| connect(build_with_long_timeout(&redis).memory_bytes(1 << 20)))).await;
    let load = async |node: usize| {
        let calls = calls[node].clone();
        let loader = async move || {
            calls.increment();
            sleep(ms(300)).await;
            Ok::<_, ()>("x".repeat(1 << 20))
        };
        nodes[node].get_or_load("k", &create_minute_policy(), loader).await.unwrap().len()
    };
    for round in 1..=2 {
        assert_eq!(join_all((0..100).map(|n| load(n % 2))).await, [1 << 20; 100]);
        assert_eq!(calls.each_ref().map(Counter::get), [round; 2]);
    }
}
