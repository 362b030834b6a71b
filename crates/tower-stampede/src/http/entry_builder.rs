//! Evaluates an origin's response, and converts it to an entry.

use std::time::SystemTime;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, header, response::Parts};
use tokio::time::Instant;

use super::{
    extensions::{MaxTtl, NoStore, Tags},
    request_context::RequestContext,
    response::{
        cached::CachedResponse,
        per_request::{is_per_request_header, is_token_header},
    },
    semantics::{
        cacheability::{CacheParameters, Exchange, evaluate_cacheability},
        fields::{list_members, parse_content_length},
        freshness::ResponseTiming,
        vary::{Variant, compute_selector},
    },
};
use crate::engine::loader::{LoadResult, NewEntry};

#[derive(Clone, Copy)]
pub(super) enum BodyContent<'a> {
    Complete(&'a [Bytes]),
    /// With the expected length, if that is known.
    Arriving(Option<u64>),
}

pub(super) fn evaluate_response(
    request: &RequestContext,
    head: &Parts,
    started_at: Instant,
    has_fallback: bool,
) -> LoadResult<CacheParameters> {
    evaluate_cacheability(&Exchange {
        status: head.status,
        headers: &head.headers,
        policy: &request.policy.0,
        timing: ResponseTiming { received_at: SystemTime::now(), delay: started_at.elapsed() },
        max_ttl: head.extensions.get::<MaxTtl>().map(|max_ttl| max_ttl.0),
        is_no_store: head.extensions.get::<NoStore>().is_some(),
        is_authorized: request.flags.is_authorized(),
        has_fallback,
        is_self_redirect: head.status.is_redirection()
            && head.headers.get(header::LOCATION).is_some_and(|location| request.may_share_key_with(location)),
        is_token_header: &|name| is_token_header(name, &request.cache.settings),
        jitter_sample: fastrand::f64(),
    })
}

/// Splits a response into the entry that all requests get, and the parts that only its own request gets.
pub(super) fn split_response(
    request: &RequestContext,
    mut head: Parts,
    body: BodyContent<'_>,
    mut parameters: CacheParameters,
) -> (NewEntry<CachedResponse>, Parts) {
    let mut headers = std::mem::take(&mut head.headers);
    if request.policy.0.from_headers && !headers.contains_key(header::DATE) {
        let now = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now()));
        headers.extend(now.ok().map(|now| (header::DATE, now)));
    }
    let (chunks, body_len) = match body {
        BodyContent::Complete(chunks) => (Some(chunks), Some(chunks.iter().map(Bytes::len).sum::<usize>() as u64)),
        BodyContent::Arriving(expected_len) => (None, expected_len),
    };
    let is_head_only = request.may_be_head_response(body_len == Some(0));
    // A server derives the length from the body at no cost, but axum's router allocates to add it.
    let content_length = match parse_content_length(&headers) {
        declared if is_head_only && body_len == Some(0) => declared,
        declared => body_len.filter(|_| request.is_routed || declared.is_some()),
    };
    let names = std::mem::take(&mut parameters.vary);
    let variant = (is_head_only || !names.is_empty()).then(|| Variant {
        selector: compute_selector(&names, &request.headers),
        names,
        is_head_only,
    });
    let connection: Vec<_> = list_members(&headers, &header::CONNECTION).collect();
    let is_shared = |&(name, value): &(&HeaderName, &HeaderValue)| {
        let is_own = parameters.private_fields.contains(name)
            || is_per_request_header(name, &connection, &request.cache.settings);
        // The entry's length replaces the origin's framing.
        if is_own && name != header::TRANSFER_ENCODING {
            head.headers.append(name, value.clone());
        }
        !is_own
    };
    let value = CachedResponse::new(
        head.status,
        headers.iter().filter(is_shared),
        chunks,
        content_length,
        variant,
        &parameters,
    );
    let tags = head.extensions.get::<Tags>().map_or_default(|tags| tags.0.clone());
    (NewEntry { value, lifetime: parameters.lifetime, tags, is_renewal: false }, head)
}
