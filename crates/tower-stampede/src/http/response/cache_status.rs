//! The values of `Cache-Status` (RFC 9211). All are static, so sending one needs no allocation.

use http::{HeaderMap, HeaderValue, header::CACHE_STATUS};

use crate::{engine::loader::EntrySource, http::settings::HttpSettings};

pub(crate) const MEMORY_HIT: &str = "stampede; hit; detail=memory";
pub(crate) const STORED: &str = "stampede; fwd=miss; stored";
pub(crate) const REVALIDATED: &str = "stampede; fwd=stale; fwd-status=304; stored";
/// The headers were sent before it was known whether the body would be stored.
pub(crate) const STREAMING: &str = "stampede; fwd=miss; detail=streaming";
pub(crate) const SHARED_FAILURE: &str = "stampede; fwd=miss; collapsed; detail=origin-error";
pub(crate) const MAX_STALE: &str = "stampede; hit; detail=max-stale";
pub(crate) const ONLY_IF_CACHED: &str = "stampede; detail=only-if-cached";

pub(crate) const fn from_source(source: EntrySource) -> &'static str {
    match source {
        EntrySource::Memory => MEMORY_HIT,
        EntrySource::Remote => "stampede; hit; detail=redis",
        EntrySource::Origin => "stampede; fwd=miss; collapsed",
        EntrySource::StaleWhileRevalidate => "stampede; hit; detail=stale-while-revalidate",
        EntrySource::StaleIfError => "stampede; fwd=stale; detail=stale-if-error",
    }
}

/// Adds this cache's member after those of any caches nearer the origin.
#[inline]
pub(crate) fn append_cache_status(settings: &HttpSettings, headers: &mut HeaderMap, status: &'static str) {
    if settings.cache_status {
        let _ = headers.try_append(CACHE_STATUS, HeaderValue::from_static(status));
    }
}

/// Changes `fwd=miss` to `fwd=stale` in this cache's member, which is the last.
pub(crate) fn report_stale(headers: &mut HeaderMap) {
    if let Ok(http::header::Entry::Occupied(mut members)) = headers.try_entry(CACHE_STATUS)
        && let Some(member) = members.iter_mut().next_back()
        && let Some(parameters) = member.as_bytes().strip_prefix(b"stampede; fwd=miss")
        && let Ok(stale) = HeaderValue::from_bytes(&[b"stampede; fwd=stale", parameters].concat())
    {
        *member = stale;
    }
}
