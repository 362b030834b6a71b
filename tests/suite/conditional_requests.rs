//! Validators, conditional requests, ranges and `Age`.

use crate::support::*;

const MODIFIED: &str = "Sun, 06 Nov 1994 08:49:37 GMT";
const LATER: &str = "Sun, 06 Nov 1994 08:49:38 GMT";

fn build_digits_app(headers: &'static [(&str, &str)]) -> TestApp {
    TestApp::new(create_minute_policy(), |_, request| {
        let conditions =
            ["if-none-match", "if-modified-since", "range", "if-range"].map(|name| get_request_header(request, name));
        assert_eq!(conditions.concat(), "", "the fill forwarded a client's conditional header");
        (build_header_map(headers), "0123456789")
    })
}

#[tokio::test(start_paused = true)]
async fn etag_is_generated_from_body_and_sent_to_leader() {
    let etag = build_digits_app(&[]).get("/").await.header("etag");
    assert_eq!(etag.len(), 34);
    let other_node = build_digits_app(&[]);
    for _ in 0..5 {
        let reply = other_node.get_with_headers("/", &[("if-none-match", &etag)]).await;
        assert_eq!((reply.status, reply.text(), reply.header("etag")), (304, "", etag.clone()));
    }
    assert_eq!(other_node.get("/").await.text(), "0123456789");
    assert_ne!(TestApp::with_counting_origin(create_minute_policy(), 200, &[]).get("/").await.header("etag"), etag);
}

#[tokio::test(start_paused = true)]
async fn conditionals_are_evaluated_per_request() {
    let cases: [(&[(&str, &str)], u16); 12] = [
        (&[("if-none-match", "\"v1\"")], 304),
        (&[("if-none-match", "W/\"v1\"")], 304),
        (&[("if-none-match", "\"a\", \"v1\"")], 304),
        (&[("if-none-match", "\"a\""), ("if-none-match", "\"v1\"")], 304),
        (&[("if-none-match", "*")], 304),
        (&[("if-none-match", "\"v2\"")], 200),
        (&[("if-none-match", "\"v2\""), ("if-modified-since", MODIFIED)], 200),
        (&[("if-modified-since", MODIFIED)], 304),
        (&[("if-modified-since", "Sunday, 06-Nov-94 08:49:37 GMT")], 304),
        (&[("if-modified-since", "sun nov  6 08:49:38 1994")], 304),
        (&[("if-modified-since", "Sun, 06 Nov 1994 08:49:36 GMT")], 200),
        (&[("if-modified-since", "yesterday")], 200),
    ];
    let app = build_digits_app(&[("etag", "\"v1\""), ("last-modified", MODIFIED), ("cache-control", "max-age=60")]);
    for _ in 0..2 {
        let replies = app.send_burst(cases.len(), |n| build_request(Method::GET, "/", cases[n].0)).await;
        for (reply, (headers, status)) in replies.iter().zip(cases) {
            assert_eq!((reply.status, reply.body.len()), (status, if status == 200 { 10 } else { 0 }), "{headers:?}");
            assert_eq!([reply.header("etag"), reply.header("cache-control")], ["\"v1\"", "max-age=60"]);
        }
    }
    assert_eq!(app.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn ranges_are_served_from_complete_response() {
    let full_response = (200, "0123456789", "");
    let cases = [
        ("bytes=2-4", "\"v1\"", (206, "234", "bytes 2-4/10")),
        ("Bytes= 8-", MODIFIED, (206, "89", "bytes 8-9/10")),
        ("bytes=-3", "", (206, "789", "bytes 7-9/10")),
        ("bytes=-30", "", (206, "0123456789", "bytes 0-9/10")),
        ("bytes=9-99999999999999999999999", "", (206, "9", "bytes 9-9/10")),
        ("bytes=10-", "", (416, "", "bytes */10")),
        ("bytes=-0", "", (416, "", "bytes */10")),
        ("bytes=4-2", "", full_response),
        ("bytes=0-1,4-5", "", full_response),
        ("lines=1-2", "", full_response),
        ("bytes=2-4", "\"v0\"", full_response),
        ("bytes=2-4", "W/\"v1\"", full_response),
    ];
    let app = build_digits_app(&[("etag", "\"v1\""), ("last-modified", MODIFIED), ("date", LATER)]);
    for (range, if_range, expected) in cases {
        let headers = [("range", range), ("if-range", if_range)];
        let reply = app.get_with_headers("/", &headers[..if if_range.is_empty() { 1 } else { 2 }]).await;
        assert_eq!((reply.status, reply.text(), &*reply.header("content-range")), expected, "{range} {if_range}");
        assert_eq!(reply.length, Some(reply.body.len() as u64));
    }
    assert_eq!(app.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn range_of_oversized_response_is_forwarded_to_origin() {
    let cache = Cache::builder().max_body_bytes(100).build().unwrap();
    let app = TestApp::with_cache(
        &cache,
        |it| it.policy(create_minute_policy()),
        |_, request| match &*get_request_header(request, "range") {
            "" => (StatusCode::OK, "x".repeat(1000)),
            range => (StatusCode::PARTIAL_CONTENT, range.to_owned()),
        },
    );
    for (range, calls) in [("bytes=0-1", 2), ("bytes=5-6", 3)] {
        let reply = app.get_with_headers("/", &[("range", range)]).await;
        assert_eq!((reply.status, reply.text(), app.call_count()), (206, range, calls));
    }
    assert_eq!(app.get("/").await.body.len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn repeated_range_requests_do_not_prevent_caching() {
    let app =
        TestApp::new(create_minute_policy(), |call, request| match (call, &*get_request_header(request, "range")) {
            (1, _) => StatusCode::FOUND.into_response(),
            (_, "") => "0123456789".into_response(),
            _ => (StatusCode::PARTIAL_CONTENT, "01").into_response(),
        });
    app.get("/").await;
    for _ in 0..10 {
        sleep(secs(4)).await;
        assert_eq!(app.get_with_headers("/", &[("range", "bytes=0-1")]).await.text(), "01");
    }
    assert_eq!(app.call_count(), 4);
}

#[tokio::test(start_paused = true)]
async fn revalidation_with_304_renews_entry_and_keeps_tags() {
    for (validator, value, condition) in
        [("etag", "\"v1\"", "if-none-match"), ("last-modified", MODIFIED, "if-modified-since")]
    {
        let app = TestApp::new(create_minute_policy(), move |call, request| {
            match get_request_header(request, condition) == value {
                true => (StatusCode::NOT_MODIFIED, [("x-call", call.to_string()), ("content-length", "0".into())])
                    .into_response(),
                false => {
                    (Tags::new(["t"]), [(validator, value), ("x-call", "1"), ("x-kept", "yes")], format!("body {call}"))
                        .into_response()
                }
            }
        });
        app.get("/").await;
        sleep(secs(61)).await;
        let mut replies = app.send_get_burst(3, "/").await;
        assert_eq!(replies[0].cache_status(), "fwd=stale; fwd-status=304; stored");
        sleep(secs(59)).await;
        replies.push(app.get("/").await);
        for reply in replies {
            assert_eq!((reply.status, reply.text()), (200, "body 1"));
            assert_eq!(["x-call", "x-kept"].map(|name| reply.header(name)), ["2", "yes"]);
            assert_eq!(reply.length, Some(6));
        }
        app.cache.invalidate_tag("t").await.unwrap();
        assert_eq!(app.get("/").await.text(), "body 3");
    }
}

#[tokio::test(start_paused = true)]
async fn generated_etag_is_not_sent_to_origin() {
    let app = build_digits_app(&[]);
    app.get("/").await;
    sleep(secs(61)).await;
    assert_eq!((app.get("/").await.status, app.call_count()), (200, 2));
}

#[tokio::test(start_paused = true)]
async fn not_modified_with_set_cookie_is_not_shared() {
    let app =
        TestApp::new(create_minute_policy(), |call, request| match &*get_request_header(request, "if-none-match") {
            "" => ([("etag", "\"v1\"")], "page").into_response(),
            _ => (StatusCode::NOT_MODIFIED, [("set-cookie", format!("id={call}"))]).into_response(),
        });
    app.get("/").await;
    sleep(secs(61)).await;
    let replies = app.send_get_burst(2, "/").await;
    assert_eq!(
        [&replies[0], &replies[1]].map(|it| (it.text(), it.header("set-cookie"))),
        [("page", "id=2".into()), ("page", "".into())]
    );
}

#[tokio::test(start_paused = true)]
async fn age_is_sent_only_with_explicit_freshness() {
    let (without_max_age, with_max_age) = (build_digits_app(&[]), build_digits_app(&[("cache-control", "max-age=60")]));
    tokio::join!(without_max_age.get("/"), with_max_age.get("/"));
    for tenths in 0..40 {
        assert_eq!(with_max_age.get("/").await.header("age"), (tenths / 10).to_string());
        assert_eq!(without_max_age.get("/").await.header("age"), "");
        sleep(ms(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn reseeded_application_rng_does_not_mix_up_etags() {
    let app = TestApp::new(create_minute_policy(), |call, _| {
        fastrand::seed(42);
        ([("etag", format!("\"{call}\""))], "page")
    });
    for (uri, etag) in [("/a", "\"1\""), ("/b", "\"2\"")].repeat(3) {
        assert_eq!(app.get(uri).await.header("etag"), etag);
    }
}

#[tokio::test(start_paused = true)]
async fn not_modified_with_different_etag_does_not_renew_entry() {
    let app = TestApp::new(create_minute_policy(), |call, request| {
        let status = if get_request_header(request, "if-none-match").is_empty() {
            StatusCode::OK
        } else {
            StatusCode::NOT_MODIFIED
        };
        (status, [("etag", format!("\"{call}\""))], call.to_string())
    });
    app.get("/").await;
    sleep(secs(61)).await;
    app.get("/").await;
    assert_eq!(app.get("/").await.text(), "3");
}

#[tokio::test(start_paused = true)]
async fn if_range_date_must_equal_strong_last_modified() {
    for (date, if_range, status) in [(LATER, MODIFIED, 206), (MODIFIED, MODIFIED, 200), (LATER, LATER, 200)] {
        let app =
            TestApp::with_counting_origin(create_minute_policy(), 200, &[("last-modified", MODIFIED), ("date", date)]);
        let reply = app.get_with_headers("/", &[("range", "bytes=0-0"), ("if-range", if_range)]).await;
        assert_eq!(reply.status, status, "{date}; {if_range}");
    }
}

#[tokio::test(start_paused = true)]
async fn conditionals_apply_to_uncacheable_response() {
    for (etag, status) in [("\"v1\"", 304), ("\"v0\"", 200)] {
        let app = build_digits_app(&[("etag", "\"v1\""), ("cache-control", "private")]);
        let reply = app.get_with_headers("/", &[("if-none-match", etag)]).await;
        assert_eq!((reply.status, reply.body.is_empty()), (status, status == 304));
    }
}

#[tokio::test(start_paused = true)]
async fn private_range_is_refetched_only_if_origin_accepts_ranges() {
    for (accepted, calls) in [(&[("accept-ranges", "bytes")][..], 2), (&[("accept-ranges", "none")], 1), (&[], 1)] {
        let app = TestApp::with_counting_origin(
            create_minute_policy(),
            200,
            &[accepted, &[("cache-control", "private")]].concat(),
        );
        app.get_with_headers("/", &[("range", "bytes=0-0")]).await;
        assert_eq!(app.call_count(), calls, "{accepted:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn not_modified_keeps_stored_etag_and_respects_header_limit() {
    for (lines, calls) in [(1, 2), (600, 3)] {
        let app = TestApp::new(create_minute_policy(), move |call, request| {
            let is_conditional = request.headers().contains_key("if-none-match");
            let mut headers = build_header_map(&[("etag", if is_conditional { "W/\"v1\"" } else { "\"v1\"" })]);
            headers.extend(
                (0..lines).map(|line| (format!("x-{call}-{line}").parse::<http::HeaderName>().unwrap(), call.into())),
            );
            (if is_conditional { StatusCode::NOT_MODIFIED } else { StatusCode::OK }, headers, "page")
        });
        app.get("/").await;
        sleep(secs(61)).await;
        for reply in [app.get("/").await, app.get("/").await] {
            assert_eq!((reply.text(), &*reply.header("etag")), ("page", "\"v1\""));
        }
        assert_eq!(app.call_count(), calls);
    }
}
