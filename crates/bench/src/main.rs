//! Benchmarks of tower-stampede and its peers. `docs/performance.md` describes the method.

mod bursts;
mod cold_start;
mod harness;
mod hits;
mod memory;
mod peers;
mod pool;
mod redis_tier;
mod scenarios;
mod servers;
mod sockets;
mod workload;

use clap::{Parser, Subcommand, ValueEnum};

/// Runs the benchmarks and prints medians and ratios.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    /// The sections to run. The default is all.
    sections: Vec<Section>,
    #[command(subcommand)]
    child: Option<ChildCommand>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Layer,
    Router,
    Values,
    Threads,
    Misses,
    Wide,
    Bursts,
    Redis,
    Memory,
    Sockets,
    // Last, because pausing a clock slows every later `tokio::time::Instant::now` in the process.
    ColdStart,
}

/// Hidden subcommands that a section runs as child processes.
#[derive(Subcommand)]
enum ChildCommand {
    #[command(hide = true)]
    Serve { app: servers::App, port: u16 },
    #[command(name = "hold", hide = true)]
    MeasureMemory { scenario: memory::MemoryScenario },
}

fn main() {
    let cli = Cli::parse();
    rlimit::increase_nofile_limit(1 << 16).unwrap();
    match cli.child {
        Some(ChildCommand::Serve { app, port }) => return servers::serve(app, port),
        Some(ChildCommand::MeasureMemory { scenario }) => return memory::print_memory_growth(scenario),
        None => {}
    }
    let is_selected = |section: &&Section| cli.sections.is_empty() || cli.sections.contains(section);
    for section in Section::value_variants().iter().filter(is_selected) {
        match section {
            Section::Layer => hits::run_layer(),
            Section::Router => hits::run_router(),
            Section::Values => hits::run_values(),
            Section::Threads => hits::run_threads(),
            Section::Misses => hits::run_misses(),
            Section::Wide => scenarios::run(),
            Section::Bursts => bursts::run(),
            Section::Redis => redis_tier::run(),
            Section::Memory => memory::run(),
            Section::Sockets => sockets::run(),
            Section::ColdStart => cold_start::run(),
        }
    }
}
