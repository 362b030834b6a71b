//! Operations on request bodies of known types.

use std::{
    any::Any,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body_util::{
    Empty, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};
use tower::BoxError;

/// tower has no trait for creating an empty body, so this supports the common types. With any other,
/// a range request that misses bypasses the cache.
pub(crate) fn create_empty_body<B: 'static>() -> Option<B> {
    fn cast_default<B: 'static, Known: Default + 'static>() -> Option<B> {
        (&mut Some(Known::default()) as &mut dyn Any).downcast_mut::<Option<B>>()?.take()
    }
    let known = cast_default::<B, Empty<Bytes>>()
        .or_else(cast_default::<B, Full<Bytes>>)
        .or_else(cast_default::<B, String>)
        .or_else(cast_default::<B, BoxBody<Bytes, BoxError>>)
        .or_else(cast_default::<B, UnsyncBoxBody<Bytes, BoxError>>);
    #[cfg(feature = "axum")]
    let known = known.or_else(cast_default::<B, axum::body::Body>);
    known
}

/// Reads a body of unknown size until it ends or has content. HTTP/2 and some middleware reveal only
/// then that it is empty. Content must be put back, which is possible only for axum's `Body`, so
/// any other type counts as not empty.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn poll_is_empty(body: &mut dyn Any, cx: &mut Context<'_>) -> Poll<bool> {
    #[cfg(feature = "axum")]
    {
        use axum::body::Body;
        use futures_util::{StreamExt, stream};
        use http_body::Body as _;
        use http_body_util::{BodyStream, StreamBody};

        /// A client that sends more empty frames than this gets no caching.
        const MAX_EMPTY_FRAMES: usize = 16;

        if let Some(body) = body.downcast_mut::<Body>().filter(|body| body.size_hint().lower() == 0) {
            for _ in 0..MAX_EMPTY_FRAMES {
                let Some(frame) = std::task::ready!(std::pin::Pin::new(&mut *body).poll_frame(cx)) else {
                    *body = Body::empty();
                    return Poll::Ready(true);
                };
                if !frame.as_ref().is_ok_and(|frame| frame.data_ref().is_some_and(Bytes::is_empty)) {
                    let remainder = BodyStream::new(std::mem::take(body));
                    *body = Body::new(StreamBody::new(stream::iter([frame]).chain(remainder)));
                    break;
                }
            }
        }
    }
    Poll::Ready(false)
}
