//! Tests that need the crate's internals: stored formats, the store contract, a multi-node
//! simulation, model checking and fuzz targets.

#[cfg(test)]
mod checker;
#[cfg(test)]
mod contract;
mod fixtures;
#[cfg(test)]
mod formats;
pub mod fuzz;
#[cfg(test)]
mod interleavings;
#[cfg(test)]
mod log_loss;
#[cfg(test)]
mod multi_node;
#[cfg(test)]
mod purge_index;
mod simulated_store;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod thread_cache;
