//! One cache on several runtimes, which may be idle or shut down.

use std::convert::Infallible;

use tokio::runtime::{Builder, Runtime};

use crate::support::*;

fn build_runtime(is_paused: bool) -> Runtime {
    Builder::new_current_thread().enable_all().start_paused(is_paused).build().unwrap()
}

async fn load_value(cache: &Cache, policy: &Policy, latency: Duration, value: u8) -> u8 {
    let loader = async move || {
        sleep(latency).await;
        Ok::<_, Infallible>(value)
    };
    *cache.get_or_load("k", policy, loader).await.unwrap()
}

#[test]
fn refresh_on_idle_runtime_does_not_block_requests() {
    let (cache, idle, policy) =
        (Cache::new(), build_runtime(true), create_minute_policy().stale_while_revalidate(secs(1)));
    idle.block_on(async {
        load_value(&cache, &policy, LATENCY, 1).await;
        sleep(secs(60)).await;
        assert_eq!(load_value(&cache, &policy, LATENCY, 2).await, 1);
    });
    build_runtime(true).block_on(async {
        sleep(secs(70)).await;
        assert_eq!(tokio::time::timeout(secs(1), load_value(&cache, &policy, LATENCY, 3)).await, Ok(3));
    });
}

#[test]
fn waiter_takes_over_fill_from_idle_runtime() {
    let (cache, idle, policy) = (Cache::new(), build_runtime(true), create_minute_policy());
    idle.block_on(async { tokio::time::timeout(secs(1), load_value(&cache, &policy, secs(2), 1)).await.unwrap_err() });
    build_runtime(true).block_on(async {
        // The deadline belongs to the fill, so cancelled waiters do not extend it.
        tokio::time::timeout(secs(20), load_value(&cache, &policy, LATENCY, 1)).await.unwrap_err();
        let waiters = futures_util::future::join_all((2..10).map(|value| load_value(&cache, &policy, LATENCY, value)));
        let values = tokio::time::timeout(secs(13), waiters).await.unwrap();
        assert!(values.iter().all(|&value| value == values[0]), "{values:?}");
    });
}

#[test]
fn redis_reconnects_after_original_runtime_shuts_down() {
    let redis = Redis::start();
    let cache = build_runtime(false).block_on(connect(build_with_long_timeout(&redis)));
    build_runtime(false).block_on(async {
        load_value(&cache, &create_minute_policy(), LATENCY, 1).await;
        wait_for_records(&redis, 1).await;
    });
    build_runtime(false).block_on(cache.clear()).unwrap();
}
