//! Waiters read a shareable body as it arrives, also when it is too large to store.

use futures_util::future::join_all;
use http_body_util::BodyExt;

use crate::support::*;

const MEMORY_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 16 << 10;
/// The body is four times [`MEMORY_BYTES`].
const CHUNK_COUNT: usize = 256;

/// Each byte of chunk `index` is `index + seed`, modulo 256.
fn create_chunk(index: usize, seed: usize) -> Bytes {
    vec![(index + seed) as u8; CHUNK_BYTES].into()
}

fn create_large_body(seed: usize) -> Body {
    create_slow_body((0..CHUNK_COUNT).map(move |index| create_chunk(index, seed)), ms(1))
}

fn build_app<R: IntoResponse>(origin: impl Fn(usize, &Request) -> R + Send + Sync + 'static) -> TestApp {
    TestApp::with_cache(&Cache::builder().memory_bytes(MEMORY_BYTES).build().unwrap(), configure_vary_only, origin)
}

async fn open_body(app: &TestApp, headers: &[(&str, &str)]) -> Body {
    app.send_streaming(build_request(Method::GET, "/", headers)).await.into_body()
}

/// Reads a large body and calls `on_chunk` with each index. Returns the body's seed, or its error.
async fn read_large_body(mut body: Body, mut on_chunk: impl AsyncFnMut(usize)) -> Result<usize, String> {
    let (mut seed, mut index) = (None, 0);
    while let Some(frame) = body.frame().await {
        let chunk = frame.map_err(|error| error.to_string())?.into_data().unwrap();
        assert!(chunk == create_chunk(index, *seed.get_or_insert(chunk[0].into())), "chunk {index} is wrong");
        on_chunk(index).await;
        index += 1;
    }
    assert_eq!(index, CHUNK_COUNT, "the body was truncated without an error");
    Ok(seed.unwrap())
}

async fn download(app: &TestApp, headers: &[(&str, &str)]) -> Result<usize, String> {
    read_large_body(open_body(app, headers).await, async |_| ()).await
}

/// Downloads the body, and stops reading for 10 s before chunk `pause_index`.
async fn download_with_pause(app: &TestApp, pause_index: usize) -> Result<usize, String> {
    let pause_before = async |index| {
        if index == pause_index {
            sleep(secs(10)).await;
        }
    };
    let body = open_body(app, &[]).await;
    pause_before(0).await;
    read_large_body(body, async |index| pause_before(index + 1).await).await
}

#[tokio::test(start_paused = true)]
async fn concurrent_downloads_share_one_call_in_bounded_memory() {
    for has_length in [true, false] {
        let produced = Counter::default();
        let counter = produced.clone();
        let app = build_app(move |_, _| {
            let counter = counter.clone();
            let chunks = (0..CHUNK_COUNT).map(move |_| create_chunk(counter.increment() - 1, 0));
            (has_length.then_some([("content-length", CHUNK_COUNT * CHUNK_BYTES)]), create_slow_body(chunks, ms(1)))
        });
        // The origin is faster than the readers, so only backpressure bounds the buffered bytes.
        let check_lag = async |index| {
            let lag_bytes = (produced.get() - index) * CHUNK_BYTES;
            assert!(lag_bytes <= MEMORY_BYTES / 2, "a reader is {lag_bytes} bytes behind the origin");
            sleep(ms(5)).await;
        };
        let read_body = async || read_large_body(open_body(&app, &[]).await, check_lag).await;
        assert_eq!(join_all((0..500).map(|_| read_body())).await, vec![Ok(0); 500]);
        assert_eq!((app.call_count(), app.cache.stats().collapsed), (1, 499));
    }
}

#[tokio::test(start_paused = true)]
async fn later_bursts_coalesce_despite_too_large_marker() {
    let app = build_app(|call, _| create_large_body(call));
    for call in 1..=3 {
        assert_eq!(join_all((0..10).map(|_| download(&app, &[]))).await, vec![Ok(call); 10]);
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_reads_storable_body_before_it_ends() {
    let app = build_app(|_, _| create_slow_body(["a", "b", "c"], ms(100)));
    let started = Instant::now();
    let read_body = async || {
        let mut body = open_body(&app, &[]).await;
        let first = body.frame().await.unwrap().unwrap().into_data().unwrap();
        assert_eq!((&*first, started.elapsed()), (&b"a"[..], LATENCY + ms(100)));
        assert_eq!(body.collect().await.unwrap().to_bytes(), "bc");
    };
    tokio::join!(read_body(), read_body());
    let hit = app.get("/").await;
    assert_eq!((hit.text(), &*hit.detail(), app.call_count()), ("abc", "memory", 1));
}

#[tokio::test(start_paused = true)]
async fn slow_reader_gets_whole_body_and_does_not_block_others() {
    for (slow_reader, pause_index) in [(0, 0), (0, 100), (2, 0), (2, 100)] {
        let (app, started) = (build_app(|_, _| create_large_body(0)), Instant::now());
        let read_body = async |reader| {
            let is_slow = reader == slow_reader;
            assert_eq!(download_with_pause(&app, if is_slow { pause_index } else { usize::MAX }).await, Ok(0));
            assert!(is_slow || started.elapsed() < secs(1), "a fast reader took {:?}", started.elapsed());
        };
        join_all((0..3).map(read_body)).await;
        assert_eq!((app.call_count(), app.cache.stats().origin.in_flight), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn only_reader_may_pause_without_second_call() {
    let app = build_app(|call, _| create_large_body(call));
    assert_eq!((download_with_pause(&app, 100).await, app.call_count()), (Ok(1), 1));
}

#[tokio::test(start_paused = true)]
async fn slow_reader_gets_error_if_second_response_differs() {
    let second_responses: [fn() -> Response; 6] = [
        || create_large_body(1).into_response(),
        || ([("etag", "\"new\"")], create_large_body(0)).into_response(),
        || ([("cache-control", "private")], create_large_body(0)).into_response(),
        || (StatusCode::INTERNAL_SERVER_ERROR, create_large_body(0)).into_response(),
        || create_chunk(0, 0).into_response(),
        || std::panic::resume_unwind(Box::new("the origin panics")),
    ];
    for (case, respond) in second_responses.into_iter().enumerate() {
        let app = build_app(move |call, _| if call == 1 { create_large_body(0).into_response() } else { respond() });
        let (fast, slow) = tokio::join!(download(&app, &[]), download_with_pause(&app, 100));
        assert_eq!((fast, slow.is_err(), app.call_count()), (Ok(0), true, 2), "case {case}");
    }
}

#[tokio::test(start_paused = true)]
async fn broken_stream_fails_every_reader() {
    // The origin fails before and after `max_body_bytes`: with an error, a short body or a panic.
    for (sent_count, fault) in [2, 100].into_iter().flat_map(|count| ["error", "short", "panic"].map(|it| (count, it)))
    {
        let app = build_app(move |_, _| {
            let chunks = futures_util::stream::unfold(0, move |index| async move {
                sleep(ms(1)).await;
                match fault {
                    _ if index < sent_count => Some((Ok(create_chunk(index, 0)), index + 1)),
                    "error" => Some((Err(std::io::Error::other("connection reset")), index)),
                    "short" => None,
                    _ => std::panic::resume_unwind(Box::new("the body panics")),
                }
            });
            (
                (fault == "short").then(|| [("content-length", (sent_count + 1) * CHUNK_BYTES)]),
                Body::from_stream(chunks),
            )
        });
        let results = join_all((0..10).map(|_| download(&app, &[]))).await;
        assert!(results.iter().all(Result::is_err), "{fault} after {sent_count} chunks: {results:?}");
        assert_eq!(app.call_count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn stream_continues_without_leader_and_stops_without_readers() {
    let (sender, body) = create_channel_body();
    let body = parking_lot::Mutex::new(Some(body));
    let app = build_app(move |_, _| body.lock().take().unwrap());
    sender.send(Ok("first".into())).unwrap();
    let (leader, mut waiter) = tokio::join!(open_body(&app, &[]), open_body(&app, &[]));
    drop(leader);
    sleep(secs(60)).await;
    sender.send(Ok("second".into())).unwrap();
    for expected in ["first", "second"] {
        assert_eq!(waiter.frame().await.unwrap().unwrap().into_data().unwrap(), expected);
    }
    drop(waiter);
    sleep(ms(1)).await;
    assert!(sender.is_closed(), "the origin's body was not dropped");
}

#[tokio::test(start_paused = true)]
async fn event_streams_and_private_responses_are_not_shared() {
    for header in [
        ("content-type", "text/event-stream"),
        ("cache-control", "private"),
        ("cache-control", "no-store"),
        ("set-cookie", "session=1"),
        ("x-auth-token", "secret"),
        ("vary", "*"),
        ("trailer", "server-timing"),
    ] {
        let app = build_app(move |call, _| ([header], create_large_body(call)));
        let mut results = join_all((0..4).map(|_| download(&app, &[]))).await;
        results.sort();
        assert_eq!(results, [1, 2, 3, 4].map(Ok), "{header:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn per_request_headers_of_stream_are_sent_only_to_leader() {
    let app = build_app(|_, _| ([("x-request-id", "leader"), ("x-next-page-token", "2")], create_large_body(0)));
    let replies = app.send_get_burst(3, "/").await;
    assert_eq!(replies.iter().map(|reply| reply.header("x-request-id")).collect::<Vec<_>>(), ["leader", "", ""]);
    assert!(replies.iter().all(|reply| reply.header("x-next-page-token") == "2"));
}

#[tokio::test(start_paused = true)]
async fn late_request_joins_only_stream_of_its_variant() {
    let app = build_app(|_, request| {
        ([("vary", "x-seed")], create_large_body(get_request_header(request, "x-seed").parse().unwrap()))
    });
    let download_after = async |delay, seed| {
        sleep(delay).await;
        download(&app, &[("x-seed", seed)]).await
    };
    let late = LATENCY + ms(3);
    let results = tokio::join!(download_after(ms(0), "1"), download_after(late, "1"), download_after(late, "2"));
    assert_eq!((results, app.call_count()), ((Ok(1), Ok(1), Ok(2)), 2));
}

#[tokio::test(start_paused = true)]
async fn waiters_of_another_variant_share_one_stream() {
    let app = build_app(|_, request| {
        ([("vary", "x-seed")], create_large_body(get_request_header(request, "x-seed").parse().unwrap()))
    });
    let results = join_all((0..20).map(async |n| download(&app, &[("x-seed", ["0", "1"][n % 2])]).await)).await;
    assert_eq!((results, app.call_count()), ((0..20).map(|n| Ok(n % 2)).collect(), 2));
}

#[tokio::test(start_paused = true)]
async fn request_after_purge_does_not_join_earlier_stream() {
    for purge in ["path", "response tag", "soft", "unrelated"] {
        let app = build_app(|call, _| (Tags::new(["tag"]), create_large_body(call)));
        let download_after_purge = async {
            sleep(LATENCY + ms(3)).await;
            match purge {
                "path" => app.cache.invalidate_path("/").await.unwrap(),
                "response tag" => app.cache.invalidate_tag("tag").await.unwrap(),
                "soft" => app.cache.expire_tag("tag").await.unwrap(),
                _ => app.cache.invalidate_tag("other").await.unwrap(),
            }
            join_all((0..5).map(|_| download(&app, &[]))).await
        };
        let expected = vec![Ok(if purge == "unrelated" { 1 } else { 2 }); 5];
        assert_eq!(tokio::join!(download(&app, &[]), download_after_purge), (Ok(1), expected), "{purge}");
    }
}

#[tokio::test(start_paused = true)]
async fn request_after_start_of_body_is_dropped_makes_new_call() {
    let app = build_app(|call, _| create_large_body(call));
    let download_late = async {
        sleep(ms(150)).await;
        download(&app, &[]).await
    };
    assert_eq!(tokio::join!(download(&app, &[]), download_late), (Ok(1), Ok(2)));
}

#[tokio::test(start_paused = true)]
async fn head_range_and_conditional_waiters_get_their_own_responses() {
    let app = build_app(|_, request| match &*get_request_header(request, "range") {
        "" => ([("etag", "\"a\"")], create_large_body(0)).into_response(),
        _ => (StatusCode::PARTIAL_CONTENT, [("content-range", "bytes 0-3/*")], "part").into_response(),
    });
    let (full, head, range, conditional) = tokio::join!(
        download(&app, &[]),
        app.send(build_request(Method::HEAD, "/", &[])),
        app.get_with_headers("/", &[("range", "bytes=0-3")]),
        app.get_with_headers("/", &[("if-none-match", "\"a\"")]),
    );
    assert_eq!((full, head.status, range.status, range.text()), (Ok(0), 200, 206, "part"));
    // The origin ignores the condition.
    assert_eq!(conditional.status, 200);
}

#[tokio::test(start_paused = true)]
async fn waiters_share_stream_whose_leader_does_not_read_it() {
    for (method, headers) in [(Method::HEAD, &[][..]), (Method::GET, &[("if-none-match", "\"a\"")])] {
        let app = build_app(|call, _| ([("etag", "\"a\"")], create_large_body(call)));
        let downloads = join_all((0..5).map(|_| download(&app, &[])));
        let (leader, results) = tokio::join!(app.send(build_request(method, "/", headers)), downloads);
        assert_eq!((leader.body.len(), results), (0, vec![Ok(1); 5]));
    }
}

#[tokio::test]
async fn downloads_over_sockets_are_complete() {
    for is_http2 in [false, true] {
        let app = build_app(|_, _| create_large_body(0));
        let address = spawn_server(Router::new().fallback_service(app.service)).await;
        let client = connect_client(address, is_http2, &app.calls);
        let expected: Vec<u8> = (0..CHUNK_COUNT).flat_map(|index| create_chunk(index, 0)).collect();
        assert!(client.send_get_burst(8, "/").await.iter().all(|reply| reply.body == expected));
    }
}
