//! Estimates of the store's clock, on which entry ages are measured so that nodes' clocks need not agree.

use std::time::Duration;

use tokio::time::Instant;

/// The store's clock showed `store_time` at some instant between `sent_at` and `received_at`.
#[derive(Clone, Copy)]
pub(crate) struct ClockSample {
    pub sent_at: Instant,
    pub received_at: Instant,
    pub store_time: Duration,
}

impl ClockSample {
    pub fn min_store_time(&self, now: Instant) -> Duration {
        self.store_time + now.saturating_duration_since(self.received_at)
    }

    pub fn max_store_time(&self, now: Instant) -> Duration {
        self.store_time + now.saturating_duration_since(self.sent_at) + Duration::from_millis(1)
    }

    pub fn uncertainty(&self) -> Duration {
        self.received_at - self.sent_at
    }
}
