//! Serves a request that missed through the engine, and converts the result to a response.

use std::sync::{Arc, atomic::Ordering};

use http::{Response, StatusCode, header, response::Parts};
use http_body::Body;
use tower::BoxError;

use super::{
    body::ResponseBody,
    loader::{HttpLoader, LeaderOutput},
    origin::Origin,
    request_context::RequestContext,
    request_directives,
    response::{
        buffered::{BufferedResponse, set_content_length},
        cache_status::{self, append_cache_status},
        cached::CachedResponse,
    },
    semantics::conditional::apply_not_modified,
};
use crate::{
    engine::{
        driver::FetchResult,
        loader::{FlightResult, LoadFailure, LoadResult},
        request::FetchRequest,
    },
    reason::Reason,
};

pub(crate) struct Miss {
    pub(super) request: Box<FetchRequest<Arc<RequestContext>>>,
    /// Memory had nothing under the key.
    pub(super) is_absent: bool,
}

type OriginResult<O> = Result<Response<ResponseBody<<O as Origin>::Body>>, <O as Origin>::Error>;

impl Miss {
    #[cfg(feature = "macros")]
    pub fn add_tags(&mut self, tags: impl IntoIterator<Item = crate::model::tag::TagId>) {
        self.request.tags.extend(tags);
    }

    #[cfg(feature = "axum")]
    pub(super) fn assume_head_handler(&mut self) {
        if let Some(context) = Arc::get_mut(&mut self.request.matcher) {
            context.may_use_head_handler = true;
        }
    }

    pub fn has_range(&self) -> bool {
        self.request.matcher.renderer().has_range()
    }

    /// A fill requests the full response. If that cannot be stored, the request's range is requested
    /// from `range_origin`.
    pub async fn serve<O: Origin>(self, origin: Box<O>, range_origin: Option<Box<O>>) -> OriginResult<O> {
        let context = Arc::clone(&self.request.matcher);
        let mut response = self.fetch_response(&context, origin, range_origin).await?;
        if context.found_stale.load(Ordering::Relaxed) {
            cache_status::report_stale(response.headers_mut());
        }
        Ok(response)
    }

    async fn fetch_response<O: Origin>(
        self,
        context: &Arc<RequestContext>,
        origin: Box<O>,
        range_origin: Option<Box<O>>,
    ) -> OriginResult<O> {
        let respond = |response: BufferedResponse| Ok(response.into());
        if (context.policy.0.from_headers || context.directives.is_some())
            && let Some(response) = Box::pin(request_directives::try_serve(&self.request)).await
        {
            return respond(response);
        }
        let loader = HttpLoader { origin, context: Arc::clone(context) };
        let (output, result) = match self.request.fetch(self.is_absent, loader).await {
            FetchResult::Cached(entry, source) => {
                return respond(context.render_entry(&entry, cache_status::from_source(source)).await);
            }
            FetchResult::Failed { failure, is_collapsed } => {
                return respond(context.render_failure(&failure, is_collapsed));
            }
            FetchResult::Recursive(loader) => {
                return Box::pin(forward_request(context, *loader.origin, Reason::Recursive)).await;
            }
            FetchResult::Streamed(_, output) => (output, None),
            FetchResult::Loaded(output, result) => (output, result),
        };
        let not_stored = result.as_ref().and_then(FlightResult::not_stored);
        let mut response = match output {
            LeaderOutput::Entry(own_parts) => return Ok(render_own_entry(context, result, own_parts).await),
            LeaderOutput::Error(error) => return Err(error),
            LeaderOutput::Streamed(response) => return Ok(response),
            LeaderOutput::Forwarded(response) => response,
            LeaderOutput::Full(response) => match (adapt_to_request(context, response), range_origin.zip(not_stored)) {
                (response, Some((origin, reason))) if may_support_ranges(&response, reason) => {
                    drop(response);
                    return Box::pin(forward_request(context, *origin, reason)).await;
                }
                (response, _) => response,
            },
        };
        if !not_stored.is_some_and(Reason::is_delegation) {
            let cache_status = not_stored.map_or(cache_status::STREAMING, Reason::cache_status);
            append_cache_status(&context.cache.settings, response.headers_mut(), cache_status);
        }
        Ok(response)
    }
}

/// Renders the entry that this request filled, with the headers and extensions that only it gets.
async fn render_own_entry<B>(
    context: &RequestContext,
    result: Option<FlightResult>,
    own_parts: Parts,
) -> Response<ResponseBody<B>> {
    let response = match result {
        Some(FlightResult::Shareable(shared))
            if let Some(entry) = Arc::clone(&shared.entry).downcast::<CachedResponse>() =>
        {
            let stored = if entry.state.is_renewal { cache_status::REVALIDATED } else { cache_status::STORED };
            context.render_entry(&entry, shared.not_stored.map_or(stored, Reason::cache_status)).await
        }
        _ => context.render_failure(&LoadFailure::Panic, false),
    };
    let mut response = Response::from(response);
    response.headers_mut().extend(own_parts.headers);
    (*response.extensions_mut(), *response.version_mut()) = (own_parts.extensions, own_parts.version);
    response
}

/// Sends the request unchanged, outside any fill.
async fn forward_request<O: Origin>(context: &RequestContext, origin: O, reason: Reason) -> OriginResult<O> {
    let forwarded = origin.call(None, &Default::default()).await;
    let mut response = forwarded.result?;
    if !matches!(forwarded.disposition, LoadResult::HitForMiss(Reason::InnerPolicy)) {
        append_cache_status(&context.cache.settings, response.headers_mut(), reason.cache_status());
    }
    Ok(response.map(ResponseBody::from_inner))
}

/// Applies the request's method and conditional headers, which its fill omitted, to an uncached response.
fn adapt_to_request<B: Body<Error: Into<BoxError>>>(
    context: &RequestContext,
    response: Response<ResponseBody<B>>,
) -> Response<ResponseBody<B>> {
    let (mut head, mut body) = response.into_parts();
    if context.flags.has_conditionals()
        && apply_not_modified(&context.headers, context.is_head, &mut head.status, &mut head.headers)
    {
        body = ResponseBody::omitted();
    } else if context.is_head {
        if let Some(length) = body.size_hint().exact() {
            set_content_length(head.status, &mut head.headers, length);
        }
        body = ResponseBody::omitted();
    }
    Response::from_parts(head, body)
}

fn may_support_ranges<B>(response: &Response<B>, not_stored: Reason) -> bool {
    response.status() == StatusCode::OK
        && (matches!(not_stored, Reason::TooLarge | Reason::SlowBody | Reason::Busy | Reason::InnerPolicy)
            || response.headers().get(header::ACCEPT_RANGES).is_some_and(|unit| unit != "none"))
}
