//! The key of a request.

use std::{fmt, hash::Hash, ops::Range};

use http::{HeaderName, HeaderValue, Uri, header, request::Parts};
use serde::Serialize;
use smallvec::SmallVec;

use super::{
    credentials::digest_credentials,
    flags::RequestFlags,
    header_class::ForwardingHeader,
    route::{get_original_uri, get_route_pattern},
};
use crate::{
    http::{
        semantics::fields::{split_members, starts_with_ignoring_case},
        settings::HttpSettings,
    },
    model::key::{KeyBuf, KeySpace, Section},
    policy::{Audience, PolicySettings},
};

/// Decides which requests share an entry, in place of the default key.
///
/// It is implemented for [`RequestKey`](crate::RequestKey), and for closures from the head to an optional
/// string. A closure's key replaces the query and the path's parameters, and works with
/// [`Cache::invalidate_key`](crate::Cache::invalidate_key). The layer adds the scheme, the host, the route
/// (or the path, if there is no route) and the [keyed headers](crate::manual::headers). No key disables a privacy rule.
///
/// ```
/// # use tower_stampede::{Cache, StampedeLayer};
/// let layer = StampedeLayer::new(&Cache::new()).key(|head: &http::request::Parts| {
///     let is_preview = head.headers.contains_key("x-preview");
///     (!is_preview).then(|| head.uri.path().to_owned())
/// });
/// ```
pub trait KeyExtractor: Send + Sync + 'static {
    /// Writes the key, or returns `None` for a request that must not be cached.
    fn write_key(&self, request: &Parts, key: &mut KeyWriter) -> Option<()>;

    /// Whether a write to a URL invalidates only the entry of its own host, instead of those of all hosts.
    fn includes_host(&self) -> bool {
        false
    }

    /// Whether the layer adds the header `name` to the key. It is called only for headers that are
    /// neither credentials nor on the ignored list.
    fn includes_header(&self, _name: &HeaderName) -> bool {
        true
    }
}

impl<F, K> KeyExtractor for F
where
    F: Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    K: AsRef<[u8]>,
{
    fn write_key(&self, request: &Parts, key: &mut KeyWriter) -> Option<()> {
        let name = self(request)?;
        key.field(&name);
        let end = key.buf.as_bytes().len();
        key.name = end.checked_sub(name.as_ref().len()).map(|start| start..end);
        Some(())
    }
}

/// A key being written. Fields are delimited, so `("ab", "c")` and `("a", "bc")` differ.
pub struct KeyWriter {
    pub(crate) buf: KeyBuf,
    pub(crate) flags: RequestFlags,
    /// The bytes of the key that `invalidate_key` matches.
    pub(crate) name: Option<Range<usize>>,
    pub(crate) coverage: UrlCoverage,
}

/// Which parts of the URL a key contains unchanged.
#[derive(Clone, Copy, Default)]
pub(crate) struct UrlCoverage {
    pub host: bool,
    pub path: bool,
    pub query: bool,
}

/// Offset of the byte that records whether the request had `Authorization` under `Policy::from_headers`.
const AUTHORIZED_OFFSET: usize = 1;

/// The key of the same request with `Authorization` added if it has none, and removed otherwise.
pub(crate) fn toggle_authorization(key: &[u8]) -> KeyBuf {
    let mut key = key.to_vec();
    key[AUTHORIZED_OFFSET] ^= 1;
    KeyBuf::from_bytes(&key)
}

impl KeyWriter {
    /// Starts a key with the fields that no extractor may omit. `depth` is the number of enclosing
    /// policies, which must never share a flight with this one.
    #[inline(always)]
    pub(crate) fn new(
        space: KeySpace,
        depth: u8,
        policy: &PolicySettings,
        flags: RequestFlags,
        head: &Parts,
        settings: &HttpSettings,
    ) -> Self {
        let mut buf = KeyBuf::new(space);
        let mode = policy.audience as u8 | u8::from(policy.from_headers) << 2 | u8::from(policy.compress) << 3;
        buf.push_fixed([flags.is_authorized().into(), mode, depth]);
        if policy.audience == Audience::PerUser {
            buf.push_field(digest_credentials(&head.headers, settings).as_bytes());
        }
        Self { buf, flags, name: None, coverage: UrlCoverage::default() }
    }

    /// Appends a field.
    #[inline]
    pub fn field(&mut self, field: impl AsRef<[u8]>) {
        self.buf.push_field(field.as_ref());
    }

    /// Appends a value, or returns `None` if it cannot be serialized.
    ///
    /// `Hash` covers the fields that serde skips. `Serialize` adds the names of fields and variants,
    /// which keep their meaning when another release of the program reorders them.
    pub fn value(&mut self, value: &(impl Hash + Serialize + ?Sized)) -> Option<()> {
        self.buf.push_value(value)?;
        self.buf.push_hash_input(value);
        Some(())
    }

    /// Keeps hosts and routes apart in a key from an extractor that wrote no URL.
    pub(crate) fn complete_custom_key(&mut self, head: &Parts, host: Option<&HeaderValue>) {
        if self.coverage.path {
            return;
        }
        self.buf.begin_section(Section::Url);
        self.write_origin(head, host);
        // A wildcard may match a whole router.
        match get_route_pattern(head).filter(|route| !route.contains("{*")) {
            Some(route) => {
                self.buf.push_marked_field(route.as_bytes());
                self.coverage.path = !route.contains('{');
                write_nested_parameters(&mut self.buf, head);
            }
            None => self.write_target(head, false),
        }
    }

    /// Appends the forwarding headers that change the path, for a key without [`write_origin`](Self::write_origin).
    pub(super) fn write_path_overrides(&mut self, head: &Parts) {
        if self.flags.is_forwarded() {
            write_forwarding_headers(&mut self.buf, head, |class| {
                matches!(class, ForwardingHeader::Prefix | ForwardingHeader::Override)
            });
        }
    }

    /// Appends the scheme and host, as this server and any proxy in front of it saw them.
    #[inline(always)]
    pub(crate) fn write_origin(&mut self, head: &Parts, host: Option<&HeaderValue>) {
        self.coverage.host = true;
        let key = &mut self.buf;
        let (authority, host) =
            (head.uri.authority().map(|it| it.as_str().as_bytes()), host.map(HeaderValue::as_bytes));
        // HTTP/2 names the scheme and host in the URI, HTTP/1 only the host, in a header.
        key.push_optional_field(head.uri.scheme_str().filter(|&scheme| scheme != "http").map(str::as_bytes));
        // Even port 80 stays: over TLS it is not the default, and would end up in the page's links.
        key.push_lowercase_field(authority.or(host).unwrap_or_default());
        if let (Some(authority), Some(host)) = (authority, host)
            && !authority.eq_ignore_ascii_case(host)
        {
            key.push_lowercase_field(host);
        }
        key.push_absent();
        if self.flags.is_forwarded() {
            write_forwarding_headers(key, head, |_| true);
        }
        key.push_absent();
    }

    /// Appends the URL that the client asked for, and the one this service sees if a router or a
    /// rewrite has changed it, and the route.
    #[inline(always)]
    pub(crate) fn write_target(&mut self, head: &Parts, with_query: bool) {
        let (original, current) = (get_target(get_original_uri(head), with_query), get_target(&head.uri, with_query));
        (self.coverage.path, self.coverage.query) = (true, with_query);
        self.buf.push_field(original);
        self.buf.push_optional_field((!std::ptr::eq(current, original) && current != original).then_some(current));
        // Another router on this cache must not answer for a route that it does not have.
        get_route_pattern(head).inspect(|route| self.buf.push_marked_field(route.as_bytes()));
        write_nested_parameters(&mut self.buf, head);
    }
}

impl fmt::Debug for KeyWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyWriter").finish_non_exhaustive()
    }
}

#[inline]
fn get_target(uri: &Uri, with_query: bool) -> &[u8] {
    match uri.path_and_query() {
        Some(both) if with_query => both.as_str().as_bytes(),
        _ => uri.path().as_bytes(),
    }
}

/// A parameter that a rewrite added to the path, and that `nest` removed again, is in neither URL.
#[inline]
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
fn write_nested_parameters(key: &mut KeyBuf, head: &Parts) {
    #[cfg(feature = "axum")]
    if head.extensions.get::<axum::extract::NestedPath>().is_some_and(|prefix| prefix.as_str().contains('{')) {
        write_path_parameters(key, head);
    }
}

#[cfg(feature = "axum")]
fn write_path_parameters(key: &mut KeyBuf, head: &Parts) {
    use axum::extract::{FromRequestParts, RawPathParams};
    use futures_util::FutureExt;

    let mut copy = http::Request::new(()).into_parts().0;
    copy.extensions = head.extensions.clone();
    let parameters = RawPathParams::from_request_parts(&mut copy, &()).now_or_never().and_then(Result::ok);
    // No route is empty, so this keeps a parameter from passing for one.
    key.push_marked_field(b"");
    parameters.iter().flatten().for_each(|(_, value)| key.push_marked_field(value.as_bytes()));
}

fn write_forwarding_headers(key: &mut KeyBuf, head: &Parts, is_included: fn(ForwardingHeader) -> bool) {
    let has_two_hosts =
        || head.headers.len() > head.headers.keys_len() && head.headers.get_all(header::HOST).iter().nth(1).is_some();
    let mut lines = SmallVec::<_, 8>::new();
    for (name, line) in &head.headers {
        let class = if name == header::HOST {
            has_two_hosts().then_some(ForwardingHeader::PlainHost)
        } else {
            ForwardingHeader::from_name(name.as_str())
        };
        if let Some(class) = class.filter(|&class| is_included(class)) {
            lines.push((class, name.as_str(), line.as_bytes()));
        }
    }
    lines.sort_by_key(|&(class, name, _)| (class, name));
    for &(class, name, line) in &lines {
        match class {
            ForwardingHeader::Standard => write_forwarded_line(key, line),
            ForwardingHeader::Override => {
                key.push_fixed([1, class as u8]);
                [name.as_bytes(), line].into_iter().for_each(|field| key.push_field(field));
            }
            _ => split_members(line, b',').for_each(|member| {
                key.push_fixed([1, class as u8]);
                if class == ForwardingHeader::Prefix {
                    key.push_field(member)
                } else {
                    key.push_lowercase_field(member)
                }
            }),
        }
    }
}

/// Appends a line of `Forwarded`.
fn write_forwarded_line(key: &mut KeyBuf, line: &[u8]) {
    // The client's address would give each client an entry of its own.
    let is_client_address =
        |pair: &[u8]| starts_with_ignoring_case(pair, "for=") || starts_with_ignoring_case(pair, "by=");
    // Split without regard to quotes, so that no host can hide from the key inside one.
    for hop in line.split(|&byte| byte == b',') {
        key.push_field(b"hop");
        let pairs = hop.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
        for pair in pairs.filter(|pair| !is_client_address(pair)) {
            key.push_fixed([1, u8::MAX]);
            key.push_lowercase_field(pair);
        }
    }
}
