//! Drives the fetches of one or more keys in the caller's task, with one origin call for all that it leads.
//!
//! A batch loads the keys that it has claimed before it waits for any other, and holds no claim while
//! it waits for a permit. Overlapping batches therefore cannot deadlock.

use std::sync::{Arc, atomic::AtomicBool};

use futures_util::future::join_all;
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    fetch::{Fetch, FetchState},
    fill::{CallStart, Fill, guard_origin_call},
    fill_context::FillContext,
    limiter::{Acquisition, Permit},
    loader::{EntrySource, FlightResult, LoadFailure, LoadResult, NewEntry},
    request::{EntryMatcher, FetchRequest, FillMode},
};
use crate::{
    metrics::Event,
    model::{entry::Entry, freshness::Freshness},
};

/// Why a key has no entry.
pub(crate) enum FetchError {
    Failed(LoadFailure),
    Recursive,
}

type CurrentEntry<V> = (Arc<Entry<V>>, EntrySource, Freshness);
type KeyResult<V> = Result<Arc<Entry<V>>, FetchError>;

struct KeyFetch<M: EntryMatcher> {
    fetch: Fetch<M>,
    /// `Lookup` once there is a result.
    state: FetchState<M>,
    /// During a refresh, the entry that is served if the refresh has to wait or fails.
    current: Option<CurrentEntry<M::Value>>,
    result: Option<KeyResult<M::Value>>,
}

pub(crate) struct Batch<M: EntryMatcher> {
    keys: SmallVec<KeyFetch<M>, 1>,
    /// The permit of a batch with several keys. A single key gets one in its fetch.
    permit: Option<Permit>,
}

/// The keys that a batch has to load, by their index in it.
pub(crate) struct Claim<M: EntryMatcher>(SmallVec<(usize, Fill<M>), 1>);

impl<M: EntryMatcher> Claim<M> {
    pub fn indices(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|&(index, _)| index)
    }
}

impl<M: EntryMatcher> Batch<M> {
    /// Each request comes with whether memory had nothing under its key.
    pub fn new(requests: impl ExactSizeIterator<Item = (FetchRequest<M>, bool)>) -> Self {
        let defers_permit = requests.len() > 1;
        let create_fetch = |(request, is_absent)| KeyFetch {
            fetch: Fetch { defers_permit, ..Fetch::start(request) },
            state: if is_absent { FetchState::JoinFlight } else { FetchState::Lookup },
            current: None,
            result: None,
        };
        Self { keys: requests.map(create_fetch).collect(), permit: None }
    }

    /// Waits until some keys have to be loaded, or returns `None` once every key has a result.
    pub async fn claim_keys(&mut self) -> Option<Claim<M>> {
        loop {
            let is_blocked = CancellationToken::new();
            // A permit is not held while waiting for other requests.
            if self.permit.is_some() {
                is_blocked.cancel();
            }
            let unresolved = self.keys.iter_mut().filter(|key| key.result.is_none());
            join_all(unresolved.map(|key| key.advance_until_claimed(&is_blocked))).await;
            let claim = Claim(
                self.keys.iter_mut().enumerate().filter_map(|(index, key)| Some((index, key.take_fill()?))).collect(),
            );
            if claim.0.is_empty() {
                self.permit = None;
                self.keys.iter().any(|key| key.result.is_none()).then_some(())?;
            } else if let Some(claim) = self.admit_claim(claim).await {
                return Some(claim);
            }
        }
    }

    /// Returns `claim` if the batch has a permit. Otherwise it releases the claim and waits for one.
    async fn admit_claim(&mut self, claim: Claim<M>) -> Option<Claim<M>> {
        let request = &self.keys[0].fetch.request;
        let (admission, route) = (Arc::clone(&request.engine.admission), request.route.clone());
        if self.keys.len() == 1 || self.permit.is_some() || FillContext::is_filling(&request.engine.purges, None) {
            return Some(claim);
        }
        let indices: Vec<_> = claim.indices().collect();
        let miss_count = indices.iter().filter(|&&index| self.keys[index].current.is_none()).count();
        let mut ticket = match admission.request_permit(request.origin_class, miss_count as u32) {
            Acquisition::Granted(permit) => {
                self.permit = Some(permit);
                return Some(claim);
            }
            Acquisition::Queued(ticket) => Some(ticket),
            Acquisition::QueueFull => None,
        };
        drop(claim);
        if miss_count > 0 {
            if let Some(ticket) = &mut ticket {
                admission.wait_for_permit(ticket).await;
            }
            self.permit = admission.redeem_ticket(ticket, &route);
        }
        if self.permit.is_none() {
            indices.into_iter().for_each(|index| self.keys[index].resolve_failure(LoadFailure::Overloaded, false));
        }
        None
    }

    /// Runs `load`, which gives an entry for each key of `claim` in order. Returns its error unless every
    /// key has an entry that can be served in its place.
    pub async fn load_claim<E>(
        &mut self,
        mut claim: Claim<M>,
        load: impl Future<Output = Result<SmallVec<NewEntry<M::Value>, 1>, E>>,
    ) -> Result<(), E> {
        let (request, span) = (self.keys[0].fetch.request.clone(), self.keys[0].fetch.create_fill_span());
        let context =
            FillContext::new(&request.engine.purges, claim.0.iter().map(|(_, fill)| fill.request.key.clone()));
        let start = CallStart::new(&request.engine);
        claim.0.iter().for_each(|(_, fill)| fill.record_start(start));
        let load = std::pin::pin!(load.instrument(span));
        let (mut entries, error, failure) =
            match guard_origin_call(&request.engine, &context, start, &AtomicBool::new(false), load).await {
                Ok(Ok(entries)) => (entries.into_iter(), None, LoadFailure::OPAQUE),
                Ok(Err(error)) => (SmallVec::new().into_iter(), Some(error), LoadFailure::OPAQUE),
                Err(failure) => (SmallVec::new().into_iter(), None, failure),
            };
        let (mut permit, mut has_failed) = (self.permit.take().or_else(|| claim.0[0].1.permit.take()), false);
        for (position, (index, fill)) in claim.0.into_iter().enumerate() {
            let result = entries.next().map_or_else(|| LoadResult::Failed(failure.clone()), LoadResult::Shareable);
            if position == 0 {
                request.finish_origin_call(&result, start, permit.take());
            }
            let key = &mut self.keys[index];
            key.resolve_own_call(&fill.complete_fill(result, start, &context, None));
            has_failed |= matches!(key.result, Some(Err(_)));
        }
        if matches!(failure, LoadFailure::Panic | LoadFailure::Timeout) || (error.is_some() && !has_failed) {
            tracing::warn!(route = request.route.as_str(), cause = failure.name(), "a fill failed");
        }
        error.filter(|_| has_failed).map_or(Ok(()), Err)
    }

    /// The results in the order of the requests, once [`claim_keys`](Self::claim_keys) has returned `None`.
    pub fn into_results(self) -> impl Iterator<Item = KeyResult<M::Value>> {
        self.keys.into_iter().map(|key| key.result.unwrap_or(Err(FetchError::Failed(LoadFailure::Panic))))
    }
}

impl<M: EntryMatcher> KeyFetch<M> {
    /// Advances to a result or to an origin call, which cancels `is_blocked`. Once that is cancelled it does not wait.
    async fn advance_until_claimed(&mut self, is_blocked: &CancellationToken) {
        loop {
            if self.state.is_waiting() {
                let event = self.fetch.wait_with_soft_timeout(self.fetch.wait_for_event(&mut self.state));
                match is_blocked.run_until_cancelled(event).await {
                    Some(Ok(())) => {}
                    Some(Err(stale)) => return self.resolve_cached(stale, EntrySource::StaleIfError),
                    // A leader that is not polled during the load would block its waiters.
                    None if matches!(self.state, FetchState::WaitForLease(..)) => return self.restart_lookup(),
                    None => return,
                }
            }
            match self.fetch.advance(std::mem::replace(&mut self.state, FetchState::Lookup)).await {
                FetchState::Cached(entry, source) => {
                    let Some((mode, freshness)) = self.fetch.refresh.take() else {
                        return self.resolve_cached(entry, source);
                    };
                    (self.fetch.request.mode, self.fetch.previous_flight) = (mode, None);
                    (self.current, self.state) = (Some((entry, source, freshness)), FetchState::JoinFlight);
                }
                state @ FetchState::CallOrigin(_) => {
                    self.state = state;
                    return is_blocked.cancel();
                }
                FetchState::Failed(failure) => return self.resolve_failure(failure, true),
                _ if self.current.is_some() => return self.resolve_failure(LoadFailure::Overloaded, false),
                FetchState::Recursive => {
                    self.fetch.report_recursion();
                    return self.result = Some(Err(FetchError::Recursive));
                }
                state => self.state = state,
            }
        }
    }

    fn restart_lookup(&mut self) {
        (self.state, self.fetch.previous_flight) = (FetchState::Lookup, None);
        self.fetch.lookup_count = self.fetch.lookup_count.saturating_sub(1);
    }

    fn take_fill(&mut self) -> Option<Fill<M>> {
        match std::mem::replace(&mut self.state, FetchState::Lookup) {
            FetchState::CallOrigin(fill) => {
                self.restart_lookup();
                Some(fill)
            }
            other => {
                self.state = other;
                None
            }
        }
    }

    fn resolve_cached(&mut self, entry: Arc<Entry<M::Value>>, source: EntrySource) {
        // The remote tier has only confirmed what memory served.
        let is_confirmed = matches!(self.fetch.request.mode, FillMode::Confirm(id) if id == entry.state.metadata.id);
        self.fetch.report_cached(&entry, if is_confirmed { EntrySource::Memory } else { source });
        (self.state, self.result) = (FetchState::Lookup, Some(Ok(entry)));
    }

    fn resolve_failure(&mut self, failure: LoadFailure, is_collapsed: bool) {
        let current = self.current.take().map(|(entry, source, _)| (entry, source));
        match current.or_else(|| Some((self.fetch.find_stale_entry()?, EntrySource::StaleIfError))) {
            Some((entry, source)) => self.resolve_cached(entry, source),
            None => {
                self.fetch.report_failure(&failure, is_collapsed);
                self.result = Some(Err(FetchError::Failed(failure)));
            }
        }
    }

    fn resolve_own_call(&mut self, result: &FlightResult) {
        if matches!(self.current, Some((.., Freshness::RefreshDue))) {
            self.fetch.request.count_event(Event::EarlyRefresh);
        }
        match result {
            FlightResult::Shareable(shared) if let Some(entry) = Arc::clone(&shared.entry).downcast() => {
                self.fetch.report_loaded(Some(result));
                self.result = Some(Ok(entry));
            }
            FlightResult::Failed(failure) => self.resolve_failure(failure.clone(), false),
            _ => self.resolve_failure(LoadFailure::Panic, false),
        }
    }
}
