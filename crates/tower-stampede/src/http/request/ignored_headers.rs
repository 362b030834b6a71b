//! The request headers that are not in the default key. `docs/headers.md` publishes this list.

/// Returns whether the lowercase header `name` only describes the connection, the client software or the client
/// address, or identifies or times one request.
///
/// A header by which an application plausibly selects content must not match. That is why vendor prefixes such as
/// `cf-`, `cloudfront-` and `x-envoy-` are not ignored: they include geolocation, scheme and path headers.
#[inline]
#[rustfmt::skip]
pub(super) fn is_ignored_header(name: &str) -> bool {
    matches!(
        name,
        // Framing and hop-by-hop
        "connection" | "content-length" | "expect" | "http2-settings" | "keep-alive" | "max-forwards"
        | "proxy-connection" | "te" | "trailer" | "transfer-encoding" | "upgrade"
        // Conditionals, ranges, encodings and cache directives
        | "accept-encoding" | "cache-control" | "if-match" | "if-modified-since" | "if-none-match" | "if-range"
        | "if-unmodified-since" | "pragma" | "range"
        // CORS
        | "access-control-request-headers" | "access-control-request-method"
        | "access-control-request-private-network" | "origin"
        // Client software
        | "dnt" | "priority" | "purpose" | "referer" | "sec-ch-ua" | "sec-ch-ua-mobile" | "sec-ch-ua-platform"
        | "sec-fetch-dest" | "sec-fetch-mode" | "sec-fetch-site" | "sec-fetch-user" | "upgrade-insecure-requests"
        | "user-agent" | "x-client-data" | "x-moz" | "x-purpose"
        // Client address
        | "client-ip" | "do-connecting-ip" | "true-client-ip" | "x-client-ip" | "x-client-port" | "x-cluster-client-ip"
        | "x-forwarded-for" | "x-original-forwarded-for" | "x-real-ip" | "x-real-port"
        // Request ids and timestamps
        | "correlation-id" | "correlationid" | "date" | "postman-token" | "request-id" | "requestid" | "trace-id"
        | "traceid" | "x-queue-start" | "x-request-id" | "x-request-start" | "x-unique-id"
        // Proxies
        | "cdn-loop" | "via" | "x-forwarded-server" | "x-varnish"
        // Envoy, Istio and Linkerd
        | "l5d-remote-ip" | "x-envoy-attempt-count" | "x-envoy-decorator-operation"
        | "x-envoy-downstream-service-node" | "x-envoy-expected-rq-timeout-ms" | "x-envoy-external-address"
        | "x-envoy-force-trace" | "x-envoy-is-timeout-retry" | "x-envoy-peer-metadata" | "x-envoy-peer-metadata-id"
        // Cloudflare
        | "cf-connecting-ip" | "cf-connecting-ipv6" | "cf-ew-via" | "cf-ja3-hash" | "cf-ja4" | "cf-pseudo-ipv4"
        | "cf-ray" | "cf-warp-tag-id"
        // Fastly and Akamai
        | "akamai-grn" | "akamai-origin-hop" | "fastly-client" | "fastly-client-ip" | "fastly-ff"
        | "fastly-orig-accept-encoding" | "fastly-temp-xff" | "x-akamai-config-log-detail" | "x-timer"
        // AWS
        | "amz-sdk-invocation-id" | "amz-sdk-request" | "cloudfront-viewer-address" | "cloudfront-viewer-asn"
        | "cloudfront-viewer-header-count" | "cloudfront-viewer-header-order" | "cloudfront-viewer-http-version"
        | "cloudfront-viewer-ja3-fingerprint" | "cloudfront-viewer-ja4-fingerprint" | "cloudfront-viewer-tls"
        | "x-amz-cf-id" | "x-amzn-tls-cipher-suite" | "x-amzn-tls-version" | "x-amzn-trace-id"
        // Google Cloud
        | "function-execution-id" | "x-appengine-request-log-id" | "x-appengine-timeout-ms" | "x-appengine-user-ip"
        | "x-cloud-trace-context"
        // Azure
        | "request-context" | "x-arr-log-id" | "x-azure-clientip" | "x-azure-ja4-fingerprint" | "x-azure-ref"
        | "x-azure-requestchain" | "x-azure-requestchainv2" | "x-azure-socketip" | "x-forwarded-tlsversion"
        | "x-ms-request-root-id"
        // Vercel and Netlify
        | "x-nf-client-connection-ip" | "x-vercel-forwarded-for" | "x-vercel-id" | "x-vercel-internal-timing"
        | "x-vercel-ip-as-number" | "x-vercel-ja3-digest" | "x-vercel-ja4-digest" | "x-vercel-proxied-for"
        | "x-vercel-proxy-signature" | "x-vercel-proxy-signature-ts"
        // Fly, Heroku, Render and Railway
        | "connect-time" | "fly-client-ip" | "fly-region" | "fly-traceparent" | "fly-tracestate" | "render-proxy-ttl"
        | "rndr-id" | "total-route-time" | "x-heroku-dynos-in-use" | "x-heroku-queue-depth"
        | "x-heroku-queue-wait-time" | "x-railway-edge"
        // Tracing
        | "b3" | "baggage" | "correlation-context" | "elastic-apm-traceparent" | "grpc-trace-bin" | "jaeger-debug-id"
        | "newrelic" | "sentry-trace" | "sw8" | "sw8-correlation" | "sw8-x" | "traceparent" | "tracestate" | "x-dtc"
        | "x-dtpc" | "x-dtreferer" | "x-dynatrace" | "x-ot-span-context"
    ) || matches_ignored_pattern(name)
}

/// `Sec-WebSocket-*` is the one exception: it negotiates the response.
const IGNORED_PREFIXES: [&str; 8] =
    ["sec-", "l5d-ctx-", "ot-tracer-", "x-b3-", "x-datadog-", "x-dynatrace-", "x-instana-", "x-newrelic-"];

const IGNORED_SUFFIXES: [&str; 8] =
    ["-request-id", "-requestid", "-trace-id", "-traceid", "-correlation-id", "-correlationid", "-span-id", "-spanid"];

fn matches_ignored_pattern(name: &str) -> bool {
    let has_prefix = IGNORED_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    (has_prefix || IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))) && !name.starts_with("sec-websocket-")
}
