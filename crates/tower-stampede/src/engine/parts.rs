//! What an entry inherits from the entries that its fill has read: their tags and their earliest expiry.

use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use crate::{
    model::{entry::EntryState, freshness::Lifetime, tag::TagId},
    reason::Reason,
    remote::tier::RemoteTier,
};

/// An entry that would inherit more tags is not stored.
pub(super) const MAX_INHERITED_TAGS: usize = 4096;

#[derive(Default)]
pub(super) struct Parts {
    pub tags: HashSet<TagId>,
    expires_at: Option<Instant>,
    /// A part may have missed a purge, so the entry is unusable from this instant, even as a stale one.
    trusted_until: Option<Instant>,
    not_stored: Option<Reason>,
}

impl Parts {
    pub fn add_tags(&mut self, tags: impl IntoIterator<Item = TagId>) {
        for tag in tags {
            if self.tags.len() == MAX_INHERITED_TAGS && !self.tags.contains(&tag) {
                return self.not_stored = Some(Reason::TooManyTags);
            }
            self.tags.insert(tag);
        }
    }

    /// Adds an entry whose reader accepts it as fresh up to the age `max_fresh`.
    #[inline(never)]
    pub fn add_entry(&mut self, remote: Option<&RemoteTier>, entry: &EntryState, max_fresh: Duration) {
        let (now, metadata) = (Instant::now(), &entry.metadata);
        // The removal tag is left out: it is purged only when the part is reloaded.
        let removal_tag = remote.map(|_| TagId::for_removal(entry.key.base()));
        self.add_tags(metadata.tags.iter().copied().filter(|&tag| Some(tag) != removal_tag));
        let expires_at = entry.get_instant_at_age(entry.expiry_age().min(max_fresh));
        self.add_expiry((!metadata.lifetime.total().is_zero()).then_some(expires_at));
        if entry.may_have_missed_purge() || remote.is_some_and(|remote| !remote.is_purge_log_current(now)) {
            self.trusted_until = get_earliest(self.trusted_until, Some(entry.trusted_until()));
        }
    }

    /// `None` stands for a part that must not be stored.
    pub fn add_expiry(&mut self, expires_at: Option<Instant>) {
        self.expires_at = get_earliest(self.expires_at, expires_at);
        if expires_at.is_none() {
            self.not_stored.get_or_insert(Reason::UncacheablePart);
        }
    }

    pub fn merge_from(&mut self, other: &Self) {
        self.add_tags(other.tags.iter().copied());
        self.expires_at = get_earliest(self.expires_at, other.expires_at);
        self.trusted_until = get_earliest(self.trusted_until, other.trusted_until);
        self.not_stored = self.not_stored.or(other.not_stored);
    }

    /// Shortens a lifetime that starts at `now`. Its stale windows start when the first part expires.
    pub fn cap_lifetime(&self, mut lifetime: Lifetime, now: Instant) -> Result<Lifetime, Reason> {
        self.not_stored.map_or(Ok(()), Err)?;
        let get_remaining =
            |limit: Option<Instant>| limit.map_or(Duration::MAX, |it| it.saturating_duration_since(now));
        let trusted_time = get_remaining(self.trusted_until);
        lifetime.fresh = lifetime.fresh.min(get_remaining(self.expires_at)).min(trusted_time);
        let stale_time = self.expires_at.map_or_default(|expires_at| now.saturating_duration_since(expires_at));
        for window in [&mut lifetime.stale_while_revalidate, &mut lifetime.stale_if_error, &mut lifetime.retention] {
            *window = window.saturating_sub(stale_time).min(trusted_time - lifetime.fresh);
        }
        Ok(lifetime)
    }
}

fn get_earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
