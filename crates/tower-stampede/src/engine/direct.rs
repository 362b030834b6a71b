//! Reading and writing one key without an origin call.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    fetch::Fetch,
    fill::CallStart,
    loader::{EntrySource, NewEntry},
    parts::Parts,
    remote_lookup::RemoteLookup,
    remote_write::overwrite_record,
    request::{EntryMatcher, FetchRequest},
};
use crate::{
    error::PurgeError,
    model::{
        entry::Entry,
        tag::{Purge, TagId},
    },
};

impl<M: EntryMatcher> FetchRequest<M> {
    /// Returns the key's fresh entry from either tier.
    pub async fn read_stored(self) -> Option<Arc<Entry<M::Value>>> {
        let fetch = Fetch::start(self);
        let request = &fetch.request;
        let is_fresh = |entry: &Arc<Entry<_>>| request.check_freshness(entry, Instant::now()).is_fresh();
        let (entry, source) = match request.find_in_memory(Instant::now()).into_entry().filter(is_fresh) {
            Some(entry) => (entry, EntrySource::Memory),
            None => {
                let remote = request.get_remote()?;
                let mut lookup = RemoteLookup::new(remote, request, 0, Instant::now());
                (lookup.read_record(remote, request).await?.entry.downcast().filter(is_fresh)?, EntrySource::Remote)
            }
        };
        fetch.report_cached(&entry, source);
        Some(entry)
    }

    /// Purges `key_tag`, which the request has, and stores `new_entry` as if a fill had started directly after that.
    pub async fn insert_entry(self, key_tag: TagId, new_entry: NewEntry<M::Value>) -> Result<(), PurgeError> {
        let engine = &self.engine;
        let generation = engine.apply_purges(&[Purge::hard(key_tag)]);
        let mut start = CallStart::new(engine);
        start.snapshot.generation = generation;
        let shared = self.build_entry(new_entry, None, &Parts::default(), start, Instant::now());
        self.store_entry(&shared);
        let Some(remote) = &engine.remote else { return Ok(()) };
        remote.wait_until_confirmed(generation).await?;
        // The record's position is after the purge. The entry is validated up to there.
        let position = engine.purges.snapshot().position;
        if self.get_remote().is_some() && shared.not_stored.is_none() && remote.renew_trust(shared.entry.state()) {
            overwrite_record::<M::Value>(remote, &self.key, &shared, position).await;
        }
        Ok(())
    }
}
