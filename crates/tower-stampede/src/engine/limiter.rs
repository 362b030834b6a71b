//! A limit on concurrent origin calls, with a priority queue for the calls beyond it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::adaptive_limit::AdaptiveLimit;
use crate::metrics::add_to_gauge;

pub(super) const MAX_QUEUE_LENGTH: usize = 100_000;

/// One in this many admissions goes to the oldest call, whatever its priority, so that none starves.
const AGEING_INTERVAL: u64 = 16;

/// Once the oldest call has waited this long, the newest of equal priority goes first. In FIFO order
/// an overloaded origin would serve only requests that are about to time out.
const LIFO_DELAY: Duration = Duration::from_millis(500);

/// The priority of a call that starts at once, because a fill that holds a permit is waiting for it.
pub(crate) const IMMEDIATE: u32 = u32::MAX;

enum Limit {
    Fixed(usize),
    Adaptive(Box<AdaptiveLimit>),
}

struct QueuedCall {
    /// The number of requests that wait for the call.
    priority: u32,
    enqueued_at: Instant,
    sender: oneshot::Sender<Permit>,
}

struct LimiterState {
    limit: Limit,
    in_flight: usize,
    /// By ticket id, which is the order of arrival.
    queue: BTreeMap<u64, QueuedCall>,
    priorities: BTreeSet<(u32, u64)>,
    next_ticket_id: u64,
    dequeue_count: u64,
}

pub(super) struct Limiter(Mutex<LimiterState>);

#[derive(Clone, Copy)]
pub(super) struct LimiterLoad {
    pub limit: usize,
    pub in_flight: usize,
    pub queue_length: usize,
}

pub(super) enum Acquisition {
    Granted(Permit),
    Queued(Ticket),
    QueueFull,
}

impl Limiter {
    /// Without `fixed_limit` the limit is adaptive.
    pub fn new(fixed_limit: Option<usize>) -> Arc<Self> {
        let limit = fixed_limit.map_or_else(|| Limit::Adaptive(Box::new(AdaptiveLimit::new())), Limit::Fixed);
        let (queue, priorities) = Default::default();
        let state = LimiterState { limit, in_flight: 0, queue, priorities, next_ticket_id: 0, dequeue_count: 0 };
        add_to_gauge("stampede_origin_limit", state.limit() as f64);
        Arc::new(Self(Mutex::new(state)))
    }

    pub fn acquire(self: &Arc<Self>, priority: u32) -> Acquisition {
        let mut state = self.0.lock();
        if state.in_flight < state.limit() || priority == IMMEDIATE {
            return Acquisition::Granted(state.create_permit(self));
        }
        if state.queue.len() >= MAX_QUEUE_LENGTH {
            return Acquisition::QueueFull;
        }
        let (id, enqueued_at, (sender, receiver)) = (state.next_ticket_id, Instant::now(), oneshot::channel());
        state.next_ticket_id += 1;
        state.queue.insert(id, QueuedCall { priority, enqueued_at, sender });
        state.priorities.insert((priority, id));
        add_to_gauge("stampede_origin_queue_length", 1.0);
        Acquisition::Queued(Ticket {
            handle: TicketHandle { limiter: Arc::clone(self), id },
            enqueued_at,
            receiver,
            permit: None,
        })
    }

    pub fn set_fixed_limit(self: &Arc<Self>, limit: usize) {
        self.0.lock().update_limit(self, |current| *current = Limit::Fixed(limit));
    }

    pub fn load(&self) -> LimiterLoad {
        let state = self.0.lock();
        LimiterLoad { limit: state.limit(), in_flight: state.in_flight, queue_length: state.queue.len() }
    }
}

impl LimiterState {
    fn limit(&self) -> usize {
        match &self.limit {
            Limit::Fixed(limit) => *limit,
            Limit::Adaptive(adaptive) => adaptive.limit(),
        }
    }

    fn create_permit(&mut self, limiter: &Arc<Limiter>) -> Permit {
        self.in_flight += 1;
        let round_id = match &mut self.limit {
            Limit::Fixed(_) => 0,
            Limit::Adaptive(adaptive) => adaptive.record_admission(self.in_flight, self.queue.len()),
        };
        Permit { limiter: Arc::clone(limiter), round_id, latency: None }
    }

    /// Applies `update`, and then admits queued calls up to the limit.
    fn update_limit(&mut self, limiter: &Arc<Limiter>, update: impl FnOnce(&mut Limit)) {
        let old_limit = self.limit();
        update(&mut self.limit);
        if self.limit() != old_limit {
            add_to_gauge("stampede_origin_limit", self.limit() as f64 - old_limit as f64);
        }
        while self.in_flight < self.limit()
            && let Some(id) = self.select_next()
        {
            self.admit_queued(limiter, id);
        }
    }

    fn select_next(&mut self) -> Option<u64> {
        let ((&oldest_id, oldest), &(priority, newest_id)) =
            self.queue.first_key_value().zip(self.priorities.last())?;
        self.dequeue_count += 1;
        if self.dequeue_count.is_multiple_of(AGEING_INTERVAL) {
            Some(oldest_id)
        } else if oldest.enqueued_at.elapsed() >= LIFO_DELAY {
            Some(newest_id)
        } else {
            self.priorities.range((priority, 0)..).next().map(|&(_, id)| id)
        }
    }

    fn remove_queued(&mut self, id: u64) -> Option<QueuedCall> {
        let call = self.queue.remove(&id)?;
        self.priorities.remove(&(call.priority, id));
        add_to_gauge("stampede_origin_queue_length", -1.0);
        Some(call)
    }

    fn admit_queued(&mut self, limiter: &Arc<Limiter>, id: u64) {
        if let Some(call) = self.remove_queued(id) {
            // The receiver is alive, because a dropped ticket leaves the queue first.
            let _ = call.sender.send(self.create_permit(limiter));
        }
    }
}

impl Drop for LimiterState {
    fn drop(&mut self) {
        add_to_gauge("stampede_origin_limit", -(self.limit() as f64));
    }
}

/// The right to make one origin call, released on drop.
pub(crate) struct Permit {
    limiter: Arc<Limiter>,
    round_id: u32,
    /// The duration of the call, if it says something about the origin's load.
    pub(super) latency: Option<Duration>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.limiter.0.lock();
        state.in_flight -= 1;
        state.update_limit(&self.limiter, |limit| {
            if let (Limit::Adaptive(adaptive), Some(latency)) = (limit, self.latency) {
                adaptive.record_latency(self.round_id, latency);
            }
        });
    }
}

/// Changes the priority of a queued call.
#[derive(Clone)]
pub(crate) struct TicketHandle {
    limiter: Arc<Limiter>,
    id: u64,
}

impl TicketHandle {
    pub fn set_priority(&self, priority: u32) {
        let state = &mut *self.limiter.0.lock();
        if priority == IMMEDIATE {
            state.admit_queued(&self.limiter, self.id);
        } else if let Some(call) = state.queue.get_mut(&self.id) {
            state.priorities.remove(&(std::mem::replace(&mut call.priority, priority), self.id));
            state.priorities.insert((priority, self.id));
        }
    }
}

/// A position in the queue, which is given up on drop.
pub(super) struct Ticket {
    pub handle: TicketHandle,
    pub enqueued_at: Instant,
    receiver: oneshot::Receiver<Permit>,
    /// Set by [`wait_for_permit`](Self::wait_for_permit), unless it timed out.
    pub permit: Option<Permit>,
}

impl Ticket {
    /// Waits for at most `timeout`, or `ramp_up_timeout` while an adaptive limit is still growing. Cancel safe.
    pub async fn wait_for_permit(&mut self, timeout: Duration, ramp_up_timeout: Duration) {
        let mut deadline = self.enqueued_at + timeout;
        while self.permit.is_none() {
            if let Ok(permit) = timeout_at(deadline, &mut self.receiver).await {
                self.permit = permit.ok();
                return;
            }
            let is_ramping_up =
                matches!(&self.handle.limiter.0.lock().limit, Limit::Adaptive(it) if it.is_ramping_up());
            if !is_ramping_up || deadline >= self.enqueued_at + ramp_up_timeout {
                return;
            }
            deadline = (deadline + timeout).min(self.enqueued_at + ramp_up_timeout);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.handle.limiter.0.lock().remove_queued(self.handle.id);
    }
}
