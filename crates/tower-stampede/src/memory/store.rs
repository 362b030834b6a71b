//! The shared store: entries in quick_cache, bounded in bytes.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use quick_cache::{
    Lifecycle, OptionsBuilder, Weighter,
    sync::{Cache, EntryAction},
};
use smallvec::SmallVec;

use super::thread_cache::RemovalCounters;
use crate::{
    metrics::{Counters, Event},
    model::{
        entry::{AnyEntry, ITEM_OVERHEAD},
        key::{Key, KeyBuf, KeyRef, Selector},
    },
};

/// Maximum number of variants per key. A new one evicts the oldest.
const MAX_VARIANTS: usize = 64;

/// Bytes that an entry with the largest body may need for its headers and key.
const HEADER_ALLOWANCE: usize = 64 << 10;

/// quick_cache rejects an item that is heavier than this fraction of its shard.
const HOT_ALLOCATION: f64 = 0.97;

#[derive(Clone)]
enum Item {
    Entry {
        entry: Arc<dyn AnyEntry>,
        weight: u64,
    },
    /// The selectors of one key's variants, oldest first. Whole keys would outlive their entries here
    /// and fragment the heap.
    VariantList(Arc<Mutex<VecDeque<Selector>>>),
}

impl Item {
    fn into_entry(self) -> Option<Arc<dyn AnyEntry>> {
        match self {
            Self::Entry { entry, .. } => Some(entry),
            Self::VariantList(_) => None,
        }
    }

    fn contains(&self, other: &dyn AnyEntry) -> bool {
        matches!(self, Self::Entry { entry, .. } if std::ptr::addr_eq(&**entry, other))
    }
}

#[derive(Clone)]
struct ItemWeighter;

impl Weighter<Key, Item> for ItemWeighter {
    fn weight(&self, key: &Key, item: &Item) -> u64 {
        match item {
            Item::Entry { weight, .. } => *weight,
            Item::VariantList(_) => (ITEM_OVERHEAD + key.len() + MAX_VARIANTS * size_of::<Selector>()) as u64,
        }
    }
}

#[derive(Clone)]
struct EvictionListener {
    counters: Arc<Counters>,
    removals: Arc<RemovalCounters>,
}

impl Lifecycle<Key, Item> for EvictionListener {
    /// Removed items, which are dropped after the shard's lock is released.
    type RequestState = SmallVec<Item, 2>;

    /// quick_cache does not see hits on a thread cache, so it would evict the hottest entries.
    fn is_pinned(&self, _: &Key, item: &Item) -> bool {
        matches!(item, Item::Entry { entry, .. } if entry.state().slot_count.load(Ordering::Relaxed) > 0)
    }

    fn before_evict(&self, _: &mut Self::RequestState, _: &Key, _: &mut Item) {
        self.counters.count_event(Event::Eviction, || "");
    }

    /// Also called for replaced and rejected items.
    fn on_evict(&self, removed: &mut Self::RequestState, _: Key, item: Item) {
        if let Item::Entry { entry, .. } = &item {
            self.removals.record_removal(entry.state());
        }
        removed.push(item);
    }
}

pub(super) struct Store {
    items: Cache<Key, Item, ItemWeighter, RandomState, EvictionListener>,
    max_item_weight: usize,
    removals: Arc<RemovalCounters>,
}

impl Store {
    pub fn new(
        capacity: usize,
        max_body_bytes: usize,
        counters: Arc<Counters>,
        removals: Arc<RemovalCounters>,
    ) -> Self {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        // A shard holds four times the largest body, so that its compressed encodings fit too.
        let max_shards = (capacity / (max_body_bytes + HEADER_ALLOWANCE).saturating_mul(4)).clamp(1, core_count * 4);
        let options = OptionsBuilder::new()
            .shards(1 << max_shards.ilog2())
            .weight_capacity(capacity as u64)
            .hot_allocation(HOT_ALLOCATION)
            .build()
            .expect("`weight_capacity` is set");
        let listener = EvictionListener { counters, removals: Arc::clone(&removals) };
        let items = Cache::with_options(options, ItemWeighter, RandomState::default(), listener);
        let max_item_weight = (items.shard_capacity() as f64 * HOT_ALLOCATION) as usize;
        Self { items, max_item_weight, removals }
    }

    pub fn max_item_weight(&self) -> usize {
        self.max_item_weight
    }

    pub fn get(&self, key: KeyRef<'_>) -> Option<Arc<dyn AnyEntry>> {
        self.items.get(&key).and_then(Item::into_entry)
    }

    pub fn insert(&self, entry: Arc<dyn AnyEntry>) {
        let key = entry.state().key.clone();
        if let Some(selector) = key.selector() {
            self.register_variant(key.base(), selector);
        }
        self.items.insert(key, Item::Entry { weight: entry.weight() as u64, entry });
    }

    /// Updates the weight of `entry`, unless it has been replaced or removed.
    pub fn reweigh(&self, entry: &dyn AnyEntry) {
        let new_weight = entry.weight().min(self.max_item_weight) as u64;
        self.items.entry(&entry.state().key, Some(Duration::ZERO), |_, item| {
            if item.contains(entry)
                && let Item::Entry { weight, .. } = item
            {
                *weight = new_weight;
            }
            EntryAction::Retain(())
        });
        // `entry` does not evict when an item grows; `set_capacity` does.
        self.items.set_capacity(self.items.capacity());
    }

    /// Removes `entry`, but not a newer entry with the same key.
    pub fn remove_entry(&self, entry: &dyn AnyEntry) {
        self.items.remove_if(&entry.state().key, |item| item.contains(entry));
        self.removals.record_removal(entry.state());
    }

    pub fn remove_key(&self, key: KeyRef<'_>) {
        if let Some(entry) = self.items.remove(&key).and_then(|(_, item)| item.into_entry()) {
            self.removals.record_removal(entry.state());
        }
    }

    /// Iterates over the entries without holding a lock, and removes variant lists that have no entry left.
    pub fn scan_entries(&self) -> impl Iterator<Item = Arc<dyn AnyEntry>> {
        self.items.iter().filter_map(|(key, item)| {
            if let Item::VariantList(list) = &item {
                let is_stored =
                    |&selector: &Selector| self.items.contains_key(&build_variant_key(key.base(), selector).borrowed());
                if !list.lock().iter().any(is_stored) {
                    self.items.remove(&key);
                }
            }
            item.into_entry()
        })
    }

    /// Adds `selector` to the variants of `base`, and evicts the oldest beyond [`MAX_VARIANTS`].
    fn register_variant(&self, base: &[u8], selector: Selector) {
        let build_key = |selector| build_variant_key(base, selector);
        let new_list = || Ok::<_, ()>(Item::VariantList(Arc::new(Mutex::new(VecDeque::with_capacity(MAX_VARIANTS)))));
        // A real selector is a digest, and so never all zeroes.
        let Ok(Item::VariantList(list)) = self.items.get_or_insert_with(&build_key([0; _]).to_key(), new_list) else {
            return;
        };
        let mut list = list.lock();
        if !list.contains(&selector) {
            list.push_back(selector);
        }
        // The first variant is stored under `base` itself, and is not in the list.
        if list.len() >= MAX_VARIANTS
            && let Some(oldest) = list.pop_front()
        {
            self.remove_key(build_key(oldest).borrowed());
        }
    }

    pub fn entry_count(&self) -> u64 {
        self.items.len() as u64
    }

    pub fn used_bytes(&self) -> u64 {
        self.items.weight()
    }
}

fn build_variant_key(base: &[u8], selector: Selector) -> KeyBuf {
    let mut key = KeyBuf::from_bytes(base);
    key.select_variant(&selector);
    key
}
