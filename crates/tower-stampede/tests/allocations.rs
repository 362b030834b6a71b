//! A hit allocates its header map and nothing else. The counting allocator requires a separate test binary.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::{Empty, Full};
use tower::{Layer, Service};
use tower_stampede::{Cache, Policy, StampedeLayer};

#[tokio::test(start_paused = true)]
async fn hit_allocates_only_its_header_map() {
    let (cache, policy) = (Cache::new(), Policy::ttl(Duration::from_secs(60)));
    let origin = tower::service_fn(async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from("page")))));
    let mut service = StampedeLayer::new(&cache).policy(policy.clone()).layer(origin);
    let request = || Request::get("/a?b").header("host", "shop").body(Empty::<Bytes>::new()).unwrap();
    let load = || cache.get_or_load("key", &policy, async || Ok::<_, Infallible>(1));
    for _ in 0..5 {
        service.call(request()).await.unwrap();
        load().await.unwrap();
    }
    let (headers, request) = (service.call(request()).await.unwrap().headers().clone(), request());
    let map = allocation_counter::measure(|| drop(headers.clone()));
    let hit = allocation_counter::measure(|| drop(service.call(request).now_or_never().unwrap()));
    let value = allocation_counter::measure(|| drop(load().now_or_never().unwrap()));
    let label_allocations = if cfg!(feature = "metrics") { 2 } else { 0 };
    assert_eq!((hit.count_total, value.count_total), (map.count_total + label_allocations, label_allocations));
}
