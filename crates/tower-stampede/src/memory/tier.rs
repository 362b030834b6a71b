//! Reads and writes of the memory tier, with purges applied. [`MemoryTier::read`] is the path of a hit.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::{store::Store, sweeper::SweepSchedule, thread_cache::ThreadCache};
use crate::{
    metrics::{Counters, set_gauge},
    model::{
        entry::{AnyEntry, Entry, HitForMiss, Value},
        freshness::Freshness,
        key::{Key, KeyBuf, KeyRef, Selector},
        purge_index::PurgeIndex,
    },
    policy::PolicySettings,
    reason::Reason,
};

/// Maximum number of keys that one read visits on the way to its variant.
const MAX_VARIANT_DEPTH: usize = 5;

/// An entry is released this long after its lifetime. Until then its refill can still see what it replaces.
const SWEEP_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// The value that contains a tier. The sweeper's task must not keep it alive.
pub(crate) type TierOwner = Weak<dyn AsRef<MemoryTier> + Send + Sync>;

/// What the tier holds for a key.
pub(crate) enum Lookup<V> {
    Absent,
    HitForMiss(Reason),
    /// An entry that is not purged. It may be expired.
    Entry(Arc<Entry<V>>),
}

impl<V> Lookup<V> {
    pub fn into_entry(self) -> Option<Arc<Entry<V>>> {
        match self {
            Self::Entry(entry) => Some(entry),
            Self::Absent | Self::HitForMiss(_) => None,
        }
    }
}

/// A fresh entry that needs no refresh.
pub(crate) struct Hit<'a, V: Value> {
    pub entry: &'a Arc<Entry<V>>,
    pub local: Option<&'a mut V::Local>,
    pub now: Instant,
}

pub(crate) struct MemoryTier {
    store: Store,
    thread_cache: ThreadCache,
    purges: Arc<PurgeIndex>,
    owner: TierOwner,
    sweeps: Arc<SweepSchedule>,
    /// The purge generation up to which a sweep has been scheduled.
    swept_generation: AtomicU64,
}

impl MemoryTier {
    pub fn new(
        store_bytes: usize,
        thread_cache_bytes: usize,
        max_body_bytes: usize,
        purges: Arc<PurgeIndex>,
        counters: Arc<Counters>,
        owner: TierOwner,
    ) -> Self {
        let thread_cache = ThreadCache::new(thread_cache_bytes, Arc::clone(&purges));
        let store = Store::new(store_bytes, max_body_bytes, counters, Arc::clone(&thread_cache.removals));
        Self {
            store,
            thread_cache,
            purges,
            owner,
            sweeps: Arc::new(SweepSchedule::new()),
            swept_generation: AtomicU64::new(0),
        }
    }

    /// Finds the request's variant of `key` and, if it is a [`Hit`], passes it to `serve`.
    ///
    /// `select_variant` returns the selector of the request's variant when given a different one.
    /// On return `key` is the key of the last variant that was looked up.
    #[inline]
    pub fn read<V: Value, R>(
        &self,
        key: &mut KeyBuf,
        policy: &PolicySettings,
        select_variant: impl Fn(&V) -> Option<Selector>,
        serve: impl FnOnce(Hit<'_, V>) -> R,
    ) -> Result<R, Lookup<V>> {
        let now = Instant::now();
        for _ in 0..MAX_VARIANT_DEPTH {
            let selector = 'step: {
                let mut handle = self.thread_cache.borrow_slot(key.as_bytes());
                if let Some(handle) = &mut handle
                    && let Some(slot) = handle.get::<V>()
                {
                    if self.thread_cache.validate_slot(slot, policy, now) {
                        match slot.is_variant.then(|| select_variant(&slot.entry.value)).flatten() {
                            Some(selector) => break 'step selector,
                            None => return Ok(serve(Hit { entry: &slot.entry, local: Some(&mut slot.local), now })),
                        }
                    }
                    handle.clear();
                }
                let entry = match self.find::<V>(key.borrowed(), now) {
                    Lookup::Entry(entry) => entry,
                    other => return Err(other),
                };
                let is_fresh = policy.check_freshness(&entry, now, || false) == Freshness::Fresh;
                let slot =
                    handle.as_mut().filter(|_| is_fresh).and_then(|handle| handle.try_insert(&entry, policy, now));
                match select_variant(&entry.value) {
                    Some(selector) => selector,
                    None if is_fresh => {
                        return Ok(serve(Hit { entry: &entry, local: slot.map(|slot| &mut slot.local), now }));
                    }
                    None => return Err(Lookup::Entry(entry)),
                }
            };
            key.select_variant(&selector);
        }
        Err(Lookup::Absent)
    }

    /// Looks `key` up in the shared store, and removes its entry if that is purged.
    pub fn find<V: Value>(&self, key: KeyRef<'_>, now: Instant) -> Lookup<V> {
        let Some(entry) = self.store.get(key) else { return Lookup::Absent };
        if !self.purges.validate_entry(entry.state()) {
            self.store.remove_entry(&*entry);
            return Lookup::Absent;
        }
        match entry.downcast_ref::<HitForMiss>() {
            Some(marker) if marker.state.age(now) < marker.state.expiry_age() => Lookup::HitForMiss(marker.value.0),
            _ => entry.downcast().map_or(Lookup::Absent, Lookup::Entry),
        }
    }

    pub fn max_entry_bytes(&self) -> usize {
        self.store.max_item_weight()
    }

    pub fn can_store(&self, entry: &dyn AnyEntry) -> bool {
        entry.weight() <= self.store.max_item_weight()
    }

    pub fn insert(&self, entry: Arc<dyn AnyEntry>) {
        let now = Instant::now();
        self.schedule_sweep(now + entry.get_remaining_lifetime(now) + SWEEP_GRACE_PERIOD);
        self.store.insert(entry);
        self.export_size();
    }

    fn export_size(&self) {
        set_gauge("stampede_entries", || self.entry_count());
        set_gauge("stampede_bytes", || self.used_bytes());
    }

    /// Schedules a sweep if there have been purges since the last call.
    pub fn schedule_purge_sweep(&self) {
        let generation = self.purges.generation();
        if self.swept_generation.swap(generation, Ordering::Relaxed) != generation && self.entry_count() > 0 {
            self.schedule_sweep(Instant::now());
        }
    }

    fn schedule_sweep(&self, due_at: Instant) {
        self.sweeps.schedule_sweep(due_at, || run_sweeper(Weak::clone(&self.owner), Arc::clone(&self.sweeps)));
    }

    /// Removes the purged and expired entries, and schedules the next sweep.
    async fn sweep_entries(&self) {
        let (now, mut next_due, mut has_removed) = (Instant::now(), None::<Instant>, false);
        let grace_start = now.checked_sub(SWEEP_GRACE_PERIOD).unwrap_or(now);
        for entry in self.store.scan_entries() {
            let is_valid = self.purges.validate_entry(entry.state());
            let remaining = entry.get_remaining_lifetime(now);
            if is_valid && !entry.get_remaining_lifetime(grace_start).is_zero() {
                let due_at = now + remaining + SWEEP_GRACE_PERIOD;
                next_due = Some(next_due.map_or(due_at, |earliest| earliest.min(due_at)));
            } else {
                self.store.remove_entry(&*entry);
                has_removed = true;
            }
            tokio::task::coop::consume_budget().await;
        }
        self.thread_cache.release_removed();
        self.export_size();
        // The next sweep releases the lists of the variants that this one removed.
        has_removed.then_some(now).or(next_due).inspect(|&due_at| self.schedule_sweep(due_at));
    }

    pub fn remove(&self, key: &Key) {
        self.store.remove_key(key.borrowed());
    }

    /// Charges the budget for an entry whose value has grown.
    pub fn reweigh(&self, entry: &dyn AnyEntry) {
        self.store.reweigh(entry);
    }

    pub fn entry_count(&self) -> u64 {
        self.store.entry_count()
    }

    pub fn used_bytes(&self) -> u64 {
        self.store.used_bytes() + self.thread_cache.used_bytes()
    }
}

impl Drop for MemoryTier {
    fn drop(&mut self) {
        self.sweeps.stop_task();
    }
}

/// Boxed, because a sweep refers to this function.
fn run_sweeper(owner: TierOwner, sweeps: Arc<SweepSchedule>) -> futures_util::future::BoxFuture<'static, ()> {
    Box::pin(async move {
        let mut entry_count = 0;
        loop {
            sweeps.wait_until_due(entry_count).await;
            let Some(owner) = owner.upgrade() else { return };
            let tier = (*owner).as_ref();
            tier.sweep_entries().await;
            entry_count = tier.entry_count() as u32;
        }
    })
}
