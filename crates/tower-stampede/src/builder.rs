//! The settings of a [`Cache`].

use std::{fmt, pin::Pin, sync::Arc, time::Duration};

use http::HeaderName;

use crate::{
    cache::Cache,
    engine::{
        admission::AdmissionConfig,
        core::{Engine, FillWrapper, Limits},
    },
    error::ConfigError,
    http::{
        name_patterns::NamePatterns,
        settings::{HttpCache, HttpSettings},
        split_detector::SplitDetector,
    },
    memory::budget::Budget,
    model::freshness::FOREVER,
    remote::client::RemoteConfig,
};

const DEFAULT_MEMORY_BYTES: usize = 256 << 20;
const DEFAULT_MAX_BODY_BYTES: usize = 4 << 20;
const MIN_MEMORY_BYTES: usize = 16 << 10;
const DEFAULT_QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENCY: usize = 1 << 30;

impl Cache {
    /// Creates a memory-only cache with the default settings.
    pub fn new() -> Self {
        Self::builder().build().expect("the default settings are valid")
    }

    /// Returns a builder with the default settings.
    pub fn builder() -> CacheBuilder {
        CacheBuilder::default()
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self::new()
    }
}

/// Builds a [`Cache`].
///
/// ```
/// use std::time::Duration;
/// use tower_stampede::Cache;
///
/// let cache = Cache::builder()
///     .memory_bytes(64 << 20)
///     .origin_timeout(Duration::from_secs(10))
///     .build()?;
/// # Ok::<(), tower_stampede::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct CacheBuilder {
    memory_bytes: usize,
    max_body_bytes: Option<usize>,
    origin_timeout: Duration,
    stream_timeout: Duration,
    origin_concurrency: Option<usize>,
    shared_origin_concurrency: Option<usize>,
    queue_timeout: Option<Duration>,
    fill_wrappers: Vec<FillWrapper>,
    invalidate_on_write: bool,
    cache_status: bool,
    credential_headers: Vec<String>,
    ignored_headers: NamePatterns,
    per_request_headers: Vec<String>,
    #[cfg(feature = "redis")]
    redis: Option<(String, String)>,
    memory_ttl: Duration,
    redis_timeout: Duration,
    version: String,
}

impl Default for CacheBuilder {
    fn default() -> Self {
        Self {
            memory_bytes: DEFAULT_MEMORY_BYTES,
            max_body_bytes: None,
            origin_timeout: Duration::from_secs(30),
            stream_timeout: Duration::from_secs(2),
            origin_concurrency: None,
            shared_origin_concurrency: None,
            queue_timeout: None,
            fill_wrappers: Vec::new(),
            invalidate_on_write: true,
            cache_status: true,
            credential_headers: Vec::new(),
            ignored_headers: NamePatterns::default(),
            per_request_headers: Vec::new(),
            #[cfg(feature = "redis")]
            redis: None,
            memory_ttl: Duration::from_secs(15),
            redis_timeout: Duration::from_millis(100),
            version: String::new(),
        }
    }
}

impl CacheBuilder {
    /// The memory budget, including the purge index and thread caches. The default is 256 MiB.
    pub fn memory_bytes(self, memory_bytes: usize) -> Self {
        Self { memory_bytes, ..self }
    }

    /// Larger responses are not stored. The default is 4 MiB, or a quarter of the memory budget if that
    /// is less. The maximum is three quarters of the budget. A value may be four times as large, if the
    /// budget has the capacity.
    pub fn max_body_bytes(self, bytes: usize) -> Self {
        Self { max_body_bytes: Some(bytes), ..self }
    }

    /// How long an origin call may take before it counts as failed. The default is 30 s.
    /// A layer whose call has reached an inner policy waits for that policy's two attempts.
    pub fn origin_timeout(self, timeout: Duration) -> Self {
        Self { origin_timeout: timeout.min(FOREVER), ..self }
    }

    /// Fixes the number of concurrent origin calls on this node. By default each route and each loader
    /// has a limit that adapts to its latency.
    pub fn origin_concurrency(self, limit: usize) -> Self {
        Self { origin_concurrency: Some(limit.min(MAX_CONCURRENCY)), ..self }
    }

    /// Fixes the number of concurrent origin calls over all nodes of the namespace, which divide it by
    /// demand. Each node gets at least 1. Without Redis it applies to this node.
    pub fn shared_origin_concurrency(self, limit: usize) -> Self {
        Self { shared_origin_concurrency: Some(limit.min(MAX_CONCURRENCY)), ..self }
    }

    /// How long an origin call may wait for a permit before its requests are refused. The default is
    /// 10 s, or [`origin_timeout`](Self::origin_timeout) while an adaptive limit is still growing.
    pub fn queue_timeout(self, timeout: Duration) -> Self {
        Self { queue_timeout: Some(timeout.min(FOREVER)), ..self }
    }

    /// Wraps each fill that runs in a task of its own, to carry task-locals or a tracing context into it.
    /// `wrap` is called in the task of the request that starts the fill. May be repeated.
    ///
    /// The fill's result is shared, so carry nothing that changes it.
    ///
    /// ```
    /// tokio::task_local!(static REQUEST_ID: u64);
    ///
    /// let builder = tower_stampede::Cache::builder()
    ///     .wrap_fill(|fill| REQUEST_ID.scope(REQUEST_ID.try_get().unwrap_or(0), fill));
    /// ```
    pub fn wrap_fill<F: Future<Output = ()> + Send + 'static>(
        mut self,
        wrap: impl Fn(Pin<Box<dyn Future<Output = ()> + Send>>) -> F + Send + Sync + 'static,
    ) -> Self {
        self.fill_wrappers.push(Arc::new(move |fill| Box::pin(wrap(fill))));
        self
    }

    /// Whether a successful request with an unsafe method invalidates its URL. It does by default.
    pub fn invalidate_on_write(self, invalidate_on_write: bool) -> Self {
        Self { invalidate_on_write, ..self }
    }

    /// How long a body of unknown length may stay open before it is no longer stored, and how long
    /// requests can join a response that is not being stored. The default is 2 s.
    pub fn stream_timeout(self, timeout: Duration) -> Self {
        Self { stream_timeout: timeout.min(FOREVER), ..self }
    }

    /// Whether responses carry `Cache-Status`. They do by default.
    pub fn cache_status(self, cache_status: bool) -> Self {
        Self { cache_status, ..self }
    }

    /// Adds a request header to those that count as credentials. May be repeated.
    pub fn credential_header(mut self, name: impl AsRef<str>) -> Self {
        self.credential_headers.push(name.as_ref().to_owned());
        self
    }

    /// Excludes these request headers from the keys of all layers, as
    /// [`RequestKey::ignore_headers`](crate::RequestKey::ignore_headers) does for one.
    pub fn ignore_headers(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.ignored_headers.add_header_patterns(names);
        self
    }

    /// Adds a response header to those, like request ids, that only the request which called the
    /// origin gets. May be repeated.
    pub fn per_request_header(mut self, name: impl AsRef<str>) -> Self {
        self.per_request_headers.push(name.as_ref().to_owned());
        self
    }

    /// Shares entries, origin calls and purges with every cache that has the same Redis and
    /// `namespace`. The URL starts with `redis://`, `redis-sentinel://` or `redis-cluster://`;
    /// for TLS, with `rediss` in place of `redis`.
    #[cfg(feature = "redis")]
    pub fn redis(self, url: impl Into<String>, namespace: impl Into<String>) -> Self {
        Self { redis: Some((url.into(), namespace.into())), ..self }
    }

    /// With Redis, how long memory serves an entry without checking it there, and so the maximum
    /// purge delay on a disconnected node. While it is disconnected, each key in use costs one origin
    /// call in this time. The default is 15 s.
    #[cfg(feature = "redis")]
    pub fn memory_ttl(self, ttl: Duration) -> Self {
        Self { memory_ttl: ttl.min(FOREVER), ..self }
    }

    /// The maximum time that a request waits for Redis. The default is 100 ms; raise it if a
    /// round trip takes more than about 30 ms.
    #[cfg(feature = "redis")]
    pub fn redis_timeout(self, timeout: Duration) -> Self {
        Self { redis_timeout: timeout.min(FOREVER), ..self }
    }

    /// Keeps this deployment's entries in Redis apart from those of other versions. Purges still
    /// reach all of them.
    #[cfg(feature = "redis")]
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// Checks the settings and builds the cache. It never waits for Redis.
    ///
    /// # Errors
    ///
    /// Returns a [`ConfigError`] that names the first invalid setting.
    pub fn build(self) -> Result<Cache, ConfigError> {
        self.build_with_remote(self.build_remote_config()?)
    }

    pub(crate) fn build_with_remote(&self, remote: Option<RemoteConfig>) -> Result<Cache, ConfigError> {
        let limits = self.build_limits()?;
        let settings = HttpSettings {
            cache_status: self.cache_status,
            stream_timeout: self.stream_timeout,
            invalidate_on_write: self.invalidate_on_write,
            credential_headers: parse_header_names("credential_header", &self.credential_headers)?,
            ignored_headers: self.ignored_headers.clone(),
            per_request_headers: parse_header_names("per_request_header", &self.per_request_headers)?,
            buffer_budget: Budget::new((limits.memory_bytes / 2).max(limits.max_body_bytes * 2)),
        };
        Ok(Cache(Arc::new(HttpCache {
            engine: Engine::new(limits, self.build_admission_config()?, self.fill_wrappers.clone(), remote),
            settings,
            layers: Default::default(),
            write_budget: Default::default(),
            split_detector: SplitDetector::new(),
        })))
    }

    fn build_limits(&self) -> Result<Limits, ConfigError> {
        let memory_bytes = self.memory_bytes;
        if memory_bytes < MIN_MEMORY_BYTES {
            return Err(ConfigError::new("memory_bytes", format!("{memory_bytes} is less than {MIN_MEMORY_BYTES}")));
        }
        let max_body_bytes = self.max_body_bytes.unwrap_or(DEFAULT_MAX_BODY_BYTES.min(memory_bytes / 4));
        // A Redis string is at most 512 MiB.
        let maximum = (memory_bytes / 4 * 3).min(500 << 20);
        if max_body_bytes > maximum {
            let message =
                format!("{max_body_bytes} exceeds {maximum}, the maximum when `memory_bytes` is {memory_bytes}");
            return Err(ConfigError::new("max_body_bytes", message));
        }
        for (setting, duration, minimum_ms) in [
            ("origin_timeout", self.origin_timeout, 1),
            ("stream_timeout", self.stream_timeout, 1),
            ("memory_ttl", self.memory_ttl, 10),
            ("redis_timeout", self.redis_timeout, 10),
        ] {
            if duration < Duration::from_millis(minimum_ms) {
                return Err(ConfigError::new(setting, format!("{duration:?} is less than {minimum_ms} ms")));
            }
        }
        Ok(Limits { memory_bytes, max_body_bytes, origin_timeout: self.origin_timeout })
    }

    fn build_admission_config(&self) -> Result<AdmissionConfig, ConfigError> {
        let (node_limit, shared_limit) = (self.origin_concurrency, self.shared_origin_concurrency);
        for (setting, limit) in [("origin_concurrency", node_limit), ("shared_origin_concurrency", shared_limit)] {
            (limit != Some(0)).ok_or_else(|| ConfigError::new(setting, "0 is less than 1"))?;
        }
        let queue_timeout = self.queue_timeout.unwrap_or(DEFAULT_QUEUE_TIMEOUT);
        let ramp_up_timeout = self.queue_timeout.unwrap_or(self.origin_timeout.max(queue_timeout));
        Ok(AdmissionConfig { node_limit, shared_limit, queue_timeout, ramp_up_timeout })
    }

    fn build_remote_config(&self) -> Result<Option<RemoteConfig>, ConfigError> {
        #[cfg(feature = "redis")]
        if let Some((url, namespace)) = &self.redis {
            return Ok(Some(RemoteConfig {
                store: Box::new(crate::redis::store::RedisStore::new(url, namespace)?),
                version: self.version.clone(),
                memory_ttl: self.memory_ttl,
                timeout: self.redis_timeout,
            }));
        }
        Ok(None)
    }
}

fn parse_header_names(setting: &'static str, names: &[String]) -> Result<Vec<HeaderName>, ConfigError> {
    let parse = |name: &String| {
        name.trim().parse().map_err(|_| ConfigError::new(setting, format!("{name:?} is not a header name")))
    };
    names.iter().map(parse).collect()
}

/// Omits the Redis URL, which may contain a password.
impl fmt::Debug for CacheBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder")
            .field("memory_bytes", &self.memory_bytes)
            .field("max_body_bytes", &self.max_body_bytes)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}
