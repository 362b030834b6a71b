//! The benchmark harness: runs cases in interleaved rounds and reports their medians.

use std::time::{Duration, Instant};

use axum::extract::Request;
use http_body_util::BodyExt;
use tokio::runtime::Runtime;
use tower::{Service, ServiceExt};

use crate::workload::{CallCounter, Workload};

/// Requests are built in batches of this size, outside the timed section.
const BATCH_SIZE: usize = 64;

/// A case's name, and a closure that runs one round and returns its measurement.
pub struct BenchmarkCase<'a>(pub &'a str, pub Box<dyn FnMut() -> f64 + 'a>);

/// Runs the cases round-robin, so that system noise affects them equally, and returns the median of each.
pub fn run_benchmarks<'a>(round_count: usize, mut cases: Vec<BenchmarkCase<'a>>) -> Vec<(&'a str, f64)> {
    let mut results = vec![Vec::new(); cases.len()];
    for round in 0..=round_count {
        for (BenchmarkCase(_, run), results) in cases.iter_mut().zip(&mut results) {
            let measurement = run();
            // Round 0 is a warm-up, and its result is discarded.
            if round > 0 {
                results.push(measurement);
            }
        }
    }
    cases.iter().zip(results).map(|(case, results)| (case.0, compute_percentile(results, 50))).collect()
}

pub fn compute_percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100) - 1]
}

/// Prints each case's overhead over `results[0]`, and its ratio to the overhead of `results[1]`.
pub fn print_overheads(title: &str, results: &[(&str, f64)]) {
    let (baseline, reference) = (results[0].1, results[1]);
    println!("\n{title}\n  {:<44}{baseline:>10.0} ns", results[0].0);
    for (name, latency) in &results[1..] {
        println!(
            "  {name:<44}{:>+10.0} ns{:>8.2}x",
            latency - baseline,
            (latency - baseline) / (reference.1 - baseline)
        );
    }
}

/// Prints each result as a ratio to the first.
pub fn print_ratios(title: &str, unit: &str, results: &[(&str, f64)]) {
    println!("\n{title}");
    for (name, value) in results {
        println!("  {name:<44}{value:>10.1} {unit}{:>8.2}x", value / results[0].1);
    }
}

pub fn build_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Any HTTP service under test.
pub trait HttpService: Service<Request, Response = http::Response<Self::Body>, Error: std::fmt::Debug> {
    type Body: http_body::Body<Data = bytes::Bytes>;
}

impl<S, B> HttpService for S
where
    S: Service<Request, Response = http::Response<B>, Error: std::fmt::Debug>,
    B: http_body::Body<Data = bytes::Bytes>,
{
    type Body = B;
}

/// An HTTP service that can be cloned into spawned tasks.
pub trait SharedService:
    HttpService<Future: Send, Error: Send, Body: Send + http_body::Body<Error: Send>> + Clone + Send + 'static
{
}

impl<S: HttpService<Future: Send, Error: Send, Body: Send + http_body::Body<Error: Send>> + Clone + Send + 'static>
    SharedService for S
{
}

/// Sends one request, reads the response body and returns its length.
#[inline]
pub async fn send_request(service: &mut impl HttpService, request: Request) -> usize {
    let response = service.ready().await.unwrap().call(request).await.unwrap();
    let (mut body, mut length) = (std::pin::pin!(std::hint::black_box(response).into_body()), 0);
    while let Some(frame) = body.frame().await {
        length += frame.ok().unwrap().data_ref().map_or(0, |data| data.len());
    }
    length
}

/// Returns the mean latency of the workload's next `request_count` requests, in nanoseconds.
pub async fn measure_mean_latency(
    service: &mut impl HttpService,
    workload: &mut Workload,
    request_count: usize,
) -> f64 {
    let (mut total, mut batch) = (Duration::ZERO, Vec::with_capacity(BATCH_SIZE));
    for _ in 0..request_count.div_ceil(BATCH_SIZE) {
        batch.extend(std::iter::repeat_with(|| workload.next_request()).take(BATCH_SIZE));
        let started_at = Instant::now();
        for request in batch.drain(..) {
            assert_eq!(send_request(service, request).await, workload.expected_length);
        }
        total += started_at.elapsed();
    }
    total.as_nanos() as f64 / request_count.next_multiple_of(BATCH_SIZE) as f64
}

/// The expected cache outcome of the timed requests.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpectedOutcome {
    Hits,
    OriginCalls,
    Any,
}

/// Runs `future` in a task, as a server runs requests. Waking the future of `block_on` takes a system call.
pub fn run_in_task<T: Send + 'static>(runtime: &Runtime, future: impl Future<Output = T> + Send + 'static) -> T {
    runtime.block_on(runtime.spawn(future)).unwrap()
}

/// Builds a case whose round sends `request_count` requests, and checks `expected` against the origin's call count.
pub fn build_http_case(
    name: &str,
    mut service: impl SharedService,
    calls: CallCounter,
    mut workload: Workload,
    expected: ExpectedOutcome,
    request_count: usize,
) -> BenchmarkCase<'_> {
    let runtime = build_runtime();
    if expected == ExpectedOutcome::Hits {
        let key_count = workload.iter_requests().len();
        runtime.block_on(async {
            for request in workload.iter_requests() {
                send_request(&mut service, request).await;
            }
            // Warm up caches that track access frequency.
            measure_mean_latency(&mut service, &mut workload, 4 * key_count).await;
        });
    }
    let mut state = Some((service, workload));
    let run_round = move || {
        let (calls_before, (mut service, mut workload)) = (calls.get(), state.take().unwrap());
        let latency;
        (latency, state) = run_in_task(&runtime, async move {
            (measure_mean_latency(&mut service, &mut workload, request_count).await, Some((service, workload)))
        });
        match expected {
            ExpectedOutcome::Hits => assert_eq!(calls.get() - calls_before, 0, "{name}: unexpected cache miss"),
            ExpectedOutcome::OriginCalls => assert_eq!(
                calls.get() - calls_before,
                request_count.next_multiple_of(BATCH_SIZE),
                "{name}: expected one origin call per request"
            ),
            ExpectedOutcome::Any => {}
        }
        latency
    };
    BenchmarkCase(name, Box::new(run_round))
}
