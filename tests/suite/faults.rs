//! Redis faults must not fail requests.

use tower_stampede::PurgeError;

use crate::{multi_node::start_node, support::*};

async fn wait_for_state(client: &TestClient, state: RedisState) {
    wait_until(&format!("Redis is {state:?}"), async || client.cache.stats().redis == state).await;
}

/// Asserts that a new key is coalesced and stored in memory.
async fn assert_coalesces_and_caches(client: &TestClient, key: &str) {
    let expected = Ok(client.call_count() + 1);
    assert_eq!(client.send_burst(50, key).await, vec![expected.clone(); 50]);
    assert_eq!(client.get(key).await, expected);
}

/// Measures a miss's added latency on a paused clock, which advances only while it waits for a timer.
async fn measure_virtual_delay(client: &TestClient, key: &str) -> Duration {
    tokio::time::pause();
    let started = Instant::now();
    assert_coalesces_and_caches(client, key).await;
    let delay = started.elapsed() - LATENCY;
    tokio::time::resume();
    delay
}

#[tokio::test]
async fn redis_down_at_startup_adds_no_latency_and_is_used_after_recovery() {
    let (mut redis, (logs, _guard)) = (Redis::start(), Logs::capture());
    redis.process.kill();
    let client = TestClient::new(
        Interface::Layer,
        &build_with_redis(&redis).build().unwrap(),
        create_minute_policy(),
        &MockOrigin::healthy(),
    );
    assert_coalesces_and_caches(&client, "a").await;
    assert!(measure_virtual_delay(&client, "b").await <= ms(1));
    sleep(ms(300)).await;
    redis.restart();
    client.cache.connected().await;
    assert_coalesces_and_caches(&client, "c").await;
    wait_for_records(&redis, 1).await;
    assert_eq!((logs.count_matches("tier is down"), logs.count_matches("tier is up")), (1, 1), "{}", logs.text());
}

#[tokio::test]
async fn unresponsive_redis_delays_only_first_request() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let client = start_node(build_with_redis(&redis), create_minute_policy(), &mock_origin).await;
    redis.process.send_signal("STOP");
    assert!(measure_virtual_delay(&client, "a").await <= ms(100));
    assert_eq!(client.cache.stats().redis, RedisState::Down);
    assert!(measure_virtual_delay(&client, "b").await <= ms(1));
    redis.process.send_signal("CONT");
    wait_for_state(&client, RedisState::Up).await;
    assert_coalesces_and_caches(&client, "c").await;
    wait_for_records(&redis, 1).await;
}

#[tokio::test]
async fn redis_unresponsive_at_startup_delays_only_first_request() {
    let redis = Redis::start();
    redis.process.send_signal("STOP");
    let client = TestClient::new(
        Interface::Layer,
        &build_with_redis(&redis).build().unwrap(),
        create_minute_policy(),
        &MockOrigin::healthy(),
    );
    assert!(measure_virtual_delay(&client, "a").await <= ms(100));
    assert!(measure_virtual_delay(&client, "b").await <= ms(1));
}

#[tokio::test]
async fn purge_during_outage_applies_locally_returns_error_and_is_resent() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    redis.run_command(&["ACL", "SETUSER", "cut", "on", ">pw", "~*", "&*", "+@all"]);
    let url = redis.url().replace("//", "//cut:pw@");
    let (partitioned, other) = (
        start_node(build_with_long_timeout(&redis).redis(url, "test"), create_minute_policy(), &mock_origin).await,
        start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await,
    );
    for (overflow, purged) in [(0, [true, false]), (10_000, [true, true])] {
        let before = [other.get("a").await, other.get("b").await];
        assert_eq!(partitioned.get("a").await, before[0]);
        redis.run_command(&["ACL", "SETUSER", "cut", "off"]);
        redis.run_command(&["CLIENT", "KILL", "USER", "cut"]);
        wait_for_state(&partitioned, RedisState::Down).await;
        let error = partitioned.cache.invalidate_path("/a").await.unwrap_err();
        assert!(matches!(error, PurgeError::Unconfirmed { .. }) && error.to_string().contains("this node only"));
        assert_ne!(partitioned.get("a").await, before[0]);
        partitioned.cache.invalidate_tags((0..overflow).map(|n: u32| n.to_string())).await.unwrap_err();
        assert_eq!(other.get("a").await, before[0]);

        redis.run_command(&["ACL", "SETUSER", "cut", "on"]);
        wait_until("the purge arrives", async || other.get("a").await != before[0]).await;
        assert_eq!([other.get("a").await != before[0], other.get("b").await != before[1]], purged);
        partitioned.cache.clear().await.unwrap();
        sleep(ms(100)).await;
    }
}

#[tokio::test]
async fn disconnected_node_lags_at_most_memory_ttl_in_stale_window() {
    let (mut redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let builder = || build_with_redis(&redis).memory_ttl(secs(2));
    let fresh = start_node(builder(), create_minute_policy(), &mock_origin).await;
    let stale = start_node(builder(), create_exact_policy(ms(1)).stale_while_revalidate(secs(60)), &mock_origin).await;
    assert_eq!([fresh.get("a").await, stale.get("b").await], [Ok(1), Ok(2)]);
    redis.process.kill();
    wait_for_state(&fresh, RedisState::Down).await;
    assert_eq!(fresh.get("a").await, Ok(1));
    sleep(secs(2)).await;
    assert_eq!([fresh.get("a").await, stale.get("b").await], [Ok(3), Ok(4)]);
}

#[tokio::test]
async fn purge_log_loss_does_not_restore_purged_entries() {
    let log_faults: [fn(&mut Redis); 5] = [
        |redis| _ = redis.run_command(&["DEL", "test:purges"]),
        |redis| _ = redis.run_command(&["SET", "test:purges", "junk"]),
        |redis| _ = redis.run_command(&["ZADD", "test:purges", "-5", "junk"]),
        |redis| _ = redis.run_command(&["FLUSHALL"]),
        // The snapshot has the entry, and a log without its purge.
        Redis::restart,
    ];
    for inject_fault in log_faults {
        let (mut redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
        let writer = start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await;
        writer.get("k").await.unwrap();
        wait_for_records(&redis, 1).await;
        redis.run_command(&["SAVE"]);
        writer.invalidate("k").await;
        drop(writer);
        inject_fault(&mut redis);
        assert_eq!(
            start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await.get("k").await,
            Ok(2)
        );
    }
}

#[tokio::test]
async fn nodes_resynchronize_after_flush_restart_or_script_flush() {
    let faults: [fn(&mut Redis); 3] = [
        |redis| _ = redis.run_command(&["FLUSHALL"]),
        Redis::restart,
        |redis| _ = redis.run_command(&["SCRIPT", "FLUSH"]),
    ];
    let (mut redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let (a, b) = (
        start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await,
        start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await,
    );
    for (round, fault) in faults.into_iter().enumerate() {
        fault(&mut redis);
        a.get(&format!("during-{round}")).await.unwrap();
        for client in [&a, &b] {
            wait_until("a purge is confirmed", async || client.cache.invalidate_tag("x").await.is_ok()).await;
        }
        let key = format!("after-{round}");
        let old = a.get(&key).await;
        assert_eq!(b.get(&key).await, old);
        a.invalidate(&key).await;
        wait_until("the purge arrives", async || b.get(&key).await != old).await;
    }
}

#[tokio::test]
async fn out_of_memory_redis_rejects_entries_but_propagates_purges() {
    let (redis, mock_origin, (logs, _guard)) = (Redis::start(), MockOrigin::healthy(), Logs::capture());
    let (a, b) = (
        start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await,
        start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await,
    );
    b.get("k").await.unwrap();
    wait_for_records(&redis, 1).await;
    redis.run_command(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_coalesces_and_caches(&a, "x").await;
    assert_coalesces_and_caches(&a, "y").await;
    assert_eq!(a.get("k").await, Ok(1));
    a.invalidate("k").await;
    assert_eq!((logs.count_matches("OOM"), logs.count_matches("tier is down")), (1, 0), "{}", logs.text());
    wait_until("the purge arrives", async || b.get("k").await != Ok(1)).await;

    redis.run_command(&["CONFIG", "SET", "maxmemory", "0"]);
    assert_coalesces_and_caches(&a, "z").await;
    wait_until("the recovery is logged", async || logs.count_matches("taking entries again") == 1).await;
}

#[tokio::test]
async fn redis_eviction_does_not_restore_purged_entries() {
    let redis = Redis::with_config("maxmemory 3mb\nmaxmemory-policy allkeys-lru");
    let (writer, reader) =
        (connect(build_with_long_timeout(&redis)).await, connect(build_with_long_timeout(&redis)).await);
    let load = async |cache: &Cache, key: u32, version: u32| {
        let loader = async move || Ok::<_, ()>((version, "x".repeat(50_000)));
        cache.get_or_load(key.to_le_bytes(), &create_minute_policy(), loader).await.unwrap().0
    };
    for key in 0..200u32 {
        load(&writer, key, 1).await;
        writer.invalidate_key(key.to_le_bytes()).await.unwrap();
    }
    reader.invalidate_tag("catches up").await.unwrap();
    for key in (0..200).rev() {
        assert_eq!(load(&reader, key, 2).await, 2);
    }
    assert!(!redis.run_command(&["INFO", "stats"]).contains("evicted_keys:0"));
}

#[tokio::test]
async fn read_only_redis_is_down_until_writable() {
    let (redis, primary, (logs, _guard)) = (Redis::start(), Redis::start(), Logs::capture());
    let client = start_node(build_with_long_timeout(&redis), create_minute_policy(), &MockOrigin::healthy()).await;
    redis.run_command(&["REPLICAOF", "127.0.0.1", &primary.port.to_string()]);
    assert_coalesces_and_caches(&client, "a").await;
    wait_for_state(&client, RedisState::Down).await;
    assert!(logs.text().contains("READONLY"), "{}", logs.text());
    redis.run_command(&["REPLICAOF", "NO", "ONE"]);
    wait_for_state(&client, RedisState::Up).await;
}

#[tokio::test]
async fn corrupt_record_is_miss_and_is_replaced() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await.get("k").await.unwrap();
    wait_for_records(&redis, 1).await;
    let key = redis.list_keys("test:{*}").remove(0);
    let (lease, record) = (format!("{key}:lease"), redis.run_binary_command(&["GET", &key], None));
    let corrupt_byte = |index: usize| [&record[..index], &[record[index] ^ 3], &record[index + 1..]].concat();
    let values = [
        b"".to_vec(),
        b"junk".to_vec(),
        record[..record.len() - 1].to_vec(),
        corrupt_byte(0),
        corrupt_byte(record.len() - 1),
    ];
    let commands = values.into_iter().map(|value| (vec!["SET", &key], value));
    let others =
        [["LPUSH", &key], ["SET", &lease], ["LPUSH", &lease]].map(|command| (command.to_vec(), b"junk".to_vec()));
    for (command, value) in commands.chain(others) {
        redis.run_command(&["DEL", &key]);
        redis.run_binary_command(&command, Some(&value));
        redis.run_binary_command(&["PUBLISH", "test:notices:0"], Some(&value));
        let client = start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await;
        assert_coalesces_and_caches(&client, "k").await;
        wait_for_records(&redis, 1).await;
        assert_eq!(
            start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await.get("k").await,
            Ok(mock_origin.calls.get()),
            "{command:?}"
        );
        assert_eq!(client.cache.stats().redis_hits, 0);
    }
}

#[tokio::test]
async fn wrong_password_is_logged_once_and_redacted() {
    let (redis, (logs, _guard)) = (Redis::with_config("requirepass right"), Logs::capture());
    for credentials in ["//:hunter2@", "//"] {
        let cache = Cache::builder().redis(redis.url().replace("//", credentials), "test").build().unwrap();
        let error = cache.clear().await.unwrap_err().to_string();
        assert!(error.contains("password"), "{error}");
        sleep(ms(300)).await;
    }
    assert_eq!((logs.count_matches("password"), logs.count_matches("hunter2")), (2, 0), "{}", logs.text());
}

#[tokio::test]
async fn overloaded_runtime_does_not_open_circuit_breaker() {
    let (redis, mock_origin, (logs, _guard)) = (Redis::start(), MockOrigin::healthy(), Logs::capture());
    let writer = start_node(build_with_long_timeout(&redis), create_minute_policy(), &mock_origin).await;
    let busy = start_node(build_with_redis(&redis), create_minute_policy(), &mock_origin).await;
    writer.get("k").await.unwrap();
    wait_for_records(&redis, 1).await;
    // Each scheduler iteration takes longer than `redis_timeout`.
    let blocking_task = tokio::spawn(async {
        loop {
            std::thread::sleep(ms(120));
            tokio::task::yield_now().await;
        }
    });
    assert_eq!(busy.send_burst(50, "k").await, vec![Ok(1); 50]);
    blocking_task.abort();
    assert_eq!(logs.count_matches("tier is down"), 0);
}

#[tokio::test]
async fn entry_from_before_first_connection_expires_after_memory_ttl() {
    let mut redis = Redis::start();
    redis.process.kill();
    let cache = build_with_redis(&redis).memory_ttl(secs(1)).build().unwrap();
    let client = TestClient::new(
        Interface::Layer,
        &cache,
        create_exact_policy(ms(1)).stale_while_revalidate(secs(60)),
        &MockOrigin::healthy(),
    );
    assert_eq!(client.get("k").await, Ok(1));
    redis.restart();
    tokio::join!(cache.connected(), sleep(secs(1)));
    assert_eq!(client.get("k").await, Ok(2));
}
