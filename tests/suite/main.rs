//! The integration tests, in one binary so that they link once.

mod annotations;
mod bodies;
mod coalescing;
mod compression;
mod conditional_requests;
mod deployments;
mod end_to_end;
mod faults;
mod interfaces;
mod keys;
mod layering;
mod layout;
mod limits;
mod multi_node;
mod observability;
mod privacy;
mod proxied_requests;
mod routers;
mod runtimes;
mod shared_cache;
mod support;
mod values;
mod variants;
