//! `#[cached]`.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use axum::{
    Json,
    extract::{FromRequestParts, Path, Query, State},
    routing::{MethodRouter, any},
};
use http::request::Parts;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_stampede::{MaxTtl, NoStore};

use crate::support::*;

fn build_app(path: &str, route: MethodRouter<Counter>) -> TestApp {
    build_app_with_layer(path, route, |layer| layer)
}

fn build_app_with_layer(
    path: &str,
    route: MethodRouter<Counter>,
    configure: fn(StampedeLayer) -> StampedeLayer,
) -> TestApp {
    let (cache, calls) = (Cache::new(), Counter::default());
    TestApp::from_router(
        Router::new().route(path, route).layer(configure(StampedeLayer::new(&cache))).with_state(calls.clone()),
        &cache,
        &calls,
    )
}

/// Extracts `x-team`. A request without it is rejected with a login page and status 200.
#[derive(Hash, Serialize)]
struct Team(String);

impl<S: Sync> FromRequestParts<S> for Team {
    type Rejection = &'static str;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, &'static str> {
        Ok(Self(head.headers.get("x-team").ok_or("please log in")?.to_str().unwrap().to_owned()))
    }
}

#[tokio::test(start_paused = true)]
async fn guards_run_on_hits_under_router_wide_policy() {
    #[cached(ttl = "10s")]
    async fn page(#[guard] _team: Team, State(calls): State<Counter>) -> String {
        calls.increment().to_string()
    }
    for configure in [|it| it, |it: StampedeLayer| it.policy(create_minute_policy().public())] {
        let app = build_app_with_layer("/", get(page), configure);
        for _ in 0..3 {
            assert_eq!(app.get("/").await.text(), "please log in");
            assert_eq!(app.get_with_headers("/", &[("x-team", "a"), ("cookie", "a=1")]).await.text(), "1");
            assert_eq!(app.get_with_headers("/", &[("x-team", "b"), ("authorization", "b")]).await.text(), "1");
        }
        sleep(secs(10)).await;
        assert_eq!(app.get_with_headers("/", &[("x-team", "a")]).await.text(), "2");
    }
}

#[tokio::test(start_paused = true)]
async fn key_argument_creates_one_entry_per_value() {
    #[cached(ttl = "1m", tags = ["team:{name}"])]
    async fn page(State(calls): State<Counter>, #[key] Team(name): Team) -> String {
        sleep(LATENCY).await;
        format!("{name} {}", calls.increment())
    }
    let app = build_app("/", get(page));
    let replies = app.send_burst(20, |n| build_request(Method::GET, "/", &[("x-team", ["a", "b"][n % 2])])).await;
    assert!(replies.iter().enumerate().all(|(n, reply)| reply.text().starts_with(["a", "b"][n % 2])));
    app.cache.invalidate_tag("team:b").await.unwrap();
    assert_eq!(app.get_with_headers("/", &[("x-team", "a")]).await.detail(), "memory");
    assert_eq!(app.get_with_headers("/", &[("x-team", "b")]).await.text(), "b 3");
}

#[derive(Hash, Deserialize, Serialize)]
struct Search {
    term: String,
    page: Option<u32>,
}

#[tokio::test(start_paused = true)]
async fn parsed_query_replaces_raw_query_unless_another_argument_reads_it() {
    #[cached(ttl = "1m")]
    async fn parsed(State(calls): State<Counter>, #[key] _: Query<Search>) -> String {
        calls.increment().to_string()
    }
    #[cached(ttl = "1m")]
    async fn parsed_and_raw(
        State(calls): State<Counter>,
        #[key] _: Query<Search>,
        _: Query<HashMap<String, String>>,
    ) -> String {
        calls.increment().to_string()
    }
    for (route, expected) in [(get(parsed), ["1", "1", "2"]), (get(parsed_and_raw), ["1", "2", "3"])] {
        let app = build_app("/", route);
        for (uri, expected) in
            ["/?term=a+b&page=1", "/?page=01&utm=x&term=a%20b", "/?term=a+b"].into_iter().zip(expected)
        {
            assert_eq!(app.get(uri).await.text(), expected, "{uri}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tags_are_formatted_from_typed_arguments() {
    type Ids = Path<(u64, String)>;
    #[cached(ttl = "1m", tags = ["product:{id}", "{kind}"])]
    async fn product(Path((id, mut kind)): Ids, State(calls): State<Counter>) -> String {
        kind.push('!');
        format!("{kind}{}", calls.increment())
    }
    let app = build_app("/{id}/{kind}", get(product));
    assert_eq!(app.get("/007/book").await.text(), "book!1");
    app.cache.invalidate_tag("product:7").await.unwrap();
    assert_eq!(app.get("/007/book").await.text(), "book!2");
}

#[tokio::test(start_paused = true)]
async fn post_is_cached_only_when_listed_and_then_does_not_invalidate() {
    #[cached(ttl = "1m", methods = [GET, POST])]
    async fn search(State(calls): State<Counter>, #[key] Json(search): Json<Search>) -> String {
        format!("{} {}", search.term.len(), calls.increment())
    }
    #[cached(ttl = "1m")]
    async fn plain(State(calls): State<Counter>) -> String {
        calls.increment().to_string()
    }
    let post = |term: &str| {
        let body = Body::from(format!("{{\"term\": \"{term}\"}}"));
        build_request(Method::POST, "/", &[("content-type", "application/json")]).map(|_| body)
    };
    let long_term = "x".repeat(100_000);
    for configure in [|it| it, |it: StampedeLayer| it.policy(create_minute_policy())] {
        let app = build_app_with_layer("/", any(search), configure);
        for (term, expected) in [("a", "1 1"), ("b", "1 2"), (&long_term, "100000 3")].repeat(2) {
            assert_eq!(app.send(post(term)).await.text(), expected);
        }
    }
    let app = build_app("/", any(plain));
    assert_eq!(app.get("/").await.text(), "1");
    assert_eq!(app.send(build_request(Method::HEAD, "/", &[])).await.detail(), "memory");
    assert_eq!(app.send(post("")).await.detail(), "method");
    assert_eq!(app.get("/").await.text(), "3");
}

#[tokio::test(start_paused = true)]
async fn waiter_drops_guard_and_extracts_it_again_when_released() {
    struct Connection(#[expect(dead_code)] OwnedSemaphorePermit);
    impl FromRequestParts<Arc<Semaphore>> for Connection {
        type Rejection = ();
        async fn from_request_parts(_: &mut Parts, pool: &Arc<Semaphore>) -> Result<Self, ()> {
            Ok(Self(Arc::clone(pool).acquire_owned().await.unwrap()))
        }
    }
    #[cached(ttl = "1m")]
    async fn page(
        #[guard] _: Connection,
        Path(control): Path<String>,
        State(pool): State<Arc<Semaphore>>,
    ) -> impl IntoResponse {
        sleep(LATENCY).await;
        ([(header::CACHE_CONTROL, control)], pool.available_permits().to_string())
    }
    let cache = Cache::new();
    let router = Router::new().route("/{control}", get(page)).layer(StampedeLayer::new(&cache));
    let app = TestApp::from_router(router.with_state(Arc::new(Semaphore::new(3))), &cache, &Counter::default());
    assert!(app.send_get_burst(50, "/public").await.iter().all(|reply| reply.text() == "2"));
    let released = app.send_get_burst(50, "/private").await;
    assert!(released.iter().all(|reply| reply.detail() == "private" && reply.text() != "3"));
}

#[tokio::test(start_paused = true)]
async fn unserializable_key_is_not_cached() {
    #[derive(Hash, Deserialize)]
    struct UnserializableKey {}
    impl Serialize for UnserializableKey {
        fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(serde::ser::Error::custom("no"))
        }
    }
    #[cached(ttl = "1m")]
    async fn page(State(calls): State<Counter>, #[key] _: Query<UnserializableKey>) -> String {
        calls.increment().to_string()
    }
    let app = build_app("/", get(page));
    assert_eq!(app.get("/").await.detail(), "unserializable");
    assert_eq!(app.get("/").await.text(), "2");
}

#[tokio::test(start_paused = true)]
async fn response_parts_add_tags_shorten_ttl_or_disable_storage() {
    #[cached(forever)]
    async fn page(Path(kind): Path<String>, State(calls): State<Counter>) -> Response {
        let body = calls.increment().to_string();
        match &*kind {
            "tagged" => (Tags::new(["a"]), Tags::new(["b"]), body).into_response(),
            "short" => (MaxTtl(secs(5)), MaxTtl(secs(50)), body).into_response(),
            _ => (NoStore, body).into_response(),
        }
    }
    let app = build_app("/{kind}", get(page));
    let fetch_bodies = async || {
        [app.get("/tagged").await, app.get("/short").await, app.get("/never").await].map(|it| it.text().to_owned())
    };
    assert_eq!([fetch_bodies().await, fetch_bodies().await], [["1", "2", "3"], ["1", "2", "4"]]);
    app.cache.invalidate_tag("a").await.unwrap();
    sleep(secs(5)).await;
    assert_eq!(fetch_bodies().await, ["5", "6", "7"]);
}

#[tokio::test(start_paused = true)]
async fn missing_layer_runs_handler_and_logs_one_error() {
    #[cached(ttl = "1m")]
    async fn handler_without_layer() -> &'static str {
        "page"
    }
    let (logs, _guard) = Logs::capture();
    let app =
        TestApp::from_router(Router::new().route("/", get(handler_without_layer)), &Cache::new(), &Counter::default());
    assert!(app.send_get_burst(3, "/").await.iter().all(|reply| reply.text() == "page"));
    assert_eq!((logs.count_matches("StampedeLayer::new"), logs.count_matches("handler_without_layer\"")), (1, 1));
}

static SHARED: LazyLock<Policy> = LazyLock::new(create_minute_policy);

/// The attribute must preserve doc comments.
#[axum::debug_handler]
#[tracing::instrument(skip(calls))]
#[cached(policy = SHARED, tags = ["n:{n}"])]
async fn attributes_above(Path(n): Path<String>, State(calls): State<Counter>) -> Result<String, StatusCode> {
    let n: u32 = n.parse().map_err(|_| StatusCode::BAD_REQUEST)?;
    Ok(format!("{n} {}", calls.increment()))
}

#[cached(
    ttl = "1h 30m",
    jitter = 0.8..=1.2,
    early_refresh = 2,
    stale_while_revalidate = "1m",
    stale_if_error = "1d",
    soft_timeout = "50ms",
    not_found_ttl = "5s",
    per_user,
    compress
)]
#[axum::debug_handler]
#[tracing::instrument(skip(calls))]
async fn attributes_below(
    Path(n): Path<String>,
    State(calls): State<Counter>,
) -> Result<impl IntoResponse, StatusCode> {
    if n == "x" {
        return Err(StatusCode::BAD_REQUEST);
    }
    tracing::info!("in the body");
    Ok(format!("{n} {}", calls.increment()))
}

#[cached(ttl = "1m")]
async fn generic<S>(Path(n): Path<u32>, State(state): State<S>) -> String
where
    S: Into<Counter> + Send + 'static,
{
    format!("{n} {}", state.into().increment())
}

struct Api;

impl Api {
    const SEPARATOR: char = ' ';

    #[cached(ttl = "1m")]
    async fn associated(Path(n): Path<u32>, State(calls): State<Counter>) -> String {
        format!("{n}{}{}", Self::SEPARATOR, calls.increment())
    }
}

#[cached(from_headers, heuristic_freshness, request_directives, public)]
#[axum::debug_handler]
async fn without_arguments() {}

#[tokio::test(start_paused = true)]
async fn attribute_supports_all_handler_signatures() {
    let (logs, _guard) = Logs::capture();
    for route in [get(attributes_above), get(attributes_below), get(generic::<Counter>), get(Api::associated)] {
        let app = build_app("/{n}", route);
        assert_eq!([app.get("/7").await.text(), app.get("/7").await.text()], ["7 1"; 2]);
        assert_eq!(app.get("/x").await.status, 400);
    }
    assert_eq!(logs.count_matches("attributes_below{n=\"7\"}"), 1);
    assert_eq!(build_app("/", get(without_arguments)).get("/").await.detail(), "no-freshness");
}

#[tokio::test(start_paused = true)]
async fn handlers_on_same_url_do_not_share_entries() {
    let (cache, calls) = (Cache::new(), Counter::default());
    for (route, expected) in [(get(generic::<Counter>), "7 1"), (get(Api::associated), "7 2")] {
        let router = Router::new().route("/{n}", route).layer(StampedeLayer::new(&cache)).with_state(calls.clone());
        assert_eq!(TestApp::from_router(router, &cache, &calls).get("/7").await.text(), expected);
    }
}

#[test]
fn invalid_attribute_usage_produces_compile_errors() {
    trybuild::TestCases::new().compile_fail("compile-errors/*.rs");
}

#[tokio::test(start_paused = true)]
async fn guard_rejection_on_retry_does_not_release_other_waiters() {
    struct OneTimeGuard(#[expect(dead_code)] String);
    impl FromRequestParts<Counter> for OneTimeGuard {
        type Rejection = StatusCode;
        async fn from_request_parts(head: &mut Parts, _: &Counter) -> Result<Self, StatusCode> {
            let is_repeat = head.extensions.insert(()).is_some() && head.headers.contains_key("x-one-time");
            if is_repeat { Err(StatusCode::UNAUTHORIZED) } else { Ok(Self(String::new())) }
        }
    }
    #[cached(ttl = "1m")]
    async fn page(#[guard] _: OneTimeGuard, State(calls): State<Counter>) -> StatusCode {
        sleep(LATENCY).await;
        if calls.increment() == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::OK }
    }
    let app = build_app("/", get(page));
    let replies = app
        .send_burst(20, |n| build_request(Method::GET, "/", if n == 1 { &[("x-one-time", "1")] } else { &[] }))
        .await;
    assert_eq!((replies[1].status, app.call_count()), (401, 2));
    assert!(replies[2..].iter().all(|reply| reply.status == 200));
}

#[tokio::test(start_paused = true)]
async fn handler_keys_on_forwarded_host_and_evaluates_conditionals() {
    #[cached(ttl = "10s")]
    async fn page(State(calls): State<Counter>) -> String {
        calls.increment().to_string()
    }
    let app = build_app("/", get(page));
    let etag = app.get("/").await.header("etag");
    assert_eq!(app.get_with_headers("/", &[("if-none-match", &etag)]).await.status, 304);
    assert_eq!(app.get_with_headers("/", &[("x-forwarded-host", "other")]).await.text(), "2");
}

#[tokio::test(start_paused = true)]
async fn response_to_extractor_rejection_is_not_cached() {
    #[cached(ttl = "1m")]
    async fn search(#[key] search: Result<Query<Search>, axum::extract::rejection::QueryRejection>) -> String {
        search.map_or("no term".into(), |search| search.0.term)
    }
    let app = build_app("/", any(search));
    for (uri, text, detail) in
        [("/", "no term", "unserializable"), ("/?term=a", "a", ""), ("/?x&term=a", "a", "memory")]
    {
        let reply = app.get(uri).await;
        assert_eq!((reply.text(), &*reply.detail()), (text, detail));
    }
}
