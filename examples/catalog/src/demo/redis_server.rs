//! A Redis child process on loopback, without persistence.

use std::{net::TcpListener, process::Stdio};

use anyhow::Context;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

pub struct RedisServer {
    process: Child,
    port: u16,
    directory: TempDir,
}

impl RedisServer {
    pub async fn start() -> anyhow::Result<Self> {
        let (directory, port) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
        Ok(Self { process: spawn_server(&directory, port).await?, port, directory })
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Kills the server, and starts an empty one on the same port.
    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill().await?;
        self.process = spawn_server(&self.directory, self.port).await?;
        Ok(())
    }
}

async fn spawn_server(directory: &TempDir, port: u16) -> anyhow::Result<Child> {
    let program = std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut process = Command::new(&program)
        .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""])
        .current_dir(directory)
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot start {program:?}; install Redis, or set REDIS_SERVER to its executable"))?;
    // The log proves that this process owns the port, which a successful connection would not.
    let mut lines = BufReader::new(process.stdout.as_mut().context("the stdout of Redis is not piped")?).lines();
    let mut last_line = String::new();
    while !last_line.contains("Ready to accept connections") {
        let line = lines.next_line().await?;
        last_line = line.with_context(|| format!("Redis exited before it listened on port {port}: {last_line}"))?;
    }
    Ok(process)
}
