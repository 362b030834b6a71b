//! Detects a request header that splits one URL into many entries, such as an unlisted request id.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    sync::atomic::{AtomicU64, Ordering},
};

use foldhash::quality::RandomState;
use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;

const SLOT_COUNT: usize = 1024;
/// Each slot has a 16-bit fingerprint of its URL and header, and this many bits for the values seen.
const BITMAP_BITS: u64 = 48;
/// About 26 distinct values set this many bits.
const SPLIT_THRESHOLD: u32 = 20;

/// Clients choose header names, so the number and length of those reported is limited.
const MAX_REPORTED_HEADERS: usize = 64;
const MAX_REPORTED_NAME_BYTES: usize = 128;

pub(crate) struct SplitDetector {
    slots: Box<[AtomicU64]>,
    hasher: RandomState,
    miss_counts: Mutex<BTreeMap<String, u64>>,
}

impl SplitDetector {
    pub fn new() -> Self {
        let slots = (0..SLOT_COUNT).map(|_| AtomicU64::new(0)).collect();
        Self { slots, hasher: RandomState::default(), miss_counts: Mutex::default() }
    }

    /// Records a miss whose key is `url_key` followed by the header `lines`. A lost update only delays detection.
    pub fn record_miss(&self, url_key: &[u8], lines: &[(&HeaderName, &HeaderValue)], route: &str) {
        let url_hash = self.hasher.hash_one(url_key);
        for &(name, value) in lines {
            let hash = self.hasher.hash_one((url_hash, name));
            let (slot, fingerprint) = (&self.slots[hash as usize % SLOT_COUNT], hash >> BITMAP_BITS);
            let (current, value_bit) = (slot.load(Ordering::Relaxed), 1 << (self.hasher.hash_one(value) % BITMAP_BITS));
            let bitmap = current & ((1 << BITMAP_BITS) - 1);
            if current >> BITMAP_BITS == fingerprint {
                slot.store(current | value_bit, Ordering::Relaxed);
                if bitmap.count_ones() >= SPLIT_THRESHOLD {
                    self.report_split(name.as_str(), route);
                }
            } else if bitmap.count_ones() > 1 {
                // Another URL clears one bit at a time, so that a frequently missed URL keeps its slot.
                slot.store(current & (current - 1), Ordering::Relaxed);
            } else {
                slot.store(fingerprint << BITMAP_BITS | value_bit, Ordering::Relaxed);
            }
        }
    }

    #[cold]
    fn report_split(&self, name: &str, route: &str) {
        #[cfg(feature = "metrics")]
        metrics::counter!("stampede_header_splits_total", "route" => route.to_owned()).increment(1);
        let mut miss_counts = self.miss_counts.lock();
        if let Some(count) = miss_counts.get_mut(name) {
            *count += 1;
        } else if miss_counts.len() < MAX_REPORTED_HEADERS && name.len() <= MAX_REPORTED_NAME_BYTES {
            miss_counts.insert(name.to_owned(), 1);
            tracing::warn!(
                route,
                "a request header splits one URL into many cache entries; if responses do not depend on it, add \
                 `.ignore_headers([\"{name}\"])` to the layer's `RequestKey` or to `Cache::builder()`"
            );
        }
    }

    /// For each detected header, the number of misses since its detection.
    pub fn miss_counts(&self) -> BTreeMap<String, u64> {
        self.miss_counts.lock().clone()
    }
}
