//! The stored formats, checked against the fixtures.

use proptest::prelude::*;

use super::fixtures::{
    RESPONSE, VALUE, build_cache_with_records, create_layer, decode_fixture, get_response, load_value,
};
use crate::{
    http::{invalidation::compute_path_tag, response::cached::CachedResponse},
    model::{
        entry::Codec,
        purge_index::LogPosition,
        tag::{Purge, TagId},
    },
    redis::store::RedisStore,
    remote::{record::RecordHeader, store::RemoteStore},
};

#[tokio::test(start_paused = true)]
async fn version_1_records_are_readable() {
    let cache = build_cache_with_records([RESPONSE, VALUE].map(decode_fixture)).await;
    let layer = create_layer(&cache);
    let (headers, body) = get_response(&layer, "from the origin").await;
    assert_eq!(body, "stored");
    assert_eq!(headers["cache-status"], "stampede; hit; detail=redis");
    assert_eq!([&headers["vary"], &headers["etag"]], ["accept", "\"990de2612355032bba337ef794b13619\""]);
    assert_eq!(*load_value(&cache, (0, false)).await, (7, true));

    cache.invalidate_tag("tag").await.unwrap();
    cache.invalidate_key("key").await.unwrap();
    assert_eq!(
        (get_response(&layer, "new").await.1, *load_value(&cache, (0, false)).await),
        ("new".into(), (0, false))
    );
}

#[test]
fn version_1_record_encoding_is_unchanged() {
    let (key, bytes) = decode_fixture(RESPONSE);
    let (record, value) = RecordHeader::decode(&key, &bytes).unwrap();
    assert!([compute_path_tag("/a"), TagId::from_name("tag")].iter().all(|tag| record.metadata.tags.contains(tag)));
    assert_eq!(record.encode(&key, &CachedResponse::decode(value).unwrap()).unwrap(), bytes);
}

proptest! {
    #![proptest_config(crate::test_support::seeded_config(2048))]

    #[test]
    fn corrupt_record_is_rejected(offset in any::<prop::sample::Index>(), flip in 1..=u8::MAX) {
        let (mut key, mut bytes) = decode_fixture(RESPONSE);
        let offset = offset.index(bytes.len());
        prop_assert!(RecordHeader::decode(&key, &bytes[..offset]).is_none());
        bytes[offset] ^= flip;
        prop_assert!(RecordHeader::decode(&key, &bytes).is_none());
        bytes[offset] ^= flip;
        key[offset % 32] ^= flip;
        prop_assert!(RecordHeader::decode(&key, &bytes).is_none());
    }
}

/// `released_sync_log.lua` is the script with which the released version reads and writes the purge log.
#[tokio::test]
async fn purge_log_version_1_is_shared_with_released_nodes() {
    const EPOCH: &str = "00000000000000aa";
    // The digest of the tag "tag" in the released version, for a hard purge.
    const TAG_DIGEST: &str = "caf7947583c2fe6e";
    let redis = stampede_tests::Redis::start();
    let run_released_script = |known_index: &str, purges: &str| {
        let script = ["EVAL", include_str!("released_sync_log.lua"), "1", "shop:purges"];
        let arguments = [EPOCH, known_index, EPOCH, "shop:notices:0", purges, "2000", "100000", "60000"];
        redis.run_command(&[&script[..], &arguments].concat())
    };
    run_released_script("0", TAG_DIGEST);

    let (session, _notifications) = RedisStore::new(&redis.url(), "shop").unwrap().connect().await.unwrap();
    let segment = session.sync_log(LogPosition::default(), vec![Purge(0xfe)], 1).await.unwrap().segment;
    assert_eq!(segment.end, LogPosition { epoch: 0xaa, index: 1 });
    assert_eq!(segment.purges, [(Purge::hard(TagId::from_name("tag")), 1)]);

    let reply = run_released_script("1", "");
    assert!(reply.starts_with(EPOCH) && reply.ends_with("00000000000000fe\n2"), "{reply}");
}
