//! The state that requests and background tasks share, and command execution under the circuit breaker.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    circuit_breaker::CircuitBreaker,
    clock::ClockSample,
    quota::Quota,
    store::{KeyDigest, LeaseOutcome, RemoteStore, Session, StoreError, StoreFuture},
    tick_timeout::TickTimeout,
};
use crate::{
    model::{entry::generate_unique_id, purge_index::PurgeIndex},
    stats::RedisState,
};

/// A request waits this many tenths of `timeout`. The remainder covers timer rounding and the
/// commands that completed within one tick.
const REQUEST_TICKS: u32 = 7;

pub(crate) struct RemoteConfig {
    pub store: Box<dyn RemoteStore>,
    /// Separates the records of different deployments.
    pub version: String,
    pub memory_ttl: Duration,
    /// Maximum time that a request waits for the store.
    pub timeout: Duration,
}

/// What the heartbeat does for the rest of the cache.
pub(crate) struct HeartbeatHooks {
    pub quota: Option<Quota>,
    pub after_sync: Box<dyn Fn() + Send + Sync>,
}

pub(super) struct Connection {
    pub session: Arc<dyn Session>,
    /// Cancelled to make the sync task reconnect.
    pub failed: CancellationToken,
}

pub(super) struct RemoteClient {
    pub config: RemoteConfig,
    pub hooks: HeartbeatHooks,
    pub node_id: u64,
    pub purges: Arc<PurgeIndex>,
    pub breaker: CircuitBreaker,
    pub connection: RwLock<Option<Arc<Connection>>>,
    /// Taken at the last complete read of the purge log.
    pub last_sync: RwLock<Option<ClockSample>>,
    pub sync_requested: Notify,
    /// The keys whose lease, held by another node, a query on this node waits for.
    pub lease_listeners: Mutex<HashMap<KeyDigest, watch::Sender<LeaseOutcome>>>,
    pub lease_tasks: TaskTracker,
    pub shutdown: CancellationToken,
}

impl RemoteClient {
    pub fn new(config: RemoteConfig, hooks: HeartbeatHooks, purges: Arc<PurgeIndex>) -> Self {
        Self {
            config,
            purges,
            hooks,
            node_id: generate_unique_id(),
            breaker: CircuitBreaker::new(),
            connection: RwLock::default(),
            last_sync: RwLock::default(),
            sync_requested: Notify::new(),
            lease_listeners: Mutex::default(),
            lease_tasks: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        }
    }

    pub fn connection(&self) -> Option<Arc<Connection>> {
        self.connection.read().clone()
    }

    pub fn request_timeout(&self) -> TickTimeout {
        TickTimeout { tick: self.config.timeout / 10, remaining_ticks: REQUEST_TICKS }
    }

    /// A connection that is silent for this long is closed.
    pub fn background_timeout(&self) -> TickTimeout {
        TickTimeout { tick: self.config.timeout.max(Duration::from_millis(100)), remaining_ticks: 10 }
    }

    pub fn timeout_error(&self) -> StoreError {
        StoreError::Unreachable(format!("a command timed out (`redis_timeout` = {:?})", self.config.timeout))
    }

    /// Runs `command` on behalf of a request. Returns `None` on an error or when `timeout` expires.
    pub async fn execute<T: Send + 'static>(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        timeout: &mut TickTimeout,
        mut command: StoreFuture<T>,
    ) -> Option<T> {
        if let Some(result) = self.wait_or_open_breaker(timeout, Pin::new(&mut command)).await {
            return self.record_result(connection, result);
        }
        // Other shards may keep replying, so only this command can show that its shard is dead.
        let (client, connection) = (Arc::clone(self), Arc::clone(connection));
        tokio::spawn(async move { client.execute_in_background(&connection, command).await });
        None
    }

    pub async fn execute_in_background<T>(&self, connection: &Connection, command: StoreFuture<T>) -> Option<T> {
        let result = connection.failed.run_until_cancelled(self.wait_in_background(command)).await?;
        self.record_result(connection, result)
    }

    pub async fn wait_in_background<T>(&self, mut command: StoreFuture<T>) -> Result<T, StoreError> {
        self.background_timeout().wait(Pin::new(&mut command)).await.unwrap_or_else(|| Err(self.timeout_error()))
    }

    fn record_result<T>(&self, connection: &Connection, result: Result<T, StoreError>) -> Option<T> {
        match &result {
            Ok(_) => {}
            Err(cause @ StoreError::Refused(_)) => self.breaker.record_refusal(cause),
            Err(cause) => {
                if !connection.failed.is_cancelled() {
                    self.breaker.set_state(RedisState::Down, Some(cause.clone()));
                    connection.failed.cancel();
                }
                return None;
            }
        }
        self.breaker.record_reply();
        result.ok()
    }

    /// Waits for `future`. If `timeout` expires first and no other reply has arrived recently, opens
    /// the breaker. The next sync that completes in time closes it.
    pub async fn wait_or_open_breaker<F: Future>(
        &self,
        timeout: &mut TickTimeout,
        mut future: Pin<&mut F>,
    ) -> Option<F::Output> {
        let get_reply_count = || self.breaker.reply_count.load(Ordering::Relaxed);
        let mut silent_ticks = 0;
        while timeout.remaining_ticks > 0 {
            let reply_count = get_reply_count();
            if let Some(output) = timeout.wait_one_tick(future.as_mut()).await {
                return Some(output);
            }
            silent_ticks = if get_reply_count() == reply_count { silent_ticks + 1 } else { 0 };
        }
        if silent_ticks > REQUEST_TICKS / 2 {
            self.breaker.set_state(RedisState::Down, Some(self.timeout_error()));
            self.sync_requested.notify_one();
        }
        None
    }
}
