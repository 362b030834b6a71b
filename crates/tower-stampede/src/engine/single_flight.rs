//! The table of flights. A flight has one leader, which produces its result, and any number of waiters.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::{
    runtime::{self, Handle},
    sync::Notify,
    time::Instant,
};

use super::{
    limiter::{IMMEDIATE, TicketHandle},
    loader::{FlightResult, SharedEntry, Stream},
    sync::{AtomicBool, AtomicU32, Mutex, Ordering},
};
use crate::model::key::Key;

const SHARD_COUNT: usize = 32;

/// Maximum number of keys with a flight.
const MAX_FLIGHTS: usize = 1 << 17;

/// Maximum number of concurrent flights per key. After a purge, a new request starts a flight beside
/// the purged one. Beyond this limit it waits, so continuous purging cannot cause a stampede.
const MAX_FLIGHTS_PER_KEY: usize = 4;

/// The flights of each key, oldest first.
type Shard = Mutex<HashMap<Key, SmallVec<Arc<Flight>, 1>>>;

/// The origin call of a flight.
#[derive(Clone, Copy)]
pub(super) struct OriginCall {
    /// The purge generation before the call.
    pub generation: u64,
    pub started_at: Instant,
    /// An earlier call for the key failed.
    pub is_retry: bool,
}

pub(super) struct Flight {
    key: Key,
    shard: Arc<Shard>,
    pub created_at: Instant,
    result: OnceLock<FlightResult>,
    /// An entry whose value is still arriving.
    partial: OnceLock<Box<(SharedEntry, Stream)>>,
    /// The leader's position in the queue for permits, and the priority that the leader itself adds.
    ticket: Mutex<Option<(TicketHandle, u32)>>,
    /// A fill that holds a permit waits for this flight.
    blocks_fill: AtomicBool,
    /// Wakes all waiters when `result` or `partial` is set, and one when the leader is dropped.
    changed: Notify,
    origin_call: Mutex<Option<OriginCall>>,
    /// The runtime of the fill's task. Unset while the leader runs in a request's future.
    runtime: OnceLock<runtime::Id>,
    /// The flight that waiters join if they cannot use `result`. They all join the same one, even if
    /// it has completed by the time they are polled.
    successor: OnceLock<Arc<Flight>>,
    /// These three change only under the shard's lock.
    waiter_count: AtomicU32,
    has_leader: AtomicBool,
    is_superseded: AtomicBool,
    superseded: Notify,
}

impl Flight {
    pub fn origin_call(&self) -> Option<OriginCall> {
        *self.origin_call.lock()
    }

    pub fn partial(&self) -> Option<&(SharedEntry, Stream)> {
        self.partial.get().map(Box::as_ref)
    }

    pub fn was_queued(&self) -> bool {
        self.ticket.lock().is_some()
    }

    /// Lets the flight's call start without waiting for a permit, on that of a fill that waits for it.
    pub fn lend_permit(&self) {
        self.blocks_fill.store(true, Ordering::Release);
        self.update_priority();
    }

    fn update_priority(&self) {
        if let Some((ticket, leader_priority)) = &*self.ticket.lock() {
            let priority = leader_priority + self.waiter_count.load(Ordering::Relaxed);
            ticket.set_priority(if self.blocks_fill.load(Ordering::Acquire) { IMMEDIATE } else { priority });
        }
    }

    /// Whether the fill's own deadline is certain to fire while the current runtime is running.
    pub fn runs_on_current_runtime(&self) -> bool {
        self.runtime.get().is_some_and(|&id| Handle::try_current().is_ok_and(|current| current.id() == id))
    }

    /// Completes when a purge has made a later request start another flight for the key.
    pub async fn wait_until_superseded(self: Arc<Self>) {
        let notified = self.superseded.notified();
        if !self.is_superseded.load(Ordering::Acquire) {
            notified.await;
        }
    }

    /// Removes the flight from the table and wakes its waiters. Only the first result counts.
    pub fn complete(&self, result: FlightResult) {
        self.remove_from(&mut self.shard.lock());
        if self.result.set(result).is_ok() {
            self.changed.notify_waiters();
        }
    }

    fn remove_from(&self, table: &mut HashMap<Key, SmallVec<Arc<Self>, 1>>) {
        if let Some(flights) = table.get_mut(&self.key) {
            flights.retain(|flight| !std::ptr::eq(&**flight, self));
            if flights.is_empty() {
                table.remove(&self.key);
            }
        }
    }

    /// Must be called under the shard's lock.
    fn add_participant(self: &Arc<Self>) -> FlightRole {
        if self.result.get().is_none() && !self.has_leader.swap(true, Ordering::AcqRel) {
            return FlightRole::Leader(LeaderGuard(Arc::clone(self)));
        }
        self.waiter_count.fetch_add(1, Ordering::Relaxed);
        self.update_priority();
        FlightRole::Waiter(Waiter(Arc::clone(self)))
    }

    /// Applies `update` for a departing participant. If the flight then has no leader, wakes one
    /// waiter to take over, or abandons the flight if there is none.
    fn remove_participant(&self, update: impl FnOnce()) {
        if self.result.get().is_some() {
            return;
        }
        let mut table = self.shard.lock();
        update();
        if self.has_leader.load(Ordering::Acquire) {
            return self.update_priority();
        }
        if self.waiter_count.load(Ordering::Relaxed) == 0 {
            self.remove_from(&mut table);
            let _ = self.result.set(FlightResult::Abandoned);
        } else {
            // The newest waiter is the least likely to be cancelled next.
            self.changed.notify_last();
        }
    }
}

pub(super) enum FlightRole {
    Leader(LeaderGuard),
    Waiter(Waiter),
    /// The table is at [`MAX_FLIGHTS`].
    TableFull,
}

/// Held by the leader of a flight. If it is dropped before the flight completes, a waiter takes over.
pub(super) struct LeaderGuard(pub Arc<Flight>);

impl LeaderGuard {
    pub fn record_origin_call(&self, call: OriginCall) {
        *self.0.origin_call.lock() = Some(call);
    }

    /// From now on the priority of `ticket` is `leader_priority` plus the number of waiters.
    pub fn record_ticket(&self, ticket: TicketHandle, leader_priority: u32) {
        *self.0.ticket.lock() = Some((ticket, leader_priority));
        self.0.update_priority();
    }

    pub fn publish_partial(&self, shared: SharedEntry, stream: Stream) {
        if self.0.partial.set(Box::new((shared, stream))).is_ok() {
            self.0.changed.notify_waiters();
        }
    }

    /// Records that the fill runs in its own task on the current runtime.
    pub fn record_runtime(&self) {
        self.0.runtime.get_or_init(|| Handle::current().id());
    }
}

impl Drop for LeaderGuard {
    fn drop(&mut self) {
        self.0.remove_participant(|| self.0.has_leader.store(false, Ordering::Release));
    }
}

pub(super) struct Waiter(pub Arc<Flight>);

impl Waiter {
    /// Waits until the flight gets a result or a partial one, or has no leader. `can_use_partial` returns
    /// whether the caller can use a partial result that the flight already has. Cancel safe.
    pub async fn wait_for_change(&self, can_use_partial: impl FnOnce() -> bool) {
        let notified = self.0.changed.notified();
        if self.0.result.get().is_none() && self.0.has_leader.load(Ordering::Acquire) && !can_use_partial() {
            notified.await;
        }
    }

    pub fn result(&self) -> Option<FlightResult> {
        self.0.result.get().cloned()
    }

    /// Joins the flight again, as its leader if it has none.
    pub fn rejoin(self) -> FlightRole {
        let _table = self.0.shard.lock();
        self.0.add_participant()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.remove_participant(|| _ = self.0.waiter_count.fetch_sub(1, Ordering::Relaxed));
    }
}

pub(super) struct FlightTable {
    shards: [Arc<Shard>; SHARD_COUNT],
}

impl FlightTable {
    pub fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Arc::new(Mutex::new(HashMap::default()))) }
    }

    /// Joins or starts the flight for `key`. `predecessor` is the flight whose result the caller could
    /// not use. `is_purged_since` returns whether a purge after the given generation applies to the key.
    pub fn join_flight(
        &self,
        key: &Key,
        predecessor: Option<&Flight>,
        now: Instant,
        is_purged_since: impl FnOnce(u64) -> bool,
    ) -> FlightRole {
        let shard = &self.shards[key.hash as usize % SHARD_COUNT];
        let mut table = shard.lock();
        if let Some(successor) = predecessor.and_then(|flight| flight.successor.get()) {
            return successor.add_participant();
        }
        if table.len() >= MAX_FLIGHTS / SHARD_COUNT && !table.contains_key(key) {
            return FlightRole::TableFull;
        }
        let flights = table.entry(key.clone()).or_default();
        let current = flights.last().filter(|flight| !flight.is_superseded.load(Ordering::Relaxed));
        let is_purged = |flight: &Flight| flight.origin_call().is_some_and(|call| is_purged_since(call.generation));
        let flight = match current {
            Some(current) if flights.len() >= MAX_FLIGHTS_PER_KEY || !is_purged(current) => Arc::clone(current),
            purged => {
                if let Some(purged) = purged {
                    purged.is_superseded.store(true, Ordering::Release);
                    purged.superseded.notify_waiters();
                }
                let flight = Arc::new(Flight {
                    key: key.clone(),
                    shard: Arc::clone(shard),
                    created_at: now,
                    result: OnceLock::new(),
                    partial: OnceLock::new(),
                    ticket: Mutex::new(None),
                    blocks_fill: AtomicBool::new(false),
                    changed: Notify::new(),
                    origin_call: Mutex::new(None),
                    runtime: OnceLock::new(),
                    successor: OnceLock::new(),
                    waiter_count: AtomicU32::new(0),
                    has_leader: AtomicBool::new(false),
                    is_superseded: AtomicBool::new(false),
                    superseded: Notify::new(),
                });
                flights.push(Arc::clone(&flight));
                flight
            }
        };
        predecessor.map(|predecessor| predecessor.successor.set(Arc::clone(&flight)));
        flight.add_participant()
    }
}
