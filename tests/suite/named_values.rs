//! The operations of `Values` and `LocalValues` on one key.

use std::{error::Error, future::pending, io, sync::Arc};

use futures_util::future::join_all;
use tokio::{join, sync::Notify, time::timeout};
use tower_stampede::{CacheError, LoadError, Values};

use crate::support::*;

tokio::task_local!(static REQUEST_ID: usize);

#[derive(Debug, PartialEq)]
enum AppError {
    Query(usize),
    Cache(CacheError),
}

impl From<CacheError> for AppError {
    fn from(error: CacheError) -> Self {
        Self::Cache(error)
    }
}

async fn load_forever(numbers: &Numbers, id: u64) -> Result<Arc<usize>, CacheError> {
    numbers.get_or_load(&id, async || pending().await).await
}

#[tokio::test(start_paused = true)]
async fn burst_loads_once_and_is_counted_by_name() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let (numbers, others) = (create_numbers(&cache), cache.values("others", create_minute_policy()));
    assert_eq!(join_all((0..50).map(|_| load_number(&numbers, 1, &calls))).await, [1; 50]);
    assert_eq!(load_number(&create_numbers(&cache), 1, &calls).await, 1);
    assert_eq!(load_number(&others, 1, &calls).await, 2);
    let stats = cache.stats();
    let counts = ["numbers", "others"].map(|name| stats.values[name]);
    let counts = counts.map(|it| (it.misses, it.collapsed, it.memory_hits, it.origin_calls));
    assert_eq!(counts, [(1, 49, 1, 1), (1, 0, 0, 1)]);
    assert_eq!((stats.misses, stats.collapsed, stats.memory_hits, stats.origin_calls), (2, 49, 1, 2));
}

#[tokio::test(start_paused = true)]
async fn borrowed_loader_sees_task_locals() {
    let numbers = create_numbers(&Cache::new());
    let load = numbers.get_or_load(&1, async || Ok::<_, CacheError>(REQUEST_ID.get()));
    assert_eq!(*REQUEST_ID.scope(7, load).await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn wrap_fill_carries_task_local_into_spawned_fill() {
    let builder = Cache::builder().wrap_fill(|fill| REQUEST_ID.scope(REQUEST_ID.try_get().unwrap_or(0), fill));
    let cache = builder.build().unwrap();
    let numbers = create_numbers(&cache);
    let load = numbers.get_or_load_owned(&1, || async { Ok::<_, CacheError>(REQUEST_ID.get()) });
    assert_eq!(*REQUEST_ID.scope(7, load).await.unwrap(), 7);
    let app = TestApp::with_cache(&cache, configure_vary_only, |_, _| REQUEST_ID.get().to_string());
    assert_eq!(REQUEST_ID.scope(8, app.get("/")).await.text(), "8");
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_from_cancelled_caller() {
    let (numbers, calls, start) = (create_numbers(&Cache::new()), Counter::default(), Instant::now());
    let waiters = async {
        sleep(ms(1)).await;
        join_all((0..10).map(|_| load_number(&numbers, 1, &calls))).await
    };
    let (cancelled, values) = join!(timeout(ms(10), load_forever(&numbers, 1)), waiters);
    assert!(cancelled.is_err());
    assert_eq!((values, calls.get(), start.elapsed()), (vec![1; 10], 1, ms(10) + LATENCY));
}

#[tokio::test(start_paused = true)]
async fn one_caller_refreshes_while_others_get_current_value() {
    let early = (create_minute_policy().early_refresh(1e9), secs(59));
    let stale = (create_minute_policy().stale_while_revalidate(secs(60)), secs(61));
    for (policy, age) in [early, stale] {
        let (numbers, calls) = (Cache::new().values("numbers", policy), Counter::default());
        load_number(&numbers, 1, &calls).await;
        sleep(age).await;
        let start = Instant::now();
        let measure_load = async || (load_number(&numbers, 1, &calls).await, start.elapsed());
        let mut results = join_all((0..3).map(|_| measure_load())).await;
        results.sort();
        assert_eq!(results, [(1, ms(0)), (1, ms(0)), (2, LATENCY)], "age = {age:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn failed_refresh_returns_current_value() {
    let numbers: Numbers = Cache::new().values("numbers", create_minute_policy().stale_while_revalidate(secs(60)));
    numbers.insert(&1, 5).await.unwrap();
    sleep(secs(61)).await;
    assert_eq!(numbers.get_or_load(&1, async || Err(AppError::Query(1))).await, Ok(Arc::new(5)));
}

#[tokio::test(start_paused = true)]
async fn caller_gets_own_error_and_waiters_get_cache_error() {
    let (numbers, calls) = (create_numbers(&Cache::new()), Counter::default());
    let fail = async || Err::<usize, _>(AppError::Query(count_call(&calls).await?));
    let results = join_all((0..6).map(|_| numbers.get_or_load(&1, fail))).await;
    let count_errors = |error: AppError| results.iter().filter(|it| it.as_ref().err() == Some(&error)).count();
    assert_eq!([AppError::Query(1), AppError::Query(2), CacheError::LoaderFailed.into()].map(count_errors), [1, 1, 4]);
}

#[tokio::test(start_paused = true)]
async fn slow_loader_times_out() {
    let (cache, start) = (Cache::builder().origin_timeout(secs(1)).build().unwrap(), Instant::now());
    assert_eq!(load_forever(&create_numbers(&cache), 1).await, Err(CacheError::TimedOut));
    assert_eq!((start.elapsed(), cache.stats().values["numbers"].origin_failures), (secs(1), 1));
}

#[tokio::test(start_paused = true)]
async fn loader_panic_is_an_error_and_releases_the_key() {
    let numbers = create_numbers(&Cache::new());
    let result = numbers.get_or_load(&1, async || std::panic::resume_unwind(Box::new("the loader panics"))).await;
    assert_eq!(result, Err(CacheError::Panicked));
    assert_eq!(load_number(&numbers, 1, &Counter::default()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn load_without_permit_is_overloaded() {
    let numbers = create_numbers(&Cache::builder().origin_concurrency(1).queue_timeout(ms(100)).build().unwrap());
    let results = join!(load_forever(&numbers, 1), load_forever(&numbers, 2));
    assert_eq!(results, (Err(CacheError::TimedOut), Err(CacheError::Overloaded)));
}

#[tokio::test(start_paused = true)]
async fn loader_that_requests_its_own_key_gets_an_error() {
    let numbers = create_numbers(&Cache::new());
    let result = numbers.get_or_load(&1, async || load_forever(&numbers, 1).await.map(|number| *number)).await;
    assert_eq!(result, Err(CacheError::Recursive));
}

#[test]
fn errors_convert_to_responses() {
    let cases = [
        (CacheError::Overloaded, LoadError::Overloaded, 503),
        (CacheError::TimedOut, LoadError::TimedOut, 504),
        (CacheError::Panicked, LoadError::Panicked, 500),
        (CacheError::Recursive, LoadError::Recursive, 500),
        (CacheError::LoaderFailed, LoadError::Loader(Arc::new("query failed")), 500),
    ];
    for (cache_error, load_error, status) in cases {
        for response in [cache_error.into_response(), load_error.into_response()] {
            assert_eq!(response.status().as_u16(), status);
            assert_eq!(response.headers().contains_key(header::RETRY_AFTER), status == 503);
            assert_eq!(http_body::Body::size_hint(response.body()).exact(), Some(0));
        }
    }
}

#[test]
fn load_error_keeps_its_source() {
    let error = LoadError::Loader(Arc::new(io::Error::other("query failed")));
    assert!(error.source().unwrap().is::<io::Error>());
}

#[tokio::test(start_paused = true)]
async fn not_found_ttl_applies_to_none() {
    let values: Values<u64, Option<u64>> = Cache::new().values("rows", create_minute_policy().not_found_ttl(secs(5)));
    for (id, row) in [(1, None), (2, Some(2))] {
        values.get_or_load(&id, async || Ok::<_, CacheError>(row)).await.unwrap();
    }
    sleep(secs(4)).await;
    assert_eq!(values.get(&1).await, Some(Arc::new(None)));
    sleep(secs(2)).await;
    assert_eq!((values.get(&1).await, values.get(&2).await), (None, Some(Arc::new(Some(2)))));
}

#[tokio::test(start_paused = true)]
async fn get_returns_only_fresh_values_and_does_not_wait() {
    let numbers: Numbers = Cache::new().values("numbers", create_minute_policy().stale_while_revalidate(secs(60)));
    let calls = Counter::default();
    assert_eq!(join!(load_number(&numbers, 1, &calls), numbers.get(&1)), (1, None));
    assert_eq!(numbers.get(&1).await, Some(Arc::new(1)));
    sleep(secs(61)).await;
    assert_eq!(numbers.get(&1).await, None);
}

#[tokio::test(start_paused = true)]
async fn invalidate_and_tag_with_select_entries() {
    let cache = Cache::new();
    let numbers = create_numbers(&cache).tag_with(|id| [format!("parity:{}", id % 2)]);
    let calls = Counter::default();
    let load_all = async || join_all((0..4).map(|id| load_number(&numbers, id, &calls))).await;
    assert_eq!(load_all().await, [1, 2, 3, 4]);
    numbers.invalidate(&0).await.unwrap();
    assert_eq!(load_all().await, [5, 2, 3, 4]);
    numbers.insert(&1, 100).await.unwrap();
    cache.invalidate_tag("parity:1").await.unwrap();
    assert_eq!(load_all().await, [5, 6, 3, 7]);
}

/// Inserts 2 through `writer` while `reader` is loading 1.
async fn insert_during_fill(reader: &Numbers, writer: &Numbers) {
    let (started, inserted) = (Notify::new(), Notify::new());
    let load = reader.get_or_load(&1, async || {
        started.notify_one();
        inserted.notified().await;
        Ok::<_, CacheError>(1)
    });
    let insert = async {
        started.notified().await;
        writer.insert(&1, 2).await.unwrap();
        inserted.notify_one();
    };
    join!(load, insert).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn insert_supersedes_fill_in_progress() {
    let numbers = create_numbers(&Cache::new());
    insert_during_fill(&numbers, &numbers).await;
    assert_eq!(numbers.get(&1).await, Some(Arc::new(2)));
}

#[tokio::test]
async fn insert_supersedes_fill_in_progress_on_either_node() {
    for writer_index in 0..2 {
        let redis = Redis::start();
        let nodes = connect_nodes(&redis).await.map(|cache| create_numbers(&cache));
        insert_during_fill(&nodes[0], &nodes[writer_index]).await;
        wait_for_records(&redis, 1).await;
        let new_node = create_numbers(&connect(build_with_long_timeout(&redis)).await);
        assert_eq!(new_node.get(&1).await, Some(Arc::new(2)), "writer_index = {writer_index}");
        for node in &nodes {
            wait_until("the node has the inserted value", async || node.get(&1).await == Some(Arc::new(2))).await;
        }
    }
}

#[tokio::test]
async fn insert_and_invalidate_reach_another_node() {
    let redis = Redis::start();
    let [writer, reader] = connect_nodes(&redis).await.map(|cache| create_numbers(&cache));
    writer.insert(&1, 1).await.unwrap();
    assert_eq!(reader.get(&1).await, Some(Arc::new(1)));
    writer.insert(&1, 2).await.unwrap();
    wait_until("the value is replaced", async || reader.get(&1).await == Some(Arc::new(2))).await;
    writer.invalidate(&1).await.unwrap();
    assert_eq!(writer.get(&1).await, None);
    wait_until("the value is removed", async || reader.get(&1).await.is_none()).await;
}

#[tokio::test]
async fn local_values_have_no_record_and_receive_purges() {
    struct Unserializable(usize);

    let (redis, calls) = (Redis::start(), Counter::default());
    let caches = connect_nodes(&redis).await;
    let [first, second] = caches
        .each_ref()
        .map(|cache| cache.local_values::<u64, Unserializable>("local", create_minute_policy().tag("local"), |_| 0));
    let load = async || count_call(&calls).await.map(Unserializable);
    for (node, expected) in [(&first, 1), (&second, 2), (&first, 1)] {
        assert_eq!(node.get_or_load(&1, load).await.unwrap().0, expected);
    }
    first.insert(&2, Unserializable(9)).await.unwrap();
    assert_eq!(first.get(&2).await.unwrap().0, 9);
    assert!(redis.list_keys("test:{*").is_empty());
    first.invalidate(&1).await.unwrap();
    wait_until("the key purge arrives", async || second.get(&1).await.is_none()).await;
    caches[1].invalidate_tag("local").await.unwrap();
    wait_until("the tag purge arrives", async || first.get(&2).await.is_none()).await;
}

#[tokio::test]
async fn value_larger_than_body_limit_is_stored_on_both_tiers() {
    let redis = Redis::start();
    let nodes = connect_nodes(&redis).await.map(|cache| cache.values::<u64, String>("pages", create_minute_policy()));
    nodes[0].get_or_load(&1, async || Ok::<_, CacheError>("x".repeat(4_700_000))).await.unwrap();
    wait_for_records(&redis, 1).await;
    for node in nodes {
        assert_eq!(node.get(&1).await.map(|page| page.len()), Some(4_700_000));
    }
}

#[tokio::test(start_paused = true)]
async fn owned_loader_outlives_caller_and_refreshes_in_background() {
    let numbers: Numbers = Cache::new().values("numbers", create_minute_policy().stale_while_revalidate(secs(60)));
    let calls = Counter::default();
    let load = async || {
        let calls = calls.clone();
        *numbers.get_or_load_owned(&1, move || async move { count_call(&calls).await }).await.unwrap()
    };
    assert!(timeout(ms(1), load()).await.is_err());
    assert_eq!(load().await, 1);
    sleep(secs(61)).await;
    let start = Instant::now();
    assert_eq!((load().await, start.elapsed()), (1, ms(0)));
    sleep(2 * LATENCY).await;
    assert_eq!(load().await, 2);
    assert_eq!(numbers.get_or_load_owned(&2, || async { Err(AppError::Query(1)) }).await, Err(AppError::Query(1)));
}
