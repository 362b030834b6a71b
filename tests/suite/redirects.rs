//! Which redirects are stored and shared.

use http::request::Parts;
use tower_stampede::RequestKey;

use crate::support::*;

const LIFETIME: (&str, &str) = ("cache-control", "public, max-age=60");

fn build_redirect(status: u16, location: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("location", location), LIFETIME]).into_response()
}

#[tokio::test(start_paused = true)]
async fn https_redirect_is_not_served_to_https_request() {
    for (name, insecure, secure) in [
        ("x-forwarded-ssl", "off", "on"),
        ("front-end-https", "off", "on"),
        ("x-url-scheme", "http", "https"),
        ("cloudfront-forwarded-proto", "http", "https"),
        ("cf-visitor", "{\"scheme\":\"http\"}", "{\"scheme\":\"https\"}"),
    ] {
        let app = TestApp::new(create_minute_policy(), move |_, request| {
            let is_secure = get_request_header(request, name) == secure;
            if is_secure { "page".into_response() } else { build_redirect(308, "https://shop/") }
        });
        for (value, status) in [(insecure, 308), (secure, 200)].repeat(2) {
            assert_eq!(app.get_with_headers("/", &[("host", "shop"), (name, value)]).await.status, status, "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn redirect_to_url_with_same_key_is_neither_stored_nor_shared() {
    let ignore_tracking: fn(StampedeLayer) -> StampedeLayer = |it| it.key(RequestKey::new().ignore_query(["utm_*"]));
    let cases = [
        (ignore_tracking, "http://shop/sale?utm_source=a", "/sale", "http://shop/sale"),
        (ignore_tracking, "http://shop/sale?utm_source=a", "sale#top", "http://shop/sale"),
        (ignore_tracking, "http://shop/sale?utm_source=a", "http://SHOP/sale", "http://shop/sale"),
        (ignore_tracking, "http://shop/sale?utm_source=a", "//shop/sale", "http://shop/sale"),
        (ignore_tracking, "http://shop/sale?a=1&utm_source=a", "?a=1", "http://shop/sale?a=1"),
        (|it| it.key(RequestKey::new().sort_query()), "http://shop/?b&a", "/?a&b", "http://shop/?a&b"),
        (|it| it.key(RequestKey::new().only_query(["a"])), "http://shop/?a&b", "/?a", "http://shop/?a"),
        (|it| it.key(RequestKey::new().without_host()), "http://www.shop/", "http://shop/", "http://shop/"),
        (|it| it.key(|head: &Parts| Some(head.uri.path().to_owned())), "http://shop/?a", "/", "http://shop/"),
    ];
    for (configure, source, location, target) in cases {
        for status in [301, 302, 303, 307, 308] {
            let build_app = || {
                TestApp::with_cache(
                    &Cache::new(),
                    |it| configure(it.policy(create_minute_policy())),
                    move |_, it| if it.uri() == source { build_redirect(status, location) } else { ().into_response() },
                )
            };
            let app = build_app();
            assert_eq!([app.get(source).await.status, app.get(target).await.status], [status, 200], "{location}");
            let app = build_app();
            let (leader, waiter) = tokio::join!(app.get(source), app.get(target));
            assert_eq!([leader.status, waiter.status], [status, 200], "{location}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn handler_redirect_to_same_parsed_query_is_not_stored() {
    #[derive(Hash, serde::Deserialize, serde::Serialize)]
    struct Page {
        page: u32,
    }
    #[cached(ttl = "1m")]
    async fn list(
        #[key] _: axum::extract::Query<Page>,
        axum::extract::State(calls): axum::extract::State<Counter>,
    ) -> Response {
        if calls.increment() == 1 { build_redirect(308, "/?page=1") } else { ().into_response() }
    }
    let router = Router::new().route("/", get(list)).layer(StampedeLayer::new(&Cache::new()));
    let app = TestApp::serve(router.with_state(Counter::default()));
    assert_eq!([app.get("/?page=01").await.status, app.get("/?page=1").await.status], [308, 200]);
}

#[tokio::test(start_paused = true)]
async fn redirect_with_explicit_lifetime_is_stored() {
    for status in [301, 302, 303, 307, 308] {
        for location in ["/new", "/old?page=2", "https://elsewhere/new"] {
            for policy in [create_minute_policy(), Policy::from_headers()] {
                let app = TestApp::new(policy, move |_, _| build_redirect(status, location));
                let mut replies = app.send_get_burst(100, "/old").await;
                replies.push(app.get("/old").await);
                assert!(replies.iter().all(|reply| reply.status == status && reply.header("location") == location));
                assert_eq!(app.call_count(), 1, "{status} to {location}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn temporary_redirect_without_lifetime_is_not_stored() {
    for status in [302, 303, 307] {
        let app = TestApp::with_counting_origin(create_minute_policy(), status, &[("location", "/login")]);
        assert_eq!([app.get("/").await.text(), app.get("/").await.text()], ["1", "2"], "{status}");
    }
}
