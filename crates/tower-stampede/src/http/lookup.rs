//! Decides whether a request may be cached, builds its key and serves it from memory. Both the layer
//! and `#[cached]` use this module, so the privacy rules for requests exist once.

use std::{hash::BuildHasher, sync::Arc};

use http::{HeaderValue, Method, request::Parts};
use tokio::time::Instant;

use super::{
    config::LayerConfig,
    context::LayerContext,
    invalidation::compute_url_tags,
    miss::Miss,
    path_class::PathSegments,
    request::{
        flags::RequestFlags,
        key::KeyWriter,
        keyed_headers::{HeaderLines, write_keyed_headers},
        route::{clone_route, get_original_uri, get_route_label, get_route_pattern, is_inside_router},
        url::RequestUrl,
    },
    request_context::RequestContext,
    response::{buffered::BufferedResponse, cache_status::MEMORY_HIT, cached::CachedResponse, render::Renderer},
    semantics::cache_control::CacheControl,
    settings::HttpCache,
    write_filter::declare_path,
};
use crate::{
    engine::{admission::OriginClass, request::FetchRequest},
    memory::tier::{Hit, Lookup},
    metrics::Event,
    model::{entry::EntryState, key::KeySpace, tag::TagId},
    policy::Policy,
    reason::Reason,
};

/// A request with the policy that applies to it.
#[derive(Clone, Copy)]
pub(crate) struct CacheRequest<'a> {
    pub cache: &'a Arc<HttpCache>,
    pub policy: &'a Policy,
    pub head: &'a Parts,
    /// The layer that applies `policy`, or `None` for a `#[cached]` handler.
    pub layer: Option<&'a LayerConfig>,
    /// The innermost layer that the request has already passed.
    pub outer: Option<&'a LayerContext>,
    /// The origin can read any request header, which a `#[cached]` handler usually cannot.
    pub reads_headers: bool,
}

impl CacheRequest<'_> {
    /// Stores a hit in `hit` and returns `None`, or returns the miss. Fails if the request must bypass
    /// the cache. A hit is not returned, because moving it through each call adds an eighth to its cost.
    ///
    /// `write_key` appends the interface's part of the key, given the `Host` header.
    #[inline(always)]
    pub fn look_up(
        self,
        space: KeySpace,
        write_key: impl FnOnce(&mut KeyWriter, Option<&HeaderValue>) -> Result<(), Reason>,
        hit: &mut Option<BufferedResponse>,
    ) -> Result<Option<Miss>, Reason> {
        let (Self { cache, head, layer, outer, .. }, policy) = (self, &*self.policy.0);
        let mut keyed = HeaderLines::new();
        let (mut flags, host) = RequestFlags::from_headers(&head.headers, &cache.settings, &mut keyed);
        if layer.is_none() {
            flags = flags.for_handler(matches!(head.method, Method::GET | Method::HEAD));
        }
        let flags = flags.apply_policy(policy)?;

        let outer_layers = || outer.into_iter().flat_map(LayerContext::ancestors).map(LayerContext::config);
        let depth = layer.map_or(0, |_| outer_layers().filter(|layer| layer.policy.is_some()).count());
        let mut key = KeyWriter::new(space, depth.min(255) as u8, policy, flags, head, &cache.settings);
        layer.into_iter().chain(outer_layers()).for_each(|layer| layer.id.write_to(&mut key.buf));
        write_key(&mut key, host)?;
        let (url_key_len, extractor) = (key.buf.as_bytes().len(), layer.and_then(|layer| layer.key.as_deref()));
        // Under `from_headers` the response's `Vary` decides, as RFC 9111 specifies.
        if !self.reads_headers || policy.from_headers {
            keyed.clear();
        } else if extractor.is_some() || !cache.settings.ignored_headers.is_empty() {
            keyed.retain(|(name, _)| {
                !cache.settings.ignored_headers.matches(name.as_str())
                    && extractor.is_none_or(|it| it.includes_header(name))
            });
        }
        write_keyed_headers(&mut keyed, &mut key.buf);
        (!key.buf.is_too_long()).ok_or(Reason::KeyTooLong)?;

        if flags.has_directives() {
            let directives = CacheControl::from_headers(&head.headers);
            (!directives.no_store).ok_or(Reason::RequestNoStore)?;
            return self.prepare_miss(&key, None, Some(directives.into())).map(Some);
        }
        let select_variant =
            |cached: &CachedResponse| cached.select_variant(&head.headers, head.method == Method::HEAD);
        match cache.engine.read_memory(&mut key.buf, policy, select_variant, |found| self.render_hit(found, flags, hit))
        {
            Ok(true) => Ok(None),
            Err(Lookup::HitForMiss(Reason::InnerPolicy)) => Err(Reason::InnerPolicy),
            other => {
                if matches!(other, Err(Lookup::Absent)) {
                    cache.split_detector.record_miss(&key.buf.as_bytes()[..url_key_len], &keyed, get_route_label(head));
                }
                self.prepare_miss(&key, other.err(), None).map(Some)
            }
        }
    }

    /// Returns `false` if the body has yet to be compressed for this request.
    #[inline]
    fn render_hit(
        self,
        hit: Hit<'_, CachedResponse>,
        flags: RequestFlags,
        output: &mut Option<BufferedResponse>,
    ) -> bool {
        let renderer = Renderer {
            settings: &self.cache.settings,
            request_headers: &self.head.headers,
            has_conditionals: flags.has_conditionals(),
            is_head: self.head.method == Method::HEAD,
            compress: self.policy.0.compress,
        };
        let coding = renderer.select_coding(&hit.entry.value);
        if coding.is_some_and(|coding| hit.entry.value.encodings.get(coding).is_none()) {
            return false;
        }
        self.cache.engine.counters.count_event(Event::MemoryHit, || get_route_label(self.head));
        *output = Some(match hit.local {
            Some(local) => renderer.render_local(hit.entry, local, coding, hit.now),
            None => renderer.render_entry(hit.entry, coding, MEMORY_HIT, hit.now),
        });
        true
    }

    #[inline(never)]
    fn prepare_miss(
        self,
        key: &KeyWriter,
        lookup: Option<Lookup<CachedResponse>>,
        directives: Option<Box<CacheControl>>,
    ) -> Result<Miss, Reason> {
        let Self { cache, policy, head, layer, .. } = self;
        if layer.is_some_and(|layer| layer.delegated_routes.contains(head)) {
            return Err(Reason::InnerPolicy);
        }
        let is_expired = |entry: &EntryState| entry.age(Instant::now()) >= entry.expiry_age();
        let (route, segments) =
            (clone_route(head), PathSegments::new(get_original_uri(head).path(), get_route_pattern(head)));
        let origin_class = match get_route_pattern(head) {
            Some(pattern) if !segments.is_inferred => {
                OriginClass::Declared(foldhash::fast::FixedState::default().hash_one(pattern))
            }
            _ => OriginClass::Inferred(segments.class().0),
        };
        let context = Arc::new(RequestContext {
            route: route.clone(),
            origin_class,
            url: RequestUrl::from_request(head),
            coverage: key.coverage,
            found_stale: matches!(&lookup, Some(Lookup::Entry(entry)) if is_expired(&entry.state)).into(),
            may_use_head_handler: layer.is_some() && is_inside_router(head),
            cache: Arc::clone(cache),
            policy: policy.clone(),
            headers: head.headers.clone(),
            flags: key.flags,
            is_head: head.method == Method::HEAD,
            is_routed: get_route_pattern(head).is_some(),
            directives,
        });
        let mut request =
            Box::new(FetchRequest::new(&cache.engine, key.buf.to_key(), policy, route, origin_class, context));
        request.tags.extend(declare_path(&cache.engine, &segments));
        let includes_host = layer.and_then(|layer| layer.key.as_ref()).is_none_or(|key| key.includes_host());
        request.tags.extend(compute_url_tags(head, includes_host));
        request.tags.extend(key.name.clone().and_then(|name| key.buf.as_bytes().get(name)).map(TagId::from_key));
        Ok(Miss { request, is_absent: matches!(lookup, Some(Lookup::Absent)) })
    }
}
