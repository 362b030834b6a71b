//! Reasons why a response or value was not cached.

use std::time::Duration;

macro_rules! reasons {
    ($($variant:ident = $name:literal, $forward:literal;)*) => {
        /// Why a response or value was not cached. `docs/observability.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Reason {
            $($variant,)*
        }

        impl Reason {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The `Cache-Status` member that reports this reason.
            pub(crate) const fn cache_status(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!("stampede; fwd=", $forward, "; detail=", $name),)*
                }
            }
        }
    };
}

reasons! {
    NoPolicy = "no-policy", "bypass";
    InvalidPolicy = "invalid-policy", "bypass";
    InnerPolicy = "inner-policy", "bypass";
    Method = "method", "method";
    RequestBody = "request-body", "bypass";
    Upgrade = "upgrade", "bypass";
    Credentials = "credentials", "bypass";
    Precondition = "precondition", "bypass";
    Range = "range", "bypass";
    RequestNoStore = "request-no-store", "request";
    KeyDeclined = "key-declined", "bypass";
    KeyTooLong = "key-too-long", "bypass";
    Recursive = "recursive", "bypass";
    Busy = "busy", "miss";
    Status = "status", "miss";
    SetCookie = "set-cookie", "miss";
    Session = "session", "miss";
    Private = "private", "miss";
    NoStore = "no-store", "miss";
    NoCache = "no-cache", "miss";
    NoFreshness = "no-freshness", "miss";
    Vary = "vary", "miss";
    Nonce = "nonce", "miss";
    SensitiveHeader = "sensitive-header", "miss";
    Extension = "response-extension", "miss";
    EventStream = "event-stream", "miss";
    Trailers = "trailers", "miss";
    TooLarge = "too-large", "miss";
    SlowBody = "slow-body", "miss";
    TooManyTags = "too-many-tags", "miss";
    Unserializable = "unserializable", "miss";
    UncacheablePart = "uncacheable-part", "miss";
    Purged = "purged", "miss";
    OriginError = "origin-error", "miss";
    Overloaded = "overloaded", "miss";
}

impl Reason {
    /// Whether another policy handled the request, and so reports and counts it.
    pub(crate) fn is_delegation(self) -> bool {
        self == Self::InnerPolicy
    }

    /// Whether a response that is not stored for this reason can be shared while its body arrives.
    pub(crate) fn allows_streaming(self) -> bool {
        matches!(self, Self::TooLarge | Self::SlowBody | Self::Busy)
    }

    /// How long requests bypass coalescing after a result that was uncacheable for this reason.
    pub(crate) fn hit_for_miss_ttl(self) -> Duration {
        // Routing does not change at run time, so a delegation is rarely checked again.
        if self.is_delegation() { Duration::from_hours(1) } else { Duration::from_secs(10) }
    }
}
