//! `catalog homepage`: a slow page under steady load, and many keys that expire together.
//!
//! Requests call the router in process, so that no CPU time is spent on sockets.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::ensure;
use axum::{
    Json, Router,
    body::Body,
    extract::{Path, Request},
    routing::get,
};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_stampede::{Cache, Policy, StampedeLayer};

use crate::shop::{Db, Error, Row, home::SOURCES};

#[derive(clap::Args)]
pub struct Options {
    /// Requests per second.
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(100..=200_000))]
    rate: u32,
    /// The TTL. Each run lasts three TTLs.
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// The upstream delay that is added to the page, spread over its ten sources.
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = humantime::parse_duration)]
    delay: Duration,
    /// The number of keys that the jitter comparison warms.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    keys: u32,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { rate, ttl, delay, keys } = options;
    ensure!(
        (1..=60).contains(&ttl.as_secs()) && delay <= ttl / 2,
        "--ttl must be from 1s to 60s, and at least twice --delay"
    );
    let directory = tempfile::tempdir()?;
    let db = Db::open(&directory.path().join("catalog.db")).await?;

    println!(
        "A page of ten queries plus {delay:?} of added upstream delay. TTL {ttl:?}, {rate} requests per second, in process."
    );
    println!("Counts start after the first fill.\n");
    println!(
        "{:<28}{:>11}{:>10}{:>9}{:>15}{:>10}{:>9}",
        "", "requests/s", "waited", "errors", "longest wait", "computed", "per TTL"
    );
    for (label, beta) in [("coalescing alone", 0.0), ("coalescing + early refresh", 1.0)] {
        let cache = Cache::new();
        let app = build_slow_page_router(&db, delay)
            .layer(StampedeLayer::new(&cache).policy(Policy::ttl(ttl).jitter(1.0..=1.0).early_refresh(beta)));
        app.clone().oneshot(Request::get("/").body(Body::empty())?).await?;
        let report = run_constant_load(label, &app, &cache, rate, ttl * 3, |_| "/".into()).await?;
        let (origin_calls, max_wait_ms) = (report.origin_calls, report.counters.max_wait_ms.load(Relaxed));
        let (waited, errors) = (report.counters.waited.load(Relaxed), report.counters.errors.load(Relaxed));
        println!(
            "{label:<28}{:>11.0}{waited:>10}{errors:>9}{max_wait_ms:>12} ms{origin_calls:>10}{:>9.1}",
            report.rate,
            origin_calls as f64 / 3.0
        );
    }

    println!("\n{keys} keys warmed at once, then read round-robin until after they expire.\n");
    println!("{:<28}{:>11}{:>26}", "", "requests/s", "peak origin calls in 1 s");
    for (label, jitter) in [("no jitter", 1.0..=1.0), ("jitter 0.8..=1.2", 0.8..=1.2)] {
        let cache = Cache::new();
        let app = build_price_router(&db)
            .layer(StampedeLayer::new(&cache).policy(Policy::ttl(ttl).jitter(jitter).early_refresh(0.0)));
        let warm_key = |key| {
            Request::get(format!("/{key}"))
                .body(Body::empty())
                .map(|request| tokio::spawn(app.clone().oneshot(request)))
        };
        futures_util::future::try_join_all((0..keys).map(warm_key).collect::<Result<Vec<_>, _>>()?).await?;
        let report = run_constant_load(label, &app, &cache, rate, ttl.mul_f64(1.4), |index| {
            format!("/{}", index % u64::from(keys))
        })
        .await?;
        println!("{label:<28}{:>11.0}{:>26}", report.rate, report.peak_origin_calls);
    }
    Ok(())
}

fn build_slow_page_router(db: &Db, delay: Duration) -> Router {
    let db = db.clone();
    let page = async move || {
        let mut page = Row::new();
        for source in &SOURCES {
            sleep(delay / SOURCES.len() as u32).await;
            page.insert(source.name.into(), db.query(source.sql, []).await?.into());
        }
        Ok::<_, Error>(Json(page))
    };
    Router::new().route("/", get(page))
}

fn build_price_router(db: &Db) -> Router {
    let db = db.clone();
    let price = async move |Path(key): Path<u32>| {
        db.query("SELECT price_cents FROM products WHERE id = 1 + ? % 120", [key]).await.map(Json)
    };
    Router::new().route("/{key}", get(price))
}

#[derive(Default)]
struct RequestCounters {
    completed: AtomicU64,
    /// Requests that were not cache hits, and therefore waited for the origin.
    waited: AtomicU64,
    errors: AtomicU64,
    max_wait_ms: AtomicU64,
}

struct LoadReport {
    counters: Arc<RequestCounters>,
    rate: f64,
    origin_calls: u64,
    /// The maximum number of origin calls in any one-second window.
    peak_origin_calls: u64,
}

/// Sends `rate` requests per second for `duration`, open loop: the schedule does not wait for responses.
async fn run_constant_load(
    label: &str,
    app: &Router,
    cache: &Cache,
    rate: u32,
    duration: Duration,
    build_path: impl Fn(u64) -> String,
) -> anyhow::Result<LoadReport> {
    const SAMPLES_PER_SECOND: usize = 10;
    let (app, counters, started_at) = (app.clone().with_state(()), Arc::<RequestCounters>::default(), Instant::now());
    let (mut sent_count, mut samples) = (0, vec![cache.stats().origin_calls]);
    while started_at.elapsed() < duration {
        let scheduled_count = (started_at.elapsed().as_secs_f64() * f64::from(rate)) as u64;
        let batch = sent_count..scheduled_count.min(sent_count + u64::from(rate) / 10);
        sent_count = batch.end;
        for index in batch {
            let mut request = Box::pin(send_and_record(
                app.clone(),
                Request::get(build_path(index)).body(Body::empty())?,
                Arc::clone(&counters),
            ));
            // A hit completes on the first poll, so only pending requests are spawned.
            if (&mut request).now_or_never().is_none() {
                tokio::spawn(request);
            }
        }
        if started_at.elapsed().as_secs_f64() * SAMPLES_PER_SECOND as f64 >= samples.len() as f64 {
            samples.push(cache.stats().origin_calls);
            print_progress(&format!("{label}: {:.0?} of {duration:.0?}, {sent_count} requests", started_at.elapsed()));
        }
        sleep(Duration::from_millis(1)).await;
    }
    let (rate, origin_calls) =
        (sent_count as f64 / started_at.elapsed().as_secs_f64(), cache.stats().origin_calls - samples[0]);
    while counters.completed.load(Relaxed) < sent_count {
        sleep(Duration::from_millis(10)).await;
    }
    print_progress("");
    let peak_origin_calls =
        samples.array_windows::<{ SAMPLES_PER_SECOND + 1 }>().map(|[first, .., last]| last - first).max();
    Ok(LoadReport { counters, rate, origin_calls, peak_origin_calls: peak_origin_calls.unwrap_or(origin_calls) })
}

async fn send_and_record(app: Router, request: Request, counters: Arc<RequestCounters>) {
    let started_at = Instant::now();
    let Ok(response) = app.oneshot(request).await;
    if !response.headers().get("cache-status").is_some_and(|status| status.as_bytes().starts_with(b"stampede; hit")) {
        counters.waited.fetch_add(1, Relaxed);
        counters.max_wait_ms.fetch_max(started_at.elapsed().as_millis() as u64, Relaxed);
    }
    counters.errors.fetch_add(u64::from(!response.status().is_success()), Relaxed);
    counters.completed.fetch_add(1, Relaxed);
}

/// Overwrites the current line if stderr is a terminal. Otherwise prints every 50th update.
fn print_progress(text: &str) {
    static UPDATE_COUNT: AtomicU64 = AtomicU64::new(0);
    if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
        eprint!("\r\x1b[K{text}");
    } else if UPDATE_COUNT.fetch_add(1, Relaxed) % 50 == 49 && !text.is_empty() {
        eprintln!("  {text}");
    }
}
