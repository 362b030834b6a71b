//! Cache policies.

mod deserialize;

use std::{hash::BuildHasher, ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    error::ConfigError,
    model::{
        entry::{Entry, Value},
        freshness::{FOREVER, Freshness, Lifetime},
        tag::TagId,
    },
};

/// Sets how long a response or value is cached, and which requests share it.
///
/// ```
/// use std::time::Duration;
/// use tower_stampede::Policy;
///
/// let policy = Policy::ttl(Duration::from_secs(600))
///     .stale_while_revalidate(Duration::from_secs(60))
///     .tag("catalog");
/// assert!(policy.validate().is_ok());
/// ```
#[derive(Clone, Debug)]
pub struct Policy(pub(crate) Arc<PolicySettings>);

#[derive(Clone, Debug)]
pub(crate) struct PolicySettings {
    pub ttl: Duration,
    pub from_headers: bool,
    pub jitter: RangeInclusive<f64>,
    pub beta: f64,
    pub stale_while_revalidate: Duration,
    pub stale_if_error: Duration,
    pub soft_timeout: Option<Duration>,
    pub not_found_ttl: Option<Duration>,
    pub tags: Vec<TagId>,
    pub audience: Audience,
    pub heuristic_freshness: bool,
    pub request_directives: bool,
    pub compress: bool,
    pub error: Option<ConfigError>,
    /// The first setting that applies only to HTTP.
    pub http_only_setting: Option<&'static str>,
    /// Equal for policies under which the same entries are fresh.
    pub fingerprint: u64,
}

/// How a request with credentials is handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Audience {
    Anonymous,
    Public,
    PerUser,
}

impl Policy {
    /// Fresh for at most `ttl`. A response's own `s-maxage` or `max-age` may shorten that.
    pub fn ttl(ttl: Duration) -> Self {
        Self(Arc::new(PolicySettings {
            ttl: ttl.min(FOREVER),
            from_headers: false,
            jitter: 0.9..=1.0,
            beta: 1.0,
            stale_while_revalidate: Duration::ZERO,
            stale_if_error: Duration::ZERO,
            soft_timeout: None,
            not_found_ttl: None,
            tags: Vec::new(),
            audience: Audience::Anonymous,
            heuristic_freshness: false,
            request_directives: false,
            compress: false,
            error: None,
            http_only_setting: None,
            fingerprint: 0,
        }))
        .update(|_| {})
    }

    /// Fresh until it is invalidated or evicted. The copy in Redis still expires, after 30 days.
    pub fn forever() -> Self {
        Self::ttl(FOREVER)
    }

    /// A shared cache by RFC 9111: each response states its own freshness.
    pub fn from_headers() -> Self {
        Self::forever().update_http("from_headers", |settings| settings.from_headers = true)
    }

    /// Scales each entry's TTL by a uniform sample from `range`, so that entries filled together do
    /// not expire together. The default, `0.9..=1.0`, keeps the TTL an upper bound. A lifetime
    /// that the response states is only ever shortened.
    #[must_use]
    pub fn jitter(self, range: RangeInclusive<f64>) -> Self {
        let (low, high) = (*range.start(), *range.end());
        if 0.0 < low && low <= high && high <= 10.0 {
            self.update(|settings| settings.jitter = range)
        } else {
            self.reject("jitter", format!("{range:?} must have 0 < start <= end <= 10"))
        }
    }

    /// How eagerly entries in use are refreshed before they expire (XFetch). Larger values
    /// refresh sooner, `0.0` never does, and the default is `1.0`.
    #[must_use]
    pub fn early_refresh(self, beta: f64) -> Self {
        if beta.is_finite() && beta >= 0.0 {
            self.update(|settings| settings.beta = beta)
        } else {
            self.reject("early_refresh", format!("{beta} must be a finite number, 0 or more"))
        }
    }

    /// For `window` after expiry, serves the stale entry and refreshes it in the background.
    #[must_use]
    pub fn stale_while_revalidate(self, window: Duration) -> Self {
        self.update(|settings| settings.stale_while_revalidate = window.min(FOREVER))
    }

    /// For `window` after expiry, serves the stale entry if the origin fails.
    #[must_use]
    pub fn stale_if_error(self, window: Duration) -> Self {
        self.update(|settings| settings.stale_if_error = window.min(FOREVER))
    }

    /// If a [`stale_if_error`](Self::stale_if_error) entry exists, waits at most `timeout` for the
    /// origin and then serves that entry. The fill continues.
    #[must_use]
    pub fn soft_timeout(self, timeout: Duration) -> Self {
        self.update(|settings| settings.soft_timeout = Some(timeout.min(FOREVER)))
    }

    /// Stores 404 and 410 responses for `ttl`. By default they are only shared with the requests
    /// that waited for them.
    ///
    /// For values it is the lifetime of `None`, and of a key that a batch loader leaves out.
    #[must_use]
    pub fn not_found_ttl(self, ttl: Duration) -> Self {
        self.update(|settings| settings.not_found_ttl = Some(ttl.min(FOREVER)))
    }

    /// Tags every entry, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag). May be
    /// repeated.
    #[must_use]
    pub fn tag(self, tag: impl AsRef<str>) -> Self {
        self.update(|settings| settings.tags.push(TagId::from_name(tag.as_ref())))
    }

    /// Declares that the response does not depend on credentials, so that requests which carry
    /// them are cached too. Authentication *inside* the layer does not run on a hit.
    #[must_use]
    pub fn public(self) -> Self {
        self.update_http("public", |settings| settings.audience = Audience::Public)
    }

    /// Keeps one entry per set of credentials, keyed by their digest.
    #[must_use]
    pub fn per_user(self) -> Self {
        self.update_http("per_user", |settings| settings.audience = Audience::PerUser)
    }

    /// Under [`from_headers`](Self::from_headers), gives a response with no stated lifetime a
    /// tenth of the time since its `Last-Modified`, up to a day.
    #[must_use]
    pub fn heuristic_freshness(self) -> Self {
        self.update_http("heuristic_freshness", |settings| settings.heuristic_freshness = true)
    }

    /// Obeys the `Cache-Control` of requests. That lets any client send its requests through to
    /// the origin, so it is off by default.
    #[must_use]
    pub fn request_directives(self) -> Self {
        self.update_http("request_directives", |settings| settings.request_directives = true)
    }

    /// Compresses each entry once per encoding, and picks one by `Accept-Encoding`.
    #[cfg(any(feature = "gzip", feature = "brotli", feature = "zstd"))]
    #[must_use]
    pub fn compress(self) -> Self {
        self.update_http("compress", |settings| settings.compress = true)
    }

    /// Reports the first invalid setting. Call it on a policy built from run-time values:
    /// a layer panics with this error, and
    /// [`Cache::get_or_load`](crate::Cache::get_or_load) returns it.
    ///
    /// # Errors
    ///
    /// Returns a [`ConfigError`] that names the setting.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.0.error.clone().map_or(Ok(()), Err)
    }

    /// As [`validate`](Self::validate), and also rejects a setting that a value would ignore.
    #[inline]
    pub(crate) fn validate_for_values(&self) -> Result<(), ConfigError> {
        self.validate()?;
        self.0
            .http_only_setting
            .map_or(Ok(()), |name| Err(ConfigError::new(name, "it applies only to HTTP responses, not to values")))
    }

    fn update(mut self, change: impl FnOnce(&mut PolicySettings)) -> Self {
        let settings = Arc::make_mut(&mut self.0);
        change(settings);
        let inputs = (
            settings.ttl,
            settings.not_found_ttl,
            settings.jitter.end().to_bits(),
            settings.from_headers,
            &settings.tags,
        );
        settings.fingerprint = foldhash::quality::FixedState::default().hash_one(inputs);
        self
    }

    fn update_http(self, name: &'static str, change: impl FnOnce(&mut PolicySettings)) -> Self {
        self.update(|settings| {
            settings.http_only_setting.get_or_insert(name);
            change(settings);
        })
    }

    fn reject(self, setting: &'static str, message: String) -> Self {
        self.update(|settings| {
            settings.error.get_or_insert(ConfigError::new(setting, message));
        })
    }
}

impl PolicySettings {
    /// Jitter may lengthen `ttl` but never `limit`, which the origin set.
    /// `sample` is uniform in `0..1`.
    pub fn compute_lifetime(&self, ttl: Duration, limit: Option<Duration>, sample: f64) -> Lifetime {
        let (low, high) = (self.jitter.start(), self.jitter.end());
        let scale = low + (high - low) * sample;
        let limit = limit.map_or(FOREVER, |limit| limit.min(FOREVER).mul_f64(scale.min(1.0)));
        Lifetime {
            fresh: ttl.mul_f64(scale).min(limit),
            stale_while_revalidate: self.stale_while_revalidate,
            stale_if_error: self.stale_if_error,
            ..Lifetime::default()
        }
    }

    /// Caps a lifetime that another policy may have set at the longest that this one allows.
    pub fn cap_lifetime(&self, lifetime: Lifetime, is_negative: bool) -> Lifetime {
        if self.from_headers {
            return lifetime;
        }
        let max_ttl = self.not_found_ttl.filter(|_| is_negative).unwrap_or(self.ttl);
        Lifetime {
            fresh: lifetime.fresh.min(max_ttl.mul_f64(*self.jitter.end())),
            stale_while_revalidate: lifetime.stale_while_revalidate.min(self.stale_while_revalidate),
            stale_if_error: lifetime.stale_if_error.min(self.stale_if_error),
            ..lifetime
        }
    }

    /// The lifetime of `entry` for a reader with this policy. It is `None` if the entry lacks one of the
    /// policy's tags, because a purge of that tag would not apply to it.
    pub fn get_reader_lifetime<V: Value>(&self, entry: &Entry<V>) -> Option<Lifetime> {
        let metadata = &entry.state.metadata;
        let has_tags = self.tags.iter().all(|tag| metadata.tags.binary_search(tag).is_ok());
        has_tags.then(|| self.cap_lifetime(metadata.lifetime, entry.value.is_negative()))
    }

    /// As `EntryState::check_freshness`, for a reader with this policy.
    pub fn check_freshness<V: Value>(
        &self,
        entry: &Entry<V>,
        now: Instant,
        is_log_current: impl FnOnce() -> bool,
    ) -> Freshness {
        self.get_reader_lifetime(entry)
            .map_or(Freshness::Unusable, |cap| entry.state.check_freshness(&cap, now, is_log_current))
    }

    /// As `EntryState::is_within`, for a reader with this policy.
    pub fn is_within<V: Value>(
        &self,
        entry: &Entry<V>,
        window: Duration,
        now: Instant,
        is_log_current: impl FnOnce() -> bool,
    ) -> bool {
        self.get_reader_lifetime(entry).is_some_and(|cap| entry.state.is_within(&cap, window, now, is_log_current))
    }

    /// Whether `entry` is fresh or inside its stale-if-error window.
    pub fn is_usable_on_error<V: Value>(
        &self,
        entry: &Entry<V>,
        now: Instant,
        is_log_current: impl FnOnce() -> bool,
    ) -> bool {
        self.get_reader_lifetime(entry)
            .is_some_and(|cap| entry.state.is_within(&cap, cap.stale_if_error, now, is_log_current))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn jitter_is_uniform_over_its_range() {
        let policy = Policy::ttl(HOUR).jitter(0.8..=1.2);
        let fresh = |sample| policy.0.compute_lifetime(HOUR, None, sample).fresh.as_secs_f64().round();
        assert_eq!([0.0, 0.25, 0.5, 1.0].map(fresh), [2880.0, 3240.0, 3600.0, 4320.0]);
    }

    #[test]
    fn jitter_never_exceeds_the_origin_limit() {
        let policy = Policy::forever().jitter(1.5..=2.0);
        assert_eq!(policy.0.compute_lifetime(FOREVER, Some(HOUR), 0.9).fresh, HOUR);
    }

    #[test]
    fn remote_lifetime_is_capped_by_the_policy() {
        let stored = Lifetime {
            fresh: FOREVER,
            stale_while_revalidate: FOREVER,
            stale_if_error: FOREVER,
            ..Lifetime::default()
        };
        let policy = Policy::ttl(HOUR).stale_while_revalidate(HOUR * 2).stale_if_error(HOUR * 3);
        assert_eq!(policy.0.cap_lifetime(stored, false), policy.0.compute_lifetime(HOUR, None, 1.0));
    }

    #[test]
    fn validation_error_names_the_setting() {
        let setting = |policy: Policy| policy.validate().unwrap_err().setting();
        for range in [1.2..=0.8, 0.0..=1.0, f64::NAN..=1.0, 1.0..=f64::INFINITY] {
            assert_eq!(setting(Policy::ttl(HOUR).jitter(range)), "jitter");
        }
        for beta in [-1.0, f64::NAN] {
            assert_eq!(setting(Policy::ttl(HOUR).early_refresh(beta)), "early_refresh");
        }
    }
}
