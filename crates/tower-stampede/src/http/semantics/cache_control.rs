//! `Cache-Control` (RFC 9111, RFC 5861) and `CDN-Cache-Control` (RFC 9213).
//!
//! A malformed value always restricts sharing.

use std::time::Duration;

use http::{HeaderMap, HeaderName, header};

use super::fields::{list_members, split_members, to_lowercase};

/// RFC 9111 reads any larger number of seconds as this one.
const MAX_SECONDS: u64 = 1 << 31;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CacheControl {
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    pub public: bool,
    pub must_revalidate: bool,
    pub proxy_revalidate: bool,
    pub must_understand: bool,
    pub only_if_cached: bool,
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub max_stale: Option<Duration>,
    pub min_fresh: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    /// The fields that `private` or `no-cache` name.
    pub private_fields: Vec<HeaderName>,
}

impl CacheControl {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let mut directives = Self::default();
        for member in list_members(headers, &header::CACHE_CONTROL) {
            match split_directive(member) {
                Some((name, argument)) => directives.apply_directive(&to_lowercase(name), argument),
                // It may contain `private`, behind a stray quote or a wrong separator.
                None => (directives.no_store, directives.private) = (true, true),
            }
        }
        directives
    }

    /// `CDN-Cache-Control`, unless it is missing, empty or not a dictionary.
    pub fn from_cdn_header(headers: &HeaderMap) -> Option<Self> {
        let lines: Vec<_> = headers.get_all(header::CDN_CACHE_CONTROL).iter().map(|line| line.as_bytes()).collect();
        if lines.is_empty() {
            return None;
        }
        let dictionary: sfv::Dictionary = sfv::Parser::new(&lines.join(&b", "[..])).parse().ok()?;
        let mut directives = Self::default();
        for (name, entry) in &dictionary {
            let name = name.as_str().as_bytes();
            let item = match entry {
                sfv::ListEntry::Item(item) => Some(&item.bare_item),
                sfv::ListEntry::InnerList(_) => None,
            };
            match item {
                Some(sfv::BareItem::Boolean(false)) => {}
                Some(sfv::BareItem::Integer(number)) => {
                    directives.apply_directive(name, Some(number.to_string().as_bytes()))
                }
                Some(sfv::BareItem::String(fields)) if name == b"private" || name == b"no-cache" => {
                    directives.apply_directive(name, Some(fields.as_str().as_bytes()))
                }
                // An argument of any other type counts as missing.
                _ => directives.apply_directive(name, None),
            }
        }
        (!dictionary.is_empty()).then_some(directives)
    }

    fn apply_directive(&mut self, name: &[u8], argument: Option<&[u8]>) {
        // A malformed number counts as 0, and of two numbers the smaller counts.
        let set_minimum = |slot: &mut Option<Duration>| {
            let time = argument.and_then(parse_seconds).unwrap_or_default();
            *slot = Some(slot.map_or(time, |current| current.min(time)));
        };
        match name {
            b"no-store" => self.no_store = true,
            b"no-cache" => self.no_cache |= !self.add_private_fields(argument),
            b"private" => self.private |= !self.add_private_fields(argument),
            b"public" => self.public = true,
            b"must-revalidate" => self.must_revalidate = true,
            b"proxy-revalidate" => self.proxy_revalidate = true,
            b"must-understand" => self.must_understand = true,
            b"only-if-cached" => self.only_if_cached = true,
            b"max-age" => set_minimum(&mut self.max_age),
            b"s-maxage" => set_minimum(&mut self.s_maxage),
            b"max-stale" if argument.is_none() => self.max_stale = Some(Duration::from_secs(MAX_SECONDS)),
            b"max-stale" => set_minimum(&mut self.max_stale),
            b"min-fresh" => set_minimum(&mut self.min_fresh),
            b"stale-while-revalidate" => set_minimum(&mut self.stale_while_revalidate),
            b"stale-if-error" => set_minimum(&mut self.stale_if_error),
            _ => {}
        }
    }

    /// Returns whether the argument was a list of field names.
    fn add_private_fields(&mut self, argument: Option<&[u8]>) -> bool {
        let names = split_members(argument.unwrap_or_default(), b',').map(HeaderName::from_bytes);
        names.collect::<Result<Vec<_>, _>>().map(|names| self.private_fields.extend(names)).is_ok()
    }
}

/// A directive's name, and its argument without quotes.
fn split_directive(member: &[u8]) -> Option<(&[u8], Option<&[u8]>)> {
    let is_token = |text: &[u8]| text.iter().all(|byte| byte.is_ascii_graphic() && !b"\";=".contains(byte));
    let mut halves = member.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
    let name = halves.next().filter(|name| is_token(name))?;
    match halves.next() {
        None => Some((name, None)),
        Some([b'"', quoted @ .., b'"']) if is_single_string(quoted) => Some((name, Some(quoted))),
        Some(token) => is_token(token).then_some((name, Some(token))),
    }
}

fn is_single_string(quoted: &[u8]) -> bool {
    let mut bytes = quoted.iter();
    while let Some(&byte) = bytes.next() {
        if byte == b'"' || (byte == b'\\' && bytes.next().is_none()) {
            return false;
        }
    }
    true
}

/// A `delta-seconds` value: digits only.
pub(crate) fn parse_seconds(digits: &[u8]) -> Option<Duration> {
    let add = |total: u64, &digit: &u8| {
        digit.is_ascii_digit().then(|| (total * 10 + u64::from(digit - b'0')).min(MAX_SECONDS))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty()).map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse_lines(lines: &[&str]) -> CacheControl {
        CacheControl::from_headers(&lines.iter().map(|line| (header::CACHE_CONTROL, line.parse().unwrap())).collect())
    }

    #[test]
    fn equivalent_spellings_parse_equally() {
        let clean = parse_lines(&["max-age=60, public"]);
        assert_eq!((clean.max_age, clean.public), (Some(Duration::from_secs(60)), true));
        let spellings: [&[&str]; 5] = [
            &["MAX-AGE=60,Public"],
            &["max-age=\"60\" , , public"],
            &["public", "max-age = 060"],
            &["x=\"max-age=1, private, \\\"\", max-age=60, public"],
            &["max-age=60, max-age=90, public"],
        ];
        for lines in spellings {
            assert_eq!(parse_lines(lines), clean, "{lines:?}");
        }
    }

    #[test]
    fn malformed_numbers_are_zero_and_large_ones_are_capped() {
        for line in ["max-age", "max-age=", "max-age=-5", "max-age=1.5", "max-age=6a", "max-age='6'"] {
            assert_eq!(parse_lines(&[line]).max_age, Some(Duration::ZERO), "{line}");
        }
        assert_eq!(parse_lines(&["max-age=99999999999999999999999"]).max_age, Some(Duration::from_secs(MAX_SECONDS)));
    }

    #[test]
    fn field_names_restrict_private_and_no_cache_to_those_fields() {
        let named = parse_lines(&["private=\"X-A, x-b\", no-cache=x-c"]);
        assert_eq!((named.private, named.no_cache), (false, false));
        assert_eq!(named.private_fields, ["x-a", "x-b", "x-c"]);
        assert!(parse_lines(&["private=\"\""]).private);
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config(2048))]

        #[test]
        fn malformed_prefix_never_hides_private(prefix in "[a-z0-9=\", ;\\\\-]{0,16}") {
            let line = format!("{prefix}, private");
            prop_assert!(parse_lines(&[&line]).private);
        }
    }
}
