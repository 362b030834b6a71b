//! Which hits the thread cache serves.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    Cache,
    memory::tier::Hit,
    model::{
        entry::{Codec, Entry, EntryMetadata, EntryState, Value},
        freshness::Lifetime,
        key::KeyBuf,
    },
};

struct Blob;

impl Codec for Blob {}

impl Value for Blob {
    type Local = ();

    fn to_local(&self) {}

    fn weight(&self) -> usize {
        1000
    }
}

fn insert_entry(cache: &Cache, key: u32) -> Arc<Entry<Blob>> {
    let lifetime = Lifetime { fresh: Duration::from_mins(1), ..Lifetime::default() };
    let metadata = EntryMetadata { id: fastrand::u64(..), lifetime, ..EntryMetadata::default() };
    let key = KeyBuf::from_bytes(&key.to_le_bytes()).to_key();
    let entry =
        Arc::new(Entry { state: EntryState::new(key, metadata, 0.0, 0, Duration::ZERO, Instant::now()), value: Blob });
    cache.engine().memory.insert(Arc::clone(&entry) as _);
    entry
}

/// Returns the hit's entry, and whether it came from the thread cache.
fn read_entry(cache: &Cache, key: u32) -> Option<(Arc<Entry<Blob>>, bool)> {
    let describe_hit = |hit: Hit<'_, Blob>| (Arc::clone(hit.entry), hit.local.is_some());
    cache
        .engine()
        .memory
        .read(&mut KeyBuf::from_bytes(&key.to_le_bytes()), &crate::Policy::forever().0, |_| None, describe_hit)
        .ok()
}

/// Reads `key` `read_count` times, inserting it on a miss. Returns whether the thread cache served the last read.
fn is_in_thread_cache(cache: &Cache, key: u32, read_count: usize) -> bool {
    let read = |_, _| read_entry(cache, key).unwrap_or_else(|| (insert_entry(cache, key), false)).1;
    (0..read_count).fold(false, read)
}

#[tokio::test(start_paused = true)]
async fn second_hit_creates_a_slot_and_the_table_grows() {
    let cache = Cache::new();
    assert!((0..2000).all(|key| !is_in_thread_cache(&cache, key, 2)));
    let bytes_without_slots = cache.stats().bytes;
    let local_hit_count = (0..2000).cycle().take(4000).filter(|&key| is_in_thread_cache(&cache, key, 1)).count();
    assert!(local_hit_count > 3800, "{local_hit_count}");
    assert!(cache.stats().bytes > bytes_without_slots * 2);
}

#[tokio::test(start_paused = true)]
async fn full_table_admits_only_hot_keys() {
    let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
    for key in 0..200 {
        is_in_thread_cache(&cache, key, 3);
    }
    for key in 200..400 {
        assert!(!is_in_thread_cache(&cache, key, 3), "{key}");
    }
    for key in 400..500 {
        assert!(is_in_thread_cache(&cache, key, 100), "{key}");
        assert!(cache.stats().bytes <= 1 << 20);
    }
}

#[tokio::test(start_paused = true)]
async fn reweighing_or_replacing_an_entry_is_not_an_eviction() {
    let cache = Cache::new();
    for _ in 0..2 {
        let entry = insert_entry(&cache, 0);
        cache.engine().memory.reweigh(&*entry);
        assert!(is_in_thread_cache(&cache, 0, 2));
        assert!(Arc::ptr_eq(&read_entry(&cache, 0).unwrap().0, &entry));
    }
    assert_eq!(cache.stats().evictions, 0);
}

#[test]
fn concurrent_reweigh_or_read_never_restores_a_replaced_entry() {
    let cache = Cache::new();
    for _ in 0..2000 {
        let (old, barrier) = (insert_entry(&cache, 0), std::sync::Barrier::new(2));
        let new = std::thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                for _ in 0..10 {
                    cache.engine().memory.reweigh(&*old);
                    read_entry(&cache, 0);
                }
            });
            barrier.wait();
            insert_entry(&cache, 0)
        });
        assert!(Arc::ptr_eq(&read_entry(&cache, 0).unwrap().0, &new));
    }
}
