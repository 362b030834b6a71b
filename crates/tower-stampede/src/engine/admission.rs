//! Selects the limiter for an origin call: one fixed limit for the whole cache, or an adaptive limit per class.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::limiter::{Acquisition, Limiter, LimiterLoad, Permit, Ticket};
use crate::{
    metrics::{Route, record_duration},
    remote::quota::QuotaHolder,
    stats::OriginStats,
};

/// Classes beyond these numbers share one limiter. Clients can invent inferred classes, and each
/// class starts with a limit of its own, so few are allowed.
const MAX_DECLARED_CLASSES: usize = 1024;
const MAX_INFERRED_CLASSES: usize = 16;

/// Origin calls that are expected to have similar latency, and so share an adaptive limit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum OriginClass {
    /// Identifies a route or a loader in the program.
    Declared(u64),
    /// Derived from a request's path.
    Inferred(u64),
    Overflow,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdmissionConfig {
    pub node_limit: Option<usize>,
    /// The limit over all nodes.
    pub shared_limit: Option<usize>,
    pub queue_timeout: Duration,
    /// The queue timeout while an adaptive limit is still growing.
    pub ramp_up_timeout: Duration,
}

#[derive(Default)]
struct AdaptiveLimiters {
    by_class: HashMap<OriginClass, Arc<Limiter>>,
    inferred_count: usize,
}

pub(crate) struct Admission {
    pub(super) config: AdmissionConfig,
    fixed: Option<Arc<Limiter>>,
    adaptive: RwLock<AdaptiveLimiters>,
    has_share: AtomicBool,
    wait_micros: AtomicU64,
    refusal_count: AtomicU64,
}

impl Admission {
    /// With `is_shared`, the limit is 0 until the remote tier assigns a share of `shared_limit`.
    pub fn new(config: AdmissionConfig, is_shared: bool) -> Self {
        let share = config.shared_limit.map(|limit| if is_shared { 0 } else { limit });
        let fixed = config.node_limit.into_iter().chain(share).min().map(|limit| Limiter::new(Some(limit)));
        let (adaptive, has_share, wait_micros, refusal_count) = Default::default();
        Self { config, fixed, adaptive, has_share, wait_micros, refusal_count }
    }

    pub(super) fn request_permit(&self, class: OriginClass, priority: u32) -> Acquisition {
        if let Some(limiter) = &self.fixed {
            return limiter.acquire(priority);
        }
        let limiters = self.adaptive.read();
        let is_full = match class {
            OriginClass::Inferred(_) => limiters.inferred_count >= MAX_INFERRED_CLASSES,
            _ => limiters.by_class.len() >= MAX_DECLARED_CLASSES,
        };
        let class = if is_full && !limiters.by_class.contains_key(&class) { OriginClass::Overflow } else { class };
        if let Some(limiter) = limiters.by_class.get(&class) {
            return limiter.acquire(priority);
        }
        drop(limiters);
        let AdaptiveLimiters { by_class, inferred_count } = &mut *self.adaptive.write();
        let create_limiter = || {
            *inferred_count += usize::from(matches!(class, OriginClass::Inferred(_)));
            Limiter::new(None)
        };
        by_class.entry(class).or_insert_with(create_limiter).acquire(priority)
    }

    /// Cancel safe.
    pub(super) async fn wait_for_permit(&self, ticket: &mut Ticket) {
        ticket.wait_for_permit(self.config.queue_timeout, self.config.ramp_up_timeout).await;
    }

    /// Returns the permit that `ticket` waited for, or counts a refusal. `None` stands for a full queue.
    pub(super) fn redeem_ticket(&self, ticket: Option<Ticket>, route: &Route) -> Option<Permit> {
        let permit = ticket.and_then(|mut ticket| {
            let wait = ticket.enqueued_at.elapsed();
            self.wait_micros.fetch_add(wait.as_micros() as u64, Ordering::Relaxed);
            record_duration("stampede_origin_queue_seconds", route, || wait);
            ticket.permit.take()
        });
        if permit.is_none() {
            self.refusal_count.fetch_add(1, Ordering::Relaxed);
            #[cfg(feature = "metrics")]
            metrics::counter!("stampede_origin_refusals_total", "route" => route.as_str().to_owned()).increment(1);
        }
        permit
    }

    /// Waits for a permit for a call outside any fetch.
    pub async fn acquire_permit(&self, class: OriginClass, route: &Route) -> Option<Permit> {
        match self.request_permit(class, 1) {
            Acquisition::Granted(permit) => Some(permit),
            Acquisition::QueueFull => self.redeem_ticket(None, route),
            Acquisition::Queued(mut ticket) => {
                self.wait_for_permit(&mut ticket).await;
                self.redeem_ticket(Some(ticket), route)
            }
        }
    }

    pub fn stats(&self) -> OriginStats {
        let loads: Vec<_> = self.adaptive.read().by_class.values().chain(&self.fixed).map(|it| it.load()).collect();
        let sum = |get: fn(&LimiterLoad) -> usize| loads.iter().map(get).sum::<usize>() as u64;
        OriginStats {
            limit: sum(|load| load.limit),
            in_flight: sum(|load| load.in_flight),
            queue_length: sum(|load| load.queue_length),
            queue_wait_ms: self.wait_micros.load(Ordering::Relaxed) / 1000,
            refusals: self.refusal_count.load(Ordering::Relaxed),
        }
    }
}

impl QuotaHolder for Admission {
    fn demand(&self) -> usize {
        let demand =
            self.fixed.as_ref().map(|limiter| limiter.load()).map_or(0, |load| load.in_flight + load.queue_length);
        demand.min(self.config.node_limit.unwrap_or(usize::MAX)).max(1)
    }

    fn held(&self) -> usize {
        self.fixed.as_ref().map(|limiter| limiter.load()).map_or(0, |load| load.in_flight.max(load.limit))
    }

    fn set_share(&self, share: usize) {
        self.has_share.store(true, Ordering::Relaxed);
        let limit = share.min(self.config.node_limit.unwrap_or(usize::MAX));
        self.fixed.as_ref().inspect(|limiter| limiter.set_fixed_limit(limit));
    }

    /// The node keeps its last share, but never 0. If it never had one, it assumes four nodes.
    fn handle_disconnect(&self) {
        let Some((limiter, shared_limit)) = self.fixed.as_ref().zip(self.config.shared_limit) else { return };
        let share = if self.has_share.load(Ordering::Relaxed) { limiter.load().limit } else { shared_limit / 4 };
        self.set_share(share.max(1));
    }
}
