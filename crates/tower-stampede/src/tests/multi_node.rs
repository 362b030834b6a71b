//! Two nodes on the simulated store, in cases that need exact timing.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt};

use super::simulated_store::{Fault, LATENCY, SimulatedConnection, SimulatedServer};
use crate::{
    Cache, Policy, StampedeLayer,
    model::{
        purge_index::LogPosition,
        tag::{Purge, TagId},
    },
};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MEMORY_TTL: Duration = Duration::from_secs(15);

pub async fn start_two_nodes() -> (Arc<Mutex<SimulatedServer>>, [Cache; 2]) {
    let server = SimulatedServer::new(2);
    let nodes =
        [0, 1].map(|node| SimulatedConnection(Arc::clone(&server), node).build_cache(Cache::builder(), MEMORY_TTL));
    sleep(SECOND / 10).await;
    (server, nodes)
}

pub fn create_policy(seconds: u32) -> Policy {
    Policy::ttl(SECOND * seconds).jitter(1.0..=1.0).early_refresh(0.0).tag("tag")
}

/// Loads the key. On a miss the loader returns `result` after `latency`.
pub async fn load(cache: &Cache, policy: &Policy, latency: Duration, result: Option<u32>) -> Option<u32> {
    let loader = async move || {
        sleep(latency).await;
        result.ok_or("down")
    };
    cache.get_or_load("key", policy, loader).await.ok().as_deref().copied()
}

pub async fn get_value(cache: &Cache, policy: &Policy, value: u32) -> u32 {
    load(cache, policy, LATENCY, Some(value)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn purge_takes_one_notice_and_gap_takes_one_more_round_trip() {
    let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
    get_value(&b, &policy, 1).await;
    // The notice must suffice, because node B's commands are blocked.
    server.lock().faults[1] = Fault::Frozen;
    a.invalidate_tag("tag").await.unwrap();
    assert_eq!(get_value(&b, &policy, 2).await, 2);

    server.lock().faults[1] = Fault::None;
    sleep(SECOND).await;
    let cached = get_value(&b, &policy, 3).await;
    server.lock().faults[1] = Fault::DropsNotices;
    a.invalidate_tag("tag").await.unwrap();
    assert_eq!(get_value(&b, &policy, 4).await, cached);
    server.lock().faults[1] = Fault::None;
    a.invalidate_tag("other").await.unwrap();
    sleep(LATENCY * 3).await;
    assert_eq!(get_value(&b, &policy, 5).await, 5);
}

#[tokio::test(start_paused = true)]
async fn hot_key_is_confirmed_in_background_without_origin_call() {
    let ((_, [node, _]), policy) = (start_two_nodes().await, create_policy(600));
    get_value(&node, &policy, 1).await;
    for _ in 0..500 {
        sleep(SECOND).await;
        let started = Instant::now();
        assert_eq!((get_value(&node, &policy, 2).await, started.elapsed()), (1, Duration::ZERO));
    }
}

#[tokio::test(start_paused = true)]
async fn stale_window_exceeds_memory_ttl_only_on_connected_node() {
    for (fault, expected) in [(Fault::None, Some(1)), (Fault::Down, None)] {
        let ((server, [node, _]), policy) = (start_two_nodes().await, create_policy(1).stale_if_error(SECOND * 600));
        get_value(&node, &policy, 1).await;
        sleep(SECOND).await;
        server.lock().drop_entries();
        server.lock().faults[0] = fault;
        sleep(MEMORY_TTL / 2).await;
        assert_eq!(load(&node, &policy, LATENCY, None).await, Some(1));
        sleep(MEMORY_TTL).await;
        assert_eq!(load(&node, &policy, LATENCY, None).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn soft_timeout_serves_stale_entry_from_store() {
    let policy = create_policy(1).stale_if_error(SECOND * 600).soft_timeout(Duration::ZERO);
    let (_, [a, b]) = start_two_nodes().await;
    get_value(&a, &policy, 1).await;
    sleep(SECOND * 2).await;
    assert_eq!(load(&b, &policy, SECOND, Some(2)).await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn older_record_does_not_replace_entry_filled_during_outage() {
    let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
    get_value(&a, &policy, 1).await;
    server.lock().faults[1] = Fault::Down;
    sleep(SECOND).await;
    assert_eq!(get_value(&b, &policy, 2).await, 2);
    server.lock().faults[1] = Fault::None;
    sleep(MEMORY_TTL).await;
    assert_eq!(get_value(&b, &policy, 3).await, 3);
}

#[tokio::test(start_paused = true)]
async fn newer_record_replaces_memory_entry() {
    let ((_, [a, b]), policy) = (start_two_nodes().await, create_policy(5));
    get_value(&a, &policy, 1).await;
    sleep(SECOND * 5).await;
    get_value(&b, &policy, 2).await;
    sleep(SECOND).await;
    assert_eq!(get_value(&a, &policy, 3).await, 2);
}

#[tokio::test(start_paused = true)]
async fn lease_outlasts_slow_origin_and_waiting_node_counts_as_collapsed() {
    let ((_, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
    let waiter = async {
        sleep(SECOND).await;
        get_value(&b, &policy, 2).await
    };
    assert_eq!(tokio::join!(load(&a, &policy, SECOND * 25, Some(1)), waiter), (Some(1), 1));
    assert_eq!((b.stats().collapsed, b.stats().redis_hits), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn lease_is_taken_over_within_3_seconds_of_holder_disconnect() {
    let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
    let successor = async {
        sleep(SECOND).await;
        server.lock().faults[0] = Fault::Down;
        tokio::time::timeout(SECOND * 3, get_value(&b, &policy, 2)).await
    };
    assert_eq!(tokio::join!(load(&a, &policy, SECOND * 20, Some(1)), successor).1, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn remote_result_that_expired_before_request_is_not_served() {
    let ((server, [a, b]), short_policy) = (start_two_nodes().await, Policy::ttl(SECOND / 100));
    // Node B receives the result only by polling.
    server.lock().faults[1] = Fault::DropsNotices;
    let request_after = async |wait, value| {
        sleep(wait).await;
        get_value(&b, &short_policy, value).await
    };
    let results = tokio::join!(
        load(&a, &short_policy, SECOND / 20, Some(1)),
        request_after(SECOND / 100, 2),
        request_after(SECOND / 5, 3)
    );
    assert_eq!(results, (Some(1), 1, 3));
}

#[tokio::test(start_paused = true)]
async fn lease_wait_leaves_no_state() {
    let ((_, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
    tokio::join!(get_value(&a, &policy, 1), get_value(&b, &policy, 1));
    assert_eq!([a, b].map(|node| node.engine().remote.as_ref().unwrap().count_lease_listeners()), [0; 2]);
}

#[tokio::test(start_paused = true)]
async fn second_soft_purge_during_outage_does_not_restart_stale_window() {
    let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600).stale_while_revalidate(SECOND * 5));
    get_value(&a, &policy, 1).await;
    server.lock().faults[1] = Fault::Down;
    b.expire_tag("tag").await.unwrap_err();
    sleep(SECOND * 5).await;
    b.expire_tag("tag").await.unwrap_err();
    server.lock().faults[1] = Fault::None;
    sleep(SECOND).await;
    assert_eq!(get_value(&b, &policy, 2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn remote_soft_purge_does_not_restart_stale_window_of_unsent_purge() {
    let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600).stale_while_revalidate(SECOND / 2));
    get_value(&a, &policy, 1).await;
    sleep(SECOND).await;
    server.lock().faults[1] = Fault::Down;
    b.expire_tag("tag").await.unwrap_err();
    sleep(SECOND * 5).await;
    // Node B connects, and receives A's purge before it sends its own.
    server.lock().faults[1] = Fault::None;
    while server.lock().count_subscribers(1) == 0 {
        sleep(LATENCY).await;
    }
    server.lock().sync_log(LogPosition::default(), vec![Purge::soft(TagId::from_name("tag"))], 1);
    sleep(LATENCY * 10).await;
    assert_eq!(get_value(&b, &policy, 2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn stale_window_does_not_restart_when_suspended_node_resumes() {
    let ((server, [node, _]), policy) =
        (start_two_nodes().await, create_policy(600).stale_while_revalidate(SECOND * 5));
    get_value(&node, &policy, 1).await;
    server.lock().sync_log(LogPosition::default(), vec![Purge::soft(TagId::from_name("tag"))], 1);
    tokio::time::advance(SECOND * 60).await;
    sleep(LATENCY * 10).await;
    assert_eq!(get_value(&node, &policy, 2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn stale_window_starts_at_soft_purge_on_every_node() {
    for delay in (0..5).map(|tenths| SECOND * 2 + SECOND / 10 * tenths) {
        let ((_, nodes), policy) = (start_two_nodes().await, create_policy(600).stale_if_error(SECOND / 10));
        get_value(&nodes[0], &policy, 1).await;
        sleep(delay).await;
        nodes[0].expire_tag("tag").await.unwrap();
        for (wait, expected) in [(LATENCY * 50, Some(1)), (LATENCY * 50, None)] {
            sleep(wait).await;
            for node in &nodes {
                assert_eq!(load(node, &policy, LATENCY, None).await, expected);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn disconnected_node_coalesces_slow_call_only_within_memory_ttl() {
    for (fault, wait, expected) in [
        (Fault::None, MEMORY_TTL + SECOND, 1),
        (Fault::Down, MEMORY_TTL - SECOND, 1),
        (Fault::Down, MEMORY_TTL + SECOND, 2),
    ] {
        let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
        server.lock().faults[1] = fault;
        let late = async {
            sleep(SECOND / 2).await;
            a.invalidate_tag(if fault == Fault::Down { "tag" } else { "other" }).await.unwrap();
            sleep(wait).await;
            get_value(&b, &policy, 2).await
        };
        // A purge received before the call ends must still apply to the late request.
        let recovery = async {
            sleep(SECOND * 20).await;
            server.lock().faults[1] = Fault::None;
        };
        assert_eq!(tokio::join!(load(&b, &policy, SECOND * 25, Some(1)), late, recovery).1, expected);
    }
}

/// The body changes from "old" to "new" under one `ETag`. The node disconnects 0.5 s before the purge.
async fn start_disconnected_node(latency: Duration) -> impl AsyncFn(Duration) -> Bytes {
    let (server, [a, b]) = start_two_nodes().await;
    let layer = StampedeLayer::new(&b).policy(create_policy(5));
    let page = async move |body: &'static str| {
        let origin = tower::service_fn(move |request: Request<String>| async move {
            sleep(latency).await;
            let status = if request.headers().contains_key(header::IF_NONE_MATCH) { 304 } else { 200 };
            let response = Response::builder().status(status).header(header::ETAG, "\"same\"");
            Ok::<_, Infallible>(response.body(body.to_owned()).unwrap())
        });
        let Ok(response) = layer.layer(origin).oneshot(Request::default()).await;
        response.collect().await.unwrap().to_bytes()
    };
    page("old").await;
    server.lock().faults[1] = Fault::Down;
    sleep(SECOND / 2).await;
    a.invalidate_tag("tag").await.unwrap();
    async move |wait| {
        sleep(wait).await;
        page("new").await
    }
}

#[tokio::test(start_paused = true)]
async fn disconnected_node_does_not_serve_renewed_body_after_memory_ttl() {
    let request_after = start_disconnected_node(LATENCY).await;
    // The second renewal is still fresh at the third request.
    assert_eq!(
        [request_after(SECOND * 6).await, request_after(SECOND * 6).await, request_after(SECOND * 4).await],
        ["old", "old", "new"]
    );

    let request_after = start_disconnected_node(SECOND * 5).await;
    let (leader, waiter) = tokio::join!(request_after(SECOND * 12), request_after(SECOND * 16));
    assert_eq!([leader, waiter], ["old", "new"]);
}

#[tokio::test(start_paused = true)]
async fn suspended_time_counts_towards_entry_age() {
    for (suspended_for, expected) in [(SECOND * 10, 1), (SECOND * 600, 2)] {
        let ((server, [node, _]), policy) = (start_two_nodes().await, create_policy(600));
        get_value(&node, &policy, 1).await;
        sleep(SECOND).await;
        server.lock().advance_clock(suspended_for);
        sleep(SECOND).await;
        assert_eq!(get_value(&node, &policy, 2).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_store_delays_one_request_and_receives_purges_at_shutdown() {
    let ((server, [a, b]), policy) = (start_two_nodes().await, create_policy(600));
    server.lock().faults = vec![Fault::Slow; 2];
    let mut waits = 0;
    for key in 0..100u8 {
        let started = Instant::now();
        a.get_or_load([key], &policy, async || Ok::<_, ()>(1)).await.unwrap();
        waits += usize::from(started.elapsed() > LATENCY);
        sleep(SECOND / 10).await;
    }
    assert_eq!(waits, 1);
    b.clear().await.unwrap_err();
    b.shutdown().await.unwrap();

    server.lock().faults[0] = Fault::None;
    sleep(SECOND).await;
    assert_eq!(a.stats().redis, crate::RedisState::Up);
}

#[tokio::test(start_paused = true)]
async fn undecodable_value_does_not_serialize_nodes() {
    let (server, policy) = (SimulatedServer::new(8), create_policy(600));
    let load = async |node| {
        let cache = SimulatedConnection(Arc::clone(&server), node).build_cache(Cache::builder(), MEMORY_TTL);
        let loader = async || {
            sleep(SECOND).await;
            Ok::<Option<Option<u8>>, ()>(Some(None))
        };
        cache.get_or_load("key", &policy, loader).await.unwrap();
        cache
    };
    tokio::time::timeout(SECOND * 4, futures_util::future::join_all((0..8).map(load))).await.unwrap();
}
