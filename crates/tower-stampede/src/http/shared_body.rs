//! A body that one writer receives from the origin while any number of readers send it to their clients.
//!
//! The body is kept from its start for as long as it fits in the window. After that the oldest chunk
//! is dropped once every reader has it. A reader that delays this is evicted, and then gets the rest
//! of its body from an origin call of its own.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tower::BoxError;

use crate::memory::budget::Reservation;

/// Bytes per buffered chunk beyond its data.
const CHUNK_OVERHEAD: usize = 96;

/// A body that is not being stored is read at most this far ahead of its fastest reader.
const READ_AHEAD_BYTES: u64 = 64 << 10;

/// A reader is evicted once it has blocked faster readers for this long in total.
const MAX_STALL: Duration = Duration::from_millis(250);

pub(super) type BoxedBody = UnsyncBoxBody<Bytes, BoxError>;

/// Requests the response again, and returns its body.
pub(super) type Refetch = Box<dyn FnOnce() -> BoxFuture<'static, Result<BoxedBody, BoxError>> + Send>;

/// How the origin's body ended.
#[derive(Clone)]
pub(super) enum BodyEnd {
    Complete,
    Trailers(Box<HeaderMap>),
    Failed(Arc<dyn std::error::Error + Send + Sync>),
}

/// What an evicted reader needs in order to continue with another copy of the body.
pub(super) struct Eviction {
    /// The length and digest of the bytes that the reader has already sent.
    pub sent_len: u64,
    pub sent_digest: blake3::Hash,
    pub refetch: Option<Refetch>,
}

struct ReaderState {
    /// The index of the next chunk, and the offset of its first byte.
    next_index: u64,
    offset: u64,
    waker: Option<Waker>,
    stall_time: Duration,
    /// It keeps the start of the body for readers that have yet to subscribe, and reads nothing.
    is_placeholder: bool,
}

#[derive(Default)]
struct BodyState {
    chunks: VecDeque<Bytes>,
    /// The index of `chunks[0]`.
    first_index: u64,
    total_len: u64,
    /// Covers the dropped chunks. It is not needed, and not updated, while no waiter can refetch.
    dropped_hasher: Option<Box<blake3::Hasher>>,
    /// The bytes of `chunks` that are not covered by the reservation.
    unreserved: usize,
    end: Option<BodyEnd>,
    readers: HashMap<u64, ReaderState>,
    evicted: HashMap<u64, (u64, blake3::Hash)>,
    next_reader_id: u64,
    /// Each reader but the first adds one, and the fastest is never evicted, so there is one per eviction.
    refetches: Vec<Refetch>,
}

pub(crate) struct SharedBody {
    state: Mutex<BodyState>,
    /// Wakes the writer when a reader advances or leaves.
    reader_progress: Notify,
    reservation: Reservation,
    window_bytes: usize,
    pub(super) expected_len: Option<u64>,
}

impl SharedBody {
    pub(super) fn new(expected_len: Option<u64>, window_bytes: usize, reservation: Reservation) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            reader_progress: Notify::new(),
            reservation,
            window_bytes,
            expected_len,
        })
    }

    /// Returns `false` if the chunk exceeds the buffer budget. It is added regardless.
    pub(super) fn push_chunk(&self, chunk: Bytes) -> bool {
        let (mut state, weight) = (self.state.lock(), chunk.len() + CHUNK_OVERHEAD);
        let is_reserved = self.reservation.try_grow(weight);
        state.unreserved += if is_reserved { 0 } else { weight };
        state.total_len += chunk.len() as u64;
        state.chunks.push_back(chunk);
        wake_readers(state);
        is_reserved
    }

    /// Only the first end counts.
    pub(super) fn finish_body(&self, end: impl FnOnce() -> BodyEnd) {
        let mut state = self.state.lock();
        state.end.get_or_insert_with(end);
        wake_readers(state);
    }

    pub(super) fn clone_chunks(&self) -> smallvec::SmallVec<Bytes, 1> {
        self.state.lock().chunks.iter().cloned().collect()
    }

    fn is_over_capacity(&self, state: &BodyState) -> bool {
        state.chunks.len() > 1 && (state.unreserved > 0 || self.reservation.amount() > self.window_bytes)
    }

    /// Whether reading on would require dropping the start of the body.
    pub(super) fn is_full(&self) -> bool {
        self.is_over_capacity(&self.state.lock())
    }

    /// Waits until the fastest reader needs another chunk. Returns `false` if no reader is left.
    pub(super) async fn wait_for_demand(&self) -> bool {
        loop {
            {
                let state = self.state.lock();
                let fastest = state.readers.values().filter(|it| !it.is_placeholder).map(|it| it.offset).max();
                if state.readers.is_empty() || fastest.is_some_and(|offset| offset + READ_AHEAD_BYTES > state.total_len)
                {
                    return !state.readers.is_empty();
                }
            }
            self.reader_progress.notified().await;
        }
    }

    pub(super) async fn wait_until_unread(&self) {
        while !self.state.lock().readers.is_empty() {
            self.reader_progress.notified().await;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().total_len == 0
    }

    /// Drops the chunks that every reader has, and then waits for or evicts slow readers until the rest fits.
    pub(super) async fn release_chunks(&self) {
        let mut blocked_at = None::<Instant>;
        loop {
            {
                let mut state = self.state.lock();
                if let Some(blocked_at) = blocked_at.take() {
                    state.charge_stall(blocked_at.elapsed());
                }
                self.drop_read_chunks(&mut state);
                if !self.is_over_capacity(&state) {
                    return;
                }
                let is_blocking_others = state.readers.values().any(|it| it.next_index + 1 >= state.end_index());
                blocked_at = is_blocking_others.then(Instant::now);
            }
            match blocked_at {
                Some(_) => _ = timeout(MAX_STALL, self.reader_progress.notified()).await,
                None => self.reader_progress.notified().await,
            }
        }
    }

    fn drop_read_chunks(&self, state: &mut BodyState) {
        let slowest = state.readers.values().map(|reader| reader.next_index).min().unwrap_or(u64::MAX);
        while state.first_index < slowest
            && let Some(chunk) = state.chunks.pop_front()
        {
            state.first_index += 1;
            if !state.refetches.is_empty() {
                state.dropped_hasher.get_or_insert_default().update(&chunk);
            }
            let (weight, unreserved) = (chunk.len() + CHUNK_OVERHEAD, state.unreserved);
            state.unreserved = unreserved.saturating_sub(weight);
            self.reservation.shrink(weight.saturating_sub(unreserved));
        }
    }

    /// Returns a reader from the start of the body, unless that has been dropped.
    pub(super) fn subscribe(self: &Arc<Self>, create_refetch: impl FnOnce() -> Option<Refetch>) -> Option<BodyReader> {
        let mut state = self.state.lock();
        (state.first_index == 0).then_some(())?;
        let id = state.next_reader_id;
        state.next_reader_id += 1;
        let reader =
            ReaderState { next_index: 0, offset: 0, waker: None, stall_time: Duration::ZERO, is_placeholder: false };
        state.readers.insert(id, reader);
        let refetch = create_refetch();
        let is_waiter = refetch.is_some();
        state.refetches.extend(refetch);
        self.reader_progress.notify_one();
        Some(BodyReader { body: Arc::clone(self), id, is_waiter })
    }

    /// Returns a reader that only keeps the start of the body available.
    pub(super) fn create_placeholder(self: &Arc<Self>) -> Option<BodyReader> {
        let placeholder = self.subscribe(|| None)?;
        self.state.lock().readers.get_mut(&placeholder.id)?.is_placeholder = true;
        Some(placeholder)
    }
}

impl BodyState {
    fn end_index(&self) -> u64 {
        self.first_index + self.chunks.len() as u64
    }

    /// Charges `elapsed` to the readers that need the oldest chunk, and evicts those beyond [`MAX_STALL`].
    fn charge_stall(&mut self, elapsed: Duration) {
        let is_slowest = |reader: &ReaderState| reader.next_index == self.first_index;
        if self.readers.values().all(is_slowest) {
            return;
        }
        let evicted = self.readers.extract_if(|_, reader| {
            reader.stall_time += if is_slowest(reader) { elapsed } else { Duration::ZERO };
            is_slowest(reader) && reader.stall_time >= MAX_STALL
        });
        for (id, reader) in evicted {
            let digest = self.dropped_hasher.as_ref().map_or_else(|| blake3::hash(b""), |hasher| hasher.finalize());
            self.evicted.insert(id, (reader.offset, digest));
        }
    }
}

fn wake_readers(mut state: MutexGuard<'_, BodyState>) {
    let wakers: smallvec::SmallVec<_, 2> =
        state.readers.values_mut().filter_map(|reader| reader.waker.take()).collect();
    drop(state);
    wakers.into_iter().for_each(Waker::wake);
}

pub(crate) struct BodyReader {
    pub(super) body: Arc<SharedBody>,
    id: u64,
    /// The body comes from another request's origin call.
    is_waiter: bool,
}

pub(super) enum ReadEvent {
    Frame(Frame<Bytes>),
    End(BodyEnd),
    Evicted(Eviction),
}

impl BodyReader {
    pub(super) fn poll_event(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<ReadEvent> {
        let state = &mut *self.body.state.lock();
        let Some(reader) = state.readers.get_mut(&self.id) else {
            let (sent_len, sent_digest) = state.evicted.remove(&self.id).unwrap_or((0, blake3::hash(b"")));
            return Poll::Ready(ReadEvent::Evicted(Eviction { sent_len, sent_digest, refetch: state.refetches.pop() }));
        };
        if let Some(chunk) = state.chunks.get((reader.next_index - state.first_index) as usize) {
            (reader.next_index, reader.offset) = (reader.next_index + 1, reader.offset + chunk.len() as u64);
            self.body.reader_progress.notify_one();
            return Poll::Ready(ReadEvent::Frame(Frame::data(chunk.clone())));
        }
        // Trailers may be specific to their request, so a waiter gets those of a call of its own.
        if self.is_waiter && matches!(state.end, Some(BodyEnd::Trailers(_))) {
            let mut hasher = state.dropped_hasher.clone().unwrap_or_default();
            state.chunks.iter().for_each(|chunk| _ = hasher.update(chunk));
            let (sent_len, sent_digest) = (state.total_len, hasher.finalize());
            return Poll::Ready(ReadEvent::Evicted(Eviction { sent_len, sent_digest, refetch: state.refetches.pop() }));
        }
        if state.end.is_none() {
            reader.waker = Some(cx.waker().clone());
        }
        state.end.clone().map_or(Poll::Pending, |end| Poll::Ready(ReadEvent::End(end)))
    }
}

impl Drop for BodyReader {
    fn drop(&mut self) {
        self.body.state.lock().readers.remove(&self.id);
        self.body.reader_progress.notify_one();
    }
}
