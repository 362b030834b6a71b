//! The purges that a write causes (RFC 9111, section 4.4). A write to a route that no node caches causes none.

use std::time::Duration;

use http::{HeaderMap, header};
use tokio::time::Instant;

use super::{
    invalidation::compute_write_purges, path_class::PathSegments, request::url::RequestUrl, settings::HttpCache,
};
use crate::{engine::core::Engine, model::tag::TagId};

/// Nodes of release 0.1 declare no routes. So that they still get the purges of occasional writes,
/// undeclared paths are purged too, up to this burst size and then once per interval.
const UNDECLARED_BURST: u32 = 64;
const UNDECLARED_INTERVAL: Duration = Duration::from_secs(10);

/// Clients can invent paths, so beyond this number of declarations an inferred class is widened.
const MAX_INFERRED_DECLARATIONS: usize = 1024;

/// Declares that responses for the path may be cached. Returns the tag that their entries need, if any.
pub(super) fn declare_path(engine: &Engine, segments: &PathSegments) -> Option<TagId> {
    let mut class = segments.class();
    let (is_declared, declared_count) = engine.purges.find_declaration([class].into_iter());
    if !is_declared {
        if segments.is_inferred && declared_count >= MAX_INFERRED_DECLARATIONS {
            class = segments.widest_class();
        }
        engine.declare_class(class);
    }
    engine.remote.as_ref().map(|_| class.to_tag())
}

/// Purges `url`, and the same-host locations in the `response` to a successful write to it.
pub(super) fn invalidate_write(cache: &HttpCache, url: &RequestUrl, response: &HeaderMap) {
    let locations = [header::LOCATION, header::CONTENT_LOCATION].map(|name| url.resolve_reference(response.get(name)?));
    let paths = locations.iter().flatten().filter(|location| location.is_same_host).map(|location| &*location.path);
    let cached_paths = paths.chain([url.original.path()]).filter(|path| may_be_cached(cache, path));
    let purges: Vec<_> = cached_paths.flat_map(|path| compute_write_purges(url.host(), path)).collect();
    if !purges.is_empty() {
        cache.engine.apply_purges(&purges);
    }
}

fn may_be_cached(cache: &HttpCache, path: &str) -> bool {
    let (engine, segments) = (&cache.engine, PathSegments::new(path, None));
    engine.purges.find_declaration(segments.list_classes()).0
        || (engine.remote.is_some()
            && (try_take_token(cache) || !engine.purges.try_skip_write(segments.list_classes())))
}

fn try_take_token(cache: &HttpCache) -> bool {
    let (mut full_at, now) = (cache.write_budget.lock(), Instant::now());
    let next = full_at.map_or(now, |full_at| full_at.max(now)) + UNDECLARED_INTERVAL;
    let has_token = next <= now + UNDECLARED_INTERVAL * UNDECLARED_BURST;
    if has_token {
        *full_at = Some(next);
    }
    has_token
}
