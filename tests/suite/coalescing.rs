//! Flight results as observed over HTTP.

use std::convert::Infallible;

use axum::extract::Path;
use tower::{Service, limit::ConcurrencyLimitLayer};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn cache_status_distinguishes_leader_waiters_and_hits() {
    let app = TestApp::with_counting_origin(create_minute_policy().stale_while_revalidate(secs(1)), 200, &[]);
    let replies = app.send_get_burst(2, "/").await;
    assert_eq!(replies[0].header("cache-status"), "stampede; fwd=miss; stored");
    assert_eq!(replies[1].cache_status(), "fwd=miss; collapsed");
    assert_eq!(app.get("/").await.cache_status(), "hit; detail=memory");
    sleep(secs(60)).await;
    assert_eq!(app.get("/").await.cache_status(), "hit; detail=stale-while-revalidate");
}

#[tokio::test(start_paused = true)]
async fn cache_status_appends_to_upstream_value_and_can_be_disabled() {
    let upstream = [("cache-status", "cdn; hit")];
    let app = TestApp::with_counting_origin(create_minute_policy(), 200, &upstream);
    assert_eq!(app.get("/").await.header("cache-status"), "cdn; hit, stampede; fwd=miss; stored");
    assert_eq!(app.get("/").await.header("cache-status"), "cdn; hit, stampede; hit; detail=memory");

    let app_without_status = TestApp::with_cache(
        &Cache::builder().cache_status(false).build().unwrap(),
        |it| it.policy(create_minute_policy()),
        |_, _| "",
    );
    for headers in [&[][..], &[], &[], &[], &[("cookie", "a=b")]] {
        assert_eq!(app_without_status.get_with_headers("/", headers).await.header("cache-status"), "");
    }
}

#[tokio::test(start_paused = true)]
async fn status_code_determines_cacheability() {
    // Origin calls for a burst of ten, and after one more request.
    let stored = [200, 203, 204, 300, 301, 308].map(|status| (status, 1, 1));
    let shared = [404, 410].map(|status| (status, 1, 2));
    let private = [201, 202, 206, 302, 303, 304, 307, 400, 401, 403, 429].map(|status| (status, 10, 11));
    let failed = [500, 503].map(|status| (status, 2, 3));
    for (status, burst_calls, total_calls) in [&stored[..], &shared, &private, &failed].concat() {
        let app = TestApp::with_counting_origin(create_minute_policy(), status, &[]);
        assert!(app.send_get_burst(10, "/").await.iter().all(|reply| reply.status == status));
        assert_eq!(app.call_count(), burst_calls, "{status}");
        // The backoff after a second failure.
        sleep(ms(100)).await;
        app.get("/").await;
        assert_eq!(app.call_count(), total_calls, "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn not_found_is_stored_for_not_found_ttl() {
    let app = TestApp::with_counting_origin(create_minute_policy().not_found_ttl(secs(5)), 404, &[]);
    app.get("/").await;
    sleep(secs(4)).await;
    assert_eq!(app.get("/").await.text(), "1");
    sleep(secs(1)).await;
    assert_eq!(app.get("/").await.text(), "2");
}

#[tokio::test(start_paused = true)]
async fn not_found_response_removes_stale_entry() {
    let status = |call| if call == 1 { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let app =
        TestApp::new(create_minute_policy().stale_while_revalidate(secs(60)), move |call, _| (status(call), "page"));
    app.get("/").await;
    sleep(secs(61)).await;
    assert_eq!(app.get("/").await.status, 200);
    sleep(secs(1)).await;
    assert_eq!(app.get("/").await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn private_response_releases_waiters_and_later_requests_bypass_coalescing() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[("cache-control", "private")]);
    for expected in [LATENCY * 2, LATENCY] {
        let started = Instant::now();
        // Below the initial adaptive limit, so that no call is queued.
        app.send_get_burst(10, "/").await;
        assert_eq!(started.elapsed(), expected);
    }
    assert_eq!(app.call_count(), 20);
}

#[tokio::test(start_paused = true)]
async fn cacheable_response_clears_marker() {
    let control = |call| [(header::CACHE_CONTROL, if call == 1 { "no-store" } else { "public" })];
    let app = TestApp::new(create_minute_policy(), move |call, _| (control(call), call.to_string()));
    assert_eq!(app.get("/").await.detail(), "no-store");
    assert_eq!(app.get("/").await.cache_status(), "fwd=miss; stored");
    assert_eq!(app.get("/").await.text(), "2");
}

#[tokio::test(start_paused = true)]
async fn client_error_is_not_shared() {
    let app = TestApp::new(create_minute_policy(), |_, request| match &*get_request_header(request, "x-bad") {
        "" => (StatusCode::OK, "page"),
        _ => (StatusCode::BAD_REQUEST, "your header is bad"),
    });
    let replies =
        app.send_burst(20, |n| build_request(Method::GET, "/", if n == 0 { &[("x-bad", "1")] } else { &[] })).await;
    assert_eq!(replies[0].status, 400);
    assert!(replies[1..].iter().all(|reply| reply.text() == "page"));
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn private_server_error_is_not_shared() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 500, &[("set-cookie", "id=1")]);
    let replies = app.send_get_burst(10, "/").await;
    assert_eq!([&replies[0], &replies[1]].map(|reply| (reply.status, reply.text())), [(500, "1"), (500, "2")]);
    assert!(replies[2..].iter().all(|reply| reply.status == 502 && reply.header("set-cookie").is_empty()));
}

#[tokio::test(start_paused = true)]
async fn origin_timeout_returns_504() {
    let cache = Cache::builder().origin_timeout(ms(10)).build().unwrap();
    let app = TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), |_, _| "too late");
    assert!(app.send_get_burst(10, "/").await.iter().all(|reply| reply.status == 504));
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn leaders_receive_service_error_and_waiters_receive_502() {
    let calls = Counter::default();
    let failing = tower::service_fn(move |_: http::Request<String>| {
        let call = calls.increment();
        async move {
            sleep(LATENCY).await;
            Err::<http::Response<String>, usize>(call)
        }
    });
    let service = StampedeLayer::new(&Cache::new()).policy(create_minute_policy()).layer(failing);
    let results = futures_util::future::join_all((0..4).map(|_| service.clone().oneshot(Default::default()))).await;
    let statuses: Vec<_> =
        results.into_iter().map(|result| result.map(|response| response.status().as_u16())).collect();
    assert_eq!(statuses, [Err(1), Err(2), Ok(502), Ok(502)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn immediate_failure_is_not_retried_by_each_late_waiter() {
    let (calls, gate) = (Counter::default(), std::sync::Arc::new(tokio::sync::Semaphore::new(0)));
    let origin = {
        let (calls, gate) = (calls.clone(), gate.clone());
        async move || {
            calls.increment();
            drop(gate.acquire().await);
            StatusCode::INTERNAL_SERVER_ERROR
        }
    };
    let router =
        Router::new().route("/", get(origin)).layer(StampedeLayer::new(&Cache::new()).policy(create_minute_policy()));
    let mut waiters: Vec<_> =
        (0..500).map(|_| Box::pin(router.clone().oneshot(build_request(Method::GET, "/", &[])))).collect();
    for waiter in &mut waiters {
        assert!(futures_util::FutureExt::now_or_never(waiter).is_none());
    }
    gate.add_permits(1);
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap().status(), 500);
    }
    assert_eq!(calls.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn background_refresh_receives_complete_request_head() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let counter = calls.clone();
    let handler = async move |Path(id): Path<u32>| format!("{id}:{}", counter.increment());
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy().stale_while_revalidate(secs(60)));
    let app = TestApp::from_router(Router::new().route("/{id}", get(handler)).layer(layer), &cache, &calls);
    app.get("/7").await;
    sleep(secs(61)).await;
    assert_eq!(app.get("/7").await.text(), "7:1");
    sleep(secs(1)).await;
    assert_eq!(app.get("/7").await.text(), "7:2");
}

#[tokio::test(start_paused = true)]
async fn hits_bypass_inner_backpressure_and_leak_no_permit() {
    let origin = TestApp::without_cache(|call, _| call.to_string());
    let limited = ConcurrencyLimitLayer::new(1).layer(origin.service);
    let mut service = StampedeLayer::new(&Cache::new()).policy(create_minute_policy()).layer(limited);
    let mut call = async |method, uri| -> Result<_, Infallible> {
        Ok(service.ready().await?.call(build_request(method, uri, &[])))
    };
    call(Method::GET, "/hot").await.unwrap().await.unwrap();
    let mut queued = Vec::new();
    for (method, uri) in [(Method::POST, "/a"), (Method::POST, "/b"), (Method::GET, "/c")] {
        queued.push(tokio::spawn(call(method, uri).await.unwrap()));
    }
    let started = Instant::now();
    call(Method::GET, "/hot").await.unwrap().await.unwrap();
    assert_eq!(started.elapsed(), Duration::ZERO);
    futures_util::future::try_join_all(queued).await.unwrap();
    assert_eq!(started.elapsed(), LATENCY * 3);
}

#[tokio::test(start_paused = true)]
async fn jitter_distributes_expiry_over_its_range() {
    let app = TestApp::with_counting_origin(create_exact_policy(secs(3600)).jitter(0.8..=1.2), 200, &[]);
    let request_all_keys = async || app.send_burst(2000, |n| build_request(Method::GET, &format!("/{n}"), &[])).await;
    request_all_keys().await;
    sleep(secs(2879)).await;
    request_all_keys().await;
    assert_eq!(app.call_count(), 2000);
    for quarter in 1..=4 {
        sleep(ms(360_250)).await;
        request_all_keys().await;
        assert!(
            (app.call_count() - 2000).abs_diff(500 * quarter) < 140,
            "{} after quarter {quarter}",
            app.call_count()
        );
    }
    assert_eq!(app.call_count(), 4000);
}

#[tokio::test(start_paused = true)]
async fn response_can_shorten_but_not_extend_ttl() {
    let cases = [("max-age=10", 10), ("max-age=10, s-maxage=20", 20), ("max-age=999", 60), ("MAX-AGE=\"5\"", 5)];
    for (control, ttl_seconds) in cases {
        let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[("cache-control", control)]);
        app.get("/").await;
        sleep(secs(ttl_seconds) - ms(1)).await;
        assert_eq!(app.get("/").await.text(), "1", "{control}");
        sleep(ms(1)).await;
        assert_eq!(app.get("/").await.text(), "2", "{control}");
    }
}

#[tokio::test(start_paused = true)]
async fn slower_uncoalesced_call_does_not_overwrite_newer_entry() {
    // The longer body exceeds `stream_timeout`, which would store a marker.
    for chunks in [1, 9] {
        let app = TestApp::new(create_minute_policy(), move |call, _| match call {
            1 => ([("cache-control", "private")], "first").into_response(),
            2 => create_slow_body(vec!["slow"; chunks], secs(1)).into_response(),
            _ => call.to_string().into_response(),
        });
        app.get("/").await;
        let _slow = app.send_streaming(build_request(Method::GET, "/", &[])).await;
        assert_eq!(app.get("/").await.text(), "3");
        sleep(secs(5)).await;
        assert_eq!(app.get("/").await.text(), "3", "{chunks}");
    }
}

#[tokio::test(start_paused = true)]
async fn coalescing_resumes_after_marker_expires() {
    let app = TestApp::new(create_minute_policy(), |call, _| {
        ([("cache-control", if call == 1 { "private" } else { "public" })], "page")
    });
    app.get("/").await;
    sleep(secs(11)).await;
    app.send_get_burst(10, "/").await;
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn request_joining_retry_shares_its_failure() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 500, &[]);
    let late = async {
        sleep(LATENCY * 3 / 2).await;
        app.get("/").await
    };
    let (_, late) = tokio::join!(app.send_get_burst(2, "/"), late);
    assert_eq!((late.text(), app.call_count()), ("2", 2));
}

#[tokio::test(start_paused = true)]
async fn request_after_purge_does_not_receive_earlier_failure() {
    let actions = [
        OriginAction::Fail,
        OriginAction::Hang,
        OriginAction::Hang,
        OriginAction::Hang,
        OriginAction::Fail,
        OriginAction::Respond(LATENCY),
    ];
    let client =
        TestClient::new(Interface::Layer, &Cache::new(), create_minute_policy(), &MockOrigin::from_actions(actions));
    client.spawn_get("k");
    for _ in 0..4 {
        client.spawn_get("k");
        sleep(ms(1)).await;
        client.cache.clear().await.unwrap();
    }
    // The first flight's waiter has started the retry. With four concurrent flights, a request
    // must join the latest one even if a purge has invalidated it.
    sleep(LATENCY).await;
    assert_eq!(client.call_count(), 5);
    client.cache.clear().await.unwrap();
    assert_eq!(client.get("k").await, Ok(6));
}

#[tokio::test(start_paused = true)]
async fn request_after_purge_does_not_receive_failure_with_purged_tag() {
    for (purged, expected) in [("named", "3"), ("other", "2")] {
        let app = TestApp::new(create_minute_policy(), |call, _| {
            (StatusCode::BAD_GATEWAY, Tags::new(["named"]), call.to_string())
        });
        let late = async {
            sleep(LATENCY * 3 / 2).await;
            app.cache.invalidate_tag(purged).await.unwrap();
            app.get("/").await
        };
        assert_eq!(tokio::join!(app.send_get_burst(2, "/"), late).1.text(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn oversized_failure_does_not_release_waiters() {
    let cache = Cache::builder().max_body_bytes(3).build().unwrap();
    let app = TestApp::with_cache(
        &cache,
        |it| it.policy(create_minute_policy()),
        |_, _| (StatusCode::INTERNAL_SERVER_ERROR, "down"),
    );
    app.send_get_burst(10, "/").await;
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn empty_failure_of_head_is_shared_with_get() {
    let app = TestApp::new(create_minute_policy(), |_, _| (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "5")]));
    let replies = app.send_burst(5, |n| build_request(if n < 4 { Method::HEAD } else { Method::GET }, "/", &[])).await;
    assert!(replies.iter().all(|reply| reply.header("retry-after") == "5"), "{replies:?}");
}
