//! A shared limit on a number of bytes or tasks.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

pub(crate) struct Budget {
    used: AtomicUsize,
    limit: usize,
}

/// A part of a [`Budget`], released on drop.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    amount: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn has_capacity_for(&self, amount: usize) -> bool {
        self.used().saturating_add(amount) <= self.limit
    }

    pub fn reserve_empty(self: &Arc<Self>) -> Reservation {
        Reservation { budget: Arc::clone(self), amount: AtomicUsize::new(0) }
    }

    pub fn try_reserve(self: &Arc<Self>, amount: usize) -> Option<Reservation> {
        Some(self.reserve_empty()).filter(|reservation| reservation.try_grow(amount))
    }
}

impl Reservation {
    pub fn amount(&self) -> usize {
        self.amount.load(Ordering::Relaxed)
    }

    /// Releases `amount`, which must have been reserved.
    pub fn shrink(&self, amount: usize) {
        self.amount.fetch_sub(amount, Ordering::Relaxed);
        self.budget.used.fetch_sub(amount, Ordering::Relaxed);
    }

    /// Adds `amount`, or returns `false` if that would exceed the budget.
    pub fn try_grow(&self, amount: usize) -> bool {
        let add = |used: usize| used.checked_add(amount).filter(|&sum| sum <= self.budget.limit);
        let is_granted = self.budget.used.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        if is_granted {
            self.amount.fetch_add(amount, Ordering::Relaxed);
        }
        is_granted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.amount.get_mut(), Ordering::Relaxed);
    }
}
