//! Several nodes on one healthy Redis.

use futures_util::future::join_all;

use crate::support::*;

pub async fn start_node(builder: CacheBuilder, policy: Policy, mock_origin: &MockOrigin) -> TestClient {
    TestClient::new(Interface::Layer, &connect(builder).await, policy, mock_origin)
}

async fn start_nodes<const N: usize>(redis: &Redis, policy: Policy, mock_origin: &MockOrigin) -> [TestClient; N] {
    let nodes = join_all((0..N).map(|_| start_node(build_with_long_timeout(redis), policy.clone(), mock_origin))).await;
    nodes.try_into().ok().unwrap()
}

async fn start_apps(redis: &Redis, status: u16, headers: &[(&str, &str)]) -> Vec<TestApp> {
    let origin = TestApp::with_counting_origin(create_minute_policy(), status, headers);
    let (status, headers, calls) = (StatusCode::from_u16(status).unwrap(), build_header_map(headers), origin.calls);
    let mut apps = Vec::new();
    for _ in 0..4 {
        let (cache, headers, counter) = (connect(build_with_long_timeout(redis)).await, headers.clone(), calls.clone());
        let handler = async move || {
            let call = counter.increment();
            sleep(ms(300)).await;
            (status, headers, call.to_string())
        };
        apps.push(TestApp::from_router(
            Router::new().route("/", get(handler)).layer(StampedeLayer::new(&cache).policy(create_minute_policy())),
            &cache,
            &calls,
        ));
    }
    apps
}

#[tokio::test]
async fn burst_on_one_node_makes_one_redis_read() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let [a, b] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    a.get("k").await.unwrap();
    wait_for_records(&redis, 1).await;
    redis.run_command(&["CONFIG", "RESETSTAT"]);
    assert_eq!(b.send_burst(500, "k").await, vec![Ok(1); 500]);
    assert_eq!((redis.count_calls("get"), redis.count_calls("getrange")), (1, 0));
}

#[tokio::test]
async fn lease_is_renewed_during_slow_fill_and_waiters_are_notified() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::from_actions([OriginAction::Respond(secs(10))]));
    // Values, because each node would also publish the declaration of a route.
    let start_node = async || {
        let cache = connect(build_with_long_timeout(&redis)).await;
        TestClient::new(Interface::Value, &cache, create_minute_policy(), &mock_origin)
    };
    let nodes = join_all((0..3).map(|_| start_node())).await;
    redis.run_command(&["CONFIG", "RESETSTAT"]);
    assert_eq!(join_all(nodes.iter().map(|node| node.get("k"))).await, vec![Ok(1); 3]);
    assert_eq!((mock_origin.calls.get(), redis.count_calls("publish")), (1, 1));
}

#[tokio::test]
async fn nodes_make_one_origin_call_at_expiry_and_refresh() {
    for policy in [create_exact_policy(secs(1)), create_exact_policy(secs(1)).stale_while_revalidate(secs(60))] {
        let (redis, mock_origin) = (Redis::start(), MockOrigin::from_actions([OriginAction::Respond(ms(100))]));
        let nodes: [_; 4] = start_nodes(&redis, policy, &mock_origin).await;
        join_all(nodes.iter().map(|node| node.get("k"))).await;
        sleep(secs(1)).await;
        join_all(nodes.iter().map(|node| wait_until("the new value arrives", async || node.get("k").await == Ok(2))))
            .await;
        assert_eq!(mock_origin.calls.get(), 2);
    }
}

/// Runs `run` on its own single-threaded runtime, which a test can block or terminate.
fn spawn_on_own_runtime<T: Send + 'static>(
    run: impl AsyncFnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(run())
    })
}

#[tokio::test]
async fn node_takes_over_lease_of_crashed_holder() {
    let (redis, mock_origin) =
        (Redis::start(), MockOrigin::from_actions([OriginAction::Hang, OriginAction::Respond(LATENCY)]));
    let [survivor] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    let (builder, holder_origin) = (build_with_long_timeout(&redis), mock_origin.clone());
    let crashed_holder = spawn_on_own_runtime(async move || {
        start_node(builder, create_minute_policy(), &holder_origin).await.spawn_get("k");
        wait_until("the origin is called", async || holder_origin.calls.get() == 1).await;
    });
    crashed_holder.join().unwrap();
    let lease_ttl_ms: u32 = redis.run_command(&["PTTL", &redis.list_keys("*:lease")[0]]).parse().unwrap();
    assert!(lease_ttl_ms <= 2000);
    assert_eq!(survivor.send_burst(10, "k").await, vec![Ok(2); 10]);
}

#[tokio::test]
async fn paused_holder_neither_overwrites_record_nor_releases_new_lease() {
    let (redis, (resume, paused)) = (Redis::start(), std::sync::mpsc::channel::<()>());
    let builder = build_with_long_timeout(&redis);
    let paused_holder = spawn_on_own_runtime(async move || {
        let cache = connect(builder).await;
        let blocked = move || std::future::ready(paused.recv().map(|()| "old".to_owned()));
        cache.get_or_load("k", &create_minute_policy(), blocked).await.unwrap();
        cache.shutdown().await.unwrap();
    });
    wait_until("the lease is taken", async || !redis.list_keys("*:lease").is_empty()).await;
    let lease = redis.list_keys("*:lease").remove(0);
    let read = async |value: &'static str| {
        let loader = async move || Ok::<_, ()>(value.to_owned());
        connect(build_with_long_timeout(&redis)).await.get_or_load("k", &create_minute_policy(), loader).await.unwrap()
    };
    assert_eq!(*read("new").await, "new");
    wait_for_records(&redis, 1).await;
    redis.run_command(&["SET", &lease, "another", "PX", "60000"]);
    resume.send(()).unwrap();
    paused_holder.join().unwrap();
    assert_eq!((&**read("unused").await, &*redis.run_command(&["GET", &lease])), ("new", "another"));
}

#[tokio::test]
async fn unstored_result_does_not_serialize_nodes() {
    let redis = Redis::start();
    // Origin calls for five requests on each of four nodes.
    for (status, headers, calls) in [(200, &[("set-cookie", "a=1")][..], 20..=20), (404, &[], 1..=1), (500, &[], 2..=6)]
    {
        let apps = start_apps(&redis, status, headers).await;
        apps[0].cache.clear().await.unwrap();
        sleep(ms(50)).await;
        redis.run_command(&["CONFIG", "RESETSTAT"]);
        let replies = join_all(apps.iter().map(|app| app.send_get_burst(5, "/"))).await;
        assert!(replies.iter().flatten().all(|reply| reply.status == status));
        assert!(calls.contains(&apps[0].call_count()), "{status}: {} calls", apps[0].call_count());
        // Each lease acquisition is one `SET`, and so is the shared 404.
        assert!(redis.count_calls("set") <= 2, "{status}");
        let before = apps[0].call_count();
        apps[1].get("/").await;
        assert_eq!(apps[0].call_count(), before + 1);
    }
}

#[tokio::test]
async fn promotion_from_redis_does_not_extend_ttl() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let [a, b] = start_nodes(&redis, create_exact_policy(secs(2)), &mock_origin).await;
    a.get("k").await.unwrap();
    let filled = Instant::now();
    sleep(ms(500)).await;
    assert_eq!(b.get("k").await, Ok(1));
    tokio::time::sleep_until(filled + secs(2)).await;
    assert_eq!(b.get("k").await, Ok(2));
}

#[tokio::test]
async fn new_policy_ttl_and_tags_apply_to_existing_records() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let [old] = start_nodes(&redis, Policy::forever(), &mock_origin).await;
    assert_eq!([old.get("a").await, old.get("b").await], [Ok(1), Ok(2)]);
    old.cache.invalidate_tag("new").await.unwrap();
    sleep(ms(200)).await;
    assert_eq!(
        start_node(build_with_long_timeout(&redis), create_exact_policy(ms(100)), &mock_origin).await.get("a").await,
        Ok(3)
    );
    assert_eq!(
        start_node(build_with_long_timeout(&redis), create_minute_policy().tag("new"), &mock_origin)
            .await
            .get("b")
            .await,
        Ok(4)
    );
}

#[tokio::test]
async fn hot_keys_are_revalidated_against_redis_in_background() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let client =
        start_node(build_with_long_timeout(&redis).memory_ttl(secs(2)), create_minute_policy(), &mock_origin).await;
    assert_eq!([client.get("busy").await, client.get("idle").await], [Ok(1), Ok(2)]);
    wait_for_records(&redis, 2).await;
    redis.run_command(&["CONFIG", "RESETSTAT"]);
    for _ in 0..400 {
        assert_eq!(client.get("busy").await, Ok(1));
        sleep(ms(10)).await;
    }
    assert!((2..=5).contains(&redis.count_calls("get")));
    assert_eq!(client.cache.stats().redis_hits, 0);
    assert_eq!((client.get("idle").await, client.cache.stats().redis_hits), (Ok(2), 1));
}

#[tokio::test]
async fn response_tag_purge_invalidates_fill_on_another_node() {
    let (redis, mock_origin) =
        (Redis::start(), MockOrigin::from_actions([OriginAction::Respond(ms(500)), OriginAction::Respond(LATENCY)]));
    let [filler, purger] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    let first = filler.spawn_get("k");
    wait_until("the origin is called", async || mock_origin.calls.get() == 1).await;
    purger.cache.invalidate_tag("result:k").await.unwrap();
    assert_eq!(purger.get("k").await, Ok(2));
    assert_eq!((first.await.unwrap(), filler.get("k").await), (Ok(1), Ok(2)));
}

#[tokio::test]
async fn new_node_applies_earlier_purges_and_reuses_other_records() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let policy = create_minute_policy().stale_while_revalidate(secs(60));
    let [early] = start_nodes(&redis, policy.clone(), &mock_origin).await;
    for key in ["kept", "tagged", "named", "soft"] {
        early.get(key).await.unwrap();
    }
    // More than one page of the log.
    early.cache.invalidate_tags((0..5000).map(|n| n.to_string())).await.unwrap();
    early.cache.invalidate_tag("result:tagged").await.unwrap();
    early.invalidate("named").await;
    early.cache.expire_tag("result:soft").await.unwrap();
    let [late] = start_nodes(&redis, policy.clone(), &mock_origin).await;
    assert_eq!([late.get("kept").await, late.get("tagged").await, late.get("named").await], [Ok(1), Ok(5), Ok(6)]);
    assert_eq!((late.get("soft").await, late.cache.stats().stale), (Ok(4), 1));
    wait_until("the refresh ends", async || late.get("soft").await == Ok(7)).await;

    late.cache.clear().await.unwrap();
    wait_until("the clear arrives", async || early.get("kept").await == Ok(8)).await;
    assert_eq!(start_nodes::<1>(&redis, policy, &mock_origin).await[0].get("tagged").await, Ok(9));
}

#[tokio::test]
async fn purge_log_is_capped_and_trimmed_purges_still_apply() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let [client] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    assert_eq!([client.get("purged").await, client.get("busy").await], [Ok(1), Ok(2)]);
    client.invalidate("purged").await;
    for batch in 0..22 {
        client.cache.invalidate_tags((0..5000).map(|n| format!("{batch}:{n}"))).await.unwrap();
        assert_eq!(client.get("busy").await, Ok(2));
    }
    assert_eq!(redis.run_command(&["ZCARD", "test:purges"]), "100002");
    assert_eq!(start_nodes::<1>(&redis, create_minute_policy(), &mock_origin).await[0].get("purged").await, Ok(3));
}

#[tokio::test]
async fn heartbeat_detects_purge_with_lost_notification() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let [listener] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    assert_eq!(listener.get("k").await, Ok(1));
    // Index 1 of the log is the route's declaration. Index 2 now holds a `clear` that was never published.
    wait_until("the route is declared", async || redis.run_command(&["ZCOUNT", "test:purges", "1", "1"]) == "1").await;
    redis.run_command(&["ZADD", "test:purges", "2", "0000000000000000"]);
    wait_until("the purge is noticed", async || listener.get("k").await == Ok(2)).await;

    redis.run_command(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    wait_until("the node subscribes again", async || {
        redis.run_command(&["PUBSUB", "NUMSUB", "test:notices:0"]).ends_with('1')
    })
    .await;
    assert_eq!(listener.get("k").await, Ok(2));
}

#[tokio::test]
async fn versions_share_purges_and_namespaces_are_isolated() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let blue = start_node(build_with_long_timeout(&redis).version("blue"), create_minute_policy(), &mock_origin).await;
    let green =
        start_node(build_with_long_timeout(&redis).version("green"), create_minute_policy(), &mock_origin).await;
    let other =
        start_node(build_with_long_timeout(&redis).redis(redis.url(), "other"), create_minute_policy(), &mock_origin)
            .await;
    assert_eq!([blue.get("k").await, green.get("k").await, other.get("k").await], [Ok(1), Ok(2), Ok(3)]);

    // A process that only purges need not wait for the connection.
    build_with_long_timeout(&redis).build().unwrap().invalidate_path("/k").await.unwrap();
    wait_until("blue is purged", async || blue.get("k").await == Ok(4)).await;
    wait_until("green is purged", async || green.get("k").await == Ok(5)).await;
    assert_eq!(other.get("k").await, Ok(3));
}

#[test]
fn cache_can_be_built_outside_runtime() {
    let redis = Redis::start();
    let cache = build_with_long_timeout(&redis).build().unwrap();
    assert_eq!(spawn_on_own_runtime(async move || cache.clear().await).join().unwrap(), Ok(()));
}

#[tokio::test]
async fn redis_keys_expire_and_contain_no_request_text() {
    let redis = Redis::start();
    let policy = Policy::forever().per_user().tag("secret-tag");
    let app = TestApp::with_cache(
        &connect(build_with_long_timeout(&redis)).await,
        |it| it.policy(policy),
        |_, _| ([("vary", "cookie")], "page"),
    );
    app.get_with_headers("/secret-path?token=secret", &[("cookie", "secret=1")]).await;
    wait_for_records(&redis, 1).await;
    app.cache.invalidate_tag("secret-tag").await.unwrap();
    redis.run_command(&["CONFIG", "SET", "rdbcompression", "no"]);
    for key in redis.list_keys("*") {
        assert!((1..=30 * 24 * 3600).contains(&redis.run_command(&["TTL", &key]).parse::<i64>().unwrap()));
        assert!(!(redis.run_command(&["DUMP", &key]) + &key).contains("secret"));
    }
}

#[tokio::test]
async fn shutdown_completes_writes_and_releases_leases() {
    let (redis, mock_origin) =
        (Redis::start(), MockOrigin::from_actions([OriginAction::Hang, OriginAction::Respond(LATENCY)]));
    let [client] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    client.spawn_get("hung");
    wait_until("the origin is called", async || mock_origin.calls.get() == 1).await;
    client.get("k").await.unwrap();
    client.cache.shutdown().await.unwrap();
    assert_eq!((redis.list_keys("test:{*}").len(), redis.list_keys("*:lease").len()), (1, 0));
    assert_eq!((client.cache.stats().redis, client.get("k").await), (RedisState::Off, Ok(2)));
    assert!(client.cache.clear().await.unwrap_err().to_string().contains("shut down"));
}

#[tokio::test]
async fn dropping_last_handle_stops_tasks_and_closes_connections() {
    let (redis, mock_origin) = (Redis::start(), MockOrigin::healthy());
    let [client] = start_nodes(&redis, create_minute_policy(), &mock_origin).await;
    client.get("k").await.unwrap();
    drop(client);
    let runtime = tokio::runtime::Handle::current().metrics();
    wait_until("the tasks end", async || runtime.num_alive_tasks() == 0).await;
    wait_until("the connections close", async || redis.run_command(&["CLIENT", "LIST"]).lines().count() == 1).await;
    assert_eq!(redis.list_keys("test:{*}").len(), 1);
}

#[tokio::test]
async fn client_errors_do_not_disable_coalescing_on_other_nodes() {
    let redis = Redis::start();
    let apps = start_apps(&redis, 429, &[]).await;
    join_all(apps.iter().map(|app| app.send_get_burst(3, "/"))).await;
    assert!(apps.iter().all(|app| app.cache.stats().entries == 0), "a node holds a marker");
}

#[tokio::test]
async fn head_only_response_is_not_served_to_get_on_another_node() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let start_node = async || {
        let cache = connect(build_with_long_timeout(&redis)).await;
        let route = get(async || "page").head(async || ());
        TestApp::from_router(
            Router::new().route("/", route).layer(StampedeLayer::new(&cache).policy(create_minute_policy())),
            &cache,
            &calls,
        )
    };
    let (a, b) = (start_node().await, start_node().await);
    a.send(build_request(Method::HEAD, "/", &[])).await;
    wait_for_records(&redis, 1).await;
    assert_eq!(b.get("/").await.text(), "page");
}

#[tokio::test]
async fn expired_variant_record_is_read_once_to_locate_other_variants() {
    let redis = Redis::start();
    let start_node = async || {
        let origin = |_, request: &Request| {
            let ttl = if get_request_header(request, "accept") == "brief" { ms(1) } else { secs(60) };
            ([("vary", "accept")], tower_stampede::MaxTtl(ttl), "page")
        };
        TestApp::with_cache(&connect(build_with_long_timeout(&redis)).await, configure_vary_only, origin)
    };
    let (a, b) = (start_node().await, start_node().await);
    a.get_with_headers("/", &[("accept", "brief")]).await;
    wait_for_records(&redis, 1).await;
    sleep(ms(5)).await;
    b.get_with_headers("/", &[("accept", "lasting")]).await;
    assert_eq!(b.cache.stats().entries, 3, "expected the base entry, the variant and the variant index");
}

#[tokio::test]
async fn reader_caps_records_at_its_ttl_and_not_found_ttl() {
    let redis = Redis::start();
    let start_node = async |ttl| {
        let origin = |_, request: &Request| StatusCode::from_bytes(&request.uri().path().as_bytes()[1..]).unwrap();
        TestApp::with_cache(
            &connect(build_with_long_timeout(&redis)).await,
            |it| it.policy(create_exact_policy(ttl).not_found_ttl(secs(60))),
            origin,
        )
    };
    let (old, new) = (start_node(secs(60)).await, start_node(ms(1)).await);
    tokio::join!(old.get("/200"), old.get("/404"));
    wait_for_records(&redis, 2).await;
    sleep(ms(5)).await;
    assert_eq!(new.get("/200").await.cache_status(), "fwd=miss; stored");
    assert_eq!(new.get("/404").await.detail(), "redis");
}
