//! Open-loop load on a cold cache, whose origin shares a connection pool with an uncached route.
//!
//! The clock is paused, so the results depend on queueing alone and not on the machine.

use std::{ops::Range, time::Duration};

use axum::{Router, body::Body, extract::Request, routing::get};
use http_body_util::BodyExt;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tower::{Layer, ServiceExt, limit::ConcurrencyLimit};
use tower_stampede::Cache;

use crate::{
    harness::{SharedService, compute_percentile, run_in_task},
    peers::{self, HITBOX, HTTP_CACHE, STAMPEDE},
    pool::Pool,
    workload::{Keys, Origin, Workload},
};

const KEY_COUNT: usize = 50_000;
const UNCACHED_RATE: u64 = 50;
const TARGET_LATENCY: Duration = Duration::from_secs(1);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// A pool size or concurrency limit that no scenario reaches.
const UNLIMITED: usize = 1 << 20;

const ROUTE_NAMES: [&str; 8] = ["products", "brands", "offers", "reviews", "sellers", "stores", "articles", "videos"];

#[derive(Clone, Copy)]
struct Scenario {
    /// Requests per second to the cached routes.
    rate: u64,
    duration_ms: u64,
    /// With `None`, every key is unique.
    zipf_exponent: Option<f64>,
    /// The number of cached routes that the keys are distributed over.
    route_count: usize,
    pool_size: usize,
    latency_ms: u64,
    /// The standard deviation of the latency's logarithm.
    latency_sigma: f64,
    /// Multiplies the latency after half of `duration_ms`.
    slowdown_factor: u32,
}

const STANDARD: Scenario = Scenario {
    rate: 8000,
    duration_ms: 20_000,
    zipf_exponent: Some(1.0),
    route_count: 1,
    pool_size: 16,
    latency_ms: 20,
    latency_sigma: 0.0,
    slowdown_factor: 1,
};

const VARIATIONS: [(&str, Scenario); 11] = [
    ("pool of 4", Scenario { pool_size: 4, ..STANDARD }),
    ("pool of 64", Scenario { pool_size: 64, ..STANDARD }),
    ("2 ms", Scenario { latency_ms: 2, ..STANDARD }),
    ("200 ms", Scenario { latency_ms: 200, ..STANDARD }),
    ("200 ms, pool of 64", Scenario { latency_ms: 200, pool_size: 64, ..STANDARD }),
    ("Zipf exponent 0.8", Scenario { zipf_exponent: Some(0.8), ..STANDARD }),
    ("Zipf exponent 1.2", Scenario { zipf_exponent: Some(1.2), ..STANDARD }),
    ("log-normal latency, sigma 1", Scenario { latency_sigma: 1.0, ..STANDARD }),
    ("latency triples after 10 s", Scenario { slowdown_factor: 3, ..STANDARD }),
    ("8 routes", Scenario { route_count: 8, ..STANDARD }),
    (
        "8 routes, 1,500 unique keys/s for 120 s",
        Scenario { route_count: 8, zipf_exponent: None, rate: 1500, duration_ms: 120_000, ..STANDARD },
    ),
];

/// 5,000 concurrent calls.
const HEALTHY: Scenario =
    Scenario { rate: 10_000, zipf_exponent: None, pool_size: UNLIMITED, latency_ms: 500, ..STANDARD };

const HEALTHY_VARIATIONS: [(&str, Scenario); 3] = [
    ("constant latency", HEALTHY),
    ("log-normal latency, sigma 1", Scenario { latency_sigma: 1.0, ..HEALTHY }),
    ("latency triples after 10 s", Scenario { slowdown_factor: 3, ..HEALTHY }),
];

const FAST_ROUTE_RATE: u64 = 1000;
const FAST_ROUTE_LATENCY: Duration = Duration::from_millis(2);

impl Scenario {
    /// Creates the pool, and schedules its slowdown.
    fn start_pool(self) -> &'static Pool {
        let pool = Pool::new(self.pool_size, Duration::from_millis(self.latency_ms), self.latency_sigma);
        let pool = &*Box::leak(Box::new(pool));
        tokio::spawn(async move {
            sleep(Duration::from_millis(self.duration_ms / 2)).await;
            pool.multiply_latency(self.slowdown_factor);
        });
        pool
    }

    /// Returns a function from a request's index to the request. `Keys::Zipf` is approximate and has a fixed exponent.
    fn build_request_generator(self) -> impl FnMut(u64) -> Request {
        let accumulate_weights = |exponent: f64| {
            let add_weight = |sum: &mut f64, rank| {
                *sum += (rank as f64).powf(-exponent);
                Some(*sum)
            };
            (1..=KEY_COUNT).scan(0.0, add_weight).collect::<Vec<_>>()
        };
        let (cumulative_weights, mut rng) = (self.zipf_exponent.map(accumulate_weights), fastrand::Rng::with_seed(1));
        let workload = Workload::new(Keys::Unique);
        move |index| {
            let key = cumulative_weights.as_ref().map_or(index as usize, |weights| {
                let sample = rng.f64() * weights[KEY_COUNT - 1];
                weights.partition_point(|&weight| weight < sample)
            });
            let mut request = workload.build_request(key);
            *request.uri_mut() = format!("/api/{}/{key}", ROUTE_NAMES[key % self.route_count]).parse().unwrap();
            request
        }
    }
}

/// Returns the indices of the requests that are sent in the millisecond `elapsed_ms`.
fn list_due_requests(rate: u64, elapsed_ms: u64) -> Range<u64> {
    elapsed_ms * rate / 1000..(elapsed_ms + 1) * rate / 1000
}

/// Returns whether the response is successful and complete.
async fn fetch_response(service: impl SharedService, request: Request) -> bool {
    let Ok(response) = service.oneshot(request).await else { return false };
    response.status().is_success() && response.into_body().collect().await.is_ok()
}

/// The task returns the latency of `request`, or `Duration::MAX` if it fails or is dropped after `client_timeout`.
fn spawn_client(
    client_timeout: Duration,
    request: impl Future<Output = bool> + Send + 'static,
) -> JoinHandle<Duration> {
    tokio::spawn(async move {
        let started_at = Instant::now();
        if timeout(client_timeout, request).await == Ok(true) { started_at.elapsed() } else { Duration::MAX }
    })
}

/// Awaits the tasks in order. `try_join_all` takes quadratic time under tokio's cooperative scheduling.
async fn collect_latencies(clients: Vec<JoinHandle<Duration>>) -> Vec<Duration> {
    let mut latencies = Vec::with_capacity(clients.len());
    for client in clients {
        latencies.push(client.await.unwrap());
    }
    latencies
}

fn compute_timely_percent(latencies: &[Duration]) -> f64 {
    latencies.iter().filter(|&&latency| latency <= TARGET_LATENCY).count() as f64 * 100.0 / latencies.len() as f64
}

fn format_p99(latencies: &[Duration]) -> String {
    let p99 = compute_percentile(latencies.iter().map(Duration::as_secs_f64).collect(), 99);
    if p99 < Duration::MAX.as_secs_f64() { format!("{:.0} ms", p99 * 1e3) } else { "timeout".into() }
}

fn run_with_paused_clock(future: impl Future<Output = ()> + Send + 'static) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    run_in_task(&runtime, future);
}

/// Prints one row. `build_service` also returns the cache, if it is tower-stampede's.
fn measure_cold_start<S: SharedService>(
    name: &'static str,
    scenario: Scenario,
    build_service: impl FnOnce(Origin) -> (S, Option<Cache>) + Send + 'static,
) {
    run_with_paused_clock(async move {
        let (pool, mut build_request) = (scenario.start_pool(), scenario.build_request_generator());
        let (service, cache) = build_service(Origin::standard().with_pool(pool));
        let (mut cached, mut uncached) = (Vec::new(), Vec::new());
        for elapsed_ms in 0..scenario.duration_ms {
            for index in list_due_requests(scenario.rate, elapsed_ms) {
                cached.push(spawn_client(CLIENT_TIMEOUT, fetch_response(service.clone(), build_request(index))));
            }
            for _ in list_due_requests(UNCACHED_RATE, elapsed_ms) {
                uncached.push(spawn_client(CLIENT_TIMEOUT, async {
                    pool.run_query().await;
                    true
                }));
            }
            sleep(Duration::from_millis(1)).await;
        }
        let (cached, uncached) = (collect_latencies(cached).await, collect_latencies(uncached).await);
        println!(
            "  {name:<44}{:>8.1}%{:>9.1}%{:>14}{:>12}{:>10}",
            compute_timely_percent(&cached),
            compute_timely_percent(&uncached),
            format_p99(&uncached),
            pool.peak_call_count(),
            cache.map_or(0, |cache| cache.stats().origin.refusals),
        );
    });
}

/// With a `limit` of `None`, the cache has its default settings.
fn measure_stampede(name: &'static str, scenario: Scenario, limit: Option<usize>) {
    measure_cold_start(name, scenario, move |origin| {
        let cache = limit.map_or_else(Cache::new, build_cache_with_limit);
        (peers::build_stampede(&cache, origin, Duration::ZERO), Some(cache))
    });
}

fn build_cache_with_limit(limit: usize) -> Cache {
    Cache::builder().origin_concurrency(limit).build().unwrap()
}

/// Prints one row for a slow route with spare capacity, beside a fast route on the same cache.
fn measure_healthy_origin(name: &'static str, scenario: Scenario) {
    // Clients stay until they are answered, so that a timeout cannot hide a refusal.
    const LONG_TIMEOUT: Duration = Duration::from_mins(1);
    run_with_paused_clock(async move {
        let (cache, origin, pool) = (Cache::new(), Origin::standard(), scenario.start_pool());
        let router = Router::new()
            .route_service(peers::ROUTE, origin.with_pool(pool).service::<Body, Body>(Duration::ZERO))
            .route(
                "/fast/{id}",
                get(async move || {
                    sleep(FAST_ROUTE_LATENCY).await;
                    origin.respond()
                }),
            )
            .layer(peers::build_stampede_layer(&cache));
        let mut build_request = scenario.build_request_generator();
        let (mut slow, mut fast, mut settled_ms) = (Vec::new(), Vec::new(), 0);
        for elapsed_ms in 0..scenario.duration_ms {
            for index in list_due_requests(scenario.rate, elapsed_ms) {
                slow.push(spawn_client(LONG_TIMEOUT, fetch_response(router.clone(), build_request(index))));
            }
            for index in list_due_requests(FAST_ROUTE_RATE, elapsed_ms) {
                let request = Request::get(format!("/fast/{index}")).body(Body::empty()).unwrap();
                fast.push(spawn_client(LONG_TIMEOUT, fetch_response(router.clone(), request)));
            }
            sleep(Duration::from_millis(1)).await;
            if cache.stats().origin.queue_length > 0 {
                settled_ms = elapsed_ms + 1;
            }
        }
        let (slow, fast) = (collect_latencies(slow).await, collect_latencies(fast).await);
        // After a slowdown, the settling time counts from the slowdown and is in units of the new latency.
        let start_ms = if scenario.slowdown_factor > 1 { scenario.duration_ms / 2 } else { 0 };
        let latency_ms = scenario.latency_ms * u64::from(scenario.slowdown_factor);
        println!(
            "  {name:<44}{:>19.1}{:>14}{:>12}{:>10}{:>8}",
            settled_ms.saturating_sub(start_ms) as f64 / latency_ms as f64,
            format_p99(&fast),
            pool.peak_call_count(),
            cache.stats().origin.refusals,
            slow.iter().chain(&fast).filter(|&&latency| latency == Duration::MAX).count(),
        );
    });
}

fn print_header(title: &str) {
    println!(
        "\n{title}\n  {:<44}{:>9}{:>10}{:>14}{:>12}{:>10}",
        "answered within 1 s", "cached", "uncached", "uncached p99", "peak calls", "refusals"
    );
}

pub fn run() {
    print_header("Cold start: 8,000 requests/s over 50,000 Zipf keys for 20 s, pool of 16 at 20 ms");
    measure_cold_start(HITBOX, STANDARD, |origin| (peers::build_hitbox(origin, Duration::ZERO), None));
    measure_cold_start(HTTP_CACHE, STANDARD, |origin| (peers::build_http_cache(origin, Duration::ZERO), None));
    measure_stampede("tower-stampede, no limit", STANDARD, Some(UNLIMITED));
    measure_cold_start("tower-stampede, tower's ConcurrencyLimit", STANDARD, |origin| {
        let cache = build_cache_with_limit(UNLIMITED);
        let limited = ConcurrencyLimit::new(origin.service::<Body, Body>(Duration::ZERO), STANDARD.pool_size);
        (peers::build_stampede_layer(&cache).layer(limited), Some(cache))
    });
    measure_stampede("tower-stampede, origin_concurrency(16)", STANDARD, Some(STANDARD.pool_size));
    measure_stampede(STAMPEDE, STANDARD, None);

    print_header("Variations, with default settings");
    for (name, scenario) in VARIATIONS {
        measure_stampede(name, scenario, None);
    }
    print_header("Variations, with origin_concurrency set to the pool size");
    for (name, scenario) in VARIATIONS {
        measure_stampede(name, scenario, Some(scenario.pool_size));
    }

    println!(
        "\nHealthy origin: 10,000 unique keys/s at 500 ms, beside a fast route\n  {:<44}{:>19}{:>14}{:>12}{:>10}{:>8}",
        "", "latencies to settle", "fast p99", "peak calls", "refusals", "failed"
    );
    for (name, scenario) in HEALTHY_VARIATIONS {
        measure_healthy_origin(name, scenario);
    }
}
