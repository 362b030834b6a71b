//! An in-memory implementation of the shared store, on tokio's clock, with fault injection.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::{
    Cache, CacheBuilder,
    model::{
        purge_index::{LogPosition, LogSegment},
        tag::Purge,
    },
    remote::{client::RemoteConfig, quota::QuotaReport, store::*},
};

/// The one-way latency of a message.
pub const LATENCY: Duration = Duration::from_millis(1);

/// Small, so that short runs page through the log and trim it.
const LOG_PAGE: usize = 3;
const LOG_CAP: usize = 6;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    Down,
    /// Commands wait, and take effect when the fault ends.
    Frozen,
    DropsNotices,
    /// Replies arrive after the request's timeout.
    Slow,
}

struct Lease {
    token: u64,
    expires_at: Instant,
    is_awaited: bool,
}

struct Log {
    end: LogPosition,
    floor: u64,
    purges: Vec<(Purge, u64)>,
}

pub struct SimulatedServer {
    /// The fault on each node's connection.
    pub faults: Vec<Fault>,
    records: HashMap<KeyDigest, (Bytes, Instant)>,
    leases: HashMap<KeyDigest, Lease>,
    log: Option<Log>,
    subscribers: Vec<(usize, mpsc::UnboundedSender<Notification>)>,
    started: Instant,
    clock_offset: Duration,
}

impl SimulatedServer {
    pub fn new(nodes: usize) -> Arc<Mutex<Self>> {
        let (records, leases, subscribers) = Default::default();
        Arc::new(Mutex::new(Self {
            faults: vec![Fault::None; nodes],
            records,
            leases,
            log: None,
            subscribers,
            started: Instant::now(),
            clock_offset: Duration::ZERO,
        }))
    }

    pub fn drop_log(&mut self) {
        self.log = None;
    }

    pub fn drop_entries(&mut self) {
        self.records.clear();
        self.leases.clear();
    }

    /// Advances the server clock only, as if every node had been suspended with its monotonic clock stopped.
    pub fn advance_clock(&mut self, time: Duration) {
        self.clock_offset += time;
    }

    pub fn count_subscribers(&self, node: usize) -> usize {
        self.subscribers.iter().filter(|(subscriber, sender)| *subscriber == node && !sender.is_closed()).count()
    }

    fn get_record(&self, key: &KeyDigest) -> Option<Bytes> {
        self.records.get(key).filter(|(_, expires_at)| Instant::now() < *expires_at).map(|(record, _)| record.clone())
    }

    fn get_lease(&mut self, key: &KeyDigest) -> Option<&mut Lease> {
        self.leases.get_mut(key).filter(|lease| Instant::now() < lease.expires_at)
    }

    fn publish(&mut self, notification: &Notification) {
        self.subscribers.retain(|(node, sender)| {
            self.faults[*node] == Fault::DropsNotices || sender.send(notification.clone()).is_ok()
        });
    }

    pub fn sync_log(&mut self, known: LogPosition, purges: Vec<Purge>, fallback_epoch: u64) -> SyncReply {
        let is_consistent = |log: &Log| log.end.epoch != known.epoch || log.end.index >= known.index;
        let mut log = self.log.take().filter(is_consistent).unwrap_or_else(|| {
            self.publish(&Notification::SyncRequired);
            Log { end: LogPosition { epoch: fallback_epoch, index: 0 }, floor: 0, purges: Vec::new() }
        });
        let from = if known.epoch == log.end.epoch { known.index } else { 0 };
        let read: Vec<_> = log.purges.iter().copied().filter(|&(_, index)| index > from).take(LOG_PAGE).collect();
        let index = read.last().map_or(log.end.index, |&(_, index)| index);
        let is_complete = index == log.end.index;
        let segment = LogSegment { end: LogPosition { index, ..log.end }, floor: log.floor, purges: read };
        if is_complete && !purges.is_empty() {
            self.publish(&Notification::Purged(log.end, purges.clone()));
            for purge in purges {
                log.end.index += 1;
                log.purges.retain(|&(existing, _)| existing != purge);
                log.purges.push((purge, log.end.index));
            }
            let excess = log.purges.len().saturating_sub(LOG_CAP);
            log.floor = log.purges.drain(..excess).next_back().map_or(log.floor, |(_, index)| index);
        }
        self.log = Some(log);
        SyncReply {
            segment,
            is_complete,
            store_time: Duration::from_secs(1 << 30) + self.started.elapsed() + self.clock_offset,
        }
    }
}

/// One node's connection to the server.
#[derive(Clone)]
pub struct SimulatedConnection(pub Arc<Mutex<SimulatedServer>>, pub usize);

impl SimulatedConnection {
    /// Builds a cache that uses this connection.
    pub fn build_cache(self, builder: CacheBuilder, memory_ttl: Duration) -> Cache {
        let config = RemoteConfig {
            store: Box::new(self),
            version: "v".into(),
            memory_ttl,
            timeout: Duration::from_millis(100),
        };
        builder.build_with_remote(Some(config)).unwrap()
    }

    /// The command runs in a task, so that it executes even if its caller is cancelled.
    fn run<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut SimulatedServer) -> T + Send + 'static,
    ) -> StoreFuture<T> {
        let Self(server, node) = self.clone();
        let exchange = tokio::spawn(async move {
            let fault = || server.lock().faults[node];
            let check =
                || if fault() == Fault::Down { Err(StoreError::Unreachable("simulated".into())) } else { Ok(()) };
            sleep(LATENCY).await;
            while fault() == Fault::Frozen {
                sleep(LATENCY * 50).await;
            }
            check()?;
            let reply = command(&mut server.lock());
            sleep(if fault() == Fault::Slow { LATENCY * 150 } else { LATENCY }).await;
            check().map(|()| reply)
        });
        exchange.map(Result::unwrap).boxed()
    }
}

impl RemoteStore for SimulatedConnection {
    fn connect(&self) -> StoreFuture<(Arc<dyn Session>, BoxStream<'static, Notification>)> {
        let connection = self.clone();
        self.run(move |server| {
            let (sender, mut notifications) = mpsc::unbounded_channel();
            server.subscribers.push((connection.1, sender));
            (Arc::new(connection) as _, futures_util::stream::poll_fn(move |cx| notifications.poll_recv(cx)).boxed())
        })
    }
}

impl Session for SimulatedConnection {
    /// The division of a quota is tested against real Redis.
    fn update_quota(&self, report: QuotaReport) -> StoreFuture<usize> {
        self.run(move |_| report.total)
    }

    fn get_record(&self, key: KeyDigest) -> StoreFuture<Option<Bytes>> {
        self.run(move |server| server.get_record(&key))
    }

    fn acquire_lease(&self, key: KeyDigest, token: u64, seen: Bytes) -> StoreFuture<AcquireReply> {
        self.run(move |server| {
            if let Some(record) =
                server.get_record(&key).filter(|record| record[..RECORD_PREFIX_BYTES.min(record.len())] != seen)
            {
                return AcquireReply::RecordChanged(record);
            }
            if let Some(lease) = server.get_lease(&key) {
                lease.is_awaited = true;
                return AcquireReply::Held;
            }
            server.leases.insert(key, Lease { token, expires_at: Instant::now() + LEASE_TTL, is_awaited: false });
            AcquireReply::Granted
        })
    }

    fn renew_lease(&self, key: KeyDigest, token: u64) -> StoreFuture<bool> {
        self.run(move |server| {
            let existing = server.get_lease(&key).filter(|lease| lease.token == token);
            existing.map(|lease| lease.expires_at = Instant::now() + LEASE_TTL).is_some()
        })
    }

    fn release_lease(&self, key: KeyDigest, token: u64, write: RecordWrite, outcome: LeaseOutcome) -> StoreFuture<()> {
        self.run(move |server| {
            let lease = server.get_lease(&key).map(|lease| (lease.token, lease.is_awaited));
            if !matches!(write, RecordWrite::Overwrite(..)) && lease.is_none_or(|(holder, _)| holder != token) {
                return;
            }
            let is_awaited = lease.is_some_and(|(_, is_awaited)| is_awaited);
            match write {
                RecordWrite::Keep => {}
                RecordWrite::Set(record, lifetime) | RecordWrite::Overwrite(record, lifetime) => {
                    _ = server.records.insert(key, (record, Instant::now() + lifetime))
                }
                RecordWrite::SetIfAwaited(record, lifetime) if is_awaited => {
                    _ = server.records.insert(key, (record, Instant::now() + lifetime))
                }
                RecordWrite::Delete | RecordWrite::SetIfAwaited(..) => _ = server.records.remove(&key),
            }
            server.leases.remove(&key);
            if is_awaited {
                server.publish(&Notification::LeaseReleased(key, outcome));
            }
        })
    }

    fn sync_log(&self, known: LogPosition, purges: Vec<Purge>, fallback_epoch: u64) -> StoreFuture<SyncReply> {
        self.run(move |server| server.sync_log(known, purges, fallback_epoch))
    }

    fn check_subscription(&self) -> StoreFuture<()> {
        self.run(|_| ())
    }
}
