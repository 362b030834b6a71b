//! A query for one key: read its record, acquire its lease, or wait for the lease's holder.

use std::{future::pending, mem::DropGuard, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{runtime::Handle, sync::watch};

use super::{
    client::RemoteClient,
    lease::Lease,
    store::{AcquireReply, KeyDigest, LeaseOutcome, RECORD_PREFIX_BYTES, RecordWrite},
    tick_timeout::TickTimeout,
    tier::RemoteTier,
};
use crate::model::entry::generate_unique_id;

/// A notification normally ends the wait for a lease. Polling covers a lost one or a dead holder.
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) enum QueryReply {
    /// A record that this query has not returned before.
    Record(Bytes),
    LeaseGranted(Lease),
    LeaseHeld,
    Unavailable,
}

pub(crate) struct RemoteQuery {
    pub digest: KeyDigest,
    timeout: TickTimeout,
    /// Prefix of the last record returned. `None` before the first read.
    known_prefix: Option<Bytes>,
    listener: Option<LeaseListener>,
}

impl RemoteQuery {
    pub fn new(tier: &RemoteTier, key: &[u8]) -> Self {
        let (digest, timeout) = (tier.compute_digest(key), tier.client.request_timeout());
        Self { digest, timeout, known_prefix: None, listener: None }
    }

    /// Returns a new record or else tries to acquire the lease, which is released when `cancelled` completes.
    pub async fn send(
        &mut self,
        tier: &RemoteTier,
        cancelled: impl Future<Output = ()> + Send + 'static,
    ) -> QueryReply {
        let reply = self.try_send(tier, cancelled).await.unwrap_or(QueryReply::Unavailable);
        match &reply {
            QueryReply::Record(record) => {
                self.known_prefix = Some(Bytes::copy_from_slice(&record[..record.len().min(RECORD_PREFIX_BYTES)]));
            }
            QueryReply::LeaseHeld => self.reset_timeout(tier),
            QueryReply::LeaseGranted(_) | QueryReply::Unavailable => {}
        }
        reply
    }

    pub async fn read_record(&mut self, tier: &RemoteTier) -> Option<Bytes> {
        let connection = tier.get_connection(&mut self.timeout).await?;
        tier.client.execute(&connection, &mut self.timeout, connection.session.get_record(self.digest)).await?
    }

    /// Sets the record, and ends the lease of any fill in progress.
    pub async fn overwrite_record(&mut self, tier: &RemoteTier, record: Bytes, ttl: Duration) -> Option<()> {
        let (connection, write) = (tier.get_connection(&mut self.timeout).await?, RecordWrite::Overwrite(record, ttl));
        let command = connection.session.release_lease(self.digest, 0, write, LeaseOutcome::Released);
        tier.client.execute(&connection, &mut self.timeout, command).await
    }

    /// Gives the next command a full timeout, after a wait that was not for the store.
    pub fn reset_timeout(&mut self, tier: &RemoteTier) {
        self.timeout = tier.client.request_timeout();
    }

    async fn try_send(
        &mut self,
        tier: &RemoteTier,
        cancelled: impl Future<Output = ()> + Send + 'static,
    ) -> Option<QueryReply> {
        let (client, key) = (&tier.client, self.digest);
        let connection = tier.get_connection(&mut self.timeout).await?;
        if self.known_prefix.is_none()
            && let Some(record) =
                client.execute(&connection, &mut self.timeout, connection.session.get_record(key)).await?
        {
            return Some(QueryReply::Record(record));
        }
        // Subscribed before the command, so that a release directly after it is not missed.
        self.listener.get_or_insert_with(|| LeaseListener::new(client, key));
        let (token, runtime) = (generate_unique_id(), Handle::current());
        // After a timeout or cancellation the command may still take effect, and would block other nodes.
        let release_on_drop = DropGuard::new((), |()| drop(Lease::spawn(client, &runtime, key, token, pending())));
        let command = connection.session.acquire_lease(key, token, self.known_prefix.get_or_insert_default().clone());
        let reply = client.execute(&connection, &mut self.timeout, command).await?;
        DropGuard::dismiss(release_on_drop);
        Some(match reply {
            AcquireReply::Granted => QueryReply::LeaseGranted(Lease::spawn(client, &runtime, key, token, cancelled)),
            AcquireReply::Held => QueryReply::LeaseHeld,
            AcquireReply::RecordChanged(record) => QueryReply::Record(record),
        })
    }

    /// Waits for the holder to release the lease, for at most [`LEASE_POLL_INTERVAL`]. Cancel safe.
    pub async fn wait_for_release(&mut self) -> LeaseOutcome {
        let Some(LeaseListener { outcomes, .. }) = &mut self.listener else { return LeaseOutcome::Released };
        match tokio::time::timeout(LEASE_POLL_INTERVAL, outcomes.changed()).await {
            Ok(_) => *outcomes.borrow_and_update(),
            Err(_) => LeaseOutcome::Released,
        }
    }
}

/// A subscription to the releases of one key's lease.
struct LeaseListener {
    client: Arc<RemoteClient>,
    key: KeyDigest,
    outcomes: watch::Receiver<LeaseOutcome>,
}

impl LeaseListener {
    fn new(client: &Arc<RemoteClient>, key: KeyDigest) -> Self {
        let mut listeners = client.lease_listeners.lock();
        let outcomes = listeners.entry(key).or_insert_with(|| watch::Sender::new(LeaseOutcome::Released)).subscribe();
        Self { client: Arc::clone(client), key, outcomes }
    }
}

impl Drop for LeaseListener {
    fn drop(&mut self) {
        let mut listeners = self.client.lease_listeners.lock();
        // Unsubscribes under the lock, so that the last of two concurrent listeners sees a count of 0.
        self.outcomes = watch::channel(LeaseOutcome::Released).1;
        if listeners.get(&self.key).is_some_and(|sender| sender.receiver_count() == 0) {
            listeners.remove(&self.key);
        }
    }
}
