//! How each argument of an annotated handler affects its key.

use std::hash::Hash;

use axum::{
    Extension, Form, Json,
    extract::{ConnectInfo, MatchedPath, OriginalUri, Path, Query, RawQuery, State},
};
use axum_extra::{TypedHeader, extract::Query as ExtraQuery, headers::Header};
use http::{HeaderValue, Method, Uri};
use serde::Serialize;

use crate::http::request::key::KeyWriter;

/// An argument that needs no mark, because the key covers all that it reads of the request.
#[diagnostic::on_unimplemented(
    message = "`#[cached]` cannot tell whether `{Self}` changes the response",
    label = "this argument needs a mark",
    note = "if the response depends on a part of it, name that part: `#[key(headers.get(\"x-tenant\"))] headers: HeaderMap`, \
            `#[key(jar.get(\"session\").map(Cookie::value))] jar: CookieJar`",
    note = "if the response depends on all of it, add `#[key]`",
    note = "only if the response is the same for every value, as with an access check or a connection, add `#[guard]`"
)]
pub trait UnmarkedArgument {
    const READS_QUERY: bool = false;
}

#[diagnostic::do_not_recommend]
impl<T> UnmarkedArgument for Path<T> {}

#[diagnostic::do_not_recommend]
impl<T> UnmarkedArgument for State<T> {}

#[diagnostic::do_not_recommend]
impl<T> UnmarkedArgument for Query<T> {
    const READS_QUERY: bool = true;
}

#[diagnostic::do_not_recommend]
impl<T> UnmarkedArgument for ExtraQuery<T> {
    const READS_QUERY: bool = true;
}

#[diagnostic::do_not_recommend]
impl<T: UnmarkedArgument> UnmarkedArgument for Option<T> {
    const READS_QUERY: bool = T::READS_QUERY;
}

/// A rejection is made from the same input as the value.
#[diagnostic::do_not_recommend]
impl<T: UnmarkedArgument, E> UnmarkedArgument for Result<T, E> {
    const READS_QUERY: bool = T::READS_QUERY;
}

/// A value that can be part of the key. `Kind` only keeps the implementations from overlapping.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a cache key",
    label = "this needs `Hash` and `Serialize`",
    note = "derive both for it, or for the `T` of a `Query<T>`, `Path<T>`, `Json<T>`, `Form<T>` or `Extension<T>`",
    note = "or name the parts that the response depends on: `#[key(headers.get(\"x-tenant\"))]`, \
            `#[key(jar.get(\"session\").map(Cookie::value))]`, `#[key(point.x.to_bits(), point.y.to_bits())]`",
    note = "`HashSet` and `HashMap` have no stable order: use `BTreeSet` or `BTreeMap`"
)]
pub trait KeyArgument<Kind> {
    /// Whether it replaces the raw query string.
    const REPLACES_QUERY: bool = false;

    /// Returns `None` if the request must not be cached.
    fn write_argument(&self, key: &mut KeyWriter) -> Option<()>;
}

pub struct PlainValue;
pub struct KnownType;

#[diagnostic::do_not_recommend]
impl<T: Hash + Serialize + ?Sized> KeyArgument<PlainValue> for T {
    fn write_argument(&self, key: &mut KeyWriter) -> Option<()> {
        key.value(self)
    }
}

/// Types are listed individually. Following any `Deref` would key a user's type on only a part of itself.
macro_rules! known_types {
    ($([$($generics:tt)*] $type:ty, $replaces_query:expr, |$value:ident, $key:ident| $write:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> KeyArgument<KnownType> for $type {
            const REPLACES_QUERY: bool = $replaces_query;

            fn write_argument(&self, $key: &mut KeyWriter) -> Option<()> {
                let $value = self;
                $write
            }
        }
    )*};
}

known_types! {
    [T: Hash + Serialize] Query<T>, true, |query, key| key.value(&query.0);
    [T: Hash + Serialize] ExtraQuery<T>, true, |query, key| key.value(&query.0);
    [T: Hash + Serialize] Path<T>, false, |path, key| key.value(&path.0);
    [T: Hash + Serialize] State<T>, false, |state, key| key.value(&state.0);
    [T: Hash + Serialize] Json<T>, false, |json, key| key.value(&json.0);
    [T: Hash + Serialize] Form<T>, false, |form, key| key.value(&form.0);
    [T: Hash + Serialize] Extension<T>, false, |extension, key| key.value(&extension.0);
    [T: Hash + Serialize] ConnectInfo<T>, false, |info, key| key.value(&info.0);
    [] Uri, false, |uri, key| key.value(&uri.to_string());
    [] OriginalUri, false, |uri, key| uri.0.write_argument(key);
    [] RawQuery, false, |query, key| key.value(&query.0);
    [] MatchedPath, false, |pattern, key| key.value(pattern.as_str());
    [] Method, false, |method, key| key.value(method.as_str());
    [] HeaderValue, false, |line, key| {
        key.field(line);
        Some(())
    };
    [T: Header] TypedHeader<T>, false, |header, key| {
        let mut lines = smallvec::SmallVec::<HeaderValue, 1>::new();
        header.0.encode(&mut lines);
        lines.iter().for_each(|line| key.field(line));
        key.buf.push_absent();
        Some(())
    };
    [T: KeyArgument<KnownType>] &T, T::REPLACES_QUERY, |reference, key| T::write_argument(reference, key);
    [T: KeyArgument<KnownType>] Option<T>, false, |option, key| {
        key.buf.push_fixed([option.is_some().into()]);
        option.as_ref().map_or(Some(()), |value| value.write_argument(key))
    };
    // A rejection has no encoding, so its request is not cached.
    [T: KeyArgument<KnownType>, E] Result<T, E>, T::REPLACES_QUERY, |result, key| result.as_ref().ok()?.write_argument(key);
}

/// Collects a handler's arguments into its key.
pub struct KeyBuilder<'a> {
    key: &'a mut KeyWriter,
    reads_query: bool,
    replaces_query: bool,
}

impl<'a> KeyBuilder<'a> {
    /// `reads_query` is set if the body reads a guard, which may have been extracted from the query.
    #[inline]
    pub(super) fn new(key: &'a mut KeyWriter, reads_query: bool) -> Self {
        Self { key, reads_query, replaces_query: false }
    }

    #[inline]
    pub fn add_unmarked<T: UnmarkedArgument>(&mut self, _: &T) {
        self.reads_query |= T::READS_QUERY;
    }

    /// Adds a `#[key]` argument.
    #[inline]
    pub fn add_key<Kind, T: KeyArgument<Kind> + ?Sized>(&mut self, argument: &T) -> Option<()> {
        self.replaces_query |= T::REPLACES_QUERY;
        argument.write_argument(self.key)
    }

    /// Adds an expression of `#[key(...)]`. The body can read the rest of that argument, so the raw query stays.
    #[inline]
    pub fn add_expression<Kind, T: KeyArgument<Kind> + ?Sized>(&mut self, value: &T) -> Option<()> {
        self.reads_query = true;
        value.write_argument(self.key)
    }

    #[inline]
    pub(super) fn needs_raw_query(&self) -> bool {
        self.reads_query || !self.replaces_query
    }
}
