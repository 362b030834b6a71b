//! Response extensions that adjust how one response is cached.

use std::time::Duration;

use http::Extensions;

use crate::model::tag::TagId;

/// Tags one response, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag). Return it as a
/// response part, or insert it as a response extension.
///
/// ```
/// use tower_stampede::Tags;
///
/// async fn product() -> (Tags, &'static str) {
///     (Tags::new(["product:7", "seller:2"]), "a product")
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Tags(pub(crate) Vec<TagId>);

impl Tags {
    /// A response with more than 1,024 tags is not stored.
    pub fn new(tags: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(tags.into_iter().map(|tag| TagId::from_name(tag.as_ref())).collect())
    }
}

/// Keeps one response fresh for at most this long, if that is less than its policy allows. Use it
/// like [`Tags`]. Unlike `Cache-Control`, it is not visible to the client.
///
/// ```
/// use std::time::Duration;
/// use tower_stampede::MaxTtl;
///
/// async fn offer() -> (MaxTtl, &'static str) {
///     (MaxTtl(Duration::from_secs(90)), "ends in 90 seconds")
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct MaxTtl(pub Duration);

/// Prevents one response from being stored or shared with any other request. Use it like [`Tags`].
#[derive(Clone, Copy, Debug)]
pub struct NoStore;

/// Whether a response has extensions other than those of this module.
pub(super) fn has_foreign_extensions(extensions: &Extensions) -> bool {
    let known_count =
        usize::from(extensions.get::<Tags>().is_some()) + usize::from(extensions.get::<MaxTtl>().is_some());
    extensions.len() > known_count
}

#[cfg(feature = "axum")]
mod response_parts {
    use std::convert::Infallible;

    use axum::response::{IntoResponseParts, ResponseParts};

    use super::{MaxTtl, NoStore, Tags};

    /// Adds to the tags that the response already has.
    impl IntoResponseParts for Tags {
        type Error = Infallible;

        fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
            parts.extensions_mut().get_or_insert_default::<Self>().0.extend(self.0);
            Ok(parts)
        }
    }

    /// Of several, the shortest counts.
    impl IntoResponseParts for MaxTtl {
        type Error = Infallible;

        fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
            let current = parts.extensions_mut().get_or_insert(self);
            current.0 = current.0.min(self.0);
            Ok(parts)
        }
    }

    impl IntoResponseParts for NoStore {
        type Error = Infallible;

        fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
            parts.extensions_mut().insert(self);
            Ok(parts)
        }
    }
}
