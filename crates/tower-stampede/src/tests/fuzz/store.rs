//! Fuzz targets for Redis records, replies and URLs.

use fred::types::Value as Reply;
use tokio::time::Instant;

use super::run_with_paused_time;
use crate::{
    http::response::cached::CachedResponse,
    model::{
        entry::Codec,
        purge_index::{PurgeIndex, Validity},
        tag::{Purge, TagId},
    },
    redis::{protocol, store::RedisStore},
    remote::{
        record::RecordHeader,
        store::{Notification, RECORD_PREFIX_BYTES},
    },
    tests::fixtures::{self, RESPONSE, VALUE},
};

/// A fixture with `input` spliced in and a valid checksum is either a hit or a miss.
pub fn check_record(input: &[u8]) {
    let Some((&[offset, length], patch)) = input.split_first_chunk() else { return };
    let records = [RESPONSE, VALUE].map(fixtures::decode_fixture).map(|(key, mut bytes)| {
        let offset = bytes.len().min(RECORD_PREFIX_BYTES + usize::from(offset));
        bytes.splice(offset..bytes.len().min(offset + usize::from(length)), patch.iter().copied());
        RecordHeader::write_checksum(&key, &mut bytes);
        (key, bytes)
    });
    let round_trip = |bytes: &[u8]| {
        let mut out = Vec::new();
        CachedResponse::decode(bytes)?.encode(&mut out).unwrap();
        Some(out)
    };
    let encoded = RecordHeader::decode(&records[0].0, &records[0].1).and_then(|(_, value)| round_trip(value));
    assert_eq!(encoded.as_deref().and_then(round_trip), encoded);
    run_with_paused_time(async {
        let cache = fixtures::build_cache_with_records(records).await;
        let layer = fixtures::create_layer(&cache);
        // From Redis, from memory, and from the thread-local cache.
        for _ in 0..3 {
            assert_ne!(fixtures::get_response(&layer, "new").await.1, "Bad Gateway", "a fill panicked");
            assert!([(7, true), (0, false)].contains(&*fixtures::load_value(&cache, (0, false)).await));
        }
    });
}

/// No notice or reply restores an entry that this node has purged.
pub fn check_log(input: &[u8]) {
    let (purges, tag) = (PurgeIndex::new(4, true), TagId::from_name("tag"));
    purges.apply_local(&[Purge::hard(tag)], Instant::now());
    for line in input.split(|&byte| byte == b'\n') {
        if let Notification::Purged(after, named) = protocol::parse_notification(line) {
            assert_eq!(line.len(), 1 + 16 * (2 + named.len()), "{after:?}");
        }
        let mut fields: Vec<_> = line.split(|&byte| byte == b' ').map(parse_field).collect();
        let read = fields.split_off(fields.len().min(6));
        fields.push(Reply::Array(read));
        if let Some(reply) = protocol::parse_sync_reply(Reply::Array(fields)) {
            purges.apply_segment(&reply.segment, None);
            purges.confirm_batch(&purges.collect_unsent());
        }
        assert_eq!(purges.check_since(&[tag], 0).0, Validity::Purged);
    }
}

fn parse_field(text: &[u8]) -> Reply {
    let number = str::from_utf8(text).ok().filter(|digits| digits.len() != 16).and_then(|digits| digits.parse().ok());
    number.map_or_else(|| Reply::Bytes(text.to_vec().into()), Reply::Integer)
}

/// No error message contains the password.
pub fn check_url(input: &[u8]) {
    const PASSWORD: &str = "open-sesame-42";
    let text = String::from_utf8_lossy(input.get(2..).unwrap_or_default());
    let (start, rest) = text.split_once('\n').unwrap_or(("redis://", &text));
    if let Err(error) = RedisStore::new(&format!("{start}:{PASSWORD}@{rest}"), "shop") {
        assert!(!error.to_string().contains(PASSWORD), "{error}");
    }
}
