//! Shared configuration of the unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test draw the same `case_count` cases on every run.
pub(crate) fn seeded_config(case_count: u32) -> Config {
    Config { cases: case_count, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
