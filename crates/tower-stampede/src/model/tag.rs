//! Tags and purges.

use serde::{Deserialize, Serialize};

/// Maximum number of tags on one entry, not counting the implicit tags of its key or path.
pub(crate) const MAX_TAGS: usize = 1024;

/// Digest of a tag, so that no user text reaches Redis. A collision only purges extra entries.
///
/// The lowest bit is always 0, because [`Purge`] uses it as a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct TagId(u64);

impl TagId {
    /// A tag that the application named.
    pub fn from_name(tag: &str) -> Self {
        Self::from_parts(b't', &[tag.as_bytes()])
    }

    /// The implicit tag that `Cache::invalidate_key` purges.
    pub fn from_key(key: &[u8]) -> Self {
        Self::from_parts(b'k', &[key])
    }

    /// The implicit tag with which a node removes the entries of `key` from the other nodes.
    pub fn for_removal(key: &[u8]) -> Self {
        Self::from_parts(b'r', &[key])
    }

    /// Digest of `parts` within the tag family `family`.
    pub fn from_parts(family: u8, parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&[family]);
        for part in parts {
            hasher.update(&(part.len() as u32).to_le_bytes()).update(part);
        }
        let [a, b, c, d, e, f, g, h, ..] = *hasher.finalize().as_bytes();
        Self(u64::from_le_bytes([a, b, c, d, e, f, g, h]) & !1)
    }
}

/// One invalidation, in the encoding of the purge log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Purge(pub u64);

impl Purge {
    pub const ALL: Self = Self(0);

    /// Removes the entries that carry `tag`, including stale ones.
    pub fn hard(tag: TagId) -> Self {
        Self(tag.0)
    }

    /// Makes the entries that carry `tag` stale.
    pub fn soft(tag: TagId) -> Self {
        Self(tag.0 | 1)
    }
}

/// A set of paths, such as those of one route. Its bits are those of its declaration in the purge
/// log: a 24-bit marker, a 12-bit shape, a 27-bit hash and a 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ClassId(pub u64);

impl ClassId {
    const MARKER: u64 = 0xde_c1a5;

    /// `shape` is a coarser digest than `hash`, which the classes of unrelated paths rarely share.
    pub fn new(shape: u16, hash: u64) -> Self {
        Self(Self::MARKER << 40 | u64::from(shape & 0xfff) << 28 | hash >> 37 << 1)
    }

    pub fn from_declaration(purge: Purge) -> Option<Self> {
        (purge.0 >> 40 == Self::MARKER && purge.0 & 1 == 0).then_some(Self(purge.0))
    }

    pub fn to_declaration(self) -> Purge {
        Purge(self.0)
    }

    pub fn shape(self) -> u16 {
        (self.0 >> 28) as u16 & 0xfff
    }

    /// The implicit tag of the class's entries.
    pub fn to_tag(self) -> TagId {
        TagId(self.0 ^ 1 << 63)
    }
}
