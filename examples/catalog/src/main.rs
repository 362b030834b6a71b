//! A shop for digital subscriptions, where thousands of buyers refresh one product at once.
//!
//! `shop` is the reference application. `demo` generates load for it.

mod demo;
mod server;
mod shop;

use std::{io::IsTerminal, process::ExitCode};

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// A shop behind tower-stampede. Without a command, it serves the shop and its live view.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(flatten)]
    server: server::Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Sends a burst of concurrent requests for one expired product, without and then with the cache.
    Drop(demo::product_drop::Options),
    /// Keeps a slow page under steady load through several expiries.
    Homepage(demo::homepage::Options),
    /// Loads many keys and an uncached route through a cold start, a `clear()` and a Redis restart.
    Flush(demo::flush::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    // `--no-cache` omits the layer deliberately, so suppress the missing-layer log of `#[cached]`.
    let default_filter = if cli.server.no_cache { "info,fred=error,tower_stampede=off" } else { "info,fred=error" };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into());
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    subscriber.with_ansi(std::io::stderr().is_terminal()).init();
    rlimit::increase_nofile_limit(1 << 16)?;
    match cli.command {
        None => server::run(cli.server).await,
        Some(Command::Drop(options)) => demo::product_drop::run(options).await,
        Some(Command::Homepage(options)) => demo::homepage::run(options).await,
        Some(Command::Flush(options)) => demo::flush::run(options).await,
    }
}
