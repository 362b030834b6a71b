//! The interface of the store that nodes share.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{future::BoxFuture, stream::BoxStream};

use super::quota::QuotaReport;
use crate::model::{
    purge_index::{LogPosition, LogSegment},
    tag::Purge,
};

/// Digest of a key, so that no text from a request reaches the store.
pub(crate) type KeyDigest = [u8; 32];

/// A lease expires this long after its last renewal.
pub(crate) const LEASE_TTL: Duration = Duration::from_secs(2);

/// Length of the prefix that distinguishes a record from any other.
pub(crate) const RECORD_PREFIX_BYTES: usize = 13;

pub(crate) type StoreFuture<T> = BoxFuture<'static, Result<T, StoreError>>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("Redis rejected the user name or password")]
    Authentication,
    /// The server is reachable and returned an error.
    #[error("Redis refused a command: {0}")]
    Refused(String),
    #[error("Redis is unreachable: {0}")]
    Unreachable(String),
}

pub(crate) trait RemoteStore: Send + Sync + 'static {
    /// Opens new connections. A session never reconnects: after a failure the caller opens another.
    fn connect(&self) -> StoreFuture<(Arc<dyn Session>, BoxStream<'static, Notification>)>;
}

/// Open connections, closed on drop. A command can take effect after its caller timed out, so each
/// is safe to apply late or twice.
pub(crate) trait Session: Send + Sync + 'static {
    fn get_record(&self, key: KeyDigest) -> StoreFuture<Option<Bytes>>;

    /// Acquires the lease of `key`, unless it has a record that does not start with `known_prefix`.
    fn acquire_lease(&self, key: KeyDigest, token: u64, known_prefix: Bytes) -> StoreFuture<AcquireReply>;

    /// Returns whether `token` still held the lease.
    fn renew_lease(&self, key: KeyDigest, token: u64) -> StoreFuture<bool>;

    /// If `token` holds the lease: applies `write`, deletes the lease and notifies waiting nodes.
    fn release_lease(&self, key: KeyDigest, token: u64, write: RecordWrite, outcome: LeaseOutcome) -> StoreFuture<()>;

    /// Reads the purge log after `known` and, if that reaches its end, appends `purges`. A log that
    /// is missing or may have lost purges restarts with the epoch `new_epoch`.
    fn sync_log(&self, known: LogPosition, purges: Vec<Purge>, new_epoch: u64) -> StoreFuture<SyncReply>;

    /// Records this node's use of the shared quota, and returns its share.
    fn update_quota(&self, report: QuotaReport) -> StoreFuture<usize>;

    /// Succeeds if the connection that carries notifications is subscribed.
    fn check_subscription(&self) -> StoreFuture<()>;
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum AcquireReply {
    Granted,
    Held,
    RecordChanged(Bytes),
}

/// What the release of a lease does to the key's record. Durations are the record's TTL.
#[derive(Debug)]
pub(crate) enum RecordWrite {
    Keep,
    Delete,
    Set(Bytes, Duration),
    /// Sets the record and deletes the lease, whoever holds it.
    Overwrite(Bytes, Duration),
    /// Sets the record if another node is waiting, and otherwise deletes it.
    SetIfAwaited(Bytes, Duration),
}

/// What the release of a lease tells the waiting nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseOutcome {
    /// Query the key again.
    Released,
    Uncacheable,
    Failed,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct SyncReply {
    /// The log's contents before the new purges.
    pub segment: LogSegment,
    /// If `false`, there is more to read and nothing was appended.
    pub is_complete: bool,
    /// The store's clock, as time since the Unix epoch.
    pub store_time: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notification {
    /// The purges were appended directly after the position.
    Purged(LogPosition, Vec<Purge>),
    LeaseReleased(KeyDigest, LeaseOutcome),
    /// The epoch changed, or notifications were lost.
    SyncRequired,
}
