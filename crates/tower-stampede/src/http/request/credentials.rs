//! A request's credentials as part of a key.

use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;

use super::header_class::{AUTHORIZATION, OTHER_CREDENTIALS, classify_header};
use crate::http::settings::HttpSettings;

/// The cookies of a request, from all its `Cookie` lines.
pub(crate) fn list_cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'))
        .map(<[u8]>::trim_ascii)
        .filter(|cookie| !cookie.is_empty())
}

/// A digest of all the credentials of a request.
pub(crate) fn digest_credentials(headers: &HeaderMap, settings: &HttpSettings) -> blake3::Hash {
    let is_credential = |&(name, value): &(&HeaderName, &HeaderValue)| {
        classify_header(name, value, settings) & (AUTHORIZATION | OTHER_CREDENTIALS) != 0 && name != header::COOKIE
    };
    let others = headers.iter().filter(is_credential).map(|(name, value)| (name.as_str(), value.as_bytes()));
    let mut credentials: SmallVec<_, 8> =
        others.chain(list_cookies(headers).map(|cookie| ("cookie", cookie))).collect();
    // Stable, because the order of two values under one name may decide which one counts.
    credentials.sort_by_key(|&(name, _)| name);
    let mut hasher = blake3::Hasher::new();
    for (name, value) in credentials {
        // No header name or value contains a line feed.
        hasher.update(name.as_bytes()).update(b"\n").update(value).update(b"\n");
    }
    hasher.finalize()
}
