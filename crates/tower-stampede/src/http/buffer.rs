//! Reads an origin's body into a [`SharedBody`]: for storage at the origin's pace, and otherwise at its readers'.

use std::{future::poll_fn, pin::Pin, sync::Arc};

use http_body::{Body, Frame};
use tower::BoxError;

use super::{
    body::poll_bytes,
    shared_body::{BodyEnd, SharedBody},
};
use crate::{memory::budget::Budget, reason::Reason};

/// Why reading for storage ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadOutcome {
    Complete,
    /// The body may be valid, but cannot be stored.
    Uncacheable(Reason),
    Failed,
}

pub(super) struct BodyBuffer<B> {
    body: Pin<Box<B>>,
    pub shared: Arc<SharedBody>,
    max_len: u64,
    received_len: u64,
    has_ended: bool,
}

impl<B: Body<Error: Into<BoxError>> + Send + 'static> BodyBuffer<B> {
    pub fn new(body: B, expected_len: Option<u64>, max_len: usize, budget: &Arc<Budget>) -> Self {
        let shared = SharedBody::new(expected_len, budget.limit() / 4, budget.reserve_empty());
        Self { body: Box::pin(body), shared, max_len: max_len as u64, received_len: 0, has_ended: false }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Reads until the body ends or cannot be stored. Cancel safe.
    pub async fn read_for_storage(&mut self) -> ReadOutcome {
        if self.shared.expected_len.is_some_and(|length| length > self.max_len) {
            return ReadOutcome::Uncacheable(Reason::TooLarge);
        }
        loop {
            if let Some(outcome) = self.read_chunk().await {
                return outcome;
            }
        }
    }

    /// Returns an outcome once the body has ended or cannot be stored. Cancel safe.
    async fn read_chunk(&mut self) -> Option<ReadOutcome> {
        // A body that is always ready must still let deadlines fire.
        tokio::task::coop::consume_budget().await;
        let frame =
            if self.body.is_end_stream() { None } else { poll_fn(|cx| poll_bytes(self.body.as_mut(), cx)).await };
        let (end, outcome) = match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(chunk))) => {
                let is_first = self.received_len == 0;
                self.received_len += chunk.len() as u64;
                // A body that came in one chunk was in memory before the cache saw it.
                let is_within_budget =
                    chunk.is_empty() || self.shared.push_chunk(chunk) || (is_first && self.body.is_end_stream());
                return if self.received_len > self.max_len {
                    Some(ReadOutcome::Uncacheable(Reason::TooLarge))
                } else {
                    (!is_within_budget).then_some(ReadOutcome::Uncacheable(Reason::Busy))
                };
            }
            Some(Ok(Err(frame))) => {
                let trailers = frame.into_trailers().unwrap_or_default();
                (BodyEnd::Trailers(trailers.into()), ReadOutcome::Uncacheable(Reason::Trailers))
            }
            Some(Err(error)) => (BodyEnd::Failed(error.into()), ReadOutcome::Failed),
            None => match self.shared.expected_len.filter(|&expected| expected != self.received_len) {
                Some(expected) => {
                    let message = format!(
                        "origin body length mismatch: expected {expected} bytes, received {}",
                        self.received_len
                    );
                    (BodyEnd::Failed(BoxError::from(message).into()), ReadOutcome::Failed)
                }
                None => (BodyEnd::Complete, ReadOutcome::Complete),
            },
        };
        self.has_ended = true;
        self.shared.finish_body(|| end);
        Some(outcome)
    }

    /// Reads at the readers' pace for as long as a new reader could get the whole body. Cancel safe.
    pub async fn read_while_joinable(&mut self) {
        while !self.has_ended && !self.shared.is_full() && self.shared.wait_for_demand().await {
            self.read_chunk().await;
        }
    }

    /// Reads the rest in a task, at the readers' pace and for as long as there are any.
    pub fn spawn_reader(mut self) {
        if self.has_ended {
            return;
        }
        tokio::spawn(async move {
            let shared = Arc::clone(&self.shared);
            while !self.has_ended && shared.wait_for_demand().await {
                shared.release_chunks().await;
                tokio::select! {
                    biased;
                    _ = self.read_chunk() => {}
                    () = shared.wait_until_unread() => return,
                }
            }
        });
    }
}

impl<B> Drop for BodyBuffer<B> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.shared.finish_body(|| {
                BodyEnd::Failed(BoxError::from("the origin timed out or panicked before its body ended").into())
            });
        }
    }
}
