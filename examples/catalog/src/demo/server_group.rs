//! Child processes that serve the shop on loopback.

use std::{net::SocketAddr, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::sleep,
};

use super::load_generator::{Client, REQUEST_TIMEOUT};

/// Server processes that share one database.
pub struct ServerGroup {
    processes: Vec<Child>,
    addresses: Vec<SocketAddr>,
    admin_token: String,
}

impl ServerGroup {
    pub async fn start(node_count: u8, db_path: &Path, flags: &[&str]) -> anyhow::Result<Self> {
        let admin_token = uuid::Uuid::new_v4().simple().to_string();
        let start_server = async || {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(["--listen", "127.0.0.1:0", "--db"])
                .arg(db_path)
                .args(flags)
                .env("CATALOG_ADMIN_TOKEN", &admin_token)
                .env("RUST_LOG", "error,tower_stampede::__private=off,tower_stampede::engine=warn");
            let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
            let mut lines =
                BufReader::new(process.stdout.as_mut().context("the server's stdout is not piped")?).lines();
            loop {
                let line = lines.next_line().await?.context("a server exited before it started listening")?;
                if let Some(address) = line.strip_prefix("Listening on http://") {
                    return anyhow::Ok((process, address.parse::<SocketAddr>()?));
                }
            }
        };
        let (processes, addresses) = try_join_all((0..node_count).map(|_| start_server())).await?.into_iter().unzip();
        Ok(Self { processes, addresses, admin_token })
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Calls `Cache::clear` on the first process.
    pub async fn clear_cache(&self) -> anyhow::Result<()> {
        Client::connect(self.addresses[0]).await?.clear_cache(&self.admin_token).await
    }

    pub async fn fetch_stats(&self) -> anyhow::Result<Vec<Value>> {
        let fetch_node_stats = async |&address| Client::connect(address).await?.fetch_stats().await;
        try_join_all(self.addresses.iter().map(fetch_node_stats)).await
    }

    pub async fn wait_for_redis(&self) -> anyhow::Result<()> {
        let started_at = std::time::Instant::now();
        while !self.fetch_stats().await?.iter().all(|stats| stats["cache"]["redis"] == "up") {
            ensure!(
                started_at.elapsed() < REQUEST_TIMEOUT,
                "the servers did not connect to Redis within {REQUEST_TIMEOUT:?}"
            );
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    pub async fn stop(mut self) -> anyhow::Result<()> {
        try_join_all(self.processes.iter_mut().map(Child::kill)).await?;
        Ok(())
    }
}
