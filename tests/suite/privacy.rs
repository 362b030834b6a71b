//! A response for one user is never served to another.

use std::collections::HashSet;

use tower_stampede::{NoStore, RequestKey};

use crate::support::*;

async fn assert_private(app: &TestApp, detail: &str) {
    let mut replies = app.send_get_burst(10, "/").await;
    replies.push(app.get("/").await);
    assert_eq!(replies.iter().map(Reply::text).collect::<HashSet<_>>().len(), 11, "{detail}");
    assert!(replies.iter().all(|reply| reply.detail() == detail), "{detail}: {replies:?}");
}

#[tokio::test(start_paused = true)]
async fn private_responses_are_neither_stored_nor_shared() {
    let cases: [(&[(&str, &str)], &str); _] = [
        (&[("cache-control", "a=\"b\" private \"c\"")], "private"),
        (&[("cache-control", "a=b\\, private")], "private"),
        (&[("trailer", "x-sum")], "trailers"),
        (&[("set-cookie", "id=1"), ("cache-control", "public, max-age=60")], "set-cookie"),
        (&[("cache-control", "private")], "private"),
        (&[("cache-control", "max-age=60"), ("cache-control", " PRIVATE ")], "private"),
        (&[("cache-control", "private=\"x-user\"")], "private"),
        (&[("cache-control", "max-age=60; private")], "private"),
        (&[("cache-control", "private"), ("cdn-cache-control", "max-age=60")], "private"),
        (&[("cache-control", "No-Store")], "no-store"),
        (&[("cdn-cache-control", "no-store")], "no-store"),
        (&[("cache-control", "no-cache")], "no-cache"),
        (&[("vary", "*")], "vary"),
        (&[("vary", "origin"), ("vary", "accept, *")], "vary"),
        (&[("content-security-policy", "script-src 'NONCE-abc'")], "nonce"),
        (&[("content-security-policy-report-only", "style-src 'nonce-abc'")], "nonce"),
    ];
    for (headers, detail) in cases {
        for policy in [create_minute_policy(), create_minute_policy().public(), create_minute_policy().per_user()] {
            assert_private(&TestApp::with_counting_origin(policy, 200, headers), detail).await;
        }
    }
    assert_private(&TestApp::new(create_minute_policy(), |call, _| (NoStore, call.to_string())), "no-store").await;
    assert_private(
        &TestApp::new(create_minute_policy(), |call, _| ([("x-secret", create_sensitive_value())], call.to_string())),
        "sensitive-header",
    )
    .await;
}

fn create_sensitive_value() -> http::HeaderValue {
    let mut value = http::HeaderValue::from_static("secret");
    value.set_sensitive(true);
    value
}

#[tokio::test(start_paused = true)]
async fn credentials_bypass_cache_with_any_key() {
    let cache = Cache::builder().credential_header("X-Tenant-Pass").build().unwrap();
    let keys: [fn(StampedeLayer) -> StampedeLayer; 3] =
        [|it| it, |it| it.key(RequestKey::new().cookie("a")), |it| it.key(|_: &http::request::Parts| Some("same"))];
    for key in keys {
        let app = TestApp::with_cache(&cache, |it| key(it.policy(create_minute_policy())), |call, _| call.to_string());
        assert_eq!(app.get("/").await.text(), "1");
        for name in [
            "authorization",
            "proxy-authorization",
            "cookie",
            "x-api-key",
            "api-key",
            "x-auth-token",
            "x-access-token",
            "x-forwarded-user",
            "x-forwarded-email",
            "x-auth-request-user",
            "x-user-id",
            "remote-user",
            "x-amz-security-token",
            "cf-access-jwt-assertion",
            "x-forwarded-client-cert",
            "x-tenant-pass",
            "x-forwarded-groups",
            "x-session-id",
        ] {
            let reply = app.get_with_headers("/", &[(name, "a=b")]).await;
            assert_eq!((reply.text(), &*reply.detail()), (&*app.call_count().to_string(), "credentials"), "{name}");
        }
        let mut marked = build_request(Method::GET, "/", &[]);
        marked.headers_mut().insert("x-anything", create_sensitive_value());
        assert_eq!(app.send(marked).await.detail(), "credentials");
        assert_eq!(app.get_with_headers("/", &[("x-forwarded-for", "::1"), ("x-request-id", "1")]).await.text(), "1");
    }
}

#[tokio::test(start_paused = true)]
async fn public_policy_shares_entry_across_credentials() {
    let app = TestApp::with_counting_origin(create_minute_policy().public(), 200, &[]);
    for headers in [&[("authorization", "a")][..], &[("cookie", "b=1")], &[]] {
        assert_eq!(app.get_with_headers("/", headers).await.text(), "1");
    }
}

#[tokio::test(start_paused = true)]
async fn per_user_policy_stores_one_entry_per_credential_set() {
    let app =
        TestApp::new(create_minute_policy().per_user(), |_, request| get_request_header(request, "authorization"));
    let user = |n| format!("user {}", n % 5);
    let replies = app.send_burst(100, |n| build_request(Method::GET, "/", &[("authorization", &user(n))])).await;
    assert!(replies.iter().enumerate().all(|(n, reply)| reply.text() == user(n)));
    assert_eq!((app.call_count(), app.get("/").await.text()), (5, ""));

    let app = TestApp::with_counting_origin(create_minute_policy().per_user(), 200, &[]);
    assert_eq!(app.get_with_headers("/", &[("cookie", "a=1; b=2"), ("x-api-key", "k")]).await.text(), "1");
    assert_eq!(
        app.get_with_headers("/", &[("x-api-key", "k"), ("cookie", "a=1"), ("cookie", "b=2")]).await.text(),
        "1"
    );
    assert_eq!(app.get_with_headers("/", &[("api-key", "k"), ("cookie", "a=1; b=2")]).await.text(), "2");
    assert_eq!(app.get_with_headers("/", &[("x-api-key", "k"), ("cookie", "a=1; b=3")]).await.text(), "3");
}

#[tokio::test(start_paused = true)]
async fn per_request_headers_are_sent_only_to_leader() {
    let per_request_headers = [
        "x-request-id",
        "traceparent",
        "x-ratelimit-remaining",
        "ratelimit",
        "server-timing",
        "keep-alive",
        "x-hop",
        "x-mine",
    ];
    let mut headers = build_header_map(&per_request_headers.map(|name| (name, "1")));
    headers.extend(build_header_map(&[("connection", "X-Hop"), ("x-kept", "1"), ("x-kept", "2")]));
    let cache = Cache::builder().per_request_header("x-mine").build().unwrap();
    let app =
        TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), move |_, _| (headers.clone(), "page"));
    let mut replies = app.send_get_burst(2, "/").await;
    replies.push(app.get("/").await);
    for (n, reply) in replies.iter().enumerate() {
        assert_eq!(per_request_headers.map(|name| reply.headers.contains_key(name)), [n == 0; 8]);
        assert_eq!(reply.header("x-kept"), "1, 2");
    }
}

#[tokio::test(start_paused = true)]
async fn request_no_cache_is_ignored_by_default() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[]);
    for control in ["", "no-cache", "max-age=0", "no-store"] {
        assert_eq!(app.get_with_headers("/", &[("cache-control", control), ("pragma", "no-cache")]).await.text(), "1");
    }
}

#[tokio::test(start_paused = true)]
async fn missing_policy_disables_caching() {
    assert_private(&TestApp::with_cache(&Cache::new(), |it| it, |call, _| call.to_string()), "no-policy").await;
}

#[tokio::test(start_paused = true)]
async fn only_get_and_head_without_body_are_cached() {
    let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[]);
    let with_body = || build_request(Method::GET, "/", &[]).map(|_| Body::from("query"));
    let upgrade = || build_request(Method::GET, "/", &[("upgrade", "websocket"), ("connection", "upgrade")]);
    app.get("/").await;
    for (request, detail) in [
        (with_body(), "request-body"),
        (upgrade(), "upgrade"),
        (build_request(Method::OPTIONS, "/", &[]), "method"),
        (build_request(Method::GET, "/", &[("if-match", "\"a\"")]), "precondition"),
    ] {
        let reply = app.send(request).await;
        assert_eq!((reply.text(), &*reply.detail()), (&*app.call_count().to_string(), detail));
    }
    assert_eq!(app.get("/").await.text(), "1");
}

#[tokio::test(start_paused = true)]
async fn cacheable_origin_call_cannot_read_task_locals() {
    tokio::task_local!(static USER: &'static str);
    let app = TestApp::new(create_minute_policy(), |call, _| {
        let control = if call == 1 { "private" } else { "public" };
        ([("cache-control", control)], USER.try_with(|user| *user).unwrap_or("nobody"))
    });
    for _ in 0..3 {
        assert_eq!(USER.scope("ann", app.get("/")).await.text(), "nobody");
    }
}

#[tokio::test(start_paused = true)]
async fn any_header_can_be_credential() {
    for name in ["host", "user-agent", "x-request-id"] {
        let (marked, listed) = (Cache::new(), Cache::builder().credential_header(name).build().unwrap());
        let [marked, listed] = [marked, listed]
            .map(|cache| TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), |_, _| "page"));
        assert_eq!(listed.get_with_headers("/", &[(name, "a")]).await.detail(), "credentials", "{name}");
        let mut request = build_request(Method::GET, "/", &[]);
        request.headers_mut().insert(name, create_sensitive_value());
        assert_eq!(marked.send(request).await.detail(), "credentials", "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn builtin_credential_header_can_be_configured_again() {
    let cache = Cache::builder().credential_header("cookie").build().unwrap();
    let app = TestApp::with_cache(&cache, |it| it.policy(create_minute_policy()), |_, _| "page");
    assert_eq!(app.get_with_headers("/", &[("cookie", "id=1")]).await.detail(), "credentials");
}

#[tokio::test(start_paused = true)]
async fn non_credential_headers_do_not_bypass_cache() {
    for (policy, credentials) in
        [(create_minute_policy(), None), (create_minute_policy().per_user(), Some(("authorization", "Bearer a")))]
    {
        let app = TestApp::with_counting_origin(policy, 200, &[("content-security-policy", "default-src 'self'")]);
        let ignored = ["x-request-id", "x-forwarded-for", "user-agent", "dnt"].map(|name| (name, "1"));
        let keyed = [("x-csrf-token", "2"), ("x-xsrf-token", "3")];
        for (name, expected) in [&ignored[..], &keyed, &keyed].concat() {
            let headers: Vec<_> = credentials.into_iter().chain([(name, "a")]).collect();
            assert_eq!(app.get_with_headers("/", &headers).await.text(), expected, "{name}");
        }
    }
}
