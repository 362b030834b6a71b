//! A reader gets a value that equals the loader's, within the limits of its own policy.

use std::{any::type_name, convert::Infallible, fmt::Debug};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::support::*;

async fn load_value<T>(cache: &Cache, policy: &Policy, value: T) -> T
where
    T: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    T::clone(&cache.get_or_load("k", policy, async || Ok::<_, Infallible>(value)).await.unwrap())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Owner {
    User(u64),
    Team(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    #[serde(skip_serializing)]
    email: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    #[serde(skip)]
    total: u32,
}

async fn assert_equal_on_second_node<T>(value: T)
where
    T: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let redis = Redis::start();
    for _ in 0..2 {
        let cache = connect(build_with_long_timeout(&redis)).await;
        assert_eq!(load_value(&cache, &create_minute_policy(), value.clone()).await, value);
        cache.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn untagged_enum_keeps_its_variant_on_second_node() {
    assert_equal_on_second_node(Owner::Team(7)).await;
    assert_equal_on_second_node(vec![Owner::User(7), Owner::Team(7)]).await;
}

#[tokio::test]
async fn skipped_field_keeps_its_value_on_second_node() {
    assert_equal_on_second_node(Account { email: Some("ann@example.com".into()) }).await;
    assert_equal_on_second_node(Order { total: 7 }).await;
}

#[tokio::test]
async fn value_that_fails_round_trip_stays_in_memory_with_one_warning() {
    // The warning is logged once per process, so no other test may use this type.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Grant(Owner);
    let (redis, (logs, _guard)) = (Redis::start(), Logs::capture());
    let cache = connect(build_with_long_timeout(&redis).memory_ttl(ms(200))).await;
    for id in [7, 8] {
        cache.invalidate_key("k").await.unwrap();
        load_value(&cache, &create_minute_policy(), Grant(Owner::Team(id))).await;
        wait_for_records(&redis, 0).await;
        sleep(ms(500)).await;
        assert_eq!(load_value(&cache, &create_minute_policy(), Grant(Owner::Team(0))).await, Grant(Owner::Team(id)));
    }
    let text = logs.text();
    let warnings = text.lines().filter(|line| line.contains("WARN") && line.contains(type_name::<Grant>()));
    assert_eq!(warnings.count(), 1, "{text}");
}

#[tokio::test(start_paused = true)]
async fn reader_ttl_limits_age_of_value_in_memory() {
    let (cache, long, short) = (Cache::new(), create_exact_policy(secs(3600)), create_exact_policy(secs(1)));
    // Repeated reads also create the per-thread copy.
    for _ in 0..10 {
        assert_eq!([load_value(&cache, &long, 1).await, load_value(&cache, &short, 0).await], [1, 1]);
    }
    sleep(secs(3000)).await;
    assert_eq!([load_value(&cache, &long, 0).await, load_value(&cache, &short, 2).await], [1, 2]);
}

#[tokio::test]
async fn reader_ttl_limits_age_of_value_from_redis() {
    let redis = Redis::start();
    let (long, short) = (create_exact_policy(secs(3600)), create_exact_policy(ms(300)));
    load_value(&connect(build_with_long_timeout(&redis)).await, &long, 1).await;
    wait_for_records(&redis, 1).await;
    sleep(ms(400)).await;
    let warm_node = connect(build_with_long_timeout(&redis)).await;
    assert_eq!(load_value(&warm_node, &long, 0).await, 1);
    assert_eq!(load_value(&connect(build_with_long_timeout(&redis)).await, &short, 2).await, 2);
    assert_eq!(load_value(&warm_node, &short, 2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn reader_without_stale_windows_gets_no_stale_value() {
    let strict = create_minute_policy();
    for lenient in [strict.clone().stale_while_revalidate(secs(600)), strict.clone().stale_if_error(secs(600))] {
        let cache = Cache::new();
        load_value(&cache, &lenient, 1).await;
        sleep(secs(61)).await;
        let result = cache.get_or_load("k", &strict, async || Err::<i32, _>("the database is down")).await;
        assert!(result.is_err(), "{result:?} was stored under {lenient:?}");
    }
}

#[tokio::test]
async fn purge_of_reader_tag_reaches_value_stored_without_it() {
    let redis = Redis::start();
    for cache in [Cache::new(), connect(build_with_long_timeout(&redis)).await] {
        let tagged = create_minute_policy().tag("prices");
        load_value(&cache, &create_minute_policy(), 1).await;
        load_value(&cache, &tagged, 1).await;
        cache.invalidate_tag("prices").await.unwrap();
        assert_eq!([load_value(&cache, &tagged, 2).await, load_value(&cache, &tagged, 3).await], [2, 2]);
    }
}
