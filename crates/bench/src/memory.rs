//! Resident memory usage. Each measurement runs in a separate process.

use std::{process::Command, time::Duration};

use axum::{body::Body, extract::Request, response::IntoResponse};
use clap::ValueEnum;
use tower::Layer;
use tower_stampede::{Cache, Tags};

use crate::{
    harness::{HttpService, build_runtime, print_ratios, send_request},
    peers::{self, HITBOX, HTTP_CACHE, RESPONSE_CACHE, STAMPEDE},
    workload::{Keys, Origin, Workload},
};

const ENTRY_COUNT: usize = 100_000;
const UNIQUE_ITEM_COUNT: usize = 1_000_000;
const BUDGET_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum MemoryScenario {
    ResponseCache,
    HttpCache,
    Hitbox,
    #[value(name = "ours")]
    Stampede,
    Urls,
    TagsAndPurges,
    Variants,
    #[value(name = "private-pages")]
    PrivateResponses,
}

fn measure_memory_growth(scenario: MemoryScenario) -> f64 {
    let name = scenario.to_possible_value().unwrap();
    let output = Command::new(std::env::current_exe().unwrap()).args(["hold", name.get_name()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

pub fn run() {
    let caches = [
        (RESPONSE_CACHE, MemoryScenario::ResponseCache),
        (HTTP_CACHE, MemoryScenario::HttpCache),
        (HITBOX, MemoryScenario::Hitbox),
        (STAMPEDE, MemoryScenario::Stampede),
    ];
    print_ratios(
        "Memory per 1 KiB entry",
        "B",
        &caches.map(|(name, scenario)| (name, measure_memory_growth(scenario) / ENTRY_COUNT as f64)),
    );
    let unique_item_scenarios = [
        ("URLs, each read four times", MemoryScenario::Urls),
        ("URLs with tags, and purges", MemoryScenario::TagsAndPurges),
        ("Vary values", MemoryScenario::Variants),
        ("private responses", MemoryScenario::PrivateResponses),
    ];
    let mut results = vec![("memory_bytes", (BUDGET_BYTES >> 20) as f64)];
    results.extend(
        unique_item_scenarios.map(|(name, scenario)| (name, measure_memory_growth(scenario) / f64::from(1 << 20))),
    );
    print_ratios("Resident memory growth with 1,000,000 unique items", "MiB", &results);
}

/// Runs `scenario`, and prints the growth of the resident set in bytes.
pub fn print_memory_growth(scenario: MemoryScenario) {
    let (mut origin, latency) = (Origin::standard(), Duration::ZERO);
    origin.copies_body = true;
    let get_resident_bytes = || memory_stats::memory_stats().unwrap().physical_mem;
    let before = get_resident_bytes();
    let report = || println!("{}", get_resident_bytes().saturating_sub(before));
    build_runtime().block_on(async {
        match scenario {
            MemoryScenario::ResponseCache => {
                fill_cache(peers::build_response_cache(origin, latency), origin, report).await
            }
            MemoryScenario::HttpCache => fill_cache(peers::build_http_cache(origin, latency), origin, report).await,
            MemoryScenario::Hitbox => fill_cache(peers::build_hitbox(origin, latency), origin, report).await,
            MemoryScenario::Stampede => {
                fill_cache(peers::build_stampede(&Cache::new(), origin, latency), origin, report).await
            }
            _ => send_unique_items(scenario, origin, report).await,
        }
    });
}

/// Stores each entry, and reads it once.
async fn fill_cache(mut service: impl HttpService, origin: Origin, report: impl FnOnce()) {
    let workload = Workload::new(Keys::Uniform(ENTRY_COUNT));
    for request in workload.iter_requests().chain(workload.iter_requests()) {
        send_request(&mut service, request).await;
    }
    assert_eq!(origin.calls().get(), ENTRY_COUNT);
    report();
}

async fn send_unique_items(scenario: MemoryScenario, origin: Origin, report: impl FnOnce()) {
    let (cache, workload) = (Cache::builder().memory_bytes(BUDGET_BYTES).build().unwrap(), Workload::new(Keys::Unique));
    let mut service =
        peers::build_stampede_layer(&cache).layer(tower::service_fn(move |request: Request<Body>| async move {
            Ok::<_, std::convert::Infallible>(match scenario {
                MemoryScenario::TagsAndPurges => (Tags::new([request.uri().path()]), origin.respond()).into_response(),
                MemoryScenario::Variants => ([("vary", "x-variant")], origin.respond()).into_response(),
                MemoryScenario::PrivateResponses => ([("cache-control", "private")], origin.respond()).into_response(),
                _ => origin.respond(),
            })
        }));
    for index in 0..UNIQUE_ITEM_COUNT {
        for _ in 0..if scenario == MemoryScenario::Urls { 4 } else { 1 } {
            let mut request =
                workload.build_request(if scenario == MemoryScenario::Variants { index % 1000 } else { index });
            request.headers_mut().insert("x-variant", index.into());
            send_request(&mut service, request).await;
        }
        if scenario == MemoryScenario::TagsAndPurges {
            cache.invalidate_tag(index.to_string()).await.unwrap();
        }
    }
    assert_eq!(origin.calls().get(), UNIQUE_ITEM_COUNT);
    assert_eq!(
        tokio::runtime::Handle::current().metrics().num_alive_tasks(),
        0,
        "tasks are still alive after the last request"
    );
    report();
}
