//! Header field syntax.

use std::sync::LazyLock;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;

/// Splits a header line at each `separator` outside quotes, and trims each member.
pub(crate) fn split_members(line: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_separator = move |&byte: &u8| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if is_quoted => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            _ => return byte == separator && !is_quoted,
        }
        false
    };
    line.split(is_separator).map(<[u8]>::trim_ascii)
}

pub(crate) fn starts_with_ignoring_case(text: &[u8], prefix: &str) -> bool {
    text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

pub(crate) fn to_lowercase(text: &[u8]) -> SmallVec<u8, 32> {
    let mut text = SmallVec::from(text);
    text.make_ascii_lowercase();
    text
}

/// The members of a list header, over all its lines, without the empty ones.
pub(crate) fn list_members<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|line| split_members(line.as_bytes(), b','))
        .filter(|member| !member.is_empty())
}

/// The members of a list like `Accept-Encoding`, each with its weight in thousandths. A malformed
/// weight is 0.
pub(crate) fn list_weighted_members<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = (&'a [u8], u16)> + use<'a> {
    list_members(headers, name).map(|member| {
        let mut parts = split_members(member, b';');
        let value = parts.next().unwrap_or_default();
        let weight = parts.next().map_or(Some(1.0), |parameter| {
            let (name, number) = str::from_utf8(parameter).ok()?.split_once('=')?;
            number.trim().parse::<f32>().ok().filter(|_| name.trim().eq_ignore_ascii_case("q"))
        });
        (value, (weight.unwrap_or(0.0).clamp(0.0, 1.0) * 1000.0).round() as u16)
    })
}

/// The media type of a message, without parameters and in its original letter case.
pub(crate) fn get_media_type(headers: &HeaderMap) -> &[u8] {
    headers.get(header::CONTENT_TYPE).and_then(|value| split_members(value.as_bytes(), b';').next()).unwrap_or_default()
}

pub(crate) fn parse_content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}

/// These cover the bytes of one message, so they are wrong once its body is cut or removed (RFC 9530).
pub(crate) fn remove_content_digests(headers: &mut HeaderMap) {
    headers.remove("content-digest");
    headers.remove("content-md5");
}

/// Formats `number` as a header value. Values below 10,000 are static and need no allocation.
pub(crate) fn format_number(number: u64) -> HeaderValue {
    const WIDTH: usize = 4;
    const COUNT: u64 = 10_000;
    static DIGITS: LazyLock<String> = LazyLock::new(|| (0..COUNT).map(|number| format!("{number:WIDTH$}")).collect());
    if number < COUNT {
        HeaderValue::from_static(DIGITS[number as usize * WIDTH..][..WIDTH].trim_ascii_start())
    } else {
        number.into()
    }
}
