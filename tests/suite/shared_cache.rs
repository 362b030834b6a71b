//! `Policy::from_headers`: RFC 9111, RFC 5861 and RFC 9213.

use std::time::SystemTime;

use crate::support::*;

type Headers<'a> = &'a [(&'a str, &'a str)];

const CACHE_CONTROL: &str = "cache-control";

fn create_shared_policy() -> Policy {
    Policy::from_headers().jitter(1.0..=1.0).early_refresh(0.0)
}

fn format_date(offset: i64) -> String {
    let (now, distance) = (SystemTime::now(), secs(offset.unsigned_abs()));
    httpdate::fmt_http_date(if offset < 0 { now - distance } else { now + distance })
}

/// Asserts that the response is reused for about `lifetime` seconds, and not at all if that is 0.
async fn assert_lifetime(policy: Policy, status: u16, headers: Headers<'_>, lifetime: u64) {
    let app = TestApp::with_counting_origin(policy, status, headers);
    app.get("/").await;
    if lifetime > 0 {
        sleep(secs(lifetime - 3)).await;
        assert_eq!(app.get("/").await.text(), "1", "{status} {headers:?} expired early");
        sleep(secs(3)).await;
    }
    assert_eq!(app.get("/").await.text(), "2", "{status} {headers:?} expired late");
}

#[tokio::test(start_paused = true)]
async fn response_headers_determine_freshness_lifetime() {
    let (now, soon, past) = (format_date(0), format_date(100), format_date(-40));
    let cases: &[(Headers<'_>, u64)] = &[
        (&[], 0),
        (&[(CACHE_CONTROL, "public")], 0),
        (&[(CACHE_CONTROL, "max-age=100")], 100),
        (&[(CACHE_CONTROL, "max-age=0")], 0),
        (&[(CACHE_CONTROL, "max-age=-1")], 0),
        (&[(CACHE_CONTROL, "max-age=abc"), ("expires", &soon)], 0),
        (&[(CACHE_CONTROL, "max-age=10, s-maxage=100")], 100),
        (&[(CACHE_CONTROL, "s-maxage=10"), (CACHE_CONTROL, "max-age=100")], 10),
        (&[(CACHE_CONTROL, "max-age=10"), ("expires", &soon)], 10),
        (&[(CACHE_CONTROL, "max-age=100"), ("expires", "0")], 100),
        (&[("expires", &soon), ("date", &now)], 100),
        (&[("expires", &soon.to_uppercase())], 100),
        (&[("expires", &soon), ("date", "junk")], 100),
        (&[("expires", &soon), ("date", &past)], 100),
        (&[("expires", &past)], 0),
        (&[("expires", "0")], 0),
        (&[("expires", &soon), ("expires", &past)], 0),
        (&[(CACHE_CONTROL, "max-age=100"), ("date", &past)], 60),
        (&[(CACHE_CONTROL, "max-age=100"), ("age", "30")], 70),
        (&[(CACHE_CONTROL, "max-age=100"), ("age", "30, 0")], 70),
        (&[(CACHE_CONTROL, "max-age=100"), ("age", "100")], 0),
        (&[(CACHE_CONTROL, "max-age=100"), ("age", "99999999999999999999")], 0),
        (&[(CACHE_CONTROL, "max-age=100"), ("age", "-5")], 100),
        (&[(CACHE_CONTROL, "max-age=100"), ("age", "old")], 100),
        (&[(CACHE_CONTROL, "max-age=100, no-store")], 0),
        (&[(CACHE_CONTROL, "max-age=100, private")], 0),
        (&[(CACHE_CONTROL, "max-age=100, no-cache")], 0),
        (&[(CACHE_CONTROL, "max-age=100, must-revalidate")], 100),
        (&[(CACHE_CONTROL, "max-age=100, no-store, must-understand")], 100),
        (&[(CACHE_CONTROL, "max-age=100, public"), ("set-cookie", "a=1")], 0),
        (&[(CACHE_CONTROL, "max-age=100"), ("pragma", "no-cache")], 100),
        (&[("cdn-cache-control", "max-age=100"), (CACHE_CONTROL, "no-store")], 100),
        (&[("cdn-cache-control", "max-age=10"), (CACHE_CONTROL, "max-age=100"), ("expires", &soon)], 10),
        (&[("cdn-cache-control", "private"), (CACHE_CONTROL, "max-age=100")], 0),
        (&[("cdn-cache-control", "no-cache"), (CACHE_CONTROL, "max-age=100")], 0),
        (&[("cdn-cache-control", "public"), ("expires", &soon)], 0),
        (&[("cdn-cache-control", "max-age=\"100\"")], 0),
        (&[("cdn-cache-control", "max-age=10, &&"), (CACHE_CONTROL, "max-age=100")], 100),
        (&[("cdn-cache-control", ""), (CACHE_CONTROL, "max-age=100")], 100),
    ];
    for (headers, lifetime) in cases {
        assert_lifetime(create_shared_policy(), 200, headers, *lifetime).await;
    }
}

#[tokio::test(start_paused = true)]
async fn expires_accepts_all_three_date_formats() {
    for expires in ["Thu, 18 Aug 2050 02:01:18 GMT", "Thursday, 18-Aug-50 02:01:18 GMT", "Thu Aug 18 02:01:18 2050"] {
        assert_lifetime(
            create_shared_policy(),
            200,
            &[("date", "Thu, 18 Aug 2050 02:00:18 GMT"), ("expires", expires)],
            60,
        )
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn jitter_only_shortens_lifetime() {
    assert_lifetime(create_shared_policy().jitter(1.5..=2.0), 200, &[(CACHE_CONTROL, "max-age=100")], 100).await;
    assert_lifetime(create_shared_policy().jitter(0.5..=0.5), 200, &[(CACHE_CONTROL, "max-age=100")], 50).await;
}

#[tokio::test(start_paused = true)]
async fn any_final_status_with_explicit_lifetime_is_stored() {
    for status in [201, 299, 302, 307, 400, 403, 404, 499, 500, 503, 599] {
        assert_lifetime(create_shared_policy(), status, &[(CACHE_CONTROL, "max-age=100")], 100).await;
    }
    for status in [206, 304, 412, 416] {
        assert_lifetime(create_shared_policy(), status, &[(CACHE_CONTROL, "max-age=100")], 0).await;
    }
    assert_lifetime(create_shared_policy(), 599, &[(CACHE_CONTROL, "max-age=100, must-understand")], 0).await;
}

#[tokio::test(start_paused = true)]
async fn heuristic_freshness_is_opt_in_and_limited_to_listed_statuses() {
    let (modified, heuristic) = (format_date(-1000), || create_shared_policy().heuristic_freshness());
    let headers = [("last-modified", &*modified), (CACHE_CONTROL, "public")];
    assert_lifetime(create_shared_policy(), 200, &headers, 0).await;
    for (status, lifetime) in [(200, 101), (404, 101), (414, 101), (501, 101), (201, 0), (302, 0), (403, 0), (503, 0)] {
        assert_lifetime(heuristic(), status, &headers[..1], lifetime).await;
    }
    assert_lifetime(heuristic(), 599, &headers, 101).await;
    assert_lifetime(heuristic(), 200, &[("last-modified", &format_date(-99_000_000))], 24 * 3600).await;
}

#[tokio::test(start_paused = true)]
async fn age_increases_and_date_is_preserved() {
    let app =
        TestApp::with_counting_origin(create_shared_policy(), 200, &[(CACHE_CONTROL, "max-age=100"), ("age", "30")]);
    let first = app.get("/").await;
    sleep(secs(10)).await;
    let later = app.get("/").await;
    assert_eq!([first.header("age"), later.header("age")], ["30", "40"]);
    assert!(!first.header("date").is_empty() && first.header("date") == later.header("date"));
}

#[tokio::test(start_paused = true)]
async fn fields_named_by_private_or_no_cache_are_not_stored() {
    let control = "max-age=100, private=\"x-a, set-cookie\", no-cache=\"X-B\"";
    let app = TestApp::with_counting_origin(
        create_shared_policy(),
        200,
        &[(CACHE_CONTROL, control), ("x-a", "1"), ("x-b", "1"), ("x-c", "1"), ("set-cookie", "1")],
    );
    for expected in [["1", "1", "1", "1"], ["", "", "", "1"]] {
        let reply = app.get("/").await;
        assert_eq!(
            (reply.text(), ["x-a", "x-b", "set-cookie", "x-c"].map(|name| reply.header(name))),
            ("1", expected.map(String::from))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn no_cache_is_revalidated_concurrently_by_each_request() {
    let app = TestApp::new(create_shared_policy(), |call, request| {
        let status = if get_request_header(request, "if-none-match") == "\"v\"" {
            StatusCode::NOT_MODIFIED
        } else {
            StatusCode::OK
        };
        (status, [(CACHE_CONTROL, "no-cache, max-age=100"), ("etag", "\"v\"")], call.to_string())
    });
    let started = Instant::now();
    assert!(app.send_get_burst(10, "/").await.iter().all(|reply| (reply.status, reply.text()) == (200, "1")));
    assert_eq!((app.call_count(), started.elapsed()), (10, LATENCY * 2));
}

#[tokio::test(start_paused = true)]
async fn stale_response_requires_window_and_no_prohibiting_directive() {
    let create_stale_policy = || create_shared_policy().stale_if_error(secs(50));
    let cases = [
        (create_shared_policy(), "max-age=10", ""),
        (create_shared_policy(), "max-age=10, stale-while-revalidate=50", "stale-while-revalidate"),
        (create_shared_policy(), "max-age=10, stale-while-revalidate=5", ""),
        (create_shared_policy(), "max-age=10, stale-if-error=50", "stale-if-error"),
        (create_shared_policy(), "max-age=0, stale-if-error=50", "stale-if-error"),
        (create_shared_policy(), "s-maxage=10, stale-if-error=50", "stale-if-error"),
        (create_shared_policy(), "max-age=10, stale-if-error=50, must-revalidate", ""),
        (create_shared_policy(), "max-age=10, stale-while-revalidate=50, proxy-revalidate", ""),
        (create_stale_policy(), "max-age=10", "stale-if-error"),
        (create_stale_policy(), "max-age=10, stale-if-error=0", ""),
        (create_stale_policy(), "s-maxage=10", ""),
        (create_stale_policy(), "max-age=10, no-cache", ""),
        (create_minute_policy().stale_if_error(secs(50)), "max-age=10, must-revalidate", ""),
    ];
    for (policy, control, detail) in cases {
        let app = TestApp::new(policy, move |call, _| match call {
            1 => ([(CACHE_CONTROL, control)], "page").into_response(),
            _ => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        });
        app.get("/").await;
        sleep(secs(20)).await;
        let reply = app.get("/").await;
        let expected = if detail.is_empty() { (503, "origin-error") } else { (200, detail) };
        assert_eq!((reply.status, &*reply.detail()), expected, "{control}");
    }
}

#[tokio::test(start_paused = true)]
async fn authorized_response_is_shared_only_with_explicit_directive() {
    let users: [Headers<'_>; 3] = [&[("authorization", "ann")], &[("authorization", "bob")], &[]];
    for (control, is_shared) in [
        ("max-age=100", false),
        ("max-age=100, public", true),
        ("s-maxage=100", true),
        ("max-age=100, must-revalidate", true),
    ] {
        for (first, second) in [(0, 1), (0, 2), (2, 0)] {
            let app = TestApp::with_counting_origin(create_shared_policy(), 200, &[(CACHE_CONTROL, control)]);
            app.get_with_headers("/", users[first]).await;
            assert_eq!(
                app.get_with_headers("/", users[second]).await.text() == "1",
                is_shared,
                "{control} {first} {second}"
            );
        }
        let app = TestApp::with_counting_origin(create_shared_policy(), 200, &[(CACHE_CONTROL, control)]);
        app.send_burst(10, |n| build_request(Method::GET, "/", users[n % 2])).await;
        assert_eq!(app.call_count(), if is_shared { 1 } else { 10 });
        assert_eq!(app.get_with_headers("/", &[("cookie", "a=1")]).await.detail(), "credentials");
    }
}

#[tokio::test(start_paused = true)]
async fn request_directives_apply_when_enabled() {
    // The freshness lifetime is 100 s.
    let cases = [
        (30, "no-cache", "2"),
        (30, "no-store", "2"),
        (0, "max-age=0", "2"),
        (30, "max-age=20", "2"),
        (30, "max-age=40", "1"),
        (30, "min-fresh=80", "2"),
        (30, "min-fresh=60", "1"),
        (30, "only-if-cached", "1"),
        (30, "unknown", "1"),
        (130, "max-stale=40", "1"),
        (130, "max-stale", "1"),
        (130, "max-age=200, max-stale", "1"),
        (130, "max-stale=20", "2"),
        (130, "only-if-cached", "Gateway Timeout"),
    ];
    for (age, directive, expected) in cases {
        let app = TestApp::with_counting_origin(
            create_shared_policy().request_directives(),
            200,
            &[(CACHE_CONTROL, "max-age=100")],
        );
        app.get("/").await;
        sleep(secs(age)).await;
        assert_eq!(
            app.get_with_headers("/", &[(CACHE_CONTROL, directive)]).await.text(),
            expected,
            "{directive} at {age} s"
        );
    }
    let app = TestApp::with_counting_origin(
        create_shared_policy().request_directives(),
        200,
        &[(CACHE_CONTROL, "max-age=1, must-revalidate")],
    );
    app.get("/").await;
    sleep(secs(5)).await;
    assert_eq!(app.get_with_headers("/", &[(CACHE_CONTROL, "max-stale")]).await.text(), "2");
    app.get_with_headers("/", &[(CACHE_CONTROL, "no-cache")]).await;
    assert_eq!(app.get("/").await.text(), "3");
}

#[tokio::test(start_paused = true)]
async fn not_modified_updates_lifetime() {
    let app = TestApp::new(create_shared_policy(), |call, _| match call {
        1 => ([(CACHE_CONTROL, "max-age=10"), ("age", "5"), ("etag", "\"v\"")], "page").into_response(),
        _ => (StatusCode::NOT_MODIFIED, [(CACHE_CONTROL, "max-age=100")]).into_response(),
    });
    for (delay, age) in [(0, "5"), (6, "0"), (90, "90")] {
        sleep(secs(delay)).await;
        let reply = app.get("/").await;
        assert_eq!((reply.text(), &*reply.header("age")), ("page", age));
    }
    assert_eq!(app.call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn reload_uses_neither_earlier_fill_nor_unvalidated_entry() {
    let status = |call| if call < 3 { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
    let app = TestApp::new(create_shared_policy().request_directives(), move |call, _| {
        (status(call), [(CACHE_CONTROL, "max-age=100")], call.to_string())
    });
    let reload = || app.get_with_headers("/", &[(CACHE_CONTROL, "no-cache")]);
    let (first, second) = tokio::join!(app.get("/"), reload());
    assert_eq!((first.text(), second.text(), reload().await.status), ("1", "2", 502));
}

#[tokio::test(start_paused = true)]
async fn max_stale_includes_initial_age() {
    let headers = [(CACHE_CONTROL, "max-age=60"), ("age", "3600"), ("etag", "\"v\"")];
    let app = TestApp::with_counting_origin(create_shared_policy().request_directives(), 200, &headers);
    app.get("/").await;
    assert_eq!(app.get_with_headers("/", &[(CACHE_CONTROL, "max-stale=10")]).await.text(), "2");
}

#[tokio::test(start_paused = true)]
async fn cdn_cache_control_supports_field_lists_and_false_booleans() {
    for control in ["private=\"x-user\"", "no-cache=\"x-user\"", "private=\"x-user\", no-store=?0"] {
        let headers = [("cdn-cache-control", &*format!("max-age=60, {control}")), ("x-user", "a")];
        let app = TestApp::with_counting_origin(create_shared_policy(), 200, &headers);
        let replies = [app.get("/").await, app.get("/").await];
        assert_eq!(
            (replies.map(|reply| reply.header("x-user")), app.call_count()),
            (["a".into(), String::new()], 1),
            "{control}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn reload_replaces_hot_entry_immediately() {
    let app = TestApp::with_counting_origin(
        create_shared_policy().request_directives(),
        200,
        &[(CACHE_CONTROL, "max-age=60")],
    );
    for call in ["1", "2", "3"] {
        app.get_with_headers("/", &[(CACHE_CONTROL, "no-cache")]).await;
        assert!(app.send_get_burst(6, "/").await.iter().all(|reply| reply.text() == call));
    }
}

#[tokio::test(start_paused = true)]
async fn reload_with_not_found_removes_hot_entry() {
    let app = TestApp::new(create_minute_policy().request_directives(), |call, _| {
        if call == 1 { StatusCode::OK } else { StatusCode::NOT_FOUND }
    });
    for _ in 0..6 {
        app.get("/").await;
    }
    app.get_with_headers("/", &[(CACHE_CONTROL, "no-cache")]).await;
    assert_eq!(app.get("/").await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn date_is_added_only_by_from_headers_and_upstream_age_is_always_kept() {
    for (policy, has_date) in [(create_shared_policy(), true), (create_minute_policy(), false)] {
        let reply = TestApp::with_counting_origin(policy, 200, &[(CACHE_CONTROL, "max-age=60")]).get("/").await;
        assert_eq!(reply.headers.contains_key("date"), has_date);
    }
    assert_eq!(
        TestApp::with_counting_origin(create_minute_policy(), 200, &[("age", "7")]).get("/").await.header("age"),
        "7"
    );
}

#[tokio::test(start_paused = true)]
async fn soft_timeout_applies_to_always_revalidated_response() {
    let headers = [(CACHE_CONTROL, "max-age=0, stale-if-error=60")];
    let app = TestApp::with_counting_origin(create_shared_policy().soft_timeout(LATENCY / 2), 200, &headers);
    app.get("/").await;
    for expected in ["1", "2"] {
        assert_eq!(app.get("/").await.text(), expected);
        sleep(LATENCY).await;
    }
}

#[tokio::test(start_paused = true)]
async fn soft_timeouts_do_not_accumulate_calls_to_hung_origin() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let counter = calls.clone();
    let page = async move || {
        sleep(if counter.increment() == 1 { LATENCY } else { secs(3600) }).await;
        [(CACHE_CONTROL, "max-age=0, stale-if-error=60")]
    };
    let layer = StampedeLayer::new(&cache).policy(create_shared_policy().soft_timeout(ms(10)));
    let app = TestApp::from_router(Router::new().route("/", get(page)).layer(layer), &cache, &calls);
    app.get("/").await;
    assert!(app.send_get_burst(100, "/").await.iter().all(|reply| reply.detail() == "stale-if-error"));
    sleep(ms(1)).await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 2, "expected one call and the sweeper");
}
