//! The library with other crates, and the recipes in the manual.

mod aide_documents;
mod grpc_calls;
mod handler_unit_tests;
mod policy_files;
mod reqwest_clients;
#[allow(dead_code, unused_imports, reason = "the `suite` target uses the rest")]
#[path = "../suite/support/mod.rs"]
mod support;
mod utoipa_documents;
mod warming;
