//! Behaviour specific to `get_or_load`.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    fmt::Debug,
    sync::Arc,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tower_stampede::{LoadError, Loaded, ValueLayer};

use crate::support::*;

async fn load_value<T: PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static>(
    cache: &Cache,
    key: &str,
    value: T,
) -> Arc<T> {
    cache.get_or_load(key, &create_minute_policy(), async || Ok::<_, Infallible>(value)).await.unwrap()
}

#[tokio::test]
async fn hit_returns_same_allocation_and_entries_are_per_type() {
    let cache = Cache::new();
    let first = load_value(&cache, "k", vec![1u8]).await;
    assert_eq!(*load_value(&cache, "k", "text".to_owned()).await, "text");
    assert!(Arc::ptr_eq(&first, &load_value(&cache, "k", vec![2u8]).await));
    cache.invalidate_key("k").await.unwrap();
    assert_eq!(
        (&**load_value(&cache, "k", vec![3u8]).await, &**load_value(&cache, "k", String::new()).await),
        (&[3][..], "")
    );
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct CompositeValue {
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    #[serde(flatten)]
    inner: Inner,
    json: serde_json::Value,
    by_number: HashMap<u32, HashSet<String>>,
    by_pair: BTreeMap<(u8, u8), f64>,
    big: u128,
    shapes: Vec<Shape>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Inner {
    address: Option<std::net::IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Shape {
    Dot,
    Circle { radius: f32 },
}

#[tokio::test]
async fn serde_types_round_trip_through_redis() {
    let value = CompositeValue {
        note: None,
        inner: Inner { address: Some([127, 0, 0, 1].into()) },
        json: serde_json::json!({"a": [1, -2, 2.5, null, "x"], "b": {"c": true}}),
        by_number: (0..20).map(|n| (n, (0..9).map(|m: u8| m.to_string()).collect())).collect(),
        by_pair: [((1, 2), f64::INFINITY)].into(),
        big: u128::MAX,
        shapes: vec![Shape::Dot, Shape::Circle { radius: 0.1 }],
    };
    let redis = Redis::start();
    load_value(&connect(build_with_long_timeout(&redis)).await, "k", value.clone()).await;
    wait_for_records(&redis, 1).await;
    assert_eq!(
        *load_value(&connect(build_with_long_timeout(&redis)).await, "k", CompositeValue::default()).await,
        value
    );
}

#[tokio::test]
async fn record_with_outdated_schema_is_miss() {
    let redis = Redis::start();
    // Types declared in one function have the same name, as one type has in two builds.
    macro_rules! build {
        ($is_miss:literal, { $($fields:tt)* }) => {{
            #[derive(Default, PartialEq, Serialize, Deserialize)]
            struct Product { $($fields)* }
            let cache = connect(build_with_long_timeout(&redis)).await;
            load_value(&cache, "k", Product::default()).await;
            assert_eq!(cache.stats().misses == 1, $is_miss, stringify!($($fields)*));
            cache.shutdown().await.unwrap();
        }};
    }
    build!(true, { price: u32 });
    build!(false, { price: u32 });
    build!(true, { price: u32, discount: Option<u32> });
    build!(true, { price: u32 });
    build!(true, { price: u32, #[serde(skip_serializing_if = "Option::is_none")] discount: Option<u32> });
    build!(true, { price: f64 });
    build!(true, { #[serde(default)] cents: f64 });
}

#[tokio::test]
async fn value_that_does_not_round_trip_is_miss() {
    let redis = Redis::start();
    let writer = connect(build_with_long_timeout(&redis)).await;
    load_value(&writer, "k", Some(None::<u8>)).await;
    writer.shutdown().await.unwrap();
    wait_for_records(&redis, 0).await;
    assert_eq!(*load_value(&connect(build_with_long_timeout(&redis)).await, "k", Some(None::<u8>)).await, Some(None));
}

#[tokio::test(start_paused = true)]
async fn recursive_load_of_same_key_returns_error() {
    fn load_chain(
        cache: Cache,
        keys: &'static [&'static str],
    ) -> futures_util::future::BoxFuture<'static, Result<u8, String>> {
        Box::pin(async move {
            let Some((key, rest)) = keys.split_first() else { return Ok(1) };
            let inner = cache.clone();
            cache
                .get_or_load(key, &create_minute_policy(), || load_chain(inner, rest))
                .await
                .map(|it| *it)
                .map_err(|error| error.to_string())
        })
    }
    let started = Instant::now();
    for keys in [&["a", "a"][..], &["a", "b", "a"]] {
        assert_eq!(load_chain(Cache::new(), keys).await.unwrap_err(), "a loader asked the cache for its own key");
    }
    assert_eq!((load_chain(Cache::new(), &["a", "b", "c"]).await, started.elapsed()), (Ok(1), Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn caller_with_different_error_type_runs_own_loader() {
    async fn load_error<E: Send + Sync + Debug + 'static>(cache: &Cache, error: E) -> Arc<E> {
        let loader = async || {
            sleep(LATENCY).await;
            Err::<u8, E>(error)
        };
        match cache.get_or_load("k", &create_minute_policy(), loader).await {
            Err(LoadError::Loader(error)) => error,
            other => panic!("{other:?}"),
        }
    }
    let cache = Cache::new();
    let errors =
        tokio::join!(load_error(&cache, 1), load_error(&cache, 2), load_error(&cache, 3), load_error(&cache, "own"));
    assert_eq!((*errors.0, *errors.1, *errors.2, *errors.3), (1, 2, 2, "own"));
}

#[tokio::test(start_paused = true)]
async fn loader_can_shorten_ttl_or_disable_storage() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let get = async |key, adjust: fn(Loaded<usize>) -> Loaded<usize>| {
        let calls = calls.clone();
        *cache
            .get_or_load_with(key, &create_minute_policy(), async move || {
                Ok::<_, Infallible>(adjust(Loaded::new(calls.increment())))
            })
            .await
            .unwrap()
    };
    assert_eq!([get("a", Loaded::no_store).await, get("a", Loaded::no_store).await], [1, 2]);
    let short = |loaded: Loaded<usize>| loaded.max_ttl(secs(5));
    assert_eq!([get("b", short).await, get("b", short).await], [3, 3]);
    sleep(secs(5)).await;
    assert_eq!(get("b", short).await, 4);
}

#[tokio::test]
async fn uncacheable_value_is_still_loaded() {
    let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
    let long_key = "k".repeat(20_000);
    assert_eq!([*load_value(&cache, &long_key, 1).await, *load_value(&cache, &long_key, 2).await], [1, 2]);
    load_value(&cache, "large", vec![0u64; 200_000]).await;
    assert!(load_value(&cache, "large", Vec::<u64>::new()).await.is_empty());
    let service = ValueLayer::new(&cache, create_minute_policy(), |_: &u8| None::<&str>)
        .layer(tower::service_fn(async |n: u8| Ok::<_, Infallible>(n)));
    assert_eq!(*service.oneshot(7).await.unwrap(), 7);
    assert_eq!(cache.stats().bypasses, [("key-declined", 1), ("key-too-long", 2), ("too-large", 1)].into());

    let error = cache
        .get_or_load("k", &create_minute_policy().jitter(2.0..=1.0), async || Ok::<u8, Infallible>(1))
        .await
        .unwrap_err();
    assert!(error.to_string().starts_with("invalid `jitter`"));
}

#[tokio::test]
async fn estimated_value_size_approximates_heap_size() {
    async fn assert_estimate<T: PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static>(
        value: T,
        heap_bytes: usize,
    ) {
        let cache = Cache::new();
        load_value(&cache, "k", value).await;
        let ratio = cache.stats().bytes as f64 / heap_bytes as f64;
        assert!((0.7..1.5).contains(&ratio), "{}: {ratio}", std::any::type_name::<T>());
    }
    #[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
    struct Row {
        id: u64,
        position: [f64; 3],
        note: Option<String>,
        parts: Vec<u8>,
    }
    const COUNT: usize = 10_000;
    assert_estimate(vec![0u8; 3 << 20], 3 << 20).await;
    assert_estimate(vec![[0f32; 32]; COUNT], 128 * COUNT).await;
    assert_estimate(vec![Row::default(); COUNT], size_of::<Row>() * COUNT).await;
    assert_estimate(vec![Some(1.0); COUNT], 16 * COUNT).await;
    assert_estimate(vec!["x".repeat(40); COUNT], (24 + 48) * COUNT).await;
    // A table of 16,384 slots, with one control byte each.
    assert_estimate((0..COUNT).map(|n| (n, [n; 4])).collect::<HashMap<_, _>>(), 41 << 14).await;
}

#[tokio::test(start_paused = true)]
async fn loader_can_load_same_key_from_another_cache() {
    let inner = async || {
        Cache::new().get_or_load("k", &create_minute_policy(), async || Ok::<_, ()>(1)).await.map(|value| *value)
    };
    assert_eq!(*Cache::new().get_or_load("k", &create_minute_policy(), inner).await.unwrap(), 1);
}
