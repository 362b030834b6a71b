//! The live heap stays within `memory_bytes`, as measured by a counting allocator instead of the
//! cache's own accounting.
//!
//! The allocator counts per thread, so each test runs on a current-thread runtime.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{Request, Response, response};
use http_body_util::{BodyExt, Empty, Full};
use tower::{Layer, ServiceExt};
use tower_stampede::{Cache, Loaded, Policy, RequestKey, StampedeLayer, Tags};

const MEMORY_BYTES: usize = 1 << 20;

/// The per-thread header templates, which `docs/limits.md` lists as outside the budget.
const HEADER_TEMPLATE_BYTES: usize = 1 << 20;

/// Long keys and long tag lists exceed `MEMORY_BYTES` by up to 1/8. This allowance is tighter than
/// the documented overhead, which would hide a doubling of the heap.
const METADATA_OVERHEAD_BYTES: usize = MEMORY_BYTES / 4;

/// Runs `send` for each index below `request_count`, and asserts that the peak live heap stays
/// within `MEMORY_BYTES + overhead_bytes`.
fn assert_heap_is_bounded(request_count: usize, overhead_bytes: usize, send: impl AsyncFn(&Cache, usize)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let mut stats = None;
    let heap = allocation_counter::measure(|| {
        runtime.block_on(async {
            let cache = Cache::builder().memory_bytes(MEMORY_BYTES).build().unwrap();
            for index in 0..request_count {
                send(&cache, index).await;
            }
            stats = Some(cache.stats());
        });
    });
    let (peak_bytes, limit_bytes) = (heap.bytes_max as usize, MEMORY_BYTES + overhead_bytes);
    assert!(peak_bytes <= limit_bytes, "peak heap of {peak_bytes} bytes exceeds {limit_bytes}: {stats:?}");
    assert!(stats.as_ref().is_some_and(|stats| stats.evictions > 0), "the flood did not fill the cache: {stats:?}");
}

fn create_policy() -> Policy {
    Policy::ttl(Duration::from_secs(3600))
}

/// Sends `request` three times, which also populates the thread-local cache.
async fn send_request(cache: &Cache, request: http::request::Builder, head: response::Builder, body_bytes: usize) {
    let (request, head) = (request.body(Empty::<Bytes>::new()).unwrap(), head.body(()).unwrap());
    let origin = tower::service_fn(move |_| {
        std::future::ready(Ok::<_, Infallible>(head.clone().map(|()| Full::new(Bytes::from(vec![0; body_bytes])))))
    });
    // The realm makes the layers of all calls share entries, and only `Vary` separates values of `x-variant`.
    let key = RequestKey::new().ignore_headers(["x-variant"]);
    let service = StampedeLayer::new(cache).realm("site").policy(create_policy()).key(key).layer(origin);
    for _ in 0..3 {
        let response = service.clone().oneshot(request.clone()).await.unwrap();
        assert_eq!(response.status(), 200);
        assert_eq!(response.collect().await.unwrap().to_bytes().len(), body_bytes);
    }
}

#[test]
fn unique_urls_stay_within_budget() {
    for (request_count, body_bytes) in [(2500, 10), (300, 10_000)] {
        assert_heap_is_bounded(request_count, 0, async |cache, index| {
            send_request(cache, Request::get(format!("/{index}")), Response::builder(), body_bytes).await;
        });
    }
}

#[test]
fn unique_response_headers_stay_within_budget_plus_templates() {
    assert_heap_is_bounded(1500, HEADER_TEMPLATE_BYTES, async |cache, index| {
        let head = Response::builder().header(format!("x-{index}"), format!("{index:01000}"));
        send_request(cache, Request::get(format!("/{index}")), head, 10).await;
    });
}

#[test]
fn long_keys_stay_within_budget() {
    assert_heap_is_bounded(300, METADATA_OVERHEAD_BYTES, async |cache, index| {
        send_request(cache, Request::get(format!("/{index:010000}")), Response::builder(), 10).await;
    });
}

#[test]
fn markers_stay_within_budget() {
    for (request_count, key_bytes) in [(3000, 10), (300, 10_000)] {
        assert_heap_is_bounded(request_count, 0, async |cache, index| {
            let head = Response::builder().header("cache-control", "private");
            send_request(cache, Request::get(format!("/{index:0key_bytes$}")), head, 10).await;
        });
    }
}

#[test]
fn tags_and_purges_stay_within_budget() {
    assert_heap_is_bounded(700, METADATA_OVERHEAD_BYTES, async |cache, index| {
        let head = Response::builder().extension(Tags::new((0..100).map(|tag| format!("{index}:{tag}"))));
        send_request(cache, Request::get(format!("/{index}")), head, 1000).await;
        cache.invalidate_tags((0..50).map(|tag| format!("unused:{index}:{tag}"))).await.unwrap();
        cache.expire_tag(format!("{}:0", index / 2)).await.unwrap();
    });
}

#[test]
fn variants_stay_within_budget() {
    // 100 variants per URL exceeds the per-key limit of 64.
    for variants_per_url in [2, 100] {
        assert_heap_is_bounded(2000, 0, async |cache, index| {
            let request = Request::get(format!("/{}", index / variants_per_url)).header("x-variant", index);
            send_request(cache, request, Response::builder().header("vary", "x-variant"), 100).await;
        });
    }
}

#[test]
fn values_stay_within_budget() {
    for (request_count, row_count) in [(3000, 0), (500, 50)] {
        assert_heap_is_bounded(request_count, 0, async |cache, index| {
            for _ in 0..3 {
                let rows = vec![(index, "x".repeat(40)); row_count];
                let loader = async move || Ok::<_, Infallible>(Loaded::new(rows).tag(index.to_string()));
                let value = cache.get_or_load_with(index.to_string(), &create_policy(), loader).await.unwrap();
                assert_eq!(value.len(), row_count);
            }
        });
    }
}
