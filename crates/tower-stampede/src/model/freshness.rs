//! Lifetimes, and early refresh as a pure function of an entry's age and a random sample.

use std::time::Duration;

/// Longer than any process runs, and small enough to add to any `Instant` without overflow.
pub(crate) const FOREVER: Duration = Duration::from_hours(100 * 365 * 24);

/// XFetch refreshes with probability `exp(-remaining / lead_time)`. At this many lead times before
/// expiry the probability is below 1e-9, so no sample is drawn.
const XFETCH_HORIZON: f64 = 21.0;

/// How long an entry is usable. The other periods start when `fresh` ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lifetime {
    pub fresh: Duration,
    pub stale_while_revalidate: Duration,
    pub stale_if_error: Duration,
    /// How long the expired entry is retained for revalidation.
    pub retention: Duration,
    /// Each request must revalidate the entry with its own origin call.
    pub always_revalidate: bool,
}

impl Lifetime {
    /// The age at which the entry has no further use.
    pub fn total(&self) -> Duration {
        self.fresh.saturating_add(self.stale_while_revalidate.max(self.stale_if_error).max(self.retention))
    }
}

/// The state of an entry at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    Fresh,
    /// Fresh, and due for a background check against the remote tier.
    RemoteCheckDue,
    /// Fresh, and due for an early refresh.
    RefreshDue,
    /// Inside its stale-while-revalidate window.
    Stale,
    Unusable,
}

impl Freshness {
    pub fn is_fresh(self) -> bool {
        matches!(self, Self::Fresh | Self::RemoteCheckDue | Self::RefreshDue)
    }
}

/// Probabilistic refresh before expiry: XFetch, by Vattani, Chierichetti and Lowenstein (2015).
#[derive(Clone, Copy, Debug)]
pub(crate) struct EarlyRefresh {
    /// Duration of the last fill in seconds, multiplied by `beta`.
    lead_time: f32,
}

impl EarlyRefresh {
    pub fn new(fill_time: Duration, beta: f64) -> Self {
        Self { lead_time: (fill_time.as_secs_f64() * beta) as f32 }
    }

    /// The minimum age at which [`is_due`](Self::is_due) can be true. It is at least half of
    /// `fresh`, because under heavy traffic the formula alone would refresh continuously.
    pub fn earliest_age(self, fresh: Duration) -> Duration {
        let horizon = Duration::try_from_secs_f64(f64::from(self.lead_time) * XFETCH_HORIZON);
        fresh.saturating_sub(horizon.unwrap_or(Duration::MAX)).max(fresh / 2)
    }

    /// `draw_sample` returns a uniform sample from `0..1`.
    pub fn is_due(self, age: Duration, fresh: Duration, draw_sample: impl FnOnce() -> f64) -> bool {
        age >= self.earliest_age(fresh)
            && -f64::from(self.lead_time) * (1.0 - draw_sample()).ln() >= fresh.saturating_sub(age).as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn refresh_probability_is_exponential_in_remaining_time() {
        let refresh = EarlyRefresh::new(secs(2), 1.0);
        for remaining in [1, 2, 4, 8] {
            let is_due = |&sample: &u32| refresh.is_due(secs(100 - remaining), secs(100), || f64::from(sample) / 1e4);
            let due_count = (0..10_000).filter(is_due).count();
            let expected = (-(remaining as f64) / 2.0).exp();
            assert!((due_count as f64 / 1e4 - expected).abs() < 0.001, "{remaining} s remaining: {due_count}");
        }
    }

    #[test]
    fn no_sample_is_drawn_before_earliest_age_or_with_zero_beta() {
        let fail = || unreachable!("a sample was drawn");
        assert!(!EarlyRefresh::new(secs(1), 1.0).is_due(secs(500), secs(600), fail));
        assert!(!EarlyRefresh::new(secs(900), 1e300).is_due(secs(299), secs(600), fail));
        assert!(!EarlyRefresh::new(secs(900), 0.0).is_due(secs(599), secs(600), fail));
    }
}
