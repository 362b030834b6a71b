//! The origin call of an HTTP fill: send the request, evaluate the response and buffer its body.

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use futures_util::FutureExt;
use http::{Response, StatusCode, header, response::Parts};
use http_body::Body;
use tokio::time::{Instant, timeout_at};

use super::{
    body::ResponseBody,
    buffer::{BodyBuffer, ReadOutcome},
    entry_builder::{BodyContent, evaluate_response, split_response},
    extensions::{Tags, has_foreign_extensions},
    origin::{Origin, OriginResponse},
    request_context::RequestContext,
    response::{
        cached::{CachedResponse, MAX_HEADER_LINES},
        revalidation::{build_validators, merge_not_modified},
    },
    semantics::{cacheability::CacheParameters, fields::parse_content_length, freshness::get_retry_after},
    stream_sharing::subscribe_to_stream,
};
use crate::{
    engine::loader::{LoadContext, LoadFailure, LoadResult, Loader, NewEntry, Stream},
    model::entry::{Entry, Value},
    reason::Reason,
};

/// Makes the stream timeout fire before the fill's deadline.
const TIMER_MARGIN: Duration = Duration::from_millis(2);

/// What the request that called the origin gets.
pub(super) enum LeaderOutput<O: Origin> {
    /// The new entry, plus these extensions and per-request headers.
    Entry(Parts),
    /// The uncached response to an unconditional GET.
    Full(Response<ResponseBody<O::Body>>),
    /// The uncached response to the unchanged request.
    Forwarded(Response<ResponseBody<O::Body>>),
    /// Another request's response, whose body is still arriving.
    Streamed(Response<ResponseBody<O::Body>>),
    Error(O::Error),
}

type Loaded<O> = (Option<LeaderOutput<O>>, LoadResult<NewEntry<CachedResponse>>);
type HttpLoadContext<'a, O> = LoadContext<'a, CachedResponse, LeaderOutput<O>>;

pub(super) struct HttpLoader<O> {
    /// Boxed, because a request is large and moves through several futures.
    pub origin: Box<O>,
    pub context: Arc<RequestContext>,
}

impl<O: Origin> Loader for HttpLoader<O> {
    type Value = CachedResponse;
    type Output = LeaderOutput<O>;

    fn release_resources(&mut self) {
        self.origin.release_resources();
    }

    fn subscribe_to_stream(self, entry: &Entry<CachedResponse>, stream: &Stream) -> Result<LeaderOutput<O>, Self> {
        let Self { origin, context } = self;
        subscribe_to_stream(&context, entry, stream, origin)
            .map(LeaderOutput::Streamed)
            .map_err(|origin| Self { origin, context })
    }

    async fn load(self, load: HttpLoadContext<'_, O>) -> Loaded<O> {
        let is_forwarded = load.is_pass_through && O::RECEIVES_REQUEST;
        match call_origin(&self.context, self.origin, load).await {
            (Some(LeaderOutput::Full(response)), result) if is_forwarded => {
                (Some(LeaderOutput::Forwarded(response)), result)
            }
            loaded => loaded,
        }
    }
}

async fn call_origin<O: Origin>(request: &RequestContext, origin: Box<O>, load: HttpLoadContext<'_, O>) -> Loaded<O> {
    if load.previous.as_ref().is_some_and(|entry| entry.state.age(load.started_at) >= entry.state.expiry_age()) {
        request.found_stale.store(true, Ordering::Relaxed);
    }
    let revalidated = load.previous.as_deref().filter(|_| O::RECEIVES_REQUEST && load.can_revalidate);
    let validators = revalidated.map_or_default(build_validators);
    let revalidated = revalidated.filter(|_| !validators.is_empty());
    let OriginResponse { result, disposition } =
        O::call(*origin, (!load.is_pass_through).then_some(validators), load.is_deadline_extended).await;
    let (mut head, body) = match (result, disposition.into_shareable()) {
        (Ok(response), Ok(())) => response.into_parts(),
        (Ok(response), Err(result)) => {
            return (Some(LeaderOutput::Full(response.map(ResponseBody::from_inner))), result);
        }
        (Err(error), result) => {
            return (Some(LeaderOutput::Error(error)), result.err().unwrap_or(LoadResult::Failed(LoadFailure::OPAQUE)));
        }
    };
    if let Some(previous) = revalidated.filter(|_| head.status == StatusCode::NOT_MODIFIED) {
        // A marker replaces an entry that cannot be renewed, so the next request is unconditional.
        let is_confirmed = merge_not_modified(&previous.value, &mut head);
        let result = if is_confirmed {
            evaluate_response(request, &head, load.started_at, false)
        } else {
            LoadResult::HitForMiss(Reason::Status)
        };
        return renew_entry(request, previous, head, result);
    }
    if !head.status.is_success() {
        get_retry_after(&head.headers, SystemTime::now()).map(|delay| load.retry_after.set(delay));
    }
    match evaluate_response(request, &head, load.started_at, has_fallback(request, &load)).into_shareable() {
        // The origin received HEAD, so this response has no body.
        Ok(_) if O::RECEIVES_REQUEST && load.is_pass_through && request.is_head => {
            pass_through(head, ResponseBody::from_inner(body), LoadResult::Uncacheable(Reason::Method))
        }
        Ok(parameters) => buffer_response(request, head, body, parameters, load).await,
        Err(result) => pass_through(head, ResponseBody::from_inner(body), result),
    }
}

/// Whether a stale entry can be served if this call fails.
fn has_fallback<T>(request: &RequestContext, load: &LoadContext<'_, CachedResponse, T>) -> bool {
    let (policy, now) = (&request.policy.0, Instant::now());
    load.previous
        .as_ref()
        .is_some_and(|entry| policy.is_usable_on_error(entry, now, || request.cache.engine.is_purge_log_current(now)))
}

fn pass_through<O: Origin>(
    head: Parts,
    body: ResponseBody<O::Body>,
    result: LoadResult<NewEntry<CachedResponse>>,
) -> Loaded<O> {
    (Some(LeaderOutput::Full(Response::from_parts(head, body))), result)
}

/// Reads the body of a shareable response, which the leader and its waiters can read as it arrives.
async fn buffer_response<O: Origin>(
    request: &RequestContext,
    head: Parts,
    body: O::Body,
    mut parameters: CacheParameters,
    mut load: HttpLoadContext<'_, O>,
) -> Loaded<O> {
    let (settings, max_len) = (&request.cache.settings, request.cache.engine.limits.max_body_bytes);
    let (is_failure, has_fallback) = (parameters.is_failure, has_fallback(request, &load));
    let is_overload = has_fallback || (load.is_refresh && load.previous.is_some());
    let reject_body = |reason| match reason {
        _ if is_failure => LoadResult::Failed(LoadFailure::OPAQUE),
        Reason::Busy => LoadResult::Uncacheable(reason),
        // This body completed in time before, so the origin is overloaded and must not get all the waiters.
        Reason::SlowBody if is_overload => LoadResult::Failed(LoadFailure::Timeout),
        _ => LoadResult::HitForMiss(reason),
    };
    let has_body = head.status != StatusCode::NO_CONTENT && !(request.is_head && body.is_end_stream());
    let expected_len = parse_content_length(&head.headers).filter(|_| has_body).or(body.size_hint().exact());
    // Waiters with a stale entry wait for the outcome, and declared trailers may be specific to the request.
    let mut publish =
        load.publish_partial.filter(|_| !is_failure && !has_fallback && !head.headers.contains_key(header::TRAILER));
    let is_too_large = expected_len.is_some_and(|length| length > max_len as u64);
    if (is_too_large && publish.is_none()) || head.headers.len() > MAX_HEADER_LINES {
        return pass_through(head, ResponseBody::from_inner(body), reject_body(Reason::TooLarge));
    }

    let mut buffer = BodyBuffer::new(body, expected_len, max_len, &settings.buffer_budget);
    let (shared, can_publish) = (Arc::clone(&buffer.shared), publish.is_some());
    let mut publish_stream = |parameters: &CacheParameters| {
        if let Some(publish) = publish.take()
            && let Some(placeholder) = shared.create_placeholder()
        {
            let (entry, _) =
                split_response(request, head.clone(), BodyContent::Arriving(expected_len), parameters.clone());
            publish(entry, Arc::new(placeholder));
        }
    };
    let create_own_response = |head| {
        let body = shared.subscribe(|| None).map_or_default(ResponseBody::from_reader);
        LeaderOutput::Full(Response::from_parts(head, body))
    };
    // A stale entry may replace a failure, and conditionals are evaluated against the full response.
    let can_respond = !is_failure && !request.flags.has_conditionals();
    let (mut has_responded, started_at) = (false, Instant::now());
    let stream_deadline = (started_at + settings.stream_timeout).min(load.deadline - TIMER_MARGIN);
    let outcome = if let Some(outcome) = buffer.read_for_storage().now_or_never() {
        outcome
    } else {
        if can_respond {
            let tags = head.extensions.get::<Tags>().map_or_default(|tags| &tags.0[..]);
            load.respond_early(create_own_response(head.clone()), parameters.lifetime, tags);
            has_responded = true;
        }
        let mut reading = Box::pin(buffer.read_for_storage());
        // A body that arrives in one piece is not published, so its waiters get the complete entry.
        let reading = poll_fn(|cx| {
            let poll = reading.as_mut().poll(cx);
            if poll.is_pending() && !shared.is_empty() {
                publish_stream(&parameters);
            }
            poll
        });
        let outcome = match expected_len {
            Some(_) => reading.await,
            None => timeout_at(stream_deadline, reading).await.unwrap_or(ReadOutcome::Uncacheable(Reason::SlowBody)),
        };
        parameters.add_transfer_time(started_at.elapsed());
        outcome
    };
    // An outer layer will render the body from an extension, which no other request would have.
    let is_placeholder = shared.is_empty()
        && !is_too_large
        && has_foreign_extensions(&head.extensions)
        && !(head.status == StatusCode::NO_CONTENT || head.status.is_redirection());
    let result = match outcome {
        ReadOutcome::Failed => LoadResult::Failed(LoadFailure::OPAQUE),
        ReadOutcome::Uncacheable(reason) if reason.allows_streaming() && can_publish && !is_placeholder => {
            publish_stream(&parameters);
            if can_respond && !request.is_head && !buffer.has_ended() {
                load.respond_early(create_own_response(head.clone()), Err(reason), &[]);
                has_responded = true;
                let _ = Box::pin(timeout_at(stream_deadline, buffer.read_while_joinable())).await;
            }
            reject_body(reason)
        }
        ReadOutcome::Uncacheable(reason) => reject_body(reason),
        ReadOutcome::Complete if is_placeholder => reject_body(Reason::Extension),
        ReadOutcome::Complete if is_failure => {
            let (NewEntry { value, tags, .. }, _) =
                split_response(request, head.clone(), BodyContent::Complete(&shared.clone_chunks()), parameters);
            LoadResult::Failed(LoadFailure::Origin { weight: value.weight(), error: Some(Arc::new(value)), tags })
        }
        ReadOutcome::Complete => {
            let (entry, own_parts) =
                split_response(request, head, BodyContent::Complete(&shared.clone_chunks()), parameters);
            return ((!has_responded).then_some(LeaderOutput::Entry(own_parts)), LoadResult::Shareable(entry));
        }
    };
    let output = (!has_responded).then(|| create_own_response(head));
    buffer.spawn_reader();
    (output, result)
}

/// Builds a new entry from the body of `previous` and the `head` that a 304 has updated.
fn renew_entry<O: Origin>(
    request: &RequestContext,
    previous: &Entry<CachedResponse>,
    head: Parts,
    result: LoadResult<CacheParameters>,
) -> Loaded<O> {
    match result.into_shareable() {
        Ok(parameters) => {
            let (mut entry, own_parts) =
                split_response(request, head, BodyContent::Complete(&[previous.value.body()]), parameters);
            entry.tags.extend_from_slice(&previous.state.metadata.tags);
            (Some(LeaderOutput::Entry(own_parts)), LoadResult::Shareable(NewEntry { is_renewal: true, ..entry }))
        }
        Err(result) => pass_through(head, ResponseBody::from_bytes(previous.value.body()), result),
    }
}
