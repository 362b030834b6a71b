//! The inner service as an [`Origin`].

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use http::{HeaderMap, Method, Request, Response, header, request::Parts};
use http_body::Body;
use tower::{BoxError, Service, ServiceExt};

use super::{
    bypass::Bypass,
    config::LayerConfig,
    context::Claim,
    origin::{Origin, OriginResponse},
    semantics::conditional::CONDITIONAL_HEADERS,
    session::SessionWatcher,
};
use crate::{engine::loader::LoadResult, reason::Reason};

/// The inner service with one request for it.
pub(super) struct InnerService<S, B> {
    pub service: S,
    pub config: Arc<LayerConfig>,
    pub head: Parts,
    pub body: B,
}

impl<S, ReqBody, ResBody> Origin for InnerService<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send> + Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Body = ResBody;
    type Error = S::Error;

    const RECEIVES_REQUEST: bool = true;

    async fn call(mut self, validators: Option<HeaderMap>, is_deadline_extended: &AtomicBool) -> OriginResponse<Self> {
        if let Some(validators) = validators {
            self.head.method = Method::GET;
            self.head.headers.retain(|name, _| !CONDITIONAL_HEADERS.contains(name) && name != header::UPGRADE);
            self.head.headers.extend(validators);
        }
        let session = SessionWatcher::new(&self.head);
        let bypass = Bypass::begin(&mut self.head, self.config);
        let is_delegated = || bypass.context.is_claimed(Claim::Route);
        let mut response = pin!(self.service.oneshot(Request::from_parts(self.head, self.body)));
        let mut result = poll_fn(|cx| {
            let poll = response.as_mut().poll(cx);
            is_deadline_extended.store(is_delegated(), Ordering::Relaxed);
            poll
        })
        .await;
        if !is_delegated() {
            return OriginResponse { result, disposition: session.check_writes() };
        }
        bypass.context.config().delegated_routes.insert(&bypass.route);
        if let Ok(response) = &mut result {
            bypass.finish(Reason::InnerPolicy, response);
        }
        OriginResponse { result, disposition: LoadResult::HitForMiss(Reason::InnerPolicy) }
    }
}
