//! The body of a response that has passed through the cache.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use tower::BoxError;

use super::{response::buffered::BufferedResponse, shared_body::BodyReader, streamed_body::StreamedBody};

pin_project! {
    /// The response body of [`Stampede`](crate::Stampede): a cached one, or the inner service's.
    pub struct ResponseBody<B> {
        #[pin]
        kind: BodyKind<B>,
    }
}

pin_project! {
    #[project = BodyKindProjection]
    enum BodyKind<B> {
        Full { bytes: Bytes },
        Omitted,
        Inner { #[pin] body: B },
        Streamed { body: Box<StreamedBody> },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(crate) fn from_bytes(bytes: Bytes) -> Self {
        Self { kind: BodyKind::Full { bytes } }
    }

    /// The body of a 304 or of a response to HEAD. It has no size, which a server would send as `Content-Length`.
    pub(super) fn omitted() -> Self {
        Self { kind: BodyKind::Omitted }
    }

    pub(super) fn from_inner(body: B) -> Self {
        Self { kind: BodyKind::Inner { body } }
    }

    pub(super) fn from_reader(reader: BodyReader) -> Self {
        Self { kind: BodyKind::Streamed { body: Box::new(StreamedBody::from_reader(reader)) } }
    }
}

impl<B> From<BufferedResponse> for Response<ResponseBody<B>> {
    #[inline]
    fn from(response: BufferedResponse) -> Self {
        let is_omitted = response.status == StatusCode::NOT_MODIFIED;
        response
            .into_response(|bytes| if is_omitted { ResponseBody::omitted() } else { ResponseBody::from_bytes(bytes) })
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::from_bytes(Bytes::new())
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

type PollFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

#[inline]
pub(super) fn poll_bytes<B: Body<Error: Into<BoxError>>>(body: Pin<&mut B>, cx: &mut Context<'_>) -> PollFrame {
    body.poll_frame(cx)
        .map_ok(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
        .map_err(Into::into)
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> PollFrame {
        match self.project().kind.project() {
            BodyKindProjection::Full { bytes } => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            BodyKindProjection::Omitted => Poll::Ready(None),
            BodyKindProjection::Inner { body } => poll_bytes(body, cx),
            BodyKindProjection::Streamed { body } => body.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            BodyKind::Full { bytes } => bytes.is_empty(),
            BodyKind::Omitted => true,
            BodyKind::Inner { body } => body.is_end_stream(),
            BodyKind::Streamed { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            BodyKind::Full { bytes } => SizeHint::with_exact(bytes.len() as u64),
            BodyKind::Omitted => SizeHint::default(),
            BodyKind::Inner { body } => body.size_hint(),
            BodyKind::Streamed { body } => body.size_hint(),
        }
    }
}
