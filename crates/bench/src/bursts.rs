//! Bursts of concurrent requests for one cold key, in process.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::runtime::Runtime;
use tower_stampede::Cache;

use crate::{
    harness::{BenchmarkCase, SharedService, compute_percentile, print_ratios, run_benchmarks, send_request},
    peers::{self, HITBOX, HTTP_CACHE, STAMPEDE},
    workload::{Keys, Origin, Workload},
};

pub const ORIGIN_LATENCY: Duration = Duration::from_millis(20);

fn build_burst_case<'a, S: SharedService>(
    name: &'a str,
    runtime: &'a Runtime,
    waiter_count: usize,
    service: impl FnOnce(Origin) -> S,
) -> BenchmarkCase<'a> {
    let (origin, mut workload) = (Origin::standard(), Workload::new(Keys::Unique));
    let service = service(origin);
    let run_round = move || {
        let (key, calls_before) = (workload.next_key(), origin.calls().get());
        let requests: Vec<_> = (0..waiter_count).map(|_| (service.clone(), workload.build_request(key))).collect();
        let started_at = Instant::now();
        let spawn_request = |(mut service, request)| {
            runtime.spawn(async move {
                assert_eq!(send_request(&mut service, request).await, 1024);
                started_at.elapsed().as_secs_f64() * 1e3
            })
        };
        let latencies = runtime.block_on(try_join_all(requests.into_iter().map(spawn_request))).unwrap();
        assert!(
            name != STAMPEDE || origin.calls().get() - calls_before == 1,
            "{name}: expected exactly 1 origin call per burst"
        );
        compute_percentile(latencies, 99)
    };
    BenchmarkCase(name, Box::new(run_round))
}

pub fn run() {
    let runtime = &Runtime::new().unwrap();
    for waiter_count in [2500, 25_000] {
        let cases = vec![
            build_burst_case(HITBOX, runtime, waiter_count, |origin| peers::build_hitbox(origin, ORIGIN_LATENCY)),
            build_burst_case(HTTP_CACHE, runtime, waiter_count, |origin| {
                peers::build_http_cache(origin, ORIGIN_LATENCY)
            }),
            build_burst_case(STAMPEDE, runtime, waiter_count, |origin| {
                peers::build_stampede(&Cache::new(), origin, ORIGIN_LATENCY)
            }),
        ];
        print_ratios(
            &format!("Cold burst of {waiter_count}, 20 ms origin, in process: p99"),
            "ms",
            &run_benchmarks(15, cases),
        );
    }
}
