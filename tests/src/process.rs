//! Child processes that do not outlive their test.

use std::{
    net::TcpListener,
    process::{Child, Command},
    time::{Duration, Instant},
};

/// A child process, killed on drop.
#[derive(Debug)]
pub struct Process(pub Child);

impl Process {
    /// Starts `command`, or panics with the program name.
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program())))
    }

    /// Sends a signal by name, such as `STOP`.
    pub fn send_signal(&self, name: &str) {
        let script = format!("kill -s {name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }

    /// Kills the process and waits for it.
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Returns a free loopback port below the kernel's ephemeral range, so that no outgoing connection can take it
/// while a server restarts.
pub fn find_free_port() -> u16 {
    use std::hash::{BuildHasher, RandomState};
    let candidates = std::iter::repeat_with(|| 10_000 + (RandomState::new().hash_one(0) % 20_000) as u16);
    candidates
        .take(1000)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("no free loopback port found in 1000 attempts")
}

/// Blocks until `is_done` returns true. Panics with `description` after 30 s.
#[track_caller]
pub fn wait_until(description: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_done() {
        assert!(Instant::now() < deadline, "timed out after 30 s waiting until {description}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
