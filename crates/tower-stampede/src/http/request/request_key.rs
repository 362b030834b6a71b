//! The default key, with adjustments.

use std::{fmt, hash::Hash, sync::Arc};

use http::{HeaderName, header, request::Parts};
use serde::Serialize;
use smallvec::SmallVec;

use super::{
    credentials::list_cookies,
    ignored_headers::is_ignored_header,
    key::{KeyExtractor, KeyWriter},
    route::get_original_uri,
};
use crate::http::{name_patterns::NamePatterns, semantics::fields::split_members};

type WriteExtension = dyn Fn(&Parts, &mut KeyWriter) -> Option<()> + Send + Sync;

/// The default key (scheme, host, full path, query, route and [keyed headers](crate::manual::headers)), with
/// parts removed or added.
///
/// ```
/// use tower_stampede::{Cache, RequestKey, StampedeLayer};
///
/// let key = RequestKey::new()
///     .ignore_query(["utm_*", "gclid"])
///     .sort_query()
///     .ignore_headers(["accept-language", "x-acme-*"]);
/// let layer = StampedeLayer::new(&Cache::new()).key(key);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct RequestKey {
    ignored_parameters: NamePatterns,
    allowed_parameters: Option<NamePatterns>,
    ignored_headers: NamePatterns,
    allowed_headers: Option<NamePatterns>,
    sorts_query: bool,
    without_host: bool,
    headers: Vec<HeaderName>,
    cookies: Vec<String>,
    extensions: Vec<Arc<WriteExtension>>,
}

impl RequestKey {
    /// The default key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Excludes these query parameters. A name that ends in `*` is a prefix.
    pub fn ignore_query(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.ignored_parameters.add_patterns(names);
        self
    }

    /// Excludes all other query parameters. A name that ends in `*` is a prefix.
    pub fn only_query(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.allowed_parameters.get_or_insert_default().add_patterns(names);
        self
    }

    /// Makes the order of query parameters irrelevant. Values of one name keep their order.
    pub fn sort_query(self) -> Self {
        Self { sorts_query: true, ..self }
    }

    /// Lets all hosts and schemes share entries.
    pub fn without_host(self) -> Self {
        Self { without_host: true, ..self }
    }

    /// Excludes these request headers. Case is ignored, and a name that ends in `*` is a prefix, so
    /// `["*"]` gives one entry per URL. The response's `Vary` still applies.
    pub fn ignore_headers(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.ignored_headers.add_header_patterns(names);
        self
    }

    /// Includes these request headers and excludes all others. Names are matched as in
    /// [`ignore_headers`](Self::ignore_headers), but a prefix adds no header from the ignored list.
    pub fn only_headers(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names: Vec<_> = names.into_iter().collect();
        self.allowed_headers.get_or_insert_default().add_header_patterns(&names);
        let exact_names = names.iter().filter_map(|name| name.as_ref().trim().parse::<HeaderName>().ok());
        self.headers.extend(exact_names.filter(|name| is_ignored_header(name.as_str())));
        self
    }

    /// Adds a request header, such as one from the ignored list.
    pub fn header(mut self, name: HeaderName) -> Self {
        self.headers.push(name);
        self
    }

    /// Adds one cookie. Requests with cookies still bypass unless the policy is
    /// [`public`](crate::Policy::public), which then says that no other cookie matters.
    pub fn cookie(mut self, name: impl Into<String>) -> Self {
        self.cookies.push(name.into());
        self
    }

    /// Adds a request extension, such as the tenant that an outer layer has resolved. A request
    /// without it is not cached.
    pub fn extension<T: Hash + Serialize + Send + Sync + 'static>(mut self) -> Self {
        self.extensions.push(Arc::new(|head, key| key.value(head.extensions.get::<T>()?)));
        self
    }

    fn write_query(&self, query: Option<&str>, key: &mut KeyWriter) {
        // Names are compared as the handler will decode them. Values stay as they were sent.
        let decode_name = |pair| form_urlencoded::parse(str::as_bytes(pair)).next().map(|(name, _)| (name, pair));
        let mut pairs: SmallVec<_, 16> = (query.unwrap_or_default().split('&').filter_map(decode_name))
            .filter(|(name, _)| {
                !self.ignored_parameters.matches(name)
                    && self.allowed_parameters.as_ref().is_none_or(|allowed| allowed.matches(name))
            })
            .collect();
        if self.sorts_query {
            pairs.sort_by(|a, b| a.0.cmp(&b.0));
        }
        pairs.iter().for_each(|(_, pair)| key.field(pair));
        key.buf.push_absent();
    }
}

impl KeyExtractor for RequestKey {
    fn write_key(&self, head: &Parts, key: &mut KeyWriter) -> Option<()> {
        // Keeps these keys apart from a closure's, which start with a field.
        key.buf.push_absent();
        key.buf.push_fixed([self.without_host.into()]);
        if self.without_host {
            key.write_path_overrides(head);
        } else {
            key.write_origin(head, head.headers.get(header::HOST));
        }
        let filters_query =
            self.sorts_query || self.allowed_parameters.is_some() || !self.ignored_parameters.is_empty();
        key.write_target(head, !filters_query);
        if filters_query {
            self.write_query(head.uri.query(), key);
            if get_original_uri(head).query() != head.uri.query() {
                self.write_query(get_original_uri(head).query(), key);
            }
        }
        key.buf.push_absent();
        for name in &self.headers {
            key.field(name);
            key.buf.push_fixed([head.headers.contains_key(name).into()]);
            head.headers
                .get_all(name)
                .iter()
                .flat_map(|line| split_members(line.as_bytes(), b','))
                .for_each(|member| key.field(member));
            key.buf.push_absent();
        }
        for name in &self.cookies {
            key.field(name);
            // Servers differ on spaces and escapes in a name, so every spelling counts.
            let is_named = |cookie: &&[u8]| {
                let raw_name = cookie.split(|&byte| byte == b'=').next().unwrap_or_default().trim_ascii();
                percent_encoding::percent_decode(raw_name).eq(percent_encoding::percent_decode_str(name))
            };
            list_cookies(&head.headers).filter(is_named).for_each(|cookie| key.field(cookie));
            key.buf.push_absent();
        }
        self.extensions.iter().try_for_each(|write| write(head, key))
    }

    fn includes_host(&self) -> bool {
        !self.without_host
    }

    /// `write_key` has already written `self.headers`.
    fn includes_header(&self, name: &HeaderName) -> bool {
        !self.headers.contains(name)
            && !self.ignored_headers.matches(name.as_str())
            && self.allowed_headers.as_ref().is_none_or(|allowed| allowed.matches(name.as_str()))
    }
}

impl fmt::Debug for RequestKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestKey")
            .field("headers", &self.headers)
            .field("cookies", &self.cookies)
            .finish_non_exhaustive()
    }
}
