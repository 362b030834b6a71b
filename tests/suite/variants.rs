//! `Vary`, alone and combined with the layers that add it.

use tower_http::{compression::CompressionLayer, cors::CorsLayer};

use crate::support::*;

fn build_language_app(cache: &Cache) -> TestApp {
    TestApp::with_cache(cache, configure_vary_only, |_, request| {
        ([("vary", "Accept-Language")], get_request_header(request, "accept-language"))
    })
}

async fn send_language_burst(app: &TestApp) {
    let language = |n: usize| ["en", "de", "fr"][n % 3];
    let replies = app.send_burst(300, |n| build_request(Method::GET, "/", &[("accept-language", language(n))])).await;
    assert!(replies.iter().enumerate().all(|(n, reply)| reply.text() == language(n)));
}

#[tokio::test(start_paused = true)]
async fn burst_makes_one_origin_call_per_variant() {
    let app = build_language_app(&Cache::new());
    for (delay, calls) in [(0, 3), (0, 3), (61, 6), (0, 6)] {
        sleep(secs(delay)).await;
        send_language_burst(&app).await;
        assert_eq!(app.call_count(), calls);
    }
}

#[tokio::test]
async fn variants_are_shared_between_nodes() {
    let redis = Redis::start();
    let (a, b) = (
        build_language_app(&connect(build_with_long_timeout(&redis)).await),
        build_language_app(&connect(build_with_long_timeout(&redis)).await),
    );
    tokio::join!(send_language_burst(&a), send_language_burst(&b));
    let late = build_language_app(&connect(build_with_long_timeout(&redis)).await);
    send_language_burst(&late).await;
    assert_eq!(a.call_count() + b.call_count() + late.call_count(), 3);
}

#[tokio::test(start_paused = true)]
async fn equivalent_header_values_share_variant() {
    let groups: [&[&[(&str, &str)]]; 9] = [
        &[&[]],
        &[&[("x-a", "")]],
        &[&[("x-a", "1, 2")], &[("x-a", "1,2")], &[("x-a", "1"), ("x-a", "2")]],
        &[&[("x-a", "2, 1")]],
        &[&[("accept-encoding", "gzip, br")], &[("accept-encoding", "BR;q=1.0,gzip")]],
        &[&[("accept-encoding", "gzip, br;q=0")]],
        &[&[("accept-language", "en-US, de;q=0.5")], &[("accept-language", "en-us,DE; q=0.50")]],
        &[&[("accept-language", "en, de")]],
        &[&[("accept-language", "de, en")]],
    ];
    let app = TestApp::with_cache(&Cache::new(), configure_vary_only, |call, _| {
        (build_header_map(&[("vary", "X-A, accept-encoding"), ("vary", "accept-language")]), call.to_string())
    });
    for _ in 0..4 {
        for (number, group) in (1..).zip(groups) {
            for headers in group {
                assert_eq!(app.get_with_headers("/", headers).await.text(), number.to_string(), "{headers:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn variant_count_is_capped_and_new_variants_are_cached() {
    let app = build_language_app(&Cache::new());
    for n in 0..1000 {
        app.get_with_headers("/", &[("accept-language", &format!("x-{n}"))]).await;
    }
    assert!(app.cache.stats().entries <= 65);
    assert_eq!(app.get_with_headers("/", &[("accept-language", "x-999")]).await.detail(), "memory");
}

#[tokio::test(start_paused = true)]
async fn stale_entry_and_error_are_not_served_to_another_variant() {
    let configure = |layer| configure_vary_only(layer).policy(create_minute_policy().stale_if_error(secs(60)));
    let app = TestApp::with_cache(&Cache::new(), configure, |call, request| {
        let status = if call == 1 { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
        (status, [("vary", "x-a")], get_request_header(request, "x-a"))
    });
    let vary = |user| build_request(Method::GET, "/", &[("x-a", user)]);
    app.send(vary("ann")).await;
    sleep(secs(61)).await;
    assert_eq!(app.send(vary("ann")).await.detail(), "stale-if-error");
    assert_eq!(app.send(vary("bob")).await.status, 500);
    let replies = app.send_burst(9, |n| vary(["cat", "dan", "eve"][n % 3])).await;
    for (n, reply) in replies.iter().enumerate() {
        assert_eq!((reply.status, reply.text()), (500, ["cat", "dan", "eve"][n % 3]), "request {n}");
    }
}

#[tokio::test(start_paused = true)]
async fn compression_and_cors_work_inside_and_outside_cache() {
    for cache_is_inside in [true, false] {
        let origin = TestApp::without_cache(|_, _| "text ".repeat(100));
        let cache = StampedeLayer::new(&origin.cache).policy(create_minute_policy());
        let middleware = (CorsLayer::very_permissive(), CompressionLayer::new());
        let service = match cache_is_inside {
            true => box_service((middleware, cache).layer(origin.service.clone())),
            false => box_service((cache, middleware).layer(origin.service.clone())),
        };
        let app = TestApp { service, ..origin };
        for _ in 0..3 {
            for (site, encoding) in [("http://a", "gzip"), ("http://b", "gzip"), ("http://a", "")] {
                let reply = app.get_with_headers("/", &[("origin", site), ("accept-encoding", encoding)]).await;
                assert_eq!(
                    [reply.header("access-control-allow-origin"), reply.header("content-encoding")],
                    [site, encoding]
                );
                assert_eq!(reply.body.len() == 500, encoding.is_empty());
            }
        }
        assert_eq!(app.call_count(), if cache_is_inside { 1 } else { 3 });
    }
}

#[tokio::test(start_paused = true)]
async fn content_encoding_implies_vary_on_accept_encoding() {
    let app = TestApp::new(create_minute_policy(), |_, request| {
        [("content-encoding", get_request_header(request, "accept-encoding"))]
    });
    for encoding in ["gzip", "identity", "gzip"] {
        assert_eq!(
            app.get_with_headers("/", &[("accept-encoding", encoding)]).await.header("content-encoding"),
            encoding
        );
    }
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn entries_sharing_header_template_keep_own_values() {
    let app = TestApp::new(create_minute_policy(), |call, _| {
        let mut headers = build_header_map(&[("x-group", &(call % 3).to_string()), ("cache-control", "max-age=60")]);
        for _ in 0..call % 4 {
            headers.append("content-location", call.into());
        }
        headers.insert("content-length", call.into());
        (headers, "x".repeat(call))
    });
    let mut first = Vec::new();
    for key in 0..60 {
        first.push((app.get(&format!("/{key}")).await, Instant::now()));
    }
    for (key, (first, stored_at)) in first.iter().enumerate().cycle().take(300) {
        let reply = app.get(&format!("/{key}")).await;
        for name in ["x-group", "content-location", "etag"] {
            assert_eq!(reply.header(name), first.header(name));
        }
        assert_eq!(reply.header("content-length"), (key + 1).to_string());
        assert_eq!(reply.header("age"), stored_at.elapsed().as_secs().to_string());
    }
}
