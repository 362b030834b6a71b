//! Recognizes a `#[guard]` that exposes the caller's raw headers or credentials to the handler's body.
//!
//! The attribute calls `GuardProbe::<T>::new().classify_guard()`. Method resolution prefers the inherent
//! method, which exists only for a [`RawRequestData`], and otherwise finds that of [`ClassifyOtherGuard`].

use std::marker::PhantomData;

pub trait RawRequestData {}

impl RawRequestData for http::HeaderMap {}
impl RawRequestData for http::Extensions {}
impl RawRequestData for http::request::Parts {}
impl RawRequestData for axum_extra::extract::CookieJar {}
impl<T> RawRequestData for axum_extra::TypedHeader<T> {}
#[cfg(feature = "sessions")]
impl RawRequestData for tower_cookies::Cookies {}
#[cfg(feature = "sessions")]
impl RawRequestData for tower_sessions_core::Session {}
impl<T: RawRequestData> RawRequestData for Option<T> {}
impl<T: RawRequestData, E> RawRequestData for Result<T, E> {}

pub struct GuardProbe<T>(pub PhantomData<T>);
pub struct RawGuard;
pub struct OtherGuard;

impl<T: RawRequestData> GuardProbe<T> {
    pub fn classify_guard(&self) -> RawGuard {
        RawGuard
    }
}

pub trait ClassifyOtherGuard {
    fn classify_guard(&self) -> OtherGuard {
        OtherGuard
    }
}

impl<T> ClassifyOtherGuard for GuardProbe<T> {}

impl RawGuard {
    pub fn is_raw(&self) -> bool {
        true
    }
}

impl OtherGuard {
    pub fn is_raw(&self) -> bool {
        false
    }
}

#[diagnostic::on_unimplemented(
    message = "the handler reads the caller's headers or credentials through a `#[guard]`, which is not in the cache key",
    label = "one caller's response would be served to all",
    note = "name the parts that the response depends on: `#[key(headers.get(\"x-tenant\"))] headers: HeaderMap`, \
            `#[key(jar.get(\"session\").map(Cookie::value))] jar: CookieJar`",
    note = "or add `per_user` to `#[cached(...)]`, for one entry per set of credentials",
    note = "a check in the body does not run on a hit: move access checks into an extractor"
)]
pub trait ReadableGuard {}

#[diagnostic::do_not_recommend]
impl ReadableGuard for OtherGuard {}

/// Compiles only for a guard that the body may read under a policy that shares entries between users.
pub fn require_readable(_: impl ReadableGuard) -> bool {
    false
}
