//! Invariants of every exchange. The checks avoid the crate's own parsers, so they are less strict
//! than its rules.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};

use super::{
    exchange::{BODY, Scenario, get_call_index, get_method, get_uri},
    run_with_paused_time,
};
use crate::policy::Audience;

/// No request receives a private response, another key's response or an incorrect byte range.
pub fn check_sharing(input: &[u8]) {
    let Some(scenario) = Scenario::parse(input) else { return };
    let transcript = run_with_paused_time(scenario.run());
    for (number, (request, response)) in scenario.requests.iter().zip(&transcript.responses).enumerate() {
        assert_ne!(response.status(), StatusCode::BAD_GATEWAY, "a fill panicked");
        let Some(call) = get_call_index(response).map(|call| &transcript.calls[call]) else { continue };
        if response.status() == StatusCode::PARTIAL_CONTENT {
            check_range(response);
        }
        if call.request != number {
            assert!(matches!(get_method(request), Method::GET | Method::HEAD));
            check_not_private(&scenario, &call.response, response.headers());
            check_same_key(&scenario, [request, &scenario.requests[call.request]], &call.response);
        }
    }
}

/// Letter case and surrounding whitespace in header values do not affect the result.
pub fn check_normalization(input: &[u8]) {
    const CASE_INSENSITIVE_HEADERS: &str = "cache-control vary expires date last-modified if-modified-since age accept-encoding \
        accept-language range content-type connection x-forwarded-host x-forwarded-proto forwarded";
    let Some(scenario) = Scenario::parse(input) else { return };
    let mut transformed = scenario.clone();
    for (name, value) in transformed.responses.iter_mut().chain(&mut transformed.requests).flatten() {
        if CASE_INSENSITIVE_HEADERS.split(' ').any(|header| name == header) {
            *value = HeaderValue::from_bytes(&[b" ", &*value.as_bytes().to_ascii_uppercase(), b"\t"].concat()).unwrap();
        }
    }
    let outcome = |scenario: &Scenario| -> Vec<_> {
        let summarize =
            |response: &Response<Bytes>| (response.status(), get_call_index(response), response.body().len());
        run_with_paused_time(scenario.run()).responses.iter().map(summarize).collect()
    };
    // Under `Vary`, only the preference headers are compared without regard to case.
    let varies_on_others =
        |response| !split_header_list(response, "vary").iter().all(|name| name.starts_with("accept-"));
    if !scenario.responses.iter().any(varies_on_others) {
        assert_eq!(outcome(&scenario), outcome(&transformed));
    }
}

fn check_range(response: &Response<Bytes>) {
    let range = response.headers()["content-range"].to_str().unwrap();
    let numbers: Vec<usize> = range.split([' ', '-', '/']).skip(1).map(|number| number.parse().unwrap()).collect();
    assert_eq!((&response.body()[..], numbers[2]), (&BODY[numbers[0]..=numbers[1]], BODY.len()));
    assert_eq!(response.headers()["content-length"], response.body().len().to_string());
}

fn check_not_private(scenario: &Scenario, response: &HeaderMap, served: &HeaderMap) {
    assert!(!served.contains_key("set-cookie"));
    let is_overridden = scenario.policy.0.from_headers && response.contains_key("cdn-cache-control");
    let directives = split_header_list(response, "cache-control");
    let has = |name: &str| directives.iter().any(|directive| directive == name);
    if !is_overridden && !directives.iter().any(|directive| directive.contains('"')) {
        assert!(!has("private") && (!has("no-store") || directives.iter().any(|it| it.starts_with("must-understand"))));
    }
}

fn check_same_key(scenario: &Scenario, requests: [&HeaderMap; 2], response: &HeaderMap) {
    let rules = &scenario.policy.0;
    let mut names = vec!["x-forwarded-host".to_owned(), "x-forwarded-prefix".to_owned()];
    names.extend(split_header_list(response, "vary").into_iter().filter(|name| !name.starts_with("accept-")));
    match rules.audience {
        Audience::Public => {}
        Audience::PerUser => names.extend(["cookie", "authorization", "x-api-key"].map(str::to_owned)),
        Audience::Anonymous => {
            let has = |name| requests.iter().any(|request| request.contains_key(name));
            assert!(!has("cookie") && !has("x-api-key") && (rules.from_headers || !has("authorization")));
        }
    }
    for name in names {
        let [a, b] = requests.map(|request| get_alphanumerics(request, &name));
        assert_eq!(a, b, "the requests differ in {name}");
    }
    let [a, b] = requests.map(|request| get_target(scenario, request));
    assert_eq!(a, b);
}

/// The host, path and query of a request.
fn get_target(scenario: &Scenario, request: &HeaderMap) -> (Vec<u8>, String, Vec<(String, String)>) {
    let uri = get_uri(request);
    let authority = uri.authority().map(|authority| authority.as_str().as_bytes());
    let host = authority.or(request.get("host").map(HeaderValue::as_bytes)).unwrap_or_default();
    let mut query: Vec<_> = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    if scenario.filters_query {
        query.retain(|(name, _)| !name.starts_with("utm_"));
        query.sort_by(|a, b| a.0.cmp(&b.0));
    }
    (host.strip_suffix(b":80").unwrap_or(host).to_ascii_lowercase(), uri.path().to_owned(), query)
}

fn split_header_list(headers: &HeaderMap, name: &str) -> Vec<String> {
    let pieces = headers.get_all(name).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    pieces.map(|piece| String::from_utf8_lossy(piece.trim_ascii()).to_ascii_lowercase()).collect()
}

fn get_alphanumerics(headers: &HeaderMap, name: &str) -> Vec<u8> {
    let bytes = headers.get_all(name).iter().flat_map(HeaderValue::as_bytes);
    bytes.filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase).collect()
}
