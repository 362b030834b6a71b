//! A cached value with the state that decides whether it is usable.

use std::{
    any::Any,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    freshness::{EarlyRefresh, FOREVER, Freshness, Lifetime},
    key::Key,
    sync::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering},
    tag::TagId,
};
use crate::reason::Reason;

/// Minimum interval between two refreshes of one entry. It doubles with each attempt.
const REFRESH_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF_DOUBLINGS: u8 = 5;

/// How long a variant is kept beyond its lifetime. It determines the keys of the other variants; without
/// it one of those would also be filled under the base key.
const VARIANT_EXTRA_TTL: Duration = Duration::from_mins(10);

/// Bytes per item beyond its own fields: quick_cache's slot, index and ghost entry, the reference
/// counts and the allocator's rounding.
pub(crate) const ITEM_OVERHEAD: usize = 232;

/// The encoding of a value in a remote record. With the default methods a value has none.
pub(crate) trait Codec: Sized {
    /// The type's entries never use the remote tier, other than for purges.
    const IS_LOCAL: bool = false;

    /// Appends the encoding to `output`, or returns `None` if the value cannot be encoded.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    fn encode(&self, _output: &mut Vec<u8>) -> Option<()> {
        None
    }

    /// The inverse of `encode`. The result must not keep `bytes` alive.
    fn decode(_bytes: &[u8]) -> Option<Self> {
        None
    }
}

/// A type that the cache can store.
pub(crate) trait Value: Codec + Send + Sync + 'static {
    /// Per-thread data with which a hit is served without writing to shared memory.
    type Local: Send + 'static;

    fn to_local(&self) -> Self::Local;

    /// Heap bytes that the value holds.
    fn weight(&self) -> usize;

    /// Heap bytes that [`Local`](Self::Local) adds.
    fn local_weight(&self) -> usize {
        0
    }

    /// Whether the value applies to only some of the requests that have its key.
    fn is_variant(&self) -> bool {
        false
    }

    /// Whether the value records that the resource does not exist.
    fn is_negative(&self) -> bool {
        false
    }
}

pub(crate) struct Entry<V> {
    pub state: EntryState,
    pub value: V,
}

/// Marks a key whose last result was uncacheable, so that later requests bypass coalescing.
pub(crate) struct HitForMiss(pub Reason);

impl Codec for HitForMiss {}

impl Value for HitForMiss {
    type Local = ();

    fn to_local(&self) {}

    fn weight(&self) -> usize {
        0
    }
}

/// A type-erased entry. Responses, values and markers share one store and one budget.
pub(crate) trait AnyEntry: Any + Send + Sync {
    fn state(&self) -> &EntryState;

    /// Bytes charged to the memory budget.
    fn weight(&self) -> usize;

    /// Time from `now` until the entry has no further use.
    fn get_remaining_lifetime(&self, now: Instant) -> Duration;
}

impl<V: Value> AnyEntry for Entry<V> {
    fn state(&self) -> &EntryState {
        &self.state
    }

    fn weight(&self) -> usize {
        let EntryState { key, metadata, .. } = &self.state;
        size_of::<Self>() + ITEM_OVERHEAD + key.len() + size_of_val(&*metadata.tags) + self.value.weight()
    }

    fn get_remaining_lifetime(&self, now: Instant) -> Duration {
        let (state, lifetime) = (&self.state, &self.state.metadata.lifetime);
        let extra_ttl = if self.value.is_variant() { VARIANT_EXTRA_TTL } else { Duration::ZERO };
        let windows = (lifetime.total() - lifetime.fresh).saturating_add(extra_ttl);
        state.expiry_age().saturating_add(windows).saturating_sub(state.age(now)).min(FOREVER)
    }
}

impl dyn AnyEntry {
    pub fn downcast<V: Value>(self: Arc<Self>) -> Option<Arc<Entry<V>>> {
        (self as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub fn downcast_ref<V: Value>(&self) -> Option<&Entry<V>> {
        (self as &dyn Any).downcast_ref()
    }
}

/// Returns an id that is unique across processes with high probability. It does not use `fastrand`,
/// which the application may have seeded.
pub(crate) fn generate_unique_id() -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    static COUNTER: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    HASHER.hash_one(COUNTER.fetch_add(1, Ordering::Relaxed))
}

/// The immutable properties of an entry. They are stored with it in the remote tier.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct EntryMetadata {
    /// Identifies the origin call, on all nodes.
    pub id: u64,
    pub lifetime: Lifetime,
    pub fill_time: Duration,
    pub tags: Box<[TagId]>,
}

/// This node's state of an entry. Deadlines are stored as ages of the entry.
pub(crate) struct EntryState {
    pub key: Key,
    pub metadata: EntryMetadata,
    /// No hard purge with a generation up to this one applies to the entry.
    pub validated_generation: AtomicU64,
    /// The purge log may have lost a purge of the entry, so the entry's trust is never extended.
    may_have_missed_purge: AtomicBool,
    /// The value comes from an earlier entry that the origin confirmed.
    pub is_renewal: bool,
    /// The entry was replaced, removed or evicted from the memory store.
    pub is_removed: AtomicBool,
    /// The entry has been read from the memory store.
    pub was_read: AtomicBool,
    /// The remote tier cannot hold the value, so a current purge log is enough to trust the entry.
    pub is_local_only: AtomicBool,
    /// Number of origin calls that denied access since the entry was filled.
    pub denial_count: AtomicU8,
    /// Number of thread cache slots that hold the entry.
    pub slot_count: AtomicU32,
    created_at: Instant,
    initial_age: Duration,
    early_refresh: EarlyRefresh,
    /// `lifetime.fresh`, or less after a soft purge.
    expiry_age: AtomicDuration,
    /// From this age the entry is not fresh until the remote tier confirms it.
    trust_expiry_age: AtomicDuration,
    /// From this age a hit starts that confirmation in the background.
    remote_check_age: AtomicDuration,
    next_refresh_age: AtomicDuration,
    refresh_count: AtomicU8,
    /// Keeps a positive XFetch sample until a request starts the refresh.
    is_refresh_due: AtomicBool,
}

impl EntryState {
    /// `age` is the entry's age at `now`, and `beta` the policy's early refresh parameter.
    pub fn new(key: Key, metadata: EntryMetadata, beta: f64, generation: u64, age: Duration, now: Instant) -> Self {
        Self {
            key,
            validated_generation: AtomicU64::new(generation),
            may_have_missed_purge: AtomicBool::new(false),
            is_renewal: false,
            is_removed: AtomicBool::new(false),
            was_read: AtomicBool::new(false),
            is_local_only: AtomicBool::new(false),
            denial_count: AtomicU8::new(0),
            slot_count: AtomicU32::new(0),
            created_at: now,
            initial_age: age,
            early_refresh: EarlyRefresh::new(metadata.fill_time, beta),
            expiry_age: AtomicDuration::new(metadata.lifetime.fresh),
            trust_expiry_age: AtomicDuration::new(Duration::MAX),
            remote_check_age: AtomicDuration::new(Duration::MAX),
            next_refresh_age: AtomicDuration::new(Duration::ZERO),
            refresh_count: AtomicU8::new(0),
            is_refresh_due: AtomicBool::new(false),
            metadata,
        }
    }

    /// Time from the origin's response to `instant`.
    pub fn age(&self, instant: Instant) -> Duration {
        (self.initial_age + instant.saturating_duration_since(self.created_at))
            .saturating_sub(self.created_at.saturating_duration_since(instant))
    }

    pub fn get_instant_at_age(&self, age: Duration) -> Instant {
        (self.created_at + age.min(FOREVER)).checked_sub(self.initial_age).unwrap_or(self.created_at)
    }

    /// The instant from which the entry needs the remote tier's confirmation.
    pub fn trusted_until(&self) -> Instant {
        self.get_instant_at_age(self.trust_expiry_age.load())
    }

    /// Makes the early refresh due if the entry is old enough for one. Returns whether it is.
    pub fn request_early_refresh(&self, now: Instant) -> bool {
        let is_due = self.age(now) >= self.early_refresh.earliest_age(self.expiry_age());
        if is_due {
            self.is_refresh_due.store(true, Ordering::Relaxed);
        }
        is_due
    }

    /// The age at which the entry stops being fresh.
    pub fn expiry_age(&self) -> Duration {
        self.expiry_age.load()
    }

    /// Whether the entry existed at `instant` and was past its stale-while-revalidate window.
    pub fn was_unusable_at(&self, instant: Instant) -> bool {
        let age = self.age(instant);
        !age.is_zero() && age >= self.expiry_age() + self.metadata.lifetime.stale_while_revalidate
    }

    pub fn is_soft_purged(&self) -> bool {
        self.expiry_age() < self.metadata.lifetime.fresh
    }

    /// If `purged_at` is unknown, the stale windows start at age 0.
    pub fn apply_soft_purge(&self, purged_at: Option<Instant>) {
        let age = purged_at.map_or_default(|instant| self.age(instant));
        self.expiry_age.0.fetch_min(to_nanos(age), Ordering::AcqRel);
    }

    /// Trusts the entry for `memory_ttl` from `validated_at`, when no purge of it had been missed.
    pub fn extend_trust(&self, validated_at: Instant, memory_ttl: Duration) {
        let trust_expiry_age = self.age(validated_at + memory_ttl);
        self.trust_expiry_age.store(trust_expiry_age);
        self.remote_check_age.store(trust_expiry_age.saturating_sub(memory_ttl / 4));
    }

    pub fn may_have_missed_purge(&self) -> bool {
        self.may_have_missed_purge.load(Ordering::Acquire)
    }

    /// Marks the entry, and moves its background check to a random earlier time, which spreads the
    /// refreshes that follow a loss.
    pub fn record_purge_loss(&self, now: Instant) {
        if !self.may_have_missed_purge.swap(true, Ordering::AcqRel) {
            let (age, check_age) = (self.age(now), self.remote_check_age.load());
            let fraction = (self.metadata.id >> 40) as f64 / f64::from(1 << 24);
            self.remote_check_age.store(age + check_age.saturating_sub(age).mul_f64(fraction));
        }
    }

    /// `cap` is the longest lifetime that the reader accepts. `is_log_current` returns whether this node
    /// has read the purge log within `memory_ttl`.
    pub fn check_freshness(&self, cap: &Lifetime, now: Instant, is_log_current: impl FnOnce() -> bool) -> Freshness {
        let (age, expiry_age) = (self.age(now), self.expiry_age().min(cap.fresh));
        if age >= expiry_age {
            let window = self.metadata.lifetime.stale_while_revalidate.min(cap.stale_while_revalidate);
            let is_usable = self.is_within(cap, window, now, is_log_current);
            if is_usable { Freshness::Stale } else { Freshness::Unusable }
        } else if age >= self.trust_expiry_age.load() {
            Freshness::Unusable
        } else if age < self.next_refresh_age.load() {
            Freshness::Fresh
        } else if self.sample_early_refresh(age, expiry_age) {
            Freshness::RefreshDue
        } else if age >= self.remote_check_age.load() {
            Freshness::RemoteCheckDue
        } else {
            Freshness::Fresh
        }
    }

    /// Whether the entry is less than `window` past expiry, and no missed purge is older than `memory_ttl`.
    pub fn is_within(
        &self,
        cap: &Lifetime,
        window: Duration,
        now: Instant,
        is_log_current: impl FnOnce() -> bool,
    ) -> bool {
        let age = self.age(now);
        age < self.expiry_age().min(cap.fresh).saturating_add(window)
            && (age < self.trust_expiry_age.load() || (!self.may_have_missed_purge() && is_log_current()))
    }

    fn sample_early_refresh(&self, age: Duration, expiry_age: Duration) -> bool {
        if self.early_refresh.is_due(age, expiry_age, fastrand::f64) {
            self.is_refresh_due.store(true, Ordering::Relaxed);
        }
        self.is_refresh_due.load(Ordering::Relaxed)
    }

    /// The instant until which the entry stays [`Freshness::Fresh`] unless it is purged.
    pub fn fresh_until(&self, cap: &Lifetime, now: Instant) -> Instant {
        let expiry_age = self.expiry_age().min(cap.fresh);
        let refresh_age = self.early_refresh.earliest_age(expiry_age).min(self.remote_check_age.load());
        let limit = refresh_age.max(self.next_refresh_age.load()).min(expiry_age).min(self.trust_expiry_age.load());
        now + limit.saturating_sub(self.age(now)).min(FOREVER)
    }

    /// Returns `true` to exactly one caller per backoff interval, which then starts the refresh.
    pub fn claim_refresh(&self, now: Instant) -> bool {
        let age = self.age(now);
        let doublings = self.refresh_count.load(Ordering::Relaxed).min(MAX_BACKOFF_DOUBLINGS);
        let next_age = to_nanos(age + REFRESH_BACKOFF * (1 << doublings));
        let claim = |current| (to_nanos(age) >= current).then_some(next_age);
        let is_claimed = self.next_refresh_age.0.try_update(Ordering::AcqRel, Ordering::Acquire, claim).is_ok();
        if is_claimed {
            self.refresh_count.store(doublings + 1, Ordering::Relaxed);
            self.is_refresh_due.store(false, Ordering::Relaxed);
        }
        is_claimed
    }

    pub fn reset_refresh_backoff(&self) {
        self.refresh_count.store(0, Ordering::Relaxed);
        self.next_refresh_age.store(Duration::ZERO);
    }
}

/// A `Duration` in nanoseconds, saturating at about 584 years.
struct AtomicDuration(AtomicU64);

impl AtomicDuration {
    fn new(duration: Duration) -> Self {
        Self(AtomicU64::new(to_nanos(duration)))
    }

    fn load(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Acquire))
    }

    fn store(&self, duration: Duration) {
        self.0.store(to_nanos(duration), Ordering::Release);
    }
}

fn to_nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}
