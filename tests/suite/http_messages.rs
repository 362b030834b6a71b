//! Framing, protocol upgrades, and the headers of derived responses.

use std::io::Read;

use http_body_util::BodyExt;
use tokio::net::TcpStream;
use tower_http::compression::CompressionLayer;

use crate::support::*;

fn create_layer() -> StampedeLayer {
    StampedeLayer::new(&Cache::new()).policy(create_minute_policy())
}

#[tokio::test(start_paused = true)]
async fn optional_upgrade_offer_is_cached() {
    let offers: [&[(&str, &str)]; _] = [
        &[("upgrade", "h2c"), ("connection", "Upgrade, HTTP2-Settings"), ("http2-settings", "AAEAAEAAAAIAAAAA")],
        &[("upgrade", "TLS/1.2"), ("connection", "Upgrade")],
        &[("upgrade", "TLS/1.3, H2C"), ("connection", "Upgrade")],
    ];
    for headers in offers {
        let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[]);
        app.send_burst(100, |_| build_request(Method::GET, "/", headers)).await;
        assert_eq!((app.get("/").await.text(), app.call_count()), ("1", 1), "{headers:?}");
        for protocols in ["h2c, websocket", "tcp"] {
            assert_eq!(app.get_with_headers("/", &[("upgrade", protocols)]).await.detail(), "upgrade");
        }
    }
}

/// Sends a GET whose HEADERS frame does not end the stream, then after `delay` a final DATA frame with `data`.
async fn send_get_with_data_frame(
    address: std::net::SocketAddr,
    delay: Duration,
    data: &'static str,
) -> (String, Bytes) {
    let (sender, connection) = h2::client::handshake(TcpStream::connect(address).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::get(format!("http://{address}/")).body(()).unwrap();
    let (response, mut stream) = sender.ready().await.unwrap().send_request(request, false).unwrap();
    if !delay.is_zero() {
        sleep(delay).await;
    }
    // The server resets the stream if it has already responded.
    _ = stream.send_data(Bytes::from(data), true);
    let (head, mut body) = response.await.unwrap().into_parts();
    (head.headers["cache-status"].to_str().unwrap().to_owned(), body.data().await.unwrap().unwrap())
}

#[tokio::test]
async fn http2_get_with_empty_data_frame_is_hit() {
    let router = Router::new().route("/", get(async |body: String| format!("page{body}")));
    let address = spawn_server(router.layer(create_layer())).await;
    connect_client(address, true, &Counter::default()).get("/").await;
    for delay in [Duration::ZERO, ms(5)] {
        let (status, body) = send_get_with_data_frame(address, delay, "").await;
        assert_eq!((&*status, &*body), ("stampede; hit; detail=memory", &b"page"[..]), "{delay:?}");
        let (status, body) = send_get_with_data_frame(address, delay, " for a").await;
        assert_eq!((&*status, &*body), ("stampede; fwd=bypass; detail=request-body", &b"page for a"[..]));
    }
}

#[tokio::test]
async fn not_modified_has_no_wrong_content_length() {
    #[cached(ttl = "1m")]
    async fn annotated() -> &'static str {
        "page"
    }
    let router = Router::new()
        .route("/router", get(async || "page"))
        .route("/annotated", get(annotated))
        .layer(create_layer())
        .route("/method", get(async || "page").layer(create_layer()));
    let address = spawn_server(router).await;
    for is_http2 in [false, true] {
        let client = connect_client(address, is_http2, &Counter::default());
        for path in ["/router", "/annotated", "/method"] {
            let etag = client.get(path).await.header("etag");
            for (method, allowed_lengths) in [(Method::GET, &[""][..]), (Method::HEAD, &["", "4"])] {
                let reply = client.send(build_request(method.clone(), path, &[("if-none-match", &etag)])).await;
                let length = reply.header("content-length");
                assert_eq!(reply.status, 304);
                assert!(allowed_lengths.contains(&&*length), "{method} {path}, is_http2 {is_http2}: {length}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn content_digest_is_sent_only_with_complete_body() {
    const DIGEST: &str = "sha-256=:hNiYd/DUBB77a/kaFvAkjy/Vc+avBcGflr7bn4gveII=:";
    let headers = [("content-digest", DIGEST), ("repr-digest", DIGEST), ("etag", "\"v1\"")];
    let app = TestApp::new(create_minute_policy(), move |_, _| (headers, "0123456789"));
    for (method, condition, status) in [
        (Method::GET, Some(("range", "bytes=0-1")), 206),
        (Method::GET, Some(("range", "bytes=2-3")), 206),
        (Method::GET, Some(("range", "bytes=20-")), 416),
        (Method::GET, Some(("if-none-match", "\"v1\"")), 304),
        (Method::HEAD, None, 200),
    ] {
        let reply = app.send(build_request(method, "/", condition.as_slice())).await;
        assert_eq!((reply.status, &*reply.header("content-digest")), (status, ""));
    }
    assert_eq!(app.get("/").await.header("content-digest"), DIGEST);
    assert_eq!(app.get_with_headers("/", &[("range", "bytes=0-1")]).await.header("repr-digest"), DIGEST);
}

#[tokio::test]
async fn if_range_date_is_weak_without_date_header() {
    // The resource can change again within the second of its `Last-Modified`.
    let modified = httpdate::fmt_http_date(std::time::SystemTime::now() + secs(1));
    let headers = [("last-modified", modified.clone())];
    let app = TestApp::new(create_minute_policy(), move |_, _| (headers.clone(), "0123456789"));
    for _ in 0..2 {
        let reply = app.get_with_headers("/", &[("range", "bytes=0-1"), ("if-range", &modified)]).await;
        assert_eq!((reply.status, reply.text()), (200, "0123456789"));
    }
}

#[tokio::test(start_paused = true)]
async fn expired_entry_without_validator_is_reported_as_stale() {
    for policy in [create_minute_policy(), create_minute_policy().stale_if_error(secs(600))] {
        let app = TestApp::with_counting_origin(policy, 200, &[]);
        assert_eq!(app.get("/").await.cache_status(), "fwd=miss; stored");
        sleep(secs(61)).await;
        let replies = app.send_get_burst(2, "/").await;
        assert_eq!(
            [replies[0].cache_status(), replies[1].cache_status()],
            ["fwd=stale; stored", "fwd=stale; collapsed"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn streamed_miss_is_complete_under_outer_compression() {
    // Whether the body is stored, exceeds `max_body_bytes`, or outlasts `stream_timeout`.
    for builder in [Cache::builder(), Cache::builder().max_body_bytes(250), Cache::builder().stream_timeout(ms(15))] {
        let chunks = ["a", "b", "c", "d"].map(|letter| letter.repeat(100));
        let expected = chunks.concat();
        let layer = StampedeLayer::new(&builder.build().unwrap()).policy(create_minute_policy());
        let router = Router::new().route("/", get(async move || create_slow_body(chunks, ms(10)).into_response()));
        let app = TestApp::serve(router.layer((CompressionLayer::new(), layer)));
        for _ in 0..2 {
            let (reply, mut text) = (app.get_with_headers("/", &[("accept-encoding", "gzip")]).await, String::new());
            flate2::read::GzDecoder::new(&*reply.body).read_to_string(&mut text).unwrap();
            assert_eq!(text, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn streamed_miss_can_be_polled_after_its_end() {
    let app = TestApp::new(create_minute_policy(), |_, _| create_slow_body(["a", "b"], ms(10)));
    let mut body = app.send_streaming(build_request(Method::GET, "/", &[])).await.into_body();
    assert_eq!((&mut body).collect().await.unwrap().to_bytes(), "ab");
    for _ in 0..3 {
        assert!(body.frame().await.is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn head_handler_response_is_not_served_to_get() {
    let route = get(async || "GET body").head(async || {
        sleep(LATENCY).await;
        "HEAD handler body"
    });
    let build_routers = || {
        [
            Router::new().route("/", route.clone()).layer(create_layer()),
            Router::new().route("/", route.clone()).route_layer(create_layer()),
            Router::new().route("/", route.clone().layer(create_layer())),
            Router::new().fallback_service(create_layer().layer(Router::new().route("/", route.clone()))),
        ]
    };
    for app in build_routers().map(TestApp::serve) {
        app.send(build_request(Method::HEAD, "/", &[])).await;
        assert_eq!(app.get("/").await.text(), "GET body");
    }
    for app in build_routers().map(TestApp::serve) {
        app.get("/").await;
        let head = app.send(build_request(Method::HEAD, "/", &[])).await;
        assert_eq!((&*head.detail(), head.text(), head.length), ("memory", "", Some(8)));
    }
    for app in build_routers().map(TestApp::serve) {
        let (_, reply) = tokio::join!(app.send(build_request(Method::HEAD, "/", &[])), app.get("/"));
        assert_eq!(reply.text(), "GET body");
    }
}
