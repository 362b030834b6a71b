//! Expired and purged entries are released without being read.

use std::sync::Arc;

use crate::support::*;

/// Loads `key`, and reads it often enough to enter the thread cache. The result shows when the value is freed.
async fn store_value(cache: &Cache, key: &str, policy: &Policy) -> std::sync::Weak<String> {
    let load = || cache.get_or_load(key, policy, async || Ok::<_, ()>("x".repeat(1000)));
    for _ in 0..10 {
        load().await.unwrap();
    }
    Arc::downgrade(&load().await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn expired_entry_is_released_after_its_stale_window() {
    let cache = Cache::new();
    let permanent = store_value(&cache, "permanent", &Policy::forever()).await;
    let stale = store_value(&cache, "stale", &create_minute_policy().stale_if_error(secs(600))).await;
    let expired = store_value(&cache, "expired", &create_minute_policy()).await;
    let list_resident = || [&permanent, &stale, &expired].map(|value| value.strong_count() > 0);
    for (delay, expected) in [(59, [true; 3]), (60, [true, true, false]), (540, [true, true, false])] {
        sleep(secs(delay)).await;
        assert_eq!(list_resident(), expected);
    }
    sleep(secs(60)).await;
    assert_eq!((list_resident(), cache.stats().entries), ([true, false, false], 1));
}

#[tokio::test(start_paused = true)]
async fn responses_variants_and_markers_are_released() {
    let cache = Cache::new();
    let app = TestApp::with_cache(&cache, configure_vary_only, |call, _| {
        ([("vary", "accept"), ("cache-control", if call % 5 == 0 { "private" } else { "public" })], vec![0; 10_000])
    });
    for is_cleared in [false, true] {
        for accept in ["a", "b", "a", "b", "a", "b"] {
            app.send_burst(100, |key| build_request(Method::GET, &format!("/{key}"), &[("accept", accept)])).await;
        }
        assert!(cache.stats().bytes > 1_000_000);
        if is_cleared {
            cache.clear().await.unwrap();
        }
        sleep(secs(if is_cleared { 15 } else { 900 })).await;
        let stats = cache.stats();
        assert!(stats.entries == 0 && stats.bytes < 100_000, "{stats:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn purged_entry_is_released() {
    let (cache, policy) = (Cache::new(), Policy::forever());
    let retained = store_value(&cache, "retained", &policy).await;
    for is_soft in [false, true, false] {
        let purged = store_value(&cache, "purged", &policy.clone().tag("tag")).await;
        sleep(secs(3600)).await;
        if is_soft { cache.expire_tag("tag").await } else { cache.invalidate_tag("tag").await }.unwrap();
        sleep(secs(if is_soft { 60 } else { 10 })).await;
        assert_eq!((purged.strong_count(), retained.strong_count() > 0), (0, true), "soft: {is_soft}");
    }
}

#[tokio::test]
async fn entry_purged_by_another_node_is_released() {
    let redis = Redis::start();
    let (holder, purger) =
        tokio::join!(connect(build_with_long_timeout(&redis)), connect(build_with_long_timeout(&redis)));
    let retained = store_value(&holder, "retained", &Policy::forever()).await;
    let purged = store_value(&holder, "purged", &Policy::forever().tag("tag")).await;
    purger.invalidate_tag("tag").await.unwrap();
    wait_until("the value is freed", async || purged.strong_count() == 0).await;
    assert!(retained.strong_count() > 0);
}

#[tokio::test(start_paused = true)]
async fn sweeper_task_ends_with_cache() {
    let cache = Cache::new();
    store_value(&cache, "k", &create_minute_policy()).await;
    drop(cache);
    sleep(ms(1)).await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[test]
fn sweeper_restarts_on_another_runtime() {
    let cache = Cache::new();
    let build_runtime =
        || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let first = build_runtime().block_on(store_value(&cache, "first", &create_minute_policy()));
    build_runtime().block_on(async {
        sleep(secs(600)).await;
        let second = store_value(&cache, "second", &create_minute_policy()).await;
        sleep(secs(120)).await;
        assert_eq!((first.strong_count(), second.strong_count()), (0, 0));
    });
}
