//! Conditional requests to the origin for an expired entry, and their 304 responses.

use http::{HeaderMap, HeaderName, HeaderValue, header, response::Parts};

use super::cached::{CachedResponse, MAX_HEADER_LINES};
use crate::{
    http::semantics::fields::{get_media_type, list_members},
    model::entry::Entry,
};

/// The conditional header that revalidates `entry`. With an `ETag` the date is omitted, because it
/// cannot reveal a change within one second.
pub(crate) fn build_validators(entry: &Entry<CachedResponse>) -> HeaderMap {
    if entry.state.metadata.lifetime.retention.is_zero() {
        return HeaderMap::new();
    }
    let headers = get_origin_headers(&entry.value);
    let pairs = [(header::IF_NONE_MATCH, header::ETAG), (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED)];
    pairs
        .into_iter()
        .filter_map(|(condition, validator)| Some((condition, headers.get(validator)?.clone())))
        .take(1)
        .collect()
}

fn get_origin_headers(cached: &CachedResponse) -> HeaderMap {
    let mut headers = cached.to_headers();
    if cached.attributes.has_generated_etag {
        headers.remove(header::ETAG);
    }
    headers
}

/// Turns the head of a 304 into the updated head of `cached` (RFC 9111, section 4.3.4).
/// Returns whether the result may replace `cached`.
pub(crate) fn merge_not_modified(cached: &CachedResponse, head: &mut Parts) -> bool {
    let (mut headers, mut updates) = (get_origin_headers(cached), std::mem::take(&mut head.headers));
    headers.remove(header::DATE);
    let is_for_other_body =
        get_opaque_etag(&headers).zip(get_opaque_etag(&updates)).is_some_and(|(current, received)| current != received);
    let is_same_type = get_media_type(&headers).eq_ignore_ascii_case(get_media_type(&updates));
    // A 304 does not change the stored bytes, so it does not change what describes them.
    updates.retain(|name: &HeaderName, _| match *name {
        header::CONTENT_LENGTH | header::CONTENT_ENCODING | header::CONTENT_RANGE | header::TRANSFER_ENCODING => false,
        header::CONTENT_TYPE => is_same_type,
        header::ETAG => !headers.contains_key(name),
        _ => true,
    });
    let is_within_limit = headers.len() + updates.len() <= MAX_HEADER_LINES;
    if is_within_limit {
        preserve_vary(&headers, &mut updates);
        headers.extend(updates);
    }
    (head.status, head.headers) = (cached.status, headers);
    is_within_limit && !is_for_other_body
}

fn get_opaque_etag(headers: &HeaderMap) -> Option<&[u8]> {
    let etag = headers.get(header::ETAG)?.as_bytes();
    Some(etag.strip_prefix(b"W/").unwrap_or(etag))
}

/// Middleware may put its own `Vary` on a 304 that lacks the handler's.
fn preserve_vary(current: &HeaderMap, updates: &mut HeaderMap) {
    let is_dropped =
        |name: &&[u8]| !list_members(updates, &header::VARY).any(|received| received.eq_ignore_ascii_case(name));
    let dropped = list_members(current, &header::VARY).filter(is_dropped).collect::<Vec<_>>().join(&b", "[..]);
    if updates.contains_key(header::VARY)
        && !dropped.is_empty()
        && let Ok(line) = HeaderValue::from_bytes(&dropped)
    {
        updates.append(header::VARY, line);
    }
}
