//! Request coalescing over both tiers, generic over the type of value.
//!
//! An interface first calls `MemoryTier::read`. If that is not a hit it calls `Engine::fetch`
//! (`driver`), which advances the state machine in `fetch`: join the key's flight (`single_flight`),
//! and as its leader query the remote tier (`remote_lookup`), check the key's `backoff`, get a permit
//! (`admission`) and call the origin (`fill`). `flight_result` decides whether a waiter can use the result.
//! `batch` drives the same state machine in the caller's task, for loaders that borrow.

mod adaptive_limit;
pub(crate) mod admission;
mod backoff;
pub(crate) mod batch;
pub(crate) mod core;
mod direct;
pub(crate) mod driver;
mod fetch;
mod fill;
pub(crate) mod fill_context;
mod flight_result;
pub(crate) mod limiter;
pub(crate) mod loader;
mod new_entry;
mod outcome;
mod parts;
mod remote_lookup;
mod remote_write;
pub(crate) mod request;
mod single_flight;

use crate::model::sync;
