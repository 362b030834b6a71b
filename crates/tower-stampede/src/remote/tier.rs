//! The remote tier's lifecycle, purge confirmation, and how long it lets memory be trusted.

use std::{pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::AbortHandle,
    time::{Instant, timeout},
};

use super::{
    client::{Connection, HeartbeatHooks, RemoteClient, RemoteConfig},
    clock::ClockSample,
    purge_sync::run_sync_task,
    quota::QuotaReport,
    store::{KeyDigest, StoreError},
    tick_timeout::TickTimeout,
};
use crate::{
    error::PurgeError,
    model::{entry::EntryState, purge_index::PurgeIndex, tag::ClassId},
    stats::RedisState,
};

/// How long a purge waits for the first connection, and a shutdown for purges and then for writes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct RemoteTier {
    pub(super) client: Arc<RemoteClient>,
    sync_task: Mutex<Option<AbortHandle>>,
}

impl RemoteTier {
    pub fn new(config: RemoteConfig, hooks: HeartbeatHooks, purges: Arc<PurgeIndex>) -> Self {
        let tier = Self { client: Arc::new(RemoteClient::new(config, hooks, purges)), sync_task: Mutex::default() };
        tier.ensure_sync_task();
        tier
    }

    /// A cache can be built before its runtime or outlive it, so each use without a connection calls this.
    fn ensure_sync_task(&self) {
        let mut task = self.sync_task.lock();
        if task.as_ref().is_none_or(AbortHandle::is_finished)
            && !self.client.shutdown.is_cancelled()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            *task = Some(runtime.spawn(run_sync_task(Arc::clone(&self.client))).abort_handle());
        }
    }

    fn stop_sync_task(&self) {
        let client = &self.client;
        client.shutdown.cancel();
        self.sync_task.lock().as_ref().inspect(|task| task.abort());
        client.breaker.set_state(RedisState::Off, Some(StoreError::Unreachable("the cache was shut down".into())));
        if client.lease_tasks.is_empty() {
            client.connection.write().take();
        }
    }

    pub async fn shutdown(&self) -> Result<(), PurgeError> {
        let (client, unsent) = (&self.client, self.client.purges.collect_unsent());
        let mut result = Ok(());
        if unsent.purges.iter().any(|&purge| ClassId::from_declaration(purge).is_none()) {
            // There is no later attempt, so the purges are awaited even if the breaker is open.
            self.request_sync();
            let is_settled = client.breaker.wait_until(|status| {
                status.confirmed_generation >= unsent.generation || status.state == RedisState::Off
            });
            let _ = timeout(DRAIN_TIMEOUT, is_settled).await;
            result = self.check_confirmed(unsent.generation);
        }
        client.shutdown.cancel();
        client.lease_tasks.close();
        let _ = timeout(DRAIN_TIMEOUT, client.lease_tasks.wait()).await;
        let connection = client.connection.read().clone().filter(|_| self.state() == RedisState::Up);
        self.stop_sync_task();
        // Otherwise the node's share would be unusable until `SHARE_TTL` expires.
        if let Some((connection, quota)) = connection.zip(client.hooks.quota.as_ref()) {
            let now = self.last_sync().map_or_default(|sync| sync.store_time);
            let report = QuotaReport { node_id: client.node_id, total: quota.total, demand: 0, held: 0, now };
            let _ = timeout(DRAIN_TIMEOUT, connection.session.update_quota(report)).await;
        }
        result
    }

    pub fn state(&self) -> RedisState {
        self.client.breaker.state()
    }

    pub async fn wait_until_connected(&self) {
        self.ensure_sync_task();
        self.client.breaker.wait_until(|status| matches!(status.state, RedisState::Up | RedisState::Off)).await;
    }

    /// Makes the sync task send this node's unsent purges.
    pub fn request_sync(&self) {
        self.ensure_sync_task();
        self.client.sync_requested.notify_one();
    }

    /// Waits until the shared log has this node's purges up to `generation`.
    pub async fn wait_until_confirmed(&self, generation: u64) -> Result<(), PurgeError> {
        let (client, breaker) = (&self.client, &self.client.breaker);
        let _ = timeout(DRAIN_TIMEOUT, breaker.wait_until(|status| status.state != RedisState::Connecting)).await;
        let is_settled =
            breaker.wait_until(|status| status.confirmed_generation >= generation || status.state != RedisState::Up);
        client.wait_or_open_breaker(&mut client.request_timeout(), pin!(is_settled)).await;
        self.check_confirmed(generation)
    }

    fn check_confirmed(&self, generation: u64) -> Result<(), PurgeError> {
        let status = self.client.breaker.status.borrow();
        (status.confirmed_generation >= generation).ok_or_else(|| PurgeError::Unconfirmed {
            cause: status.cause.clone().unwrap_or_else(|| self.client.timeout_error()).to_string(),
        })
    }

    /// Returns the connection, unless the breaker is open.
    pub(super) async fn get_connection(&self, timeout: &mut TickTimeout) -> Option<Arc<Connection>> {
        let breaker = &self.client.breaker;
        if self.state() != RedisState::Up {
            self.ensure_sync_task();
        }
        if self.state() == RedisState::Connecting
            && timeout.wait(pin!(breaker.wait_until(|status| status.state != RedisState::Connecting))).await.is_none()
        {
            breaker.set_state(RedisState::Down, Some(self.client.timeout_error()));
        }
        self.client.connection().filter(|_| self.state() == RedisState::Up)
    }

    pub(super) fn compute_digest(&self, key: &[u8]) -> KeyDigest {
        let version = self.client.config.version.as_bytes();
        blake3::Hasher::new()
            .update(&(version.len() as u32).to_le_bytes())
            .update(version)
            .update(key)
            .finalize()
            .into()
    }

    pub fn last_sync(&self) -> Option<ClockSample> {
        *self.client.last_sync.read()
    }

    /// Whether every purge that this node may have missed is less than `memory_ttl` old.
    pub fn is_purge_log_current(&self, now: Instant) -> bool {
        self.last_sync().is_some_and(|sync| now < sync.sent_at + self.client.config.memory_ttl)
    }

    /// If the purge log is not current: the instant before which an origin call may predate a missed
    /// purge that is already older than `memory_ttl`.
    pub fn get_purge_horizon(&self, now: Instant) -> Option<Instant> {
        now.checked_sub(self.client.config.memory_ttl).filter(|_| !self.is_purge_log_current(now))
    }

    /// Sets how long memory may serve `entry` without a check. Any missed purge of it happened after
    /// both the last sync and `call_started_at`, the start of its origin call on this node.
    pub fn extend_trust(&self, entry: &EntryState, call_started_at: Option<Instant>) {
        let validated_at = self.last_sync().map(|sync| sync.sent_at).max(call_started_at);
        entry.extend_trust(validated_at.unwrap_or_else(Instant::now), self.client.config.memory_ttl);
    }

    /// As [`extend_trust`](Self::extend_trust), for a stored entry. Returns `false` if a purge of it may be lost.
    pub fn renew_trust(&self, entry: &EntryState) -> bool {
        // The entry is validated after the sync is read, and so against any loss that the sync found.
        let is_trusted = || self.client.purges.validate_entry(entry) && !entry.may_have_missed_purge();
        let sync = self.last_sync().filter(|_| is_trusted());
        sync.inspect(|sync| entry.extend_trust(sync.sent_at, self.client.config.memory_ttl)).is_some()
    }

    #[cfg(test)]
    pub fn count_lease_listeners(&self) -> usize {
        self.client.lease_listeners.lock().len()
    }
}

impl Drop for RemoteTier {
    fn drop(&mut self) {
        self.stop_sync_task();
    }
}
