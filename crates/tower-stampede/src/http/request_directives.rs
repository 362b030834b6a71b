//! Entries that RFC 9111 lets a request use beyond those that the engine serves.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

use super::{
    request::key::toggle_authorization,
    request_context::RequestContext,
    response::{buffered::BufferedResponse, cache_status, cached::CachedResponse},
};
use crate::{
    engine::request::{EntryMatcher, FetchRequest},
    memory::tier::Lookup,
    metrics::Event,
    model::{entry::Entry, key::KeyBuf},
};

/// Serves `max-stale` and `only-if-cached`, and responses that requests with and without `Authorization` share.
pub(super) async fn try_serve(request: &FetchRequest<Arc<RequestContext>>) -> Option<BufferedResponse> {
    let (engine, context, now) = (&request.engine, &request.matcher, Instant::now());
    let (policy, is_log_current) = (&*context.policy.0, || engine.is_purge_log_current(now));
    let directives = context.directives.as_deref().cloned().unwrap_or_default();
    let find_entry = |mut key: KeyBuf| {
        let found =
            engine.memory.read(&mut key, policy, |cached| context.select_variant(cached), |hit| Arc::clone(hit.entry));
        found.map_or_else(Lookup::into_entry, Some).filter(|entry| context.accepts_entry(entry, now))
    };
    let is_fresh = |entry: &Entry<CachedResponse>| policy.is_within(entry, Duration::ZERO, now, is_log_current);
    let is_within_max_stale = |entry: &Entry<CachedResponse>| {
        !entry.value.attributes.is_never_stale
            && directives.max_stale.is_some_and(|max_stale| policy.is_within(entry, max_stale, now, is_log_current))
    };
    let entry = match find_entry(KeyBuf::from_bytes(request.key.base())) {
        // The engine serves this entry, and refreshes it when that is due.
        Some(entry) if is_fresh(&entry) && !directives.only_if_cached => return None,
        Some(entry) if is_fresh(&entry) || is_within_max_stale(&entry) => Some(entry),
        _ => find_entry(toggle_authorization(request.key.base()))
            .filter(|entry| entry.value.attributes.allows_authorized && is_fresh(entry)),
    };
    let Some(entry) = entry else {
        let render_timeout = || context.render_status(StatusCode::GATEWAY_TIMEOUT, cache_status::ONLY_IF_CACHED);
        return directives.only_if_cached.then(render_timeout);
    };
    let (event, cache_status) = if is_fresh(&entry) {
        (Event::MemoryHit, cache_status::MEMORY_HIT)
    } else {
        (Event::Stale, cache_status::MAX_STALE)
    };
    request.count_event(event);
    engine.record_part(&entry, policy);
    Some(context.render_entry(&entry, cache_status).await)
}
