//! Cache keys. A key is a sequence of length-prefixed fields, so the encoding is injective.

use std::{
    cell::Cell,
    hash::{BuildHasher, Hash, Hasher, RandomState},
    ops::Deref,
    sync::{Arc, LazyLock},
};

use super::canonical;

const MAX_KEY_BYTES: usize = 16 << 10;
/// A serialized value longer than this is replaced by its digest.
const MAX_VALUE_BYTES: usize = 256;

/// Length prefixes from `MARKED_FIELD` upwards are type markers.
const MARKED_FIELD: u8 = 251;
const LONG_FIELD: u8 = 252;
const VALUE: u8 = 253;
const ABSENT: u8 = 254;
const VARIANT: u8 = 255;
/// Directly follows a `VALUE`, so its position identifies it.
const HASH_INPUT: u8 = VALUE;

#[derive(Clone, Copy)]
pub(crate) enum Section {
    Layer = 1,
    Headers = 2,
    Url = 3,
}

/// Identifies one of the variants of a key.
pub(crate) type Selector = [u8; 16];

/// Key bytes with their hash, which is computed once per request and used by every table.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct HashedKey<B> {
    pub hash: u64,
    /// Length without the variant suffix.
    base_len: u32,
    bytes: B,
}

pub(crate) type Key = HashedKey<Arc<[u8]>>;
pub(crate) type KeyRef<'a> = HashedKey<&'a [u8]>;

impl Key {
    pub fn borrowed(&self) -> KeyRef<'_> {
        HashedKey { hash: self.hash, base_len: self.base_len, bytes: &self.bytes }
    }

    /// The key without its variant suffix.
    pub fn base(&self) -> &[u8] {
        &self.bytes[..self.base_len as usize]
    }

    /// The variant suffix, if there is one.
    pub fn selector(&self) -> Option<Selector> {
        self.bytes[self.base_len as usize..].last_chunk().copied()
    }

    /// As [`KeyBuf::select_variant`].
    pub fn select_variant(&self, selector: &Selector) -> Self {
        let mut key = KeyBuf::from_bytes(self);
        key.variant_start = self.selector().map(|_| self.base().len());
        key.select_variant(selector);
        key.to_key()
    }
}

impl Deref for Key {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<B> Hash for HashedKey<B> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl quick_cache::Equivalent<Key> for KeyRef<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        self.hash == key.hash && *self.bytes == *key.bytes
    }
}

/// The first byte of a key, which separates the keys of the interfaces.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum KeySpace {
    Url = 1,
    Custom = 2,
    #[cfg(feature = "macros")]
    Handler = 3,
    Value = 4,
    NamedValue = 5,
}

thread_local! {
    static SPARE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A key under construction. It reuses a per-thread buffer, so a hit does not allocate for its key.
pub(crate) struct KeyBuf {
    bytes: Vec<u8>,
    is_too_long: bool,
    variant_start: Option<usize>,
    /// Set by the first lookup, after which only the variant may change.
    hash: Cell<Option<u64>>,
}

impl KeyBuf {
    #[inline(always)]
    pub fn new(space: KeySpace) -> Self {
        Self::from_bytes(&[space as u8])
    }

    #[inline(always)]
    pub fn from_bytes(prefix: &[u8]) -> Self {
        let mut bytes = SPARE_BUFFER.try_with(Cell::take).unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(prefix);
        Self { bytes, is_too_long: false, variant_start: None, hash: Cell::new(None) }
    }

    /// Appends bytes without a length prefix. The preceding bytes must determine their length.
    #[inline]
    pub fn push_fixed<const N: usize>(&mut self, bytes: [u8; N]) {
        self.bytes.extend_from_slice(&bytes);
    }

    /// Appends the canonical encoding of `value`. Returns `None` if its `Serialize` fails.
    pub fn push_value(&mut self, value: &(impl serde::Serialize + ?Sized)) -> Option<()> {
        let start = self.bytes.len();
        self.bytes.push(VALUE);
        canonical::encode(value, &mut self.bytes).ok()?;
        self.digest_if_long(start);
        Some(())
    }

    /// Appends the input that `value` gives to a hasher, which covers fields that `Serialize` skips.
    pub fn push_hash_input(&mut self, value: &(impl Hash + ?Sized)) {
        struct InputRecorder<'a>(&'a mut Vec<u8>);
        impl Hasher for InputRecorder<'_> {
            fn write(&mut self, bytes: &[u8]) {
                self.0.extend_from_slice(bytes);
            }

            /// Only the input is used.
            fn finish(&self) -> u64 {
                0
            }
        }
        let start = self.bytes.len();
        self.push_fixed([HASH_INPUT, 0]);
        value.hash(&mut InputRecorder(&mut self.bytes));
        // The length fits, or else the digest replaces it.
        self.bytes[start + 1] = (self.bytes.len() - start - 1) as u8;
        self.digest_if_long(start);
    }

    fn digest_if_long(&mut self, start: usize) {
        if self.bytes.len() - start > MAX_VALUE_BYTES {
            let digest = blake3::hash(&self.bytes[start..]);
            self.bytes.truncate(start + 1);
            self.bytes.shrink_to(MAX_KEY_BYTES);
            // No canonical encoding or length starts with 0.
            self.bytes.push(0);
            self.push_fixed(*digest.as_bytes());
        }
    }

    /// Starts a part that most keys omit. No marked field has the length prefix `ABSENT`.
    #[inline]
    pub fn begin_section(&mut self, section: Section) {
        self.push_fixed([MARKED_FIELD, ABSENT, section as u8]);
    }

    #[inline(always)]
    pub fn push_field(&mut self, field: &[u8]) {
        if field.len() < usize::from(MARKED_FIELD) && self.bytes.len() + field.len() <= MAX_KEY_BYTES {
            self.bytes.push(field.len() as u8);
            self.bytes.extend_from_slice(field);
        } else {
            self.push_long_field(field);
        }
    }

    #[cold]
    fn push_long_field(&mut self, field: &[u8]) {
        self.is_too_long |= self.bytes.len() + field.len() > MAX_KEY_BYTES;
        if !self.is_too_long {
            self.bytes.push(LONG_FIELD);
            self.push_fixed((field.len() as u16).to_le_bytes());
            self.bytes.extend_from_slice(field);
        }
    }

    #[inline(always)]
    pub fn push_lowercase_field(&mut self, field: &[u8]) {
        self.push_field(field);
        if field.iter().any(u8::is_ascii_uppercase) && !self.is_too_long {
            let start = self.bytes.len() - field.len();
            self.bytes[start..].make_ascii_lowercase();
        }
    }

    /// Appends a field that most keys omit. Its marker distinguishes it from a plain field.
    #[inline]
    pub fn push_marked_field(&mut self, field: &[u8]) {
        self.bytes.push(MARKED_FIELD);
        self.push_field(field);
    }

    /// Appends the marker of a missing field, which also terminates a list of fields.
    #[inline]
    pub fn push_absent(&mut self) {
        self.bytes.push(ABSENT);
    }

    #[inline(always)]
    pub fn push_optional_field(&mut self, field: Option<&[u8]>) {
        match field {
            Some(field) => self.push_field(field),
            None => self.push_absent(),
        }
    }

    /// Turns this into the key of the variant `selector`. A variant can have variants of its own,
    /// so `selector` is mixed with the previous suffix: the chain of keys never revisits one.
    pub fn select_variant(&mut self, selector: &Selector) {
        let start = *self.variant_start.get_or_insert(self.bytes.len());
        let previous = self.bytes[start..].last_chunk().map_or(0, |&suffix| u128::from_le_bytes(suffix));
        self.bytes.truncate(start);
        self.bytes.push(VARIANT);
        self.push_fixed(previous.wrapping_mul(3).wrapping_add(u128::from_le_bytes(*selector)).to_le_bytes());
        self.hash.set(None);
    }

    /// Whether a field was dropped because the key exceeded [`MAX_KEY_BYTES`]. Such a key must not be used.
    #[inline]
    pub fn is_too_long(&self) -> bool {
        self.is_too_long
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Clients control keys, so the hash is SipHash with a random key.
    pub fn borrowed(&self) -> KeyRef<'_> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let hash = self.hash.get().unwrap_or_else(|| HASHER.hash_one(&self.bytes));
        self.hash.set(Some(hash));
        HashedKey { hash, base_len: self.variant_start.unwrap_or(self.bytes.len()) as u32, bytes: &self.bytes }
    }

    pub fn to_key(&self) -> Key {
        let HashedKey { hash, base_len, bytes } = self.borrowed();
        HashedKey { hash, base_len, bytes: bytes.into() }
    }
}

impl Drop for KeyBuf {
    #[inline]
    fn drop(&mut self) {
        let _ = SPARE_BUFFER.try_with(|spare| spare.set(std::mem::take(&mut self.bytes)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};
    use quick_cache::Equivalent;

    use super::*;
    use crate::test_support::seeded_config;

    fn encode_fields(fields: &[Option<Vec<u8>>]) -> Key {
        let mut key = KeyBuf::new(KeySpace::Custom);
        fields.iter().for_each(|field| key.push_optional_field(field.as_deref()));
        key.to_key()
    }

    fn arbitrary_fields() -> impl Strategy<Value = Vec<Option<Vec<u8>>>> {
        let byte = proptest::sample::select(vec![0, 1, 2, LONG_FIELD, ABSENT, VARIANT]);
        vec(option::of(prop_oneof![vec(byte, 0..3), vec(Just(0), 249..256)]), 0..4)
    }

    proptest! {
        #![proptest_config(seeded_config(2048))]

        #[test]
        fn field_encoding_is_injective(a in arbitrary_fields(), b in arbitrary_fields()) {
            prop_assert_eq!(*encode_fields(&a) == *encode_fields(&b), a == b);
            prop_assert_ne!(&*encode_fields(&a).select_variant(&[0; 16]), &*encode_fields(&b));
        }
    }

    #[test]
    fn keys_with_equal_hashes_are_compared_by_bytes() {
        let key = KeyBuf::from_bytes(b"a").to_key();
        assert!(key.borrowed().equivalent(&key) && !KeyRef { bytes: b"b", ..key.borrowed() }.equivalent(&key));
    }

    #[test]
    fn short_field_length_never_equals_a_marker() {
        assert_eq!(encode_fields(&[Some(vec![0; 250])])[1..3], [250, 0]);
        assert_eq!(encode_fields(&[Some(vec![0; 251])])[1..3], [LONG_FIELD, 251]);
    }

    #[test]
    fn length_limit_applies_to_the_sum_of_short_fields() {
        let mut key = KeyBuf::new(KeySpace::Custom);
        (0..MAX_KEY_BYTES / 100).for_each(|_| key.push_field(&[0; 100]));
        assert!(key.is_too_long());
    }

    #[test]
    fn oversized_key_is_rejected_instead_of_truncated() {
        let mut key = KeyBuf::new(KeySpace::Custom);
        key.push_lowercase_field(&[b'A'; MAX_KEY_BYTES]);
        key.push_field(b"short");
        assert!(key.is_too_long());
    }
}
