//! The request headers that are part of the key.

use http::{HeaderName, HeaderValue, header};
use smallvec::SmallVec;

use crate::{
    http::semantics::fields::{split_members, starts_with_ignoring_case},
    model::key::{KeyBuf, Section},
};

pub(crate) type HeaderLines<'a> = SmallVec<(&'a HeaderName, &'a HeaderValue), 4>;

/// Appends `lines`, sorted by name. A request without any gets no section.
#[inline]
pub(crate) fn write_keyed_headers(lines: &mut HeaderLines<'_>, key: &mut KeyBuf) {
    if lines.is_empty() {
        return;
    }
    // Stable, because the order of one name's lines is significant.
    if !matches!(lines[..], [_] | [(&header::ACCEPT, _), (&header::ACCEPT_LANGUAGE, _)]) {
        lines.sort_by(|a, b| a.0.as_str().cmp(b.0.as_str()));
    }
    key.begin_section(Section::Headers);
    for group in lines.chunk_by(|a, b| a.0 == b.0) {
        let (name, first) = group[0];
        match *name {
            header::ACCEPT => key.push_fixed([1]),
            header::ACCEPT_LANGUAGE => key.push_fixed([2]),
            header::ACCEPT_CHARSET => key.push_fixed([3]),
            // The syntax of any other header is unknown, so no two spellings are assumed equivalent.
            _ => {
                key.push_fixed([0]);
                key.push_field(name.as_ref());
                group.iter().for_each(|(_, line)| key.push_field(line.as_bytes().trim_ascii()));
                key.push_absent();
                continue;
            }
        }
        match (group.len() == 1).then(|| check_normalized(first.as_bytes())) {
            Some(Normalization::Complete) => key.push_field(first.as_bytes()),
            // Only `Accept` has parameters whose values are case-sensitive.
            Some(Normalization::ExceptCase) if name != header::ACCEPT => key.push_lowercase_field(first.as_bytes()),
            _ => key.push_field(&normalize_preferences(group.iter().map(|(_, line)| line.as_bytes()))),
        }
    }
}

enum Normalization {
    Complete,
    ExceptCase,
    Unknown,
}

const UPPERCASE: u8 = 1 << 7;

/// For each byte, the irregular pairs that it can start and those that it can end, one bit per kind of pair.
static PAIR_CLASSES: [[u8; 2]; 256] = {
    const ANY_BEFORE_SPACE_OR_QUOTE: u8 = 1;
    const BAD_END_OF_PART: u8 = 1 << 1;
    const WEIGHT_OF_ONE: u8 = 1 << 2;
    let (mut classes, mut byte) = ([[0; 2]; 256], 0);
    while byte < 256 {
        classes[byte] = match byte as u8 {
            ..=b' ' | b'"' => [0, ANY_BEFORE_SPACE_OR_QUOTE],
            b',' | b';' => [BAD_END_OF_PART, BAD_END_OF_PART],
            b'0' | b'.' => [BAD_END_OF_PART, 0],
            b'=' => [WEIGHT_OF_ONE, 0],
            b'1' => [0, WEIGHT_OF_ONE],
            b'A'..=b'Z' => [0, UPPERCASE],
            _ => [0, 0],
        };
        classes[byte][0] |= ANY_BEFORE_SPACE_OR_QUOTE | UPPERCASE;
        byte += 1;
    }
    classes
};

/// A conservative test of whether [`normalize_preferences`] would change `line`, as if commas enclosed it.
#[inline]
fn check_normalized(line: &[u8]) -> Normalization {
    let [comma_starts, comma_ends] = PAIR_CLASSES[usize::from(b',')];
    let (mut found, mut started) = (0, comma_starts);
    for &byte in line {
        let [starts, ends] = PAIR_CLASSES[usize::from(byte)];
        (found, started) = (found | (started & ends), starts);
    }
    found |= started & comma_ends;
    match (found & !UPPERCASE != 0, found & UPPERCASE != 0) {
        (true, _) => Normalization::Unknown,
        (false, true) => Normalization::ExceptCase,
        (false, false) => Normalization::Complete,
    }
}

/// Joins the lines of an `Accept*` header without optional whitespace, with lowercase names and the
/// shortest spelling of each weight. Members keep their order, which servers use to break ties.
#[inline(never)]
fn normalize_preferences<'a>(lines: impl Iterator<Item = &'a [u8]>) -> SmallVec<u8, 160> {
    let mut output = SmallVec::new();
    for member in lines.flat_map(|line| split_members(line, b',')).filter(|member| !member.is_empty()) {
        for (index, mut part) in split_members(member, b';').enumerate() {
            if starts_with_ignoring_case(part, "q=0.") || starts_with_ignoring_case(part, "q=1.") {
                let len = part.iter().rposition(|&byte| byte != b'0').map_or(0, |last| last + 1);
                part = part[..len].trim_suffix(b".");
            }
            if index > 0 && (part.is_empty() || part.eq_ignore_ascii_case(b"q=1")) {
                continue;
            }
            let (name, value) = part.split_at(part.iter().position(|&byte| byte == b'=').unwrap_or(part.len()));
            output.extend((!output.is_empty()).then_some(if index == 0 { b',' } else { b';' }));
            output.extend(name.iter().map(u8::to_ascii_lowercase));
            output.extend(value);
        }
    }
    output
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::test_support::seeded_config(8192))]

    #[test]
    fn line_that_passes_the_fast_check_is_normalized(line in "(a|q=|0|1|5|\\.|,|;| |\"|B){0,8}") {
        if matches!(check_normalized(line.as_bytes()), Normalization::Complete) {
            proptest::prop_assert_eq!(&*normalize_preferences([line.as_bytes()].into_iter()), line.as_bytes());
        }
    }
}
