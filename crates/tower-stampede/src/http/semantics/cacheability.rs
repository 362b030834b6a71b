//! Which requests may share a response, and for how long.

use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode, header};

use super::{
    cache_control::CacheControl,
    fields::get_media_type,
    freshness::{ResponseTiming, get_explicit_lifetime, get_heuristic_lifetime, get_initial_age},
    vary::parse_vary,
};
use crate::{
    engine::loader::{LoadFailure, LoadResult, Rejection},
    model::freshness::Lifetime,
    policy::PolicySettings,
    reason::Reason,
};

/// How long an expired response with a validator is retained for revalidation.
const REVALIDATION_RETENTION: Duration = Duration::from_mins(10);

/// The inputs of [`evaluate_cacheability`].
pub(crate) struct Exchange<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    pub policy: &'a PolicySettings,
    pub timing: ResponseTiming,
    /// From the response's `MaxTtl` and `NoStore` extensions.
    pub max_ttl: Option<Duration>,
    pub is_no_store: bool,
    /// The request had `Authorization`, under `Policy::from_headers`.
    pub is_authorized: bool,
    /// A stale entry can be served in place of a server error.
    pub has_fallback: bool,
    /// The response is a redirect whose target may have the request's own key.
    pub is_self_redirect: bool,
    /// Whether a header that would be stored carries a token.
    pub is_token_header: &'a dyn Fn(&HeaderName) -> bool,
    /// A uniform sample from `0..1`, for jitter.
    pub jitter_sample: f64,
}

/// How a shareable response is cached.
#[derive(Clone)]
pub(crate) struct CacheParameters {
    /// `Err` if the response is shared with the current waiters but not stored.
    pub lifetime: Result<Lifetime, Reason>,
    /// The response is a server error, which waiters get only if their retry fails too.
    pub is_failure: bool,
    pub vary: Vec<HeaderName>,
    /// Header fields that no other request may see.
    pub private_fields: Vec<HeaderName>,
    /// The response's age when received, if `Age` is to be sent.
    pub age: Option<Duration>,
    pub allows_authorized: bool,
    pub is_never_stale: bool,
    /// The response set its own lifetime, which starts when its headers are received.
    has_explicit_lifetime: bool,
}

impl CacheParameters {
    /// Accounts for the time that the body took to arrive.
    pub fn add_transfer_time(&mut self, elapsed: Duration) {
        self.age = self.age.map(|age| age + elapsed);
        if let Some(lifetime) = self.lifetime.as_mut().ok().filter(|_| self.has_explicit_lifetime) {
            shorten_stale_windows(lifetime, elapsed.saturating_sub(lifetime.fresh));
            lifetime.fresh = lifetime.fresh.saturating_sub(elapsed);
        }
    }
}

fn shorten_stale_windows(lifetime: &mut Lifetime, elapsed: Duration) {
    lifetime.stale_while_revalidate = lifetime.stale_while_revalidate.saturating_sub(elapsed);
    lifetime.stale_if_error = lifetime.stale_if_error.saturating_sub(elapsed);
}

pub(crate) fn evaluate_cacheability(exchange: &Exchange<'_>) -> LoadResult<CacheParameters> {
    let status = exchange.status;
    // These answer the request's own conditions or range.
    if matches!(status.as_u16(), 304 | 412 | 416) {
        return LoadResult::Uncacheable(Reason::Status);
    }
    // A waiter may be a request for the redirect's target, so one of them tries again.
    if exchange.is_self_redirect {
        return LoadResult::Failed(LoadFailure::Rejected(Rejection::Invalid));
    }
    match compute_parameters(exchange) {
        Ok(parameters) if status.is_server_error() => {
            let is_stored = parameters.lifetime.is_ok_and(|lifetime| !lifetime.always_revalidate);
            LoadResult::Shareable(CacheParameters { is_failure: exchange.has_fallback || !is_stored, ..parameters })
        }
        Ok(parameters) if parameters.lifetime.is_ok() || (is_not_found(status) && !exchange.policy.from_headers) => {
            LoadResult::Shareable(parameters)
        }
        Ok(_) if status == StatusCode::PARTIAL_CONTENT => LoadResult::Uncacheable(Reason::Status),
        _ if status.is_server_error() => LoadResult::Failed(LoadFailure::OPAQUE),
        _ if status.is_client_error() && !is_not_found(status) => {
            LoadResult::Failed(LoadFailure::Rejected(match status {
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Rejection::Denied,
                StatusCode::TOO_MANY_REQUESTS => Rejection::Throttled,
                _ => Rejection::Invalid,
            }))
        }
        Ok(parameters) => LoadResult::HitForMiss(parameters.lifetime.err().unwrap_or(Reason::Status)),
        Err(reason) => LoadResult::HitForMiss(reason),
    }
}

/// Fails if the response must not be shared.
fn compute_parameters(exchange: &Exchange<'_>) -> Result<CacheParameters, Reason> {
    let &Exchange { status, headers, policy, timing, max_ttl, .. } = exchange;
    let (general, targeted) = (CacheControl::from_headers(headers), CacheControl::from_cdn_header(headers));
    let is_targeted = targeted.is_some();
    if !policy.from_headers {
        // The application wrote both headers for caches like this one, so the stricter applies.
        [Some(&general), targeted.as_ref()].into_iter().flatten().try_for_each(check_unconditionally_shared)?;
    }
    let directives = targeted.unwrap_or(general);
    check_directives(&directives, status)?;
    (!exchange.is_no_store).ok_or(Reason::NoStore)?;
    check_fields(exchange, &directives.private_fields)?;
    let allows_authorized = directives.public || directives.must_revalidate || directives.s_maxage.is_some();
    (allows_authorized || !exchange.is_authorized).ok_or(Reason::Credentials)?;

    let explicit = get_explicit_lifetime(headers, &directives, is_targeted, timing);
    // The response of a slow handler in this process has not aged in transit.
    let is_from_upstream = policy.from_headers || headers.contains_key(header::AGE);
    let delay = if is_from_upstream { timing.delay } else { Duration::ZERO };
    let age = get_initial_age(headers, ResponseTiming { delay, ..timing });
    let is_never_stale = directives.no_cache || directives.must_revalidate || directives.proxy_revalidate;
    let lifetime = if policy.from_headers {
        get_lifetime_from_headers(exchange, &directives, explicit, age)
    } else {
        get_lifetime_from_policy(exchange, explicit, age)
    };
    let lifetime = lifetime.and_then(|mut lifetime| {
        // A response that was already stale when received has used part of its stale windows.
        let stale_time =
            if is_never_stale { Duration::MAX } else { explicit.map_or_default(|it| age.saturating_sub(it)) };
        shorten_stale_windows(&mut lifetime, stale_time);
        lifetime.always_revalidate =
            policy.from_headers && lifetime.fresh.is_zero() && lifetime.stale_while_revalidate.is_zero();
        // A 304 may come from middleware, and so lack the `MaxTtl` that the handler set.
        if has_validator(status, headers) && max_ttl.is_none() && (policy.from_headers || !lifetime.fresh.is_zero()) {
            lifetime.retention = REVALIDATION_RETENTION;
        }
        // A request's `max-stale` can ask for an expired entry.
        if policy.request_directives && !lifetime.fresh.is_zero() {
            lifetime.retention = REVALIDATION_RETENTION;
        }
        if lifetime.always_revalidate && lifetime.total().is_zero() { Err(Reason::NoFreshness) } else { Ok(lifetime) }
    });
    Ok(CacheParameters {
        lifetime,
        is_failure: false,
        vary: parse_vary(headers).ok_or(Reason::Vary)?,
        age: (is_from_upstream || explicit.is_some()).then_some(age),
        allows_authorized,
        // The entry does not record how stale it was when received, which `max-stale` would need.
        is_never_stale: is_never_stale
            || (policy.from_headers && directives.s_maxage.is_some())
            || explicit.is_some_and(|explicit| age > explicit),
        has_explicit_lifetime: explicit.is_some() || max_ttl.is_some(),
        private_fields: directives.private_fields,
    })
}

fn check_unconditionally_shared(directives: &CacheControl) -> Result<(), Reason> {
    (!directives.private && directives.private_fields.is_empty()).ok_or(Reason::Private)?;
    (!directives.no_store).ok_or(Reason::NoStore)?;
    (!directives.no_cache).ok_or(Reason::NoCache)
}

fn check_directives(directives: &CacheControl, status: StatusCode) -> Result<(), Reason> {
    let forbids_storage =
        if directives.must_understand { status.canonical_reason().is_none() } else { directives.no_store };
    (!directives.private).ok_or(Reason::Private)?;
    (!forbids_storage).ok_or(Reason::NoStore)
}

fn check_fields(exchange: &Exchange<'_>, private_fields: &[HeaderName]) -> Result<(), Reason> {
    let headers = exchange.headers;
    if get_media_type(headers).eq_ignore_ascii_case(b"text/event-stream") {
        return Err(Reason::EventStream);
    }
    let has_nonce = |policy: &[u8]| policy.windows(7).any(|text| text.eq_ignore_ascii_case(b"'nonce-"));
    for (name, value) in headers.iter().filter(|(name, _)| !private_fields.contains(name)) {
        match name.as_str() {
            "set-cookie" | "set-cookie2" => return Err(Reason::SetCookie),
            "trailer" => return Err(Reason::Trailers),
            "content-security-policy" | "content-security-policy-report-only" if has_nonce(value.as_bytes()) => {
                return Err(Reason::Nonce);
            }
            _ if value.is_sensitive() || (exchange.is_token_header)(name) => return Err(Reason::SensitiveHeader),
            _ => {}
        }
    }
    Ok(())
}

fn get_lifetime_from_policy(
    exchange: &Exchange<'_>,
    explicit: Option<Duration>,
    age: Duration,
) -> Result<Lifetime, Reason> {
    let ttl = match exchange.status.as_u16() {
        200 | 203 | 204 | 300 | 301 | 308 => exchange.policy.ttl,
        302 | 303 | 307 if explicit.is_some_and(|explicit| !explicit.is_zero()) => exchange.policy.ttl,
        404 | 410 => exchange.policy.not_found_ttl.ok_or(Reason::Status)?,
        _ => return Err(Reason::Status),
    };
    Ok(limit_lifetime(exchange, ttl, explicit, age))
}

fn get_lifetime_from_headers(
    exchange: &Exchange<'_>,
    directives: &CacheControl,
    explicit: Option<Duration>,
    age: Duration,
) -> Result<Lifetime, Reason> {
    let &Exchange { status, headers, policy, timing, .. } = exchange;
    let is_cacheable_by_default =
        directives.public || matches!(status.as_u16(), 200 | 203 | 204 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501);
    if status.is_informational()
        || status == StatusCode::PARTIAL_CONTENT
        || (explicit.is_none() && !is_cacheable_by_default)
    {
        return Err(Reason::Status);
    }
    let fresh = explicit
        .or(policy.not_found_ttl.filter(|_| is_not_found(status)))
        .or_else(|| get_heuristic_lifetime(headers, timing).filter(|_| policy.heuristic_freshness))
        .filter(|_| !directives.no_cache);
    let lifetime = limit_lifetime(exchange, policy.ttl, fresh.or(Some(Duration::ZERO)), age);
    // The policy's stale windows are the default, unless the response forbids them or has no lifetime.
    let defaults = if directives.s_maxage.is_some() || fresh.is_none() { Lifetime::default() } else { lifetime };
    Ok(Lifetime {
        stale_while_revalidate: directives.stale_while_revalidate.unwrap_or(defaults.stale_while_revalidate),
        stale_if_error: directives.stale_if_error.unwrap_or(defaults.stale_if_error),
        ..lifetime
    })
}

/// The policy's lifetime for `ttl`, limited by what remains of `fresh` at `age` and by `MaxTtl`.
fn limit_lifetime(exchange: &Exchange<'_>, ttl: Duration, fresh: Option<Duration>, age: Duration) -> Lifetime {
    let limit = fresh.map(|fresh| fresh.saturating_sub(age)).into_iter().chain(exchange.max_ttl).min();
    exchange.policy.compute_lifetime(ttl, limit, exchange.jitter_sample)
}

/// Conditions apply only to 2xx responses (RFC 9110, section 13.2.1).
fn has_validator(status: StatusCode, headers: &HeaderMap) -> bool {
    status.is_success() && [header::ETAG, header::LAST_MODIFIED].iter().any(|name| headers.contains_key(name))
}

pub(crate) fn is_not_found(status: StatusCode) -> bool {
    matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE)
}
