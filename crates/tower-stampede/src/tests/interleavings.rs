//! The flight table and the purge index under shuttle, which controls the schedule of their threads.
//! These are the crate's own source files, compiled against shuttle's locks and atomics.

#![allow(dead_code, clippy::duplicate_mod)]

#[path = "../model/declarations.rs"]
mod declarations;
#[path = "../model/entry.rs"]
mod entry;
#[path = "../model/purge_index.rs"]
mod purge_index;
#[path = "../engine/single_flight.rs"]
mod single_flight;

mod sync {
    pub use shuttle::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    #[derive(Default)]
    pub struct RwLock<T>(shuttle::sync::RwLock<T>);

    impl<T> RwLock<T> {
        pub fn read(&self) -> shuttle::sync::RwLockReadGuard<'_, T> {
            self.0.read().unwrap()
        }

        pub fn write(&self) -> shuttle::sync::RwLockWriteGuard<'_, T> {
            self.0.write().unwrap()
        }
    }
}

use std::{sync::Arc, time::Duration};

use shuttle::{future::block_on, thread};
use tokio::time::Instant;

use self::{
    entry::{EntryMetadata, EntryState},
    purge_index::PurgeIndex,
    single_flight::{Flight, FlightRole, FlightTable},
    sync::{AtomicU64, Mutex, Ordering::SeqCst},
};
use crate::{
    engine::{
        limiter,
        loader::{self, FlightResult, LoadFailure},
    },
    model::{
        freshness,
        key::{self, Key, KeyBuf},
        tag::{self, Purge, TagId},
    },
};

fn explore_schedules(scenario: fn()) {
    let scheduler = shuttle::scheduler::RandomScheduler::new_from_seed(1, 5000);
    shuttle::Runner::new(scheduler, Default::default()).run(scenario);
}

fn run_on_three_threads(run: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        for index in 0..3 {
            let run = &run;
            scope.spawn(move || run(index));
        }
    });
}

fn create_key(number: u32) -> Key {
    KeyBuf::from_bytes(&number.to_le_bytes()).to_key()
}

fn join_flight(flights: &FlightTable, key: &Key, predecessor: Option<&Flight>) -> FlightRole {
    flights.join_flight(key, predecessor, Instant::now(), |_| false)
}

#[test]
fn key_has_one_leader_at_a_time_and_every_waiter_wakes() {
    explore_schedules(|| {
        let (flights, key, leader_count) = (FlightTable::new(), create_key(0), AtomicU64::new(0));
        run_on_three_threads(|index| {
            let mut role = join_flight(&flights, &key, None);
            loop {
                match role {
                    FlightRole::Leader(leader) => {
                        assert_eq!(leader_count.fetch_add(1, SeqCst), 0);
                        leader_count.fetch_sub(1, SeqCst);
                        // Thread 0 is cancelled, as leader or as waiter.
                        return if index > 0 {
                            leader.0.complete(FlightResult::Failed(LoadFailure::Timeout))
                        };
                    }
                    FlightRole::Waiter(waiter) if index > 0 && waiter.result().is_none() => {
                        block_on(waiter.wait_for_change(|| false));
                        role = waiter.rejoin();
                    }
                    _ => return,
                }
            }
        });
        assert!(matches!(join_flight(&flights, &key, None), FlightRole::Leader(_)));
    });
}

#[test]
fn waiters_of_a_failed_flight_share_one_retry() {
    explore_schedules(|| {
        let (flights, key, retry_count) = (FlightTable::new(), create_key(0), AtomicU64::new(0));
        let FlightRole::Leader(first) = join_flight(&flights, &key, None) else { unreachable!() };
        first.0.complete(FlightResult::Failed(LoadFailure::Panic));
        run_on_three_threads(|_| {
            if let FlightRole::Leader(leader) = join_flight(&flights, &key, Some(&first.0)) {
                retry_count.fetch_add(1, SeqCst);
                leader.0.complete(FlightResult::Failed(LoadFailure::Timeout));
            }
        });
        assert_eq!(retry_count.load(SeqCst), 1);
    });
}

#[test]
fn concurrent_fill_never_survives_a_purge() {
    explore_schedules(|| {
        let (purges, tag, database) = (PurgeIndex::new(64, false), TagId::from_name("tag"), AtomicU64::new(1));
        let (memory, purged_version) = (Mutex::new(None::<Arc<EntryState>>), AtomicU64::new(0));
        run_on_three_threads(|index| {
            if index == 0 {
                database.store(2, SeqCst);
                purges.apply_local(&[Purge::hard(tag)], Instant::now());
                purged_version.store(2, SeqCst);
            } else {
                let generation = purges.snapshot().generation;
                let metadata = EntryMetadata { id: database.load(SeqCst), tags: [tag].into(), ..Default::default() };
                let entry = EntryState::new(create_key(0), metadata, 1.0, generation, Duration::ZERO, Instant::now());
                if purges.validate_entry(&entry) {
                    *memory.lock() = Some(Arc::new(entry));
                }
                purges.apply_local(&[Purge::hard(TagId::from_name("unrelated"))], Instant::now());
            }
            let min_version = purged_version.load(SeqCst);
            let stored = memory.lock().clone();
            assert!(stored.is_none_or(|entry| !purges.validate_entry(&entry) || entry.metadata.id >= min_version));
        });
    });
}

#[test]
fn flight_table_is_bounded() {
    let scenario = || {
        let flights = FlightTable::new();
        let keys = (0..u32::MAX).map(create_key).filter(|key| key.hash % 32 == 0);
        let roles: Vec<_> = keys.take(5000).map(|key| join_flight(&flights, &key, None)).collect();
        assert_eq!(roles.iter().position(|role| matches!(role, FlightRole::TableFull)), Some(4096));
    };
    shuttle::check_dfs(scenario, Some(1));
}
