//! Named values that hold the number of the loader call that produced them.

use tower_stampede::{CacheError, Values};

use super::{Cache, Counter, LATENCY, Redis, build_with_long_timeout, connect, create_minute_policy, sleep};

pub type Numbers = Values<u64, usize>;

pub fn create_numbers(cache: &Cache) -> Numbers {
    cache.values("numbers", create_minute_policy())
}

/// Returns its 1-based call number after [`LATENCY`].
pub async fn count_call(calls: &Counter) -> Result<usize, CacheError> {
    let call = calls.increment();
    sleep(LATENCY).await;
    Ok(call)
}

pub async fn load_number(numbers: &Numbers, id: u64, calls: &Counter) -> usize {
    *numbers.get_or_load(&id, async || count_call(calls).await).await.unwrap()
}

pub async fn connect_nodes(redis: &Redis) -> [Cache; 2] {
    [connect(build_with_long_timeout(redis)).await, connect(build_with_long_timeout(redis)).await]
}
