//! Classification of request headers. A header that no rule recognizes is part of the key.

use http::{HeaderName, HeaderValue, header};

use super::ignored_headers::is_ignored_header;
use crate::http::{semantics::fields::split_members, settings::HttpSettings};

/// The classes are bit flags, so that a request's classes fit in one byte.
pub(super) const IGNORED: u8 = 0;
pub(super) const AUTHORIZATION: u8 = 1;
pub(super) const OTHER_CREDENTIALS: u8 = 1 << 1;
/// A [`ForwardingHeader`].
pub(super) const FORWARDED: u8 = 1 << 2;
/// `If-None-Match`, `If-Modified-Since` or `Range`, which the cache evaluates itself.
pub(super) const CONDITIONALS: u8 = 1 << 3;
/// `If-Match` or `If-Unmodified-Since`, which only an origin may evaluate.
pub(super) const PRECONDITIONS: u8 = 1 << 4;
pub(super) const UPGRADE: u8 = 1 << 5;
pub(super) const DIRECTIVES: u8 = 1 << 6;
pub(super) const KEYED: u8 = 1 << 7;

/// A header with which a proxy reports the URL that the client requested.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ForwardingHeader {
    Host,
    Proto,
    Scheme,
    Port,
    Prefix,
    /// Another URL or method, which some origins obey.
    Override,
    /// `Host` itself, if it is repeated.
    PlainHost,
    /// `Forwarded` (RFC 7239).
    Standard,
}

impl ForwardingHeader {
    #[inline]
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "x-forwarded-host" => Some(Self::Host),
            "x-forwarded-proto" => Some(Self::Proto),
            "x-forwarded-scheme" => Some(Self::Scheme),
            "x-forwarded-port" => Some(Self::Port),
            "x-forwarded-prefix" => Some(Self::Prefix),
            "x-original-url"
            | "x-original-uri"
            | "x-rewrite-url"
            | "x-forwarded-uri"
            | "x-http-method-override"
            | "x-http-method"
            | "x-method-override" => Some(Self::Override),
            "forwarded" => Some(Self::Standard),
            _ => None,
        }
    }
}

#[inline(always)]
pub(super) fn classify_header(name: &HeaderName, value: &HeaderValue, settings: &HttpSettings) -> u8 {
    // Standard names are matched without comparing strings.
    let class = match *name {
        header::ACCEPT | header::ACCEPT_LANGUAGE => KEYED,
        header::HOST | header::ACCEPT_ENCODING | header::CONNECTION | header::REFERER | header::USER_AGENT => IGNORED,
        header::AUTHORIZATION => return AUTHORIZATION,
        header::COOKIE => OTHER_CREDENTIALS,
        header::IF_NONE_MATCH | header::IF_MODIFIED_SINCE | header::RANGE => CONDITIONALS,
        header::IF_MATCH | header::IF_UNMODIFIED_SINCE => PRECONDITIONS,
        header::CACHE_CONTROL => DIRECTIVES,
        header::UPGRADE => classify_upgrade(value),
        _ => classify_name(name.as_str()),
    };
    if value.is_sensitive() || settings.credential_headers.contains(name) {
        class & !KEYED | OTHER_CREDENTIALS
    } else {
        class
    }
}

/// Java's HTTP clients offer `h2c` or `TLS/1.x` on every request, and accept a plain response.
fn classify_upgrade(value: &HeaderValue) -> u8 {
    let is_optional = |protocol: &[u8]| {
        let name = protocol.split(|&byte| byte == b'/').next().unwrap_or_default();
        name.eq_ignore_ascii_case(b"h2c") || name.eq_ignore_ascii_case(b"tls")
    };
    if split_members(value.as_bytes(), b',').all(is_optional) { IGNORED } else { UPGRADE }
}

#[inline(never)]
#[rustfmt::skip]
fn classify_name(name: &str) -> u8 {
    const PREFIXES: [&str; 8] = [
        "x-auth", "x-user", "x-session", "x-remote-", "x-amzn-oidc-", "x-ms-client-principal",
        "x-goog-authenticated-user", "x-webauth-",
    ];
    const SUFFIXES: [&str; 11] = [
        "-token", "-api-key", "-apikey", "-secret", "-jwt", "-jwt-assertion", "-client-cert", "-user", "-user-id",
        "username", "-email",
    ];
    match name {
        "proxy-authorization" | "api-key" | "apikey" | "api-token" | "access-token" | "auth-token" | "token"
        | "private-token" | "remote-user" | "ocp-apim-subscription-key" | "cf-access-jwt-assertion"
        | "cf-access-client-id" | "cf-access-authenticated-user-email" | "client-cert" | "dpop" | "signature"
        | "x-forwarded-groups" | "x-access-key" => OTHER_CREDENTIALS,
        // Clients without a session send these too.
        "x-csrf-token" | "x-xsrf-token" => KEYED,
        _ if ForwardingHeader::from_name(name).is_some() => FORWARDED,
        _ if name.starts_with("x-")
            && (PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))) => OTHER_CREDENTIALS,
        _ if is_ignored_header(name) => IGNORED,
        _ => KEYED,
    }
}
