//! Sequential in-process requests: hits through each interface, bypasses and misses.

use std::{
    convert::Infallible,
    hint::black_box,
    sync::{Arc, Barrier},
    time::{Duration, Instant},
};

use axum::{Router, body::Body};
use tower::{Layer, Service, ServiceExt};
use tower_stampede::{Cache, Policy, ValueLayer};

use crate::{
    harness::{
        BenchmarkCase, ExpectedOutcome, SharedService, build_http_case, build_runtime, measure_mean_latency,
        print_overheads, print_ratios, run_benchmarks,
    },
    peers::{self, HITBOX, HTTP_CACHE, RESPONSE_CACHE, STAMPEDE},
    workload::{Keys, Origin, TTL, Workload},
};

pub const ROUND_COUNT: usize = 25;
pub const REQUESTS_PER_ROUND: usize = 40_000;
const NO_LATENCY: Duration = Duration::ZERO;
const PROXIED_BROWSER_LABEL: &str = "a browser's headers behind a proxy";

/// Builds a case that has a dedicated origin.
pub fn build_case<'a, S: SharedService>(
    name: &'a str,
    workload: &Workload,
    expected: ExpectedOutcome,
    service: impl FnOnce(Origin) -> S,
) -> BenchmarkCase<'a> {
    let origin = Origin::standard();
    let count = if matches!(workload.keys, Keys::Unique) { REQUESTS_PER_ROUND / 10 } else { REQUESTS_PER_ROUND };
    build_http_case(name, service(origin), origin.calls(), workload.clone(), expected, count)
}

pub fn build_baseline_case(workload: &Workload) -> BenchmarkCase<'static> {
    build_case("no cache", workload, ExpectedOutcome::Any, |origin| origin.service::<Body, Body>(NO_LATENCY))
}

/// Builds a case for a router. `with_state` converts its handlers to routes in advance, as `axum::serve` does.
fn build_router_case<'a>(
    name: &'a str,
    workload: &Workload,
    expected: ExpectedOutcome,
    build_router: impl FnOnce(Origin) -> Router,
) -> BenchmarkCase<'a> {
    build_case(name, workload, expected, |origin| build_router(origin).with_state::<()>(()))
}

pub fn run_layer() {
    for key_count in [1, 10_000] {
        let workload = &Workload::new(Keys::Uniform(key_count));
        let cases = vec![
            build_baseline_case(workload),
            build_case(RESPONSE_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_response_cache(origin, NO_LATENCY)
            }),
            build_case(HTTP_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_http_cache(origin, NO_LATENCY)
            }),
            build_case(HITBOX, workload, ExpectedOutcome::Hits, |origin| peers::build_hitbox(origin, NO_LATENCY)),
            build_case(STAMPEDE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_stampede(&Cache::new(), origin, NO_LATENCY)
            }),
        ];
        print_overheads(
            &format!("Hit, layer around a service, {key_count} key(s)"),
            &run_benchmarks(ROUND_COUNT, cases),
        );

        let workload = &workload.clone().with_proxied_browser_headers();
        let cases = vec![
            build_baseline_case(workload),
            build_case(RESPONSE_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_response_cache(origin, NO_LATENCY)
            }),
            build_case(STAMPEDE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_stampede(&Cache::new(), origin, NO_LATENCY)
            }),
        ];
        let title = format!("Hit, layer around a service, {PROXIED_BROWSER_LABEL}, {key_count} key(s)");
        print_overheads(&title, &run_benchmarks(ROUND_COUNT, cases));
    }
}

pub fn run_router() {
    for key_count in [1, 10_000] {
        let workload = &Workload::new(Keys::Uniform(key_count));
        let cases = vec![
            build_router_case("no cache", workload, ExpectedOutcome::Any, peers::build_router),
            build_router_case(RESPONSE_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::with_response_cache(peers::build_router(origin))
            }),
            build_router_case(HTTP_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::with_http_cache(peers::build_router(origin))
            }),
            build_router_case(STAMPEDE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_router(origin).layer(peers::build_stampede_layer(&Cache::new()))
            }),
            build_router_case("a layer that does nothing", workload, ExpectedOutcome::Any, |origin| {
                peers::build_router(origin).layer(tower::layer::util::Identity::new())
            }),
        ];
        print_overheads(&format!("Hit, Router::layer, {key_count} key(s)"), &run_benchmarks(ROUND_COUNT, cases));
        let cases = vec![
            build_router_case("no cache", workload, ExpectedOutcome::Any, |origin| {
                peers::build_extractor_router(origin, None)
            }),
            build_router_case(
                "axum-response-cache (skips the extractors)",
                workload,
                ExpectedOutcome::Hits,
                |origin| peers::with_response_cache(peers::build_extractor_router(origin, None)),
            ),
            build_router_case("#[cached]", workload, ExpectedOutcome::Hits, |origin| {
                peers::build_extractor_router(origin, Some(&Cache::new()))
            }),
        ];
        print_overheads(
            &format!("Hit, handler with Path and State, {key_count} key(s)"),
            &run_benchmarks(ROUND_COUNT, cases),
        );

        let workload = &workload.clone().with_proxied_browser_headers();
        let cases = vec![
            build_router_case("no cache", workload, ExpectedOutcome::Any, peers::build_router),
            build_router_case(RESPONSE_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::with_response_cache(peers::build_router(origin))
            }),
            build_router_case(STAMPEDE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_router(origin).layer(peers::build_stampede_layer(&Cache::new()))
            }),
        ];
        let title = format!("Hit, Router::layer, {PROXIED_BROWSER_LABEL}, {key_count} key(s)");
        print_overheads(&title, &run_benchmarks(ROUND_COUNT, cases));
    }
}

pub fn run_values() {
    fn build_value_case<'a>(
        name: &'a str,
        keys: &'a [String],
        mut get: impl AsyncFnMut(&'a str, bool) -> usize + 'a,
    ) -> BenchmarkCase<'a> {
        let (runtime, mut workload) = (build_runtime(), Workload::new(Keys::Uniform(keys.len())));
        keys.iter().for_each(|key| _ = runtime.block_on(get(key, true)));
        let order: Vec<_> = (0..REQUESTS_PER_ROUND).map(|_| &keys[workload.next_key()]).collect();
        let run_round = move || {
            let started_at = Instant::now();
            runtime.block_on(async {
                for key in &order {
                    // Only the first load returns a value of this length.
                    assert_eq!(get(key, false).await, 1024);
                }
            });
            started_at.elapsed().as_nanos() as f64 / REQUESTS_PER_ROUND as f64
        };
        BenchmarkCase(name, Box::new(run_round))
    }
    let build_value = |is_first| "x".repeat(if is_first { 1024 } else { 0 });
    for count in [1, 10_000] {
        let keys: Vec<_> = (0..count).map(|key| format!("product:{key}")).collect();
        let moka =
            moka::future::Cache::<String, Arc<String>>::builder().max_capacity(100_000).time_to_live(TTL).build();
        let (cache, policy) = (Cache::new(), Policy::ttl(TTL));
        let load = move |is_first| async move { Ok::<_, Infallible>(build_value(is_first)) };
        let layer = ValueLayer::new(&cache, policy.clone(), |&(key, _): &(&'static str, bool)| Some(key));
        let mut service = layer.layer(tower::service_fn(move |(_, is_first)| load(is_first)));
        let keys = &*keys.leak();
        // A separate cache, so that the cases do not compete for the thread cache.
        let values = &*Box::leak(Box::new(Cache::new().values::<&str, String>("products", policy.clone())));
        let cases = vec![
            build_value_case("moka get_with_by_ref", keys, async |key, is_first| {
                moka.get_with_by_ref(key, async { build_value(is_first).into() }).await.len()
            }),
            build_value_case("Values", keys, async |key, is_first| {
                let load = async || Ok::<_, tower_stampede::CacheError>(build_value(is_first));
                values.get_or_load(black_box(&key), load).await.unwrap().len()
            }),
            build_value_case("get_or_load", keys, async |key, is_first| {
                cache.get_or_load(black_box(key), &policy, move || load(is_first)).await.unwrap().len()
            }),
            build_value_case("ValueLayer", keys, async move |key: &str, is_first| {
                let key = keys[key.trim_prefix("product:").parse::<usize>().unwrap()].as_str();
                service.ready().await.unwrap().call((key, is_first)).await.unwrap().len()
            }),
        ];
        print_ratios(&format!("Hit on a value, {count} key(s)"), "ns", &run_benchmarks(ROUND_COUNT, cases));
    }
}

pub fn run_threads() {
    /// Builds a case that measures the total throughput of `thread_count` threads, in millions of hits per second.
    fn build_threaded_case<'a>(name: &'a str, thread_count: usize, service: impl SharedService) -> BenchmarkCase<'a> {
        let run_round = move || {
            let barrier = &Barrier::new(thread_count);
            let run = |mut service| {
                move || {
                    let (runtime, mut workload) = (build_runtime(), Workload::new(Keys::Uniform(1)));
                    runtime.block_on(measure_mean_latency(&mut service, &mut workload, 1));
                    barrier.wait();
                    1e3 / runtime.block_on(measure_mean_latency(&mut service, &mut workload, REQUESTS_PER_ROUND * 2))
                }
            };
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..thread_count).map(|_| scope.spawn(run(service.clone()))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).sum()
            })
        };
        BenchmarkCase(name, Box::new(run_round))
    }
    fn compare_thread_counts(name: &str, origin: Origin, service: impl SharedService) {
        let cases =
            vec![build_threaded_case("one thread", 1, service.clone()), build_threaded_case("two threads", 2, service)];
        print_ratios(&format!("One hot key, {name}"), "M/s", &run_benchmarks(ROUND_COUNT, cases));
        assert_eq!(origin.calls().get(), 1, "{name}: unexpected cache miss");
    }
    let [peer_origin, stampede_origin] = [(); 2].map(|()| Origin::standard());
    compare_thread_counts(RESPONSE_CACHE, peer_origin, peers::build_response_cache(peer_origin, NO_LATENCY));
    compare_thread_counts(STAMPEDE, stampede_origin, peers::build_stampede(&Cache::new(), stampede_origin, NO_LATENCY));
}

pub fn run_misses() {
    let build_stampede = |origin| peers::build_stampede(&Cache::new(), origin, NO_LATENCY);
    let workload = &Workload::new(Keys::Uniform(1));
    let with_cookie = &workload.clone().with_headers(&[("cookie", "session=1")]);
    let cases = vec![
        build_baseline_case(with_cookie),
        build_case("hit", workload, ExpectedOutcome::Hits, build_stampede),
        build_case("bypass", with_cookie, ExpectedOutcome::OriginCalls, build_stampede),
    ];
    print_overheads("Bypass of a request with a cookie, compared with a hit", &run_benchmarks(ROUND_COUNT, cases));

    let workload = &Workload::new(Keys::Unique);
    let cases = vec![
        build_baseline_case(workload),
        build_case(HTTP_CACHE, workload, ExpectedOutcome::OriginCalls, |origin| {
            peers::build_http_cache(origin, NO_LATENCY)
        }),
        build_case(RESPONSE_CACHE, workload, ExpectedOutcome::OriginCalls, |origin| {
            peers::build_response_cache(origin, NO_LATENCY)
        }),
        build_case(HITBOX, workload, ExpectedOutcome::OriginCalls, |origin| peers::build_hitbox(origin, NO_LATENCY)),
        build_case(STAMPEDE, workload, ExpectedOutcome::OriginCalls, build_stampede),
    ];
    print_overheads("Miss on a unique key", &run_benchmarks(ROUND_COUNT, cases));
}
