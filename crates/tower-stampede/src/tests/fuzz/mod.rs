//! Fuzz targets for every parser in the crate. `tests/fuzz` runs them under libFuzzer, and the test
//! below on seeded input.

mod exchange;
mod oracle;
mod store;

/// Accepts arbitrary bytes, and panics if an invariant is violated.
pub type Target = fn(&[u8]);

/// Each target, by name.
pub const TARGETS: [(&str, Target); 5] = [
    ("sharing", oracle::check_sharing),
    ("spelling", oracle::check_normalization),
    ("record", store::check_record),
    ("log", store::check_log),
    ("url", store::check_url),
];

fn run_with_paused_time<T>(future: impl Future<Output = T>) -> T {
    fastrand::seed(1);
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(future)
}

#[test]
fn fuzz_targets_pass_on_seeded_input() {
    let entries = include_str!("words.dict").lines().filter_map(|line| line.strip_prefix('"')?.strip_suffix('"'));
    let words: Vec<_> =
        entries.map(|word| word.replace("\\x0a", "\n").replace("\\\"", "\"").replace("\\\\", "\\")).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1500 {
        let mut input = vec![random.u8(..), random.u8(..)];
        for _ in 0..random.usize(..40) {
            input.extend_from_slice(words[random.usize(..words.len())].as_bytes());
        }
        for (name, target) in TARGETS {
            let outcome = std::panic::catch_unwind(|| target(&input));
            assert!(outcome.is_ok(), "`{name}` failed on b\"{}\"", input.escape_ascii());
        }
    }
}
