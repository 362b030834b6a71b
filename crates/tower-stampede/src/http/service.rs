//! The service, where a request becomes a hit, a miss or a bypass.

use std::{
    fmt,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use http::{HeaderValue, Method, Request, Response, request::Parts};
use http_body::Body;
use tower::{BoxError, Service, ServiceExt};

use super::{
    body::ResponseBody,
    bypass::Bypass,
    config::LayerConfig,
    context::{Claim, LayerContext},
    future::{FutureState, ResponseFuture},
    inner_service::InnerService,
    lookup::CacheRequest,
    miss::Miss,
    request::{
        body::{create_empty_body, poll_is_empty},
        key::KeyWriter,
    },
    response::buffered::BufferedResponse,
};
use crate::{model::key::KeySpace, reason::Reason};

/// Middleware that caches the responses of the inner service. See [`StampedeLayer`](crate::StampedeLayer).
#[derive(Clone)]
pub struct Stampede<S> {
    pub(super) inner: S,
    pub(super) config: Arc<LayerConfig>,
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for Stampede<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send> + Clone + Send + 'static,
    ReqBody: Body + Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, ResBody, S::Error>;

    /// Always ready, so that hits never queue behind misses. A request that needs the inner
    /// service waits for it in its own future.
    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (head, body) = request.into_parts();
        let may_have_body = !body.is_end_stream() && body.size_hint().exact() != Some(0);
        if may_have_body && self.config.policy.is_some() && matches!(head.method, Method::GET | Method::HEAD) {
            return self.probe_body(head, body);
        }
        self.dispatch_request(head, body, may_have_body)
    }
}

impl<S> Stampede<S> {
    /// Dispatches a request once it is known whether its body is empty, or after `stream_timeout`.
    #[cold]
    fn probe_body<ReqBody, ResBody>(
        &mut self,
        head: Parts,
        mut body: ReqBody,
    ) -> ResponseFuture<S::Future, ResBody, S::Error>
    where
        S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send> + Clone + Send + 'static,
        ReqBody: Send + 'static,
        ResBody: Body<Error: Into<BoxError>> + Send + 'static,
    {
        if let Poll::Ready(is_empty) = poll_is_empty(&mut body, &mut Context::from_waker(Waker::noop())) {
            return self.dispatch_request(head, body, !is_empty);
        }
        let (mut service, stream_timeout) = (self.clone(), self.config.cache.settings.stream_timeout);
        let future = Box::pin(async move {
            let is_empty = tokio::time::timeout(stream_timeout, poll_fn(|cx| poll_is_empty(&mut body, cx))).await;
            service.dispatch_request(head, body, is_empty != Ok(true)).await
        });
        ResponseFuture { state: FutureState::Boxed { future } }
    }

    #[inline(always)]
    fn dispatch_request<ReqBody, ResBody>(
        &mut self,
        head: Parts,
        body: ReqBody,
        has_body: bool,
    ) -> ResponseFuture<S::Future, ResBody, S::Error>
    where
        S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send> + Clone + Send + 'static,
        ReqBody: Send + 'static,
        ResBody: Body<Error: Into<BoxError>> + Send + 'static,
    {
        let mut response = None;
        let state = match look_up(&self.config, &head, has_body, &mut response) {
            Ok(None) => {
                // Dropped first, because moving `response` directly after writing it stalls the CPU.
                drop((head, body));
                FutureState::Hit { response }
            }
            Ok(Some(miss)) => self.serve_miss(miss, head, body),
            Err(reason) => self.bypass_cache(reason, head, body),
        };
        ResponseFuture { state }
    }
}

/// As [`CacheRequest::look_up`], with the layer's rules for methods and bodies and its key.
fn look_up(
    config: &LayerConfig,
    head: &Parts,
    has_body: bool,
    hit: &mut Option<BufferedResponse>,
) -> Result<Option<Miss>, Reason> {
    let policy = config.policy.as_ref().ok_or(Reason::NoPolicy)?;
    let outer = LayerContext::get(head).inspect(|outer| outer.claim_request(Claim::Request));
    matches!(head.method, Method::GET | Method::HEAD).ok_or(Reason::Method)?;
    (!has_body).ok_or(Reason::RequestBody)?;
    let write_key = |key: &mut KeyWriter, host: Option<&HeaderValue>| match &config.key {
        Some(extractor) => {
            extractor.write_key(head, key).ok_or(Reason::KeyDeclined)?;
            key.complete_custom_key(head, host);
            Ok(())
        }
        None => {
            key.write_origin(head, host);
            key.write_target(head, true);
            Ok(())
        }
    };
    let space = if config.key.is_some() { KeySpace::Custom } else { KeySpace::Url };
    CacheRequest { cache: &config.cache, policy, head, layer: Some(config), outer, reads_headers: true }
        .look_up(space, write_key, hit)
}

impl<S> Stampede<S> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns a mutable reference to the inner service.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Consumes `self` and returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }

    #[inline(never)]
    fn bypass_cache<ReqBody, ResBody>(
        &mut self,
        reason: Reason,
        mut head: Parts,
        body: ReqBody,
    ) -> FutureState<S::Future, ResBody, S::Error>
    where
        S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send> + Clone + Send + 'static,
        ReqBody: Send + 'static,
    {
        let bypass = Bypass::begin(&mut head, Arc::clone(&self.config));
        let request = Request::from_parts(head, body);
        let readiness = self.inner.poll_ready(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(Ok(())) = readiness {
            return FutureState::Bypass { inner: self.inner.call(request), bypass, reason };
        }
        // The polled service may be queued for a permit, so it must be the one that gets the request.
        let replacement = self.inner.clone();
        let polled = std::mem::replace(&mut self.inner, replacement);
        let future = Box::pin(async move {
            if let Poll::Ready(Err(error)) = readiness {
                return Err(error);
            }
            let mut response = polled.oneshot(request).await?;
            bypass.finish(reason, &mut response);
            Ok(response.map(ResponseBody::from_inner))
        });
        FutureState::Boxed { future }
    }

    #[inline(never)]
    fn serve_miss<ReqBody, ResBody>(
        &mut self,
        #[cfg_attr(not(feature = "axum"), expect(unused_mut))] mut miss: Miss,
        head: Parts,
        body: ReqBody,
    ) -> FutureState<S::Future, ResBody, S::Error>
    where
        S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send> + Clone + Send + 'static,
        ReqBody: Send + 'static,
        ResBody: Body<Error: Into<BoxError>> + Send + 'static,
    {
        // A `MethodRouter` outside any `Router` leaves no trace in the request.
        #[cfg(feature = "axum")]
        if std::any::TypeId::of::<S>() == std::any::TypeId::of::<axum::routing::Route>() {
            miss.assume_head_handler();
        }
        let create_origin = |head, body| {
            Box::new(InnerService { service: self.inner.clone(), config: Arc::clone(&self.config), head, body })
        };
        let range_origin = match miss.has_range().then(create_empty_body::<ReqBody>) {
            Some(Some(empty_body)) => Some(create_origin(head.clone(), empty_body)),
            Some(None) => return self.bypass_cache(Reason::Range, head, body),
            None => None,
        };
        FutureState::Boxed { future: Box::pin(miss.serve(create_origin(head, body), range_origin)) }
    }
}

impl<S: fmt::Debug> fmt::Debug for Stampede<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stampede")
            .field("inner", &self.inner)
            .field("policy", &self.config.policy)
            .finish_non_exhaustive()
    }
}
