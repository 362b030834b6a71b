//! Converts a loaded value to an entry, and stores it in memory.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    fill::CallStart,
    loader::{EntrySource, NewEntry, SharedEntry},
    parts::{MAX_INHERITED_TAGS, Parts},
    request::{EntryMatcher, FetchRequest},
};
use crate::{
    model::{
        entry::{Entry, EntryMetadata, EntryState, generate_unique_id},
        tag::MAX_TAGS,
    },
    reason::Reason,
};

/// Maximum number of implicit tags on an entry, for its key or path.
const MAX_IMPLICIT_TAGS: usize = 5;

impl<M: EntryMatcher> FetchRequest<M> {
    /// `current` is the entry that the new one replaces, and `parts` are those that its fill has read.
    pub(super) fn build_entry(
        &self,
        mut new_entry: NewEntry<M::Value>,
        current: Option<&Entry<M::Value>>,
        parts: &Parts,
        CallStart { snapshot, started_at }: CallStart,
        now: Instant,
    ) -> SharedEntry {
        let Self { engine, key, policy, .. } = self;
        // Readers whose policies have different tags must not keep replacing each other's entry.
        if let Some(current) = current.filter(|current| policy.0.get_reader_lifetime(current).is_none()) {
            new_entry.tags.extend_from_slice(&current.state.metadata.tags);
        }
        new_entry.tags.extend(&parts.tags);
        let tags = self.merge_entry_tags(&new_entry.value, new_entry.tags);
        // The tags of a renewed entry include those that it inherited.
        let max_tags =
            MAX_TAGS + MAX_IMPLICIT_TAGS + if new_entry.is_renewal { MAX_INHERITED_TAGS } else { parts.tags.len() };
        let lifetime = match new_entry.lifetime.and_then(|lifetime| parts.cap_lifetime(lifetime, now)) {
            Ok(_) if tags.len() > max_tags => Err(Reason::TooManyTags),
            Ok(lifetime) if lifetime.total().is_zero() => Err(Reason::NoFreshness),
            lifetime => lifetime,
        };
        let (id, fill_time) = (generate_unique_id(), now - started_at);
        let metadata = EntryMetadata { id, lifetime: lifetime.unwrap_or_default(), fill_time, tags };
        let mut state = EntryState::new(key.clone(), metadata, policy.0.beta, snapshot.generation, Duration::ZERO, now);
        state.is_renewal = new_entry.is_renewal;
        state.is_local_only.store(self.get_remote().is_none(), Ordering::Relaxed);
        if let Some(remote) = &engine.remote {
            remote.extend_trust(&state, (!new_entry.is_renewal).then_some(started_at));
            if snapshot.position.epoch == 0 {
                state.record_purge_loss(now);
            }
        }
        let entry = Arc::new(Entry { state, value: new_entry.value });
        let is_valid =
            engine.purges.validate_entry(&entry.state) && !engine.purges.is_purged_since(&[], snapshot.generation);
        let not_stored = if is_valid {
            lifetime.err().or((!engine.memory.can_store(&*entry)).then_some(Reason::TooLarge))
        } else {
            Some(Reason::Purged)
        };
        SharedEntry { entry, source: EntrySource::Origin, valid_generation: snapshot.generation, not_stored }
    }

    pub(super) fn store_entry(&self, shared: &SharedEntry) {
        let memory = &self.engine.memory;
        match shared.not_stored {
            None => memory.insert(Arc::clone(&shared.entry)),
            Some(Reason::Purged) => {}
            // The origin's result supersedes whatever memory holds.
            Some(_) => memory.remove(&self.key),
        }
    }
}
