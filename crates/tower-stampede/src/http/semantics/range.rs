//! `Range` and `If-Range`, evaluated against a full response (RFC 9110, section 14).

use std::ops::Range;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};

use super::{
    fields::{format_number, remove_content_digests},
    freshness::parse_date_header,
};

/// Turns a 200 into a 206 or 416. A request for several ranges gets the full body.
pub(crate) fn apply_range(request: &HeaderMap, status: &mut StatusCode, headers: &mut HeaderMap, body: &mut Bytes) {
    let length = body.len() as u64;
    let Some(range) = request.get(header::RANGE).and_then(|range| parse_range(range.to_str().ok()?, length)) else {
        return;
    };
    if *status != StatusCode::OK || !matches_if_range(request, headers) {
        return;
    }
    remove_content_digests(headers);
    let content_range = if range.is_empty() {
        // These describe the full response, and would let a downstream cache store the 416.
        for name in [header::CACHE_CONTROL, header::CDN_CACHE_CONTROL, header::EXPIRES, header::CONTENT_ENCODING] {
            headers.remove(name);
        }
        *status = StatusCode::RANGE_NOT_SATISFIABLE;
        format!("bytes */{length}")
    } else {
        *status = StatusCode::PARTIAL_CONTENT;
        let [first, last, total] = &mut std::array::from_fn(|_| core::fmt::NumBuffer::new());
        let (first, last) = (range.start.format_into(first), (range.end - 1).format_into(last));
        ["bytes ", first, "-", last, "/", length.format_into(total)].concat()
    };
    if let Ok(content_range) = content_range.try_into() {
        headers.insert(header::CONTENT_RANGE, content_range);
    }
    headers.insert(header::CONTENT_LENGTH, format_number(range.end - range.start));
    *body = body.slice(range.start as usize..range.end as usize);
}

/// `If-Range` requires an exact match with a strong validator. A date is strong only if `Date` is later.
fn matches_if_range(request: &HeaderMap, response: &HeaderMap) -> bool {
    match request.get(header::IF_RANGE) {
        None => true,
        Some(etag) if etag.as_bytes().starts_with(b"\"") => response.get(header::ETAG) == Some(etag),
        Some(_) => parse_date_header(request, &header::IF_RANGE).is_some_and(|date| {
            Some(date) == parse_date_header(response, &header::LAST_MODIFIED)
                && parse_date_header(response, &header::DATE).is_some_and(|sent_at| sent_at > date)
        }),
    }
}

/// Returns one byte range, which is empty if unsatisfiable, or `None` if the header must be ignored.
///
/// `headers::Range` rejects a suffix longer than the body, which RFC 9110 defines as the full body.
fn parse_range(text: &str, length: u64) -> Option<Range<u64>> {
    let parse_number = |digits: &str| {
        let digits = digits.trim();
        (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| digits.parse().unwrap_or(u64::MAX))
    };
    let (_, bounds) =
        text.split_once('=').filter(|(unit, _)| unit.trim().eq_ignore_ascii_case("bytes") && length > 0)?;
    let (first, last) = bounds.split_once('-')?;
    if first.trim().is_empty() {
        return Some(length.saturating_sub(parse_number(last)?)..length);
    }
    let (first, last) = (parse_number(first)?, if last.trim().is_empty() { u64::MAX } else { parse_number(last)? });
    (first <= last).then(|| first.min(length)..last.saturating_add(1).min(length))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::test_support::seeded_config(2048))]

        #[test]
        fn range_is_within_the_body(text in "bytes ?= ?[0-9]{0,22}-[0-9, -]{0,22}", length in 0..50u64) {
            prop_assert!(parse_range(&text, length).is_none_or(|range| range.start <= range.end && range.end <= length));
        }

        #[test]
        fn valid_range_selects_the_specified_offsets(first in 0..60u64, count in 0..60u64, length in 1..50u64) {
            let parse_offsets = |text: String| parse_range(&text, length).map(Vec::from_iter);
            let filter_offsets = |is_selected: &dyn Fn(&u64) -> bool| Some((0..length).filter(is_selected).collect());
            let last = first + count;
            prop_assert_eq!(parse_offsets(format!("bytes={first}-{last}")), filter_offsets(&|n| (first..=last).contains(n)));
            prop_assert_eq!(parse_offsets(format!("bytes={first}-")), filter_offsets(&|&n| n >= first));
            prop_assert_eq!(parse_offsets(format!("bytes=-{count}")), filter_offsets(&|&n| n + count >= length));
        }
    }
}
