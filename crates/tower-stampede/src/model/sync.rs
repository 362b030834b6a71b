//! Synchronization primitives of the modules that the model checker also compiles against its own.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

pub(crate) use parking_lot::{Mutex, RwLock};
