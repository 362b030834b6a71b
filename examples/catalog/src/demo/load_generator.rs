//! An HTTP client, and a load generator that sends one request on each of many TCP connections simultaneously.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, ensure};
use axum::{body::Bytes, http::Request};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::Value;
use tokio::{net::TcpStream, time::Instant};

/// Client-side timeout of each request, measured from the start of the burst.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

type Header = (&'static str, &'static str);

const CHROME_ACCEPT: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,\
                             */*;q=0.8,application/signed-exchange;v=b3;q=0.7";
const DEFAULT_ACCEPT: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";
const CHROME_BRANDS: &str = r#""Chromium";v="142", "Google Chrome";v="142", "Not_A Brand";v="99""#;

/// The headers that differ between Chrome on Windows, Chrome on Android, Safari on iOS and Firefox on Linux.
const BROWSERS: [&[Header]; 4] = [
    &[
        (
            "user-agent",
            "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) \
             Chrome/142.0.0.0 Safari/537.36",
        ),
        ("accept", CHROME_ACCEPT),
        ("sec-ch-ua", CHROME_BRANDS),
        ("sec-ch-ua-mobile", "?0"),
        ("sec-ch-ua-platform", "\"Windows\""),
    ],
    &[
        (
            "user-agent",
            "Mozilla/5.0 (Linux; Android 10; K) AppleWebKit/537.36 (KHTML, like Gecko) \
             Chrome/142.0.0.0 Mobile Safari/537.36",
        ),
        ("accept", CHROME_ACCEPT),
        ("sec-ch-ua", CHROME_BRANDS),
        ("sec-ch-ua-mobile", "?1"),
        ("sec-ch-ua-platform", "\"Android\""),
    ],
    &[
        (
            "user-agent",
            "Mozilla/5.0 (iPhone; CPU iPhone OS 18_6 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) \
             Version/26.0 Mobile/15E148 Safari/604.1",
        ),
        ("accept", DEFAULT_ACCEPT),
    ],
    &[
        ("user-agent", "Mozilla/5.0 (X11; Linux x86_64; rv:145.0) Gecko/20100101 Firefox/145.0"),
        ("accept", DEFAULT_ACCEPT),
        ("sec-gpc", "1"),
    ],
];

/// The headers that every browser sends with a navigation.
const NAVIGATION_HEADERS: [Header; 4] = [
    ("sec-fetch-dest", "document"),
    ("sec-fetch-mode", "navigate"),
    ("sec-fetch-site", "none"),
    ("priority", "u=0, i"),
];

/// The length is coprime with that of [`BROWSERS`], so that every combination occurs.
const LANGUAGES: [&str; 7] = [
    "en-US,en;q=0.9",
    "en-GB,en;q=0.9",
    "de-DE,de;q=0.9,en;q=0.8",
    "fr-FR,fr;q=0.9,en;q=0.8",
    "es-ES,es;q=0.9",
    "pt-BR,pt;q=0.9,en;q=0.8",
    "ja,en-US;q=0.9,en;q=0.8",
];

/// Returns the browser headers for `client_index`. They are deterministic, so all bursts send the same requests.
fn list_browser_headers(client_index: usize) -> impl Iterator<Item = Header> {
    let language = ("accept-language", LANGUAGES[client_index % LANGUAGES.len()]);
    BROWSERS[client_index % BROWSERS.len()].iter().copied().chain(NAVIGATION_HEADERS).chain([language])
}

/// Builds a GET request for `path` with `headers`.
fn build_request(path: &str, headers: impl IntoIterator<Item = Header>) -> anyhow::Result<Request<Empty<Bytes>>> {
    // `Host` is part of the cache key, so all nodes receive the same value, as behind a load balancer.
    let builder = Request::get(path).header("host", "catalog");
    Ok(headers.into_iter().fold(builder, |builder, (name, value)| builder.header(name, value)).body(Empty::new())?)
}

pub enum Outcome {
    Success,
    /// The cache did not admit the origin call.
    Refusal,
    Failure,
}

pub struct Client(SendRequest<Empty<Bytes>>);

impl Client {
    pub async fn connect(server: SocketAddr) -> anyhow::Result<Self> {
        let socket = TcpStream::connect(server).await.with_context(|| format!("cannot connect to {server}"))?;
        socket.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn fetch_stats(&mut self) -> anyhow::Result<Value> {
        Ok(serde_json::from_slice(&self.send_request(build_request("/api/stats", [])?).await?)?)
    }

    pub async fn clear_cache(&mut self, admin_token: &str) -> anyhow::Result<()> {
        let request = Request::post("/api/cache/clear").header("host", "catalog");
        self.send_request(request.header("authorization", format!("Bearer {admin_token}")).body(Empty::new())?).await?;
        Ok(())
    }

    /// Requests `path`, and discards the response body.
    pub async fn fetch_outcome(&mut self, path: &str) -> anyhow::Result<Outcome> {
        self.0.ready().await?;
        let (head, body) = self.0.send_request(build_request(path, [])?).await?.into_parts();
        body.collect().await?;
        let cache_status = head.headers.get("cache-status").and_then(|value| value.to_str().ok());
        Ok(match head.status {
            status if status.is_success() => Outcome::Success,
            _ if cache_status.is_some_and(|value| value.contains("detail=overloaded")) => Outcome::Refusal,
            _ => Outcome::Failure,
        })
    }

    async fn send_request(&mut self, request: Request<Empty<Bytes>>) -> anyhow::Result<Bytes> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        self.0.ready().await?;
        let response = self.0.send_request(request).await?;
        ensure!(response.status().is_success(), "{method} {uri} returned status {}", response.status());
        Ok(response.into_body().collect().await?.to_bytes())
    }
}

pub struct LoadGenerator(Vec<Client>);

/// Results of one burst. The percentiles include timed-out requests, with their elapsed time.
#[derive(Serialize)]
pub struct BurstReport {
    pub requests: usize,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub errors: usize,
    pub timeouts: usize,
}

impl LoadGenerator {
    /// Opens `connection_count` connections, distributed round-robin over `servers`.
    pub async fn connect(servers: &[SocketAddr], connection_count: usize) -> anyhow::Result<Self> {
        let addresses: Vec<_> = servers.iter().copied().cycle().take(connection_count).collect();
        Ok(Self(stream::iter(addresses).map(Client::connect).buffered(64).try_collect().await?))
    }

    /// Requests `path` on every connection, with a mix of browsers and languages. All latencies are measured from the
    /// start of the burst.
    pub async fn send_burst(self, path: &str) -> anyhow::Result<BurstReport> {
        // Build the requests first, so that the latencies exclude header parsing in the client.
        let requests = (0..self.0.len())
            .map(|client_index| build_request(path, list_browser_headers(client_index)))
            .collect::<anyhow::Result<Vec<_>>>()?;
        let started_at = Instant::now();
        let spawn_request = |(mut client, request): (Client, Request<Empty<Bytes>>)| {
            tokio::spawn(async move {
                let result = tokio::time::timeout_at(started_at + REQUEST_TIMEOUT, client.send_request(request)).await;
                // Return `client` to keep its connection open: closing it would delay the pending requests.
                (started_at.elapsed(), result.map(|body| body.is_ok()).ok(), client)
            })
        };
        let mut results = try_join_all(self.0.into_iter().zip(requests).map(spawn_request)).await?;
        results.sort_unstable_by_key(|&(latency, ..)| latency);
        let percentile = |percent: usize| results[(results.len() * percent).div_ceil(100) - 1].0.as_secs_f64() * 1e3;
        let count_outcomes = |outcome| results.iter().filter(|result| result.1 == outcome).count();
        Ok(BurstReport {
            requests: results.len(),
            p50_ms: percentile(50),
            p99_ms: percentile(99),
            errors: count_outcomes(Some(false)),
            timeouts: count_outcomes(None),
        })
    }
}
