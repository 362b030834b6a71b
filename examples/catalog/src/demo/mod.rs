//! Load generation and monitoring for the shop. Using the cache requires none of this.

mod baselines;
pub mod flush;
pub mod homepage;
pub mod live_view;
mod load_generator;
pub mod product_drop;
mod redis_server;
mod server_group;
mod timeline;
