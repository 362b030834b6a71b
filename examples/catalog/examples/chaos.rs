//! Chaos test: sends reads and price updates to three catalog processes that share a real Redis, while it kills,
//! suspends, flushes and restarts them. One process has a clock skew of one hour. `tests/chaos` runs it.

use std::{
    collections::BTreeMap,
    process::{Command, ExitCode, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use clap::Parser;
use parking_lot::Mutex;
use serde_json::Value;
use stampede_tests::{Redis, Server, send};

const NODE_COUNT: usize = 3;
/// The index of Redis in `TestState::fault_ends_at`, after the nodes.
const REDIS_INDEX: usize = NODE_COUNT;
const PRODUCT_COUNT: usize = 4;
const MEMORY_TTL: Duration = Duration::from_secs(15);

/// Maximum purge propagation delay between processes, on a machine that is under the test's load.
const MAX_PURGE_DELAY: Duration = Duration::from_millis(250);

/// A slower response from a node without an injected fault counts as hung. The value allows for the expiry of a
/// killed node's lease.
const MAX_RESPONSE_TIME: Duration = Duration::from_secs(5);

/// Maximum time for nodes to reconnect to a restarted Redis and send their pending purges.
const MAX_RECOVERY_TIME: Duration = Duration::from_secs(3);

#[derive(Parser)]
struct Options {
    /// The catalog binary.
    catalog: String,
    /// The path of libfaketime.
    faketime: String,
    /// The duration of the test.
    #[arg(default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
}

/// A committed price update. `price` is the update's sequence number, so it increases monotonically.
struct PriceChange {
    price: u64,
    node: usize,
    committed_at: Instant,
}

#[derive(Default)]
struct TestState {
    urls: [String; NODE_COUNT],
    /// End time of the latest fault of each node, and of Redis at `REDIS_INDEX`. It is in the future while the
    /// fault is active.
    fault_ends_at: [Option<Instant>; NODE_COUNT + 1],
    last_sent_prices: [u64; PRODUCT_COUNT],
    changes: [Vec<PriceChange>; PRODUCT_COUNT],
    counts: BTreeMap<&'static str, u64>,
}

impl TestState {
    fn increment_counter(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    fn has_fault_since(&self, target: usize, since: Instant) -> bool {
        self.fault_ends_at[target].is_some_and(|ends_at| ends_at >= since)
    }

    /// Returns whether a read that started on `node` at `started_at` must reflect `change`.
    fn must_be_visible(&self, change: &PriceChange, node: usize, started_at: Instant) -> bool {
        let had_fault = |target| self.has_fault_since(target, change.committed_at - MAX_RECOVERY_TIME);
        let get_recovery_time = |target: usize| {
            self.fault_ends_at[target].map_or(change.committed_at, |ends_at| ends_at + MAX_RECOVERY_TIME)
        };
        let deadline = match [REDIS_INDEX, node, change.node]
            .into_iter()
            .filter(|&target| had_fault(target))
            .map(get_recovery_time)
            .max()
        {
            _ if node == change.node => change.committed_at,
            None => change.committed_at + MAX_PURGE_DELAY,
            // A killed node loses its unsent purges, so only `memory_ttl` bounds the staleness.
            Some(_) if had_fault(REDIS_INDEX) && had_fault(change.node) => {
                change.committed_at + MEMORY_TTL + MAX_PURGE_DELAY
            }
            Some(recovered_at) => recovered_at.min(change.committed_at + MEMORY_TTL + MAX_PURGE_DELAY),
        };
        started_at > deadline
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let (directory, mut redis, state) = (tempfile::tempdir().unwrap(), Redis::start(), Mutex::<TestState>::default());
    let url = redis.url();
    let start_node = |node: usize| {
        let mut command = Command::new(&options.catalog);
        command
            .current_dir(&directory)
            .args(["--redis", &url])
            .env("CATALOG_ADMIN_TOKEN", "secret")
            .stderr(Stdio::null());
        if node == 0 {
            command.envs([
                ("LD_PRELOAD", &*options.faketime),
                ("FAKETIME", "-1h"),
                ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ]);
        }
        let server = Server::start(&mut command);
        state.lock().urls[node] = server.url.clone();
        server
    };
    let mut servers: [_; NODE_COUNT] = std::array::from_fn(start_node);
    let read_clock = |node: usize| {
        httpdate::parse_http_date(servers[node].get("/api/stats").headers()["date"].to_str().unwrap()).unwrap()
    };
    assert!(
        read_clock(1).duration_since(read_clock(0)).is_ok_and(|skew| skew.as_secs() > 3500),
        "libfaketime did not skew the clock of node 0"
    );
    (0..PRODUCT_COUNT).for_each(|product| change_price(&state, product));
    sleep(MAX_PURGE_DELAY);

    let deadline = Instant::now() + options.duration;
    // Prevents node faults during a price update. A process that is killed between its commit and its purge loses
    // the purge, which no cache can recover from.
    let write_lock = Mutex::new(());
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| repeat_until(deadline, 5, || check_random_read(&state)));
        }
        scope.spawn(|| {
            repeat_until(deadline, 100, || {
                (write_lock.lock(), change_price(&state, fastrand::usize(..PRODUCT_COUNT))).1
            })
        });
        repeat_until(deadline, 6000, || {
            let (node, fault) = (fastrand::usize(..NODE_COUNT), fastrand::u8(..6));
            let target = if fault < 2 { node } else { REDIS_INDEX };
            let _write_guard = (target == node).then(|| write_lock.lock());
            state.lock().fault_ends_at[target] = Some(deadline + MEMORY_TTL);
            let pause = || sleep(Duration::from_millis(fastrand::u64(200..4000)));
            match fault {
                0 => servers[node] = (servers[node].process.kill(), start_node(node)).1,
                1 => {
                    _ = (servers[node].process.send_signal("STOP"), pause(), servers[node].process.send_signal("CONT"))
                }
                2 => _ = (redis.process.send_signal("STOP"), pause(), redis.process.send_signal("CONT")),
                3 => _ = (redis.process.kill(), pause(), redis.restart()),
                4 => _ = redis.run_command(&["FLUSHALL"]),
                // A later restart restores this outdated snapshot.
                _ => _ = redis.run_command(&["SAVE"]),
            }
            let mut state = state.lock();
            state.fault_ends_at[target] = Some(Instant::now());
            state.increment_counter("faults");
        });
    });

    let counts = state.into_inner().counts;
    let get_count = |name| counts.get(name).copied().unwrap_or(0);
    let violations = ["wrong", "leaked", "too stale", "hung", "failed"];
    for name in ["reads", "hits", "price changes", "faults"].into_iter().chain(violations) {
        println!("{name:<14}{:>9}", get_count(name));
    }
    if violations.into_iter().all(|name| get_count(name) == 0) && get_count("hits") > 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn repeat_until(deadline: Instant, mean_delay_ms: u64, mut action: impl FnMut()) {
    while Instant::now() < deadline {
        action();
        sleep(Duration::from_millis(fastrand::u64(..=mean_delay_ms * 2)));
    }
}

/// Sends a request to `node`. Records a failure or a slow response, unless the node had a fault during the request.
fn send_request(
    state: &Mutex<TestState>,
    node: usize,
    method: &str,
    path: &str,
    token: &str,
    body: &str,
) -> Option<Value> {
    let (started_at, url) = (Instant::now(), format!("{}{path}", state.lock().urls[node]));
    let response = send(method, &url, &[("host", "catalog"), ("authorization", &format!("Bearer {token}"))], body);
    let response = response.ok().filter(|response| response.status() == 200);
    let mut state = state.lock();
    if !state.has_fault_since(node, started_at) && (response.is_none() || started_at.elapsed() > MAX_RESPONSE_TIME) {
        state.increment_counter(if response.is_none() { "failed" } else { "hung" });
    }
    if response
        .as_ref()?
        .headers()
        .get("cache-status")
        .is_some_and(|value| value.as_bytes().starts_with(b"stampede; hit"))
    {
        state.increment_counter("hits");
    }
    Some(serde_json::from_str(response?.body()).unwrap_or_default())
}

fn change_price(state: &Mutex<TestState>, product: usize) {
    let (node, price) = (fastrand::usize(..NODE_COUNT), state.lock().last_sent_prices[product] + 1);
    state.lock().last_sent_prices[product] = price;
    let body = format!(r#"{{"price_cents": {price}}}"#);
    if send_request(state, node, "PUT", &format!("/api/products/{}", product + 1), "secret", &body).is_some() {
        let mut state = state.lock();
        state.changes[product].push(PriceChange { price, node, committed_at: Instant::now() });
        state.increment_counter("price changes");
    }
}

fn check_random_read(state: &Mutex<TestState>) {
    let (node, product, customer) =
        (fastrand::usize(..NODE_COUNT), fastrand::usize(..PRODUCT_COUNT), fastrand::u64(1..10));
    let (path, pointer) = match fastrand::u8(..4) {
        0 => (format!("/api/products/{}", product + 1), String::new()),
        1 => ("/api/products".into(), format!("/products/{product}")),
        2 => ("/api/home".into(), format!("/featured/{product}")),
        _ => ("/api/me/subscriptions".into(), String::new()),
    };
    let started_at = Instant::now();
    let Some(page) = send_request(state, node, "GET", &path, &format!("customer-{customer}"), "") else { return };
    let mut state = state.lock();
    state.increment_counter("reads");
    if path.ends_with("subscriptions") {
        if page["customer_id"] != customer {
            state.increment_counter("leaked");
        }
        return;
    }
    let entry = page.pointer(&pointer).filter(|entry| entry["id"] == product + 1);
    let Some(price) =
        entry.and_then(|entry| entry["price_cents"].as_u64()).filter(|&price| price <= state.last_sent_prices[product])
    else {
        return state.increment_counter("wrong");
    };
    let mut newer_changes = state.changes[product].iter().rev().take_while(|change| change.price > price);
    if let Some(change) = newer_changes.find(|change| state.must_be_visible(change, node, started_at)) {
        eprintln!(
            "{path} on node {node} does not reflect an update that node {} committed {:?} earlier",
            change.node,
            started_at - change.committed_at
        );
        state.increment_counter("too stale");
    }
}
