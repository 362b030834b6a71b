//! A response with its full body in memory.

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header};

use crate::http::semantics::{
    conditional::apply_not_modified,
    fields::{format_number, remove_content_digests},
    range::apply_range,
};

/// Cheaper to build and move than a `Response`, so a hit becomes one only when it is polled.
pub(crate) struct BufferedResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl BufferedResponse {
    /// Removes the body, for a response to HEAD.
    pub fn strip_body(&mut self) {
        remove_content_digests(&mut self.headers);
        set_content_length(self.status, &mut self.headers, std::mem::take(&mut self.body).len() as u64);
    }

    /// Evaluates the request's conditional and range headers.
    pub fn apply_conditionals(&mut self, request: &HeaderMap, is_head: bool) {
        if apply_not_modified(request, is_head, &mut self.status, &mut self.headers) {
            self.body = Bytes::new();
        } else {
            apply_range(request, &mut self.status, &mut self.headers, &mut self.body);
        }
    }

    #[inline]
    pub fn into_response<B>(self, build_body: impl FnOnce(Bytes) -> B) -> Response<B> {
        let mut response = Response::new(build_body(self.body));
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}

/// For a response to HEAD, whose length a server cannot take from its body.
pub(crate) fn set_content_length(status: StatusCode, headers: &mut HeaderMap, length: u64) {
    let has_body = !status.is_informational() && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    if has_body && let Ok(entry) = headers.try_entry(header::CONTENT_LENGTH) {
        let _ = entry.or_try_insert_with(|| format_number(length));
    }
}
