//! Which classes of paths any node caches, so that a write to another path needs no purge.
//!
//! A node *declares* a class before it fills an entry of it. The declaration travels through the purge
//! log as the purge of a tag that no entry has. A node that skips a write's purge records the write's
//! shape. If the declaration of a class with that shape arrives later, a fill may have overlapped the
//! write, so the node purges the whole class once.

use foldhash::{HashMap, HashSet};

use super::tag::{ClassId, Purge};

/// Beyond this number of declarations every class counts as declared.
const MAX_DECLARED: usize = 4096;

/// A declaration is repeated after this many purges, well before the log trims it.
const REDECLARE_AFTER_PURGES: u64 = 50_000;

/// Maximum number of declarations that a node repeats at once, so that several nodes share the work.
const MAX_REDECLARED: usize = 256;

#[derive(Default)]
pub(crate) struct Declarations {
    /// The epoch and index of the log at each declaration.
    declared: HashMap<ClassId, (u64, u64)>,
    skipped_shapes: HashSet<u16>,
}

impl Declarations {
    pub fn declared_count(&self) -> usize {
        self.declared.len()
    }

    pub fn is_declared(&self, class: ClassId) -> bool {
        self.declared.len() >= MAX_DECLARED || self.declared.contains_key(&class)
    }

    /// Returns the purge of `class` if it is new and this node may have skipped a write to it.
    pub fn insert_declaration(&mut self, class: ClassId, epoch: u64, index: u64) -> Option<Purge> {
        let is_new = !self.is_declared(class);
        if is_new || self.declared.contains_key(&class) {
            self.declared.insert(class, (epoch, index));
        }
        (is_new && self.skipped_shapes.contains(&class.shape())).then(|| Purge::hard(class.to_tag()))
    }

    /// `classes` are those that contain the written path.
    pub fn record_skipped_write(&mut self, classes: impl Iterator<Item = ClassId>) {
        self.skipped_shapes.extend(classes.map(ClassId::shape));
    }

    /// The declarations that the log, now at `epoch` and `index`, has lost or will soon trim.
    pub fn collect_expiring(&self, epoch: u64, index: u64) -> Vec<Purge> {
        let is_expiring =
            |&(at_epoch, at_index): &(u64, u64)| at_epoch != epoch || index >= at_index + REDECLARE_AFTER_PURGES;
        let expiring = self.declared.iter().filter(|(_, position)| is_expiring(position));
        expiring.map(|(class, _)| class.to_declaration()).take(MAX_REDECLARED).collect()
    }
}
