//! Origins and clients for the tests.

mod client;
mod load;
mod logs;
mod numbers;

pub use std::time::Duration;
use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

pub use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
    routing::get,
};
pub use bytes::Bytes;
use futures_util::future::join_all;
pub use http::{HeaderMap, Method, StatusCode, header};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
pub use stampede_tests::Redis;
pub use tokio::time::{Instant, sleep};
use tower::{BoxError, Service, util::BoxCloneSyncService};
pub use tower::{Layer, ServiceExt};
pub use tower_stampede::{Cache, CacheBuilder, Policy, RedisState, StampedeLayer, Tags, cached};

pub use self::{
    client::{Interface, MockOrigin, OriginAction, TestClient},
    load::{ConcurrencyGauge, LoadOutcome, RecordingLoader, join_loads},
    logs::Logs,
    numbers::{Numbers, connect_nodes, count_call, create_numbers, load_number},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The latency of the mock origins.
pub const LATENCY: Duration = ms(20);

/// Creates a deterministic policy: no jitter and no early refresh.
pub fn create_exact_policy(ttl: Duration) -> Policy {
    Policy::ttl(ttl).jitter(1.0..=1.0).early_refresh(0.0)
}

pub fn create_minute_policy() -> Policy {
    create_exact_policy(secs(60))
}

/// Sets a one-minute policy and removes request headers from the key, so that only `Vary` separates entries.
pub fn configure_vary_only(layer: StampedeLayer) -> StampedeLayer {
    layer.policy(create_minute_policy()).key(tower_stampede::RequestKey::new().ignore_headers(["*"]))
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Returns the incremented count, which starts at 1.
    pub fn increment(&self) -> usize {
        self.0.fetch_add(1, Ordering::SeqCst) + 1
    }

    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

pub type BoxedService = BoxCloneSyncService<Request, Response, Infallible>;

pub fn box_service<S, B>(service: S) -> BoxedService
where
    S: Service<Request, Response = http::Response<B>, Error = Infallible, Future: Send> + Clone + Send + Sync + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    BoxedService::new(service.map_response(|response| response.map(Body::new)))
}

/// A service under test, and the count of its origin's calls.
#[derive(Clone)]
pub struct TestApp {
    pub service: BoxedService,
    pub cache: Cache,
    pub calls: Counter,
}

impl TestApp {
    /// Wraps `origin` in the layer. It responds after [`LATENCY`] and receives its 1-based call number.
    pub fn new<R: IntoResponse>(policy: Policy, origin: impl Fn(usize, &Request) -> R + Send + Sync + 'static) -> Self {
        Self::with_cache(&Cache::new(), |layer| layer.policy(policy), origin)
    }

    pub fn with_cache<R: IntoResponse>(
        cache: &Cache,
        configure: impl FnOnce(StampedeLayer) -> StampedeLayer,
        origin: impl Fn(usize, &Request) -> R + Send + Sync + 'static,
    ) -> Self {
        let Self { service, calls, .. } = Self::without_cache(origin);
        Self { service: box_service(configure(StampedeLayer::new(cache)).layer(service)), cache: cache.clone(), calls }
    }

    /// Serves `origin` without the cache layer.
    pub fn without_cache<R: IntoResponse>(origin: impl Fn(usize, &Request) -> R + Send + Sync + 'static) -> Self {
        let (calls, origin) = (Counter::default(), Arc::new(origin));
        let counter = calls.clone();
        let service = tower::service_fn(move |request: Request| {
            let (call, origin) = (counter.increment(), Arc::clone(&origin));
            async move {
                sleep(LATENCY).await;
                Ok(origin(call, &request).into_response())
            }
        });
        Self { service: box_service(service), cache: Cache::new(), calls }
    }

    /// An origin whose body is the number of its call.
    pub fn with_counting_origin(policy: Policy, status: u16, headers: &[(&str, &str)]) -> Self {
        let (status, headers) = (StatusCode::from_u16(status).unwrap(), build_header_map(headers));
        Self::new(policy, move |call, _| (status, headers.clone(), call.to_string()))
    }

    pub fn from_router(router: Router, cache: &Cache, calls: &Counter) -> Self {
        Self { service: box_service(router), cache: cache.clone(), calls: calls.clone() }
    }

    /// Serves `router` to a test that uses neither `cache` nor `calls`.
    pub fn serve(router: Router) -> Self {
        Self::from_router(router, &Cache::new(), &Counter::default())
    }

    pub fn call_count(&self) -> usize {
        self.calls.get()
    }

    pub async fn send_streaming(&self, request: Request) -> Response {
        self.service.clone().oneshot(request).await.unwrap()
    }

    pub async fn send(&self, request: Request) -> Reply {
        Reply::read(self.send_streaming(request).await).await
    }

    pub async fn get(&self, uri: &str) -> Reply {
        self.get_with_headers(uri, &[]).await
    }

    pub async fn get_with_headers(&self, uri: &str, headers: &[(&str, &str)]) -> Reply {
        self.send(build_request(Method::GET, uri, headers)).await
    }

    /// Sends `count` requests concurrently, each from its own task.
    pub async fn send_burst(&self, count: usize, create_request: impl Fn(usize) -> Request) -> Vec<Reply> {
        let send = |n| {
            let (app, request) = (self.clone(), create_request(n));
            tokio::spawn(async move { app.send(request).await })
        };
        join_all((0..count).map(send)).await.into_iter().map(Result::unwrap).collect()
    }

    pub async fn send_get_burst(&self, count: usize, uri: &str) -> Vec<Reply> {
        self.send_burst(count, |_| build_request(Method::GET, uri, &[])).await
    }
}

pub fn build_header_map(headers: &[(&str, &str)]) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

pub fn build_request(method: Method, uri: &str, headers: &[(&str, &str)]) -> Request {
    let mut request = Request::builder().method(method).uri(uri).body(Body::empty()).unwrap();
    *request.headers_mut() = build_header_map(headers);
    request
}

/// Returns the comma-joined values of the request header `name`, or "" if it is absent.
pub fn get_request_header(request: &Request, name: &str) -> String {
    join_header_values(request.headers(), name)
}

fn join_header_values(headers: &HeaderMap, name: &str) -> String {
    headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect::<Vec<_>>().join(", ")
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub extensions: http::Extensions,
    pub body: Bytes,
    /// The `Content-Length` that a server would send.
    pub length: Option<u64>,
}

impl Reply {
    pub async fn read<B: http_body::Body<Error: std::fmt::Debug>>(response: http::Response<B>) -> Self {
        let (head, body) = response.into_parts();
        let content_length =
            head.headers.get(header::CONTENT_LENGTH).map(|length| length.to_str().unwrap().parse().unwrap());
        let length = content_length.or(body.size_hint().exact());
        let body = body.collect().await.unwrap().to_bytes();
        Self { status: head.status.as_u16(), headers: head.headers, extensions: head.extensions, body, length }
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// Returns the comma-joined values of the header `name`, or "" if it is absent.
    pub fn header(&self, name: &str) -> String {
        join_header_values(&self.headers, name)
    }

    /// `Cache-Status` without the cache's name.
    pub fn cache_status(&self) -> String {
        self.header("cache-status").replacen("stampede; ", "", 1)
    }

    pub fn detail(&self) -> String {
        self.cache_status().split_once("detail=").map_or("", |(_, detail)| detail).to_owned()
    }
}

/// Creates a body backed by a channel. Dropping the sender ends the body.
pub fn create_channel_body() -> (tokio::sync::mpsc::UnboundedSender<Result<Bytes, std::io::Error>>, Body) {
    let (sender, mut chunks) = tokio::sync::mpsc::unbounded_channel();
    (sender, Body::from_stream(futures_util::stream::poll_fn(move |cx| chunks.poll_recv(cx))))
}

/// Creates a body of unknown length that sleeps for `delay` before each chunk.
pub fn create_slow_body(
    chunks: impl IntoIterator<Item: Into<Bytes>, IntoIter: Send + 'static>,
    delay: Duration,
) -> Body {
    Body::from_stream(futures_util::stream::unfold(chunks.into_iter(), move |mut chunks| async move {
        sleep(delay).await;
        chunks.next().map(|chunk| (Ok::<Bytes, Infallible>(chunk.into()), chunks))
    }))
}

pub fn build_with_redis(redis: &Redis) -> CacheBuilder {
    Cache::builder().redis(redis.url(), "test")
}

/// Sets `redis_timeout` to 2 s, because a loaded test machine can exceed the default.
pub fn build_with_long_timeout(redis: &Redis) -> CacheBuilder {
    build_with_redis(redis).redis_timeout(secs(2))
}

pub async fn connect(builder: CacheBuilder) -> Cache {
    let cache = builder.build().unwrap();
    tokio::time::timeout(secs(30), cache.connected()).await.expect("Redis connection timed out after 30s");
    cache
}

/// Polls `is_done` in real time, and panics after 30 s.
pub async fn wait_until(description: &str, mut is_done: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + secs(30);
    while !is_done().await {
        assert!(Instant::now() < deadline, "timed out after 30s waiting until {description}");
        sleep(ms(5)).await;
    }
}

/// Waits until Redis holds `count` records and no lease.
pub async fn wait_for_records(redis: &Redis, count: usize) {
    wait_until("the records are written", async || {
        redis.list_keys("test:{*}").len() == count && redis.list_keys("*:lease").is_empty()
    })
    .await;
}

pub async fn spawn_server(router: Router) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

/// Returns a `TestApp` that sends its requests to the server at `address`.
pub fn connect_client(address: SocketAddr, is_http2: bool, calls: &Counter) -> TestApp {
    let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http::<Body>();
    let service = tower::service_fn(move |mut request: Request| {
        *request.uri_mut() = format!("http://{address}{}", request.uri()).parse().unwrap();
        let response = client.request(request);
        async move { Ok::<_, Infallible>(response.await.unwrap()) }
    });
    TestApp { service: box_service(service), cache: Cache::new(), calls: calls.clone() }
}
