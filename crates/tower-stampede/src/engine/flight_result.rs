//! Decides whether a request can use a flight's result or a stored entry, and what it does otherwise.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    fetch::{Fetch, FetchState},
    loader::{EntrySource, FlightResult, LoadFailure, SharedEntry},
    request::{EntryMatcher, FillMode},
    single_flight::{Flight, OriginCall},
};
use crate::model::{entry::Entry, freshness::Freshness, purge_index::Validity};

impl<M: EntryMatcher> Fetch<M> {
    pub fn handle_flight_result(&mut self, flight: &Arc<Flight>, result: FlightResult) -> FetchState<M> {
        let (engine, call) = (&self.request.engine, flight.origin_call());
        self.previous_flight = Some(Arc::clone(flight));
        if self.purge_horizon.is_some_and(|horizon| may_predate(&result, call, horizon)) {
            if !engine.is_purge_log_current(Instant::now()) {
                return FetchState::Lookup;
            }
            (self.arrival_generation, self.purge_horizon) = (engine.purges.generation(), None);
        }
        match result {
            FlightResult::Shareable(shared) => self.handle_shared_entry(shared),
            FlightResult::Uncacheable(_) | FlightResult::HitForMiss(_) => match self.find_partial(flight) {
                Some(partial) => partial,
                None if self.try_select_other_stream(flight) => FetchState::Lookup,
                None => self.bypass_coalescing(),
            },
            FlightResult::Failed(failure) => self.handle_failure(failure, call),
            FlightResult::Abandoned => FetchState::Lookup,
        }
    }

    /// Returns the state for the flight's partial result, if it has one that this request can use.
    pub fn find_partial(&self, flight: &Flight) -> Option<FetchState<M>> {
        let ((shared, stream), request) = (flight.partial()?, &self.request);
        let entry = Arc::clone(&shared.entry).downcast::<M::Value>()?;
        let is_usable = request.mode == FillMode::Miss
            && request.matcher.accepts_stream()
            && self
                .purge_horizon
                .is_none_or(|horizon| flight.origin_call().is_some_and(|call| call.started_at >= horizon))
            && request.is_own_variant(&entry)
            && self.is_shareable(&entry, shared.valid_generation)
            && !entry.state.was_unusable_at(self.started_at)
            && request.matcher.accepts_entry(&entry, Instant::now());
        is_usable.then(|| FetchState::Partial(entry, Arc::clone(stream)))
    }

    /// Whether the flight's partial result is another variant or is purged, so that its waiters can share
    /// the next one. In the first case it changes the request's key.
    fn try_select_other_stream(&mut self, flight: &Flight) -> bool {
        let Some((shared, _)) = flight.partial().filter(|_| self.request.matcher.accepts_stream()) else {
            return false;
        };
        let Some(entry) = shared.entry.downcast_ref::<M::Value>() else { return false };
        self.try_switch_variant(entry) || self.was_purged_before_arrival(entry, shared.valid_generation)
    }

    fn was_purged_before_arrival(&self, entry: &Entry<M::Value>, valid_generation: u64) -> bool {
        self.arrival_generation > valid_generation
            && self.request.engine.purges.check_since(&entry.state.metadata.tags, valid_generation).0 != Validity::Valid
    }

    /// Whether `entry`, which another request produced, satisfies this request's purges and policy.
    fn is_shareable(&self, entry: &Entry<M::Value>, valid_generation: u64) -> bool {
        !self.was_purged_before_arrival(entry, valid_generation)
            && !entry.state.metadata.lifetime.always_revalidate
            && self.request.policy.0.get_reader_lifetime(entry).is_some()
    }

    fn handle_shared_entry(&mut self, shared: SharedEntry) -> FetchState<M> {
        let Some(entry) = shared.entry.downcast::<M::Value>() else { return FetchState::Lookup };
        if self.try_switch_variant(&entry) || !self.is_shareable(&entry, shared.valid_generation) {
            return FetchState::Lookup;
        }
        match shared.source {
            // Another node's result can arrive so late that it had expired before this request started.
            EntrySource::Origin if entry.state.was_unusable_at(self.started_at) => FetchState::Lookup,
            EntrySource::Origin if self.request.matcher.accepts_entry(&entry, Instant::now()) => {
                FetchState::Cached(entry, EntrySource::Origin)
            }
            EntrySource::Origin => self.bypass_coalescing(),
            source => self.try_serve_entry(entry, source, Instant::now()).unwrap_or(FetchState::Lookup),
        }
    }

    /// After a first failure one waiter retries. A second is final for all, as is one without an origin `call`.
    pub fn handle_failure(&mut self, failure: LoadFailure, call: Option<OriginCall>) -> FetchState<M> {
        if !self.has_seen_failure && call.is_some_and(|call| !call.is_retry) {
            self.has_seen_failure = true;
            return FetchState::Lookup;
        }
        // A failure from before a purge says nothing about the origin's state after it.
        let is_purged = call.is_some_and(|OriginCall { generation, .. }| {
            let is_purged = |tags| self.request.engine.purges.is_purged_since(tags, generation);
            let is_own_tag_purged = matches!(&failure, LoadFailure::Origin { tags, .. } if is_purged(tags));
            self.arrival_generation > generation && (is_purged(&self.request.tags) || is_own_tag_purged)
        });
        if is_purged || !self.request.matcher.accepts_failure(&failure) {
            return FetchState::Lookup;
        }
        match self.find_stale_entry().filter(|_| failure.allows_stale()) {
            Some(stale) => FetchState::Cached(stale, EntrySource::StaleIfError),
            None if matches!(failure, LoadFailure::Rejected(_)) => self.bypass_coalescing(),
            None => FetchState::Failed(failure),
        }
    }

    /// If `entry` is a different variant, changes the request's key to that of its own.
    pub fn try_switch_variant(&mut self, entry: &Entry<M::Value>) -> bool {
        let Some(selector) = self.request.matcher.select_variant(&entry.value) else { return false };
        self.request.key = self.request.key.select_variant(&selector);
        self.previous_flight = None;
        true
    }

    pub fn try_serve_entry(
        &mut self,
        entry: Arc<Entry<M::Value>>,
        tier: EntrySource,
        now: Instant,
    ) -> Option<FetchState<M>> {
        let freshness = self.request.check_freshness(&entry, now);
        if freshness == Freshness::Unusable || !self.request.matcher.accepts_entry(&entry, now) {
            return None;
        }
        if freshness != Freshness::Fresh && self.request.mode == FillMode::Miss && entry.state.claim_refresh(now) {
            let mode = if freshness == Freshness::RemoteCheckDue { FillMode::Confirm } else { FillMode::Replace };
            self.refresh = Some((mode(entry.state.metadata.id), freshness));
        }
        Some(FetchState::Cached(entry, if freshness.is_fresh() { tier } else { EntrySource::StaleWhileRevalidate }))
    }

    /// Returns the stale-if-error entry. It is looked up now, so that recent purges apply.
    pub fn find_stale_entry(&self) -> Option<Arc<Entry<M::Value>>> {
        let (request, now) = (&self.request, Instant::now());
        request.find_in_memory(now).into_entry().filter(|entry| {
            request.policy.0.is_usable_on_error(entry, now, || request.engine.is_purge_log_current(now))
                && request.is_own_variant(entry)
                && (!entry.state.metadata.lifetime.stale_if_error.is_zero()
                    || request.matcher.accepts_entry(entry, now))
        })
    }
}

/// Whether `result` may come from an origin call that started before `horizon`.
fn may_predate(result: &FlightResult, call: Option<OriginCall>, horizon: Instant) -> bool {
    match result {
        FlightResult::Shareable(shared) => {
            shared.entry.state().is_renewal || call.is_none_or(|call| call.started_at < horizon)
        }
        FlightResult::Failed(_) => call.is_some_and(|call| call.started_at < horizon),
        _ => false,
    }
}
