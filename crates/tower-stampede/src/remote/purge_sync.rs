//! The background task that connects to the store, sends this node's purges and applies those of
//! other nodes. No other code advances the node's position in the log.

use std::{
    collections::VecDeque,
    mem::DropGuard,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::{
    client::{Connection, RemoteClient},
    clock::ClockSample,
    quota::{Quota, QuotaReport},
    store::{Notification, StoreError},
};
use crate::{
    model::{
        entry::generate_unique_id,
        purge_index::{LogPosition, LogSegment, MAX_UNSENT},
        tag::Purge,
    },
    stats::RedisState,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(25);
const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// If the store's clock gains more than this on the monotonic clock between two syncs, the machine was suspended.
const MAX_CLOCK_DRIFT: Duration = Duration::from_secs(1);

/// Connecting takes several round trips, and possibly a TLS handshake.
const CONNECT_TIMEOUT_FACTOR: u32 = 3;

/// The purges that this node has sent within `memory_ttl`, oldest first. It resends them if the log is lost.
type SentPurges = VecDeque<(Instant, Purge)>;

pub(super) fn run_sync_task(client: Arc<RemoteClient>) -> impl Future<Output = ()> {
    // If the runtime shuts down, the next use of the cache starts another task.
    let client = DropGuard::new(client, |client| client.breaker.set_state(RedisState::Connecting, None));
    async move {
        let (mut delay, mut sent) = (MIN_RECONNECT_DELAY, SentPurges::new());
        loop {
            let started_at = Instant::now();
            let cause = connect_and_sync(&client, &mut sent).await.err();
            client.hooks.quota.as_ref().inspect(|quota| quota.holder.handle_disconnect());
            if let Some(connection) = client.connection.write().take() {
                connection.failed.cancel();
            }
            if cause.is_some() {
                client.breaker.set_state(RedisState::Down, cause);
            }
            let was_stable = started_at.elapsed() > MAX_RECONNECT_DELAY;
            delay = if was_stable { MIN_RECONNECT_DELAY } else { MAX_RECONNECT_DELAY.min(delay * 2) };
            tokio::time::sleep(delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }
}

/// Returns `Ok` if a request found the connection failed and has already reported the cause.
async fn connect_and_sync(client: &RemoteClient, sent: &mut SentPurges) -> Result<(), StoreError> {
    let mut timeout = client.background_timeout();
    timeout.remaining_ticks *= CONNECT_TIMEOUT_FACTOR;
    let connected = timeout.wait(pin!(client.config.store.connect())).await;
    let (session, notifications) = connected.ok_or_else(|| client.timeout_error())??;
    let connection = Arc::new(Connection { session, failed: CancellationToken::new() });
    *client.connection.write() = Some(Arc::clone(&connection));
    connection.failed.run_until_cancelled(follow_log(client, &connection, notifications, sent)).await.unwrap_or(Ok(()))
}

async fn follow_log(
    client: &RemoteClient,
    connection: &Connection,
    mut notifications: BoxStream<'static, Notification>,
    sent: &mut SentPurges,
) -> Result<(), StoreError> {
    let mut heartbeat = tokio::time::interval(get_heartbeat_interval(client));
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut is_heartbeat = false;
        let mut needs_sync = tokio::select! {
            biased;
            _ = heartbeat.tick() => {
                client.wait_in_background(connection.session.check_subscription()).await?;
                client.purges.renew_declarations();
                is_heartbeat = true;
                true
            }
            () = client.sync_requested.notified() => true,
            notification = notifications.next() => handle_notification(client, notification)?,
        };
        // Buffered notifications go first, so that continuous local purges cannot starve them.
        while let Some(notification) = notifications.next().now_or_never() {
            needs_sync |= handle_notification(client, notification)?;
        }
        if needs_sync {
            sync_log(client, connection, sent).await?;
            (client.hooks.after_sync)();
        }
        if let Some(quota) = client.hooks.quota.as_ref().filter(|_| is_heartbeat) {
            update_quota(client, connection, quota).await;
        }
    }
}

async fn update_quota(client: &RemoteClient, connection: &Connection, Quota { total, holder }: &Quota) {
    let now = client.last_sync.read().map_or_default(|sync| sync.store_time);
    let report =
        QuotaReport { node_id: client.node_id, total: *total, demand: holder.demand(), held: holder.held(), now };
    match client.execute_in_background(connection, connection.session.update_quota(report)).await {
        Some(share) => holder.set_share(share),
        None => holder.handle_disconnect(),
    }
}

fn get_heartbeat_interval(client: &RemoteClient) -> Duration {
    HEARTBEAT_INTERVAL.min(client.config.memory_ttl / 8)
}

/// Returns whether the log must be read.
fn handle_notification(client: &RemoteClient, notification: Option<Notification>) -> Result<bool, StoreError> {
    match notification.ok_or_else(|| StoreError::Unreachable("the connection closed".into()))? {
        Notification::Purged(previous, purges) => Ok(!try_apply_purges(client, previous, purges)),
        Notification::LeaseReleased(key, outcome) => {
            client.lease_listeners.lock().get(&key).map(|listeners| listeners.send_replace(outcome));
            Ok(false)
        }
        Notification::SyncRequired => Ok(true),
    }
}

/// Returns `false` if a sync is needed, as after a gap between this node's position and `previous`.
fn try_apply_purges(client: &RemoteClient, previous: LogPosition, purges: Vec<Purge>) -> bool {
    let known = client.purges.snapshot().position;
    let Some(index) = previous.index.checked_add(purges.len() as u64) else { return false };
    let is_contiguous = previous.epoch == known.epoch && previous.index <= known.index;
    if is_contiguous {
        let purges = purges.into_iter().zip(previous.index + 1..).collect();
        let segment = LogSegment { end: LogPosition { index, ..previous }, floor: 0, purges };
        // The notification is recent only if the heartbeat is on time: the process may have been suspended.
        let next_heartbeat = client.last_sync.read().map(|sync| sync.sent_at + get_heartbeat_interval(client));
        client.purges.apply_segment(&segment, next_heartbeat.map(|due_at| due_at.min(Instant::now())));
    }
    // A declaration may have queued a purge.
    is_contiguous && client.purges.snapshot().is_confirmed
}

/// Reads the log to its end and appends this node's unsent purges.
async fn sync_log(client: &RemoteClient, connection: &Connection, sent: &mut SentPurges) -> Result<(), StoreError> {
    let (previous_sync, purges) = (*client.last_sync.read(), &client.purges);
    loop {
        let (known, batch, sent_at) = (purges.snapshot().position, purges.collect_unsent(), Instant::now());
        let mut command = connection.session.sync_log(known, batch.purges.clone(), generate_unique_id().max(1));
        let (reply, is_in_time) = match client.request_timeout().wait(Pin::new(&mut command)).await {
            Some(reply) => (reply?, true),
            None => (client.wait_in_background(command).await?, false),
        };
        client.breaker.record_reply();
        while sent.pop_front_if(|(time, _)| time.elapsed() > client.config.memory_ttl).is_some() {}
        if known.epoch != 0 && known.epoch != reply.segment.end.epoch {
            tracing::warn!(
                "Redis lost its purge log (a flush, restart or failover); older entries expire within `memory_ttl`"
            );
            purges.requeue_purges(sent.drain(..).rev().map(|(_, purge)| purge));
        }
        // The monotonic clock stops during a suspend, so entries in memory may be older than computed.
        let was_suspended =
            previous_sync.is_some_and(|sync| reply.store_time > sync.max_store_time(Instant::now()) + MAX_CLOCK_DRIFT);
        if was_suspended {
            purges.clear_local();
        }
        purges.apply_segment(&reply.segment, previous_sync.filter(|_| !was_suspended).map(|sync| sync.sent_at));
        if reply.is_complete {
            purges.confirm_batch(&batch);
            sent.extend(batch.purges.iter().map(|&purge| (sent_at, purge)));
            sent.drain(..sent.len().saturating_sub(MAX_UNSENT));
            if !purges.snapshot().is_confirmed {
                client.sync_requested.notify_one();
            }
            let sample = ClockSample { sent_at, received_at: Instant::now(), store_time: reply.store_time };
            *client.last_sync.write() = Some(sample);
            client.breaker.status.send_modify(|status| status.confirmed_generation = batch.generation);
            // Requests would time out on a store that is still this slow.
            if is_in_time || client.breaker.state() == RedisState::Connecting {
                client.breaker.set_state(RedisState::Up, None);
            }
            return Ok(());
        }
    }
}
