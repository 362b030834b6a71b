//! `catalog flush`: constant load over many keys while the cache loses its entries, beside an uncached route.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    load_generator::{Client, Outcome},
    redis_server::RedisServer,
    server_group::ServerGroup,
};

const TARGET_LATENCY: Duration = Duration::from_secs(1);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

/// Requests per second to the uncached route.
const UNCACHED_RATE: u32 = 50;

/// Exceeds every seeded price, so that each listing includes all products and has the same cost.
const MIN_PRICE_FILTER: u32 = 100_000;

#[derive(clap::Args)]
pub struct Options {
    /// Requests per second to the cached route.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..=10_000))]
    rate: u32,
    /// The number of distinct URLs, which are requested with a Zipf distribution.
    #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    keys: u32,
    /// The duration of each of the three phases. The default exceeds the cache's `memory_ttl` of 15 s.
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = humantime::parse_duration)]
    phase: Duration,
    /// The number of server processes that the requests are distributed over.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=8))]
    nodes: u8,
    /// A fixed limit on each process's concurrent origin calls, instead of the adaptive limit.
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    origin_concurrency: Option<u32>,
    /// Fails if, in any phase, a smaller percentage of the uncached requests is answered within 1 s.
    #[arg(long, value_name = "PERCENT", default_value_t = 99, value_parser = clap::value_parser!(u8).range(..=100))]
    min_uncached_percent: u8,
}

#[derive(Clone, Copy)]
enum Phase {
    ColdStart,
    Clear,
    RedisRestart,
}

impl Phase {
    const ALL: [Self; 3] = [Self::ColdStart, Self::Clear, Self::RedisRestart];

    fn label(self) -> &'static str {
        match self {
            Self::ColdStart => "cold start",
            Self::Clear => "clear()",
            Self::RedisRestart => "Redis restart",
        }
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { rate, keys, phase: phase_duration, nodes, origin_concurrency, min_uncached_percent } = options;
    ensure!((1..=60).contains(&phase_duration.as_secs()), "--phase must be from 1s to 60s");
    let (directory, mut redis) = (tempfile::tempdir()?, RedisServer::start().await?);
    let (url, limit) = (redis.url(), origin_concurrency.map(|limit| limit.to_string()));
    let mut flags = vec!["--redis", &url];
    flags.extend(limit.iter().flat_map(|limit| ["--origin-concurrency", limit]));
    let servers = ServerGroup::start(nodes, &directory.path().join("catalog.db"), &flags).await?;
    servers.wait_for_redis().await?;

    println!("{rate} requests per second over {keys} keys, and {UNCACHED_RATE} to an uncached route.");
    println!("{nodes} process(es), one Redis, {phase_duration:?} per phase. Request timeout: {CLIENT_TIMEOUT:?}.\n");
    let (mut rng, started_at) = (fastrand::Rng::with_seed(1), Instant::now());
    let build_listing_path = move |_| {
        let key = f64::from(keys + 1).powf(rng.f64()) as u32;
        format!("/api/products?sort=rating&max_price_cents={}", MIN_PRICE_FILTER + key)
    };
    let build_stock_path = |index| format!("/api/products/{}/stock", 1 + index % 120);
    let (cached, uncached, origin) = tokio::try_join!(
        run_constant_load(servers.addresses(), rate, started_at, phase_duration, build_listing_path),
        run_constant_load(servers.addresses(), UNCACHED_RATE, started_at, phase_duration, build_stock_path),
        run_phases(&servers, &mut redis, started_at, phase_duration),
    )?;

    println!(
        "{:<16}{:>19}{:>21}{:>12}{:>10}{:>9}{:>8}",
        "", "cached % in 1 s", "uncached % in 1 s", "peak calls", "refusals", "queries", "errors"
    );
    for (index, phase) in Phase::ALL.into_iter().enumerate() {
        let OriginReport { peak_in_flight, refusal_count, query_count } = origin[index];
        println!(
            "{:<16}{:>19.1}{:>21.1}{peak_in_flight:>12}{refusal_count:>10}{query_count:>9}{:>8}",
            phase.label(),
            cached[index].timely_percent,
            uncached[index].timely_percent,
            cached[index].error_count + uncached[index].error_count,
        );
    }
    for (phase, LoadReport { timely_percent, .. }) in Phase::ALL.into_iter().zip(uncached) {
        ensure!(
            timely_percent >= f64::from(min_uncached_percent),
            "{}: {timely_percent:.1}% of the uncached requests were answered within {TARGET_LATENCY:?}, \
             expected at least {min_uncached_percent}%",
            phase.label()
        );
    }
    servers.wait_for_redis().await.context("after the Redis restart")?;
    servers.stop().await
}

/// Totals over all processes, for one phase.
struct OriginReport {
    peak_in_flight: u64,
    refusal_count: u64,
    query_count: u64,
}

/// Starts each phase on schedule, and samples the servers' stats during it.
async fn run_phases(
    servers: &ServerGroup,
    redis: &mut RedisServer,
    started_at: Instant,
    phase_duration: Duration,
) -> anyhow::Result<Vec<OriginReport>> {
    let sum_field = |stats: &[Value], pointer| stats.iter().filter_map(|it| it.pointer(pointer)?.as_u64()).sum::<u64>();
    let mut clients = try_join_all(servers.addresses().iter().copied().map(Client::connect)).await?;
    let mut fetch_stats = async || try_join_all(clients.iter_mut().map(Client::fetch_stats)).await;
    let (mut reports, mut deadline, mut stats) = (Vec::new(), started_at, fetch_stats().await?);
    for phase in Phase::ALL {
        eprintln!("  {}", phase.label());
        match phase {
            Phase::ColdStart => {}
            Phase::Clear => servers.clear_cache().await?,
            Phase::RedisRestart => redis.restart().await?,
        }
        deadline += phase_duration;
        let (initial_stats, mut peak_in_flight) = (stats.clone(), 0);
        while Instant::now() < deadline {
            sleep(SAMPLE_INTERVAL).await;
            stats = fetch_stats().await?;
            peak_in_flight = peak_in_flight.max(sum_field(&stats, "/cache/origin/in_flight"));
        }
        let [refusal_count, query_count] = ["/cache/origin/refusals", "/db_queries"]
            .map(|pointer| sum_field(&stats, pointer) - sum_field(&initial_stats, pointer));
        reports.push(OriginReport { peak_in_flight, refusal_count, query_count });
    }
    Ok(reports)
}

/// The results of the requests that were scheduled in one phase.
struct LoadReport {
    /// The percentage that succeeded within [`TARGET_LATENCY`].
    timely_percent: f64,
    /// Failures other than refusals and timeouts.
    error_count: usize,
}

/// Sends `rate` requests per second through all phases, open loop: the schedule does not wait for responses, and
/// latencies count from the scheduled time.
async fn run_constant_load(
    addresses: &[SocketAddr],
    rate: u32,
    started_at: Instant,
    phase_duration: Duration,
    mut build_path: impl FnMut(usize) -> String,
) -> anyhow::Result<Vec<LoadReport>> {
    let pools: Vec<_> = addresses.iter().map(|&address| Arc::new(ConnectionPool::new(address))).collect();
    let requests_per_phase = (phase_duration.as_secs_f64() * f64::from(rate)) as usize;
    let mut tasks = Vec::new();
    for index in 0..requests_per_phase * Phase::ALL.len() {
        let scheduled_at = started_at + Duration::from_secs(index as u64) / rate;
        sleep_until(scheduled_at).await;
        let (pool, path) = (Arc::clone(&pools[index % pools.len()]), build_path(index));
        tasks.push(tokio::spawn(async move {
            let result = timeout_at(scheduled_at + CLIENT_TIMEOUT, pool.fetch_outcome(&path)).await;
            let is_timely = matches!(result, Ok(Ok(Outcome::Success))) && scheduled_at.elapsed() <= TARGET_LATENCY;
            (is_timely, matches!(result, Ok(Ok(Outcome::Failure) | Err(_))))
        }));
    }
    let summarize_results = |results: &[(bool, bool)]| LoadReport {
        timely_percent: results.iter().filter(|(is_timely, _)| *is_timely).count() as f64 * 100.0
            / results.len() as f64,
        error_count: results.iter().filter(|(_, is_error)| *is_error).count(),
    };
    // `try_join_all` would take quadratic time under tokio's cooperative scheduling.
    let mut results = Vec::with_capacity(tasks.len());
    for task in tasks {
        results.push(task.await?);
    }
    Ok(results.chunks(requests_per_phase).map(summarize_results).collect())
}

/// Connections to one server. A request that times out closes its connection, so there are at most as many as there
/// are requests in one [`CLIENT_TIMEOUT`].
struct ConnectionPool {
    address: SocketAddr,
    idle_clients: Mutex<Vec<Client>>,
}

impl ConnectionPool {
    fn new(address: SocketAddr) -> Self {
        Self { address, idle_clients: Mutex::default() }
    }

    async fn fetch_outcome(&self, path: &str) -> anyhow::Result<Outcome> {
        let idle_client = self.idle_clients.lock().pop();
        let mut client = match idle_client {
            Some(client) => client,
            None => Client::connect(self.address).await?,
        };
        let outcome = client.fetch_outcome(path).await?;
        self.idle_clients.lock().push(client);
        Ok(outcome)
    }
}
