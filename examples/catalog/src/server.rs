//! Server startup and graceful shutdown.

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::Context;
use axum::{routing::get, serve::ListenerExt};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::{TcpListener, TcpSocket};
use tower_stampede::Cache;

use crate::{
    demo,
    shop::{self, Db, Shop},
};

/// All clients of a product drop connect at once, which would overflow the default backlog of 128 or 1,024.
const LISTEN_BACKLOG: u32 = 8192;

/// Maximum time that in-flight requests may take after a shutdown signal.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    after_help = "Edits require `Authorization: Bearer $CATALOG_ADMIN_TOKEN`. If that is unset, a random token is printed."
)]
pub struct Options {
    /// The address to listen on.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The SQLite file, created and seeded if it is missing.
    #[arg(long, value_name = "PATH", default_value = "catalog.db")]
    db: PathBuf,
    /// Shares the cache with other processes, as in redis://127.0.0.1:6379.
    #[arg(long, value_name = "URL", conflicts_with = "no_cache")]
    redis: Option<String>,
    /// How long pages are cached.
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// A fixed limit on concurrent origin calls, instead of the adaptive limit.
    #[arg(long, value_name = "COUNT", conflicts_with = "no_cache")]
    origin_concurrency: Option<NonZeroUsize>,
    /// Sends every request to the database.
    #[arg(long)]
    pub no_cache: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let listener = bind_listener(options.listen).with_context(|| format!("cannot listen on {}", options.listen))?;
    let address = listener.local_addr()?;
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let db =
        Db::open(&options.db).await.with_context(|| format!("cannot use the database {}", options.db.display()))?;
    let mut cache = Cache::builder();
    if let Some(url) = options.redis {
        // The namespace contains the database ID, so that only processes with the same database share entries.
        cache = cache.redis(url, format!("catalog:{}", db.id()));
    }
    if let Some(limit) = options.origin_concurrency {
        cache = cache.origin_concurrency(limit.get());
    }
    let cache = (!options.no_cache).then(|| cache.build()).transpose()?;
    let configured_token = std::env::var("CATALOG_ADMIN_TOKEN")
        .ok()
        .map(|token| token.trim().to_owned())
        .filter(|token| !token.is_empty());
    let admin_token = configured_token.clone().unwrap_or_else(|| uuid::Uuid::new_v4().simple().to_string());
    let shop = Shop::new(db, cache.clone(), options.ttl, admin_token.clone());

    let metrics_handle = metrics.clone();
    let app = demo::live_view::add_routes(shop::build_router(&shop), &shop, address)
        .route("/metrics", get(async move || metrics_handle.render()));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            metrics.run_upkeep();
        }
    });
    let (shutdown, timeout_start) = (listen_for_shutdown()?, listen_for_shutdown()?);
    if configured_token.is_none() {
        println!("Admin token: {admin_token}");
    }
    println!("Listening on http://{address}");

    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>());
    tokio::select! {
        result = server.with_graceful_shutdown(shutdown) => result?,
        () = async { timeout_start.await; tokio::time::sleep(SHUTDOWN_TIMEOUT).await } => tracing::warn!("shutdown timed out after {SHUTDOWN_TIMEOUT:?}; closing the remaining connections"),
    }
    shop.writes.close();
    shop.writes.wait().await;
    if let Some(cache) = cache {
        cache.shutdown().await?;
    }
    Ok(())
}

fn bind_listener(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

#[cfg(unix)]
fn listen_for_shutdown() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn listen_for_shutdown() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
