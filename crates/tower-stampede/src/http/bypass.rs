//! A request that a layer forwards without caching it.

use std::sync::Arc;

use http::{Response, header, request::Parts};

use super::{
    config::LayerConfig,
    context::{Claim, LayerContext},
    request::{route::clone_route, url::RequestUrl},
    response::{cache_status::append_cache_status, compression::restore_etags},
    write_filter::invalidate_write,
};
use crate::{metrics::Route, reason::Reason};

pub(super) struct Bypass {
    pub context: LayerContext,
    pub route: Route,
    /// Set for an unsafe method.
    target: Option<Box<RequestUrl>>,
}

impl Bypass {
    /// Prepares `head` for the inner service.
    pub fn begin(head: &mut Parts, config: Arc<LayerConfig>) -> Self {
        if head.headers.contains_key(header::IF_MATCH) {
            restore_etags(&mut head.headers);
        }
        let target = (!head.method.is_safe() && config.cache.settings.invalidate_on_write)
            .then(|| Box::new(RequestUrl::from_request(head)));
        Self { route: clone_route(head), target, context: LayerContext::insert(head, config) }
    }

    /// Invalidates the target of a successful write, and reports `reason` unless another layer does.
    pub fn finish<B>(&self, reason: Reason, response: &mut Response<B>) {
        let (context, cache) = (&self.context, &self.context.config().cache);
        if let Some(target) = &self.target
            && (response.status().is_success() || response.status().is_redirection())
            && !context.is_claimed(Claim::Read)
        {
            invalidate_write(cache, target, response.headers());
        }
        if context.is_claimed(Claim::Request) || (reason == Reason::NoPolicy && context.has_outer_layer()) {
            return;
        }
        let reason = if context.is_claimed(Claim::Route) { Reason::InnerPolicy } else { reason };
        cache.engine.counters.count_bypass(reason, || self.route.as_str());
        append_cache_status(&cache.settings, response.headers_mut(), reason.cache_status());
    }
}
