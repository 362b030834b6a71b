//! `Vary`: which requests a response applies to.

use std::cell::RefCell;

use http::{HeaderMap, HeaderName, header};

use super::fields::{list_members, list_weighted_members, split_members, to_lowercase};
use crate::model::key::Selector;

/// A response that varies on more headers than this is not shared.
const MAX_VARY_HEADERS: usize = 32;

/// Number of selectors that each thread memoizes, and the maximum length of their input.
const MEMO_CAPACITY: usize = 16;
const MAX_MEMO_INPUT_BYTES: usize = 512;

/// The subset of a key's requests that a response applies to.
pub(crate) struct Variant {
    pub names: Vec<HeaderName>,
    pub selector: Selector,
    pub is_head_only: bool,
}

impl Variant {
    /// Returns the selector of the variant for `request`, unless that is this one.
    pub fn select_other(&self, request: &HeaderMap, is_head: bool) -> Option<Selector> {
        let mut selector = get_memoized_selector(&self.names, request);
        // Gives GET its own variant beside that of HEAD.
        selector[0] ^= u8::from(self.is_head_only && !is_head);
        (selector != self.selector).then_some(selector)
    }
}

/// Returns the sorted header names that a response varies on, or `None` if no other request can match it.
pub(crate) fn parse_vary(headers: &HeaderMap) -> Option<Vec<HeaderName>> {
    let parse_name = |member: &[u8]| HeaderName::from_bytes(member).ok().filter(|name| name != "*");
    let mut names = list_members(headers, &header::VARY).map(parse_name).collect::<Option<Vec<_>>>()?;
    // An encoded body must not reach every client, even if the origin omits `Vary`.
    names.extend(headers.contains_key(header::CONTENT_ENCODING).then_some(header::ACCEPT_ENCODING));
    names.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    (names.len() <= MAX_VARY_HEADERS).then_some(names)
}

/// A digest of the normalized values of the headers `names` in `request`. The values themselves are
/// not stored, because they may be credentials.
pub(crate) fn compute_selector(names: &[HeaderName], request: &HeaderMap) -> Selector {
    let mut hasher = blake3::Hasher::new();
    for name in names {
        // No header contains a line feed or a NUL.
        hasher.update(name.as_ref()).update(if request.contains_key(name) { b"\n:" } else { b"\n" });
        if name == header::ACCEPT_ENCODING || name == header::ACCEPT_LANGUAGE {
            hash_preferences(name, request, &mut hasher);
        } else {
            for member in request.get_all(name).iter().flat_map(|line| split_members(line.as_bytes(), b',')) {
                hasher.update(member).update(b"\n");
            }
        }
        hasher.update(&[0]);
    }
    let mut selector = Selector::default();
    selector.copy_from_slice(&hasher.finalize().as_bytes()[..size_of::<Selector>()]);
    selector
}

fn hash_preferences(name: &HeaderName, request: &HeaderMap, hasher: &mut blake3::Hasher) {
    let mut choices: Vec<_> =
        list_weighted_members(request, name).map(|(choice, weight)| (to_lowercase(choice), weight)).collect();
    // The order of encodings is insignificant. Servers pick the first of two equally weighted languages.
    if name == header::ACCEPT_ENCODING {
        choices.sort_unstable();
        choices.dedup();
    }
    for (choice, weight) in choices {
        hasher.update(&choice).update(b"\n").update(&weight.to_le_bytes());
    }
}

/// The most recently computed selectors by their raw input, so that a hit computes no digest.
#[derive(Default)]
struct SelectorMemo {
    input: Vec<u8>,
    selectors: Vec<(Box<[u8]>, Selector)>,
}

thread_local! {
    static MEMO: RefCell<SelectorMemo> = RefCell::default();
}

fn get_memoized_selector(names: &[HeaderName], request: &HeaderMap) -> Selector {
    let look_up = |memo: &RefCell<SelectorMemo>| {
        let SelectorMemo { input, selectors } = &mut *memo.borrow_mut();
        input.clear();
        for name in names {
            let lines = request.get_all(name).into_iter().map(|line| line.as_bytes());
            for part in std::iter::once(name.as_ref()).chain(lines) {
                (input.len() + part.len() <= MAX_MEMO_INPUT_BYTES).then(|| input.extend_from_slice(part))?;
                input.push(b'\n');
            }
            input.push(0);
        }
        if let Some((_, selector)) = selectors.iter().find(|(known, _)| **known == **input) {
            return Some(*selector);
        }
        selectors.truncate(MEMO_CAPACITY - 1);
        selectors.insert(0, (input[..].into(), compute_selector(names, request)));
        Some(selectors[0].1)
    };
    MEMO.try_with(look_up).ok().flatten().unwrap_or_else(|| compute_selector(names, request))
}
