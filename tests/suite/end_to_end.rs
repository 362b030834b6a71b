//! Real connections, and a realistic stack of middleware.

use std::convert::Infallible;

use axum::{
    extract::{Path, WebSocketUpgrade},
    response::sse::{Event, Sse},
};
use futures_util::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tower_http::{
    compression::CompressionLayer,
    cors::CorsLayer,
    request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer},
    timeout::TimeoutLayer,
    trace::TraceLayer,
};
use tower_sessions::{MemoryStore, Session, SessionManagerLayer};

use crate::support::*;

#[tokio::test]
async fn hyper_service_is_cached_over_http1_and_http2() {
    let calls = Counter::default();
    let counter = calls.clone();
    let origin = tower::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        counter.increment();
        let language = request.headers().get("accept-language").map_or("none", |it| it.to_str().unwrap()).to_owned();
        let head = http::Response::builder().header("vary", "accept-language").header("cache-control", "max-age=60");
        std::future::ready(head.header("keep-alive", "timeout=5").body(Full::new(Bytes::from(language))))
    });
    let service =
        TowerToHyperService::new(StampedeLayer::new(&Cache::new()).policy(Policy::from_headers()).layer(origin));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = service.clone();
            tokio::spawn(async move {
                auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await
            });
        }
    });
    for is_http2 in [false, true] {
        let app = connect_client(address, is_http2, &calls);
        let head = app.send(build_request(Method::HEAD, "/", &[])).await;
        assert_eq!((head.text(), &*head.header("content-length")), ("", "4"));
        assert!(
            app.send_get_burst(20, "/")
                .await
                .iter()
                .all(|reply| reply.text() == "none" && reply.header("keep-alive").is_empty())
        );
        assert_eq!(app.get_with_headers("/", &[("accept-language", "de")]).await.text(), "de");
        assert_eq!(app.get_with_headers("/", &[("if-none-match", &head.header("etag"))]).await.status, 304);
        assert_eq!(app.get_with_headers("/", &[("range", "bytes=1-2")]).await.text(), "on");
        assert_eq!(app.call_count(), 2);
    }
}

#[tokio::test]
async fn fill_continues_after_client_disconnects() {
    let (cache, origin_calls) = (Cache::new(), Counter::default());
    let (calls, gate) = (origin_calls.clone(), std::sync::Arc::new(tokio::sync::Notify::new()));
    let handler_gate = gate.clone();
    let handler = async move || {
        let call = calls.increment();
        handler_gate.notified().await;
        call.to_string()
    };
    let address = spawn_server(
        Router::new().route("/", get(handler)).layer(StampedeLayer::new(&cache).policy(create_minute_policy())),
    )
    .await;
    let mut first = TcpStream::connect(address).await.unwrap();
    first.write_all(format!("GET / HTTP/1.1\r\nhost: {address}\r\n\r\n").as_bytes()).await.unwrap();
    wait_until("the origin is called", async || origin_calls.get() == 1).await;
    drop(first);
    let app = connect_client(address, false, &origin_calls);
    let (replies, ()) = tokio::join!(app.send_get_burst(50, "/"), async {
        sleep(ms(100)).await;
        gate.notify_one();
    });
    assert!(replies.iter().all(|reply| reply.text() == "1"));
}

fn build_middleware_stack(cache: &Cache, calls: &Counter) -> Router {
    #[cached(ttl = "1m", tags = ["product:{id}"])]
    async fn product(Path(id): Path<u32>, axum::extract::State(calls): axum::extract::State<Counter>) -> String {
        format!("product {id}, call {}", calls.increment())
    }
    let log_in = async |session: Session, Path(name): Path<String>| session.insert("name", name).await.unwrap();
    let greet =
        async |session: Session| format!("hello {}", session.get::<String>("name").await.unwrap().unwrap_or_default());
    let echo = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            let message = socket.recv().await.unwrap().unwrap();
            socket.send(message).await.unwrap();
        })
    };
    let events = async || {
        Sse::new(
            futures_util::stream::iter([Ok::<_, Infallible>(Event::default().data("hi"))])
                .chain(futures_util::stream::pending()),
        )
    };
    let api = Router::new().route("/products/{id}", get(product)).route("/list", get(async || "item ".repeat(100)));
    Router::new()
        .nest("/api", api)
        .route("/login/{name}", get(log_in))
        .route("/", get(greet))
        .route("/socket", get(echo))
        .route("/events", get(events))
        .layer(SessionManagerLayer::new(MemoryStore::default()))
        .layer(StampedeLayer::new(cache).policy(create_minute_policy()))
        .layer((
            SetRequestIdLayer::x_request_id(MakeRequestUuid),
            TraceLayer::new_for_http(),
            PropagateRequestIdLayer::x_request_id(),
            CorsLayer::very_permissive(),
            CompressionLayer::new(),
            TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, secs(30)),
        ))
        .with_state(calls.clone())
}

#[tokio::test]
async fn full_middleware_stack_caches_only_shareable_responses() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let address = spawn_server(build_middleware_stack(&cache, &calls)).await;
    let app = connect_client(address, false, &calls);

    assert_eq!(app.get("/").await.text(), "hello ");
    let mut cookies = Vec::new();
    for name in ["ann", "bob"] {
        cookies
            .push(app.get(&format!("/login/{name}")).await.header("set-cookie").split(';').next().unwrap().to_owned());
    }
    for (cookie, name) in cookies.iter().zip(["ann", "bob"]) {
        assert_eq!(app.get_with_headers("/", &[("cookie", cookie)]).await.text(), format!("hello {name}"));
        assert_eq!(app.get_with_headers("/api/products/7", &[("cookie", cookie)]).await.text(), "product 7, call 1");
    }
    assert_eq!(app.get("/").await.text(), "hello ");

    let (first, second) = (
        app.get("/api/list").await,
        app.get_with_headers("/api/list", &[("accept-encoding", "gzip"), ("origin", "http://a")]).await,
    );
    assert_eq!(
        [second.detail(), second.header("content-encoding"), second.header("access-control-allow-origin")],
        ["memory", "gzip", "http://a"]
    );
    assert_ne!(first.header("x-request-id"), second.header("x-request-id"));

    for _ in 0..2 {
        let (mut socket, _) = tokio_tungstenite::connect_async(format!("ws://{address}/socket")).await.unwrap();
        socket.send("ping".into()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), "ping".into());
        let mut events = app.send_streaming(build_request(Method::GET, "/events", &[])).await.into_body();
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: hi\n\n");
    }
}
