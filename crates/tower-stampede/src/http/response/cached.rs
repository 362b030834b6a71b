//! A response as the cache stores it, in memory and in a remote record.

use std::{
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    compression::{self, ContentCoding, Encodings},
    representation::LocalRepresentations,
};
use crate::{
    http::semantics::{
        cacheability::{CacheParameters, is_not_found},
        fields::format_number,
        vary::Variant,
    },
    model::{
        entry::{Codec, Value},
        key::Selector,
    },
};

/// Maximum number of header lines in a stored response.
pub(crate) const MAX_HEADER_LINES: usize = 1024;

/// The headers whose values usually differ between the entries of one route.
const ENTRY_HEADERS: [&[u8]; 7] =
    [b"etag", b"content-length", b"last-modified", b"date", b"expires", b"location", b"content-location"];

/// Headers are stored as text, because a `HeaderMap` would need three times the memory.
pub(crate) struct CachedResponse {
    pub status: StatusCode,
    /// A digest of the headers without the values of [`ENTRY_HEADERS`]. It is keyed, so that no origin
    /// or client can cause a collision.
    pub(super) header_digest: u64,
    /// The header lines as `name:value\n`, with [`ENTRY_HEADERS`] first, and then the body. It is a
    /// copy, so that no network buffer stays alive.
    data: Bytes,
    entry_lines_end: u32,
    headers_end: u32,
    variant: Option<Box<Variant>>,
    pub attributes: ResponseAttributes,
    is_compressible: OnceLock<bool>,
    pub encodings: Encodings,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ResponseAttributes {
    /// The age in milliseconds when received, if `Age` is to be sent.
    initial_age_ms: Option<u64>,
    pub has_generated_etag: bool,
    pub allows_authorized: bool,
    pub is_never_stale: bool,
}

impl CachedResponse {
    /// Stores `fields` and the chunks of `body`, or only the headers while the body is still
    /// arriving. `content_length` replaces that of `fields`.
    pub fn new<'a>(
        status: StatusCode,
        fields: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
        body: Option<&[Bytes]>,
        content_length: Option<u64>,
        variant: Option<Variant>,
        parameters: &CacheParameters,
    ) -> Self {
        let content_length = content_length.filter(|_| status != StatusCode::NO_CONTENT).map(format_number);
        let chunks = body.unwrap_or_default();
        let etag;
        let mut lines: SmallVec<(&[u8], &[u8]), 16> = fields
            .filter(|&(name, _)| name != header::AGE && name != header::CONTENT_LENGTH)
            .map(|(name, value)| (name.as_ref(), value.as_bytes()))
            .collect();
        lines.extend(content_length.as_ref().map(|length| (&b"content-length"[..], length.as_bytes())));
        let has_generated_etag = status == StatusCode::OK
            && body.is_some()
            && !(chunks.is_empty() && variant.as_ref().is_some_and(|variant| variant.is_head_only))
            && !lines.iter().any(|(name, _)| name == b"etag");
        if has_generated_etag {
            etag = compute_etag(chunks);
            lines.push((b"etag", &etag));
        }
        lines.sort_by_key(|(name, _)| ENTRY_HEADERS.iter().position(|known| known == name).unwrap_or(usize::MAX));
        let headers_len = lines.iter().map(|(name, value)| name.len() + value.len() + 2).sum::<usize>();
        let mut data = Vec::with_capacity(headers_len + chunks.iter().map(Bytes::len).sum::<usize>());
        for (name, value) in lines {
            [name, b":", value, b"\n"].into_iter().for_each(|part| data.extend_from_slice(part));
        }
        chunks.iter().for_each(|chunk| data.extend_from_slice(chunk));
        let attributes = ResponseAttributes {
            initial_age_ms: parameters.age.map(|age| age.as_millis() as u64),
            has_generated_etag,
            allows_authorized: parameters.allows_authorized,
            is_never_stale: parameters.is_never_stale,
        };
        Self::from_data(status, data, headers_len, variant, attributes)
    }

    fn from_data(
        status: StatusCode,
        data: Vec<u8>,
        headers_len: usize,
        variant: Option<Variant>,
        attributes: ResponseAttributes,
    ) -> Self {
        static DIGEST_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let headers = &data[..headers_len];
        let (mut hasher, mut entry_lines_end) = (DIGEST_KEY.build_hasher(), 0);
        for (name, value) in split_lines(headers).take_while(|(name, _)| ENTRY_HEADERS.contains(name)) {
            hasher.write(name);
            entry_lines_end += name.len() + value.len() + 2;
        }
        (attributes.initial_age_ms.is_some(), &headers[entry_lines_end..]).hash(&mut hasher);
        Self {
            status,
            header_digest: hasher.finish(),
            data: data.into(),
            entry_lines_end: entry_lines_end as u32,
            headers_end: headers_len as u32,
            variant: variant.map(Box::new),
            attributes,
            is_compressible: OnceLock::new(),
            encodings: Encodings::default(),
        }
    }

    /// The lines of [`ENTRY_HEADERS`].
    pub(super) fn entry_lines(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        split_lines(&self.data[..self.entry_lines_end as usize])
    }

    pub(super) fn common_lines(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        split_lines(&self.data[self.entry_lines_end as usize..self.headers_end as usize])
    }

    pub fn to_headers(&self) -> HeaderMap {
        self.entry_lines().chain(self.common_lines()).filter_map(parse_line).collect()
    }

    pub fn body(&self) -> Bytes {
        self.data.slice(self.headers_end as usize..)
    }

    pub(super) fn is_compressible(&self) -> bool {
        *self.is_compressible.get_or_init(|| {
            let (headers, body) = self.data.split_at(self.headers_end as usize);
            self.status == StatusCode::OK && compression::is_compressible(split_lines(headers), body.len())
        })
    }

    /// The body in `coding`, if that has been computed and is smaller.
    pub(super) fn get_encoded(&self, coding: Option<ContentCoding>) -> Option<(ContentCoding, &Bytes)> {
        coding.and_then(|coding| Some((coding, self.encodings.get(coding)??)))
    }

    /// The response's age when received, if `Age` is to be sent.
    pub fn initial_age(&self) -> Option<Duration> {
        self.attributes.initial_age_ms.map(Duration::from_millis)
    }

    /// As [`Variant::select_other`].
    #[inline]
    pub fn select_variant(&self, request: &HeaderMap, is_head: bool) -> Option<Selector> {
        self.variant.as_ref()?.select_other(request, is_head)
    }
}

/// No header name contains a colon, and no value a line feed.
fn split_lines(headers: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    memchr::memchr_iter(b'\n', headers).scan(0, |start, end| {
        let line = &headers[std::mem::replace(start, end + 1)..end];
        let colon = line.iter().position(|&byte| byte == b':')?;
        Some((&line[..colon], &line[colon + 1..]))
    })
}

/// The result shares no reference count with the entry.
pub(super) fn parse_line((name, value): (&[u8], &[u8])) -> Option<(HeaderName, HeaderValue)> {
    HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(value).ok())
}

/// Depends only on the body, so that every node computes the same value.
fn compute_etag(chunks: &[Bytes]) -> [u8; 34] {
    let mut hasher = blake3::Hasher::new();
    chunks.iter().for_each(|chunk| _ = hasher.update(chunk));
    let mut etag = [b'"'; 34];
    etag[1..33].copy_from_slice(&hasher.finalize().to_hex().as_bytes()[..32]);
    etag
}

impl Value for CachedResponse {
    type Local = LocalRepresentations;

    fn to_local(&self) -> LocalRepresentations {
        LocalRepresentations::default()
    }

    fn weight(&self) -> usize {
        let variant = self.variant.as_ref().map_or(0, |variant| size_of::<Variant>() + 64 * variant.names.len());
        self.data.len() + variant + self.encodings.weight()
    }

    fn local_weight(&self) -> usize {
        128 + 2 * self.entry_lines_end as usize
    }

    fn is_variant(&self) -> bool {
        self.variant.is_some()
    }

    fn is_negative(&self) -> bool {
        is_not_found(self.status)
    }
}

/// In a record, `data` follows this structure.
#[cfg(feature = "redis")]
#[derive(Serialize, Deserialize)]
struct EncodedResponse<'a> {
    status: u16,
    attributes: ResponseAttributes,
    #[serde(borrow)]
    variant: Option<(Vec<&'a str>, Selector)>,
    headers_len: u32,
}

/// As the last name of an encoded variant, marks it as HEAD-only. It is not a valid header name.
#[cfg(feature = "redis")]
const HEAD_ONLY_NAME: &str = ":method";

#[cfg(not(feature = "redis"))]
impl Codec for CachedResponse {}

#[cfg(feature = "redis")]
impl Codec for CachedResponse {
    fn encode(&self, output: &mut Vec<u8>) -> Option<()> {
        let variant = self.variant.as_ref().map(|variant| {
            let names = variant.names.iter().map(HeaderName::as_str);
            (names.chain(variant.is_head_only.then_some(HEAD_ONLY_NAME)).collect(), variant.selector)
        });
        let (status, attributes) = (self.status.as_u16(), self.attributes);
        postcard::to_extend(&EncodedResponse { status, attributes, variant, headers_len: self.headers_end }, output)
            .ok()?;
        output.extend_from_slice(&self.data);
        Some(())
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (encoded, data) = postcard::take_from_bytes::<EncodedResponse<'_>>(bytes).ok()?;
        let headers = data.get(..encoded.headers_len as usize)?;
        // `ETag`, `Content-Length` and `Date` may have been added.
        (split_lines(headers).count() <= MAX_HEADER_LINES + 3).then_some(())?;
        let variant = match encoded.variant {
            Some((mut names, selector)) => Some(Variant {
                is_head_only: names.pop_if(|name| *name == HEAD_ONLY_NAME).is_some(),
                names: names.into_iter().map(|name| name.parse().ok()).collect::<Option<_>>()?,
                selector,
            }),
            None => None,
        };
        let status = StatusCode::from_u16(encoded.status).ok()?;
        Some(Self::from_data(status, data.to_vec(), headers.len(), variant, encoded.attributes))
    }
}
