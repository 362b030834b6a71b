//! Streamed, truncated, unbounded and oversized bodies.

use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;

use crate::support::*;

async fn read_chunk(body: &mut Body) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

/// An origin whose first response has `body`.
fn build_app_with_first_body(body: Body) -> TestApp {
    let body = Mutex::new(Some(body));
    TestApp::new(create_minute_policy(), move |_, _| body.lock().take().unwrap_or("second".into()))
}

fn build_small_cache() -> Cache {
    Cache::builder().max_body_bytes(1000).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn leader_receives_stream_incrementally_and_it_is_stored() {
    let (sender, body) = create_channel_body();
    let app = build_app_with_first_body(body);
    let mut first = app.send_streaming(build_request(Method::GET, "/", &[])).await.into_body();
    for chunk in ["a", "b"] {
        sender.send(Ok(chunk.into())).unwrap();
        assert_eq!(read_chunk(&mut first).await, chunk);
    }
    drop(sender);
    assert!(first.frame().await.is_none());
    let hit = app.get("/").await;
    assert_eq!((hit.text(), hit.length, app.call_count()), ("ab", Some(2), 1));
}

#[tokio::test(start_paused = true)]
async fn stalled_or_disconnected_leader_does_not_block_waiters() {
    for disconnects in [false, true] {
        let app = build_app_with_first_body(create_slow_body(["x"; 100], ms(1)));
        let first = (!disconnects).then_some(app.send_streaming(build_request(Method::GET, "/", &[])).await);
        assert!(app.send_get_burst(10, "/").await.iter().all(|reply| reply.body.len() == 100));
        assert_eq!(app.call_count(), 1);
        if let Some(first) = first {
            assert_eq!(Reply::read(first).await.body.len(), 100);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn truncated_body_is_neither_stored_nor_shared() {
    let (sender, body) = create_channel_body();
    let app = build_app_with_first_body(body);
    let mut first = app.send_streaming(build_request(Method::GET, "/", &[])).await.into_body();
    let (waiters, ()) = tokio::join!(app.send_get_burst(5, "/"), async {
        sleep(ms(5)).await;
        sender.send(Ok("half".into())).unwrap();
        sender.send(Err(std::io::Error::other("reset"))).unwrap();
    });
    assert_eq!(read_chunk(&mut first).await, "half");
    assert!(first.frame().await.unwrap().is_err());
    assert!(waiters.iter().all(|reply| reply.text() == "second"));
}

#[tokio::test(start_paused = true)]
async fn body_shorter_than_content_length_is_not_stored() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[("content-length", "10")]);
    for _ in 0..2 {
        assert!(app.send_streaming(build_request(Method::GET, "/", &[])).await.into_body().collect().await.is_err());
    }
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn stalled_body_of_known_length_fails_without_releasing_waiters() {
    let app =
        TestApp::new(create_minute_policy(), |_, _| ([("content-length", "1")], create_slow_body(["x"], secs(999))));
    let open = || app.send_streaming(build_request(Method::GET, "/", &[]));
    let mut responses = futures_util::future::join_all((0..10).map(|_| open())).await;
    assert!(responses[2..].iter().all(|response| response.status() == 504));
    assert!(responses.remove(0).into_body().collect().await.is_err());
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn unbounded_body_streams_immediately_and_is_shared_unless_event_stream() {
    // A waiter joins a shared body at its first chunk.
    for (content_type, expected_wait, expected_calls) in
        [("Text/Event-Stream; charset=utf-8", LATENCY * 2, 3), ("text/plain", LATENCY + ms(100), 1)]
    {
        let app = TestApp::new(create_minute_policy(), move |_, _| {
            ([("content-type", content_type)], create_slow_body(std::iter::repeat("tick"), ms(100)))
        });
        let started = Instant::now();
        let read_stream = async || {
            let mut body = app.send_streaming(build_request(Method::GET, "/", &[])).await.into_body();
            let opened_after = started.elapsed();
            for _ in 0..400 {
                assert_eq!(read_chunk(&mut body).await, "tick");
            }
            opened_after
        };
        assert_eq!(tokio::join!(read_stream(), read_stream(), read_stream()), (LATENCY, expected_wait, expected_wait));
        assert_eq!(app.call_count(), expected_calls);
    }
}

#[tokio::test(start_paused = true)]
async fn oversized_body_is_delivered_complete_and_not_stored() {
    let bodies: [fn() -> Body; 3] = [
        || vec![b'x'; 1001].into(),
        || create_slow_body(std::iter::repeat_n("xxxxxxx", 143), ms(1)),
        || Body::from_stream(futures_util::stream::iter([(); 143].map(|()| std::io::Result::Ok("xxxxxxx")))),
    ];
    for body in bodies {
        let app = TestApp::with_cache(&build_small_cache(), |it| it.policy(create_minute_policy()), move |_, _| body());
        assert!(app.send_get_burst(5, "/").await.iter().all(|reply| reply.body == [b'x'; 1001][..]));
        assert_eq!(app.call_count(), 1);
        assert_eq!((app.get("/").await.body.len(), app.call_count()), (1001, 2));
    }
    let app =
        TestApp::with_cache(&build_small_cache(), |it| it.policy(create_minute_policy()), |_, _| vec![b'x'; 1000]);
    assert_eq!(app.get("/").await.cache_status(), "fwd=miss; stored");
}

#[tokio::test(start_paused = true)]
async fn trailers_pass_through_and_are_not_stored() {
    let app = TestApp::new(create_minute_policy(), |_, _| {
        let frames = [Frame::data(Bytes::from("data")), Frame::trailers(build_header_map(&[("grpc-status", "0")]))];
        Body::new(StreamBody::new(futures_util::stream::iter(frames.map(std::io::Result::Ok))))
    });
    for call in 1..=2 {
        let body = app.send_streaming(build_request(Method::GET, "/", &[])).await.into_body().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
        assert_eq!((body.to_bytes(), app.call_count()), ("data".into(), call));
    }
}

#[tokio::test(start_paused = true)]
async fn empty_response_with_extension_is_not_shared() {
    #[derive(Clone)]
    struct Template;
    let empty_app = TestApp::new(create_minute_policy(), |_, _| (axum::Extension(Template), ()));
    assert!(empty_app.send_get_burst(5, "/").await.iter().all(|reply| reply.extensions.get::<Template>().is_some()));
    assert_eq!(empty_app.get("/").await.detail(), "response-extension");

    let nonempty_app = TestApp::new(create_minute_policy(), |_, _| (axum::Extension(Template), "page"));
    assert!(nonempty_app.get("/").await.extensions.get::<Template>().is_some());
    assert_eq!(nonempty_app.get("/").await.detail(), "memory");
    for status in [StatusCode::NO_CONTENT, StatusCode::MOVED_PERMANENTLY] {
        let bodiless = TestApp::new(create_minute_policy(), move |_, _| (status, axum::Extension(Template), ()));
        assert_eq!(bodiless.get("/").await.cache_status(), "fwd=miss; stored");
    }
    let tagged = TestApp::new(create_minute_policy(), |_, _| (Tags::new(["a"]), ()));
    assert_eq!(tagged.get("/").await.cache_status(), "fwd=miss; stored");
}

#[tokio::test(start_paused = true)]
async fn head_fills_with_get_only_outside_router() {
    for (is_around_router, expected) in [(false, "page 2"), (true, "page 1")] {
        let (cache, calls) = (Cache::new(), Counter::default());
        let (layer, counter) = (StampedeLayer::new(&cache).policy(create_minute_policy()), calls.clone());
        let router = Router::new().route("/", get(async move || format!("page {}", counter.increment())));
        let service =
            if is_around_router { box_service(layer.layer(router)) } else { box_service(router.layer(layer)) };
        let app = TestApp { service, cache, calls };
        for _ in 0..3 {
            let head = app.send(build_request(Method::HEAD, "/", &[])).await;
            assert_eq!((head.text(), &*head.header("content-length")), ("", "6"));
            assert_eq!(app.get("/").await.text(), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn head_handler_response_is_served_only_to_head() {
    for (status, vary) in [(200, "accept"), (200, ""), (204, ""), (404, "")] {
        let (cache, calls) = (Cache::new(), Counter::default());
        let (get_calls, head_calls) = (calls.clone(), calls.clone());
        let page = async move || {
            get_calls.increment();
            sleep(LATENCY).await;
            ([("vary", vary)], "page")
        };
        let head_handler = async move || {
            head_calls.increment();
            sleep(LATENCY).await;
            (StatusCode::from_u16(status).unwrap(), [("vary", vary), ("content-length", "4")])
        };
        let policy = create_minute_policy().stale_while_revalidate(secs(60)).not_found_ttl(secs(60));
        let router =
            Router::new().route("/", get(page).head(head_handler)).layer(StampedeLayer::new(&cache).policy(policy));
        let app = TestApp::from_router(router, &cache, &calls);
        // Cold, then stale so that a HEAD starts the refresh, then fresh again.
        for (wait, calls) in [(0, 2), (61, 4), (1, 4)] {
            sleep(secs(wait)).await;
            let methods = [Method::HEAD, Method::GET].into_iter().cycle();
            let replies =
                app.send_burst(20, |n| build_request(methods.clone().nth(n).unwrap(), "/", &[("accept", "*/*")])).await;
            for pair in replies.chunks(2) {
                assert_eq!((pair[0].status, pair[1].status, pair[1].text()), (status, 200, "page"));
                assert_eq!(pair[0].header("etag"), "");
                assert!(status == 204 || pair[0].length == Some(4), "{:?}", pair[0]);
            }
            sleep(LATENCY * 2).await;
            assert_eq!(app.call_count(), calls);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn head_reports_content_length_of_get() {
    let private = || ([("set-cookie", "a=1")], "page").into_response();
    let failure = || (StatusCode::INTERNAL_SERVER_ERROR, "down").into_response();
    let stream = || create_slow_body(["pa", "ge"], ms(1)).into_response();
    let cases = [(private as fn() -> Response, [Some(4); 2]), (failure, [Some(4); 2]), (stream, [None, Some(4)])];
    for (respond, lengths) in cases {
        let TestApp { service, cache, calls } = TestApp::without_cache(move |_, _| respond());
        let router =
            Router::new().fallback_service(service).layer(StampedeLayer::new(&cache).policy(create_minute_policy()));
        for head in
            TestApp::from_router(router, &cache, &calls).send_burst(5, |_| build_request(Method::HEAD, "/", &[])).await
        {
            assert!(lengths.contains(&head.length), "{head:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn head_that_bypasses_coalescing_does_not_store_empty_body() {
    let app = TestApp::new(create_minute_policy(), |call, request| match (call, request.method()) {
        (1, _) => ([("set-cookie", "a=1")], "page").into_response(),
        (_, &Method::HEAD) => ().into_response(),
        _ => "page".into_response(),
    });
    app.get("/").await;
    app.send(build_request(Method::HEAD, "/", &[])).await;
    assert_eq!(app.get("/").await.text(), "page");
}

#[tokio::test(start_paused = true)]
async fn long_downloads_release_their_buffers() {
    let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
    let app = TestApp::with_cache(
        &cache,
        |it| it.policy(create_minute_policy()),
        |_, request| {
            let chunks = if request.uri() == "/long" { usize::MAX } else { 100 };
            create_slow_body(std::iter::repeat_n(vec![0; 1000], chunks), ms(1))
        },
    );
    let mut downloads = Vec::new();
    for _ in 0..5 {
        let mut body = app.send_streaming(build_request(Method::GET, "/long", &[])).await.into_body();
        for _ in 0..300 {
            read_chunk(&mut body).await;
        }
        downloads.push(body);
    }
    app.get("/short").await;
    assert_eq!(app.get("/short").await.detail(), "memory");
}

#[tokio::test(start_paused = true)]
async fn body_transfer_time_counts_against_max_age() {
    let headers = [("cache-control", "max-age=10"), ("content-length", "1")];
    let app = TestApp::new(create_minute_policy(), move |_, _| (headers, create_slow_body(["x"], secs(3))));
    app.get("/").await;
    assert_eq!(app.get("/").await.header("age"), "6");
    sleep(secs(4)).await;
    app.get("/").await;
    assert_eq!(app.call_count(), 2);
}

/// Builds an app whose entry has just expired, and whose origin now delays each body chunk by 5 s.
async fn build_stale_app_with_slow_body(policy: Policy) -> TestApp {
    let app =
        TestApp::new(policy, |call, _| create_slow_body([call.to_string()], if call == 1 { ms(1) } else { secs(5) }));
    app.get("/").await;
    sleep(secs(61)).await;
    app
}

#[tokio::test(start_paused = true)]
async fn slow_refresh_keeps_stale_entry_usable() {
    let app = build_stale_app_with_slow_body(create_minute_policy().stale_while_revalidate(secs(60))).await;
    app.get("/").await;
    sleep(secs(3)).await;
    assert!(app.send_get_burst(10, "/").await.iter().all(|reply| reply.text() == "1"));
}

#[tokio::test(start_paused = true)]
async fn origin_timeout_does_not_truncate_stream() {
    let cache = Cache::builder().origin_timeout(secs(1)).build().unwrap();
    let app = TestApp::with_cache(
        &cache,
        |it| it.policy(create_minute_policy()),
        |_, _| create_slow_body(["a"; 10], ms(400)),
    );
    assert!(app.send_get_burst(3, "/").await.iter().all(|reply| reply.body.len() == 10));
}

#[tokio::test(start_paused = true)]
async fn slow_body_is_failure_while_stale_entry_exists() {
    let app = build_stale_app_with_slow_body(create_minute_policy().stale_if_error(secs(60))).await;
    let stale = app.send_get_burst(10, "/").await.iter().filter(|reply| reply.text() == "1").count();
    assert_eq!((stale, app.call_count(), app.cache.stats().origin_failures), (8, 3, 2));
}
