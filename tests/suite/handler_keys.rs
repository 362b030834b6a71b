//! How the arguments of a `#[cached]` handler form its key.

use std::{
    hash::{Hash, Hasher},
    net::SocketAddr,
};

use axum::{
    Extension,
    extract::{ConnectInfo, OriginalUri, Query, RawQuery, State},
    routing::MethodRouter,
};
use axum_extra::{
    TypedHeader,
    extract::{CookieJar, Query as ExtraQuery, cookie::Cookie},
    headers::{Authorization, UserAgent, authorization::Bearer},
};
use serde::{Deserialize, Serialize};

use crate::support::*;

fn build_app(route: MethodRouter<Counter>) -> TestApp {
    let (cache, calls) = (Cache::new(), Counter::default());
    let router = Router::new().route("/", route).layer(StampedeLayer::new(&cache));
    TestApp::from_router(router.with_state(calls.clone()), &cache, &calls)
}

async fn get_with_extension(app: &TestApp, extension: impl Clone + Send + Sync + 'static) -> String {
    let mut request = build_request(Method::GET, "/", &[]);
    request.extensions_mut().insert(extension);
    app.send(request).await.text().to_owned()
}

#[derive(Hash, Deserialize, Serialize)]
struct Page {
    page: u32,
}

#[derive(Hash, Deserialize, Serialize)]
struct Filter {
    ids: Vec<u32>,
}

#[tokio::test(start_paused = true)]
async fn guard_that_body_reads_keeps_raw_query_in_key() {
    #[cached(ttl = "1m")]
    async fn parsed(#[key] _: Query<Page>, #[guard] ExtraQuery(filter): ExtraQuery<Filter>) -> String {
        format!("ids={}", filter.ids[0])
    }
    #[cached(ttl = "1m")]
    async fn raw(#[key] _: Query<Page>, #[guard] query: RawQuery) -> String {
        query.0.unwrap().replace("page=1&", "")
    }
    #[cached(ttl = "1m")]
    async fn captured_by_format_string(#[key] _: Query<Page>, #[guard] uri: http::Uri) -> String {
        format!("{uri}").replace("/?page=1&", "")
    }
    for route in [get(parsed), get(raw), get(captured_by_format_string)] {
        let app = build_app(route);
        for (filter, detail) in [("ids=1", ""), ("ids=2", ""), ("ids=1", "memory")] {
            let reply = app.get(&format!("/?page=1&{filter}")).await;
            assert_eq!((reply.text(), &*reply.detail()), (filter, detail));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unread_guard_affects_neither_key_nor_sharing() {
    #[cached(ttl = "1m")]
    async fn page(#[key] _: Query<Page>, #[guard] _headers: HeaderMap, State(calls): State<Counter>) -> String {
        calls.increment().to_string()
    }
    let app = build_app(get(page));
    app.get("/?page=1").await;
    assert_eq!(app.get_with_headers("/?page=1&utm=a", &[("cookie", "a=1"), ("x-tenant", "a")]).await.text(), "1");
}

#[tokio::test(start_paused = true)]
async fn keys_that_differ_only_in_skipped_field_do_not_share_entry() {
    #[derive(Clone, Hash, Serialize)]
    struct User {
        role: &'static str,
        #[serde(skip)]
        id: u32,
    }
    #[cached(ttl = "1m")]
    async fn page(#[key] Extension(user): Extension<User>, State(calls): State<Counter>) -> String {
        format!("user {}, call {}", user.id, calls.increment())
    }
    let layer_app = TestApp::with_cache(
        &Cache::new(),
        |it| it.policy(create_minute_policy()).key(tower_stampede::RequestKey::new().extension::<User>()),
        |call, request| format!("user {}, call {call}", request.extensions().get::<User>().unwrap().id),
    );
    for app in [build_app(get(page)), layer_app] {
        for id in [1, 2, 1, 2] {
            assert_eq!(get_with_extension(&app, User { role: "staff", id }).await, format!("user {id}, call {id}"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn keys_that_serialize_or_hash_equally_do_not_share_entry() {
    /// Serializes as a map, in insertion order.
    #[derive(Clone, Hash)]
    struct SortOrder(Vec<(&'static str, bool)>);
    impl Serialize for SortOrder {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(self.0.iter().copied())
        }
    }
    #[derive(Clone, Serialize)]
    struct ConstantHash(u32);
    impl Hash for ConstantHash {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }
    #[derive(Clone, Hash, Serialize)]
    #[serde(untagged)]
    enum Argument {
        User(u64),
        Team(u64),
        Order(SortOrder),
        Opaque(ConstantHash),
    }
    #[cached(ttl = "1m")]
    async fn page(#[key] _: Extension<Argument>, State(calls): State<Counter>) -> String {
        calls.increment().to_string()
    }
    let arguments = [
        Argument::Order(SortOrder(vec![("name", true), ("price", true)])),
        Argument::Order(SortOrder(vec![("price", true), ("name", true)])),
        Argument::User(7),
        Argument::Team(7),
        Argument::Opaque(ConstantHash(1)),
        Argument::Opaque(ConstantHash(2)),
    ];
    let app = build_app(get(page));
    for (number, argument) in (1..).zip(&arguments).cycle().take(2 * arguments.len()) {
        assert_eq!(get_with_extension(&app, argument.clone()).await, number.to_string());
    }
}

fn get_session_cookie(jar: &CookieJar) -> String {
    jar.get("session").map_or("anonymous", Cookie::value).to_owned()
}

#[tokio::test(start_paused = true)]
async fn cookie_guard_is_cached_per_user_or_bypasses_under_anonymous_policy() {
    #[cached(policy = create_minute_policy())]
    async fn anonymous(#[guard] jar: CookieJar) -> String {
        get_session_cookie(&jar)
    }
    #[cached(policy = create_minute_policy().per_user())]
    async fn per_user_expression(#[guard] jar: CookieJar) -> String {
        get_session_cookie(&jar)
    }
    #[cached(ttl = "1m", per_user)]
    async fn per_user_setting(#[guard] jar: CookieJar) -> String {
        get_session_cookie(&jar)
    }
    for (route, detail) in
        [(get(anonymous), "credentials"), (get(per_user_expression), "memory"), (get(per_user_setting), "memory")]
    {
        let app = build_app(route);
        for user in ["ann", "bob"] {
            assert_eq!(app.get_with_headers("/", &[("cookie", &format!("session={user}"))]).await.text(), user);
        }
        let reply = app.get_with_headers("/", &[("cookie", "session=ann")]).await;
        assert_eq!((reply.text(), &*reply.detail()), ("ann", detail));
    }
}

type Case<'a> = (&'a str, &'a [(&'a str, &'a str)]);

/// The requests in each group share an entry, and no two groups do.
async fn assert_key_groups(route: MethodRouter<Counter>, groups: &[&[Case<'_>]]) {
    let app = build_app(route);
    for (number, group) in (1..).zip(groups).cycle().take(2 * groups.len()) {
        for (uri, headers) in *group {
            assert_eq!(app.get_with_headers(uri, headers).await.text(), number.to_string(), "{uri} {headers:?}");
        }
    }
}

/// Defines a handler with the given arguments, whose body is the number of its call, and returns its route.
macro_rules! counting_route {
    ($($arguments:tt)*) => {{
        #[cached(ttl = "1m")]
        async fn handler(State(calls): State<Counter>, $($arguments)*) -> String {
            calls.increment().to_string()
        }
        get(handler)
    }};
}

#[tokio::test(start_paused = true)]
async fn cookie_expression_from_compile_error_keeps_sessions_apart() {
    #[cached(ttl = "1m")]
    async fn page(#[key(jar.get("session").map(Cookie::value))] jar: CookieJar) -> String {
        get_session_cookie(&jar)
    }
    let app = build_app(get(page));
    for (cookie, text, detail) in [
        ("session=ann", "ann", ""),
        ("session=bob", "bob", ""),
        ("theme=dark", "anonymous", ""),
        ("session=", "", ""),
        ("theme=dark; session=ann", "ann", "memory"),
    ] {
        let reply = app.get_with_headers("/", &[("cookie", cookie)]).await;
        assert_eq!((reply.text(), &*reply.detail()), (text, detail), "{cookie}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_key_expression_is_separate_part_of_key() {
    let groups: &[&[Case<'_>]] = &[
        &[("/", &[]), ("/", &[("x-c", "1")])],
        &[("/", &[("x-a", "")])],
        &[("/", &[("x-a", "1")])],
        &[("/", &[("x-b", "1")])],
        &[("/", &[("x-a", "1"), ("x-b", "23")])],
        &[("/", &[("x-a", "12"), ("x-b", "3")])],
        &[("/?page=2", &[])],
    ];
    let route = counting_route!(#[key(headers.get("x-a"), headers.get("x-b"))] headers: HeaderMap);
    assert_key_groups(route, groups).await;
}

#[tokio::test(start_paused = true)]
async fn float_argument_is_keyed_by_expression() {
    #[derive(Clone)]
    struct Point(f64, f64);
    let app = build_app(counting_route!(#[key(x.to_bits(), y.to_bits())] Extension(Point(x, y)): Extension<Point>));
    for (point, expected) in [(Point(1.0, 2.0), "1"), (Point(2.0, 1.0), "2"), (Point(1.0, 2.0), "1")] {
        assert_eq!(get_with_extension(&app, point).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn uri_and_method_arguments_are_keys() {
    let groups: &[&[Case<'_>]] = &[&[("/?page=1", &[])], &[("/?page=1&a", &[])]];
    assert_key_groups(counting_route!(#[key] _: Query<Page>, #[key] _: http::Uri), groups).await;
    assert_key_groups(counting_route!(#[key] _: Query<Page>, #[key] _: OriginalUri), groups).await;
    let app = build_app(counting_route!(#[key] _: Method));
    app.send(build_request(Method::HEAD, "/", &[])).await;
    assert_eq!([app.get("/").await.text(), app.get("/").await.text()], ["2", "2"]);
}

#[tokio::test(start_paused = true)]
async fn connect_info_is_key_whole_or_by_expression() {
    for (route, expected) in [
        (counting_route!(#[key] _: ConnectInfo<SocketAddr>), ["1", "2", "3", "1"]),
        (counting_route!(#[key(peer.ip())] peer: ConnectInfo<SocketAddr>), ["1", "1", "2", "1"]),
    ] {
        let app = build_app(route);
        for (peer, expected) in ["192.0.2.1:1", "192.0.2.1:2", "192.0.2.2:1", "192.0.2.1:1"].into_iter().zip(expected) {
            assert_eq!(get_with_extension(&app, ConnectInfo::<SocketAddr>(peer.parse().unwrap())).await, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn typed_header_is_key_also_in_option_or_result() {
    type Token = TypedHeader<Authorization<Bearer>>;
    let groups: &[&[Case<'_>]] =
        &[&[("/", &[("authorization", "Bearer a")])], &[("/", &[("authorization", "Bearer b")])]];
    assert_key_groups(counting_route!(#[key] _: Token), groups).await;
    assert_key_groups(counting_route!(#[key(&token)] token: Token), groups).await;
    let route = counting_route!(#[key] _: Result<Token, axum_extra::typed_header::TypedHeaderRejection>);
    assert_key_groups(route, groups).await;
    let groups: &[&[Case<'_>]] = &[&[("/", &[])], &[("/", &[("user-agent", "")])], &[("/", &[("user-agent", "a")])]];
    assert_key_groups(counting_route!(#[key] _: Option<TypedHeader<UserAgent>>), groups).await;
}

#[tokio::test(start_paused = true)]
async fn axum_extra_query_replaces_raw_query() {
    let groups: &[&[Case<'_>]] =
        &[&[("/?ids=1&ids=2", &[]), ("/?ids=01&utm=a&ids=2", &[])], &[("/?ids=2&ids=1", &[])], &[("/?ids=12", &[])]];
    assert_key_groups(counting_route!(#[key] _: ExtraQuery<Filter>), groups).await;
}

/// The compile error for a header guard suggests `per_user`, so that form must be safe.
#[tokio::test(start_paused = true)]
async fn per_user_handler_that_reads_header_guard_keeps_unlisted_headers_apart() {
    #[cached(ttl = "1m", per_user)]
    async fn page(#[guard] headers: HeaderMap) -> String {
        headers.get("x-rapidapi-key").map_or("anonymous", |key| key.to_str().unwrap()).to_owned()
    }
    let app = build_app(get(page));
    for key in ["ann", "bob"] {
        assert_eq!(app.get_with_headers("/", &[("x-rapidapi-key", key)]).await.text(), key);
    }
    assert_eq!(app.get("/").await.text(), "anonymous");
}
