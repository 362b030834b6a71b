//! One behavioural suite, run against the layer, the attribute, `get_or_load` and `ValueLayer`.

use OriginAction::{Fail, Hang, Panic, Respond};

use crate::support::*;

macro_rules! for_each_interface {
    ($(#[$runtime:meta] async fn $name:ident($interface:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($interface: Interface) $body

            #[$runtime] async fn layer() { run(Interface::Layer).await }
            #[$runtime] async fn attribute() { run(Interface::Attribute).await }
            #[$runtime] async fn value() { run(Interface::Value).await }
            #[$runtime] async fn value_layer() { run(Interface::ValueLayer).await }
        }
    )*};
}

const OK: OriginAction = Respond(LATENCY);

fn build_client<const N: usize>(interface: Interface, policy: Policy, actions: [OriginAction; N]) -> TestClient {
    TestClient::new(interface, &Cache::new(), policy, &MockOrigin::from_actions(actions))
}

/// Reads `key` often enough to populate the thread-local cache.
async fn warm_cache(client: &TestClient, key: &str, expected: usize) {
    for _ in 0..6 {
        assert_eq!(client.get(key).await, Ok(expected));
    }
}

for_each_interface! {
    #[tokio::test(start_paused = true)]
    async fn burst_makes_one_origin_call_when_cold_and_at_expiry(interface) {
        let client = build_client(interface, create_minute_policy(), [OK]);
        assert_eq!(client.send_burst(2500, "a").await, vec![Ok(1); 2500]);
        sleep(secs(60)).await;
        assert_eq!(client.send_burst(2500, "a").await, vec![Ok(2); 2500]);
        assert_eq!(client.call_count(), 2);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
    async fn multithreaded_bursts_make_one_origin_call_per_key(interface) {
        let client = build_client(interface, create_minute_policy(), [Respond(Duration::ZERO)]);
        for key in 1..=50 {
            assert_eq!(client.send_burst(40, &key.to_string()).await, vec![Ok(key); 40]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn entry_expires_exactly_at_ttl(interface) {
        let client = build_client(interface, create_minute_policy(), [OK]);
        warm_cache(&client, "a", 1).await;
        sleep(secs(60) - ms(1)).await;
        warm_cache(&client, "a", 1).await;
        sleep(ms(1)).await;
        assert_eq!(client.get("a").await, Ok(2));
    }

    #[tokio::test(start_paused = true)]
    async fn fill_continues_after_leader_is_cancelled(interface) {
        let client = build_client(interface, create_minute_policy(), [OK]);
        let first = client.spawn_get("a");
        sleep(ms(5)).await;
        first.abort();
        assert_eq!(client.send_burst(100, "a").await, vec![Ok(1); 100]);
        assert_eq!(client.call_count(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn one_waiter_retries_after_failure(interface) {
        for failure in [Fail, Panic, Hang] {
            let client = build_client(interface, create_minute_policy(), [failure, OK]);
            let results = client.send_burst(100, "a").await;
            assert!(results[0].is_err());
            assert_eq!(results[1..], vec![Ok(2); 99]);
            assert_eq!(client.call_count(), 2);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn second_failure_is_shared_and_not_stored(interface) {
        for failure in [Fail, Panic, Hang] {
            let client = build_client(interface, create_minute_policy(), [failure, failure, OK]);
            let results = client.send_burst(100, "a").await;
            assert!(results.iter().all(|result| result.is_err() && *result == results[0]), "{results:?}");
            assert_eq!(results[0] == Err("the database is down".into()), matches!(failure, Fail));
            // The backoff after a second failure.
            sleep(ms(100)).await;
            assert_eq!(client.get("a").await, Ok(3));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn stale_while_revalidate_responds_immediately_and_refreshes_once(interface) {
        let client = build_client(interface, create_minute_policy().stale_while_revalidate(secs(30)), [OK]);
        warm_cache(&client, "a", 1).await;
        sleep(secs(89)).await;
        let started = Instant::now();
        assert_eq!(client.send_burst(100, "a").await, vec![Ok(1); 100]);
        assert_eq!(started.elapsed(), Duration::ZERO);
        sleep(secs(1)).await;
        assert_eq!((client.get("a").await, client.call_count()), (Ok(2), 2));
        sleep(secs(90)).await;
        assert_eq!(client.get("a").await, Ok(3));
    }

    #[tokio::test(start_paused = true)]
    async fn stale_if_error_applies_only_within_its_window(interface) {
        for failure in [Fail, Panic, Hang] {
            let client = build_client(interface, create_minute_policy().stale_if_error(secs(100)), [OK, failure]);
            warm_cache(&client, "a", 1).await;
            sleep(secs(61)).await;
            assert_eq!(client.send_burst(50, "a").await, vec![Ok(1); 50]);
            assert_eq!(client.call_count(), 3);
            sleep(secs(100)).await;
            assert!(client.get("a").await.is_err());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn soft_timeout_serves_stale_entry_while_fill_continues(interface) {
        let policy = create_minute_policy().stale_if_error(secs(100)).soft_timeout(ms(50));
        let client = build_client(interface, policy, [Respond(secs(5))]);
        assert_eq!(client.get("a").await, Ok(1));
        sleep(secs(61)).await;
        let started = Instant::now();
        assert_eq!(client.send_burst(50, "a").await, vec![Ok(1); 50]);
        assert_eq!(started.elapsed(), ms(50));
        sleep(secs(5)).await;
        assert_eq!((client.get("a").await, client.call_count()), (Ok(2), 2));
    }

    #[tokio::test(start_paused = true)]
    async fn early_refresh_prevents_misses_on_hot_key(interface) {
        let client = build_client(interface, create_exact_policy(secs(10)).early_refresh(1.0), [Respond(secs(1))]);
        client.get("a").await.unwrap();
        for _ in 0..6000 {
            let started = Instant::now();
            client.get("a").await.unwrap();
            assert_eq!(started.elapsed(), Duration::ZERO);
            sleep(ms(10)).await;
        }
        assert!((7..=12).contains(&client.call_count()), "{} calls in six TTLs", client.call_count());
        assert_eq!(client.cache.stats().early_refreshes as usize, client.call_count() - 1);
    }

    #[tokio::test(start_paused = true)]
    async fn failed_refresh_backs_off_without_failing_requests(interface) {
        let client = build_client(interface, create_exact_policy(secs(1)).stale_while_revalidate(secs(100)), [OK, Fail]);
        for _ in 0..2000 {
            assert_eq!(client.get("a").await, Ok(1));
            sleep(ms(10)).await;
        }
        // After 1, 2, 4, 8 and 16 s.
        assert_eq!(client.call_count(), 6);
    }

    #[tokio::test(start_paused = true)]
    async fn invalidation_affects_only_matching_entries(interface) {
        let client = build_client(interface, create_minute_policy().tag("all").stale_while_revalidate(secs(60)), [OK]);
        warm_cache(&client, "other", 1).await;
        warm_cache(&client, "a", 2).await;
        client.cache.invalidate_tag("result:a").await.unwrap();
        warm_cache(&client, "a", 3).await;
        client.invalidate("a").await;
        warm_cache(&client, "a", 4).await;
        warm_cache(&client, "other", 1).await;
        client.cache.invalidate_tags(["unused", "all"]).await.unwrap();
        warm_cache(&client, "other", 5).await;
        client.cache.clear().await.unwrap();
        warm_cache(&client, "other", 6).await;
    }

    #[tokio::test(start_paused = true)]
    async fn soft_purge_starts_stale_window_at_purge_time(interface) {
        let client = build_client(interface, create_exact_policy(secs(600)).tag("all").stale_while_revalidate(secs(10)), [OK]);
        warm_cache(&client, "a", 1).await;
        warm_cache(&client, "b", 2).await;
        sleep(secs(100)).await;
        client.cache.expire_tag("all").await.unwrap();
        sleep(secs(9)).await;
        assert_eq!(client.get("a").await, Ok(1));
        sleep(secs(1)).await;
        assert_eq!(client.get("a").await, Ok(3));
        // A second expiry does not open the window again.
        client.cache.expire_tag("all").await.unwrap();
        assert_eq!(client.get("b").await, Ok(4));
    }

    #[tokio::test(start_paused = true)]
    async fn purge_during_fill_prevents_storage(interface) {
        for tag in ["known-in-advance", "result:a"] {
            let client = build_client(interface, create_minute_policy().tag("known-in-advance"), [Respond(secs(1)), OK]);
            let (first, waiter) = (client.spawn_get("a"), client.spawn_get("a"));
            sleep(ms(100)).await;
            client.cache.invalidate_tag(tag).await.unwrap();
            assert_eq!(client.send_burst(50, "a").await, vec![Ok(2); 50]);
            assert_eq!((first.await.unwrap(), waiter.await.unwrap()), (Ok(1), Ok(1)));
            assert_eq!((client.get("a").await, client.call_count()), (Ok(2), 2));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn request_after_purge_does_not_wait_for_invalidated_fill(interface) {
        let client = build_client(interface, create_minute_policy(), [Hang, OK]);
        let _first = client.spawn_get("a");
        sleep(ms(100)).await;
        client.invalidate("a").await;
        let started = Instant::now();
        assert_eq!((client.get("a").await, started.elapsed()), (Ok(2), LATENCY));
    }

    #[tokio::test(start_paused = true)]
    async fn purge_removes_stale_entry_and_invalidates_running_refresh(interface) {
        let policy = create_minute_policy().stale_while_revalidate(secs(60)).stale_if_error(secs(60));
        let client = build_client(interface, policy, [OK, Respond(secs(1)), Fail]);
        warm_cache(&client, "a", 1).await;
        sleep(secs(61)).await;
        assert_eq!(client.get("a").await, Ok(1));
        sleep(ms(100)).await;
        client.cache.invalidate_tag("result:a").await.unwrap();
        sleep(secs(2)).await;
        assert!(client.get("a").await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn continuous_purges_keep_latency_and_origin_calls_bounded(interface) {
        let client = build_client(interface, create_minute_policy().tag("all"), [Respond(ms(100))]);
        let mut requests = Vec::new();
        for _ in 0..1000 {
            client.cache.invalidate_tag("all").await.unwrap();
            let (calls_before, client, started) = (client.call_count(), client.clone(), Instant::now());
            requests.push(tokio::spawn(async move {
                assert!(client.get("a").await.unwrap() > calls_before);
                assert!(started.elapsed() <= ms(200));
            }));
            sleep(ms(1)).await;
        }
        futures_util::future::try_join_all(requests).await.unwrap();
        assert!(client.call_count() <= 48, "{} calls", client.call_count());
    }

    #[tokio::test(start_paused = true)]
    async fn forever_policy_keeps_entry_until_invalidated(interface) {
        let client = build_client(interface, Policy::forever(), [OK]);
        warm_cache(&client, "a", 1).await;
        sleep(secs(365 * 24 * 3600)).await;
        warm_cache(&client, "a", 1).await;
        client.invalidate("a").await;
        assert_eq!(client.get("a").await, Ok(2));
    }

    #[tokio::test]
    async fn nodes_share_origin_call_entry_and_purge(interface) {
        let (redis, mock_origin) = (Redis::start(), MockOrigin::from_actions([Respond(ms(200))]));
        let mut nodes = Vec::new();
        for _ in 0..4 {
            nodes.push(TestClient::new(interface, &connect(build_with_long_timeout(&redis)).await, create_minute_policy(), &mock_origin));
        }
        let results = futures_util::future::join_all(nodes[1..].iter().map(|node| node.send_burst(100, "a"))).await;
        assert_eq!(results.concat(), vec![Ok(1); 300]);
        warm_cache(&nodes[0], "a", 1).await;
        assert_eq!(nodes[0].cache.stats().redis_hits, 1);

        nodes[1].cache.invalidate_tag("result:a").await.unwrap();
        assert_eq!(nodes[1].get("a").await, Ok(2));
        for node in &nodes {
            wait_until("the purge arrives", async || node.get("a").await == Ok(2)).await;
        }
        assert_eq!(mock_origin.calls.get(), 2);
    }
}
