//! The history of a simulated run, and the invariants that it must satisfy.

use std::time::Duration;

use tokio::time::Instant;

use super::simulated_store::LATENCY;

/// The maximum delay before a confirmed purge reaches a node on a healthy store.
const MAX_DELIVERY_DELAY: Duration = LATENCY.saturating_mul(10);

/// The maximum time that a node needs to reconnect and read the purge log after a store fault.
const RECOVERY_TIME: Duration = Duration::from_secs(1);

/// How long requests bypass coalescing after a private response.
const MARKER_TTL: Duration = Duration::from_secs(10);

/// How long a failure is served during its key's backoff, if there is no stale entry.
const MAX_BACKOFF: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub ttl: Duration,
    pub stale_while_revalidate: Duration,
    pub stale_if_error: Duration,
    pub memory_ttl: Duration,
    pub origin_timeout: Duration,
    pub varies: bool,
    /// The origin always sends the same `ETag`, and responds 304 to conditional requests.
    pub revalidates: bool,
    pub has_purges: bool,
    /// All purges are soft and `ttl` is long, so entries expire only at the end of a stale window.
    pub is_soft: bool,
    pub has_origin_faults: bool,
    pub has_store_faults: bool,
    /// The fixed limit of each node.
    pub origin_concurrency: Option<usize>,
}

/// `order` orders events that have the same instant.
#[derive(Clone, Copy, Debug)]
pub struct Timestamp {
    order: u64,
    at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    Respond,
    Private,
    Fail,
    Panic,
    Hang,
}

#[derive(Debug)]
pub struct OriginCall {
    pub request: usize,
    pub behaviour: Behaviour,
    pub started: Timestamp,
    pub ended: Option<Instant>,
    /// When the call's future completed or was dropped.
    pub released: Option<Timestamp>,
}

#[derive(Debug)]
pub struct ClientRequest {
    pub node: usize,
    pub page: u8,
    pub user: u8,
    pub language: u8,
    pub started: Timestamp,
    pub result: Option<RequestResult>,
}

#[derive(Clone, Copy, Debug)]
pub enum RequestResult {
    /// `call` produced the body, and `renewal` the headers.
    Response {
        status: u16,
        call: Option<usize>,
        renewal: Option<usize>,
        at: Instant,
    },
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PurgeTarget {
    All,
    Page(u8),
    SoftPage(u8),
    Unrelated,
}

#[derive(Debug)]
pub struct PurgeCall {
    pub node: usize,
    pub target: PurgeTarget,
    pub called: Timestamp,
    pub returned: Timestamp,
    pub is_confirmed: bool,
}

/// An interval in which a node's connection was faulty. Data loss is an interval of length zero.
#[derive(Debug)]
struct StoreFault {
    node: usize,
    started: Instant,
    ended: Option<Instant>,
}

pub struct History {
    pub scenario: Scenario,
    pub calls: Vec<OriginCall>,
    pub requests: Vec<ClientRequest>,
    pub purges: Vec<PurgeCall>,
    pub log_losses: Vec<Instant>,
    store_faults: Vec<StoreFault>,
    event_count: u64,
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

impl History {
    pub fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            calls: Vec::new(),
            requests: Vec::new(),
            purges: Vec::new(),
            log_losses: Vec::new(),
            store_faults: Vec::new(),
            event_count: 0,
        }
    }

    pub fn next_timestamp(&mut self) -> Timestamp {
        self.event_count += 1;
        Timestamp { order: self.event_count, at: Instant::now() }
    }

    /// Ends the current fault interval of `node`, and starts a new one if `is_faulty`.
    pub fn record_store_state(&mut self, node: usize, is_faulty: bool) {
        let now = Instant::now();
        if let Some(fault) = self.store_faults.iter_mut().rfind(|fault| fault.node == node) {
            fault.ended.get_or_insert(now);
        }
        if is_faulty {
            self.store_faults.push(StoreFault { node, started: now, ended: None });
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let requests = self.requests.iter().enumerate();
        let checked = requests.into_iter().try_for_each(|(id, request)| {
            self.check_request(id, request).map_err(|violation| format!("{violation}\n{request:?}"))
        });
        checked
            .and_then(|()| self.check_concurrency())
            .and_then(|()| self.check_origin_calls())
            .map_err(|violation| format!("{violation}\n{:?}", self.scenario))
    }

    fn check_request(&self, id: usize, request: &ClientRequest) -> Result<(), String> {
        let scenario = &self.scenario;
        let (status, call, renewal, at) = match request.result {
            Some(RequestResult::Response { status, call, renewal, at }) => (status, call, renewal, at),
            Some(RequestResult::Cancelled) => return Ok(()),
            None => return Err("liveness: the request never completed".into()),
        };
        // An abandoned lease may have to expire first.
        let max_latency = scenario.origin_timeout * 8
            + self.compute_saturated_time(request.node, request.started.at, at)
            + if scenario.has_store_faults { Duration::from_secs(5) } else { Duration::ZERO };
        ensure!(at - request.started.at <= max_latency, "liveness: the request took {:?}", at - request.started.at);
        ensure!(status != 503, "starvation: the request was refused");
        ensure!(status == 200 || scenario.has_origin_faults, "availability: status {status} from a healthy origin");
        let Some([call, renewal]) = call.zip(renewal).map(|(a, b)| [a, b].map(|id| &self.calls[id])) else {
            return Ok(());
        };

        ensure!(
            self.have_same_key(request, &self.requests[call.request]),
            "leak: the response is for another key: {call:?}"
        );
        let is_own_or_shared = |call: &OriginCall| call.behaviour != Behaviour::Private || call.request == id;
        ensure!(
            is_own_or_shared(call) && is_own_or_shared(renewal),
            "leak: another request's private response: {renewal:?}"
        );
        let window = scenario.stale_while_revalidate.max(scenario.stale_if_error);
        let age = request.started.at.saturating_duration_since(renewal.ended.unwrap_or(at));
        let max_age = if status == 200 { scenario.ttl + window } else { MAX_BACKOFF };
        ensure!(age < max_age, "expired entry served: age {age:?} for {renewal:?}");
        let is_earlier_failure = |other: &OriginCall| {
            matches!(other.behaviour, Behaviour::Fail | Behaviour::Panic | Behaviour::Hang)
                && other.started.order < call.started.order
        };
        ensure!(
            status == 200 || age.is_zero() || self.find_related_calls(call).any(is_earlier_failure),
            "backoff after a first failure: {call:?}"
        );
        for purge in &self.purges {
            let (call, grace) = match purge.target {
                PurgeTarget::All => (call, Duration::ZERO),
                PurgeTarget::Page(page) if page == request.page => (call, Duration::ZERO),
                PurgeTarget::SoftPage(page) if page == request.page && status == 200 => (renewal, window),
                _ => continue,
            };
            let is_lost = call.started.order < purge.called.order && self.must_reflect_purge(purge, request, grace);
            ensure!(!is_lost, "invalidation lost: {purge:?} came after {call:?}");
        }
        Ok(())
    }

    fn check_concurrency(&self) -> Result<(), String> {
        let Some(limit) = self.scenario.origin_concurrency else { return Ok(()) };
        for (index, call) in self.calls.iter().enumerate() {
            let is_running = |other: &&OriginCall| {
                self.get_node(other) == self.get_node(call)
                    && other.released.is_none_or(|released| released.order > call.started.order)
            };
            let running_count = self.calls[..index].iter().filter(is_running).count();
            ensure!(running_count < limit, "limit exceeded: {call:?} started beside {running_count} other calls");
        }
        Ok(())
    }

    /// Returns an upper bound on the time between `start` and `end` in which `node` had no free permit.
    fn compute_saturated_time(&self, node: usize, start: Instant, end: Instant) -> Duration {
        let get_overlap = |call: &OriginCall| {
            call.released
                .map_or(end, |released| released.at.min(end))
                .saturating_duration_since(call.started.at.max(start))
        };
        let call_time: Duration = self.calls.iter().filter(|call| self.get_node(call) == node).map(get_overlap).sum();
        self.scenario.origin_concurrency.map_or_default(|limit| call_time / limit as u32)
    }

    /// Returns the earliest time at which `call` may have joined the queue for permits.
    fn get_earliest_enqueue_time(&self, call: &OriginCall) -> Instant {
        if self.scenario.origin_concurrency.is_some() {
            self.requests[call.request].started.at
        } else {
            call.started.at
        }
    }

    fn must_reflect_purge(&self, purge: &PurgeCall, request: &ClientRequest, grace: Duration) -> bool {
        let lag = match self.scenario.has_store_faults {
            _ if purge.node == request.node => Duration::ZERO,
            _ if !purge.is_confirmed => return false,
            true => self.scenario.memory_ttl,
            false => MAX_DELIVERY_DELAY,
        };
        // A soft purge shortens an entry's lifetime, which starts only when its fill completes.
        let fill = if grace.is_zero() { Duration::ZERO } else { self.scenario.origin_timeout + MAX_DELIVERY_DELAY };
        request.started.order > purge.returned.order && request.started.at >= purge.returned.at + lag + grace + fill
    }

    fn have_same_key(&self, a: &ClientRequest, b: &ClientRequest) -> bool {
        (a.page, a.user) == (b.page, b.user) && (!self.scenario.varies || a.language == b.language)
    }

    /// Compares each origin call with the previous call for its key, both on its node and on any
    /// node. Unless that call's entry was due for a refresh, a recorded event must explain the new one.
    fn check_origin_calls(&self) -> Result<(), String> {
        for (index, call) in self.calls.iter().enumerate() {
            let request = &self.requests[call.request];
            let same_key = || {
                self.calls[..index].iter().filter(|other| self.have_same_key(&self.requests[other.request], request))
            };
            let on_same_node = same_key().filter(|other| self.get_node(other) == request.node);
            self.check_origin_call(call, on_same_node.rev())?;
            self.check_origin_call(call, same_key().rev())?;
        }
        Ok(())
    }

    /// `earlier` yields the preceding calls for the same key, newest first.
    fn check_origin_call<'a>(
        &self,
        call: &OriginCall,
        mut earlier: impl Iterator<Item = &'a OriginCall>,
    ) -> Result<(), String> {
        let Some(previous) = earlier.next() else { return Ok(()) };
        // A variant is stored under the base key or under its own key, and a refill of the base key can
        // move it. Of three consecutive calls, two have the same storage key and need an explanation.
        let is_explained = self.is_explained(previous, call)
            || self.may_have_moved_variant(call)
                && earlier
                    .next()
                    .is_none_or(|first| self.is_explained(first, call) || self.is_explained(first, previous));
        ensure!(
            is_explained,
            "redundant origin call: {call:?} on node {} followed {previous:?} on node {}",
            self.get_node(call),
            self.get_node(previous)
        );
        Ok(())
    }

    fn is_explained(&self, previous: &OriginCall, call: &OriginCall) -> bool {
        let nodes = [previous, call].map(|call| self.get_node(call));
        let (is_same_node, previous_end) = (nodes[0] == nodes[1], self.get_end(previous));
        let is_concurrent = call.started.at < previous_end;
        // Jitter may remove 10% of `ttl`, and an early refresh half of the remainder.
        let is_due = call.started.at + MAX_DELIVERY_DELAY >= previous_end + self.scenario.ttl.mul_f64(0.45);
        if !is_concurrent && (is_due || previous.behaviour != Behaviour::Respond) {
            return true;
        }
        // Coalescing within a node does not depend on the store.
        let depends_on_store = !(is_same_node && is_concurrent);
        let since = self.requests[previous.request].started.at.min(self.requests[call.request].started.at);
        // An uncoordinated call leaves its result on one node only, where it can shadow the store's record.
        let is_uncoordinated = |other: &OriginCall| self.may_bypass_coalescing(other) || self.may_skip_lease(other);
        let mut recent_calls = self
            .find_related_calls(call)
            .filter(|other| other.started.order <= call.started.order && self.get_end(other) >= previous.started.at);
        self.is_explained_by_purge(previous, call)
            || [previous, call].iter().any(|call| self.may_bypass_coalescing(call))
            || depends_on_store
                && (recent_calls.any(is_uncoordinated) || self.has_store_fault(nodes, since, call.started.at))
    }

    /// Whether a purge, a failure, a private response or a store fault preceded `call` under `Vary`.
    fn may_have_moved_variant(&self, call: &OriginCall) -> bool {
        let is_earlier = |time: Instant| time <= call.started.at;
        self.scenario.varies
            && (self.purges.iter().any(|purge| is_earlier(purge.called.at))
                || self.store_faults.iter().any(|fault| is_earlier(fault.started))
                || self
                    .find_related_calls(call)
                    .any(|other| other.behaviour != Behaviour::Respond && is_earlier(self.get_end(other))))
    }

    /// Whether a purge or a log loss may have taken effect between the starts of the two calls.
    fn is_explained_by_purge(&self, previous: &OriginCall, call: &OriginCall) -> bool {
        let (page, nodes) = (self.requests[call.request].page, [previous, call].map(|call| self.get_node(call)));
        let may_arrive_between = |source: usize, sent: Instant| {
            let nodes = [source, nodes[0], nodes[1]];
            sent + MAX_DELIVERY_DELAY >= previous.started.at || self.has_store_fault(nodes, sent, previous.started.at)
        };
        let is_purged = self.purges.iter().any(|purge| {
            let is_match = match purge.target {
                PurgeTarget::All => true,
                PurgeTarget::Page(purged) | PurgeTarget::SoftPage(purged) => purged == page,
                // A batch of tags can exceed the simulated log's capacity before a node has read it.
                PurgeTarget::Unrelated => true,
            };
            // Any purge can trim the log, which invalidates older entries for a node that has to read it.
            let may_trim_log = nodes[0] != nodes[1] || self.has_store_fault(nodes, purge.called.at, call.started.at);
            (is_match || may_trim_log)
                && purge.called.order < call.started.order
                && may_arrive_between(purge.node, purge.returned.at)
        });
        // The nodes detect a lost log at the next heartbeat. It invalidates the records in the store, and
        // entries in memory are refreshed at a random time within `memory_ttl`.
        is_purged
            || self
                .log_losses
                .iter()
                .any(|&lost| lost <= call.started.at && may_arrive_between(nodes[0], lost + RECOVERY_TIME))
    }

    /// Whether a private response may have released the request of `call`, or left a marker for it.
    fn may_bypass_coalescing(&self, call: &OriginCall) -> bool {
        self.find_related_calls(call).any(|other| {
            let end = self.get_end(other);
            other.behaviour == Behaviour::Private
                && end <= call.started.at
                && self.get_earliest_enqueue_time(call) <= end + MARKER_TTL
        })
    }

    /// After two failed attempts, a flight calls the origin without the lease.
    fn may_skip_lease(&self, call: &OriginCall) -> bool {
        let enqueued_at = self.get_earliest_enqueue_time(call);
        let failures: Vec<_> = self
            .find_related_calls(call)
            .filter(|other| other.behaviour != Behaviour::Respond)
            .map(|other| (self.get_node(other), self.get_end(other)))
            .filter(|&(_, end)| end <= call.started.at && enqueued_at <= end + self.scenario.origin_timeout * 8)
            .collect();
        // The call starts as soon as the second failure is published, which a store fault can delay.
        failures.len() >= 2
            && failures.iter().any(|&(node, end)| {
                enqueued_at <= end + MAX_DELIVERY_DELAY || self.has_store_fault([node], end, call.started.at)
            })
    }

    /// Whether one of `nodes` had a store fault, or was recovering from one, between `start` and `end`.
    fn has_store_fault<const N: usize>(&self, nodes: [usize; N], start: Instant, end: Instant) -> bool {
        self.store_faults.iter().any(|fault| {
            nodes.contains(&fault.node)
                && fault.started <= end
                && fault.ended.is_none_or(|ended| ended + RECOVERY_TIME >= start)
        })
    }

    /// Returns the calls for the same page and user. Variants share a base key until `Vary` is known.
    fn find_related_calls(&self, call: &OriginCall) -> impl Iterator<Item = &OriginCall> {
        let get_base_key = |call: &OriginCall| (self.requests[call.request].page, self.requests[call.request].user);
        let base_key = get_base_key(call);
        self.calls.iter().filter(move |other| get_base_key(other) == base_key)
    }

    fn get_node(&self, call: &OriginCall) -> usize {
        self.requests[call.request].node
    }

    /// Returns when `call` completed or timed out. A cancelled call counts as timed out.
    fn get_end(&self, call: &OriginCall) -> Instant {
        call.ended.unwrap_or(call.started.at + self.scenario.origin_timeout)
    }
}
