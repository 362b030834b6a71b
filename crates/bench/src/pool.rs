//! A mock database connection pool.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::Semaphore, time::sleep};

/// Grants its connections in FIFO order.
pub struct Pool {
    connections: Arc<Semaphore>,
    latency: Mutex<LatencyDistribution>,
    call_count: AtomicUsize,
    peak_call_count: AtomicUsize,
}

/// A log-normal distribution, which is constant if `sigma` is 0.
struct LatencyDistribution {
    mean: Duration,
    sigma: f64,
    rng: fastrand::Rng,
}

impl LatencyDistribution {
    /// Rounds to milliseconds, because tokio's timer would round up.
    fn sample_latency(&mut self) -> Duration {
        let normal = (-2.0 * (1.0 - self.rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * self.rng.f64()).cos();
        let factor = (self.sigma * normal - self.sigma * self.sigma / 2.0).exp();
        Duration::from_millis((self.mean.as_secs_f64() * factor * 1e3).round() as u64)
    }
}

impl Pool {
    pub fn new(size: usize, mean_latency: Duration, sigma: f64) -> Self {
        Self {
            connections: Arc::new(Semaphore::new(size)),
            latency: Mutex::new(LatencyDistribution { mean: mean_latency, sigma, rng: fastrand::Rng::with_seed(2) }),
            call_count: AtomicUsize::new(0),
            peak_call_count: AtomicUsize::new(0),
        }
    }

    pub fn multiply_latency(&self, factor: u32) {
        self.latency.lock().unwrap().mean *= factor;
    }

    /// The peak number of concurrent `run_origin_call` futures, including those that wait for a connection.
    pub fn peak_call_count(&self) -> usize {
        self.peak_call_count.load(Relaxed)
    }

    /// If cancelled, a waiting query leaves the queue, and a running query holds its connection until it ends.
    pub async fn run_query(&self) {
        let connection = Arc::clone(&self.connections).acquire_owned().await.unwrap();
        let latency = self.latency.lock().unwrap().sample_latency();
        let query = tokio::spawn(async move {
            sleep(latency).await;
            drop(connection);
        });
        query.await.unwrap();
    }

    /// Runs a query that counts towards `peak_call_count`.
    pub async fn run_origin_call(&self) {
        self.peak_call_count.fetch_max(self.call_count.fetch_add(1, Relaxed) + 1, Relaxed);
        let _guard = CallGuard(&self.call_count);
        self.run_query().await;
    }
}

struct CallGuard<'a>(&'a AtomicUsize);

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
