//! Request generation and the mock origin.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::{body::Body, extract::Request, response::Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use tower::util::ServiceFn;

use crate::pool::Pool;

pub const TTL: Duration = Duration::from_hours(1);

pub type HeaderList = &'static [(&'static str, &'static str)];

pub const REQUEST_HEADERS: HeaderList = &[
    ("host", "shop.example"),
    ("user-agent", "bench/1.0"),
    ("accept", "application/json"),
    ("accept-encoding", "gzip, deflate, br"),
    ("accept-language", "en-US,en;q=0.9"),
    ("connection", "keep-alive"),
];

/// Applied over [`REQUEST_HEADERS`], produces the 15 headers of a Chrome navigation over HTTP/1.1, without cookies.
pub const BROWSER_HEADERS: HeaderList = &[
    (
        "user-agent",
        "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/156.0.0.0 Safari/537.36",
    ),
    (
        "accept",
        "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8,\
         application/signed-exchange;v=b3;q=0.7",
    ),
    ("accept-encoding", "gzip, deflate, br, zstd"),
    ("sec-ch-ua", r#""Chromium";v="156", "Google Chrome";v="156", "Not.A/Brand";v="99""#),
    ("sec-ch-ua-mobile", "?0"),
    ("sec-ch-ua-platform", r#""Linux""#),
    ("sec-fetch-dest", "document"),
    ("sec-fetch-mode", "navigate"),
    ("sec-fetch-site", "same-origin"),
    ("sec-fetch-user", "?1"),
    ("upgrade-insecure-requests", "1"),
    ("referer", "https://shop.example/"),
];

/// The forwarding headers that a reverse proxy adds.
pub const FORWARDING_HEADERS: HeaderList =
    &[("x-forwarded-for", "192.0.2.1"), ("x-forwarded-proto", "https"), ("x-forwarded-host", "shop.example")];

/// The request ID and the W3C trace context that a reverse proxy adds.
const TRACING_HEADERS: HeaderList = &[
    ("x-request-id", "7b1e4c52-9d3a-4f86-b0c7-2a5e8d61f394"),
    ("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"),
];

const RESPONSE_HEADERS: HeaderList = &[
    ("content-type", "application/json"),
    ("cache-control", "public, max-age=3600"),
    ("content-language", "en"),
    ("x-content-type-options", "nosniff"),
];

fn build_header_map(header_list: HeaderList) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value) in header_list {
        headers.append(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
    headers
}

#[derive(Clone, Default)]
pub struct CallCounter(Arc<AtomicUsize>);

impl CallCounter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// A mock origin that returns a prebuilt static response.
#[derive(Clone, Copy)]
pub struct Origin {
    headers: &'static HeaderMap,
    body: &'static [u8],
    calls: &'static CallCounter,
    pool: Option<&'static Pool>,
    /// Whether each response allocates its body, as a real handler does.
    pub copies_body: bool,
}

impl Origin {
    pub fn new(body_bytes: usize, extra_headers: HeaderList) -> Self {
        let mut headers = build_header_map(RESPONSE_HEADERS);
        headers.extend(build_header_map(extra_headers));
        let mut rng = fastrand::Rng::with_seed(1);
        let item =
            |id| format!(r#"{{"id":{id},"name":"item {}","price_cents":{}}},"#, rng.u32(..), rng.u16(..)).into_bytes();
        let body: Vec<_> = (0..).flat_map(item).take(body_bytes).collect();
        Self {
            headers: Box::leak(Box::new(headers)),
            body: body.leak(),
            calls: Box::leak(Box::default()),
            pool: None,
            copies_body: false,
        }
    }

    pub fn standard() -> Self {
        Self::new(1024, &[])
    }

    /// Makes [`service`](Self::service) wait for a query on `pool` instead of a fixed latency.
    pub fn with_pool(self, pool: &'static Pool) -> Self {
        Self { pool: Some(pool), ..self }
    }

    pub fn calls(&self) -> CallCounter {
        self.calls.clone()
    }

    pub fn respond(self) -> Response {
        self.respond_with(Body::from)
    }

    pub fn respond_with<B>(self, body: impl FnOnce(Bytes) -> B) -> http::Response<B> {
        self.calls.0.fetch_add(1, Ordering::Relaxed);
        let bytes = if self.copies_body { Bytes::copy_from_slice(self.body) } else { Bytes::from_static(self.body) };
        let mut response = http::Response::new(body(bytes));
        *response.headers_mut() = self.headers.clone();
        response
    }

    /// Returns the origin as a service. Its future builds the response when it is polled after `latency` has elapsed.
    pub fn service<In, B>(
        self,
        latency: Duration,
    ) -> ServiceFn<impl Fn(http::Request<In>) -> OriginFuture<B> + Clone + Send + Sync>
    where
        B: From<Bytes>,
    {
        tower::service_fn(move |_| {
            let delay: Option<Delay> = match self.pool {
                Some(pool) => Some(Box::pin(pool.run_origin_call())),
                None if latency.is_zero() => None,
                None => Some(Box::pin(tokio::time::sleep(latency))),
            };
            OriginFuture(self, delay, std::marker::PhantomData)
        })
    }
}

type Delay = std::pin::Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

pub struct OriginFuture<B>(Origin, Option<Delay>, std::marker::PhantomData<fn() -> B>);

impl<B: From<Bytes>> Future for OriginFuture<B> {
    type Output = Result<http::Response<B>, Infallible>;

    fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<Self::Output> {
        if let Some(latency) = &mut self.1 {
            std::task::ready!(latency.as_mut().poll(cx));
        }
        Ok(self.0.respond_with(B::from)).into()
    }
}

#[derive(Clone, Copy)]
pub enum Keys {
    Uniform(usize),
    /// The probability of the nth key is proportional to 1/n.
    Zipf(usize),
    Unique,
}

#[derive(Clone)]
pub struct Workload {
    pub keys: Keys,
    headers: HeaderMap,
    rng: fastrand::Rng,
    sent_count: usize,
    pub expected_length: usize,
}

impl Workload {
    pub fn new(keys: Keys) -> Self {
        Self {
            keys,
            headers: build_header_map(REQUEST_HEADERS),
            rng: fastrand::Rng::with_seed(1),
            sent_count: 0,
            expected_length: 1024,
        }
    }

    pub fn with_headers(mut self, extra_headers: HeaderList) -> Self {
        self.headers.extend(build_header_map(extra_headers));
        self
    }

    /// Sets the 20 headers of a Chrome navigation that passed through a reverse proxy.
    pub fn with_proxied_browser_headers(self) -> Self {
        self.with_headers(BROWSER_HEADERS).with_headers(FORWARDING_HEADERS).with_headers(TRACING_HEADERS)
    }

    pub fn with_expected_length(self, expected_length: usize) -> Self {
        Self { expected_length, ..self }
    }

    pub fn next_key(&mut self) -> usize {
        self.sent_count += 1;
        match self.keys {
            Keys::Uniform(count) => self.rng.usize(..count),
            Keys::Zipf(count) => (count as f64 + 1.0).powf(self.rng.f64()) as usize - 1,
            Keys::Unique => self.sent_count,
        }
    }

    pub fn next_request(&mut self) -> Request {
        let key = self.next_key();
        self.build_request(key)
    }

    pub fn iter_requests(&self) -> impl ExactSizeIterator<Item = Request> {
        let (Keys::Uniform(count) | Keys::Zipf(count)) = self.keys else {
            panic!("cannot enumerate `Keys::Unique`, which is unbounded")
        };
        (0..count).map(|key| self.build_request(key))
    }

    pub fn build_request(&self, key: usize) -> Request {
        let mut request = Request::get(format!("/api/products/{key}")).body(Body::empty()).unwrap();
        *request.headers_mut() = self.headers.clone();
        request
    }
}
