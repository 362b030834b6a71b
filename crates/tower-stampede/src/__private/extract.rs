//! The extractors that `#[cached]` puts around a handler's own.

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    response::IntoResponse,
};
use futures_util::future::BoxFuture;
use http::request::Parts;

use super::handler::{ExtractGuards, HandlerContext};
use crate::http::context::{Claim, LayerContext};

/// A handler's first argument. It claims the route before any extractor can reject the request, so that
/// no outer layer stores a rejection.
pub struct First<T>(pub T);

/// A handler's last argument, and the request's head, which nothing needs after it.
pub struct Last<T, G>(pub T, pub HandlerContext<G>);

#[inline]
fn claim_route(head: &Parts) {
    if let Some(context) = LayerContext::get(head) {
        context.claim_request(Claim::Route);
    }
}

impl<S: Sync, T: FromRequestParts<S>> FromRequestParts<S> for First<T> {
    type Rejection = T::Rejection;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, T::Rejection> {
        claim_route(head);
        T::from_request_parts(head, state).await.map(Self)
    }
}

impl<S, T, G> FromRequestParts<S> for Last<T, G>
where
    S: Clone + Send + Sync + 'static,
    T: FromRequestParts<S>,
    G: FromRequestParts<S>,
{
    type Rejection = T::Rejection;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, T::Rejection> {
        let value = T::from_request_parts(head, state).await.inspect_err(|_| claim_route(head))?;
        let mut taken = Box::new(Request::new(()).into_parts().0);
        std::mem::swap(head, &mut taken);
        Ok(Self(value, create_context(taken, state)))
    }
}

impl<S, T, G> FromRequest<S> for Last<T, G>
where
    S: Clone + Send + Sync + 'static,
    T: FromRequest<S>,
    G: FromRequestParts<S>,
{
    type Rejection = T::Rejection;

    async fn from_request(request: Request, state: &S) -> Result<Self, T::Rejection> {
        let (head, body) = request.into_parts();
        claim_route(&head);
        let value = T::from_request(Request::from_parts(head.clone(), body), state).await?;
        Ok(Self(value, create_context(Box::new(head), state)))
    }
}

#[inline]
fn create_context<S, G>(head: Box<Parts>, state: &S) -> HandlerContext<G>
where
    S: Clone + Send + Sync + 'static,
    G: FromRequestParts<S>,
{
    // Guards without drop glue hold no resources, so they are never released.
    let extract_guards = std::mem::needs_drop::<G>().then(|| {
        let state = state.clone();
        Box::new(move |mut head: Parts| -> BoxFuture<'static, _> {
            Box::pin(async move { G::from_request_parts(&mut head, &state).await.map_err(IntoResponse::into_response) })
        }) as ExtractGuards<G>
    });
    HandlerContext { head, extract_guards }
}
