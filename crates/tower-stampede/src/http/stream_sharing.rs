//! Serves a waiter from a response whose body the leader's fill is still receiving.

use std::sync::{Arc, atomic::AtomicBool};

use bytes::Buf;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};
use tower::BoxError;

use super::{
    body::ResponseBody,
    entry_builder::evaluate_response,
    origin::Origin,
    request_context::RequestContext,
    response::{cache_status, cached::CachedResponse},
    shared_body::{BodyReader, Refetch},
};
use crate::{
    engine::loader::{EntrySource, LoadResult, Stream},
    model::entry::Entry,
};

/// Returns the response with the headers of `entry` and a reader of `stream`, or `origin` if the start
/// of the body has been dropped.
pub(super) fn subscribe_to_stream<O: Origin>(
    context: &Arc<RequestContext>,
    entry: &Entry<CachedResponse>,
    stream: &Stream,
    origin: Box<O>,
) -> Result<Response<ResponseBody<O::Body>>, Box<O>> {
    let cache_status = cache_status::from_source(EntrySource::Origin);
    let response = context.renderer().render_entry(entry, None, cache_status, Instant::now());
    let (expected, mut origin) = ((response.status, response.headers.get(header::ETAG).cloned()), Some(origin));
    let create_refetch = || Some(create_refetch(Arc::clone(context), origin.take()?, expected));
    let reader = stream.downcast_ref::<BodyReader>().and_then(|placeholder| placeholder.body.subscribe(create_refetch));
    match origin {
        Some(origin) => Err(origin),
        None => Ok(response.into_response(|_| reader.map_or_default(ResponseBody::from_reader))),
    }
}

/// Any reader may use the result, so the second response must be shareable too, and have the `expected` status and `ETag`.
fn create_refetch<O: Origin>(
    context: Arc<RequestContext>,
    origin: Box<O>,
    expected: (StatusCode, Option<HeaderValue>),
) -> Refetch {
    let call_origin = async move {
        let engine = Arc::clone(&context.cache.engine);
        let _permit = engine
            .admission
            .acquire_permit(context.origin_class, &context.route)
            .await
            .ok_or("the origin is overloaded")?;
        engine.counters.count_event(crate::metrics::Event::OriginCall, || context.route.as_str());
        let (started_at, is_deadline_extended) = (Instant::now(), AtomicBool::new(false));
        let called =
            timeout(engine.limits.origin_timeout, origin.call(Some(HeaderMap::new()), &is_deadline_extended)).await?;
        let (head, body) = called.result.or(Err("the second origin call failed"))?.into_parts();
        let is_shareable = matches!(called.disposition, LoadResult::Shareable(()))
            && matches!(evaluate_response(&context, &head, started_at, false), LoadResult::Shareable(_));
        (is_shareable && (head.status, head.headers.get(header::ETAG).cloned()) == expected)
            .ok_or("the second origin call gave a different response")?;
        let body = body.map_frame(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())));
        Ok::<_, BoxError>(body.map_err(Into::into).boxed_unsync())
    };
    // A task, like every origin call, so that no task-local of the reader affects the response.
    Box::new(|| tokio_util::task::AbortOnDropHandle::new(tokio::spawn(call_origin)).map(|joined| joined?).boxed())
}
