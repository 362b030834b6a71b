//! Realistic requests from common clients, proxies and tracing systems, under the default key.

use crate::support::*;

/// A product name and the header lines that it sends. [`build_templated_request`] expands the placeholders.
type HeaderProfile = (&'static str, &'static [&'static str]);

const BURST_SIZE: usize = 8;

const CLIENTS: &[HeaderProfile] = &[
    (
        "Chrome",
        &[
            "user-agent: Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 Chrome/14{n}.0.0.0 Safari/537.36",
            "accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
            "accept-encoding: gzip, deflate, br, zstd",
            "accept-language: en-US,en;q=0.9",
            "priority: u=0, i",
            "referer: https://search.example/?q={id}",
            "sec-ch-ua: \"Chromium\";v=\"14{n}\", \"Not_A Brand\";v=\"24\"",
            "sec-ch-ua-mobile: ?0",
            "sec-ch-ua-platform: \"Windows\"",
            "sec-ch-ua-platform-version: \"1{n}.0.0\"",
            "sec-fetch-dest: document",
            "sec-fetch-mode: navigate",
            "sec-fetch-site: cross-site",
            "sec-fetch-user: ?1",
            "upgrade-insecure-requests: 1",
        ],
    ),
    (
        "Firefox",
        &[
            "user-agent: Mozilla/5.0 (X11; Linux x86_64; rv:14{n}.0) Gecko/20100101 Firefox/14{n}.0",
            "accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
            "accept-encoding: gzip, deflate, br, zstd",
            "accept-language: de,en-US;q=0.7,en;q=0.3",
            "priority: u=0, i",
            "sec-fetch-dest: document",
            "sec-gpc: 1",
            "te: trailers",
        ],
    ),
    (
        "Safari",
        &[
            "user-agent: Mozilla/5.0 (Macintosh) AppleWebKit/605.1.15 Version/26.{n} Safari/605.1.15",
            "accept: */*",
            "accept-encoding: gzip, deflate, br",
            "accept-language: en-GB,en;q=0.9",
            "origin: https://shop{n}.example",
            "priority: u=3, i",
            "sec-fetch-mode: cors",
        ],
    ),
    ("curl", &["user-agent: curl/8.{n}.0", "accept: */*"]),
    ("wget", &["user-agent: Wget/1.2{n}", "accept: */*", "accept-encoding: identity", "connection: Keep-Alive"]),
    ("reqwest", &["accept: */*"]),
    ("Go", &["user-agent: Go-http-client/1.1", "accept-encoding: gzip"]),
    (
        "Python requests",
        &[
            "user-agent: python-requests/2.3{n}.0",
            "accept: */*",
            "accept-encoding: gzip, deflate",
            "connection: keep-alive",
        ],
    ),
    (
        "httpx",
        &[
            "user-agent: python-httpx/0.2{n}.0",
            "accept: */*",
            "accept-encoding: gzip, deflate",
            "connection: keep-alive",
        ],
    ),
    ("Java HttpClient", &["user-agent: Java-http-client/21.0.{n}", "content-length: 0"]),
    ("OkHttp", &["user-agent: okhttp/5.{n}.0", "accept-encoding: gzip", "connection: Keep-Alive"]),
    ("undici", &["user-agent: node", "accept: */*", "accept-language: *", "sec-fetch-mode: cors"]),
    ("axios", &["user-agent: axios/1.{n}.0", "accept: application/json, text/plain, */*", "accept-encoding: gzip, br"]),
    ("Postman", &["user-agent: PostmanRuntime/7.4{n}.0", "accept: */*", "postman-token: {id}"]),
];

const PROXIES: &[HeaderProfile] = &[
    ("no proxy", &[]),
    ("nginx", &["x-real-ip: {ip}", "x-forwarded-for: {ip}", "x-forwarded-proto: https", "connection: close"]),
    (
        "ingress-nginx",
        &[
            "x-request-id: {id}",
            "x-real-ip: {ip}",
            "x-forwarded-for: {ip}",
            "x-original-forwarded-for: {ip}",
            "x-forwarded-host: shop.example",
            "x-forwarded-port: 443",
            "x-scheme: https",
        ],
    ),
    (
        "Envoy and Istio",
        &[
            "x-request-id: {id}",
            "x-envoy-external-address: {ip}",
            "x-envoy-attempt-count: {n}",
            "x-envoy-expected-rq-timeout-ms: 1499{n}",
            "x-envoy-peer-metadata: {id}",
            "x-envoy-peer-metadata-id: router~{ip}~gateway-{n}.mesh~mesh.example",
        ],
    ),
    ("Linkerd", &["l5d-dst-canonical: shop.example:80", "l5d-client-id: gateway.example", "l5d-remote-ip: {ip}"]),
    ("Traefik", &["x-forwarded-for: {ip}", "x-real-ip: {ip}", "x-forwarded-server: traefik-{id}"]),
    ("Caddy", &["x-forwarded-for: {ip}", "x-forwarded-host: shop.example", "via: 2.0 Caddy"]),
    ("HAProxy", &["x-forwarded-for: {ip}", "forwarded: proto=https;for={ip}", "x-unique-id: {id}"]),
    ("Varnish", &["x-forwarded-for: {ip}", "x-varnish: 3277{n}", "via: 1.1 cache{n} (Varnish/7.7)"]),
    (
        "Fastly",
        &[
            "fastly-client-ip: {ip}",
            "fastly-ff: {id}!CPH!cache-cph{n}-CPH",
            "fastly-ssl: 1",
            "cdn-loop: Fastly",
            "x-timer: S{time}.1,VS0",
            "x-varnish: 3277{n}",
        ],
    ),
    (
        "Akamai",
        &[
            "true-client-ip: {ip}",
            "akamai-origin-hop: {n}",
            "akamai-grn: 0.{id}",
            "pragma: no-cache",
            "cache-control: no-cache, max-age=0",
        ],
    ),
    (
        "Cloudflare",
        &[
            "cf-connecting-ip: {ip}",
            "cf-ray: {id}-FRA",
            "cf-ipcountry: DE",
            "cf-visitor: {\"scheme\":\"https\"}",
            "cdn-loop: cloudflare; loops=1",
        ],
    ),
    (
        "CloudFront",
        &[
            "x-amz-cf-id: {id}",
            "via: 2.0 {id}.cdn.example (CloudFront)",
            "cloudfront-viewer-address: {ip}:5000{n}",
            "cloudfront-viewer-asn: 6450{n}",
            "cloudfront-viewer-ja3-fingerprint: {id}",
            "cloudfront-viewer-header-count: 1{n}",
            "cloudfront-viewer-country: DE",
            "cloudfront-forwarded-proto: https",
        ],
    ),
    (
        "Vercel",
        &[
            "x-vercel-id: fra1::{id}",
            "x-vercel-forwarded-for: {ip}",
            "x-vercel-proxied-for: {ip}",
            "x-vercel-ja4-digest: {id}",
            "x-vercel-proxy-signature: Bearer {id}",
            "x-vercel-proxy-signature-ts: {time}",
            "x-vercel-ip-country: DE",
        ],
    ),
    ("Netlify", &["x-nf-request-id: {id}", "x-nf-client-connection-ip: {ip}"]),
    ("AWS load balancer", &["x-amzn-trace-id: Root=1-{id}", "x-forwarded-for: {ip}", "x-forwarded-port: 443"]),
    (
        "Google load balancer",
        &["x-cloud-trace-context: {id}/{n};o=1", "x-forwarded-for: {ip},198.51.100.1", "via: 1.1 google"],
    ),
    (
        "Azure Application Gateway",
        &[
            "x-appgw-trace-id: {id}",
            "x-forwarded-for: {ip}:5000{n}",
            "x-original-host: shop.example",
            "x-original-url: /products",
        ],
    ),
    (
        "Azure Front Door",
        &[
            "x-azure-ref: {id}",
            "x-azure-clientip: {ip}",
            "x-azure-socketip: {ip}",
            "x-azure-requestchain: hops={n}",
            "x-azure-ja4-fingerprint: {id}",
            "x-azure-fdid: 55ce4ed1",
        ],
    ),
    (
        "Azure App Service",
        &[
            "x-arr-log-id: {id}",
            "client-ip: {ip}:5000{n}",
            "x-client-ip: {ip}",
            "x-client-port: 5000{n}",
            "max-forwards: 10",
            "disguised-host: shop.example",
            "x-waws-unencoded-url: /products",
        ],
    ),
    (
        "Fly",
        &[
            "fly-request-id: {id}-fra",
            "fly-client-ip: {ip}",
            "fly-traceparent: 00-{id}-00f067aa0ba902b7-00",
            "fly-region: fra",
            "fly-forwarded-proto: https",
            "x-request-start: t={time}",
        ],
    ),
    (
        "Heroku",
        &[
            "x-request-id: {id}",
            "x-request-start: {time}",
            "connect-time: {n}",
            "total-route-time: {n}",
            "via: 1.1 vegur",
        ],
    ),
    ("Render", &["rndr-id: {id}", "render-proxy-ttl: 4", "true-client-ip: {ip}", "cf-ray: {id}-FRA"]),
    (
        "Railway",
        &[
            "x-railway-request-id: {id}",
            "x-railway-edge: railway/region{n}",
            "x-real-ip: {ip}",
            "x-request-start: {time}",
        ],
    ),
];

const TRACING_SYSTEMS: &[HeaderProfile] = &[
    ("W3C", &["traceparent: 00-{id}-00f067aa0ba902b7-01", "tracestate: vendor={id}", "baggage: request={id}"]),
    ("B3", &["b3: {id}-00f067aa0ba902b7-1", "x-b3-traceid: {id}", "x-b3-spanid: {n}", "x-b3-parentspanid: {n}"]),
    ("Jaeger", &["uber-trace-id: {id}:{n}:0:1"]),
    ("Datadog", &["x-datadog-trace-id: {time}", "x-datadog-parent-id: {n}", "x-datadog-tags: _dd.p.tid={id}"]),
    ("New Relic", &["newrelic: {id}", "x-newrelic-id: {id}", "x-newrelic-transaction: {id}"]),
    ("Sentry", &["sentry-trace: {id}-00f067aa0ba902b7-1", "baggage: sentry-trace_id={id},sentry-sample_rand=0.{n}"]),
    ("X-Ray", &["x-amzn-trace-id: Root=1-{id};Parent={n};Sampled=1"]),
    ("Dynatrace", &["x-dynatrace: FW4;{id}", "x-dtpc: {id}"]),
    ("Instana", &["x-instana-t: {id}", "x-instana-s: {n}", "x-instana-l: 1"]),
    ("Elastic", &["elastic-apm-traceparent: 00-{id}-00f067aa0ba902b7-01"]),
    ("SkyWalking", &["sw8: 1-{id}-{n}", "sw8-correlation: {id}", "sw8-x: 0-{time}"]),
    ("Google Cloud Trace", &["x-cloud-trace-context: {id}/{n};o=1", "grpc-trace-bin: {id}"]),
    (
        "company-specific ids",
        &[
            "x-acme-request-id: {id}",
            "x-acme-requestid: {id}",
            "acme-trace-id: {id}",
            "x-traceid: {id}",
            "x-correlation-id: {id}",
            "x-acme-correlationid: {id}",
            "request-id: {id}",
        ],
    ),
];

/// Headers by which an application may select content, each with two values.
const KEYED_HEADERS: &[(&str, &str, &str)] = &[
    ("accept", "text/html", "application/json"),
    ("accept-language", "en", "de"),
    ("x-requested-with", "XMLHttpRequest", "com.example.shop"),
    ("hx-request", "true", "false"),
    ("hx-target", "cart", "list"),
    ("save-data", "on", "off"),
    ("prefer", "return=minimal", "return=representation"),
    ("cf-ipcountry", "DE", "US"),
    ("cloudfront-viewer-country", "DE", "US"),
    ("x-vercel-ip-country", "DE", "US"),
    ("x-appengine-country", "DE", "US"),
    ("cf-device-type", "mobile", "desktop"),
    ("cloudfront-is-mobile-viewer", "true", "false"),
    ("x-forwarded-ssl", "on", "off"),
    ("cf-visitor", r#"{"scheme":"https"}"#, r#"{"scheme":"http"}"#),
    ("fly-forwarded-proto", "https", "http"),
    ("cloudfront-forwarded-proto", "https", "http"),
    ("x-arr-ssl", "2048|256|CN=a.example", "2048|256|CN=b.example"),
    ("front-end-https", "on", "off"),
    ("fastly-ssl", "1", "0"),
    ("x-envoy-original-path", "/a/products", "/b/products"),
    ("x-envoy-internal", "true", "false"),
    ("x-forwarded-client-cert", "Hash=01", "Hash=02"),
    ("x-arr-clientcert", "MIIA", "MIIB"),
    ("x-amzn-mtls-clientcert-subject", "CN=a.example", "CN=b.example"),
    ("ssl-client-subject-dn", "CN=a.example", "CN=b.example"),
    ("l5d-client-id", "a.example", "b.example"),
    ("uberctx-tenant", "a", "b"),
    ("sec-websocket-protocol", "chat", "graphql-ws"),
    ("sec-websocket-version", "13", "8"),
];

/// Builds a request from `lines`. `{n}`, `{id}`, `{ip}` and `{time}` expand to values that are unique to `index`.
fn build_templated_request(lines: &[&str], index: usize) -> Request {
    let number = index + 1;
    let mut request = build_request(Method::GET, "/products", &[("host", "shop.example")]);
    for line in lines {
        let (name, template) = line.split_once(": ").unwrap();
        let value = template
            .replace("{n}", &number.to_string())
            .replace("{id}", &format!("{number:032x}"))
            .replace("{ip}", &format!("192.0.2.{number}"))
            .replace("{time}", &(1_800_000_000 + number).to_string());
        request.headers_mut().insert(name.parse::<header::HeaderName>().unwrap(), value.parse().unwrap());
    }
    request
}

fn create_counting_app() -> TestApp {
    TestApp::with_counting_origin(create_minute_policy(), 200, &[])
}

/// Asserts that a burst and one later request, each with the headers of all `profiles`, make 1 origin call.
async fn assert_single_origin_call(profiles: &[HeaderProfile]) {
    let names: Vec<&str> = profiles.iter().map(|profile| profile.0).collect();
    let lines: Vec<&str> = profiles.iter().flat_map(|profile| profile.1.iter().copied()).collect();
    let app = create_counting_app();
    let mut replies = app.send_burst(BURST_SIZE, |index| build_templated_request(&lines, index)).await;
    replies.push(app.send(build_templated_request(&lines, BURST_SIZE)).await);
    assert_eq!(app.call_count(), 1, "origin calls for {names:?}");
    for reply in replies {
        assert_eq!((reply.status, reply.text()), (200, "1"), "response for {names:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn burst_from_each_client_through_each_proxy_makes_one_origin_call() {
    for &client in CLIENTS {
        for &proxy in PROXIES {
            assert_single_origin_call(&[client, proxy]).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn burst_from_each_client_with_each_tracing_system_makes_one_origin_call() {
    for &client in CLIENTS {
        for &tracing_system in TRACING_SYSTEMS {
            assert_single_origin_call(&[client, tracing_system]).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn burst_with_h2c_upgrade_offer_makes_one_origin_call() {
    let lines: &[&str] = &["connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAAAAIAAAA{n}"];
    assert_single_origin_call(&[("Java HttpClient over cleartext", lines)]).await;
}

#[tokio::test(start_paused = true)]
async fn optional_browser_headers_do_not_separate_entries() {
    let app = create_counting_app();
    assert_eq!(app.send(build_templated_request(&[], 0)).await.text(), "1");
    for line in [
        "sec-purpose: prefetch;prerender",
        "sec-speculation-tags: null",
        "sec-fetch-storage-access: active",
        "sec-gpc: 1",
        "purpose: prefetch",
        "x-moz: prefetch",
        "x-purpose: preview",
        "dnt: 1",
        "upgrade-insecure-requests: 1",
        "cache-control: max-age=0",
        "pragma: no-cache",
    ] {
        assert_eq!(app.send(build_templated_request(&[line], 0)).await.text(), "1", "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn content_selecting_headers_separate_entries_or_bypass() {
    for &(name, first_value, second_value) in KEYED_HEADERS {
        let app = TestApp::new(create_minute_policy(), move |_, request| get_request_header(request, name));
        assert_eq!(app.get("/products").await.text(), "", "{name} is absent");
        for value in [first_value, second_value, first_value] {
            assert_eq!(app.get_with_headers("/products", &[(name, value)]).await.text(), value, "{name}");
        }
        assert_eq!(app.get("/products").await.text(), "", "{name} is absent");
    }
}
