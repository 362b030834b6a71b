//! The snapshot that [`Cache::stats`](crate::Cache::stats) returns.

use std::collections::BTreeMap;

use serde::Serialize;

/// Counters since the cache was built, and its current size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Requests served with a fresh entry from memory.
    pub memory_hits: u64,
    /// Requests served with a fresh entry read from Redis.
    pub redis_hits: u64,
    /// Requests that found no usable entry and called the origin.
    pub misses: u64,
    /// Requests served by another request's origin call, on this node or another.
    pub collapsed: u64,
    /// Requests served with a stale entry.
    pub stale: u64,
    /// Requests that bypassed the cache or whose result was not stored, by reason.
    pub bypasses: BTreeMap<&'static str, u64>,
    /// The request headers that split one URL into many entries, each with its misses since it was detected.
    pub header_splits: BTreeMap<String, u64>,
    /// Origin calls for misses and refreshes. Bypassed requests are not counted.
    pub origin_calls: u64,
    /// Origin calls that failed, panicked or timed out.
    pub origin_failures: u64,
    /// The limit on concurrent origin calls, and its queue.
    pub origin: OriginStats,
    /// Refreshes started before expiry.
    pub early_refreshes: u64,
    /// Entries evicted to stay within the memory budget.
    pub evictions: u64,
    /// Invalidations called on this node.
    pub purges: u64,
    /// Entries in memory, including expired entries and hit-for-miss markers.
    pub entries: u64,
    /// Bytes of the memory budget that entries and the thread caches use.
    pub bytes: u64,
    /// The state of the Redis tier.
    pub redis: RedisState,
    /// The share of each [`Values`](crate::Values) in the counters above, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<&'static str, ValuesStats>,
}

/// The counters of one name of [`Values`](crate::Values). Each key of a batch counts as one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ValuesStats {
    /// As [`Stats::memory_hits`].
    pub memory_hits: u64,
    /// As [`Stats::redis_hits`].
    pub redis_hits: u64,
    /// As [`Stats::misses`].
    pub misses: u64,
    /// As [`Stats::collapsed`].
    pub collapsed: u64,
    /// As [`Stats::stale`].
    pub stale: u64,
    /// Calls of a loader. A batch counts once.
    pub origin_calls: u64,
    /// As [`Stats::origin_failures`].
    pub origin_failures: u64,
}

/// The state of the limit on concurrent origin calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OriginStats {
    /// This node's fixed limit or share, or the sum of the adaptive limits of its routes.
    pub limit: u64,
    /// Origin calls that hold a permit.
    pub in_flight: u64,
    /// Origin calls that wait for a permit.
    pub queue_length: u64,
    /// Total time that calls have waited until they were admitted or refused, in milliseconds.
    pub queue_wait_ms: u64,
    /// Calls that were not admitted, because the queue was full or they timed out in it.
    pub refusals: u64,
}

/// The state of the Redis tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RedisState {
    /// There is no Redis, or the cache was shut down.
    #[default]
    Off,
    /// The first connection is being established.
    Connecting,
    /// Connected and in use.
    Up,
    /// The circuit breaker is open: requests do not wait for Redis.
    Down,
}
