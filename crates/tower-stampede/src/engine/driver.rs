//! Drives a [`Fetch`] to its result, and runs its origin call or background refresh in a task.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::{
    fetch::{Fetch, FetchState},
    fill::Fill,
    fill_context::FillContext,
    loader::{EntrySource, FlightResult, LoadFailure, Loader},
    request::{EntryMatcher, FetchRequest, FillMode},
};
use crate::{
    metrics::Event,
    model::{entry::Entry, freshness::Freshness},
};

/// After the soft timeout, memory is checked for a stale entry at this interval, because the remote
/// tier may still supply one.
const STALE_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) enum FetchResult<L: Loader> {
    Cached(Arc<Entry<L::Value>>, EntrySource),
    /// This request called the origin. The flight's result is `None` if the loader responded early.
    Loaded(L::Output, Option<FlightResult>),
    /// The output of [`Loader::subscribe_to_stream`].
    Streamed(Arc<Entry<L::Value>>, L::Output),
    /// `is_collapsed` means that the failed call was another request's.
    Failed {
        failure: LoadFailure,
        is_collapsed: bool,
    },
    /// The request comes from inside the origin call for its own key. The loader is unused.
    Recursive(L),
}

impl<M: EntryMatcher> FetchRequest<M> {
    /// Serves a request for which `MemoryTier::read` was not a hit. `is_absent` means that it found nothing.
    pub async fn fetch<L: Loader<Value = M::Value>>(self, is_absent: bool, loader: L) -> FetchResult<L> {
        let mut fetch = Fetch::start(self);
        let state = if is_absent { FetchState::JoinFlight } else { FetchState::Lookup };
        let result = fetch.run_to_completion(state, loader).await;
        match &result {
            FetchResult::Cached(entry, source) => fetch.report_cached(entry, *source),
            FetchResult::Loaded(_, result) => fetch.report_loaded(result.as_ref()),
            FetchResult::Failed { failure, is_collapsed } => fetch.report_failure(failure, *is_collapsed),
            FetchResult::Recursive(_) => fetch.report_recursion(),
            FetchResult::Streamed(entry, _) => fetch.report_cached(entry, EntrySource::Origin),
        }
        result
    }
}

impl<M: EntryMatcher> Fetch<M> {
    async fn run_to_completion<L: Loader<Value = M::Value>>(
        &mut self,
        mut state: FetchState<M>,
        mut loader: L,
    ) -> FetchResult<L> {
        loop {
            match self.advance(state).await {
                FetchState::CallOrigin(fill) => return self.spawn_fill(fill, loader).await,
                FetchState::Cached(entry, source) => {
                    if let Some((mode, freshness)) = self.refresh {
                        self.spawn_refresh(mode, freshness, loader);
                    }
                    return FetchResult::Cached(entry, source);
                }
                FetchState::Partial(entry, stream) => match loader.subscribe_to_stream(&entry, &stream) {
                    Ok(output) => return FetchResult::Streamed(entry, output),
                    Err(unused) => {
                        (loader, state) = (unused, FetchState::Lookup);
                        continue;
                    }
                },
                FetchState::Failed(failure) => {
                    return FetchResult::Failed { is_collapsed: !matches!(failure, LoadFailure::Overloaded), failure };
                }
                FetchState::Recursive => return FetchResult::Recursive(loader),
                waiting => state = waiting,
            }
            loader.release_resources();
            if let Err(stale) = self.wait_with_soft_timeout(self.wait_for_event(&mut state)).await {
                if !matches!(state, FetchState::WaitForFlight(_)) {
                    let continuation = Self::new(self.request.clone()).lead_in_background(state, loader);
                    self.request.engine.spawn_fill_task(continuation.instrument(self.create_fill_span()));
                }
                return FetchResult::Cached(stale, EntrySource::StaleIfError);
            }
        }
    }

    /// Runs the origin call in a task, so that no task-local of this request affects a shared result,
    /// and so that a coalesced call continues if this request is cancelled.
    async fn spawn_fill<L: Loader<Value = M::Value>>(&self, fill: Fill<M>, loader: L) -> FetchResult<L> {
        let is_coalesced = fill.leader.as_ref().inspect(|leader| leader.record_runtime()).is_some();
        let (sender, receiver) = oneshot::channel();
        let (engine, context) = (&self.request.engine, self.create_context());
        let task =
            engine.spawn_fill_task(fill.run_fill(context, loader, Some(sender)).instrument(self.create_fill_span()));
        let uncoalesced_task = (!is_coalesced).then(|| AbortOnDropHandle::new(task));
        let received = self.wait_with_soft_timeout(receiver).await;
        // After a soft timeout only one uncoalesced call at a time continues, as a refresh would.
        if received.as_ref().err().is_none_or(|stale| is_coalesced || stale.state.claim_refresh(Instant::now())) {
            uncoalesced_task.map(AbortOnDropHandle::detach);
        }
        match received {
            Ok(Ok((output, result))) => self.resolve_own_call(output, result),
            Ok(Err(_)) => self.resolve_own_call(None, None),
            Err(stale) => FetchResult::Cached(stale, EntrySource::StaleIfError),
        }
    }

    /// A failed call is replaced by the stale-if-error entry, if there is one.
    fn resolve_own_call<L: Loader<Value = M::Value>>(
        &self,
        output: Option<L::Output>,
        result: Option<FlightResult>,
    ) -> FetchResult<L> {
        let failure = match (output, &result) {
            (Some(output), Some(FlightResult::Failed(failure))) if failure.allows_stale() => Ok(output),
            (Some(output), _) => return FetchResult::Loaded(output, result),
            (None, Some(FlightResult::Failed(failure))) => Err(failure.clone()),
            // The task was dropped, or panicked outside the loader.
            (None, _) => Err(LoadFailure::Panic),
        };
        match (self.find_stale_entry(), failure) {
            (Some(stale), _) => FetchResult::Cached(stale, EntrySource::StaleIfError),
            (None, Ok(output)) => FetchResult::Loaded(output, result),
            (None, Err(failure)) => FetchResult::Failed { failure, is_collapsed: false },
        }
    }

    fn create_context(&self) -> Arc<FillContext> {
        FillContext::new(&self.request.engine.purges, [self.request.key.clone()])
    }

    pub fn create_fill_span(&self) -> Span {
        tracing::info_span!("stampede.fill", route = self.request.route.as_str()).or_current()
    }

    fn spawn_refresh<L: Loader<Value = M::Value>>(&self, mode: FillMode, freshness: Freshness, loader: L) {
        let Some(reservation) = self.request.engine.refresh_budget.try_reserve(1) else { return };
        let request = FetchRequest { mode, ..self.request.clone() };
        // Not a child span, which would keep the finished request's span open.
        let span = tracing::info_span!(parent: None, "stampede.refresh", route = request.route.as_str());
        span.follows_from(Span::current());
        // The task joins the flight only when it runs, which a runtime used through `block_on` may delay for long.
        let refresh = async move {
            let (_reservation, mut fetch) = (reservation, Self::new(request));
            let state = fetch.advance(FetchState::JoinFlight).await;
            if freshness == Freshness::RefreshDue
                && matches!(
                    state,
                    FetchState::CallOrigin(_) | FetchState::WaitForLease(..) | FetchState::WaitForPermit(..)
                )
            {
                fetch.request.count_event(Event::EarlyRefresh);
            }
            fetch.lead_in_background(state, loader).await;
        };
        self.request.engine.spawn_fill_task(refresh.instrument(span));
    }

    /// Continues from `state` for as long as this fetch leads its flight. No request awaits the result.
    async fn lead_in_background<L: Loader<Value = M::Value>>(mut self, mut state: FetchState<M>, mut loader: L) {
        loop {
            match state {
                FetchState::CallOrigin(fill) if fill.leader.is_some() => {
                    return fill.run_fill(self.create_context(), loader, None).await;
                }
                FetchState::WaitForLease(..) | FetchState::WaitForPermit(Some(_), ..) => loader.release_resources(),
                _ => return,
            }
            self.wait_for_event(&mut state).await;
            state = self.advance(state).await;
        }
    }

    /// Waits for `event`, or returns the stale-if-error entry as `Err` once the soft timeout has expired.
    pub async fn wait_with_soft_timeout<T>(&self, event: impl Future<Output = T>) -> Result<T, Arc<Entry<M::Value>>> {
        let mut event = pin!(event);
        let mut deadline = self.request.policy.0.soft_timeout.map(|timeout| self.started_at + timeout);
        while let Some(instant) = deadline {
            if let Ok(output) = Box::pin(timeout_at(instant, &mut event)).await {
                return Ok(output);
            }
            if let Some(stale) = self.find_stale_entry() {
                return Err(stale);
            }
            deadline = self.request.engine.remote.as_ref().map(|_| Instant::now() + STALE_POLL_INTERVAL);
        }
        Ok(event.await)
    }
}
