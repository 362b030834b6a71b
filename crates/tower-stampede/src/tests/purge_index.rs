//! The purge index at its limits.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::{
    entry::{EntryMetadata, EntryState},
    freshness::Lifetime,
    key::KeyBuf,
    purge_index::{LogPosition, LogSegment, MAX_UNSENT, PurgeIndex, Validity},
    tag::{Purge, TagId},
};

fn create_tag(n: u64) -> TagId {
    TagId::from_name(&n.to_string())
}

fn create_position(epoch: u64, index: u64) -> LogPosition {
    LogPosition { epoch, index }
}

fn create_segment(end: LogPosition, floor: u64, purges: &[(u64, u64)]) -> LogSegment {
    let purges = purges.iter().map(|&(n, index)| (Purge::hard(create_tag(n)), index)).collect();
    LogSegment { end, floor, purges }
}

#[test]
fn evicted_purge_still_applies() {
    let purges = PurgeIndex::new(16, false);
    for n in 0..1000 {
        purges.apply_local(&[Purge::hard(create_tag(n))], Instant::now());
    }
    for n in 0..1000 {
        assert_eq!(purges.check_since(&[create_tag(n)], n).0, Validity::Purged);
    }
    assert_eq!(purges.check_since(&[create_tag(0)], 900).0, Validity::Purged, "the table is bounded");
    assert_eq!(purges.check_since(&[create_tag(0)], 995).0, Validity::Valid);
}

#[test]
fn repeated_segment_is_ignored() {
    let purges = PurgeIndex::new(16, true);
    let update = create_segment(create_position(7, 1), 0, &[(1, 1)]);
    purges.apply_segment(&update, None);
    let generation = purges.generation();
    purges.apply_segment(&update, None);
    assert_eq!(purges.generation(), generation);
    assert_eq!(purges.check_since_position(&[create_tag(1)], create_position(7, 0)).0, Validity::Purged);
    assert_eq!(purges.check_since_position(&[create_tag(1)], create_position(7, 1)).0, Validity::Valid);
}

#[test]
fn new_epoch_or_trimmed_gap_purges_all_entries() {
    for lossy in [create_segment(create_position(8, 0), 0, &[]), create_segment(create_position(7, 9), 5, &[(2, 9)])] {
        let purges = PurgeIndex::new(16, true);
        purges.apply_segment(&create_segment(create_position(7, 1), 0, &[(1, 1)]), None);
        let before = purges.snapshot();
        purges.apply_segment(&lossy, None);
        assert_eq!(purges.check_since(&[create_tag(3)], before.generation).0, Validity::Purged);
        assert_eq!(purges.check_since_position(&[create_tag(3)], before.position).0, Validity::Purged);
    }
}

#[test]
fn unsent_purge_rejects_remote_entries_until_confirmed() {
    let purges = PurgeIndex::new(16, true);
    purges.apply_segment(&create_segment(create_position(7, 0), 0, &[]), None);
    purges.apply_local(&[Purge::hard(create_tag(1))], Instant::now());
    assert_eq!(purges.check_since_position(&[create_tag(1)], create_position(7, 99)).0, Validity::Purged);
    purges.confirm_batch(&purges.collect_unsent());
    assert_eq!(purges.check_since_position(&[create_tag(1)], create_position(7, 0)).0, Validity::Purged);
    assert_eq!(purges.check_since_position(&[create_tag(1)], create_position(7, 1)).0, Validity::Valid);
}

#[test]
fn unsent_queue_overflow_becomes_purge_of_all_entries() {
    let purges = PurgeIndex::new(16, true);
    let batch: Vec<_> = (0..=MAX_UNSENT as u64).map(|n| Purge::hard(create_tag(n))).collect();
    purges.apply_local(&batch, Instant::now());
    assert_eq!(purges.collect_unsent().purges, [Purge::ALL]);
}

#[test]
fn unsent_soft_purge_expires_only_remote_entries_with_its_tag() {
    let purges = PurgeIndex::new(16, true);
    purges.apply_segment(&create_segment(create_position(7, 0), 0, &[]), None);
    purges.apply_local(&[Purge::soft(create_tag(1))], Instant::now());
    assert_eq!(purges.check_since_position(&[create_tag(1)], create_position(7, 99)).0, Validity::Expired(None));
    assert_eq!(purges.check_since_position(&[create_tag(2)], create_position(7, 99)).0, Validity::Valid);
}

#[test]
fn remote_purge_applies_after_eviction_or_local_repetition() {
    let purges = PurgeIndex::new(16, true);
    for n in 1..=100 {
        purges.apply_segment(&create_segment(create_position(7, n), 0, &[(n, n)]), None);
    }
    purges.apply_local(&[Purge::hard(create_tag(100))], Instant::now());
    for n in 1..=100 {
        assert_eq!(purges.check_since_position(&[create_tag(n)], create_position(7, n - 1)).0, Validity::Purged, "{n}");
    }
    assert_eq!(purges.check_since_position(&[create_tag(0)], create_position(7, 90)).0, Validity::Valid);
}

#[test]
fn overlapping_segment_or_trim_of_read_purges_has_no_effect() {
    let purges = PurgeIndex::new(16, true);
    purges.apply_segment(&create_segment(create_position(7, 1), 0, &[(1, 1)]), None);
    let generation = purges.generation();
    purges.apply_segment(&create_segment(create_position(7, 2), 1, &[(1, 1), (2, 2)]), None);
    assert_eq!(purges.check_since(&[create_tag(1)], generation).0, Validity::Valid);
}

#[test]
fn stripes_skip_only_purges_of_other_tags() {
    for (last, is_skipped) in
        [(Purge::hard(create_tag(3)), true), (Purge::soft(create_tag(1)), false), (Purge::ALL, false)]
    {
        let purges = PurgeIndex::new(4096, false);
        let before = purges.apply_local(&[Purge::hard(create_tag(1)), Purge::ALL], Instant::now());
        let metadata = EntryMetadata {
            id: 0,
            lifetime: Lifetime::default(),
            fill_time: Duration::ZERO,
            tags: [create_tag(1), create_tag(2)].into(),
        };
        let entry =
            EntryState::new(KeyBuf::from_bytes(b"key").to_key(), metadata, 1.0, before, Duration::ZERO, Instant::now());
        let after = purges.apply_local(&[last], Instant::now());
        assert_eq!(purges.skip_unrelated_purges(&entry, before), is_skipped.then_some(after));
    }
}
