//! The release of a fill's lease, with the record that its result becomes.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::Instant;

use super::loader::{FlightResult, SharedEntry};
use crate::{
    model::{
        entry::{AnyEntry, Entry, Value},
        purge_index::LogPosition,
    },
    reason::Reason,
    remote::{
        lease::Lease,
        query::RemoteQuery,
        record::RecordHeader,
        store::{KeyDigest, LeaseOutcome, RecordWrite},
        tier::RemoteTier,
    },
};

/// Every record expires, even under a policy without expiry.
const MAX_RECORD_TTL: Duration = Duration::from_hours(30 * 24);

/// Long enough for the nodes that waited for a record to read it.
const MIN_RECORD_TTL: Duration = Duration::from_secs(1);

/// `position` is this node's position in the purge log before the origin call.
pub(super) fn release_lease<V: Value>(remote: &RemoteTier, lease: Lease, result: &FlightResult, position: LogPosition) {
    let (result, now) = (result.clone(), Instant::now());
    // The lower bound, so that readers overestimate the entry's age.
    let store_time = remote.last_sync().map(|sync| sync.min_store_time(now));
    lease.release(move |key| match result {
        FlightResult::Shareable(shared) => store_time
            .and_then(|store_time| build_write::<V>(key, &shared, position, store_time, now))
            .map_or((RecordWrite::Delete, LeaseOutcome::Uncacheable), |write| (write, LeaseOutcome::Released)),
        FlightResult::HitForMiss(_) => (RecordWrite::Delete, LeaseOutcome::Uncacheable),
        FlightResult::Abandoned => (RecordWrite::Keep, LeaseOutcome::Released),
        FlightResult::Uncacheable(_) | FlightResult::Failed(_) => (RecordWrite::Keep, LeaseOutcome::Failed),
    });
}

/// Writes the record of `shared` without a lease.
pub(super) async fn overwrite_record<V: Value>(
    remote: &RemoteTier,
    key: &[u8],
    shared: &SharedEntry,
    position: LogPosition,
) {
    let (mut query, now) = (RemoteQuery::new(remote, key), Instant::now());
    if let Some(store_time) = remote.last_sync().map(|sync| sync.min_store_time(now))
        && let Some(RecordWrite::Set(record, ttl)) = build_write::<V>(&query.digest, shared, position, store_time, now)
    {
        query.overwrite_record(remote, record, ttl).await;
    }
}

fn build_write<V: Value>(
    key: &KeyDigest,
    shared: &SharedEntry,
    position: LogPosition,
    store_time: Duration,
    now: Instant,
) -> Option<RecordWrite> {
    let exceeds_limit = matches!(shared.not_stored, Some(Reason::TooLarge | Reason::TooManyTags));
    let entry = shared.entry.downcast_ref::<V>().filter(|_| !exceeds_limit)?;
    let (metadata, created_at) = (entry.state.metadata.clone(), store_time.saturating_sub(entry.state.age(now)));
    let ttl = compute_record_ttl(entry, now);
    let record = RecordHeader { metadata, position, created_at }.encode(key, &entry.value);
    entry.state.is_local_only.store(record.is_none(), Ordering::Relaxed);
    let record = record?;
    Some(match shared.not_stored {
        None => RecordWrite::Set(record, ttl),
        Some(_) => RecordWrite::SetIfAwaited(record, MIN_RECORD_TTL),
    })
}

/// Replaces the record of `entry` with one that has `header`.
pub(super) fn rewrite_record<V: Value>(lease: Lease, header: RecordHeader, entry: Arc<Entry<V>>) {
    lease.release(move |key| {
        let record = header.encode(key, &entry.value);
        let ttl = compute_record_ttl(&entry, Instant::now());
        (record.map_or(RecordWrite::Keep, |record| RecordWrite::Set(record, ttl)), LeaseOutcome::Released)
    });
}

fn compute_record_ttl<V: Value>(entry: &Entry<V>, now: Instant) -> Duration {
    entry.get_remaining_lifetime(now).clamp(MIN_RECORD_TTL, MAX_RECORD_TTL)
}
