//! Exponential backoff for keys whose origin calls fail.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use quick_cache::{Weighter, sync::Cache};
use tokio::time::Instant;

use super::loader::LoadFailure;
use crate::model::{
    entry::ITEM_OVERHEAD,
    key::Key,
    purge_index::{PurgeIndex, Validity},
    tag::TagId,
};

/// The delay after the second consecutive failure. The first is retried at once.
const INITIAL_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(3);
/// Maximum delay while a stale entry is served, unless the origin asks for a longer one.
const MAX_DELAY_WITH_FALLBACK: Duration = Duration::from_secs(30);

/// A failure counts as consecutive if it comes within this time, plus the duration of a call that times
/// out, of the end of the previous delay.
const FAILURE_MEMORY: Duration = Duration::from_secs(10);

/// A larger error is not kept, and requests during the backoff get a generic one.
const MAX_ERROR_BYTES: usize = 16 << 10;

/// The last failure of a key.
pub(super) struct FailureRecord {
    pub failure: LoadFailure,
    pub count: u8,
    pub failed_at: Instant,
    pub retry_after: Option<Duration>,
    /// A purge of these tags after `generation` resets the backoff.
    pub tags: Box<[TagId]>,
    pub generation: u64,
}

impl FailureRecord {
    fn get_delay(&self) -> Duration {
        let Some(doublings) = self.count.checked_sub(2) else { return Duration::ZERO };
        let exponential = MAX_DELAY_WITH_FALLBACK.min(INITIAL_DELAY * (1 << doublings.min(16)));
        exponential.max(self.retry_after.unwrap_or_default())
    }

    /// Whether the origin must not be called yet. `has_fallback` returns whether a stale entry can be served.
    pub fn is_backing_off(&self, now: Instant, has_fallback: impl FnOnce() -> bool) -> bool {
        let elapsed = now.saturating_duration_since(self.failed_at);
        elapsed < self.get_delay() && (elapsed < MAX_DELAY || has_fallback())
    }
}

#[derive(Clone)]
struct RecordWeighter;

impl Weighter<Key, Arc<FailureRecord>> for RecordWeighter {
    fn weight(&self, key: &Key, record: &Arc<FailureRecord>) -> u64 {
        let error_bytes = if let LoadFailure::Origin { weight, .. } = record.failure { weight } else { 0 };
        (ITEM_OVERHEAD + size_of::<FailureRecord>() + key.len() + 2 * size_of_val(&*record.tags) + error_bytes) as u64
    }
}

pub(super) struct BackoffTable {
    /// Created at the first failure.
    records: OnceLock<Cache<Key, Arc<FailureRecord>, RecordWeighter>>,
    capacity_bytes: usize,
    origin_timeout: Duration,
}

impl BackoffTable {
    pub fn new(capacity_bytes: usize, origin_timeout: Duration) -> Self {
        Self { records: OnceLock::new(), capacity_bytes, origin_timeout }
    }

    pub fn find_failure(&self, key: &Key, purges: &PurgeIndex) -> Option<Arc<FailureRecord>> {
        self.records.get()?.get(key).filter(|record| {
            record.failed_at.elapsed() < record.get_delay() + FAILURE_MEMORY + self.origin_timeout
                && purges.check_since(&record.tags, record.generation).0 == Validity::Valid
        })
    }

    pub fn record_failure(&self, key: &Key, mut record: FailureRecord) {
        if matches!(record.failure, LoadFailure::Origin { weight, .. } if weight > (self.capacity_bytes / 4).clamp(1 << 10, MAX_ERROR_BYTES))
        {
            record.failure = LoadFailure::OPAQUE;
        }
        // The small estimate of the item count gives one shard.
        let records = self.records.get_or_init(|| Cache::with_weighter(16, self.capacity_bytes as u64, RecordWeighter));
        records.insert(key.clone(), Arc::new(record));
    }

    pub fn clear_failure(&self, key: &Key) {
        self.records.get().and_then(|records| records.remove(key));
    }
}
