//! What one request asks of the engine.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    admission::OriginClass,
    core::Engine,
    loader::{EntrySource, LoadFailure},
};
use crate::{
    memory::tier::Lookup,
    metrics::{Counters, Event, Route},
    model::{
        entry::{Codec, Entry, EntryMetadata, EntryState, HitForMiss, Value},
        freshness::{Freshness, Lifetime},
        key::{Key, Selector},
        tag::TagId,
    },
    policy::Policy,
    reason::Reason,
    remote::tier::RemoteTier,
};

/// Decides which results under its key a request accepts.
pub(crate) trait EntryMatcher: Clone + Send + Sync + 'static {
    type Value: Value;

    /// If `value` is a different variant, returns the selector of the request's variant.
    fn select_variant(&self, _value: &Self::Value) -> Option<Selector> {
        None
    }

    /// Whether the request accepts `entry` at its current age.
    fn accepts_entry(&self, _entry: &Entry<Self::Value>, _now: Instant) -> bool {
        true
    }

    /// Whether the request can be served from a value that is still arriving.
    fn accepts_stream(&self) -> bool {
        false
    }

    /// Whether the request can report another request's `failure` as its own.
    fn accepts_failure(&self, _failure: &LoadFailure) -> bool {
        true
    }
}

/// Which stored entry makes the origin call unnecessary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FillMode {
    /// Any usable entry.
    Miss,
    /// A fresh entry from the remote tier, which may be the one with this id.
    Confirm(u64),
    /// A fresh entry other than the one with this id.
    Replace(u64),
}

#[derive(Clone)]
pub(crate) struct FetchRequest<M> {
    pub engine: Arc<Engine>,
    pub key: Key,
    pub policy: Policy,
    /// The tags that are known before the origin call.
    pub tags: SmallVec<TagId, 4>,
    pub route: Route,
    pub origin_class: OriginClass,
    pub matcher: M,
    pub(super) mode: FillMode,
}

impl<M: EntryMatcher> FetchRequest<M> {
    pub fn new(
        engine: &Arc<Engine>,
        key: Key,
        policy: &Policy,
        route: Route,
        origin_class: OriginClass,
        matcher: M,
    ) -> Self {
        let tags = policy.0.tags[..].into();
        Self {
            engine: Arc::clone(engine),
            key,
            policy: policy.clone(),
            tags,
            route,
            origin_class,
            matcher,
            mode: FillMode::Miss,
        }
    }

    fn get_counters(&self) -> &Counters {
        if let Route::Named(counters) = &self.route { &counters.counters } else { &self.engine.counters }
    }

    pub fn count_event(&self, event: Event) {
        self.get_counters().count_event(event, || self.route.as_str());
    }

    pub fn count_bypass(&self, reason: Reason) {
        self.get_counters().count_bypass(reason, || self.route.as_str());
    }

    /// The remote tier, if it can hold this request's entry.
    pub(super) fn get_remote(&self) -> Option<&RemoteTier> {
        self.engine.remote.as_ref().filter(|_| !M::Value::IS_LOCAL)
    }

    pub(super) fn find_in_memory(&self, now: Instant) -> Lookup<M::Value> {
        self.engine.memory.find(self.key.borrowed(), now)
    }

    /// Whether the request joins a flight although the key's last result was uncacheable for `reason`.
    pub(super) fn coalesces_despite(&self, reason: Reason) -> bool {
        reason.allows_streaming() && self.matcher.accepts_stream()
    }

    pub(super) fn is_own_variant(&self, entry: &Entry<M::Value>) -> bool {
        self.matcher.select_variant(&entry.value).is_none()
    }

    pub(super) fn check_freshness(&self, entry: &Entry<M::Value>, now: Instant) -> Freshness {
        let (engine, state) = (&self.engine, &entry.state);
        if let Some(remote) = &engine.remote
            && state.is_local_only.load(Ordering::Relaxed)
            && engine.is_purge_log_current(now)
        {
            remote.renew_trust(state);
        }
        self.policy.0.check_freshness(entry, now, || engine.is_purge_log_current(now))
    }

    /// As [`merge_tags`](Self::merge_tags), for the entry of `value`. A negative entry has no removal tag,
    /// because the fill that creates it also purges that tag.
    pub(super) fn merge_entry_tags(&self, value: &M::Value, mut other_tags: Vec<TagId>) -> Box<[TagId]> {
        if self.engine.remote.is_some() && !value.is_negative() {
            other_tags.push(TagId::for_removal(self.key.base()));
        }
        self.merge_tags(other_tags)
    }

    /// Whether `entry` completes a flight for this request without an origin call.
    pub(super) fn is_satisfied_by(&self, entry: &Entry<M::Value>, source: EntrySource, now: Instant) -> bool {
        let freshness = self.check_freshness(entry, now);
        match self.mode {
            // Even an expired entry of another variant determines the key of this request's variant.
            FillMode::Miss if !self.is_own_variant(entry) => true,
            FillMode::Miss => freshness != Freshness::Unusable && self.matcher.accepts_entry(entry, now),
            FillMode::Confirm(_) if source == EntrySource::Remote => freshness.is_fresh(),
            FillMode::Confirm(id) | FillMode::Replace(id) => freshness.is_fresh() && entry.state.metadata.id != id,
        }
    }

    /// Returns the request's tags and `other_tags`, sorted and deduplicated.
    pub(super) fn merge_tags(&self, mut other_tags: Vec<TagId>) -> Box<[TagId]> {
        other_tags.reserve_exact(self.tags.len());
        other_tags.extend_from_slice(&self.tags);
        other_tags.sort_unstable();
        other_tags.dedup();
        other_tags.into()
    }

    /// Stores a hit-for-miss marker under the key, unless a purge after `generation` applies to it.
    pub(super) fn store_hit_for_miss(&self, reason: Reason, generation: u64) {
        let lifetime = Lifetime { fresh: reason.hit_for_miss_ttl(), ..Lifetime::default() };
        let metadata = EntryMetadata { lifetime, tags: self.merge_tags(Vec::new()), ..EntryMetadata::default() };
        let state = EntryState::new(self.key.clone(), metadata, 0.0, generation, Duration::ZERO, Instant::now());
        if self.engine.purges.validate_entry(&state) {
            self.engine.memory.insert(Arc::new(Entry { state, value: HitForMiss(reason) }));
        }
    }
}
