//! Measures how many origin calls run at once.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tower_stampede::LoadError;

use super::*;

/// The current and the peak number of running calls.
#[derive(Clone, Default)]
pub struct ConcurrencyGauge(Arc<Mutex<(usize, usize)>>);

impl ConcurrencyGauge {
    /// Counts `call` as running until it completes or is dropped.
    pub async fn track_call<T>(&self, call: impl Future<Output = T>) -> T {
        {
            let (current, peak) = &mut *self.0.lock();
            *current += 1;
            *peak = (*peak).max(*current);
        }
        let _guard = std::mem::DropGuard::new(self, |gauge| gauge.0.lock().0 -= 1);
        call.await
    }

    pub fn current(&self) -> usize {
        self.0.lock().0
    }

    /// Returns the peak since the previous call.
    pub fn take_peak(&self) -> usize {
        let (current, peak) = &mut *self.0.lock();
        std::mem::replace(peak, *current)
    }
}

pub type LoadOutcome = Result<Arc<usize>, LoadError<()>>;

/// A value loader that records its calls. It returns its 1-based call number.
#[derive(Clone, Default)]
pub struct RecordingLoader {
    pub gauge: ConcurrencyGauge,
    keys: Arc<Mutex<Vec<String>>>,
}

impl RecordingLoader {
    /// The key of each call, in the order of their starts.
    pub fn list_keys(&self) -> Vec<String> {
        self.keys.lock().clone()
    }

    pub async fn load(&self, cache: &Cache, policy: &Policy, key: &str, latency: Duration) -> LoadOutcome {
        let (Self { gauge, keys }, owned_key) = (self.clone(), key.to_owned());
        let loader = async move || {
            keys.lock().push(owned_key);
            let call = keys.lock().len();
            gauge.track_call(sleep(latency)).await;
            Ok(call)
        };
        cache.get_or_load(key, policy, loader).await
    }

    /// Loads `key` in a task, with a one-minute policy.
    pub fn spawn_load(&self, cache: &Cache, key: impl ToString, latency: Duration) -> JoinHandle<LoadOutcome> {
        let (loader, cache, key) = (self.clone(), cache.clone(), key.to_string());
        tokio::spawn(async move { loader.load(&cache, &create_minute_policy(), &key, latency).await })
    }
}

/// Waits for `loads`, which must all succeed.
pub async fn join_loads(loads: impl IntoIterator<Item = JoinHandle<LoadOutcome>>) {
    for result in join_all(loads).await {
        result.unwrap().unwrap();
    }
}
