//! The state machine of a miss, from the lookup in memory to a cached entry or an origin call.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    fill::{DEADLINE_GRACE_PERIOD, Fill},
    fill_context::FillContext,
    limiter::{Acquisition, Permit, Ticket},
    loader::{EntrySource, FlightResult, LoadFailure, SharedEntry, Stream},
    remote_lookup::{RemoteLookup, RemoteStep, get_max_lease_wait},
    request::{EntryMatcher, FetchRequest, FillMode},
    single_flight::{Flight, FlightRole, LeaderGuard, Waiter},
};
use crate::{
    memory::tier::Lookup,
    model::{entry::Entry, freshness::Freshness},
    remote::{lease::Lease, quota::QuotaHolder},
    stats::RedisState,
};

/// A request looks up its key again after a different variant, a purge or a failure. An origin whose
/// responses keep changing could make that endless, so beyond this count the request bypasses coalescing.
const MAX_LOOKUPS: u8 = 8;

/// ```text
/// Lookup ──► JoinFlight ──► WaitForFlight ──► Cached | Partial | Failed | Lookup
///    │           │ leader        │ leader dropped
///    │           ▼               │
///    │       QueryRemote ◄───────┘
///    │        │  ▲  ▲  └──► Cached
///    │        │  │  └── WaitForLease
///    ▼        ▼  │
///    WaitForPermit ──► CallOrigin | Failed
/// ```
///
/// A request holds no lease while it waits for a permit, and no permit while it waits for a lease.
pub(super) enum FetchState<M: EntryMatcher> {
    Lookup,
    JoinFlight,
    WaitForFlight(Waiter),
    QueryRemote(LeaderGuard, Box<RemoteLookup>),
    WaitForLease(LeaderGuard, Box<RemoteLookup>),
    WaitForPermit(Option<LeaderGuard>, Option<Box<RemoteLookup>>, Box<Ticket>),
    /// Final: this request calls the origin.
    CallOrigin(Fill<M>),
    /// Final: the request is served with this entry.
    Cached(Arc<Entry<M::Value>>, EntrySource),
    /// Final: the request is served from another request's origin call, whose value is still arriving.
    Partial(Arc<Entry<M::Value>>, Stream),
    /// Final: another request's origin call failed, or the call was not admitted.
    Failed(LoadFailure),
    /// Final: the request comes from inside the origin call for its own key.
    Recursive,
}

impl<M: EntryMatcher> FetchState<M> {
    pub fn is_waiting(&self) -> bool {
        matches!(self, Self::WaitForFlight(_) | Self::WaitForLease(..) | Self::WaitForPermit(..))
    }
}

pub(super) struct Fetch<M: EntryMatcher> {
    /// The origin call needs no permit of its own, because its batch gets one.
    pub defers_permit: bool,
    pub request: FetchRequest<M>,
    pub started_at: Instant,
    /// Set with `Cached` if this request has to start a background refresh.
    pub refresh: Option<(FillMode, Freshness)>,
    /// The result must reflect every purge with `generation <= arrival_generation`.
    pub arrival_generation: u64,
    /// If the purge log was not current at arrival, origin calls that started before this are unusable.
    pub purge_horizon: Option<Instant>,
    pub lookup_count: u8,
    pub has_seen_failure: bool,
    pub previous_flight: Option<Arc<Flight>>,
}

impl<M: EntryMatcher> Fetch<M> {
    pub fn new(request: FetchRequest<M>) -> Self {
        let (engine, started_at) = (&request.engine, Instant::now());
        Self {
            started_at,
            defers_permit: false,
            refresh: None,
            arrival_generation: engine.purges.generation(),
            purge_horizon: engine.remote.as_ref().and_then(|remote| remote.get_purge_horizon(started_at)),
            lookup_count: 0,
            has_seen_failure: false,
            previous_flight: None,
            request,
        }
    }

    /// As [`new`](Self::new), for a caller's request. An enclosing fill depends on the key whatever the result is.
    pub fn start(request: FetchRequest<M>) -> Self {
        FillContext::update_current_parts(|parts| parts.add_tags(request.tags.iter().copied()));
        Self::new(request)
    }

    /// Waits for the event that a `WaitFor` state needs before [`advance`](Self::advance). Cancel safe.
    pub async fn wait_for_event(&self, state: &mut FetchState<M>) {
        match state {
            FetchState::WaitForFlight(waiter) => {
                let changed = waiter.wait_for_change(|| self.find_partial(&waiter.0).is_some());
                if waiter.0.runs_on_current_runtime() {
                    return changed.await;
                }
                // The leader's future or runtime may never be polled again.
                let get_deadline = || waiter.0.created_at + self.get_max_duration(&waiter.0);
                if Box::pin(timeout_at(get_deadline(), changed)).await.is_err() && Instant::now() >= get_deadline() {
                    waiter.0.complete(FlightResult::Abandoned);
                }
            }
            FetchState::WaitForPermit(.., ticket) => {
                Box::pin(self.request.engine.admission.wait_for_permit(ticket)).await
            }
            FetchState::WaitForLease(_, lookup) => Box::pin(lookup.wait_for_lease()).await,
            _ => {}
        }
    }

    fn get_max_duration(&self, flight: &Flight) -> Duration {
        let (engine, origin_timeout) = (&self.request.engine, self.request.engine.limits.origin_timeout);
        origin_timeout
            + engine.remote.as_ref().map_or_default(|_| get_max_lease_wait(origin_timeout))
            + if flight.was_queued() { engine.admission.config.ramp_up_timeout } else { Duration::ZERO }
            + DEADLINE_GRACE_PERIOD
    }

    /// Performs transitions until the state is final or has to wait for another request or node.
    pub async fn advance(&mut self, mut state: FetchState<M>) -> FetchState<M> {
        loop {
            state = match state {
                FetchState::Lookup => self.look_up_memory(),
                FetchState::JoinFlight => self.join_flight(),
                FetchState::WaitForFlight(waiter) => match waiter.result() {
                    Some(result) => self.handle_flight_result(&waiter.0, result),
                    None if let Some(partial) = self.find_partial(&waiter.0) => partial,
                    None => self.assume_role(waiter.rejoin(), Instant::now()),
                },
                FetchState::QueryRemote(leader, lookup) | FetchState::WaitForLease(leader, lookup) => {
                    Box::pin(self.query_remote(leader, lookup, None)).await
                }
                FetchState::WaitForPermit(leader, lookup, ticket) => {
                    let engine = &self.request.engine;
                    match (engine.admission.redeem_ticket(Some(*ticket), &self.request.route), leader, lookup) {
                        (None, leader, _) => self.fail_without_call(leader, LoadFailure::Overloaded),
                        (permit, Some(leader), Some(lookup)) => {
                            Box::pin(self.query_remote(leader, lookup, permit)).await
                        }
                        (permit, leader, _) => self.call_origin(leader, None, permit),
                    }
                }
                final_state => return final_state,
            };
            if state.is_waiting() {
                return state;
            }
        }
    }

    fn look_up_memory(&mut self) -> FetchState<M> {
        let now = Instant::now();
        self.lookup_count += 1;
        match self.request.find_in_memory(now) {
            _ if self.lookup_count > MAX_LOOKUPS => self.bypass_coalescing(),
            Lookup::Absent => FetchState::JoinFlight,
            Lookup::HitForMiss(reason) if self.request.coalesces_despite(reason) => FetchState::JoinFlight,
            Lookup::Entry(entry) if self.try_switch_variant(&entry) => FetchState::Lookup,
            Lookup::Entry(entry) if !entry.state.metadata.lifetime.always_revalidate => {
                self.try_serve_entry(entry, EntrySource::Memory, now).unwrap_or(FetchState::JoinFlight)
            }
            _ => self.bypass_coalescing(),
        }
    }

    fn join_flight(&mut self) -> FetchState<M> {
        let FetchRequest { engine, key, tags, .. } = &self.request;
        if FillContext::is_filling(&engine.purges, Some(key)) {
            return FetchState::Recursive;
        }
        let now = if self.lookup_count == 0 { self.started_at } else { Instant::now() };
        let is_purged_since = |generation| engine.purges.is_purged_since(tags, generation);
        self.assume_role(engine.flights.join_flight(key, self.previous_flight.as_deref(), now, is_purged_since), now)
    }

    fn assume_role(&mut self, role: FlightRole, now: Instant) -> FetchState<M> {
        match role {
            FlightRole::Waiter(waiter) => {
                if FillContext::is_filling(&self.request.engine.purges, None) {
                    waiter.0.lend_permit();
                }
                FetchState::WaitForFlight(waiter)
            }
            FlightRole::Leader(leader) => self.start_leading(leader, now),
            FlightRole::TableFull => self.bypass_coalescing(),
        }
    }

    /// Checks memory again, because another flight may have completed since the request's lookup.
    fn start_leading(&mut self, leader: LeaderGuard, now: Instant) -> FetchState<M> {
        let (request, source) = (&self.request, EntrySource::Memory);
        let valid_generation = request.engine.purges.generation();
        match (request.find_in_memory(now), request.get_remote()) {
            (Lookup::HitForMiss(reason), _) if request.coalesces_despite(reason) => {
                self.admit_call(Some(leader), None, None)
            }
            (Lookup::HitForMiss(reason), _) => self.complete_flight(leader, FlightResult::HitForMiss(reason)),
            (Lookup::Entry(entry), _) if request.is_satisfied_by(&entry, source, Instant::now()) => {
                let shared = SharedEntry { entry, source, valid_generation, not_stored: None };
                self.complete_flight(leader, FlightResult::Shareable(shared))
            }
            (_, Some(remote)) => {
                let lookup = RemoteLookup::new(remote, request, self.has_seen_failure.into(), now);
                FetchState::QueryRemote(leader, Box::new(lookup))
            }
            (_, None) => self.admit_call(Some(leader), None, None),
        }
    }

    async fn query_remote(
        &mut self,
        leader: LeaderGuard,
        mut lookup: Box<RemoteLookup>,
        permit: Option<Permit>,
    ) -> FetchState<M> {
        let step = match &self.request.engine.remote {
            Some(remote) => {
                lookup.reset_timeout(remote);
                lookup.query_remote(remote, &self.request, &leader.0).await
            }
            None => RemoteStep::CallOrigin(None),
        };
        match step {
            RemoteStep::Complete(result) => self.complete_flight(leader, result),
            RemoteStep::WaitForLease => FetchState::WaitForLease(leader, lookup),
            RemoteStep::CallOrigin(lease) => {
                self.has_seen_failure |= lookup.failure_count > 0;
                match permit {
                    Some(_) => self.call_origin(Some(leader), lease, permit),
                    None => self.admit_call(Some(leader), Some(lookup), lease),
                }
            }
        }
    }

    /// Completes the flight without an origin call. The leader then uses the result as a waiter would.
    fn complete_flight(&mut self, leader: LeaderGuard, result: FlightResult) -> FetchState<M> {
        leader.0.complete(result.clone());
        self.handle_flight_result(&leader.0, result)
    }

    /// Calls the origin if the key is not in backoff and a permit is free. Otherwise it releases `lease`.
    fn admit_call(
        &mut self,
        leader: Option<LeaderGuard>,
        lookup: Option<Box<RemoteLookup>>,
        lease: Option<Lease>,
    ) -> FetchState<M> {
        let FetchRequest { engine, origin_class, route, mode, .. } = &self.request;
        if let Some(failure) = leader.as_ref().and_then(|_| self.find_recent_failure()) {
            return self.fail_without_call(leader, failure);
        }

        if engine.remote.as_ref().is_some_and(|remote| remote.state() != RedisState::Up) {
            engine.admission.handle_disconnect();
        }
        if self.defers_permit || FillContext::is_filling(&engine.purges, None) {
            return self.call_origin(leader, lease, None);
        }
        let priority = u32::from(*mode == FillMode::Miss);
        match engine.admission.request_permit(*origin_class, priority) {
            Acquisition::Granted(permit) => self.call_origin(leader, lease, Some(permit)),
            Acquisition::Queued(ticket) => {
                leader.as_ref().inspect(|leader| leader.record_ticket(ticket.handle.clone(), priority));
                FetchState::WaitForPermit(leader, lookup, Box::new(ticket))
            }
            Acquisition::QueueFull => {
                engine.admission.redeem_ticket(None, route);
                self.fail_without_call(leader, LoadFailure::Overloaded)
            }
        }
    }

    /// Returns the key's last failure during its backoff. A rejection is never shared, so it applies
    /// only if a stale entry can be served.
    fn find_recent_failure(&self) -> Option<LoadFailure> {
        let FetchRequest { engine, key, matcher, .. } = &self.request;
        let (record, has_fallback) =
            (engine.backoff.find_failure(key, &engine.purges)?, || self.find_stale_entry().is_some());
        let is_applicable = record.is_backing_off(Instant::now(), has_fallback)
            && matcher.accepts_failure(&record.failure)
            && (!matches!(record.failure, LoadFailure::Rejected(_)) || has_fallback());
        is_applicable.then(|| record.failure.clone())
    }

    fn fail_without_call(&mut self, leader: Option<LeaderGuard>, failure: LoadFailure) -> FetchState<M> {
        match leader {
            Some(leader) => self.complete_flight(leader, FlightResult::Failed(failure)),
            None => self.handle_failure(failure, None),
        }
    }

    fn call_origin(&self, leader: Option<LeaderGuard>, lease: Option<Lease>, permit: Option<Permit>) -> FetchState<M> {
        let (request, is_retry) = (self.request.clone(), self.has_seen_failure);
        let current = request.find_in_memory(Instant::now()).into_entry();

        FetchState::CallOrigin(Fill { request, leader, lease, permit, current, is_retry })
    }

    pub fn bypass_coalescing(&mut self) -> FetchState<M> {
        self.admit_call(None, None, None)
    }
}
