//! Settings for property tests: every run tries the same cases, unless `SEED` asks for others.

use proptest::test_runner::{Config, RngSeed};

pub fn cases(cases: u32) -> Config {
    let seed = std::env::var("SEED").map_or(0, |text| text.parse().expect("SEED is a number"));
    Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}
