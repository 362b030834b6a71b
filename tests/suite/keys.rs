//! Which requests share an entry.

use http::request::Parts;
use tower_stampede::{PurgeError, RequestKey};

use crate::support::*;

type Case<'a> = (&'a str, &'a [(&'a str, &'a str)]);

/// The requests in each group share an entry, and no two groups do.
async fn assert_key_groups(key: Option<RequestKey>, groups: &[&[Case<'_>]]) {
    let configure =
        |layer: StampedeLayer| key.into_iter().fold(layer.policy(create_minute_policy().public()), StampedeLayer::key);
    let app = TestApp::with_cache(&Cache::new(), configure, |call, _| call.to_string());
    for (number, group) in (1..).zip(groups) {
        for (uri, headers) in *group {
            assert_eq!(app.get_with_headers(uri, headers).await.text(), number.to_string(), "{uri} {headers:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn default_key_is_scheme_host_path_and_query() {
    let groups: &[&[Case<'_>]] = &[
        &[("/p", &[("host", "a")]), ("/p", &[("host", "A")]), ("http://a/p", &[]), ("http://a/p", &[("host", "a")])],
        &[("/p", &[("host", "a:80")])],
        &[("/p", &[("host", "b")])],
        &[("/p", &[("host", "a:8080")])],
        &[("https://a/p", &[])],
        &[("http://a/p", &[("host", "b")])],
        &[("/p", &[("host", "a"), ("host", "b")])],
        &[("/p", &[("host", "c"), ("host", "b")])],
        &[("/p?x=1", &[("host", "a")])],
        &[("/p%3Fx=1", &[("host", "a")])],
        &[("/P", &[("host", "a")])],
        &[("/", &[("host", "a/p")])],
        &[("/p", &[("host", "a"), ("x-forwarded-host", "c")]), ("/p", &[("x-forwarded-host", "C"), ("host", "a")])],
        &[("/p", &[("host", "a"), ("x-forwarded-proto", "c")])],
        &[("/p", &[("host", "a"), ("x-forwarded-scheme", "c")])],
        &[("/p", &[("host", "a"), ("x-forwarded-port", "c")])],
        &[("/p", &[("host", "a"), ("x-forwarded-prefix", "c")])],
        &[("/p", &[("host", "a"), ("x-forwarded-prefix", "C")])],
        &[("/p", &[("host", "a"), ("x-original-url", "c")])],
        &[("/p", &[("host", "a"), ("x-original-url", "C")])],
        &[("/p", &[("host", "a"), ("x-rewrite-url", "c")])],
        &[("/p", &[("host", "a"), ("x-http-method-override", "c")])],
        &[
            ("/p", &[("host", "a"), ("forwarded", "for=192.0.2.1;host=c")]),
            ("/p", &[("host", "a"), ("forwarded", "For=192.0.2.2; Host=c")]),
        ],
        &[("/p", &[("host", "a"), ("forwarded", "for=192.0.2.1;host=d")])],
    ];
    assert_key_groups(None, groups).await;
    assert_key_groups(Some(RequestKey::new()), groups).await;
}

#[tokio::test(start_paused = true)]
async fn query_parameters_can_be_ignored_selected_and_sorted() {
    let ignoring: &[&[Case<'_>]] = &[
        &[("/?a=1&b=2", &[]), ("/?b=2&utm_source=x&a=1", &[]), ("/?gclid=1&a=1&b=2&utm%5Fx", &[])],
        &[("/", &[]), ("/?utm_x=1", &[])],
        &[("/?a=1&a=2", &[])],
        &[("/?a=2&a=1", &[])],
        &[("/?a=1%26b=2", &[])],
    ];
    assert_key_groups(Some(RequestKey::new().ignore_query(["utm_*", "gclid"]).sort_query()), ignoring).await;
    let keeping: &[&[Case<'_>]] =
        &[&[("/?page=1", &[]), ("/?x=9&page=1", &[])], &[("/?p%61ge=2", &[])], &[("/?x=9", &[])]];
    assert_key_groups(Some(RequestKey::new().only_query(["page"])), keeping).await;
}

#[tokio::test(start_paused = true)]
async fn key_can_include_header_or_cookie_and_exclude_host() {
    let key = RequestKey::new().without_host().header(header::ACCEPT).cookie("currency").cookie("id%5B0%5D");
    let groups: &[&[Case<'_>]] = &[
        &[("/", &[("cookie", "id%5B0%5D=1")])],
        &[("/", &[("cookie", "id[0]=2")])],
        &[("/", &[("host", "a")]), ("/", &[("host", "b"), ("cookie", "theme=dark")])],
        &[("/", &[("accept", "")])],
        &[("/", &[("accept", "a, b")]), ("/", &[("accept", "a"), ("accept", "b")])],
        &[("/", &[("cookie", "currency=eur")]), ("/", &[("cookie", "x=1"), ("cookie", "y=2;  currency=eur")])],
        &[("/", &[("cookie", "currency=usd")])],
    ];
    assert_key_groups(Some(key), groups).await;
}

#[tokio::test(start_paused = true)]
async fn key_includes_extension_and_request_without_it_is_not_cached() {
    #[derive(Clone, Hash, serde::Serialize)]
    struct Tenant(u32);
    let app = TestApp::with_cache(
        &Cache::new(),
        |it| it.policy(create_minute_policy()).key(RequestKey::new().extension::<Tenant>()),
        |call, _| call.to_string(),
    );
    for (tenant, expected) in [(1, "1"), (2, "2"), (1, "1")] {
        let mut request = build_request(Method::GET, "/", &[]);
        request.extensions_mut().insert(Tenant(tenant));
        assert_eq!(app.send(request).await.text(), expected);
    }
    assert_eq!(app.get("/").await.detail(), "key-declined");
}

#[tokio::test(start_paused = true)]
async fn key_closure_returns_key_or_declines() {
    let key = |head: &Parts| head.uri.query().map(str::to_owned);
    let app =
        TestApp::with_cache(&Cache::new(), |it| it.policy(create_minute_policy()).key(key), |call, _| call.to_string());
    assert_eq!([app.get("/a?k").await.text(), app.get("/a?k").await.text()], ["1", "1"]);
    app.cache.invalidate_key("k").await.unwrap();
    assert_eq!(app.get("/a?k").await.text(), "2");
    assert_eq!(app.get("/b").await.detail(), "key-declined");
}

#[tokio::test(start_paused = true)]
async fn nested_router_prefix_is_kept_in_keys_and_purges() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy());
    let build_section = || {
        let calls = calls.clone();
        Router::new().route("/list", get(async move || calls.increment().to_string())).layer(layer.clone())
    };
    let app = TestApp::from_router(
        Router::new().nest("/a", build_section()).nest_service("/b", build_section()),
        &cache,
        &calls,
    );
    assert_eq!([app.get("/a/list").await.text(), app.get("/b/list").await.text()], ["1", "2"]);
    cache.invalidate_path("/b/list").await.unwrap();
    assert_eq!([app.get("/a/list").await.text(), app.get("/b/list").await.text()], ["1", "3"]);
}

#[tokio::test(start_paused = true)]
async fn path_invalidation_covers_all_hosts_queries_variants_and_encodings() {
    let app = TestApp::with_cache(&Cache::new(), configure_vary_only, |_, _| ([("vary", "accept")], "page"));
    let cases: [Case<'_>; 4] = [
        ("/caf%C3%A9", &[]),
        ("/caf%c3%a9?x=1", &[]),
        ("/caf%C3%A9", &[("host", "b")]),
        ("/caf%C3%A9", &[("accept", "c")]),
    ];
    for round in 1..=2 {
        for (uri, headers) in cases {
            app.get_with_headers(uri, headers).await;
        }
        assert_eq!(app.call_count(), 4 * round);
        app.cache.invalidate_path("/café").await.unwrap();
    }
    for invalid_path in ["", "products", "/a?x=1", "http://a/b"] {
        assert_eq!(app.cache.invalidate_path(invalid_path).await, Err(PurgeError::NotAPath));
    }
}

#[tokio::test(start_paused = true)]
async fn location_with_trailing_dot_segment_resolves_to_directory() {
    for location in [".", "./", "e/..", "/d/."] {
        let app = TestApp::with_counting_origin(create_minute_policy(), 200, &[("location", location)]);
        let fetch_details = async || [app.get("/d/").await.detail(), app.get("/d").await.detail()];
        fetch_details().await;
        app.send(build_request(Method::POST, "/d/new", &[])).await;
        assert_eq!(fetch_details().await, ["", "memory"], "{location}");
    }
}

#[tokio::test(start_paused = true)]
async fn successful_write_invalidates_url_and_same_origin_locations() {
    let cases = [
        ("/d/a", "200", "", true),
        ("/d/a?x=1", "204", "", true),
        ("/d/a", "500", "", false),
        ("/d/a", "403", "", false),
        ("/d/b", "200", "", false),
        ("/d/b", "201", "/d/a", true),
        ("/d/b", "303", "a?x#y", true),
        ("/d/e/f", "200", "../a", true),
        ("/d/b", "201", "https://SHOP:443/d/a", true),
        ("/d/b", "201", "http://elsewhere/d/a", false),
        ("/d/b", "201", "//elsewhere/d/a", false),
        ("/d/b", "201", "x//../../a", true),
    ];
    for (name, (target, status, location, is_purged)) in
        ["location", "content-location"].into_iter().flat_map(|name| cases.map(|case| (name, case)))
    {
        let app = TestApp::new(create_minute_policy(), move |call, request| match *request.method() {
            Method::GET => call.to_string().into_response(),
            _ => (status.parse::<StatusCode>().unwrap(), [(name, location)]).into_response(),
        });
        let is_hit = async |host| app.get_with_headers("/d/a", &[("host", host)]).await.detail() == "memory";
        assert_eq!([is_hit("shop").await, is_hit("elsewhere").await], [false; 2]);
        app.send(build_request(Method::PUT, target, &[("host", "shop"), ("cookie", "admin=1")])).await;
        assert_eq!(
            [is_hit("shop").await, is_hit("elsewhere").await],
            [!is_purged, true],
            "{target} {status} {location}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn write_on_any_host_invalidates_hostless_key() {
    let key = |head: &Parts| Some(head.uri.path().to_owned());
    let app =
        TestApp::with_cache(&Cache::new(), |it| it.policy(create_minute_policy()).key(key), |call, _| call.to_string());
    app.get_with_headers("/", &[("host", "a")]).await;
    app.send(build_request(Method::PUT, "/", &[("host", "b")])).await;
    assert_eq!(app.get_with_headers("/", &[("host", "a")]).await.text(), "3");
}

#[tokio::test(start_paused = true)]
async fn rewritten_url_is_part_of_key() {
    let app = TestApp::new(create_minute_policy(), |_, request| request.uri().to_string());
    for rewritten in ["/a", "/b", "/a"] {
        let mut request = build_request(Method::GET, rewritten, &[]);
        request.extensions_mut().insert(axum::extract::OriginalUri(http::Uri::from_static("/")));
        assert_eq!(app.send(request).await.text(), rewritten);
    }
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn policies_with_different_audience_or_rules_share_no_entry() {
    let cache = Cache::new();
    let bases = [create_minute_policy(), Policy::from_headers()].into_iter().flat_map(|it| [it.clone().compress(), it]);
    for policy in bases.flat_map(|it| [it.clone().public(), it.clone().per_user(), it]) {
        let app =
            TestApp::with_cache(&cache, |it| it.policy(policy), |_, _| ([("cache-control", "max-age=60")], "page"));
        assert_eq!(app.get("/").await.cache_status(), "fwd=miss; stored");
    }
}
