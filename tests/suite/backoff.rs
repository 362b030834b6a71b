//! Backoff for a key whose origin calls fail.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::support::*;

/// An origin that responds with `status` and `headers`, except for the calls for which `is_healthy`
/// returns true. Also returns the time of each response.
fn build_failing_app(
    policy: Policy,
    status: u16,
    headers: &[(&str, &str)],
    is_healthy: fn(usize) -> bool,
) -> (TestApp, Arc<Mutex<Vec<Instant>>>) {
    let (headers, times) = (build_header_map(headers), Arc::new(Mutex::new(Vec::new())));
    let origin_times = Arc::clone(&times);
    let app = TestApp::new(policy, move |call, _| {
        origin_times.lock().push(Instant::now());
        let (status, headers) = if is_healthy(call) { (200, HeaderMap::new()) } else { (status, headers.clone()) };
        (StatusCode::from_u16(status).unwrap(), headers, Tags::new(["tag"]), call.to_string())
    });
    (app, times)
}

/// Starts a request for `/` at each `interval` for `duration`, and returns all replies.
async fn send_at_interval(app: &TestApp, interval: Duration, duration: Duration) -> Vec<Reply> {
    let (started, mut requests) = (Instant::now(), Vec::new());
    while started.elapsed() < duration {
        let app = app.clone();
        requests.push(tokio::spawn(async move { app.get("/").await }));
        sleep(interval).await;
    }
    futures_util::future::try_join_all(requests).await.unwrap()
}

/// The time from each response to the next call, rounded down to 100 ms.
fn compute_delays_ms(times: &[Instant]) -> Vec<u128> {
    times.windows(2).map(|pair| (pair[1] - pair[0] - LATENCY).as_millis() / 100 * 100).collect()
}

fn create_fallback_policy() -> Policy {
    create_exact_policy(secs(1)).stale_if_error(secs(3600))
}

#[tokio::test(start_paused = true)]
async fn delay_doubles_up_to_three_seconds() {
    let (app, times) = build_failing_app(create_minute_policy(), 500, &[], |_| false);
    assert!(send_at_interval(&app, ms(10), secs(10)).await.iter().all(|reply| reply.status == 500));
    assert_eq!(compute_delays_ms(&times.lock()), [0, 100, 200, 400, 800, 1600, 3000, 3000]);
}

#[tokio::test(start_paused = true)]
async fn delay_doubles_up_to_thirty_seconds_with_stale_entry() {
    let (app, times) = build_failing_app(create_fallback_policy(), 500, &[], |call| call == 1);
    app.get("/").await;
    sleep(secs(2)).await;
    assert!(send_at_interval(&app, ms(50), secs(120)).await.iter().all(|reply| reply.text() == "1"));
    assert_eq!(compute_delays_ms(&times.lock())[7..], [3200, 6400, 12_800, 25_600, 30_000, 30_000]);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_honoured_up_to_three_seconds() {
    for (retry_after, expected) in
        [("2", &[0, 2000, 2000][..]), ("30", &[0, 3000]), ("99999999999999999999", &[0, 3000])]
    {
        let (app, times) = build_failing_app(create_minute_policy(), 503, &[("retry-after", retry_after)], |_| false);
        let replies = send_at_interval(&app, ms(1), secs(5)).await;
        assert!(replies.iter().all(|reply| reply.status == 503 && reply.header("retry-after") == retry_after));
        assert_eq!(compute_delays_ms(&times.lock()), expected, "{retry_after}");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_honoured_in_full_with_stale_entry() {
    let (app, times) = build_failing_app(create_fallback_policy(), 503, &[("retry-after", "45")], |call| call == 1);
    app.get("/").await;
    sleep(secs(2)).await;
    assert!(send_at_interval(&app, ms(50), secs(60)).await.iter().all(|reply| reply.text() == "1"));
    assert_eq!(compute_delays_ms(&times.lock())[1..], [0, 45_000]);
}

#[tokio::test(start_paused = true)]
async fn purge_resets_backoff() {
    for purge in ["path", "response tag", "clear", "unrelated"] {
        let (app, _) = build_failing_app(create_minute_policy(), 503, &[("retry-after", "30")], |call| call > 2);
        app.send_get_burst(5, "/").await;
        assert_eq!((app.get("/").await.status, app.call_count()), (503, 2));
        match purge {
            "path" => app.cache.invalidate_path("/").await.unwrap(),
            "response tag" => app.cache.invalidate_tag("tag").await.unwrap(),
            "clear" => app.cache.clear().await.unwrap(),
            _ => app.cache.invalidate_tag("other").await.unwrap(),
        }
        assert_eq!(app.get("/").await.status, if purge == "unrelated" { 503 } else { 200 }, "{purge}");
    }
}

#[tokio::test(start_paused = true)]
async fn success_resets_backoff_and_other_keys_are_unaffected() {
    let (app, _) = build_failing_app(create_exact_policy(ms(50)), 500, &[], |call| matches!(call, 3 | 4 | 6));
    app.send_get_burst(5, "/").await;
    assert_eq!((app.get("/other").await.text(), app.get("/").await.text()), ("3", "2"));
    sleep(ms(100)).await;
    assert_eq!(app.get("/").await.text(), "4");
    sleep(ms(100)).await;
    assert_eq!((app.get("/").await.status, app.get("/").await.text()), (500, "6"));
}

#[tokio::test(start_paused = true)]
async fn every_interface_backs_off_after_errors_panics_and_timeouts() {
    for interface in [Interface::Layer, Interface::Attribute, Interface::Value, Interface::ValueLayer] {
        for failure in [OriginAction::Fail, OriginAction::Panic, OriginAction::Hang] {
            let mock_origin = MockOrigin::from_actions([failure, failure, OriginAction::Respond(LATENCY)]);
            let client = TestClient::new(interface, &Cache::new(), create_minute_policy(), &mock_origin);
            let (_, second) = (client.get("a").await, client.get("a").await);
            assert_eq!((client.get("a").await, client.call_count()), (second, 2), "{interface:?}");
            sleep(ms(100)).await;
            assert_eq!(client.send_burst(20, "a").await, vec![Ok(3); 20]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn private_error_is_not_replayed_during_backoff() {
    let (app, _) = build_failing_app(create_minute_policy(), 500, &[("set-cookie", "session=1")], |_| false);
    let replies = send_at_interval(&app, ms(5), secs(1)).await;
    let own_count = replies.iter().filter(|reply| reply.text().parse::<usize>().is_ok()).count();
    let cookie_count = replies.iter().filter(|reply| reply.headers.contains_key("set-cookie")).count();
    assert_eq!((own_count, cookie_count), (app.call_count(), app.call_count()));
}

#[tokio::test(start_paused = true)]
async fn repeated_429_serves_stale_entry() {
    for headers in [&[][..], &[("retry-after", "30")]] {
        let (app, _) = build_failing_app(create_fallback_policy(), 429, headers, |call| call == 1);
        app.get("/").await;
        sleep(secs(2)).await;
        let replies = send_at_interval(&app, ms(1), secs(5)).await;
        assert_eq!(replies[0].status, 429, "one 429 may be specific to its request");
        assert!(replies[1..].iter().all(|reply| reply.text() == "1" && reply.detail() == "stale-if-error"));
        assert!(app.call_count() <= 10, "{} calls", app.call_count());
    }
}

#[tokio::test(start_paused = true)]
async fn status_429_is_never_shared_without_stale_entry() {
    let (app, _) = build_failing_app(create_fallback_policy(), 429, &[("retry-after", "30")], |_| false);
    let replies = send_at_interval(&app, ms(5), secs(1)).await;
    let calls: std::collections::HashSet<_> = replies.iter().map(Reply::text).collect();
    assert!(replies.iter().all(|reply| reply.status == 429));
    assert_eq!((calls.len(), app.call_count()), (200, 200));
}
