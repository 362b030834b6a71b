//! A write-only serde format in which two values have the same encoding only if their type names,
//! structure and contents are equal. No common format has that property: JSON and CBOR encode
//! `Some(None)` as `None`, postcard omits skipped fields, and all depend on a `HashMap`'s order.

use std::fmt;

use serde::{Serialize, ser};

/// The value's `Serialize` implementation failed.
#[derive(Debug, thiserror::Error)]
#[error("the value cannot be serialized")]
pub(crate) struct SerializeError;

impl ser::Error for SerializeError {
    /// Discards the message, which may contain the value.
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self
    }
}

type Result<T = ()> = std::result::Result<T, SerializeError>;

/// Appends the encoding of `value` to `output`. Map entries are sorted.
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T, output: &mut Vec<u8>) -> Result {
    value.serialize(&mut Encoder { output, hash_member: None })
}

/// As [`encode`], but each map and sequence is replaced by the sum of `hash_member` over its members.
/// Two copies of a `HashSet` then have the same encoding. It does not resist crafted collisions.
#[cfg(feature = "redis")]
pub(crate) fn encode_unordered<T: Serialize>(value: &T, hash_member: fn(&[u8]) -> u64) -> Result<Vec<u8>> {
    let mut output = Vec::new();
    value.serialize(&mut Encoder { output: &mut output, hash_member: Some(hash_member) })?;
    Ok(output)
}

struct Encoder<'a> {
    output: &'a mut Vec<u8>,
    hash_member: Option<fn(&[u8]) -> u64>,
}

/// Encodes the members of a sequence, map, tuple or struct.
struct CompoundEncoder<'e, 'a> {
    encoder: &'e mut Encoder<'a>,
    order: MemberOrder,
}

enum MemberOrder {
    Preserved,
    /// Holds the start offset of each member.
    Sorted(Vec<usize>),
    /// Each member is encoded at `start`, added to `sum` and then removed.
    Summed {
        start: usize,
        sum: u64,
        hash_member: fn(&[u8]) -> u64,
    },
}

impl<'a> Encoder<'a> {
    fn write_token(&mut self, marker: u8, text: &[u8]) -> Result {
        self.output.push(marker);
        match u8::try_from(text.len()) {
            Ok(len) if len < u8::MAX => self.output.push(len),
            _ => self.output.extend([u8::MAX].into_iter().chain((text.len() as u64).to_le_bytes())),
        }
        self.output.extend_from_slice(text);
        Ok(())
    }

    fn write_marker(&mut self, marker: u8) -> Result {
        self.output.push(marker);
        Ok(())
    }

    fn begin_compound<'e>(&'e mut self, marker: u8, name: &str) -> Result<CompoundEncoder<'e, 'a>> {
        self.write_token(marker, name.as_bytes())?;
        Ok(CompoundEncoder { encoder: self, order: MemberOrder::Preserved })
    }

    fn begin_collection<'e>(&'e mut self, marker: u8, order: MemberOrder) -> Result<CompoundEncoder<'e, 'a>> {
        self.write_token(marker, b"")?;
        let start = self.output.len();
        let order = self.hash_member.map_or(order, |hash_member| MemberOrder::Summed { start, sum: 0, hash_member });
        Ok(CompoundEncoder { encoder: self, order })
    }
}

macro_rules! serialize_numbers {
    ($($method:ident($number:ty) = $marker:literal,)*) => {$(
        fn $method(self, number: $number) -> Result {
            self.output.push($marker);
            self.output.extend_from_slice(&number.to_le_bytes());
            Ok(())
        }
    )*};
}

type Name = &'static str;

impl<'e, 'a> ser::Serializer for &'e mut Encoder<'a> {
    type Ok = ();
    type Error = SerializeError;
    type SerializeSeq = CompoundEncoder<'e, 'a>;
    type SerializeTuple = CompoundEncoder<'e, 'a>;
    type SerializeTupleStruct = CompoundEncoder<'e, 'a>;
    type SerializeTupleVariant = CompoundEncoder<'e, 'a>;
    type SerializeMap = CompoundEncoder<'e, 'a>;
    type SerializeStruct = CompoundEncoder<'e, 'a>;
    type SerializeStructVariant = CompoundEncoder<'e, 'a>;

    serialize_numbers! {
        serialize_i8(i8) = 1, serialize_i16(i16) = 2, serialize_i32(i32) = 3, serialize_i64(i64) = 4,
        serialize_i128(i128) = 5, serialize_u8(u8) = 6, serialize_u16(u16) = 7, serialize_u32(u32) = 8,
        serialize_u64(u64) = 9, serialize_u128(u128) = 10, serialize_f32(f32) = 11, serialize_f64(f64) = 12,
    }

    fn serialize_bool(self, value: bool) -> Result {
        self.write_marker(if value { b'T' } else { b'F' })
    }

    fn serialize_char(self, value: char) -> Result {
        self.write_marker(b'c')?;
        self.serialize_u32(value.into())
    }

    fn serialize_str(self, value: &str) -> Result {
        self.write_marker(b's')?;
        self.serialize_bytes(value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.write_token(b'b', value)
    }

    fn serialize_none(self) -> Result {
        self.write_marker(b'N')
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.write_marker(b'S')?;
        value.serialize(self)
    }

    fn serialize_unit(self) -> Result {
        self.serialize_unit_struct("")
    }

    fn serialize_unit_struct(self, name: Name) -> Result {
        self.write_token(b'u', name.as_bytes())
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Result {
        self.write_token(b'v', variant.as_bytes())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Result {
        self.write_token(b'n', name.as_bytes())?;
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, variant: Name, value: &T) -> Result {
        self.write_token(b'w', variant.as_bytes())?;
        value.serialize(self)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self::SerializeSeq> {
        self.begin_collection(b'[', MemberOrder::Preserved)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self::SerializeMap> {
        self.begin_collection(b'{', MemberOrder::Sorted(Vec::new()))
    }

    fn serialize_tuple(self, _: usize) -> Result<Self::SerializeTuple> {
        self.begin_compound(b'(', "")
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Result<Self::SerializeTuple> {
        self.begin_compound(b'(', name)
    }

    fn serialize_struct(self, name: Name, _: usize) -> Result<Self::SerializeStruct> {
        self.begin_compound(b'r', name)
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Result<Self::SerializeTuple> {
        self.begin_compound(b'x', variant)
    }

    fn serialize_struct_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Result<Self::SerializeStruct> {
        self.begin_compound(b'y', variant)
    }
}

impl CompoundEncoder<'_, '_> {
    /// Encodes `value` as the last or only part of a member.
    fn finish_member<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        value.serialize(&mut *self.encoder)?;
        if let MemberOrder::Summed { start, sum, hash_member } = &mut self.order {
            *sum = sum.wrapping_add(hash_member(&self.encoder.output[*start..]));
            self.encoder.output.truncate(*start);
        }
        Ok(())
    }

    fn finish_compound(self) -> Result {
        let output = &mut *self.encoder.output;
        match self.order {
            MemberOrder::Sorted(starts) if starts.len() > 1 => {
                let first = starts[0];
                let unsorted = output.split_off(first);
                let ends = starts[1..].iter().map(|start| start - first).chain([unsorted.len()]);
                let mut members: Vec<_> =
                    starts.iter().zip(ends).map(|(start, end)| &unsorted[start - first..end]).collect();
                members.sort_unstable();
                members.into_iter().for_each(|member| output.extend_from_slice(member));
            }
            MemberOrder::Summed { sum, .. } => output.extend_from_slice(&sum.to_le_bytes()),
            MemberOrder::Preserved | MemberOrder::Sorted(_) => {}
        }
        self.encoder.write_marker(b'.')
    }
}

macro_rules! impl_compound {
    ($($trait:ident::$method:ident($($name:ident)?) { $($other_methods:tt)* })*) => {$(
        impl ser::$trait for CompoundEncoder<'_, '_> {
            type Ok = ();
            type Error = SerializeError;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Result {
                $(self.encoder.write_token(b'f', $name.as_bytes())?;)?
                self.finish_member(value)
            }

            $(
                /// A skipped field is part of the structure.
                fn skip_field(&mut self, $name: Name) -> Result {
                    self.encoder.write_token(b'-', $name.as_bytes())
                }
            )?

            $($other_methods)*

            fn end(self) -> Result {
                self.finish_compound()
            }
        }
    )*};
}

impl_compound! {
    SerializeSeq::serialize_element() {}
    SerializeTuple::serialize_element() {}
    SerializeTupleStruct::serialize_field() {}
    SerializeTupleVariant::serialize_field() {}
    SerializeStruct::serialize_field(name) {}
    SerializeStructVariant::serialize_field(name) {}
    SerializeMap::serialize_value() {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
            if let MemberOrder::Sorted(starts) = &mut self.order {
                starts.push(self.encoder.output.len());
            }
            key.serialize(&mut *self.encoder)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::test_support::seeded_config;

    fn to_bytes(value: &impl Serialize) -> Vec<u8> {
        let mut output = Vec::new();
        encode(value, &mut output).unwrap();
        output
    }

    #[test]
    fn map_order_does_not_affect_encoding() {
        let build_map = || (0..100).map(|number| (number.to_string(), number)).collect::<HashMap<_, _>>();
        assert_eq!(to_bytes(&build_map()), to_bytes(&build_map()));
    }

    fn arbitrary_nested() -> impl Strategy<Value = Vec<(Option<Option<bool>>, Vec<String>)>> {
        vec((any::<Option<Option<bool>>>(), vec("[.s\\[]{0,2}", 0..3)), 0..3)
    }

    proptest! {
        #![proptest_config(seeded_config(2048))]

        #[test]
        fn encoding_is_injective(a in arbitrary_nested(), b in arbitrary_nested()) {
            prop_assert_eq!(to_bytes(&a) == to_bytes(&b), a == b);
        }
    }
}
