//! One client's view of a [`SharedBody`](super::shared_body::SharedBody), which continues with another
//! origin call if the client falls behind.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use sync_wrapper::SyncWrapper;
use tower::BoxError;

use super::shared_body::{BodyEnd, BodyReader, BoxedBody, Eviction, ReadEvent};

enum Source {
    Shared(BodyReader),
    /// Gives the refetched body, and the part of its last skipped chunk that has not been sent.
    Refetching(BoxFuture<'static, Result<(BoxedBody, Bytes), BoxError>>),
    Refetched(BoxedBody),
    /// Some middleware polls a body again after its end.
    Finished,
}

pub(super) struct StreamedBody {
    /// Wrapped so that the body is `Sync`, which `reqwest::Body::wrap` and `BodyExt::boxed` require.
    source: SyncWrapper<Source>,
    remaining_len: Option<u64>,
}

impl StreamedBody {
    pub fn from_reader(reader: BodyReader) -> Self {
        Self { remaining_len: reader.body.expected_len, source: SyncWrapper::new(Source::Shared(reader)) }
    }

    pub fn size_hint(&self) -> SizeHint {
        self.remaining_len.map_or_default(SizeHint::with_exact)
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut frame = ready!(self.poll_source(cx));
        let data_len = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map(Bytes::len);
        let is_consistent = match (&mut self.remaining_len, data_len, &frame) {
            (Some(remaining), Some(len), _) => {
                remaining.checked_sub(len as u64).map(|rest| *remaining = rest).is_some()
            }
            (Some(1..), None, None) => matches!(self.source.get_mut(), Source::Finished),
            _ => true,
        };
        if !is_consistent {
            frame = Some(Err("origin body length mismatch: it differs from `Content-Length`".into()));
        }
        if data_len.is_none() || !is_consistent {
            *self.source.get_mut() = Source::Finished;
        }
        Poll::Ready(frame)
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let source = self.source.get_mut();
        loop {
            match source {
                Source::Shared(reader) => match ready!(Pin::new(reader).poll_event(cx)) {
                    ReadEvent::Frame(frame) => return Poll::Ready(Some(Ok(frame))),
                    ReadEvent::End(BodyEnd::Complete) => return Poll::Ready(None),
                    ReadEvent::End(BodyEnd::Trailers(trailers)) => {
                        return Poll::Ready(Some(Ok(Frame::trailers(*trailers))));
                    }
                    ReadEvent::End(BodyEnd::Failed(error)) => return Poll::Ready(Some(Err(error.into()))),
                    ReadEvent::Evicted(eviction) => *source = Source::Refetching(Box::pin(resume_body(eviction))),
                },
                Source::Refetching(future) => {
                    let (body, unsent) = ready!(future.as_mut().poll(cx))?;
                    *source = Source::Refetched(body);
                    if !unsent.is_empty() {
                        return Poll::Ready(Some(Ok(Frame::data(unsent))));
                    }
                }
                Source::Refetched(body) => return Pin::new(body).poll_frame(cx),
                Source::Finished => return Poll::Ready(None),
            }
        }
    }
}

/// Refetches the body and skips the bytes that were already sent, which must be unchanged.
async fn resume_body(eviction: Eviction) -> Result<(BoxedBody, Bytes), BoxError> {
    const CHANGED: &str = "the client fell behind a shared response, and the origin's second response differs";
    let mut body =
        eviction.refetch.ok_or("the client fell behind a shared response that cannot be requested again")?().await?;
    let (mut hasher, mut unsent) = (blake3::Hasher::new(), Bytes::new());
    while hasher.count() < eviction.sent_len {
        unsent = body.frame().await.ok_or(CHANGED)??.into_data().or(Err(CHANGED))?;
        let skipped_len = (eviction.sent_len - hasher.count()).min(unsent.len() as u64);
        hasher.update(&unsent.split_to(skipped_len as usize));
    }
    if hasher.finalize() == eviction.sent_digest { Ok((body, unsent)) } else { Err(CHANGED.into()) }
}
