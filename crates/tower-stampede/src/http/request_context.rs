//! The state of a request that missed, which outlives the request itself.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use tokio::time::Instant;

use super::{
    invalidation::decode_path,
    request::{flags::RequestFlags, key::UrlCoverage, url::RequestUrl},
    response::{
        buffered::BufferedResponse,
        cache_status::{self, append_cache_status},
        cached::CachedResponse,
        render::Renderer,
    },
    semantics::cache_control::CacheControl,
    settings::HttpCache,
};
use crate::{
    engine::{admission::OriginClass, loader::LoadFailure, request::EntryMatcher},
    metrics::Route,
    model::{entry::Entry, key::Selector},
    policy::Policy,
    reason::Reason,
};

pub(super) struct RequestContext {
    pub cache: Arc<HttpCache>,
    pub policy: Policy,
    pub route: Route,
    pub origin_class: OriginClass,
    pub headers: HeaderMap,
    pub flags: RequestFlags,
    pub is_head: bool,
    /// The layer is inside an axum router.
    pub is_routed: bool,
    /// axum may have selected a HEAD handler before the layer changed the method to GET.
    pub may_use_head_handler: bool,
    pub url: RequestUrl,
    pub coverage: UrlCoverage,
    /// The request found an expired entry, which `Cache-Status` reports.
    pub found_stale: AtomicBool,
    /// The request's `Cache-Control`, if the policy obeys it.
    pub directives: Option<Box<CacheControl>>,
}

impl EntryMatcher for Arc<RequestContext> {
    type Value = CachedResponse;

    fn select_variant(&self, cached: &CachedResponse) -> Option<Selector> {
        cached.select_variant(&self.headers, self.is_head)
    }

    fn accepts_stream(&self) -> bool {
        !self.is_head && !self.flags.has_conditionals()
    }

    fn accepts_entry(&self, entry: &Entry<CachedResponse>, now: Instant) -> bool {
        let Some(directives) = &self.directives else { return true };
        let age = entry.state.age(now);
        let requires_fresh = directives.max_age.is_some() && directives.max_stale.is_none();
        let min_fresh = directives.min_fresh.or(requires_fresh.then_some(Duration::ZERO));
        let total_age = age + entry.value.initial_age().unwrap_or_default();
        !directives.no_cache
            && directives.max_age.is_none_or(|max_age| !max_age.is_zero() && total_age <= max_age)
            && min_fresh.is_none_or(|min_fresh| age + min_fresh < entry.state.expiry_age())
    }
}

impl RequestContext {
    /// Whether the response to this request's fill, which requests by GET, may still be specific to HEAD.
    pub fn may_be_head_response(&self, is_body_empty: bool) -> bool {
        self.is_head && (is_body_empty || self.may_use_head_handler)
    }

    /// Whether a request for `location` may have this request's key. Storing that redirect would make a loop.
    pub fn may_share_key_with(&self, location: &HeaderValue) -> bool {
        let (url, coverage) = (&self.url, self.coverage);
        url.resolve_reference(location).is_none_or(|target| {
            // The client's host may be in `Forwarded`, or among several in `X-Forwarded-Host`.
            let is_host_known = coverage.host && !self.flags.is_forwarded();
            (target.is_same_host || !is_host_known)
                && (decode_path(&target.path) == decode_path(url.original.path()) || !coverage.path)
                && (target.query.unwrap_or_default() == url.original.query().unwrap_or_default() || !coverage.query)
        })
    }

    pub fn renderer(&self) -> Renderer<'_> {
        Renderer {
            settings: &self.cache.settings,
            request_headers: &self.headers,
            has_conditionals: self.flags.has_conditionals(),
            is_head: self.is_head,
            compress: self.policy.0.compress,
        }
    }

    /// Renders `entry`, after compressing it if this request is the first to need that encoding.
    pub async fn render_entry(
        &self,
        entry: &Arc<Entry<CachedResponse>>,
        cache_status: &'static str,
    ) -> BufferedResponse {
        let coding = self.renderer().select_coding(&entry.value);
        if let Some(coding) = coding.filter(|&coding| entry.value.encodings.get(coding).is_none()) {
            let (engine, grown) = (Arc::clone(&self.cache.engine), Arc::clone(entry));
            let reweigh = move || engine.memory.reweigh(&*grown);
            Box::pin(entry.value.encodings.encode_body(coding, entry.value.body(), reweigh)).await;
        }
        self.renderer().render_entry(entry, coding, cache_status, Instant::now())
    }

    /// Renders the origin's shareable server error, or else a 502, 503 or 504.
    pub fn render_failure(&self, failure: &LoadFailure, is_collapsed: bool) -> BufferedResponse {
        let cache_status = if is_collapsed { cache_status::SHARED_FAILURE } else { Reason::OriginError.cache_status() };
        match failure {
            // A failure applies to both GET and HEAD.
            LoadFailure::Origin { error: Some(error), .. }
                if let Some(cached) = error.downcast_ref::<CachedResponse>()
                    && cached.select_variant(&self.headers, true).is_none() =>
            {
                self.build_error_response(cached.status, cached.to_headers(), cached.body(), cache_status)
            }
            LoadFailure::Overloaded => {
                let mut response =
                    self.render_status(StatusCode::SERVICE_UNAVAILABLE, Reason::Overloaded.cache_status());
                // Random, so that the refused clients do not return together.
                response.headers.insert(header::RETRY_AFTER, fastrand::u16(1..=5).into());
                response
            }
            LoadFailure::Timeout => self.render_status(StatusCode::GATEWAY_TIMEOUT, cache_status),
            _ => self.render_status(StatusCode::BAD_GATEWAY, cache_status),
        }
    }

    pub fn render_status(&self, status: StatusCode, cache_status: &'static str) -> BufferedResponse {
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"))]);
        self.build_error_response(status, headers, status.canonical_reason().unwrap_or_default().into(), cache_status)
    }

    fn build_error_response(
        &self,
        status: StatusCode,
        mut headers: HeaderMap,
        body: Bytes,
        cache_status: &'static str,
    ) -> BufferedResponse {
        headers.remove(header::CONTENT_LENGTH);
        append_cache_status(&self.cache.settings, &mut headers, cache_status);
        let mut response = BufferedResponse { status, headers, body };
        if self.is_head {
            response.strip_body();
        }
        response
    }
}
