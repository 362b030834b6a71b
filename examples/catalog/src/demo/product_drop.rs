//! `catalog drop`: thousands of simultaneous requests for one product.

use std::time::Duration;

use serde_json::Value;
use tokio::time::sleep;

use super::{
    load_generator::{LoadGenerator, REQUEST_TIMEOUT},
    server_group::ServerGroup,
};

const PRODUCT_PATH: &str = "/api/products/1";

/// Short, because the command sleeps until the entry expires. A burst must finish within `TTL / 2`, after which the
/// cache may refresh early.
const TTL: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub struct Options {
    /// The number of client connections.
    #[arg(long, default_value_t = 2500, value_parser = clap::value_parser!(u16).range(1..=20_000))]
    connections: u16,
    /// The number of server processes that the connections are distributed over.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    nodes: u8,
    /// The Redis server that the processes share. Without it, each process runs its own query.
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let db_path = directory.path().join("catalog.db");
    let ttl = humantime::format_duration(TTL).to_string();
    let mut flags = vec!["--ttl", &ttl];
    flags.extend(options.redis.iter().flat_map(|url| ["--redis", url]));
    let cached = ServerGroup::start(options.nodes, &db_path, &flags).await?;
    if options.redis.is_some() {
        cached.wait_for_redis().await?;
    }

    let (connection_count, redis_label) =
        (options.connections.into(), if options.redis.is_some() { "one Redis" } else { "no Redis" });
    println!(
        "{connection_count} connections, {} process(es), {redis_label}. Request timeout: {REQUEST_TIMEOUT:?}.\n",
        options.nodes
    );
    println!(
        "{:<20}{:>8}{:>12}{:>11}{:>11}{:>8}{:>10}",
        "", "queries", "DB CPU ms", "p50 ms", "p99 ms", "errors", "timeouts"
    );
    let uncached = ServerGroup::start(options.nodes, &db_path, &["--no-cache"]).await?;
    measure_burst(&uncached, "no cache", connection_count).await?;
    uncached.stop().await?;
    measure_burst(&cached, "layer, cold", connection_count).await?;
    sleep(TTL).await;
    measure_burst(&cached, "layer, expired", connection_count).await?;
    cached.stop().await
}

async fn measure_burst(servers: &ServerGroup, label: &str, connection_count: usize) -> anyhow::Result<()> {
    let (generator, before) =
        (LoadGenerator::connect(servers.addresses(), connection_count).await?, servers.fetch_stats().await?);
    let report = generator.send_burst(PRODUCT_PATH).await?;
    let after = servers.fetch_stats().await?;
    let sum_field = |stats: &[Value], name| stats.iter().filter_map(|stats| stats[name].as_f64()).sum::<f64>();
    let [queries, cpu_ms] = ["db_queries", "db_cpu_ms"].map(|name| sum_field(&after, name) - sum_field(&before, name));
    println!(
        "{label:<20}{queries:>8}{cpu_ms:>12.0}{:>11.1}{:>11.1}{:>8}{:>10}",
        report.p50_ms, report.p99_ms, report.errors, report.timeouts
    );
    Ok(())
}
