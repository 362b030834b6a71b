//! Sessions, cookies and tokens that a response creates for one visitor.

use std::collections::HashSet;

use axum::{extract::State, routing::MethodRouter};
use tower_cookies::{Cookie, CookieManagerLayer, Cookies};
use tower_sessions::{MemoryStore, Session, SessionManagerLayer};

use crate::support::*;

async fn write_session_token(session: Session, State(calls): State<Counter>) -> String {
    let token = calls.increment().to_string();
    session.insert("csrf", &token).await.unwrap();
    sleep(LATENCY).await;
    token
}

async fn write_cookie_token(cookies: Cookies, State(calls): State<Counter>) -> String {
    let token = calls.increment().to_string();
    cookies.add(Cookie::new("csrf", token.clone()));
    sleep(LATENCY).await;
    token
}

/// Serves `route` with both middlewares outside the cache layer.
fn build_app(route: MethodRouter<Counter>, policy: Option<Policy>) -> TestApp {
    let (cache, calls) = (Cache::new(), Counter::default());
    let layer = policy.into_iter().fold(StampedeLayer::new(&cache), StampedeLayer::policy);
    let layers = (CookieManagerLayer::new(), SessionManagerLayer::new(MemoryStore::default()), layer);
    TestApp::from_router(Router::new().route("/", route).layer(layers).with_state(calls.clone()), &cache, &calls)
}

async fn assert_token_and_cookie_per_visitor(app: &TestApp) {
    let mut replies = app.send_get_burst(10, "/").await;
    replies.push(app.get("/").await);
    assert_eq!(replies.iter().map(Reply::text).collect::<HashSet<_>>().len(), 11);
    assert_eq!(replies.iter().map(|reply| reply.header("set-cookie")).collect::<HashSet<_>>().len(), 11);
    for reply in replies {
        assert_eq!((&*reply.detail(), reply.headers.contains_key("set-cookie")), ("session", true));
    }
}

#[tokio::test(start_paused = true)]
async fn page_that_writes_session_or_cookie_is_not_shared() {
    let policy = create_minute_policy();
    for policy in [policy.clone().public(), policy.clone().per_user(), policy] {
        for route in [get(write_session_token), get(write_cookie_token)] {
            assert_token_and_cookie_per_visitor(&build_app(route, Some(policy.clone()))).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn annotated_handler_that_writes_session_or_cookie_is_not_shared() {
    #[cached(ttl = "1m", per_user)]
    async fn session_form(#[guard] session: Session, calls: State<Counter>) -> String {
        write_session_token(session, calls).await
    }
    #[cached(ttl = "1m", public)]
    async fn cookie_form(#[guard] cookies: Cookies, calls: State<Counter>) -> String {
        write_cookie_token(cookies, calls).await
    }
    for route in [get(session_form), get(cookie_form)] {
        assert_token_and_cookie_per_visitor(&build_app(route, None)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn page_that_removes_cookie_is_not_stored() {
    let log_out = async |cookies: Cookies| cookies.remove(Cookie::from("cart"));
    let app = build_app(get(log_out), Some(create_minute_policy().public()));
    for _ in 0..2 {
        assert!(app.get_with_headers("/", &[("cookie", "cart=1")]).await.header("set-cookie").starts_with("cart=;"));
    }
}

#[tokio::test(start_paused = true)]
async fn page_that_only_reads_session_and_cookies_is_cached() {
    let greet = async |session: Session, cookies: Cookies, State(calls): State<Counter>| {
        sleep(LATENCY).await;
        assert_eq!((session.get::<String>("name").await.unwrap(), cookies.get("name")), (None, None));
        calls.increment().to_string()
    };
    for (policy, headers) in
        [(create_minute_policy(), &[][..]), (create_minute_policy().public(), &[("cookie", "theme=dark")])]
    {
        let app = build_app(get(greet), Some(policy));
        app.send_burst(10, |_| build_request(Method::GET, "/", headers)).await;
        assert_eq!((&*app.get_with_headers("/", headers).await.detail(), app.call_count()), ("memory", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn response_with_pagination_token_is_shared() {
    for name in ["x-next-page-token", "x-next-token", "x-ms-continuation-token", "pagination-token"] {
        let app = TestApp::new(create_minute_policy(), move |call, _| [(name, call.to_string())]);
        assert!(app.send_get_burst(3, "/").await.iter().all(|reply| reply.header(name) == "1"), "{name}");
        assert_eq!(app.get("/").await.header(name), "1");
    }
}

#[tokio::test(start_paused = true)]
async fn response_with_token_header_is_private() {
    for name in [
        "x-auth-token",
        "x-csrf-token",
        "x-xsrf-token",
        "csrf-token",
        "x-csrf",
        "access-token",
        "x-session-id",
        "x-jwt",
        "x-client-secret",
        "x-api-key",
        "x-auth",
        "x-auth-page-token",
        "authorization",
    ] {
        let app = TestApp::new(create_minute_policy(), move |call, _| [(name, call.to_string())]);
        let mut replies = app.send_get_burst(5, "/").await;
        replies.push(app.get("/").await);
        assert_eq!(replies.iter().map(|reply| reply.header(name)).collect::<HashSet<_>>().len(), 6, "{name}");
        assert!(replies.iter().all(|reply| reply.detail() == "sensitive-header"), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn response_header_that_only_resembles_token_name_is_cached() {
    for name in ["x-author", "x-tokenizer", "surrogate-key", "x-api-version"] {
        let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[(name, "a")]);
        assert_eq!([app.get("/").await.text(), app.get("/").await.text()], ["1", "1"], "{name}");
    }
}
