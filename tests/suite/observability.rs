//! Stats, metrics and logs.

use metrics_exporter_prometheus::PrometheusBuilder;
use tracing::Instrument;

use crate::support::*;

/// Sends a miss, collapsed requests, hits, a stale hit and a bypass to the route `/{key}`.
async fn send_sample_requests() -> TestClient {
    let mock_origin = MockOrigin::from_actions([OriginAction::Respond(LATENCY), OriginAction::Fail]);
    let client = TestClient::new(
        Interface::Layer,
        &Cache::new(),
        create_minute_policy().stale_while_revalidate(secs(60)),
        &mock_origin,
    );
    client.send_burst(3, "a?token=secret").await;
    for _ in 0..5 {
        client.get("a?token=secret").await.unwrap();
    }
    sleep(secs(61)).await;
    client.get("a?token=secret").await.unwrap();
    sleep(secs(1)).await;
    client.get(&"secret".repeat(4000)).await.unwrap_err();
    client.cache.invalidate_tag("secret").await.unwrap();
    client
}

#[tokio::test(start_paused = true)]
async fn stats_count_each_request_once() {
    let mut stats = serde_json::to_value(send_sample_requests().await.cache.stats()).unwrap();
    assert!(stats["bytes"].take().as_u64().unwrap() > 0);
    assert!(stats["origin"]["limit"].take().as_u64().unwrap() > 0);
    let expected = serde_json::json!({
        "memory_hits": 5, "redis_hits": 0, "misses": 1, "collapsed": 2, "stale": 1, "bypasses": {"key-too-long": 1},
        "origin_calls": 2, "origin_failures": 1, "early_refreshes": 0, "evictions": 0, "purges": 1,
        "header_splits": {}, "entries": 1, "bytes": null, "redis": "off",
        "origin": {"limit": null, "in_flight": 0, "queue_length": 0, "queue_wait_ms": 0, "refusals": 0},
    });
    assert_eq!(stats, expected);
}

#[tokio::test(start_paused = true)]
async fn metrics_are_labelled_by_route_pattern_and_documented() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    send_sample_requests().await;
    let text = recorder.handle().render();
    for line in [
        "stampede_requests_total{route=\"/{key}\",result=\"memory_hit\"} 5",
        "stampede_requests_total{route=\"/{key}\",result=\"collapsed\"} 2",
        "stampede_bypasses_total{route=\"/{key}\",reason=\"key-too-long\"} 1",
        "stampede_origin_failures_total{route=\"/{key}\"} 1",
        "stampede_fill_seconds_count{route=\"/{key}\"} 2",
        "stampede_wait_seconds_sum{route=\"/{key}\"} 0.04",
        "stampede_purges_total 1",
        "stampede_entries 1",
    ] {
        assert!(text.contains(line), "{line} is missing from\n{text}");
    }
    assert!(!text.contains("secret"));
    let manual = include_str!("../../docs/observability.md");
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(name), "{name} is not documented");
    }
}

#[tokio::test(start_paused = true)]
async fn background_failures_and_bypass_reasons_are_logged_without_request_data() {
    let (logs, _guard) = Logs::capture();
    send_sample_requests().await;
    assert_eq!(
        logs.count_matches("stampede.refresh{route=\"/{key}\"}: tower_stampede::engine::fill: a fill failed"),
        1
    );
    assert_eq!(
        (logs.count_matches("not cached reason=\"key-too-long\""), logs.count_matches("secret")),
        (1, 0),
        "{}",
        logs.text()
    );
}

#[tokio::test(start_paused = true)]
async fn fill_runs_in_span_of_leader_request() {
    let (logs, _guard) = Logs::capture();
    let app = TestApp::new(create_minute_policy(), |_, _| tracing::info!("querying"));
    app.get("/").instrument(tracing::info_span!("request", id = 7)).await;
    assert_eq!(logs.count_matches("request{id=7}:stampede.fill{"), 1, "{}", logs.text());
}
