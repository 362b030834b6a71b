//! A leader's use of the remote tier: promote a record to memory, acquire the lease, or wait for its holder.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    loader::{EntrySource, FlightResult, SharedEntry},
    remote_write::rewrite_record,
    request::{EntryMatcher, FetchRequest, FillMode},
    single_flight::Flight,
};
use crate::{
    model::{
        entry::{Codec, Entry, EntryMetadata, EntryState, Value},
        purge_index::{PurgeSnapshot, Validity},
    },
    remote::{
        lease::Lease,
        query::{QueryReply, RemoteQuery},
        record::RecordHeader,
        store::{LEASE_TTL, LeaseOutcome},
        tier::RemoteTier,
    },
};

/// After this many failures the leader calls the origin without the lease, so that its waiters get
/// a real error and do not queue behind the attempt of every node.
const MAX_FAILURES_BEFORE_OWN_CALL: u8 = 2;

/// A record that is still valid this many purges after its log position gets the current position, so
/// that it stays readable when the log is trimmed.
const MAX_POSITION_LAG: u64 = 10_000;

/// How long a leader waits for other nodes before it calls the origin without the lease.
pub(super) fn get_max_lease_wait(origin_timeout: Duration) -> Duration {
    (origin_timeout + LEASE_TTL) * 2
}

/// What the leader does after [`RemoteLookup::query_remote`].
pub(super) enum RemoteStep {
    Complete(FlightResult),
    WaitForLease,
    CallOrigin(Option<Lease>),
}

/// An entry and its [`SharedEntry::valid_generation`].
type PromotedEntry<V> = (Arc<Entry<V>>, u64);

enum RecordError {
    Unreadable,
    Outdated,
}

pub(super) struct RemoteLookup {
    query: RemoteQuery,
    /// Taken when the lookup started.
    snapshot: PurgeSnapshot,
    deadline: Instant,
    /// `Origin` once the lookup has waited for another node's origin call.
    source: EntrySource,
    lease_outcome: LeaseOutcome,
    /// Another node found the result uncacheable, so this node does not ask for the lease.
    is_uncacheable: bool,
    /// The header with which the record is to be rewritten.
    updated_header: Option<RecordHeader>,
    /// Failed origin calls for the key, on any node.
    pub failure_count: u8,
}

impl RemoteLookup {
    pub fn new<M>(remote: &RemoteTier, request: &FetchRequest<M>, failure_count: u8, now: Instant) -> Self {
        Self {
            query: RemoteQuery::new(remote, &request.key),
            snapshot: request.engine.purges.snapshot(),
            deadline: now + get_max_lease_wait(request.engine.limits.origin_timeout),
            source: EntrySource::Remote,
            lease_outcome: LeaseOutcome::Released,
            is_uncacheable: false,
            updated_header: None,
            failure_count,
        }
    }

    pub fn reset_timeout(&mut self, remote: &RemoteTier) {
        self.query.reset_timeout(remote);
    }

    /// Cancel safe.
    pub async fn wait_for_lease(&mut self) {
        self.lease_outcome = self.query.wait_for_release().await;
    }

    pub async fn query_remote<M: EntryMatcher>(
        &mut self,
        remote: &RemoteTier,
        request: &FetchRequest<M>,
        flight: &Arc<Flight>,
    ) -> RemoteStep {
        match std::mem::replace(&mut self.lease_outcome, LeaseOutcome::Released) {
            LeaseOutcome::Released => {}
            LeaseOutcome::Failed => self.failure_count += 1,
            // No record will follow. The result may still be shareable within this node.
            LeaseOutcome::Uncacheable => self.is_uncacheable = true,
        }
        while !self.is_uncacheable
            && self.failure_count < MAX_FAILURES_BEFORE_OWN_CALL
            && Instant::now() < self.deadline
        {
            match self.query.send(remote, Arc::clone(flight).wait_until_superseded()).await {
                QueryReply::Record(record) => {
                    if let Some(shared) = self.handle_record(remote, request, &record) {
                        if let Some(header) = self.updated_header.take()
                            && let Some(entry) = Arc::clone(&shared.entry).downcast::<M::Value>()
                            && let QueryReply::LeaseGranted(lease) =
                                self.query.send(remote, std::future::pending()).await
                        {
                            rewrite_record(lease, header, entry);
                        }
                        return RemoteStep::Complete(FlightResult::Shareable(shared));
                    }
                }
                QueryReply::LeaseGranted(lease) => {
                    // Lets the renewal task start, in case the origin call blocks this thread.
                    tokio::task::yield_now().await;
                    return RemoteStep::CallOrigin(Some(lease));
                }
                QueryReply::LeaseHeld => {
                    self.source = EntrySource::Origin;
                    return RemoteStep::WaitForLease;
                }
                QueryReply::Unavailable => break,
            }
        }
        RemoteStep::CallOrigin(None)
    }

    /// Reads the key's record once, and asks for no lease.
    pub async fn read_record<M: EntryMatcher>(
        &mut self,
        remote: &RemoteTier,
        request: &FetchRequest<M>,
    ) -> Option<SharedEntry> {
        let record = self.query.read_record(remote).await?;
        self.handle_record(remote, request, &record)
    }

    /// Returns the record's entry if it completes the flight.
    fn handle_record<M: EntryMatcher>(
        &mut self,
        remote: &RemoteTier,
        request: &FetchRequest<M>,
        record: &[u8],
    ) -> Option<SharedEntry> {
        let (now, source) = (Instant::now(), self.source);
        self.updated_header = None;
        match self.promote_record(remote, request, record, now) {
            Ok((entry, valid_generation)) => (source == EntrySource::Origin
                || request.is_satisfied_by(&entry, source, now))
            .then(|| SharedEntry { entry, source, valid_generation, not_stored: None }),
            // The next node's result would be just as unreadable.
            Err(RecordError::Unreadable) if source == EntrySource::Origin => {
                self.failure_count += 1;
                None
            }
            Err(_) => None,
        }
    }

    /// Stores a record in memory, unless it was purged before the lookup started.
    fn promote_record<M: EntryMatcher>(
        &mut self,
        remote: &RemoteTier,
        request: &FetchRequest<M>,
        record: &[u8],
        now: Instant,
    ) -> Result<PromotedEntry<M::Value>, RecordError> {
        let (header, value) = RecordHeader::decode(&self.query.digest, record).ok_or(RecordError::Unreadable)?;
        let (engine, clock) = (&request.engine, remote.last_sync().ok_or(RecordError::Outdated)?);
        // A store clock that was set back would lengthen the entry's lifetime.
        let age = clock.max_store_time(now).checked_sub(header.created_at).ok_or(RecordError::Outdated)?;
        let generation = engine.purges.generation();
        if let Some(local) = request.find_in_memory(now).into_entry() {
            // Memory has validated this entry against every purge, including those trimmed from the log.
            if local.state.metadata.id == header.metadata.id
                && request.policy.0.get_reader_lifetime(&local).is_some()
                && remote.renew_trust(&local.state)
            {
                if matches!(request.mode, FillMode::Confirm(_)) {
                    local.state.reset_refresh_backoff();
                }
                let valid_generation = if local.state.is_soft_purged() { 0 } else { generation };
                let position = self.snapshot.position;
                if position.epoch == header.position.epoch
                    && position.index.saturating_sub(header.position.index) > MAX_POSITION_LAG
                    && !local.state.is_soft_purged()
                {
                    // The entry was validated only for the tags that it has in memory.
                    let metadata = EntryMetadata { tags: local.state.metadata.tags.clone(), ..header.metadata };
                    self.updated_header = Some(RecordHeader { metadata, position, ..header });
                }
                return Ok((local, valid_generation));
            }
            let is_local_newer = local.state.age(now) + clock.uncertainty() < age;
            if is_local_newer && request.is_own_variant(&local) && !local.state.is_soft_purged() {
                return Err(RecordError::Outdated);
            }
        }

        let value = M::Value::decode(value).ok_or(RecordError::Unreadable)?;
        let tags = request.merge_entry_tags(&value, header.metadata.tags.into_vec());
        let (validity, generation) = engine.purges.check_since_position(&tags, header.position);
        // A record filled after the lookup started is valid for its waiters even if it is purged by now.
        let is_newer_than_lookup = self.snapshot.is_confirmed
            && header.position.epoch == self.snapshot.position.epoch
            && header.position.index >= self.snapshot.position.index;
        let valid_generation = match validity {
            Validity::Valid => generation,
            _ if is_newer_than_lookup => self.snapshot.generation,
            Validity::Expired(_) => 0,
            Validity::Purged => return Err(RecordError::Outdated),
        };
        let lifetime = request.policy.0.cap_lifetime(header.metadata.lifetime, value.is_negative());
        let metadata = EntryMetadata { lifetime, tags, ..header.metadata };
        let state = EntryState::new(request.key.clone(), metadata, request.policy.0.beta, generation, age, now);
        remote.extend_trust(&state, None);
        if let Validity::Expired(purged_at) = validity {
            state.apply_soft_purge(purged_at);
        }
        let entry = Arc::new(Entry { state, value });
        // Even an expired variant determines the keys of the other variants.
        if validity != Validity::Purged && (age < lifetime.total() || entry.value.is_variant()) {
            engine.memory.insert(Arc::clone(&entry) as _);
        }
        Ok((entry, valid_generation))
    }
}
