//! A real Redis server. `REDIS_SERVER` overrides the binary, such as `valkey-server`.

use std::{
    io::Write,
    net::TcpStream,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use crate::{Process, find_free_port, wait_until};

/// A Redis server with its own temporary directory.
#[derive(Debug)]
pub struct Redis {
    /// The port that `run_command` and `url` use.
    pub port: u16,
    /// The server's process, for signals.
    pub process: Process,
    directory: TempDir,
    arguments: &'static [&'static str],
}

impl Redis {
    /// Starts a server with automatic snapshots disabled.
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// Starts a server with `config` appended to the default configuration.
    pub fn with_config(config: &str) -> Self {
        Self::start_with_arguments(&format!("save \"\"\nrepl-diskless-sync-delay 0\n{config}"), &[])
    }

    /// Starts a Sentinel.
    pub fn sentinel(config: &str) -> Self {
        Self::start_with_arguments(config, &["--sentinel"])
    }

    fn start_with_arguments(config: &str, arguments: &'static [&'static str]) -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), find_free_port());
        std::fs::write(directory.path().join("redis.conf"), format!("bind 127.0.0.1\nport {port}\n{config}\n"))
            .unwrap();
        Self { process: spawn_server(&directory, port, arguments), port, directory, arguments }
    }

    /// Kills the server if it is running, and restarts it from its last snapshot, if any.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = spawn_server(&self.directory, self.port, self.arguments);
    }

    /// The server's URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs one command and returns its reply as text.
    pub fn run_command(&self, command: &[&str]) -> String {
        String::from_utf8_lossy(&self.run_binary_command(command, None)).trim().to_owned()
    }

    /// Runs one command, with `binary_argument` as its last argument, and returns its reply.
    pub fn run_binary_command(&self, command: &[&str], binary_argument: Option<&[u8]>) -> Vec<u8> {
        let mut cli = Command::new("redis-cli");
        cli.args(["-h", "127.0.0.1", "-p", &self.port.to_string()]).args(binary_argument.map(|_| "-x")).args(command);
        let mut cli = cli.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        cli.stdin.take().unwrap().write_all(binary_argument.unwrap_or_default()).unwrap();
        let mut reply = cli.wait_with_output().unwrap().stdout;
        reply.pop_if(|&mut byte| byte == b'\n');
        reply
    }

    /// Returns the keys that match `pattern`.
    pub fn list_keys(&self, pattern: &str) -> Vec<String> {
        self.run_command(&["KEYS", pattern]).lines().map(str::to_owned).collect()
    }

    /// Returns the number of calls to `command`, including calls from scripts.
    pub fn count_calls(&self, command: &str) -> u64 {
        let (stats, prefix) = (self.run_command(&["INFO", "commandstats"]), format!("cmdstat_{command}:calls="));
        let count = stats.lines().find_map(|line| line.strip_prefix(&prefix)?.split(',').next()?.parse().ok());
        count.unwrap_or(0)
    }
}

fn spawn_server(directory: &TempDir, port: u16, arguments: &[&str]) -> Process {
    let mut server = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
    let process = Process::start(server.arg("redis.conf").args(arguments).current_dir(directory).stdout(Stdio::null()));
    wait_until("Redis listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    process
}
