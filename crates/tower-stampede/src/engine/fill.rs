//! One origin call: run the loader under a deadline, store its result, release the lease and wake the waiters.

use std::{
    panic::AssertUnwindSafe,
    pin::{Pin, pin},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::{
    backoff::FailureRecord,
    core::Engine,
    fill_context::FillContext,
    limiter::Permit,
    loader::{FlightResult, LoadContext, LoadFailure, LoadResult, Loader, NewEntry, OutputSender, Rejection},
    remote_write::release_lease,
    request::{EntryMatcher, FetchRequest, FillMode},
    single_flight::{LeaderGuard, OriginCall},
};
use crate::{
    metrics::{Event, record_duration},
    model::{
        entry::{Entry, Value},
        purge_index::PurgeSnapshot,
        tag::{Purge, TagId},
    },
    remote::lease::Lease,
};

/// One denial may be specific to its request. This many remove the stale entry.
const DENIALS_BEFORE_REMOVAL: u8 = 2;

/// A task that has not completed this long after its deadline is not being polled.
pub(super) const DEADLINE_GRACE_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Fill<M: EntryMatcher> {
    pub request: FetchRequest<M>,
    /// `None` for a call that bypasses coalescing.
    pub leader: Option<LeaderGuard>,
    pub lease: Option<Lease>,
    /// `None` for a nested fill, which runs on its parent's.
    pub permit: Option<Permit>,
    /// The entry that memory holds under the key, which may be another variant.
    pub current: Option<Arc<Entry<M::Value>>>,
    pub is_retry: bool,
}

/// The state directly before an origin call.
#[derive(Clone, Copy)]
pub(super) struct CallStart {
    pub snapshot: PurgeSnapshot,
    pub started_at: Instant,
}

impl CallStart {
    pub fn new(engine: &Engine) -> Self {
        Self { snapshot: engine.purges.snapshot(), started_at: Instant::now() }
    }
}

impl<M: EntryMatcher> Fill<M> {
    pub fn record_start(&self, CallStart { snapshot, started_at }: CallStart) {
        if let Some(leader) = &self.leader {
            leader.record_origin_call(OriginCall {
                generation: snapshot.generation,
                started_at,
                is_retry: self.is_retry,
            });
        }
    }

    /// Calls the origin, and sends the loader's output to `output_sender` unless this is a refresh.
    pub async fn run_fill<L: Loader<Value = M::Value>>(
        mut self,
        context: Arc<FillContext>,
        loader: L,
        mut output_sender: Option<OutputSender<L::Output>>,
    ) {
        let engine = &self.request.engine;
        let start @ CallStart { started_at, .. } = CallStart::new(engine);
        self.record_start(start);
        let is_reusable =
            |entry: &Arc<Entry<_>>| self.request.is_own_variant(entry) && engine.purges.validate_entry(&entry.state);
        let previous = self.current.clone().filter(is_reusable);
        let (deadline, is_deadline_extended) = (started_at + engine.limits.origin_timeout, &AtomicBool::new(false));
        let retry_after = &OnceLock::new();
        let (output, result) = {
            let publish_partial = |entry, stream| {
                let shared = self.request.build_entry(
                    entry,
                    self.current.as_deref(),
                    &context.parts.lock(),
                    start,
                    Instant::now(),
                );
                if let Some(leader) = &self.leader {
                    leader.publish_partial(shared, stream);
                }
            };
            // Pinned here, so that the wrappers below do not copy this large future.
            let load = pin!(loader.load(LoadContext {
                can_revalidate: previous.as_ref().is_some_and(|entry| {
                    !entry.state.may_have_missed_purge() && engine.is_purge_log_current(started_at)
                }),
                is_pass_through: self.leader.is_none() && previous.is_none(),
                is_refresh: self.request.mode != FillMode::Miss,
                previous,
                started_at,
                deadline,
                is_deadline_extended,
                retry_after,
                publish_partial: self.leader.is_some().then_some(&publish_partial),
                context: &context,
                output_sender: &mut output_sender,
            }));
            let loaded = guard_origin_call(engine, &context, start, is_deadline_extended, load).await;
            loaded.unwrap_or_else(|failure| (None, LoadResult::Failed(failure)))
        };
        let route = self.request.route.clone();
        self.request.finish_origin_call(&result, start, self.permit.take());
        let result = self.complete_fill(result, start, &context, retry_after.get().copied());
        let failure = if let FlightResult::Failed(failure) = &result { Some(failure.clone()) } else { None };
        let is_received = output_sender.is_some_and(|sender| sender.send((output, Some(result))).is_ok());
        // A request that receives its own error reports it. A panic or timeout reaches it only as a status.
        if let Some(failure) =
            failure.filter(|it| !is_received || matches!(it, LoadFailure::Panic | LoadFailure::Timeout))
        {
            tracing::warn!(route = route.as_str(), cause = failure.name(), "a fill failed");
        }
    }

    /// Records a failure of a coalesced call, or ends the key's backoff.
    fn update_backoff<T>(
        &self,
        result: LoadResult<T>,
        generation: u64,
        retry_after: Option<Duration>,
    ) -> LoadResult<T> {
        let FetchRequest { engine, key, .. } = &self.request;
        let failure = match result {
            _ if self.leader.is_none() => return result,
            LoadResult::Abandoned
            | LoadResult::Failed(LoadFailure::Rejected(Rejection::Invalid | Rejection::Denied)) => {
                return result;
            }
            LoadResult::Failed(failure) => failure,
            _ => {
                engine.backoff.clear_failure(key);
                return result;
            }
        };
        let failed_at = Instant::now();
        let count = engine.backoff.find_failure(key, &engine.purges).map_or(1, |last| last.count.saturating_add(1));
        let (failure, own_tags) = match &failure {
            LoadFailure::Rejected(_) if count > 1 => (LoadFailure::Rejected(Rejection::ThrottledAgain), Vec::new()),
            LoadFailure::Origin { tags, .. } => (failure.clone(), tags.clone()),
            _ => (failure, Vec::new()),
        };
        let previous_tags = self.current.iter().flat_map(|entry| &entry.state.metadata.tags).copied();
        let tags = self.request.merge_tags(previous_tags.chain(own_tags).collect());
        let record = FailureRecord { failure: failure.clone(), count, failed_at, retry_after, tags, generation };
        engine.backoff.record_failure(key, record);
        LoadResult::Failed(failure)
    }

    /// Stores `result`, adds it to the enclosing fill, releases the lease and wakes the waiters.
    pub fn complete_fill(
        mut self,
        result: LoadResult<NewEntry<M::Value>>,
        start @ CallStart { snapshot, .. }: CallStart,
        context: &FillContext,
        retry_after: Option<Duration>,
    ) -> FlightResult {
        let (request, now) = (&self.request, Instant::now());
        let result = self.update_backoff(result, snapshot.generation, retry_after);
        // Uncoalesced calls run concurrently, and a slow one must not overwrite a later result.
        let is_overtaken = self.leader.is_none()
            && (request.find_in_memory(now).into_entry())
                .is_some_and(|latest| self.current.as_ref().is_none_or(|current| !Arc::ptr_eq(current, &latest)));
        if !is_overtaken {
            self.remove_if_withdrawn(&result);
        }
        let result = match result.into_shareable() {
            Ok(new_entry) => {
                let shared = request.build_entry(new_entry, self.current.as_deref(), &context.parts.lock(), start, now);
                if !is_overtaken {
                    request.store_entry(&shared);
                }
                FlightResult::Shareable(shared)
            }
            Err(FlightResult::HitForMiss(reason)) if is_overtaken => FlightResult::Uncacheable(reason),
            Err(FlightResult::HitForMiss(reason)) => {
                request.store_hit_for_miss(reason, snapshot.generation);
                FlightResult::HitForMiss(reason)
            }
            Err(other) => other,
        };
        if let Some(mut parts) = context.parent.as_ref().map(|parent| parent.parts.lock()) {
            match &result {
                FlightResult::Shareable(shared) => {
                    parts.add_entry(request.engine.remote.as_ref(), shared.entry.state(), Duration::MAX)
                }
                FlightResult::HitForMiss(reason) | FlightResult::Uncacheable(reason) if !reason.is_delegation() => {
                    parts.add_expiry(None)
                }
                _ => parts.merge_from(&context.parts.lock()),
            }
        }
        // Before any request is answered, so that a shutdown which follows finds the write pending.
        if let Some((remote, lease)) = request.engine.remote.as_ref().zip(self.lease.take()) {
            release_lease::<M::Value>(remote, lease, &result, snapshot.position);
        }
        if let Some(leader) = &self.leader {
            leader.0.complete(result.clone());
        }
        result
    }

    /// If `result` shows that the resource is gone, forbidden or no longer shareable, removes its entry on all nodes.
    fn remove_if_withdrawn(&self, result: &LoadResult<NewEntry<M::Value>>) {
        let (request, engine) = (&self.request, &self.request.engine);
        let Some(current) = self.current.as_ref().filter(|it| !it.value.is_negative() && request.is_own_variant(it))
        else {
            return;
        };
        let is_withdrawn = match result {
            LoadResult::Shareable(new_entry) => new_entry.value.is_negative(),
            LoadResult::HitForMiss(reason) => !reason.is_delegation(),
            LoadResult::Failed(LoadFailure::Rejected(Rejection::Denied)) => {
                current.state.denial_count.fetch_add(1, Ordering::Relaxed) >= DENIALS_BEFORE_REMOVAL - 1
            }
            _ => false,
        };
        if is_withdrawn {
            engine.memory.remove(&request.key);
            if engine.remote.is_some() {
                engine.apply_purges(&[Purge::hard(TagId::for_removal(request.key.base()))]);
            }
        }
    }
}

impl<M: EntryMatcher> FetchRequest<M> {
    /// Counts an origin call, and releases its `permit`.
    pub(super) fn finish_origin_call<T>(&self, result: &LoadResult<T>, start: CallStart, permit: Option<Permit>) {
        let fill_time = start.started_at.elapsed();
        if let Some(mut permit) = permit {
            permit.latency = reflects_origin_load(result).then_some(fill_time);
        }
        let is_failure = match result {
            LoadResult::Abandoned => return,
            LoadResult::HitForMiss(reason) if reason.is_delegation() => return,
            LoadResult::Failed(failure) => !matches!(failure, LoadFailure::Rejected(_)),
            _ => false,
        };
        self.count_event(Event::OriginCall);
        record_duration("stampede_fill_seconds", &self.route, || fill_time);
        if is_failure {
            self.count_event(Event::OriginFailure);
        }
    }
}

/// Runs `load` inside `context` until it completes, panics or reaches its deadline.
pub(super) async fn guard_origin_call<F: Future>(
    engine: &Engine,
    context: &Arc<FillContext>,
    start: CallStart,
    is_deadline_extended: &AtomicBool,
    load: Pin<&mut F>,
) -> Result<F::Output, LoadFailure> {
    let (timeout, deadline) = (engine.limits.origin_timeout, start.started_at + engine.limits.origin_timeout);
    let mut load = pin!(AssertUnwindSafe(Arc::clone(context).scope(load)).catch_unwind());
    let mut finished = timeout_at(deadline, &mut load).await;
    if finished.is_err() && is_deadline_extended.load(Ordering::Relaxed) {
        finished = timeout_at(deadline + timeout + DEADLINE_GRACE_PERIOD, load).await;
    }
    finished.or(Err(LoadFailure::Timeout))?.or(Err(LoadFailure::Panic))
}

/// Whether the duration of a call with `result` is a sample for the adaptive limit. An error may be fast
/// however loaded the origin is, and a stream lasts as long as its readers take.
fn reflects_origin_load<T>(result: &LoadResult<T>) -> bool {
    match result {
        LoadResult::Shareable(_) | LoadResult::Failed(LoadFailure::Timeout) => true,
        LoadResult::Uncacheable(reason) | LoadResult::HitForMiss(reason) => !reason.allows_streaming(),
        LoadResult::Failed(_) | LoadResult::Abandoned => false,
    }
}
