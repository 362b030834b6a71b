//! A sequence of requests and origin responses, parsed from fuzz input and run through the layer.
//!
//! Two bytes select the policy and the key. The rest is messages of `name:value` lines, separated by
//! blank lines: two responses that the origin alternates between, then the requests.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Full};
use parking_lot::Mutex;
use tower::{Layer, ServiceExt};

use crate::{Cache, Policy, RequestKey, StampedeLayer};

pub const BODY: &[u8] = &{
    let (mut body, mut index) = ([0; 300], 0);
    while index < body.len() {
        (body[index], index) = (b'a' + (index % 26) as u8, index + 1);
    }
    body
};

const REQUEST_COUNT: usize = 4;

/// The pseudo-headers `method`, `uri`, `status` and `wait` set those properties of a message.
#[derive(Clone)]
pub struct Scenario {
    pub policy: Policy,
    /// The key sorts the query and ignores `utm_*`.
    pub filters_query: bool,
    pub responses: [HeaderMap; 2],
    pub requests: [HeaderMap; REQUEST_COUNT],
}

pub struct OriginCall {
    pub request: usize,
    pub response: HeaderMap,
}

pub struct Transcript {
    pub calls: Vec<OriginCall>,
    pub responses: Vec<Response<Bytes>>,
}

impl Scenario {
    pub fn parse(input: &[u8]) -> Option<Self> {
        let (&[policy, key], text) = input.split_first_chunk()?;
        let lines: Vec<_> = text.split(|&byte| byte == b'\n').take(200).collect();
        let mut messages =
            lines.split(|line| line.is_empty()).map(|lines| lines.iter().filter_map(parse_line).collect());
        let mut next = || messages.next().unwrap_or_default();
        let (responses, requests) = ([(); _].map(|()| next()), [(); _].map(|()| next()));
        Some(Self { policy: build_policy(policy), filters_query: key % 2 == 1, responses, requests })
    }

    pub async fn run(&self) -> Transcript {
        let (calls, responses) = (Arc::new(Mutex::new(Vec::new())), self.responses.clone());
        let log = Arc::clone(&calls);
        let origin = tower::service_fn(move |request: Request<Empty<Bytes>>| {
            let mut calls = log.lock();
            let response = build_response(responses[calls.len() % 2].clone(), calls.len(), request.headers());
            calls.push(OriginCall {
                request: *request.extensions().get().unwrap(),
                response: response.headers().clone(),
            });
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
        let mut layer = StampedeLayer::new(&cache).policy(self.policy.clone());
        if self.filters_query {
            layer =
                layer.key(RequestKey::new().sort_query().ignore_query(["utm_*"]).cookie("id").header(header::ACCEPT));
        }
        let (service, mut responses) = (layer.layer(origin), Vec::new());
        for (number, lines) in self.requests.iter().enumerate() {
            tokio::time::sleep(Duration::from_secs(parse_header::<u16>(lines, "wait").unwrap_or(0).into())).await;
            let request = Request::builder().method(get_method(lines)).uri(get_uri(lines)).extension(number);
            let mut request = request.body(Empty::new()).unwrap();
            request.headers_mut().clone_from(lines);
            let Ok(response) = service.clone().oneshot(request).await;
            let (head, body) = response.into_parts();
            // The body fails if its length differs from the origin's `Content-Length`.
            responses.extend(body.collect().await.ok().map(|body| Response::from_parts(head, body.to_bytes())));
            responses.resize_with(number + 1, Response::default);
        }
        Transcript { calls: std::mem::take(&mut calls.lock()), responses }
    }
}

fn build_policy(bits: u8) -> Policy {
    let minute = Duration::from_secs(60);
    let changes: [fn(Policy) -> Policy; _] = [
        |_| Policy::from_headers().heuristic_freshness(),
        Policy::public,
        Policy::per_user,
        Policy::request_directives,
        |policy| policy.stale_if_error(Duration::from_secs(60)).not_found_ttl(Duration::from_secs(9)),
        #[cfg(feature = "gzip")]
        Policy::compress,
    ];
    let chosen = changes.into_iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
    chosen.fold(Policy::ttl(minute), |policy, (_, change)| change(policy))
}

fn parse_line(line: &&[u8]) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
    HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(&value[1..]).ok())
}

fn parse_header<T: std::str::FromStr>(lines: &HeaderMap, name: &str) -> Option<T> {
    lines.get(name)?.to_str().ok()?.parse().ok()
}

pub fn get_method(lines: &HeaderMap) -> Method {
    parse_header(lines, "method").unwrap_or_default()
}

pub fn get_uri(lines: &HeaderMap) -> Uri {
    parse_header(lines, "uri").unwrap_or_default()
}

/// Sets `x-call` to `call`. 206, 502 and an unsolicited 304 become 200: the oracle attributes them to the cache.
fn build_response(mut lines: HeaderMap, call: usize, request: &HeaderMap) -> Response<Full<Bytes>> {
    let status = match parse_header::<StatusCode>(&lines, "status").unwrap_or_default() {
        StatusCode::NOT_MODIFIED if request.contains_key(header::IF_NONE_MATCH) => StatusCode::NOT_MODIFIED,
        StatusCode::NOT_MODIFIED | StatusCode::PARTIAL_CONTENT | StatusCode::BAD_GATEWAY => StatusCode::OK,
        status => status,
    };
    lines.insert("x-call", call.into());
    let mut response = Response::new(Full::new(if status == StatusCode::NOT_MODIFIED { &[] } else { BODY }.into()));
    (*response.status_mut(), *response.headers_mut()) = (status, lines);
    response
}

pub fn get_call_index<B>(response: &Response<B>) -> Option<usize> {
    parse_header(response.headers(), "x-call")
}
