//! Groups paths by route: a path's class is its segments, with those that are parameters left out.

use super::invalidation::decode_path;
use crate::model::tag::ClassId;

/// Segments beyond this number always count as parameters.
const MAX_LITERAL_SEGMENTS: usize = 5;

/// Without a route pattern, a longer segment counts as a parameter.
const MAX_LITERAL_BYTES: usize = 24;

/// The hashes of a path's first segments. FNV-1a is the same on every node, and a collision only causes an extra purge.
pub(super) struct PathSegments {
    hashes: [u64; MAX_LITERAL_SEGMENTS],
    count: usize,
    /// Bit `n` is set if segment `n` is a literal in the request's route.
    literal_mask: u32,
    /// `literal_mask` is a guess from the path alone.
    pub is_inferred: bool,
}

fn hash_fnv(hash: u64, input: u64) -> u64 {
    (hash ^ input).wrapping_mul(0x100_0000_01b3)
}

const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;

impl PathSegments {
    pub fn new(path: &str, route_pattern: Option<&str>) -> Self {
        let path = decode_path(path);
        let segments = || path.split(|&byte| byte == b'/').skip(1);
        let count = segments().count();
        let mut pattern = route_pattern
            .filter(|pattern| !pattern.contains("{*") && pattern.matches('/').count() == count)
            .map(|pattern| pattern.split('/').skip(1));
        let mut result = Self { hashes: [0; _], count, literal_mask: 0, is_inferred: pattern.is_none() };
        for (index, segment) in segments().take(MAX_LITERAL_SEGMENTS).enumerate() {
            result.hashes[index] = segment.iter().map(|&byte| byte.into()).fold(FNV_OFFSET, hash_fnv);
            let is_literal = match pattern.as_mut().and_then(Iterator::next) {
                Some(pattern) => !pattern.contains('{'),
                None => (index + 1 < count || count == 1) && is_word(segment),
            };
            result.literal_mask |= u32::from(is_literal) << index;
        }
        result
    }

    /// The class of the request's own route.
    pub fn class(&self) -> ClassId {
        self.compute_class(self.literal_mask)
    }

    /// The class of all paths with this number of segments.
    pub fn widest_class(&self) -> ClassId {
        self.compute_class(0)
    }

    /// Every class that contains the path.
    pub fn list_classes(&self) -> impl Iterator<Item = ClassId> + Clone {
        (0..1 << self.count.min(MAX_LITERAL_SEGMENTS)).map(|literal_mask| self.compute_class(literal_mask))
    }

    fn compute_class(&self, literal_mask: u32) -> ClassId {
        let literals =
            (0..).zip(self.hashes).map(|(index, hash)| if literal_mask >> index & 1 == 1 { hash } else { 0 });
        let hash =
            literals.fold(hash_fnv(FNV_OFFSET, self.count as u64), |class, hash| hash_fnv(class.rotate_left(29), hash));
        let first_segment = if literal_mask & 1 == 1 { self.hashes[0] % 255 + 1 } else { 0 };
        ClassId::new((self.count.min(15) << 8) as u16 | first_segment as u16, hash.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

/// Whether `segment` looks like part of a route, as `products` and `v2` do and ids do not.
fn is_word(segment: &[u8]) -> bool {
    let is_version = matches!(segment, [b'v', digit] if digit.is_ascii_digit());
    is_version || (segment.len() <= MAX_LITERAL_BYTES && !segment.iter().any(u8::is_ascii_digit))
}
