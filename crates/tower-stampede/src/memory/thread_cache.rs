//! A per-thread cache of hot entries.
//!
//! A read from quick_cache writes to a lock and a reference count, so threads that share a hot key
//! contend for both. A hit here writes only to memory of its own thread.
//!
//! The table is set-associative, so keys crafted to collide under its fast hash only fall back to
//! the shared store.

use std::{
    any::Any,
    cell::{RefCell, RefMut},
    hash::{BuildHasher, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use smallvec::SmallVec;
use thread_local::ThreadLocal;
use tokio::time::Instant;

use super::budget::{Budget, Reservation};
use crate::{
    model::{
        entry::{AnyEntry, Entry, EntryState, Value},
        freshness::Freshness,
        purge_index::PurgeIndex,
    },
    policy::PolicySettings,
};

const WAY_COUNT: usize = 4;
const INITIAL_SET_COUNT: usize = 64;
const MAX_SET_COUNT: usize = 1 << 16;
/// A key evicts others once its majority vote among the misses of its set reaches this count.
const ADMISSION_VOTES: u8 = 32;
/// Maximum number of sets that are cleared to admit one entry.
const MAX_EVICTED_SETS: usize = 64;

/// Counts removals from the shared store, in stripes by entry id. A hit checks its stripe, which is
/// in the CPU cache more often than the entry is.
pub(super) struct RemovalCounters([AtomicU32; 4096]);

impl RemovalCounters {
    #[inline]
    fn get_stripe(&self, entry_id: u64) -> &AtomicU32 {
        &self.0[entry_id as usize % self.0.len()]
    }

    pub fn record_removal(&self, entry: &EntryState) {
        entry.is_removed.store(true, Ordering::Release);
        self.get_stripe(entry.metadata.id).fetch_add(1, Ordering::Release);
    }
}

pub(super) struct ThreadCache {
    tables: ThreadLocal<RefCell<Table>>,
    hasher: foldhash::fast::RandomState,
    /// A slot can keep a replaced entry alive, so it is charged for the entry too.
    budget: Arc<Budget>,
    purges: Arc<PurgeIndex>,
    pub removals: Arc<RemovalCounters>,
    /// Only its own thread can change a table. It drops removed entries when it sees this count change.
    sweep_count: AtomicU32,
}

trait AnySlot: Any + Send {
    fn is_removed(&self) -> bool;
}

impl<V: Value> AnySlot for Slot<V> {
    fn is_removed(&self) -> bool {
        self.entry.state.is_removed.load(Ordering::Acquire)
    }
}

pub(super) struct Slot<V: Value> {
    /// Until this instant the entry needs no check, while the next three fields are current.
    valid_until: Instant,
    policy_fingerprint: u64,
    generation: u64,
    removal_count: u32,
    entry_id: u64,
    pub is_variant: bool,
    pub entry: Arc<Entry<V>>,
    key: SmallVec<u8, 72>,
    pub local: V::Local,
    _reservation: Reservation,
}

#[derive(Default)]
struct Set {
    hashes: [u32; WAY_COUNT],
    /// Boyer-Moore majority vote among the keys that missed in this set.
    candidate: u32,
    votes: u8,
    slots: [Option<Box<dyn AnySlot>>; WAY_COUNT],
}

/// Aligned, so that the borrow flags of two threads' tables do not share a cache line.
#[repr(align(128))]
struct Table {
    sets: Vec<Set>,
    slot_count: usize,
    eviction_cursor: usize,
    sweep_count: u32,
}

/// Access to the slot of one key in this thread's table.
pub(super) struct SlotHandle<'a> {
    cache: &'a ThreadCache,
    table: RefMut<'a, Table>,
    key: &'a [u8],
    hash: u32,
}

impl ThreadCache {
    pub fn new(capacity: usize, purges: Arc<PurgeIndex>) -> Self {
        let removals = Arc::new(RemovalCounters([const { AtomicU32::new(0) }; _]));
        Self {
            tables: ThreadLocal::new(),
            hasher: Default::default(),
            budget: Budget::new(capacity),
            purges,
            removals,
            sweep_count: AtomicU32::new(0),
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.budget.used() as u64
    }

    /// Drops the slots of removed entries: on this thread now, and on each other at its next read.
    pub fn release_removed(&self) {
        self.sweep_count.fetch_add(1, Ordering::Release);
        self.borrow_slot(&[]);
    }

    /// Returns `None` on reentry, as when a value's `Drop` uses the cache.
    #[inline]
    pub fn borrow_slot<'a>(&'a self, key: &'a [u8]) -> Option<SlotHandle<'a>> {
        let mut table = self.tables.get_or(|| RefCell::new(Table::new(INITIAL_SET_COUNT))).try_borrow_mut().ok()?;
        let sweep_count = self.sweep_count.load(Ordering::Relaxed);
        if table.sweep_count != sweep_count {
            table.clear_removed(sweep_count);
        }
        let mut hasher = self.hasher.build_hasher();
        hasher.write(key);
        Some(SlotHandle { cache: self, table, key, hash: (hasher.finish() >> 32) as u32 })
    }

    /// Whether the slot's entry is still stored, not purged, and [`Freshness::Fresh`].
    #[inline]
    pub fn validate_slot<V: Value>(&self, slot: &mut Slot<V>, policy: &PolicySettings, now: Instant) -> bool {
        let is_unchanged = now < slot.valid_until
            && slot.policy_fingerprint == policy.fingerprint
            && slot.removal_count == self.removals.get_stripe(slot.entry_id).load(Ordering::Acquire)
            && (slot.generation == self.purges.generation()
                || (self.purges.skip_unrelated_purges(&slot.entry.state, slot.generation))
                    .inspect(|&generation| slot.generation = generation)
                    .is_some());
        is_unchanged || self.revalidate_slot(slot, policy, now)
    }

    #[inline(never)]
    fn revalidate_slot<V: Value>(&self, slot: &mut Slot<V>, policy: &PolicySettings, now: Instant) -> bool {
        let state = &slot.entry.state;
        // Read before the checks, so that a concurrent change forces another revalidation.
        slot.generation = self.purges.generation();
        slot.removal_count = self.removals.get_stripe(slot.entry_id).load(Ordering::Acquire);
        slot.policy_fingerprint = policy.fingerprint;
        let is_present = !state.is_removed.load(Ordering::Acquire) && self.purges.validate_entry(state);
        let lifetime = policy
            .get_reader_lifetime(&slot.entry)
            .filter(|cap| is_present && state.check_freshness(cap, now, || false) == Freshness::Fresh);
        slot.valid_until = lifetime.map_or(now, |cap| state.fresh_until(&cap, now));
        lifetime.is_some()
    }
}

impl SlotHandle<'_> {
    #[inline]
    pub fn get<V: Value>(&mut self) -> Option<&mut Slot<V>> {
        let set = self.table.get_set(self.hash);
        let way = set.find_way(self.hash)?;
        (set.slots[way].as_deref_mut()? as &mut dyn Any).downcast_mut::<Slot<V>>().filter(|slot| *slot.key == *self.key)
    }

    pub fn clear(&mut self) {
        let set = self.table.get_set(self.hash);
        if let Some(way) = set.find_way(self.hash) {
            self.table.slot_count -= set.clear_way(way);
        }
    }

    /// Adds `entry` on its second read if there is capacity, or once its key wins the set's vote.
    pub fn try_insert<V: Value>(
        &mut self,
        entry: &Arc<Entry<V>>,
        policy: &PolicySettings,
        now: Instant,
    ) -> Option<&mut Slot<V>> {
        let (budget, was_read) = (&self.cache.budget, &entry.state.was_read);
        if !was_read.load(Ordering::Relaxed) {
            was_read.store(true, Ordering::Relaxed);
            return None;
        }
        let key_bytes = if self.key.len() > 72 { self.key.len() } else { 0 };
        let slot_bytes = size_of::<Slot<V>>() + key_bytes + size_of::<Set>() * 2;
        let weight = entry.weight() + entry.value.local_weight() + slot_bytes;
        if weight > budget.limit() / 8 {
            return None;
        }
        self.clear();
        let table = &mut *self.table;
        if table.get_set(self.hash).find_free_way().is_none() && table.slot_count > table.sets.len() / 2 {
            table.grow();
        }
        let set = table.get_set(self.hash);
        if set.find_free_way().is_none() || !budget.has_capacity_for(weight) {
            set.cast_vote(self.hash).then_some(())?;
            table.evict_slots(self.hash, || budget.has_capacity_for(weight));
        }
        let set = table.get_set(self.hash);
        let (way, reservation) = (set.find_free_way()?, budget.try_reserve(weight)?);
        entry.state.slot_count.fetch_add(1, Ordering::Relaxed);
        let mut slot = Box::new(Slot {
            valid_until: now,
            policy_fingerprint: 0,
            generation: 0,
            removal_count: 0,
            entry_id: entry.state.metadata.id,
            is_variant: entry.value.is_variant(),
            entry: Arc::clone(entry),
            key: self.key.into(),
            local: entry.value.to_local(),
            _reservation: reservation,
        });
        self.cache.revalidate_slot(&mut slot, policy, now).then_some(())?;
        (set.hashes[way], set.slots[way]) = (self.hash, Some(slot as Box<dyn AnySlot>));
        table.slot_count += 1;
        self.get()
    }
}

impl<V: Value> Drop for Slot<V> {
    fn drop(&mut self) {
        self.entry.state.slot_count.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Table {
    fn new(set_count: usize) -> Self {
        Self {
            sets: std::iter::repeat_with(Set::default).take(set_count).collect(),
            slot_count: 0,
            eviction_cursor: 0,
            sweep_count: 0,
        }
    }

    #[inline]
    fn get_set(&mut self, hash: u32) -> &mut Set {
        let index = hash as usize & (self.sets.len() - 1);
        &mut self.sets[index]
    }

    #[cold]
    fn clear_removed(&mut self, sweep_count: u32) {
        self.sweep_count = sweep_count;
        for set in &mut self.sets {
            for way in 0..WAY_COUNT {
                if set.slots[way].as_ref().is_some_and(|slot| slot.is_removed()) {
                    self.slot_count -= set.clear_way(way);
                }
            }
        }
    }

    fn grow(&mut self) {
        if self.sets.len() == MAX_SET_COUNT {
            return;
        }
        let larger = Self::new(self.sets.len() * 2).sets;
        for set in std::mem::replace(&mut self.sets, larger) {
            // Each set splits in two, so every slot finds its old way free.
            for (way, (hash, slot)) in set.hashes.into_iter().zip(set.slots).enumerate() {
                if slot.is_some() {
                    let set = self.get_set(hash);
                    (set.hashes[way], set.slots[way]) = (hash, slot);
                }
            }
        }
    }

    /// Frees a way in the set of `hash`, and then clears other sets until `has_capacity`.
    fn evict_slots(&mut self, hash: u32, has_capacity: impl Fn() -> bool) {
        self.eviction_cursor = self.eviction_cursor.wrapping_add(1);
        let way = self.eviction_cursor % WAY_COUNT;
        let set = self.get_set(hash);
        if set.find_free_way().is_none() {
            self.slot_count -= set.clear_way(way);
        }
        for _ in (0..MAX_EVICTED_SETS).take_while(|_| !has_capacity()) {
            self.eviction_cursor = self.eviction_cursor.wrapping_add(1);
            let set = self.get_set(self.eviction_cursor as u32);
            self.slot_count -= (0..WAY_COUNT).map(|way| set.clear_way(way)).sum::<usize>();
        }
    }
}

impl Set {
    #[inline]
    fn find_way(&self, hash: u32) -> Option<usize> {
        self.hashes.iter().position(|&stored| stored == hash)
    }

    fn find_free_way(&self) -> Option<usize> {
        self.slots.iter().position(Option::is_none)
    }

    /// Returns the number of slots dropped.
    fn clear_way(&mut self, way: usize) -> usize {
        self.hashes[way] = 0;
        usize::from(self.slots[way].take().is_some())
    }

    /// Returns whether `hash` has won the vote.
    fn cast_vote(&mut self, hash: u32) -> bool {
        if self.votes == 0 {
            self.candidate = hash;
        }
        self.votes = if self.candidate == hash { self.votes + 1 } else { self.votes - 1 };
        let has_won = self.votes == ADMISSION_VOTES;
        if has_won {
            self.votes = 0;
        }
        has_won
    }
}
