//! The lifetime and age of a response (RFC 9111, section 4.2).

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, header};

use super::{
    cache_control::{CacheControl, parse_seconds},
    fields::list_members,
};

const MAX_HEURISTIC_LIFETIME: Duration = Duration::from_hours(24);

/// When a response was received, and how long after the request was sent.
#[derive(Clone, Copy)]
pub(crate) struct ResponseTiming {
    pub received_at: SystemTime,
    pub delay: Duration,
}

/// `Expires` is ignored if `is_targeted`, that is, if `directives` come from `CDN-Cache-Control`.
pub(crate) fn get_explicit_lifetime(
    headers: &HeaderMap,
    directives: &CacheControl,
    is_targeted: bool,
    timing: ResponseTiming,
) -> Option<Duration> {
    directives.s_maxage.or(directives.max_age).or_else(|| {
        // An `Expires` that is malformed, such as "0", means expired.
        let expires = (!is_targeted && headers.contains_key(header::EXPIRES))
            .then(|| parse_date_header(headers, &header::EXPIRES))?;
        Some(expires.and_then(|expires| expires.duration_since(get_date(headers, timing)).ok()).unwrap_or_default())
    })
}

pub(crate) fn get_heuristic_lifetime(headers: &HeaderMap, timing: ResponseTiming) -> Option<Duration> {
    let unchanged_for =
        get_date(headers, timing).duration_since(parse_date_header(headers, &header::LAST_MODIFIED)?).ok()?;
    Some(MAX_HEURISTIC_LIFETIME.min(unchanged_for / 10))
}

/// The response's age when it was received. A malformed `Age` is ignored.
pub(crate) fn get_initial_age(headers: &HeaderMap, timing: ResponseTiming) -> Duration {
    let apparent = timing.received_at.duration_since(get_date(headers, timing)).unwrap_or_default();
    let age_value = list_members(headers, &header::AGE).next().and_then(parse_seconds).unwrap_or_default();
    // `Date` is truncated to whole seconds, which must not count as age.
    Duration::from_secs(apparent.as_secs()).max(age_value + timing.delay)
}

/// The delay that `Retry-After` asks for, in seconds or as a date.
pub(crate) fn get_retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let get_until_date = || parse_date_header(headers, &header::RETRY_AFTER)?.duration_since(now).ok();
    list_members(headers, &header::RETRY_AFTER).next().and_then(parse_seconds).or_else(get_until_date)
}

fn get_date(headers: &HeaderMap, timing: ResponseTiming) -> SystemTime {
    parse_date_header(headers, &header::DATE).unwrap_or(timing.received_at)
}

/// Parses a date in any of HTTP's three forms and in any letter case. Conflicting lines give `None`.
pub(crate) fn parse_date_header(headers: &HeaderMap, name: &HeaderName) -> Option<SystemTime> {
    let mut dates = headers.get_all(name).iter().map(|line| parse_date(line.to_str().ok()?));
    let first = dates.next()??;
    dates.all(|other| other == Some(first)).then_some(first)
}

fn parse_date(text: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text).ok().or_else(|| {
        let mut follows_letter = false;
        let title_case = text.chars().map(|letter| {
            let is_initial = !std::mem::replace(&mut follows_letter, letter.is_ascii_alphabetic());
            if is_initial { letter.to_ascii_uppercase() } else { letter.to_ascii_lowercase() }
        });
        httpdate::parse_http_date(&title_case.collect::<String>().replace("Gmt", "GMT")).ok()
    })
}
