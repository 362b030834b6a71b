//! The `wide` section: hits with other requests, responses and policies, each compared with the default hit.

use std::time::Duration;

use axum::body::Body;
use stampede_tests::Redis;
use tower::Layer;
use tower_stampede::{Cache, Policy, RequestKey, StampedeLayer};

use crate::{
    harness::{BenchmarkCase, ExpectedOutcome, build_http_case, print_overheads, run_benchmarks},
    hits::{REQUESTS_PER_ROUND, build_baseline_case, build_case},
    peers::{self, RESPONSE_CACHE, STAMPEDE},
    workload::{BROWSER_HEADERS, FORWARDING_HEADERS, Keys, Origin, TTL, Workload},
};

const ROUND_COUNT: usize = 11;

fn build_hit_case(name: &str, layer: StampedeLayer, origin: Origin, workload: Workload) -> BenchmarkCase<'_> {
    build_http_case(
        name,
        layer.layer(origin.service::<Body, Body>(Duration::ZERO)),
        origin.calls(),
        workload,
        ExpectedOutcome::Hits,
        REQUESTS_PER_ROUND,
    )
}

pub fn run() {
    let (redis, background_runtime) = (Redis::start(), tokio::runtime::Runtime::new().unwrap());
    let redis_cache = background_runtime.block_on(async {
        let cache = Cache::builder().redis(redis.url(), "bench").build().unwrap();
        cache.connected().await;
        cache
    });
    let purged_cache = Cache::new();
    let purger = purged_cache.clone();
    background_runtime.spawn(async move {
        let mut interval = tokio::time::interval(Duration::from_millis(1));
        for tag in 0..600_000 {
            interval.tick().await;
            purger.invalidate_tag(tag.to_string()).await.unwrap();
        }
    });
    let (default_layer, single_key, default_origin) =
        (|| peers::build_stampede_layer(&Cache::new()), || Workload::new(Keys::Uniform(1)), Origin::standard);
    let many_keys = || Workload::new(Keys::Uniform(10_000));
    let build_layer =
        |cache: &Cache, policy: fn(Policy) -> Policy| StampedeLayer::new(cache).policy(policy(Policy::ttl(TTL)));
    let add_ten_tags = |policy| (0..10).fold(policy, |policy: Policy, tag| policy.tag(format!("tag {tag}")));
    let cases = vec![
        build_baseline_case(&single_key()),
        build_hit_case("plain", default_layer(), default_origin(), single_key()),
        build_hit_case("100 B body", default_layer(), Origin::new(100, &[]), single_key().with_expected_length(100)),
        build_hit_case(
            "1 MiB body",
            default_layer(),
            Origin::new(1 << 20, &[]),
            single_key().with_expected_length(1 << 20),
        ),
        build_hit_case(
            "a browser's 15 headers",
            default_layer(),
            default_origin(),
            single_key().with_headers(BROWSER_HEADERS),
        ),
        build_hit_case(
            "a proxy's 4 more headers",
            default_layer(),
            default_origin(),
            single_key().with_headers(FORWARDING_HEADERS).with_headers(&[("x-amzn-trace-id", "Root=1")]),
        ),
        build_hit_case(
            "Vary",
            default_layer(),
            Origin::new(1024, &[("vary", "accept-encoding, accept-language")]),
            single_key(),
        ),
        build_hit_case(
            "304",
            default_layer(),
            Origin::new(1024, &[("etag", "\"v1\"")]),
            single_key().with_headers(&[("if-none-match", "\"v1\"")]).with_expected_length(0),
        ),
        build_hit_case(
            "range",
            default_layer(),
            default_origin(),
            single_key().with_headers(&[("range", "bytes=0-99")]).with_expected_length(100),
        ),
        build_hit_case(
            "per_user",
            build_layer(&Cache::new(), Policy::per_user),
            default_origin(),
            single_key().with_headers(&[("authorization", "Bearer 0123456789abcdef")]),
        ),
        build_hit_case(
            "RequestKey",
            default_layer().key(RequestKey::new().ignore_query(["utm_*"]).sort_query()),
            default_origin(),
            single_key(),
        ),
        build_hit_case(
            "closure key",
            default_layer().key(|head: &http::request::Parts| Some(head.uri.path().to_owned())),
            default_origin(),
            single_key(),
        ),
        build_hit_case("10 tags", build_layer(&Cache::new(), add_ten_tags), default_origin(), single_key()),
        build_hit_case("Redis attached", peers::build_stampede_layer(&redis_cache), default_origin(), single_key()),
        build_hit_case("10,000 keys", default_layer(), default_origin(), many_keys()),
        build_hit_case(
            "10,000 keys, 10 tags, 1,000 purges per second",
            build_layer(&purged_cache, add_ten_tags),
            default_origin(),
            many_keys(),
        ),
    ];
    print_overheads("Hits by scenario", &run_benchmarks(ROUND_COUNT, cases));
    drop(background_runtime);

    for (title, keys) in
        [("100,000 keys, uniform", Keys::Uniform(100_000)), ("1,000,000 keys, Zipf", Keys::Zipf(1_000_000))]
    {
        let (workload, large_cache) = (&Workload::new(keys), Cache::builder().memory_bytes(4 << 30).build().unwrap());
        let cases = vec![
            build_baseline_case(workload),
            build_case(RESPONSE_CACHE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_response_cache(origin, Duration::ZERO)
            }),
            build_case(STAMPEDE, workload, ExpectedOutcome::Hits, |origin| {
                peers::build_stampede(&large_cache, origin, Duration::ZERO)
            }),
        ];
        print_overheads(&format!("Hit, {title}, all in memory"), &run_benchmarks(ROUND_COUNT, cases));
    }

    let (workload, small_cache) =
        (&Workload::new(Keys::Zipf(1_000_000)), Cache::builder().memory_bytes(64 << 20).build().unwrap());
    let results = run_benchmarks(
        ROUND_COUNT * 3,
        vec![build_case(STAMPEDE, workload, ExpectedOutcome::Any, |origin| {
            peers::build_stampede(&small_cache, origin, Duration::ZERO)
        })],
    );
    let stats = small_cache.stats();
    let hit_ratio = stats.memory_hits as f64 / (stats.memory_hits + stats.misses) as f64;
    println!("\n1,000,000 keys, Zipf, in 64 MiB: {:.0} ns per request, {:.0}% hits", results[0].1, hit_ratio * 100.0);
}
