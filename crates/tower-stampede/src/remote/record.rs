//! The encoding of an entry in the remote store. `docs/redis.md` specifies the format.

use std::time::Duration;

use crate::model::{entry::EntryMetadata, purge_index::LogPosition};

/// The part of a record that does not depend on the type of value.
#[derive(Debug, PartialEq)]
pub(crate) struct RecordHeader {
    pub metadata: EntryMetadata,
    /// The writer's position in the purge log before its origin call.
    pub position: LogPosition,
    /// The time of the origin's response, on the store's clock.
    pub created_at: Duration,
}

/// Without a remote store no record is read or written.
#[cfg(not(feature = "redis"))]
impl RecordHeader {
    pub fn encode<V>(self, _: &super::store::KeyDigest, _: &V) -> Option<bytes::Bytes> {
        None
    }

    pub fn decode<'a>(_: &super::store::KeyDigest, _: &'a [u8]) -> Option<(Self, &'a [u8])> {
        None
    }
}

#[cfg(feature = "redis")]
mod version_1 {
    use std::{ops::Range, time::Duration};

    use bytes::Bytes;
    use serde::{Deserialize, Serialize};

    use super::RecordHeader;
    use crate::{
        model::{
            entry::{EntryMetadata, Value},
            freshness::{FOREVER, Lifetime},
            purge_index::LogPosition,
            tag::TagId,
        },
        remote::store::{KeyDigest, RECORD_PREFIX_BYTES},
    };

    const VERSION: u8 = 1;
    const CHECKSUM_RANGE: Range<usize> = 9..RECORD_PREFIX_BYTES;

    /// Times are in microseconds.
    #[derive(Serialize, Deserialize)]
    struct EncodedHeader {
        epoch: u64,
        index: u64,
        created_at: u64,
        fill_time: u64,
        fresh: u64,
        stale_while_revalidate: u64,
        stale_if_error: u64,
        retention: u64,
        always_revalidate: bool,
        tags: Box<[TagId]>,
    }

    impl RecordHeader {
        pub fn encode(self, key: &KeyDigest, value: &impl Value) -> Option<Bytes> {
            let EntryMetadata { id, lifetime, fill_time, tags } = self.metadata;
            let to_micros = |duration: Duration| duration.as_micros() as u64;
            let header = EncodedHeader {
                epoch: self.position.epoch,
                index: self.position.index,
                created_at: to_micros(self.created_at),
                fill_time: to_micros(fill_time),
                fresh: to_micros(lifetime.fresh),
                stale_while_revalidate: to_micros(lifetime.stale_while_revalidate),
                stale_if_error: to_micros(lifetime.stale_if_error),
                retention: to_micros(lifetime.retention),
                always_revalidate: lifetime.always_revalidate,
                tags,
            };
            let mut record = Vec::with_capacity(value.weight() + 128);
            record.push(VERSION);
            record.extend_from_slice(&id.to_le_bytes());
            record.resize(RECORD_PREFIX_BYTES, 0);
            postcard::to_extend(&header, &mut record).ok()?;
            value.encode(&mut record)?;
            Self::write_checksum(key, &mut record);
            Some(record.into())
        }

        pub fn write_checksum(key: &KeyDigest, record: &mut [u8]) {
            let checksum = compute_checksum(key, record);
            record[CHECKSUM_RANGE].copy_from_slice(&checksum);
        }

        /// Returns the header and the encoded value, or `None` if `record` is corrupt, belongs to
        /// another key or has another version.
        pub fn decode<'a>(key: &KeyDigest, record: &'a [u8]) -> Option<(Self, &'a [u8])> {
            let (prefix, rest) = record.split_at_checked(RECORD_PREFIX_BYTES)?;
            if prefix[0] != VERSION || prefix[CHECKSUM_RANGE] != compute_checksum(key, record) {
                return None;
            }
            let id = u64::from_le_bytes(prefix[1..CHECKSUM_RANGE.start].try_into().ok()?);
            let (header, value) = postcard::take_from_bytes::<EncodedHeader>(rest).ok()?;
            let to_duration = |micros| Duration::from_micros(micros).min(FOREVER);
            let lifetime = Lifetime {
                fresh: to_duration(header.fresh),
                stale_while_revalidate: to_duration(header.stale_while_revalidate),
                stale_if_error: to_duration(header.stale_if_error),
                retention: to_duration(header.retention),
                always_revalidate: header.always_revalidate,
            };
            let metadata = EntryMetadata { id, lifetime, fill_time: to_duration(header.fill_time), tags: header.tags };
            let position = LogPosition { epoch: header.epoch, index: header.index };
            Some((Self { metadata, position, created_at: Duration::from_micros(header.created_at) }, value))
        }
    }

    fn compute_checksum(key: &KeyDigest, record: &[u8]) -> [u8; 4] {
        let mut hasher = crc32fast::Hasher::new();
        for part in [key, &record[..CHECKSUM_RANGE.start], &record[CHECKSUM_RANGE.end..]] {
            hasher.update(part);
        }
        hasher.finalize().to_le_bytes()
    }
}
