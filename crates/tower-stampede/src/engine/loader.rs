//! The origin call that an interface provides, and its result.

use std::{
    any::Any,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use tokio::{sync::oneshot, time::Instant};

use super::fill_context::FillContext;
use crate::{
    model::{
        entry::{AnyEntry, Entry, Value},
        freshness::Lifetime,
        tag::TagId,
    },
    reason::Reason,
};

/// One request's call to its origin.
pub(crate) trait Loader: Send + Sized + 'static {
    type Value: Value;
    /// The part of the result that only the calling request gets.
    type Output: Send + 'static;

    /// Called before the request waits, to release scarce resources such as pooled connections.
    fn release_resources(&mut self) {}

    /// Serves the request from another request's call, whose loader has published `entry` and `stream`.
    /// Returns the loader if the start of the stream is gone.
    fn subscribe_to_stream(self, _entry: &Entry<Self::Value>, _stream: &Stream) -> Result<Self::Output, Self> {
        Err(self)
    }

    /// Calls the origin. The output is `None` if it was sent with [`LoadContext::respond_early`].
    fn load(
        self,
        context: LoadContext<'_, Self::Value, Self::Output>,
    ) -> impl Future<Output = (Option<Self::Output>, LoadResult<NewEntry<Self::Value>>)> + Send;
}

/// The part of a value that is still arriving, in a type that only its loader knows.
pub(crate) type Stream = Arc<dyn Any + Send + Sync>;

/// Carries the loader's output, and the flight's result unless the output is early, to the calling request.
pub(super) type OutputSender<T> = oneshot::Sender<(Option<T>, Option<FlightResult>)>;

/// The parameters of one origin call.
pub(crate) struct LoadContext<'a, V, T> {
    /// The entry that this call replaces.
    pub previous: Option<Arc<Entry<V>>>,
    /// Whether the origin may confirm `previous`. It may not if this node could have missed a purge of it.
    pub can_revalidate: bool,
    /// The call bypasses coalescing and has no entry to replace, so its result is probably uncacheable.
    pub is_pass_through: bool,
    pub is_refresh: bool,
    pub started_at: Instant,
    pub deadline: Instant,
    /// Set by the loader when the call enters another fetch, which has its own deadline and may then
    /// serve a stale entry. The deadline is extended to cover both attempts of that fetch.
    pub is_deadline_extended: &'a AtomicBool,
    /// Set by the loader if the origin asks for a delay before the next call.
    pub retry_after: &'a OnceLock<Duration>,
    /// Offers waiters a value that is still arriving. `None` if the call is not coalesced.
    pub publish_partial: Option<&'a (dyn Fn(NewEntry<V>, Stream) + Sync)>,
    pub(super) context: &'a FillContext,
    pub(super) output_sender: &'a mut Option<OutputSender<T>>,
}

impl<V, T> LoadContext<'_, V, T> {
    /// Responds to the calling request while the rest of the result is still arriving.
    /// `lifetime` and `tags` are those that the result will have if it completes.
    pub fn respond_early(&mut self, output: T, lifetime: Result<Lifetime, Reason>, tags: &[TagId]) {
        // An enclosing fill may complete before this one does.
        if let Some(mut parts) = self.context.parent.as_ref().map(|parent| parent.parts.lock()) {
            parts.merge_from(&self.context.parts.lock());
            parts.add_tags(tags.iter().copied());
            parts.add_expiry(lifetime.ok().map(|lifetime| Instant::now() + lifetime.fresh));
        }
        self.output_sender
            .take()
            .map(|sender| sender.send((Some(output), lifetime.err().map(LoadResult::Uncacheable))));
    }
}

/// Who may use the result of an origin call. `T` changes as the result moves towards the waiters.
#[derive(Clone)]
pub(crate) enum LoadResult<T> {
    Shareable(T),
    /// Only for the calling request. Waiters call the origin themselves.
    Uncacheable(Reason),
    /// As `Uncacheable`, and later results probably are too, so later requests bypass coalescing.
    HitForMiss(Reason),
    Failed(LoadFailure),
    /// The origin was not called. A waiter becomes the leader of a new flight.
    Abandoned,
}

impl<T> LoadResult<T> {
    /// Returns the shareable payload, or else this result with another payload type.
    pub fn into_shareable<U>(self) -> Result<T, LoadResult<U>> {
        match self {
            Self::Shareable(payload) => Ok(payload),
            Self::Uncacheable(reason) => Err(LoadResult::Uncacheable(reason)),
            Self::HitForMiss(reason) => Err(LoadResult::HitForMiss(reason)),
            Self::Failed(failure) => Err(LoadResult::Failed(failure)),
            Self::Abandoned => Err(LoadResult::Abandoned),
        }
    }
}

/// A value that the origin returned.
pub(crate) struct NewEntry<V> {
    pub value: V,
    /// `Err` if the value is shared with the current waiters but not stored.
    pub lifetime: Result<Lifetime, Reason>,
    pub tags: Vec<TagId>,
    /// The value comes from the previous entry, and so from an earlier origin call.
    pub is_renewal: bool,
}

/// The entry with which a flight completed.
#[derive(Clone)]
pub(crate) struct SharedEntry {
    pub entry: Arc<dyn AnyEntry>,
    pub source: EntrySource,
    /// No purge up to this generation applies to the entry.
    pub valid_generation: u64,
    pub not_stored: Option<Reason>,
}

pub(crate) type FlightResult = LoadResult<SharedEntry>;

impl FlightResult {
    /// Why nothing was stored, if so.
    pub fn not_stored(&self) -> Option<Reason> {
        match self {
            Self::Shareable(shared) => shared.not_stored,
            Self::Uncacheable(reason) | Self::HitForMiss(reason) => Some(*reason),
            Self::Abandoned | Self::Failed(LoadFailure::Rejected(_)) => Some(Reason::Status),
            Self::Failed(LoadFailure::Overloaded) => Some(Reason::Overloaded),
            Self::Failed(_) => Some(Reason::OriginError),
        }
    }
}

/// Where a request got an entry that it did not load itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntrySource {
    Memory,
    Remote,
    /// An origin call, on this node or another, that completed while the request waited.
    Origin,
    StaleWhileRevalidate,
    StaleIfError,
}

#[derive(Clone)]
pub(crate) enum LoadFailure {
    /// The origin failed. `error` is what waiters may see, and `tags` are the tags that it declared.
    Origin {
        error: Option<Arc<dyn Any + Send + Sync>>,
        tags: Vec<TagId>,
        /// Heap bytes that `error` holds.
        weight: usize,
    },
    /// The origin rejected a request that may itself be invalid.
    Rejected(Rejection),
    Panic,
    Timeout,
    /// The origin was not called, because the call got no permit.
    Overloaded,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rejection {
    Invalid,
    /// The origin denied access to the resource.
    Denied,
    /// The origin asked for fewer requests, from this client or from all.
    Throttled,
    /// As `Throttled`, and the key's previous call failed too, so a stale entry is served if there is one.
    ThrottledAgain,
}

impl LoadFailure {
    /// An origin failure of which waiters see no details.
    pub const OPAQUE: Self = Self::Origin { error: None, tags: Vec::new(), weight: 0 };

    /// Whether a stale entry may be served in place of this failure.
    pub fn allows_stale(&self) -> bool {
        !matches!(self, Self::Rejected(rejection) if *rejection != Rejection::ThrottledAgain)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Origin { .. } => "error",
            Self::Rejected(_) => "rejected",
            Self::Panic => "panic",
            Self::Timeout => "timeout",
            Self::Overloaded => "overloaded",
        }
    }
}
