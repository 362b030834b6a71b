//! One pass over a request's headers that finds all those relevant to the cache.

use http::{HeaderMap, HeaderValue, header};

use super::{
    header_class::{
        AUTHORIZATION, CONDITIONALS, DIRECTIVES, FORWARDED, KEYED, OTHER_CREDENTIALS, PRECONDITIONS, UPGRADE,
        classify_header,
    },
    keyed_headers::HeaderLines,
};
use crate::{
    http::settings::HttpSettings,
    policy::{Audience, PolicySettings},
    reason::Reason,
};

/// The classes of header that a request has.
#[derive(Clone, Copy, Default)]
pub(crate) struct RequestFlags(u8);

impl RequestFlags {
    /// Returns the flags and the `Host` header, and adds the headers that belong in the key to `keyed`.
    #[inline(never)]
    pub fn from_headers<'a>(
        headers: &'a HeaderMap,
        settings: &HttpSettings,
        keyed: &mut HeaderLines<'a>,
    ) -> (Self, Option<&'a HeaderValue>) {
        let (mut flags, mut host) = (0, None);
        for (name, value) in headers {
            let class = classify_header(name, value, settings);
            flags |= class;
            if class & KEYED != 0 {
                keyed.push((name, value));
            } else if name == header::HOST && host.replace(value).is_some() {
                // A second `Host` line goes into the key along with the forwarding headers.
                flags |= FORWARDED;
            }
        }
        (Self(flags), host)
    }

    /// Clears the flags that `policy` ignores, or returns why the request may not be cached.
    #[inline]
    pub fn apply_policy(mut self, policy: &PolicySettings) -> Result<Self, Reason> {
        match policy.audience {
            // RFC 9111 has its own rule for `Authorization`, which is applied to the response.
            Audience::Anonymous if policy.from_headers && self.0 & OTHER_CREDENTIALS == 0 => {}
            Audience::Anonymous if self.0 & (AUTHORIZATION | OTHER_CREDENTIALS) != 0 => {
                return Err(Reason::Credentials);
            }
            _ => self.0 &= !AUTHORIZATION,
        }
        if !policy.request_directives {
            self.0 &= !DIRECTIVES;
        }
        if self.0 & UPGRADE != 0 {
            Err(Reason::Upgrade)
        } else if self.0 & PRECONDITIONS != 0 {
            Err(Reason::Precondition)
        } else {
            Ok(self)
        }
    }

    /// For an annotated handler, which can read no credential that is not in its key. Conditions
    /// mean something else on methods other than GET and HEAD.
    pub fn for_handler(self, is_read: bool) -> Self {
        let ignored = AUTHORIZATION | OTHER_CREDENTIALS | if is_read { 0 } else { CONDITIONALS };
        Self(self.0 & !ignored)
    }

    /// Whether the request may only share responses that explicitly allow it.
    #[inline]
    pub fn is_authorized(self) -> bool {
        self.0 & AUTHORIZATION != 0
    }

    #[inline]
    pub fn is_forwarded(self) -> bool {
        self.0 & FORWARDED != 0
    }

    #[inline]
    pub fn has_conditionals(self) -> bool {
        self.0 & CONDITIONALS != 0
    }

    #[inline]
    pub fn has_directives(self) -> bool {
        self.0 & DIRECTIVES != 0
    }
}
