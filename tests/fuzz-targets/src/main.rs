//! Runs the target that `FUZZ_TARGET` names. `tests/fuzz` builds and starts it.

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    use tower_stampede::fuzz::{TARGETS, Target};

    static TARGET: std::sync::LazyLock<Target> = std::sync::LazyLock::new(|| {
        let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
        TARGETS.into_iter().find(|&(name, _)| name == wanted).expect("FUZZ_TARGET names a target").1
    });
    TARGET(input);
});

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("run tests/fuzz")
}
