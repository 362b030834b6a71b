//! A `#[cached]` handler's lookup, and its body as an origin.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{Arc, Once, atomic::AtomicBool},
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode, request::Parts};

use super::arguments::KeyBuilder;
use crate::{
    engine::loader::LoadResult,
    http::{
        body::ResponseBody,
        context::{Claim, LayerContext},
        lookup::CacheRequest,
        miss::Miss,
        origin::{Origin, OriginResponse},
        request::{key::KeyWriter, route::get_route_label},
        response::cache_status::append_cache_status,
        session::SessionWatcher,
        settings::HttpCache,
    },
    model::{key::KeySpace, tag::TagId},
    policy::{Audience, Policy},
    reason::Reason,
};

/// The static settings of one handler.
pub struct CallSite {
    /// The methods that are cached. GET includes HEAD.
    pub methods: &'static [Method],
    /// Limits configuration errors to one log event.
    pub error_logged: Once,
}

/// What the handler's body reads through its `#[guard]` arguments.
#[derive(Clone, Copy)]
pub struct GuardUse {
    pub reads_any: bool,
    /// It reads the caller's raw headers or credentials.
    pub reads_raw: bool,
}

pub(super) type ExtractGuards<G> = Box<dyn FnOnce(Parts) -> BoxFuture<'static, Result<G, Response>> + Send>;

/// The request after the last extractor has run. `G` is the tuple of the `#[guard]` arguments.
pub struct HandlerContext<G> {
    /// Boxed, because axum moves a handler's arguments many times.
    pub(super) head: Box<Parts>,
    /// Extracts the guards again after they were released. `None` if they hold no resources.
    pub(super) extract_guards: Option<ExtractGuards<G>>,
}

/// How a request that is not a hit continues.
pub struct Continuation(ContinuationKind);

enum ContinuationKind {
    Miss(Miss),
    Bypass(Arc<HttpCache>, Reason),
    Uncached,
}

impl<G: Send + 'static> HandlerContext<G> {
    /// Returns a hit, or else how to continue. `name` identifies the handler.
    #[inline]
    pub fn look_up(
        &self,
        site: &CallSite,
        name: &str,
        policy: &Policy,
        guards: GuardUse,
        write_arguments: impl FnOnce(&mut KeyBuilder<'_>) -> Option<()>,
        format_tags: impl FnOnce() -> Vec<String>,
    ) -> Result<Response, Continuation> {
        let head = &*self.head;
        let Some(context) = LayerContext::get(head) else {
            site.error_logged.call_once(|| {
                let handler = name.trim_end_matches("::{{closure}}");
                tracing::error!(
                    handler,
                    "#[cached] has no effect: add `.layer(StampedeLayer::new(&cache))` above this route"
                );
            });
            return Err(Continuation(ContinuationKind::Uncached));
        };
        let (cache, method) =
            (&context.config().cache, if head.method == Method::HEAD { &Method::GET } else { &head.method });
        let is_cached_method = site.methods.contains(method);
        context.claim_request(if is_cached_method { Claim::Read } else { Claim::Request });
        let write_key = |key: &mut KeyWriter, host: Option<&HeaderValue>| {
            key.field(name);
            key.field(method.as_str());
            key.write_origin(head, host);
            let mut builder = KeyBuilder::new(key, guards.reads_any);
            write_arguments(&mut builder).ok_or(Reason::Unserializable)?;
            let with_query = builder.needs_raw_query();
            key.write_target(head, with_query);
            Ok(())
        };
        let request =
            CacheRequest { cache, policy, head, layer: None, outer: Some(context), reads_headers: guards.reads_raw };
        let mut hit = None;
        let lookup = check_policy(site, name, policy, guards)
            .and(is_cached_method.ok_or(Reason::Method))
            .and_then(|()| request.look_up(KeySpace::Handler, write_key, &mut hit));
        match (lookup, hit) {
            (_, Some(hit)) if hit.status == StatusCode::NOT_MODIFIED => {
                Ok(http::Response::<ResponseBody<Body>>::from(hit).map(Body::new))
            }
            (_, Some(hit)) => Ok(hit.into_response(Body::from)),
            (Ok(Some(mut miss)), None) => {
                miss.add_tags(format_tags().iter().map(|tag| TagId::from_name(tag)));
                Err(Continuation(ContinuationKind::Miss(miss)))
            }
            (Ok(None), None) => Err(Continuation(ContinuationKind::Uncached)),
            (Err(reason), None) => {
                cache.engine.counters.count_bypass(reason, || get_route_label(head));
                Err(Continuation(ContinuationKind::Bypass(Arc::clone(cache), reason)))
            }
        }
    }

    /// `body` is the handler's body, with every argument captured except the guards.
    pub fn call_body<F, Fut>(
        self,
        continuation: Continuation,
        guards: G,
        body: F,
    ) -> Pin<Box<impl Future<Output = Response> + Send>>
    where
        F: FnOnce(G) -> Fut + Send + 'static,
        Fut: Future<Output = Response> + Send,
    {
        // Boxed, so that the handler's future stays small for hits.
        Box::pin(async move {
            match continuation.0 {
                ContinuationKind::Miss(miss) => {
                    let origin = Box::new(HandlerOrigin { body, guards: Some(guards), context: self });
                    let Ok(response) = miss.serve(origin, None).await;
                    response.map(Body::new)
                }
                ContinuationKind::Bypass(cache, reason) => {
                    let mut response = if reason == Reason::InvalidPolicy {
                        StatusCode::INTERNAL_SERVER_ERROR.into_response()
                    } else {
                        body(guards).await
                    };
                    append_cache_status(&cache.settings, response.headers_mut(), reason.cache_status());
                    response
                }
                ContinuationKind::Uncached => body(guards).await,
            }
        })
    }
}

/// The checks that the attribute cannot make at compile time for `policy = EXPR`.
#[inline]
fn check_policy(site: &CallSite, name: &str, policy: &Policy, guards: GuardUse) -> Result<(), Reason> {
    let log_error = |error: &dyn std::fmt::Display| {
        site.error_logged.call_once(|| tracing::error!(handler = name.trim_end_matches("::{{closure}}"), "{error}"));
    };
    policy.validate().inspect_err(|error| log_error(error)).or(Err(Reason::InvalidPolicy))?;
    if guards.reads_raw && policy.0.audience == Audience::Anonymous {
        log_error(
            &"#[cached] has no effect: the body reads headers through a `#[guard]`; use `#[key(...)]` or `per_user`",
        );
        return Err(Reason::Credentials);
    }
    Ok(())
}

struct HandlerOrigin<F, G> {
    body: F,
    guards: Option<G>,
    context: HandlerContext<G>,
}

impl<F, Fut, G> Origin for HandlerOrigin<F, G>
where
    F: FnOnce(G) -> Fut + Send + 'static,
    Fut: Future<Output = Response> + Send,
    G: Send + 'static,
{
    type Body = Body;
    type Error = Infallible;

    const RECEIVES_REQUEST: bool = false;

    /// A guard may hold a pooled connection, which most waiters never need.
    fn release_resources(&mut self) {
        if self.context.extract_guards.is_some() {
            self.guards = None;
        }
    }

    async fn call(self, _: Option<HeaderMap>, _: &AtomicBool) -> OriginResponse<Self> {
        let session = SessionWatcher::new(&self.context.head);
        let guards = match (self.guards, self.context.extract_guards) {
            (Some(guards), _) => Ok(guards),
            (None, Some(extract_guards)) => extract_guards(*self.context.head).await,
            (None, None) => Err(StatusCode::INTERNAL_SERVER_ERROR.into_response()),
        };
        match guards {
            Ok(guards) => OriginResponse { result: Ok((self.body)(guards).await), disposition: session.check_writes() },
            Err(rejection) => OriginResponse { result: Ok(rejection), disposition: LoadResult::Abandoned },
        }
    }
}
