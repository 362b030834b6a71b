//! The response future.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::future::BoxFuture;
use http::Response;
use pin_project_lite::pin_project;

use super::{body::ResponseBody, bypass::Bypass, response::buffered::BufferedResponse};
use crate::reason::Reason;

pin_project! {
    /// Response future of [`Stampede`](crate::Stampede).
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        pub(super) state: FutureState<F, B, E>,
    }
}

pin_project! {
    #[project = StateProjection]
    pub(super) enum FutureState<F, B, E> {
        Hit { response: Option<BufferedResponse> },
        Bypass { #[pin] inner: F, bypass: Bypass, reason: Reason },
        Boxed { future: BoxFuture<'static, Result<Response<ResponseBody<B>>, E>> },
    }
}

impl<F, B, E> Future for ResponseFuture<F, B, E>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Hit { response } => {
                Poll::Ready(Ok(response.take().expect("polled after completion").into()))
            }
            StateProjection::Bypass { inner, bypass, reason } => {
                let mut response = ready!(inner.poll(cx))?;
                bypass.finish(*reason, &mut response);
                Poll::Ready(Ok(response.map(ResponseBody::from_inner)))
            }
            StateProjection::Boxed { future } => future.as_mut().poll(cx),
        }
    }
}

impl<F, B, E> fmt::Debug for ResponseFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
