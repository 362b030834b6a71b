//! Invalid settings and resource limits. The crate's `tests/memory.rs` measures the actual heap.

use std::sync::Arc;

use crate::support::*;

#[test]
fn config_error_names_setting_and_redacts_password() {
    let builder = Cache::builder;
    let cases = [
        (builder().redis("127.0.0.1:6379", "shop"), "redis URL"),
        (builder().redis("http://:hunter2@127.0.0.1", "shop"), "redis URL"),
        (builder().redis("redis://:hunter2@127.0.0.1:port", "shop"), "redis URL"),
        (builder().redis("redis://:hunter2@127.0.0.1/db", "shop"), "redis URL"),
        (builder().redis("redis://user:12/hunter2@127.0.0.1", "shop"), "redis URL"),
        (builder().redis("redis-cluster://a?node=:hunter2@b", "shop"), "redis URL"),
        (builder().redis("redis://", "shop"), "redis URL"),
        (builder().redis("redis-sentinel://:hunter2@127.0.0.1", "shop"), "redis URL"),
        (builder().redis("redis://:hunter2@127.0.0.1", ""), "redis namespace"),
        (builder().redis("redis://127.0.0.1", "{shop}"), "redis namespace"),
        (builder().memory_bytes(1 << 20).max_body_bytes(2 << 20), "max_body_bytes"),
        (builder().memory_bytes(0), "memory_bytes"),
        (builder().origin_timeout(Duration::ZERO), "origin_timeout"),
        (builder().origin_concurrency(0), "origin_concurrency"),
        (builder().shared_origin_concurrency(0), "shared_origin_concurrency"),
        (builder().memory_ttl(Duration::ZERO), "memory_ttl"),
        (builder().credential_header("not a name"), "credential_header"),
    ];
    for (builder, setting) in cases {
        let debug_output = format!("{builder:?}");
        let error = builder.build().unwrap_err();
        assert_eq!(error.setting(), setting);
        assert!(!format!("{error} {error:?} {debug_output}").contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn maximum_settings_do_not_overflow() {
    let redis = Redis::start();
    let max_duration = Duration::MAX;
    let builder = build_with_redis(&redis)
        .memory_bytes(usize::MAX)
        .origin_timeout(max_duration)
        .stream_timeout(max_duration)
        .queue_timeout(max_duration)
        .origin_concurrency(usize::MAX)
        .shared_origin_concurrency(usize::MAX)
        .memory_ttl(max_duration)
        .redis_timeout(max_duration);
    let policy = Policy::ttl(max_duration)
        .jitter(10.0..=10.0)
        .early_refresh(f64::MAX)
        .stale_while_revalidate(max_duration)
        .stale_if_error(max_duration)
        .soft_timeout(max_duration);
    let app = TestApp::with_cache(
        &connect(builder).await,
        |it| it.policy(policy),
        |call, _| (tower_stampede::MaxTtl(Duration::MAX), call.to_string()),
    );
    for _ in 0..5 {
        assert_eq!(app.get("/").await.text(), "1");
    }
}

#[tokio::test(start_paused = true)]
async fn oversized_key_or_too_many_tags_is_not_cached() {
    let app = TestApp::new(create_minute_policy(), |_, request| {
        (Tags::new((0..request.uri().path().len() - 1).map(|n| n.to_string())), "page")
    });
    let path = |length| format!("/{}", "x".repeat(length));
    assert_eq!(app.get(&path(20_000)).await.detail(), "key-too-long");
    assert_eq!(app.get(&path(1100)).await.detail(), "too-many-tags");
    assert_eq!(app.get(&path(1100)).await.detail(), "too-many-tags");
    assert_eq!(app.get(&path(1024)).await.cache_status(), "fwd=miss; stored");
}

#[tokio::test(start_paused = true)]
async fn body_of_max_body_bytes_is_stored() {
    for (memory, limit) in [(1 << 20, 3 << 18), (8 << 20, 2 << 20), (64 << 20, 4 << 20), (256 << 20, 4 << 20)] {
        let cache = Cache::builder().memory_bytes(memory).max_body_bytes(limit).build().unwrap();
        let app = TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), move |_, _| vec![0; limit]);
        for key in ["/a", "/b", "/c"] {
            app.get(key).await;
            assert_eq!(app.get(key).await.detail(), "memory", "{limit} of {memory}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn accounted_bytes_stay_within_budget_and_hot_key_survives_flood() {
    const BUDGET: usize = 1 << 20;
    let cache = Cache::builder().memory_bytes(BUDGET).build().unwrap();
    let app = TestApp::with_cache(
        &cache,
        |it| it.policy(create_exact_policy(secs(3600))),
        |call, request| {
            let control = if call % 3 == 0 { "private" } else { "public" };
            (Tags::new([request.uri().path()]), [("cache-control", control)], format!("{call:1000}"))
        },
    );
    let hot = app.get("/hot").await.body;
    for round in 0..200 {
        for _ in 0..3 {
            app.send_burst(30, |n| build_request(Method::GET, &format!("/{round}/{n}"), &[])).await;
        }
        cache.invalidate_tags((0..50).map(|n| format!("{round}:{n}"))).await.unwrap();
        assert!(app.send_get_burst(50, "/hot").await.iter().all(|reply| reply.body == hot), "round {round}");
        assert!(cache.stats().bytes <= BUDGET as u64);
    }
    assert!(cache.stats().evictions > 3000);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 1, "only the sweeper may remain");
}

#[tokio::test(start_paused = true)]
async fn buffering_for_stalled_clients_is_bounded() {
    let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
    let produced = Counter::default();
    let counter = produced.clone();
    let app = TestApp::with_cache(
        &cache,
        |it| it.policy(create_minute_policy()),
        move |_, _| {
            let counter = counter.clone();
            create_slow_body((0..100).map(move |_| counter.increment()).map(|_| vec![0; 1000]), ms(1))
        },
    );
    let open = |n| app.send_streaming(build_request(Method::GET, &format!("/{n}"), &[]));
    let unread = futures_util::future::join_all((0..200).map(open)).await;
    sleep(secs(10)).await;
    // Half the budget, and two chunks of each body beyond it.
    assert!(produced.get() <= 512 + 2 * 200, "{} chunks were buffered", produced.get());
    for response in unread {
        assert_eq!(Reply::read(response).await.body.len(), 100_000);
    }
    app.get("/later").await;
    assert_eq!(app.get("/later").await.detail(), "memory");
}

#[tokio::test(start_paused = true)]
async fn background_refreshes_are_bounded() {
    let mock_origin =
        MockOrigin::new(|call| if call <= 2000 { OriginAction::Respond(LATENCY) } else { OriginAction::Hang });
    let client = TestClient::new(
        Interface::Value,
        &Cache::new(),
        create_exact_policy(secs(1)).stale_while_revalidate(secs(999)),
        &mock_origin,
    );
    for _ in 0..2 {
        futures_util::future::try_join_all((0..2000).map(|key| client.spawn_get(&key.to_string()))).await.unwrap();
        sleep(secs(2)).await;
    }
    assert_eq!(client.call_count(), 2000 + 1024);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn invalidation_applies_to_all_thread_caches_immediately() {
    let (cache, source_version) = (Cache::new(), Counter::default());
    let purged_version = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let read = |_| {
        let (cache, source_version, purged_version) =
            (cache.clone(), source_version.clone(), Arc::clone(&purged_version));
        tokio::spawn(async move {
            let policy = create_minute_policy();
            while source_version.get() < 300 {
                let (min_version, source_version) =
                    (purged_version.load(std::sync::atomic::Ordering::SeqCst), source_version.clone());
                assert!(
                    *cache.get_or_load("k", &policy, async move || Ok::<_, ()>(source_version.get())).await.unwrap()
                        >= min_version
                );
                tokio::task::coop::consume_budget().await;
            }
        })
    };
    let readers: Vec<_> = (0..3).map(read).collect();
    for _ in 0..300 {
        let version = source_version.increment();
        cache.invalidate_key("k").await.unwrap();
        purged_version.store(version, std::sync::atomic::Ordering::SeqCst);
        sleep(ms(1)).await;
    }
    futures_util::future::try_join_all(readers).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn key_size_counts_against_budget_for_entries_and_markers() {
    for control in ["public", "private"] {
        let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
        let app = TestApp::with_cache(
            &cache,
            |it| it.policy(create_minute_policy()),
            move |_, _| [("cache-control", control)],
        );
        app.send_burst(500, |n| build_request(Method::GET, &format!("/{n:010000}"), &[])).await;
        assert!((50..100).contains(&cache.stats().entries), "{control}: {:?}", cache.stats());
    }
}

#[tokio::test(start_paused = true)]
async fn response_with_too_many_header_lines_is_not_cached() {
    for (lines, detail) in [(1024, ""), (1025, "too-large")] {
        let app =
            TestApp::with_counting_origin(create_minute_policy(), 200, &vec![("content-type", "text/plain"); lines]);
        assert_eq!(app.get("/").await.detail(), detail);
    }
}
