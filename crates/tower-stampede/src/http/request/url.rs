//! A request's URL, and the resolution of a `Location` against it.

use http::{HeaderValue, Uri, header, request::Parts};

use super::route::get_original_uri;

/// The host that the request names, in its URI or else in `Host`.
pub(crate) fn get_host<'a>(uri: &'a Uri, host_header: Option<&'a HeaderValue>) -> &'a [u8] {
    let authority = uri.authority().map(|authority| authority.as_str().as_bytes());
    authority.or(host_header.map(HeaderValue::as_bytes)).unwrap_or_default()
}

/// Behind a proxy the scheme is often unknown, so both default ports are removed.
pub(crate) fn strip_default_port(host: &[u8]) -> &[u8] {
    host.strip_suffix(b":443").or(host.strip_suffix(b":80")).unwrap_or(host)
}

/// The parts of a request's URL, in a form that outlives the request.
pub(crate) struct RequestUrl {
    uri: Uri,
    pub original: Uri,
    host_header: Option<HeaderValue>,
    forwarded_host: Option<HeaderValue>,
}

/// A URI reference after resolution (RFC 3986, section 5.2).
pub(crate) struct ResolvedReference<'a> {
    pub is_same_host: bool,
    pub path: String,
    pub query: Option<&'a str>,
}

impl RequestUrl {
    pub fn from_request(head: &Parts) -> Self {
        Self {
            uri: head.uri.clone(),
            original: get_original_uri(head).clone(),
            host_header: head.headers.get(header::HOST).cloned(),
            forwarded_host: head.headers.get("x-forwarded-host").cloned(),
        }
    }

    pub fn host(&self) -> &[u8] {
        get_host(&self.uri, self.host_header.as_ref())
    }

    pub fn resolve_reference<'a>(&'a self, reference: &'a HeaderValue) -> Option<ResolvedReference<'a>> {
        let reference = str::from_utf8(reference.as_bytes()).ok()?.trim().split('#').next()?;
        let (reference, query) =
            reference.split_once('?').map_or((reference, None), |(path, query)| (path, Some(query)));
        let is_scheme = |prefix: &str| prefix.is_empty() || (prefix.ends_with(':') && !prefix.contains('/'));
        let (is_same_host, path) = match reference.split_once("//").filter(|(prefix, _)| is_scheme(prefix)) {
            Some((_, rest)) => {
                let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
                let is_own =
                    |host| strip_default_port(host).eq_ignore_ascii_case(strip_default_port(authority.as_bytes()));
                let is_forwarded_host = self.forwarded_host.as_ref().is_some_and(|host| is_own(host.as_bytes()));
                (is_own(self.host()) || is_forwarded_host, format!("/{path}"))
            }
            None if reference.is_empty() => {
                let (path, query) = (self.original.path().to_owned(), query.or(self.original.query()));
                return Some(ResolvedReference { is_same_host: true, path, query });
            }
            None if reference.starts_with('/') => (true, reference.to_owned()),
            None => (true, format!("{}/{reference}", self.original.path().rsplit_once('/')?.0)),
        };
        Some(ResolvedReference { is_same_host, path: remove_dot_segments(&path), query })
    }
}

fn remove_dot_segments(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    segments.extend((path.ends_with("/.") || path.ends_with("/..")).then_some(""));
    format!("/{}", segments.join("/"))
}
