//! Estimates the memory that a value holds from its `Serialize` implementation.

use serde::{Serialize, ser};

use crate::model::canonical::SerializeError;

/// The size of a `String` or `Vec`.
const HANDLE_BYTES: usize = 24;
/// The allocator's approximate overhead per allocation.
const ALLOCATION_BYTES: usize = 16;
/// An enum's discriminant with its padding.
const DISCRIMINANT_BYTES: usize = 8;

/// What the cache needs to know about a value in order to store it.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// The bytes that the value holds, including its own size.
    pub(super) bytes: usize,
    pub(super) is_none: bool,
}

/// Returns `None` if `value` cannot be serialized. Stops as soon as its size exceeds `max_bytes`.
pub(super) fn measure_value<T: Serialize>(value: &T, max_bytes: usize) -> Option<Measurement> {
    let mut estimator = SizeEstimator { inline_bytes: 0, heap_bytes: 0, max_bytes, field_count: 0, is_none: false };
    let result = estimator.add_field(value);
    let bytes = estimator.inline_bytes + estimator.heap_bytes;
    (result.is_ok() || bytes > max_bytes).then_some(Measurement { bytes, is_none: estimator.is_none })
}

struct SizeEstimator {
    field_count: usize,
    is_none: bool,
    /// Bytes outside any collection.
    inline_bytes: usize,
    heap_bytes: usize,
    max_bytes: usize,
}

type Step = Result<(), SerializeError>;
type Name = &'static str;

impl SizeEstimator {
    fn add_bytes(&mut self, inline_bytes: usize, heap_bytes: usize) -> Step {
        self.inline_bytes += inline_bytes;
        self.heap_bytes += heap_bytes;
        (self.heap_bytes <= self.max_bytes).ok_or(SerializeError)
    }

    /// The size of a field is known, and includes what its `Serialize` omits.
    fn add_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Step {
        self.field_count += 1;
        let minimum = self.inline_bytes + size_of_val(value);
        value.serialize(&mut *self)?;
        self.inline_bytes = self.inline_bytes.max(minimum);
        Ok(())
    }

    /// serde passes a collection's members by reference, so their size is the sum of their parts.
    fn add_member<T: Serialize + ?Sized>(&mut self, value: &T, capacity_percent: usize) -> Step {
        self.field_count += 1;
        let outer_bytes = std::mem::take(&mut self.inline_bytes);
        value.serialize(&mut *self)?;
        let member_bytes = std::mem::replace(&mut self.inline_bytes, outer_bytes);
        self.add_bytes(0, member_bytes * capacity_percent / 100)
    }

    fn add_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Step {
        self.add_member(value, 100)
    }

    /// Maps are about two thirds full.
    fn add_map_member<T: Serialize + ?Sized>(&mut self, value: &T) -> Step {
        self.add_member(value, 150)
    }
}

/// Each method adds a fixed number of inline and heap bytes.
macro_rules! fixed_sizes {
    ($output:ty, $finish:expr; $($method:ident($($argument:ty),*) = ($inline:expr, $heap:expr),)*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output, SerializeError> {
            self.add_bytes($inline, $heap).map(|()| $finish(self))
        }
    )*};
}

impl ser::Serializer for &mut SizeEstimator {
    type Ok = ();
    type Error = SerializeError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fixed_sizes! {
        (), |_| ();
        serialize_bool(bool) = (1, 0), serialize_char(char) = (4, 0),
        serialize_i8(i8) = (1, 0), serialize_i16(i16) = (2, 0), serialize_i32(i32) = (4, 0), serialize_i64(i64) = (8, 0),
        serialize_u8(u8) = (1, 0), serialize_u16(u16) = (2, 0), serialize_u32(u32) = (4, 0), serialize_u64(u64) = (8, 0),
        serialize_i128(i128) = (16, 0), serialize_u128(u128) = (16, 0),
        serialize_f32(f32) = (4, 0), serialize_f64(f64) = (8, 0),
        serialize_unit() = (0, 0), serialize_unit_struct(Name) = (0, 0),
        serialize_unit_variant(Name, u32, Name) = (DISCRIMINANT_BYTES, 0),
    }

    fixed_sizes! {
        Self, std::convert::identity;
        serialize_seq(Option<usize>) = (HANDLE_BYTES, ALLOCATION_BYTES),
        // The smallest node of a map has capacity for several entries.
        serialize_map(Option<usize>) = (HANDLE_BYTES, ALLOCATION_BYTES + 8 * HANDLE_BYTES),
        serialize_tuple(usize) = (0, 0), serialize_tuple_struct(Name, usize) = (0, 0),
        serialize_struct(Name, usize) = (0, 0),
        serialize_tuple_variant(Name, u32, Name, usize) = (0, 0),
        serialize_struct_variant(Name, u32, Name, usize) = (0, 0),
    }

    fn serialize_none(self) -> Step {
        self.is_none = self.field_count == 1;
        self.add_bytes(DISCRIMINANT_BYTES, 0)
    }

    fn serialize_str(self, value: &str) -> Step {
        self.serialize_bytes(value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Step {
        self.add_bytes(HANDLE_BYTES, ALLOCATION_BYTES + value.len())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Step {
        self.inline_bytes += align_of_val(value);
        self.add_field(value)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Step {
        self.add_field(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, _: Name, value: &T) -> Step {
        self.inline_bytes += DISCRIMINANT_BYTES;
        self.add_field(value)
    }
}

macro_rules! impl_compound {
    ($($trait:ident { $($method:ident($($name:ty)?) => $add:ident),* })*) => {$(
        impl ser::$trait for &mut SizeEstimator {
            type Ok = ();
            type Error = SerializeError;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Step {
                self.$add(value)
            })*

            fn end(self) -> Step {
                Ok(())
            }
        }
    )*};
}

impl_compound! {
    SerializeSeq { serialize_element() => add_element }
    SerializeTuple { serialize_element() => add_field }
    SerializeTupleStruct { serialize_field() => add_field }
    SerializeTupleVariant { serialize_field() => add_field }
    SerializeStruct { serialize_field(Name) => add_field }
    SerializeStructVariant { serialize_field(Name) => add_field }
    SerializeMap { serialize_key() => add_map_member, serialize_value() => add_map_member }
}
