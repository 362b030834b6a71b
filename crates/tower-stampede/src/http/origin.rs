//! What a miss calls: the inner service, or the body of a `#[cached]` handler.

use std::sync::atomic::AtomicBool;

use http::{HeaderMap, Response};
use http_body::Body;
use tower::BoxError;

use crate::engine::loader::LoadResult;

pub(crate) trait Origin: Send + Sized + 'static {
    type Body: Body<Error: Into<BoxError>> + Send + 'static;
    type Error: Send + 'static;

    /// Whether the origin receives the request's method and headers, and so the changes that `call` makes to them.
    const RECEIVES_REQUEST: bool;

    /// As `Loader::release_resources`.
    fn release_resources(&mut self) {}

    /// With `validators`, requests the full response by GET with only those conditional headers.
    /// Without, forwards the request unchanged.
    fn call(
        self,
        validators: Option<HeaderMap>,
        is_deadline_extended: &AtomicBool,
    ) -> impl Future<Output = OriginResponse<Self>> + Send;
}

pub(crate) struct OriginResponse<O: Origin> {
    pub result: Result<Response<O::Body>, O::Error>,
    /// `Shareable` if the response is this policy's to evaluate. Otherwise the result of the load.
    pub disposition: LoadResult<()>,
}
