//! Response headers that belong to one request.

use http::HeaderName;

use crate::http::settings::HttpSettings;

/// Whether only the request that called the origin gets this header: it is hop-by-hop, or it
/// describes one request. `connection` holds the members of the `Connection` header.
pub(crate) fn is_per_request_header(name: &HeaderName, connection: &[&[u8]], settings: &HttpSettings) -> bool {
    const PREFIXES: [&str; 5] = ["ratelimit", "x-ratelimit-", "x-rate-limit-", "x-b3-", "x-datadog-"];
    let is_listed = match name.as_str() {
        "connection"
        | "keep-alive"
        | "proxy-connection"
        | "te"
        | "transfer-encoding"
        | "upgrade"
        | "proxy-authenticate"
        | "proxy-authentication-info"
        | "proxy-authorization"
        | "authentication-info" => true,
        "request-id"
        | "x-request-id"
        | "correlation-id"
        | "x-correlation-id"
        | "trace-id"
        | "x-trace-id"
        | "x-span-id"
        | "traceparent"
        | "tracestate"
        | "traceresponse"
        | "b3"
        | "uber-trace-id"
        | "sentry-trace"
        | "x-amzn-trace-id"
        | "x-amzn-requestid"
        | "x-amz-request-id"
        | "x-cloud-trace-context"
        | "cf-ray"
        | "server-timing" => true,
        name => PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
    };
    is_listed
        || settings.per_request_headers.contains(name)
        || connection.iter().any(|listed| listed.eq_ignore_ascii_case(name.as_ref()))
}

/// Whether the name of a stored header suggests a token, such as `X-Auth-Token` or `X-CSRFToken`.
pub(crate) fn is_token_header(name: &HeaderName, settings: &HttpSettings) -> bool {
    let is_token_word = |word: &str| {
        word.ends_with("token")
            || word.ends_with("apikey")
            || matches!(
                word,
                "auth" | "authorization" | "csrf" | "xsrf" | "jwt" | "secret" | "session" | "sessionid" | "nonce"
            )
    };
    let text = name.as_str();
    // A pagination cursor, such as `X-Next-Page-Token`, describes the result and not the client.
    let is_cursor = ["page-token", "next-token", "continuation-token", "pagination-token"]
        .iter()
        .any(|it| text.strip_suffix(it).is_some_and(|start| start.is_empty() || start.ends_with('-')));
    ((text.split(['-', '_']).rev().skip(is_cursor.into()).any(is_token_word))
        || text.ends_with("api-key")
        || settings.credential_headers.contains(name))
        && !is_per_request_header(name, &[], settings)
}
