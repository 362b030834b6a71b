//! Builds the response to one request from a cached entry.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    buffered::BufferedResponse,
    cache_status::{MEMORY_HIT, append_cache_status},
    cached::{CachedResponse, parse_line},
    compression::{self, ContentCoding},
    representation::{AgeHeader, LocalRepresentations, Representation},
    templates::TemplateInstance,
};
use crate::{
    http::{semantics::fields::format_number, settings::HttpSettings},
    model::entry::Entry,
};

/// The properties of a request that rendering depends on.
#[derive(Clone, Copy)]
pub(crate) struct Renderer<'a> {
    pub settings: &'a HttpSettings,
    pub request_headers: &'a HeaderMap,
    pub has_conditionals: bool,
    pub is_head: bool,
    pub compress: bool,
}

impl Renderer<'_> {
    /// A range request gets the identity body, whose bytes its range counts.
    #[inline]
    pub fn select_coding(&self, cached: &CachedResponse) -> Option<ContentCoding> {
        (self.negotiates_coding(cached) && !self.has_range()).then(|| ContentCoding::negotiate(self.request_headers))?
    }

    #[inline]
    pub fn has_range(&self) -> bool {
        self.has_conditionals && self.request_headers.contains_key(header::RANGE)
    }

    #[inline]
    fn negotiates_coding(&self, cached: &CachedResponse) -> bool {
        self.compress && cached.is_compressible()
    }

    /// Renders a memory hit from the thread cache. The body must already be encoded in `coding`.
    #[inline(always)]
    pub fn render_local(
        &self,
        entry: &Entry<CachedResponse>,
        local: &mut LocalRepresentations,
        coding: Option<ContentCoding>,
        now: Instant,
    ) -> BufferedResponse {
        let representation = local.get_slot(coding).get_or_insert_with(|| {
            let shared = self.build_representation(entry, coding, MEMORY_HIT, now);
            // Gives the body a reference count that only this thread uses.
            Representation { body: Bytes::from_owner(shared.body), ..shared }
        });
        if let Some(age) = &mut representation.age {
            age.advance_to(now);
        }
        self.build_response(representation, &entry.value, coding, MEMORY_HIT)
    }

    pub fn render_entry(
        &self,
        entry: &Entry<CachedResponse>,
        coding: Option<ContentCoding>,
        cache_status: &'static str,
        now: Instant,
    ) -> BufferedResponse {
        self.build_response(
            &self.build_representation(entry, coding, cache_status, now),
            &entry.value,
            coding,
            cache_status,
        )
    }

    #[inline(never)]
    fn build_representation(
        &self,
        entry: &Entry<CachedResponse>,
        coding: Option<ContentCoding>,
        cache_status: &'static str,
        now: Instant,
    ) -> Representation {
        let (cached, encoded) = (&entry.value, entry.value.get_encoded(coding));
        let body = encoded.map_or_else(|| cached.body(), |(_, body)| body.clone());
        let entry_values = cached.entry_lines().filter_map(|(name, value)| match encoded {
            Some(_) if name == b"content-length" => Some(format_number(body.len() as u64)),
            Some((coding, _)) if name == b"etag" => coding.derive_etag(value),
            // One allocation; a plain copy would need a second one when it is first cloned.
            _ => HeaderValue::from_maybe_shared(Bytes::from_owner(SmallVec::<u8, 40>::from(value))).ok(),
        });
        // `header_digest` is already keyed, so a simple mix keeps these options apart.
        let options = [
            self.negotiates_coding(cached).into(),
            self.settings.cache_status.into(),
            encoded.map_or(0, |(coding, _)| coding.0 + 1),
            cache_status.len(),
        ];
        let options = (options.into_iter())
            .fold(cache_status.as_ptr().addr() as u64, |mixed, option| mixed.rotate_left(8) ^ option as u64);
        Representation {
            status: cached.status,
            template_id: cached.header_digest ^ options.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(8),
            entry_id: entry.state.metadata.id,
            age: cached.initial_age().map(|initial| AgeHeader::new(initial + entry.state.age(now), now)),
            entry_values: entry_values.collect(),
            body,
        }
    }

    #[inline(always)]
    fn build_response(
        &self,
        representation: &Representation,
        cached: &CachedResponse,
        coding: Option<ContentCoding>,
        cache_status: &'static str,
    ) -> BufferedResponse {
        let &Representation { status, template_id, entry_id, age, ref entry_values, ref body } = representation;
        let instance = TemplateInstance { template_id, entry_id, entry_values, age: age.map(|age| age.seconds) };
        let body = body.clone();
        let headers = instance.to_headers(|| self.build_headers(&instance, cached, coding, cache_status));
        let response = BufferedResponse { status, headers, body };
        if self.is_head || self.has_conditionals { self.apply_request(response) } else { response }
    }

    #[inline(never)]
    fn apply_request(&self, mut response: BufferedResponse) -> BufferedResponse {
        // First, because a range does not apply to HEAD.
        if self.is_head {
            response.strip_body();
        }
        if self.has_conditionals {
            response.apply_conditionals(self.request_headers, self.is_head);
        }
        response
    }

    /// Names and values are copied, so that the map shares no reference count with the entry.
    #[inline(never)]
    fn build_headers(
        &self,
        instance: &TemplateInstance<'_>,
        cached: &CachedResponse,
        coding: Option<ContentCoding>,
        cache_status: &'static str,
    ) -> HeaderMap {
        let entry_lines = (cached.entry_lines().zip(instance.entry_values))
            .filter_map(|((name, _), value)| Some((HeaderName::from_bytes(name).ok()?, value.clone())));
        let age = instance.age.map(|age| (header::AGE, format_number(age)));
        let mut headers: HeaderMap =
            entry_lines.chain(age).chain(cached.common_lines().filter_map(parse_line)).collect();
        if let Some((coding, _)) = cached.get_encoded(coding) {
            coding.set_headers(&mut headers);
        }
        if self.negotiates_coding(cached) {
            compression::add_vary(&mut headers);
        }
        append_cache_status(self.settings, &mut headers, cache_status);
        headers
    }
}
