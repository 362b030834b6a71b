//! `Policy::compress`: each encoding of an entry is computed once, when a request first needs it.

use std::sync::{Arc, LazyLock, OnceLock};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header};
use tokio::sync::Semaphore;

use crate::http::semantics::fields::{list_members, list_weighted_members, split_members, starts_with_ignoring_case};

/// Smaller bodies fit in one packet without compression.
const MIN_BODY_BYTES: usize = 256;

/// Larger bodies are compressed on the blocking pool.
const MAX_INLINE_BYTES: usize = 4 << 10;

/// Precedes the encoding's name in an entity tag. Other servers use a hyphen for theirs.
const ETAG_SEPARATOR: &[u8] = b"~";

/// More encoders than cores would only use memory and threads that the application needs.
static ENCODER_PERMITS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)));

struct Codec {
    name: &'static str,
    encode: fn(&[u8]) -> std::io::Result<Vec<u8>>,
}

/// In order of preference. The levels are above those for streaming, as the work is done once.
const CODECS: &[Codec] = &[
    #[cfg(feature = "brotli")]
    Codec {
        name: "br",
        encode: |mut body| {
            let (mut out, params) = (Vec::new(), brotli::enc::BrotliEncoderParams { quality: 5, ..Default::default() });
            brotli::BrotliCompress(&mut body, &mut out, &params).map(|_| out)
        },
    },
    #[cfg(feature = "zstd")]
    Codec { name: "zstd", encode: |body| zstd::bulk::compress(body, 6) },
    #[cfg(feature = "gzip")]
    Codec {
        name: "gzip",
        encode: |body| {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(6));
            std::io::Write::write_all(&mut encoder, body).and_then(|()| encoder.finish())
        },
    },
];

pub(crate) const CODING_COUNT: usize = CODECS.len();

/// An index into the codecs that are compiled in.
#[derive(Clone, Copy)]
pub(crate) struct ContentCoding(pub usize);

/// The compressed bodies of one entry.
#[derive(Default)]
pub(crate) struct Encodings(OnceLock<Arc<EncodedBodies>>);

#[derive(Default)]
struct EncodedBodies {
    /// An inner `None` means that the encoding was not smaller than the body.
    bodies: [OnceLock<Option<Bytes>>; CODING_COUNT],
    encoder_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Encodings {
    /// `None` until the encoding has been computed.
    pub fn get(&self, coding: ContentCoding) -> Option<Option<&Bytes>> {
        self.0.get()?.bodies.get(coding.0)?.get().map(Option::as_ref)
    }

    pub fn weight(&self) -> usize {
        let Some(encoded) = self.0.get() else { return 0 };
        let bodies = encoded.bodies.iter().filter_map(|body| body.get()?.as_ref());
        size_of::<EncodedBodies>() + bodies.map(Bytes::len).sum::<usize>()
    }

    /// Encodes `body` and calls `on_encoded`, or waits for the request that is doing so.
    pub async fn encode_body(&self, coding: ContentCoding, body: Bytes, on_encoded: impl FnOnce() + Send + 'static) {
        let encoded = Arc::clone(self.0.get_or_init(Arc::default));
        let guard = Arc::clone(&encoded.encoder_lock).lock_owned().await;
        if self.get(coding).is_some() {
            return;
        }
        let is_inline = body.len() <= MAX_INLINE_BYTES;
        // The closure owns `guard`, so the work is not repeated if this request is cancelled.
        let encode = move || {
            if let Some((codec, slot)) = CODECS.get(coding.0).zip(encoded.bodies.get(coding.0)) {
                let output = (codec.encode)(&body).ok().filter(|output| output.len() < body.len());
                slot.get_or_init(|| output.map(|output| output.into_boxed_slice().into()));
            }
            on_encoded();
            drop(guard);
        };
        if is_inline {
            return encode();
        }
        let permit = ENCODER_PERMITS.acquire().await;
        _ = tokio::task::spawn_blocking(move || (encode(), drop(permit))).await;
    }
}

impl ContentCoding {
    /// The best encoding that `request` accepts, unless it prefers `identity`.
    pub fn negotiate(request: &HeaderMap) -> Option<Self> {
        let (mut weights, mut any, mut identity) = ([None; CODING_COUNT], 0, 0);
        for (name, weight) in list_weighted_members(request, &header::ACCEPT_ENCODING) {
            let name = if name.eq_ignore_ascii_case(b"x-gzip") { b"gzip" } else { name };
            match CODECS.iter().zip(&mut weights).find(|(codec, _)| name.eq_ignore_ascii_case(codec.name.as_bytes())) {
                Some((_, slot)) => *slot = Some(weight),
                None if name == b"*" => any = weight,
                None if name.eq_ignore_ascii_case(b"identity") => identity = weight,
                None => {}
            }
        }
        let (index, weight) =
            weights.iter().map(|weight| weight.unwrap_or(any)).enumerate().rev().max_by_key(|&(_, weight)| weight)?;
        (weight > 0 && weight >= identity).then_some(Self(index))
    }

    fn name(self) -> &'static str {
        CODECS.get(self.0).map_or("", |codec| codec.name)
    }

    /// The entity tag of this encoding, given that of the identity body.
    pub fn derive_etag(self, identity_etag: &[u8]) -> Option<HeaderValue> {
        let (open, close) = split_closing_quote(identity_etag);
        HeaderValue::from_bytes(&[open, ETAG_SEPARATOR, self.name().as_bytes(), close].concat()).ok()
    }

    pub fn set_headers(self, headers: &mut HeaderMap) {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(self.name()));
        headers.remove(header::ACCEPT_RANGES);
    }
}

/// Turns the entity tags of encodings in `If-Match` back into the origin's own.
pub(crate) fn restore_etags(request: &mut HeaderMap) {
    fn strip_coding(etag: &[u8]) -> Vec<u8> {
        let (open, close) = split_closing_quote(etag);
        let stripped =
            CODECS.iter().find_map(|codec| open.strip_suffix(codec.name.as_bytes())?.strip_suffix(ETAG_SEPARATOR));
        [stripped.unwrap_or(open), close].concat()
    }
    let Ok(header::Entry::Occupied(mut lines)) = request.try_entry(header::IF_MATCH) else { return };
    for line in lines.iter_mut().filter(|line| line.as_bytes().contains(&ETAG_SEPARATOR[0])) {
        let etags = split_members(line.as_bytes(), b',').map(strip_coding).collect::<Vec<_>>().join(&b", "[..]);
        if let Ok(etags) = HeaderValue::from_bytes(&etags) {
            *line = etags;
        }
    }
}

fn split_closing_quote(etag: &[u8]) -> (&[u8], &[u8]) {
    etag.split_at(etag.len() - usize::from(etag.ends_with(b"\"")))
}

/// Adds `Accept-Encoding` to `Vary`, unless it is there.
pub(crate) fn add_vary(headers: &mut HeaderMap) {
    if !list_members(headers, &header::VARY).any(|name| name.eq_ignore_ascii_case(b"accept-encoding")) {
        headers.append(header::VARY, HeaderValue::from_static("accept-encoding"));
    }
}

/// Whether a body with these header lines may be compressed and is likely to shrink.
pub(crate) fn is_compressible<'a>(mut lines: impl Iterator<Item = (&'a [u8], &'a [u8])>, body_len: usize) -> bool {
    let forbids_compression = |(name, value): (&[u8], &[u8])| match name {
        b"content-encoding" | b"content-digest" | b"repr-digest" | b"digest" | b"content-md5" => true,
        b"content-type" => is_compressed_type(value.trim_ascii_start()),
        b"cache-control" => split_members(value, b',').any(|directive| directive.eq_ignore_ascii_case(b"no-transform")),
        _ => false,
    };
    !CODECS.is_empty() && body_len >= MIN_BODY_BYTES && !lines.any(forbids_compression)
}

fn is_compressed_type(media_type: &[u8]) -> bool {
    const PREFIXES: [&str; 12] = [
        "image/",
        "audio/",
        "video/",
        "font/woff",
        "application/zip",
        "application/gzip",
        "application/x-gzip",
        "application/zstd",
        "application/x-xz",
        "application/x-bzip",
        "application/x-7z",
        "application/pdf",
    ];
    let starts_with = |prefix| starts_with_ignoring_case(media_type, prefix);
    PREFIXES.into_iter().any(starts_with) && !starts_with("image/svg")
}
