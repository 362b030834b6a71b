//! The components of one cache.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{task::JoinHandle, time::Instant};

use super::{
    admission::{Admission, AdmissionConfig},
    backoff::BackoffTable,
    fill_context::FillContext,
    single_flight::FlightTable,
};
use crate::{
    error::PurgeError,
    memory::{
        budget::Budget,
        tier::{Hit, Lookup, MemoryTier},
    },
    metrics::{Counters, Event, NamedCounterRegistry},
    model::{
        entry::{Entry, Value},
        key::{KeyBuf, Selector},
        layer_id::LayerRegistry,
        purge_index::{BYTES_PER_PURGE, PurgeIndex},
        tag::{ClassId, Purge},
    },
    policy::PolicySettings,
    remote::{
        client::{HeartbeatHooks, RemoteConfig},
        quota::Quota,
        tier::RemoteTier,
    },
    stats::{RedisState, Stats},
};

/// Maximum number of concurrent background refreshes. Beyond it an entry is refreshed later or on its miss.
const MAX_REFRESHES: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub memory_bytes: usize,
    pub max_body_bytes: usize,
    pub origin_timeout: Duration,
}

/// Wraps the future of a fill that runs in its own task. It is called in the task of the request.
pub(crate) type FillWrapper = Arc<dyn Fn(BoxFuture<'static, ()>) -> BoxFuture<'static, ()> + Send + Sync>;

pub(crate) struct Engine {
    fill_wrappers: Vec<FillWrapper>,
    pub named_counters: NamedCounterRegistry,
    pub limits: Limits,
    pub counters: Arc<Counters>,
    pub memory: MemoryTier,
    pub remote: Option<RemoteTier>,
    pub value_layers: LayerRegistry,
    pub purges: Arc<PurgeIndex>,
    pub admission: Arc<Admission>,
    pub(super) backoff: BackoffTable,
    pub(super) flights: FlightTable,
    pub(super) refresh_budget: Arc<Budget>,
}

impl Engine {
    pub fn new(
        limits: Limits,
        admission: AdmissionConfig,
        fill_wrappers: Vec<FillWrapper>,
        remote: Option<RemoteConfig>,
    ) -> Arc<Self> {
        let thread_cache_bytes = limits.memory_bytes / 8;
        let purge_index_bytes = (limits.memory_bytes / 16).min(32 << 20);
        let backoff_bytes = limits.memory_bytes / 64;
        let store_bytes = limits.memory_bytes - thread_cache_bytes - purge_index_bytes - backoff_bytes;
        let counters = Arc::<Counters>::default();
        let purges = Arc::new(PurgeIndex::new((purge_index_bytes / BYTES_PER_PURGE).max(64), remote.is_some()));
        let admission = Arc::new(Admission::new(admission, remote.is_some()));
        Arc::new_cyclic(|engine: &Weak<Self>| Self {
            limits,
            memory: MemoryTier::new(
                store_bytes,
                thread_cache_bytes,
                limits.max_body_bytes,
                Arc::clone(&purges),
                Arc::clone(&counters),
                Weak::clone(engine) as _,
            ),
            remote: remote.map(|config| {
                RemoteTier::new(config, build_hooks(Weak::clone(engine), &admission), Arc::clone(&purges))
            }),
            backoff: BackoffTable::new(backoff_bytes, limits.origin_timeout),
            admission,
            fill_wrappers,
            named_counters: NamedCounterRegistry::default(),
            flights: FlightTable::new(),
            value_layers: LayerRegistry::default(),
            refresh_budget: Budget::new(MAX_REFRESHES),
            counters,
            purges,
        })
    }

    /// As [`MemoryTier::read`]. A hit also becomes a part of the fill that the current task runs inside.
    #[inline(always)]
    pub fn read_memory<V: Value, R>(
        &self,
        key: &mut KeyBuf,
        policy: &PolicySettings,
        select_variant: impl Fn(&V) -> Option<Selector>,
        serve: impl FnOnce(Hit<'_, V>) -> R,
    ) -> Result<R, Lookup<V>> {
        if !FillContext::is_active() {
            return self.memory.read(key, policy, select_variant, serve);
        }
        self.read_part(key, policy, select_variant, serve)
    }

    #[cold]
    #[inline(never)]
    fn read_part<V: Value, R>(
        &self,
        key: &mut KeyBuf,
        policy: &PolicySettings,
        select_variant: impl Fn(&V) -> Option<Selector>,
        serve: impl FnOnce(Hit<'_, V>) -> R,
    ) -> Result<R, Lookup<V>> {
        self.memory.read(key, policy, select_variant, |hit| {
            self.record_part(hit.entry, policy);
            serve(hit)
        })
    }

    /// Adds `entry`, read under `policy`, to the fill that the current task runs inside, if there is one.
    #[inline]
    pub fn record_part<V: Value>(&self, entry: &Entry<V>, policy: &PolicySettings) {
        FillContext::update_current_parts(|parts| {
            let lifetime = policy.cap_lifetime(entry.state.metadata.lifetime, entry.value.is_negative());
            parts.add_entry(self.remote.as_ref(), &entry.state, lifetime.fresh);
        });
    }

    pub(super) fn spawn_fill_task(&self, fill: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        tokio::spawn(self.fill_wrappers.iter().fold(Box::pin(fill) as BoxFuture<'_, ()>, |fill, wrap| wrap(fill)))
    }

    /// Applies `purges` on this node, sends them in the background and returns their generation.
    pub fn apply_purges(&self, purges: &[Purge]) -> u64 {
        self.counters.count_event(Event::Purge, || "");
        let generation = self.purges.apply_local(purges, Instant::now());
        self.remote.as_ref().inspect(|remote| remote.request_sync());
        self.memory.schedule_purge_sweep();
        generation
    }

    /// Tells all nodes that entries of `class` may be cached.
    pub fn declare_class(&self, class: ClassId) {
        if self.purges.declare_class(class) {
            self.remote.as_ref().inspect(|remote| remote.request_sync());
        }
    }

    /// Applies `purges` and waits until the shared log has them.
    pub async fn publish_purges(&self, purges: &[Purge]) -> Result<(), PurgeError> {
        let generation = self.apply_purges(purges);
        match &self.remote {
            Some(remote) => remote.wait_until_confirmed(generation).await,
            None => Ok(()),
        }
    }

    pub fn stats(&self) -> Stats {
        Stats {
            origin: self.admission.stats(),
            entries: self.memory.entry_count(),
            bytes: self.memory.used_bytes(),
            redis: self.remote.as_ref().map_or(RedisState::Off, RemoteTier::state),
            ..self.named_counters.snapshot(&self.counters)
        }
    }

    pub fn is_purge_log_current(&self, now: Instant) -> bool {
        self.remote.as_ref().is_none_or(|remote| remote.is_purge_log_current(now))
    }
}

impl AsRef<MemoryTier> for Engine {
    fn as_ref(&self) -> &MemoryTier {
        &self.memory
    }
}

fn build_hooks(engine: Weak<Engine>, admission: &Arc<Admission>) -> HeartbeatHooks {
    HeartbeatHooks {
        quota: admission.config.shared_limit.map(|total| Quota { total, holder: Arc::clone(admission) as _ }),
        after_sync: Box::new(move || _ = engine.upgrade().map(|engine| engine.memory.schedule_purge_sweep())),
    }
}
