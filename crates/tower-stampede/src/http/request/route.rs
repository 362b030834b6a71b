//! What an axum router has recorded about a request.

use http::{Uri, request::Parts};

use crate::metrics::Route;

/// The route label of a request that no router has matched.
const UNMATCHED: &str = "(unmatched)";

/// The URI before any nested router removed its prefix.
#[inline]
pub(crate) fn get_original_uri(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(original) = head.extensions.get::<axum::extract::OriginalUri>() {
        return &original.0;
    }
    &head.uri
}

/// The pattern of the request's route. A layer around a whole router sees none.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn get_route_pattern(head: &Parts) -> Option<&str> {
    cfg_select! {
        feature = "axum" => head.extensions.get().map(axum::extract::MatchedPath::as_str),
        _ => None,
    }
}

/// Whether a router has dispatched the request, to a route or a fallback.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn is_inside_router(head: &Parts) -> bool {
    cfg_select! {
        feature = "axum" => head.extensions.get::<axum::extract::OriginalUri>().is_some(),
        _ => false,
    }
}

pub(crate) fn get_route_label(head: &Parts) -> &str {
    get_route_pattern(head).unwrap_or(UNMATCHED)
}

/// As [`get_route_label`], in a form that outlives the request.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn clone_route(head: &Parts) -> Route {
    #[cfg(feature = "axum")]
    if let Some(pattern) = head.extensions.get().cloned() {
        return Route::Matched(pattern);
    }
    Route::Static(UNMATCHED)
}
