//! The purges that this node knows.
//!
//! A purge deletes no entry. It gets this node's next *generation* and, once it is in the shared
//! log, a *position* there. An entry is valid while none of its tags has a purge later than the
//! generation or position recorded before its origin call. The cost of a purge is therefore
//! independent of the number of entries, and it also applies to fills in progress.

use foldhash::HashMap;
use tokio::time::Instant;

use super::{
    declarations::Declarations,
    entry::EntryState,
    sync::{AtomicU64, Ordering, RwLock},
    tag::{ClassId, Purge, TagId},
};

/// Bytes per purge record, including the unused capacity of its hash table.
pub(crate) const BYTES_PER_PURGE: usize = 128;

/// Maximum number of unconfirmed purges. Beyond it they are replaced by one [`Purge::ALL`].
pub(crate) const MAX_UNSENT: usize = 10_000;

const MAX_STRIPES: usize = 4096;

/// A position in the shared log. A log that may have lost purges starts a new epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LogPosition {
    pub epoch: u64,
    pub index: u64,
}

/// The state of the index at one instant.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PurgeSnapshot {
    pub generation: u64,
    pub position: LogPosition,
    /// Whether `position` covers all of this node's own purges.
    pub is_confirmed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Validity {
    Valid,
    /// Soft-purged, no earlier than the given instant if that is known.
    Expired(Option<Instant>),
    Purged,
}

/// A contiguous part of the shared log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LogSegment {
    /// The position after `purges`.
    pub end: LogPosition,
    /// Purges up to this index have been trimmed from the log.
    pub floor: u64,
    pub purges: Vec<(Purge, u64)>,
}

/// All of this node's unconfirmed purges up to `generation`.
pub(crate) struct PurgeBatch {
    pub purges: Vec<Purge>,
    pub generation: u64,
}

/// A purge's local generation and its index in the shared log.
#[derive(Clone, Copy, Default)]
struct PurgeVersion {
    generation: u64,
    index: u64,
}

#[derive(Clone, Copy, Default)]
struct PurgeRecord {
    last: PurgeVersion,
    previous: PurgeVersion,
    time: Option<Instant>,
}

#[derive(Default)]
struct PurgeTable {
    records: HashMap<Purge, PurgeRecord>,
    /// Entries from before this version count as purged.
    floor: PurgeVersion,
    /// The generation at which this node last found that it may have missed purges.
    loss_generation: u64,
    declarations: Declarations,
    /// Epoch 0 until the log has been read.
    position: LogPosition,
    /// This node's purges that the log has not confirmed, each with the generation of its first
    /// and last occurrence.
    unsent: HashMap<Purge, (u64, u64)>,
}

pub(crate) struct PurgeIndex {
    /// Changes only under the table's write lock, and after the stripes.
    generation: AtomicU64,
    /// The generation of the last purge in each stripe of tags, and of the last [`Purge::ALL`].
    /// With them an entry is validated against purges of other tags without taking the lock.
    stripes: Box<[AtomicU64]>,
    clear_generation: AtomicU64,
    table: RwLock<PurgeTable>,
    capacity: usize,
    is_shared: bool,
}

impl PurgeIndex {
    /// If `is_shared`, local purges are queued for the shared log.
    pub fn new(capacity: usize, is_shared: bool) -> Self {
        let stripes = (0..capacity.min(MAX_STRIPES).next_power_of_two()).map(|_| AtomicU64::new(0)).collect();
        Self {
            generation: AtomicU64::new(0),
            stripes,
            clear_generation: AtomicU64::new(0),
            table: RwLock::default(),
            capacity,
            is_shared,
        }
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn snapshot(&self) -> PurgeSnapshot {
        let table = self.table.read();
        PurgeSnapshot { generation: self.generation(), position: table.position, is_confirmed: table.unsent.is_empty() }
    }

    /// Applies purges made on this node, and returns their generation.
    pub fn apply_local(&self, purges: &[Purge], now: Instant) -> u64 {
        self.apply_to_table(&mut self.table.write(), purges, now)
    }

    fn apply_to_table(&self, table: &mut PurgeTable, purges: &[Purge], now: Instant) -> u64 {
        let generation = self.advance_generation(purges.iter().copied());
        for &purge in purges {
            table.insert_record(purge, PurgeVersion { generation, index: 0 }, Some(now), self.capacity);
            if self.is_shared {
                table.enqueue_unsent(purge, generation);
            }
        }
        generation
    }

    /// Returns whether any of `classes` is declared, and the number of declared classes.
    pub fn find_declaration(&self, mut classes: impl Iterator<Item = ClassId>) -> (bool, usize) {
        let declarations = &self.table.read().declarations;
        (classes.any(|class| declarations.is_declared(class)), declarations.declared_count())
    }

    /// Declares that entries of `class` may be cached. Returns whether that queued a purge for the log.
    pub fn declare_class(&self, class: ClassId) -> bool {
        let table = &mut *self.table.write();
        if table.declarations.is_declared(class) {
            return false;
        }
        let class_purge = table.declarations.insert_declaration(class, table.position.epoch, table.position.index);
        if self.is_shared {
            let purges: Vec<_> = class_purge.into_iter().chain([class.to_declaration()]).collect();
            self.apply_to_table(table, &purges, Instant::now());
        }
        self.is_shared
    }

    /// Records that a write to a path in `classes` causes no purge. Returns `false` if one of them is declared.
    pub fn try_skip_write(&self, classes: impl Iterator<Item = ClassId> + Clone) -> bool {
        let declarations = &mut self.table.write().declarations;
        declarations.record_skipped_write(classes.clone());
        !classes.into_iter().any(|class| declarations.is_declared(class))
    }

    /// Queues the declarations that would otherwise leave the log.
    pub fn renew_declarations(&self) {
        let table = &mut *self.table.write();
        let expiring = table.declarations.collect_expiring(table.position.epoch, table.position.index);
        if !expiring.is_empty() && table.position.epoch != 0 {
            self.apply_to_table(table, &expiring, Instant::now());
        }
    }

    /// Queues `purges` for the log again. They have already been applied on this node.
    pub fn requeue_purges(&self, purges: impl Iterator<Item = Purge>) {
        let mut table = self.table.write();
        for purge in purges.take(MAX_UNSENT.saturating_sub(table.unsent.len()) / 2) {
            table.enqueue_unsent(purge, self.generation());
        }
    }

    /// Purges this node's entries, but not those in the remote store.
    pub fn clear_local(&self) {
        let mut table = self.table.write();
        let generation = self.advance_generation([Purge::ALL].into_iter());
        table.raise_floor(PurgeVersion { generation, index: 0 });
    }

    /// Applies soft purges and any loss of purges to `entry`, and returns `false` if a hard purge applies to it.
    pub fn validate_entry(&self, entry: &EntryState) -> bool {
        let checked = entry.validated_generation.load(Ordering::Acquire);
        if checked == self.generation() || self.skip_unrelated_purges(entry, checked).is_some() {
            return true;
        }
        let table = self.table.read();
        match table.check_tags(&entry.metadata.tags, |version| version.generation > checked) {
            Validity::Purged => return false,
            Validity::Expired(at) => entry.apply_soft_purge(at),
            Validity::Valid => {}
        }
        if table.loss_generation > checked {
            entry.record_purge_loss(Instant::now());
        }
        entry.validated_generation.fetch_max(self.generation(), Ordering::AcqRel);
        true
    }

    /// Returns the current generation if the stripes prove that no purge after `valid_at` applies to `entry`.
    #[inline]
    pub fn skip_unrelated_purges(&self, entry: &EntryState, valid_at: u64) -> Option<u64> {
        let generation = self.generation();
        let stripes = entry.metadata.tags.iter().map(|&tag| self.get_stripe(Purge::hard(tag)));
        let is_untouched = stripes.chain([&self.clear_generation]).all(|last| last.load(Ordering::Relaxed) <= valid_at);
        is_untouched.then(|| {
            entry.validated_generation.fetch_max(generation, Ordering::AcqRel);
            generation
        })
    }

    /// Returns the effect on `tags` of the purges after `generation`, and the current generation.
    /// Lost purges count as hard ones.
    pub fn check_since(&self, tags: &[TagId], generation: u64) -> (Validity, u64) {
        let table = self.table.read();
        let validity = table.check_tags(tags, |version| version.generation > generation);
        (if table.loss_generation > generation { Validity::Purged } else { validity }, self.generation())
    }

    /// Whether a hard purge after `generation` applies to `tags`.
    pub fn is_purged_since(&self, tags: &[TagId], generation: u64) -> bool {
        generation < self.generation() && self.check_since(tags, generation).0 == Validity::Purged
    }

    /// As [`check_since`](Self::check_since), for an entry that a node filled at log position `position`.
    pub fn check_since_position(&self, tags: &[TagId], position: LogPosition) -> (Validity, u64) {
        let table = self.table.read();
        let has_unsent = |kind: fn(TagId) -> Purge| {
            !table.unsent.is_empty() && tags.iter().any(|&tag| table.unsent.contains_key(&kind(tag)))
        };
        let is_purged =
            position.epoch != table.position.epoch || table.unsent.contains_key(&Purge::ALL) || has_unsent(Purge::hard);
        let validity = match table.check_tags(tags, |version| version.index > position.index) {
            _ if is_purged => Validity::Purged,
            Validity::Valid | Validity::Expired(_) if has_unsent(Purge::soft) => Validity::Expired(None),
            validity => validity,
        };
        (validity, self.generation())
    }

    /// Applies a segment that starts at or before this node's position. None of its purges
    /// happened before `not_before`.
    pub fn apply_segment(&self, segment: &LogSegment, not_before: Option<Instant>) {
        let mut table = self.table.write();
        let known = table.position;
        let is_same_epoch = known.epoch == segment.end.epoch;
        if is_same_epoch && segment.end.index <= known.index {
            return;
        }
        let read_up_to = if is_same_epoch { known.index } else { 0 };
        let has_lost_purges = segment.floor > read_up_to || (!is_same_epoch && known.epoch != 0);
        table.position = segment.end;
        if !has_lost_purges && segment.purges.is_empty() {
            return;
        }
        let new_purges = || segment.purges.iter().filter(|(_, index)| *index > read_up_to);
        let generation =
            self.advance_generation(new_purges().map(|&(purge, _)| purge).chain(has_lost_purges.then_some(Purge::ALL)));
        if has_lost_purges {
            table.records.values_mut().for_each(|record| (record.last.index, record.previous.index) = (0, 0));
            (table.loss_generation, table.floor.index) = (generation, segment.floor);
        }
        let mut class_purges = Vec::new();
        for &(purge, index) in new_purges() {
            table.insert_record(purge, PurgeVersion { generation, index }, not_before, self.capacity);
            class_purges.extend(table.record_declaration(purge, index));
        }
        if !class_purges.is_empty() {
            self.apply_to_table(&mut table, &class_purges, Instant::now());
        }
    }

    /// The purges up to the current generation that the log has not confirmed.
    pub fn collect_unsent(&self) -> PurgeBatch {
        let table = self.table.read();
        let mut purges: Vec<_> = table.unsent.keys().copied().collect();
        purges.sort_unstable();
        PurgeBatch { purges, generation: self.generation() }
    }

    /// Records that the log appended `batch` directly after this node's position. The purges were
    /// already applied locally, so entries filled since then stay valid.
    pub fn confirm_batch(&self, batch: &PurgeBatch) {
        let mut table = self.table.write();
        for &purge in &batch.purges {
            table.position.index += 1;
            let index = table.position.index;
            table.record_declaration(purge, index);
            let occurrences = table.unsent.get(&purge).copied();
            match table.records.get_mut(&purge) {
                // The tag was purged again while this purge was queued, so `record.time` belongs to the later one.
                Some(record) if occurrences.is_none_or(|(first, _)| first < record.last.generation) => {
                    (record.last.index, record.previous.index) = (index, index);
                }
                Some(record) => record.last.index = index,
                None => table.floor.index = index,
            }
            if occurrences.is_some_and(|(_, last)| last <= batch.generation) {
                table.unsent.remove(&purge);
            }
        }
    }

    fn advance_generation(&self, purges: impl Iterator<Item = Purge>) -> u64 {
        let generation = self.generation() + 1;
        for purge in purges {
            let last = if purge == Purge::ALL { &self.clear_generation } else { self.get_stripe(purge) };
            last.store(generation, Ordering::Relaxed);
        }
        self.generation.store(generation, Ordering::Release);
        generation
    }

    /// A tag's hard and soft purges share a stripe.
    #[inline]
    fn get_stripe(&self, purge: Purge) -> &AtomicU64 {
        &self.stripes[(purge.0 >> 1) as usize & (self.stripes.len() - 1)]
    }
}

impl PurgeTable {
    /// If `purge` is a declaration, records it and returns the purge that it requires, if any.
    fn record_declaration(&mut self, purge: Purge, index: u64) -> Option<Purge> {
        self.declarations.insert_declaration(ClassId::from_declaration(purge)?, self.position.epoch, index)
    }

    fn check_tags(&self, tags: &[TagId], is_later: impl Fn(PurgeVersion) -> bool) -> Validity {
        if is_later(self.floor) {
            return Validity::Purged;
        }
        let find_later = |purge| self.records.get(&purge).filter(|record| is_later(record.last));
        if tags.iter().any(|&tag| find_later(Purge::hard(tag)).is_some()) {
            return Validity::Purged;
        }
        // Only the time of a tag's last soft purge is kept; an earlier one may also apply.
        let times = tags.iter().filter_map(|&tag| find_later(Purge::soft(tag)));
        let earliest = times.map(|record| record.time.filter(|_| !is_later(record.previous))).min();
        earliest.map_or(Validity::Valid, Validity::Expired)
    }

    fn insert_record(&mut self, purge: Purge, version: PurgeVersion, time: Option<Instant>, capacity: usize) {
        if purge == Purge::ALL {
            self.raise_floor(version);
            return;
        }
        if self.records.len() >= capacity {
            self.evict_oldest();
        }
        let record = self.records.entry(purge).or_default();
        let last = PurgeVersion { index: version.index.max(record.last.index), ..version };
        *record = PurgeRecord { last, previous: record.last, time };
    }

    /// Evicts a quarter of the records at once, which keeps the amortized cost per purge constant.
    fn evict_oldest(&mut self) {
        let order = |record: &PurgeRecord| (record.last.generation, record.last.index);
        let mut all: Vec<_> = self.records.values().map(order).collect();
        let cutoff = *all.select_nth_unstable(self.records.len() / 4).1;
        let mut index = 0;
        self.records.retain(|_, record| {
            let is_retained = order(record) > cutoff;
            if !is_retained {
                index = index.max(record.last.index);
            }
            is_retained
        });
        self.raise_floor(PurgeVersion { generation: cutoff.0, index });
    }

    fn raise_floor(&mut self, to: PurgeVersion) {
        self.floor.generation = self.floor.generation.max(to.generation);
        self.floor.index = self.floor.index.max(to.index);
    }

    fn enqueue_unsent(&mut self, purge: Purge, generation: u64) {
        let is_full = self.unsent.len() >= MAX_UNSENT && !self.unsent.contains_key(&purge);
        if is_full {
            self.unsent.retain(|&purge, _| ClassId::from_declaration(purge).is_some());
        }
        if is_full && ClassId::from_declaration(purge).is_some() {
            self.unsent.insert(purge, (generation, generation));
        }
        let purge = if is_full { Purge::ALL } else { purge };
        self.unsent.entry(purge).or_insert((generation, generation)).1 = generation;
    }
}
