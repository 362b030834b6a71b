//! Detects an origin call that writes a session or a cookie through middleware outside the cache.
//!
//! That middleware adds `Set-Cookie` only after the cache has seen the response, so the response looks shareable.

use std::fmt::{self, Write};

use http::request::Parts;
#[cfg(feature = "sessions")]
use tower_cookies::{Cookie, Cookies};

use crate::{engine::loader::LoadResult, reason::Reason};

/// The request extensions of session and cookie middleware, as `Extensions` names their types.
const SESSION_TYPES: [&str; 3] =
    ["tower_sessions_core::session::Session", "tower_cookies::Cookies", "axum_session::session::Session<"];

pub(crate) struct SessionWatcher {
    /// The request has a session or cookie jar whose writes cannot be observed, such as that of another release.
    is_unobservable: bool,
    #[cfg(feature = "sessions")]
    session: Option<tower_sessions_core::Session>,
    /// The jar, and the cookies that the client sent.
    #[cfg(feature = "sessions")]
    jar: Option<(Cookies, Vec<Cookie<'static>>)>,
}

impl SessionWatcher {
    #[cfg(feature = "sessions")]
    pub fn new(head: &Parts) -> Self {
        let session = head.extensions.get::<tower_sessions_core::Session>().cloned();
        // Without a `Cookie` header, whatever the jar holds was written by middleware.
        let has_cookies = head.headers.contains_key(http::header::COOKIE);
        let jar = head
            .extensions
            .get::<Cookies>()
            .map(|jar| (jar.clone(), if has_cookies { list_cookies(jar) } else { Vec::new() }));
        let observed_count = usize::from(session.is_some()) + usize::from(jar.is_some());
        Self { is_unobservable: count_session_extensions(head) > observed_count, session, jar }
    }

    #[cfg(not(feature = "sessions"))]
    pub fn new(head: &Parts) -> Self {
        Self { is_unobservable: count_session_extensions(head) > 0 }
    }

    /// The response is shareable only if nothing was written since [`new`](Self::new).
    pub fn check_writes(&self) -> LoadResult<()> {
        if self.may_have_written() { LoadResult::HitForMiss(Reason::Session) } else { LoadResult::Shareable(()) }
    }

    fn may_have_written(&self) -> bool {
        #[cfg(feature = "sessions")]
        if self.session.as_ref().is_some_and(tower_sessions_core::Session::is_modified)
            || self.jar.as_ref().is_some_and(|(jar, received)| list_cookies(jar) != *received)
        {
            return true;
        }
        self.is_unobservable
    }
}

#[cfg(feature = "sessions")]
fn list_cookies(jar: &Cookies) -> Vec<Cookie<'static>> {
    let mut cookies: Vec<_> = jar.list().into_iter().map(Cookie::into_owned).collect();
    cookies.sort_unstable_by(|a, b| a.name().cmp(b.name()));
    cookies
}

/// Matches by type name, which unlike `TypeId` is the same in every release of a crate.
fn count_session_extensions(head: &Parts) -> usize {
    struct TypeCounter(usize);
    impl Write for TypeCounter {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0 += usize::from(SESSION_TYPES.iter().any(|name| text.starts_with(name)));
            Ok(())
        }
    }
    let mut counter = TypeCounter(0);
    if !head.extensions.is_empty() {
        let _ = write!(counter, "{:?}", head.extensions);
    }
    counter.0
}
