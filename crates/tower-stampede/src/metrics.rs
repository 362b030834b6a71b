//! Counters for `Cache::stats` and, with the `metrics` feature, for the `metrics` facade.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use thread_local::ThreadLocal;

use crate::{
    reason::Reason,
    stats::{Stats, ValuesStats},
};

/// The `route` label of metrics and logs. It never contains text from a client.
#[derive(Clone)]
pub(crate) enum Route {
    Static(&'static str),
    Named(Arc<NamedCounters>),
    #[cfg(feature = "axum")]
    Matched(axum::extract::MatchedPath),
}

impl Route {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Static(label) => label,
            Self::Named(named) => named.name,
            #[cfg(feature = "axum")]
            Self::Matched(pattern) => pattern.as_str(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    MemoryHit,
    RedisHit,
    Miss,
    Collapsed,
    Stale,
    OriginCall,
    OriginFailure,
    EarlyRefresh,
    Eviction,
    Purge,
}

const EVENT_COUNT: usize = Event::Purge as usize + 1;

/// One thread's counters, aligned to avoid false sharing.
#[repr(align(128))]
struct ThreadCounters([AtomicU64; EVENT_COUNT + Reason::ALL.len()]);

#[derive(Default)]
pub(crate) struct Counters(ThreadLocal<ThreadCounters>);

impl Counters {
    /// `get_route` is called only with the `metrics` feature.
    #[inline]
    pub fn count_event<'a>(&self, event: Event, get_route: impl FnOnce() -> &'a str) {
        self.increment(event as usize);
        #[cfg(feature = "metrics")]
        export_event(event, get_route);
        #[cfg(not(feature = "metrics"))]
        let _ = get_route;
    }

    /// Counts and logs a request that was not cached.
    #[inline]
    pub fn count_bypass<'a>(&self, reason: Reason, get_route: impl Fn() -> &'a str) {
        self.increment(EVENT_COUNT + reason as usize);
        tracing::debug!(reason = reason.name(), route = get_route(), "not cached");
        #[cfg(feature = "metrics")]
        metrics::counter!("stampede_bypasses_total", "route" => get_route().to_owned(), "reason" => reason.name())
            .increment(1);
    }

    #[inline]
    fn increment(&self, index: usize) {
        let counter = &self.0.get_or(|| ThreadCounters([const { AtomicU64::new(0) }; _])).0[index];
        // Only this thread writes to its counters, so no read-modify-write instruction is needed.
        counter.store(counter.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    fn sum(&self, index: usize) -> u64 {
        self.0.iter().map(|thread| thread.0[index].load(Ordering::Relaxed)).sum()
    }
}

/// The counters of one name of `Values`.
pub(crate) struct NamedCounters {
    pub name: &'static str,
    pub counters: Counters,
}

#[derive(Default)]
pub(crate) struct NamedCounterRegistry(Mutex<BTreeMap<&'static str, Arc<NamedCounters>>>);

impl NamedCounterRegistry {
    pub fn register_name(&self, name: &'static str) -> Arc<NamedCounters> {
        Arc::clone(
            self.0
                .lock()
                .entry(name)
                .or_insert_with(|| Arc::new(NamedCounters { name, counters: Counters::default() })),
        )
    }

    /// The totals of the named counters and `unnamed`.
    pub fn snapshot(&self, unnamed: &Counters) -> Stats {
        let named = self.0.lock();
        let sum = |index| named.values().map(|named| named.counters.sum(index)).sum::<u64>() + unnamed.sum(index);
        let build_values_stats = |counters: &Counters| ValuesStats {
            memory_hits: counters.sum(Event::MemoryHit as usize),
            redis_hits: counters.sum(Event::RedisHit as usize),
            misses: counters.sum(Event::Miss as usize),
            collapsed: counters.sum(Event::Collapsed as usize),
            stale: counters.sum(Event::Stale as usize),
            origin_calls: counters.sum(Event::OriginCall as usize),
            origin_failures: counters.sum(Event::OriginFailure as usize),
        };
        let reasons = Reason::ALL.iter().map(|&reason| (reason.name(), sum(EVENT_COUNT + reason as usize)));
        Stats {
            memory_hits: sum(Event::MemoryHit as usize),
            redis_hits: sum(Event::RedisHit as usize),
            misses: sum(Event::Miss as usize),
            collapsed: sum(Event::Collapsed as usize),
            stale: sum(Event::Stale as usize),
            bypasses: reasons.filter(|&(_, count)| count > 0).collect(),
            origin_calls: sum(Event::OriginCall as usize),
            origin_failures: sum(Event::OriginFailure as usize),
            early_refreshes: sum(Event::EarlyRefresh as usize),
            evictions: sum(Event::Eviction as usize),
            purges: sum(Event::Purge as usize),
            values: named.iter().map(|(&name, named)| (name, build_values_stats(&named.counters))).collect(),
            ..Stats::default()
        }
    }
}

#[cfg(feature = "metrics")]
fn export_event<'a>(event: Event, get_route: impl FnOnce() -> &'a str) {
    use metrics::counter;

    let (name, result) = match event {
        Event::MemoryHit => ("stampede_requests_total", Some("memory_hit")),
        Event::RedisHit => ("stampede_requests_total", Some("redis_hit")),
        Event::Miss => ("stampede_requests_total", Some("miss")),
        Event::Collapsed => ("stampede_requests_total", Some("collapsed")),
        Event::Stale => ("stampede_requests_total", Some("stale")),
        Event::OriginCall => ("stampede_origin_calls_total", None),
        Event::OriginFailure => ("stampede_origin_failures_total", None),
        Event::EarlyRefresh => ("stampede_early_refreshes_total", None),
        Event::Eviction => return counter!("stampede_evictions_total").increment(1),
        Event::Purge => return counter!("stampede_purges_total").increment(1),
    };
    let route = get_route().to_owned();
    match result {
        Some(result) => counter!(name, "route" => route, "result" => result).increment(1),
        None => counter!(name, "route" => route).increment(1),
    }
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn record_duration(name: &'static str, route: &Route, get_duration: impl FnOnce() -> Duration) {
    #[cfg(feature = "metrics")]
    metrics::histogram!(name, "route" => route.as_str().to_owned()).record(get_duration());
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn set_gauge(name: &'static str, get_value: impl FnOnce() -> u64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(name).set(get_value() as f64);
}

/// The gauge is the sum over all caches and classes.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn add_to_gauge(name: &'static str, delta: f64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(name).increment(delta);
}
