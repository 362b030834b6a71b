//! Real servers for tests, each bound to a free loopback port and killed on drop.

mod process;
mod redis;
mod server;

pub use self::{
    process::{Process, find_free_port, wait_until},
    redis::Redis,
    server::{Server, send},
};

/// Compiles the examples in the README.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
