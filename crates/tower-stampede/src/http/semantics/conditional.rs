//! `If-None-Match` and `If-Modified-Since`, evaluated against a full response (RFC 9110, section 13).

use headers::{ETag, HeaderMapExt, IfNoneMatch};
use http::{HeaderMap, HeaderName, StatusCode, header};

use super::{fields::remove_content_digests, freshness::parse_date_header};

/// The request headers that the cache evaluates itself, and that a fill therefore omits.
pub(crate) const CONDITIONAL_HEADERS: [HeaderName; 4] =
    [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE, header::RANGE, header::IF_RANGE];

/// Turns `status` and `headers` into those of a 304 if the client has this response. Returns whether it did.
pub(crate) fn apply_not_modified(
    request: &HeaderMap,
    is_head: bool,
    status: &mut StatusCode,
    headers: &mut HeaderMap,
) -> bool {
    let is_unchanged = status.is_success() && is_unchanged(request, headers);
    if is_unchanged {
        *status = StatusCode::NOT_MODIFIED;
        remove_content_digests(headers);
        // axum gives a response to HEAD without a length `Content-Length: 0`, so the real length stays.
        if !is_head {
            headers.remove(header::CONTENT_LENGTH);
        }
        for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::CONTENT_LANGUAGE] {
            headers.remove(name);
        }
    }
    is_unchanged
}

fn is_unchanged(request: &HeaderMap, response: &HeaderMap) -> bool {
    let Some(first) = request.get(header::IF_NONE_MATCH) else {
        return parse_date_header(request, &header::IF_MODIFIED_SINCE).is_some_and(|since| {
            let mut dates = [header::LAST_MODIFIED, header::DATE].into_iter();
            dates.find_map(|name| parse_date_header(response, &name)).is_some_and(|modified_at| modified_at <= since)
        });
    };
    if first == "*" || response.get(header::ETAG) == Some(first) {
        return true;
    }
    let both = request.typed_get::<IfNoneMatch>().zip(response.typed_get::<ETag>());
    both.is_some_and(|(condition, etag)| !condition.precondition_passes(&etag))
}
