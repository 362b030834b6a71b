//! The implicit tags of a URL, and the purges that a write to it causes (RFC 9111, section 4.4).

use std::borrow::Cow;

use http::{header, request::Parts};

use super::{
    request::{
        route::get_original_uri,
        url::{get_host, strip_default_port},
    },
    semantics::fields::to_lowercase,
};
use crate::model::tag::{Purge, TagId};

/// The tag of `path` on every host. Percent-encoding is ignored.
pub(crate) fn compute_path_tag(path: &str) -> TagId {
    TagId::from_parts(b'p', &[&decode_path(path)])
}

/// The tag of a decoded `path` on one host, or, without a host, in keys that have none.
fn compute_url_tag(host: Option<&[u8]>, path: &[u8]) -> TagId {
    match host {
        Some(host) => TagId::from_parts(b'u', &[&to_lowercase(strip_default_port(host)), path]),
        None => TagId::from_parts(b'u', &[path]),
    }
}

pub(super) fn compute_url_tags(head: &Parts, includes_host: bool) -> [TagId; 2] {
    let path = get_original_uri(head).path();
    let host = includes_host.then(|| get_host(&head.uri, head.headers.get(header::HOST)));
    [compute_path_tag(path), compute_url_tag(host, &decode_path(path))]
}

pub(super) fn decode_path(path: &str) -> Cow<'_, [u8]> {
    if path.contains('%') { percent_encoding::percent_decode_str(path).into() } else { path.as_bytes().into() }
}

/// The purges that a write to `path` on `host` causes.
pub(super) fn compute_write_purges(host: &[u8], path: &str) -> [Purge; 2] {
    [Some(host), None].map(|host| Purge::hard(compute_url_tag(host, &decode_path(path))))
}
