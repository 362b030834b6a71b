//! Reports how a request was served: to the counters, and to the fill that the request is a part of.

use super::{
    fetch::Fetch,
    loader::{EntrySource, FlightResult, LoadFailure},
    request::EntryMatcher,
};
use crate::{
    metrics::{Event, record_duration},
    model::entry::Entry,
    reason::Reason,
};

impl<M: EntryMatcher> Fetch<M> {
    pub fn report_cached(&self, entry: &Entry<M::Value>, source: EntrySource) {
        self.request.engine.record_part(entry, &self.request.policy.0);
        match source {
            EntrySource::Memory => self.request.count_event(Event::MemoryHit),
            EntrySource::Remote => self.request.count_event(Event::RedisHit),
            EntrySource::StaleWhileRevalidate | EntrySource::StaleIfError => self.request.count_event(Event::Stale),
            EntrySource::Origin => self.count_collapsed(),
        }
    }

    /// The request called the origin. Its fill has added the result to the enclosing fill.
    pub fn report_loaded(&self, result: Option<&FlightResult>) {
        match result.and_then(FlightResult::not_stored) {
            Some(reason) if reason.is_delegation() => return,
            Some(reason) => self.request.count_bypass(reason),
            None => {}
        }
        self.request.count_event(Event::Miss);
    }

    /// `is_collapsed` means that the failed call was another request's.
    pub fn report_failure(&self, failure: &LoadFailure, is_collapsed: bool) {
        match failure {
            LoadFailure::Overloaded => self.request.count_bypass(Reason::Overloaded),
            _ if is_collapsed => self.count_collapsed(),
            _ => self.request.count_event(Event::Miss),
        }
    }

    pub fn report_recursion(&self) {
        self.request.count_bypass(Reason::Recursive);
    }

    fn count_collapsed(&self) {
        record_duration("stampede_wait_seconds", &self.request.route, || self.started_at.elapsed());
        self.request.count_event(Event::Collapsed);
    }
}
