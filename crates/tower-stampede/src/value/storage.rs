//! Where the values of a type are stored, and their encoding in a remote record.

use serde::{Serialize, de::DeserializeOwned};

use super::size::Measurement;

/// Where a [`Values`](crate::Values) keeps its entries: [`Shared`] or [`Local`]. It is sealed.
pub trait Storage<V>: sealed::ValueCodec<V> + Send + Sync + 'static {}

/// In memory and in Redis.
#[derive(Debug)]
pub enum Shared {}

/// In memory only.
#[derive(Debug)]
pub enum Local {}

impl<V: Serialize + DeserializeOwned + PartialEq> Storage<V> for Shared {}

impl<V> Storage<V> for Local {}

pub(super) mod sealed {
    pub trait ValueCodec<V> {
        const IS_LOCAL: bool;

        fn encode(_value: &V, _output: &mut Vec<u8>) -> Option<()> {
            None
        }

        fn decode(_bytes: &[u8]) -> Option<(V, super::Measurement)> {
            None
        }
    }
}

impl<V> sealed::ValueCodec<V> for Local {
    const IS_LOCAL: bool = true;
}

/// A fingerprint, and then MessagePack with field names. That is self-describing, as `flatten` and
/// untagged enums require. They read their fields in the human-readable form, so that is what is written.
impl<V: Serialize + DeserializeOwned + PartialEq> sealed::ValueCodec<V> for Shared {
    const IS_LOCAL: bool = false;

    /// Fails unless decoding gives an equal value.
    #[cfg(feature = "redis")]
    fn encode(value: &V, output: &mut Vec<u8>) -> Option<()> {
        let start = output.len();
        output.extend_from_slice(&compute_fingerprint(value)?);
        let serialized =
            value.serialize(&mut rmp_serde::Serializer::new(&mut *output).with_struct_map().with_human_readable());
        let is_exact =
            serialized.is_ok() && Self::decode(&output[start..]).is_some_and(|(copy, _): (V, _)| copy == *value);
        if !is_exact {
            warn_once_about_round_trip(std::any::type_name::<V>());
        }
        is_exact.then_some(())
    }

    #[cfg(feature = "redis")]
    fn decode(bytes: &[u8]) -> Option<(V, Measurement)> {
        /// Deeper data is rejected before it can overflow the stack.
        const MAX_DEPTH: usize = 128;

        let (fingerprint, data) = bytes.split_first_chunk()?;
        let mut deserializer = rmp_serde::Deserializer::from_read_ref(data).with_human_readable();
        deserializer.set_max_depth(MAX_DEPTH);
        let value = V::deserialize(&mut deserializer).ok();
        let Some(value) = value.filter(|value| compute_fingerprint(value) == Some(*fingerprint)) else {
            tracing::debug!(r#type = std::any::type_name::<V>(), "a value in Redis does not match its type");
            return None;
        };
        super::size::measure_value(&value, usize::MAX).map(|measurement| (value, measurement))
    }
}

#[cfg(feature = "redis")]
fn warn_once_about_round_trip(type_name: &'static str) {
    static REPORTED_TYPES: parking_lot::Mutex<Vec<&str>> = parking_lot::Mutex::new(Vec::new());
    let mut reported = REPORTED_TYPES.lock();
    if !reported.contains(&type_name) {
        reported.push(type_name);
        tracing::warn!(
            r#type = type_name,
            "a value changes when serialized and deserialized, so it is not written to Redis"
        );
    }
}

/// A digest of the structure and contents of `value`. A decoded value must have the digest of the
/// encoded one, so a record from before its type changed is a miss.
#[cfg(feature = "redis")]
fn compute_fingerprint(value: &impl Serialize) -> Option<[u8; 16]> {
    let encoding = crate::model::canonical::encode_unordered(value, xxhash_rust::xxh3::xxh3_64).ok()?;
    blake3::hash(&encoding).as_bytes().first_chunk().copied()
}

#[cfg(all(test, feature = "redis"))]
proptest::proptest! {
    #![proptest_config(crate::test_support::seeded_config(2048))]

    #[test]
    fn fingerprint_ignores_only_the_order_of_members(
        mut a in proptest::collection::vec(0..3u8, 0..4),
        mut b in proptest::collection::vec(0..3u8, 0..4),
    ) {
        let [first, second] = [&a, &b].map(compute_fingerprint);
        a.sort_unstable();
        b.sort_unstable();
        proptest::prop_assert_eq!(first == second, a == b);
    }
}
