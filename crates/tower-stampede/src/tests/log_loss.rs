//! After the purge log is lost, memory stays usable for `memory_ttl` at most and is refreshed gradually.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    multi_node::{MEMORY_TTL, SECOND, create_policy, get_value, load, start_two_nodes},
    simulated_store::{Fault, LATENCY, SimulatedServer},
};
use crate::Cache;

const KEY_COUNT: u32 = 200;

/// Reads [`KEY_COUNT`] keys every 100 ms for `duration`, and asserts that no read waits. Returns the
/// time of each origin call since the start.
async fn read_hot_keys(cache: &Cache, duration: Duration) -> Vec<Duration> {
    let (policy, started, call_times) = (create_policy(600), Instant::now(), Arc::new(Mutex::new(Vec::new())));
    while started.elapsed() < duration {
        let round_started = Instant::now();
        for key in 0..KEY_COUNT {
            let call_times = Arc::clone(&call_times);
            let loader = async move || {
                call_times.lock().push(started.elapsed());
                Ok::<_, ()>(key)
            };
            cache.get_or_load(&key.to_string(), &policy, loader).await.unwrap();
        }
        assert_eq!(round_started.elapsed(), Duration::ZERO, "a read waited after {:?}", started.elapsed());
        sleep(SECOND / 10).await;
    }
    call_times.lock().clone()
}

async fn fill_hot_keys(cache: &Cache) {
    let policy = create_policy(600);
    let fill_key = async |key: u32| cache.get_or_load(&key.to_string(), &policy, async move || Ok::<_, ()>(key)).await;
    futures_util::future::try_join_all((0..KEY_COUNT).map(fill_key)).await.unwrap();
    sleep(SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn hot_entries_are_refreshed_once_in_background_and_spread_over_memory_ttl() {
    for keeps_records in [true, false] {
        let (server, [node, _]) = start_two_nodes().await;
        fill_hot_keys(&node).await;
        server.lock().drop_log();
        if !keeps_records {
            server.lock().drop_entries();
        }
        let call_times = read_hot_keys(&node, MEMORY_TTL * 2).await;
        assert_eq!(call_times.len(), KEY_COUNT as usize);
        assert!(call_times.iter().all(|&time| time < MEMORY_TTL));
        let peak = call_times.chunk_by(|a, b| a.as_secs() == b.as_secs()).map(<[_]>::len).max().unwrap();
        assert!(peak <= KEY_COUNT as usize / 4, "{peak} calls in one second");
    }
}

#[tokio::test(start_paused = true)]
async fn idle_entry_is_usable_for_memory_ttl_at_most_even_in_stale_window() {
    let policies = [
        create_policy(600),
        create_policy(1).stale_if_error(SECOND * 600),
        create_policy(1).stale_while_revalidate(SECOND * 600),
    ];
    for policy in policies {
        let (server, [node, _]) = start_two_nodes().await;
        get_value(&node, &policy, 1).await;
        sleep(SECOND).await;
        server.lock().drop_log();
        sleep(SECOND * 2).await;
        assert_eq!(load(&node, &policy, LATENCY, None).await, Some(1));
        sleep(MEMORY_TTL - SECOND * 2).await;
        assert_eq!(load(&node, &policy, LATENCY, None).await, None);
    }
}

/// Node `a` purges the key without a notification, and the log is lost before node `b` reads it.
async fn lose_purge(server: &Mutex<SimulatedServer>, a: &Cache, b: &Cache) {
    get_value(b, &create_policy(600), 1).await;
    sleep(SECOND).await;
    server.lock().faults[1] = Fault::DropsNotices;
    a.invalidate_tag("tag").await.unwrap();
    server.lock().drop_log();
    server.lock().faults[1] = Fault::None;
    assert_eq!(get_value(b, &create_policy(600), 2).await, 1, "node b must not have received the purge");
}

#[tokio::test(start_paused = true)]
async fn node_resends_its_recent_purges() {
    let (server, [a, b]) = start_two_nodes().await;
    lose_purge(&server, &a, &b).await;
    sleep(SECOND).await;
    assert_eq!(get_value(&b, &create_policy(600), 2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn lost_purge_of_stopped_node_applies_within_memory_ttl() {
    let (server, [a, b]) = start_two_nodes().await;
    lose_purge(&server, &a, &b).await;
    drop(a);
    // Reads whose refreshes fail must not extend the entry's use.
    for _ in 0..MEMORY_TTL.as_secs() {
        load(&b, &create_policy(600), LATENCY, None).await;
        sleep(SECOND).await;
    }
    assert_eq!(get_value(&b, &create_policy(600), 2).await, 2);
}
